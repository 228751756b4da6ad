/* What the warps of Hopper's tiled GEMM share (see kernel.cu): the launch's arguments, the tile at hand, and the
 * ring of buffers in shared memory. */
#pragma once

#include "lib/backend/cuda/gemm/tiles.h"
#include "lib/backend/cuda/gemm/weights.cuh"
#include "lib/backend/cuda/runtime/hopper.cuh"
#include "lib/backend/tile_choice.h"

constexpr int WARPGROUP = 4 * WARP;
constexpr int TILE_STRIPS = HOPPER_WEIGHT_ROWS / HOPPER_STRIP_ROWS;
constexpr int TILE_BANDS = HOPPER_WEIGHT_ROWS / BAND, STRIP_BANDS = HOPPER_STRIP_ROWS / BAND;
constexpr int LINE_BYTES = LINE * sizeof(bf16), LINE_VECTORS = LINE / VECTOR;
constexpr int ROW_WARPS = 3;     /* that bring the input */
constexpr int RUN_ROWS = 16;     /* whose scales a lane loads at once; also the narrowest wgmma */
constexpr int SCALED_SLICES = 8; /* for which the rows' scales are fetched at once */
constexpr int MAX_BUFFERS = 14;
/* A tile takes at least one buffer, so its place is free again by the time that it comes round. */
constexpr int ANNOUNCED_TILES = MAX_BUFFERS + 2;

/* A tiled_gemm as the kernel reads it, with the sizes that its launch has chosen. */
struct hopper_gemm {
    bf16 *out;
    const char *in;
    const float *in_scales; /* [input rows, in_blocks] */
    const int32_t *sources;
    row_groups groups;
    const void *scales, *zeros;
    const float *factors; /* one for each weight row, or NULL */
    const bf16 *bias;
    int32_t rows, weight_rows, in_row_bytes, in_blocks;
    int32_t block_shift, blocks_across; /* of `scales` and `zeros` */
    int32_t tile_rows, box_rows;        /* of the input: room in a buffer, and what the copy engine brings at once */
    int32_t slices, splits;             /* of the columns */
    int32_t buffers, buffer_bytes;
    tiled_epilogue epilogue;
    gate_function gate;
    bool reads_weights_once;
    bool settles_inputs;

    /* Of the slices, those from here to the next split's first belong to a block. */
    __device__ int first_slice(int split) const {
        return slices * split / splits;
    }
};

/* A block's unit of work. One without rows ends the block. */
struct __align__(16) work_tile : row_tile {
    int32_t first_strip; /* the tile has this one and the next, if the matrix has that */
};

/* A strip is 64 adjacent rows of the matrix. With a gate it is 32 rows of the first half and the same 32 of the second,
 * so that each warpgroup can apply the gate by itself. The result counts on through the matrices. A strip past the last
 * stands for the last, and its results are dropped. */
__device__ inline size_t weight_row_of(const hopper_gemm &gemm, const work_tile &tile, int row_in_tile) {
    constexpr int HALF = HOPPER_STRIP_ROWS / 2;
    int strip = min(tile.first_strip + row_in_tile / HOPPER_STRIP_ROWS, gemm.weight_rows / HOPPER_STRIP_ROWS - 1);
    int within = row_in_tile % HOPPER_STRIP_ROWS;
    int row = gemm.epilogue == TILED_GATED ? within / HALF * (gemm.weight_rows / 2) + strip * HALF + within % HALF
                                           : strip * HOPPER_STRIP_ROWS + within;
    return (size_t)tile.matrix * gemm.weight_rows + row;
}

/* The start of a block's shared memory. After it come the warpgroups' results, the buffers, the bands' scales and the
 * rows' scales. */
struct __align__(SWIZZLE_ALIGN_BYTES) block_memory {
    phase_barrier filled[MAX_BUFFERS], emptied[MAX_BUFFERS];
    phase_barrier announced[ANNOUNCED_TILES]; /* the weights' warp has written the block's next tile to `tiles` */
    phase_barrier summed[TILE_STRIPS];        /* all splits' sums have arrived */
    work_tile tiles[ANNOUNCED_TILES];

