/* The passes between a step's rows and the places of their pairs. A thread takes one vector of a row, and the grid is
 * [rows, parts of a row]. Each warp reads the row's routes with a lane for each. */
#include "lib/backend/cuda/moe/launchers.h"
#include "lib/backend/cuda/runtime/primitives.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int BATCH = 8; /* results that a thread has in flight */

__global__ void spread_rows(uint4 *out, const uint4 *in, const int32_t *places, int chosen, int vectors) {
    let_next_kernel_start();
    int lane = threadIdx.x % WARP, at = blockIdx.y * THREADS + threadIdx.x;
    wait_for_inputs();
    int my_place = lane < chosen ? places[blockIdx.x * chosen + lane] : -1;
    uint4 values = in[(size_t)blockIdx.x * vectors + min(at, vectors - 1)];
    for (int i = 0; i < chosen; i++) {
        if (int place = __shfl_sync(ALL_LANES, my_place, i); place >= 0 && at < vectors) {
            out[(size_t)place * vectors + at] = values;
        }
    }
}

/* Weighs a row's results, and sums them in the order of its routes. It follows a tiled GEMM, whose start says that
 * all else is complete (see row_groups.are_settled). So it fetches what the weights have evicted while that runs.
 * Without its bounds, the assembler would save registers by loading one result at a time. */
__global__ void __launch_bounds__(THREADS, 8)
    combine(uint4 *out, bool adds, const uint4 *results, const int32_t *places, const float *weights, int chosen,
            int vectors) {
    let_next_kernel_start();
    int lane = threadIdx.x % WARP, at = blockIdx.y * THREADS + threadIdx.x;
    bool within = at < vectors, has_route = places && lane < chosen;
    uint4 *mine = out + (size_t)blockIdx.x * vectors + at;
    if (!places) {
        wait_for_inputs();
    }
    int my_place = has_route ? __ldcg(places + blockIdx.x * chosen + lane) : -1;
    float my_weight = has_route ? __ldcg(weights + blockIdx.x * chosen + lane) : 0;
    uint4 before = adds && within ? load_early(mine) : uint4{};
    wait_for_inputs();
    my_weight = my_place >= 0 ? my_weight : 0; /* a weight of NaN is for the rank that holds the expert */
    float sums[VECTOR] = {};
    for (int first = 0; first < chosen; first += BATCH) {
        uint4 values[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int place = __shfl_sync(ALL_LANES, my_place, first + i);
            values[i] = within && place >= 0 ? load_streaming(results + (size_t)place * vectors + at) : uint4{};
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            float weight = __shfl_sync(ALL_LANES, my_weight, first + i);
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                sums[e] = fmaf(weight, element_of(values[i], e), sums[e]);
            }
        }
    }
    if (within) {
        *mine = pack_vector([&](int e) { return element_of(before, e) + sums[e]; });
    }
}

} // namespace

cudaError_t launch_spread(const experts_op *op, void *spread, const int32_t *places, int32_t rows,
                          kernel_queue *queue) {
    int vectors = op->widen.columns / VECTOR;
    return launch(spread_rows, dim3(rows, divide_up(vectors, THREADS)), THREADS, 0, queue, (uint4 *)spread,
                  (const uint4 *)op->in, places, op->routes.chosen, vectors);
}

cudaError_t launch_combine(const experts_op *op, const void *results, const int32_t *places, int32_t rows,
                           kernel_queue *queue) {
    int vectors = op->down.rows / VECTOR;
    return launch(combine, dim3(rows, divide_up(vectors, THREADS)), THREADS, 0, queue, (uint4 *)op->out, op->adds,
                  (const uint4 *)results, places, (const float *)op->routes.weights, op->routes.chosen, vectors);
}
