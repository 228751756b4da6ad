#include "tests/unit/sched/fake_model.h"

#include <math.h>

#include "lib/base/mem.h"
#include "tests/unit/unit.h"

/* ck_assert writes to a pipe even when it passes, which is too slow for a check on every row. */
#define require(condition) ((condition) ? (void)0 : ck_abort_msg("the plan breaks the rule %s", #condition))

/* Of a sequence that is pooled, which has no output to show its own. */
enum { UNKNOWN_SALT = -1 };

typedef struct {
    uint64_t digest, biases;
    bool stops[FAKE_VOCAB];
} fake_history;

/* One position in one block: the state before and after its row. */
typedef struct {
    uint64_t before, after;
    uint64_t drafter; /* the drafter's KV; 0 until that is written */
    int32_t token;
} fake_cell;

/* A block of a recurrent state has this group, and the state's hash in its first cell. Tentative rows follow. */
enum { STATE_GROUP = -1 };

/* Which part of a sequence's KV a block holds. */
typedef struct {
    int32_t group, page, table;
} fake_place;

typedef struct {
    fake_cell cells[PLAN_PAGE_TOKENS];
    fake_place place;
    uint64_t origin; /* its sequence's state before the first row */
    uint64_t last_step;
    int32_t last_slot, writer;
    int32_t tentative;     /* of a state */
    int32_t readers;       /* of a state: 1 if no other slot has it in a step in flight */
    uint64_t proving_step; /* the first with finite results that depend on it, since it was written; or 0 */
    int32_t salt;          /* of that step's sequence */
} fake_block;

typedef struct {
    int32_t last_sample;
    int32_t next_position;  /* after its accepted rows */
    fake_block *last_block; /* of the last of those */
    uint64_t last_step;
    int32_t accepted, most_accepted; /* by its last step, and how many that could have */
    int32_t proposed, drafts[PLAN_MAX_DRAFT_TOKENS];
    bool goes_on; /* its latest rows follow those before them */
    bool has_history, poisoned;
    fake_history history;
    uint64_t pooled; /* a hash of the rows that it has pooled */
} fake_slot;

typedef struct {
    adapter_load load; /* that wrote it last; zero if that one is not whole */
    bool loading;
    uint64_t last_step;
} fake_unit;

/* One of the blocks that a plan lists for a sequence. */
typedef struct {
    fake_block *block;
    fake_place place;
} listed_block;

struct fake_model {
    plan_limits limits;
    uint64_t poison_period, miss_period;
    uint32_t *masks; /* [max_sequences + PLAN_DRAFT_MASKS] */
    fake_block *blocks;
    VEC(listed_block) listed; /* those that the sequence at hand uses, once it is settled */
    int32_t listed_count;     /* with the others */
    fake_slot *slots;
    fake_unit *units;
    uint64_t submitted, collected;
    bool pipelined;
    size_t max_in_flight;
    step_results *results; /* [max_in_flight] */
    step_plan plan;        /* the last, settled */
    bool awaits_masks;     /* and it does not run until they come */
    int32_vec shifts;      /* what settling added to each of its positions */
};

uint64_t fake_mix(uint64_t state, uint64_t value) {
    state = (state ^ value) * 0x9e3779b97f4a7c15U + 1;
    return state ^ state >> 29;
}

int32_t fake_loop_token(uint64_t seed, int32_t position) {
    return (int32_t)((seed % FAKE_VOCAB + (uint64_t)position % FAKE_LOOP_TOKENS) % FAKE_VOCAB);
}

uint32_t fake_mask(uint64_t seed, int32_t position) {
    return (uint32_t)fake_mix(fake_mix(seed, 0), position / 3);
}

uint32_t fake_draft_mask(uint64_t seed, int32_t position, int32_t draft) {
    return (uint32_t)fake_mix(fake_mask(seed, position), draft);
}

fake_model *fake_model_create(const plan_limits *limits, uint64_t poison_period, int32_t stages) {
    fake_model *self = mem_alloc(1, sizeof *self);
    self->limits = *limits;
    self->poison_period = poison_period;
    self->pipelined = stages > 1;
    self->max_in_flight = plan_max_in_flight(stages);
    self->results = mem_alloc(self->max_in_flight, sizeof *self->results);
    self->blocks = mem_alloc(limits->kv_blocks, sizeof *self->blocks);
    self->slots = mem_alloc(limits->max_sequences, sizeof *self->slots);
    self->masks = mem_alloc(limits->max_sequences + PLAN_DRAFT_MASKS, sizeof *self->masks);
    self->units = mem_alloc(limits->adapter_units + 1, sizeof *self->units);
    return self;
}

void fake_model_destroy(fake_model *self) {
    for (size_t step = 0; step < self->max_in_flight; step++) {
        step_results_free(&self->results[step]);
    }
    step_plan_free(&self->plan);
    VEC_FREE(&self->shifts);
    free(self->masks);
    free(self->results);
    VEC_FREE(&self->listed);
    free(self->blocks);
    free(self->slots);
    free(self->units);
    free(self);
}

void fake_model_set_misses(fake_model *self, uint64_t period) {
    self->miss_period = period;
}

