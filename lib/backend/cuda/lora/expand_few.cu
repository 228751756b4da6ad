/* Expands adapters for a step of decodes, where a tile has few rows and the wait for b is most of the cost. A warp
 * takes eight strips of weight rows, and holds their first MMA_RANKS ranks of b in registers before it waits. What is
 * left for afterwards is one read of the shrunk input and the bare results, and one write.
 *
 * A pair of input rows would fill only 2 of an mma's 16 rows. So each strip meets the pair in another 2 of them, with
 * zeros in the rest, and all add to the same sums:
 *
 *     mma row    0 1   2 3   4 5   6 7     8 9   10 11  12 13  14 15
 *     strip       0     1     2     3       4      5      6      7
 *
 * Every lane then ends with VECTOR adjacent results of one input row in two strips. With a gate, the last four strips
 * are the rows of `up` that belong to the first four. */
#include "lib/backend/cuda/gemm/streamed.cuh"
#include "lib/backend/cuda/lora/expand.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int REGISTERS = 136; /* so that two blocks fit beside a block of the tiled GEMM */
constexpr int PLACES = 2;      /* of a tile, at once */
constexpr int HALF_STRIPS = TILE_GROUP / PLACES, HALF_ROWS = HALF_STRIPS * STRIP;

__host__ __device__ constexpr int warp_columns(bool gated) {
    return gated ? HALF_ROWS : 2 * HALF_ROWS;
}

/* Like load_early. */
__device__ uint2 load_pair_early(const uint2 *from) {
    uint2 v;
    asm volatile("ld.global.cg.L2::128B.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
    return v;
}

/* Four adjacent strips, of which a lane finishes one. */
template <bool FLOATS> struct four_strips {
    int first_row, end_row; /* of all four; the second may cut them short */
    /* Of the lane's own strip. */
    int part, own_ranks;
    const bf16 *own_b;
    const float *gains; /* from the lane's first result on, or NULL */
    uint2 b[HALF_STRIPS][STRIP_MMAS];

    __device__ static int own_strip() {
        return threadIdx.x % WARP / QUAD / PLACES;
    }

    __device__ int own_start() const {
        return first_row + own_strip() * STRIP;
    }

    /* The first of the lane's results. */
    __device__ int own_row() const {
        return own_start() + threadIdx.x % QUAD * VECTOR;
    }

    __device__ four_strips(const gemm_arguments &op, int adapter, int first, int end)
        : first_row(first), end_row(end), part(part_of_row(op.adapters, own_start())) {
        adapted_part from(op.adapters, own_start() < end ? adapter : ADAPTER_NONE, part);
        own_ranks = from.module.rank;
        own_b = from.b_row(own_start());
        gains = from.gains_from(own_row());
    }

    __device__ void prefetch_later_ranks() const {
        int values = own_ranks > MMA_RANKS ? min(STRIP, end_row - own_start()) * own_ranks : 0;
#pragma unroll 1
        for (int at = threadIdx.x % (PLACES * QUAD) * LINE; at < values; at += PLACES * QUAD * LINE) {
            prefetch_to_l2(own_b + at);
        }
    }

    /* `rank` is the first of the lane's four. Strips may lie in different parts, so each one's owner says where. */
    __device__ void load_b(int rank) {
#pragma unroll
        for (int s = 0; s < HALF_STRIPS; s++) {
            int owner = s * PLACES * QUAD, ranks = __shfl_sync(ALL_LANES, own_ranks, owner);
            auto *start = (const bf16 *)__shfl_sync(ALL_LANES, (size_t)own_b, owner);
            /* A matrix's rows come in whole vectors, so a lane has all of its four or none. */
            bool exists = rank < ranks && s * STRIP + strip_row_for_mma(0) < end_row - first_row;
#pragma unroll
            for (int j = 0; j < STRIP_MMAS; j++) {
                b[s][j] =
                    exists ? load_pair_early((const uint2 *)(start + strip_row_for_mma(j) * ranks + rank)) : uint2{};
            }
        }
    }

    __device__ void add_split(float4 &sum, const shrunk_rows &shrunk, int split, int row, int rank) const {
        if (row >= 0 && rank < own_ranks) {
            add_shrunk(sum, shrunk, split, row, part, rank);
        }
    }

    /* Into the upper rows of the sums, or the LOWER. */
    template <bool LOWER> __device__ void add_terms(float (&sums)[STRIP_MMAS][4], uint2 input) const {
#pragma unroll
        for (int s = 0; s < HALF_STRIPS; s++) {
            uint2 t = s == own_strip() ? input : uint2{};
#pragma unroll
            for (int j = 0; j < STRIP_MMAS; j++) {
                mma(sums[j], LOWER ? uint4{0, t.x, 0, t.y} : uint4{t.x, 0, t.y, 0}, b[s][j].x, b[s][j].y);
            }
        }
    }

    /* y becomes gains * (y + bare) + bias. */
    __device__ void finish(float (&y)[VECTOR], const gemm_arguments &op, const stored_vector<FLOATS> &bare) const {
        stored_vector<false> bias;
        if (op.bias) {
            bias.load(op.bias, own_row());
        }
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            y[e] = (y[e] + bare[e]) * (gains ? gains[e] : 1) + bias[e];
        }
    }
};

