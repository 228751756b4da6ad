/* The rules of sampling.h, one output a task. It uses no level's kernels, so that ranks on unlike processors agree. */
#include <float.h>
#include <string.h>

#include "lib/backend/cpu/state.h"
#include "lib/backend/sampling.h"
#include "lib/base/mem.h"

enum { RADIX_BITS = 8, RADIX_BINS = 1 << RADIX_BITS };

typedef struct {
    int32_t token;
    float logit; /* adjusted */
    float weight;
} candidate;

typedef struct {
    backend *self;
    const sample_op *op;
    size_t width; /* of all shards together */
    bool late;
} sampling;

/* A thread's scratch: a row of logits, then a row of candidates. */
static size_t thread_bytes(size_t width) {
    return width * (sizeof(float) + sizeof(candidate));
}

static bool all_finite(const float *logits, int32_t count) {
    int32_t faults = 0;
#pragma omp simd reduction(| : faults)
    for (int32_t i = 0; i < count; i++) {
        faults |= !(fabsf(logits[i]) <= FLT_MAX);
    }
    return !faults;
}

static int32_t best_token(const float *logits, int32_t count) {
    int32_t best = 0;
    float highest = logits[0];
    for (int32_t token = 1; token < count; token++) {
        /* The hint keeps this a branch, so that no comparison waits for the one before. */
        if (__builtin_expect_with_probability(logits[token] > highest, 0, 0.9999)) {
            highest = logits[token];
            best = token;
        }
    }
    return best;
}

