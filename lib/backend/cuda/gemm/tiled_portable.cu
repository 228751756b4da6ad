/* The tiled GEMM that every GPU runs, by mma.sync and cp.async. It is built for tiles with so few rows that reading the
 * weights is most of the cost.
 *
 * A block multiplies one tile of input rows by one slab of a matrix's rows. The weights are the mma's tall operand, so
 * that the input comes in groups of only eight rows, and a tile pays just for the groups that it has.
 *
 *                  columns ->                A warp takes two bands of 16 weight rows: a gate's and its `up`'s, or two
 *             +--------+--------+--          neighbours. Where slabs would be too few or too long for the device,
 *     slab    | warp 0 | warp 1 |            several warps take turns along the same bands, and their sums are added
 *             | warp 2 | warp 3 |  next      in order at the end.
 *             +--------+--------+  stage
 *     tile    |   input rows    |            The stages go round a ring in shared memory, which then passes the sums
 *             +-----------------+--          to threads that store whole vectors of a row.
 *
 * Several blocks share a multiprocessor, so that one's start and end hide behind the loads of the others. */
#include "lib/backend/cuda/gemm/staged_weights.cuh"
#include "lib/backend/cuda/gemm/tiles.h"

namespace {

constexpr int GROUP = 8; /* input rows: the n of an mma */
constexpr int MAX_GROUPS = PORTABLE_TILE_ROWS / GROUP;
constexpr int WARP_ROWS = WARP_BANDS * BAND;
constexpr int MAX_THREADS = PORTABLE_MAX_WARPS * WARP;
constexpr int SUM_STRIDE = WARP_ROWS + 4; /* floats from one input row's sums to the next, clear of bank conflicts */
constexpr int BUNDLE_TILES = 8; /* that meet a slab at the same time, so that those of one matrix share its reading */

struct tiled_arguments {
    staged_matrix weight;
    const row_tile *tiles;
    const int32_t *tile_count, *sources;
    const uint4 *in;
    void *out;
    const bf16 *bias;
    int rows, tile_rows, max_tiles, out_width;
    int split_shift, stages, stage_columns, stage_bytes, row_bytes;
    tiled_epilogue epilogue;
    gate_function gate;
    bool knows_tiles_early;

    /* It has no rows if the step has fewer tiles. */
    __device__ row_tile tile_at(int index) const {
        if (!tiles) {
            return {0, index * tile_rows, min(rows - index * tile_rows, tile_rows)};
        }
        const row_tile *tile = tiles + min(index, max_tiles - 1);
        row_tile found = {__ldcg(&tile->matrix), __ldcg(&tile->first_row), __ldcg(&tile->rows)};
        return index < __ldcg(tile_count) ? found : row_tile{};
    }

    /* Of the output, for each warp across a slab. */
    __host__ __device__ int warp_columns() const {
        return epilogue == TILED_GATED ? BAND : WARP_ROWS;
    }

    __device__ band_pair bands_at(int matrix, int column) const {
        bool gated = epilogue == TILED_GATED;
        return {matrix,
                {column, column + (gated ? out_width : BAND)},
                {out_width - column, out_width - column - (gated ? 0 : BAND)}};
    }
};

/* A thread copies the same vector of RUN adjacent rows of the tile at a time. The stage's other rows stay as they are,
 * which is harmless, since each row is its own column of an mma. */
struct input_copier {
    static constexpr int RUN = 4;
    unsigned starts;
    int first_row, row_step, offset, first_column;

    /* `row_starts` will say where each row of the tile starts in the input, in vectors. */
    __device__ input_copier(const tiled_arguments &op, const unsigned *row_starts, int to_inputs) {
        int shift = __ffs(op.stage_columns / VECTOR) - 1, vector = threadIdx.x & ((1 << shift) - 1);
        starts = kept(shared_address(row_starts));
        first_row = kept((threadIdx.x >> shift) * RUN);
        row_step = kept((blockDim.x >> shift) * RUN);
        offset = kept(to_inputs + vector * VECTOR_BYTES);
        first_column = kept(vector * VECTOR);
    }

