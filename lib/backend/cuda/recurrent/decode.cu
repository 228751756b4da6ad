/* Gated DeltaNet for decodes, drafts and other short runs: the plain recurrence in float32, all in one kernel.
 *
 * A block takes one value head of one run, and holds its 64 KB of state in registers, a band in each warp. So the state
 * is read once, and written at most once for each save, whatever the number of rows. With many streams that traffic is
 * all of the time. With few, it is the latency that counts: the state, the history and the weights are then loaded
 * while the GEMM before still runs, and a single trip to memory follows the wait.
 *
 *     1. All threads copy the rows' inputs to shared memory, behind the history.
 *     2. Three quarters of the warps convolve the queries, the keys and the values. One computes the decays and betas.
 *     3. Each warp takes its band through the rows. A quad spans a line, so a dot product takes two shuffles.
 *     4. The warps exchange their outputs' sums of squares, and each then norms and gates its own.
 *
 * A crowd's decodes mostly go on in place. They then write S only in every third step, and defer their row in the two
 * others (see state.cuh), which saves a third of the traffic. For that, keys are rounded to fp16, as in a prefill.
 *
 * A run with drafts writes S once too, as it is before them, and logs each draft's update and inputs: 1.5 KB a row. The
 * next run applies the updates of those that it keeps while it waits for its own inputs.
 *
 * A stream or two have fewer heads than the GPU has multiprocessors, and one of those takes over a microsecond just to
 * update and write a state. On Hopper a cluster of blocks then shares out a head's bands. Each does steps 1 and 2. */
#include "lib/backend/cuda/recurrent/state.cuh"
#include "lib/backend/cuda/runtime/hopper.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && TOOLKIT_HAS_HOPPER_TILES
#define HAS_CLUSTERS true
#else
#define HAS_CLUSTERS false
#endif

namespace {

constexpr int LANE_CHANNELS = DIM / WARP; /* where a warp spans a part of a row */
constexpr int ROW_VECTORS = HISTORY_ROW_VECTORS + HEAD_VECTORS;
constexpr int BAND_LANES = BAND_LINES / 2; /* that span a band's outputs, with a pair each */

/* In a cluster of four, half of the warps hold no band. */
__host__ __device__ constexpr int threads_of(int cluster) {
    return (cluster == 1 ? BANDS : BANDS / 2) * WARP;
}

template <int MAX_ROWS> struct block_memory {
    uint4 inputs[HISTORY_ROWS + MAX_ROWS][ROW_VECTORS];
    float4 convolved[MAX_ROWS][OUTPUT_GATE][WARP]; /* the outputs later take the values' places */
    float squares[MAX_ROWS][BANDS];                /* of the outputs */
    float decays[MAX_ROWS], betas[MAX_ROWS];
    deferred_rows deferred; /* a copy, only in a kernel that defers */
    head_pieces pieces;
    phase_barrier has_squares; /* only in a cluster */

    /* Vector i of the history as it is after so many rows. */
    __device__ uint4 &history(int rows, int i) {
        return inputs[rows + i / HISTORY_ROW_VECTORS][i % HISTORY_ROW_VECTORS];
    }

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
        float2 low = {y[0] * scale, y[1] * scale}, high = {y[2] * scale, y[3] * scale};
        if (part == KEY) {
            low = unpack_halves(pack_halves(low.x, low.y)), high = unpack_halves(pack_halves(high.x, high.y));
        }
        convolved[row][part][threadIdx.x % WARP] = {low.x, low.y, high.x, high.y};
    }

