#include "lib/text/grammar/builder.h"

enum {
    MAX_SPENT = 80 << 20,
    MAX_BRIEFLY_SPENT = MAX_SPENT / 64,
    MAX_NODES = 1 << 18,
    NODE_COST = 24,
    LOOKUP_COST = 16,
    ENTRY_COST = 96,
};

void build_fail(builder *self, status_code code, const char *format, ...) {
    if (self->error) {
        return;
    }
    strbuf message = {0};
    va_list arguments;
    va_start(arguments, format);
    strbuf_vprintf(&message, format, arguments);
    va_end(arguments);
    self->error = status_fail(code, "%s", message.ptr);
    strbuf_free(&message);
}

bool build_spend(builder *self, size_t units) {
    self->spent += (int64_t)units;
    if (self->spent > (self->is_brief ? MAX_BRIEFLY_SPENT : MAX_SPENT)) {
        self->ran_out |= self->is_brief && !self->error;
        build_fail(self, STATUS_LIMIT, "it is too complex to compile");
    }
    return !self->error;
}

bool build_recover(builder *self) {
    status_free(self->error);
    self->error = STATUS_OK;
    return build_spend(self, 0);
}

void *build_alloc(builder *self, size_t count, size_t size) {
    build_spend(self, count * size + LOOKUP_COST);
    return arena_alloc(&self->pool, count, size);
}

int32_t build_node(builder *self, grammar_node node) {
    if (self->program.nodes.count == MAX_NODES) {
        build_fail(self, STATUS_LIMIT, "it is too large: it compiles to more than %d nodes", MAX_NODES);
    }
    if (!build_spend(self, NODE_COST)) {
        return NOWHERE;
    }
    VEC_PUSH(&self->program.nodes, node);
    return (int32_t)self->program.nodes.count - 1;
}

static int32_t lead_to(builder *self, int32_t next, grammar_node node) {
    node.next = next;
    return next == NOWHERE ? NOWHERE : build_node(self, node);
}

int32_t build_label(builder *self) {
    return build_node(self, (grammar_node){.kind = NODE_FORK});
}

void build_link(builder *self, int32_t label, int32_t next) {
    if (label != NOWHERE) {
        self->program.nodes.items[label].next = next;
    }
}

int32_t build_fork(builder *self, int32_t one, int32_t other) {
    if (one == NOWHERE || other == NOWHERE || one == other) {
        return MAX_OF(one, other);
    }
    return build_node(self, (grammar_node){.kind = NODE_FORK, .next = one, .first = other});
}

int32_t build_bytes(builder *self, uint8_t first, uint8_t last, int32_t next) {
    return lead_to(self, next, (grammar_node){.kind = NODE_BYTES, .first = first, .last = last});
}

int32_t build_text(builder *self, str text, int32_t next) {
    for (size_t i = text.len; i-- > 0 && next != NOWHERE;) {
        next = build_bytes(self, (uint8_t)text.ptr[i], (uint8_t)text.ptr[i], next);
    }
    return next;
}

int32_t build_character(builder *self, const interval *ranges, size_t count, int32_t next) {
    if (count == 0 || !build_spend(self, count * sizeof *ranges * 4)) {
        return NOWHERE;
    }
    int32_t first = (int32_t)self->program.ranges.count;
    VEC_APPEND(&self->program.ranges, ranges, count);
    return lead_to(self, next,
                   (grammar_node){.kind = NODE_CHARACTER, .first = first, .last = first + (int32_t)count - 1});
}

int32_t build_token(builder *self, int64_t id, int32_t next) {
    if (id < 0 || id > INT32_MAX || self->error) {
        return NOWHERE;
    }
    VEC_PUSH(&self->program.named_tokens, (int32_t)id);
    return build_node(self, (grammar_node){.kind = NODE_TOKEN, .next = next, .first = (int32_t)id});
}

int32_t build_call(builder *self, int32_t entry, int32_t next) {
    return entry == NOWHERE ? NOWHERE : lead_to(self, next, (grammar_node){.kind = NODE_CALL, .first = entry});
}

int32_t build_count(builder *self, interval bounds, int32_t row, int32_t next) {
    if (self->error || (bounds.low <= 0 && bounds.high == UNBOUNDED)) {
        return next;
    }
    bounds.low = MAX_OF(bounds.low, 0);
    interval_vec *all = &self->program.bounds;
    if (all->count == 0 || all->items[all->count - 1].low != bounds.low ||
        all->items[all->count - 1].high != bounds.high) {
        VEC_PUSH(all, bounds);
    }
    return lead_to(self, next, (grammar_node){.kind = NODE_COUNT, .first = (int32_t)all->count - 1, .row = row});
}

int32_t build_at_least(builder *self, int32_t count, int32_t next) {
    return count <= 0 ? next : lead_to(self, next, (grammar_node){.kind = NODE_AT_LEAST, .first = count});
}

int32_t build_mark(builder *self, node_kind kind, size_t mark, int32_t next) {
    return lead_to(self, next, (grammar_node){.kind = kind, .first = (int32_t)mark});
}

int32_t build_needs(builder *self, int32_t needed, int32_t next) {
    return needed == NOWHERE ? NOWHERE : lead_to(self, next, (grammar_node){.kind = NODE_NEEDS, .first = needed});
}

/* Node n has the edges 2n and 2n + 1, and each node a list of the edges that lead to it. */
void build_prune(builder *self) {
    grammar_node *nodes = self->program.nodes.items;
    size_t count = self->program.nodes.count;
    int32_t *first_edge = mem_alloc(count, sizeof *first_edge), *next_edge = mem_alloc(2 * count, sizeof *next_edge);
    int8_t *missing = mem_alloc(count, sizeof *missing); /* how many of its targets have yet to prove alive */
    int32_vec alive = {0};
    missing[NOWHERE] = 1;
    for (int32_t index = 1; (size_t)index < count; index++) {
        node_kind kind = nodes[index].kind;
        if (kind == NODE_END || kind == NODE_RETURN) {
            VEC_PUSH(&alive, index);
            continue;
        }
        bool needs_both = kind == NODE_CALL || kind == NODE_NEEDS;
        missing[index] = needs_both ? 2 : 1;
        for (int32_t side = 0; side < (kind == NODE_FORK || needs_both ? 2 : 1); side++) {
            int32_t target = side ? nodes[index].first : nodes[index].next, edge = 2 * index + side;
            next_edge[edge] = first_edge[target];
            first_edge[target] = edge;
        }
    }
    while (alive.count > 0) {
        for (int32_t edge = first_edge[alive.items[--alive.count]]; edge; edge = next_edge[edge]) {
            if (--missing[edge / 2] == 0) {
                VEC_PUSH(&alive, edge / 2);
            }
        }
    }
    for (size_t index = 0; index < count; index++) {
        nodes[index].kind = missing[index] > 0 ? NODE_DEAD : nodes[index].kind;
    }
    VEC_FREE(&alive);
    free(missing);
    free(next_edge);
    free(first_edge);
}

int32_t memo_get(builder *self, const map *table, str key) {
    build_spend(self, LOOKUP_COST + key.len / 4);
    const int32_t *found = map_get(table, key);
    return found ? *found : -1;
}

void memo_put(builder *self, map *table, str key, int32_t value) {
    build_spend(self, ENTRY_COST + key.len);
    int32_t *held = build_alloc(self, 1, sizeof *held);
    *held = value;
    map_put(table, key, held);
}
