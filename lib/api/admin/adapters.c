#include "lib/api/admin/adapters.h"

#include <string.h>

#include "lib/api/fields.h"

static status read_order(api_adapter_order *out, const api_fields *fields, body_kind kind) {
    TRY(api_field_check_name(fields->fault, "lora_name", fields->lora_name, API_MAX_ADAPTER_NAME_BYTES));
    str name = fields->lora_name->text;
    memcpy(out->name.text, name.ptr, name.len);
    if (kind == BODY_UNLOAD) {
        return STATUS_OK;
    }
    if (api_model_own_name(fields->model, name)) {
        return api_refuse(fields->fault, "lora_name", "'%s' is a name of the base model.", out->name.text);
    }
    TRY(api_field_check_name(fields->fault, "lora_path", fields->lora_path, API_MAX_ADAPTER_PATH_BYTES));
    out->path = str_copy(fields->lora_path->text);
    out->in_place = fields->load_inplace;
    return STATUS_OK;
}

static status parse(api_adapter_order *out, api_fault *fault, const api_model *model, str body, body_kind kind) {
    *out = (api_adapter_order){0};
    api_fields fields;
    status error = api_fields_read(&fields, fault, model, kind, body);
    if (!error) {
        error = read_order(out, &fields, kind);
    }
    api_fields_free(&fields);
    return error;
}

status api_load_parse(api_adapter_order *out, api_fault *fault, const api_model *model, str body) {
    return parse(out, fault, model, body, BODY_LOAD);
}

status api_unload_parse(api_adapter_order *out, api_fault *fault, const api_model *model, str body) {
    return parse(out, fault, model, body, BODY_UNLOAD);
}
