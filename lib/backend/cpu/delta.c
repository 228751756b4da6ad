/* Gated DeltaNet by its plain recurrence, with a task for each value head of each sequence.
 *
 * A task copies its head's part of the state into the thread's scratch, absorbs the rows one after another, and copies
 * the part out at each save. The copies are exact, so a row's bits do not depend on where a sequence is cut into steps.
 *
 * A head's part is S[key_dim, value_dim], and then the convolution's inputs in the last taps - 1 rows, the oldest
 * first. Those are of the head's query, key and value. Heads that share a key each keep it, so tasks share nothing. */
#include <math.h>
#include <string.h>

#include "lib/backend/cpu/state.h"
#include "lib/base/mem.h"

typedef struct {
    const backend *self;
    const delta_op *op;
} delta_job;

/* A thread's scratch. */
typedef struct {
    float *state;     /* [key_dim, value_dim], at the start of the head's pieces */
    float *history;   /* [taps - 1, head_channels] */
    float *q, *k, *v; /* the row's, one after another */
    float *change;    /* [value_dim] */
} head_memory;

static int32_t head_channels(const delta_layout *heads) {
    return 2 * heads->key_dim + heads->value_dim;
}

static int32_t head_pieces(const delta_layout *heads) {
    return backend_delta_pieces(BACKEND_CPU, heads) / heads->value_heads;
}

static size_t thread_bytes(const delta_layout *heads) {
    size_t row_bytes = (size_t)(head_channels(heads) + heads->value_dim) * sizeof(float);
    return ROUND_UP(head_pieces(heads) * delta_piece_bytes(heads) + row_bytes, BACKEND_ALIGN_BYTES);
}

static head_memory memory_of(const backend *self, const delta_layout *heads, int32_t thread) {
    head_memory at = {.state = (float *)((char *)self->scratch + thread * thread_bytes(heads))};
    at.history = at.state + (size_t)heads->key_dim * heads->value_dim;
    at.q = at.state + head_pieces(heads) * delta_piece_bytes(heads) / sizeof(float);
    at.k = at.q + heads->key_dim;
    at.v = at.k + heads->key_dim;
    at.change = at.v + heads->value_dim;
    return at;
}

static void copy_state(const delta_job *job, float *mine, int32_t state, int32_t head, bool saves) {
    size_t bytes = delta_piece_bytes(&job->op->heads);
    int32_t count = head_pieces(&job->op->heads);
    for (int32_t i = 0; i < count; i++) {
        char *piece = state_piece(&job->op->state, job->self->step->blocks + state, head * count + i, bytes);
        char *copy = (char *)mine + i * bytes;
        memcpy(saves ? piece : copy, saves ? copy : piece, bytes);
    }
}

/* Of `count` channels, before SiLU. It moves the row's inputs into their history. */
static void convolve(float *out, float *history, const float *inputs, const float *taps, int32_t count,
                     const delta_layout *heads) {
    size_t stride = head_channels(heads), last = heads->taps - 1;
    for (int32_t channel = 0; channel < count; channel++, taps += heads->taps, history++) {
        float sum = 0;
        for (size_t tap = 0; tap < last; tap++) {
            sum += taps[tap] * history[tap * stride];
            history[tap * stride] = tap + 1 < last ? history[(tap + 1) * stride] : inputs[channel];
        }
        out[channel] = sum + taps[last] * inputs[channel];
    }
}

static void scale_to_length(float *values, int32_t count, float length) {
    float squares = 0;
    for (int32_t i = 0; i < count; i++) {
        squares += values[i] * values[i];
    }
    float scale = length / sqrtf(squares + DELTA_LENGTH_EPSILON);
    for (int32_t i = 0; i < count; i++) {
        values[i] *= scale;
    }
}

