/* The field `response_format`, as a grammar. Internal to lib/api. Pure: any thread may call these. */
#pragma once

#include "lib/api/error.h"
#include "lib/base/json.h"

/* Appends the parts that hold a reply to `format` to a grammar's source: none for NULL and for plain text. */
MUST_USE status api_response_format_add(strbuf *grammar, api_fault *fault, const json *format);
