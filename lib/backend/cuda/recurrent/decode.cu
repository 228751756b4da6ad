/* Gated DeltaNet for decodes, drafts and other short runs: the plain recurrence in float32, all in one kernel.
 *
 * A block takes one value head of one run, and holds its 64 KB of state in registers, a band in each warp. So the state
 * is read once, and written once for each save, whatever the number of rows. With many streams that traffic is all of
 * the time. With few, it is the latency that counts: the state, the history and the weights are then loaded while the
 * GEMM before still runs, and a single trip to memory follows the wait.
 *
 *     1. All threads copy the rows' inputs to shared memory, behind the history.
 *     2. Two warps each convolve the queries, the keys and the values, and one computes the decays and betas.
 *     3. Each warp takes its band through the rows. A quad spans a line, so a dot product takes two shuffles.
 *     4. A warp for each row norms and gates the output, which spans the bands. */
#include "lib/backend/cuda/recurrent/state.cuh"

namespace {

constexpr int THREADS = BANDS * WARP;
constexpr int LANE_CHANNELS = DIM / WARP; /* where a warp spans a part of a row */
constexpr int ROW_VECTORS = HISTORY_ROW_VECTORS + HEAD_VECTORS;
constexpr int PART_WARPS = 2, GATES_WARP = OUTPUT_GATE * PART_WARPS;

template <int MAX_ROWS> struct block_memory {
    uint4 inputs[HISTORY_ROWS + MAX_ROWS][ROW_VECTORS];
    float4 convolved[MAX_ROWS][OUTPUT_GATE][WARP]; /* the outputs later take the values' places */
    float decays[MAX_ROWS], betas[MAX_ROWS];
    head_pieces pieces;

    /* A lane's channels, as the first half of a vector. The rows of the history are -3 to -1. */
    __device__ uint4 lane_inputs(int row, int part) const {
        uint2 pairs = ((const uint2 *)&inputs[HISTORY_ROWS + row][part * HEAD_VECTORS])[threadIdx.x % WARP];
        return {pairs.x, pairs.y};
    }

    __device__ void convolve(int row, int part, const channel_taps<LANE_CHANNELS> &taps) {
        uint4 rows[DELTA_TAPS];
#pragma unroll
        for (int i = 0; i < DELTA_TAPS; i++) {
            rows[i] = lane_inputs(row - HISTORY_ROWS + i, part);
        }
        float y[LANE_CHANNELS], squares = 0;
#pragma unroll
        for (int i = 0; i < LANE_CHANNELS; i++) {
            y[i] = taps.convolve(rows, i);
            squares = fmaf(y[i], y[i], squares);
        }
        float scale = part == VALUE ? 1 : rsqrtf(lanes_sum(squares) + DELTA_LENGTH_EPSILON);
        scale *= part == QUERY ? QUERY_SCALE : 1;
        convolved[row][part][threadIdx.x % WARP] = {y[0] * scale, y[1] * scale, y[2] * scale, y[3] * scale};
    }

    __device__ void absorb(state_band &band, int row) {
        int lane = threadIdx.x % WARP;
        const float2 *queries = (const float2 *)convolved[row][QUERY] + lane % QUAD;
        const float2 *keys = (const float2 *)convolved[row][KEY] + lane % QUAD;
        float *values = (float *)convolved[row][VALUE] + threadIdx.x / WARP * BAND_LINES + lane / QUAD;
        float decay = decays[row], recalled[4] = {}, changes[2], outputs[4] = {};
#pragma unroll
        for (int n = 0; n < KEY_TILES; n++) {
            float2 key = keys[n * QUAD];
#pragma unroll
            for (int c = 0; c < 4; c++) {
                recalled[c] = fmaf(band.tiles[n][c], c % 2 ? key.y : key.x, recalled[c]);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float sum = lanes_sum<QUAD>(recalled[2 * half] + recalled[2 * half + 1]);
            changes[half] = betas[row] * (values[half * 8] - decay * sum);
        }
#pragma unroll
        for (int n = 0; n < KEY_TILES; n++) {
            float2 key = keys[n * QUAD], query = queries[n * QUAD];
#pragma unroll
            for (int c = 0; c < 4; c++) {
                band.tiles[n][c] = fmaf(c % 2 ? key.y : key.x, changes[c / 2], band.tiles[n][c] * decay);
                outputs[c] = fmaf(band.tiles[n][c], c % 2 ? query.y : query.x, outputs[c]);
            }
        }
        float upper = lanes_sum<QUAD>(outputs[0] + outputs[1]), lower = lanes_sum<QUAD>(outputs[2] + outputs[3]);
        __syncwarp(); /* the quad has read its values */
        if (lane % QUAD == 0) {
            values[0] = upper, values[8] = lower;
        }
    }

    __device__ uint2 gated_output(int row, uint2 gains, float epsilon) const {
        float4 y = convolved[row][VALUE][threadIdx.x % WARP];
        float scale = rms_scale(lanes_sum(y.x * y.x + y.y * y.y + y.z * y.z + y.w * y.w), DIM, epsilon);
        uint4 z = lane_inputs(row, OUTPUT_GATE), gain = {gains.x, gains.y};
        auto gated = [&](float x, int i) { return silu_gate(element_of(z, i), x * scale * element_of(gain, i)); };
        return {pack_pair(gated(y.x, 0), gated(y.y, 1)), pack_pair(gated(y.z, 2), gated(y.w, 3))};
    }
};

/* The instance for one row takes so little shared memory that it fits beside the streaming GEMMs. */
template <int MAX_ROWS>
__global__ void __launch_bounds__(THREADS, 2) delta_decode(delta_op op, const delta_run *runs, const int32_t *blocks) {
    __shared__ block_memory<MAX_ROWS> shared;
    let_next_kernel_start();
    int head = blockIdx.x, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const delta_run run = runs[blockIdx.y];
    if (!run.rows) {
        wait_for_inputs(); /* the next kernel counts on it, even if all runs are padding */
        return;
    }
    int rows = MAX_ROWS == 1 ? 1 : run.rows;
    shared.pieces.find(op, &runs[blockIdx.y].state, blocks, head);
    bool moves_history = threadIdx.x < HISTORY_ROWS * HISTORY_ROW_VECTORS;
    int history_row = threadIdx.x / HISTORY_ROW_VECTORS, history_vector = threadIdx.x % HISTORY_ROW_VECTORS;
    if (moves_history) {
        const uint4 *history = shared.pieces.from()[HISTORY_PIECE];
        copy_async(&shared.inputs[history_row][history_vector], history ? history + threadIdx.x : op.qkvz, history);
    }
    int part = min(warp / PART_WARPS, (int)VALUE);
    channel_taps<LANE_CHANNELS> taps;
    taps.load(op, part, head, lane * LANE_CHANNELS);
    uint2 gains = ((const uint2 *)op.norm_gains)[lane];
    float log_rate = op.log_rates[head], step_bias = op.step_biases[head];
    state_band band;
    band.load(shared.pieces.from(), warp);
    int vector = threadIdx.x % ROW_VECTORS;
    const uint4 *in = part_of_row(op, vector / HEAD_VECTORS, head) + vector % HEAD_VECTORS;
    wait_for_inputs();

    gate_inputs gates = {};
    if (warp == GATES_WARP && lane < rows) {
        gates.load(op, run.first_row + lane, head);
    }
    for (int row = threadIdx.x / ROW_VECTORS; row < rows; row += THREADS / ROW_VECTORS) {
        copy_async(&shared.inputs[HISTORY_ROWS + row][vector], in + (run.first_row + row) * row_vectors(op), true);
    }
    wait_for_copies();
    __syncthreads();

    if (warp < GATES_WARP) {
        for (int row = warp % PART_WARPS; row < rows; row += PART_WARPS) {
            shared.convolve(row, part, taps);
        }
    } else if (warp == GATES_WARP && lane < rows) {
        shared.decays[lane] = expf(delta_log_decay(gates.a, log_rate, step_bias));
        shared.betas[lane] = gates.beta();
    }
    __syncthreads();

#pragma unroll 1
    for (int row = 0; row < rows; row++) {
        shared.absorb(band, row);
#pragma unroll
        for (int save = 0; save < BATCH_STATE_SAVES; save++) {
            if (run.state.saves[save].rows == row + 1) {
                band.store(shared.pieces.saved(save), warp, 1);
                if (moves_history) {
                    shared.pieces.saved(save)[HISTORY_PIECE][threadIdx.x] =
                        shared.inputs[row + 1 + history_row][history_vector];
                }
            }
        }
    }
    __syncthreads();

    for (int row = warp; row < rows; row += BANDS) {
        size_t at = ((size_t)(run.first_row + row) * op.heads.value_heads + head) * WARP + lane;
        ((uint2 *)op.out)[at] = shared.gated_output(row, gains, op.norm_epsilon);
    }
}

} // namespace

cudaError_t launch_delta_decode(const delta_op *op, const delta_work *work, const device_batch *step,
                                kernel_queue *queue) {
    return launch(work->counts.has_several_rows ? delta_decode<DELTA_SHORT_ROWS> : delta_decode<1>,
                  dim3(op->heads.value_heads, work->counts.short_runs), THREADS, 0, queue, *op, work->short_runs,
                  step->blocks);
}
