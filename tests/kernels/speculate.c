/* Whole steps with drafts, queued two deep as the daemon does. The model is an embedding and a head whose products are
 * exact, so every backend has the same logits. Its drafter is the same model over most of the vocabulary, in another
 * order, so it is right unless the sample is a token that it lacks, or a penalty or a mask changes that.
 *
 * The reference knows no nominal position and no code: it samples one token after another, and updates the history
 * after each. Both write what became of each step and sequence into a row of the log. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/backend/sampling.h"
#include "lib/base/mem.h"
#include "tests/kernels/settling.h"

enum { LOG, LAST_TOKENS, MARKS, BIASES, MASKS, TOKEN_MAP, TABLE, HEAD, DRAFT_HEAD, HIDDEN, FEATURES, LOGITS };

enum { WIDTH = 64, FAVOURITES = 5, MOST_ROWS = BATCH_MAX_DRAFTS + 1, NOTHING = -1 };

/* The variants. The first has literal drafts, as from n-grams. The last has masks that come late, with caps. */
enum { GUESSED, DRAFTED, MASKED };

/* The drafter's passes: one over the target's rows, one from the row that was accepted last, and one from a token. */
enum { FOLLOW, FIRST_DRAFT, LATER_DRAFT, PASSES };

typedef struct {
    int32_t accepted;
    int32_t samples[MOST_ROWS];       /* that were kept, and then NOTHING */
    int32_t drafts[BATCH_MAX_DRAFTS]; /* that were proposed, and then zeros */
} log_row;

enum { LOG_WIDTH = sizeof(log_row) / sizeof(int32_t) };

static int32_t vocab_size(const scene *self) {
    return self->shape->vocab_size;
}

static int32_t draft_vocab_size(const scene *self) {
    return vocab_size(self) / 64 * 56;
}

static const int32_t *integers(const scene *self, int index) {
    return (const int32_t *)self->tensors[index].values;
}

/* The script. Each of these is a function of the step and the sequence alone. */

static int32_t scripted(const scene *self, int32_t step, int32_t sequence, int32_t topic, int32_t bound) {
    return (int32_t)(sampling_mix(self->random_state + ((step * 1000 + sequence) * 100 + topic)) % bound);
}

/* Some steps check nothing, some the same number for all, and the others a number for each. */
static int32_t checked_drafts(const scene *self, int32_t step, int32_t sequence) {
    if (step <= 0 || step % 7 == 4 || step >= self->shape->steps) {
        return 0;
    }
    return step % 7 < 3 ? 3 : scripted(self, step, sequence, 0, MOST_ROWS);
}

static int32_t proposed_drafts(const scene *self, int32_t step, int32_t sequence) {
    return self->variant == GUESSED ? 0 : checked_drafts(self, step + 1, sequence);
}

static int32_t favourite(const scene *self, int32_t which) {
    return (vocab_size(self) - 1) * which / (FAVOURITES - 1);
}

static int32_t guess(const scene *self, int32_t step, int32_t sequence, int32_t draft) {
    return favourite(self, scripted(self, step, sequence, 1 + draft, 4) ? 1 : sequence % FAVOURITES);
}

static bool is_masked(const scene *self, int32_t sequence) {
    return self->variant == MASKED && sequence % 4 != 3;
}

static int32_t cap_of(const scene *self, int32_t step, int32_t sequence) {
    int32_t rows = checked_drafts(self, step, sequence) + 1;
    return is_masked(self, sequence) ? MIN_OF(1 + scripted(self, step, sequence, 10, 2 * rows), rows) : rows;
}

/* So that every code is used, some drafters start from the accepted row's own token, and some repeat the sample. */
static bool follows_own_tokens(int32_t sequence) {
    return sequence % 6 == 4;
}

static bool repeats_sample(int32_t sequence, int32_t draft) {
    return sequence % 6 == 5 && draft == 1;
}