void fake_model_begin_load(fake_model *self, const adapter_load *load) {
    require(load->unit >= 1 && load->units >= 1 && load->unit + load->units <= self->limits.adapter_units + 1);
    for (fake_unit *unit = self->units + load->unit; unit < self->units + load->unit + load->units; unit++) {
        require(!unit->loading && unit->last_step <= self->collected);
        *unit = (fake_unit){.loading = true};
    }
}

void fake_model_finish_load(fake_model *self, const adapter_load *load, bool loaded) {
    for (int32_t unit = load->unit; unit < load->unit + load->units; unit++) {
        self->units[unit] = loaded ? (fake_unit){.load = *load} : (fake_unit){0};
    }
}

/* The state before a sequence's first row. */
static uint64_t first_logits(const content_hash *adapter, bool short_rope) {
    uint64_t logits = short_rope;
    for (size_t index = 0; index < sizeof adapter->bytes; index++) {
        logits = fake_mix(logits, adapter->bytes[index]);
    }
    return logits;
}

/* As real KV does, a state depends on the adapter and on every token before it. */
static uint64_t state_after(uint64_t logits, size_t position, int32_t token) {
    return fake_mix(logits, fake_mix(fake_mix(logits, position), (uint64_t)token << 32));
}

static const content_hash *use_adapter(fake_model *self, int32_t first_unit) {
    require(first_unit >= 0 && first_unit <= self->limits.adapter_units);
    const adapter_load *load = &self->units[first_unit].load;
    require(load->unit == first_unit);
    for (int32_t unit = first_unit; unit < first_unit + load->units; unit++) {
        require(memcmp(&self->units[unit].load, load, sizeof *load) == 0);
        self->units[unit].last_step = self->submitted;
    }
    return &load->adapter;
}

static uint64_t digest_biases(const token_value *biases, int32_t count) {
    uint64_t digest = 0;
    for (int32_t index = 0; index < count; index++) {
        digest = fake_mix(digest, biases[index].token + (uint64_t)biases[index].value * FAKE_VOCAB);
    }
    return digest;
}

static fake_history make_history(const plan_history *sizes, const int32_t *tokens, const int32_t *stop_tokens,
                                 const token_value *biases) {
    fake_history history = {.digest = sizes->prompt_tokens, .biases = digest_biases(biases, sizes->biases)};
    for (int32_t index = 0; index < sizes->prompt_tokens + sizes->generated_tokens; index++) {
        history.digest = fake_mix(history.digest, tokens[index]);
    }
    for (int32_t index = 0; index < sizes->stop_tokens; index++) {
        history.stops[stop_tokens[index]] = true;
    }
    return history;
}

/* As in a real model, a history matters only to an output with a penalty, a bias or a ban. */
static int32_t sample(uint64_t logits, int32_t position, const plan_output *output, fake_history *history) {
    const sampling_params *sampling = &output->sampling;
    uint64_t noise = fake_mix(fake_mix(logits, sampling->seed), sampling->choice);
    if (output->uses_history) {
        noise = fake_mix(fake_mix(noise, history->digest), history->biases);
    }
    bool loops = sampling->temperature > 0 && (noise >> 16) % (uint64_t)sampling->temperature != 0;
    int32_t token = loops ? fake_loop_token(sampling->seed, position) : (int32_t)(noise % FAKE_VOCAB);
    if (!output->uses_history) {
        return token;
    }
    while (output->bans_stop_tokens && history->stops[token]) {
        token = (token + 1) % FAKE_VOCAB;
    }
    history->digest = fake_mix(history->digest, token);
    return token;
}

static bool is_finite(const fake_model *self, uint64_t logits) {
    return !self->poison_period || logits % self->poison_period != 0;
}

static plan_result make_result(const fake_model *self, uint64_t logits, int32_t position, const plan_output *output,
                               fake_history *history) {
    if (!is_finite(self, logits)) {
        return (plan_result){.finite = false};
    }
    plan_result result = {.finite = true, .top_count = MAX_OF(output->top_logprobs, 0)};
    result.token = output->target == PLAN_SAMPLE ? sample(logits, position, output, history) : output->target;
    result.logprob = output->top_logprobs < 0 ? 0 : -(float)(fake_mix(logits, result.token) % 100000);
    for (int32_t rank = 0; rank < result.top_count; rank++) {
        result.top[rank] = (token_value){(int32_t)(fake_mix(logits, rank) % FAKE_VOCAB), (float)-rank};
    }
    return result;
}

static int32_t first_page(const plan_group *shape, int32_t position) {
    return (shape->kind == PLAN_GROUP_WINDOW ? MAX_OF(position - (shape->window - 1), 0) : 0) / PLAN_PAGE_TOKENS;
}

/* The positions that the drafter writes after the last accepted row. */
static int32_t rows_ahead(const fake_model *self, const plan_sequence *rows) {
    const plan_drafter *drafter = &self->limits.drafter;
    return !drafter->keeps_kv || !rows->drafter.proposes ? 0 : MAX_OF(drafter->block_rows, rows->drafter.proposes);
}

/* Replaces `self->listed` with the blocks of one of the plan's sequences. The pages that it must list are worked out
 * anew here. Those that its window has passed in settling are left out, since nothing reads them. */
