/* A request's messages, checked and put through the chat template. Internal to lib/api; any thread may call it. */
#pragma once

#include "lib/api/fields.h"

/* Fills the empty `out` from the messages and tools, and leaves it empty on failure. Completes `fields`. */
MUST_USE status api_messages_render(chat_prompt *out, api_fields *fields);
