/* Latent attention on the CPU. It always takes the absorbed form, and makes each sum in an order that only the row's
 * own position decides, so a row's bits depend on nothing else in the batch.
 *
 * An adapter makes kv_up into gains * (W + scale * b a), which is never formed. A query is multiplied by the gains and
 * then by W and by b a, from the left, and a result as in any GEMM. */
#include <math.h>
#include <string.h>

#include "lib/backend/cpu/lora.h"
#include "lib/backend/cpu/rows.h"
#include "lib/backend/cpu/state.h"
#include "lib/backend/latent_needs.h"
#include "lib/base/mem.h"
#include "lib/base/simd.h"

enum {
    TASK_ROWS = 8,  /* that share one reading of a head's weights */
    TASK_HEADS = 8, /* that share one reading of a row's pages */
    MAX_WIDTH = LATENT_CPU_MAX_WIDTH,
};

_Static_assert((int)MAX_WIDTH <= (int)KERNEL_MAX_SPAN, "every input is one span, and so needs no packing");

typedef struct {
    const backend *self;
    const latent_op *op;
    float *queries;
    size_t query_stride; /* between rows */
} attention;

/* sums += weights[0] * rows[0] + weights[1] * rows[1] + ..., in that order. */
typedef struct {
    float *sums;
    const float *weights, *rows;
    size_t count, stride, width;
} weighted_rows;

static inline __attribute__((always_inline)) void add_weighted_inline(weighted_rows job) {
    for (size_t row = 0; row < job.count; row++) {
        const float *from = job.rows + row * job.stride, weight = job.weights[row];
#pragma omp simd
        for (size_t i = 0; i < job.width; i++) {
            job.sums[i] += weight * from[i];
        }
    }
}

WIDE_VECTORS static void add_weighted_wide(weighted_rows job) {
    add_weighted_inline(job);
}

static void add_weighted(weighted_rows job) {
    if (has_wide_vectors()) {
        add_weighted_wide(job);
    } else {
        add_weighted_inline(job);
    }
}

static float *query_of(const attention *job, int32_t row, int32_t head) {
    const latent_layout *heads = &job->op->heads;
    return job->queries + row * job->query_stride + (size_t)head * (heads->plain_dim + heads->rope_dim);
}

/* The absorbed query, whose start is later replaced by the weighted sum of latent vectors. */
static float *absorbed_of(const latent_op *op, int32_t row, int32_t head) {
    return (float *)op->scratch + ((size_t)row * op->heads.heads + head) * latent_cached_width(&op->heads);
}

static float *cached_at(const attention *job, const batch_sequence *sequence, int32_t position) {
    const latent_op *op = job->op;
    int32_t tables = job->self->limits.groups[op->cache_group].tables;
    int32_t entry = sequence->origins[op->cache_group] + position / BATCH_PAGE_TOKENS * tables + op->table;
    float *page = (float *)((char *)op->kv + (size_t)job->self->step->blocks[entry] * op->block_stride);
    return page + (size_t)(position % BATCH_PAGE_TOKENS) * latent_cached_width(&op->heads);
}

static void normalise_query(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const attention *job = context;
    const gemm_op *up = &job->op->query_up;
    int32_t rank = up->weight.columns;
    row_normalise(job->self->kernels, (float *)up->normed.values + (size_t)row * rank,
                  (const float *)job->op->in + (size_t)row * latent_input_width(job->op), rank, &up->norm);
    row_quantize(job->self->kernels, &up->normed, row, rank);
}

static status make_queries(backend *self, attention *job) {
    gemm_op up = job->op->query_up;
    if (self->step) {
        thread_pool_run(&self->thread_pool, self->step->rows, normalise_query, job);
    }
    up.in = up.normed;
    up.norm = (norm_params){0};
    job->queries = up.out.values;
    job->query_stride = up.weight.rows;
    return cpu_gemm(self, &up);
}

static void rotate_pair(float *to, const float *from, const latent_op *op, int32_t pair, float cosine, float sine) {
    int32_t low = op->interleaved_rope ? 2 * pair : pair;
    int32_t high = low + (op->interleaved_rope ? 1 : op->heads.rope_dim / 2);
    to[low] = from[low] * cosine - from[high] * sine;
    to[high] = from[high] * cosine + from[low] * sine;
}

