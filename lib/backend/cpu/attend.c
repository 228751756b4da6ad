/* Attention on the CPU. Every row's key and value are stored first, so that the rows can then attend in any order. */
#include <math.h>
#include <string.h>

#include "lib/backend/cpu/state.h"
#include "lib/backend/fp8.h"
#include "lib/base/mem.h"

typedef struct {
    int32_t position, seen_end;
    int32_t origin; /* its sequence's, in the layer's cache group */
    bool short_rope;
} row_place;

typedef struct {
    const backend *self;
    const attend_op *op;
    const row_place *places;
    size_t head_bytes, page_bytes; /* of a head's keys and values in a page, and from one block to the next */
    int32_t tables;                /* of the layer's cache group */
    int32_t tasks_per_group;
} attention;

typedef struct {
    float cosines[CPU_MAX_HEAD_DIM / 2], sines[CPU_MAX_HEAD_DIM / 2];
} rotation;

static float *head_of(const attend_op *op, int32_t row, int32_t head) {
    return (float *)op->qkv + ((size_t)row * attend_row_heads(op) + head) * op->heads.head_dim;
}

/* Where the batch names the block in which this layer keeps `position` of a row's sequence. */
static const int32_t *table_entry(const attention *job, int32_t row, int32_t position) {
    int32_t entry = job->places[row].origin + position / BATCH_PAGE_TOKENS * job->tables + job->op->table;
    return &job->self->step->blocks[entry];
}

static void normalise_and_rotate(float *head, const attention *job, const float *norm, const rotation *turn) {
    int32_t head_dim = job->op->heads.head_dim, half = (head_dim - job->op->unrotated) / 2;
    if (norm) {
        float scale = job->self->kernels->inverse_rms(head, head_dim, job->op->norm_epsilon);
#pragma omp simd
        for (int32_t i = 0; i < head_dim; i++) {
            head[i] = head[i] * scale * norm[i];
        }
    }
#pragma omp simd
    for (int32_t i = 0; i < half; i++) {
        float low = head[i], high = head[half + i];
        head[i] = low * turn->cosines[i] - high * turn->sines[i];
        head[half + i] = high * turn->cosines[i] + low * turn->sines[i];
    }
}

/* Returns the scale. */
static float quantize_head(char *codes, const attention *job, const float *head) {
    int32_t head_dim = job->op->heads.head_dim;
    uint16_t halves[CPU_MAX_HEAD_DIM];
    float rounded[CPU_MAX_HEAD_DIM];
    dtype_convert(halves, DTYPE_BF16, head, DTYPE_F32, head_dim);
    dtype_convert(rounded, DTYPE_F32, halves, DTYPE_BF16, head_dim);
    float scale = fp8_kv_scale(job->self->kernels->largest(rounded, head_dim)), inverse = 1 / scale;
    bool is_finite = true;
    for (int32_t i = 0; i < head_dim; i++) {
        is_finite &= isfinite(rounded[i]) != 0;
        rounded[i] *= inverse;
    }
    dtype_convert(codes, DTYPE_F8, rounded, DTYPE_F32, head_dim);
    return is_finite ? scale : NAN;
}

/* `index` counts a KV head's keys in a page, and then its values. */
static void store_head(char *page, const attention *job, size_t index, const float *head) {
    size_t head_dim = job->op->heads.head_dim;
    if (job->op->kv_is_fp8) {
        float *scales = (float *)(page + head_dim * 2 * BATCH_PAGE_TOKENS);
        scales[index] = quantize_head(page + index * head_dim, job, head);
    } else {
        memcpy((float *)page + index * head_dim, head, head_dim * sizeof *head);
    }
}

/* It leaves `head` as it is, which may yet become a key. */
static void store_value(char *page, const attention *job, size_t token, const float *head) {
    int32_t head_dim = job->op->heads.head_dim;
    float normed[CPU_MAX_HEAD_DIM];
    if (job->op->norms_values) {
        float scale = job->self->kernels->inverse_rms(head, head_dim, job->op->norm_epsilon);
        for (int32_t i = 0; i < head_dim; i++) {
            normed[i] = head[i] * scale;
        }
        head = normed;
    }
    store_head(page, job, BATCH_PAGE_TOKENS + token, head);
}

static void grow_queries(const attend_op *op, int32_t row, int32_t position) {
    float factor = query_growth_at(op->growth, position), *queries = head_of(op, row, 0);
    for (int32_t i = 0; i < op->heads.q_heads * op->heads.head_dim; i++) {
        queries[i] *= factor;
    }
}

static void store_row(void *context, int32_t row, int32_t thread) {
    (void)thread;
    const attention *job = context;
    const attend_op *op = job->op;
    const head_layout *heads = &op->heads;
    row_place place = job->places[row];
    rotation turn;
    const float *frequencies = place.short_rope ? op->short_frequencies : op->rope_frequencies;
    for (int32_t i = 0; i < (heads->head_dim - op->unrotated) / 2; i++) {
        float angle = (float)place.position * frequencies[i];
        turn.cosines[i] = cosf(angle) * op->rope_scale;
        turn.sines[i] = sinf(angle) * op->rope_scale;
    }
    for (int32_t head = 0; head < heads->q_heads; head++) {
        normalise_and_rotate(head_of(op, row, head), job, op->q_norm, &turn);
    }
    if (op->growth.beta) {
        grow_queries(op, row, place.position);
    }
    if (op->sources == ATTEND_STORED) {
        return;
    }
    char *page = (char *)op->kv + *table_entry(job, row, place.position) * job->page_bytes;
    size_t token = place.position % BATCH_PAGE_TOKENS;
    for (int32_t head = 0; head < heads->kv_heads; head++, page += job->head_bytes) {
        float *key = head_of(op, row, heads->q_heads + head);
        store_value(page, job, token, head_of(op, row, attend_first_value(op) + head));
        normalise_and_rotate(key, job, op->k_norm, &turn);
        store_head(page, job, token, key);
    }
}

