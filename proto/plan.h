/* One step, as the leader sends it to every rank. A plan is complete in itself, but for what ranks keep for each
 * slot: the token that it sampled last, how many drafts its last step accepted, the drafts that were proposed for it,
 * the history that its penalties read, its mask of allowed tokens, and the total of the rows that it has pooled.
 *
 * A step checks drafts by computing a row for each after the sequence's own. A draft is *accepted* if it equals the
 * sample of the row before, that row's logits were finite, and all drafts before it were accepted. The sample after the
 * last accepted draft is the slot's last sample. The leader plans a step while the one before is in flight, so it
 * cannot know that count. It gives *nominal* positions, as if no draft was accepted, and the ranks add the count. */
#pragma once

#include "proto/generation.h"

enum {
    PLAN_PAGE_TOKENS = 32,     /* positions in one KV page */
    PLAN_MAX_GROUPS = 4,       /* of the KV cache */
    PLAN_STEPS_IN_FLIGHT = 2,  /* submitted on a rank and not yet collected */
    PLAN_MAX_DRAFT_TOKENS = 7, /* a GPU attends fastest to sequences of up to 8 rows */
    PLAN_DRAFT_MASKS = 128,    /* how many drafts of one step can have a mask */
    PLAN_LAST_SAMPLE = -1,     /* in `tokens`: whatever the slot sampled last; never in a pipeline */
    PLAN_FIRST_DRAFT = -2,     /* likewise: PLAN_FIRST_DRAFT - i is draft i of those that its last step proposed */
    PLAN_NO_ADAPTER = 0,       /* the base model */
    PLAN_SAMPLE = -1,          /* as a target: sample a token, rather than score a given one */
    PLAN_NO_STATE = -1,        /* the zeros that a recurrent layer starts from */
};

/* A step stores a sequence's recurrent state once for the sequence itself, and perhaps once for the prefix cache. */
enum { PLAN_SAVE_OWN, PLAN_SAVE_SNAPSHOT, PLAN_STATE_SAVES };

typedef enum {
    PLAN_GROUP_FULL,   /* a row attends to every position up to its own */
    PLAN_GROUP_WINDOW, /* to the last `window` of them, its own included */
} plan_group_kind;

/* Layers that keep the same positions in the KV cache. All groups share one pool of equal blocks, so that no mix of
 * long and short sequences strands memory. A page is PLAN_PAGE_TOKENS positions of one group, and takes `tables`
 * blocks. Which layers lie in which of them is the ranks' business. */
typedef struct {
    int32_t kind;   /* a plan_group_kind */
    int32_t window; /* 0 in a full group */
    int32_t tables;
} plan_group;

/* What the drafter does for a sequence. All of it is 0 if the drafter leaves the sequence out of the step. */
typedef struct {
    int32_t follows;  /* 1 if it takes in the sequence's rows, so that its own KV has them; otherwise 0 */
    int32_t proposes; /* how many drafts it makes after the last sample. Only if it follows, and the rows sample */
    /* If it follows and the last row has no sample: the token after that row. Otherwise 0. */
    int32_t next_token;
    /* Only a drafter that may lag (plan_drafter) is given earlier rows, which it has left out. Their tokens are the
     * sequence's share of `catch_up_tokens`. They lie before `position`; if it also follows, they end there, and the
     * sequence is settled. In a step, these rows, those that it follows and one for each that proposes are at most
     * max_rows. */
    int32_t catch_up_position, catch_up_rows;
} plan_drafting;

/* A run of rows at consecutive positions: one decoded token with any drafts, or a chunk of a prompt. It may start past
 * position 0 in a new slot: sequences share full pages that earlier steps wrote, and no step writes the model's KV in
 * those again. After drafts, it starts at the first that was rejected. */
typedef struct {
    int32_t slot;     /* below max_sequences; once in a plan */
    int32_t position; /* of its first row; nominal if it is unsettled */
    int32_t rows;     /* its share of `tokens`, which follows that of the sequence before */
    /* Its share of `blocks`, likewise. For each group in order that is [live pages, tables], where the live pages are
     * the plan_live_pages of `position` and plan_reach. Then follow the states that its plan_state names, as
     * [states, state_blocks]. */
    int32_t block_count;
    int32_t adapter;    /* the unit of the pool at which its adapter starts, or PLAN_NO_ADAPTER */
    int32_t short_rope; /* 1 if its rows, and all its pages, take longrope's short factors; otherwise 0 */
    int32_t pooled;     /* 1 if the results are to hold the embedding of its rows so far; otherwise 0 */
    /* How many drafts of the step before may have been accepted. If that is not 0, the ranks add the slot's count to
     * `position`, and the first token is PLAN_LAST_SAMPLE. It is 0 in a pipeline. */
    int32_t unsettled;
    /* How many of its rows are drafts. If any is, all but the first are, and each of its rows has one output, a sample.
     */
    int32_t drafts;
    plan_drafting drafter;
} plan_sequence;

