/* The adapters' terms for routers and experts: one kernel shrinks and expands, since the host cannot know which pairs
 * share a module, and a list of them would cost a kernel of its own.
 *
 * A block takes a tile of adjacent places. Those of them that have the same adapter and expert form a group, and the
 * block serves one group after another, with the other places masked. In a prompt the places are sorted by expert, so a
 * tile is one or two groups. For each group, on the tensor cores:
 *
 *   shrunk[ranks, places] = scale * a[ranks, columns] x[columns, places]    the warps share out the columns
 *   y[places, outputs]   += shrunk[places, ranks] b[ranks, outputs]         the warps share out strips of outputs
 *
 * When there are too few tiles to fill the device, several blocks share out a tile's outputs. Each then shrinks for
 * itself, which costs less than waiting for another, since all but the first find `a` in the L2 cache. */
#include "lib/backend/cuda/lora/experts.h"

#include "lib/backend/cuda/lora/adapters.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP, BLOCKS_PER_SM = 2;
constexpr int PLACES = ADAPTER_TILE_ROWS;
constexpr int DEPTH = 4;             /* vectors of each row of `a` that a lane loads at once */
constexpr int STRIP = QUAD * VECTOR; /* outputs that a warp finishes at once */

enum adapted_matrix { ROUTER, WIDEN, DOWN };

struct arguments {
    void *out;        /* [places, outputs] */
    const void *bare; /* [places, parts * outputs], without the terms; but for WIDEN it is `out` */
    const bf16 *in;   /* [rows, columns], and for DOWN [places, columns] */
    int columns, outputs;
    adapter_site site;
    pair_places places;
    const int32_t *experts; /* of each pair; a router has none, and its places are the rows */
    int chosen, first_expert, held;
    gate_function gate;
    const device_row *rows;
    int tile_places;
};

/* Each row is padded against bank conflicts. */
using shrunk_places = bf16[PLACES][ADAPTER_MAX_RANK + MMA_RANKS];

struct place_facts {
    int input = -1; /* its row of `in`, or -1 if the place is unused */
    int adapter = ADAPTER_NONE, expert = 0;
};

/* A place whose adapter leaves its expert alone counts as one without an adapter, so that all of those are one group.
 */
template <adapted_matrix MATRIX> __device__ place_facts look_up(const arguments &op, int place) {
    int pair = op.places.pairs ? op.places.pairs[place] : place;
    if (pair < 0) {
        return {};
    }
    int row = pair / op.chosen, adapter = op.rows[row].adapter;
    int expert = MATRIX == ROUTER ? 0 : op.experts[pair] - op.first_expert;
    if (expert < 0 || expert >= op.held) {
        return {};
    }
    adapted_part own(op.site, adapter, 0), up(op.site, MATRIX == WIDEN ? adapter : ADAPTER_NONE, 1);
    own.enter_expert(expert);
    up.enter_expert(expert);
    if (own.module.rank || up.module.rank) {
        return {MATRIX == DOWN ? place : row, adapter, expert};
    }
    return {MATRIX == WIDEN ? row : -1}; /* only the gate remains to be applied */
}

__device__ void prefetch(const bf16 *from, int count) {
    for (int at = threadIdx.x * LINE; at < count; at += THREADS * LINE) {
        prefetch_to_l2(from + at);
    }
}

/* This warp's columns of MMA_RANKS rows of `a`. A lane has the inputs of the places quad and quad + TILE_GROUP. */
__device__ void multiply_ranks(float (&sums)[2][4], const arguments &op, const adapted_part &part, int first_rank,
                               const int (&inputs)[2]) {
    int vectors = op.columns / VECTOR, rank = first_rank + threadIdx.x % WARP / QUAD;
    for (int base = threadIdx.x / WARP * DEPTH * QUAD; base < vectors; base += WARPS * DEPTH * QUAD) {
        uint4 a[DEPTH][2], x[DEPTH][2];
#pragma unroll
        for (int i = 0; i < DEPTH * 2; i++) {
            int d = i / 2, g = i % 2, at = base + d * QUAD + threadIdx.x % QUAD, a_row = rank + g * TILE_GROUP;
            a[d][g] = at < vectors && a_row < part.module.rank ? ((const uint4 *)part.a())[(size_t)a_row * vectors + at]
                                                               : uint4{};
            x[d][g] =
                at < vectors && inputs[g] >= 0 ? ((const uint4 *)op.in)[(size_t)inputs[g] * vectors + at] : uint4{};
        }
#pragma unroll
        for (int i = 0; i < DEPTH * 2; i++) {
            mma_vectors(sums[i % 2], a[i / 2][0], a[i / 2][1], x[i / 2][i % 2]);
        }
    }
}

