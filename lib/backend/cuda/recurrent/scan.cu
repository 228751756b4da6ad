/* The second kernel of chunks.cuh: takes the state through a run's chunks, one after another.
 *
 * Everything is transposed, so that a warp's 16 lines are the rows of each product:
 *
 *                        keys                    rows                    rows                    rows
 *     16 lines  [ S^T           ] x K^T -> [ R^T    ] x T^T -> [ D^T    ] x P^T -> [ O^T    ] <- S^T x Q^T
 *                 ^                                               |
 *                 +------------------------- x K -----------------+
 *
 * The sums of one mma are then the first operand of the next, as they lie in the registers. The state never leaves
 * those, and no warp waits for another's result. A block has four bands, one for each tensor core, which share the
 * second operands. Two more warps copy those to shared memory, two chunks ahead. Reading them from there is what bounds
 * the speed, so a block has only two bands where the GPU has multiprocessors to spare. */
#include "lib/backend/cuda/recurrent/chunks.cuh"

namespace {

constexpr int FETCHERS = 2 * WARP;
constexpr int ROW_TILES = CHUNK / TILE;
constexpr int BUFFERS = 3;

/* Rows past the chunk's end are zeros. Each row is padded against bank conflicts. */
template <int BLOCK_BANDS> struct chunk_buffer {
    uint4 queries_and_keys[CHUNK][2 * HEAD_VECTORS + 1];
    uint4 mixes[CHUNK][2 * MIX_VECTORS + 1];
    uint4 values[CHUNK][2 * BLOCK_BANDS + 1];
    row_gates gates[CHUNK];
};

template <int STRIDE>
__device__ inline void copy_rows(uint4 (*to)[STRIDE], const uint4 *from, int from_stride, int rows) {
    constexpr int VECTORS = STRIDE - 1;
    int first = threadIdx.x % FETCHERS / VECTORS, vector = threadIdx.x % VECTORS;
    from += first * from_stride + vector;
#pragma unroll
    for (int i = 0; i < CHUNK; i += FETCHERS / VECTORS) {
        copy_async(&to[first + i][vector], from + i * from_stride, first + i < rows);
    }
}

/* Columns 16 * tile to 16 * tile + 15 of the sums, as a first operand. */
template <int COUNT> __device__ inline uint4 as_operand(const float (&sums)[COUNT][4], int tile) {
    const float *left = sums[2 * tile], *right = sums[2 * tile + 1];
    return {pack_halves(left[0], left[1]), pack_halves(left[2], left[3]), pack_halves(right[0], right[1]),
            pack_halves(right[2], right[3])};
}

/* out += in * the mix that starts at this vector. No row gives anything to an earlier one. */
template <int BLOCK_BANDS>
__device__ inline void add_mixed(float (&out)[2 * ROW_TILES][4], const float (&in)[2 * ROW_TILES][4],
                                 const chunk_buffer<BLOCK_BANDS> &chunk, int vector) {
#pragma unroll
    for (int from = 0; from < ROW_TILES; from++) {
        uint4 operand = as_operand(in, from);
#pragma unroll
        for (int to = from; to < ROW_TILES; to++) {
            add_product(out, to, operand,
                        load_matrices_transposed(down_tile(chunk.mixes, from * TILE, vector + 2 * to)));
        }
    }
}

/* The band, and with it the outputs, are `scale` times their true values. */
template <int BLOCK_BANDS>
__device__ inline void absorb(state_band &band, float (&outputs)[2 * ROW_TILES][4],
                              const chunk_buffer<BLOCK_BANDS> &chunk, float scale) {
    const row_gates *gates = chunk.gates + threadIdx.x % QUAD * 2; /* sums[n][c] meet gates[8 * n + c % 2] */
    float lone_changes[2 * ROW_TILES][4] = {}, changes[2 * ROW_TILES][4] = {};
#pragma unroll
    for (int keys = 0; keys < DIM / TILE; keys++) {
        uint4 state = as_operand(band.tiles, keys);
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++) {
            const uint4 *query = along_tile(chunk.queries_and_keys, tile * TILE, 2 * keys);
            add_product(lone_changes, tile, state, load_matrices(query + HEAD_VECTORS));
            add_product(outputs, tile, state, load_matrices(query));
        }
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
        uint4 values = load_matrices_transposed(along_tile(chunk.values, tile * TILE, threadIdx.x / WARP * 2));
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            int n = 2 * tile + e / 4, c = e % 4;
            const row_gates &row = gates[8 * n + c % 2];
            lone_changes[n][c] = row.beta * (element_of(values, e) * scale - row.decay_before * lone_changes[n][c]);
            outputs[n][c] *= row.decay_before;
        }
    }
    add_mixed(changes, lone_changes, chunk, 0);
    add_mixed(outputs, changes, chunk, MIX_VECTORS);

    band.multiply(chunk.gates[0].chunk_decay);