/* What a sequence's recurrent layers start from, and what they keep. States are numbered from 0 in the order in which
 * its share of `blocks` lists them. No step both writes a state for one sequence and uses it for another.
 *
 * A state cannot be cut back. So the rows that may not count, drafts and late samples, stay *tentative*: they are
 * logged beside the state, and the next step absorbs those that lie before its first row. */
typedef struct {
    int32_t from;           /* the state before its first row; PLAN_NO_STATE at position 0 */
    int32_t from_tentative; /* how many tentative rows that has, */
    int32_t from_absorbed;  /* and how many of them lie before `position`; the slot's count adds to this as to that */
    int32_t tentative;      /* how many of its last rows stay tentative in its own save */
    /* Each stores the state as it is after so many of its rows. PLAN_SAVE_OWN has all rows, and may overwrite `from`.
     * PLAN_SAVE_SNAPSHOT is for a position, so the slot's count is taken from the `rows` of an unsettled sequence,
     * which are at most rows + unsettled. Unless from 1 to all of its rows are then left, it stores nothing. */
    struct {
        int32_t rows; /* 0 if this save is unused */
        int32_t to;
    } saves[PLAN_STATE_SAVES];
} plan_state;

/* A row whose logits are wanted. Outputs are in row order. A draft's row that uses a history samples as if the drafts
 * up to its own had been added to that, and afterwards the history counts the samples that were kept. */
typedef struct {
    int32_t sequence; /* index into `sequences` */
    int32_t row;      /* within that sequence */
    int32_t mask;     /* if `masked`: its sequence's slot; for a draft's row, one of the PLAN_DRAFT_MASKS after those */
    int32_t target;   /* the token to score, or PLAN_SAMPLE */
    int32_t top_logprobs;  /* -1 for no logprobs */
    bool uses_history;     /* it has penalties, biases or min_tokens, so a plan_history came with its first sample */
    bool bans_stop_tokens; /* min_tokens is not reached yet */
    bool masked;           /* a grammar holds it to the tokens of a mask */
    bool late;             /* its sequence's masks follow from the step before, so they come after the plan */
    sampling_params sampling;
} plan_output;

/* Replaces a slot's history before the step. Sent with a sequence's first sample in its slot, so again after a
 * preemption, and after a late sample was taken back; ranks add each other sample themselves. */
typedef struct {
    int32_t slot;
    /* Its shares of `history_tokens`, in this order, after those of the history before. */
    int32_t prompt_tokens, generated_tokens, stop_tokens;
    int32_t biases; /* its share of `biases` */
} plan_history;

/* Replaces some masks. A slot's lasts until it is replaced, and a draft's for one step. After a plan with late outputs,
 * and before the next, the leader sends exactly one of these, which may be empty. Only the late samples wait for it. */
typedef struct {
    int32_vec indexes;   /* as in plan_output.mask */
    VEC(uint32_t) words; /* [indexes, vocab_size / 32 rounded up]: a bit for each token, from the lowest */
    /* Only in late masks: for each sequence with late outputs, in order, how many of its first rows have a mask. No
     * later sample is kept, so with 0 its row is taken back. If this is empty, all are 0. */
    int32_vec caps;
} plan_masks;

typedef struct {
    uint64_t step;
    VEC(plan_sequence) sequences;
    int32_vec tokens; /* [rows] */
    int32_vec blocks;
    VEC(plan_output) outputs;
    VEC(plan_history) histories;
    int32_vec history_tokens;
    token_value_vec biases;
    plan_masks masks;       /* replaced before the step */
    VEC(plan_state) states; /* [sequences] for a model with recurrent layers; otherwise empty */
    int32_vec catch_up_tokens;
} step_plan;

/* What became of one plan_output. */
typedef struct {
    int32_t token; /* sampled, or the target */
    bool finite;   /* if not, the other fields mean nothing */
    float logprob;
    int32_t top_count;
    token_value top[GENERATION_MAX_TOP_LOGPROBS];
} plan_result;

/* What became of one sequence's drafts. */
typedef struct {
    int32_t accepted;                      /* from 0 to its `drafts` */
    int32_t drafts[PLAN_MAX_DRAFT_TOKENS]; /* the first `proposes` are the drafter's next ones, each safe to embed */
} plan_outcome;

/* What became of one step. */
typedef struct {
    VEC(plan_result) outputs;
    VEC(float) embeddings;      /* [pooled sequences, embedding_width] */
    VEC(plan_outcome) outcomes; /* [sequences] if plan_speculates; otherwise empty */
} step_results;