static void list_blocks(fake_model *self, int32_t index, const int32_t *blocks) {
    const plan_sequence *rows = &self->plan.sequences.items[index];
    int32_t nominal = rows->position - self->shifts.items[index];
    int32_t last_key = nominal + rows->unsettled + rows->rows + rows_ahead(self, rows) - 1;
    require(last_key < self->limits.max_context);
    self->listed.count = self->listed_count = 0;
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        const plan_group *shape = &self->limits.groups[group];
        for (int32_t page = first_page(shape, nominal); page <= last_key / PLAN_PAGE_TOKENS; page++) {
            for (int32_t table = 0; table < shape->tables; table++) {
                require(self->listed_count < rows->block_count);
                int32_t block = blocks[self->listed_count++];
                require(block >= 0 && block < self->limits.kv_blocks);
                if (page >= first_page(shape, rows->position)) {
                    VEC_PUSH(&self->listed, (listed_block){&self->blocks[block], {group, page, table}});
                }
            }
        }
    }
    int32_t rest = rows->block_count - self->listed_count, size = self->limits.state_blocks;
    require(size > 0 ? rest > 0 && rest % size == 0 : rest == 0);
}

/* A block of one of the states that follow the listed pages. */
static fake_block *state_block(const fake_model *self, const plan_sequence *rows, const int32_t *blocks, int32_t state,
                               int32_t index) {
    int32_t at = self->listed_count + state * self->limits.state_blocks + index;
    require(state >= 0 && at < rows->block_count && blocks[at] >= 0 && blocks[at] < self->limits.kv_blocks);
    return &self->blocks[blocks[at]];
}

/* As with pages, only the slot that wrote a state may use it while that step is in flight, or before finite results
 * have followed from it. Returns the hash that the rows start from. */
static uint64_t read_state(fake_model *self, const plan_sequence *rows, const int32_t *blocks, const plan_state *state,
                           uint64_t origin) {
    int32_t from = state->from, absorbed = state->from_absorbed;
    require(absorbed >= 0 && absorbed <= state->from_tentative);
    require((from == PLAN_NO_STATE) == (rows->position == 0));
    for (int32_t index = 0; from != PLAN_NO_STATE && index < self->limits.state_blocks; index++) {
        fake_block *block = state_block(self, rows, blocks, from, index);
        require(block->place.group == STATE_GROUP && block->place.table == index);
        require(block->tentative == state->from_tentative);
        require(block->cells[0].after == state_block(self, rows, blocks, from, 0)->cells[0].after);
        require((self->slots[rows->slot].goes_on && block->writer == rows->slot) ||
                (block->proving_step > 0 && block->proving_step <= self->collected));
        block->readers = 1 + (block->last_step > self->collected && block->last_slot != rows->slot);
        block->last_step = self->submitted;
        block->last_slot = rows->slot;
    }
    return from == PLAN_NO_STATE ? origin : state_block(self, rows, blocks, from, 0)->cells[absorbed].after;
}

/* `cells` has one for each row. `proves` if the step's results are finite. */
static void save_states(fake_model *self, const plan_sequence *rows, const int32_t *blocks, const plan_state *state,
                        const fake_cell *cells, bool proves) {
    for (int32_t save = 0; save < PLAN_STATE_SAVES; save++) {
        int32_t count = state->saves[save].rows;
        int32_t tentative = save == PLAN_SAVE_OWN ? state->tentative : 0;
        require(save == PLAN_SAVE_OWN ? count == rows->rows : count >= 0 && count <= rows->rows);
        require(tentative >= 0 && tentative <= MIN_OF(count, 1 + PLAN_MAX_DRAFT_TOKENS));
        for (int32_t index = 0; count > 0 && index < self->limits.state_blocks; index++) {
            fake_block *block = state_block(self, rows, blocks, state->saves[save].to, index);
            bool is_source = state->saves[save].to == state->from;
            require(is_source ? block->readers == 1 : block->last_step < self->submitted);
            require(block->last_step <= self->collected || block->last_slot == rows->slot);
            *block = (fake_block){.tentative = tentative,
                                  .place = {STATE_GROUP, 0, index},
                                  .last_step = self->submitted,
                                  .last_slot = rows->slot,
                                  .writer = rows->slot,
                                  .proving_step = proves ? self->submitted : 0};
            for (int32_t row = count - tentative; row <= count; row++) {
                block->cells[row - (count - tentative)].after = row > 0 ? cells[row - 1].after : cells[0].before;
            }
        }
    }
}

/* The first of the listed blocks that has this position. */
static fake_block *block_at(const fake_model *self, int32_t position) {
    VEC_EACH (item, &self->listed) {
        if (item->place.page == position / PLAN_PAGE_TOKENS) {
            return item->block;
        }
    }
    return NULL;
}

static bool is_in_place(const listed_block *item) {
    return memcmp(&item->block->place, &item->place, sizeof item->place) == 0;
}

/* A block does not change hands, or its place in a sequence, while a step that uses it is in flight. */
static void write_block(fake_model *self, const listed_block *item, const plan_sequence *rows) {
    fake_block *block = item->block;
    bool is_own = block->last_slot == rows->slot && block->writer == rows->slot && is_in_place(item);
    require(block->last_step < self->submitted);
    require(block->last_step <= self->collected || is_own);
    if (item->place.page * PLAN_PAGE_TOKENS >= rows->position) {
        *block = (fake_block){.place = item->place};
    }
    block->writer = rows->slot;
    block->proving_step = 0;
}

