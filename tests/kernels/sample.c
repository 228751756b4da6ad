#include <math.h>
#include <stdlib.h>

#include "lib/backend/sampling.h"
#include "lib/base/mem.h"
#include "tests/kernels/scene.h"

enum { LOGITS, GATHERED, LAST_TOKENS, MARKS, BIASES, MASKS, OWN_MASKS };

/* Outputs take these in turn, starting at the scene's variant. */
static const struct {
    float temperature;
    int32_t top_k;
    float top_p, min_p;
    int32_t top_logprobs;
} SETTINGS[] = {
    {0, 0, 1, 0, -1},        {1, 0, 1, 0, -1},        {0.7f, 40, 0.9f, 0, -1}, {0, 0, 1, 0, 20},
    {1.5f, 5, 1, 0, 0},      {1, 0, 0.8f, 0, 5},      {2, 0, 1, 0.3f, 1},      {1.3f, 20, 0.7f, 0.05f, 20},
    {1e-5f, 0, 1, 0, -1},    {5, 1, 1, 0, -1},        {3, 0, 1e-6f, 0, 0},     {2, 0, 1, 1, -1},
    {0, 3, 0.5f, 0.1f, 0},   {50, 1 << 30, 1, 0, -1}, {100, 3, 0.55f, 0, -1},  {4, 1000, 0.31f, 0, 3},
    {4, 0, 0.41f, 0.4f, -1},
};

static int32_t shard_width(const scene *self) {
    return self->shape->shard_width ? self->shape->shard_width : ROUND_UP(self->shape->vocab_size, 64);
}

static bool has_own_vocabulary(const scene *self, const batch_output *output) {
    return scene_sequence_of(self, output->row)->own_vocabulary;
}

static int32_t vocab_size_of(const scene *self, const batch_output *output) {
    return has_own_vocabulary(self, output) ? shard_width(self) : self->shape->vocab_size;
}

/* From a uniform value in (-1, 1) to a logit with a thin upper tail, as a model's have. */
static float shape_logit(float uniform, logit_pattern pattern) {
    float logit = -2 * logf(1.0001f - uniform) - 3;
    return pattern == LOGITS_FLAT ? copysignf(0, uniform) : pattern == LOGITS_TIED ? fminf(roundf(logit), 3) : logit;
}

static void add_logits(scene *self) {
    static const float FAULTS[] = {NAN, INFINITY, -INFINITY};
    int32_t width = shard_width(self);
    tensor logits = {"logits", INPUT, AS_FLOAT, PER_OUTPUT, .count = width};
    float *row = scene_add_random(self, LOGITS, logits, 0, 1 / sqrtf(3));
    for (int32_t i = 0; i < self->step.output_count; i++, row += width) {
        int32_t vocab_size = vocab_size_of(self, &self->outputs[i]);
        for (int32_t token = 0; token < width; token++) {
            row[token] = token < vocab_size ? shape_logit(row[token], self->shape->logits) : i % 2 ? NAN : 1e30f;
        }
        if (has_own_vocabulary(self, &self->outputs[i])) {
            row[vocab_size - 2] = ADAPTER_ABSENT_LOGIT;
        }
        if (self->shape->logits == LOGITS_RANDOM && i % 5 == 3) {
            row[i % 2 ? vocab_size - 1 : 0] = 17;
        }
        if (self->shape->logits == LOGITS_NOT_FINITE && i % 2 == 0) {
            row[i % 4 ? vocab_size - 1 : scene_random(self, vocab_size)] = FAULTS[i / 2 % 3];
        }
    }
}

static uint32_t random_mark(scene *self) {
    if (self->shape->history == HISTORY_ALL_BANNED) {
        return SAMPLING_MARK_STOP;
    }
    static const uint32_t MARK_KINDS[] = {
        0, 0, 1, 3, SAMPLING_MARK_IN_PROMPT, SAMPLING_MARK_STOP, SAMPLING_MARK_COUNT_MASK};
    uint32_t mark = MARK_KINDS[scene_random(self, COUNT_OF(MARK_KINDS))];
    return scene_random(self, 4) ? mark
                                 : mark | (uint32_t)scene_random(self, SAMPLING_BIAS_SLOTS) << SAMPLING_MARK_BIAS_SHIFT;
}

static void add_history(scene *self) {
    size_t width = shard_width(self), slots = self->slots;
    int32_t *last_tokens =
        (int32_t *)scene_add(self, LAST_TOKENS, (tensor){"last_tokens", OUTPUT, AS_INTEGER, .count = slots});
    uint32_t *marks = (uint32_t *)scene_add(
        self, MARKS, (tensor){"marks", OUTPUT, AS_INTEGER, FIXED, slots * width, .compare_width = width});
    float *biases =
        scene_add_random(self, BIASES, (tensor){"biases", INPUT, AS_FLOAT, .count = slots * SAMPLING_BIAS_SLOTS}, 0, 2);
    for (size_t slot = 0; slot < slots; slot++) {
        last_tokens[slot] = 1;
        biases[slot * SAMPLING_BIAS_SLOTS] = 0;
    }
    for (size_t i = 0; self->shape->history != HISTORY_NONE && i < slots * width; i++) {
        marks[i] = random_mark(self);
    }
}