/* The grid is [columns, tiles]. */
template <gemm_epilogue EPILOGUE>
__global__ void MAX_REGISTERS(EPILOGUE == GEMM_LOGITS ? 168 : REGISTERS)
    expand_few(gemm_arguments op, const void *bare, adapter_tiles list, shrunk_rows shrunk) {
    constexpr bool GATED = EPILOGUE == GEMM_GATED, FLOATS = EPILOGUE == GEMM_LOGITS;
    let_next_kernel_start();
    const adapter_tile &tile = list.tiles[blockIdx.y];
    int first = (blockIdx.x * WARPS + threadIdx.x / WARP) * warp_columns(GATED);
    int adapter = tile.adapter, place = threadIdx.x % WARP / QUAD % PLACES, row = tile.rows[place];
    if (tile.rows[0] < 0 || first >= op.out_width) {
        return;
    }
    four_strips<FLOATS> halves[2] = {{op, adapter, first, op.out_width},
                                     {op, adapter, first + (GATED ? op.out_width : HALF_ROWS), op.weight.rows}};
    int own_rank = threadIdx.x % QUAD * 4;
    int ranks = __reduce_max_sync(ALL_LANES, max(halves[0].own_ranks, halves[1].own_ranks));
#pragma unroll
    for (auto &half : halves) {
        half.load_b(own_rank);
        half.prefetch_later_ranks();
    }
    wait_for_inputs();

    if (!ranks && bare == op.out && !op.bias) {
        return;
    }
#pragma unroll 1
    while (__any_sync(ALL_LANES, row >= 0)) {
        size_t row_start = (size_t)row * op.weight.rows;
        bool has_results[2];
        stored_vector<FLOATS> results[2];
        stored_vector<false> residual[2];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            has_results[h] = row >= 0 && halves[h].own_row() < halves[h].end_row;
            if (has_results[h]) {
                results[h].load(bare, row_start + halves[h].own_row());
            }
            if (has_results[h] && EPILOGUE == GEMM_ADD) {
                residual[h].load(op.out, row_start + halves[h].own_row());
            }
        }
        float sums[STRIP_MMAS][4] = {};
#pragma unroll 1
        for (int first_rank = 0; first_rank < ranks; first_rank += MMA_RANKS) {
            int rank = first_rank + own_rank;
            if (ranks > MMA_RANKS && (first_rank > 0 || place >= PLACES)) {
                halves[0].load_b(rank);
                halves[1].load_b(rank);
            }
            float4 upper = {}, lower = {};
#pragma unroll 2
            for (int split = 0; split < shrunk.splits; split++) {
                halves[0].add_split(upper, shrunk, split, row, rank);
                halves[1].add_split(lower, shrunk, split, row, rank);
            }
            halves[0].template add_terms<false>(sums, pack_ranks(upper));
            halves[1].template add_terms<true>(sums, pack_ranks(lower));
        }
        float y[2][VECTOR];
#pragma unroll
        for (int h = 0; h < 2; h++) {
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                y[h][e] = sums[e / 2][2 * h + e % 2];
            }
            if (has_results[h]) {
                halves[h].finish(y[h], op, results[h]);
            }
        }
#pragma unroll
        for (int h = 0; h < (GATED ? 1 : 2); h++) {
            if (has_results[h]) {
                store_vector<FLOATS>(op.out, (size_t)row * op.out_width + halves[h].own_row(), [&](int e) {
                    return GATED ? silu_gate(y[0][e], y[1][e]) : FLOATS ? y[h][e] : y[h][e] + residual[h][e];
                });
            }
        }
        place += PLACES;
        row = place < ADAPTER_TILE_ROWS ? tile.rows[place] : -1;
    }
}

} // namespace

cudaError_t launch_expand_few(const gemm_op *op, const void *bare, adapter_tiles list, shrunk_rows shrunk,
                              kernel_queue *queue) {
    int blocks = divide_up(gemm_out_width(op), WARPS * warp_columns(op->epilogue == GEMM_GATED));
    return launch(KERNEL_FOR_EPILOGUE(op, expand_few), dim3(blocks, list.count), WARPS * WARP, 0, queue,
                  gemm_arguments(op), bare, list, shrunk);
}
