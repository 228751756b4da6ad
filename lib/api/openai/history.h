/* The tool calls and results among a request's messages, put as chat templates expect them. Internal to lib/api; any
 * thread may call these, and what they make lives in the fields' pool. */
#pragma once

#include "lib/api/fields.h"

/* Each call becomes {"id", "type", "function": {"name", "arguments"}}, with its arguments as an object. */
MUST_USE status api_history_read_calls(json *out, api_fields *fields, const json *calls);
/* A message's `tool_call_id`, changed as its call's id is. */
MUST_USE status api_history_read_id(json *out, api_fields *fields, const json *id);
/* For a template that takes one call a turn: gives each call an assistant's message of its own, which its result
 * follows. The messages have been read. */
void api_history_separate_calls(json *messages, api_fields *fields);
/* For a template that takes text or calls in a turn, but not both: leaves only the calls. False if no turn has both. */
bool api_history_drop_remarks(json *messages, api_fields *fields);
