/* The tiled GEMM on Hopper. A block stays on its multiprocessor and computes tile after tile, each of 128 weight rows
 * by 16 to 256 input rows. The weights are wgmma's M side, whose size is fixed, and the input its N side, which can be
 * narrow: so few rows waste little, and quantized weights can be decoded in registers on their way to the tensor cores.
 *
 *                       one slice of the columns            input rows
 *     warp 0: TMA  -->  | strip of 64 rows |  x  input  =  | warpgroup 1 |  -->  bias, gate or add  -->  out
 *                       | strip of 64 rows |       ^       | warpgroup 2 |
 *                                    warps 1 to 3: TMA, or cp.async for rows that are gathered
 *
 * Slices pass through a ring of buffers in shared memory, which runs on from one tile into the next, so the memory bus
 * stays busy during an epilogue. Weights depend on no earlier kernel, so a block fills its ring with them while the
 * kernel before it ends.
 *
 * A matrix with too few tiles for the GPU is split by columns among the blocks of a cluster, which then add their sums
 * in a fixed order through each other's shared memory. tile_choice.c chooses the sizes. This file has the kernel's
 * outline and its launch; the headers beside it have the ring, the fetching, the operands and the epilogue. */
#include <algorithm>

#include "lib/backend/cuda/tiled_hopper/fetch.cuh"
#include "lib/backend/cuda/tiled_hopper/operands.cuh"
#include "lib/backend/cuda/tiled_hopper/store.cuh"

namespace {

constexpr int THREADS = (1 + TILE_STRIPS) * WARPGROUP;
constexpr int MULTIPROCESSOR_SHARED_BYTES = 228 << 10, RESERVED_SHARED_BYTES = 1 << 10; /* the latter of each block */

constexpr int blocks_per_multiprocessor(int max_rows) {
    return max_rows <= HOPPER_SMALL_ROWS ? 2 : 1;
}

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && TOOLKIT_HAS_HOPPER_TILES
/* With the narrowest wgmma that has the tile's rows, from N on. */
template <typename Operands, int N, int ROW_STEP, typename Ring, int TILES>
__device__ void multiply_tile(float (&sums)[TILES][4], Ring &ring, int rows, int slices, int band) {
    if constexpr (N < 8 * TILES) {
        constexpr int WIDER = N < ROW_STEP ? 2 * N : N + ROW_STEP;
        if (rows > N) {
            return multiply_tile<Operands, WIDER, ROW_STEP>(sums, ring, rows, slices, band);
        }
    }
#pragma unroll 1
    for (int slice = 0; slice < slices; slice++, ring.advance()) {
        ring.wait_until_filled();
        if (ring.gemm.sources) {
            fence_shared_for_engines(); /* lanes have written the rows, and the tensor cores read them */
        }
        Operands::template multiply<N>(sums, ring, band);
    }
}

/* A warp of the two warpgroups that multiply. Its sums are those of one band of the tile. */
template <typename Operands, int MAX_ROWS, int ROW_STEP>
__device__ void multiply_tiles(block_memory &memory, const hopper_gemm &gemm, int band) {
    constexpr int NARROWEST = MAX_ROWS <= HOPPER_SMALL_ROWS ? RUN_ROWS : ROW_STEP;
    buffer_ring<Operands, MAX_ROWS> ring = {memory, gemm};
    int split = blockIdx.x % gemm.splits, slices = gemm.first_slice(split + 1) - gemm.first_slice(split);
    for (unsigned n = 0;; n++) {
        work_tile tile = memory.wait_for_tile(n);
        int rows = __shfl_sync(ALL_LANES, tile.rows, 0); /* so that the compiler knows the branches to be uniform */
        if (!rows) {
            return;
        }
        row_terms terms(gemm, tile, band);
        prefetch_output(gemm, tile, band / STRIP_BANDS);
        float sums[MAX_ROWS / 8][4] = {};
        pin(sums);
        multiply_tile<Operands, NARROWEST, ROW_STEP>(sums, ring, rows, slices, band);
        pin(sums);
        wait_for_inputs();
        store_tile(ring, tile, sums, terms.times(Operands::FACTOR), band / STRIP_BANDS);
    }
}
#endif

/* The warpgroup that fetches hands its spare registers to those that multiply. FP8's two sets of sums need the most. */
template <typename Operands, int MAX_ROWS, int ROW_STEP>
__global__ void __launch_bounds__(THREADS, blocks_per_multiprocessor(MAX_ROWS))
    tiled_hopper(const __grid_constant__ hopper_gemm gemm, const __grid_constant__ CUtensorMap weights,
                 const __grid_constant__ CUtensorMap rows) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && TOOLKIT_HAS_HOPPER_TILES
    constexpr bool SMALL = MAX_ROWS <= HOPPER_SMALL_ROWS;
    extern __shared__ block_memory dynamic_shared[];
    block_memory &memory = dynamic_shared[0];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    if (threadIdx.x < ANNOUNCED_TILES) {
        memory.announced[threadIdx.x].init(1);
        if (threadIdx.x < MAX_BUFFERS) {
            memory.filled[threadIdx.x].init(arrivals_to_fill<Operands>(gemm));
            memory.emptied[threadIdx.x].init(TILE_BANDS);
        }
        if (threadIdx.x < TILE_STRIPS) {
            memory.summed[threadIdx.x].init(1);
        }
        fence_barriers_for_cluster();
        fence_shared_for_engines();
    } else if (threadIdx.x == WARP) {
        prefetch_map(&weights);
        prefetch_map(&rows);
    }
    __syncthreads();
    if (warp < WARPGROUP / WARP) {
        give_up_registers<SMALL ? 48 : Operands::QUANTIZED ? 40 : 56>();
        if (warp == 0) {
            fetch_weights<Operands, MAX_ROWS>(memory, gemm, &weights);
        } else {
            fetch_rows<Operands, MAX_ROWS>(memory, gemm, &rows);
        }
    } else {
        take_registers<SMALL ? 96 : Operands::QUANTIZED ? 232 : 224>();
        multiply_tiles<Operands, MAX_ROWS, ROW_STEP>(memory, gemm, warp - WARPGROUP / WARP);
    }
#endif
}

