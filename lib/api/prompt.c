#include "lib/api/prompt.h"

#include <inttypes.h>

#include "lib/api/characters.h"
#include "lib/api/truncation.h"
#include "lib/chat/rendering.h"
#include "lib/chat/syntax.h"
#include "lib/text/detokenizer.h"

/* A prompt is counted up to this many contexts, so that the usual overflow can say by how much. */
enum { CONTEXTS_COUNTED = 2 };

/* Gateways recognise the error by the words "maximum context length", and coding agents compact their conversation
 * only on "prompt is too long" with its two numbers. Where max_tokens is lowered to fit, the prompt is always the
 * cause. `bound` is empty if `prompt_tokens` is its exact length. */
static status context_exceeded(const api_fields *fields, const char *bound, int64_t prompt_tokens, char *detail) {
    const char *field = fields->prompt_field;
    int32_t context = fields->model->max_context;
    *fields->fault = (api_fault){400, field, "context_length_exceeded"};
    char *opening = fields->lowers_max_tokens ? str_format("prompt is too long: %s%" PRId64 " tokens > %d maximum. ",
                                                           bound, prompt_tokens, context - 1)
                                              : NULL;
    status error = status_fail(STATUS_LIMIT,
                               "%sThis model's maximum context length is %d tokens. However, you requested %s. Please "
                               "reduce the length of the %s or completion.",
                               opening ? opening : "", context, detail, field);
    free(opening);
    free(detail);
    return error;
}

status api_prompt_overflow(const api_fields *fields, int64_t prompt_tokens, int64_t completion_tokens) {
    return context_exceeded(fields, "", prompt_tokens,
                            str_format("%" PRId64 " tokens (%" PRId64 " in the %s, %" PRId64 " in the completion)",
                                       prompt_tokens + completion_tokens, prompt_tokens, fields->prompt_field,
                                       completion_tokens));
}

static status render(chat_prompt *out, turn_rules *rules, const api_fields *fields) {
    const chat_format *format = fields->model->chat;
    status error = syntax_check(format, &fields->talk);
    if (error) {
        const char *param = fields->talk.tools.count > 0 ? "tools" : fields->prompt_field;
        *fields->fault = (api_fault){400, param, "unsupported_parameter"};
        return error;
    }
    TRY(api_blame(fields->fault, fields->prompt_field, chat_render(out, format, &fields->talk)));
    if (rules) {
        *rules = turn_rules_make(format, &fields->talk, strbuf_view(&out->text), fields->options.skip_special_tokens);
    }
    return STATUS_OK;
}

status api_prompt_encode(int32_vec *out, turn_rules *rules, bool *too_long, const api_fields *fields,
                         const json *source, size_t max_tokens) {
    chat_prompt rendered = {0};
    TRY(source ? STATUS_OK : render(&rendered, rules, fields));
    encode_options options = {
        /* A template writes its own BOS. */
        .add_special_tokens =
            fields->add_special_tokens == OPTION_UNSET ? source != NULL : fields->add_special_tokens == OPTION_YES,
        .max_tokens = max_tokens,
    };
    status error = source ? tokenizer_encode(fields->model->tokenizer, out, source->text, options)
                          : chat_encode(out, fields->model->chat, &fields->talk, &rendered, options);
    chat_prompt_free(&rendered);
    *too_long = error && error->code == STATUS_LIMIT;
    if (*too_long) {
        status_free(error);
        return STATUS_OK;
    }
    return api_blame(fields->fault, fields->prompt_field, error);
}

static status read_text(api_prompt *out, turn_rules *rules, const api_fields *fields, const json *source) {
    const api_model *model = fields->model;
    const char *field = fields->prompt_field;
    size_t counted = fields->truncate_to ? API_MAX_TOKENIZED : CONTEXTS_COUNTED * (size_t)model->max_context;
    bool too_long = false;
    TRY(api_prompt_encode(&out->tokens, rules, &too_long, fields, source, counted));
    if (too_long) {
        return context_exceeded(fields, "over ", (int64_t)counted,
                                str_format("more than %zu tokens in the %s", counted, field));
    }
    VEC_EACH (id, &out->tokens) {
        if (*id >= model->vocab_size) {
            return api_refuse(fields->fault, field,
                              "'%s' holds the token %.*s (id %d), but this model's ids end at %d.", field,
                              STR_ARG(tokenizer_token_name(model->tokenizer, *id)), *id, model->vocab_size - 1);
        }
    }
    return STATUS_OK;
}

