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
#include "lib/backend/cuda/runtime/hopper.cuh"

namespace {

constexpr int GROUP = 8; /* input rows: the n of an mma */

/* A lane loads 16 adjacent columns of its quad's row. */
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

    __device__ band_set(const band_gemm &op, int index)
        : out_bands(op.epilogue == GEMM_GATED ? BANDS / 2 : BANDS), first_column(index * out_bands * BAND),
          out_width(op.out_width()) {}

    /* The first band stands in for those past the matrix's edge. */
    __device__ int first_row(int band) const {
        int column = first_column + (band < out_bands ? band : band - out_bands) * BAND;
        return (column < out_width ? column : first_column) + (band < out_bands ? 0 : out_width);
    }
};

/* A warp stages its input here, and at the end leaves its sums. */
template <int GROUPS, int BANDS, int DEPTH> union warp_memory {
    static constexpr int SUM_VECTORS = BANDS * BAND / 4 + 1; /* the last starts with the input's squares */
    struct {
        uint4 gains[DEPTH * TILE_VECTORS];
        uint4 staged[GROUPS * GROUP][TILE_VECTORS + 1];
    };
    float4 sums[GROUPS * GROUP][SUM_VECTORS];

    __device__ void publish(const float (&fragments)[BANDS][GROUPS][4], const float (&squares)[GROUPS]) {
        int quad = lane_index() / QUAD;
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
#pragma unroll
            for (int i = 0; i < 4 * BANDS; i++) {
                ((float *)sums[g * GROUP + threadIdx.x % QUAD * 2 + i % 2])[i / 2 * (BAND / 2) + quad] =
                    fragments[i / 4][g][i % 4];
            }
            if (quad_sum::is_mine()) {
                sums[g * GROUP + quad][SUM_VECTORS - 1].x = squares[g];
            }
        }
    }
};

__device__ inline float4 add(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

/* Over what the cluster's blocks have at this place of their shared memory. */
__device__ inline float4 cluster_sum(const float4 &mine, int parts) {
    float4 sum = mine;
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
    for (int part = 1; part < parts; part++) {
        sum = add(sum, load_from_block(&mine.x, part));
    }
#endif
    return sum;
}

template <typename Reader, int GROUPS, int BANDS, int LOADS, int INPUTS, int THREADS, int BLOCKS>
__global__ void __launch_bounds__(THREADS, BLOCKS) bands_few_rows(band_gemm op, int rows, const batch_output *gather) {
    constexpr int DEPTH = divide_up(Reader::DEPTH * LOADS / BAND_LOADS, BANDS),
                  AT_ONCE = DEPTH < INPUTS / GROUPS ? DEPTH : INPUTS / GROUPS;
    using memory = warp_memory<GROUPS, BANDS, DEPTH>;
    extern __shared__ uint4 shared[];
    memory *of_warp = (memory *)shared;
    __shared__ band_finish<Reader> finishes[BANDS];
    __shared__ uint4 residual[GROUPS * GROUP][BANDS * BAND / VECTOR];
    let_next_kernel_start();
    int warp = warp_index(), splits = op.weight.plan.splits, parts = op.weight.plan.parts,
        part = blockIdx.x & (parts - 1);
    int split = part * splits + warp;
    band_set<BANDS> set(op, blockIdx.x / parts);

    band_round<Reader, DEPTH> rounds[BANDS];
#pragma unroll
    for (int b = 0; b < BANDS; b++) {
        rounds[b].start(op.weight, 0, set.first_row(b), split);
        if (split == 0) {
            finishes[b].fetch(op.weight, op.bias, 0, set.first_row(b));
        }
    }
    prefetch_gains(op.gains, op.weight.columns);
    fetch_gains(of_warp[warp].gains, op.weight, op.gains, split * DEPTH);
    unsigned row_starts[GROUPS];
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
        int row = min(g * GROUP + lane_index() / QUAD, rows - 1);
        row_starts[g] = (gather ? gather[row].row : row) * op.weight.row_vectors();
    }
    wait_for_inputs();

#pragma unroll 1
    for (unsigned at = threadIdx.x; op.epilogue == GEMM_ADD && part == 0 && at < rows * (BANDS * BAND / VECTOR);
         at += blockDim.x) {
        int row = at / (BANDS * BAND / VECTOR), vector = at % (BANDS * BAND / VECTOR);
        op.fetch_residual((bf16 *)&residual[row][vector], row, set.first_column + vector * VECTOR);
    }
    float sums[BANDS][GROUPS][4] = {};
    float squares[GROUPS] = {};
    for (int tile = split * DEPTH; tile < op.weight.tiles();) {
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
        tile += parts * splits * DEPTH;
        if (tile >= op.weight.tiles()) {
            break;
        }
#pragma unroll
        for (int b = 0; b < BANDS; b++) {
            rounds[b].load(op.weight, tile);
        }
        __syncwarp();
        fetch_gains(of_warp[warp].gains, op.weight, op.gains, tile);
    }

    wait_for_copies(); /* a warp without a round has not yet waited for its gains, whose place the sums take */
    __syncwarp();
    of_warp[warp].publish(sums, squares);
    __syncthreads();
    auto &totals = of_warp[0].sums;
#pragma unroll 1
    for (int at = threadIdx.x; at < rows * memory::SUM_VECTORS; at += blockDim.x) {
        float4 sum = {};
#pragma unroll 4
        for (int w = 0; w < splits; w++) {
            sum = add(sum, ((const float4 *)of_warp[w].sums)[at]);
        }
        ((float4 *)totals)[at] = sum;
    }
#if __CUDA_ARCH__ >= 900
    if (parts > 1) {
        sync_cluster();
    } else
#endif
        __syncthreads();

    /* A thread finishes four adjacent results of one input row. */
    int shift = __ffs(set.out_bands * BAND / 4) - 1;
#pragma unroll 1
    for (int item = threadIdx.x; part == 0 && item < rows << shift; item += blockDim.x) {
        int row = item >> shift, first = (item - (row << shift)) * 4;
        float scale = op.gains ? rms_scale(cluster_sum(totals[row][memory::SUM_VECTORS - 1], parts).x,
                                           op.weight.columns, op.epsilon)
                               : 1;
        auto finish = [&](float(&y)[4], int at) {
            float4 sum = cluster_sum(totals[row][at / 4], parts);
            const band_finish<Reader> &band = finishes[at / BAND];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                y[i] = (&sum.x)[i] * band.factor(at % BAND + i) * scale + (float)band.biases[at % BAND + i];
            }
        };
        float y[4], other[4];
        finish(y, first);
        if (op.epilogue == GEMM_GATED) {
            finish(other, first + BANDS / 2 * BAND);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            y[i] = op.epilogue == GEMM_GATED ? silu_gate(y[i], other[i])
                   : op.epilogue == GEMM_ADD ? y[i] + (float)((const bf16 *)residual[row])[first + i]
                                             : y[i];
        }
        if (set.first_column + first < set.out_width) {
            size_t at = ((size_t)row * set.out_width + set.first_column + first) / 4;
            if (op.epilogue == GEMM_LOGITS) {
                ((float4 *)op.out)[at] = {y[0], y[1], y[2], y[3]};
            } else {
                ((uint2 *)op.out)[at] = {pack_pair(y[0], y[1]), pack_pair(y[2], y[3])};
            }
        }
    }
