/* How a value head's part of a state lies on a GPU, and where its inputs lie in a row.
 *
 * S is kept transposed: a line is one value's 128 keys. Lines never meet in the recurrence, so a warp takes a band of
 * 16 and needs nothing of the others. It holds them as the sums of 16 mma tiles. Each of the head's first 16 pieces is
 * the upper or the lower half of a band, in the order of the warp's registers, so that every access is coalesced.
 *
 * Each further piece has five slots of 768 bytes. The first three slots are the history: the convolution's inputs in
 * the last three rows, the oldest first, each as [query key value, 128] in bf16. Heads that share a key each keep it,
 * so no block reads what another writes.
 *
 * A row only decays S and adds the product of two vectors, its update, which also fills a slot. Whoever loads S can
 * apply an update later, which gives the same bits as if S had been written. The other slots serve that in two ways:
 *
 *     slot               0 1 2     3          4          5          6          ...
 *     deferred rows      history   update 0   update 1
 *     tentative rows     history   update 0   inputs 0   update 1   inputs 1   ...
 *
 * Deferred rows are certain, and only spare a decode the writing of S. They are already in the history, and the state
 * counts them itself. Of the tentative rows, the next run says how many it keeps. Its history is then the last three of
 * the inputs up to there. A save with tentative rows always writes S, so a state never has both kinds. */
#pragma once

#include "lib/backend/cuda/recurrent/halves.cuh"
#include "lib/backend/cuda/recurrent/launchers.h"

constexpr int DIM = DELTA_HEAD_DIM;
constexpr int HEAD_VECTORS = DIM / VECTOR;
constexpr int BAND_LINES = 16, BANDS = DIM / BAND_LINES;
constexpr int KEY_TILES = DIM / 8;
constexpr int HISTORY_PIECE = DIM / DELTA_PIECE_LINES;
constexpr int MOST_PIECES = HISTORY_PIECE + divide_up(DELTA_TAPS - 1 + 2 * DELTA_MOST_TENTATIVE, DELTA_PIECE_SLOTS);
constexpr size_t PIECE_BYTES = DELTA_PIECE_LINES * DIM * sizeof(float);

enum { QUERY, KEY, VALUE, OUTPUT_GATE }; /* the parts of a row */

constexpr int HISTORY_ROWS = DELTA_TAPS - 1, HISTORY_ROW_VECTORS = OUTPUT_GATE * HEAD_VECTORS;
constexpr int HISTORY_VECTORS = HISTORY_ROWS * HISTORY_ROW_VECTORS;

struct __align__(16) row_update {
    unsigned key[DIM / 2]; /* pairs of halves */
    float changes[DIM];
};

/* The rest of the history's piece. */
struct __align__(16) deferred_rows {
    static constexpr int MOST = DELTA_PIECE_SLOTS - HISTORY_ROWS;
    row_update updates[MOST];
    unsigned counts[BANDS]; /* all the same between steps, but each band's warp reads and writes only its own */
    float decays[DELTA_MOST_TENTATIVE]; /* of either kind of row */

    __device__ static deferred_rows *of(uint4 *const *pieces) {
        return (deferred_rows *)(pieces[HISTORY_PIECE] + HISTORY_VECTORS);
    }
};
static_assert(HISTORY_VECTORS * sizeof(uint4) + sizeof(deferred_rows) <= PIECE_BYTES);
static_assert(sizeof(row_update) == HISTORY_ROW_VECTORS * sizeof(uint4));

/* `piece(i)` is the address of the head's piece i. */
template <typename Piece> __device__ inline uint4 *slot_at(Piece piece, unsigned slot) {
    return piece(HISTORY_PIECE + slot / DELTA_PIECE_SLOTS) + slot % DELTA_PIECE_SLOTS * HISTORY_ROW_VECTORS;
}

