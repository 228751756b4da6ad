/* Gated DeltaNet. What a state holds is each backend's own business, so states are judged by what they do. A scene is
 * three steps: the first makes states, the second is the shape's batch, and the third starts a sequence from every
 * state that then exists. The first and the last mix short and long runs, so each kernel reads what the other saved.
 *
 * A shape with a `chain` has those steps in place of the second, and they leave tentative rows.
 *
 * The pool starts as poison, and all of it that is not this layer's must end as poison. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"
#include "tests/kernels/scene.h"

enum { OUT, QKVZ, GATES, Q_TAPS, K_TAPS, V_TAPS, LOG_RATES, STEP_BIASES, GAINS, POOL, WORK };

enum {
    PLANES = 3,
    CELL_PIECES = 5,
    FIRST_PIECE = 7,
    MAX_TAPS = 8,
    MAX_CHAIN_ROWS = 256,
};

/* Each of the shape's sequences has two states. */
typedef enum { NEITHER = -1, FIRST, SECOND } own_state;
typedef enum { NEVER, EARLY, ANYWHERE, AT_END } save_time;

typedef struct {
    own_state from;
    struct {
        save_time when;
        own_state to;
    } saves[BATCH_STATE_SAVES];
} state_plan;

/* Sequences take turns among them, from the variant's on. */
static const state_plan PLANS[] = {
    {FIRST, {{AT_END, FIRST}}},
    {FIRST, {{AT_END, FIRST}, {ANYWHERE, SECOND}}},
    {NEITHER, {{AT_END, FIRST}, {EARLY, SECOND}}},
    {FIRST, {{ANYWHERE, FIRST}}},
    {FIRST, {{ANYWHERE, SECOND}, {EARLY, FIRST}}},
    {FIRST, {{NEVER}, {AT_END, SECOND}}},
    {FIRST, {{EARLY, FIRST}, {EARLY, SECOND}}},
    {FIRST, {{NEVER}}},
};

static const int32_t EARLIER_ROWS[] = {5, 19, 1, 37, 2}, LATER_ROWS[] = {4, 17, 1};

static float value_scale(const scene *self) {
    return self->shape->recurrence == HUGE_VALUES ? 0x1p24f : self->shape->recurrence == TINY_VALUES ? 0x1p-24f : 1;
}

/* At 128 keys it is the published one. It is near the mean square of an output, so that a wrong scale fails. */
static float norm_epsilon(const scene *self) {
    float scale = value_scale(self) * 128 / (float)self->shape->delta.key_dim;
    return 1e-6f * scale * scale;
}

/* These serve both backends. */
static int32_t state_blocks(const scene *self) {
    int32_t pieces = MAX_OF(backend_delta_pieces(BACKEND_CPU, &self->shape->delta),
                            backend_delta_pieces(self->subject, &self->shape->delta));
    return DIVIDE_UP(FIRST_PIECE + pieces, PLANES * CELL_PIECES);
}

static state_place place_in(const scene *self, void *pool) {
    size_t cell_bytes = CELL_PIECES * delta_piece_bytes(&self->shape->delta) + (self->shape->is_one_step ? 0 : 48);
    return (state_place){pool, cell_bytes, (self->step.block_count + 1) * cell_bytes, PLANES, CELL_PIECES, FIRST_PIECE};
}

static int32_t state_of(const scene *self, int32_t sequence, own_state which) {
    return which == NEITHER ? BATCH_NO_STATE
                            : ((self->shape->is_one_step ? 1 : 2) * sequence + which) * state_blocks(self);
}

static void add_sequence(scene *self, int32_t rows, batch_state state) {
    batch *step = &self->step;
    assert(step->sequence_count < SCENE_MAX_SEQUENCES);
    self->states[step->sequence_count] = state;
    self->sequences[step->sequence_count++] =
        (batch_sequence){.first_row = step->rows, .rows = rows, .adapter = ADAPTER_NONE};
    step->rows += rows;
}

