/* A drafter guesses a sequence's next tokens, which the model then checks in its next step. It is a second network on
 * the last stage, sharded as the model is, and it runs after the model has sampled and accepted. In one step it
 *
 *   follows    takes in the step's rows, so that its own KV cache has them, if it keeps one;
 *   proposes   runs a pass for each draft with one row a sequence, or a single pass with a block of rows a sequence.
 *
 * batches.h makes the batches of these passes. Each kind is one file of this folder; lib/arch/spec.h has its formula.
 *
 * The model owns the drafter, which does not change once the backend is prepared. drafter_describe is pure. Only the
 * thread that submits steps calls the rest. */
#pragma once

#include "lib/model/drafter_tensors.h"
#include "lib/model/forward.h"

typedef struct drafter_runner drafter_runner;

/* What the rows are with which a drafter follows. */
typedef enum {
    FOLLOWS_NOTHING,
    FOLLOWS_STATES, /* the model's rows, each with the model's state there and the token that comes after it */
    FOLLOWS_TOKENS, /* any tokens at their own positions, and before it proposes also the new sample */
} drafter_following;

typedef struct {
    drafter_following following;
    /* Runs in `follower`; NULL with FOLLOWS_NOTHING. Only a drafter of FOLLOWS_STATES without a block is told whether
     * it then `proposes`. If not, nothing but its KV matters. */
    status (*follow)(const drafter_runner *self, bool proposes);
    /* Runs in `proposer`, up to the logits of draft `index`, or through that run of a block's layers. The first pass of
     * one row a sequence gathers that from the rows before; later ones have a prefix of its sequences, in the same
     * order. Only a drafter with several heads may tell one later pass from another. */
    status (*propose)(const drafter_runner *self, int32_t index);
} drafter_type;

extern const drafter_type small_model_drafter, eagle3_drafter, mtp_drafter, dflash_drafter, medusa_drafter,
    redrafter_drafter;

struct drafter_runner {
    const drafter_type *type;
    const drafter_spec *spec;
    const network *target;
    /* They differ only in the residual, so that rows can be gathered from one to the other. The follower's is the
     * target's, and holds that one's last rows at first. */
    network follower, proposer;
};

/* The numbers of its passes. Draft i has DRAFTER_PROPOSES + i, or the last number. */
enum { DRAFTER_STORES, DRAFTER_FOLLOWS, DRAFTER_PROPOSES };

/* All but the cost. */
plan_drafter drafter_describe(const model_spec *model);
/* `own` has its weights and buffers, and stays the caller's to free. */
void drafter_init(drafter_runner *self, const network *own, const network *target);
int32_t drafter_pass_count(const drafter_runner *self);
/* Whether attention is causal is a property of a batch, and a DFlash drafter may have layers of both sorts. So its
 * block takes a batch for each run of layers that are alike. This is run `index`, which is empty past the last. */
range drafter_block_layers(const drafter_runner *self, int32_t index);
/* A drafter_pass, with the drafter as its context. */
status drafter_run(void *context, int32_t pass);
