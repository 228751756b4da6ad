#include "lib/text/grammar/dfa.h"

#include <string.h>

#include "lib/text/grammar/charset.h"
#include "lib/text/grammar/lexicon.h"
#include "lib/text/tokenizer/unicode.h"

enum { MAX_STATES = 1 << 14, MAX_REMAINDERS = 1 << 20 };

static const dfa_edge ANY_EDGES[] = {{{0, FIRST_SURROGATE - 1}, 0}, {{LAST_SURROGATE + 1, LAST_CHARACTER}, 0}};
static const dfa ANYTHING = {&(const dfa_state){ANY_EDGES, COUNT_OF(ANY_EDGES), true}, 1};

struct dfa_explorer {
    builder *build;
    map numbers;
    VEC(str) keys;
    VEC(dfa_edge) edges; /* of the state being visited */
};

static void *pooled(builder *build, const void *from, size_t bytes) {
    void *copy = build_alloc(build, bytes, 1);
    return bytes > 0 ? memcpy(copy, from, bytes) : copy;
}

static int32_t state_of(dfa_explorer *self, str key) {
    int32_t number = memo_get(self->build, &self->numbers, key);
    if (number >= 0 || self->build->error) {
        return MAX_OF(number, 0);
    }
    if (self->keys.count == MAX_STATES) {
        build_fail(self->build, STATUS_LIMIT, "it is too complex: its automaton has more than %d states", MAX_STATES);
    }
    memo_put(self->build, &self->numbers, key, (int32_t)self->keys.count);
    VEC_PUSH(&self->keys, (str){pooled(self->build, key.ptr, key.len), key.len});
    return (int32_t)self->keys.count - 1;
}

void dfa_add_edge(dfa_explorer *explorer, interval characters, str target) {
    int32_t number = state_of(explorer, target);
    dfa_edge *last = explorer->edges.count > 0 ? &explorer->edges.items[explorer->edges.count - 1] : NULL;
    if (last && last->target == number && last->characters.high + 1 == characters.low) {
        last->characters.high = characters.high;
    } else {
        VEC_PUSH(&explorer->edges, (dfa_edge){characters, number});
    }
}

const dfa *dfa_explore(builder *build, str start, dfa_visitor *visit, void *context) {
    dfa_explorer self = {.build = build};
    VEC(dfa_state) states = {0};
    state_of(&self, start);
    while (states.count < self.keys.count && !build->error) {
        self.edges.count = 0;
        bool accepts = visit(context, &self, self.keys.items[states.count]);
        const dfa_edge *edges = pooled(build, self.edges.items, self.edges.count * sizeof *edges);
        VEC_PUSH(&states, (dfa_state){edges, self.edges.count, accepts});
    }
    dfa *found = build_alloc(build, 1, sizeof *found);
    *found = (dfa){pooled(build, states.items, states.count * sizeof *states.items), states.count};
    VEC_FREE(&states);
    VEC_FREE(&self.edges);
    VEC_FREE(&self.keys);
    map_free(&self.numbers);
    return build->error ? NULL : found;
}

typedef struct {
    builder *build;
    const dfa *one, *other;
} product;

static bool visit_pair(void *context, dfa_explorer *explorer, str key) {
    const product *both = context;
    const int32_t *pair = (const int32_t *)key.ptr;
    const dfa_state *one = &both->one->states[pair[0]], *other = &both->other->states[pair[1]];
    build_spend(both->build, one->edge_count + other->edge_count);
    for (size_t i = 0, j = 0; i < one->edge_count && j < other->edge_count;) {
        interval a = one->edges[i].characters, b = other->edges[j].characters;
        interval common = {MAX_OF(a.low, b.low), MIN_OF(a.high, b.high)};
        if (common.low <= common.high) {
            int32_t target[] = {one->edges[i].target, other->edges[j].target};
            dfa_add_edge(explorer, common, MAP_KEY(target));
        }
        i += a.high <= b.high;
        j += b.high <= a.high;
    }
    return one->accepts && other->accepts;
}

const dfa *dfa_intersect(builder *build, const dfa *one, const dfa *other) {
    if (!one || !other) {
        return one ? one : other;
    }
    int32_t start[] = {0, 0};
    return dfa_explore(build, MAP_KEY(start), visit_pair, &(product){build, one, other});
}

