/* `allowed_token_ids` and `bad_words`, as the tokens by which the leader narrows a generation's masks. Internal to
 * lib/api; any thread may call these. */
#pragma once

#include "lib/api/fields.h"

/* Fills the request's allowed tokens and bad words, and refuses them if they leave no first token. The request has its
 * options and its stop tokens. */
MUST_USE status api_token_filter_read(api_request *request, const api_fields *fields);
/* What the leader's masks take for each choice, beside its copy of the two lists. */
size_t api_token_filter_mask_bytes(const api_request *request);