/* Nor does a slot. Another sequence's block may be read only after finite results have come from it. */
static void claim(fake_model *self, int32_t index, const int32_t *blocks) {
    const plan_sequence *rows = &self->plan.sequences.items[index];
    list_blocks(self, index, blocks);
    fake_slot *slot = &self->slots[rows->slot];
    require(rows->rows > 0 && slot->last_step < self->submitted);
    bool goes_on = rows->position > 0 && rows->position == slot->next_position && slot->last_block &&
                   block_at(self, slot->next_position - 1) == slot->last_block &&
                   slot->last_block->writer == rows->slot;
    if (!goes_on) {
        require(slot->last_step <= self->collected && rows->position % PLAN_PAGE_TOKENS == 0);
        *slot = (fake_slot){.last_sample = PLAN_LAST_SAMPLE};
    }
    slot->last_step = self->submitted;
    slot->goes_on = goes_on;
    VEC_EACH (item, &self->listed) {
        fake_block *block = item->block;
        if (item->place.page >= rows->position / PLAN_PAGE_TOKENS) {
            write_block(self, item, rows);
        } else if (!goes_on || block->writer != rows->slot) {
            require(block->proving_step > 0 && block->proving_step <= self->collected);
        }
        require(is_in_place(item));
        block->last_step = self->submitted;
        block->last_slot = rows->slot;
    }
}

/* Returns the state before the first row. Kernels read whole pages, so every earlier position in a listed block must
 * be this sequence's: each follows from the one before it, and all tables and groups end in the same state. */
static uint64_t read_cells(const fake_model *self, const plan_sequence *rows, uint64_t origin) {
    int32_t last = rows->position - 1;
    uint64_t state = last < 0 ? origin : block_at(self, last)->cells[last % PLAN_PAGE_TOKENS].after;
    VEC_EACH (item, &self->listed) {
        int32_t start = item->place.page * PLAN_PAGE_TOKENS, count = MIN_OF(rows->position - start, PLAN_PAGE_TOKENS);
        if (count <= 0) {
            continue;
        }
        const fake_cell *cells = item->block->cells;
        require(item->block->origin == origin && (start > 0 || cells[0].before == origin));
        for (int32_t index = 0; index < count; index++) {
            require(cells[index].after != 0 && (index == 0 || cells[index].before == cells[index - 1].after));
        }
        const listed_block *next = item + self->limits.groups[item->place.group].tables;
        require(cells[count - 1].after == (start + count > last ? state : next->block->cells[0].before));
    }
    return state;
}

/* `cells` has one for each row. */
static void write_cells(const fake_model *self, const plan_sequence *rows, uint64_t origin, const fake_cell *cells) {
    VEC_EACH (item, &self->listed) {
        int32_t start = item->place.page * PLAN_PAGE_TOKENS;
        int32_t end = MIN_OF(start + PLAN_PAGE_TOKENS, rows->position + rows->rows);
        for (int32_t position = MAX_OF(start, rows->position); position < end; position++) {
            item->block->cells[position - start] = cells[position - rows->position];
            item->block->origin = origin;
        }
    }
}

/* The leader may count on nothing that a step in flight finds out, so `unsettled` must allow for every outcome. */
static void settle(fake_model *self, int32_t index) {
    plan_sequence *rows = &self->plan.sequences.items[index];
    require(rows->slot >= 0 && rows->slot < self->limits.max_sequences);
    const fake_slot *slot = &self->slots[rows->slot];
    require(rows->unsettled == (slot->last_step > self->collected ? slot->most_accepted : 0));
    require(rows->unsettled == 0 || !self->pipelined);
    int32_t shift = rows->unsettled > 0 ? slot->accepted : 0;
    VEC_PUSH(&self->shifts, shift);
    rows->position += shift;
    if (self->limits.state_blocks > 0) {
        plan_state *state = &self->plan.states.items[index];
        int32_t *snapshot_rows = &state->saves[PLAN_SAVE_SNAPSHOT].rows;
        require(*snapshot_rows <= rows->rows + rows->unsettled);
        state->from_absorbed += shift;
        *snapshot_rows = *snapshot_rows > shift && *snapshot_rows - shift <= rows->rows ? *snapshot_rows - shift : 0;
    }
}

/* The drafter's passes have the same buffers as the model's. */
static void check_drafter_bounds(const fake_model *self) {
    const plan_drafter *drafter = &self->limits.drafter;
    int32_t rows = 0, outputs = 0, catch_up = 0;
    VEC_EACH (item, &self->plan.sequences) {
        const plan_drafting *work = &item->drafter;
        require(work->proposes >= 0 && work->proposes <= (work->follows ? drafter->max_drafts : 0));
        require(drafter->may_lag || work->catch_up_rows == 0);
        require(drafter->may_lag || work->follows == (drafter->keeps_kv ? !item->pooled : work->proposes > 0));
        rows += drafter->may_lag ? work->catch_up_rows + work->follows * item->rows + (work->proposes > 0)
                                 : (work->proposes > 0) * drafter->block_rows;
        outputs += work->proposes;
        catch_up += work->catch_up_rows;
    }
    require(rows <= self->limits.max_rows && outputs <= self->limits.max_outputs);
    require((size_t)catch_up == self->plan.catch_up_tokens.count);
}

