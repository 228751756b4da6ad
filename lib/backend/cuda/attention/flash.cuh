/* What the two kernels for long chunks share. Both run flash attention over the pages, with a thread block for each
 * query head and tile of rows. For heads of 512 a block takes only some of a tile's rows, since all of their queries
 * would not fit in shared memory. Two warps then share each band of rows: both compute its scores, and each sums one
 * slice of the values. */
#pragma once

#include "lib/backend/cuda/attention/heads.cuh"

constexpr int GROUP_THREADS = 4 * WARP; /* that fill a tile together */

/* What one thread block does. Later tiles see more keys, so they go first. */
struct flash_work {
    prefill_tile tile; /* the block's own rows, of which the end of a sequence may leave it none */
    sequence_blocks blocks;
    int head, kv_head, end;

    /* Each run of `splits` blocks has the same work. */
    __device__ flash_work(const attend_op &op, const prefill_tile *tiles, block_table table, unsigned block_rows,
                          unsigned splits = 1)
        : tile(own_rows(tiles, (gridDim.x - 1 - blockIdx.x) / splits / op.heads.q_heads, block_rows)),
          blocks(table, tile.origin), head(blockIdx.x / splits % op.heads.q_heads),
          kv_head((head + op.heads.group_offset) / op.heads.group), end(tile.position + tile.rows) {}

    static int block_count(const attend_op *op, const attention_work *work, int block_rows) {
        return work->counts.attended_tiles * (PREFILL_TILE_ROWS / block_rows) * op->heads.q_heads;
    }

    __device__ static prefill_tile own_rows(const prefill_tile *tiles, unsigned index, unsigned block_rows) {
        unsigned in_tile = PREFILL_TILE_ROWS / block_rows;
        prefill_tile own = tiles[index / in_tile];
        if (in_tile > 1) {
            int before = index % in_tile * block_rows;
            own.first_row += before;
            own.position += before;
            own.rows = min(own.rows - before, (int)block_rows);
        }
        return own;
    }

    /* Keys are read by whole pages. Those before this one may have been freed, so it rounds down no further. */
    __device__ int first_key(const attend_op &op) const {
        return window_start(op.window, tile.position) / BATCH_PAGE_TOKENS * BATCH_PAGE_TOKENS;
    }

    __device__ int block_at(int position) const {
        return blocks.at(min(position, end - 1));
    }
};

/* [ROWS, D] in shared memory, as panels of 64 columns. Each row's vectors are permuted so that a column falls in
 * different banks, in the way that Hopper's copy engine and tensor cores call the 128-byte swizzle. */