static batch_state follow_plan(scene *self, const state_plan *plan, int32_t sequence, int32_t rows) {
    batch_state state = {.from = state_of(self, sequence, plan->from)};
    for (int32_t i = 0; i < BATCH_STATE_SAVES; i++) {
        save_time when = plan->saves[i].when;
        if (when) {
            state.saves[i].rows =
                when == AT_END ? rows : 1 + scene_random(self, when == EARLY ? MIN_OF(rows, 2) : rows);
            state.saves[i].to = state_of(self, sequence, plan->saves[i].to);
        }
    }
    return state;
}

static const state_plan *plan_of(const scene *self, int32_t sequence) {
    return &PLANS[(self->variant + sequence) % COUNT_OF(PLANS)];
}

/* The second step and the third. `rows` are those of the shape's sequences. */
static void follow_plans(scene *self, const int32_t *rows, int32_t count) {
    for (int32_t decode = 0; decode < self->shape->earlier_decodes; decode++) {
        self->step_ends[2 + decode] = self->step.rows;
        for (int32_t i = 0; i < count; i++) {
            add_sequence(self, 1, (batch_state){state_of(self, i, FIRST), .saves = {{1, state_of(self, i, FIRST)}}});
        }
    }
    self->step_ends[0] = self->step.rows;
    for (int32_t i = 0; i < count; i++) {
        add_sequence(self, rows[i], follow_plan(self, plan_of(self, i), i, rows[i]));
    }
    self->step_ends[1] = self->step.rows;
    for (int32_t i = 0; i < count; i++) {
        const state_plan *plan = plan_of(self, i);
        for (own_state which = FIRST; which <= (plan->saves[0].to | plan->saves[1].to); which++) {
            int32_t later = LATER_ROWS[self->step.sequence_count % COUNT_OF(LATER_ROWS)];
            add_sequence(self, later, (batch_state){.from = state_of(self, i, which)});
        }
    }
}

/* A letter of a chain is a step of all sequences, in place:
 *
 *     d   drafts: the shape's rows, of which all but the first stay tentative, as far as there is room
 *     l   the same with late samples, so that the first is tentative too
 *     r   the same as d, for a new sequence that takes over the blocks
 *     1   a plain decode
 *     g   a decode with a late sample, as under a grammar */
static void add_link(scene *self, char letter, int32_t sequence, int32_t rows, int32_t kept) {
    int32_t own = state_of(self, sequence, FIRST);
    rows = strchr("1g", letter) ? 1 : rows;
    int32_t tentative = rows > DELTA_SHORT_ROWS ? 0 : strchr("lg", letter) ? rows : rows - 1;
    batch_state state = {.from = letter == 'r' ? BATCH_NO_STATE : own,
                         .saves = {{rows, own}},
                         .tentative = MIN_OF(tentative, self->shape->delta.tentative_rows),
                         .kept = letter == 'r' ? 0 : kept};
    if (!scene_random(self, 3)) {
        state.saves[1].rows = 1 + scene_random(self, rows);
        state.saves[1].to = state_of(self, sequence, SECOND);
    }
    add_sequence(self, rows, state);
}

/* Of the sequence that is added next, whose previous step lies `count` sequences back. Neighbours differ by one, so
 * a step of nine has every number. */
static int32_t next_kept(const scene *self, int32_t count) {
    int32_t next = self->step.sequence_count;
    return (next % count + next / count + self->variant) % (self->states[next - count].tentative + 1);
}

/* The last step starts from each sequence's own state, and then from each latest snapshot. */
static void follow_chain(scene *self, const int32_t *rows, int32_t count) {
    int32_t steps = (int32_t)strlen(self->shape->chain);
    assert(steps + 2 < SCENE_MAX_STEPS);
    for (int32_t step = 0; step <= steps; step++) {
        self->step_ends[step] = self->step.rows;
        for (int32_t i = 0; i < count; i++) {
            int32_t kept = next_kept(self, count), later = LATER_ROWS[(i + 2 * self->variant) % COUNT_OF(LATER_ROWS)];
            if (step < steps) {
                add_link(self, self->shape->chain[step], i, rows[i], kept);
            } else {
                add_sequence(self, later, (batch_state){.from = state_of(self, i, FIRST), .kept = kept});
            }
        }
    }
    for (int32_t i = 0; i < count; i++) {
        bool has_snapshot = false;
        for (int32_t step = 1; step <= steps; step++) {
            has_snapshot |= self->states[step * count + i].saves[1].rows > 0;
        }
        if (has_snapshot) {
            add_sequence(self, LATER_ROWS[i % COUNT_OF(LATER_ROWS)], (batch_state){.from = state_of(self, i, SECOND)});
        }
    }
}

