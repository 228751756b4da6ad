/* /v1/messages/count_tokens. Any thread may call it. */
#pragma once

#include "lib/api/model.h"

/* Appends the reply to `out`, or sets `fault`. */
MUST_USE status api_count_tokens(strbuf *out, api_fault *fault, const api_model *model, str body);
