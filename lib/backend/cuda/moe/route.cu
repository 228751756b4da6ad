/* Routing. In a decode step nothing else can run while it does, since the experts' weights are not yet known. So the
 * norm, the logits and the choice are one launch, whose blocks load the router while the kernels before it still run.
 *
 *                  experts ->
 *          +---------+---------+---------+    A block makes the logits of a few experts for one row or for eight, and
 *   rows   |  normed |         | chooses |    sends each as a packet. The last block of those rows awaits all their
 *     |    +---------+---------+---------+    packets, and chooses with a warp for each row. It waits only for blocks
 *     v    |  normed |         | chooses |    that start before it.
 *          +---------+---------+---------+
 *
 * A packet is a logit's bits inverted, which are never zero, since a sum's NaN is positive. It is thus its own flag,
 * which saves the fence and the atomic of a count of arrivals. The reader clears it for the next launch.
 *
 * As in the streaming GEMMs, the norm's gains multiply the input, and its scale the result.
 *
 * The gate of a shared expert counts as one more row of the router, whose packet follows those of the experts. */
#include "lib/backend/cuda/gemm/streamed.cuh"
#include "lib/backend/cuda/moe/choose.cuh"

namespace {

constexpr int ROW_EXPERTS = 4; /* of a block that takes one row */
constexpr int MAX_THREADS = 1024;
constexpr int TILE_EXPERTS = 16; /* of a block that takes a tile of rows: the m of an mma */
constexpr int TILE_ROWS = 8;     /* and its n */
constexpr int DEPTH = 4;         /* loads of each of its two experts that a thread of such a block has in flight */

struct route_arguments {
    const uint4 *in, *weight, *gains; /* `gains` is NULL without a norm */
    const uint4 *normed_gains;        /* those of `normed`, which are usually the same */
    const uint4 *shared_gate;         /* or NULL */
    uint4 *normed;
    const bf16 *bias;
    uint32_t *packets;
    int rows, vectors;
    float epsilon;
    choice_arguments choice;

    __host__ __device__ int logit_count() const {
        return choice.rule.count + (shared_gate != nullptr);
    }

    __device__ const uint4 *router_row(int expert) const {
        return shared_gate && expert >= choice.rule.count
                   ? shared_gate
                   : weight + (size_t)min(expert, choice.rule.count - 1) * vectors;
    }

    __device__ float bias_of(int expert) const {
        return bias && expert < choice.rule.count ? (float)bias[expert] : 0;
    }

    __device__ float norm_scale(float squares) const {
        return gains ? rms_scale(squares, vectors * VECTOR, epsilon) : 1;
    }

    __device__ void store_normed(int row, int at, uint4 x, uint4 gain, float scale) const {
        normed[(size_t)row * vectors + at] =
            pack_vector([&](int e) { return element_of(x, e) * element_of(gain, e) * scale; });
    }

    __device__ void send(int row, int expert, float logit) const {
        if (row < rows && expert < logit_count()) {
            asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(packets + row * EXPERTS_MAX_COUNT + expert),
                         "r"(~__float_as_uint(logit))
                         : "memory");
        }
    }
};

/* The warp that awaits a row's packets. */
template <int SHARE> struct receiver {
    static constexpr int LOADS = SHARE / 4;
    expert_chooser<SHARE> chooser;

    __device__ static uint4 *packets_of(const route_arguments &op, int row) {
        return (uint4 *)(op.packets + row * EXPERTS_MAX_COUNT) + threadIdx.x % WARP * LOADS;
    }

    __device__ void fetch(const route_arguments &op, int row) {
        prefetch_to_l2(packets_of(op, row));
        chooser.fetch(op.choice, row);
    }

    __device__ void choose(const route_arguments &op, int row) const {
        uint4 *packets = packets_of(op, row), got[LOADS];
        uint32_t *gate_packet = op.packets + row * EXPERTS_MAX_COUNT + op.choice.rule.count, gate = ~0u;
        float logits[SHARE];
        bool complete;
        do {
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
                asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                             : "=r"(got[l].x), "=r"(got[l].y), "=r"(got[l].z), "=r"(got[l].w)
                             : "l"(packets + l)
                             : "memory");
            }
            if (op.shared_gate) {
                asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(gate) : "l"(gate_packet) : "memory");
            }
            complete = gate != 0;
