/* The warps of Hopper's tiled GEMM that fill its buffers (see kernel.cu): one chooses the tiles and brings their
 * weights, and up to three bring the input. */
#pragma once

#include "lib/backend/cuda/tiled_hopper/ring.cuh"

/* Both of the copy engine's arrays are made of words of 8 bytes, so that one box can span 2 KiB of a band. */
constexpr int MAP_WORD_BYTES = 8;

/* Numbers the tiles so that those which run together share weights and rows in the L2 cache. Tiles of groups come with
 * their weights changing fastest. One matrix meets a few tiles of rows at a time, which change fastest. */
struct tile_order {
    static constexpr int ROW_TILES_TOGETHER = 8;
    const hopper_gemm &gemm;
    unsigned weight_tiles, row_tiles;

    __device__ explicit tile_order(const hopper_gemm &gemm)
        : gemm(gemm), weight_tiles(divide_up(gemm.weight_rows, HOPPER_WEIGHT_ROWS)),
          row_tiles(gemm.groups.tiles ? __ldcg(gemm.groups.count) : divide_up(gemm.rows, gemm.tile_rows)) {}

    __device__ work_tile at(unsigned index) const {
        if (index >= weight_tiles * row_tiles) {
            return {};
        }
        if (gemm.groups.tiles) {
            const row_tile *rows = &gemm.groups.tiles[index / weight_tiles];
            return {{__ldcg(&rows->matrix), __ldcg(&rows->first_row), __ldcg(&rows->rows)},
                    (int)(index % weight_tiles) * TILE_STRIPS};
        }
        unsigned first = index / (weight_tiles * ROW_TILES_TOGETHER) * ROW_TILES_TOGETHER;
        unsigned together = min(row_tiles - first, ROW_TILES_TOGETHER), within = index - first * weight_tiles;
        int first_row = (first + within % together) * gemm.tile_rows;
        return {{0, first_row, min(gemm.rows - first_row, gemm.tile_rows)}, (int)(within / together) * TILE_STRIPS};
    }

    /* Groups' tiles differ in size, so a block takes the next that nobody has. It asks once after each of its tiles,
     * and therefore the last to ask wraps the cursor round to zero. No result depends on who computes it. */
    __device__ unsigned after(unsigned index) const {
        if (!gemm.groups.tiles) {
            return index + gridDim.x;
        }
        wait_for_inputs(); /* the launch before may have the same cursor */
        unsigned taken = threadIdx.x == 0 ? atomicInc(gemm.groups.cursor, weight_tiles * row_tiles - 1) : 0;
        return gridDim.x + __shfl_sync(ALL_LANES, taken, 0);
    }
};

template <typename Operands> __device__ int3 box_of(const work_tile &tile, int slice, int box) {
    constexpr int BYTES = Operands::PACKED ? Operands::WEIGHT_BYTES / TILE_BANDS : LINE_BYTES;
    return {(slice * Operands::BOXES + box) * (BYTES / MAP_WORD_BYTES), tile.first_strip, tile.matrix};
}

/* The first warp chooses the block's tiles and brings their weights. It waits for the kernels before only to learn what
 * they decide of the tiles, so the ring can be full when they end. */
