#include "lib/text/grammar/states.h"

#include <string.h>

#include "lib/base/mem.h"

enum { STEP_EFFORT = 16, READING_EFFORT = 2, VISIT_EFFORT = 12, NEW_STATE_EFFORT = 128, STATE_OVERHEAD_BYTES = 160 };
enum { MARKS_PER_READING = 31, FEW_READINGS = 8 };

static int compare_readings(const void *left, const void *right) {
    const reading *a = left, *b = right;
    if (a->node != b->node || a->count != b->count) {
        return a->node != b->node ? a->node - b->node : a->count - b->count;
    }
    if (a->marks != b->marks) {
        return a->marks - b->marks;
    }
    return a->callers != b->callers ? a->callers - b->callers : (a->spelt > b->spelt) - (a->spelt < b->spelt);
}

static str key_of(const reading *readings, size_t count) {
    return (str){(const char *)readings, count * sizeof *readings};
}

static void enter(state_table *self, state *added) {
    added->number = (int32_t)self->all.count;
    VEC_PUSH(&self->all, added);
    if (added->count > 0) {
        map_put(&self->by_readings, key_of(added->readings, added->count), added);
    }
    self->bytes += STATE_OVERHEAD_BYTES + 2 * sizeof(reading) * added->count;
}

/* Nearly every set has only a few readings, for which a call to qsort costs more than the sorting. */
static void sort_readings(reading *items, size_t count) {
    if (count > FEW_READINGS) {
        qsort(items, count, sizeof *items, compare_readings);
        return;
    }
    for (size_t i = 1; i < count; i++) {
        reading moved = items[i];
        size_t at = i;
        for (; at > 0 && compare_readings(&items[at - 1], &moved) > 0; at--) {
            items[at] = items[at - 1];
        }
        items[at] = moved;
    }
}

static int32_t number_of(state_table *self, reading_vec *set) {
    if (set->count == 0) {
        return STATE_DEAD;
    }
    sort_readings(set->items, set->count);
    size_t count = 1;
    for (size_t i = 1; i < set->count; i++) {
        set->items[count] = set->items[i];
        count += compare_readings(&set->items[count - 1], &set->items[i]) != 0;
    }
    state *found = map_get(&self->by_readings, key_of(set->items, count));
    if (!found && self->bytes < self->max_bytes) {
        found = mem_alloc(1, sizeof *found + count * sizeof(reading));
        found->count = (int32_t)count;
        memcpy(found->readings, set->items, count * sizeof(reading));
        enter(self, found);
        self->effort -= NEW_STATE_EFFORT;
    }
    return found ? found->number : STATE_UNKNOWN;
}

void states_init(state_table *self, const grammar_program *program, size_t max_bytes) {
    *self = (state_table){
        .program = program, .max_bytes = max_bytes, .last_visit = mem_alloc(program->nodes.count, sizeof(int32_t))};
    for (int32_t number = 0; number <= STATE_DEAD; number++) {
        enter(self, mem_alloc(1, sizeof(state)));
    }
}

static void forget_findings(state *self) {
    free(self->next);
    free(self->mask);
    self->next = NULL;
    self->mask = NULL;
}

static void free_scratch(state_table *self) {
    VEC_FREE(&self->pending);
    VEC_FREE(&self->waiting);
    VEC_FREE(&self->calls);
    VEC_FREE(&self->callers);
    VEC_FREE(&self->marks);
    VEC_FREE(&self->visits);
}

void states_free(state_table *self) {
    VEC_EACH (item, &self->all) {
        forget_findings(*item);
        free(*item);
    }
    VEC_FREE(&self->all);
    map_free(&self->by_readings);
    free_scratch(self);
    free(self->last_visit);
}

static bool is_first_visit(state_table *self, reading at) {
    int32_t *last = &self->last_visit[at.node];
    for (int32_t index = *last; index > 0; index = self->visits.items[index - 1].earlier) {
        self->effort--;
        if (compare_readings(&self->visits.items[index - 1].at, &at) == 0) {
            return false;
        }
    }
    VEC_PUSH(&self->visits, (visit){at, *last});
    *last = (int32_t)self->visits.count;
    return true;
}

static void go_to(state_table *self, reading at, int32_t node) {
    VEC_PUSH(&self->pending, (reading){node, at.count, at.callers, at.marks, SPELLING_START});
}

static void count_one(state_table *self, reading at, const grammar_node *node) {
    const grammar_program *program = self->program;
    interval bounds = program->bounds.items[node->first];
    int64_t count = at.count + 1, capped = MIN_OF(count, bounds.low);
    int32_t remainder = node->row < 0 ? 0 : program->remainders.items[node->row + capped];
    if (remainder != UNBOUNDED && count + remainder <= bounds.high) {
        /* Without a most, all counts from the least on are alike. */
        at.count = (int32_t)(bounds.high == UNBOUNDED ? capped : count);
        go_to(self, at, node->next);
    }
}