/* How many bytes at the start of `rest` a token stands for. The tokenizer may have added the token, or its space. */
static size_t width_in_text(const tokenizer *vocabulary, int32_t id, str rest) {
    str bytes = tokenizer_token_bytes(vocabulary, id);
    if (str_starts_with(rest, bytes)) {
        return bytes.len;
    }
    if (tokenizer_is_special(vocabulary, id)) {
        return 0;
    }
    size_t added_space = str_starts_with(bytes, STR(" ")) && !str_starts_with(rest, STR(" "));
    return MIN_OF(bytes.len - added_space, rest.len);
}

/* Text is echoed as it was sent, which decoding its tokens would not always give. */
static void echo_text(api_prompt *prompt, const tokenizer *vocabulary, str text) {
    strbuf_add(&prompt->text, text);
    str rest = text;
    size_t begun = 0;
    VEC_EACH (id, &prompt->tokens) {
        bool inside_character = rest.len > 0 && continues_character(rest.ptr[0]);
        VEC_PUSH(&prompt->offsets, (int32_t)(begun - inside_character));
        size_t width = width_in_text(vocabulary, *id, rest);
        begun += count_characters(str_slice(rest, 0, width));
        rest = str_slice(rest, width, rest.len);
    }
    VEC_PUSH(&prompt->offsets, (int32_t)(begun + count_characters(rest)));
}

static void echo_ids(api_prompt *prompt, const tokenizer *vocabulary) {
    detokenizer decoder = detokenizer_start(vocabulary, false, NULL, 0);
    size_t characters = 0;
    VEC_EACH (id, &prompt->tokens) {
        VEC_PUSH(&prompt->offsets, (int32_t)characters);
        size_t before = prompt->text.len;
        detokenizer_push(&decoder, &prompt->text, *id);
        characters += count_characters(str_slice(strbuf_view(&prompt->text), before, prompt->text.len));
    }
    detokenizer_flush(&decoder, &prompt->text);
    VEC_PUSH(&prompt->offsets, (int32_t)count_characters(strbuf_view(&prompt->text)));
}

static status check_not_empty(const api_prompt *prompt, const api_fields *fields) {
    return prompt->tokens.count > 0
               ? STATUS_OK
               : api_refuse(fields->fault, fields->prompt_field, "The prompt is empty: it needs at least one token.");
}

status api_prompt_read_chat(api_prompt *out, turn_rules *rules, const api_fields *fields) {
    TRY(read_text(out, rules, fields, NULL));
    api_truncate(&out->tokens, fields, fields->add_special_tokens == OPTION_YES);
    return check_not_empty(out, fields);
}

status api_prompt_read(api_prompt *out, const api_fields *fields, const json *source) {
    const api_model *model = fields->model;
    bool is_text = json_is(source, JSON_STRING);
    if (is_text) {
        TRY(read_text(out, NULL, fields, source));
    } else if (json_is(source, JSON_ARRAY)) {
        TRY(api_fields_read_ids(&out->tokens, fields->fault, fields->prompt_field, source, model->vocab_size));
    } else {
        return api_refuse(fields->fault, fields->prompt_field,
                          "Each prompt must be a string or an array of token ids, not %s.",
                          json_type_name(source->type));
    }
    bool is_cut = api_truncate(&out->tokens, fields, is_text && fields->add_special_tokens != OPTION_NO);
    TRY(check_not_empty(out, fields));
    if (fields->options.echo && out->tokens.count <= (size_t)model->max_context) {
        is_text && !is_cut ? echo_text(out, model->tokenizer, source->text) : echo_ids(out, model->tokenizer);
    }
    return STATUS_OK;
}

json api_prompt_list(const json *value) {
    bool several = json_is(value, JSON_ARRAY) && value->count > 0 && !json_is_number(&value->items[0]);
    return several ? *value : (json){.items = value, .count = 1};
}
