#include "lib/api/error.h"

#include "lib/base/json.h"

status api_refuse(api_fault *fault, const char *param, const char *format, ...) {
    strbuf message = {0};
    va_list arguments;
    va_start(arguments, format);
    strbuf_vprintf(&message, format, arguments);
    va_end(arguments);
    status error = status_fail(STATUS_INVALID, "%s", strbuf_view(&message).ptr);
    strbuf_free(&message);
    *fault = (api_fault){400, param, "invalid_value"};
    return error;
}

status api_unsupported(api_fault *fault, const char *param, str what) {
    *fault = (api_fault){400, param, "unsupported_parameter"};
    return status_fail(STATUS_UNSUPPORTED, "'%.*s' is not supported by this server.", STR_ARG(str_excerpt(what, 80)));
}

status api_not_text(api_fault *fault, const char *param, str type) {
    *fault = (api_fault){400, param, "unsupported_parameter"};
    return status_fail(
        STATUS_UNSUPPORTED,
        "'%.*s' is not supported by this server, which reads only text: no images, audio, video or files. "
        "If the model has a vision or audio tower, that is not loaded.",
        STR_ARG(str_excerpt(type, 80)));
}

status api_missing(api_fault *fault, const char *param) {
    *fault = (api_fault){400, param, "missing_required_parameter"};
    return status_fail(STATUS_INVALID, "'%s' is required.", param);
}

status api_blame(api_fault *fault, const char *param, status cause) {
    if (cause) {
        *fault = (api_fault){400, param, "invalid_value"};
    }
    return cause;
}

static const char *error_type(int http_status) {
    if (http_status >= 500) {
        return "server_error";
    }
    return http_status == 429 ? "rate_limit_error" : "invalid_request_error";
}

static void write_optional(strbuf *out, const char *key, const char *value) {
    strbuf_printf(out, ",\"%s\":", key);
    if (value) {
        json_write_string(out, str_of(value));
    } else {
        strbuf_add(out, STR("null"));
    }
}

void api_error_write(strbuf *out, api_fault fault, const char *message) {
    strbuf_add(out, STR("{\"error\":{\"message\":"));
    json_write_string(out, str_of(message));
    write_optional(out, "type", error_type(fault.http_status));
    write_optional(out, "param", fault.param);
    write_optional(out, "code", fault.code);
    strbuf_add(out, STR("}}"));
}
