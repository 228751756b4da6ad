/* The first kernel of chunks.cuh: all that does not depend on the state, for every chunk at once.
 *
 * A block convolves two parts of a chunk's rows: the queries and the keys of one key head, or the values of two heads.
 * It copies them to shared memory with the 3 rows before them, and a thread then takes 8 channels of 8 rows.
 *
 * A block of keys goes on to multiply Q K^T and K K^T, which its value heads share. A warp then takes one of those
 * heads, and a lane one column of T, which it finds by forward substitution in float32. That is the recurrence itself,
 * and so as stable, whatever the keys are. It runs without the decays, which only multiply T[i, j] by g[i] / g[j]. */
#include "lib/backend/cuda/recurrent/chunks.cuh"

namespace {

constexpr int THREAD_ROWS = 8;
constexpr int PART_THREADS = CHUNK / THREAD_ROWS * HEAD_VECTORS, THREADS = 2 * PART_THREADS, WARPS = THREADS / WARP;
static_assert(PART_THREADS == DELTA_CHUNK_SUMS * WARP);

/* A stronger decay leaves as little. It would make the running sum of the logarithms too coarse for the weak ones. */
constexpr float LEAST_LOG_DECAY = -30;

/* Each is indexed by the block's part. The rows that tensor cores read or fill are padded against bank conflicts. */
struct block_memory {
    union {
        uint4 inputs[2][HISTORY_ROWS + CHUNK][HEAD_VECTORS];
        float4 products[2][CHUNK][CHUNK / 4 + 1]; /* [i, j] is that of row i with the key of row j */
    };
    uint4 units[2][CHUNK][HEAD_VECTORS + 1]; /* the queries and the keys, as halves */
};

template <typename Value> __device__ inline uint4 pack_half_vector(Value value) {
    return {pack_halves(value(0), value(1)), pack_halves(value(2), value(3)), pack_halves(value(4), value(5)),
            pack_halves(value(6), value(7))};
}

/* By the threads of one part. Rows past the chunk's end are zeros, and so are those before a sequence's start. */
__device__ inline void fetch_inputs(uint4 (*inputs)[HEAD_VECTORS], const delta_op &op, const delta_chunk &chunk,
                                    const int32_t *blocks, int part, int head) {
    constexpr int ROWS_AT_ONCE = PART_THREADS / HEAD_VECTORS;
    int vector = threadIdx.x % HEAD_VECTORS, first = threadIdx.x % PART_THREADS / HEAD_VECTORS;
    const uint4 *in = part_of_row(op, part, head) + chunk.first_row * row_vectors(op) + vector;
    const uint4 *earlier = in + (first - HISTORY_ROWS) * row_vectors(op);
    int in_history = chunk.earlier_rows + first; /* the place of that earlier row, if it came before the run */
    bool has_earlier = in_history >= HISTORY_ROWS || chunk.from != BATCH_NO_STATE;
    if (in_history < HISTORY_ROWS && has_earlier) {
        auto piece = [&](int i) { return piece_of_head(op, blocks, chunk.from, head, i); };
        earlier = slot_at(piece, slot_of_inputs(chunk.kept + in_history)) + part * HEAD_VECTORS + vector;
    }
    wait_for_inputs();
    if (first < HISTORY_ROWS) {
        copy_async(&inputs[first][vector], has_earlier ? earlier : in, has_earlier);
    }
#pragma unroll
    for (int i = 0; i < CHUNK; i += ROWS_AT_ONCE) {
        int row = first + i;
        copy_async(&inputs[HISTORY_ROWS + row][vector], in + min(row, chunk.rows - 1) * row_vectors(op),
                   row < chunk.rows);
    }
}

/* Calls take(row, y, squares) for each of the thread's rows, with its channels and the sum of their squares. Those past
 * the chunk's end get values too, which are finite if the chunk's are. */
template <typename Take>
__device__ inline void convolve(const uint4 (*inputs)[HEAD_VECTORS], const channel_taps<VECTOR> &taps, Take take) {
    int vector = threadIdx.x % HEAD_VECTORS, first = threadIdx.x % PART_THREADS / HEAD_VECTORS * THREAD_ROWS;
    uint4 rows[HISTORY_ROWS + THREAD_ROWS];
#pragma unroll
    for (int i = 0; i < HISTORY_ROWS + THREAD_ROWS; i++) {
        rows[i] = inputs[first + i][vector];
        if (i >= HISTORY_ROWS) {
            float y[VECTOR], squares = 0;
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                y[e] = taps.convolve(rows + i - HISTORY_ROWS, e);
                squares = fmaf(y[e], y[e], squares);
            }
            take(first + i - HISTORY_ROWS, y, squares);
        }
    }
}

