#include "lib/base/status.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"
#include "lib/base/str.h"

/* "<format>", or "<format>: <cause>". */
PRINTF_LIKE(3, 0) static status compose(status_code code, const char *cause, const char *format, va_list arguments) {
    strbuf text = {0};
    strbuf_vprintf(&text, format, arguments);
    if (cause) {
        strbuf_printf(&text, ": %s", cause);
    }
    status error = mem_alloc(1, sizeof *error + text.len + 1);
    error->code = code;
    memcpy(error->message, strbuf_view(&text).ptr, text.len);
    strbuf_free(&text);
    return error;
}

status status_fail(status_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    status error = compose(code, NULL, format, arguments);
    va_end(arguments);
    return error;
}

status status_errno(const char *format, ...) {
    int number = errno;
    char scratch[128];
    const char *cause = strerror_r(number, scratch, sizeof scratch);
    va_list arguments;
    va_start(arguments, format);
    status error = compose(number == ENOENT ? STATUS_NOT_FOUND : STATUS_IO, cause, format, arguments);
    va_end(arguments);
    return error;
}

status status_context(status cause, const char *format, ...) {
    if (!cause) {
        return STATUS_OK;
    }
    va_list arguments;
    va_start(arguments, format);
    status error = compose(cause->code, cause->message, format, arguments);
    va_end(arguments);
    status_free(cause);
    return error;
}

void status_free(status error) {
    free(error);
}