#pragma unroll
            for (int i = 0; i < SHARE; i++) {
                unsigned packet = word_of(got[i / 4], i % 4);
                complete &= packet || chooser.expert_at(i) >= op.choice.rule.count;
                logits[i] = __uint_as_float(~packet);
            }
        } while (!__all_sync(ALL_LANES, complete));
#pragma unroll
        for (int l = 0; l < LOADS; l++) {
            packets[l] = {};
        }
        float shared_weight = 1;
        if (op.shared_gate) {
            *gate_packet = 0;
            shared_weight = __fdividef(1, 1 + __expf(-__uint_as_float(~gate)));
        }
        chooser.choose(op.choice, row, logits, shared_weight);
    }
};

/* The threads span the row with a vector each, and there is a warp for each of the block's experts. */
template <int SHARE> __global__ void __launch_bounds__(MAX_THREADS) route_row(route_arguments op) {
    __shared__ float of_quads[ROW_EXPERTS + 1][MAX_THREADS / QUAD]; /* the last is of the input's squares */
    let_next_kernel_start();
    int row = blockIdx.y, first_expert = blockIdx.x * ROW_EXPERTS, warp = threadIdx.x / WARP;
    int at = min((int)threadIdx.x, op.vectors - 1);
    bool within = threadIdx.x < op.vectors, chooses = blockIdx.x == gridDim.x - 1 && warp == 0;
    uint4 weights[ROW_EXPERTS];
#pragma unroll
    for (int e = 0; e < ROW_EXPERTS; e++) {
        weights[e] = load_early(op.router_row(first_expert + e) + at);
    }
    uint4 gain = op.gains ? load_early(op.gains + at) : uint4{};
    uint4 normed_gain = op.gains && blockIdx.x == 0 ? load_early(op.normed_gains + at) : uint4{};
    float bias = op.bias_of(first_expert + warp);
    receiver<SHARE> last;
    if (chooses) {
        last.fetch(op, row);
    }
    wait_for_inputs();

    uint4 x = within ? op.in[(size_t)row * op.vectors + at] : uint4{}, gained = op.gains ? multiply(x, gain) : x;
#pragma unroll
    for (int e = 0; e <= ROW_EXPERTS; e++) {
        quad_sum sum;
        sum.add(e < ROW_EXPERTS ? weights[e % ROW_EXPERTS] : x, e < ROW_EXPERTS ? gained : x);
        if (sum.is_mine()) {
            of_quads[e][threadIdx.x / QUAD] = sum.value();
        }
    }
    __syncthreads();
    float logit = 0, squares = 0;
#pragma unroll 1
    for (int quad = threadIdx.x % WARP; quad < blockDim.x / QUAD; quad += WARP) {
        logit += of_quads[warp % ROW_EXPERTS][quad];
        squares += of_quads[ROW_EXPERTS][quad];
    }
    logit = lanes_sum(logit);
    float scale = op.norm_scale(lanes_sum(squares));
    if (threadIdx.x % WARP == 0 && warp < ROW_EXPERTS) {
        op.send(row, first_expert + warp, fmaf(logit, scale, bias));
    }
    if (op.gains && blockIdx.x == 0 && within) {
        op.store_normed(row, at, x, normed_gain, scale);
    }
    if (chooses) {
        last.choose(op, row);
    }
}

