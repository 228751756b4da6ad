#include "lib/backend/experts_choice.h"

#include "lib/backend/tile_choice.h"
#include "lib/base/mem.h"

enum {
    BF16_BYTES = 2,
    TILE_BYTES = 3 * sizeof(int32_t), /* of a row_tile */
    MOST_ROUTED_ALONE = 8,            /* with more rows, it pays that eight share a block's weights */
    ROUTER_TILES = 128,               /* about as many as fill a device */
    MOST_PORTABLE_MEAN = 2,           /* rows for each expert; with more, Hopper's kernel is faster */
    WARP_WEIGHT_ROWS = 32,            /* of the portable GEMM */
    PORTABLE_SHARED_BYTES = 96 << 10, /* every supported GPU gives a block this, and the kernel's own few */
};

route_method choose_route(int32_t hidden, step_facts step) {
    if (step.rows > FUSED_ROUTE_ROWS || step.adapted) {
        return ROUTE_IN_PASSES;
    }
    return step.rows <= MOST_ROUTED_ALONE && hidden <= ROUTED_ROW_COLUMNS ? ROUTE_BY_ROWS : ROUTE_BY_TILES;
}

static int32_t portable_tile_rows(int64_t wanted) {
    int32_t tile_rows = PORTABLE_LEAST_ROWS;
    while (tile_rows < MIN_OF(wanted, PORTABLE_TILE_ROWS)) {
        tile_rows *= 2;
    }
    return tile_rows;
}

int32_t choose_router_tile_rows(int32_t rows) {
    return portable_tile_rows(rows / ROUTER_TILES);
}

/* A bound on one stage of the ring: a line of each weight row, or half of one with 4 bits, and the input for it. */
static int32_t stage_bytes(const matrix *weight, int32_t tile_rows, portable_shape shape) {
    int32_t bits = format_info_of(weight->format)->bits, columns = weight->format == FORMAT_BF16 ? 64 : 128;
    return shape.warps * (WARP_WEIGHT_ROWS * columns * bits / 8 + PORTABLE_SCALE_BYTES) +
           tile_rows * (shape.splits * columns * BF16_BYTES + 32);
}

portable_shape choose_portable_shape(const matrix *weight, int32_t tile_rows, int32_t tiles, int32_t multiprocessors) {
    portable_shape shape = {.warps = 4, .splits = 1, .stages = 2};
    int64_t warps = (int64_t)tiles * DIVIDE_UP(weight->rows, WARP_WEIGHT_ROWS);
    portable_shape next = {PORTABLE_MAX_WARPS, 2, shape.stages};
    while (next.splits <= next.warps && warps * next.splits <= 16 * (int64_t)multiprocessors &&
           weight->columns / next.splits >= 512 &&
           next.stages * stage_bytes(weight, tile_rows, next) <= PORTABLE_SHARED_BYTES) {
        shape = next;
        next.splits *= 2;
    }
    shape.stages += 3 * stage_bytes(weight, tile_rows, shape) <= PORTABLE_SHARED_BYTES / 2;
    return shape;
}

/* Each expert that has a pair may end with a tile of one row. */
static int64_t most_tiles(int64_t pairs, int32_t experts, int32_t tile_rows) {
    int64_t with_pairs = MIN_OF(pairs, experts);
    return with_pairs + (pairs - with_pairs) / tile_rows;
}

static grouped_choice choose_grouped(const experts_op *op, const matrix *weight, bool prefers_hopper) {
    bool quantizes = prefers_hopper && op->quantizes_inputs && hopper_tiles_take(weight, true);
    return (grouped_choice){quantizes || (prefers_hopper && hopper_tiles_take(weight, false)), quantizes};
}

/* An expert with more rows than a tile is read again, while a tile's empty rows cost little. So a tile has room for
 * twice the rows that an expert gets when the routing is even. */
static int32_t tile_rows_of(const experts_op *op, const matrix *weight, grouped_choice choice, int32_t rows) {
    int32_t pairs = rows * op->routes.chosen;
    return choice.on_hopper ? choose_group_tile_rows(weight, choice.quantizes, pairs, op->expert_count)
                            : portable_tile_rows(MIN_OF(DIVIDE_UP(2 * pairs, op->expert_count), rows));
}

experts_choice choose_experts(const experts_op *op, step_facts step, bool has_hopper_kernels) {
    int32_t pairs = step.rows * op->routes.chosen;
    if (!op->held) {
        return (experts_choice){.method = EXPERTS_NONE_HELD};
    }
    if (!step.adapted && (step.rows == 1 || 4 * pairs <= op->expert_count)) {
        return (experts_choice){.method = EXPERTS_BY_PAIRS};
    }
    bool prefers_hopper = has_hopper_kernels && pairs > MOST_PORTABLE_MEAN * op->expert_count;
    experts_choice choice = {.method = EXPERTS_BY_GROUPS,
                             .max_places = step.rows * MIN_OF(op->routes.chosen, op->held),
                             .widen = choose_grouped(op, &op->widen, prefers_hopper),
                             .down = choose_grouped(op, &op->down, prefers_hopper)};
    choice.tile_rows = MIN_OF(tile_rows_of(op, &op->widen, choice.widen, step.rows),
                              tile_rows_of(op, &op->down, choice.down, step.rows));
    choice.max_tiles = (int32_t)most_tiles(choice.max_places, op->held, choice.tile_rows);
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
    at.counts = append(&at, BACKEND_ALIGN_BYTES);
    at.tiles = append(&at, most_tiles((int64_t)pairs, shape->expert_count, PORTABLE_LEAST_ROWS) * TILE_BYTES);
    at.sources = append(&at, pairs * sizeof(int32_t));
    at.pairs = append(&at, pairs * sizeof(int32_t));
    at.places = append(&at, pairs * sizeof(int32_t));
    at.ungated = append(&at, shape->max_adapter_rank ? pairs * 2 * width * BF16_BYTES : 0);
    at.gated = append(&at, pairs * width * BF16_BYTES);
    at.results = append(&at, pairs * hidden * BF16_BYTES);
    at.codes = append(&at, MAX_OF(rows * hidden, pairs * width));
    at.scales = append(&at, MAX_OF(rows * blocks_in(hidden), pairs * blocks_in(width)) * sizeof(float));
    at.bytes = MAX_OF(at.bytes, rows * shape->expert_count * sizeof(float));
    return at;
}
