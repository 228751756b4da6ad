/* The fields that change what OpenAI, vLLM, SGLang or llama.cpp answers, and that this server does not implement. To
 * ignore one would give a wrong result in silence. Internal to lib/api; any thread may call it. */
#pragma once

#include "lib/api/fields.h"

/* Refuses the first such field of the body by name, unless its value would change nothing. */
MUST_USE status api_refuse_unsupported(const api_fields *fields);
