/* The grammar that holds a reply: to the form that the request asks of its answer, and to its tools' schemas. Internal
 * to lib/api; any thread may call it. */
#pragma once

#include "lib/api/fields.h"

/* Reads the fields by which vLLM, SGLang and llama.cpp constrain an answer, once the protocol has read its own. Two
 * constraints are refused, unless one only asks for JSON and the other gives its schema. */
MUST_USE status api_constraint_read(api_fields *fields);
/* Whether `name` is one of those fields. */
bool api_constraint_has_field(str name);

/* Fills the request's grammar, or leaves it empty if the model is free. The request has its prompts and its turn's
 * rules. */
MUST_USE status api_constraint_settle(api_request *request, const api_fields *fields);
