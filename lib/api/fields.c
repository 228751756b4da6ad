#include "lib/api/fields.h"

#include <math.h>
#include <string.h>

#include "lib/api/limits.h"
#include "lib/api/unsupported.h"

enum {
    BODY_SAMPLING = BODY_ANY_REPLY | BODY_DEFAULTS,
    BODY_WITH_MODEL = BODY_ANY_REPLY | BODY_EMBEDDINGS | BODY_TOKENIZE | BODY_DETOKENIZE,
};

typedef struct field field;
typedef status field_reader(api_fields *fields, const field *row, const json *value);

struct field {
    const char *name;
    unsigned bodies; /* of body_kind */
    field_reader *read;
    size_t offset; /* in api_fields */
    double min, max;
};

static void *target(api_fields *fields, const field *row) {
    return (char *)fields + row->offset;
}

static status wrong_type(api_fields *fields, const field *row, const json *value, const char *expected) {
    status error = api_refuse(fields->fault, row->name, "'%s' must be %s, not %s.", row->name, expected,
                              json_type_name(value->type));
    fields->fault->code = "invalid_type";
    return error;
}

/* Clients whose language has one type of number may write 16.0 for 16. */
static bool is_whole(const json *value) {
    return json_is(value, JSON_INTEGER) || (json_is(value, JSON_REAL) && value->real == floor(value->real));
}

static status check_range(api_fields *fields, const field *row, const json *value) {
    double number = json_number(value);
    if (number >= row->min && number <= row->max) {
        return STATUS_OK;
    }
    if (isinf(row->max)) {
        return api_refuse(fields->fault, row->name, "'%s' must be at least %g, not %g.", row->name, row->min, number);
    }
    return api_refuse(fields->fault, row->name, "'%s' must be from %g to %g, not %g.", row->name, row->min, row->max,
                      number);
}

static status read_bool(api_fields *fields, const field *row, const json *value) {
    if (!json_is(value, JSON_BOOL)) {
        return wrong_type(fields, row, value, "true or false");
    }
    *(bool *)target(fields, row) = value->boolean;
    return STATUS_OK;
}

static status read_optional_bool(api_fields *fields, const field *row, const json *value) {
    if (!json_is(value, JSON_BOOL)) {
        return wrong_type(fields, row, value, "true or false");
    }
    *(optional_bool *)target(fields, row) = value->boolean ? OPTION_YES : OPTION_NO;
    return STATUS_OK;
}

/* Saturates: every count that has no maximum here is far past the context or the vocabulary by then. */
static status take_integer(int32_t *out, api_fields *fields, const field *row, const json *value) {
    if (!is_whole(value)) {
        return wrong_type(fields, row, value, "an integer");
    }
    TRY(check_range(fields, row, value));
    *out = (int32_t)fmin(json_number(value), INT32_MAX);
    return STATUS_OK;
}

static status read_integer(api_fields *fields, const field *row, const json *value) {
    return take_integer(target(fields, row), fields, row, value);
}

static status read_integer_or_false(api_fields *fields, const field *row, const json *value) {
    return json_is(value, JSON_BOOL) && !value->boolean ? STATUS_OK : read_integer(fields, row, value);
}

static status read_float(api_fields *fields, const field *row, const json *value) {
    if (!json_is_number(value)) {
        return wrong_type(fields, row, value, "a number");
    }
    TRY(check_range(fields, row, value));
    *(float *)target(fields, row) = (float)json_number(value);
    return STATUS_OK;
}

static status keep_tree(api_fields *fields, const field *row, const json *value, bool fits, const char *expected) {
    if (!fits) {
        return wrong_type(fields, row, value, expected);
    }
    *(const json **)target(fields, row) = value;
    return STATUS_OK;
}

static status read_array(api_fields *fields, const field *row, const json *value) {
    return keep_tree(fields, row, value, json_is(value, JSON_ARRAY), "an array");
}

static status read_object(api_fields *fields, const field *row, const json *value) {
    return keep_tree(fields, row, value, json_is(value, JSON_OBJECT), "an object");
}

static status read_string(api_fields *fields, const field *row, const json *value) {
    return keep_tree(fields, row, value, json_is(value, JSON_STRING), "a string");
}

static status read_string_or_array(api_fields *fields, const field *row, const json *value) {
    bool fits = json_is(value, JSON_STRING) || json_is(value, JSON_ARRAY);
    return keep_tree(fields, row, value, fits, "a string or an array");
}