/* Of a scene with a chain: how many sequences the shape has, and how many rows of one that is in the chain stay. */
static int32_t chain_count(const scene *self) {
    return (int32_t)(scene_sequence_of(self, self->step_ends[0]) - self->sequences);
}

static int32_t staying_rows(const scene *self, int32_t sequence) {
    int32_t tentative = self->states[sequence].tentative;
    return self->sequences[sequence].rows -
           (tentative ? tentative - self->states[sequence + chain_count(self)].kept : 0);
}

/* Lists the rows that stay of one of the shape's sequences, since its last start from zeros. Returns their number. */
static int32_t list_staying_rows(int32_t *out, const scene *self, int32_t sequence) {
    int32_t listed = 0, count = chain_count(self);
    for (size_t step = 0; step < strlen(self->shape->chain) + 2; step++, sequence += count) {
        listed = self->states[sequence].from == BATCH_NO_STATE ? 0 : listed;
        for (int32_t row = 0; row < staying_rows(self, sequence); row++) {
            assert(listed < MAX_CHAIN_ROWS);
            out[listed++] = self->sequences[sequence].first_row + row;
        }
    }
    return listed;
}

/* On the CPU, each sequence of a chain is played once more, from zeros and with only the rows that stayed. These
 * replays are the scene's last sequences. */
static bool has_replays(const scene *self) {
    return self->shape->chain && self->subject == BACKEND_CPU;
}

static void add_replays(scene *self) {
    int32_t rows[MAX_CHAIN_ROWS];
    for (int32_t i = 0; i < chain_count(self); i++) {
        add_sequence(self, list_staying_rows(rows, self, i), (batch_state){.from = BATCH_NO_STATE});
    }
}

static size_t first_replayed_row(const scene *self, int32_t sequence) {
    return self->sequences[self->step.sequence_count - chain_count(self) + sequence].first_row;
}

static void fill_replays(const scene *self, const tensor *inputs) {
    int32_t rows[MAX_CHAIN_ROWS];
    for (int32_t i = 0; i < chain_count(self); i++) {
        for (int32_t row = list_staying_rows(rows, self, i) - 1; row >= 0; row--) {
            memcpy(inputs->values + (first_replayed_row(self, i) + row) * inputs->count,
                   inputs->values + rows[row] * inputs->count, inputs->count * sizeof(float));
        }
    }
}

static status compare_replays(const scene *self, outcome *out, int32_t first_row, int32_t step_rows, uint64_t experts) {
    (void)experts;
    int32_t rows[MAX_CHAIN_ROWS];
    size_t width = self->tensors[OUT].count;
    for (int32_t i = 0; first_row + step_rows == self->step.rows && i < chain_count(self); i++) {
        for (int32_t row = 0, count = list_staying_rows(rows, self, i); row < count; row++) {
            const void *replayed = out->values[OUT] + (first_replayed_row(self, i) + row) * width;
            if (memcmp(replayed, out->values[OUT] + rows[row] * width, width * sizeof(float)) != 0) {
                return status_fail(STATUS_INVALID, "row %d has other bits than without tentative rows", rows[row]);
            }
        }
    }
    return STATUS_OK;
}

