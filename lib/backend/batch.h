/* One step as a backend sees it: plain data that CUDA kernels read too. Whoever submits it owns it.
 *
 * The KV cache is one pool of equal blocks. Layers that see the same positions form a cache group. A page is
 * BATCH_PAGE_TOKENS positions of one sequence in one group, and takes a block for each of the group's tables. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define SHARED_FUNCTION static inline __host__ __device__
#else
#define SHARED_FUNCTION static inline
#endif

enum {
    BATCH_PAGE_TOKENS = 32,
    BATCH_MAX_GROUPS = 4,
    BATCH_MAX_TOP_LOGPROBS = 20,
    BATCH_SAMPLE = -1,
    BATCH_MAX_DRAFTS = 7,
    BATCH_MAX_DRAFTER_BATCHES = BATCH_MAX_DRAFTS + 2,
    BATCH_MAX_MOVING_ROWS = 16, /* of a sequence that is unsettled, comes after accepted drafts, or sees its block */
};

/* Codes that stand for tokens which only the backend knows when a batch runs; see drafts.h. */
enum {
    BATCH_LAST_SAMPLE = -1, /* the slot's; in a drafter's batch, this step's last that was kept */
    BATCH_FIRST_DRAFT = -2, /* minus i: draft i of the slot, as its drafter proposed it last */
    BATCH_FIRST_ROW_CODE = BATCH_FIRST_DRAFT - BATCH_MAX_DRAFTS,
};

/* Only for a drafter's batch: the token of a row of the target's batch, and the sample of one that has an output. */
SHARED_FUNCTION int32_t batch_token_of_row(int32_t row) {
    return BATCH_FIRST_ROW_CODE - 2 * row;
}

SHARED_FUNCTION int32_t batch_sample_of_row(int32_t row) {
    return batch_token_of_row(row) - 1;
}

typedef struct {
    int32_t window; /* no layer of the group sees more positions; 0 for no bound */
    int32_t tables;
} batch_group; /* of layers that attend; recurrent layers have a batch_state instead */

/* The first position that the row at `position` sees. */
SHARED_FUNCTION int32_t window_start(int32_t window, int32_t position) {
    return window && position >= window ? position + 1 - window : 0;
}

typedef struct {
    int32_t slot;
    int32_t position;        /* of its first row; nominal, if it is unsettled or comes after accepted drafts */
    int32_t first_row, rows; /* sequences cover the batch's rows in order */
    /* In group g, page p of table t is blocks[origins[g] + p * tables + t]. Only the pages from that of its first row's
     * window_start on are listed, so an origin may be negative. */
    int32_t origins[BATCH_MAX_GROUPS];
    int32_t adapter; /* the unit of the pool at which its resident adapter starts, or ADAPTER_NONE */
    /* Its adapter changes no router and no expert, on any rank. A backend may then run those as without adapters. The
     * ranks must agree on this, since they must all route alike. */
    bool spares_experts;
    bool pooled;         /* the pass's `pooling` gives it a vector */
    bool short_rope;     /* it turns by short_frequencies in place of rope_frequencies */
    bool own_vocabulary; /* its adapter has one, on all ranks alike; see adapter.h */
    /* Only in a drafter's batch: its `position`, its `source_row` and its outputs' positions also move by the count of
     * drafts that the slot accepts in this step. */
    bool after_accepted;
    /* How many drafts the slot's step before may have accepted. Its position and those of its outputs move by the true
     * count, in a drafter's batch too, and the listed pages cover every outcome. With 0 they do not. */
    int32_t unsettled;
    /* Only in the target's batch. If not 0, all of its rows but the first are drafts to check, and each row has one
     * output, a sample. Either all of those are late or none is. */
    int32_t drafts;
    int32_t source_row; /* only in a drafter's batch: what a copy_op that gathers reads for its first row */
} batch_sequence;