static status read_string_or_object(api_fields *fields, const field *row, const json *value) {
    bool fits = json_is(value, JSON_STRING) || json_is(value, JSON_OBJECT);
    return keep_tree(fields, row, value, fits, "a string or an object");
}

static status read_model(api_fields *fields, const field *row, const json *value) {
    if (!json_is(value, JSON_STRING)) {
        return wrong_type(fields, row, value, "a string");
    }
    str name = value->text;
    const char *own = api_model_own_name(fields->model, name);
    if (own) {
        fields->options.model_name = own;
        return STATUS_OK;
    }
    bool fits = name.len > 0 && name.len <= API_MAX_ADAPTER_NAME_BYTES && !memchr(name.ptr, '\0', name.len);
    if (!fits || !fields->model->has_adapters) {
        return api_model_unknown(fields->fault, fields->model, name);
    }
    memcpy(fields->options.adapter.text, name.ptr, name.len);
    return STATUS_OK;
}

/* SGLang's clients name the base in `model`, and the adapter here. */
static status read_adapter(api_fields *fields, const field *row, const json *value) {
    const char *named = fields->options.adapter.text;
    if (json_is_text(value, "") || json_is_text(value, named)) {
        return STATUS_OK;
    }
    if (*named && json_is(value, JSON_STRING)) {
        return api_refuse(fields->fault, row->name, "Beside '%s', 'model' must be the base model's name, `%s`.",
                          row->name, fields->model->names[0]);
    }
    return read_model(fields, row, value);
}

static status read_int64(api_fields *fields, const field *row, const json *value) {
    bool exact_real = json_is(value, JSON_REAL) && is_whole(value) && fabs(value->real) <= 0x1p53;
    if (!json_is(value, JSON_INTEGER) && !exact_real) {
        return api_refuse(fields->fault, row->name, "'%s' must be an integer from -2^63 to 2^63-1.", row->name);
    }
    *(int64_t *)target(fields, row) = exact_real ? (int64_t)value->real : value->integer;
    return STATUS_OK;
}

static status read_seed(api_fields *fields, const field *row, const json *value) {
    fields->seeded = true;
    return read_int64(fields, row, value);
}

/* In llama.cpp, -1 stands for no limit. */
static status read_n_predict(api_fields *fields, const field *row, const json *value) {
    TRY(read_integer(fields, row, value));
    if (fields->max_tokens == 0 && fields->options.chat) {
        return api_refuse(fields->fault, row->name, "'%s' must be -1 or at least 1 in a chat.", row->name);
    }
    fields->lowers_max_tokens = fields->max_tokens == FIELD_UNSET;
    return STATUS_OK;
}

static status read_truncation(api_fields *fields, const field *row, const json *value) {
    TRY(read_integer(fields, row, value));
    return fields->truncate_to != 0 ? STATUS_OK
                                    : api_refuse(fields->fault, row->name, "'%s' must be -1 or at least 1.", row->name);
}

static status read_truncation_side(api_fields *fields, const field *row, const json *value) {
    fields->truncates_right = json_is_text(value, "right");
    return fields->truncates_right || json_is_text(value, "left")
               ? STATUS_OK
               : api_refuse(fields->fault, row->name, "'%s' must be \"left\" or \"right\".", row->name);
}

static status read_continuation(api_fields *fields, const field *row, const json *value) {
    TRY(read_bool(fields, row, value));
    if (fields->continue_final_message && fields->add_generation_prompt &&
        json_get(fields->body, "add_generation_prompt")) {
        return api_refuse(fields->fault, row->name, "'%s' and 'add_generation_prompt' cannot both be true.", row->name);
    }
    return STATUS_OK;
}

/* Templates write the word into their own text, so only known ones may pass. */
status api_fields_set_effort(api_fields *fields, const char *param, const json *value) {
    static const char *const efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
    for (size_t i = 0; i < COUNT_OF(efforts); i++) {
        if (json_is_text(value, efforts[i])) {
            fields->talk.reasoning_effort = value->text;
            fields->talk.thinking = i == 0 ? THINKING_OFF : THINKING_ON;
            return STATUS_OK;
        }
    }
    return value ? api_refuse(fields->fault, param,
                              "The effort in '%s' must be none, minimal, low, medium, high, xhigh or max.", param)
                 : STATUS_OK;
}

static status read_effort(api_fields *fields, const field *row, const json *value) {
    return api_fields_set_effort(fields, row->name, value);
}

/* Gateways send {effort, enabled, exclude} as `reasoning`, and {type, effort} as `thinking`. Either may also give a
 * budget of tokens, which only says here that the model is to think. */