/* Replaces the shape's batch by the scene's steps. */
static void plan_steps(scene *self) {
    int32_t count = self->step.sequence_count, rows[SCENE_MAX_SEQUENCES];
    for (int32_t i = 0; i < count; i++) {
        rows[i] = self->sequences[i].rows;
    }
    self->step.sequence_count = self->step.rows = 0;
    for (int32_t i = 0; i < count; i++) {
        int32_t earlier = EARLIER_ROWS[(self->variant + i) % COUNT_OF(EARLIER_ROWS)];
        add_sequence(self, earlier, (batch_state){BATCH_NO_STATE, .saves = {{earlier, state_of(self, i, FIRST)}}});
    }
    (self->shape->chain ? follow_chain : follow_plans)(self, rows, count);
    if (has_replays(self)) {
        add_replays(self);
    }
    self->step.tokens = self->tokens = mem_resize(self->tokens, self->step.rows, sizeof *self->tokens);
    memset(self->tokens, 0, self->step.rows * sizeof *self->tokens);
    self->step.outputs = self->outputs = mem_resize(self->outputs, self->step.rows, sizeof *self->outputs);
    scene_spread_outputs(self, self->step.rows);
}

/* Of a case that is timed: a prompt starts clean, and anything shorter goes on in place. With room for
 * tentative rows, all but the first are drafts, of which half were accepted. */
static void plan_one_step(scene *self) {
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        int32_t rows = self->sequences[i].rows, state = state_of(self, i, FIRST);
        self->states[i] = (batch_state){rows > BATCH_PAGE_TOKENS ? BATCH_NO_STATE : state, .saves = {{rows, state}}};
        self->states[i].tentative = MIN_OF(rows - 1, self->shape->delta.tentative_rows);
        self->states[i].kept = DIVIDE_UP(self->states[i].tentative, 2);
    }
}

static void add_states(scene *self) {
    int32_t count = self->step.sequence_count,
            blocks = state_of(self, count, FIRST) + SCENE_CARRIERS * state_blocks(self);
    (self->shape->is_one_step ? plan_one_step : plan_steps)(self);
    self->step.states = self->states;
    self->step.block_count = blocks;
    self->step.blocks = self->blocks = mem_alloc(blocks, sizeof *self->blocks);
    scene_shuffle(self, self->blocks, blocks);
    for (int32_t i = 0; i < SCENE_CARRIERS; i++) {
        self->carriers[i] = blocks - (i + 1) * state_blocks(self);
    }
    scene_add_scratch(self, POOL, "pool", PLANES * place_in(self, NULL).plane_bytes);
}

/* A row of the gates is a spare element, the b, another, and the a. */
static size_t gate_at(const scene *self, size_t row, int32_t head, bool is_a) {
    return row * self->tensors[GATES].count + 1 + head + (is_a ? self->shape->delta.value_heads + 1 : 0);
}

static void shape_row(scene *self, size_t row) {
    const delta_layout *heads = &self->shape->delta;
    size_t keys = (size_t)heads->key_heads * heads->key_dim;
    float *first = self->tensors[QKVZ].values, *in = first + row * delta_row_width(heads);
    float *gates = self->tensors[GATES].values;
    for (size_t i = 2 * keys; i < (size_t)delta_channels(heads); i++) {
        in[i] *= value_scale(self);
    }
    for (size_t i = 0; row && self->shape->recurrence == REPEATED_KEYS && i < 2 * keys; i++) {
        float noise = i % keys < (size_t)heads->key_dim ? 0 : 0.05f * in[i]; /* the first head's are all the same */
        in[i] = (float)reference_round(first[i] + noise, self->precision);
    }
    for (int32_t head = 0; head < heads->value_heads; head++) {
        if (self->shape->recurrence == REPEATED_KEYS) {
            gates[gate_at(self, row, head, false)] = head % 2 ? 3 : 20;
            gates[gate_at(self, row, head, true)] = head % 2 ? -7 : -30;
        } else if (self->shape->recurrence == SUDDEN_DECAY) {
            gates[gate_at(self, row, head, true)] = scene_random(self, 16) ? -5 : 0x1p17f;
        }
    }
}