/* The result is complete after the block's next barrier. */
__device__ void shrink(shrunk_places &out, const arguments &op, const adapted_part &part, const int (&inputs)[2]) {
    static_assert(PLACES * MMA_RANKS == THREADS);
    __shared__ float of_warp[WARPS][PLACES][MMA_RANKS + 1];
    int quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
    for (int first_rank = 0; first_rank < part.module.rank; first_rank += MMA_RANKS) {
        float sums[2][4] = {};
        multiply_ranks(sums, op, part, first_rank, inputs);
        __syncthreads(); /* the last sums, and the last group's shrunk inputs, have been read */
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int place = i / 4 * TILE_GROUP + 2 * in_quad + i % 2, rank = quad + i / 2 % 2 * TILE_GROUP;
            of_warp[threadIdx.x / WARP][place][rank] = sums[i / 4][i % 4];
        }
        __syncthreads();
        int place = threadIdx.x / MMA_RANKS, rank = threadIdx.x % MMA_RANKS;
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            total += of_warp[warp][place][rank];
        }
        out[place][first_rank + rank] = __float2bfloat16(total * part.module.scale);
    }
}

/* y = gains * (y + b shrunk) for one strip. The rows of `b` are dealt to the four mma so that a lane gets VECTOR
 * adjacent outputs of its two places. */
__device__ void expand(float (&y)[2][VECTOR], const arguments &op, const adapted_part &part,
                       const shrunk_places &shrunk, int first_output) {
    int quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
    for (int first_rank = 0; first_rank < part.module.rank; first_rank += MMA_RANKS) {
        int rank = first_rank + in_quad * 4;
        bool has_rank = rank < part.module.rank;
        uint2 top = has_rank ? *(const uint2 *)&shrunk[quad][rank] : uint2{};
        uint2 bottom = has_rank ? *(const uint2 *)&shrunk[quad + TILE_GROUP][rank] : uint2{};
#pragma unroll
        for (int j = 0; j < VECTOR; j += 2) {
            int output = first_output + quad / 2 * VECTOR + j + quad % 2;
            uint2 b = has_rank && output < op.outputs ? *(const uint2 *)(part.b_row(part.first_row + output) + rank)
                                                      : uint2{};
            float c[4] = {y[0][j], y[0][j + 1], y[1][j], y[1][j + 1]};
            mma(c, {top.x, bottom.x, top.y, bottom.y}, b.x, b.y);
            y[0][j] = c[0], y[0][j + 1] = c[1], y[1][j] = c[2], y[1][j + 1] = c[3];
        }
    }
#pragma unroll
    for (int e = 0; e < VECTOR; e++) {
        int output = first_output + in_quad * VECTOR + e;
        float gain = output < op.outputs ? part.gain(part.first_row + output) : 1;
        y[0][e] *= gain, y[1][e] *= gain;
    }
}

/* A router may have any number of outputs, so its logits are not moved as vectors. */
template <adapted_matrix MATRIX>
__device__ void load_bare(float (&y)[VECTOR], const arguments &op, int place, int part, int output) {
    size_t at = ((size_t)place * (MATRIX == WIDEN ? 2 : 1) + part) * op.outputs + output;
    uint4 packed = MATRIX == ROUTER ? uint4{} : ((const uint4 *)op.bare)[at / VECTOR];
#pragma unroll
    for (int e = 0; e < VECTOR; e++) {
        y[e] = MATRIX == ROUTER && output + e < op.outputs ? ((const float *)op.bare)[at + e] : element_of(packed, e);
    }
}

template <adapted_matrix MATRIX>
__device__ void store(const arguments &op, int place, int output, const float (&y)[VECTOR], const float (&up)[VECTOR]) {
    size_t at = (size_t)place * op.outputs + output;
    if constexpr (MATRIX == ROUTER) {
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            if (output + e < op.outputs) {
                ((float *)op.out)[at + e] = y[e];
            }
        }
    } else {
        ((uint4 *)op.out)[at / VECTOR] =
            pack_vector([&](int e) { return MATRIX == WIDEN ? apply_gate(op.gate, y[e], up[e]) : y[e]; });
    }
}

