/* Every token, by id and by name: the model's own, then the added ones. Part of a tokenizer, which owns it. */
#pragma once

#include "lib/base/json.h"
#include "lib/base/map.h"
#include "lib/text/tokenizer.h"

typedef struct {
    str name;      /* ptr is NULL where an id has no token */
    str spelling;  /* what the decoder reads: the name, normalized if the token is matched in normalized text */
    str bytes;     /* what it decodes to */
    bool in_model; /* and not only among the added tokens */
    bool special;
    bool fallback_byte; /* decoded from a name such as <0x0A> */
} token_entry;

typedef struct {
    VEC(token_entry) tokens;
    map ids; /* name to int32_t */
    size_t named_count;
    arena pool;
} vocabulary;

/* From the `vocab` object of the model. */
MUST_USE status vocabulary_read(vocabulary *self, const json *vocab);
/* The id of `name`, which is given the next one if it is new. */
MUST_USE status vocabulary_add(vocabulary *self, int32_t *id, str name);
/* TOKEN_NONE if absent. */
int32_t vocabulary_find(const vocabulary *self, str name);
/* NULL if no token has this id. */
const token_entry *vocabulary_token(const vocabulary *self, int32_t id);
void vocabulary_free(vocabulary *self);