static void claim_all(fake_model *self) {
    const step_plan *plan = &self->plan;
    size_t rows = 0;
    size_t blocks = 0;
    require(plan->states.count == (self->limits.state_blocks > 0 ? plan->sequences.count : 0));
    self->shifts.count = 0;
    for (int32_t index = 0; index < (int32_t)plan->sequences.count; index++) {
        const plan_sequence *item = &plan->sequences.items[index];
        require(blocks + item->block_count <= plan->blocks.count);
        settle(self, index);
        claim(self, index, plan->blocks.items + blocks);
        rows += item->rows;
        blocks += item->block_count;
    }
    require(rows == plan->tokens.count && blocks == plan->blocks.count);
    require(rows > 0 && rows <= (size_t)self->limits.max_rows);
    require(plan->outputs.count <= (size_t)self->limits.max_outputs);
    check_drafter_bounds(self);
}

static void set_histories(fake_model *self, const step_plan *plan) {
    size_t tokens = 0;
    size_t biases = 0;
    VEC_EACH (sizes, &plan->histories) {
        fake_slot *slot = &self->slots[sizes->slot];
        require(slot->last_step == self->submitted && sizes->prompt_tokens > 0);
        const int32_t *first = plan->history_tokens.items + tokens;
        int32_t count = sizes->prompt_tokens + sizes->generated_tokens;
        slot->history = make_history(sizes, first, first + count, sizes->biases ? plan->biases.items + biases : NULL);
        slot->has_history = true;
        tokens += count + sizes->stop_tokens;
        biases += sizes->biases;
    }
    require(tokens == plan->history_tokens.count && biases == plan->biases.count);
}

static void prove_blocks(fake_model *self, const fake_slot *slot, int32_t salt) {
    VEC_EACH (item, &self->listed) {
        fake_block *block = item->block;
        if (item->place.page >= slot->next_position / PLAN_PAGE_TOKENS) {
            continue;
        }
        require(block->proving_step == 0 || block->salt == salt || block->salt == UNKNOWN_SALT || salt == UNKNOWN_SALT);
        if (block->proving_step == 0 && !slot->poisoned) {
            block->proving_step = self->submitted;
            block->salt = salt;
        }
    }
}

/* `cell` is that of the output's row. */
static plan_result run_output(fake_model *self, const plan_sequence *rows, const fake_cell *cell,
                              const plan_output *output) {
    fake_slot *slot = &self->slots[rows->slot];
    int32_t position = rows->position + output->row + 1;
    require(!output->uses_history || slot->has_history);
    plan_result result = make_result(self, cell->after, position, output, &slot->history);
    if (output->target != PLAN_SAMPLE) {
        return result;
    }
    uint64_t seed = output->sampling.seed;
    require(output->masked == (output->sampling.min_p > 0));
    if (output->masked && rows->drafts > 0 && output->row > 0) {
        int32_t index = output->mask - self->limits.max_sequences;
        require(index >= 0 && index < PLAN_DRAFT_MASKS);
        require(self->masks[output->mask] == fake_draft_mask(seed, position, cell->token));
    } else if (output->masked) {
        require(output->mask == rows->slot && self->masks[output->mask] == fake_mask(seed, position));
    }
    slot->last_sample = result.token;
    return result;
}

/* `pooled` is a hash of the state after each row, which counts only if the model pools them all. */
static bool make_embedding(float *out, const fake_model *self, uint64_t logits, uint64_t pooled) {
    bool finite = is_finite(self, logits);
    out[0] = (float)(logits % 10000000);
    out[1] = !finite ? NAN : self->limits.pools_all_rows ? (float)(pooled % 10000000) : 0;
    return finite;
}

static void pool_rows(fake_model *self, const plan_sequence *rows, uint64_t logits, step_results *all) {
    require(self->limits.embedding_width == FAKE_EMBEDDING_WIDTH);
    fake_slot *slot = &self->slots[rows->slot];
    float embedding[FAKE_EMBEDDING_WIDTH];
    if (make_embedding(embedding, self, logits, slot->pooled)) {
        prove_blocks(self, slot, UNKNOWN_SALT);
    }
    VEC_APPEND(&all->embeddings, embedding, FAKE_EMBEDDING_WIDTH);
}

/* Where the next sequence's shares of the plan start. */
typedef struct {
    const int32_t *tokens, *blocks, *catch_up_tokens, *caps;
    step_results *results;
} plan_cursor;

static int32_t resolve(const fake_model *self, const fake_slot *slot, int32_t token) {
    require(token >= 0 || !self->pipelined);
    if (token <= PLAN_FIRST_DRAFT) {
        require(PLAN_FIRST_DRAFT - token < slot->proposed);
        token = slot->drafts[PLAN_FIRST_DRAFT - token];
    }
    token = token == PLAN_LAST_SAMPLE ? slot->last_sample : token;
    require(token >= 0 && token < FAKE_VOCAB);
    return token;
}

/* What a sequence's outputs came to. */
typedef struct {
    int32_t kept_rows;         /* those before the first rejected draft; 0 if its row is taken back */
    const plan_output *first;  /* NULL without any */
    const plan_output *sample; /* the last that was kept, if any was */
    bool probe_failed;
} fake_outputs;

