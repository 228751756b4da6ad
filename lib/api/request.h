/* A request for the model in any protocol, validated and tokenized. Any thread may parse one. Its caller owns it, it
 * does not change afterwards, and it borrows only the model. */
#pragma once

#include "lib/api/model.h"
#include "lib/api/stop.h"
#include "lib/chat/turn_parser.h"
#include "proto/generation.h"

typedef struct api_protocol api_protocol;

typedef struct {
    const char *model_name; /* the one that the client used, unless it named an adapter */
    api_adapter_name adapter;
    int64_t priority;
    int32_t n, min_tokens;
    /* Counts of alternatives, or -1 for no logprobs at all. The model has one for the prompt and the reply. */
    int32_t top_logprobs;    /* that it reports with each token: enough for both of the next */
    int32_t listed_logprobs; /* in `logprobs` */
    int32_t prompt_logprobs; /* in `prompt_logprobs` */
    bool scores_prompt;
    bool chat;              /* its prompt is a conversation */
    bool keeps_first_space; /* which a SentencePiece decoder drops at the start of a text */
    bool follows_pattern;   /* or a choice of texts, which then counts on that space after any prompt */
    bool stream, echo;
    bool include_usage, continuous_usage;
    bool skip_special_tokens, include_stop, return_token_ids, tokens_as_ids, include_reasoning;
} api_options;

/* What a reply gives as its `model`. */
static inline str api_options_model(const api_options *options) {
    return str_of(*options->adapter.text ? options->adapter.text : options->model_name);
}

typedef struct {
    int32_vec tokens;
    int32_t max_tokens;
    /* Only with echo. */
    strbuf text;
    int32_vec offsets; /* of each token in `text`, in characters; then the length of `text` */
} api_prompt;

/* What a request's body does not say. The caller chooses the random parts. */
typedef struct {
    uint64_t id[2];
    uint64_t seed;       /* for a request that has none */
    int64_t created;     /* Unix time */
    content_hash sender; /* the digest of the client's key, or zeros without one */
    /* Unless this is NULL, a schema gets only a moment to compile. If that is too little, parsing sets it and fails. */
    bool *ran_out;
} api_stamp;

typedef struct {
    const api_model *model;
    const api_protocol *protocol;
    void *state;        /* what the protocol keeps from the body for its writer, or NULL */
    size_t state_bytes; /* about how much memory that and the writer need, beside the generated text */
    api_stamp stamp;
    api_options options;
    sampling_params sampling;
    bool seeded;
    VEC(api_prompt) prompts;
    stop_set stop_strings;
    int32_vec stop_tokens; /* the request's own, then the model's */
    size_t own_stop_tokens;
    token_value_vec biases;
    int32_vec allowed_tokens, bad_words; /* as in a generation */
    content_hash cache_salt;             /* requests share a cached prompt or grammar only if they agree in it */
    strbuf grammar;                      /* the source of the one that holds each choice, or empty */
    turn_rules turn;
} api_request;

/* After an error `fault` is set, and there is nothing to free. */
MUST_USE status api_request_parse(api_request *out, api_fault *fault, const api_model *model,
                                  const api_protocol *protocol, str body, api_stamp stamp);
void api_request_free(api_request *request);

/* False if a body can neither hold a grammar that must be compiled nor name stored items, and so is as quick to parse
 * as it is short. */
bool api_request_may_compile(str body);

/* Choices are numbered as in the reply: all n of the first prompt, then those of the next. */
size_t api_request_choices(const api_request *request);
const api_prompt *api_request_prompt(const api_request *request, size_t choice);
/* Fills `out`, but for its id and adapter, with arrays borrowed from the request. False if the choice asks nothing of
 * the model. */
bool api_request_generation(generation *out, const api_request *request, size_t choice);