/* Neighbouring tasks are rows of one KV head, which read the same pages. */
static void attend_queries(void *context, int32_t index, int32_t thread) {
    (void)thread;
    const attention *job = context;
    const attend_op *op = job->op;
    const head_layout *heads = &op->heads;
    int32_t rows = job->self->step->rows, part = index % job->tasks_per_group;
    int32_t row = index / job->tasks_per_group % rows, kv_head = index / job->tasks_per_group / rows;
    int32_t group_start = kv_head * heads->group - heads->group_offset;
    int32_t first = MAX_OF(group_start, 0) + part * KERNEL_MAX_QUERIES;
    int32_t left = MIN_OF(group_start + heads->group, heads->q_heads) - first;
    if (left <= 0) {
        return;
    }
    int32_t end = job->places[row].seen_end, begin = window_start(op->window, end - 1);
    job->self->kernels->attend(&(kernel_attention){
        .out = (float *)op->out + ((size_t)row * heads->q_heads + first) * heads->head_dim,
        .queries = head_of(op, row, first),
        .query_count = MIN_OF(left, KERNEL_MAX_QUERIES),
        .head_dim = heads->head_dim,
        .kv = (const char *)op->kv + kv_head * job->head_bytes,
        .kv_is_fp8 = op->kv_is_fp8,
        .page_bytes = job->page_bytes,
        .blocks = table_entry(job, row, begin),
        .tables = job->tables,
        .begin = begin,
        .end = end,
        .score_scale = op->score_scale,
        .score_cap = op->score_cap,
        .sinks = op->sinks ? op->sinks + first : NULL,
        .gates = op->gated ? head_of(op, row, attend_first_gate(op) + first) : NULL,
    });
}

status cpu_attend(backend *self, const attend_op *op) {
    const batch *step = self->step;
    if (!step) {
        TRY(backend_check_head_dim(BACKEND_CPU, op->heads.head_dim));
        return cpu_need_scratch(self, self->limits.max_rows * sizeof(row_place));
    }
    row_place *places = self->scratch;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const batch_sequence *sequence = &step->sequences[i];
        for (int32_t row = 0; row < sequence->rows; row++) {
            int32_t position = sequence->position + row;
            places[sequence->first_row + row] = (row_place){position, cpu_seen_end(self, sequence, position),
                                                            sequence->origins[op->cache_group], sequence->short_rope};
        }
    }
    attention job = {.self = self,
                     .op = op,
                     .places = places,
                     .head_bytes = op->kv_is_fp8 ? (size_t)fp8_kv_head_bytes(op->heads.head_dim)
                                                 : sizeof(float) * 2 * BATCH_PAGE_TOKENS * op->heads.head_dim,
                     .tables = self->limits.groups[op->cache_group].tables,
                     .tasks_per_group = DIVIDE_UP(op->heads.group, KERNEL_MAX_QUERIES)};
    job.page_bytes = op->block_stride ? (size_t)op->block_stride : job.head_bytes * op->heads.kv_heads;
    thread_pool_run(&self->thread_pool, step->rows, store_row, &job);
    if (op->out) {
        thread_pool_run(&self->thread_pool, op->heads.kv_heads * step->rows * job.tasks_per_group, attend_queries,
                        &job);
    }
    return STATUS_OK;
}

static float sum_of_squares(const float *values, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += (double)values[i] * values[i];
    }
    return (float)sum;
}

static void apply_gains(float *values, const float *gains, size_t count, float mean_square) {
    float scale = 1 / sqrtf(mean_square);
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        values[i] = values[i] * scale * gains[i];
    }
}

status cpu_wide_norm(backend *self, const wide_norm_op *op) {
    if (!self->step) {
        return STATUS_OK;
    }
    size_t head_dim = op->heads.head_dim, queries = op->heads.q_heads * head_dim, keys = op->heads.kv_heads * head_dim;
    size_t rows = self->step->rows, uncounted = first_counted_kv_head(op->heads) * head_dim;
    for (size_t row = 0; row < rows; row++) {
        const float *qkv = (const float *)op->qkv + row * (queries + 2 * keys);
        op->squares[2 * row] = sum_of_squares(qkv, queries);
        op->squares[2 * row + 1] = sum_of_squares(qkv + queries + uncounted, keys - uncounted);
    }
    TRY(peers_run(&self->peers, &(collective_op){.data = op->squares, .count = 2 * rows, .type = DTYPE_F32}));
    for (size_t row = 0; row < rows; row++) {
        float *qkv = (float *)op->qkv + row * (queries + 2 * keys);
        apply_gains(qkv, op->q_gains, queries, op->squares[2 * row] / (float)op->query_width + op->epsilon);
        apply_gains(qkv + queries, op->k_gains, keys, op->squares[2 * row + 1] / (float)op->key_width + op->epsilon);
    }
    return STATUS_OK;
}
