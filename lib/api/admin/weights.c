#include "lib/api/admin/weights.h"

enum { MAX_BODY_BYTES = 64 << 10 };

static status read_order(api_weights_order *out, api_fields *fields) {
    const json *path, *format, *aborts, *keeps_pause;
    TRY(api_field_get(&path, fields, fields->body, "model_path", JSON_STRING));
    TRY(api_field_get(&format, fields, fields->body, "load_format", JSON_STRING));
    TRY(api_field_get(&aborts, fields, fields->body, "abort_all_requests", JSON_BOOL));
    TRY(api_field_get(&keeps_pause, fields, fields->body, "keep_pause", JSON_BOOL));
    TRY(api_field_check_name(fields->fault, "model_path", path, API_MAX_ADAPTER_PATH_BYTES));
    if (format && !json_is_text(format, "auto") && !json_is_text(format, "safetensors")) {
        return api_refuse(fields->fault, "load_format", "'load_format' may only be auto or safetensors.");
    }
    if (keeps_pause && keeps_pause->boolean) {
        return api_refuse(fields->fault, "keep_pause",
                          "'keep_pause' is not supported. To stay idle after an update, post to /sleep before it.");
    }
    *out = (api_weights_order){str_copy(path->text), aborts && aborts->boolean};
    return STATUS_OK;
}

status api_update_parse(api_weights_order *out, api_fault *fault, const api_model *model, str body) {
    if (body.len > MAX_BODY_BYTES) {
        return api_refuse(fault, NULL, "This route's body may have at most %d bytes.", MAX_BODY_BYTES);
    }
    api_fields fields;
    status error = api_fields_read(&fields, fault, model, BODY_UPDATE, body);
    error = error ? error : read_order(out, &fields);
    api_fields_free(&fields);
    return error;
}

/* No request is paused for an update: each finishes on its weights. */
static void write_outcome(strbuf *out, bool success, const char *message) {
    strbuf_printf(out, "\"success\":%s,\"message\":", success ? "true" : "false");
    json_write_string(out, str_of(message));
    strbuf_add(out, STR(",\"num_paused_requests\":0"));
}

void api_update_write_success(strbuf *out, const api_model *model) {
    strbuf_add_char(out, '{');
    write_outcome(out, true, "The new weights are served.");
    strbuf_printf(out, ",\"system_fingerprint\":\"%s\",", api_fingerprint_of(model->content_hash).text);
    api_model_write_identity(out, model);
    strbuf_add_char(out, '}');
}

static void write_error(strbuf *out, api_fault fault, const char *message) {
    api_error_write(out, fault, message);
    out->ptr[out->len - 1] = ','; /* in place of the object's closing brace */
    write_outcome(out, false, message);
    strbuf_add_char(out, '}');
}

const api_protocol api_weight_updates = {.kind = BODY_UPDATE, .write_error = write_error};