/* The warps split the columns. Afterwards each has one row. */
template <int SHARE> __global__ void __launch_bounds__(TILE_ROWS *WARP, 2) route_tile(route_arguments op) {
    constexpr int WARPS = TILE_ROWS, ROUND = WARPS * DEPTH * QUAD;
    static_assert(WARPS <= CHOOSING_WARPS);
    __shared__ float of_warp[WARPS][TILE_ROWS][TILE_EXPERTS + 1]; /* the last is of the input's squares */
    let_next_kernel_start();
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, quad = lane / QUAD, in_quad = lane % QUAD;
    int first_row = blockIdx.y * TILE_ROWS, first_expert = blockIdx.x * TILE_EXPERTS, row = first_row + warp;
    int first = warp * DEPTH * QUAD + in_quad;
    const uint4 *top = op.router_row(first_expert + quad);
    const uint4 *bottom = op.router_row(first_expert + quad + TILE_EXPERTS / 2);
    uint4 weights[DEPTH][2], gains[DEPTH];
    auto load_round = [&](int base) {
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            int at = min(base + d * QUAD, op.vectors - 1);
            weights[d][0] = load_early(top + at);
            weights[d][1] = load_early(bottom + at);
            gains[d] = op.gains ? op.gains[at] : uint4{};
        }
    };
    load_round(first);
#pragma unroll 1
    for (int at = ROUND + (warp * QUAD + in_quad) * QUAD; blockIdx.y == 0 && at < op.vectors; at += ROUND) {
        prefetch_to_l2(top + at);
        prefetch_to_l2(bottom + at);
        prefetch_to_l2((op.gains ? op.gains : top) + at);
    }
    if (op.gains && op.normed_gains != op.gains && blockIdx.x == 0 && blockIdx.y == 0) {
#pragma unroll 1
        for (int at = threadIdx.x * QUAD; at < op.vectors; at += blockDim.x * QUAD) {
            prefetch_to_l2(op.normed_gains + at);
        }
    }
    float bias = op.bias_of(first_expert + lane);
    bool chooses = blockIdx.x == gridDim.x - 1 && row < op.rows;
    receiver<SHARE> last;
    if (chooses) {
        last.fetch(op, row);
    }
    wait_for_inputs();

    const uint4 *in = op.in + (size_t)min(first_row + quad, op.rows - 1) * op.vectors;
    float sums[4] = {};
    quad_sum squares;
    for (int base = first; base - in_quad < op.vectors; base += ROUND) {
        uint4 x[DEPTH];
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            x[d] = base + d * QUAD < op.vectors ? in[base + d * QUAD] : uint4{};
        }
        if (base != first) {
            load_round(base);
        }
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            squares.add(x[d], x[d]);
            mma_vectors(sums, weights[d][0], weights[d][1], op.gains ? multiply(x[d], gains[d]) : x[d]);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        of_warp[warp][2 * in_quad + i % 2][quad + i / 2 * TILE_EXPERTS / 2] = sums[i];
    }
    if (squares.is_mine()) {
        of_warp[warp][quad][TILE_EXPERTS] = squares.value();
    }
    __syncthreads();
    float logit = 0, all_squares = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) {
        logit += of_warp[w][warp][lane % TILE_EXPERTS];
        all_squares += of_warp[w][warp][TILE_EXPERTS];
    }
    float scale = op.norm_scale(all_squares);
    if (lane < TILE_EXPERTS) {
        op.send(row, first_expert + lane, fmaf(logit, scale, bias));
    }
    int writers = max((int)gridDim.x - 1, 1); /* the blocks that do not choose share the normed row */
    if (op.gains && blockIdx.x < writers && row < op.rows) {
#pragma unroll 1
        for (int base = blockIdx.x * WARP + lane; base < op.vectors; base += DEPTH * writers * WARP) {
            uint4 x[DEPTH];
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                int at = min(base + d * writers * WARP, op.vectors - 1);
                x[d] = op.in[(size_t)row * op.vectors + at];
                gains[d] = op.normed_gains[at];
            }
#pragma unroll
            for (int d = 0; d < DEPTH; d++) {
                if (int at = base + d * writers * WARP; at < op.vectors) {
                    op.store_normed(row, at, x[d], gains[d], scale);
                }
            }
        }
    }
    if (chooses) {
        last.choose(op, row);
    }
}

