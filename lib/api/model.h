/* The served model as requests see it, and the routes that describe it. It borrows everything from its creator and
 * never changes, so any thread may use it. Only `root`, `commit` and `content_hash` follow the weights, and belong to
 * the thread that sets them. */
#pragma once

#include "lib/api/checked_grammars.h"
#include "lib/api/error.h"
#include "lib/api/limits.h"
#include "lib/chat/format.h"

typedef struct response_store response_store;

/* How the model's inputs become embeddings, as its sentence-transformers files say. */
typedef struct {
    int32_t width;       /* of the ranks' vectors; 0 if the model gives none, and then only `fault` may be set */
    int32_t dimensions;  /* of those in a reply, unless the request sets them */
    int32_t max_tokens;  /* of an input; 0 if only the context bounds it */
    int32_t end_token;   /* ends every text although the tokenizer may not add it; or TOKEN_NONE */
    str prompt;          /* goes before every text */
    bool normalizes;     /* to a length of one */
    bool truncates_left; /* an input that is cut short keeps its end */
    const char *fault;   /* why it gives none although it has such files, or NULL */
} api_embedder;

typedef struct {
    const char *const *names; /* the first is the model's own, the others are aliases */
    size_t name_count;
    const char *unlisted_name;         /* or NULL: requests may use it too, but nobody is told of it */
    const char *root;                  /* the folder or hub id, or a name that stands for the folder */
    const char *commit, *content_hash; /* in hexadecimal; the first is empty unless the model came from the hub */
    int64_t created;                   /* Unix time */
    const tokenizer *tokenizer;
    const chat_format *chat;
    const json *generation_config; /* that api_check_generation_config has passed, or NULL */
    const int32_vec *stop_tokens;  /* that end a turn */
    checked_grammars *grammars;    /* or NULL; it changes, under its own lock */
    response_store *responses;     /* likewise */
    int32_t vocab_size;            /* rows of the embedding, which the tokenizer's ids may exceed or not fill */
    int32_t max_context;
    api_embedder embedder;
    bool only_embeds;  /* it has no head, so it cannot generate */
    bool has_adapters; /* a name that is not its own may be an adapter's, which is for the caller to find out */
    /* An adapter may have a tokenizer of its own. With this, reading a body that names one stops at once, with an error
     * that api_model_is_deferred knows. The caller then reads it again, with the adapter's model. */
    bool defers_adapters;
} api_model;

typedef struct {
    char text[API_MAX_ADAPTER_NAME_BYTES + 1]; /* empty for the base model */
} api_adapter_name;

/* Checks those members of `object`, which may be NULL, that become defaults of a request's sampling fields, and lists
 * them for a reader in `applied`. */
MUST_USE status api_check_generation_config(strbuf *applied, const json *object);

/* The most tokens of an input to embed. */
int32_t api_model_input_limit(const api_model *model);
/* The 400 for a request to generate, if the model only embeds. */
MUST_USE status api_model_check_generates(api_fault *fault, const api_model *model);

/* The model's own copy of `name`, or NULL. */
const char *api_model_own_name(const api_model *model, str name);
/* The 404 for a name that is neither the model's nor an adapter's. */
MUST_USE __attribute__((returns_nonnull)) status api_model_unknown(api_fault *fault, const api_model *model, str name);

/* The error of `defers_adapters`. The second tells it from any other, and then fills `name`. */
MUST_USE status api_model_defer(api_fault *fault, const api_adapter_name *name);
bool api_model_is_deferred(api_adapter_name *name, api_fault fault, status error);

/* What replies call a version of the weights, as their `system_fingerprint`. */
typedef struct {
    char text[sizeof "fp_0123456789ab"];
} api_fingerprint;

api_fingerprint api_fingerprint_of(const char *weights_hash);

/* The members "commit" and "content_hash", without braces. Both are null for a zeroed model. */
void api_model_write_identity(strbuf *out, const api_model *model);
/* The entries of /v1/models, and the body of /tokenizer_info. */
void api_model_write(strbuf *out, const api_model *model, const char *name);
void api_model_write_adapter(strbuf *out, const api_model *model, const char *name, const char *root, int64_t created);
void api_model_write_tokenizer_info(strbuf *out, const api_model *model);
