/* OpenAI's errors. A status carries the message, and an api_fault beside it the rest. Pure: any thread may call these.
 */
#pragma once

#include "lib/base/str.h"

/* Its strings are static. */
typedef struct {
    int http_status;
    const char *param; /* the field at fault, or NULL */
    const char *code;  /* or NULL */
} api_fault;

/* Makes `fault` a 400 about `param` and returns the message. */
MUST_USE __attribute__((returns_nonnull)) status api_refuse(api_fault *fault, const char *param, const char *format,
                                                            ...) PRINTF_LIKE(3, 4);
/* The same for a field or value that is not implemented. */
MUST_USE __attribute__((returns_nonnull)) status api_unsupported(api_fault *fault, const char *param, str what);
/* The same for a part of a message whose type is not text, such as an image. */
MUST_USE __attribute__((returns_nonnull)) status api_not_text(api_fault *fault, const char *param, str type);
/* The same for a required field that is absent. */
MUST_USE __attribute__((returns_nonnull)) status api_missing(api_fault *fault, const char *param);
/* Makes `fault` a 400 about `param` if `cause` is an error, and passes `cause` through. */
MUST_USE status api_blame(api_fault *fault, const char *param, status cause);

/* Appends the body of a refusal, in the form of some protocol. */
typedef void api_error_writer(strbuf *out, api_fault fault, const char *message);

/* OpenAI's form: {"error": {...}}. */
void api_error_write(strbuf *out, api_fault fault, const char *message);