    __device__ void copy(const tiled_arguments &op, unsigned stage, int column, int rows) const {
        unsigned mine = column + first_column;
#pragma unroll 1
        for (int row = first_row; row < rows && column < op.weight.columns; row += row_step) {
            uint4 run = *in_shared<uint4>(starts + row * sizeof(unsigned));
#pragma unroll
            for (int i = 0; i < RUN; i++) {
                if (row + i < rows) {
                    copy_async(in_shared(stage + offset + (row + i) * op.row_bytes),
                               op.in + (word_of(run, i) + mine / VECTOR), mine < op.weight.columns);
                }
            }
        }
    }
};

__device__ void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Until the oldest stage of a ring has arrived, of which all stages but one are on their way. */
__device__ void wait_for_stage(int stages) {
    if (stages == 2) {
        asm volatile("cp.async.wait_group 0;" ::: "memory");
    } else {
        asm volatile("cp.async.wait_group 1;" ::: "memory");
    }
}

/* `inputs` is the lane's place in the tile's first group of rows. */
template <typename Weights, int GROUPS>
__device__ void multiply_tile(float (&sums)[GROUPS][WARP_BANDS][4], const tile_fragments &a, unsigned stage, int tile,
                              unsigned inputs, int row_bytes, int rows) {
    constexpr int RUN = Weights::SCALED_STEPS ? Weights::SCALED_STEPS : TILE_STEPS;
    constexpr int TOGETHER = GROUPS > 1 ? 2 : 1; /* each mma waits for the last on its sums, so more sums hide more */
    float scales[WARP_BANDS][TILE_STEPS / RUN];
    if constexpr (Weights::SCALED_STEPS > 0) {
#pragma unroll
        for (int i = 0; i < WARP_BANDS * TILE_STEPS; i += RUN) {
            scales[i / TILE_STEPS][i % TILE_STEPS / RUN] =
                Weights::scale_of(stage, i / TILE_STEPS, tile, i % TILE_STEPS);
        }
    }
#pragma unroll
    for (int first_group = 0; first_group < GROUPS; first_group += TOGETHER) {
        if (first_group > 0 && first_group * GROUP >= rows) {
            break;
        }
        tile_inputs b[TOGETHER];
#pragma unroll
        for (int g = 0; g < TOGETHER; g++) {
            Weights::load_inputs(b[g], inputs + (first_group + g) * GROUP * row_bytes);
        }
#pragma unroll
        for (int first = 0; first < TILE_STEPS; first += RUN) {
            float run[TOGETHER][WARP_BANDS][4] = {};
#pragma unroll
            for (int i = 0; i < RUN * WARP_BANDS * TOGETHER; i++) {
                int g = i % TOGETHER, band = i / TOGETHER % WARP_BANDS, step = first + i / (TOGETHER * WARP_BANDS);
                mma(Weights::SCALED_STEPS ? run[g][band] : sums[first_group + g][band], a[band][step], b[g][step].x,
                    b[g][step].y);
            }
            if constexpr (Weights::SCALED_STEPS > 0) {
#pragma unroll
                for (int i = 0; i < TOGETHER * WARP_BANDS * 4; i++) {
                    int g = i / (WARP_BANDS * 4), band = i / 4 % WARP_BANDS;
                    sums[first_group + g][band][i % 4] += run[g][band][i % 4] * scales[band][first / RUN];
                }
            }
        }
    }
}

/* What turns a weight row's sum into its result. */
struct __align__(8) row_finish {
    float factor, bias;
};

/* `of_warps` is [warps, tile_rows, SUM_STRIDE]. It is the same for every format, so it is compiled only once. */
__device__ __noinline__ void store_results(const tiled_arguments &op, const float *of_warps, int first_row, int rows) {
    bool gated = op.epilogue == TILED_GATED;
    int warp_shift = gated ? 1 : 2, slab_shift = warp_shift + __ffs(blockDim.x / WARP) - 1 - op.split_shift;
    int vector = threadIdx.x & ((1 << slab_shift) - 1), column = ((blockIdx.y << slab_shift) + vector) * VECTOR;
    const float *first = of_warps + (vector >> warp_shift << op.split_shift) * op.tile_rows * SUM_STRIDE +
                         (vector & ((1 << warp_shift) - 1)) * VECTOR;
    for (int row = threadIdx.x >> slab_shift; row < rows && column < op.out_width; row += blockDim.x >> slab_shift) {
        auto sum_splits = [&](float(&y)[VECTOR], int offset) {
#pragma unroll 1
            for (int split = 0; split < 1 << op.split_shift; split++) {
                const float4 *from = (const float4 *)(first + (split * op.tile_rows + row) * SUM_STRIDE + offset);
                float4 low = from[0], high = from[1];
                y[0] += low.x, y[1] += low.y, y[2] += low.z, y[3] += low.w;
                y[4] += high.x, y[5] += high.y, y[6] += high.z, y[7] += high.w;
            }
        };
        size_t at = (size_t)(first_row + row) * op.out_width + column;
        float y[VECTOR] = {}, up[VECTOR] = {};
        sum_splits(y, 0);
        if (op.epilogue == TILED_FLOATS) {
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                if (column + e < op.out_width) {
                    ((float *)op.out)[at + e] = y[e];
                }
            }
            continue;
        }
        uint4 *out = (uint4 *)op.out + at / VECTOR;
        if (gated) {
            sum_splits(up, BAND);
            *out = pack_vector([&](int e) { return apply_gate(op.gate, y[e], up[e]); });
        } else {
            uint4 before = op.epilogue == TILED_ADD ? *out : uint4{};
            *out = pack_vector([&](int e) { return y[e] + element_of(before, e); });
        }
    }
}

