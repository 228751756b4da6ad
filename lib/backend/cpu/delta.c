/* Gated DeltaNet by its plain recurrence, with a task for each value head of each sequence.
 *
 * A task copies its head's part of the state into the thread's scratch, absorbs the rows one after another, and copies
 * the part out at each save. The copies are exact, so a row's bits do not depend on where a sequence is cut into steps.
 *
 * A head's part is S[key_dim, value_dim], and then the convolution's inputs in the last taps - 1 rows, the oldest
 * first. Those are of the head's query, key and value. Heads that share a key each keep it, so tasks share nothing.
 *
 * Last comes the log of tentative rows, which holds their inputs. Those that a step keeps go through the recurrence
 * again, by the very code of any other row, and so leave the same bits. That is little work beside a row's GEMMs. */
#include <assert.h>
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
    float *log;       /* [tentative_rows, row_inputs] */
    float *inputs;    /* [row_inputs] */
    float *q, *k, *v; /* the row's, one after another */
    float *change;    /* [value_dim] */
} head_memory;

static int32_t head_channels(const delta_layout *heads) {
    return 2 * heads->key_dim + heads->value_dim;
}

/* What a row gives to a head's state: its channels, its a and its b. */
static size_t row_inputs(const delta_layout *heads) {
    return head_channels(heads) + 2;
}

static int32_t head_pieces(const delta_layout *heads) {
    return backend_delta_pieces(BACKEND_CPU, heads) / heads->value_heads;
}

static size_t thread_bytes(const delta_layout *heads) {
    size_t row_bytes = (row_inputs(heads) + head_channels(heads) + heads->value_dim) * sizeof(float);
    return ROUND_UP(head_pieces(heads) * delta_piece_bytes(heads) + row_bytes, BACKEND_ALIGN_BYTES);
}

static head_memory memory_of(const backend *self, const delta_layout *heads, int32_t thread) {
    head_memory at = {.state = (float *)((char *)self->scratch + thread * thread_bytes(heads))};
    at.history = at.state + (size_t)heads->key_dim * heads->value_dim;
    at.log = at.history + (size_t)(heads->taps - 1) * head_channels(heads);
    at.inputs = at.state + head_pieces(heads) * delta_piece_bytes(heads) / sizeof(float);
    at.q = at.inputs + row_inputs(heads);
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

static void gather_inputs(float *inputs, const delta_op *op, size_t row, int32_t head) {
    const delta_layout *heads = &op->heads;
    const float *in = (const float *)op->qkvz + row * delta_row_width(heads);
    size_t key_dim = heads->key_dim, keys = heads->key_heads * key_dim, key = delta_key_head(heads, head) * key_dim;
    memcpy(inputs, in + key, key_dim * sizeof *in);
    memcpy(inputs + key_dim, in + keys + key, key_dim * sizeof *in);
    memcpy(inputs + 2 * key_dim, in + 2 * keys + (size_t)head * heads->value_dim, heads->value_dim * sizeof *in);
    inputs[head_channels(heads)] = ((const float *)op->a)[row * op->gates_stride + head];
    inputs[head_channels(heads) + 1] = ((const float *)op->b)[row * op->gates_stride + head];
}

/* Leaves the row's query, key and value in `at`. */
static void read_row(const delta_job *job, const head_memory *at, const float *inputs, int32_t head) {
    const delta_op *op = job->op;
    const delta_layout *heads = &op->heads;
    size_t key_dim = heads->key_dim;
    size_t key = delta_key_head(heads, head) * key_dim, value = (size_t)head * heads->value_dim;
    convolve(at->q, at->history, inputs, op->q_taps + key * heads->taps, heads->key_dim, heads);
    convolve(at->k, at->history + key_dim, inputs + key_dim, op->k_taps + key * heads->taps, heads->key_dim, heads);
    convolve(at->v, at->history + 2 * key_dim, inputs + 2 * key_dim, op->v_taps + value * heads->taps, heads->value_dim,
             heads);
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

static void take_row(float *out, const delta_job *job, const head_memory *at, const float *inputs, int32_t head) {
    const delta_op *op = job->op;
    const float *gates = inputs + head_channels(&op->heads);
    read_row(job, at, inputs, head);
    float log_decay = delta_log_decay(gates[0], op->log_rates[head], op->step_biases[head]);
    absorb(out, at, &op->heads, expf(log_decay), 1 / (1 + expf(-gates[1])));
}

static void run_row(const delta_job *job, const head_memory *at, size_t row, int32_t head) {
    const delta_op *op = job->op;
    const delta_layout *heads = &op->heads;
    const cpu_kernels *kernels = job->self->kernels;
    size_t value = (size_t)head * heads->value_dim;
    const float *in = (const float *)op->qkvz + row * delta_row_width(heads), *gains = op->norm_gains;
    float *out = (float *)op->out + row * heads->value_heads * heads->value_dim + value;
    gather_inputs(at->inputs, op, row, head);
    take_row(out, job, at, at->inputs, head);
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
    assert(states->kept <= heads->tentative_rows && states->tentative <= heads->tentative_rows);
    for (int32_t i = 0; i < states->kept; i++) {
        take_row(at.inputs, job, &at, at.log + i * row_inputs(heads), head); /* nobody needs its output */
    }
    int32_t certain = states->saves[0].rows - states->tentative;
    for (int32_t i = 0; i < states->tentative; i++) {
        gather_inputs(at.log + i * row_inputs(heads), job->op, (size_t)sequence->first_row + certain + i, head);
    }
    for (int32_t done = 0; done <= sequence->rows; done++) {
        for (int32_t i = 0; i < BATCH_STATE_SAVES; i++) {
            if (states->saves[i].rows && done == (i ? states->saves[i].rows : certain)) {
                copy_state(job, at.state, states->saves[i].to, head, true);
            }
        }
        if (done < sequence->rows) {
            run_row(job, &at, (size_t)sequence->first_row + done, head);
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