/* Integers in the order of the floats, with both zeros alike. */
static uint32_t order_key(float value) {
    uint32_t bits;
    value += 0.0f;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

/* The largest key at which the candidates from there up reach `needed`, in weight or in number. Each pass settles the
 * next few bits of it. */
static uint32_t find_threshold(const candidate *candidates, int32_t count, double needed, bool by_weight) {
    uint32_t threshold = 0, settled = 0;
    for (int32_t shift = 32 - RADIX_BITS; shift >= 0; shift -= RADIX_BITS) {
        double bins[RADIX_BINS] = {0};
        for (int32_t i = 0; i < count; i++) {
            uint32_t key = order_key(candidates[i].logit);
            if ((key & settled) == threshold) {
                bins[(key >> shift) % RADIX_BINS] += by_weight ? candidates[i].weight : 1;
            }
        }
        uint32_t bin = RADIX_BINS - 1;
        for (; bin > 0 && (bins[bin] == 0 || bins[bin] < needed); bin--) {
            needed -= bins[bin];
        }
        threshold |= bin << shift;
        settled |= (RADIX_BINS - 1u) << shift;
    }
    return threshold;
}

static int32_t keep_top(candidate *candidates, int32_t count, double needed, bool by_weight) {
    uint32_t threshold = find_threshold(candidates, count, needed, by_weight);
    int32_t kept = 0;
    for (int32_t i = 0; i < count; i++) {
        candidates[kept] = candidates[i];
        kept += order_key(candidates[i].logit) >= threshold;
    }
    return kept;
}

static int32_t filter(candidate *candidates, const float *logits, int32_t vocab_size, float highest,
                      const batch_output *output) {
    bool needs_weights = output->min_p > 0 || output->top_p < 1;
    int32_t count = 0;
    for (int32_t token = 0; token < vocab_size; token++) {
        float weight = needs_weights ? expf((logits[token] - highest) / output->temperature) : 1;
        candidates[count] = (candidate){token, logits[token], weight};
        count += weight >= output->min_p;
    }
    if (output->top_k > 0 && output->top_k < count) {
        count = keep_top(candidates, count, output->top_k, false);
    }
    if (output->top_p < 1) {
        double total = 0;
        for (int32_t i = 0; i < count; i++) {
            total += candidates[i].weight;
        }
        count = keep_top(candidates, count, total * output->top_p, true);
    }
    return count;
}

static int32_t sample_token(candidate *candidates, const float *logits, const sample_op *op,
                            const batch_output *output) {
    int32_t best = best_token(logits, op->vocab_size);
    float highest = logits[best];
    if (output->temperature == 0 || highest == -INFINITY) {
        return best;
    }
    int32_t count = filter(candidates, logits, op->vocab_size, highest, output);
    uint64_t key = sampling_noise_key(output->noise_stream, output->position);
    float best_score = -INFINITY;
    for (int32_t i = 0; i < count; i++) {
        float score = (candidates[i].logit - highest) / output->temperature;
        if (score < -SAMPLING_NOISE_SPAN) {
            continue;
        }
        score += sampling_noise(key, sample_target_id(op, candidates[i].token));
        if (score > best_score) {
            best_score = score;
            best = candidates[i].token;
        }
    }
    return best;
}

/* Leaves the logits, not yet logprobs, in top_logprobs. */
static void list_top(batch_result *result, const float *logits, int32_t vocab_size, int32_t wanted) {
    int32_t count = 0;
    for (int32_t token = 0; wanted > 0 && token < vocab_size; token++) {
        if (count == wanted && logits[token] <= result->top_logprobs[count - 1]) {
            continue;
        }
        int32_t place = count < wanted ? count++ : count - 1;
        for (; place > 0 && result->top_logprobs[place - 1] < logits[token]; place--) {
            result->top_tokens[place] = result->top_tokens[place - 1];
            result->top_logprobs[place] = result->top_logprobs[place - 1];
        }
        result->top_tokens[place] = token;
        result->top_logprobs[place] = logits[token];
    }
    result->top_count = count;
}

static void add_logprobs(batch_result *result, const float *logits, int32_t vocab_size, int32_t top_count) {
    float highest = logits[best_token(logits, vocab_size)];
    double total = 0;
    for (int32_t token = 0; token < vocab_size; token++) {
        total += expf(logits[token] - highest);
    }
    float log_total = (float)log(total);
    result->logprob = logits[result->token] - highest - log_total;
    list_top(result, logits, vocab_size, MIN_OF(top_count, BATCH_MAX_TOP_LOGPROBS));
    for (int32_t i = 0; i < result->top_count; i++) {
        result->top_logprobs[i] = result->top_logprobs[i] - highest - log_total;
    }
}

/* An output's logits in one piece: in place in a world of one, and otherwise joined in `row`. */
static const float *logits_of(const sampling *job, int32_t index, float *row) {
    size_t shard_width = job->op->shard_width, outputs = job->self->step->output_count;
    if (job->width == shard_width) {
        return job->op->logits + index * shard_width;
    }
    for (size_t rank = 0; rank < job->width / shard_width; rank++) {
        memcpy(row + rank * shard_width, job->op->gathered + (rank * outputs + index) * shard_width,
               shard_width * sizeof *row);
    }
    return row;
}

/* `row` may be `logits`. The row of a draft sees the marks as they will be if it is accepted. */
static void apply_history(const sampling *job, const batch_output *output, const float *logits, float *row) {
    const uint32_t *marks = job->op->marks + output->slot * job->width;
    const float *biases = job->op->biases + (size_t)output->slot * SAMPLING_BIAS_SLOTS;
    const batch_sequence *sequence = cpu_sequence_of(job->self, output->row);
    const int32_t *drafts = job->self->step->tokens + sequence->first_row + 1;
    int32_t count = sequence->drafts ? output->row - sequence->first_row : 0;
    float of_drafts[BATCH_MAX_DRAFTS];
    for (int32_t i = 0; i < count; i++) {
        uint32_t mark = sampling_mark_after(marks[drafts[i]], drafts[i], drafts, count);
        of_drafts[i] = sampling_adjust(logits[drafts[i]], mark, biases, output);
    }
    for (int32_t token = 0; token < job->op->vocab_size; token++) {
        row[token] = sampling_adjust(logits[token], marks[token], biases, output);
    }
    for (int32_t i = 0; i < count; i++) {
        row[drafts[i]] = of_drafts[i];
    }
}

/* `row` may hold `logits`, and may be overwritten. */
static int32_t adjust_and_sample(const sampling *job, const batch_output *output, const float *logits, float *row) {
    const sample_op *op = job->op;
    candidate *candidates = (candidate *)(row + job->width);
    if (output->uses_history) {
        apply_history(job, output, logits, row);
        logits = row;
    }
    if (output->masked) {
        const uint32_t *mask = op->masks + (size_t)output->mask * sampling_mask_words(op->vocab_size);
        for (int32_t token = 0; token < op->vocab_size; token++) {
            row[token] = sampling_mask_bits(mask, token) & 1 ? logits[token] : -INFINITY;
        }
        logits = row;
    }
    return sample_target_id(op, sample_token(candidates, logits, op, output));
}

/* Leaves a sample where later batches and steps look for it. */
static void keep_sample(const sampling *job, const batch_output *output, const batch_result *result) {
    backend *self = job->self;
    draft_memory *memory = &self->drafts.memory;
    if (self->drafts.is_drafting) {
        slot_drafts *slot = &memory->slots[output->slot];
        slot->outcome.drafts[output->draft] = result->token;
        cpu_current_results(self)->outcomes[slot->sequence].drafts[output->draft] = result->token;
        return;
    }
    memory->samples[output->row] = result->finite ? result->token : DRAFTS_NOT_FINITE;
    if (output->target != BATCH_SAMPLE || cpu_sequence_of(self, output->row)->drafts) {
        return;
    }
    job->op->last_tokens[output->slot] = result->token;
    if (output->uses_history && result->finite) {
        uint32_t *mark = &job->op->marks[output->slot * job->width + result->token];
        *mark = sampling_mark_generated(*mark);
    }
}

static void sample_output(void *context, int32_t index, int32_t thread) {
    sampling mine = *(const sampling *)context, *job = &mine;
    backend *self = job->self;
    const batch_output *output = &self->step->outputs[index];
    if (output->late != job->late) {
        return;
    }
    sample_op for_own = sample_op_for_own_vocabulary(*job->op);
    job->op = cpu_sequence_of(self, output->row)->own_vocabulary ? &for_own : job->op;
    float *row = (float *)((char *)self->scratch + thread * thread_bytes(job->width));
    const float *logits = logits_of(job, index, row);
    batch_result result = {.finite = all_finite(logits, job->op->vocab_size)};
    if (result.finite) {
        result.token = output->target == BATCH_SAMPLE ? adjust_and_sample(job, output, logits, row) : output->target;
        if (output->top_logprobs >= 0) {
            add_logprobs(&result, logits_of(job, index, row), job->op->vocab_size, output->top_logprobs);
        }
    }
    keep_sample(job, output, &result);
    if (!self->drafts.is_drafting) {
        cpu_current_results(self)->items[index] = result;
    }
}

status cpu_sample(backend *self, const sample_op *op) {
    sampling job = {self, op, (size_t)self->peers.stage.size * op->shard_width, false};
    if (!self->step) {
        return cpu_need_scratch(self, self->threads * thread_bytes(job.width));
    }
    int32_t outputs = self->step->output_count;
    if (outputs && self->peers.stage.size > 1) {
        TRY(peers_all_gather(&self->peers, op->gathered, op->logits, sizeof(float) * outputs * op->shard_width));
    }
    thread_pool_run(&self->thread_pool, outputs, sample_output, &job);
    return STATUS_OK;
}

void cpu_sample_late(backend *self, const sample_op *op) {
    sampling job = {self, op, (size_t)self->peers.stage.size * op->shard_width, true};
    thread_pool_run(&self->thread_pool, self->step->output_count, sample_output, &job);
}