/* As [matrices][strips][2 halves][rows or bands of a half][bytes], so that one box is a tile's slice: see
 * weight_row_of. */
template <typename Operands> cudaError_t map_weights(CUtensorMap *map, const tiled_gemm &gemm) {
    constexpr unsigned UNIT_ROWS = Operands::PACKED ? BAND : 1, HALF = HOPPER_STRIP_ROWS / 2;
    constexpr unsigned BOX_BYTES = Operands::WEIGHT_BYTES / Operands::BOXES / (HOPPER_WEIGHT_ROWS / UNIT_ROWS);
    cuuint64_t rows = gemm.weight.rows, bytes = matrix_data_bytes(&gemm.weight), row_bytes = bytes / rows;
    /* CUDA 12.0 overlooks its use in the braces below. */
    [[maybe_unused]] cuuint64_t matrices = gemm.groups.tiles ? gemm.groups.matrices : 1;
    bool gated = gemm.epilogue == TILED_GATED;
    return map_array<5>(
        map, gemm.weight.data, CU_TENSOR_MAP_DATA_TYPE_UINT64,
        {UNIT_ROWS * row_bytes / MAP_WORD_BYTES, HALF / UNIT_ROWS, 2, rows / HOPPER_STRIP_ROWS, matrices},
        {UNIT_ROWS * row_bytes, gated ? bytes / 2 : HALF * row_bytes, (gated ? 1 : 2) * HALF * row_bytes, bytes},
        {BOX_BYTES / MAP_WORD_BYTES, HALF / UNIT_ROWS, 2, TILE_STRIPS, 1}, !Operands::PACKED);
}

hopper_gemm arguments_of(const tiled_gemm &gemm) {
    const matrix &weight = gemm.weight;
    bool quantized = gemm.quantized.codes, by_rows = weight.format == FORMAT_FP8_ROWS;
    bool by_tiles = is_packed(weight.format) && !is_integer(weight.format);
    hopper_gemm out = {};
    out.out = (bf16 *)gemm.out;
    out.in = (const char *)(quantized ? gemm.quantized.codes : gemm.in);
    out.in_row_bytes = weight.columns * (quantized ? 1 : sizeof(bf16));
    out.in_scales = gemm.quantized.scales;
    out.in_blocks = gemm.quantized.by_blocks ? divide_up(weight.columns, BACKEND_BLOCK_COLUMNS) : 1;
    out.sources = gemm.sources;
    out.groups = gemm.groups;
    out.rows = gemm.rows;
    out.weight_rows = weight.rows;
    out.scales = by_rows ? nullptr : weight.scales;
    out.zeros = weight.zeros;
    out.factors = by_rows ? (const float *)weight.scales : weight.factors;
    if (out.scales) {
        out.block_shift = by_tiles ? __builtin_ctz(TILE_COLUMNS) : block_shift_of(weight);
        out.blocks_across = by_tiles ? weight.columns / TILE_COLUMNS : matrix_blocks_across(&weight);
    }
    out.bias = (const bf16 *)gemm.bias;
    out.epilogue = gemm.epilogue;
    out.gate = gemm.gate;
    out.settles_inputs = gemm.settles_inputs || gemm.groups.tiles;
    return out;
}

