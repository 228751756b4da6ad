/* A chat's `tools` and `tool_choice`, and the grammar of a call. Internal to lib/api; any thread may call these. */
#pragma once

#include "lib/api/fields.h"

/* Checks `fields->tools` and `fields->tool_choice`, and fills `fields->calls`. */
MUST_USE status api_tools_read(api_fields *fields);
/* The format of the template that the request is rendered with, or a refusal of `param`. */
MUST_USE status api_tools_format(const call_format **out, const api_fields *fields, const char *param);

/* Fills the zeroed `out` once the prompt has been read. The caller frees its map. */
void api_turn_rules_make(turn_rules *out, const api_fields *fields);

/* Appends a grammar's parts for the reasoning that may come before anything else. */
void api_grammar_add_reasoning(strbuf *grammar, const api_fields *fields);
/* Appends the parts for the calls that the request allows. Unless `with_schemas`, any object will do as arguments. */
void api_grammar_add_calls(strbuf *grammar, const api_fields *fields, bool with_schemas);
