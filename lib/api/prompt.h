/* From a request's text, token ids or messages to the ids that the model reads. Internal to lib/api; any thread may
 * call it. */
#pragma once

#include "lib/api/fields.h"

/* Tokenizes the string `source`, or the fields' conversation if that is NULL. Sets `too_long`, and appends nothing, if
 * there are more than `max_tokens`. For a conversation it also fills the zeroed `rules`, unless that is NULL. */
MUST_USE status api_prompt_encode(int32_vec *out, turn_rules *rules, bool *too_long, const api_fields *fields,
                                  const json *source, size_t max_tokens);

/* Each fills the zeroed `out`, but for max_tokens: from one prompt of a completion, or from the fields' conversation.
 * The caller frees `out` and `rules` whatever the result. */
MUST_USE status api_prompt_read(api_prompt *out, const api_fields *fields, const json *source);
MUST_USE status api_prompt_read_chat(api_prompt *out, turn_rules *rules, const api_fields *fields);

/* The error for a prompt that does not fit the context together with its completion. */
MUST_USE status api_prompt_overflow(const api_fields *fields, int64_t prompt_tokens, int64_t completion_tokens);

/* The prompts in `value`, which is one prompt or an array of them. An array of numbers is one prompt. */
json api_prompt_list(const json *value);