/* Without its row and position. */
static batch_output drafter_output(const scene *self, int32_t sequence) {
    return (batch_output){.noise_stream = sampling_noise_stream(self->random_state, sequence),
                          .slot = self->sequences[sequence].slot,
                          .target = BATCH_SAMPLE,
                          .top_logprobs = -1,
                          .top_k = sequence % 2 ? 30 : 0,
                          .temperature = sequence % 3 == 1 ? 0 : 1.5f,
                          .top_p = 1};
}

static batch_output target_output(const scene *self, int32_t sequence, int32_t row) {
    batch_output output = drafter_output(self, sequence);
    output.uses_history = (sequence + self->variant) % 4 != 1;
    output.repetition_penalty = 1.25f;
    output.presence_penalty = 0.5f;
    output.frequency_penalty = 0.25f;
    output.masked = output.late = is_masked(self, sequence);
    output.mask = sequence * MOST_ROWS + row;
    return output;
}

/* The scene. */

static float *add_eighths(scene *self, int index, const char *name, size_t rows) {
    float *values = scene_add(self, index, (tensor){name, INPUT, AS_WEIGHT, .count = rows * WIDTH});
    for (size_t i = 0; i < rows * WIDTH; i++) {
        values[i] = (float)(scene_random(self, 17) - 8) / 8;
    }
    return values;
}

/* The first column makes a few tokens likely everywhere, so that guesses hit and drafts repeat each other. With
 * `nan_sequence`, all logits after one of those are NaN. */
static void add_model(scene *self) {
    float *table = add_eighths(self, TABLE, "table", vocab_size(self));
    float *head = add_eighths(self, HEAD, "head", vocab_size(self));
    for (size_t token = 0; token < (size_t)vocab_size(self); token++) {
        table[token * WIDTH] = 1;
    }
    for (int32_t i = 0; i < FAVOURITES; i++) {
        head[(size_t)favourite(self, i) * WIDTH] = vocab_size(self) > 4096 ? 16 : 10;
    }
    table[(size_t)favourite(self, 2) * WIDTH + 1] = self->shape->nan_sequence ? NAN : 0;
    int32_t *map = (int32_t *)scene_add(self, TOKEN_MAP, (tensor){"map", INPUT, AS_INTEGER, .count = vocab_size(self)});
    scene_shuffle(self, map, vocab_size(self));
    float *draft_head = add_eighths(self, DRAFT_HEAD, "draft head", draft_vocab_size(self));
    for (size_t token = 0; token < (size_t)draft_vocab_size(self); token++) {
        memcpy(draft_head + token * WIDTH, head + (size_t)map[token] * WIDTH, WIDTH * sizeof *head);
    }
}

static void build(scene *self) {
    static const char *const NAMES[] = {"guessed", "drafted", "masked"};
    size_t slots = self->slots, count = self->step.sequence_count, width = vocab_size(self);
    strbuf_printf(&self->name, ", %s", NAMES[self->variant]);
    add_model(self);
    scene_add(
        self, LOG,
        (tensor){"log", OUTPUT, AS_INTEGER, FIXED, self->shape->steps * count * LOG_WIDTH, .compare_width = LOG_WIDTH});
    scene_add(self, LAST_TOKENS, (tensor){"last_tokens", OUTPUT, AS_INTEGER, .count = slots});
    scene_add(self, MARKS, (tensor){"marks", OUTPUT, AS_INTEGER, FIXED, slots * width, .compare_width = width});
    scene_add_random(self, BIASES, (tensor){"biases", INPUT, AS_FLOAT, .count = slots * SAMPLING_BIAS_SLOTS}, 0, 0);
    size_t words = count * MOST_ROWS * sampling_mask_words(vocab_size(self));
    uint32_t *masks = (uint32_t *)scene_add(self, MASKS, (tensor){"masks", INPUT, AS_INTEGER, .count = words});
    for (size_t i = 0; i < words; i++) {
        uint64_t bits = sampling_mix(self->random_state++);
        masks[i] = (uint32_t)(bits | bits >> 32);
    }
    scene_add(self, HIDDEN, (tensor){"hidden", SCRATCH, AS_ACTIVATION, PER_ROW, .count = WIDTH});
    scene_add(self, FEATURES, (tensor){"features", SCRATCH, AS_ACTIVATION, PER_ROW, .count = WIDTH});
    scene_add(self, LOGITS, (tensor){"logits", SCRATCH, AS_FLOAT, PER_OUTPUT, .count = width});
}

