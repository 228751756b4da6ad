/* The GEMM of up to BACKEND_STREAMED_ROWS rows with a quantized matrix. The input is then as large as the weights that
 * meet it, so each warp multiplies it by several bands:
 *
 *     band 0   | warp 0 | warp 1 | ... |      In a gated GEMM the first half of the bands are the gate's,
 *     band 1   | warp 0 | warp 1 | ... |      and the rest are the same bands of `up`.
 *     input    | 8 or 16 rows, which each quad of lanes loads one or two of
 *
 * A packed format needs its input in the natural order of k, which a trip through the warp's shared memory gives it.
 * At the end the warps' sums are added in order. */
#include "lib/backend/cuda/gemm/bands.cuh"

namespace {

constexpr int GROUP = 8; /* input rows: the n of an mma */

/* A lane loads 16 adjacent columns of its quad's row. */
template <typename Reader, int GROUPS, int TILES> struct input_tiles {
    tile_input tiles[TILES][GROUPS];

    __device__ static int vector_at(int i) {
        return i / 2 * TILE_VECTORS + threadIdx.x % QUAD * 2 + i % 2;
    }

    __device__ void load(const band_gemm &op, const unsigned (&row_starts)[GROUPS], int first_tile) {
        unsigned first = first_tile * TILE_VECTORS + vector_at(0);
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            const uint4 *mine = (const uint4 *)op.in + (row_starts[g] + first);
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) {
                int at = i / 2 * TILE_VECTORS;
                tiles[i / 2][g].halves[i % 2] = first + at < op.weight.row_vectors() ? mine[at + i % 2] : uint4{};
            }
        }
    }

    /* The lane for which quad_sum::is_mine() gets the squares of its quad's rows. */
    __device__ void apply_gains(const uint4 *gains, float (&squares)[GROUPS]) {
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            quad_sum sum;
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) {
                uint4 &x = tiles[i / 2][g].halves[i % 2];
                sum.add(x, x);
                x = multiply(x, gains[vector_at(i)]);
            }
            squares[g] += sum.value();
        }
    }

    /* Makes tile t ready for the reader. */
    __device__ void deal(int t, uint4 (*staged)[TILE_VECTORS + 1]) {
        if constexpr (is_packed(Reader::OF_FORMAT)) {
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 2 * GROUPS; i++) {
                staged[i / 2 * GROUP + lane_index() / QUAD][threadIdx.x % QUAD * 2 + i % 2] =
                    tiles[t][i / 2].halves[i % 2];
            }
            __syncwarp();
        }
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            uint4 &x = tiles[t][i / 2].halves[i % 2];
            x = is_packed(Reader::OF_FORMAT)
                    ? load_matrices(&staged[i / 2 * GROUP + threadIdx.x % GROUP][i % 2 * 4 + lane_index() / GROUP])
                    : input_for<Reader>(x);
        }
    }
};

/* A warp stages its input here, and at the end leaves its sums. */
template <int GROUPS, int BANDS, int DEPTH> union warp_memory {
    struct {
        uint4 gains[DEPTH * TILE_VECTORS];
        uint4 staged[GROUPS * GROUP][TILE_VECTORS + 1];
    };
    float sums[GROUPS * GROUP][BANDS * BAND + 4]; /* the first after the bands' is of the input's squares */
};

/* The grid is [sets of bands, sets of rows]. */
template <typename Reader, int GROUPS, int BANDS, int LOADS, int INPUTS, int THREADS, int BLOCKS>
__global__ void __launch_bounds__(THREADS, BLOCKS) bands_few_rows(band_gemm op, int rows, const batch_output *gather) {
    constexpr int DEPTH = Reader::DEPTH * LOADS / BAND_LOADS / BANDS,
                  AT_ONCE = DEPTH < INPUTS / GROUPS ? DEPTH : INPUTS / GROUPS;
    extern __shared__ uint4 shared[];
    auto *of_warp = (warp_memory<GROUPS, BANDS, DEPTH> *)shared;
    __shared__ band_finish<Reader> finishes[BANDS];
    __shared__ uint4 residual[GROUPS * GROUP][BANDS * BAND / VECTOR];
    let_next_kernel_start();
    int warp = warp_index(), quad = lane_index() / QUAD, splits = op.weight.plan.splits;
    int out_bands = op.epilogue == GEMM_GATED ? BANDS / 2 : BANDS;
    auto first_column = [&](int band) {
        return (blockIdx.x * out_bands + (band < out_bands ? band : band - out_bands)) * BAND;
    };
    auto first_row = [&](int band) {
        return min(first_column(band), op.out_width() - BAND) + (band < out_bands ? 0 : op.out_width());
    };

    band_round<Reader, DEPTH> rounds[BANDS];
#pragma unroll
    for (int b = 0; b < BANDS; b++) {
        rounds[b].start(op.weight, 0, first_row(b), warp);
        if (warp == 0) {
            finishes[b].fetch(op.weight, op.bias, 0, first_row(b));
        }
    }
    prefetch_gains(op.gains, op.weight.columns);
    fetch_gains(of_warp[warp].gains, op.weight, op.gains, warp * DEPTH);
    unsigned row_starts[GROUPS];
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        int row = min(g * GROUP + quad, rows - 1);
        row_starts[g] = (gather ? gather[row].row : row) * op.weight.row_vectors();
    }
    wait_for_inputs();