    /* `changes` receives those of the lane's two lines. */
    __device__ void absorb(state_band &band, float (&changes)[2], int band_index, int row) {
        int lane = threadIdx.x % WARP;
        const float2 *queries = (const float2 *)convolved[row][QUERY] + lane % QUAD;
        const float2 *keys = (const float2 *)convolved[row][KEY] + lane % QUAD;
        float *values = (float *)convolved[row][VALUE] + band_index * BAND_LINES + lane / QUAD;
        float decay = decays[row], recalled[4] = {}, outputs[4] = {};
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
            band.update(n, decay, keys[n * QUAD], changes);
            float2 query = queries[n * QUAD];
#pragma unroll
            for (int c = 0; c < 4; c++) {
                outputs[c] = fmaf(band.tiles[n][c], c % 2 ? query.y : query.x, outputs[c]);
            }
        }
        float upper = lanes_sum<QUAD>(outputs[0] + outputs[1]), lower = lanes_sum<QUAD>(outputs[2] + outputs[3]);
        __syncwarp(); /* the quad has read its values */
        if (lane % QUAD == 0) {
            values[0] = upper, values[8] = lower;
        }
    }

    /* By each warp, for its share of a row that it has just absorbed. */
    __device__ void log(row_update &to, float &decay, int row, const float (&changes)[2], int band_index) const {
        int lane = threadIdx.x % WARP, line = band_index * BAND_LINES + lane / QUAD,
            pair = band_index * BAND_LANES + lane;
        if (lane % QUAD == 0) {
            to.changes[line] = changes[0], to.changes[line + 8] = changes[1];
        }
        if (lane < BAND_LANES) {
            float2 key = ((const float2 *)convolved[row][KEY])[pair];
            to.key[pair] = pack_halves(key.x, key.y);
        }
        if (threadIdx.x == 0) {
            decay = decays[row];
        }
    }

    /* Pair i of a row's outputs, before its norm and after its gate. */
    __device__ float2 output(int row, int i) const {
        return ((const float2 *)convolved[row][VALUE])[i];
    }

    __device__ unsigned gated_output(int row, int i, unsigned gains, float epsilon) const {
        float sum = 0;
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            sum += squares[row][band];
        }
        float scale = rms_scale(sum, DIM, epsilon);
        float2 y = output(row, i);
        uint4 z = {((const unsigned *)&inputs[HISTORY_ROWS + row][HISTORY_ROW_VECTORS])[i]}, gain = {gains};
        auto gated = [&](float x, int e) { return silu_gate(element_of(z, e), x * scale * element_of(gain, e)); };
        return pack_pair(gated(y.x, 0), gated(y.y, 1));
    }

    /* By a warp, to every block of the cluster. */
    template <int CLUSTER> __device__ void send_squares(int band_index, int rows) {
        int lane = threadIdx.x % WARP, to = lane % BAND_LANES;
#pragma unroll 1
        for (int first = 0; first < rows; first += WARP / BAND_LANES) {
            int row = first + lane / BAND_LANES;
            float2 y = output(min(row, rows - 1), band_index * BAND_LANES + to);
            float sum = lanes_sum<BAND_LANES>(y.x * y.x + y.y * y.y);
            if (row < rows && to < CLUSTER) {
                if constexpr (CLUSTER == 1) {
                    squares[row][band_index] = sum;
                } else {
                    send_to_block(&squares[row][band_index], sum, &has_squares, to);
                }
            }
        }
    }
};

