#include "lib/backend/experts_choice.h"

#include "lib/base/mem.h"

enum {
    BF16_BYTES = 2,
    TILE_BYTES = 3 * sizeof(int32_t), /* of a row_tile */
};

route_method choose_route(step_facts step) {
    return step.rows <= FUSED_ROUTE_ROWS && !step.adapted ? ROUTE_FUSED : ROUTE_IN_PASSES;
}

/* Each expert that has a pair may end with a tile of one row. */
static int64_t most_tiles(int64_t pairs, int32_t experts, int32_t tile_rows) {
    int64_t with_pairs = MIN_OF(pairs, experts);
    return with_pairs + (pairs - with_pairs) / tile_rows;
}

/* An expert with more rows than a tile is read again, while a tile's empty rows cost little. So a tile has room for
 * twice the rows that an expert gets when the routing is even. */
static int32_t portable_tile_rows(const experts_op *op, int32_t rows) {
    int64_t wanted = MIN_OF(DIVIDE_UP(2 * (int64_t)rows * op->routes.chosen, op->expert_count), rows);
    int32_t tile_rows = LEAST_TILE_ROWS;
    while (tile_rows < MIN_OF(wanted, PORTABLE_TILE_ROWS)) {
        tile_rows *= 2;
    }
    return tile_rows;
}

experts_choice choose_experts(const experts_op *op, step_facts step, bool has_hopper_kernels) {
    (void)has_hopper_kernels;
    if (!op->held) {
        return (experts_choice){.method = EXPERTS_NONE_HELD};
    }
    experts_choice choice = {.method = EXPERTS_BY_GROUPS, .tile_rows = portable_tile_rows(op, step.rows)};
    choice.max_tiles =
        (int32_t)most_tiles((int64_t)step.rows * MIN_OF(op->routes.chosen, op->held), op->held, choice.tile_rows);
    return choice;
}

/* Returns where the array starts. */
static size_t append(experts_layout *layout, size_t bytes) {
    size_t start = layout->bytes;
    layout->bytes += ROUND_UP(bytes, BACKEND_ALIGN_BYTES);
    return start;
}

static size_t blocks_in(size_t columns) {
    return DIVIDE_UP(columns, BACKEND_BLOCK_COLUMNS);
}

experts_layout experts_layout_of(const experts_shape *shape) {
    size_t rows = shape->max_rows, pairs = rows * shape->chosen, hidden = shape->hidden, width = shape->width;
    experts_layout at = {0};
    at.counts = append(&at, 2 * sizeof(int32_t));
    at.tiles = append(&at, most_tiles((int64_t)pairs, shape->expert_count, LEAST_TILE_ROWS) * TILE_BYTES);
    at.sources = append(&at, pairs * sizeof(int32_t));
    at.pairs = append(&at, pairs * sizeof(int32_t));
    at.places = append(&at, pairs * sizeof(int32_t));
    at.ungated = append(&at, shape->max_adapter_rank ? pairs * 2 * width * BF16_BYTES : 0);
    at.gated = append(&at, pairs * width * BF16_BYTES);
    at.results = append(&at, pairs * hidden * BF16_BYTES);
    at.codes = append(&at, MAX_OF(rows * hidden, pairs * width));
    at.scales = append(&at, MAX_OF(rows * blocks_in(hidden), pairs * blocks_in(width)) * sizeof(float));
    at.bytes = MAX_OF(at.bytes, at.logits + rows * shape->expert_count * sizeof(float));
    return at;
}