static status read_reasoning(api_fields *fields, const field *row, const json *value) {
    conversation *talk = &fields->talk;
    if (json_is(value, JSON_BOOL)) {
        talk->thinking = value->boolean ? THINKING_ON : THINKING_OFF;
        return STATUS_OK;
    }
    if (!json_is(value, JSON_OBJECT)) {
        return wrong_type(fields, row, value, "an object");
    }
    const json *enabled = NULL, *exclude = NULL, *type = json_get(value, "type");
    int32_t budget = FIELD_UNSET;
    TRY(status_context(api_field_get(&enabled, fields, value, "enabled", JSON_BOOL), "%s", row->name));
    TRY(status_context(api_field_get(&exclude, fields, value, "exclude", JSON_BOOL), "%s", row->name));
    TRY(status_context(api_field_integer(&budget, fields, value, "max_tokens", -1, INFINITY), "%s", row->name));
    bool is_off = json_is_text(type, "disabled");
    if (type && !is_off && !json_is_text(type, "enabled") && !json_is_text(type, "adaptive")) {
        return api_refuse(fields->fault, row->name, "The 'type' of '%s' must be enabled, adaptive or disabled.",
                          row->name);
    }
    if (enabled || type || budget != FIELD_UNSET) {
        talk->thinking = THINKING_ON;
    }
    TRY(api_fields_set_effort(fields, row->name, json_get(value, "effort")));
    if (is_off || (enabled && !enabled->boolean) || budget == 0) {
        talk->thinking = THINKING_OFF;
    }
    fields->options.include_reasoning &= !exclude || !exclude->boolean;
    return STATUS_OK;
}

static status read_rows(api_fields *fields, const json *object, const field *rows, size_t count, unsigned kind) {
    for (const field *row = rows; row != rows + count; row++) {
        const json *value = row->bodies & kind ? json_get(object, row->name) : NULL;
        if (value) {
            TRY(row->read(fields, row, value));
        }
    }
    return STATUS_OK;
}

#define AT(member) .offset = offsetof(api_fields, member)

static status read_stream_options(api_fields *fields, const field *row, const json *value) {
    static const field rows[] = {
        {"include_usage", BODY_GENERATE, read_bool, AT(options.include_usage)},
        {"continuous_usage_stats", BODY_GENERATE, read_bool, AT(options.continuous_usage)},
    };
    if (!json_is(value, JSON_OBJECT)) {
        return wrong_type(fields, row, value, "an object");
    }
    return read_rows(fields, value, rows, COUNT_OF(rows), BODY_GENERATE);
}

/* Read in this order, so max_completion_tokens wins over max_tokens, and both over the names that SGLang and llama.cpp
 * have for the same. The fields that constrain the answer are in constraint.c, and those that are refused in
 * unsupported.c. Any other is ignored. */
