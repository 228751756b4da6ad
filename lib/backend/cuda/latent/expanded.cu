/* The expanded form on any GPU from sm_80 on, and the gathering of a pass's positions from their pages, which all GPUs
 * need before the GEMM that expands them. */
#include "lib/backend/cuda/latent/expanded.cuh"

namespace {

constexpr int KEYS = BATCH_PAGE_TOKENS; /* with so few, a block fits the 99 KiB of the smaller GPUs */
constexpr int KEY_LANES = ROW_THREADS / KEYS;

static_assert(KEY_LANES * VECTOR == LINE && ROPE == LINE, "the threads of a key take a cache line at a time");

/* A thread block takes a page. The padding becomes zeros, since a weight of zero would not cancel a NaN. */
__global__ void __launch_bounds__(ROW_THREADS)
    latent_gather(latent_call call, latent_arrays arrays, const __grid_constant__ latent_pass pass) {
    let_next_kernel_start();
    size_t key = blockIdx.x * KEYS + threadIdx.x / KEY_LANES;
    const latent_piece *piece = pass.pieces + pass.piece_count - 1;
    while (piece->first_key > (int)blockIdx.x * KEYS) {
        piece--;
    }
    int position = piece->first_position + (int)key - piece->first_key, lane = threadIdx.x % KEY_LANES;
    bool is_real = position < piece->end_position;
    const uint4 *from = cached_at(call, is_real ? block_of(call, piece->origin, position / KEYS) : 0, position % KEYS);
    wait_for_inputs();
    uint4 lines[CACHED / LINE];
#pragma unroll
    for (int i = 0; i < CACHED / LINE; i++) {
        lines[i] = is_real ? __ldcg(from + i * KEY_LANES + lane) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < LATENT / LINE; i++) {
        ((uint4 *)arrays.latents)[key * (LATENT / VECTOR) + i * KEY_LANES + lane] = lines[i];
    }
    ((uint4 *)arrays.rotated)[key * (ROPE / VECTOR) + lane] = lines[LATENT / LINE];
}

template <int PLAIN, int VALUE_DIM> struct shared_memory {
    query_tile<PLAIN, VALUE_DIM> queries;
    swizzled<KEYS, PLAIN + ROPE> keys;
    swizzled<KEYS, VALUE_DIM> values;
};

/* Starts to copy COUNT elements of the thread's key, to those from FIRST on. */
template <int FIRST, int COUNT, int WIDTH> __device__ void fetch(swizzled<KEYS, WIDTH> &to, const bf16 *from) {
#pragma unroll
    for (int i = 0; i < COUNT / LINE; i++) {
        int vector = i * KEY_LANES + threadIdx.x % KEY_LANES;
        copy_async(to.at(threadIdx.x / KEY_LANES, FIRST / VECTOR + vector), from + vector * VECTOR, true);
    }
}

template <int PLAIN, int VALUE_DIM>
__device__ void score_keys(expanded_rows<PLAIN, VALUE_DIM, KEYS> &rows, shared_memory<PLAIN, VALUE_DIM> &shared) {
    int lane = rows.lane;
#pragma unroll
    for (int i = 0; i < KEYS / 2; i++) {
        rows.scores[0][i / 4][i % 4] = 0;
    }
#pragma unroll
    for (int k = 0; k < (PLAIN + ROPE) / 16; k++) {
        uint4 queries = load_matrices(shared.queries.at(rows.first_row + lane % 16, 2 * k + lane / 16));
#pragma unroll
        for (int n = 0; n < KEYS / 16; n++) {
            uint4 keys = load_matrices(shared.keys.at(n * 16 + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
            mma(rows.scores[0][2 * n], queries, keys.x, keys.y);
            mma(rows.scores[0][2 * n + 1], queries, keys.z, keys.w);
        }
    }
}

template <int PLAIN, int VALUE_DIM>
__device__ void add_values(expanded_rows<PLAIN, VALUE_DIM, KEYS> &rows, shared_memory<PLAIN, VALUE_DIM> &shared) {
#pragma unroll
    for (int k = 0; k < KEYS / 16; k++) {
        uint4 weights = rows.weights(0, k);
#pragma unroll
        for (int n = 0; n < VALUE_DIM / 16; n++) {
            uint4 values = load_matrices_transposed(shared.values.at(k * 16 + rows.lane % 16, 2 * n + rows.lane / 16));
            mma(rows.sums[0][2 * n], weights, values.x, values.y);
            mma(rows.sums[0][2 * n + 1], weights, values.z, values.w);
        }
    }
}

/* Values arrive while keys are scored, and the next keys while values are added. */
template <int PLAIN, int VALUE_DIM>
__global__ void __launch_bounds__(ROW_THREADS, 1)
    latent_expanded(latent_call call, latent_arrays arrays, const __grid_constant__ latent_pass pass) {
    extern __shared__ uint4 dynamic_shared[];
    auto &shared = *(shared_memory<PLAIN, VALUE_DIM> *)dynamic_shared;
    let_next_kernel_start();
    expanded_work work(call, pass);
    size_t key = work.first_key + threadIdx.x / KEY_LANES;
    auto expanded = [&] {
        return (const bf16 *)arrays.expanded + (key * call.heads + work.head) * (PLAIN + VALUE_DIM);
    };
    auto fetch_keys = [&] {
        fetch<0, PLAIN>(shared.keys, expanded());
        fetch<PLAIN, ROPE>(shared.keys, (const bf16 *)arrays.rotated + key * ROPE);
    };
    expanded_rows<PLAIN, VALUE_DIM, KEYS> rows(threadIdx.x / WARP);
    wait_for_inputs();
    fetch_keys();
    rows.fetch_queries(shared.queries, call, work);
    rows.resume(arrays.carried, work);
    for (int position = work.first_position; position < work.end; position += KEYS) {
        bool sees_any = rows.first_row < work.tile.rows && position < work.tile.position + rows.first_row + rows.ROWS;
        wait_for_copies();
        __syncthreads();
        fetch<0, VALUE_DIM>(shared.values, expanded() + PLAIN);
        if (sees_any) {
            score_keys(rows, shared);
        }
        wait_for_copies();
        __syncthreads();
        key += KEYS;
        if (position + KEYS < work.end) {
            fetch_keys();
        }
        if (sees_any) {
            rows.weigh(call, work, position);
            rows.shrink_sums();
            add_values(rows, shared);
        }
    }
    rows.finish(shared.queries, arrays.carried, call, work);
}

} // namespace

cudaError_t launch_latent_gather(const latent_call *call, const latent_pass *pass, latent_arrays arrays,
                                 kernel_queue *queue) {
    return launch(latent_gather, pass->keys / KEYS, ROW_THREADS, 0, queue, *call, arrays, *pass);
}

cudaError_t launch_latent_expanded(const latent_call *call, const latent_pass *pass, latent_arrays arrays,
                                   kernel_queue *queue) {
    return launch_for_sizes(call, [&](auto plain, auto value) {
        constexpr int PLAIN = decltype(plain)::value, VALUE_DIM = decltype(value)::value;
        return launch(latent_expanded<PLAIN, VALUE_DIM>, pass->tiles * call->heads, ROW_THREADS,
                      sizeof(shared_memory<PLAIN, VALUE_DIM>), queue, *call, arrays, *pass);
    });
}
