/* /tokenize and /detokenize, with vLLM's bodies. Each appends its reply to `out`, or sets `fault`. Any thread may call
 * them. */
#pragma once

#include "lib/api/model.h"

MUST_USE status api_tokenize(strbuf *out, api_fault *fault, const api_model *model, str body);
MUST_USE status api_detokenize(strbuf *out, api_fault *fault, const api_model *model, str body);
