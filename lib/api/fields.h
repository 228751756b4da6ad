/* The fields of every request body, checked one by one against a table. Internal to lib/api. Any thread may read a
 * body; the result is its caller's. */
#pragma once

#include "lib/api/model.h"
#include "lib/api/request.h"

typedef enum {
    BODY_CHAT = 1 << 0,
    BODY_COMPLETION = 1 << 1,
    BODY_TOKENIZE = 1 << 2,
    BODY_DETOKENIZE = 1 << 3,
    BODY_LOAD = 1 << 4,
    BODY_UNLOAD = 1 << 5,
    BODY_DEFAULTS = 1 << 6, /* no request, but the model's generation config */
    BODY_AGENT = 1 << 7,    /* Responses and Anthropic's messages, which share the model, stream and sampling fields */
    BODY_EMBEDDINGS = 1 << 8,
    BODY_UPDATE = 1 << 9,

    BODY_GENERATE = BODY_CHAT | BODY_COMPLETION,
    BODY_ANY_REPLY = BODY_GENERATE | BODY_AGENT,
    BODY_MESSAGES = BODY_CHAT | BODY_TOKENIZE,
} body_kind;

typedef enum { OPTION_UNSET = -1, OPTION_NO, OPTION_YES } optional_bool;

enum { FIELD_UNSET = -1 };

typedef enum {
    CONSTRAINT_NONE,
    CONSTRAINT_OBJECT,
    CONSTRAINT_SCHEMA,
    CONSTRAINT_REGEX,
    CONSTRAINT_CHOICE
} constraint_kind;

/* The form that the text of an answer must have. */
typedef struct {
    constraint_kind kind;
    const json *value; /* the schema, the pattern, or the array of strings */
    const char *param; /* the field that asked for it */
} api_constraint;

/* A field that is absent or null holds its default. The trees are NULL then, and live in `pool`. */
typedef struct {
    arena pool;
    const api_model *model;
    api_fault *fault;
    body_kind kind;
    const json *body;
    const api_stamp *stamp; /* only while a protocol reads */
    api_options options;
    sampling_params sampling;
    int32_t max_tokens;  /* or FIELD_UNSET */
    int32_t best_of;     /* or FIELD_UNSET */
    int32_t truncate_to; /* tokens of each prompt; 0 keeps all, and -1 as many as fit until the request settles it */
    bool truncates_right, continue_final_message;
    optional_bool add_special_tokens;
    bool seeded, chat_logprobs, ignore_eos, add_generation_prompt, return_token_strs;
    const json *prompt, *messages, *tokens, *stop, *stop_token_ids, *logit_bias, *cache_salt;
    const json *allowed_token_ids, *bad_words;
    const json *lora_name, *lora_path;
    bool load_inplace;
    const json *tools, *tool_choice;

    /* A protocol fills these, and may change those above. */
    conversation talk;        /* if `options.chat` */
    const char *prompt_field; /* what errors call the prompt or the conversation */
    api_constraint constraint;
    bool lowers_max_tokens; /* to what fits the context, where a chat would be refused */
    void *state;            /* as in an api_request */
    size_t state_bytes;
} api_fields;

/* `out` must be freed whatever the result. */
MUST_USE status api_fields_read(api_fields *out, api_fault *fault, const api_model *model, body_kind kind, str body);
void api_fields_free(api_fields *fields);

/* For a protocol's own fields. Each checks the member `name`, which is static, of an object that may be NULL. If the
 * member is absent or null, the first sets `out` to NULL and the second leaves it alone. */
MUST_USE status api_field_get(const json **out, api_fields *fields, const json *object, const char *name,
                              json_type type);
MUST_USE status api_field_integer(int32_t *out, api_fields *fields, const json *object, const char *name, double min,
                                  double max);

/* For a name or a path that is required. `value` is a string, or NULL. */
MUST_USE status api_field_check_name(api_fault *fault, const char *param, const json *value, size_t max_bytes);

/* Sets the conversation's reasoning effort from the field `param`, and turns its thinking on, or off for "none". A NULL
 * value changes nothing. */
MUST_USE status api_fields_set_effort(api_fields *fields, const char *param, const json *value);

/* Appends an array of ids from the field `param`, each below `id_limit`. */
MUST_USE status api_fields_read_ids(int32_vec *out, api_fault *fault, const char *param, const json *array,
                                    int32_t id_limit);
