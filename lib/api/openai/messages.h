/* The `messages` of OpenAI's chats. Internal to lib/api; any thread may call it. */
#pragma once

#include "lib/api/fields.h"

/* Checks `fields->messages`, and adds them to the fields' conversation. */
MUST_USE status openai_read_messages(api_fields *fields);