/* What one pass through a network takes on one rank, from its shapes and the device's nominal speeds. Only ratios
 * matter, so all costs of a plan_limits just share a unit of time. A pass takes about
 *
 *     hypot(weights + experts * (1 - (1 - expert_share) ^ rows), row * rows) + output * outputs + context * positions
 *
 * where `positions` adds up the lengths of its sequences. Reading and arithmetic overlap, hence the hypot. */
typedef struct {
    float weights;      /* reading those that every row uses, and launching the kernels */
    float experts;      /* reading all routed experts; 0 without any */
    float expert_share; /* the part of them that one row is routed to */
    float row;          /* the arithmetic of one row, with the head's */
    float output;       /* what each sampled row adds besides: its logits, sampling, attention and recurrence */
    float context;      /* reading one position's KV */
} plan_cost;

/* The drafter, as far as the scheduler must know it. All of it is 0 without one. */
typedef struct {
    int32_t max_drafts;   /* the most that it can propose, up to PLAN_MAX_DRAFT_TOKENS */
    int32_t usual_drafts; /* how many it proposes if it is told to always draft */
    /* 0 if it takes a pass for each draft, of which the first has the step's rows, and the others a row a sequence.
     * Otherwise it drafts in a single pass, with so many rows a sequence. A step's passes keep to max_rows, and the
     * drafts that it proposes to max_outputs. */
    int32_t block_rows;
    int32_t
        keeps_kv; /* 1 if it has KV of its own, in the sequence's pages; otherwise 0, and it follows only to propose */
    /* 1 if it keeps KV that needs only tokens, and all of it in full groups. Following is dear for such a drafter, so
     * it may be left out of a step, and catch up later. If it is 0, one with KV follows all rows that do not embed. */
    int32_t may_lag;
    /* 1 if it has recurrent layers, whose state is part of the sequence's. That cannot lag, so every step takes a whole
     * pass of it, drafts or none. And the pass for each further draft computes the rows of the earlier ones again. */
    int32_t recurs;
    plan_cost cost; /* of one pass that drafts */
} plan_drafter;

/* What the scheduler may put in a plan, and ranks size their buffers for. It is sent whole, so it has no padding. */
typedef struct {
    int32_t max_sequences;
    int32_t max_rows;
    int32_t max_outputs; /* at least max_sequences; bounds the slices in which a prompt is scored */
    int32_t max_context; /* one sequence of this length fits kv_blocks at its peak */
    int32_t kv_blocks;
    int32_t group_count; /* at least 1 */
    plan_group groups[PLAN_MAX_GROUPS];
    int32_t adapter_units; /* the pool's, numbered from 1; 0 if there is no pool */
    int32_t short_context; /* a sequence of at most so many tokens takes longrope's short factors; 0 if none does */
    /* What a step costs on this device; see lib/sched/pacing.h. With all three 0, only max_rows bounds a step. */
    int32_t paced_rows;       /* a step of so many rows at position 0 is the longest that streams should wait for */
    int32_t attention_parity; /* the position at which a row's attention takes as long as its GEMMs */
    int32_t wave_rows;        /* the rows of one sequence whose attention occupies the device exactly once */
    /* What the model can give. */
    int32_t embedding_width; /* 0 if it gives no embeddings */
    int32_t pools_all_rows;  /* 1 if a pooled sequence must compute every row in its slot; 0 if its last suffices */
    int32_t lacks_head;      /* 1 if it gives nothing else, so that a plan has no outputs; otherwise 0 */
    /* What all recurrent layers together keep of one sequence, however long it is, takes so many of the kv_blocks. It
     * is 0 without such layers, and with them no group has a window. */
    int32_t state_blocks;
    plan_cost cost; /* of a step that decodes, over all stages; with all of it 0, rows are taken to be free */
    plan_drafter drafter;
} plan_limits;

/* How many positions after a sequence's last row the drafter may write, to propose so many drafts. */
static inline int32_t plan_rows_ahead(const plan_limits *limits, int32_t proposes) {
    return proposes > 0 && limits->drafter.keeps_kv ? MAX_OF(proposes, limits->drafter.block_rows) : 0;
}

/* How many positions from its nominal one a sequence's listed pages cover, so that they serve every outcome of the step
 * before. These end within max_context. */
static inline int32_t plan_reach(const plan_limits *limits, const plan_sequence *rows) {
    return rows->unsettled + rows->rows + plan_rows_ahead(limits, rows->drafter.proposes);
}

/* The first of the group's pages that a row at `position` reads. */
static inline int32_t plan_first_page(const plan_group *group, int32_t position) {
    return group->kind == PLAN_GROUP_WINDOW ? MAX_OF(position + 1 - group->window, 0) / PLAN_PAGE_TOKENS : 0;
}