/* The passes. */

typedef struct {
    const scene *scene;
    const backend_interface *api;
    backend *device;
    void *const *at;
    log_row *log;
    int32_t positions[SCENE_MAX_SEQUENCES]; /* of the next step, but for what the one in flight accepts */
    int32_t caps[SCENE_MAX_SEQUENCES];
    owned_batch target, of_drafter[MOST_ROWS];
    batch drafter_batches[MOST_ROWS];
} player;

static matrix matrix_of(const player *self, int index) {
    int32_t rows = index == DRAFT_HEAD ? draft_vocab_size(self->scene) : vocab_size(self->scene);
    return (matrix){.data = self->at[index], .format = scene_format(self->scene), .rows = rows, .columns = WIDTH};
}

static status embed_into(const player *self, int index) {
    embed_op op = {.out = self->at[index], .table = matrix_of(self, TABLE), .last_tokens = self->at[LAST_TOKENS]};
    return self->api->embed(self->device, &op);
}

static sample_op sampler_of(const player *self, int head) {
    void *const *at = self->at;
    int32_t size = matrix_of(self, head).rows;
    if (head == DRAFT_HEAD) {
        return (sample_op){.logits = at[LOGITS], .shard_width = size, .vocab_size = size, .token_map = at[TOKEN_MAP]};
    }
    return (sample_op){at[LOGITS], NULL, size, size, at[LAST_TOKENS], at[MARKS], at[BIASES], .masks = at[MASKS]};
}

static status sample_by(const player *self, int head) {
    gemm_op logits = {.out.values = self->at[LOGITS],
                      .in.values = self->at[HIDDEN],
                      .weight = matrix_of(self, head),
                      .epilogue = GEMM_LOGITS};
    TRY(self->api->gemm(self->device, &logits));
    sample_op op = sampler_of(self, head);
    return self->api->sample(self->device, &op);
}

static status target_calls(void *context) {
    TRY(embed_into(context, HIDDEN));
    return sample_by(context, HEAD);
}

static status drafter_calls(void *context, int32_t pass) {
    const player *self = context;
    if (pass == FOLLOW) {
        return embed_into(self, FEATURES);
    }
    copy_op gather = {self->at[HIDDEN], self->at[FEATURES], WIDTH, WIDTH, WIDTH, .gathers = true};
    TRY(pass == FIRST_DRAFT ? self->api->copy(self->device, &gather) : embed_into(self, HIDDEN));
    return sample_by(self, DRAFT_HEAD);
}

/* The steps. */

static int32_t token_of(const scene *from, int32_t step, int32_t sequence, int32_t row) {
    if (row == 0) {
        return step ? BATCH_LAST_SAMPLE : sequence;
    }
    return from->variant == GUESSED ? guess(from, step, sequence, row - 1) : BATCH_FIRST_DRAFT - (row - 1);
}

static void add_output(owned_batch *to, batch_output output, int32_t row, int32_t position) {
    output.row = row;
    output.position = position;
    to->outputs[to->step.output_count++] = output;
    to->step.samples_late |= output.late;
}

static void add_drafter_rows(player *self, int32_t step, int32_t index, batch_sequence sequence) {
    sequence.drafts = 0;
    int32_t first = owned_batch_add(&self->of_drafter[0], sequence);
    for (int32_t row = first; row < first + sequence.rows; row++) {
        self->of_drafter[0].tokens[row] =
            follows_own_tokens(index) ? batch_token_of_row(row) : batch_sample_of_row(row);
    }
    sequence.rows = 1;
    sequence.after_accepted = true;
    sequence.source_row = first;
    for (int32_t draft = 0; draft < proposed_drafts(self->scene, step, index); draft++) {
        owned_batch *to = &self->of_drafter[1 + draft];
        int32_t row = owned_batch_add(to, sequence);
        to->tokens[row] = !draft || repeats_sample(index, draft) ? BATCH_LAST_SAMPLE : BATCH_FIRST_DRAFT - (draft - 1);
        batch_output output = drafter_output(self->scene, index);
        output.draft = draft;
        add_output(to, output, row, sequence.position + draft + 2);
    }
}