#pragma unroll
    for (int i = 0; i < 8 * ROW_TILES; i++) {
        changes[i / 4][i % 4] *= gates[i / 4 * 8 + i % 2].decay_after;
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
        uint4 change = as_operand(changes, tile);
#pragma unroll
        for (int keys = 0; keys < DIM / TILE; keys++) {
            const uint4 *key = down_tile(chunk.queries_and_keys, tile * TILE, HEAD_VECTORS + 2 * keys);
            add_product(band.tiles, keys, change, load_matrices_transposed(key));
        }
    }
}

/* The power of two that brings the state, the values and the changes as high into fp16's range as is safe.
 *
 * A row moves a line's component along its key towards its value, and shrinks the rest. So the line's sum of squares
 * grows by at most the value's square, and the root of all those squares bounds whatever the line holds or recalls. A
 * change is at most twice that. A chunk that is not finite is left out, so that it does not spoil an earlier save. */
__device__ inline float fitting_scale(const state_band &band, const float *value_squares, int count) {
    constexpr int BOUND_EXPONENT = 14, BIAS = 127, MANTISSA_BITS = 23;
    float squares = 0;
#pragma unroll 8
    for (int i = threadIdx.x % WARP; i < count; i += WARP) {
        float term = value_squares[i];
        squares += isfinite(term) ? term : 0;
    }
#pragma unroll
    for (int i = 0; i < 4 * KEY_TILES; i++) {
        squares = fmaf(band.tiles[i / 4][i % 4], band.tiles[i / 4][i % 4], squares);
    }
    int exponent = (int)(__float_as_uint(fabsf(lanes_sum(squares))) >> MANTISSA_BITS) - BIAS;
    return __uint_as_float((BIAS + BOUND_EXPONENT - ((exponent + 2) >> 1)) << MANTISSA_BITS);
}

/* A thread takes one vector of each row. It reads for both saves before it writes, since one may overwrite `from`. */
__device__ inline void save_history(const delta_op &op, const delta_run &run, const head_pieces &pieces, int head) {
    const uint4 *in = part_of_row(op, threadIdx.x / HEAD_VECTORS, head) + threadIdx.x % HEAD_VECTORS;
    uint4 *const *before = pieces.from();
    uint4 inputs[BATCH_STATE_SAVES][HISTORY_ROWS];
#pragma unroll
    for (int i = 0; i < BATCH_STATE_SAVES * HISTORY_ROWS; i++) {
        int save = i / HISTORY_ROWS, place = i % HISTORY_ROWS, row = run.state.saves[save].rows - HISTORY_ROWS + place;
        inputs[save][place] = row >= 0    ? in[(run.first_row + row) * row_vectors(op)]
                              : before[0] ? saved_inputs(before, run.state.kept + HISTORY_ROWS + row)[threadIdx.x]
                                          : uint4{};
    }
#pragma unroll
    for (int i = 0; i < BATCH_STATE_SAVES * HISTORY_ROWS; i++) {
        if (uint4 *history = pieces.saved(i / HISTORY_ROWS)[HISTORY_PIECE]) {
            history[i % HISTORY_ROWS * HISTORY_ROW_VECTORS + threadIdx.x] = inputs[i / HISTORY_ROWS][i % HISTORY_ROWS];
        }
    }
}

__device__ inline int next_buffer(int buffer) {
    return buffer == BUFFERS - 1 ? 0 : buffer + 1;
}

template <int BLOCK_BANDS>
__device__ inline void fetch_chunks(chunk_buffer<BLOCK_BANDS> *buffers, const delta_op &op,
                                    const chunk_scratch &scratch, const delta_run &run, int head) {
    int key_head = delta_key_head(&op.heads, head), first_vector = 2 * (blockIdx.x * BLOCK_BANDS % BANDS);
    wait_for_inputs();
#pragma unroll 1
    for (int i = 0, done = 0, buffer = 0; i < run.chunks + BUFFERS - 1; i++, buffer = next_buffer(buffer)) {
        if (i >= BUFFERS - 1) {
            wait_for_copy_groups<BUFFERS - 2>();
            meet_block(); /* one chunk has arrived, and the buffer of the one before it is free */
        }
        if (int rows = delta_chunk_rows(&run, done)) {
            chunk_buffer<BLOCK_BANDS> &to = buffers[buffer];
            int row = run.first_row + done, mine = threadIdx.x % FETCHERS;
            copy_rows(to.queries_and_keys, scratch.query_and_key(key_head, row), 2 * HEAD_VECTORS, rows);
            copy_rows(to.mixes, scratch.mixes(head, row), 2 * MIX_VECTORS, rows);
            copy_rows(to.values, output_of(op, head, row) + first_vector, op.heads.value_heads * HEAD_VECTORS, rows);
            if (mine < CHUNK) {
                copy_async(&to.gates[mine], scratch.gates(head, row + mine), mine < rows);
            }
            done += rows;
        }
        commit_copy_group();
    }
}