/* How many of the group's pages a plan lists for a run of rows. */
static inline int32_t plan_live_pages(const plan_group *group, int32_t position, int32_t rows) {
    return DIVIDE_UP(position + rows, PLAN_PAGE_TOKENS) - plan_first_page(group, position);
}

/* The blocks that one page of every group takes. Users are shown the cache's size and use in this unit. */
static inline int32_t plan_page_blocks(const plan_limits *limits) {
    int32_t blocks = 0;
    for (int32_t index = 0; index < limits->group_count; index++) {
        blocks += limits->groups[index].tables;
    }
    return blocks;
}

/* The cache's size in that unit; 0 for limits that are still zeroed. */
static inline int32_t plan_cache_pages(const plan_limits *limits) {
    int32_t page_blocks = plan_page_blocks(limits);
    return page_blocks ? limits->kv_blocks / page_blocks : 0;
}

/* How many of the group's pages a sequence needs to compute `rows` at once, wherever in a page they start. It keeps the
 * window of that page's first row, so that the prefix cache can offer every page that is complete. */
static inline int32_t plan_span_pages(const plan_group *group, int32_t rows) {
    if (group->kind == PLAN_GROUP_FULL) {
        return INT32_MAX / PLAN_PAGE_TOKENS;
    }
    return (int32_t)(DIVIDE_UP((int64_t)group->window - 1, PLAN_PAGE_TOKENS) +
                     DIVIDE_UP((int64_t)rows + PLAN_PAGE_TOKENS - 1, PLAN_PAGE_TOKENS));
}

/* The rows for which a sequence always has pages while it decodes. */
static inline int32_t plan_decode_rows(const plan_limits *limits) {
    return MIN_OF(1 + PLAN_MAX_DRAFT_TOKENS, limits->max_rows);
}

/* The same during its prefill. A chunk is longer only if blocks are spare. */
static inline int32_t plan_prefill_rows(const plan_limits *limits) {
    int32_t rows = limits->paced_rows ? MIN_OF(limits->paced_rows, limits->max_rows) : limits->max_rows;
    return MAX_OF(rows, plan_decode_rows(limits));
}

/* In blocks. */
typedef struct {
    int64_t peak;     /* during its prefill. It can be served if kv_blocks is at least this */
    int64_t decoding; /* afterwards */
} plan_footprint;

/* What one sequence of `tokens` needs. It never falls as `tokens` grows. Reads the groups, state_blocks, max_rows and
 * paced_rows. */
static inline plan_footprint plan_sequence_footprint(const plan_limits *limits, int32_t tokens) {
    int64_t pages = DIVIDE_UP((int64_t)tokens, PLAN_PAGE_TOKENS);
    int64_t state = tokens > 0 ? limits->state_blocks : 0;
    plan_footprint need = {state, state};
    for (int32_t index = 0; index < limits->group_count; index++) {
        const plan_group *group = &limits->groups[index];
        need.peak += group->tables * MIN_OF(pages, plan_span_pages(group, plan_prefill_rows(limits)));
        need.decoding += group->tables * MIN_OF(pages, plan_span_pages(group, plan_decode_rows(limits)));
    }
    return need;
}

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

/* Whether it checks or proposes any draft. */
static inline bool plan_speculates(const step_plan *plan) {
    VEC_EACH (rows, &plan->sequences) {
        if (rows->drafts > 0 || rows->drafter.proposes > 0) {
            return true;
        }
    }
    return false;
}

static inline void plan_masks_clear(plan_masks *masks) {
    masks->indexes.count = masks->words.count = masks->caps.count = 0;
}

static inline void plan_masks_free(plan_masks *masks) {
    VEC_FREE(&masks->indexes);
    VEC_FREE(&masks->caps);
    VEC_FREE(&masks->words);
}

static inline size_t plan_pooled_sequences(const step_plan *plan) {
    size_t count = 0;
    VEC_EACH (rows, &plan->sequences) {
        count += rows->pooled != 0;
    }
    return count;
}

static inline void step_results_free(step_results *results) {
    VEC_FREE(&results->outputs);
    VEC_FREE(&results->embeddings);
    VEC_FREE(&results->outcomes);
}

static inline void step_plan_free(step_plan *plan) {
    VEC_FREE(&plan->sequences);
    VEC_FREE(&plan->tokens);
    VEC_FREE(&plan->blocks);
    VEC_FREE(&plan->outputs);
    VEC_FREE(&plan->histories);
    VEC_FREE(&plan->history_tokens);
    VEC_FREE(&plan->biases);
    plan_masks_free(&plan->masks);
    VEC_FREE(&plan->states);
    VEC_FREE(&plan->catch_up_tokens);
}