/* Leaves the row's query, key and value in `at`. */
static void read_row(const delta_job *job, const head_memory *at, const float *row, int32_t head) {
    const delta_op *op = job->op;
    const delta_layout *heads = &op->heads;
    size_t key_dim = heads->key_dim, keys = heads->key_heads * key_dim;
    size_t key = delta_key_head(heads, head) * key_dim, value = (size_t)head * heads->value_dim;
    convolve(at->q, at->history, row + key, op->q_taps + key * heads->taps, heads->key_dim, heads);
    convolve(at->k, at->history + key_dim, row + keys + key, op->k_taps + key * heads->taps, heads->key_dim, heads);
    convolve(at->v, at->history + 2 * key_dim, row + 2 * keys + value, op->v_taps + value * heads->taps,
             heads->value_dim, heads);
    job->self->kernels->activate(at->q, at->q, NULL, head_channels(heads), ACTIVATION_SILU);
    scale_to_length(at->q, heads->key_dim, 1 / sqrtf((float)key_dim));
    scale_to_length(at->k, heads->key_dim, 1);
}

/* The delta rule. `out` receives S^T q. */
static void absorb(float *restrict out, const head_memory *at, const delta_layout *heads, float decay, float beta) {
    int32_t width = heads->value_dim;
    float *restrict change = memset(at->change, 0, width * sizeof(float));
    for (int32_t i = 0; i < heads->key_dim; i++) {
        const float *line = at->state + (size_t)i * width, key = at->k[i];
#pragma omp simd
        for (int32_t j = 0; j < width; j++) {
            change[j] += line[j] * key;
        }
    }
    for (int32_t j = 0; j < width; j++) {
        change[j] = beta * (at->v[j] - decay * change[j]);
        out[j] = 0;
    }
    for (int32_t i = 0; i < heads->key_dim; i++) {
        float *line = at->state + (size_t)i * width, key = at->k[i], query = at->q[i];
#pragma omp simd
        for (int32_t j = 0; j < width; j++) {
            line[j] = line[j] * decay + key * change[j];
            out[j] += line[j] * query;
        }
    }
}

static void run_row(const delta_job *job, const head_memory *at, size_t row, int32_t head) {
    const delta_op *op = job->op;
    const delta_layout *heads = &op->heads;
    const cpu_kernels *kernels = job->self->kernels;
    size_t gate = row * op->gates_stride + head, value = (size_t)head * heads->value_dim;
    const float *in = (const float *)op->qkvz + row * delta_row_width(heads), *gains = op->norm_gains;
    float *out = (float *)op->out + row * heads->value_heads * heads->value_dim + value;
    read_row(job, at, in, head);
    float log_decay = delta_log_decay(((const float *)op->a)[gate], op->log_rates[head], op->step_biases[head]);
    absorb(out, at, heads, expf(log_decay), 1 / (1 + expf(-((const float *)op->b)[gate])));
    float scale = kernels->inverse_rms(out, heads->value_dim, op->norm_epsilon);
    for (int32_t j = 0; j < heads->value_dim; j++) {
        at->change[j] = out[j] * scale * gains[j];
    }
    kernels->activate(out, in + delta_channels(heads) + value, at->change, heads->value_dim, ACTIVATION_SILU);
}

static void run_head(void *context, int32_t index, int32_t thread) {
    const delta_job *job = context;
    const delta_layout *heads = &job->op->heads;
    const batch_sequence *sequence = &job->self->step->sequences[index / heads->value_heads];
    const batch_state *states = &job->self->step->states[index / heads->value_heads];
    int32_t head = index % heads->value_heads;
    head_memory at = memory_of(job->self, heads, thread);
    if (states->from == BATCH_NO_STATE) {
        memset(at.state, 0, head_pieces(heads) * delta_piece_bytes(heads));
    } else {
        copy_state(job, at.state, states->from, head, false);
    }
    for (int32_t row = 0; row < sequence->rows; row++) {
        run_row(job, &at, (size_t)sequence->first_row + row, head);
        for (int32_t i = 0; i < BATCH_STATE_SAVES; i++) {
            if (states->saves[i].rows == row + 1) {
                copy_state(job, at.state, states->saves[i].to, head, true);
            }
        }
    }
}

status cpu_delta(backend *self, const delta_op *op) {
    const delta_layout *heads = &op->heads;
    if (!heads->value_heads) {
        return STATUS_OK;
    }
    if (!self->step) {
        self->multiply_adds_per_row += (size_t)3 * heads->value_heads * heads->key_dim * heads->value_dim;
        return cpu_need_scratch(self, self->threads * thread_bytes(heads));
    }
    thread_pool_run(&self->thread_pool, self->step->sequence_count * heads->value_heads, run_head,
                    &(delta_job){self, op});
    return STATUS_OK;
}