/* Every other sequence of the second step turns to NaN after its first save, or else from its start. */
static void spoil_sequences(scene *self) {
    size_t width = self->tensors[QKVZ].count;
    for (int32_t i = 1; i < self->step.sequence_count; i += 2) {
        const batch_sequence *victim = &self->sequences[i];
        int32_t clean = 0;
        for (int32_t save = 0; save < BATCH_STATE_SAVES; save++) {
            int32_t rows = self->states[i].saves[save].rows;
            clean = rows && rows < victim->rows && (!clean || rows < clean) ? rows : clean;
        }
        bool is_second_step = victim->first_row >= self->step_ends[0] && victim->first_row < self->step_ends[1];
        for (size_t at = clean * width; is_second_step && at < victim->rows * width; at++) {
            self->tensors[QKVZ].values[victim->first_row * width + at] = NAN;
        }
    }
}

/* Every row of a chain that does not stay turns to NaN. */
static void spoil_forgotten_rows(scene *self) {
    size_t width = self->tensors[QKVZ].count;
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        const batch_sequence *victim = &self->sequences[i];
        for (size_t at = staying_rows(self, i) * width; at < victim->rows * width; at++) {
            self->tensors[QKVZ].values[victim->first_row * width + at] = NAN;
        }
    }
}

static void add_weights(scene *self) {
    static const float RATES[] = {0.002f, 8, 0.1f, 1};
    const delta_layout *heads = &self->shape->delta;
    size_t key_taps = (size_t)heads->key_heads * heads->key_dim * heads->taps, count = heads->value_heads;
    scene_add_random(self, Q_TAPS, (tensor){"q_taps", INPUT, AS_FLOAT, .count = key_taps}, 0, 0.5f);
    scene_add_random(self, K_TAPS, (tensor){"k_taps", INPUT, AS_FLOAT, .count = key_taps}, 0, 0.5f);
    scene_add_random(self, V_TAPS, (tensor){"v_taps", INPUT, AS_FLOAT, .count = count * heads->value_dim * heads->taps},
                     0, 0.5f);
    float *log_rates = scene_add(self, LOG_RATES, (tensor){"log_rates", INPUT, AS_FLOAT, .count = count});
    for (size_t head = 0; head < count; head++) {
        log_rates[head] = logf(RATES[head % COUNT_OF(RATES)]);
    }
    scene_add_random(self, STEP_BIASES, (tensor){"step_biases", INPUT, AS_FLOAT, .count = count}, 0, 0.7f);
    scene_add_random(self, GAINS, (tensor){"gains", INPUT, AS_ACTIVATION, .count = heads->value_dim}, 1, 0.3f);
}

/* It finds the pieces without state_piece. */
static status inspect_pool(const scene *self, backend_kind kind, unsigned char *pool) {
    state_place place = place_in(self, pool);
    size_t piece_bytes = delta_piece_bytes(&self->shape->delta),
           end = FIRST_PIECE + backend_delta_pieces(kind, &self->shape->delta);
    for (int32_t i = 0; i < self->step.block_count; i++) {
        size_t piece = (size_t)(i % state_blocks(self)) * PLANES * CELL_PIECES;
        for (size_t plane = 0; plane < PLANES; plane++) {
            unsigned char *cell = pool + plane * place.plane_bytes + self->blocks[i] * place.cell_bytes;
            for (size_t within = 0; within < CELL_PIECES; within++, piece++) {
                memset(cell + within * piece_bytes, SCENE_POISON,
                       piece >= FIRST_PIECE && piece < end ? piece_bytes : 0);
            }
        }
    }
    for (size_t i = 0; i < self->tensors[POOL].count; i++) {
        if (pool[i] != SCENE_POISON) {
            return status_fail(STATUS_INVALID, "byte %zu of the pool is in no state of the layer, but was written", i);
        }
    }
    return STATUS_OK;
}

