/* The arithmetic of sampling a token, shared by every backend so that a seed means the same everywhere.
 *
 * With a[t] the adjusted logit of token t, and weight w[t] = exp((a[t] - max a) / temperature):
 *   1. min_p keeps tokens with w >= min_p;
 *   2. top_k keeps, of those, the tokens whose a is at least the k-th largest;
 *   3. top_p keeps, of those, the tokens whose a is at least the largest value at which the weight of all tokens from
 *      that value up reaches top_p of the remaining weight;
 *   4. the sample is the kept token with the largest (a[t] - max a) / temperature + sampling_noise(key, t).
 * Equal logits are kept or dropped together. A greedy sample is the largest a. Ties go to the lower id. */
#pragma once

#include <math.h>

#include "lib/backend/batch.h"

/* A slot's history is one 32-bit mark for each token of the vocabulary, and a table of biases. */
enum {
    SAMPLING_BIAS_SLOTS = 1025,               /* entry 0 is the bias of a token that has none, so it is zero */
    SAMPLING_MARK_COUNT_MASK = (1 << 19) - 1, /* times generated; it stays at this value once there */
    SAMPLING_MARK_IN_PROMPT = 1 << 19,
    SAMPLING_MARK_STOP = 1 << 20,
    SAMPLING_MARK_BIAS_SHIFT = 21, /* the bits from here up index the biases */
};

/* No two values of sampling_noise are further apart, so a token this far below the best kept one cannot be sampled. */
#define SAMPLING_NOISE_SPAN 26.0f
#define SAMPLING_LOGIT_LIMIT 1e30f

SHARED_FUNCTION uint32_t sampling_mark_generated(uint32_t mark) {
    return (mark & SAMPLING_MARK_COUNT_MASK) == SAMPLING_MARK_COUNT_MASK ? mark : mark + 1;
}

/* The token's mark once these drafts have been generated too. */
SHARED_FUNCTION uint32_t sampling_mark_after(uint32_t mark, int32_t token, const int32_t *drafts, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        mark = drafts[i] == token ? sampling_mark_generated(mark) : mark;
    }
    return mark;
}

/* Bias, then the penalties. A banned token gets minus infinity; any other stays finite under any penalty. */
SHARED_FUNCTION float sampling_adjust(float logit, uint32_t mark, const float *biases, const batch_output *output) {
    if (!mark) {
        return logit;
    }
    if (output->bans_stop_tokens && (mark & SAMPLING_MARK_STOP)) {
        return -INFINITY;
    }
    logit += biases[mark >> SAMPLING_MARK_BIAS_SHIFT];
    if (mark & (SAMPLING_MARK_COUNT_MASK | SAMPLING_MARK_IN_PROMPT)) {
        logit = logit > 0 ? logit / output->repetition_penalty : logit * output->repetition_penalty;
    }
    uint32_t count = mark & SAMPLING_MARK_COUNT_MASK;
    if (count) {
        logit -= (float)count * output->frequency_penalty + output->presence_penalty;
    }
    return fminf(fmaxf(logit, -SAMPLING_LOGIT_LIMIT), SAMPLING_LOGIT_LIMIT);
}

/* A mask has a bit for each token. One whose bit is clear has minus infinity as its adjusted logit. */
SHARED_FUNCTION int32_t sampling_mask_words(int32_t vocab_size) {
    return (vocab_size + 31) / 32;
}

/* The token's bit is the lowest, and the rest of its word follows. */
SHARED_FUNCTION uint32_t sampling_mask_bits(const uint32_t *mask, uint32_t token) {
    return mask[token / 32] >> token % 32;
}

/* SplitMix64's output function. */
SHARED_FUNCTION uint64_t sampling_mix(uint64_t bits) {
    bits += 0x9e3779b97f4a7c15u;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebu;
    return bits ^ (bits >> 31);
}

/* What the noise of all of one choice's tokens has in common. */
SHARED_FUNCTION uint64_t sampling_noise_stream(uint64_t seed, uint32_t choice) {
    return sampling_mix(seed) ^ (uint64_t)choice << 32;
}

/* `position` is that of the token being sampled. */
SHARED_FUNCTION uint64_t sampling_noise_key(uint64_t stream, int32_t position) {
    return sampling_mix(stream ^ (uint32_t)position);
}

SHARED_FUNCTION uint32_t sampling_noise_bits(uint64_t key, int32_t token) {
    return (uint32_t)(sampling_mix(key + (uint64_t)token * 0x9e3779b97f4a7c15u) >> 32);
}

/* Standard Gumbel noise. Large values come from uniforms near zero, where a float keeps all 32 random bits. */
SHARED_FUNCTION float sampling_noise(uint64_t key, int32_t token) {
    uint32_t bits = sampling_noise_bits(key, token);
    float uniform = fminf(((float)bits + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
    return -logf(-log1pf(-uniform));
}
