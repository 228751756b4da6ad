/* The first kernel of chunks.cuh: all that does not depend on the state, for every chunk at once.
 *
 * A block convolves two parts of a chunk's rows: the queries and the keys of one key head, or the values of two heads.
 * A thread takes 8 channels of 8 rows, and loads them with the 3 rows before them in one trip to memory.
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

/* Both are indexed by QUERY or KEY, and their rows are padded against bank conflicts. */
struct block_memory {
    uint4 units[2][CHUNK][HEAD_VECTORS + 1];  /* halves */
    float4 products[2][CHUNK][CHUNK / 4 + 1]; /* [i, j] is that of row i with the key of row j */
};

template <typename Value> __device__ inline uint4 pack_half_vector(Value value) {
    return {pack_halves(value(0), value(1)), pack_halves(value(2), value(3)), pack_halves(value(4), value(5)),
            pack_halves(value(6), value(7))};
}

/* Calls take(row, y, squares) for each of the thread's rows, with its channels and the sum of their squares. A row past
 * the chunk's end is all zeros. */
template <typename Take>
__device__ inline void convolve(const delta_op &op, const delta_chunk &chunk, const int32_t *blocks, int part, int head,
                                Take take) {
    int vector = threadIdx.x % HEAD_VECTORS, first = threadIdx.x % PART_THREADS / HEAD_VECTORS * THREAD_ROWS;
    channel_taps<VECTOR> taps;
    taps.load(op, part, head, vector * VECTOR);
    const uint4 *history = nullptr;
    if (chunk.earlier_rows + first < HISTORY_ROWS && chunk.from != BATCH_NO_STATE) {
        history =
            (const uint4 *)state_piece(&op.state, blocks + chunk.from, head * HEAD_PIECES + HISTORY_PIECE, PIECE_BYTES);
    }
    const uint4 *in = part_of_row(op, part, head) + chunk.first_row * row_vectors(op) + vector;
    wait_for_inputs();
    uint4 inputs[HISTORY_ROWS + THREAD_ROWS];
#pragma unroll
    for (int i = 0; i < HISTORY_ROWS + THREAD_ROWS; i++) {
        int row = first + i - HISTORY_ROWS, in_run = chunk.earlier_rows + row;
        const uint4 *from = row < chunk.rows ? in + row * row_vectors(op) : nullptr;
        if (i < HISTORY_ROWS && in_run < 0) {
            int at = (HISTORY_ROWS + in_run) * HISTORY_ROW_VECTORS + part * HEAD_VECTORS + vector;
            from = history ? history + at : nullptr;
        }
        inputs[i] = from ? load_early(from) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) {
        float y[VECTOR], squares = 0;
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            float convolved = taps.convolve(inputs + i, e);
            y[e] = first + i < chunk.rows ? convolved : 0;
            squares = fmaf(y[e], y[e], squares);
        }
        take(first + i, y, squares);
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
__global__ void __launch_bounds__(THREADS, 4)
    delta_prepare(delta_op op, chunk_scratch scratch, const delta_chunk *chunks, const int32_t *blocks) {
    __shared__ block_memory shared;
    const delta_layout &heads = op.heads;
    const delta_chunk chunk = chunks[blockIdx.y];
    int side = threadIdx.x / PART_THREADS, vector = threadIdx.x % HEAD_VECTORS, key_head = blockIdx.x;
    if (key_head >= heads.key_heads) {
        int head = 2 * (key_head - heads.key_heads) + side;
        if (head >= heads.value_heads) {
            return;
        }
        float all_squares = 0;
        convolve(op, chunk, blocks, VALUE, head, [&](int row, const float *y, float squares) {
            all_squares += squares;
            if (row < chunk.rows) {
                output_of(op, head, chunk.first_row + row)[vector] = pack_vector([&](int e) { return y[e]; });
            }
        });
        all_squares = lanes_sum(all_squares);
        if (threadIdx.x % WARP == 0) {
            scratch.squares(head, blockIdx.y)[threadIdx.x % PART_THREADS / WARP] = all_squares;
        }
        return;
    }

    int first_head = max(key_head * heads.group - heads.group_offset, 0);
    int end_head = min((key_head + 1) * heads.group - heads.group_offset, heads.value_heads);
    convolve(op, chunk, blocks, side, first_head, [&](int row, const float *y, float squares) {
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
    for (int head = first_head + threadIdx.x / WARP; head < end_head; head += WARPS) {
        solve(op, chunk, scratch, shared, head);
    }
}

} // namespace

cudaError_t launch_delta_prepare(const delta_op *op, const delta_work *work, const device_batch *step,
                                 kernel_queue *queue) {
    dim3 grid(op->heads.key_heads + divide_up(op->heads.value_heads, 2), work->counts.chunks);
    return launch(delta_prepare, grid, THREADS, 0, queue, *op, chunk_scratch(op, step), work->chunks, step->blocks);
}