/* Slots take turns: half of the tokens, one in a hundred, a single one, and all but one in a hundred. */
static void add_masks(scene *self, int index, int32_t vocab_size) {
    static const int32_t PERCENT[] = {50, 1, 0, 99};
    size_t words = sampling_mask_words(vocab_size), slots = self->slots;
    uint32_t *mask = (uint32_t *)scene_add(self, index, (tensor){"masks", INPUT, AS_INTEGER, .count = slots * words});
    for (size_t slot = 0; self->shape->masked && slot < slots; slot++, mask += words) {
        int32_t sure = slot % 3 ? scene_random(self, vocab_size) : vocab_size - 1;
        for (int32_t token = 0; token < vocab_size; token++) {
            bool allowed = token == sure || scene_random(self, 100) < PERCENT[slot % COUNT_OF(PERCENT)];
            mask[token / 32] |= (uint32_t)allowed << token % 32;
        }
    }
}

/* Only a sequence's last row samples. The others score a token, as a prompt's rows do. */
static void set_output(scene *self, int32_t index) {
    batch_output *output = &self->outputs[index];
    size_t setting = (self->variant + index) % COUNT_OF(SETTINGS);
    output->noise_stream = sampling_noise_stream(self->random_state, 0);
    output->position = index;
    output->mask = output->slot;
    output->temperature = SETTINGS[setting].temperature;
    output->top_k = SETTINGS[setting].top_k;
    output->top_p = SETTINGS[setting].top_p;
    output->min_p = SETTINGS[setting].min_p;
    output->top_logprobs = SETTINGS[setting].top_logprobs;
    output->masked = self->shape->masked && index % 7 != 6;
    output->late = self->shape->late && index % 3 != 1;
    self->step.samples_late |= output->late;
    if (index + 1 < self->step.output_count && output[1].slot == output->slot) {
        output->target = scene_random(self, self->shape->vocab_size);
        output->top_logprobs = MAX_OF(output->top_logprobs, 0);
    } else if (self->shape->history != HISTORY_NONE && index % 6 != 5) {
        output->uses_history = true;
        output->bans_stop_tokens = self->shape->history == HISTORY_ALL_BANNED || index % 2;
        output->repetition_penalty = index % 3 ? 1.3f : 0.8f;
        output->presence_penalty = index % 4 ? 0.5f : -1;
        output->frequency_penalty = 0.25f * (float)((index + 2) % 4 - 1);
    }
}

static void build(scene *self) {
    strbuf_printf(&self->name, ", from setting %d", self->variant);
    scene_spread_outputs(self, 1);
    /* Sampling reads nothing of the adapter itself. */
    for (int32_t i = 0; self->shape->own_percent && i < self->step.sequence_count; i += 2) {
        self->max_adapter_rank = ADAPTER_RANK_MULTIPLE;
        self->sequences[i].adapter = 1;
        self->sequences[i].own_vocabulary = true;
    }
    for (int32_t i = 0; i < self->step.output_count; i++) {
        set_output(self, i);
    }
    add_logits(self);
    add_history(self);
    add_masks(self, MASKS, self->shape->vocab_size);
    if (self->shape->own_percent) {
        add_masks(self, OWN_MASKS, shard_width(self));
    }
    scene_add(self, GATHERED, (tensor){"gathered", SCRATCH, AS_FLOAT, PER_OUTPUT, .count = shard_width(self)});
    self->has_results = true;
    self->bytes = (double)(scene_elements(self, LOGITS) * sizeof(float));
}

sample_op sample_op_of(const scene *self, void *const *at) {
    return (sample_op){
        at[LOGITS], at[GATHERED], shard_width(self), self->shape->vocab_size, at[LAST_TOKENS],
        at[MARKS],  at[BIASES],   at[MASKS],         shard_width(self),       .own_masks = at[OWN_MASKS]};
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    sample_op op = sample_op_of(self, at);
    return api->sample(device, &op);
}

typedef struct {
    double logit;
    int32_t token;
} ranked;

static int by_rank(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    return a->logit != b->logit ? (a->logit < b->logit ? 1 : -1) : a->token - b->token;
}

static ranked *sort_tokens(const float *logits, int32_t count, const uint32_t *marks, const float *biases,
                           const batch_output *output) {
    ranked *sorted = mem_alloc(count, sizeof *sorted);
    for (int32_t token = 0; token < count; token++) {
        sorted[token] =
            (ranked){marks ? sampling_adjust(logits[token], marks[token], biases, output) : logits[token], token};
    }
    qsort(sorted, count, sizeof *sorted, by_rank);
    return sorted;
}