#if __CUDA_ARCH__ >= 900
    if (parts > 1) {
        meet_cluster();
    }
#endif
}

template <typename Reader, int GROUPS, int BANDS, int LOADS, int INPUTS, int THREADS = 512, int BLOCKS = 1>
cudaError_t launch_with(const gemm_op *op, band_plan plan, int rows, const batch_output *gather, kernel_queue *queue) {
    int sets = divide_up(gemm_out_width(op), (op->epilogue == GEMM_GATED ? BANDS / 2 : BANDS) * BAND);
    return launch_clusters(bands_few_rows<Reader, GROUPS, BANDS, LOADS, INPUTS, THREADS, BLOCKS>, sets * plan.parts,
                           plan.parts, plan.splits * WARP,
                           plan.splits *
                               sizeof(warp_memory<GROUPS, BANDS, divide_up(Reader::DEPTH * LOADS / BAND_LOADS, BANDS)>),
                           queue, band_gemm(op, plan), rows, gather);
}

} // namespace

cudaError_t launch_bands_few_rows(const gemm_op *op, band_plan plan, int32_t rows, const batch_output *gather,
                                  kernel_queue *queue) {
    return with_reader(op->weight, [&](auto reader) {
        using Reader = decltype(reader);
#ifdef VARIANTS
        if constexpr (std::is_same_v<Reader, row_major_reader<FORMAT_FP8_ROWS>> ||
                      std::is_same_v<Reader, row_major_reader<FORMAT_BF16>> ||
                      std::is_same_v<Reader, packed_reader<FORMAT_INT4, blocking::WIDE, false>>) {
#define V(n, ...)                                                                                                      \
    if (plan.variant == n)                                                                                             \
        return (rows <= GROUP ? launch_with<Reader, 1, __VA_ARGS__>                                                    \
                              : launch_with<Reader, 2, __VA_ARGS__>)(op, plan, rows, gather, queue);
            V(1, 4, 8, 4)
            if constexpr (Reader::OF_FORMAT == FORMAT_INT4) {
                V(2, 4, 8, 2)
            } else if (plan.variant == 2) {
                return (rows <= GROUP ? launch_with<Reader, 1, 2, 16, 2>
                                      : launch_with<Reader, 2, 2, 16, 2>)(op, plan, rows, gather, queue);
            }
        }
#endif
        return (rows <= GROUP ? launch_with<Reader, 1, 2, 8, 4> : launch_with<Reader, 2, 2, 8, 4>)(op, plan, rows,
                                                                                                   gather, queue);
    });
}