static const batch *plan_step(player *self, int32_t step) {
    const scene *from = self->scene;
    owned_batch *target = &self->target;
    owned_batch_start(target, &from->step);
    for (int32_t i = 0; i < MOST_ROWS; i++) {
        owned_batch_start(&self->of_drafter[i], &from->step);
        self->of_drafter[i].step.pass = MIN_OF(i, LATER_DRAFT);
    }
    for (int32_t i = 0; i < from->step.sequence_count; i++) {
        int32_t drafts = checked_drafts(from, step, i);
        batch_sequence sequence = {.slot = from->sequences[i].slot,
                                   .position = self->positions[i]++,
                                   .rows = drafts + 1,
                                   .adapter = ADAPTER_NONE,
                                   .unsettled = checked_drafts(from, step - 1, i),
                                   .drafts = drafts};
        int32_t first = owned_batch_add(target, sequence);
        for (int32_t row = 0; row <= drafts; row++) {
            target->tokens[first + row] = token_of(from, step, i, row);
            add_output(target, target_output(from, i, row), first + row, sequence.position + row + 1);
        }
        self->caps[i] = cap_of(from, step, i);
        add_drafter_rows(self, step, i, sequence);
    }
    target->step.caps = self->caps;
    target->step.drafter_batches = self->drafter_batches;
    for (int32_t i = 0; from->variant != GUESSED && i < MOST_ROWS && self->of_drafter[i].step.rows; i++) {
        self->drafter_batches[target->step.drafter_batch_count++] = self->of_drafter[i].step;
    }
    return &target->step;
}

static status submit_step(player *self, int32_t step) {
    const batch *planned = plan_step(self, step);
    sample_op op = sampler_of(self, HEAD);
    TRY(self->api->submit(self->device, planned));
    return planned->samples_late ? self->api->sample_late(self->device, planned, &op) : STATUS_OK;
}

static status collect_step(player *self, int32_t step) {
    const batch_result *results;
    int32_t count, sequences = self->scene->step.sequence_count;
    TRY(self->api->collect(self->device, &results, &count));
    const batch_outcome *outcomes = self->api->outcomes(self->device, &count);
    for (int32_t i = 0; i < sequences; results += checked_drafts(self->scene, step, i++) + 1) {
        batch_outcome told = count == sequences ? outcomes[i] : (batch_outcome){0};
        log_row *row = &self->log[step * sequences + i];
        if (told.accepted < 0 || told.accepted > checked_drafts(self->scene, step, i)) {
            return status_fail(STATUS_INVALID, "sequence %d accepted %d drafts in step %d", i, told.accepted, step);
        }
        self->positions[i] += row->accepted = told.accepted;
        for (int32_t at = 0; at < MOST_ROWS; at++) {
            row->samples[at] = at <= told.accepted && results[at].finite ? results[at].token : NOTHING;
        }
        memcpy(row->drafts, told.drafts, sizeof row->drafts);
    }
    return STATUS_OK;
}

static status run_steps(player *self, backend_limits limits) {
    const scene *from = self->scene;
    limits.drafting = (drafting_setup){
        .last_tokens = self->at[LAST_TOKENS], .marks = self->at[MARKS], .slot_marks = vocab_size(from)};
    if (from->variant != GUESSED) {
        limits.drafting.pass_count = PASSES;
        limits.drafting.pass = drafter_calls;
        limits.drafting.context = self;
    }
    TRY(self->api->prepare(self->device, &limits, target_calls, self));
    for (int32_t step = 0; step <= from->shape->steps; step++) {
        TRY(step < from->shape->steps ? submit_step(self, step) : STATUS_OK);
        TRY(step > 0 ? collect_step(self, step - 1) : STATUS_OK);
    }
    return self->api->write(self->device, self->at[LOG], self->log, from->tensors[LOG].count * sizeof(int32_t));
}

