/* What the CPU backend's operations share. The thread that opened the backend owns it; a thread pool's tasks only read
 * it, and write their own parts of the scratch. */
#pragma once

#include <stdatomic.h>

#include "lib/backend/cpu/cpu.h"
#include "lib/backend/cpu/kernels.h"
#include "lib/backend/cpu/peers.h"
#include "lib/backend/cpu/thread_pool.h"
#include "lib/backend/drafts.h"
#include "lib/backend/step_work.h"

typedef struct mapping mapping;

typedef struct {
    batch_result *items;
    int32_t count;
    batch_outcome *outcomes; /* [max_sequences] */
    int32_t outcome_count;
    float *vectors; /* [max_sequences, vector_width] */
    uint64_t touched_experts;
} cpu_results;

typedef struct {
    draft_memory memory;
    drafts_needs needs; /* of the step that was submitted last */
    bool is_drafting;   /* the batch being run is the drafter's */
    /* The batch that was settled last, and its arrays. The target's tokens are in `memory`. */
    batch settled;
    int32_t *drafter_tokens;
    batch_sequence *sequences;
    batch_state *states;
    batch_output *outputs;
} cpu_drafts;

struct backend {
    const cpu_kernels *kernels;
    int32_t threads;
    bool threads_forced;
    thread_pool thread_pool;
    peers peers;
    bool is_last_stage;
    mapping *mappings;

    backend_limits limits;
    backend_pass *pass;
    void *pass_context;
    /* NULL while `prepare` runs the pass, when an operation only declares its needs in the next two fields. */
    const batch *step;
    size_t scratch_bytes;
    size_t multiply_adds_per_row;
    void *scratch;             /* lent to one operation at a time */
    int32_t *output_rows;      /* [max_outputs]: the row of each of the step's outputs */
    int32_t *pooled_sequences; /* [max_sequences]: the index of each that the step pools */

    cpu_drafts drafts;
    cpu_results results[BACKEND_STEPS_IN_FLIGHT];
    atomic_size_t submitted, collected;
    uint64_t touched_experts; /* of the collected steps; the thread that collects owns it */
};

static inline status cpu_need_scratch(backend *self, size_t bytes) {
    if (bytes > self->scratch_bytes) {
        self->scratch_bytes = bytes;
    }
    return STATUS_OK;
}

static inline cpu_results *cpu_current_results(backend *self) {
    return &self->results[self->submitted % BACKEND_STEPS_IN_FLIGHT];
}

/* The operations work on this batch from here on. */
static inline void cpu_take_batch(backend *self, const batch *step) {
    self->step = step;
    for (int32_t i = 0; i < step->output_count; i++) {
        self->output_rows[i] = step->outputs[i].row;
    }
}

/* The position after the last that the row at `position` sees. */
static inline int32_t cpu_seen_end(const backend *self, const batch_sequence *sequence, int32_t position) {
    return self->step->sees_block ? sequence->position + sequence->rows : position + 1;
}

/* The sequence that has a row of the step. */
static inline const batch_sequence *cpu_sequence_of(const backend *self, int32_t row) {
    const batch_sequence *low = self->step->sequences, *high = low + self->step->sequence_count - 1;
    while (low < high) {
        const batch_sequence *middle = high - (high - low) / 2;
        low = middle->first_row <= row ? middle : low;
        high = middle->first_row <= row ? high : middle - 1;
    }
    return low;
}

void cpu_drafts_prepare(backend *self);
void cpu_drafts_free(backend *self);
/* The result lasts until the next call. */
const batch *cpu_settle(backend *self, const batch *nominal);
/* All of a step that follows its samples. `step` is the target's batch as it was submitted. */
MUST_USE status cpu_accept_and_draft(backend *self, const batch *step);

status cpu_embed(backend *self, const embed_op *op);
status cpu_gemm(backend *self, const gemm_op *op);
status cpu_quantize(backend *self, const quantize_op *op);
status cpu_wide_norm(backend *self, const wide_norm_op *op);
status cpu_attend(backend *self, const attend_op *op);
status cpu_latent(backend *self, const latent_op *op);
status cpu_delta(backend *self, const delta_op *op);
status cpu_join(backend *self, const join_op *op);
status cpu_copy(backend *self, const copy_op *op);
bool cpu_folds_shared_expert(const backend *self, bool is_gated);
status cpu_route(backend *self, const route_op *op);
status cpu_experts(backend *self, const experts_op *op);
status cpu_reduce(backend *self, const reduce_op *op);
status cpu_relay(backend *self, const relay_op *op);
status cpu_pooling(backend *self, const pooling_op *op);
status cpu_sample(backend *self, const sample_op *op);
void cpu_sample_late(backend *self, const sample_op *op);
