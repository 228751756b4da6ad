#include "lib/backend/experts_choice.h"

#include "lib/backend/scratch.h"
#include "lib/backend/tile_choice.h"
#include "lib/base/mem.h"

/* The thresholds are where the times of two kernels crossed on an H100. */
enum {
    BF16_BYTES = 2,
    TILE_BYTES = 3 * sizeof(int32_t), /* of a row_tile */
    MOST_ROWS_ALONE = 16,             /* that are routed, or meet their experts, each on its own */
    /* Rows that are routed alone each read the whole router from the L2 cache. This bounds the weights of them all. */
    MOST_ROUTED_ALONE = 4 << 20,
    /* Pairs that share an expert each read it. Reading this much again takes as long as what groups add. */
    MOST_REREAD_BYTES = 24 << 20,
    /* Gathering its largest tiles slows Hopper's kernel. From this height of `widen` on, a copy costs less. */
    LEAST_SPREAD_HEIGHT = 3072,
    MOST_PREFETCHING_MEAN = 16,       /* rows for each expert */
    PREFETCHED_BYTES = 16 << 20,      /* with more, the first of them leave the cache before they are read */
    WARP_WEIGHT_ROWS = 32,            /* of the portable GEMM */
    RESIDENT_WARPS = 16,              /* of it, on a multiprocessor */
    LEAST_SPLIT_COLUMNS = 384,        /* with fewer, a warp hardly fills its ring */
    PORTABLE_SHARED_BYTES = 96 << 10, /* every supported GPU gives a block this, and the kernel's own few */
};

/* Folding saves the shared expert's two GEMMs with their passes, and with a gate two more kernels: for Qwen3.5-35B-A3B,
 * 27 us in each layer of a step of 256 rows. But an expert is read again for each tile of its rows, and tiles are sized
 * for an ordinary expert's few. So the bounds are estimates, lower for the fewer and larger experts of the families
 * without a gate. Only the fused kernels route to a shared expert. The shared expert's adapters are not among the
 * experts', so a step with any adapter cannot fold. */
bool choose_folding(bool is_gated, step_facts step) {
    return !step.adapted && step.rows <= (is_gated ? FUSED_ROUTE_ROWS : MOST_ROWS_ALONE);
}

route_method choose_route(int32_t expert_count, int32_t hidden, step_facts step) {
    if (step.rows > FUSED_ROUTE_ROWS || step.adapted) {
        return ROUTE_IN_PASSES;
    }
    bool are_few = step.rows <= MOST_ROWS_ALONE && (int64_t)step.rows * expert_count * hidden <= MOST_ROUTED_ALONE;
    return are_few && hidden <= ROUTED_ROW_COLUMNS ? ROUTE_BY_ROWS : ROUTE_BY_TILES;
}

static int32_t portable_tile_rows(int64_t wanted) {
    int32_t tile_rows = PORTABLE_LEAST_ROWS;
    while (tile_rows < MIN_OF(wanted, PORTABLE_TILE_ROWS)) {
        tile_rows *= 2;
    }
    return tile_rows;
}

/* A router is so low that only small tiles give the device enough blocks. */
int32_t choose_router_tile_rows(int32_t rows) {
    return rows <= 1024 ? 8 : rows <= 4096 ? 16 : 32;
}

/* A bound on one stage of the ring: a line of each weight row, or half of one with 4 bits, and the input for it. */
static int32_t stage_bytes(const matrix *weight, int32_t tile_rows, portable_shape shape) {
    int32_t bits = format_info_of(weight->format)->bits, columns = weight->format == FORMAT_BF16 ? 64 : 128;
    return shape.warps * (WARP_WEIGHT_ROWS * columns * bits / 8 + PORTABLE_SCALE_BYTES) +
           tile_rows * (shape.splits * columns * BF16_BYTES + 32);
}

/* Whether the blocks of a launch all run at once, as they would on a GPU with room for two of the largest. */
static bool fits_one_wave(const matrix *weight, int32_t tile_rows, int32_t tiles, portable_shape shape,
                          int32_t multiprocessors) {
    int64_t blocks = (int64_t)tiles * DIVIDE_UP(weight->rows, shape.warps / shape.splits * WARP_WEIGHT_ROWS);
    int32_t ring_bytes = shape.stages * stage_bytes(weight, tile_rows, shape);
    return blocks <=
           (int64_t)multiprocessors * MIN_OF(RESIDENT_WARPS / shape.warps, 2 * PORTABLE_SHARED_BYTES / ring_bytes);
}

