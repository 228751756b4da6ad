/* One step, as the leader sends it to every rank. A plan is complete in itself, but for what ranks keep for each
 * slot: the token that it sampled last, the history that its penalties read, and its mask of allowed tokens. */
#pragma once

#include "proto/generation.h"

enum {
    PLAN_PAGE_TOKENS = 32,     /* positions in one KV page */
    PLAN_STEPS_IN_FLIGHT = 2,  /* submitted on a rank and not yet collected */
    PLAN_MAX_DRAFT_TOKENS = 7, /* a GPU attends fastest to sequences of up to 8 rows */
    PLAN_LAST_SAMPLE = -1,     /* in `tokens`: whatever the slot sampled last; never in a pipeline */
    PLAN_NO_ADAPTER = 0,       /* the base model */
    PLAN_SAMPLE = -1,          /* as a target: sample a token, rather than score a given one */
};

/* A run of rows at consecutive positions: one decoded token with any drafts, or a chunk of a prompt. It may start past
 * position 0 in a new slot: sequences share full pages that earlier steps wrote, and no step writes those again. After
 * drafts, it starts at the first that was rejected. */
typedef struct {
    int32_t slot;       /* below max_sequences; once in a plan */
    int32_t position;   /* of its first row */
    int32_t rows;       /* its share of `tokens`, which follows that of the sequence before */
    int32_t page_count; /* its share of `pages`, likewise: exactly those that cover positions [0, position + rows) */
    int32_t adapter;    /* the unit of the pool at which its adapter starts, or PLAN_NO_ADAPTER */
    int32_t short_rope; /* 1 if its rows, and all its pages, take longrope's short factors; otherwise 0 */
} plan_sequence;

/* A row whose logits are wanted. Outputs are in row order, but run at once: after several draws in one slot its last
 * sample is undefined, and a draw that uses a history must have the slot to itself. */
typedef struct {
    int32_t sequence;      /* index into `sequences` */
    int32_t row;           /* within that sequence */
    int32_t slot;          /* its sequence's; but a draft's row that uses a history borrows a free one */
    int32_t target;        /* the token to score, or PLAN_SAMPLE */
    int32_t top_logprobs;  /* -1 for no logprobs */
    bool uses_history;     /* it has penalties, biases or min_tokens, so a plan_history came with its first draw */
    bool bans_stop_tokens; /* min_tokens is not reached yet */
    bool masked;           /* a grammar holds it to the tokens of its slot's mask */
    bool late;             /* that mask follows from the step before, so it comes after the plan, as plan_masks */
    sampling_params sampling;
} plan_output;

/* Replaces a slot's history before the step. Sent with a sequence's first draw in its slot, so again after a
 * preemption, and with and after drafts; ranks add each other draw themselves.
 *
 * One without prompt tokens adds its generated ones to the history before it in the plan, and repeats that one's
 * biases. That is how each of a draft's rows gets its own. */
typedef struct {
    int32_t slot;
    /* Its shares of `history_tokens`, in this order, after those of the history before. */
    int32_t prompt_tokens, generated_tokens, stop_tokens;
    int32_t biases; /* its share of `biases` */
} plan_history;

/* Replaces some slots' masks. After a plan with late outputs, and before the next, the leader sends exactly one of
 * these, which may be empty. Only the late draws wait for it. */
typedef struct {
    int32_vec slots;
    VEC(uint32_t) words; /* [slots, vocab_size / 32 rounded up]: a bit for each token, from the lowest */
} plan_masks;

typedef struct {
    uint64_t step;
    VEC(plan_sequence) sequences;
    int32_vec tokens; /* [rows] */
    int32_vec pages;
    VEC(plan_output) outputs;
    VEC(plan_history) histories;
    int32_vec history_tokens;
    token_value_vec biases;
    plan_masks masks; /* replaced before the step */
} step_plan;

/* What became of one plan_output. */
typedef struct {
    int32_t token; /* drawn, or the target */
    bool finite;   /* if not, the other fields mean nothing */
    float logprob;
    int32_t top_count;
    token_value top[GENERATION_MAX_TOP_LOGPROBS];
} plan_result;

typedef VEC(plan_result) plan_result_vec;

/* What the scheduler may put in a plan, and ranks size their buffers for. */
typedef struct {
    int32_t max_sequences;
    int32_t max_rows;
    int32_t max_outputs; /* at least max_sequences; bounds the slices in which a prompt is scored */
    int32_t max_context; /* no longer than the KV pages hold */
    int32_t kv_pages;
    int32_t adapter_units; /* the pool's, numbered from 1; 0 if there is no pool */
    int32_t short_context; /* a sequence of at most so many tokens takes longrope's short factors; 0 if none does */
    /* What a step costs on this device; see lib/sched/pacing.h. With all three 0, only max_rows bounds a step. */
    int32_t paced_rows;       /* a step of so many rows at position 0 is the longest that streams should wait for */
    int32_t attention_parity; /* the position at which a row's attention takes as long as its GEMMs */
    int32_t wave_rows;        /* the rows of one sequence whose attention occupies the device exactly once */
} plan_limits;

/* How many steps may be sent and not yet retired: one for each stage of a pipeline. */
static inline int32_t plan_max_in_flight(int32_t stages) {
    return stages > PLAN_STEPS_IN_FLIGHT ? stages : PLAN_STEPS_IN_FLIGHT;
}

static inline bool plan_samples_late(const step_plan *plan) {
    VEC_EACH (output, &plan->outputs) {
        if (output->late) {
            return true;
        }
    }
    return false;
}

static inline void plan_masks_clear(plan_masks *masks) {
    masks->slots.count = masks->words.count = 0;
}

static inline void plan_masks_free(plan_masks *masks) {
    VEC_FREE(&masks->slots);
    VEC_FREE(&masks->words);
}

static inline void step_plan_free(step_plan *plan) {
    VEC_FREE(&plan->sequences);
    VEC_FREE(&plan->tokens);
    VEC_FREE(&plan->pages);
    VEC_FREE(&plan->outputs);
    VEC_FREE(&plan->histories);
    VEC_FREE(&plan->history_tokens);
    VEC_FREE(&plan->biases);
    plan_masks_free(&plan->masks);
}
