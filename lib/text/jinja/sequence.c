/* What text and lists have in common: growing, iterating, indexing and slicing. */
#include <string.h>

#include "lib/text/jinja/operators.h"
#include "lib/text/jinja/text.h"

enum { MIN_SPARE_BYTES = 32 };

jinja_value jinja_item(jinja_value list, size_t index) {
    int64_t offset = (int64_t)index * list.stride;
    return list.type == JINJA_RANGE ? jinja_integer(list.integer + offset) : list.items[offset];
}

static size_t unit_of(jinja_value value) {
    return value.type == JINJA_STRING ? 1 : sizeof value;
}

static size_t position_in_slab(jinja_value value) {
    return (size_t)(value.bytes - value.slab->data) / unit_of(value);
}

static size_t room_before(jinja_value value) {
    return value.slab && position_in_slab(value) == value.slab->begin ? value.slab->begin : 0;
}

static size_t room_after(jinja_value value) {
    bool at_edge = value.slab && position_in_slab(value) + value.count == value.slab->end;
    return at_edge ? value.slab->capacity - value.slab->end : 0;
}

static void store(jinja_run *run, jinja_slab *slab, size_t position, jinja_value value) {
    jinja_spend_bytes(run, value.count * unit_of(value));
    if (value.type != JINJA_STRING) {
        for (size_t i = 0; i < value.count; i++) {
            ((jinja_value *)slab->data)[position + i] = jinja_item(value, i);
        }
    } else if (value.count) {
        char *flags = slab->data + slab->capacity + position;
        memcpy(slab->data + position, value.bytes, value.count);
        if (value.slab) {
            memcpy(flags, value.bytes + value.slab->capacity, value.count);
        } else {
            memset(flags, value.from_request, value.count);
        }
    }
}

/* An empty slab with room for `head` and `tail`, or NULL. A part that was itself built up is likely to grow further at
 * the same end, so it gets as much room again there, and keeps what it had at the other. */
static jinja_slab *new_slab(jinja_run *run, jinja_value head, jinja_value tail) {
    size_t unit = unit_of(head);
    bool grows_forward = head.count >= tail.count;
    jinja_value larger = grows_forward ? head : tail;
    size_t spare = larger.slab ? larger.count : 0;
    size_t before = grows_forward ? room_before(larger) : spare;
    size_t after = (grows_forward ? spare : room_after(larger)) + MIN_SPARE_BYTES / unit;
    size_t capacity = before + head.count + tail.count + after;
    size_t bytes = capacity * (head.type == JINJA_STRING ? 2 : unit);
    if (!jinja_can_allocate(run, bytes)) {
        return NULL;
    }
    jinja_slab *slab = arena_alloc(&run->pool, 1, sizeof *slab);
    *slab = (jinja_slab){.data = arena_alloc(&run->pool, bytes, 1), .begin = before, .end = before};
    slab->capacity = capacity;
    return slab;
}

static void extend(jinja_run *run, jinja_value *whole, jinja_value tail) {
    size_t count = whole->count + tail.count;
    if (run->error || (whole->type == JINJA_STRING && !jinja_can_hold_text(run, count))) {
        return;
    }
    jinja_slab *slab;
    size_t position;
    if (whole->slab && room_after(*whole) >= tail.count) {
        slab = whole->slab;
        position = position_in_slab(*whole);
        store(run, slab, slab->end, tail);
        slab->end += tail.count;
    } else if (tail.slab && room_before(tail) >= whole->count) {
        slab = tail.slab;
        position = slab->begin -= whole->count;
        store(run, slab, position, *whole);
    } else {
        slab = new_slab(run, *whole, tail);
        if (!slab) {
            return;
        }
        position = slab->begin;
        store(run, slab, position, *whole);
        store(run, slab, position + whole->count, tail);
        slab->end += count;
    }
    const char *start = slab->data + position * unit_of(*whole);
    *whole = (jinja_value){.type = whole->type, .stride = 1, .bytes = start, .count = count, .slab = slab};
}

void jinja_append(jinja_run *run, jinja_value *whole, jinja_value tail) {
    if (whole->count == 0 && whole->type == tail.type) {
        *whole = tail;
    } else if (tail.count) {
        extend(run, whole, tail);
    }
    whole->markup = false;
}

void jinja_push(jinja_run *run, jinja_value *list, jinja_value item) {
    extend(run, list, (jinja_value){.type = JINJA_LIST, .stride = 1, .items = &item, .count = 1});
}

jinja_value jinja_iterate(jinja_run *run, jinja_value value) {
    jinja_value list = JINJA_EMPTY(JINJA_LIST);
    if (jinja_is_indexable(value) || value.type == JINJA_VIEW) {
        list = value;
    } else if (value.type == JINJA_DICT) {
        list = jinja_dict_list(run, value.dict, JINJA_KEYS);
    } else if (value.type == JINJA_GENERATOR) {
        list = *value.remaining;
        value.remaining->count = 0;
    } else if (value.type == JINJA_STRING) {
        value.markup = false;
        for (size_t at = 0, next; at < value.count && !run->error; at = next) {
            next = jinja_next_character(jinja_text(value), at);
            jinja_push(run, &list, jinja_substring(value, at, next));
        }
    } else if (value.type != JINJA_UNDEFINED) {
        jinja_fail_type(run, "cannot loop over", value);
    }
    return list;
}