static void build(scene *self) {
    const delta_layout *heads = &self->shape->delta;
    size_t width = delta_row_width(heads), values = (size_t)heads->value_heads * heads->value_dim;
    if (self->shape->variants > 1) {
        strbuf_printf(&self->name, ", plan %d", self->variant);
    }
    add_states(self);
    add_weights(self);
    scene_add_random(self, OUT,
                     (tensor){"out", STATE, AS_ACTIVATION, PER_ROW, .count = values, .compare_width = heads->value_dim},
                     9, 0);
    scene_add_random(self, QKVZ, (tensor){"qkvz", SCRATCH, AS_ACTIVATION, PER_ROW, .count = width}, 0, 1);
    scene_add_random(self, GATES, (tensor){"gates", INPUT, AS_ACTIVATION, PER_ROW, .count = 2 * heads->value_heads + 3},
                     0, 1.5f);
    for (size_t row = 0; self->shape->recurrence && row < (size_t)self->step.rows; row++) {
        shape_row(self, row);
    }
    if (self->shape->nan_sequence) {
        (self->shape->chain ? spoil_forgotten_rows : spoil_sequences)(self);
    }
    if (has_replays(self)) {
        fill_replays(self, &self->tensors[QKVZ]);
        fill_replays(self, &self->tensors[GATES]);
        self->audit = compare_replays;
    }
    scene_add_scratch(self, WORK, "scratch", backend_delta_scratch_bytes(self->subject, heads, scene_max_rows(self)));
    self->inspected = POOL;
    self->inspect = inspect_pool;
    /* A GPU's chunks round the values, the outputs before their norm, and the result, each to bf16. */
    self->bf16_tolerance = 0.008;
    /* Half of a usual row's. Under a strong decay, a row whose query misses its own key is a sum that cancels. */
    self->least_rms = 0.25;
    self->bytes = 2.0 * self->step.rows * (double)(width + values);
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        self->bytes +=
            (self->states[i].from == BATCH_NO_STATE ? 1.0 : 2.0) * (double)(values * heads->key_dim * sizeof(float));
    }
    self->flops = 6.0 * self->step.rows * (double)values * heads->key_dim;
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    size_t element_bytes = dtype_size(backend_activation_type(api->kind));
    return api->delta(device, &(delta_op){.out = at[OUT],
                                          .qkvz = at[QKVZ],
                                          .b = (char *)at[GATES] + gate_at(self, 0, 0, false) * element_bytes,
                                          .a = (char *)at[GATES] + gate_at(self, 0, 0, true) * element_bytes,
                                          .gates_stride = (int32_t)self->tensors[GATES].count,
                                          .heads = self->shape->delta,
                                          .q_taps = at[Q_TAPS],
                                          .k_taps = at[K_TAPS],
                                          .v_taps = at[V_TAPS],
                                          .log_rates = at[LOG_RATES],
                                          .step_biases = at[STEP_BIASES],
                                          .norm_gains = at[GAINS],
                                          .norm_epsilon = norm_epsilon(self),
                                          .state = place_in(self, at[POOL]),
                                          .scratch = at[WORK]});
}

/* Of one head, in the reference. */
typedef struct {
    const float *rows[MAX_TAPS]; /* of the scene's input, the latest last; NULL before the first */
    double matrix[];             /* [value_dim, key_dim] */
} head_state;

/* Of one head of the queries, the keys or the values. With a `length`, it is scaled to that. */
static void convolve(double *out, const scene *self, const head_state *state, int taps, size_t head, double length) {
    const delta_layout *heads = &self->shape->delta;
    size_t count = taps == V_TAPS ? heads->value_dim : heads->key_dim;
    size_t part_start = (size_t)(taps - Q_TAPS) * heads->key_heads * heads->key_dim;
    double squares = 1e-6;
    for (size_t i = 0, channel = head * count; i < count; i++, channel++) {
        double sum = 0;
        for (size_t tap = 0; tap < (size_t)heads->taps; tap++) {
            double input = state->rows[tap] ? state->rows[tap][part_start + channel] : 0;
            sum += input * self->tensors[taps].values[channel * heads->taps + tap];
        }
        out[i] = reference_activation(sum, ACTIVATION_SILU);
        squares += out[i] * out[i];
    }
    for (size_t i = 0; length && i < count; i++) {
        out[i] *= length / sqrt(squares);
    }
}

