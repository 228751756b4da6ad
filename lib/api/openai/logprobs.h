/* The `logprobs` and `prompt_logprobs` of a choice, written a slice at a time: for a long scored prompt they run to
 * many megabytes. Internal to lib/api; a writer borrows its choice and owns nothing. */
#pragma once

#include "lib/api/choice.h"

typedef struct logprobs_column logprobs_column;

typedef struct {
    const api_choice *choice;
    const logprobs_column *column; /* NULL once all is written */
    size_t first, end;             /* tokens */
    size_t written;                /* items of the column */
} logprobs_writer;

/* The value of `logprobs` for the choice's tokens [first, end), or nothing if the request asks for none. */
logprobs_writer logprobs_start(const api_choice *choice, size_t first, size_t end);
/* The member `prompt_logprobs` as vLLM has it, with a comma before it; or nothing if the request asks for none. */
logprobs_writer prompt_logprobs_start(const api_choice *choice);
/* Appends until all is written, and then returns true, or until `out` holds `enough` bytes. */
bool logprobs_write(logprobs_writer *writer, strbuf *out, size_t enough);