/* Appends their results. One that is not kept has a token that no generation expects. */
static fake_outputs run_outputs(fake_model *self, int32_t index, const fake_cell *cells, plan_cursor *at) {
    const step_plan *plan = &self->plan;
    const plan_sequence *rows = &plan->sequences.items[index];
    fake_slot *slot = &self->slots[rows->slot];
    __typeof__(at->results->outputs) *results = &at->results->outputs;
    fake_outputs run = {.kept_rows = rows->rows};
    int32_t samples = 0;
    slot->most_accepted = rows->drafts;
    while (results->count < plan->outputs.count && plan->outputs.items[results->count].sequence == index) {
        const plan_output *output = &plan->outputs.items[results->count];
        require(output->row >= 0 && output->row < rows->rows && (rows->drafts == 0 || output->row == samples));
        if (!run.first && output->late) {
            run.kept_rows = *at->caps++;
            require(rows->rows == 1 + rows->drafts && run.kept_rows >= 0 && run.kept_rows <= rows->rows);
            slot->most_accepted = MAX_OF(run.kept_rows - 1, 0);
        }
        run.first = run.first ? run.first : output;
        require(output->late == run.first->late);
        samples += output->target == PLAN_SAMPLE;
        if (output->row >= run.kept_rows) {
            VEC_PUSH(results, (plan_result){.token = FAKE_VOCAB, .finite = cells[output->row].after % 2});
            continue;
        }
        plan_result result = run_output(self, rows, &cells[output->row], output);
        VEC_PUSH(results, result);
        bool probes = output->target != PLAN_SAMPLE && output->top_logprobs < 0;
        run.probe_failed |= probes && !result.finite;
        slot->poisoned |= !probes && !result.finite;
        if (output->target == PLAN_SAMPLE) {
            bool goes_on =
                output->row + 1 < rows->rows && result.finite && result.token == cells[output->row + 1].token;
            run.kept_rows = goes_on ? run.kept_rows : output->row + 1;
            run.sample = output;
        }
    }
    require(rows->drafts == 0 ? samples <= 1 : samples == rows->rows && rows->rows == 1 + rows->drafts);
    require(rows->drafts <= PLAN_MAX_DRAFT_TOKENS && (samples > 0 || rows->drafter.proposes == 0));
    slot->accepted = rows->drafts > 0 ? MAX_OF(run.kept_rows - 1, 0) : 0;
    if (run.kept_rows == 0) {
        slot->has_history = false;
        slot->last_sample = PLAN_LAST_SAMPLE;
    }
    return run;
}

/* One that may lag needs only the tokens up to a row. Another also takes the token after it. */
static uint64_t drafter_kv(const fake_model *self, const fake_cell *cell, int32_t next_token) {
    return fake_mix(cell->after, self->limits.drafter.may_lag ? 0 : next_token) | 1;
}

static bool has_drafter_kv(const fake_model *self, const listed_block *item) {
    return !self->limits.drafter.may_lag || self->limits.groups[item->place.group].kind == PLAN_GROUP_FULL;
}

/* It must have the listed positions before `first`. It writes those up to `end`, where `last_token` follows, and leaves
 * rubbish in `spoilt` more. */
static void run_drafter_rows(fake_model *self, int32_t first, int32_t end, int32_t last_token, int32_t spoilt) {
    VEC_EACH (item, &self->listed) {
        const listed_block *next_page = item + self->limits.groups[item->place.group].tables;
        int32_t start = item->place.page * PLAN_PAGE_TOKENS;
        int32_t count = has_drafter_kv(self, item) ? MIN_OF(end + spoilt - start, PLAN_PAGE_TOKENS) : 0;
        for (int32_t index = 0; index < count; index++) {
            fake_cell *cell = &item->block->cells[index];
            if (start + index >= end) {
                cell->drafter = 2;
                continue;
            }
            int32_t next = start + index + 1 == end       ? last_token
                           : index + 1 < PLAN_PAGE_TOKENS ? cell[1].token
                                                          : next_page->block->cells[0].token;
            require(start + index >= first || cell->drafter == drafter_kv(self, cell, next));
            cell->drafter = drafter_kv(self, cell, next);
        }
    }
}

static void catch_up(fake_model *self, const plan_sequence *rows, plan_cursor *at) {
    int32_t first = rows->drafter.catch_up_position, end = first + rows->drafter.catch_up_rows;
    require(first >= 0 && end <= rows->position);
    require(!rows->drafter.follows || (end == rows->position && rows->unsettled == 0));
    for (int32_t position = first; position < end; position++) {
        require(*at->catch_up_tokens++ == block_at(self, position)->cells[position % PLAN_PAGE_TOKENS].token);
    }
    run_drafter_rows(self, first, end, 0, 0);
}

/* Goes on from the slot's last sample, which followed the row of `cell`, as the model itself will. */
static void propose(fake_model *self, const plan_sequence *rows, const fake_cell *cell, const plan_output *output) {
    fake_slot *slot = &self->slots[rows->slot];
    fake_history history = slot->history;
    uint64_t logits = cell->after;
    for (int32_t token = slot->last_sample; slot->proposed < rows->drafter.proposes; slot->proposed++) {
        int32_t position = slot->next_position + slot->proposed;
        logits = state_after(logits, position, token);
        token = sample(logits, position + 1, output, &history);
        bool misses = self->miss_period > 0 && fake_mix(logits, 1) % self->miss_period == 0;
        slot->drafts[slot->proposed] = (token + misses) % FAKE_VOCAB;
    }
}