#pragma unroll 1
    for (int at = threadIdx.x; at < rows * (BANDS * BAND / VECTOR); at += blockDim.x) {
        int row = at / (BANDS * BAND / VECTOR), vector = at % (BANDS * BAND / VECTOR);
        op.fetch_residual((bf16 *)&residual[row][vector], row, first_column(0) + vector * VECTOR);
    }
    float sums[BANDS][GROUPS][4] = {};
    float squares[GROUPS] = {};
    for (int tile = warp * DEPTH; tile < op.weight.tiles();) {
        input_tiles<Reader, GROUPS, AT_ONCE> input;
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            if (tile + d >= op.weight.tiles()) {
                break;
            }
            if (d % AT_ONCE == 0) {
                input.load(op, row_starts, tile + d);
                if (op.gains) {
                    wait_for_copies();
                    __syncwarp();
                    input.apply_gains(of_warp[warp].gains + d * TILE_VECTORS, squares);
                }
            }
            input.deal(d % AT_ONCE, of_warp[warp].staged);
#pragma unroll
            for (int b = 0; b < BANDS; b++) {
                rounds[b].multiply(sums[b], tile, d, input.tiles[d % AT_ONCE]);
            }
        }
        tile += splits * DEPTH;
        if (tile >= op.weight.tiles()) {
            break;
        }
#pragma unroll
        for (int b = 0; b < BANDS; b++) {
            rounds[b].advance(op.weight, tile);
        }
        __syncwarp();
        fetch_gains(of_warp[warp].gains, op.weight, op.gains, tile);
    }

    wait_for_copies(); /* a warp without a round has not yet waited for its gains, whose place the sums take */
    __syncwarp();
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
#pragma unroll
        for (int i = 0; i < 4 * BANDS; i++) {
            of_warp[warp].sums[g * GROUP + threadIdx.x % QUAD * 2 + i % 2][i / 2 * (BAND / 2) + quad] =
                sums[i / 4][g][i % 4];
        }
        if (quad_sum::is_mine()) {
            of_warp[warp].sums[g * GROUP + quad][BANDS * BAND] = squares[g];
        }
    }
    __syncthreads();

    /* A warp finishes two bands of one input row at a time: a gate's and its `up`, or two that are alike. */
    for (int item = warp; item < rows * (BANDS / 2); item += splits) {
        int row = item / (BANDS / 2), band = item % (BANDS / 2) + lane_index() / BAND * (BANDS / 2);
        int i = threadIdx.x % BAND;
        float offset = (float)finishes[band].biases[i] + (float)((const bf16 *)residual[row])[band * BAND + i];
        float y = 0, all_squares = 0;
#pragma unroll 4
        for (int w = 0; w < splits; w++) {
            y += of_warp[w].sums[row][band * BAND + i];
            all_squares += of_warp[w].sums[row][BANDS * BAND];
        }
        y = y * finishes[band].factor(i) * (op.gains ? rms_scale(all_squares, op.weight.columns, op.epsilon) : 1) +
            offset;
        float up = __shfl_down_sync(ALL_LANES, y, BAND);
        if (band < out_bands && first_column(band) < op.out_width()) {
            op.store(row, first_column(band) + i, y, up);
        }
    }
}

template <typename Reader, int GROUPS, int BANDS, int LOADS, int INPUTS, int THREADS = 512, int BLOCKS = 1>
cudaError_t launch_with(const gemm_op *op, band_plan plan, int rows, const batch_output *gather, kernel_queue *queue) {
    if (plan.splits * WARP > THREADS)
        return cudaErrorInvalidValue;
    return launch(bands_few_rows<Reader, GROUPS, BANDS, LOADS, INPUTS, THREADS, BLOCKS>,
                  divide_up(op->weight.rows, BANDS * BAND), plan.splits * WARP,
                  plan.splits * sizeof(warp_memory<GROUPS, BANDS, Reader::DEPTH * LOADS / BAND_LOADS / BANDS>), queue,
                  band_gemm(op, plan), rows, gather);
}

} // namespace

cudaError_t launch_bands_few_rows(const gemm_op *op, band_plan plan, int32_t rows, const batch_output *gather,
                                  kernel_queue *queue) {
    return with_reader(op->weight, [&](auto reader) {
        using Reader = decltype(reader);
#ifdef VARIANTS
        if constexpr (std::is_same_v<Reader, row_major_reader<FORMAT_FP8_ROWS>> ||
                      std::is_same_v<Reader, packed_reader<FORMAT_INT4, blocking::WIDE, false>>) {
#define V(n, ...)                                                                                                      \
    if (plan.variant == n)                                                                                             \
        return (rows <= GROUP ? launch_with<Reader, 1, __VA_ARGS__>                                                    \
                              : launch_with<Reader, 2, __VA_ARGS__>)(op, plan, rows, gather, queue);
            V(1, 2, 16, 2) V(2, 4, 8, 2) V(3, 2, 8, 2, 256, 3)
        }
#endif
        return (rows <= GROUP ? launch_with<Reader, 1, 2, 8, 4> : launch_with<Reader, 2, 2, 8, 4>)(op, plan, rows,
                                                                                                   gather, queue);
    });
}
