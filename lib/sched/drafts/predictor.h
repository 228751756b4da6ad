/* Guesses a generation's next tokens: those that followed its last few when they came up before. Every token that
 * arrives scores the guess, drafted or not, so a predictor earns trust without costing a step anything.
 *
 * A zeroed one is ready. It takes 4 bytes a token and at most 256 KiB more. Its sequence owns it. */
#pragma once

#include "lib/base/vec.h"

typedef struct {
    /* Chains of the positions that follow equally hashed tokens, the latest first. They end with 0. */
    int32_t *latest; /* [1 << hash_bits] */
    int32_t hash_bits;
    int32_vec earlier; /* for each position indexed so far */
    int32_t seen;      /* tokens */
    int32_t source;    /* the position of the token that it expects next, or 0 */
    int32_t run;       /* the tokens that found `source`, and the right guesses since */
    int32_t needed;    /* the run from which it is trusted */
    int32_t paid;      /* the right guesses of this run since it was trusted */
} predictor;

void predictor_free(predictor *self);

/* Catches up with `tokens`, which only grow, to at most `most_tokens`. A long prompt is indexed over several calls. */
void predictor_follow(predictor *self, const int32_vec *tokens, int32_t most_tokens);
/* How many guesses are worth a row each; 0 while it is not trusted. */
int32_t predictor_reach(const predictor *self);
/* The next `count` tokens, of a predictor that has followed `tokens`, and has some reach. */
void predictor_guess(const predictor *self, const int32_vec *tokens, int32_t *guesses, int32_t count);