static void run_drafter(fake_model *self, const plan_sequence *rows, const fake_cell *cells, const fake_outputs *run,
                        plan_cursor *at) {
    fake_slot *slot = &self->slots[rows->slot];
    if (rows->drafter.catch_up_rows > 0) {
        catch_up(self, rows, at);
    }
    if (rows->drafter.follows && self->limits.drafter.keeps_kv) {
        int32_t after = run->kept_rows == 0 ? cells[0].token
                        : run->sample       ? slot->last_sample
                                            : rows->drafter.next_token;
        run_drafter_rows(self, rows->position, slot->next_position, after,
                         rows->rows - run->kept_rows + rows_ahead(self, rows));
    }
    slot->proposed = 0;
    if (run->sample) {
        propose(self, rows, &cells[run->sample->row], run->sample);
    }
    if (plan_speculates(&self->plan)) {
        plan_outcome outcome = {.accepted = slot->accepted};
        for (int32_t index = 0; index < PLAN_MAX_DRAFT_TOKENS; index++) {
            outcome.drafts[index] = index < slot->proposed ? slot->drafts[index] : FAKE_VOCAB;
        }
        VEC_PUSH(&at->results->outcomes, outcome);
    }
}

/* Runs one sequence's rows, appends its results, and moves the cursor on. */
static void run_sequence(fake_model *self, int32_t index, plan_cursor *at) {
    const plan_sequence *rows = &self->plan.sequences.items[index];
    fake_slot *slot = &self->slots[rows->slot];
    uint64_t origin = first_logits(use_adapter(self, rows->adapter), rows->short_rope);
    list_blocks(self, index, at->blocks);
    uint64_t logits = read_cells(self, rows, origin);
    /* A state that has absorbed a token twice, or missed one, differs from what the KV says. */
    const plan_state *state = self->plan.states.count > 0 ? &self->plan.states.items[index] : NULL;
    require(!state || read_state(self, rows, at->blocks, state, origin) == logits);
    require(rows->unsettled == 0 || at->tokens[0] == PLAN_LAST_SAMPLE);
    fake_cell *cells = mem_alloc(rows->rows, sizeof *cells);
    for (int32_t row = 0; row < rows->rows; row++) {
        int32_t token = resolve(self, slot, *at->tokens++);
        cells[row] = (fake_cell){logits, state_after(logits, rows->position + row, token), .token = token};
        logits = cells[row].after;
        slot->pooled = fake_mix(slot->pooled, logits);
    }
    write_cells(self, rows, origin, cells);
    fake_outputs run = run_outputs(self, index, cells, at);
    bool proves = run.first && !run.probe_failed && run.kept_rows > 0;
    if (state) {
        save_states(self, rows, at->blocks, state, cells,
                    (rows->pooled ? is_finite(self, logits) : proves) && !slot->poisoned);
    }
    slot->next_position = rows->position + run.kept_rows;
    slot->last_block = block_at(self, slot->next_position - 1);
    run_drafter(self, rows, cells, &run, at);
    free(cells);
    if (rows->pooled) {
        require(!run.first);
        pool_rows(self, rows, logits, at->results);
    } else if (proves) {
        prove_blocks(self, slot, run.first->sampling.top_k);
    }
    at->blocks += rows->block_count;
}

/* `caps` are those of its late masks. */
static void run_plan(fake_model *self, const int32_vec *caps) {
    const step_plan *plan = &self->plan;
    step_results *results = &self->results[(self->submitted - 1) % self->max_in_flight];
    results->outputs.count = results->embeddings.count = results->outcomes.count = 0;
    plan_cursor at = {plan->tokens.items, plan->blocks.items, plan->catch_up_tokens.items, caps->items, results};
    for (int32_t index = 0; index < (int32_t)plan->sequences.count; index++) {
        run_sequence(self, index, &at);
    }
    require(results->outputs.count == plan->outputs.count && (size_t)(at.caps - caps->items) == caps->count);
    memset(self->masks + self->limits.max_sequences, 0, PLAN_DRAFT_MASKS * sizeof *self->masks);
}

static void set_masks(fake_model *self, const plan_masks *masks) {
    require(masks->words.count == masks->indexes.count);
    for (size_t index = 0; index < masks->indexes.count; index++) {
        int32_t to = masks->indexes.items[index];
        require(to >= 0 && to < self->limits.max_sequences + PLAN_DRAFT_MASKS);
        self->masks[to] = masks->words.items[index];
    }
}

#define COPY_VEC(to, from) ((to)->count = 0, VEC_APPEND(to, (from)->items, (from)->count))

void fake_model_submit(fake_model *self, const step_plan *plan) {
    require(self->submitted - self->collected < self->max_in_flight && !self->awaits_masks);
    require(plan->step == ++self->submitted && plan->masks.caps.count == 0);
    COPY_VEC(&self->plan.sequences, &plan->sequences);
    COPY_VEC(&self->plan.tokens, &plan->tokens);
    COPY_VEC(&self->plan.blocks, &plan->blocks);
    COPY_VEC(&self->plan.outputs, &plan->outputs);
    COPY_VEC(&self->plan.states, &plan->states);
    COPY_VEC(&self->plan.catch_up_tokens, &plan->catch_up_tokens);
    claim_all(self);
    set_histories(self, plan);
    set_masks(self, &plan->masks);
    self->awaits_masks = plan_samples_late(plan);
    require(!self->awaits_masks || (!self->pipelined && self->collected + 2 == self->submitted));
    if (!self->awaits_masks) {
        run_plan(self, &plan->masks.caps);
    }
}