static bool takes_anything(const dfa_state *state, int32_t number) {
    bool same = state->accepts && state->edge_count == COUNT_OF(ANY_EDGES);
    for (size_t i = 0; same && i < state->edge_count; i++) {
        same = state->edges[i].target == number &&
               memcmp(&state->edges[i].characters, &ANY_EDGES[i].characters, sizeof(interval)) == 0;
    }
    return same;
}

void dfa_add_span(dfa_explorer *explorer, interval characters, str target) {
    for (size_t i = 0; i < COUNT_OF(ANY_EDGES); i++) {
        interval whole = ANY_EDGES[i].characters;
        interval part = {MAX_OF(characters.low, whole.low), MIN_OF(characters.high, whole.high)};
        if (part.low <= part.high) {
            dfa_add_edge(explorer, part, target);
        }
    }
}

/* A key is a state of the original, or OUTSIDE once that has had no edge. A state that takes anything is left out: it
 * would be dead, and would multiply the states of an intersection. */
static bool visit_opposite(void *context, dfa_explorer *explorer, str key) {
    static const int32_t OUTSIDE = -1;
    const dfa *original = *(const dfa **)context;
    int32_t number = *(const int32_t *)key.ptr, from = 0;
    dfa_state state = number == OUTSIDE ? (dfa_state){0} : original->states[number];
    for (size_t i = 0; i < state.edge_count && build_spend(explorer->build, 1); i++) {
        dfa_edge edge = state.edges[i];
        dfa_add_span(explorer, (interval){from, edge.characters.low - 1}, MAP_KEY(OUTSIDE));
        if (!takes_anything(&original->states[edge.target], edge.target)) {
            dfa_add_edge(explorer, edge.characters, MAP_KEY(edge.target));
        }
        from = edge.characters.high + 1;
    }
    dfa_add_span(explorer, (interval){from, LAST_CHARACTER}, MAP_KEY(OUTSIDE));
    return !state.accepts;
}

const dfa *dfa_complement(builder *build, const dfa *self) {
    const dfa *original = self ? self : &ANYTHING;
    int32_t start = 0;
    return dfa_explore(build, MAP_KEY(start), visit_opposite, (void *)&original);
}

/* The sorted texts [first, end) share their first `offset` bytes. If there are none, every text has been left. */
typedef struct {
    size_t first, end, offset;
} branch;

typedef struct {
    builder *build;
    const str *texts;
} sorted_texts;

static int compare_texts(const void *left, const void *right) {
    const str *a = left, *b = right;
    int order = memcmp(a->ptr, b->ptr, MIN_OF(a->len, b->len));
    return order ? order : (a->len > b->len) - (a->len < b->len);
}

static bool visit_branch(void *context, dfa_explorer *explorer, str key) {
    static const branch LEFT = {0};
    const sorted_texts *all = context;
    branch at = *(const branch *)key.ptr;
    size_t index = at.first;
    build_spend(all->build, at.end - at.first);
    while (index < at.end && all->texts[index].len == at.offset) {
        index++;
    }
    bool accepts = index == at.first;
    int32_t from = 0;
    while (index < at.end) {
        branch target = {index, index, at.offset};
        int32_t character = utf8_next(all->texts[index], &target.offset);
        for (; index < at.end; target.end = ++index) {
            size_t offset = at.offset;
            if (utf8_next(all->texts[index], &offset) != character) {
                break;
            }
        }
        dfa_add_span(explorer, (interval){from, character - 1}, MAP_KEY(LEFT));
        dfa_add_edge(explorer, (interval){character, character}, MAP_KEY(target));
        from = character + 1;
    }
    dfa_add_span(explorer, (interval){from, LAST_CHARACTER}, MAP_KEY(LEFT));
    return accepts;
}

const dfa *dfa_excluding(builder *build, const str *texts, size_t count) {
    if (count == 0) {
        return NULL;
    }
    str *sorted = pooled(build, texts, count * sizeof *texts);
    qsort(sorted, count, sizeof *sorted, compare_texts);
    branch start = {0, count, 0};
    return dfa_explore(build, MAP_KEY(start), visit_branch, &(sorted_texts){build, sorted});
}

