/* The routes beside POST /v1/responses, which is the protocol api_responses. Any thread may call these. Each appends
 * its reply to `out`, or sets `fault`. A `sender` is as in an api_stamp. */
#pragma once

#include "lib/api/request.h"

/* GET and DELETE /v1/responses/ID. */
MUST_USE status api_response_get(strbuf *out, api_fault *fault, const api_model *model, const content_hash *sender,
                                 str id);
MUST_USE status api_response_delete(strbuf *out, api_fault *fault, const api_model *model, const content_hash *sender,
                                    str id);

/* POST /v1/responses/input_tokens. */
MUST_USE status api_response_count_tokens(strbuf *out, api_fault *fault, const api_model *model, str body,
                                          api_stamp stamp);
