/* A request's messages, checked and put through the chat template. Internal to lib/api; any thread may call it. */
#pragma once

#include "lib/api/fields.h"

/* Fills the empty `out` from `fields->messages`, and leaves it empty on failure. */
MUST_USE status api_messages_render(chat_prompt *out, api_fields *fields);
