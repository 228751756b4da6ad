/* Attention for sequences with several rows, on any GPU from sm_80 on. One kernel rotates the rows and stores their
 * keys and values; the next runs flash attention over the pages, a block for each tile of rows and query head. */
#include "lib/backend/cuda/heads.cuh"

namespace {

constexpr int ROTATE_WARPS = 4;
constexpr int ROTATE_HEADS = 4; /* that a warp has in flight */

template <int D> __global__ void rotate_tiles(attend_op op, const prefill_tile *tiles, const int32_t *pages) {
    let_next_kernel_start();
    prefill_tile tile = tiles[blockIdx.x / PREFILL_TILE_ROWS];
    int in_tile = blockIdx.x % PREFILL_TILE_ROWS;
    if (in_tile >= tile.rows) {
        return;
    }
    int row = tile.first_row + in_tile, position = tile.position + in_tile;
    int page = pages[tile.first_page + position / BATCH_PAGE_TOKENS];
    int first_key = op.heads.q_heads, first_value = first_key + op.heads.kv_heads,
        end = first_value + op.heads.kv_heads;
    rotation<D> turn(op, position);
    wait_for_inputs();
    for (int first = threadIdx.x / WARP * ROTATE_HEADS; first < end; first += ROTATE_WARPS * ROTATE_HEADS) {
        warp_head<D> heads[ROTATE_HEADS];
#pragma unroll
        for (int i = 0; i < ROTATE_HEADS; i++) {
            heads[i].load(qkv_head<D>(op, row, min(first + i, end - 1)));
        }
#pragma unroll
        for (int i = 0; i < ROTATE_HEADS; i++) {
            int index = first + i;
            if (index < first_key) {
                turn.apply(heads[i], op.q_norm, op.norm_epsilon);
                heads[i].store(qkv_head<D>(op, row, index));
            } else if (index < first_value) {
                turn.apply(heads[i], op.k_norm, op.norm_epsilon);
                heads[i].store(cached_key<D>(op, page, index - first_key, position));
            } else if (index < end) {
                heads[i].store(cached_key<D>(op, page, index - first_value, position) + VALUE_OFFSET<D>);
            }
        }
    }
}

constexpr int WARPS = 4;
constexpr int WARP_ROWS = PREFILL_TILE_ROWS / WARPS;
constexpr int BANDS = WARP_ROWS / 16;       /* of 16 rows, the m of an mma, in a warp */
constexpr int KEYS = 2 * BATCH_PAGE_TOKENS; /* in one step of the loop */

/* [ROWS, D] in shared memory, with each row's vectors permuted so that a column falls in different banks. */
template <int ROWS, int D> struct swizzled {
    static constexpr int ROW = D / VECTOR;
    static constexpr int ROWS_AT_ONCE = WARPS * WARP / ROW;
    uint4 vectors[ROWS * ROW];

    __device__ uint4 *at(int row, int vector) {
        return &vectors[row * ROW + (vector ^ (row % 8))];
    }

    /* Starts to copy the rows. Those from `valid_rows` on become zeros, since pages hold garbage there. */
    template <typename Source> __device__ void fetch(int valid_rows, Source source) {
#pragma unroll
        for (int first = 0; first < ROWS; first += ROWS_AT_ONCE) {
            int row = first + threadIdx.x / ROW, vector = threadIdx.x % ROW;
            copy_async(at(row, vector), source(first, row) + vector * VECTOR, row < valid_rows);
        }
    }
};

template <int D> struct shared_memory {
    swizzled<PREFILL_TILE_ROWS, D> queries;
    swizzled<KEYS, D> keys, values;
};

/* A warp's rows. A lane has two of each band: index r is row r / 2 * 16 + r % 2 * 8 + lane / 4. */
template <int D> struct warp_rows {
    float sums[BANDS][D / 8][4] = {};
    float maxima[2 * BANDS], totals[2 * BANDS] = {};
    float scores[BANDS][KEYS / 8][4];
    int lane = threadIdx.x % WARP, first_row = threadIdx.x / WARP * WARP_ROWS;

    __device__ warp_rows() {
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

    __device__ void score_keys(shared_memory<D> &shared) {
#pragma unroll
        for (int i = 0; i < 2 * BANDS * KEYS / 4; i++) {
            score(i / (KEYS / 4), i % (KEYS / 4)) = 0;
        }
#pragma unroll
        for (int k = 0; k < D / 16; k++) {
            uint4 q[BANDS];
#pragma unroll
            for (int band = 0; band < BANDS; band++) {
                q[band] = load_matrices(shared.queries.at(first_row + band * 16 + lane % 16, 2 * k + lane / 16));
            }
#pragma unroll
            for (int n = 0; n < KEYS / 16; n++) {
                uint4 keys = load_matrices(shared.keys.at(n * 16 + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
#pragma unroll
                for (int band = 0; band < BANDS; band++) {
                    mma(scores[band][2 * n], q[band], keys.x, keys.y);
                    mma(scores[band][2 * n + 1], q[band], keys.z, keys.w);
                }
            }
        }
    }

    __device__ void mask(const attend_op &op, int tile_position, int first_key) {
#pragma unroll
        for (int r = 0; r < 2 * BANDS; r++) {
            int position = tile_position + row_of(r), start = window_start(op, position);
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                int key = first_key + i / 2 * 8 + lane % 4 * 2 + i % 2;
                score(r, i) = key >= start && key <= position ? score(r, i) : -INFINITY;
            }
        }
    }

    /* Turns scores into weights, and shrinks what was summed under a smaller maximum. */
    __device__ void soften(float scale) {
#pragma unroll
        for (int r = 0; r < 2 * BANDS; r++) {
            float larger = maxima[r];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                larger = fmaxf(larger, score(r, i));
            }
            larger = lanes_max<4>(larger);
            float base = larger == -INFINITY ? 0 : larger * scale; /* a window can hide all keys so far */
            float shrink = exp2_fast(maxima[r] * scale - base);
            maxima[r] = larger;
            totals[r] *= shrink;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                score(r, i) = exp2_fast(score(r, i) * scale - base);
                totals[r] += score(r, i);
            }
#pragma unroll
            for (int i = 0; i < D / 4; i++) {
                sums[r / 2][i / 2][r % 2 * 2 + i % 2] *= shrink;
            }
        }
    }

    __device__ void add_values(shared_memory<D> &shared) {
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            uint4 weights[BANDS];
#pragma unroll
            for (int band = 0; band < BANDS; band++) {
                const float(&a)[4] = scores[band][2 * k], (&b)[4] = scores[band][2 * k + 1];
                weights[band] = {pack_pair(a[0], a[1]), pack_pair(a[2], a[3]), pack_pair(b[0], b[1]),
                                 pack_pair(b[2], b[3])};
            }
#pragma unroll
            for (int n = 0; n < D / 16; n++) {
                uint4 values = load_matrices_transposed(shared.values.at(k * 16 + lane % 16, 2 * n + lane / 16));
#pragma unroll
                for (int band = 0; band < BANDS; band++) {
                    mma(sums[band][2 * n], weights[band], values.x, values.y);
                    mma(sums[band][2 * n + 1], weights[band], values.z, values.w);
                }
            }
        }
    }