template <int ROWS, int D> struct swizzled {
    static constexpr int ROW = PADDED<D> / VECTOR, PANEL_ROW = LINE / VECTOR, PAGES = ROWS / BATCH_PAGE_TOKENS;
    uint4 panels[PADDED<D> / LINE][ROWS][PANEL_ROW];

    __device__ uint4 *at(int row, int vector) {
        return &panels[vector / PANEL_ROW][row][(vector ^ row) % PANEL_ROW];
    }

    /* Starts to copy COUNT rows of queries. */
    template <int COUNT> __device__ void fetch_queries(const attend_op &op, const flash_work &work, int first_row) {
#pragma unroll
        for (int i = 0; i < COUNT * ROW / GROUP_THREADS; i++) {
            int row = first_row + (i * GROUP_THREADS + threadIdx.x % GROUP_THREADS) / ROW, vector = threadIdx.x % ROW;
            const bf16 *query = qkv_head<D>(op, work.tile.first_row + min(row, work.tile.rows - 1), work.head);
            if (head_has_vector<D>(vector)) {
                copy_async(at(row, vector), query + vector * VECTOR, row < work.tile.rows);
            }
        }
    }

    /* Starts to copy keys or values. Those from `valid_rows` on become zeros, since pages hold garbage there. */
    __device__ void fetch(const kv_page<D, false> (&pages)[PAGES], int side, int valid_rows) {
#pragma unroll
        for (int first = 0; first < ROWS; first += GROUP_THREADS / ROW) {
            int row = first + threadIdx.x % GROUP_THREADS / ROW, vector = threadIdx.x % ROW;
            if (head_has_vector<D>(vector)) {
                copy_async(at(row, vector), pages[first / BATCH_PAGE_TOKENS].row(side, row) + vector, row < valid_rows);
            }
        }
    }

    /* FP8 passes through registers, and is in place on return. */
    __device__ void fetch(const kv_page<D, true> (&pages)[PAGES], int side, int valid_rows) {
        constexpr int AT_ONCE = GROUP_THREADS / (ROW / 2), LOADS = ROWS / AT_ONCE;
        int first_row = threadIdx.x % GROUP_THREADS / (ROW / 2), vector = threadIdx.x % (ROW / 2) * 2;
        if (!head_has_vector<D>(vector)) {
            return;
        }
        uint4 bytes[LOADS];
        float scales[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const kv_page<D, true> &page = pages[i * AT_ONCE / BATCH_PAGE_TOKENS];
            bytes[i] = __ldcg((const uint4 *)(page.row(side, i * AT_ONCE + first_row) + vector));
            scales[i] = __ldcg(page.scale(side, i * AT_ONCE + first_row));
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            int row = i * AT_ONCE + first_row;
            float factor = row < valid_rows ? scales[i] * HALF_GAP * HALF_GAP : 0;
            *at(row, vector) = scale_vector(widen(uint2{bytes[i].x, bytes[i].y}), factor);
            *at(row, vector + 1) = scale_vector(widen(uint2{bytes[i].z, bytes[i].w}), factor);
        }
    }
};

/* A warp's BANDS of 16 rows, against KEYS at a time, with D columns of the values. A lane has two rows of each band:
 * index r is row r / 2 * 16 + r % 2 * 8 + lane / 4. */
