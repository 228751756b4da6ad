/* Thompson's construction, then the subset construction. */
#include "lib/text/grammar/regex.h"

#include "lib/text/grammar/charset.h"
#include "lib/text/grammar/regex_parse.h"

enum { MATCHED = 0, PLACE_COST = 64, VISIT_COST = 4, CUT_COST = 24, SORT_COST = 12 };

/* A place in the pattern: a set or an anchor, or without one a fork. */
typedef struct {
    const regex *test;
    int32_t next, other;
    uint32_t seen; /* in which closure */
} place;

typedef struct {
    builder *build;
    VEC(place) places;
    int32_t start;
    uint32_t closures;
    int32_vec pending, reached, cuts;
} machine;

static const interval ALL[] = {{0, FIRST_SURROGATE - 1}, {LAST_SURROGATE + 1, LAST_CHARACTER}};
static const regex ANY_CHARACTER = {.kind = REGEX_SET, .ranges = ALL, .range_count = COUNT_OF(ALL)};

static int32_t add_place(machine *self, const regex *test, int32_t next, int32_t other) {
    build_spend(self->build, PLACE_COST);
    VEC_PUSH(&self->places, (place){test, next, other, 0});
    return (int32_t)self->places.count - 1;
}

static int32_t add_tree(machine *self, const regex *tree, int32_t next);
static int32_t add_lookahead(machine *self, const regex *tree, int32_t next);

static int32_t add_repeat(machine *self, const regex *part, interval times, int32_t next) {
    int32_t start = next;
    if (times.high == UNBOUNDED) {
        start = add_place(self, NULL, next, next);
        int32_t again = add_tree(self, part, start);
        self->places.items[start].other = again;
    } else {
        for (int32_t i = times.low; i < times.high && !self->build->error; i++) {
            start = add_place(self, NULL, add_tree(self, part, start), next);
        }
    }
    for (int32_t i = 0; i < times.low && !self->build->error; i++) {
        start = add_tree(self, part, start);
    }
    return start;
}

static int32_t add_tree(machine *self, const regex *tree, int32_t next) {
    if (!build_spend(self->build, VISIT_COST)) {
        return next;
    }
    if (tree->kind == REGEX_REPEAT) {
        return add_repeat(self, tree->last_part, tree->times, next);
    }
    if (tree->kind == REGEX_AHEAD || tree->kind == REGEX_NOT_AHEAD) {
        return add_lookahead(self, tree, next);
    }
    if (tree->kind != REGEX_SEQUENCE && tree->kind != REGEX_CHOICE) {
        return add_place(self, tree, next, next);
    }
    int32_t start = next;
    for (const regex *part = tree->last_part; part && !self->build->error; part = part->previous) {
        bool forks = tree->kind == REGEX_CHOICE && part != tree->last_part;
        start = forks ? add_place(self, NULL, add_tree(self, part, next), start) : add_tree(self, part, start);
    }
    return start;
}

