/* vLLM's bodies for loading and unloading an adapter. Any thread may read one. */
#pragma once

#include "lib/api/model.h"

typedef struct {
    api_adapter_name name; /* not empty */
    /* Only for a load. */
    char *path; /* not empty; the caller frees it */
    bool in_place;
} api_adapter_order;

/* After an error `fault` is set, and there is nothing to free. */
MUST_USE status api_load_parse(api_adapter_order *out, api_fault *fault, const api_model *model, str body);
MUST_USE status api_unload_parse(api_adapter_order *out, api_fault *fault, const api_model *model, str body);
