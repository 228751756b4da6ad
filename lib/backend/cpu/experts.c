/* The CPU's experts. The pairs that this rank holds are sorted by expert, so that each expert's weights meet all of its
 * rows at once. Two products then give every such pair its term, and each row sums its terms in the order of its
 * routes, which makes its bits the same in any batch. */
#include <string.h>

#include "lib/backend/cpu/product.h"
#include "lib/backend/cpu/rows.h"
#include "lib/base/mem.h"

enum { NOT_HELD = -1, SUMMED_COLUMNS = 1024 };

/* A held pair's place in the sorted order is its input in both products. */
typedef struct {
    const backend *self;
    const experts_op *op;
    int32_t expert_ends[EXPERTS_MAX_COUNT]; /* of the inputs of each held expert */
    /* In the operation's scratch. */
    float *terms;    /* [inputs, hidden] */
    float *gated;    /* [inputs, width] */
    int32_t *inputs; /* [rows, chosen]: each pair's, or NOT_HELD */
    int32_t *rows;   /* [inputs] */
} experts_job;

size_t cpu_experts_scratch_bytes(const experts_shape *shape) {
    size_t pair_bytes = sizeof(float) * (shape->hidden + shape->width) + 2 * sizeof(int32_t);
    size_t logit_bytes = sizeof(float) * shape->expert_count; /* of `route` */
    return shape->max_rows * MAX_OF(shape->chosen * pair_bytes, logit_bytes);
}

/* A counting sort, which keeps each expert's rows in their order. Returns how many pairs are held. */
static int32_t sort_pairs(experts_job *job, int32_t pairs) {
    const experts_op *op = job->op;
    int32_t counts[EXPERTS_MAX_COUNT] = {0}, total = 0;
    for (int32_t pair = 0; pair < pairs; pair++) {
        int32_t expert = op->routes.experts[pair] - op->first_expert;
        job->inputs[pair] = expert >= 0 && expert < op->held ? counts[expert]++ : NOT_HELD;
    }
    for (int32_t expert = 0; expert < op->held; expert++) {
        job->expert_ends[expert] = total += counts[expert];
    }
    for (int32_t pair = 0; pair < pairs; pair++) {
        if (job->inputs[pair] != NOT_HELD) {
            int32_t expert = op->routes.experts[pair] - op->first_expert;
            job->inputs[pair] += job->expert_ends[expert] - counts[expert];
            job->rows[job->inputs[pair]] = pair / op->routes.chosen;
        }
    }
    return total;
}

static void store_gated(const void *context, const product_strip *strip) {
    const experts_job *job = context;
    float *out = job->gated + (size_t)strip->input * job->op->down.columns + strip->first;
    job->self->kernels->gate(out, strip->sums, strip->ups, strip->count, job->op->gate);
}

static void store_term(const void *context, const product_strip *strip) {
    const experts_job *job = context;
    float *out = job->terms + (size_t)strip->input * job->op->down.rows + strip->first;
    memcpy(out, strip->sums, strip->count * sizeof *out);
}

static void sum_terms(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const experts_job *job = context;
    const experts_op *op = job->op;
    int32_t hidden = op->down.rows, chosen = op->routes.chosen;
    for (int32_t column = 0; column < hidden; column += SUMMED_COLUMNS) {
        int32_t count = MIN_OF(hidden - column, SUMMED_COLUMNS);
        float sums[SUMMED_COLUMNS], *out = (float *)op->out + (size_t)row * hidden + column;
        memset(sums, 0, count * sizeof *sums);
        for (int32_t pair = row * chosen; pair < (row + 1) * chosen; pair++) {
            if (job->inputs[pair] != NOT_HELD) {
                const float *term = job->terms + (size_t)job->inputs[pair] * hidden + column;
                float weight = op->routes.weights[pair];
#pragma omp simd
                for (int32_t i = 0; i < count; i++) {
                    sums[i] += weight * term[i];
                }
            }
        }
        if (op->adds) {
            row_add(out, sums, count);
        } else {
            memcpy(out, sums, count * sizeof *out);
        }
    }
}

status cpu_experts(backend *self, const experts_op *op) {
    experts_job job = {.self = self, .op = op, .terms = op->scratch};
    cpu_product widen = {.weight = op->widen,
                         .matrices = op->held,
                         .bias = op->widen_bias,
                         .gated = true,
                         .adapters = &op->widen_adapters,
                         .matrix_ends = job.expert_ends,
                         .in.values = (void *)op->in,
                         .in_is_by_row = true,
                         .quantizes_blocks = op->quantizes_inputs && format_is_fp8(op->widen.format),
                         .finish = store_gated,
                         .context = &job};
    cpu_product down = {.weight = op->down,
                        .matrices = op->held,
                        .bias = op->down_bias,
                        .adapters = &op->down_adapters,
                        .matrix_ends = job.expert_ends,
                        .quantizes_blocks = op->quantizes_inputs && format_is_fp8(op->down.format),
                        .finish = store_term,
                        .context = &job};
    if (!self->step) {
        product_declare(self, &widen, MIN_OF(op->routes.chosen, op->held));
        product_declare(self, &down, MIN_OF(op->routes.chosen, op->held));
        return STATUS_OK;
    }
    int32_t pairs = self->step->rows * op->routes.chosen;
    down.in.values = job.gated = job.terms + (size_t)pairs * op->down.rows;
    job.inputs = (int32_t *)(job.gated + (size_t)pairs * op->down.columns);
    widen.rows = down.rows = job.rows = job.inputs + pairs;
    widen.inputs = down.inputs = sort_pairs(&job, pairs);
    product_run(self, &widen);
    product_run(self, &down);
    thread_pool_run(&self->thread_pool, self->step->rows, sum_terms, &job);
    return STATUS_OK;
}