/* Splitting gives the memory longer runs of each row, and the device more and shorter blocks. But each stage then holds
 * more of the input, so that fewer blocks are resident. So small tiles are always split once, and any tile is split
 * further while that fills an idle device, or warps that would lie past a low matrix's edge. */
portable_shape choose_portable_shape(const matrix *weight, int32_t tile_rows, int32_t tiles, int32_t multiprocessors) {
    static const portable_shape SHAPES[] = {{4, 1, 2}, {4, 2, 2}, {4, 4, 2}, {PORTABLE_MAX_WARPS, 8, 2}};
    portable_shape shape = SHAPES[0];
    for (const portable_shape *next = SHAPES + 1; next < SHAPES + COUNT_OF(SHAPES); next++) {
        bool is_small = next->splits == 2 && tile_rows <= (weight->format == FORMAT_BF16 ? 32 : 16);
        bool has_idle_warps =
            shape.warps / shape.splits * WARP_WEIGHT_ROWS >= 2 * MAX_OF(weight->rows, WARP_WEIGHT_ROWS);
        if (weight->columns < next->splits * LEAST_SPLIT_COLUMNS ||
            next->stages * stage_bytes(weight, tile_rows, *next) > PORTABLE_SHARED_BYTES ||
            !(is_small || has_idle_warps || fits_one_wave(weight, tile_rows, tiles, *next, multiprocessors))) {
            break;
        }
        shape = *next;
    }
    portable_shape deeper = {shape.warps, shape.splits, shape.stages + 1};
    int32_t bytes = deeper.stages * stage_bytes(weight, tile_rows, deeper);
    bool costs_nothing =
        bytes <= PORTABLE_SHARED_BYTES / 2 ||
        (bytes <= PORTABLE_SHARED_BYTES && fits_one_wave(weight, tile_rows, tiles, deeper, multiprocessors));
    return costs_nothing ? deeper : shape;
}

/* Each expert that has a pair may end with a tile of one row. */
static int64_t most_tiles(int64_t pairs, int32_t experts, int32_t tile_rows) {
    int64_t with_pairs = MIN_OF(pairs, experts);
    return with_pairs + (pairs - with_pairs) / tile_rows;
}

/* Inputs are quantized in the same steps as those of the other GEMMs: see step_quantizes. */
static grouped_choice choose_grouped(const experts_op *op, const matrix *weight, int32_t rows, bool has_hopper_tiles) {
    bool quantizes =
        has_hopper_tiles && op->quantizes_inputs && rows > BACKEND_STREAMED_ROWS && hopper_tiles_take(weight, true);
    return (grouped_choice){quantizes || (has_hopper_tiles && hopper_tiles_take(weight, false)), quantizes};
}

/* An expert with more rows than a tile is read again, while a tile's empty rows cost little. So a tile has room for
 * twice the rows that an expert gets when the routing is even. */
static int32_t tile_rows_of(const experts_op *op, const matrix *weight, grouped_choice choice, int32_t rows) {
    int32_t pairs = rows * op->routes.chosen;
    return choice.on_hopper ? choose_group_tile_rows(weight, choice.quantizes, pairs, op->expert_count)
                            : portable_tile_rows(MIN_OF(DIVIDE_UP(2 * pairs, op->expert_count), rows));
}

static int32_t row_step_of(const matrix *weight, grouped_choice choice) {
    return choice.on_hopper ? hopper_row_step(weight, choice.quantizes) : 2 * PORTABLE_LEAST_ROWS;
}

/* With even routing, any two rows share chosen * chosen / expert_count experts, of which the rank holds its part. */
static bool goes_by_pairs(const experts_op *op, step_facts step) {
    double share = (double)op->routes.chosen / op->expert_count;
    double rereads = (double)step.rows * (step.rows - 1) / 2 * share * share * op->held;
    double expert_bytes = (double)(matrix_data_bytes(&op->widen) + matrix_data_bytes(&op->down));
    return !step.adapted && step.rows <= MOST_ROWS_ALONE && rereads * expert_bytes <= MOST_REREAD_BYTES;
}