/* `inputs` are -1 for the places of other groups. */
template <adapted_matrix MATRIX>
__device__ void serve_group(const arguments &op, int adapter, int expert, const int (&inputs)[2]) {
    __shared__ __align__(16) shrunk_places shrunk[MATRIX == WIDEN ? 2 : 1];
    adapted_part own(op.site, adapter, 0), up(op.site, MATRIX == WIDEN ? adapter : ADAPTER_NONE, 1);
    own.enter_expert(expert);
    up.enter_expert(expert);
    bool is_fused = up.module.a == own.module.a && up.module.scale == own.module.scale;
    shrunk_places &up_shrunk = shrunk[MATRIX == WIDEN && !is_fused ? 1 : 0];

    int each = divide_up(op.outputs, gridDim.y * STRIP) * STRIP;
    int first = blockIdx.y * each, end = min(first + each, op.outputs);
    prefetch(own.a(), own.module.rank * op.columns);
    prefetch(up.a(), is_fused ? 0 : up.module.rank * op.columns);
    prefetch(own.b_row(first), (end - first) * own.module.rank);
    prefetch(up.b_row(up.first_row + first), (end - first) * up.module.rank);
    shrink(shrunk[0], op, own, inputs);
    if (MATRIX == WIDEN && !is_fused) {
        shrink(up_shrunk, op, up, inputs);
    }
    __syncthreads();

    int first_place = blockIdx.x * op.tile_places + threadIdx.x % WARP / QUAD;
    for (int strip = first + threadIdx.x / WARP * STRIP; strip < end; strip += WARPS * STRIP) {
        int output = strip + threadIdx.x % QUAD * VECTOR;
        float y[2][VECTOR] = {}, ups[2][VECTOR] = {};
#pragma unroll
        for (int g = 0; g < 2; g++) {
            if (inputs[g] >= 0 && output < end) {
                load_bare<MATRIX>(y[g], op, first_place + g * TILE_GROUP, 0, output);
                if (MATRIX == WIDEN) {
                    load_bare<MATRIX>(ups[g], op, first_place + g * TILE_GROUP, 1, output);
                }
            }
        }
        expand(y, op, own, shrunk[0], strip);
        if (MATRIX == WIDEN) {
            expand(ups, op, up, up_shrunk, strip);
        }
#pragma unroll
        for (int g = 0; g < 2; g++) {
            if (inputs[g] >= 0 && output < end) {
                store<MATRIX>(op, first_place + g * TILE_GROUP, output, y[g], ups[g]);
            }
        }
    }
}

/* The grid is [tiles, shares of the outputs]. Lane i of every warp knows place i, so all warps find the same groups. */
template <adapted_matrix MATRIX> __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) adapt(arguments op) {
    let_next_kernel_start();
    wait_for_inputs();
    int lane = threadIdx.x % WARP, place = blockIdx.x * op.tile_places + lane;
    int count = op.places.count ? *op.places.count : op.places.max_count;
    place_facts mine = lane < op.tile_places && place < count ? look_up<MATRIX>(op, place) : place_facts{};
    for (unsigned pending = __ballot_sync(ALL_LANES, mine.input >= 0); pending;) {
        int leader = __ffs(pending) - 1;
        int adapter = __shfl_sync(ALL_LANES, mine.adapter, leader),
            expert = __shfl_sync(ALL_LANES, mine.expert, leader);
        int input = mine.adapter == adapter && mine.expert == expert ? mine.input : -1;
        int inputs[2] = {__shfl_sync(ALL_LANES, input, lane / QUAD),
                         __shfl_sync(ALL_LANES, input, lane / QUAD + TILE_GROUP)};
        pending &= ~__ballot_sync(ALL_LANES, input >= 0);
        serve_group<MATRIX>(op, adapter, expert, inputs);
    }
}

/* A tile's groups take turns, so tiles are only as large as they must be for all to run at once. */
template <adapted_matrix MATRIX> cudaError_t launch_adapt(arguments op, kernel_queue *queue) {
    int wave = queue->multiprocessors * BLOCKS_PER_SM;
    op.tile_places = min(divide_up(op.places.max_count, wave), PLACES);
    int tiles = divide_up(op.places.max_count, op.tile_places);
    int shares = max(min(wave / tiles, divide_up(op.outputs, WARPS * STRIP)), 1);
    return launch(adapt<MATRIX>, dim3(tiles, shares), THREADS, 0, queue, op);
}

arguments of_pairs(const experts_op *op, pair_places places, const device_batch *step) {
    arguments out = {};
    out.places = places;
    out.experts = op->routes.experts;
    out.chosen = op->routes.chosen;
    out.first_expert = op->first_expert;
    out.held = op->held;
    out.gate = op->gate;
    out.rows = step->rows;
    return out;
}

} // namespace

cudaError_t launch_adapt_router(const route_op *op, float *logits, const device_batch *step, kernel_queue *queue) {
    arguments job = {};
    job.bare = job.out = logits;
    job.in = (const bf16 *)(op->norm.kind ? op->normed : op->in);
    job.columns = op->weight.columns;
    job.outputs = op->rule.count;
    job.site = op->adapters;
    job.places.max_count = step->row_count;
    job.chosen = job.held = 1;
    job.rows = step->rows;
    return launch_adapt<ROUTER>(job, queue);
}

cudaError_t launch_adapt_widen(const experts_op *op, void *gated, const void *ungated, pair_places places,
                               const device_batch *step, kernel_queue *queue) {
    arguments job = of_pairs(op, places, step);
    job.out = gated;
    job.bare = ungated;
    job.in = (const bf16 *)op->in;
    job.columns = op->widen.columns;
    job.outputs = op->widen.rows / 2;
    job.site = op->widen_adapters;
    return launch_adapt<WIDEN>(job, queue);
}

cudaError_t launch_adapt_down(const experts_op *op, void *results, const void *gated, pair_places places,
                              const device_batch *step, kernel_queue *queue) {
    arguments job = of_pairs(op, places, step);
    job.bare = job.out = results;
    job.in = (const bf16 *)gated;
    job.columns = op->down.columns;
    job.outputs = op->down.rows;
    job.site = op->down_adapters;
    return launch_adapt<DOWN>(job, queue);
}
