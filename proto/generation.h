/* What the front asks of the leader, and what comes back. One generation is one choice of one prompt; everything that
 * the leader knows about it follows from these fields, so it can be submitted again after any number of tokens. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/str.h"
#include "lib/base/vec.h"

enum {
    GENERATION_MAX_TOP_LOGPROBS = 20,
    GENERATION_MAX_BIASES = 1024,
    GENERATION_MAX_STOP_TOKENS = 1024,
    CONTENT_HASH_BYTES = 32,
};

/* A collision-resistant hash. All zeros stands for no content. */
typedef struct {
    uint8_t bytes[CONTENT_HASH_BYTES];
} content_hash;

typedef struct {
    uint64_t seed;
    uint32_t choice;   /* with the seed, keys the noise */
    int32_t top_k;     /* 0 keeps every token */
    float temperature; /* 0 is greedy */
    float top_p, min_p;
    float repetition_penalty, presence_penalty, frequency_penalty;
} sampling_params;

typedef struct {
    int32_t token;
    float value;
} token_value;

typedef VEC(token_value) token_value_vec;

typedef struct {
    uint64_t id; /* never reused while the front runs */
    /* The scheduler shares the model among tenants, and a tenant's part among its requests. */
    uint64_t tenant;        /* stands for the client's key; 0 without one */
    uint64_t request_id;    /* the same in all choices and prompts of one request */
    int64_t priority;       /* among its tenant's requests, the lowest goes first; the same throughout a request */
    int32_vec tokens;       /* the prompt, then any tokens generated so far; never empty */
    int32_t prompt_tokens;  /* how many of them are the prompt */
    int32_t max_tokens;     /* counted from the prompt's end; 0 only with score_prompt or embeds */
    int32_t min_tokens;     /* stop tokens cannot be sampled until this many are generated */
    int32_vec stop_tokens;  /* the request's, and the model's end-of-turn ids unless it ignores those */
    token_value_vec biases; /* no token twice */
    sampling_params sampling;
    int32_t top_logprobs; /* alternatives reported with each token; -1 for no logprobs at all */
    bool score_prompt;    /* report the logprob of every prompt token but the first */
    bool embeds;          /* report the prompt's embedding, and nothing else: it neither scores nor generates */
    /* Cached KV is shared only between generations that agree in both hashes. */
    content_hash adapter, cache_salt;
    int32_t adapter_units; /* the room that its adapter takes in the pool; 0 for the base model */
    VEC(char) grammar;     /* the source of the one that holds its generated tokens (lib/text/grammar.h), or empty */
    /* With a grammar: its adapter's added tokens (lib/text/grammar/lexicon_changes.h), or empty. */
    VEC(char) lexicon_changes;
    int32_t vocab_size; /* its adapter's, or the model's, where masks have room for more; 0 for all that they have */
    /* These narrow the masks too, with or without a grammar. */
    int32_vec allowed_tokens; /* the only ones that may be generated, in rising order; empty allows all */
    int32_vec bad_words;      /* runs of tokens that may not be generated, each followed by -1 */
} generation;

typedef enum {
    EVENT_PROMPT_SCORE, /* in order, each once, before any EVENT_TOKEN */
    EVENT_TOKEN,
    EVENT_EMBEDDING, /* the only event of a generation that embeds, with FINISH_STOP */
    EVENT_END,       /* an end without a token: max_tokens of 0, a grammar's end, or a failure */
    /* It has left the queue, and has a slot. Only its id is set, and only the metrics take note. It comes before its
     * other events, and again whenever the generation has been submitted anew. */
    EVENT_START,
} event_kind;

typedef enum {
    FINISH_NONE,
    FINISH_STOP, /* the event's token is a stop token; or without a token, its grammar is at its end */
    FINISH_LENGTH,
    FINISH_NOT_FINITE,   /* the logits, or the embedding, held NaN or infinity */
    FINISH_GRAMMAR,      /* its grammar could not be followed, and the leader has logged why */
    FINISH_NO_TOKEN,     /* its allowed tokens and bad words, with its grammar, leave nothing to sample */
    FINISH_REFUSED,      /* the scheduler would not take it, for the event's `cause` */
    FINISH_FAULTS,       /* it made the ranks crash again and again; only the front says so */
    FINISH_WEIGHTS_LOST, /* no replica can run the weights that it began on any more; likewise */
} finish_reason;

/* A generation's last event is the first whose `finish` is set. A cancelled one just stops. */
typedef struct {
    uint64_t id;
    event_kind kind;
    finish_reason finish;
    int32_t token;
    float logprob; /* the model's own, before temperature, biases and penalties; set if logprobs were asked for */
    int32_t top_count;
    token_value top[GENERATION_MAX_TOP_LOGPROBS]; /* most likely first */
    int32_t cached_tokens; /* of the prompt, taken from the prefix cache; the same in all its events */
    str cause;             /* set only with FINISH_REFUSED; borrowed from whoever reports the event */
    str embedding;         /* set only in EVENT_EMBEDDING, and borrowed likewise: floats, which may be unaligned */
} generation_event;

typedef VEC(generation_event) generation_event_vec;

/* Whether masks limit the tokens that may be sampled for it. */
static inline bool generation_is_masked(const generation *request) {
    return request->grammar.count + request->allowed_tokens.count + request->bad_words.count > 0 &&
           request->max_tokens > 0;
}

static inline generation generation_copy(const generation *request) {
    generation copy = *request;
    VEC_DETACH(&copy.tokens);
    VEC_DETACH(&copy.stop_tokens);
    VEC_DETACH(&copy.biases);
    VEC_DETACH(&copy.grammar);
    VEC_DETACH(&copy.lexicon_changes);
    VEC_DETACH(&copy.allowed_tokens);
    VEC_DETACH(&copy.bad_words);
    return copy;
}

static inline void generation_free(generation *request) {
    VEC_FREE(&request->tokens);
    VEC_FREE(&request->stop_tokens);
    VEC_FREE(&request->biases);
    VEC_FREE(&request->grammar);
    VEC_FREE(&request->lexicon_changes);
    VEC_FREE(&request->allowed_tokens);
    VEC_FREE(&request->bad_words);
}
