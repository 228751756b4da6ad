/* The `tools`, `tool_choice` and `parallel_tool_calls` of OpenAI's chats. Internal to lib/api; any thread may call
 * these, in this order. */
#pragma once

#include "lib/api/fields.h"

MUST_USE status openai_read_tools(api_fields *fields);
MUST_USE status openai_read_tool_choice(api_fields *fields, const json *body);
