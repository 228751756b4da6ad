/* SGLang's body and reply for new weights of the model. Any thread may call these. */
#pragma once

#include "lib/api/protocol.h"

typedef struct {
    char *path;  /* not empty; the caller frees it */
    bool aborts; /* the open requests */
} api_weights_order;

/* After an error `fault` is set, and there is nothing to free. It refuses a long body unread, so it is always quick. */
MUST_USE status api_update_parse(api_weights_order *out, api_fault *fault, const api_model *model, str body);
/* `model` has the new weights. */
void api_update_write_success(strbuf *out, const api_model *model);

/* It has only `write_error`, whose body is both SGLang's and OpenAI's. */
extern const api_protocol api_weight_updates;
