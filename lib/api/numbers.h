/* The numbers of a reply, as JSON. Pure. */
#pragma once

#include <stdint.h>

#include "lib/base/str.h"

/* Several times faster than printf, which matters for arrays of ids and for every streamed token. */
void api_write_count(strbuf *out, size_t count);
/* An array of ids that are not negative. */
void api_write_ids(strbuf *out, const int32_t *ids, size_t count);
/* With every digit of the float. JSON has no infinity, so like OpenAI it goes no lower than -9999. */
void api_write_logprob(strbuf *out, float logprob);
