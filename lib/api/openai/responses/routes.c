#include "lib/api/openai/responses/routes.h"

#include "lib/api/openai/responses/input.h"
#include "lib/api/openai/responses/output.h"
#include "lib/api/prompt.h"
#include "lib/api/protocol.h"

static status not_found(api_fault *fault, str id) {
    if (str_contains(id, STR("/"))) {
        *fault = (api_fault){404, NULL, "unknown_url"};
        return status_fail(STATUS_NOT_FOUND, "There is no route below /v1/responses/ID.");
    }
    *fault = (api_fault){404, NULL, "response_not_found"};
    return input_not_stored("Response", id);
}

status api_response_get(strbuf *out, api_fault *fault, const api_model *model, const content_hash *sender, str id) {
    response_id parsed;
    response_record *found =
        response_id_parse(&parsed, id) ? response_store_find(model->responses, sender, parsed) : NULL;
    if (!found) {
        return not_found(fault, id);
    }
    outbox composed = {0};
    output_write_response(&composed, (output_source){found, NULL}, found->output, STR("null"));
    outbox_drain(&composed, out, SIZE_MAX);
    outbox_free(&composed);
    response_record_release(found);
    return STATUS_OK;
}

status api_response_delete(strbuf *out, api_fault *fault, const api_model *model, const content_hash *sender, str id) {
    response_id parsed;
    if (!response_id_parse(&parsed, id) || !response_store_delete(model->responses, sender, parsed)) {
        return not_found(fault, id);
    }
    strbuf_printf(out, "{\"id\":\"%.*s\",\"object\":\"response.deleted\",\"deleted\":true}", STR_ARG(id));
    return STATUS_OK;
}

static status count_tokens(strbuf *out, api_fields *fields) {
    TRY(api_responses.read(fields, fields->body));
    int32_vec ids = {0};
    bool too_long = false;
    status error = api_prompt_encode(&ids, NULL, &too_long, fields, NULL, API_MAX_TOKENIZED);
    if (!error && too_long) {
        error = api_refuse(fields->fault, "input", "The input has more than %d tokens.", API_MAX_TOKENIZED);
    }
    if (!error) {
        strbuf_printf(out, "{\"object\":\"response.input_tokens\",\"input_tokens\":%zu}", ids.count);
    }
    VEC_FREE(&ids);
    return error;
}

status api_response_count_tokens(strbuf *out, api_fault *fault, const api_model *model, str body, api_stamp stamp) {
    api_fields fields;
    status error = api_fields_read(&fields, fault, model, api_responses.kind, body);
    fields.stamp = &stamp;
    error = error ? error : count_tokens(out, &fields);
    if (fields.state) {
        api_responses.free_state(fields.state);
    }
    api_fields_free(&fields);
    return error;
}