/* A warp makes 16 rows of one of the two products. */
__device__ inline void multiply_by_keys(block_memory &shared) {
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, part = warp / 2, first = warp % 2 * TILE;
    float sums[CHUNK / 8][4] = {};
#pragma unroll
    for (int vector = 0; vector < HEAD_VECTORS; vector += 2) {
        uint4 mine = load_matrices(down_tile(shared.units[part], first, vector));
#pragma unroll
        for (int tile = 0; tile < CHUNK / TILE; tile++) {
            add_product(sums, tile, mine, load_matrices(along_tile(shared.units[KEY], tile * TILE, vector)));
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float2 *row = (float2 *)shared.products[part][first + half * 8 + lane / QUAD];
#pragma unroll
        for (int n = 0; n < CHUNK / 8; n++) {
            row[n * QUAD + lane % QUAD] = {sums[n][2 * half], sums[n][2 * half + 1]};
        }
    }
}

/* By one warp, whose lanes stand for the chunk's rows. Those past its end neither decay nor change the state. */
__device__ inline void solve(const delta_op &op, const delta_chunk &chunk, const chunk_scratch &scratch,
                             const block_memory &shared, int head) {
    int lane = threadIdx.x % WARP, row = chunk.first_row + lane;
    float beta = 0, log_decay = 0; /* the latter becomes that of g, in base 2 */
    if (lane < chunk.rows) {
        gate_inputs gates;
        gates.load(op, row, head);
        beta = gates.beta();
        log_decay = delta_log_decay(gates.a, op.log_rates[head], op.step_biases[head]);
        log_decay = LOG2_E * (log_decay < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : log_decay);
    }
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, log_decay, distance);
        log_decay += lane >= distance ? earlier : 0;
    }
    float whole = __shfl_sync(ALL_LANES, log_decay, chunk.rows - 1);
    if (lane < chunk.rows) {
        *scratch.gates(head, row) = {beta, exp2_fast(log_decay), exp2_fast(whole - log_decay), exp2_fast(whole)};
    }

    float column[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < i; j += 4) {
            float4 four = shared.products[KEY][i][j / 4];
            float products[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int e = 0; e < 4 && j + e < i; e++) {
                sum = fmaf(products[e], column[j + e], sum);
            }
        }
        column[i] = (i == lane) - __shfl_sync(ALL_LANES, beta, i) * sum;
    }
#pragma unroll
    for (int vector = 0; vector < MIX_VECTORS; vector++) {
        float t[VECTOR], p[VECTOR];
#pragma unroll
        for (int e = 0, i = vector * VECTOR; e < VECTOR; e++, i++) {
            float decay = exp2_fast(__shfl_sync(ALL_LANES, log_decay, i) - log_decay);
            t[e] = i >= lane ? column[i] * decay : 0;
            p[e] = i >= lane ? ((const float *)shared.products[QUERY][i])[lane] * decay : 0;
        }
        if (lane < chunk.rows) {
            scratch.mixes(head, row)[vector] = pack_half_vector([&](int e) { return t[e]; });
            scratch.mixes(head, row)[MIX_VECTORS + vector] = pack_half_vector([&](int e) { return p[e]; });
        }
    }
}

/* It does not let the next kernel start early. The scan's few blocks would take whichever multiprocessors came free
 * first, two to each, and then stay there. */
__global__ void __launch_bounds__(THREADS, 5)
    delta_prepare(delta_op op, chunk_scratch scratch, const delta_chunk *chunks, const int32_t *blocks) {
    __shared__ block_memory shared;
    const delta_layout &heads = op.heads;
    const delta_chunk chunk = chunks[blockIdx.y];
    int side = threadIdx.x / PART_THREADS, vector = threadIdx.x % HEAD_VECTORS, key_head = blockIdx.x;
    int first_head = max(key_head * heads.group - heads.group_offset, 0);
    int end_head = min((key_head + 1) * heads.group - heads.group_offset, heads.value_heads);
    bool takes_values = key_head >= heads.key_heads;
    /* With an odd number of value heads, both parts of the last block take the last, and store the same. */
    int head = takes_values ? min(2 * (key_head - heads.key_heads) + side, heads.value_heads - 1) : first_head;
    int part = takes_values ? VALUE : side;
    channel_taps<VECTOR> taps;
    taps.load(op, part, head, vector * VECTOR);
    fetch_inputs(shared.inputs[side], op, chunk, blocks, part, head);
    wait_for_copies();
    __syncthreads();

    if (takes_values) {
        float all_squares = 0;
        convolve(shared.inputs[side], taps, [&](int row, const float *y, float squares) {
            if (row < chunk.rows) {
                all_squares += squares;
                output_of(op, head, chunk.first_row + row)[vector] = pack_vector([&](int e) { return y[e]; });
            }
        });
        all_squares = lanes_sum(all_squares);
        if (threadIdx.x % WARP == 0) {
            scratch.squares(head, blockIdx.y)[threadIdx.x % PART_THREADS / WARP] = all_squares;
        }
        return;
    }
    convolve(shared.inputs[side], taps, [&](int row, const float *y, float squares) {
        float scale = rsqrtf(lanes_sum<HEAD_VECTORS>(squares) + DELTA_LENGTH_EPSILON);
        uint4 unit = pack_half_vector([&](int e) { return y[e] * scale; });
        shared.units[side][row][vector] = unit;
        if (row < chunk.rows) {
            scratch.query_and_key(key_head, chunk.first_row + row)[side * HEAD_VECTORS + vector] = unit;
        }
    });
    __syncthreads();
    multiply_by_keys(shared);
    __syncthreads();
#pragma unroll 1
    for (head = first_head + threadIdx.x / WARP; head < end_head; head += WARPS) {
        solve(op, chunk, scratch, shared, head);
    }
}

} // namespace

cudaError_t launch_delta_prepare(const delta_op *op, const delta_work *work, const device_batch *step,
                                 kernel_queue *queue) {
    dim3 grid(op->heads.key_heads + divide_up(op->heads.value_heads, 2), work->counts.chunks);
    return launch(delta_prepare, grid, THREADS, 0, queue, *op, chunk_scratch(op, step), work->chunks, step->blocks);
}