/* Also gives the absorbed queries their rotated part. */
static void store_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const attention *job = context;
    const latent_op *op = job->op;
    const latent_layout *heads = &op->heads;
    const batch_sequence *sequence = cpu_sequence_of(job->self, row);
    int32_t position = sequence->position + row - sequence->first_row;
    const float *in = (const float *)op->in + (size_t)row * latent_input_width(op) + latent_input_offset(op);
    float *cached = cached_at(job, sequence, position);
    row_normalise(job->self->kernels, cached, in, heads->latent_dim, &op->latent_norm);
    for (int32_t pair = 0; pair < heads->rope_dim / 2; pair++) {
        float angle = (float)position * (sequence->short_rope ? op->short_frequencies : op->rope_frequencies)[pair];
        float cosine = cosf(angle) * op->rope_scale, sine = sinf(angle) * op->rope_scale;
        rotate_pair(cached + heads->latent_dim, in + heads->latent_dim, op, pair, cosine, sine);
        for (int32_t head = 0; op->out && head < heads->heads; head++) {
            rotate_pair(absorbed_of(op, row, head) + heads->latent_dim, query_of(job, row, head) + heads->plain_dim, op,
                        pair, cosine, sine);
        }
    }
}

/* Some rows of one head. Neighbouring tasks have the same head, and so the same weights. */
typedef struct {
    int32_t head, first_row, rows;
    int32_t first_weight; /* the head's first row in kv_up */
} head_task;

static head_task head_task_at(const attention *job, int32_t index) {
    int32_t rows = job->self->step->rows, tasks = DIVIDE_UP(rows, TASK_ROWS);
    int32_t head = index / tasks, first_row = index % tasks * TASK_ROWS;
    return (head_task){head, first_row, MIN_OF(rows - first_row, TASK_ROWS),
                       head * (job->op->heads.plain_dim + job->op->heads.value_dim)};
}

static lora_module module_of(const attention *job, int32_t row) {
    return lora_find(&job->op->adapters, cpu_sequence_of(job->self, row)->adapter, 0, 0);
}

/* Multiplies the query by the gains, and starts its absorbed form with the adapter's term. */
static void start_absorbed(const attention *job, const head_task *task, int32_t row) {
    const latent_layout *heads = &job->op->heads;
    float *query = query_of(job, row, task->head), *absorbed = absorbed_of(job->op, row, task->head);
    memset(absorbed, 0, heads->latent_dim * sizeof *absorbed);
    lora_module module = module_of(job, row);
    if (!module.rank) {
        return;
    }
    for (int32_t i = 0; module.gains && i < heads->plain_dim; i++) {
        query[i] *= module.gains[task->first_weight + i];
    }
    float shrunk[ADAPTER_MAX_RANK] = {0};
    const float *b = module.b + (size_t)task->first_weight * module.rank;
    add_weighted((weighted_rows){shrunk, query, b, heads->plain_dim, module.rank, module.rank});
    for (int32_t i = 0; i < module.rank; i++) {
        shrunk[i] *= module.scale;
    }
    add_weighted((weighted_rows){absorbed, shrunk, module.a, module.rank, heads->latent_dim, heads->latent_dim});
}

static void absorb_queries(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const attention *job = context;
    const latent_op *op = job->op;
    head_task task = head_task_at(job, index);
    int32_t width = op->heads.latent_dim;
    for (int32_t row = task.first_row; row < task.first_row + task.rows; row++) {
        start_absorbed(job, &task, row);
    }
    float weights[BACKEND_ROW_MULTIPLE][MAX_WIDTH];
    for (int32_t first = 0; first < op->heads.plain_dim; first += BACKEND_ROW_MULTIPLE) {
        for (int32_t i = 0; i < BACKEND_ROW_MULTIPLE; i++) {
            format_info_of(op->kv_up.format)->to_float(weights[i], &op->kv_up, task.first_weight + first + i, 0, width);
        }
        for (int32_t row = task.first_row; row < task.first_row + task.rows; row++) {
            add_weighted((weighted_rows){absorbed_of(op, row, task.head), query_of(job, row, task.head) + first,
                                         weights[0], BACKEND_ROW_MULTIPLE, MAX_WIDTH, width});
        }
    }
}

/* One head's softmax-weighted sum over the pages so far. Floats would lose digits over thousands of pages. */
typedef struct {
    float maximum;
    double total, sums[MAX_WIDTH];
} running_sum;

static void add_page(running_sum *self, const latent_op *op, const float *page, float *scores, int32_t count) {
    int32_t width = op->heads.latent_dim;
    float larger = self->maximum, total = 0, sums[MAX_WIDTH];
    for (int32_t i = 0; i < count; i++) {
        scores[i] *= op->score_scale;
        larger = fmaxf(larger, scores[i]);
    }
    for (int32_t i = 0; i < count; i++) {
        scores[i] = expf(scores[i] - larger);
        total += scores[i];
    }
    memset(sums, 0, width * sizeof *sums);
    add_weighted((weighted_rows){sums, scores, page, count, latent_cached_width(&op->heads), width});
    double shrink = expf(self->maximum - larger);
    self->maximum = larger;
    self->total = self->total * shrink + total;
#pragma omp simd
    for (int32_t i = 0; i < width; i++) {
        self->sums[i] = self->sums[i] * shrink + sums[i];
    }
}

