/* How a value head's part of a state lies on a GPU, and where its inputs lie in a row.
 *
 * S is kept transposed: a line is one value's 128 keys. Lines never meet in the recurrence, so a warp takes a band of
 * 16 and needs nothing of the others. It holds them as the sums of 16 mma tiles. Each of the head's first 16 pieces is
 * the upper or the lower half of a band, in the order of the warp's registers, so that every access is coalesced.
 *
 * The last piece is the history: the convolution's inputs in the last three rows, the oldest first, as
 * [3, query key value, 128] in bf16. Heads that share a key each keep it, so no block reads what another writes.
 *
 * After the history come the deferred rows. A row adds only the product of two vectors to S, so a decode may leave S as
 * it is and append those. Whoever loads S then applies them, which gives the same bits as if it had been written. */
#pragma once

#include "lib/backend/cuda/recurrent/halves.cuh"
#include "lib/backend/cuda/recurrent/launchers.h"

constexpr int DIM = DELTA_HEAD_DIM;
constexpr int HEAD_VECTORS = DIM / VECTOR;
constexpr int BAND_LINES = 16, BANDS = DIM / BAND_LINES;
constexpr int KEY_TILES = DIM / 8;
constexpr int HISTORY_PIECE = DIM / DELTA_PIECE_LINES, HEAD_PIECES = HISTORY_PIECE + 1;
constexpr size_t PIECE_BYTES = DELTA_PIECE_LINES * DIM * sizeof(float);

enum { QUERY, KEY, VALUE, OUTPUT_GATE }; /* the parts of a row */

constexpr int HISTORY_ROWS = DELTA_TAPS - 1, HISTORY_ROW_VECTORS = OUTPUT_GATE * HEAD_VECTORS;
constexpr int HISTORY_VECTORS = HISTORY_ROWS * HISTORY_ROW_VECTORS;

struct __align__(16) deferred_rows {
    static constexpr int MOST = 2; /* that fit the piece */
    unsigned keys[MOST][DIM / 2];  /* pairs of halves */
    float changes[MOST][DIM];
    unsigned counts[BANDS]; /* all the same between steps, but each band's warp reads and writes only its own */
    float decays[MOST];

    __device__ static deferred_rows *of(uint4 *const *pieces) {
        return (deferred_rows *)(pieces[HISTORY_PIECE] + HISTORY_VECTORS);
    }
};
static_assert(HISTORY_VECTORS * sizeof(uint4) + sizeof(deferred_rows) <= PIECE_BYTES);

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
    uint4 *of[1 + BATCH_STATE_SAVES][HEAD_PIECES];

    __device__ uint4 *const *from() const {
        return of[0];
    }

    __device__ uint4 *const *saved(int save) const {
        return of[1 + save];
    }

    /* By the whole block. */
    __device__ void find(const delta_op &op, const batch_state *state, const int32_t *blocks, int head) {
        int which = threadIdx.x / HEAD_PIECES, piece = threadIdx.x % HEAD_PIECES;
        if (which <= BATCH_STATE_SAVES) {
            int first = !which                         ? state->from
                        : state->saves[which - 1].rows ? state->saves[which - 1].to
                                                       : BATCH_NO_STATE;
            of[which][piece] = first == BATCH_NO_STATE ? nullptr
                                                       : (uint4 *)state_piece(&op.state, blocks + first,
                                                                              head * HEAD_PIECES + piece, PIECE_BYTES);
        }
        __syncthreads();
    }
};

/* A warp's band. tiles[n][c] is line lane / 4 + c / 2 * 8, at key 8 * n + lane % 4 * 2 + c % 2. */
struct state_band {
    float tiles[KEY_TILES][4];

    /* No other kernel of the step writes a state that this run reads, so this may come before the wait.
     * catch_up must follow. */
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

    /* Applies the deferred rows, and returns their number. */
    __device__ int catch_up(const deferred_rows &rows, int band) {
        int lane = threadIdx.x % WARP, line = band * BAND_LINES + lane / QUAD;
        int count = rows.counts[band] <= rows.MOST ? rows.counts[band] : rows.MOST;
#pragma unroll 1
        for (int row = 0; row < count; row++) {
            float decay = rows.decays[row], changes[] = {rows.changes[row][line], rows.changes[row][line + 8]};
#pragma unroll
            for (int n = 0; n < KEY_TILES; n++) {
                update(n, decay, unpack_halves(rows.keys[row][n * QUAD + lane % QUAD]), changes);
            }
        }
        return count;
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
