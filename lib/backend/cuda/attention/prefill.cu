/* Attention for long chunks, on any GPU from sm_80 on. */
#include "lib/backend/cuda/attention/flash.cuh"

namespace {

/* The sums of the widest heads need the registers of two groups of threads. With half as many keys in one step of the
 * loop, such a thread block still fits the 99 KiB of shared memory that the smaller GPUs have. */
template <int D> constexpr int GROUPS_FOR = D > 128 ? 2 : 1;
template <int D> constexpr int KEYS_FOR = 2 * BATCH_PAGE_TOKENS / GROUPS_FOR<D>;
template <int D> constexpr int BANDS_FOR = PREFILL_TILE_ROWS / (GROUPS_FOR<D> * GROUP_THREADS / WARP) / 16;

template <int D> struct shared_memory {
    swizzled<PREFILL_TILE_ROWS, D> queries;
    swizzled<KEYS_FOR<D>, D> keys, values;
};

template <int D, int BANDS, int KEYS>
__device__ void score_keys(warp_rows<D, BANDS, KEYS> &rows, shared_memory<D> &shared) {
    int lane = rows.lane;
#pragma unroll
    for (int i = 0; i < 2 * BANDS * KEYS / 4; i++) {
        rows.score(i / (KEYS / 4), i % (KEYS / 4)) = 0;
    }
#pragma unroll
    for (int k = 0; k < D / 16; k++) {
        uint4 q[BANDS];
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            q[band] = load_matrices(shared.queries.at(rows.first_row + band * 16 + lane % 16, 2 * k + lane / 16));
        }
#pragma unroll
        for (int n = 0; n < KEYS / 16; n++) {
            uint4 keys = load_matrices(shared.keys.at(n * 16 + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
#pragma unroll
            for (int band = 0; band < BANDS; band++) {
                mma(rows.scores[band][2 * n], q[band], keys.x, keys.y);
                mma(rows.scores[band][2 * n + 1], q[band], keys.z, keys.w);
            }
        }
    }
}

template <int D, int BANDS, int KEYS>
__device__ void add_values(warp_rows<D, BANDS, KEYS> &rows, shared_memory<D> &shared) {
#pragma unroll
    for (int k = 0; k < KEYS / 16; k++) {
        uint4 weights[BANDS];
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            weights[band] = rows.weights(band, k);
        }
#pragma unroll
        for (int n = 0; n < D / 16; n++) {
            uint4 values = load_matrices_transposed(shared.values.at(k * 16 + rows.lane % 16, 2 * n + rows.lane / 16));
#pragma unroll
            for (int band = 0; band < BANDS; band++) {
                mma(rows.sums[band][2 * n], weights[band], values.x, values.y);
                mma(rows.sums[band][2 * n + 1], weights[band], values.z, values.w);
            }
        }
    }
}

/* Values arrive while keys are scored, and the next keys while values are added. Of two groups, one fetches each. */
template <int D, bool FP8, bool CAPS>
__global__ void __launch_bounds__(GROUPS_FOR<D> *GROUP_THREADS, 2 / GROUPS_FOR<D>)
    attend_prefill(attend_op op, const prefill_tile *tiles, block_table table) {
    constexpr int GROUPS = GROUPS_FOR<D>, KEYS = KEYS_FOR<D>, GROUP_ROWS = PREFILL_TILE_ROWS / GROUPS;
    int group = GROUPS == 1 ? 0 : threadIdx.x / GROUP_THREADS;
    bool fetches_keys = group == 0, fetches_values = group == GROUPS - 1;
    extern __shared__ uint4 dynamic_shared[];
    auto &shared = *(shared_memory<D> *)dynamic_shared;
    let_next_kernel_start();
    flash_work work(op, tiles, table);
    int first_key = work.first_key(op);

    kv_page<D, FP8> pages[KEYS / BATCH_PAGE_TOKENS];
    auto look_up_pages = [&](int first) {
#pragma unroll
        for (int i = 0; i < KEYS / BATCH_PAGE_TOKENS; i++) {
            pages[i] = {op, work.block_at(first + i * BATCH_PAGE_TOKENS), work.kv_head};
        }
    };
    look_up_pages(first_key);
    wait_for_inputs();
    shared.queries.template fetch_queries<GROUP_ROWS>(op, work, group * GROUP_ROWS);
    if (fetches_keys) {
        shared.keys.fetch(pages, KEY, work.end - first_key);
    }

    warp_rows<D, BANDS_FOR<D>, KEYS> rows(threadIdx.x / WARP);
    for (; first_key < work.end; first_key += KEYS) {
        bool sees_any = rows.first_row < work.tile.rows && first_key < work.tile.position + rows.first_row + rows.ROWS;
        wait_for_copies();
        __syncthreads();
        if (fetches_values) {
            shared.values.fetch(pages, VALUE, work.end - first_key);
        }
        look_up_pages(first_key + KEYS);
        if (sees_any) {
            score_keys(rows, shared);
        }
        wait_for_copies();
        __syncthreads();
        if (fetches_keys && first_key + KEYS < work.end) {
            shared.keys.fetch(pages, KEY, work.end - first_key - KEYS);
        }
        if (sees_any) {
            if (CAPS && op.score_cap) {
                rows.cap(score_capper(op));
            }
            rows.mask(op, work.tile.position, first_key);
            rows.soften(op.score_scale * LOG2_E);
            rows.shrink_sums();
            add_values(rows, shared);
        }
    }
    rows.store(shared.queries, op, work);
}

} // namespace

cudaError_t kernels_setup(int *architecture) {
    cudaFuncAttributes attributes = {};
    cudaError_t error = cudaFuncGetAttributes(&attributes, attend_prefill<128, false, false>);
    *architecture = attributes.ptxVersion;
    return error;
}

cudaError_t launch_attend_prefill(const attend_op *op, const attention_work *work, block_table table,
                                  kernel_queue *queue) {
    return launch_for_op(op, [&](auto kind) {
        constexpr int D = kind.D;
        return launch(attend_prefill<D, kind.FP8, kind.CAPS>, work->counts.attended_tiles * op->heads.q_heads,
                      GROUPS_FOR<D> * GROUP_THREADS, sizeof(shared_memory<D>), queue, *op, work->tiles, table);
    });
}
