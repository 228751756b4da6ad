/* Which kernels the CUDA backend launches for the operations of experts.h, and where in the scratch they meet. As in
 * kernel_choice.h, the functions are pure and need no CUDA, and of an operation's pointers they look only at which are
 * NULL. */
#pragma once

#include <stddef.h>

#include "lib/backend/experts.h"
#include "lib/backend/kernel_choice.h"

enum {
    FUSED_ROUTE_ROWS = 512,    /* the most that are routed in one launch */
    ROUTED_ROW_COLUMNS = 8192, /* the widest row that a block spans with one load in each thread */
    PORTABLE_LEAST_ROWS = 8,   /* of a tile of the portable tiled GEMM */
    PORTABLE_TILE_ROWS = 64,   /* and the most */
    PORTABLE_MAX_WARPS = 8,
    PORTABLE_SCALE_BYTES = 384, /* the most that a warp's scales take of a stage */
};

typedef enum {
    ROUTE_BY_ROWS,   /* one kernel for the norm, the logits and the choice, whose blocks take one row each */
    ROUTE_BY_TILES,  /* the same with eight rows in a block */
    ROUTE_IN_PASSES, /* a norm, a tiled GEMM to logits in the scratch, the adapters' terms, and the choice */
} route_method;

typedef enum {
    EXPERTS_NONE_HELD, /* only the sum, which is zero */
    EXPERTS_BY_PAIRS,  /* streaming kernels read an expert once for each of its pairs */
    EXPERTS_BY_GROUPS, /* the pairs are sorted by expert, and tiled GEMMs read an expert once for each tile */
} experts_method;

/* How one of the two GEMMs of EXPERTS_BY_GROUPS runs. */
typedef struct {
    bool on_hopper; /* by Hopper's tiled kernel, and not by the portable one */
    bool quantizes; /* a pass first turns its input into e4m3 codes, with a scale for each block */
} grouped_choice;

typedef struct {
    experts_method method;
    /* The rest is zeros unless the method is EXPERTS_BY_GROUPS. Both GEMMs work on the same tiles. */
    int32_t tile_rows;
    int32_t row_step;              /* an expert's rows are cut into tiles at multiples of this */
    int32_t max_tiles, max_places; /* whatever the routes are */
    grouped_choice widen, down;
    bool spreads_rows; /* a pass copies each row to its places, so that `widen` need not gather them */
    /* Routing and sorting leave the memory idle. Where most experts have rows, that time fetches so much of the
     * first experts' `widen` into the L2 cache. */
    int32_t prefetched_bytes;
} experts_choice;

/* Offsets into the scratch, in bytes. Sorting gives each pair whose expert the rank holds a place, which is its row in
 * the buffers between the GEMMs. `route` keeps only its logits in the scratch, at the start. */
typedef struct {
    size_t counts;         /* a few words that say how many tiles and places there are */
    size_t tiles;          /* row_tile for each */
    size_t sources, pairs; /* [places] of int32_t: the row and the pair in each place */
    size_t places;         /* [pairs] of int32_t, with -1 for a pair that has none */
    size_t ungated;        /* [places, 2 * width] of bf16; only with adapters */
    size_t gated;          /* [places, width] of bf16 */
    size_t results;        /* [places, hidden] of bf16; before that, the rows that are spread */
    size_t codes, scales;  /* of the input that was quantized last: [rows, hidden] or [places, width] */
    size_t bytes;          /* of it all */
} experts_layout;

/* How the portable tiled GEMM cuts a launch into blocks. Each member but `stages` is a power of two. */
typedef struct {
    int32_t warps;  /* of a block */
    int32_t splits; /* how many of them share the columns of the same weight rows */
    int32_t stages; /* of its ring in shared memory: 2 or 3 */
} portable_shape;

/* See `folds_shared_expert` in backend.h. A step that folds is never routed in passes. */
bool choose_folding(bool is_gated, step_facts step);
route_method choose_route(int32_t expert_count, int32_t hidden, step_facts step);
/* Of the GEMM of ROUTE_IN_PASSES. */
int32_t choose_router_tile_rows(int32_t rows);
/* For up to `tiles` tiles. */
portable_shape choose_portable_shape(const matrix *weight, int32_t tile_rows, int32_t tiles, int32_t multiprocessors);
experts_choice choose_experts(const experts_op *op, step_facts step, bool has_hopper_tiles);
/* No offset shrinks as a member of the shape grows, so a step may lay out its own shape in the scratch of a larger. */
experts_layout experts_layout_of(const experts_shape *shape);
