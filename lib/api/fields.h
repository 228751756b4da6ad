/* The fields of every request body, checked one by one against a table. Internal to lib/api. Any thread may read a
 * body; the result is its caller's. */
#pragma once

#include "lib/api/model.h"
#include "lib/api/openai/request.h"

typedef enum {
    BODY_CHAT = 1 << 0,
    BODY_COMPLETION = 1 << 1,
    BODY_TOKENIZE = 1 << 2,
    BODY_DETOKENIZE = 1 << 3,
    BODY_LOAD = 1 << 4,
    BODY_UNLOAD = 1 << 5,
    BODY_DEFAULTS = 1 << 6, /* no request, but the model's generation config */
} body_kind;

typedef enum { OPTION_UNSET = -1, OPTION_NO, OPTION_YES } optional_bool;

enum { FIELD_UNSET = -1 };

/* What `tools`, `tool_choice` and `parallel_tool_calls` allow a reply. */
typedef struct {
    const call_format *format; /* NULL for no calls */
    json allowed;              /* tools */
    bool required, parallel;
} api_calls;

/* A field that is absent or null holds its default. The trees are NULL then, and live in `pool`. */
typedef struct {
    arena pool;
    const api_model *model;
    api_fault *fault;
    api_options options;
    sampling_params sampling;
    int32_t max_tokens; /* or FIELD_UNSET */
    int32_t best_of;    /* or FIELD_UNSET */
    optional_bool add_special_tokens;
    bool seeded, chat_logprobs, ignore_eos, add_generation_prompt, return_token_strs;
    const json *prompt, *messages, *template_kwargs, *tokens, *stop, *stop_token_ids, *logit_bias, *cache_salt;
    const json *response_format;
    const json *lora_name, *lora_path;
    bool load_inplace;
    const json *tools, *tool_choice;
    /* Found while the messages are read. */
    api_calls calls;
    const call_format *history_format; /* if they hold calls or results */
    size_t argument_values;
    reasoning_start reasoning;
} api_fields;

/* `out` must be freed whatever the result. */
MUST_USE status api_fields_read(api_fields *out, api_fault *fault, const api_model *model, body_kind kind, str body);
void api_fields_free(api_fields *fields);

/* Appends an array of ids from the field `param`, each below `id_limit`. */
MUST_USE status api_fields_read_ids(int32_vec *out, api_fault *fault, const char *param, const json *array,
                                    int32_t id_limit);
