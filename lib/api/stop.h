/* Finds stop strings in text that arrives in pieces, in time linear in the text. A set belongs to one request and does
 * not change once built; each choice keeps its own progress. */
#pragma once

#include <stdint.h>

#include "lib/base/str.h"
#include "lib/base/vec.h"

typedef struct {
    str text;
    uint16_t *borders; /* [i]: the longest proper prefix of the first i + 1 bytes that is also their suffix */
} stop_string;

/* A zeroed set is empty. */
typedef VEC(stop_string) stop_set;

/* Copies `text`, which has from 1 to UINT16_MAX bytes. */
void stop_set_add(stop_set *set, str text);
size_t stop_set_bytes(const stop_set *set);
void stop_set_free(stop_set *set);

typedef struct {
    const stop_string *found; /* the one that ends first, and of those the longest; or NULL */
    size_t end;               /* if found: where it ends in the piece */
    size_t held;              /* if not: how many bytes at the end of the whole text may yet begin one */
} stop_match;

/* `progress` has an entry for each string, zero at the start of a text. Unless `armed`, a string that ends in this
 * piece is passed over. */
stop_match stop_scan(const stop_set *set, uint16_t *progress, str piece, bool armed);