void fake_model_sample_late(fake_model *self, const plan_masks *masks) {
    require(self->awaits_masks);
    self->awaits_masks = false;
    set_masks(self, masks);
    run_plan(self, &masks->caps);
}

const step_results *fake_model_collect(fake_model *self) {
    require(self->collected + self->awaits_masks < self->submitted);
    return &self->results[self->collected++ % self->max_in_flight];
}

/* False if the result is not finite, which ends the generation. */
static bool expect_result(const generation *request, event_kind kind, const plan_result *result,
                          generation_event_vec *events) {
    generation_event event = {.id = request->id, .kind = EVENT_END, .finish = FINISH_NOT_FINITE};
    if (result->finite) {
        event = (generation_event){request->id,       kind,        FINISH_NONE, result->token, result->logprob,
                                   result->top_count, .top = {{0}}};
        memcpy(event.top, result->top, sizeof event.top);
    }
    VEC_PUSH(events, event);
    return result->finite;
}

/* After its first `rows` tokens, with the rope factors for all of `tokens`. */
static uint64_t logits_after(const fake_model *self, const generation *request, const int32_vec *tokens, size_t rows) {
    uint64_t logits = first_logits(&request->adapter, tokens->count <= (size_t)self->limits.short_context);
    for (size_t position = 0; position < rows; position++) {
        logits = state_after(logits, position, tokens->items[position]);
    }
    return logits;
}

static void expect_samples(const fake_model *self, const generation *request, uint64_t logits,
                           generation_event_vec *events) {
    int32_t length = (int32_t)request->tokens.count;
    int32_vec tokens = request->tokens;
    VEC_DETACH(&tokens);
    plan_history sizes = {0, request->prompt_tokens, length - request->prompt_tokens,
                          (int32_t)request->stop_tokens.count, (int32_t)request->biases.count};
    fake_history history =
        make_history(&sizes, request->tokens.items, request->stop_tokens.items, request->biases.items);
    const sampling_params *sampling = &request->sampling;
    plan_output output = {.target = PLAN_SAMPLE, .top_logprobs = request->top_logprobs, .sampling = *sampling};
    output.uses_history = sampling->repetition_penalty != 1 || sampling->presence_penalty != 0 ||
                          sampling->frequency_penalty != 0 || sizes.biases > 0 || request->min_tokens > 0;
    for (finish_reason finish = FINISH_NONE; finish == FINISH_NONE;) {
        output.bans_stop_tokens = length - request->prompt_tokens < request->min_tokens;
        plan_result result = make_result(self, logits, length, &output, &history);
        if (!expect_result(request, EVENT_TOKEN, &result, events)) {
            break;
        }
        VEC_PUSH(&tokens, result.token);
        logits = length == self->limits.short_context ? logits_after(self, request, &tokens, tokens.count)
                                                      : state_after(logits, length, result.token);
        length++;
        if (history.stops[result.token]) {
            finish = FINISH_STOP;
        } else if (length - request->prompt_tokens == request->max_tokens || length == self->limits.max_context) {
            finish = FINISH_LENGTH;
        }
        events->items[events->count - 1].finish = finish;
    }
    VEC_FREE(&tokens);
}

static generation_event expect_embedding(const fake_model *self, const generation *request, uint64_t logits,
                                         uint64_t pooled) {
    float values[FAKE_EMBEDDING_WIDTH];
    if (!make_embedding(values, self, logits, pooled)) {
        return (generation_event){.id = request->id, .kind = EVENT_END, .finish = FINISH_NOT_FINITE};
    }
    return (generation_event){request->id, EVENT_EMBEDDING, FINISH_STOP, .top = {{0, values[0]}, {0, values[1]}}};
}

void fake_model_expect(const fake_model *self, const generation *request, generation_event_vec *events) {
    bool scores = request->score_prompt && request->tokens.count == (size_t)request->prompt_tokens;
    uint64_t logits = logits_after(self, request, &request->tokens, 0), pooled = 0;
    for (size_t position = 0; position < request->tokens.count; position++) {
        int32_t token = request->tokens.items[position];
        if (scores && position > 0) {
            plan_output output = {.target = token, .top_logprobs = MAX_OF(request->top_logprobs, 0)};
            plan_result result = make_result(self, logits, (int32_t)position, &output, &(fake_history){0});
            if (!expect_result(request, EVENT_PROMPT_SCORE, &result, events)) {
                return;
            }
        }
        logits = state_after(logits, position, token);
        pooled = fake_mix(pooled, logits);
    }
    if (request->embeds) {
        VEC_PUSH(events, expect_embedding(self, request, logits, pooled));
    } else if (request->max_tokens == 0) {
        VEC_PUSH(events, (generation_event){.id = request->id, .kind = EVENT_END, .finish = FINISH_LENGTH});
    } else {
        expect_samples(self, request, logits, events);
    }
}