/* `out` is the band's part of the chunk's first row. */
__device__ inline void store_outputs(uint4 *out, int stride, const float (&outputs)[2 * ROW_TILES][4], float scale,
                                     int rows) {
    int lane = threadIdx.x % WARP;
    unsigned *mine = (unsigned *)(out + lane / QUAD * stride) + lane % QUAD;
#pragma unroll
    for (int n = 0; n < 2 * ROW_TILES; n++, mine += 8 * stride * QUAD) {
        unsigned upper = transpose_matrix(pack_pair(outputs[n][0] * scale, outputs[n][1] * scale));
        unsigned lower = transpose_matrix(pack_pair(outputs[n][2] * scale, outputs[n][3] * scale));
        if (8 * n + lane / QUAD < rows) {
            mine[0] = upper, mine[QUAD] = lower;
        }
    }
}

template <int BLOCK_BANDS>
__global__ void __launch_bounds__(BLOCK_BANDS *WARP + FETCHERS, 2)
    delta_scan(delta_op op, chunk_scratch scratch, const delta_run *runs, const int32_t *blocks) {
    constexpr int HEAD_BLOCKS = BANDS / BLOCK_BANDS;
    extern __shared__ uint4 buffer_memory[];
    auto *buffers = (chunk_buffer<BLOCK_BANDS> *)buffer_memory;
    __shared__ head_pieces pieces;
    let_next_kernel_start();
    int head = blockIdx.x / HEAD_BLOCKS, band_index = blockIdx.x % HEAD_BLOCKS * BLOCK_BANDS + threadIdx.x / WARP;
    const delta_run run = runs[blockIdx.y];
    pieces.find(op, &runs[blockIdx.y].state, blocks, head);
    if (threadIdx.x >= BLOCK_BANDS * WARP) {
        fetch_chunks(buffers, op, scratch, run, head);
        return;
    }
    state_band band;
    band.load(pieces.from(), band_index);
    if (pieces.from()[0]) {
        band.keep(pieces.from(), band_index, run.state.kept);
        band.catch_up(*deferred_rows::of(pieces.from()), band_index);
    }
    wait_for_inputs();

    if (blockIdx.x % HEAD_BLOCKS == 0 && threadIdx.x < HISTORY_ROW_VECTORS) {
        save_history(op, run, pieces, head);
    }
    float scale = fitting_scale(band, scratch.squares(head, run.first_chunk), run.chunks * DELTA_CHUNK_SUMS);
    float unscale = 1 / scale;
    band.multiply(scale);
#pragma unroll 1
    for (int done = 0, buffer = 0; done < run.rows; buffer = next_buffer(buffer)) {
        meet_block();
        float outputs[2 * ROW_TILES][4] = {};
        absorb(band, outputs, buffers[buffer], scale);
        int rows = delta_chunk_rows(&run, done);
        store_outputs(output_of(op, head, run.first_row + done) + 2 * band_index, op.heads.value_heads * HEAD_VECTORS,
                      outputs, unscale * QUERY_SCALE, rows);
        done += rows;
#pragma unroll
        for (int save = 0; save < BATCH_STATE_SAVES; save++) {
            if (run.state.saves[save].rows == done) {
                band.store(pieces.saved(save), band_index, unscale);
            }
        }
    }
}

template <int BLOCK_BANDS>
cudaError_t launch_with(const delta_op *op, const delta_work *work, const device_batch *step, kernel_queue *queue) {
    return launch(delta_scan<BLOCK_BANDS>, dim3(op->heads.value_heads * BANDS / BLOCK_BANDS, work->counts.long_runs),
                  BLOCK_BANDS * WARP + FETCHERS, BUFFERS * sizeof(chunk_buffer<BLOCK_BANDS>), queue, *op,
                  chunk_scratch(op, step), work->long_runs, step->blocks);
}

} // namespace

cudaError_t launch_delta_scan(const delta_op *op, const delta_work *work, const device_batch *step,
                              kernel_queue *queue) {
    int32_t blocks = delta_scan_blocks(&work->counts, op->heads.value_heads, queue->multiprocessors);
    return (blocks == 4 ? launch_with<BANDS / 4> : launch_with<BANDS / 2>)(op, work, step, queue);
}