bool dfa_accepts(builder *build, const dfa *self, str text) {
    self = self ? self : &ANYTHING;
    const dfa_state *state = self->states;
    for (size_t offset = 0; offset < text.len;) {
        int32_t character = utf8_next(text, &offset);
        size_t edge = 0;
        while (edge < state->edge_count && state->edges[edge].characters.high < character) {
            edge++;
        }
        if (!build_spend(build, edge + 1) || edge == state->edge_count ||
            state->edges[edge].characters.low > character) {
            return false;
        }
        state = &self->states[state->edges[edge].target];
    }
    return state->accepts;
}

/* Every state can be reached. */
bool dfa_is_empty(builder *build, const dfa *self) {
    for (size_t i = 0; self && i < self->count && build_spend(build, 1); i++) {
        if (self->states[i].accepts) {
            return false;
        }
    }
    return self;
}

static bool holds_plain(interval span) {
    while (span.low <= span.high && !lexicon_is_plain(span.low)) {
        span.low++;
    }
    return span.low <= span.high && (span.low < FIRST_SURROGATE || span.high > LAST_SURROGATE);
}

/* Whether each plain character leads from the state to a `good` one, or to any if that is NULL. */
static bool takes_plain(builder *build, const dfa_state *state, const bool *good) {
    int32_t from = 0;
    for (size_t i = 0; i < state->edge_count && build_spend(build, 2); i++) {
        dfa_edge edge = state->edges[i];
        if (holds_plain((interval){from, edge.characters.low - 1}) ||
            (good && !good[edge.target] && holds_plain(edge.characters))) {
            return false;
        }
        from = edge.characters.high + 1;
    }
    return from > LAST_CHARACTER;
}

/* A chain of states would need a round for each. It is only a shortcut that is lost by stopping early. */
const bool *dfa_plain_states(builder *build, const dfa *self, bool goes_on) {
    enum { MAX_ROUNDS = 8 };
    bool *good = build_alloc(build, self->count, sizeof *good), any = false, changed = true;
    for (size_t number = 0; number < self->count && !any; number++) {
        any = takes_plain(build, &self->states[number], NULL);
    }
    for (size_t number = self->count; any && number-- > 0;) {
        const dfa_state *state = &self->states[number];
        good[number] = state->accepts;
        for (size_t i = 0; goes_on && !good[number] && i < state->edge_count; i++) {
            int32_t target = state->edges[i].target;
            good[number] = good[target] || self->states[target].accepts;
        }
    }
    for (int round = 0; any && changed && round < MAX_ROUNDS; round++) {
        changed = false;
        for (size_t number = self->count; number-- > 0;) {
            bool lost = good[number] && !takes_plain(build, &self->states[number], good);
            good[number] &= !lost;
            changed |= lost;
        }
    }
    return changed ? memset(good, 0, self->count * sizeof *good) : good;
}

/* One more than the least that any target of the state has in this column of the table. */
static int32_t best_step(builder *build, const dfa_state *state, const int32_t *column, size_t width) {
    int32_t best = UNBOUNDED;
    build_spend(build, state->edge_count + 1);
    for (size_t edge = 0; edge < state->edge_count; edge++) {
        best = MIN_OF(best, column[state->edges[edge].target * width]);
    }
    return best == UNBOUNDED ? best : best + 1;
}

/* Adds a row of remainders for each state, and returns where the first is. */
static int32_t add_remainders(builder *build, const dfa *self, int32_t least) {
    int32_vec *all = &build->program.remainders;
    size_t width = (size_t)least + 1, first = all->count;
    if (first + self->count * width > MAX_REMAINDERS) {
        build_fail(build, STATUS_LIMIT, "it is too complex: its patterns are too large for their 'minLength'");
        return -1;
    }
    VEC_RESERVE(all, self->count * width);
    all->count += self->count * width;
    int32_t *table = all->items + first;
    for (size_t state = 0; state < self->count; state++) {
        table[state * width + least] = self->states[state].accepts ? 0 : UNBOUNDED;
    }
    /* States were found breadth first, so going backwards settles nearly all in one round. */
    for (bool changed = true; changed && !build->error;) {
        changed = false;
        for (size_t state = self->count; state-- > 0;) {
            int32_t *own = &table[state * width + least];
            int32_t step = best_step(build, &self->states[state], table + least, width);
            changed |= step < *own;
            *own = MIN_OF(*own, step);
        }
    }
    for (int32_t count = least - 1; count >= 0 && !build->error; count--) {
        for (size_t state = 0; state < self->count; state++) {
            table[state * width + count] = best_step(build, &self->states[state], table + count + 1, width);
        }
    }
    return (int32_t)first;
}