static int compare_numbers(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static void sort_numbers(builder *build, int32_vec *numbers) {
    if (numbers->count > 1 && build_spend(build, numbers->count * SORT_COST)) {
        qsort(numbers->items, numbers->count, sizeof *numbers->items, compare_numbers);
    }
}

/* Follows `pending` without reading, to the places that wait for a character or for the end: into `reached`, sorted. If
 * the pattern has matched, that is MATCHED alone, and the result is true. */
static bool close_over(machine *self, bool at_start, bool at_end) {
    self->closures++;
    self->reached.count = 0;
    while (self->pending.count > 0) {
        int32_t index = self->pending.items[--self->pending.count];
        place *at = &self->places.items[index];
        build_spend(self->build, VISIT_COST);
        if (index == MATCHED) {
            self->pending.count = self->reached.count = 0;
            VEC_PUSH(&self->reached, MATCHED);
            return true;
        }
        if (at->seen == self->closures) {
            continue;
        }
        at->seen = self->closures;
        if (!at->test || (at->test->kind == REGEX_START && at_start) || (at->test->kind == REGEX_END && at_end)) {
            VEC_PUSH(&self->pending, at->next);
            VEC_PUSH(&self->pending, at->other);
        } else if (at->test->kind != REGEX_START) {
            VEC_PUSH(&self->reached, index);
        }
    }
    sort_numbers(self->build, &self->reached);
    return false;
}

static bool holds(const regex *set, int32_t character) {
    size_t low = 0, high = set->range_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (set->ranges[middle].high < character) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < set->range_count && set->ranges[low].low <= character;
}

static void add_cuts(machine *self, const regex *set) {
    for (size_t i = 0; i < set->range_count && build_spend(self->build, CUT_COST); i++) {
        VEC_PUSH(&self->cuts, set->ranges[i].low);
        VEC_PUSH(&self->cuts, set->ranges[i].high + 1);
    }
}

/* All of `characters` are alike to these places. A match may also begin after any character. */
static void add_edge(machine *self, dfa_explorer *explorer, const int32_t *places, size_t count, interval characters) {
    VEC_PUSH(&self->pending, self->start);
    build_spend(self->build, count * VISIT_COST);
    for (size_t i = 0; i < count; i++) {
        const place *at = &self->places.items[places[i]];
        if (holds(at->test, characters.low)) {
            VEC_PUSH(&self->pending, at->next);
        }
    }
    close_over(self, false, false);
    if (self->reached.count > 0) {
        dfa_add_edge(explorer, characters, (str){(char *)self->reached.items, self->reached.count * sizeof(int32_t)});
    }
}

/* A state's key is its places. That of the start is empty, since anchors make it unlike any other. */
static bool visit_places(void *context, dfa_explorer *explorer, str key) {
    machine *self = context;
    int32_vec own = {0};
    if (key.len == 0) {
        VEC_PUSH(&self->pending, self->start);
        close_over(self, true, false);
        VEC_APPEND(&own, self->reached.items, self->reached.count);
    } else {
        VEC_APPEND(&own, (const int32_t *)key.ptr, key.len / sizeof(int32_t));
    }
    self->cuts.count = 0;
    add_cuts(self, &ANY_CHARACTER);
    const regex *previous = NULL;
    VEC_EACH (index, &own) {
        if (self->places.items[*index].test != previous) {
            add_cuts(self, previous = self->places.items[*index].test);
        }
    }
    sort_numbers(self->build, &self->cuts);
    for (size_t i = 1; i < self->cuts.count && !self->build->error; i++) {
        interval characters = {self->cuts.items[i - 1], self->cuts.items[i] - 1};
        if (characters.low <= characters.high && characters.low != FIRST_SURROGATE) {
            add_edge(self, explorer, own.items, own.count, characters);
        }
    }
    VEC_APPEND(&self->pending, own.items, own.count);
    VEC_FREE(&own);
    return close_over(self, key.len == 0, true);
}

/* The texts whose start the pattern matches from this place on. */
static const dfa *automaton_from(machine *self, int32_t first) {
    static const regex START = {.kind = REGEX_START};
    self->start = add_place(self, &START, first, first);
    return dfa_explore(self->build, STR(""), visit_places, self);
}

/* Places that match if the automaton accepts all the rest of the text. */
static int32_t add_automaton(machine *self, const dfa *rest) {
    static const regex END = {.kind = REGEX_END};
    int32_t first = (int32_t)self->places.count;
    for (int32_t own = first; own < first + (int32_t)rest->count; own++) {
        add_place(self, NULL, own, own);
    }
    for (size_t number = 0; number < rest->count && !self->build->error; number++) {
        const dfa_state *state = &rest->states[number];
        int32_t own = first + (int32_t)number, start = state->accepts ? add_place(self, &END, MATCHED, MATCHED) : own;
        const dfa_edge *edges = dfa_edges_by_target(self->build, state);
        interval *ranges = build_alloc(self->build, state->edge_count, sizeof *ranges);
        for (size_t begin = 0, end = 0; begin < state->edge_count; begin = end) {
            for (; end < state->edge_count && edges[end].target == edges[begin].target; end++) {
                ranges[end] = edges[end].characters;
            }
            regex *set = build_alloc(self->build, 1, sizeof *set);
            *set = (regex){.kind = REGEX_SET, .ranges = ranges + begin, .range_count = end - begin};
            int32_t target = first + edges[begin].target;
            start = add_place(self, NULL, add_place(self, set, target, target), start);
        }
        self->places.items[own].next = start;
    }
    return first;
}

/* Places are added backwards, so all that follows the lookahead is known, and the rest of a text must satisfy both. */
static int32_t add_lookahead(machine *self, const regex *tree, int32_t next) {
    builder *build = self->build;
    const dfa *own = automaton_from(self, add_tree(self, tree->last_part, MATCHED));
    own = tree->kind == REGEX_NOT_AHEAD ? dfa_complement(build, own) : own;
    const dfa *both = dfa_intersect(build, own, automaton_from(self, next));
    return both && !build->error ? add_automaton(self, both) : next;
}

static const dfa *compile_tree(builder *build, const regex *tree) {
    machine self = {.build = build};
    add_place(&self, &ANY_CHARACTER, MATCHED, MATCHED);
    self.start = add_tree(&self, tree, MATCHED);
    const dfa *found = dfa_explore(build, STR(""), visit_places, &self);
    VEC_FREE(&self.cuts);
    VEC_FREE(&self.reached);
    VEC_FREE(&self.pending);
    VEC_FREE(&self.places);
    return found;
}

static const dfa *compile_parsed(builder *build, parsed_pattern parsed) {
    const dfa *all = compile_tree(build, parsed.tree);
    for (const lookahead *ahead = parsed.last_lookahead; ahead && !build->error; ahead = ahead->previous) {
        const dfa *own = compile_tree(build, ahead->tree);
        all = dfa_intersect(build, all, ahead->negative ? dfa_complement(build, own) : own);
    }
    return build->error ? NULL : all;
}

const dfa *regex_compile(builder *build, str pattern) {
    return compile_parsed(build, regex_parse(build, pattern));
}

const dfa *regex_compile_whole(builder *build, str pattern) {
    parsed_pattern parsed = regex_parse(build, pattern);
    regex start = {.kind = REGEX_START};
    regex inner = {.kind = REGEX_SEQUENCE, .last_part = parsed.tree, .previous = &start};
    regex end = {.kind = REGEX_END, .previous = &inner};
    regex whole = {.kind = REGEX_SEQUENCE, .last_part = &end};
    return compile_parsed(build, (parsed_pattern){&whole, parsed.last_lookahead});
}