/* The rows are those of the history, and then the tentative ones. */
__device__ inline unsigned slot_of_inputs(int row) {
    return row < HISTORY_ROWS ? row : 2 * row - HISTORY_ROWS + 1;
}

__device__ inline uint4 *saved_inputs(uint4 *const *pieces, int row) {
    return slot_at([&](int i) { return pieces[i]; }, slot_of_inputs(row));
}

__device__ inline row_update *tentative_update(uint4 *const *pieces, int row) {
    return (row_update *)slot_at([&](int i) { return pieces[i]; }, HISTORY_ROWS + 2 * row);
}

/* `state` is the index of its first block. */
__device__ inline uint4 *piece_of_head(const delta_op &op, const int32_t *blocks, int state, int head, int piece) {
    return (uint4 *)state_piece(&op.state, blocks + state, head * delta_head_pieces(op.heads.tentative_rows) + piece,
                                PIECE_BYTES);
}

constexpr float QUERY_SCALE = 0.08838834765f; /* 1 / sqrt(DIM) */

/* Of value head `head`, in the batch's first row. */
__device__ inline const uint4 *part_of_row(const delta_op &op, int part, int head) {
    const delta_layout &heads = op.heads;
    int before = part < VALUE ? part * heads.key_heads + delta_key_head(&heads, head)
                              : 2 * heads.key_heads + (part - VALUE) * heads.value_heads + head;
    return (const uint4 *)op.qkvz + before * HEAD_VECTORS;
}

__device__ inline ptrdiff_t row_vectors(const delta_op &op) {
    return 2 * (op.heads.key_heads + op.heads.value_heads) * HEAD_VECTORS;
}

/* The taps of COUNT adjacent channels. They are weights, and so may be loaded before the wait. */
template <int COUNT> struct channel_taps {
    float4 of[COUNT];

    __device__ void load(const delta_op &op, int part, int head, int first) {
        const float *all = part == QUERY ? op.q_taps : part == KEY ? op.k_taps : op.v_taps;
        int before = (part == VALUE ? head : delta_key_head(&op.heads, head)) * DIM + first;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            of[i] = ((const float4 *)all)[before + i];
        }
    }

    /* With SiLU. `rows` are the channels' inputs in four rows. */
    __device__ float convolve(const uint4 *rows, int i) const {
        return activate<ACTIVATION_SILU>(of[i].x * element_of(rows[0], i) + of[i].y * element_of(rows[1], i) +
                                         of[i].z * element_of(rows[2], i) + of[i].w * element_of(rows[3], i));
    }
};

/* A row's two inputs that set a head's decay and its beta. */
struct gate_inputs {
    float a, b;

    __device__ void load(const delta_op &op, int row, int head) {
        size_t at = (size_t)row * op.gates_stride + head;
        a = (float)((const bf16 *)op.a)[at], b = (float)((const bf16 *)op.b)[at];
    }

    __device__ float beta() const {
        return __fdividef(1, 1 + __expf(-b));
    }
};

/* In shared memory: a head's pieces in the states that its run names, or null for one that it does not have. Each
 * address costs four divisions and two trips to memory, so a thread finds one, and all do so before the wait. */
struct head_pieces {
    uint4 *of[1 + BATCH_STATE_SAVES][MOST_PIECES];

    __device__ uint4 *const *from() const {
        return of[0];
    }

    __device__ uint4 *const *saved(int save) const {
        return of[1 + save];
    }

    /* By the whole block. */
    __device__ void find(const delta_op &op, const batch_state *state, const int32_t *blocks, int head) {
        int which = threadIdx.x / MOST_PIECES, piece = threadIdx.x % MOST_PIECES;
        if (which <= BATCH_STATE_SAVES) {
            int first = !which                         ? state->from
                        : state->saves[which - 1].rows ? state->saves[which - 1].to
                                                       : BATCH_NO_STATE;
            bool exists = first != BATCH_NO_STATE && piece < delta_head_pieces(op.heads.tentative_rows);
            of[which][piece] = exists ? piece_of_head(op, blocks, first, head, piece) : nullptr;
        }
        __syncthreads();
    }
};