/* `q` has room for a query, a key and a value. */
static void absorb_row(float *out, double *q, const scene *self, head_state *state, size_t row, int32_t head) {
    const delta_layout *heads = &self->shape->delta;
    const tensor *given = self->tensors;
    size_t key_dim = heads->key_dim, value_dim = heads->value_dim,
           key_head = (head + heads->group_offset) / heads->group;
    const float *in = given[QKVZ].values + row * given[QKVZ].count, *z = in + delta_channels(heads) + head * value_dim;
    double *k = q + key_dim, *v = k + key_dim, squares = 0;
    for (int32_t tap = 0; tap < heads->taps; tap++) {
        state->rows[tap] = tap + 1 < heads->taps ? state->rows[tap + 1] : in;
    }
    convolve(q, self, state, Q_TAPS, key_head, 1 / sqrt((double)key_dim));
    convolve(k, self, state, K_TAPS, key_head, 1);
    convolve(v, self, state, V_TAPS, head, 0);
    double step = (double)given[GATES].values[gate_at(self, row, head, true)] + given[STEP_BIASES].values[head];
    double decay = exp(-exp((double)given[LOG_RATES].values[head]) * (fmax(step, 0) + log1p(exp(-fabs(step)))));
    double beta = 1 / (1 + exp(-(double)given[GATES].values[gate_at(self, row, head, false)]));
    for (size_t j = 0; j < value_dim; j++) {
        double *line = state->matrix + j * key_dim, recalled = 0, output = 0;
        for (size_t i = 0; i < key_dim; i++) {
            line[i] *= decay;
            recalled += line[i] * k[i];
        }
        for (size_t i = 0; i < key_dim; i++) {
            line[i] += k[i] * beta * (v[j] - recalled);
            output += line[i] * q[i];
        }
        v[j] = output;
        squares += output * output;
    }
    for (size_t j = 0; j < value_dim; j++) {
        double normed = v[j] / sqrt(squares / (double)value_dim + norm_epsilon(self)) * given[GAINS].values[j];
        out[row * given[OUT].count + head * value_dim + j] =
            (float)(normed * reference_activation(z[j], ACTIVATION_SILU));
    }
}

/* It keeps a whole state for each number of tentative rows that may be kept. */
static void reference(const scene *self, outcome *out) {
    const delta_layout *heads = &self->shape->delta;
    size_t bytes = sizeof(head_state) + sizeof(double) * heads->key_dim * heads->value_dim, blocks = state_blocks(self);
    size_t saved_bytes = (heads->tentative_rows + 1) * bytes;
    char *saved = mem_alloc(self->step.block_count / blocks, saved_bytes);
    head_state *state = mem_alloc(1, bytes);
    double *vectors = mem_alloc(2 * heads->key_dim + heads->value_dim, sizeof *vectors);
    for (int32_t head = 0; head < heads->value_heads; head++) {
        for (int32_t i = 0; i < self->step.sequence_count; i++) {
            const batch_state *named = &self->states[i];
            memset(state, 0, bytes);
            if (named->from != BATCH_NO_STATE) {
                memcpy(state, saved + named->from / blocks * saved_bytes + named->kept * bytes, bytes);
            }
            for (int32_t done = 0; done <= self->sequences[i].rows; done++) {
                for (int32_t save = 0; save < BATCH_STATE_SAVES; save++) {
                    int32_t last = named->saves[save].rows, kept = done - last + (save ? 0 : named->tentative);
                    if (last && kept >= 0 && done <= last) {
                        memcpy(saved + named->saves[save].to / blocks * saved_bytes + kept * bytes, state, bytes);
                    }
                }
                if (done < self->sequences[i].rows) {
                    absorb_row(out->values[OUT], vectors, self, state, self->sequences[i].first_row + done, head);
                }
            }
        }
    }
    free(vectors);
    free(state);
    free(saved);
}

const operation DELTA = {"delta", build, call, .reference = reference};
