#include "lib/base/log.h"

#include <errno.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>
#include <utf8proc.h>

#include "lib/base/str.h"

static const char *const level_names[] = {"debug", "info", "warning", "error"};

static char log_source[32] = "lockstepd";
static log_level log_threshold = LOG_LEVEL_INFO;

void log_setup(const char *source, log_level threshold) {
    snprintf(log_source, sizeof log_source, "%s", source);
    log_threshold = threshold;
}

static void add_time(strbuf *line) {
    struct timespec now;
    struct tm utc;
    char seconds[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &utc));
    strbuf_printf(line, "%s.%03ldZ", seconds, now.tv_nsec / 1000000);
}

static bool is_control(utf8proc_int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

static void add_escaped(strbuf *line, str text) {
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text.ptr;
    for (size_t at = 0; at < text.len;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t width = utf8proc_iterate(bytes + at, (utf8proc_ssize_t)(text.len - at), &character);
        if (width > 0 && !is_control(character)) {
            strbuf_add(line, str_slice(text, at, at + (size_t)width));
            at += (size_t)width;
        } else if (bytes[at] == '\n') {
            strbuf_add(line, STR("\\n"));
            at++;
        } else {
            strbuf_printf(line, "\\x%02x", bytes[at++]);
        }
    }
}

void log_write(log_level level, const char *format, ...) {
    if (level < log_threshold) {
        return;
    }
    int callers_errno = errno;
    strbuf message = {0}, line = {0};
    va_list arguments;
    va_start(arguments, format);
    strbuf_vprintf(&message, format, arguments);
    va_end(arguments);

    add_time(&line);
    strbuf_printf(&line, " %s %s: ", level_names[level], log_source);
    add_escaped(&line, strbuf_view(&message));
    strbuf_add_char(&line, '\n');
    /* One write keeps the lines of threads and ranks apart. A log that cannot be written stops nothing. */
    while (write(STDERR_FILENO, line.ptr, line.len) < 0 && errno == EINTR) {
    }
    strbuf_free(&line);
    strbuf_free(&message);
    errno = callers_errno;
}
