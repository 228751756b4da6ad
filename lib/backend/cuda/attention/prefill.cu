/* Attention for long chunks, on any GPU from sm_80 on. */
#include "lib/backend/cuda/attention/flash.cuh"

namespace {

/* The sums of heads of 256 need the registers of two groups of threads. With fewer keys in one step of the loop, and
 * for heads of 512 fewer rows, a thread block still fits the 99 KiB of shared memory that the smaller GPUs have. */
template <int D> constexpr int GROUPS_FOR = D == 256 ? 2 : 1;
template <int D> constexpr int KEYS_FOR = (D > 128 ? 1 : 2) * BATCH_PAGE_TOKENS;
template <int D> constexpr int ROWS_FOR = D == 512 ? 32 : PREFILL_TILE_ROWS;
template <int D> constexpr int BANDS_FOR = ROWS_FOR<D> *SLICES<D> / (GROUPS_FOR<D> * GROUP_THREADS / WARP) / 16;
template <int D> using rows_of_warp = warp_rows<SLICE<D>, BANDS_FOR<D>, KEYS_FOR<D>>;

template <int D> struct shared_memory {
    swizzled<ROWS_FOR<D>, D> queries;
    swizzled<KEYS_FOR<D>, D> keys, values;
};

template <int D> __device__ void score_keys(rows_of_warp<D> &rows, shared_memory<D> &shared) {
    constexpr int BANDS = BANDS_FOR<D>, KEYS = KEYS_FOR<D>;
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

template <int D> __device__ void add_values(rows_of_warp<D> &rows, shared_memory<D> &shared, int slice) {
    constexpr int BANDS = BANDS_FOR<D>, KEYS = KEYS_FOR<D>;
#pragma unroll
    for (int k = 0; k < KEYS / 16; k++) {
        uint4 weights[BANDS];
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            weights[band] = rows.weights(band, k);
        }
#pragma unroll
        for (int n = 0; n < SLICE<D> / 16; n++) {
            int vector = slice * SLICE<D> / VECTOR + 2 * n + rows.lane / 16;
            uint4 values = load_matrices_transposed(shared.values.at(k * 16 + rows.lane % 16, vector));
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
__global__ void __launch_bounds__(GROUPS_FOR<D> *GROUP_THREADS, D > 128 ? 1 : 2)
    attend_prefill(attend_op op, const prefill_tile *tiles, block_table table) {
    constexpr int GROUPS = GROUPS_FOR<D>, KEYS = KEYS_FOR<D>, GROUP_ROWS = ROWS_FOR<D> / GROUPS;
    int group = GROUPS == 1 ? 0 : threadIdx.x / GROUP_THREADS;
    bool fetches_keys = group == 0, fetches_values = group == GROUPS - 1;
    extern __shared__ uint4 dynamic_shared[];
    auto &shared = *(shared_memory<D> *)dynamic_shared;
    let_next_kernel_start();
    flash_work work(op, tiles, table, ROWS_FOR<D>);
    if (ROWS_FOR<D> < PREFILL_TILE_ROWS && work.tile.rows <= 0) {
        return;
    }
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

    rows_of_warp<D> rows(threadIdx.x / WARP / SLICES<D>);
    int slice = threadIdx.x / WARP % SLICES<D>;
    for (; first_key < work.end; first_key += KEYS) {
        bool sees_any = rows.first_row < work.tile.rows && first_key < work.tile.position + rows.first_row + rows.ROWS;
        wait_for_copies();
        __syncthreads();
        if (fetches_values) {
            shared.values.fetch(pages, VALUE, work.end - first_key);
        }
        look_up_pages(first_key + KEYS);
        if (sees_any) {
            score_keys<D>(rows, shared);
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
            add_values<D>(rows, shared, slice);
        }
    }
    rows.store(shared.queries, op, work, slice);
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
        auto kernel = op->score_cap ? attend_prefill<D, kind.FP8, MAY_CAP<D>> : attend_prefill<D, kind.FP8, false>;
        return launch(kernel, flash_work::block_count(op, work, ROWS_FOR<D>), GROUPS_FOR<D> * GROUP_THREADS,
                      sizeof(shared_memory<D>), queue, *op, work->tiles, table);
    });
}
