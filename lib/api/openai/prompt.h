/* From a request's text, token ids or messages to the ids that the model reads. Internal to lib/api; any thread may
 * call it. */
#pragma once

#include "lib/api/fields.h"

/* Tokenizes the string `source`, or the messages if `source` is `fields->messages`. Sets `too_long`, and appends
 * nothing, if there are more than `max_tokens`. */
MUST_USE status api_prompt_encode(int32_vec *out, bool *too_long, api_fields *fields, const json *source,
                                  size_t max_tokens);

/* Fills the zeroed `out`, but for max_tokens, from one prompt of a completion or from the messages of a chat. The
 * caller frees it whatever the result. */
MUST_USE status api_prompt_read(api_prompt *out, api_fields *fields, const json *source);

/* The error for a prompt that does not fit the context together with its completion. */
MUST_USE status api_prompt_overflow(const api_fields *fields, int64_t prompt_tokens, int64_t completion_tokens);