/* A head start helps only a GEMM that waits for nothing but memory: one with few rows and no weights to decode. With a
 * pair for each expert, two in three of those that are fetched are also read. */
static int32_t prefetched_bytes(const experts_op *op, int32_t rows, grouped_choice widen) {
    int32_t mean_rows = rows * op->routes.chosen / op->expert_count;
    bool decodes = op->widen.format != FORMAT_BF16 && !widen.quantizes;
    if (!widen.on_hopper || decodes || mean_rows < 1 || mean_rows > MOST_PREFETCHING_MEAN) {
        return 0;
    }
    return (int32_t)MIN_OF(op->held * matrix_data_bytes(&op->widen), PREFETCHED_BYTES);
}

experts_choice choose_experts(const experts_op *op, step_facts step, bool has_hopper_tiles) {
    if (!op->held) {
        return (experts_choice){.method = EXPERTS_NONE_HELD};
    }
    if (goes_by_pairs(op, step)) {
        return (experts_choice){.method = EXPERTS_BY_PAIRS};
    }
    experts_choice choice = {.method = EXPERTS_BY_GROUPS,
                             .max_places = step.rows * MIN_OF(op->routes.chosen, op->held),
                             .widen = choose_grouped(op, &op->widen, step.rows, has_hopper_tiles),
                             .down = choose_grouped(op, &op->down, step.rows, has_hopper_tiles)};
    choice.tile_rows = MIN_OF(tile_rows_of(op, &op->widen, choice.widen, step.rows),
                              tile_rows_of(op, &op->down, choice.down, step.rows));
    if (choice.widen.on_hopper != choice.down.on_hopper) { /* Hopper's kernel has no tiles as small as the portable's */
        choice.tile_rows = MAX_OF(choice.tile_rows, 2 * PORTABLE_LEAST_ROWS);
    }
    choice.row_step =
        MIN_OF(MAX_OF(row_step_of(&op->widen, choice.widen), row_step_of(&op->down, choice.down)), choice.tile_rows);
    choice.spreads_rows =
        choice.tile_rows == HOPPER_MAX_ROWS && !choice.widen.quantizes && op->widen.rows >= LEAST_SPREAD_HEIGHT;
    choice.prefetched_bytes = prefetched_bytes(op, step.rows, choice.widen);
    choice.max_tiles = (int32_t)most_tiles(choice.max_places, op->held, choice.tile_rows);
    return choice;
}

static size_t blocks_in(size_t columns) {
    return DIVIDE_UP(columns, BACKEND_BLOCK_COLUMNS);
}

experts_layout experts_layout_of(const experts_shape *shape) {
    size_t rows = shape->max_rows, pairs = rows * shape->chosen, hidden = shape->hidden, width = shape->width;
    experts_layout at = {0};
    at.counts = scratch_append(&at.bytes, BACKEND_ALIGN_BYTES);
    at.tiles =
        scratch_append(&at.bytes, most_tiles((int64_t)pairs, shape->expert_count, PORTABLE_LEAST_ROWS) * TILE_BYTES);
    at.sources = scratch_append(&at.bytes, pairs * sizeof(int32_t));
    at.pairs = scratch_append(&at.bytes, pairs * sizeof(int32_t));
    at.places = scratch_append(&at.bytes, pairs * sizeof(int32_t));
    at.ungated = scratch_append(&at.bytes, shape->max_adapter_rank ? pairs * 2 * width * BF16_BYTES : 0);
    at.gated = scratch_append(&at.bytes, pairs * width * BF16_BYTES);
    at.results = scratch_append(&at.bytes, pairs * hidden * BF16_BYTES);
    at.codes = scratch_append(&at.bytes, MAX_OF(rows * hidden, pairs * width));
    at.scales = scratch_append(&at.bytes, MAX_OF(rows * blocks_in(hidden), pairs * blocks_in(width)) * sizeof(float));
    at.bytes = MAX_OF(at.bytes, rows * shape->expert_count * sizeof(float));
    return at;
}