typedef struct {
    uint64_t noise_stream; /* from sampling_noise_stream */
    int32_t position;      /* of the token that is sampled, which picks the noise; nominal, as its sequence's is */
    int32_t row;           /* in the batch; outputs are in row order */
    int32_t slot;          /* its sequence's */
    int32_t mask;          /* if `masked`: which of the sample_op's masks */
    int32_t draft;         /* only in a drafter's batch: which of the slot's drafts the sample becomes */
    int32_t target;        /* the token to score, or BATCH_SAMPLE */
    int32_t top_logprobs;  /* -1: not even the token's own logprob is needed */
    int32_t top_k;         /* 0 keeps every token */
    float temperature;     /* 0 is greedy; otherwise at least 1e-5 */
    float top_p, min_p;
    float repetition_penalty, presence_penalty, frequency_penalty;
    bool uses_history; /* apply the slot's marks, with the drafts up to its row, and count the sample if it is kept */
    bool bans_stop_tokens;
    bool masked; /* sample only a token that its mask allows */
    bool late;   /* left out by the pass's `sample`, for `sample_late` */
} batch_output;

enum { BATCH_STATE_SAVES = 2, BATCH_NO_STATE = -1 };

/* What a sequence's recurrent layers start from, and what they keep. A state takes a run of the batch's `blocks`, and
 * is named by the index of the first. No step both writes a state for one sequence and uses it for another. */
typedef struct {
    int32_t from; /* the state before its first row; BATCH_NO_STATE stands for zeros, whatever its position */
    /* Each stores the state as it is after so many of the sequence's rows, from 1 to all. One of them may overwrite
     * `from`, and they are in no order. The rows after the last save are computed, and then forgotten. */
    struct {
        int32_t rows; /* 0 if this save is unused */
        int32_t to;
    } saves[BATCH_STATE_SAVES];
    /* The last so many rows of saves[0], which may be all of them, stay tentative: the state is stored as it was before
     * them, with a log of them beside it. delta.h gives the limits. */
    int32_t tentative;
    int32_t kept; /* how many of the tentative rows of `from` come before the first row; the others are forgotten */
} batch_state;

/* In host memory, borrowed only until submit returns. A step is the target's batch, which lists those of the drafter.
 */
typedef struct batch {
    int32_t rows, sequence_count, block_count, output_count;
    const int32_t *tokens; /* [rows], or their codes */
    const batch_sequence *sequences;
    const int32_t *blocks;
    const batch_output *outputs;
    bool samples_late;         /* some output is late */
    const batch_state *states; /* [sequence_count] for a pass with recurrent layers; otherwise NULL */

    /* For sample_late, if any sequence has drafts: [sequence_count], how many of each one's first samples may be kept.
     */
    const int32_t *caps;
    /* Up to BATCH_MAX_DRAFTER_BATCHES, which run in order. Each has at least one row, and only slots that the target's
     * batch has. They use its `blocks` in place of their own, and have no adapters or pooling. Their outputs
     * are samples without logprobs, histories or masks, and give no results. */
    const struct batch *drafter_batches;
    int32_t drafter_batch_count;
    /* Only in a drafter's batch. */
    int32_t pass;    /* is given to the drafter's pass */
    bool sees_block; /* attention is not causal: each row sees what the last row of its sequence does */
} batch;

/* What became of one of the target's sequences. */
typedef struct {
    int32_t accepted;
    int32_t drafts[BATCH_MAX_DRAFTS]; /* those that this step proposed, and zeros for the others */
} batch_outcome;

typedef struct {
    int32_t token;  /* 0 if the logits were not finite, so that it is always safe to embed */
    int32_t finite; /* every logit of the vocabulary was */
    float logprob;
    int32_t top_count;                          /* top_logprobs, or the vocabulary's size if that is smaller */
    int32_t top_tokens[BATCH_MAX_TOP_LOGPROBS]; /* most likely first; of equals, the lower id */
    float top_logprobs[BATCH_MAX_TOP_LOGPROBS];
} batch_result;