typedef struct {
    builder *build;
    interval length;
    dfa_spelling spelling;
    const int32_t *labels; /* [states] */
    const bool *repeats;   /* [states], or NULL for numbers */
    int32_t first_row;     /* or -1 */
    interval_vec ranges;
} emission;

static int compare_targets(const void *left, const void *right) {
    const dfa_edge *a = left, *b = right;
    return a->target != b->target ? a->target - b->target : a->characters.low - b->characters.low;
}

const dfa_edge *dfa_edges_by_target(builder *build, const dfa_state *state) {
    dfa_edge *edges = pooled(build, state->edges, state->edge_count * sizeof *edges);
    qsort(edges, state->edge_count, sizeof *edges, compare_targets);
    return edges;
}

/* Reads one of self->ranges. */
static int32_t emit_step(emission *self, int32_t source, int32_t target) {
    builder *build = self->build;
    int32_t start = NOWHERE;
    if (self->repeats) {
        start = build_character(build, self->ranges.items, self->ranges.count, self->labels[target]);
        build->program.nodes.items[start].repeats = self->repeats[source];
        build->program.nodes.items[start].is_raw = self->spelling == SPELT_RAW;
        build->program.nodes.items[start].limit = self->length.high;
    } else {
        VEC_EACH (range, &self->ranges) {
            int32_t bytes = build_bytes(build, (uint8_t)range->low, (uint8_t)range->high, self->labels[target]);
            start = build_fork(build, start, bytes);
        }
    }
    int32_t row = self->first_row < 0 ? -1 : self->first_row + target * (self->length.low + 1);
    return build_count(build, self->length, row, start);
}

static int32_t emit_edges(emission *self, const dfa_state *state, int32_t number) {
    const dfa_edge *edges = dfa_edges_by_target(self->build, state);
    int32_t start = NOWHERE;
    for (size_t i = 0; i < state->edge_count; i++) {
        VEC_PUSH(&self->ranges, edges[i].characters);
        if (i + 1 == state->edge_count || edges[i + 1].target != edges[i].target) {
            start = build_fork(self->build, start, emit_step(self, number, edges[i].target));
            self->ranges.count = 0;
        }
    }
    return start;
}

int32_t dfa_emit(builder *build, const dfa *self, interval length, dfa_spelling spelling, int32_t next) {
    emission job = {.build = build, .length = length, .spelling = spelling, .first_row = -1};
    if (self && (length.low > 0 || length.high != UNBOUNDED)) {
        job.first_row = add_remainders(build, self, length.low);
    }
    int32_t shortest = job.first_row < 0 ? length.low : build->program.remainders.items[job.first_row];
    if (build->error || shortest == UNBOUNDED || shortest > length.high) {
        return NOWHERE;
    }
    self = self ? self : &ANYTHING;
    int32_t *labels = build_alloc(build, self->count, sizeof *labels);
    for (size_t state = 0; state < self->count; state++) {
        labels[state] = build_label(build);
    }
    job.labels = labels;
    job.repeats = spelling == SPELT_IN_ASCII ? NULL : dfa_plain_states(build, self, length.high == UNBOUNDED);
    int32_t leave = build_at_least(build, length.low, next);
    for (int32_t number = 0; (size_t)number < self->count && !build->error; number++) {
        const dfa_state *state = &self->states[number];
        int32_t onward = emit_edges(&job, state, number);
        build_link(build, labels[number], build_fork(build, onward, state->accepts ? leave : NOWHERE));
    }
    VEC_FREE(&job.ranges);
    return labels[0];
}