template <int D, int BANDS, int KEYS> struct warp_rows {
    static constexpr int ROWS = 16 * BANDS;
    float sums[BANDS][D / 8][4] = {};
    float maxima[2 * BANDS], totals[2 * BANDS] = {}, shrinks[2 * BANDS];
    float scores[BANDS][KEYS / 8][4];
    int lane = threadIdx.x % WARP, first_row;

    __device__ explicit warp_rows(int warp) : first_row(warp * ROWS) {
#pragma unroll
        for (int r = 0; r < 2 * BANDS; r++) {
            maxima[r] = -INFINITY;
        }
    }

    __device__ int row_of(int r) const {
        return first_row + r * 8 + lane / 4;
    }

    __device__ float &score(int r, int i) {
        return scores[r / 2][i / 2][r % 2 * 2 + i % 2];
    }

    /* Before the mask, whose infinities it would make finite. */
    __device__ void cap(score_capper capped) {
#pragma unroll
        for (int i = 0; i < 2 * BANDS * KEYS / 4; i++) {
            score(i / (KEYS / 4), i % (KEYS / 4)) = capped(score(i / (KEYS / 4), i % (KEYS / 4)));
        }
    }

    __device__ void mask(const attend_op &op, int tile_position, int first_key) {
        int lowest = tile_position + first_row;
        if (first_key + KEYS - 1 <= lowest && first_key >= window_start(op.window, lowest + ROWS - 1)) {
            return;
        }
#pragma unroll
        for (int r = 0; r < 2 * BANDS; r++) {
            int position = tile_position + row_of(r), mine = first_key + lane % 4 * 2;
            int least = window_start(op.window, position) - mine, most = position - mine;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                int key = i / 2 * 8 + i % 2;
                score(r, i) = key >= least && key <= most ? score(r, i) : -INFINITY;
            }
        }
    }

    /* Turns scores into weights. What was summed under a smaller maximum is left for shrink_sums. */
    __device__ void soften(float scale) {
#pragma unroll
        for (int r = 0; r < 2 * BANDS; r++) {
            float larger = maxima[r];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                larger = fmaxf(larger, score(r, i));
            }
            larger = lanes_max<QUAD>(larger);
            float base = larger == -INFINITY ? 0 : larger * scale;      /* a window can hide all keys so far */
            shrinks[r] = exp2_fast(__fmul_rn(maxima[r], scale) - base); /* exactly 1 if the maximum stays */
            maxima[r] = larger;
            totals[r] *= shrinks[r];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                score(r, i) = exp2_fast(score(r, i) * scale - base);
                totals[r] += score(r, i);
            }
        }
    }

    __device__ void shrink_sums() {
#pragma unroll
        for (int i = 0; i < BANDS * D / 2; i++) {
            int band = i / (D / 2);
            sums[band][i % (D / 2) / 4][i % 4] *= shrinks[2 * band + i % 4 / 2];
        }
    }

    /* The weights of keys 16 * k and on, as an mma's first operand. */
    __device__ uint4 weights(int band, int k) const {
        const float(&a)[4] = scores[band][2 * k], (&b)[4] = scores[band][2 * k + 1];
        return {pack_pair(a[0], a[1]), pack_pair(a[2], a[3]), pack_pair(b[0], b[1]), pack_pair(b[2], b[3])};
    }

    /* Through the warp's own rows and slice of the query tile, so that global stores are whole vectors. */
    template <int BLOCK_ROWS, int HEAD_DIM>
    __device__ void store(swizzled<BLOCK_ROWS, HEAD_DIM> &queries, const attend_op &op, const flash_work &work,
                          int slice) {
        constexpr int ROW = D / VECTOR, PADDED_ROW = PADDED<D> / VECTOR, LANE_VECTORS = ROWS * PADDED_ROW / WARP;
        float sink = op.sinks ? op.sinks[work.head] : -INFINITY;
#pragma unroll
        for (int r = 0; r < 2 * BANDS; r++) {
            /* A sink so far above the scores that its weight overflows rightly leaves a result of zero. */
            float sunk = exp2_fast((sink - maxima[r] * op.score_scale) * LOG2_E);
            float scale = 1 / (lanes_sum<QUAD>(totals[r]) + sunk);
#pragma unroll
            for (int n = 0; n < ROW; n++) {
                const float *pair = &sums[r / 2][n][r % 2 * 2];
                ((unsigned *)queries.at(row_of(r), slice * ROW + n))[lane % 4] =
                    pack_pair(pair[0] * scale, pair[1] * scale);
            }
        }
        __syncwarp();
        int vector = slice * ROW + lane % PADDED_ROW;
        auto row_at = [&](int i) { return first_row + (i * WARP + lane) / PADDED_ROW; };
        if (op.gated && head_has_vector<D>(lane % PADDED_ROW)) {
            uint4 gates[LANE_VECTORS]; /* all are asked for before the first is used */
#pragma unroll
            for (int i = 0; i < LANE_VECTORS; i++) {
                int row = work.tile.first_row + min(row_at(i), work.tile.rows - 1);
                gates[i] =
                    load_early((const uint4 *)qkv_head<HEAD_DIM>(op, row, attend_first_gate(&op) + work.head) + vector);
            }
#pragma unroll
            for (int i = 0; i < LANE_VECTORS; i++) {
                uint4 *place = queries.at(row_at(i), vector), result = *place;
                *place =
                    pack_vector([&](int e) { return element_of(result, e) * gate_factor(element_of(gates[i], e)); });
            }
        }
#pragma unroll
        for (int i = 0; i < LANE_VECTORS; i++) {
            size_t head = (size_t)(work.tile.first_row + row_at(i)) * op.heads.q_heads + work.head;
            if (row_at(i) < work.tile.rows && head_has_vector<D>(lane % PADDED_ROW)) {
                ((uint4 *)op.out)[head * (HEAD_DIM / VECTOR) + vector] = *queries.at(row_at(i), vector);
            }
        }
    }
};