static void keep_allowed(ranked *sorted, int32_t count, const uint32_t *mask) {
    for (int32_t i = 0; i < count; i++) {
        if (!(mask[sorted[i].token / 32] & 1u << sorted[i].token % 32)) {
            sorted[i].logit = -INFINITY;
        }
    }
    qsort(sorted, count, sizeof *sorted, by_rank);
}

static double scaled(const ranked *sorted, int32_t place, double temperature) {
    return (sorted[place].logit - sorted[0].logit) / temperature;
}

static int32_t with_ties(const ranked *sorted, int32_t kept, int32_t count) {
    while (kept < count && sorted[kept].logit == sorted[kept - 1].logit) {
        kept++;
    }
    return kept;
}

static int32_t sample_token(const ranked *sorted, int32_t count, const int32_t *map, const batch_output *output) {
    double temperature = output->temperature, total = 0, reached = 0, best_score = -INFINITY;
    if (temperature == 0 || isinf(sorted[0].logit)) {
        return sorted[0].token;
    }
    while (exp(scaled(sorted, count - 1, temperature)) < output->min_p) {
        count--;
    }
    count = output->top_k > 0 && output->top_k < count ? with_ties(sorted, output->top_k, count) : count;
    for (int32_t i = 0; i < count; i++) {
        total += exp(scaled(sorted, i, temperature));
    }
    int32_t kept = 0, best = 0;
    do {
        reached += exp(scaled(sorted, kept++, temperature));
    } while (kept < count && reached < output->top_p * total);
    count = with_ties(sorted, kept, count);
    for (int32_t i = 0; i < count; i++) {
        uint64_t key = sampling_noise_key(output->noise_stream, output->position);
        double score =
            scaled(sorted, i, temperature) + sampling_noise(key, map ? map[sorted[i].token] : sorted[i].token);
        if (score > best_score) {
            best_score = score;
            best = sorted[i].token;
        }
    }
    return best;
}

int32_t reference_sample(const reference_sampler *self, const float *logits, const batch_output *output) {
    uint32_t *marks = output->uses_history ? self->marks : NULL;
    ranked *sorted = sort_tokens(logits, self->count, marks, self->biases, output);
    if (output->masked) {
        keep_allowed(sorted, self->count, self->mask);
    }
    int32_t token = sample_token(sorted, self->count, self->token_map, output);
    free(sorted);
    if (marks) {
        marks[token] = sampling_mark_generated(marks[token]);
    }
    return self->token_map ? self->token_map[token] : token;
}

static void add_logprobs(batch_result *result, const float *logits, int32_t count, const batch_output *output) {
    ranked *sorted = sort_tokens(logits, count, NULL, NULL, output);
    double total = 0;
    for (int32_t token = 0; token < count; token++) {
        total += exp((double)logits[token]);
    }
    result->logprob = (float)(logits[result->token] - log(total));
    result->top_count = MIN_OF(output->top_logprobs, count);
    for (int32_t i = 0; i < result->top_count; i++) {
        result->top_tokens[i] = sorted[i].token;
        result->top_logprobs[i] = (float)(sorted[i].logit - log(total));
    }
    free(sorted);
}

static batch_result sample_row(const scene *self, outcome *out, const float *logits, const batch_output *output) {
    int32_t count = vocab_size_of(self, output);
    const float *masks = self->tensors[has_own_vocabulary(self, output) ? OWN_MASKS : MASKS].values;
    for (int32_t token = 0; token < count; token++) {
        if (!isfinite(logits[token])) {
            return (batch_result){0};
        }
    }
    batch_result result = {.token = output->target, .finite = true};
    if (output->target == BATCH_SAMPLE) {
        size_t slot = output->slot;
        reference_sampler sampler = {count, (uint32_t *)out->values[MARKS] + slot * shard_width(self),
                                     self->tensors[BIASES].values + slot * SAMPLING_BIAS_SLOTS,
                                     (const uint32_t *)masks + slot * sampling_mask_words(count), NULL};
        result.token = reference_sample(&sampler, logits, output);
    }
    if (output->top_logprobs >= 0) {
        add_logprobs(&result, logits, count, output);
    }
    return result;
}

static void reference(const scene *self, outcome *out) {
    for (int32_t i = 0; i < self->step.output_count; i++) {
        const batch_output *output = &self->outputs[i];
        out->results[i] = sample_row(self, out, self->tensors[LOGITS].values + (size_t)i * shard_width(self), output);
        if (output->target == BATCH_SAMPLE) {
            ((int32_t *)out->values[LAST_TOKENS])[output->slot] = out->results[i].token;
        }
    }
}

const operation SAMPLE = {"sample", build, call, .reference = reference};