    __device__ void announce(int n, const work_tile &tile) {
        tiles[n % ANNOUNCED_TILES] = tile;
        announced[n % ANNOUNCED_TILES].arrive();
    }

    __device__ work_tile wait_for_tile(unsigned n) {
        announced[n % ANNOUNCED_TILES].wait_for_end_of(n / ANNOUNCED_TILES);
        return tiles[n % ANNOUNCED_TILES];
    }
};

/* One warp's way round the buffers. A buffer holds a slice of the columns: the tile's weights, and then its input as
 * panels of one swizzled line a row. The scales of quantized rows arrive up to SCALED_SLICES - 1 slices early, so they
 * have a longer ring of their own. */
template <typename Operands, int MAX_ROWS> struct buffer_ring {
    /* Rows of results that a warpgroup stores in one turn. Two blocks on a multiprocessor have no room for more
     * than 32. */
    static constexpr int TURN_ROWS = MAX_ROWS <= HOPPER_SMALL_ROWS ? 32 : 64;
    static constexpr int RESULT_BYTES = TILE_STRIPS * TURN_ROWS * LINE_BYTES;
    static constexpr int SCALE_BYTES = TILE_BANDS * Operands::BAND_SCALE_BYTES;
    block_memory &memory;
    const hopper_gemm &gemm;
    int at = 0, lap = 0, row_scales_at = 0;

    /* The padding puts neighbouring slices in different banks. */
    static __host__ __device__ int row_scale_bytes(int tile_rows) {
        return Operands::QUANTIZED ? (tile_rows + 8) * sizeof(float) : 0;
    }

    static int buffer_bytes(int tile_rows) {
        return Operands::WEIGHT_BYTES + Operands::PANELS * tile_rows * LINE_BYTES;
    }

    static int shared_bytes(int tile_rows, int buffers) {
        return sizeof(block_memory) + RESULT_BYTES + buffers * (buffer_bytes(tile_rows) + SCALE_BYTES) +
               (buffers + SCALED_SLICES - 1) * row_scale_bytes(tile_rows);
    }

    __device__ char *results(int strip) const {
        return (char *)(&memory + 1) + strip * TURN_ROWS * LINE_BYTES;
    }

    __device__ char *first_buffer() const {
        return results(TILE_STRIPS);
    }

    __device__ char *weights() const {
        return first_buffer() + at * gemm.buffer_bytes;
    }

    __device__ char *panel(int index) const {
        return weights() + Operands::WEIGHT_BYTES + index * gemm.tile_rows * LINE_BYTES;
    }

    __device__ char *band_scales(int band) const {
        return first_buffer() + gemm.buffers * gemm.buffer_bytes + at * SCALE_BYTES + band * Operands::BAND_SCALE_BYTES;
    }

    __device__ int row_scales_after(int slices) const {
        int place = row_scales_at + slices, places = gemm.buffers + SCALED_SLICES - 1;
        return place < places ? place : place - places;
    }

    __device__ float *row_scales(int place) const {
        return (float *)(first_buffer() + gemm.buffers * (gemm.buffer_bytes + SCALE_BYTES) +
                         place * row_scale_bytes(gemm.tile_rows));
    }

    __device__ phase_barrier &filled() const {
        return memory.filled[at];
    }

    __device__ void wait_until_empty() const {
        memory.emptied[at].wait_for_end_of(lap - 1);
    }

    __device__ void wait_until_filled() const {
        filled().wait_for_end_of(lap);
    }

    /* Each multiplying warp does so once it has read all that it needs of the buffer. */
    __device__ void give_back() const {
        if (threadIdx.x % WARP == 0) {
            memory.emptied[at].arrive();
        }
    }

    __device__ void advance() {
        row_scales_at = row_scales_after(1);
        if (++at == gemm.buffers) {
            at = 0;
            lap++;
        }
    }
};

/* A lane scales the sums of rows 2 (lane % 4) and the next, of every eight. This order gives it those of a run in one
 * load. */
__device__ inline int place_of_row_scale(int row) {
    return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2;
}