size_t jinja_length(jinja_run *run, jinja_value value) {
    if (value.type == JINJA_STRING) {
        return jinja_count_characters(run, value);
    }
    if (value.type == JINJA_DICT) {
        return value.dict->count;
    }
    if (!jinja_is_indexable(value) && value.type != JINJA_VIEW && value.type != JINJA_UNDEFINED) {
        jinja_fail_type(run, "cannot take the length of", value);
    }
    return value.count;
}

jinja_value jinja_index(jinja_run *run, jinja_value value, int64_t index) {
    if (value.type == JINJA_STRING) {
        size_t begin = jinja_character_offset(run, value, index);
        bool before_start = index < 0 && begin == 0 && index < -(int64_t)jinja_count_characters(run, value);
        if (begin < value.count && !before_start) {
            return jinja_substring(value, begin, jinja_next_character(jinja_text(value), begin));
        }
    } else if (index >= -(int64_t)value.count && index < (int64_t)value.count) {
        return jinja_item(value, index < 0 ? index + (int64_t)value.count : index);
    }
    return JINJA_EMPTY(JINJA_UNDEFINED);
}

static int64_t slice_bound(jinja_run *run, jinja_value bound, int64_t fallback, int64_t count, int64_t step) {
    if (!jinja_is_given(bound)) {
        return fallback;
    }
    int64_t index = jinja_expect_integer(run, bound);
    int64_t shift = step < 0 ? -1 : 0;
    return index < 0 ? MAX_OF(index + count, shift) : MIN_OF(index, count + shift);
}

static jinja_value slice_items(jinja_run *run, jinja_value list, jinja_value start, jinja_value stop, int64_t step) {
    int64_t count = (int64_t)list.count;
    int64_t first = slice_bound(run, start, step < 0 ? count - 1 : 0, count, step);
    int64_t end = slice_bound(run, stop, step < 0 ? -1 : count, count, step);
    if (step < 0 ? end >= first : end <= first) {
        return JINJA_EMPTY(list.type);
    }
    list.count = (size_t)((end - first + (step < 0 ? 1 : -1)) / step + 1);
    if (list.type == JINJA_RANGE) {
        list.integer += first * list.stride;
    } else {
        list.items += first * list.stride;
    }
    if (list.count > 1 && __builtin_mul_overflow(list.stride, step, &list.stride)) {
        return jinja_fail(run, "a slice's step does not fit 32 bits");
    }
    if (list.stride != 1) {
        list.slab = NULL;
    }
    return list;
}

jinja_value jinja_slice(jinja_run *run, jinja_value value, jinja_value start, jinja_value stop, jinja_value step) {
    int64_t stride = jinja_is_given(step) ? jinja_expect_integer(run, step) : 1;
    if (stride == 0) {
        return jinja_fail(run, "a slice's step cannot be zero");
    }
    if (jinja_is_indexable(value)) {
        return slice_items(run, value, start, stop, stride);
    }
    if (value.type != JINJA_STRING) {
        return jinja_fail_type(run, "cannot slice", value);
    }
    if (stride != 1) {
        return jinja_join(run, slice_items(run, jinja_iterate(run, value), start, stop, stride), JINJA_LITERAL(""));
    }
    size_t begin = jinja_is_given(start) ? jinja_character_offset(run, value, jinja_expect_integer(run, start)) : 0;
    size_t end =
        jinja_is_given(stop) ? jinja_character_offset(run, value, jinja_expect_integer(run, stop)) : value.count;
    return jinja_substring(value, begin, MAX_OF(begin, end));
}

typedef struct {
    jinja_run *run;
    jinja_value keys;
    bool reverse;
} sort_order;

static int compare_positions(const void *a, const void *b, void *context) {
    const sort_order *order = context;
    size_t first = *(const size_t *)a;
    size_t second = *(const size_t *)b;
    int sign = jinja_order(order->run, jinja_item(order->keys, first), jinja_item(order->keys, second));
    if (sign == 0 || sign == JINJA_UNORDERED) {
        return (first > second) - (first < second);
    }
    return order->reverse ? -sign : sign;
}

jinja_value jinja_sort(jinja_run *run, jinja_value list, jinja_value keys, bool reverse) {
    jinja_value sorted = JINJA_EMPTY(JINJA_LIST);
    if (run->error) {
        return sorted;
    }
    size_t *positions = mem_alloc(list.count, sizeof *positions);
    for (size_t i = 0; i < list.count; i++) {
        positions[i] = i;
    }
    qsort_r(positions, list.count, sizeof *positions, compare_positions, &(sort_order){run, keys, reverse});
    for (size_t i = 0; i < list.count; i++) {
        jinja_push(run, &sorted, jinja_item(list, positions[i]));
    }
    free(positions);
    return sorted;
}