/* A warp's band. tiles[n][c] is line lane / 4 + c / 2 * 8, at key 8 * n + lane % 4 * 2 + c % 2. */
struct state_band {
    float tiles[KEY_TILES][4];

    /* No other kernel of the step writes a state that this run reads, so this may come before the wait.
     * `keep` and catch_up must follow. */
    __device__ void load(uint4 *const *pieces, int band) {
        *this = {};
        if (!pieces[0]) {
            return;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint4 *piece = pieces[2 * band + half] + threadIdx.x % WARP;
#pragma unroll
            for (int n = 0; n < KEY_TILES; n += 2) {
                uint4 v = load_early(piece + n / 2 * WARP);
                tiles[n][2 * half] = __uint_as_float(v.x), tiles[n][2 * half + 1] = __uint_as_float(v.y);
                tiles[n + 1][2 * half] = __uint_as_float(v.z), tiles[n + 1][2 * half + 1] = __uint_as_float(v.w);
            }
        }
    }

    /* A row's update of tile n. `changes` are those of the lane's two lines. */
    __device__ void update(int n, float decay, float2 key, const float (&changes)[2]) {
#pragma unroll
        for (int c = 0; c < 4; c++) {
            tiles[n][c] = fmaf(c % 2 ? key.y : key.x, changes[c / 2], tiles[n][c] * decay);
        }
    }

    __device__ void apply(const row_update &row, float decay, int band) {
        int lane = threadIdx.x % WARP, line = band * BAND_LINES + lane / QUAD;
        float changes[] = {row.changes[line], row.changes[line + 8]};
#pragma unroll
        for (int n = 0; n < KEY_TILES; n++) {
            update(n, decay, unpack_halves(row.key[n * QUAD + lane % QUAD]), changes);
        }
    }

    /* Applies the deferred rows, and returns their number. */
    __device__ int catch_up(const deferred_rows &rows, int band) {
        int count = rows.counts[band] <= rows.MOST ? rows.counts[band] : rows.MOST;
#pragma unroll 1
        for (int row = 0; row < count; row++) {
            apply(rows.updates[row], rows.decays[row], band);
        }
        return count;
    }

    /* Applies the first `kept` tentative rows. Each would wait for a trip to memory, so all are prefetched first. */
    __device__ void keep(uint4 *const *pieces, int band, int kept) {
        constexpr int LINE_BYTES = 128, ROW_LINES = sizeof(row_update) / LINE_BYTES;
#pragma unroll 1
        for (int i = ROW_LINES + threadIdx.x % WARP; i < kept * ROW_LINES; i += WARP) {
            prefetch_to_l2((const char *)tentative_update(pieces, i / ROW_LINES) + i % ROW_LINES * LINE_BYTES);
        }
#pragma unroll 1
        for (int row = 0; row < kept; row++) {
            apply(*tentative_update(pieces, row), deferred_rows::of(pieces)->decays[row], band);
        }
    }

    __device__ void multiply(float factor) {
#pragma unroll
        for (int i = 0; i < 4 * KEY_TILES; i++) {
            tiles[i / 4][i % 4] *= factor;
        }
    }

    __device__ void store(uint4 *const *pieces, int band, float scale) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float4 *piece = (float4 *)pieces[2 * band + half];
#pragma unroll
            for (int n = 0; n < KEY_TILES; n += 2) {
                __stcg(piece + n / 2 * WARP + threadIdx.x % WARP,
                       float4{tiles[n][2 * half] * scale, tiles[n][2 * half + 1] * scale,
                              tiles[n + 1][2 * half] * scale, tiles[n + 1][2 * half + 1] * scale});
            }
        }
        __syncwarp(); /* every lane has read the count */
        deferred_rows::of(pieces)->counts[band] = 0;
    }
};