template <int SHARE> __global__ void choose_rows(choice_arguments op, const float *all_logits, int rows) {
    let_next_kernel_start();
    int row = min(blockIdx.x * CHOOSING_WARPS + threadIdx.x / WARP, rows - 1); /* spare warps repeat the last row */
    expert_chooser<SHARE> chooser;
    chooser.fetch(op, row);
    wait_for_inputs();
    float logits[SHARE];
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
        logits[i] = all_logits[(size_t)row * op.rule.count + min(chooser.expert_at(i), op.rule.count - 1)];
    }
    chooser.choose(op, row, logits, 1);
}

/* One block. Each mark is a byte of 1, so a word's marks are its bits. */
__global__ void count_touched(route_state state, uint64_t *const *report) {
    let_next_kernel_start();
    uint64_t *on_host = *report;
    wait_for_inputs();
    uint4 *marks = (uint4 *)state.touched;
    uint64_t total = *state.touched_total;
    int count = 0;
    for (int i = threadIdx.x; i < state.uncounted * (EXPERTS_MAX_COUNT / sizeof *marks); i += blockDim.x) {
        uint4 v = marks[i];
        count += __popc(v.x) + __popc(v.y) + __popc(v.z) + __popc(v.w);
        marks[i] = {};
    }
    total += (uint64_t)block_sum(count);
    if (threadIdx.x == 0) {
        *on_host = *state.touched_total = total;
    }
}

/* Of the kernels for 4, 8 and 16 experts in a lane, the first that holds them all. */
template <typename Kernel> Kernel kernel_for(const route_op *op, Kernel of_4, Kernel of_8, Kernel of_16) {
    static_assert(EXPERTS_MAX_COUNT == 16 * WARP);
    return op->rule.count <= 4 * WARP ? of_4 : op->rule.count <= 8 * WARP ? of_8 : of_16;
}

} // namespace

cudaError_t launch_route(const route_op *op, route_method method, const route_state *state, const device_batch *step,
                         kernel_queue *queue) {
    static_assert(ROUTED_ROW_COLUMNS == MAX_THREADS * VECTOR);
    route_arguments arguments = {(const uint4 *)op->in,
                                 (const uint4 *)op->weight.data,
                                 op->norm.kind ? (const uint4 *)op->norm.gains : nullptr,
                                 (const uint4 *)(op->normed_gains ? op->normed_gains : op->norm.gains),
                                 op->folds_shared ? (const uint4 *)op->shared_gate.data : nullptr,
                                 (uint4 *)op->normed,
                                 (const bf16 *)op->bias,
                                 state->packets,
                                 step->row_count,
                                 op->weight.columns / VECTOR,
                                 op->norm.epsilon,
                                 choice_arguments(op, state, step)};
    if (method == ROUTE_BY_ROWS) {
        return launch(kernel_for(op, route_row<4>, route_row<8>, route_row<16>),
                      dim3(divide_up(arguments.logit_count(), ROW_EXPERTS), step->row_count),
                      max(divide_up(arguments.vectors, WARP), ROW_EXPERTS) * WARP, 0, queue, arguments);
    }
    return launch(kernel_for(op, route_tile<4>, route_tile<8>, route_tile<16>),
                  dim3(divide_up(arguments.logit_count(), TILE_EXPERTS), divide_up(step->row_count, TILE_ROWS)),
                  TILE_ROWS * WARP, 0, queue, arguments);
}

cudaError_t launch_choose(const route_op *op, const float *logits, const route_state *state, const device_batch *step,
                          kernel_queue *queue) {
    return launch(kernel_for(op, choose_rows<4>, choose_rows<8>, choose_rows<16>),
                  divide_up(step->row_count, CHOOSING_WARPS), CHOOSING_WARPS * WARP, 0, queue,
                  choice_arguments(op, state, step), logits, step->row_count);
}

cudaError_t launch_count_touched(const route_state *state, const device_batch *step, kernel_queue *queue) {
    return launch(count_touched, 1, MAX_THREADS, 0, queue, *state, &step->report->touched_experts);
}
