#include "proto/counters.h"

#include <string.h>

#define COUNTER_ROW(field, ...) {offsetof(engine_counters, field), __VA_ARGS__},
const counter_row counter_rows[ENGINE_COUNTER_COUNT] = {ENGINE_COUNTERS(COUNTER_ROW)};

uint64_t counters_get(const engine_counters *self, const counter_row *row) {
    uint64_t value;
    memcpy(&value, (const char *)self + row->offset, sizeof value);
    return value;
}

void counters_add(engine_counters *sum, const engine_counters *more) {
    engine_counters totals = counters_combine(sum, more);
    for (const counter_row *row = counter_rows; row != counter_rows + ENGINE_COUNTER_COUNT; row++) {
        uint64_t value = counters_get(&totals, row) + (row->kind == COUNTER_GAUGE ? counters_get(sum, row) : 0);
        memcpy((char *)&totals + row->offset, &value, sizeof value);
    }
    *sum = totals;
}

engine_counters counters_combine(const engine_counters *earlier, const engine_counters *last) {
    engine_counters sum = {0};
    for (const counter_row *row = counter_rows; row != counter_rows + ENGINE_COUNTER_COUNT; row++) {
        uint64_t value = counters_get(last, row) + (row->kind == COUNTER_TOTAL ? counters_get(earlier, row) : 0);
        memcpy((char *)&sum + row->offset, &value, sizeof value);
    }
    for (int position = 0; position < PLAN_MAX_DRAFT_TOKENS; position++) {
        sum.drafted_at[position] = earlier->drafted_at[position] + last->drafted_at[position];
        sum.accepted_at[position] = earlier->accepted_at[position] + last->accepted_at[position];
    }
    return sum;
}