template <int MAX_ROWS, int CLUSTER>
__device__ inline void run_head(const delta_op &op, const delta_run &run, const int32_t *blocks) {
    constexpr int THREADS = threads_of(CLUSTER), OWN_BANDS = BANDS / CLUSTER;
    constexpr int PART_WARPS = THREADS / WARP / 4, GATES_WARP = OUTPUT_GATE * PART_WARPS;
    constexpr bool DEFERS = MAX_ROWS == 1 && CLUSTER == 1; /* the others seldom find a deferred row */
    __shared__ block_memory<MAX_ROWS> shared;
    int head = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int rows = MAX_ROWS == 1 ? 1 : run.rows, first_row = run.first_row;
    int kept = run.state.kept, tentative = run.state.tentative;
    /* After which S is stored. With tentative rows, the first may be 0 although that save is used. */
    int saved_rows[] = {run.state.saves[0].rows - tentative, run.state.saves[1].rows};
    int band_index = rank * OWN_BANDS + warp % OWN_BANDS, pair = band_index * BAND_LANES + lane % BAND_LANES;
    bool has_band = THREADS == OWN_BANDS * WARP || warp < OWN_BANDS;
    if constexpr (CLUSTER > 1) {
        if (threadIdx.x == 0) {
            shared.has_squares.init(1);
            shared.has_squares.expect(rows * sizeof *shared.squares);
            shared.has_squares.arrive();
            fence_barriers_for_cluster();
        }
    }
    shared.pieces.find(op, &run.state, blocks, head);
    const uint4 *history = shared.pieces.from()[HISTORY_PIECE];
    for (int i = threadIdx.x; i < HISTORY_VECTORS; i += THREADS) {
        const uint4 *row = saved_inputs(shared.pieces.from(), kept + i / HISTORY_ROW_VECTORS);
        copy_async(&shared.history(0, i), history ? row + i % HISTORY_ROW_VECTORS : op.qkvz, history);
    }
    if (int i = threadIdx.x - HISTORY_VECTORS; DEFERS && i >= 0 && i < sizeof(deferred_rows) / sizeof(uint4)) {
        copy_async((uint4 *)&shared.deferred + i, history ? history + threadIdx.x : op.qkvz, history);
    }
    int part = min(warp / PART_WARPS, (int)VALUE), vector = threadIdx.x % ROW_VECTORS;
    channel_taps<LANE_CHANNELS> taps;
    taps.load(op, part, head, lane * LANE_CHANNELS);
    unsigned gains = ((const unsigned *)op.norm_gains)[pair];
    float log_rate = op.log_rates[head], step_bias = op.step_biases[head];
    state_band band = {};
    if (has_band) {
        band.load(shared.pieces.from(), band_index);
        band.keep(shared.pieces.from(), band_index, kept);
        if (!DEFERS && history) {
            band.catch_up(*deferred_rows::of(shared.pieces.from()), band_index);
        }
    }
    const uint4 *in = part_of_row(op, vector / HEAD_VECTORS, head) + vector % HEAD_VECTORS;
    if constexpr (CLUSTER > 1) {
        __syncwarp();
        meet_cluster();
    }
    wait_for_inputs();

    gate_inputs gates = {};
    if (warp == GATES_WARP && lane < rows) {
        gates.load(op, first_row + lane, head);
    }
    for (int row = threadIdx.x / ROW_VECTORS; row < rows; row += THREADS / ROW_VECTORS) {
        copy_async(&shared.inputs[HISTORY_ROWS + row][vector], in + (first_row + row) * row_vectors(op), true);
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

    int deferred = DEFERS ? band.catch_up(shared.deferred, band_index) : deferred_rows::MOST;
    bool may_defer = deferred < deferred_rows::MOST && !kept && !tentative;
    if (has_band && tentative && !saved_rows[0]) {
        band.store(shared.pieces.saved(0), band_index, 1);
    }
#pragma unroll 1
    for (int row = 0; has_band && row < rows; row++) {
        float changes[2];
        shared.absorb(band, changes, band_index, row);
        if (row == rows - 1) { /* ahead of the state, whose stores would hold it up */
            __syncwarp();
            shared.template send_squares<CLUSTER>(band_index, rows);
        }
#pragma unroll
        for (int save = 0; save < BATCH_STATE_SAVES; save++) {
            if (saved_rows[save] != row + 1) {
                continue;
            }
            uint4 *const *to = shared.pieces.saved(save);
            if (may_defer && to[0] == shared.pieces.from()[0]) {
                deferred_rows *beside = deferred_rows::of(to);
                shared.log(beside->updates[deferred], beside->decays[deferred], row, changes, band_index);
                beside->counts[band_index] = deferred + 1;
            } else {
                band.store(to, band_index, 1);
            }
        }
        if (int place = row - saved_rows[0]; place >= 0 && place < tentative) {
            uint4 *const *to = shared.pieces.saved(0);
            shared.log(*tentative_update(to, place), deferred_rows::of(to)->decays[place], row, changes, band_index);
        }
    }
    if constexpr (CLUSTER > 1) {
        shared.has_squares.wait_for_end_of(0);
    } else {
        __syncthreads();
    }

    for (int row = lane / BAND_LANES; has_band && row < rows; row += WARP / BAND_LANES) {
        size_t at = ((size_t)(first_row + row) * op.heads.value_heads + head) * (DIM / 2) + pair;
        ((unsigned *)op.out)[at] = shared.gated_output(row, pair, gains, op.norm_epsilon);
    }
    /* Only now is it certain that all blocks of the cluster have read the old inputs. */
#pragma unroll
    for (int save = 0; save < BATCH_STATE_SAVES; save++) {
        if (int i = rank * THREADS + threadIdx.x; (saved_rows[save] || (!save && tentative)) && i < HISTORY_VECTORS) {
            shared.pieces.saved(save)[HISTORY_PIECE][i] = shared.history(saved_rows[save], i);
        }
    }
#pragma unroll 1
    for (int i = rank * THREADS + threadIdx.x; i < tentative * HISTORY_ROW_VECTORS; i += CLUSTER * THREADS) {
        saved_inputs(shared.pieces.saved(0), HISTORY_ROWS + i / HISTORY_ROW_VECTORS)[i % HISTORY_ROW_VECTORS] =
            shared.history(saved_rows[0] + HISTORY_ROWS, i);
    }
    static_assert(CLUSTER * THREADS >= HISTORY_VECTORS && BATCH_STATE_SAVES == 2);
}

/* The instances for one row take so little shared memory that they fit beside the streaming GEMMs. */
template <int MAX_ROWS, int CLUSTER>
__global__ void __launch_bounds__(threads_of(CLUSTER), 2 * threads_of(1) / threads_of(CLUSTER))
    delta_decode(delta_op op, const delta_run *runs, const int32_t *blocks) {
    let_next_kernel_start();
    if (!runs[blockIdx.y].rows) {
        wait_for_inputs(); /* the next kernel counts on it, even if all runs are padding */
    } else if constexpr (CLUSTER == 1 || HAS_CLUSTERS) {
        run_head<MAX_ROWS, CLUSTER>(op, runs[blockIdx.y], blocks);
    }
}

/* Each row costs 2.5 KB of shared memory, so a lone stream's drafts get an instance that is no larger than the batch.
 */
auto kernel_for(const delta_counts &counts, int cluster, int batch_rows) {
    if (counts.has_several_rows) {
        return cluster == 1      ? delta_decode<DELTA_SHORT_ROWS, 1>
               : batch_rows <= 4 ? delta_decode<4, 2>
               : batch_rows <= 8 ? delta_decode<8, 2>
                                 : delta_decode<DELTA_SHORT_ROWS, 2>;
    }
    return cluster == 1 ? delta_decode<1, 1> : cluster == 2 ? delta_decode<1, 2> : delta_decode<1, 4>;
}

} // namespace

cudaError_t launch_delta_decode(const delta_op *op, const delta_work *work, int32_t cluster, const device_batch *step,
                                kernel_queue *queue) {
    return launch_clusters(kernel_for(work->counts, cluster, step->row_count),
                           dim3(op->heads.value_heads * cluster, work->counts.short_runs), cluster, threads_of(cluster),
                           0, queue, *op, work->short_runs, step->blocks);
}
