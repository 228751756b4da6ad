/* The GEMM of up to BACKEND_STREAMED_ROWS rows. The input is then about as large as the weights that meet it, so each
 * warp multiplies it by two or four bands. The warps split the columns as bands.cuh shows:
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

/* TILES of the input in registers. A lane loads 16 columns of each from its quad's rows. */
template <typename Reader, int GROUPS, int TILES> struct input_tiles {
    tile_input tiles[TILES][GROUPS];

    __device__ static int vector_at(int i) {
        return i / 2 * TILE_VECTORS + Reader::input_vector(i % 2);
    }

    __device__ void load(const band_gemm &op, const unsigned (&row_starts)[GROUPS], int first_tile) {
        unsigned first = first_tile * TILE_VECTORS + vector_at(0);
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            const uint4 *mine = (const uint4 *)op.in + (row_starts[g] + first);
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) {
                int at = vector_at(i) - vector_at(0);
                tiles[i / 2][g].halves[i % 2] = first + at < op.weight.row_vectors() ? mine[at] : uint4{};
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
                staged[i / 2 * GROUP + lane_index() / QUAD][vector_at(i % 2)] = tiles[t][i / 2].halves[i % 2];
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

/* The bands of one block, as the weight and the output number their rows. */
template <int BANDS> struct band_set {
    int out_bands, first_column, out_width;

    __device__ explicit band_set(const band_gemm &op)
        : out_bands(op.epilogue == GEMM_GATED ? BANDS / 2 : BANDS), first_column(blockIdx.x * out_bands * BAND),
          out_width(op.out_width()) {}

    /* The first band stands in for those past the matrix's edge. */
    __device__ int first_row(int band) const {
        int column = first_column + (band < out_bands ? band : band - out_bands) * BAND;
        return (column < out_width ? column : first_column) + (band < out_bands ? 0 : out_width);
    }
};

/* A warp stages its input here, and at the end leaves its sums. */
template <int GROUPS, int BANDS, int DEPTH> union warp_memory {
    struct {
        uint4 gains[DEPTH * TILE_VECTORS];
        uint4 staged[GROUPS * GROUP][TILE_VECTORS + 1];
    };
    float sums[GROUPS * GROUP][BANDS * BAND + 4]; /* the first after the bands' is of the input's squares */

    __device__ void publish(const float (&fragments)[BANDS][GROUPS][4], const float (&squares)[GROUPS]) {
        int quad = lane_index() / QUAD;
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
#pragma unroll
            for (int i = 0; i < 4 * BANDS; i++) {
                sums[g * GROUP + threadIdx.x % QUAD * 2 + i % 2][i / 2 * (BAND / 2) + quad] =
                    fragments[i / 4][g][i % 4];
            }
            if (quad_sum::is_mine()) {
                sums[g * GROUP + quad][BANDS * BAND] = squares[g];
            }
        }
    }
};

/* What the threads of a block share. */
template <typename Reader, int GROUPS, int BANDS> struct block_memory {
    band_finish<Reader> finishes[BANDS];
    uint4 residual[GROUPS * GROUP][BANDS * BAND / VECTOR];
};

/* Adds the warps' sums in order, and does the epilogue. A thread makes two adjacent results of one input row. */
template <typename Reader, int GROUPS, int BANDS, typename Memory>
__device__ void finish_rows(const band_gemm &op, int rows, band_set<BANDS> set, const Memory *of_warp,
                            const block_memory<Reader, GROUPS, BANDS> &common) {
    constexpr int SHIFT = BANDS == 2 ? 4 : 5; /* of the pairs in a row */
    int shift = op.epilogue == GEMM_GATED ? SHIFT - 1 : SHIFT;
#pragma unroll 1
    for (int item = threadIdx.x; item < rows << shift; item += blockDim.x) {
        int row = item >> shift, first = (item - (row << shift)) * 2, first_up = first | BANDS / 2 * BAND;
        float2 y = {}, up = {};
        float squares = 0;
#pragma unroll 4
        for (int w = 0; w < op.weight.splits; w++) {
            const float *sums = of_warp[w].sums[row];
            float2 of_y = *(const float2 *)(sums + first), of_up = *(const float2 *)(sums + first_up);
            y = {y.x + of_y.x, y.y + of_y.y};
            up = {up.x + of_up.x, up.y + of_up.y};
            squares += sums[BANDS * BAND];
        }
        float scale = op.gains ? rms_scale(squares, op.weight.columns, op.epsilon) : 1;
        auto scaled = [&](float sum, int at) {
            const band_finish<Reader> &band = common.finishes[at / BAND];
            return sum * band.factor(at % BAND) * scale + (float)band.biases[at % BAND];
        };
        y = {scaled(y.x, first), scaled(y.y, first + 1)};
        if (op.epilogue == GEMM_GATED) {
            y = {silu_gate(y.x, scaled(up.x, first_up)), silu_gate(y.y, scaled(up.y, first_up + 1))};
        } else if (op.epilogue == GEMM_ADD) {
            const bf16 *residual = (const bf16 *)common.residual[row] + first;
            y = {y.x + (float)residual[0], y.y + (float)residual[1]};
        }
        if (int column = set.first_column + first; column < set.out_width) {
            size_t at = ((size_t)row * set.out_width + column) / 2;
            if (op.epilogue == GEMM_LOGITS) {
                ((float2 *)op.out)[at] = y;
            } else {
                ((unsigned *)op.out)[at] = pack_pair(y.x, y.y);
            }
        }
    }
}

/* The tiles of a round. bf16 needs no registers for decoding, and holds twice the bytes. */
template <typename Reader, int BANDS>
constexpr int DEPTH_OF = Reader::DEPTH *(Reader::OF_FORMAT == FORMAT_BF16 ? 2 : 1) / BANDS;

template <typename Reader, int GROUPS, int BANDS>
__global__ void __launch_bounds__(BAND_MAX_WARPS *WARP, 1)
    few_rows(band_gemm op, int rows, const batch_output *gather) {
    constexpr int DEPTH = DEPTH_OF<Reader, BANDS>;
    /* The tiles of the input that a lane has registers for. */
    constexpr int ROOM = (Reader::OF_FORMAT == FORMAT_BF16 ? 2 : 4) / GROUPS, AT_ONCE = DEPTH < ROOM ? DEPTH : ROOM;
    extern __shared__ uint4 shared[];
    auto *of_warp = (warp_memory<GROUPS, BANDS, DEPTH> *)shared;
    __shared__ block_memory<Reader, GROUPS, BANDS> common;
    let_next_kernel_start();
    int warp = warp_index();
    band_set<BANDS> set(op);
    band_round<Reader, DEPTH> rounds[BANDS];
#pragma unroll
    for (int b = 0; b < BANDS; b++) {
        rounds[b].start(op.weight, 0, set.first_row(b), warp);
    }
#pragma unroll 1
    for (int b = warp; b < BANDS; b += op.weight.splits) {
        common.finishes[b].fetch(op.weight, op.bias, 0, set.first_row(b));
    }
    prefetch_gains(op.gains, op.weight.columns);
    fetch_gains(of_warp[warp].gains, op.weight, op.gains, warp * DEPTH);
    unsigned row_starts[GROUPS];
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        int row = min(g * GROUP + lane_index() / QUAD, rows - 1);
        row_starts[g] = (gather ? gather[row].row : row) * op.weight.row_vectors();
    }
    wait_for_inputs();

    input_tiles<Reader, GROUPS, AT_ONCE> input;
    input.load(op, row_starts, warp * DEPTH);
    constexpr int ROW_VECTORS = BANDS * BAND / VECTOR;
#pragma unroll 1
    for (unsigned at = threadIdx.x; op.epilogue == GEMM_ADD && at < rows * ROW_VECTORS; at += blockDim.x) {
        int row = at / ROW_VECTORS, vector = at % ROW_VECTORS;
        op.fetch_residual((bf16 *)&common.residual[row][vector], row, set.first_column + vector * VECTOR);
    }
    float sums[BANDS][GROUPS][4] = {};
    float squares[GROUPS] = {};
    for (int tile = warp * DEPTH; tile < op.weight.tiles();) {
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            if (tile + d >= op.weight.tiles()) {
                break;
            }
            if (d % AT_ONCE == 0 && d > 0) {
                input.load(op, row_starts, tile + d);
            }
            if (d % AT_ONCE == 0 && op.gains) {
                wait_for_copies();
                __syncwarp();
                input.apply_gains(of_warp[warp].gains + d * TILE_VECTORS, squares);
            }
            input.deal(d % AT_ONCE, of_warp[warp].staged);
#pragma unroll
            for (int b = 0; b < BANDS; b++) {
                rounds[b].multiply(sums[b], tile, d, input.tiles[d % AT_ONCE]);
            }
        }
        tile += op.weight.splits * DEPTH;
        if (tile >= op.weight.tiles()) {
            break;
        }
#pragma unroll
        for (int b = 0; b < BANDS; b++) {
            rounds[b].load(op.weight, tile);
        }
        input.load(op, row_starts, tile);
        __syncwarp();
        fetch_gains(of_warp[warp].gains, op.weight, op.gains, tile);
    }

    wait_for_copies(); /* a warp without a round has not yet waited for its gains, whose place the sums take */
    __syncwarp();
    of_warp[warp].publish(sums, squares);
    __syncthreads();
    finish_rows(op, rows, set, of_warp, common);
}

