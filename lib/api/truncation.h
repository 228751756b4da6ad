/* `truncate_prompt_tokens` and `truncation_side`. Internal to lib/api; any thread may call it. */
#pragma once

#include "lib/api/fields.h"

/* Cuts a prompt to the length that the fields ask for, if any, and returns whether it lost tokens. If the tokenizer was
 * asked to add its special tokens, those stay, unless they alone are too many. */
bool api_truncate(int32_vec *tokens, const api_fields *fields, bool has_special_tokens);