static const field body_fields[] = {
    {"model", BODY_WITH_MODEL, .read = read_model},
    {"lora_path", BODY_ANY_REPLY | BODY_EMBEDDINGS, .read = read_adapter},
    {"prompt", BODY_COMPLETION, read_string_or_array, AT(prompt)},
    {"prompt", BODY_TOKENIZE, read_string, AT(prompt)},
    {"messages", BODY_MESSAGES, read_array, AT(messages)},
    {"tokens", BODY_DETOKENIZE, read_array, AT(tokens)},
    {"add_generation_prompt", BODY_MESSAGES, read_bool, AT(add_generation_prompt)},
    {"continue_final_message", BODY_MESSAGES, read_continuation, AT(continue_final_message)},
    {"add_special_tokens", BODY_GENERATE | BODY_EMBEDDINGS | BODY_TOKENIZE, read_optional_bool, AT(add_special_tokens)},
    {"chat_template_kwargs", BODY_MESSAGES | BODY_AGENT, read_object, AT(talk.kwargs)},
    {"reasoning_effort", BODY_MESSAGES | BODY_AGENT, .read = read_effort},
    {"include_reasoning", BODY_CHAT, read_bool, AT(options.include_reasoning)},
    {"reasoning", BODY_MESSAGES, .read = read_reasoning},
    {"thinking", BODY_MESSAGES, .read = read_reasoning},
    {"truncate_prompt_tokens", BODY_GENERATE, read_truncation, AT(truncate_to), -1, INFINITY},
    {"truncation_side", BODY_GENERATE, .read = read_truncation_side},
    {"tools", BODY_MESSAGES, read_array, AT(tools)},
    {"tool_choice", BODY_CHAT, read_string_or_object, AT(tool_choice)},
    {"return_token_strs", BODY_TOKENIZE, read_bool, AT(return_token_strs)},

    {"max_new_tokens", BODY_GENERATE, read_integer, AT(max_tokens), 1, INFINITY},
    {"n_predict", BODY_GENERATE, read_n_predict, AT(max_tokens), -1, INFINITY},
    {"min_new_tokens", BODY_ANY_REPLY, read_integer, AT(options.min_tokens), 0, INFINITY},
    {"n_cmpl", BODY_GENERATE, read_integer, AT(options.n), 1, API_MAX_N},
    {"repeat_penalty", BODY_ANY_REPLY, read_float, AT(sampling.repetition_penalty), 0.01, 100},
    {"no_stop_trim", BODY_ANY_REPLY, read_bool, AT(options.include_stop)},

    {"max_tokens", BODY_COMPLETION, read_integer, AT(max_tokens), 0, INFINITY},
    {"max_tokens", BODY_CHAT, read_integer, AT(max_tokens), 1, INFINITY},
    {"max_completion_tokens", BODY_GENERATE, read_integer, AT(max_tokens), 1, INFINITY},
    {"min_tokens", BODY_ANY_REPLY, read_integer, AT(options.min_tokens), 0, INFINITY},
    {"n", BODY_GENERATE, read_integer, AT(options.n), 1, API_MAX_N},
    {"best_of", BODY_GENERATE, read_integer, AT(best_of), 1, INFINITY},
    {"stop", BODY_ANY_REPLY, read_string_or_array, AT(stop)},
    {"stop_token_ids", BODY_ANY_REPLY, read_array, AT(stop_token_ids)},
    {"ignore_eos", BODY_ANY_REPLY, read_bool, AT(ignore_eos)},

    {"temperature", BODY_SAMPLING, read_float, AT(sampling.temperature), 0, 100},
    {"top_p", BODY_SAMPLING, read_float, AT(sampling.top_p), 0, 1},
    {"top_k", BODY_SAMPLING, read_integer, AT(sampling.top_k), -1, INFINITY},
    {"min_p", BODY_SAMPLING, read_float, AT(sampling.min_p), 0, 1},
    {"presence_penalty", BODY_ANY_REPLY, read_float, AT(sampling.presence_penalty), -2, 2},
    {"frequency_penalty", BODY_ANY_REPLY, read_float, AT(sampling.frequency_penalty), -2, 2},
    {"repetition_penalty", BODY_SAMPLING, read_float, AT(sampling.repetition_penalty), 0.01, 100},
    {"logit_bias", BODY_ANY_REPLY, read_object, AT(logit_bias)},
    {"allowed_token_ids", BODY_ANY_REPLY, read_array, AT(allowed_token_ids)},
    {"bad_words", BODY_ANY_REPLY, read_array, AT(bad_words)},
    {"seed", BODY_ANY_REPLY, read_seed, AT(sampling.seed)},
    {"cache_salt", BODY_ANY_REPLY | BODY_EMBEDDINGS, read_string, AT(cache_salt)},
    {"priority", BODY_ANY_REPLY | BODY_EMBEDDINGS, read_int64, AT(options.priority)},

    {"stream", BODY_ANY_REPLY, read_bool, AT(options.stream)},
    {"stream_options", BODY_GENERATE, .read = read_stream_options},
    {"echo", BODY_COMPLETION, read_bool, AT(options.echo)},
    {"logprobs", BODY_COMPLETION, read_integer_or_false, AT(options.top_logprobs), 0, GENERATION_MAX_TOP_LOGPROBS},
    {"logprobs", BODY_CHAT, read_bool, AT(chat_logprobs)},
    {"top_logprobs", BODY_CHAT, read_integer, AT(options.top_logprobs), 0, GENERATION_MAX_TOP_LOGPROBS},
    {"prompt_logprobs", BODY_GENERATE, read_integer, AT(options.prompt_logprobs), 0, GENERATION_MAX_TOP_LOGPROBS},
    {"return_tokens_as_token_ids", BODY_GENERATE, read_bool, AT(options.tokens_as_ids)},
    {"skip_special_tokens", BODY_ANY_REPLY, read_bool, AT(options.skip_special_tokens)},
    {"include_stop_str_in_output", BODY_ANY_REPLY, read_bool, AT(options.include_stop)},
    {"return_token_ids", BODY_GENERATE, read_bool, AT(options.return_token_ids)},

    {"lora_name", BODY_LOAD | BODY_UNLOAD, read_string, AT(lora_name)},
    {"lora_path", BODY_LOAD, read_string, AT(lora_path)},
    {"load_inplace", BODY_LOAD, read_bool, AT(load_inplace)},
};

