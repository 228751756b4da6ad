#include "lib/sched/pacing.h"

#include <math.h>

enum {
    /* With hundreds of streams a step is long anyway, and prompts must come in as fast as replies end. */
    PREFILL_ROWS_PER_DECODE = 7,
    /* Even with no stream open, a step deep in a long prompt must not shut out newcomers for seconds. */
    MOST_COST_PER_ROW = 2,
    /* A GEMM computes whole tiles of rows. */
    TILE_ROWS = 128,
    /* Waves matter once attention is an eighth of a row's cost. */
    ATTENTION_MATTERS = 8,
};

int64_t pacing_cost(const plan_limits *limits, int32_t position, int32_t rows) {
    int64_t attended = rows * (position + (int64_t)rows / 2);
    return rows + (limits->attention_parity ? attended / limits->attention_parity : 0);
}

/* The inverse of pacing_cost, which is quadratic in the rows. */
static int64_t rows_within(const plan_limits *limits, int32_t position, int64_t cost) {
    if (cost <= 0 || !limits->attention_parity) {
        return cost;
    }
    double parity = limits->attention_parity, base = parity + position;
    return (int64_t)(sqrt(base * base + 2 * parity * (double)cost) - base);
}

int64_t pacing_usual_budget(const plan_limits *limits) {
    return limits->paced_rows ? limits->paced_rows : limits->max_rows;
}

step_pace pacing_begin(const plan_limits *limits, int32_t decodes, int32_t decode_rows, bool streams_open) {
    int64_t usual = pacing_usual_budget(limits);
    int64_t paced = MAX_OF(usual - decode_rows, (int64_t)PREFILL_ROWS_PER_DECODE * decodes);
    int64_t large = MAX_OF(usual, (int64_t)MOST_COST_PER_ROW * limits->max_rows);
    return (step_pace){limits, decode_rows, 0, paced, streams_open ? paced : large};
}

/* A device that runs part of a tile, or part of a wave of attention blocks, takes as long as for all of it. */
static int64_t round_down(const step_pace *self, int32_t position, int64_t rows) {
    const plan_limits *limits = self->limits;
    bool attends_long = (int64_t)position * ATTENTION_MATTERS >= limits->attention_parity;
    if (attends_long && rows > limits->wave_rows && limits->wave_rows > TILE_ROWS) {
        rows -= rows % limits->wave_rows;
    }
    return rows - (self->rows + rows) % MIN_OF(TILE_ROWS, limits->wave_rows);
}

int32_t pacing_chunk(const step_pace *self, int32_t position, int32_t left) {
    const plan_limits *limits = self->limits;
    int32_t most = MIN_OF(left, limits->max_rows - self->rows);
    bool ends = most == left && pacing_cost(limits, position, left) <= self->budget - self->spent;
    if (ends || !limits->paced_rows) {
        return most;
    }
    /* A prompt that has already ended in this step waits for its first token, like a stream. */
    int64_t budget = self->spent > 0 ? self->paced : self->budget;
    int64_t rows = rows_within(limits, position, budget - self->spent);
    rows = rows >= most ? most : round_down(self, position, rows);
    /* However dear its rows are, a prompt gets on. */
    int32_t least = self->spent < budget / 2 ? MIN_OF(TILE_ROWS, limits->wave_rows) : 0;
    return (int32_t)MIN_OF(MAX_OF(rows, least), most);
}

int64_t pacing_spend(step_pace *self, int32_t position, int32_t rows) {
    int64_t cost = pacing_cost(self->limits, position, rows);
    self->rows += rows;
    self->spent += cost;
    return cost;
}

bool pacing_is_long(const step_pace *self) {
    return self->limits->paced_rows && self->spent >= self->limits->paced_rows / 2;
}
