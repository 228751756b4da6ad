#include "lib/api/openai/tokenize.h"

#include "lib/api/limits.h"
#include "lib/api/numbers.h"
#include "lib/api/openai/messages.h"
#include "lib/api/openai/tools.h"
#include "lib/api/prompt.h"

typedef status token_route(strbuf *out, int32_vec *ids, api_fields *fields);

static void write_token_names(strbuf *out, const tokenizer *vocabulary, const int32_vec *ids) {
    strbuf_add_char(out, '[');
    VEC_EACH (id, ids) {
        strbuf_add(out, id == ids->items ? STR("") : STR(","));
        json_write_string(out, tokenizer_token_name(vocabulary, *id));
    }
    strbuf_add_char(out, ']');
}

static status tokenize(strbuf *out, int32_vec *ids, api_fields *fields) {
    if (!fields->prompt == !fields->messages) {
        return api_refuse(fields->fault, "prompt", "Give either 'prompt' or 'messages'.");
    }
    if (fields->messages) {
        fields->prompt_field = "messages";
        TRY(openai_read_tools(fields));
        TRY(openai_read_messages(fields));
    }
    bool too_long = false;
    TRY(api_prompt_encode(ids, NULL, &too_long, fields, fields->prompt, API_MAX_TOKENIZED));
    if (too_long) {
        return api_refuse(fields->fault, fields->prompt_field, "The text has more than %d tokens.", API_MAX_TOKENIZED);
    }
    strbuf_printf(out, "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":", ids->count, fields->model->max_context);
    api_write_ids(out, ids->items, ids->count);
    strbuf_add(out, STR(",\"token_strs\":"));
    if (fields->return_token_strs) {
        write_token_names(out, fields->model->tokenizer, ids);
    } else {
        strbuf_add(out, STR("null"));
    }
    strbuf_add_char(out, '}');
    return STATUS_OK;
}

static status detokenize(strbuf *out, int32_vec *ids, api_fields *fields) {
    const tokenizer *vocabulary = fields->model->tokenizer;
    if (!fields->tokens) {
        return api_refuse(fields->fault, "tokens", "'tokens' is required.");
    }
    /* Whatever the model can sample or /tokenize can give. */
    int32_t id_limit = MAX_OF(fields->model->vocab_size, tokenizer_vocab_size(vocabulary));
    TRY(api_fields_read_ids(ids, fields->fault, "tokens", fields->tokens, id_limit));
    size_t bytes = 0;
    VEC_EACH (id, ids) {
        bytes += tokenizer_token_bytes(vocabulary, *id).len;
    }
    if (bytes > API_MAX_DETOKENIZED) {
        return api_refuse(fields->fault, "tokens", "The text would have more than %d bytes.", API_MAX_DETOKENIZED);
    }
    strbuf text = {0};
    tokenizer_decode(vocabulary, &text, ids->items, ids->count, false);
    strbuf_add(out, STR("{\"prompt\":"));
    json_write_string(out, strbuf_view(&text));
    strbuf_add_char(out, '}');
    strbuf_free(&text);
    return STATUS_OK;
}

static status answer(strbuf *out, api_fault *fault, const api_model *model, str body, body_kind kind,
                     token_route *route) {
    api_fields fields;
    int32_vec ids = {0};
    status error = api_fields_read(&fields, fault, model, kind, body);
    error = error ? error : route(out, &ids, &fields);
    VEC_FREE(&ids);
    api_fields_free(&fields);
    return error;
}

status api_tokenize(strbuf *out, api_fault *fault, const api_model *model, str body) {
    return answer(out, fault, model, body, BODY_TOKENIZE, tokenize);
}

status api_detokenize(strbuf *out, api_fault *fault, const api_model *model, str body) {
    return answer(out, fault, model, body, BODY_DETOKENIZE, detokenize);
}