template <typename Reader, int GROUPS, int BANDS>
cudaError_t launch_with(const gemm_op *op, int splits, int rows, const batch_output *gather, kernel_queue *queue) {
    int sets = divide_up(gemm_out_width(op), (op->epilogue == GEMM_GATED ? BANDS / 2 : BANDS) * BAND);
    return launch(few_rows<Reader, GROUPS, BANDS>, sets, splits * WARP,
                  splits * sizeof(warp_memory<GROUPS, BANDS, DEPTH_OF<Reader, BANDS>>), queue, band_gemm(op, splits),
                  rows, gather);
}

/* The slowest readers, which are the shallowest, gain too little from a kernel for one group to be compiled twice. */
template <typename Reader, int BANDS> auto launcher_for(int rows) {
    constexpr int FEWEST_GROUPS = DEPTH_OF<Reader, 2> == 1 ? 2 : 1;
    return rows <= GROUP ? launch_with<Reader, FEWEST_GROUPS, BANDS> : launch_with<Reader, 2, BANDS>;
}

} // namespace

cudaError_t launch_gemm_few_rows(const gemm_op *op, band_plan plan, int32_t rows, const batch_output *gather,
                                 kernel_queue *queue) {
    static_assert(BACKEND_STREAMED_ROWS == 2 * GROUP);
    return with_reader(op->weight, [&](auto reader) {
        using Reader = decltype(reader);
        /* Those of which band_choice.c may ask for four bands. */
        constexpr bool IS_DEEP = Reader::SHARING_TILES > 1 || (!is_packed(Reader::OF_FORMAT) && Reader::DEPTH == 4);
        auto launcher = plan.bands == 4 ? launcher_for < Reader,
             IS_DEEP ? 4 : 2 > (rows) : launcher_for<Reader, 2>(rows);
        return launcher(op, plan.splits, rows, gather, queue);
    });
}