static status play(const scene *from, const backend_interface *api, backend *device, void *const *at,
                   const backend_limits *limits) {
    player *self = mem_alloc(1, sizeof *self);
    self->scene = from;
    self->api = api;
    self->device = device;
    self->at = at;
    self->log = mem_alloc(from->tensors[LOG].count, sizeof(int32_t));
    for (int32_t i = 0; i < from->step.sequence_count; i++) {
        self->positions[i] = from->sequences[i].position;
    }
    status result = run_steps(self, *limits);
    free(self->log);
    free(self);
    return result;
}

/* The reference. */

/* Returns NOTHING if the logits after `token` are not finite. */
static int32_t reference_next(const scene *self, int head, int32_t token, const batch_output *output, uint32_t *marks) {
    int32_t count = head == HEAD ? vocab_size(self) : draft_vocab_size(self);
    double row[WIDTH];
    reference_norm(row, self->tensors[TABLE].values + (size_t)token * WIDTH, NULL, WIDTH, 0);
    float *logits = mem_alloc(count, sizeof *logits);
    for (size_t i = 0; i < (size_t)count; i++) {
        logits[i] = (float)reference_dot(row, self->tensors[head].values + i * WIDTH, WIDTH);
    }
    const uint32_t *masks = (const uint32_t *)integers(self, MASKS);
    reference_sampler sampler = {count, marks, self->tensors[BIASES].values,
                                 masks + (size_t)output->mask * sampling_mask_words(count),
                                 head == HEAD ? NULL : integers(self, TOKEN_MAP)};
    int32_t next = isnan(logits[0]) ? NOTHING : reference_sample(&sampler, logits, output);
    free(logits);
    return next;
}

/* `tokens` are those of the step's rows, and are replaced by those of the next. */
static void reference_step(log_row *out, const scene *self, int32_t step, int32_t sequence, int32_t *tokens,
                           int32_t position, uint32_t *marks) {
    memset(out->samples, NOTHING, sizeof out->samples);
    int32_t row = -1;
    do {
        batch_output output = target_output(self, sequence, ++row);
        output.position = ++position;
        out->samples[row] = reference_next(self, HEAD, tokens[row], &output, marks);
    } while (row + 1 < cap_of(self, step, sequence) && out->samples[row] == tokens[row + 1]);
    out->accepted = row;
    int32_t sample = MAX_OF(out->samples[row], 0), before = follows_own_tokens(sequence) ? tokens[row] : sample;
    for (int32_t draft = 0; draft < proposed_drafts(self, step, sequence); draft++) {
        batch_output output = drafter_output(self, sequence);
        output.position = ++position;
        int32_t next =
            reference_next(self, DRAFT_HEAD, repeats_sample(sequence, draft) ? sample : before, &output, NULL);
        before = out->drafts[draft] = MAX_OF(next, 0);
    }
    tokens[0] = sample;
    for (int32_t draft = 0; draft < BATCH_MAX_DRAFTS; draft++) {
        tokens[1 + draft] = self->variant == GUESSED ? guess(self, step + 1, sequence, draft) : out->drafts[draft];
    }
}

static void reference(const scene *self, outcome *out) {
    int32_t count = self->step.sequence_count;
    for (int32_t i = 0; i < count; i++) {
        size_t slot = self->sequences[i].slot;
        int32_t tokens[MOST_ROWS] = {i}, position = self->sequences[i].position;
        for (int32_t step = 0; step < self->shape->steps; step++) {
            log_row *row = (log_row *)out->values[LOG] + ((size_t)step * count + i);
            reference_step(row, self, step, i, tokens, position,
                           (uint32_t *)out->values[MARKS] + slot * vocab_size(self));
            position += row->accepted + 1;
        }
        ((int32_t *)out->values[LAST_TOKENS])[slot] = tokens[0];
    }
}

const operation SPECULATE = {"speculate", build, .reference = reference, .play = play};