    /* Through the warp's own rows of the query tile, so that global stores are whole vectors. */
    __device__ void store(shared_memory<D> &shared, bf16 *out, size_t stride, int rows) {
        constexpr int ROW = D / VECTOR;
#pragma unroll
        for (int r = 0; r < 2 * BANDS; r++) {
            float scale = 1 / lanes_sum<4>(totals[r]);
#pragma unroll
            for (int n = 0; n < ROW; n++) {
                const float *pair = &sums[r / 2][n][r % 2 * 2];
                ((unsigned *)shared.queries.at(row_of(r), n))[lane % 4] = pack_pair(pair[0] * scale, pair[1] * scale);
            }
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < WARP_ROWS * ROW / WARP; i++) {
            int row = first_row + (i * WARP + lane) / ROW;
            if (row < rows) {
                ((uint4 *)(out + row * stride))[lane % ROW] = *shared.queries.at(row, lane % ROW);
            }
        }
    }
};

/* Values arrive while keys are scored, and the next keys while values are added. */
template <int D>
__global__ void __launch_bounds__(WARPS *WARP, 2)
    attend_prefill(attend_op op, const prefill_tile *tiles, const int32_t *pages) {
    extern __shared__ uint4 dynamic_shared[];
    auto &shared = *(shared_memory<D> *)dynamic_shared;
    let_next_kernel_start();
    /* Later tiles see more keys, so they go first. */
    prefill_tile tile = tiles[(gridDim.x - 1 - blockIdx.x) / op.heads.q_heads];
    int head = blockIdx.x % op.heads.q_heads, kv_head = (head + op.heads.group_offset) / op.heads.group;
    int end = tile.position + tile.rows, first_key = window_start(op, tile.position) / KEYS * KEYS;
    pages += tile.first_page;

    const bf16 *page_keys[KEYS / BATCH_PAGE_TOKENS];
    auto look_up_pages = [&](int first) {
#pragma unroll
        for (int i = 0; i < KEYS / BATCH_PAGE_TOKENS; i++) {
            int page = pages[min(first + i * BATCH_PAGE_TOKENS, end - 1) / BATCH_PAGE_TOKENS];
            page_keys[i] = cached_key<D>(op, page, kv_head, 0);
        }
    };
    auto key_row = [&](int first, int row) {
        return page_keys[first / BATCH_PAGE_TOKENS] + row % BATCH_PAGE_TOKENS * D;
    };
    auto value_row = [&](int first, int row) { return key_row(first, row) + VALUE_OFFSET<D>; };
    look_up_pages(first_key);
    wait_for_inputs();
    shared.queries.fetch(tile.rows,
                         [&](int, int row) { return qkv_head<D>(op, tile.first_row + min(row, tile.rows - 1), head); });
    shared.keys.fetch(end - first_key, key_row);

    warp_rows<D> rows;
    int lowest = tile.position + rows.first_row, highest = lowest + WARP_ROWS - 1;
    for (; first_key < end; first_key += KEYS) {
        bool sees_any = rows.first_row < tile.rows && first_key <= highest;
        wait_for_copies();
        __syncthreads();
        shared.values.fetch(end - first_key, value_row);
        look_up_pages(first_key + KEYS);
        if (sees_any) {
            rows.score_keys(shared);
        }
        wait_for_copies();
        __syncthreads();
        if (first_key + KEYS < end) {
            shared.keys.fetch(end - first_key - KEYS, key_row);
        }
        if (sees_any) {
            if (first_key + KEYS - 1 > lowest || first_key < window_start(op, highest)) {
                rows.mask(op, tile.position, first_key);
            }
            rows.soften(op.score_scale * LOG2_E);
            rows.add_values(shared);
        }
    }
    size_t stride = (size_t)op.heads.q_heads * D;
    rows.store(shared, (bf16 *)op.out + tile.first_row * stride + head * D, stride, tile.rows);
}

} // namespace

cudaError_t kernels_setup(int *architecture) {
    cudaFuncAttributes attributes = {};
    cudaError_t error = cudaFuncGetAttributes(&attributes, attend_prefill<128>);
    *architecture = attributes.ptxVersion;
    return error ? error
                 : cudaFuncSetAttribute(attend_prefill<128>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        sizeof(shared_memory<128>));
}

cudaError_t launch_rotate_tiles(const attend_op *op, const device_batch *step, kernel_queue *queue) {
    return launch(op->heads.head_dim == 64 ? rotate_tiles<64> : rotate_tiles<128>, step->tile_count * PREFILL_TILE_ROWS,
                  ROTATE_WARPS * WARP, 0, queue, *op, step->tiles, step->pages);
}

cudaError_t launch_attend_prefill(const attend_op *op, const device_batch *step, kernel_queue *queue) {
    bool narrow = op->heads.head_dim == 64;
    return launch(narrow ? attend_prefill<64> : attend_prefill<128>, step->tile_count * op->heads.q_heads, WARPS * WARP,
                  narrow ? sizeof(shared_memory<64>) : sizeof(shared_memory<128>), queue, *op, step->tiles,
                  step->pages);
}
