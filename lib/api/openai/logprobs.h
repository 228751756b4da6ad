/* The `logprobs` member of a choice, written a slice at a time: for a long scored prompt it runs to many megabytes.
 * Internal to lib/api; a writer borrows its choice and owns nothing. */
#pragma once

#include "lib/api/choice.h"

/* Covers the choice's tokens [first, end). The rest starts zeroed. */
typedef struct {
    const api_choice *choice;
    size_t first, end;
    size_t column, written;
} logprobs_writer;

/* Appends until the value is whole, and then returns true, or until `out` holds `enough` bytes. */
bool logprobs_write(logprobs_writer *writer, strbuf *out, size_t enough);
