/* Byte-pair encoding: a word starts as one symbol a character, and the neighbours whose merge ranks first are joined
 * until none are left. The model is part of a tokenizer, which owns it; an encoder belongs to one thread. */
#pragma once

#include "lib/text/tokenizer/pair_table.h"
#include "lib/text/tokenizer/vocabulary.h"

/* A token that a word can start out with, and the characters at the two ends of its name. */
typedef struct {
    int32_t id, first, last;
} bpe_atom;

typedef struct {
    const vocabulary *tokens;
    pair_table merges;     /* (left id, right id) to the joined id and the merge's rank */
    pair_table characters; /* (0, character) to its id */
    uint64_t *seams;       /* hashed bits: the pairs of characters that meet in some merge */
    bpe_atom fallback[256], unknown;
    size_t longest_name; /* in characters */
    bool byte_level, fuse_unknown, ignore_merges;
} bpe_model;

typedef struct {
    int32_t id;
    int32_t previous, next;
    uint32_t rank; /* of its merge with the next symbol */
    int32_t merged_id;
} bpe_symbol;

typedef VEC(uint64_t) bpe_band;

/* Set the first four fields and zero the rest. */
typedef struct {
    const bpe_model *model;
    int32_vec *ids;
    size_t max_count;    /* of `ids` */
    bool avoids_special; /* no special token is put together from its letters */
    VEC(bpe_symbol) symbols;
    VEC(uint64_t) queue; /* a min-heap of rank and position */
    /* While a long word is merged: its entries by band of ranks. Only bands up to `band` are in the queue. */
    bpe_band *bands;
    uint32_t band;
    int32_t last_character;
    strbuf spelling;
} bpe_encoder;

/* Fills `tokens` too, and borrows it from then on. */
MUST_USE status bpe_model_read(bpe_model *self, vocabulary *tokens, const json *description);
/* False only if no merge joins a token that ends in `last` to one that starts with `first`. */
bool bpe_model_may_join(const bpe_model *self, int32_t last, int32_t first);
void bpe_model_free(bpe_model *self);

/* Both return false once `ids` is certain to pass `max_count`. The encoder is then good only for freeing. */
bool bpe_encode_word(bpe_encoder *self, str word);
bool bpe_emit(bpe_encoder *self, int32_t id);
void bpe_encoder_free(bpe_encoder *self);