static bool is_marked(const state_table *self, reading at, int32_t mark) {
    const state *marks = self->all.items[at.marks];
    int32_t word = mark / MARKS_PER_READING;
    return word < marks->count && marks->readings[word].count >> mark % MARKS_PER_READING & 1;
}

static int32_t with_mark(state_table *self, reading at, int32_t mark) {
    const state *marks = self->all.items[at.marks];
    int32_t word = mark / MARKS_PER_READING;
    self->marks.count = 0;
    for (int32_t i = 0; i < marks->count || i <= word; i++) {
        VEC_PUSH(&self->marks, i < marks->count ? marks->readings[i] : (reading){.node = i});
    }
    self->marks.items[word].count |= 1 << mark % MARKS_PER_READING;
    self->effort -= (int64_t)self->marks.count * VISIT_EFFORT;
    return number_of(self, &self->marks);
}

static bool passes(const state_table *self, reading at, const grammar_node *node) {
    if (node->kind == NODE_MARKED || node->kind == NODE_UNMARKED) {
        return is_marked(self, at, node->first) == (node->kind == NODE_MARKED);
    }
    return node->kind == NODE_NEEDS || (node->kind == NODE_AT_LEAST && at.count >= node->first);
}

/* False if the memory runs out. */
static bool follow(state_table *self, reading at) {
    const grammar_node *node = &self->program->nodes.items[at.node];
    if (node->kind == NODE_FORK) {
        go_to(self, at, node->next);
        go_to(self, at, node->first);
    } else if (node->kind > NODE_DEAD && node->kind <= NODE_END) {
        VEC_PUSH(&self->waiting, at);
    } else if (node->kind == NODE_CALL) {
        VEC_PUSH(&self->calls, at);
    } else if (node->kind == NODE_RETURN) {
        const state *callers = self->all.items[at.callers];
        VEC_APPEND(&self->pending, callers->readings, callers->count);
    } else if (node->kind == NODE_COUNT) {
        count_one(self, at, node);
    } else if (node->kind == NODE_MARK) {
        at.marks = with_mark(self, at, node->first);
        go_to(self, at, node->next);
        return at.marks != STATE_UNKNOWN;
    } else if (passes(self, at, node)) {
        go_to(self, at, node->next);
    }
    return true;
}

static bool follow_pending(state_table *self) {
    while (self->pending.count > 0) {
        if ((self->effort -= VISIT_EFFORT) < 0 || self->visits.count * sizeof(visit) > self->max_bytes) {
            return false;
        }
        reading at = self->pending.items[--self->pending.count];
        if (is_first_visit(self, at) && !follow(self, at)) {
            return false;
        }
    }
    return true;
}

static int compare_rules(const void *left, const void *right, void *nodes) {
    const grammar_node *all = nodes;
    return all[((const reading *)left)->node].first - all[((const reading *)right)->node].first;
}

/* The calls of one rule share its readings. */
static bool enter_rules(state_table *self) {
    grammar_node *nodes = self->program->nodes.items;
    reading_vec *calls = &self->calls;
    if (calls->count > 1) {
        qsort_r(calls->items, calls->count, sizeof *calls->items, compare_rules, nodes);
    }
    self->callers.count = 0;
    for (size_t i = 0; i < calls->count; i++) {
        reading at = calls->items[i];
        const grammar_node *call = &nodes[at.node];
        at.node = call->next;
        VEC_PUSH(&self->callers, at);
        if (i + 1 == calls->count || nodes[calls->items[i + 1].node].first != call->first) {
            int32_t callers = number_of(self, &self->callers);
            if (callers == STATE_UNKNOWN) {
                return false;
            }
            go_to(self, (reading){.callers = callers}, call->first);
            self->callers.count = 0;
        }
    }
    calls->count = 0;
    return true;
}

/* The state of the `waiting` readings, and of those that the `pending` ones lead to without reading. */
static int32_t settle(state_table *self) {
    bool done = follow_pending(self);
    while (done && self->calls.count > 0) {
        done = enter_rules(self) && follow_pending(self);
    }
    int32_t number = done ? number_of(self, &self->waiting) : STATE_UNKNOWN;
    VEC_EACH (seen, &self->visits) {
        self->last_visit[seen->at.node] = 0;
    }
    self->visits.count = self->pending.count = self->waiting.count = self->calls.count = 0;
    return number;
}

int32_t states_start(state_table *self) {
    go_to(self, (reading){.callers = STATE_DEAD}, self->program->start);
    return settle(self);
}

static void read_byte(state_table *self, reading at, uint8_t byte) {
    const grammar_node *node = &self->program->nodes.items[at.node];
    if (node->kind == NODE_BYTES && byte >= node->first && byte <= node->last) {
        go_to(self, at, node->next);
    } else if (node->kind == NODE_CHARACTER) {
        const interval *set = self->program->ranges.items + node->first;
        at.spelt = spelling_next(at.spelt, byte, node->is_raw, set, node->last - node->first + 1);
        if (at.spelt == SPELLING_DONE) {
            go_to(self, at, node->next);
        } else if (at.spelt != SPELLING_WRONG) {
            VEC_PUSH(&self->waiting, at);
        }
    }
}