template <typename Operands, int MAX_ROWS>
__device__ void fetch_weights(block_memory &memory, const hopper_gemm &gemm, const CUtensorMap *map) {
    if (gemm.groups.tiles && !gemm.groups.are_settled) {
        wait_for_inputs();
    }
    buffer_ring<Operands, MAX_ROWS> ring = {memory, gemm};
    tile_order order(gemm);
    uint64_t policy = cache_policy(gemm.reads_weights_once);
    int lane = threadIdx.x, split = blockIdx.x % gemm.splits;
    int first = gemm.first_slice(split), end = gemm.first_slice(split + 1);
    for (unsigned n = 0, index = blockIdx.x / gemm.splits;; n++, index = order.after(index)) {
        work_tile tile = order.at(index);
        if (lane == 0) {
            memory.announce(n, tile);
        }
        if (!tile.rows) {
            break;
        }
        size_t band = weight_row_of(gemm, tile, lane / QUAD * BAND) / BAND;
#pragma unroll 1
        for (int slice = first; slice < end; slice++, ring.advance()) {
            ring.wait_until_empty();
            if (lane == 0) {
                ring.filled().expect(Operands::WEIGHT_BYTES);
#pragma unroll
                for (int box = 0; box < Operands::BOXES; box++) {
                    copy_box(ring.weights() + box * Operands::WEIGHT_BYTES / Operands::BOXES, map,
                             box_of<Operands>(tile, slice, box), policy, &ring.filled());
                }
            }
            if (Operands::BAND_SCALE_BYTES && gemm.scales) {
                Operands::fetch_scales(ring.band_scales(lane / QUAD), gemm, band, slice * Operands::COLUMNS);
                ring.filled().arrive_after_copies();
            } else if (lane == 0) {
                ring.filled().arrive();
            }
            __syncwarp();
        }
    }
    wait_for_copies();
}

/* Whether the row warps' lanes copy anything. Otherwise one of them leaves it all to the copy engine. */
template <typename Operands> __device__ bool lanes_copy_rows(const hopper_gemm &gemm) {
    return Operands::QUANTIZED || gemm.sources;
}

/* Of the barrier that says that a buffer is filled. */
template <typename Operands> __device__ int arrivals_to_fill(const hopper_gemm &gemm) {
    return (gemm.scales ? WARP : 1) + (lanes_copy_rows<Operands>(gemm) ? ROW_WARPS * WARP : 1);
}

/* One of the warps that bring the input. Eight lanes copy a line, so the warps together copy twelve rows at once. A
 * lone warp is slow to issue instructions, and therefore a lane keeps its rows' sources in registers. The part of a
 * buffer that lies past the tile's rows holds anything, which reaches only sums that are not stored. */
