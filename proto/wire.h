/* The bytes of a message's fields: little-endian and unpadded. One function describes a message for both directions,
 * so that writing and reading cannot disagree. A read never passes the input's end: the first bad field marks the wire
 * as failed, and every later one reads as zero. Writing changes no field. One thread at a time. */
#pragma once

#include <stdint.h>

#include "lib/base/str.h"
#include "lib/base/vec.h"

typedef struct {
    strbuf *output; /* NULL to read */
    str input;      /* what is left of it */
    bool failed;
} wire;

void wire_bytes(wire *self, void *bytes, size_t len);
void wire_bool(wire *self, bool *value);
/* One byte on the wire, for an enum or a small count. Reading fails on a value above `max`. */
void wire_small(wire *self, uint32_t *value, uint8_t max);
/* Reading borrows the text from the input. */
void wire_text(wire *self, str *text);
/* For the fields of a struct that was copied whole: reading fails unless the condition holds, or the flag is 0 or 1. */
void wire_require(wire *self, bool condition);
void wire_require_bool(wire *self, const bool *flag);
/* For WIRE_COUNT. */
void *wire_count(wire *self, void *items, size_t *count, size_t *capacity, size_t item_size, size_t min_wire_bytes);

/* Anything without pointers, as it lies in memory. */
#define WIRE_PLAIN(self, lvalue) wire_bytes(self, &(lvalue), sizeof(lvalue))
#define WIRE_SMALL(self, lvalue, max) wire_small(self, (uint32_t *)&(lvalue), max)
/* A vec's length. Reading gives an empty vec that many zeroed items, but only if the rest of the input can hold them at
 * `min_wire_bytes` each, so a false length cannot make it allocate. */
#define WIRE_COUNT(self, vec, min_wire_bytes)                                                                          \
    ((vec)->items =                                                                                                    \
         wire_count(self, (vec)->items, &(vec)->count, &(vec)->capacity, sizeof *(vec)->items, min_wire_bytes))
/* A vec whose items are made of 32-bit numbers alone. */
#define WIRE_PLAIN_VEC(self, vec)                                                                                      \
    (WIRE_COUNT(self, vec, sizeof *(vec)->items), wire_bytes(self, (vec)->items, (vec)->count * sizeof *(vec)->items))
