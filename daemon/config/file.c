#include "daemon/config/file.h"

#include <ctype.h>
#include <ini.h>
#include <string.h>

#include "daemon/config/keys.h"
#include "lib/base/file.h"

enum { MAX_FILE_BYTES = 1 << 20, MAX_LINE_BYTES = 1 << 16 };

typedef struct {
    const char *rest; /* of the file, NUL-terminated */
    int line;
    str section; /* inih's own copy is cut at 49 bytes */
    config_entry_handler *handler;
    void *context;
    status error; /* on `line` */
} reading;

/* A comment starts a word with # or ;, outside quotes. A quote starts a word too, so an apostrophe is none. */
static str without_comment(str text) {
    char quote = 0;
    for (size_t at = 0; at < text.len; at++) {
        char byte = text.ptr[at];
        bool starts_word = at == 0 || isspace((unsigned char)text.ptr[at - 1]);
        if (quote == '"' && byte == '\\') {
            at++;
        } else if (quote) {
            quote = byte == quote ? 0 : quote;
        } else if (byte == '"' || (byte == '\'' && starts_word)) {
            quote = byte;
        } else if ((byte == '#' || byte == ';') && starts_word) {
            return str_trim(str_slice(text, 0, at));
        }
    }
    return text;
}

/* inih reports no heading, and drops whatever follows one on its line. */
static status take_heading(reading *self, str line) {
    const char *bracket = memchr(line.ptr, ']', line.len);
    if (!bracket) {
        return status_fail(STATUS_INVALID, "the section's name lacks its closing ]");
    }
    size_t end = (size_t)(bracket - line.ptr);
    if (without_comment(str_slice(line, end + 1, line.len)).len > 0) {
        return status_fail(STATUS_INVALID, "a [section] needs a line to itself");
    }
    self->section = str_trim(str_slice(line, 1, end));
    TRY(config_check_section(self->section));
    return self->handler(self->context, &(config_entry){.section = self->section, .line = self->line});
}

static char *read_line(char *buffer, int capacity, void *stream) {
    reading *self = stream;
    if (self->error || !*self->rest) {
        return NULL;
    }
    size_t length = strcspn(self->rest, "\r\n");
    /* Trimmed, or inih would take an indented line for more of the value before it. */
    str line = str_trim((str){self->rest, length});
    self->rest += length;
    self->rest += *self->rest == '\r';
    self->rest += *self->rest == '\n';
    self->line++;
    if (line.len >= (size_t)capacity) {
        self->error = status_fail(STATUS_LIMIT, "the line is longer than the limit of %d bytes", capacity - 1);
    } else if (str_starts_with(line, STR("["))) {
        self->error = take_heading(self, line);
    }
    if (self->error) {
        return NULL;
    }
    memcpy(buffer, line.ptr, line.len);
    buffer[line.len] = '\0';
    return buffer;
}

static int take_entry(void *user, const char *section, const char *name, const char *value) {
    (void)section;
    reading *self = user;
    config_entry entry = {self->section, str_of(name), without_comment(str_of(value)), self->line};
    self->error = self->handler(self->context, &entry);
    return !self->error;
}

static status parse(reading *self) {
    ini_max_line = MAX_LINE_BYTES + 1;
    ini_allow_inline_comments = false; /* it would find them inside quotes too */
    ini_stop_on_first_error = true;
    if (ini_parse_stream(read_line, self, take_entry, self) != 0 && !self->error) {
        return status_fail(STATUS_INVALID, "expected KEY = VALUE, a [section], or a comment that starts with #");
    }
    return self->error;
}

/* Text that was copied from a web page has them, and unseen they would become part of a name or a path. */
static void replace_no_break_spaces(strbuf *text) {
    str no_break_space = STR("\xC2\xA0");
    size_t kept = 0;
    for (size_t at = 0; at < text->len; kept++) {
        bool found = str_starts_with(str_slice(strbuf_view(text), at, text->len), no_break_space);
        text->ptr[kept] = (char)(found ? ' ' : text->ptr[at]);
        at += found ? no_break_space.len : 1;
    }
    strbuf_truncate(text, kept);
}

status config_file_read(const char *path, config_entry_handler *handler, void *context) {
    strbuf buffer = {0};
    status error = file_read_text(&buffer, path, MAX_FILE_BYTES);
    replace_no_break_spaces(&buffer);
    str text = strbuf_view(&buffer);
    if (!error && memchr(text.ptr, '\0', text.len)) {
        error = status_fail(STATUS_INVALID, "%s holds NUL bytes; save it as UTF-8 text", path);
    }
    if (!error) {
        reading self = {.rest = text.ptr, .section = STR(""), .handler = handler, .context = context};
        error = parse(&self);
        error = status_context(error, "%s:%d", path, self.line);
    }
    strbuf_free(&buffer);
    return error;
}
