/* From a request's `instructions`, `input` and `previous_response_id` to its conversation. Internal to lib/api; any
 * thread may call these. */
#pragma once

#include "lib/api/fields.h"
#include "lib/api/openai/responses/store.h"

/* A new reference to the response that the request continues, or NULL if it names none. */
MUST_USE status input_find_previous(response_record **out, api_fields *fields);
/* Fills the fields' conversation, which then borrows from the predecessors of `response`. With `keeps`, the response
 * gets a copy of its input. */
MUST_USE status input_read(response_record *response, api_fields *fields, bool keeps);
/* For `truncation: "auto"`, once the conversation is complete: drops its oldest messages until it leaves room for a
 * reply. If even that is not enough, tokenizing the prompt will say so. */
MUST_USE status input_truncate(api_fields *fields);

/* The one message for an id that was never stored, is forgotten or is another key's. `what` is such as "Response". */
MUST_USE __attribute__((returns_nonnull)) status input_not_stored(const char *what, str id);
