/* The tensors that a drafter has besides those of an ordinary model. They take further slots of its embedding's block
 * and its head's. lib/arch/spec.h has each kind's formula. Every rank holds all of each, except for the heads'
 * matrices, which are cut by vocabulary. A small model has none. Pure: any thread may call this. */
#pragma once

#include "lib/arch/tensors.h"

/* In the embedding's block. H is the drafter's hidden size. The tokens' table is declared even for Medusa, which never
 * reads it. */
enum {
    DRAFT_SLOT_TOKENS,
    /* MTP: [H, 2H]. EAGLE-3 and DFlash: [H, tap_count * target_size]. ReDrafter, unless its width is 2H: [width, 2H],
     * with a bias. */
    DRAFT_SLOT_PROJECTION,
    DRAFT_SLOT_EMBEDDING_NORM, /* MTP and EAGLE-3 */
    DRAFT_SLOT_STATE_NORM,     /* the same, and DFlash */
    DRAFT_SLOT_RNN_INPUT,      /* [H, H] */
    DRAFT_SLOT_RNN_STATE,      /* [H, H], with a bias */
    /* EAGLE-3: the one norm over all taps, or one for each in turn. */
    DRAFT_SLOT_TAP_NORMS,
    /* Medusa and ReDrafter: [width, width] for block `head * depth + i`. */
    DRAFT_SLOT_RESIDUAL_BLOCKS = DRAFT_SLOT_TAP_NORMS,
};

/* In the head's block. The matrix is [head_tokens, H], or for ReDrafter [head_tokens, width]. Medusa's further heads
 * follow it, unless they share it. */
enum { DRAFT_SLOT_HEAD_NORM, DRAFT_SLOT_HEADS };

/* Turns the slots of an ordinary model's block into the drafter's. `block` is as spec.h counts them. */
void drafter_declare(tensor_spec *slots, const model_spec *model, int32_t block);
