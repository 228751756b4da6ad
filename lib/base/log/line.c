#include "lib/base/log/line.h"

#include <ctype.h>
#include <string.h>
#include <time.h>
#include <utf8proc.h>

#include "lib/base/json.h"

static const char *const level_names[] = {"debug", "info", "warning", "error"};
/* As syslog numbers them. */
static const char *const level_marks[] = {"<7>", "<6>", "<4>", "<3>"};

static void add_time(strbuf *out) {
    struct timespec now;
    struct tm utc;
    char seconds[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &utc));
    strbuf_printf(out, "%s.%03ldZ", seconds, now.tv_nsec / 1000000);
}

static bool is_control(utf8proc_int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

static void add_escaped(strbuf *out, str text) {
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text.ptr;
    for (size_t at = 0; at < text.len;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t width = utf8proc_iterate(bytes + at, (utf8proc_ssize_t)(text.len - at), &character);
        if (width > 0 && !is_control(character)) {
            strbuf_add(out, str_slice(text, at, at + (size_t)width));
            at += (size_t)width;
        } else if (bytes[at] == '\n') {
            strbuf_add(out, STR("\\n"));
            at++;
        } else {
            strbuf_printf(out, "\\x%02x", bytes[at++]);
        }
    }
}

static bool is_word(const char *text) {
    const char *at = text;
    while (*at && (isalnum((unsigned char)*at) || strchr("-_./:", *at))) {
        at++;
    }
    return at > text && !*at;
}

static void add_value(strbuf *out, const log_field *field, bool may_be_bare) {
    if (!field->text) {
        strbuf_printf(out, "%.15g", field->number);
    } else if (may_be_bare && is_word(field->text)) {
        strbuf_add(out, str_of(field->text));
    } else {
        json_write_string(out, str_of(field->text));
    }
}

static void write_text(strbuf *out, const log_line *line) {
    strbuf fields = {0};
    for (size_t i = 0; i < line->field_count; i++) {
        strbuf_printf(&fields, " %s=", line->fields[i].name);
        add_value(&fields, &line->fields[i], true);
    }
    add_time(out);
    strbuf_printf(out, " %s %s: ", level_names[line->level], line->source);
    add_escaped(out, line->message);
    add_escaped(out, strbuf_view(&fields));
    strbuf_free(&fields);
}

static void write_json(strbuf *out, const log_line *line) {
    size_t skipped = str_starts_with(str_of(line->source), STR("rank ")) ? strlen("rank ") : 0;
    strbuf_add(out, STR("{\"time\":\""));
    add_time(out);
    strbuf_printf(out, "\",\"level\":\"%s\",\"rank\":\"%s\",\"message\":", level_names[line->level],
                  line->source + skipped);
    json_write_string(out, line->message);
    for (size_t i = 0; i < line->field_count; i++) {
        strbuf_printf(out, ",\"%s\":", line->fields[i].name);
        add_value(out, &line->fields[i], false);
    }
    strbuf_add_char(out, '}');
}

void log_line_write(strbuf *out, const log_line *line, log_format format) {
    (format == LOG_FORMAT_JSON ? write_json : write_text)(out, line);
    strbuf_add_char(out, '\n');
}

void log_line_write_for_parent(strbuf *out, const log_line *line) {
    strbuf_add(out, str_of(level_marks[line->level]));
    add_escaped(out, line->message);
    strbuf_add_char(out, '\n');
}

static bool mentions(str text, const char *words) {
    return memmem(text.ptr, text.len, words, strlen(words));
}

log_line log_line_of_child(str text) {
    for (size_t level = 0; level < COUNT_OF(level_marks); level++) {
        str mark = str_of(level_marks[level]);
        if (str_starts_with(text, mark)) {
            return (log_line){.level = (log_level)level, .message = str_slice(text, mark.len, text.len)};
        }
    }
    /* NCCL speaks when NCCL_DEBUG asks it to. Other libraries do only when something is wrong. */
    bool routine = mentions(text, "NCCL ") && !mentions(text, "NCCL WARN");
    return (log_line){.level = routine ? LOG_LEVEL_INFO : LOG_LEVEL_WARNING, .message = text};
}
