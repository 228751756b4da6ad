/* The served model as requests see it, and the routes that describe it. It borrows everything from its creator and
 * never changes, so any thread may use it. */
#pragma once

#include "lib/api/error.h"
#include "lib/text/chat_template.h"
#include "lib/text/tokenizer.h"

typedef struct {
    const char *const *names; /* the first is the model's own, the others are aliases */
    size_t name_count;
    const char *root; /* the folder or hub id */
    int64_t created;  /* Unix time */
    const tokenizer *tokenizer;
    const chat_template *chat_template;
    const json *template_kwargs;  /* the operator's, or NULL */
    const int32_vec *stop_tokens; /* that end a turn */
    int32_t vocab_size;           /* rows of the embedding, which the tokenizer's ids may exceed or not fill */
    int32_t max_context;
} api_model;

/* Points `out` at the model's own copy of `name`, or fails with a 404. */
MUST_USE status api_model_find(const char **out, api_fault *fault, const api_model *model, str name);

/* The bodies of /v1/models/NAME, /v1/models and /tokenizer_info. */
void api_model_write(strbuf *out, const api_model *model, const char *name);
void api_model_write_list(strbuf *out, const api_model *model);
void api_model_write_tokenizer_info(strbuf *out, const api_model *model);