/* Most states take few bytes, and the others are ruled out here at once. */
static void add_table(state_table *self, state *from) {
    bool possible[STATE_BYTES] = {0};
    for (int32_t i = 0; i < from->count; i++) {
        const grammar_node *node = &self->program->nodes.items[from->readings[i].node];
        if (node->kind == NODE_BYTES) {
            memset(possible + node->first, true, node->last - node->first + 1);
        } else if (node->kind == NODE_CHARACTER) {
            int least = node->is_raw ? 0 : ' ';
            memset(possible + least, true, STATE_BYTES - least);
        }
    }
    from->next = mem_alloc(STATE_BYTES, sizeof *from->next);
    for (int byte = 0; byte < STATE_BYTES; byte++) {
        from->next[byte] = possible[byte] ? STATE_UNKNOWN : STATE_DEAD;
    }
    self->bytes += STATE_BYTES * sizeof *from->next;
    self->effort -= NEW_STATE_EFFORT;
}

int32_t states_find_next(state_table *self, int32_t from, uint8_t byte) {
    state *source = self->all.items[from];
    if ((self->effort -= STEP_EFFORT + (int64_t)source->count * READING_EFFORT) < 0) {
        return STATE_UNKNOWN;
    }
    if (!source->next) {
        add_table(self, source);
    }
    for (int32_t i = 0; i < source->count; i++) {
        read_byte(self, source->readings[i], byte);
    }
    return source->next[byte] = settle(self);
}

/* The state of the free text in `source` that lets the token pass. */
static int32_t keep_free_text(state_table *self, const state *source, int32_t token) {
    for (int32_t i = 0; i < source->count; i++) {
        const grammar_node *node = &self->program->nodes.items[source->readings[i].node];
        bool takes = node->kind == NODE_FREE;
        for (int32_t range = node->first; takes && range <= node->last; range++) {
            takes = self->program->ranges.items[range].low != token;
            self->effort--;
        }
        if (takes) {
            go_to(self, source->readings[i], node->next);
        }
    }
    return settle(self);
}

/* Free text reads a named token as its text, which could be a part of a marker. A special token leaves it where it was,
 * so a marker cannot be written around one either. */
int32_t states_after_token(state_table *self, int32_t from, int32_t token, str text) {
    const state *source = self->all.items[from];
    if ((self->effort -= STEP_EFFORT + (int64_t)source->count * READING_EFFORT) < 0) {
        return STATE_UNKNOWN;
    }
    int32_t as_text = keep_free_text(self, source, token);
    for (size_t i = 0; i < text.len && as_text > STATE_DEAD; i++) {
        as_text = states_next(self, as_text, (uint8_t)text.ptr[i]);
    }
    if (as_text == STATE_UNKNOWN) {
        return STATE_UNKNOWN;
    }
    VEC_APPEND(&self->waiting, self->all.items[as_text]->readings, self->all.items[as_text]->count);
    for (int32_t i = 0; i < source->count; i++) {
        const grammar_node *node = &self->program->nodes.items[source->readings[i].node];
        if (node->kind == NODE_TOKEN && (node->first == token || node->first == OTHER_TOKENS)) {
            go_to(self, source->readings[i], node->next);
        }
    }
    return settle(self);
}

/* The new numbers keep the order of the old, so readings stay sorted. */
void states_compact(state_table *self, int32_vec *kept) {
    size_t count = self->all.count;
    int32_t *numbers = mem_alloc(count, sizeof *numbers);
    bool *needed = mem_alloc(count, sizeof *needed);
    needed[STATE_UNKNOWN] = needed[STATE_DEAD] = true;
    VEC_EACH (number, kept) {
        needed[*number] = true;
    }
    for (size_t old = count; old-- > 0;) {
        for (int32_t i = 0; needed[old] && i < self->all.items[old]->count; i++) {
            needed[self->all.items[old]->readings[i].callers] = true;
            needed[self->all.items[old]->readings[i].marks] = true;
        }
    }
    map_free(&self->by_readings);
    self->all.count = self->bytes = 0;
    for (size_t old = 0; old < count; old++) {
        state *item = self->all.items[old];
        forget_findings(item);
        if (!needed[old]) {
            free(item);
            continue;
        }
        for (int32_t i = 0; i < item->count; i++) {
            item->readings[i].callers = numbers[item->readings[i].callers];
            item->readings[i].marks = numbers[item->readings[i].marks];
        }
        enter(self, item);
        numbers[old] = item->number;
    }
    VEC_EACH (number, kept) {
        *number = numbers[*number];
    }
    free_scratch(self);
    free(needed);
    free(numbers);
}
