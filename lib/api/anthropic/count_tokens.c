#include "lib/api/anthropic/count_tokens.h"

#include "lib/api/anthropic/body.h"
#include "lib/api/prompt.h"

/* Agents count in order to learn whether a conversation still fits, so the context is no limit here. */
static status count(strbuf *out, int32_vec *ids, api_fields *fields) {
    TRY(anthropic_read_prompt(&(message_wishes){0}, fields, fields->body));
    bool too_long = false;
    TRY(api_prompt_encode(ids, NULL, &too_long, fields, NULL, API_MAX_TOKENIZED));
    if (too_long) {
        return api_refuse(fields->fault, fields->prompt_field, "The prompt has more than %d tokens.",
                          API_MAX_TOKENIZED);
    }
    strbuf_printf(out, "{\"input_tokens\":%zu}", ids->count);
    return STATUS_OK;
}

status api_count_tokens(strbuf *out, api_fault *fault, const api_model *model, str body) {
    api_fields fields;
    int32_vec ids = {0};
    status error = api_fields_read(&fields, fault, model, BODY_AGENT, body);
    error = error ? error : count(out, &ids, &fields);
    VEC_FREE(&ids);
    api_fields_free(&fields);
    return error;
}
