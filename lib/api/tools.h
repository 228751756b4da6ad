/* A request's tools and its choice among them, as every protocol has them. Internal to lib/api; any thread may call
 * these. The refusals blame the fields `tools` and `tool_choice`. */
#pragma once

#include "lib/api/fields.h"

/* Checks a tool in the form of OpenAI's chats, {"type": "function", "function": {...}}, which is the form that chat
 * templates know. It joins the fields' conversation, callable. */
MUST_USE status api_tools_add_definition(api_fields *fields, const json *definition);
/* The same for a protocol with another form. Any of the three trees may be NULL. */
MUST_USE status api_tools_add(api_fields *fields, const json *name, const json *description, const json *parameters,
                              bool strict);

/* Once the tools have been added: */

/* Makes none of them callable. */
void api_tools_forbid(api_fields *fields);
/* Makes the tool of that name callable again. */
MUST_USE status api_tools_allow(api_fields *fields, str name);
/* The reply must call a callable tool. */
MUST_USE status api_tools_require(api_fields *fields);
/* The reply is exactly one call of that tool. */
MUST_USE status api_tools_force(api_fields *fields, str name);