/* The grid is [tiles of a bundle, slabs, bundles]. The bounds leave registers for 16 warps on a multiprocessor, or for
 * 12 with the sums of the largest tiles. */
template <typename Weights, int GROUPS>
__global__ void __launch_bounds__((GROUPS < MAX_GROUPS ? 16 : 12) * WARP, 1)
    tiled_portable(const __grid_constant__ tiled_arguments op) {
    extern __shared__ __align__(LINE_BYTES) char ring[];
    __shared__ __align__(16) unsigned input_starts[PORTABLE_TILE_ROWS]; /* in vectors */
    __shared__ row_finish finishes[MAX_THREADS];
    const staged_matrix &weight = op.weight;
    if (!op.knows_tiles_early) {
        wait_for_inputs();
    }
    row_tile tile = op.tile_at(blockIdx.z * gridDim.x + blockIdx.x);
    if (tile.rows <= 0) {
        wait_for_inputs(); /* even if no block has work, the next kernel may count on this one's wait */
        return;
    }
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    int split = warp & ((1 << op.split_shift) - 1), first_column = kept(split * Weights::COLUMNS);
    band_pair bands = op.bands_at(tile.matrix, ((blockIdx.y * warps + warp) >> op.split_shift) * op.warp_columns());
    Weights weights(weight, bands, lane);

    /* A stage has each warp's weights, and then the input's rows. A thread knows it by where its warp's part starts. */
    unsigned first_stage = kept(shared_address(ring) + warp * Weights::BYTES);
    int to_inputs = (warps - warp) * Weights::BYTES, ahead = (op.stages - 1) * op.stage_columns;
    int read_offset = kept(to_inputs + first_column * (int)sizeof(bf16) + Weights::input_offset(op.row_bytes, lane));
    input_copier inputs(op, input_starts, to_inputs);
    auto copy_weights = [&](unsigned stage, int column) {
        if (column + first_column < weight.columns) {
            weights.copy(stage, weight, column + first_column);
        }
    };

#pragma unroll 1
    for (int stage = 0; stage < op.stages - 1; stage++) {
        copy_weights(first_stage + stage * op.stage_bytes, stage * op.stage_columns);
    }
    int rows_left = lane < BAND ? bands.rows_left[0] : bands.rows_left[1];
    size_t my_row = bands.first_row(weight, lane >= BAND) + (lane % BAND < rows_left ? lane % BAND : 0);
    row_finish my_finish = {Weights::row_factor(weight, my_row), op.bias && split == 0 ? (float)op.bias[my_row] : 0};
    /* Whatever the kernels before have written is complete for the next kernel too: see row_groups.are_settled. */
    wait_for_inputs();
    let_next_kernel_start();
    for (int row = threadIdx.x; row < tile.rows; row += blockDim.x) {
        int source = op.sources ? op.sources[tile.first_row + row] : tile.first_row + row;
        input_starts[row] = (unsigned)source * (weight.columns / VECTOR);
    }
    __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage < op.stages - 1; stage++) {
        inputs.copy(op, first_stage + stage * op.stage_bytes, stage * op.stage_columns, tile.rows);
        commit_copies();
    }
    finishes[threadIdx.x] = my_finish;

    float sums[GROUPS][WARP_BANDS][4] = {};
    unsigned last_stage = first_stage + (op.stages - 1) * op.stage_bytes, stage = first_stage, spent = last_stage;
    for (int column = 0; column < weight.columns; column += op.stage_columns) {
        wait_for_stage(op.stages);
        __syncthreads(); /* everyone's copies of this stage are there, and nobody reads the one before any more */
        copy_weights(spent, column + ahead);
        inputs.copy(op, spent, column + ahead, tile.rows);
        commit_copies();
#pragma unroll
        for (int t = 0; t < Weights::COLUMNS / TILE_COLUMNS; t++) {
            if (int mine = column + first_column + t * TILE_COLUMNS; mine < weight.columns) {
                tile_fragments a;
                weights.decode(a, stage, weight, t, mine);
                multiply_tile<Weights>(sums, a, stage, t, stage + read_offset + t * TILE_COLUMNS * sizeof(bf16),
                                       op.row_bytes, tile.rows);
            }
        }
        spent = stage;
        stage = stage == last_stage ? first_stage : stage + op.stage_bytes;
    }

    __syncthreads();
    float *mine = (float *)ring + (warp * op.tile_rows + lane % QUAD * 2) * SUM_STRIDE + lane / QUAD;
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        if (g * GROUP >= tile.rows) {
            break;
        }