template <typename Operands, int MAX_ROWS, int ROW_STEP = HOPPER_ROW_STEP>
cudaError_t launch_with(const tiled_gemm &gemm, tile_choice choice, kernel_queue *queue) {
    using ring = buffer_ring<Operands, MAX_ROWS>;
    int room = MULTIPROCESSOR_SHARED_BYTES / choice.resident - RESERVED_SHARED_BYTES;
    bool grouped = gemm.groups.tiles;
    hopper_gemm arguments = arguments_of(gemm);
    int tile_rows = choice.tile_rows <= RUN_ROWS ? RUN_ROWS : divide_up(choice.tile_rows, ROW_STEP) * ROW_STEP;
    arguments.buffer_bytes = ring::buffer_bytes(tile_rows);
    int row_tiles = grouped ? gemm.groups.max_count : divide_up(gemm.rows, tile_rows);
    int tiles = row_tiles * divide_up(gemm.weight.rows, HOPPER_WEIGHT_ROWS);
    arguments.tile_rows = tile_rows;
    arguments.box_rows = grouped ? std::min<int>(tile_rows, HOPPER_SMALL_ROWS) : tile_rows;
    arguments.slices = divide_up(gemm.weight.columns, Operands::COLUMNS);
    arguments.splits = choice.splits;
    arguments.buffers = MAX_BUFFERS;
    while (ring::shared_bytes(tile_rows, arguments.buffers) > room) {
        arguments.buffers--;
    }
    arguments.reads_weights_once = choice.reads_weights_once;
    int blocks = choice.splits > 1 ? tiles * choice.splits : std::min(tiles, choice.resident * queue->multiprocessors);

    CUtensorMap weights, rows;
    cuuint64_t row_bytes = arguments.in_row_bytes;
    if (cudaError_t error = map_weights<Operands>(&weights, gemm)) {
        return error;
    }
    if (cudaError_t error = map_array<2>(&rows, arguments.in, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                                         {row_bytes / MAP_WORD_BYTES, (cuuint64_t)gemm.input_rows}, {row_bytes},
                                         {LINE_BYTES / MAP_WORD_BYTES, (cuuint32_t)arguments.box_rows}, true)) {
        return error;
    }
    return launch_clusters(tiled_hopper<Operands, MAX_ROWS, ROW_STEP>, blocks, choice.splits, THREADS,
                           ring::shared_bytes(tile_rows, arguments.buffers), queue, arguments, weights, rows);
}

template <weight_format FORMAT, bool GENERAL, int ROW_STEP> auto packed_launcher(bool small) {
    return small ? launch_with<packed_operands<FORMAT, 2, GENERAL>, HOPPER_SMALL_ROWS>
                 : launch_with<packed_operands<FORMAT, 1, GENERAL>, HOPPER_MAX_ROWS, ROW_STEP>;
}

/* This must agree with hopper_row_step. Formats that are seldom met have fewer widths of wgmma, which saves time in
 * compiling. So has FP8, whose sums would otherwise not fit the registers. */
auto launcher_for(const matrix &weight, bool quantized, bool small) {
    constexpr int FINE = HOPPER_ROW_STEP, COARSE = 2 * HOPPER_ROW_STEP;
    if (quantized) {
        return small ? launch_with<fp8_operands, HOPPER_SMALL_ROWS>
                     : launch_with<fp8_operands, HOPPER_MAX_ROWS, COARSE>;
    }
    switch (weight.format) {
    case FORMAT_FP8_ROWS:
    case FORMAT_FP8_BLOCKS:
        return small ? launch_with<widened_operands, HOPPER_SMALL_ROWS>
                     : launch_with<widened_operands, HOPPER_MAX_ROWS / 2, COARSE>;
    case FORMAT_INT4:
        return weight.zeros || weight.block_columns < TILE_COLUMNS ? packed_launcher<FORMAT_INT4, true, COARSE>(small)
                                                                   : packed_launcher<FORMAT_INT4, false, FINE>(small);
    case FORMAT_INT8:
        return packed_launcher<FORMAT_INT8, true, COARSE>(small);
    case FORMAT_MXFP4:
        return packed_launcher<FORMAT_MXFP4, true, FINE>(small);
    case FORMAT_NVFP4:
        return packed_launcher<FORMAT_NVFP4, true, COARSE>(small);
    default:
        return small ? launch_with<bf16_operands<2>, HOPPER_SMALL_ROWS>
                     : launch_with<bf16_operands<1>, HOPPER_MAX_ROWS>;
    }
}

} // namespace

cudaError_t launch_tiled_hopper(const tiled_gemm *gemm, kernel_queue *queue) {
    const matrix &weight = gemm->weight;
    bool quantized = gemm->quantized.codes;
    tile_choice choice = gemm->groups.tiles ? choose_group_tiles(&weight, quantized, gemm->tile_rows)
                                            : choose_tiles(&weight, quantized, gemm->rows, queue->multiprocessors);
    return launcher_for(weight, quantized, choice.tile_rows <= HOPPER_SMALL_ROWS)(*gemm, choice, queue);
}