static void attend_heads(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const attention *job = context;
    const latent_op *op = job->op;
    int32_t tasks = DIVIDE_UP(op->heads.heads, TASK_HEADS), row = index / tasks, first = index % tasks * TASK_HEADS;
    int32_t heads = MIN_OF(op->heads.heads - first, TASK_HEADS);
    const batch_sequence *sequence = cpu_sequence_of(job->self, row);
    int32_t end = cpu_seen_end(job->self, sequence, sequence->position + row - sequence->first_row);
    running_sum running[TASK_HEADS];
    for (int32_t head = 0; head < heads; head++) {
        running[head] = (running_sum){.maximum = -INFINITY};
    }
    for (int32_t position = 0; position < end; position += BATCH_PAGE_TOKENS) {
        float *page = cached_at(job, sequence, position), scores[TASK_HEADS][BATCH_PAGE_TOKENS];
        int32_t count = MIN_OF(end - position, BATCH_PAGE_TOKENS);
        job->self->kernels->multiply(&(kernel_gemm){
            .sums = scores[0],
            .sums_stride = BATCH_PAGE_TOKENS,
            .weight = {.data = page, .format = FORMAT_F32, .rows = count, .columns = latent_cached_width(&op->heads)},
            .rows = count,
            .inputs = absorbed_of(op, row, first),
            .packed_count = heads,
            .input_count = heads,
        });
        for (int32_t head = 0; head < heads; head++) {
            add_page(&running[head], op, page, scores[head], count);
        }
    }
    for (int32_t head = 0; head < heads; head++) {
        float *result = absorbed_of(op, row, first + head);
        for (int32_t i = 0; i < op->heads.latent_dim; i++) {
            result[i] = (float)(running[head].sums[i] / running[head].total);
        }
    }
}

static void adapt_value(const attention *job, const head_task *task, int32_t row, float *value) {
    const latent_layout *heads = &job->op->heads;
    lora_module module = module_of(job, row);
    if (!module.rank) {
        return;
    }
    float shrunk[ADAPTER_MAX_RANK];
    job->self->kernels->multiply(&(kernel_gemm){
        .sums = shrunk,
        .sums_stride = module.rank,
        .weight = {.data = (float *)module.a, .format = FORMAT_F32, .rows = module.rank, .columns = heads->latent_dim},
        .rows = module.rank,
        .inputs = absorbed_of(job->op, row, task->head),
        .packed_count = 1,
        .input_count = 1,
    });
    lora_expand(
        job->self->kernels, &module,
        &(lora_expansion){value, heads->value_dim, shrunk, 1, task->first_weight + heads->plain_dim, heads->value_dim});
}

static void make_values(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const attention *job = context;
    const latent_op *op = job->op;
    const latent_layout *heads = &op->heads;
    head_task task = head_task_at(job, index);
    size_t width = heads->latent_dim, out_stride = (size_t)heads->heads * heads->value_dim;
    float inputs[TASK_ROWS * MAX_WIDTH];
    for (int32_t i = 0; i < task.rows; i++) {
        memcpy(inputs + i * width, absorbed_of(op, task.first_row + i, task.head), width * sizeof *inputs);
    }
    float *out = (float *)op->out + task.first_row * out_stride + (size_t)task.head * heads->value_dim;
    job->self->kernels->multiply(&(kernel_gemm){
        .sums = out,
        .sums_stride = (int32_t)out_stride,
        .weight = op->kv_up,
        .first_row = task.first_weight + heads->plain_dim,
        .rows = heads->value_dim,
        .inputs = inputs,
        .packed_count = task.rows,
        .input_count = task.rows,
    });
    for (int32_t i = 0; i < task.rows; i++) {
        adapt_value(job, &task, task.first_row + i, out + i * out_stride);
    }
}

status cpu_latent(backend *self, const latent_op *op) {
    attention job = {self, op, op->in, latent_input_width(op)};
    TRY(op->out && op->query_up.weight.rows ? make_queries(self, &job) : STATUS_OK);
    if (!self->step) {
        self->multiply_adds_per_row += (size_t)op->kv_up.rows * op->kv_up.columns;
        return latent_check(BACKEND_CPU, &op->heads, op->query_up.weight.columns);
    }
    int32_t rows = self->step->rows, head_tasks = op->heads.heads * DIVIDE_UP(rows, TASK_ROWS);
    thread_pool_run(&self->thread_pool, rows, store_row, &job);
    if (!op->out) {
        return STATUS_OK;
    }
    thread_pool_run(&self->thread_pool, head_tasks, absorb_queries, &job);
    thread_pool_run(&self->thread_pool, rows * DIVIDE_UP(op->heads.heads, TASK_HEADS), attend_heads, &job);
    thread_pool_run(&self->thread_pool, head_tasks, make_values, &job);
    return STATUS_OK;
}