#pragma unroll
        for (int i = 0; i < WARP_BANDS * 4; i++) {
            int weight_row = i / 2 * (BAND / 2);
            row_finish finish = finishes[warp * WARP_ROWS + weight_row + lane / QUAD];
            mine[(g * GROUP + i % 2) * SUM_STRIDE + weight_row] =
                fmaf(sums[g][i / 4][i % 4], finish.factor, finish.bias);
        }
    }
    __syncthreads();
    store_results(op, (const float *)ring, tile.first_row, tile.rows);
}

template <typename Weights> cudaError_t launch_for(const tiled_gemm *gemm, portable_shape shape, kernel_queue *queue) {
    const matrix &weight = gemm->weight;
    static_assert(Weights::BYTES <= Weights::CODE_BYTES + PORTABLE_SCALE_BYTES);
    const row_groups &groups = gemm->groups;
    int tiles = groups.tiles ? groups.max_count : divide_up(gemm->rows, gemm->tile_rows);
    int row_bytes = Weights::COLUMNS * shape.splits * sizeof(bf16) + Weights::INPUT_PAD_BYTES;
    tiled_arguments op = {
        {(const char *)weight.data, (const char *)weight.scales, weight.zeros, weight.factors, weight.column_blocks,
         weight.rows, weight.columns, format_is_quantized(weight.format) ? matrix_blocks_across(&weight) : 0,
         block_shift_of(weight)},
        groups.tiles,
        groups.count,
        gemm->sources,
        (const uint4 *)gemm->in,
        gemm->out,
        (const bf16 *)gemm->bias,
        gemm->rows,
        gemm->tile_rows,
        tiles,
        gemm->epilogue == TILED_GATED ? weight.rows / 2 : weight.rows,
        __builtin_ctz(shape.splits),
        shape.stages,
        Weights::COLUMNS * shape.splits,
        divide_up(shape.warps * Weights::BYTES + gemm->tile_rows * row_bytes, LINE_BYTES) * LINE_BYTES,
        row_bytes,
        gemm->epilogue,
        gemm->gate,
        !groups.tiles || groups.are_settled};
    size_t shared_bytes =
        max(shape.stages * op.stage_bytes, shape.warps * gemm->tile_rows * SUM_STRIDE * (int)sizeof(float));
    int bundle = min(tiles, BUNDLE_TILES),
        slabs = divide_up(op.out_width, shape.warps / shape.splits * op.warp_columns());
    auto kernel = gemm->tile_rows == GROUP               ? tiled_portable<Weights, 1>
                  : gemm->tile_rows < PORTABLE_TILE_ROWS ? tiled_portable<Weights, MAX_GROUPS / 2>
                                                         : tiled_portable<Weights, MAX_GROUPS>;
    return launch(kernel, dim3(bundle, slabs, divide_up(tiles, bundle)), shape.warps * WARP, shared_bytes, queue, op);
}

template <weight_format FORMAT> auto integer_launcher(const matrix &weight) {
    return weight.column_blocks ? launch_for<staged_packed<FORMAT, true>> : launch_for<staged_packed<FORMAT>>;
}

auto launcher_for(const matrix &weight) {
    switch (weight.format) {
    case FORMAT_FP8_ROWS:
        return launch_for<staged_fp8<0>>;
    case FORMAT_FP8_BLOCKS:
        return weight.block_columns >= TILE_COLUMNS ? launch_for<staged_fp8<TILE_STEPS>> : launch_for<staged_fp8<1>>;
    case FORMAT_INT4:
        return integer_launcher<FORMAT_INT4>(weight);
    case FORMAT_INT8:
        return integer_launcher<FORMAT_INT8>(weight);
    case FORMAT_MXFP4:
        return launch_for<staged_packed<FORMAT_MXFP4>>;
    case FORMAT_NVFP4:
        return launch_for<staged_packed<FORMAT_NVFP4>>;
    default:
        return launch_for<staged_bf16>;
    }
}

} // namespace

cudaError_t launch_tiled_portable(const tiled_gemm *gemm, kernel_queue *queue) {
    int32_t tiles = gemm->groups.tiles ? gemm->groups.max_count : divide_up(gemm->rows, gemm->tile_rows);
    /* The shape sets the order of the sums. A router's must be the same on all ranks, even if their GPUs differ in
     * size. */
    constexpr int ROUTER_MULTIPROCESSORS = 132;
    int32_t multiprocessors = gemm->epilogue == TILED_FLOATS ? ROUTER_MULTIPROCESSORS : queue->multiprocessors;
    portable_shape shape = choose_portable_shape(&gemm->weight, gemm->tile_rows, tiles, multiprocessors);
    return launcher_for(gemm->weight)(gemm, shape, queue);
}
