/* The grammar that holds a reply: to the form that the request asks of its answer, and to its tools' schemas. Internal
 * to lib/api; any thread may call it. */
#pragma once

#include "lib/api/fields.h"

/* Fills the request's grammar, or leaves it empty if the model is free. The request has its prompts and its turn's
 * rules. */
MUST_USE status api_constraint_settle(api_request *request, const api_fields *fields);