template <typename Operands, int MAX_ROWS> struct row_fetcher {
    static constexpr int PASS_ROWS = ROW_WARPS * WARP / LINE_VECTORS, PASSES = divide_up(MAX_ROWS, PASS_ROWS);
    static_assert(SCALED_SLICES == LINE_VECTORS);
    buffer_ring<Operands, MAX_ROWS> ring;
    const hopper_gemm &gemm;
    int first_row, vector; /* of this lane */
    int rows;              /* of the tile, from the lane's first on */
    unsigned sources[PASSES];

    __device__ void note_sources(const work_tile &tile) {
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            int row = tile.first_row + first_row + i * PASS_ROWS;
            sources[i] = gemm.sources && i * PASS_ROWS < rows ? gemm.sources[row] : row;
        }
    }

    /* Each copy is one statement of PTX. Otherwise the compiler keeps every address and condition from slice to slice,
     * and runs out of registers. */
    __device__ void gather(const work_tile &tile, int slice) {
#pragma unroll
        for (int panel = 0; panel < Operands::PANELS; panel++) {
            int byte = (slice * Operands::PANELS + panel) * LINE_BYTES + vector * sizeof(uint4);
            bool inside = byte < gemm.in_row_bytes;
            const char *column = gemm.in + (inside ? byte : 0);
            unsigned to =
                shared_address(ring.panel(panel)) + first_row * LINE_BYTES + (vector ^ first_row % 8) * sizeof(uint4);
#pragma unroll
            for (int i = 0; i < PASSES; i++) { /* every other pass is four rows further round the swizzle */
                if (i % (PASSES / 3) == 0 && i && i * PASS_ROWS >= tile.rows) { /* a branch costs several copies */
                    break;
                }
                asm volatile("{ .reg .pred has; .reg .b64 from; setp.lt.s32 has, %0, %1; mad.wide.u32 from, %2, %3, %4;"
                             "@has cp.async.cg.shared.global [%5], [from], 16, %6; }" ::"r"(i * PASS_ROWS),
                             "r"(rows), "r"(sources[i]), "r"(gemm.in_row_bytes), "l"(column),
                             "r"((to ^ i % 2 * LINE_BYTES / 2) + i * PASS_ROWS * LINE_BYTES), "r"(inside ? 16 : 0)
                             : "memory");
            }
        }
    }

    __device__ void copy_boxes(const work_tile &tile, int slice, const CUtensorMap *map) {
#pragma unroll 1
        for (int row = 0; row < tile.rows; row += gemm.box_rows) {
            ring.filled().expect(Operands::PANELS * gemm.box_rows * LINE_BYTES);
#pragma unroll
            for (int panel = 0; panel < Operands::PANELS; panel++) {
                copy_box(ring.panel(panel) + row * LINE_BYTES, map,
                         (slice * Operands::PANELS + panel) * (LINE_BYTES / MAP_WORD_BYTES), tile.first_row + row,
                         &ring.filled());
            }
        }
    }

    /* The lanes of a row take the next slices, whose scales are adjacent in memory. */
    __device__ void copy_scales(int slice, int end) {
        const float *of_slice = gemm.in_scales + min(slice + vector, gemm.in_blocks - 1);
        float *to = ring.row_scales(ring.row_scales_after(vector));
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            asm volatile("{ .reg .pred has; .reg .b64 from; setp.lt.s32 has, %0, %1; mad.wide.u32 from, %2, %3, %4;"
                         "@has cp.async.ca.shared.global [%5], [from], 4; }" ::"r"(i * PASS_ROWS),
                         "r"(slice + vector < end ? rows : 0), "r"(sources[i]),
                         "r"(gemm.in_blocks * (int)sizeof(float)), "l"(of_slice),
                         "r"(shared_address(to + place_of_row_scale(first_row + i % 4 * PASS_ROWS)) +
                             i / 4 * 4 * PASS_ROWS * (int)sizeof(float))
                         : "memory");
        }
    }
};

/* The other three warps of the first warpgroup bring the input. */
template <typename Operands, int MAX_ROWS>
__device__ void fetch_rows(block_memory &memory, const hopper_gemm &gemm, const CUtensorMap *map) {
    int thread = threadIdx.x - WARP;
    bool lanes_copy = lanes_copy_rows<Operands>(gemm);
    if (!lanes_copy && thread >= WARP) {
        return;
    }
    row_fetcher<Operands, MAX_ROWS> rows = {{memory, gemm}, gemm, thread / LINE_VECTORS, thread % LINE_VECTORS};
    int split = blockIdx.x % gemm.splits, first = gemm.first_slice(split), end = gemm.first_slice(split + 1);
    /* Otherwise the next kernel starts only after the wait, as `settles_inputs` and `are_settled` promise. */
    if (!gemm.settles_inputs) {
        let_next_kernel_start();
    }
    wait_for_inputs();
    let_next_kernel_start();
    for (unsigned n = 0;; n++) {
        work_tile tile = memory.wait_for_tile(n);
        if (!tile.rows) {
            break;
        }
        rows.rows = tile.rows - rows.first_row;
        rows.note_sources(tile);
#pragma unroll 1
        for (int slice = first; slice < end; slice++, rows.ring.advance()) {
            rows.ring.wait_until_empty();
            if (gemm.sources) {
                rows.gather(tile, slice);
            } else if (thread == 0) {
                rows.copy_boxes(tile, slice, map);
            }
            if (Operands::QUANTIZED && (slice - first) % SCALED_SLICES == 0) {
                rows.copy_scales(slice, end);
            }
            if (lanes_copy) {
                rows.ring.filled().arrive_after_copies();
            } else if (thread == 0) {
                rows.ring.filled().arrive();
            }
            __syncwarp();
        }
    }
    wait_for_copies();
}