static status parse_object(const json **root, api_fields *fields, str body) {
    status error = status_context(json_parse(root, &fields->pool, body, API_MAX_JSON_VALUES),
                                  "The request body cannot be read as JSON");
    if (!error && !json_is(*root, JSON_OBJECT)) {
        error = status_fail(STATUS_INVALID, "The request body must be a JSON object, not %s.",
                            json_type_name((*root)->type));
    }
    if (error) {
        *fields->fault = (api_fault){400, NULL, "invalid_json"};
    }
    return error;
}

status api_fields_read(api_fields *out, api_fault *fault, const api_model *model, body_kind kind, str body) {
    *out = (api_fields){
        .model = model,
        .fault = fault,
        .kind = kind,
        .options = {.model_name = model->names[0],
                    .chat = kind & (BODY_CHAT | BODY_AGENT),
                    .n = 1,
                    .top_logprobs = FIELD_UNSET,
                    .prompt_logprobs = FIELD_UNSET,
                    .skip_special_tokens = true,
                    .include_reasoning = true},
        .sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
        .max_tokens = FIELD_UNSET,
        .best_of = FIELD_UNSET,
        .add_special_tokens = OPTION_UNSET,
        .add_generation_prompt = true,
        .prompt_field = kind & (BODY_CHAT | BODY_AGENT) ? "messages" : "prompt",
    };
    TRY(parse_object(&out->body, out, body));
    TRY(read_rows(out, model->generation_config, body_fields, COUNT_OF(body_fields), BODY_DEFAULTS));
    TRY(read_rows(out, out->body, body_fields, COUNT_OF(body_fields), kind));
    TRY(api_refuse_unsupported(out));
    return *out->options.adapter.text && model->defers_adapters ? api_model_defer(fault, &out->options.adapter)
                                                                : STATUS_OK;
}

status api_check_generation_config(strbuf *applied, const json *object) {
    api_fields fields = {.fault = &(api_fault){0}};
    for (const field *row = body_fields; row != body_fields + COUNT_OF(body_fields); row++) {
        const json *value = row->bodies & BODY_DEFAULTS ? json_get(object, row->name) : NULL;
        if (value) {
            TRY(row->read(&fields, row, value));
            strbuf_printf(applied, "%s%s %g", applied->len ? ", " : "", row->name, json_number(value));
        }
    }
    return STATUS_OK;
}

void api_fields_free(api_fields *fields) {
    conversation_free(&fields->talk);
    arena_free(&fields->pool);
}

status api_field_get(const json **out, api_fields *fields, const json *object, const char *name, json_type type) {
    *out = json_get(object, name);
    if (*out && (*out)->type != type) {
        return wrong_type(fields, &(field){.name = name}, *out,
                          type == JSON_BOOL ? "true or false" : json_type_name(type));
    }
    return STATUS_OK;
}

status api_field_integer(int32_t *out, api_fields *fields, const json *object, const char *name, double min,
                         double max) {
    const json *value = json_get(object, name);
    return value ? take_integer(out, fields, &(field){.name = name, .min = min, .max = max}, value) : STATUS_OK;
}

status api_field_check_name(api_fault *fault, const char *param, const json *value, size_t max_bytes) {
    if (!value || value->text.len == 0) {
        return api_missing(fault, param);
    }
    if (value->text.len > max_bytes || memchr(value->text.ptr, '\0', value->text.len)) {
        return api_refuse(fault, param, "'%s' may have at most %zu bytes, and no NUL.", param, max_bytes);
    }
    return STATUS_OK;
}

status api_fields_read_ids(int32_vec *out, api_fault *fault, const char *param, const json *array, int32_t id_limit) {
    VEC_RESERVE(out, array->count);
    JSON_EACH (item, array) {
        if (!is_whole(item)) {
            return api_refuse(fault, param, "'%s' holds %s where a token id belongs.", param,
                              json_type_name(item->type));
        }
        double id = json_number(item);
        if (id < 0 || id >= id_limit) {
            return api_refuse(fault, param, "'%s' holds the token id %.15g, but this model's ids are from 0 to %d.",
                              param, id, id_limit - 1);
        }
        VEC_PUSH(out, (int32_t)id);
    }
    return STATUS_OK;
}
