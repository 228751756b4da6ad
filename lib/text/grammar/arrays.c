/* Arrays. */
#include "lib/text/grammar/values.h"

static int32_t array_item(value_compiler *self, const clause_list *clauses, size_t index, int32_t next) {
    schema_vec schemas = clauses_item_schemas(self->build, clauses, index);
    int32_t start = values_call(self, &schemas, 0, next);
    VEC_FREE(&schemas);
    return start;
}

static const json *unique_items(const clause_list *clauses) {
    CLAUSE_EACH(item, clauses) {
        if (item->first->values[KEYWORD_UNIQUE_ITEMS]) {
            return item->first->values[KEYWORD_UNIQUE_ITEMS];
        }
    }
    return NULL;
}

/* False if the values are not few enough to list. */
static bool list_values(json *out, const clause_list *clauses) {
    static const json CONSTANTS[] = {{.type = JSON_NULL}, {.type = JSON_BOOL, .boolean = true}, {.type = JSON_BOOL}};
    *out = (json){.type = JSON_ARRAY, .items = CONSTANTS, .count = COUNT_OF(CONSTANTS)};
    return clauses_listing(out, clauses) || !(clauses_types(clauses) & ~(unsigned)(TYPE_NULL | TYPE_BOOLEAN));
}

/* Each value has a mark, and may be written while that is not set. The test comes before the comma, so that none can
 * be written once the values are used up. */
static int32_t distinct_items(value_compiler *self, const alternative_vec *items, interval bounds, int32_t close) {
    builder *build = self->build;
    VEC(json) seen = {0};
    int32_t after = build_label(build), first = NOWHERE, later = NOWHERE;
    VEC_EACH (clauses, items) {
        json listing;
        list_values(&listing, *clauses);
        for (size_t i = 0; i < listing.count && !build->error; i++) {
            const json *value = &listing.items[i];
            if (!values_admit(self, *clauses, value) ||
                values_listed_in(build, &(json){.items = seen.items, .count = seen.count}, value)) {
                continue;
            }
            int32_t item = values_literal(self, *clauses, value, build_mark(build, NODE_MARK, seen.count, after));
            first = build_fork(build, first, item);
            later = build_fork(build, later, build_mark(build, NODE_UNMARKED, seen.count, values_comma(self, item)));
            if (item != NOWHERE) {
                VEC_PUSH(&seen, *value);
            }
        }
    }
    build_link(build, after,
               build_fork(build, build_count(build, bounds, -1, later), build_at_least(build, bounds.low, close)));
    first = (size_t)bounds.low <= seen.count ? build_count(build, bounds, -1, values_space(self, first)) : NOWHERE;
    VEC_FREE(&seen);
    return build_text(build, STR("["), build_fork(build, first, bounds.low == 0 ? close : NOWHERE));
}

/* False if the items are not all from one list. */
static bool unique_array(int32_t *out, value_compiler *self, const clause_list *clauses, interval bounds,
                         int32_t close) {
    schema_vec schemas = clauses_item_schemas(self->build, clauses, 0);
    alternative_vec items = schema_alternatives(&self->reader, schemas.items, schemas.count);
    bool are_listed = true;
    VEC_EACH (item, &items) {
        are_listed &= list_values(&(json){0}, *item);
    }
    unsigned role = self->role;
    self->role = 0; /* the items are plain values */
    *out = are_listed ? distinct_items(self, &items, bounds, close) : NOWHERE;
    self->role = role;
    VEC_FREE(&items);
    VEC_FREE(&schemas);
    return are_listed;
}

/* One or more entries, as many as the bounds allow. `after` is the label at which `entry` ends. */
static int32_t repeat_entries(value_compiler *self, int32_t entry, int32_t after, interval bounds, bool follows_others,
                              int32_t close) {
    builder *build = self->build;
    int32_t again = build_count(build, bounds, -1, values_comma(self, entry));
    build_link(build, after, build_fork(build, again, build_at_least(build, bounds.low, close)));
    if (bounds.high < 1) {
        return NOWHERE;
    }
    return follows_others ? again : build_count(build, bounds, -1, values_space(self, entry));
}

int32_t values_array(value_compiler *self, const clause_list *clauses) {
    builder *build = self->build;
    interval bounds = clauses_bounds(clauses, KEYWORD_MIN_ITEMS);
    if (bounds.low > bounds.high) {
        return NOWHERE;
    }
    int32_t fixed = 0;
    CLAUSE_EACH(item, clauses) {
        fixed = clause_tuple(item->first) ? MAX_OF(fixed, (int32_t)clause_tuple(item->first)->count) : fixed;
    }
    int32_t close = values_space(self, build_text(build, STR("]"), self->leave));
    const json *unique = bounds.high > 1 ? unique_items(clauses) : NULL;
    int32_t start = NOWHERE;
    if (unique && fixed == 0 && unique_array(&start, self, clauses, bounds, close)) {
        return start;
    }
    if (unique && !self->reader.is_loose) {
        SCHEMA_FAIL(&self->reader, unique, STATUS_UNSUPPORTED,
                    "the keyword 'uniqueItems' cannot be enforced unless the items are from an 'enum', or booleans");
    }
    interval rest = {bounds.low - fixed, bounds.high == UNBOUNDED ? UNBOUNDED : bounds.high - fixed};
    int32_t after = build_label(build);
    start = repeat_entries(self, array_item(self, clauses, fixed, after), after, rest, fixed > 0, close);
    start = build_fork(build, start, fixed >= bounds.low && fixed <= bounds.high ? close : NOWHERE);
    for (int32_t index = fixed - 1; index >= 0 && !build->error; index--) {
        start = array_item(self, clauses, index, start);
        start = index > 0 ? values_comma(self, start) : values_space(self, start);
        start = build_fork(build, start, index >= bounds.low && index <= bounds.high ? close : NOWHERE);
    }
    return build_text(build, STR("["), start);
}

bool values_admit_array(value_compiler *self, const clause_list *clauses, const json *value) {
    interval bounds = clauses_bounds(clauses, KEYWORD_MIN_ITEMS);
    bool is_unique = unique_items(clauses);
    bool admitted = (int64_t)value->count >= bounds.low && (int64_t)value->count <= bounds.high;
    for (size_t i = 0; admitted && i < value->count; i++) {
        schema_vec schemas = clauses_item_schemas(self->build, clauses, i);
        admitted =
            (schemas.count == 0 || values_satisfy(self, &schemas, &value->items[i])) &&
            !(is_unique && values_listed_in(self->build, &(json){.items = value->items, .count = i}, &value->items[i]));
        VEC_FREE(&schemas);
    }
    return admitted;
}
