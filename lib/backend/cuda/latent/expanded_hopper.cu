/* The expanded form on Hopper. One thread has the copy engine bring in keys and values, and two warpgroups take 64 rows
 * each. They turn the scores of one tile of keys into weights while the tensor cores add up the tile before. Unlike a
 * page, the scratch holds no garbage, so every tile is copied whole.
 *
 * DeepSeek's heads take tiles of 128 keys. Wider ones take 64, to leave room for two buffers of each side. */
#include "lib/backend/cuda/latent/expanded.cuh"
#include "lib/backend/cuda/runtime/hopper.cuh"

namespace {

constexpr int BUFFERS = 2, THREADS = GROUP_THREADS + ROW_THREADS;

template <int PLAIN, int VALUE_DIM> struct shared_memory {
    static constexpr int KEYS = PLAIN + VALUE_DIM > 256 ? 64 : 128;
    query_tile<PLAIN, VALUE_DIM> queries;
    swizzled<KEYS, PLAIN + ROPE> keys[BUFFERS];
    swizzled<KEYS, VALUE_DIM> values[BUFFERS];
    phase_barrier filled[2][BUFFERS], emptied[2][BUFFERS]; /* of keys, and of values */
};

/* The scratch's arrays, in boxes of one panel of a tile. */
struct scratch_maps {
    CUtensorMap expanded, rotated;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int FETCH_REGISTERS = 24, COMPUTE_REGISTERS = 240;
constexpr int GROUP_ROWS = 64, LINE_BYTES = LINE * sizeof(bf16);

/* Keys are needed a round before their values, so they stay one tile ahead. */
template <int PLAIN, int VALUE_DIM>
__device__ void fetch_tiles(shared_memory<PLAIN, VALUE_DIM> &shared, const scratch_maps &maps, int head, int first_key,
                            int tiles) {
    constexpr int KEYS = shared_memory<PLAIN, VALUE_DIM>::KEYS;
    int column = head * (PLAIN + VALUE_DIM);
    auto claim = [&](int side, int n, int bytes) {
        shared.emptied[side][n % BUFFERS].wait_for_end_of(n / BUFFERS - 1);
        phase_barrier *filled = &shared.filled[side][n % BUFFERS];
        filled->expect(bytes);
        filled->arrive();
        return filled;
    };
    fence_all_for_engines();
    for (int n = 0; n <= tiles; n++) {
        if (n < tiles) {
            auto &keys = shared.keys[n % BUFFERS];
            phase_barrier *filled = claim(KEY, n, sizeof keys);
#pragma unroll
            for (int panel = 0; panel < PLAIN / LINE; panel++) {
                copy_box(keys.panels[panel], &maps.expanded, column + panel * LINE, first_key + n * KEYS, filled);
            }
            copy_box(keys.panels[PLAIN / LINE], &maps.rotated, 0, first_key + n * KEYS, filled);
        }
        if (n > 0) {
            auto &values = shared.values[(n - 1) % BUFFERS];
            phase_barrier *filled = claim(VALUE, n - 1, sizeof values);
#pragma unroll
            for (int panel = 0; panel < VALUE_DIM / LINE; panel++) {
                copy_box(values.panels[panel], &maps.expanded, column + PLAIN + panel * LINE,
                         first_key + (n - 1) * KEYS, filled);
            }
        }
    }
}

template <int PLAIN, int VALUE_DIM, int KEYS> struct group_rows : expanded_rows<PLAIN, VALUE_DIM, KEYS> {
    static constexpr int QUERY_PANEL_BYTES = PREFILL_TILE_ROWS * LINE_BYTES, PANEL_BYTES = KEYS * LINE_BYTES;
    shared_memory<PLAIN, VALUE_DIM> &shared;
    uint64_t queries;
    uint4 packed[KEYS / 16];

    __device__ group_rows(shared_memory<PLAIN, VALUE_DIM> &memory, int group)
        : expanded_rows<PLAIN, VALUE_DIM, KEYS>((threadIdx.x - GROUP_THREADS) / WARP), shared(memory),
          queries(describe_operand(memory.queries.panels[0][group * GROUP_ROWS], QUERY_PANEL_BYTES)) {}

    __device__ void give_back(int side, int n) {
        if (this->lane == 0) {
            shared.emptied[side][n % BUFFERS].arrive();
        }
    }

    __device__ void wait_for_keys(int n) {
        shared.filled[KEY][n % BUFFERS].wait_for_end_of(n / BUFFERS);
    }

    __device__ void start_scores(int n) {
        uint64_t keys = describe_operand(&shared.keys[n % BUFFERS], PANEL_BYTES);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < PLAIN + ROPE; k += 16) {
            int panel = k / LINE, vector = k % LINE / VECTOR;
            wgmma<KEYS>::add(this->scores[0], queries + panel * QUERY_PANEL_BYTES / sizeof(uint4) + vector,
                             keys + panel * PANEL_BYTES / sizeof(uint4) + vector, k > 0);
        }
        wgmma_commit();
    }

    __device__ void start_sums(int n) {
        shared.filled[VALUE][n % BUFFERS].wait_for_end_of(n / BUFFERS);
        uint64_t values = describe_operand(&shared.values[n % BUFFERS], PANEL_BYTES);
        pin(this->sums[0]);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            wgmma<VALUE_DIM>::template add_fragment<true>(this->sums[0], packed[k], values + k * 16 * LINE / VECTOR);
        }
        wgmma_commit();
    }

    /* It ends by waiting for the next keys. That loop keeps the assembler from moving the wait for the sums above the
     * softmax, which would then not overlap them. */
    template <int PENDING>
    __device__ void finish_scores(const latent_call &call, const expanded_work &work, int n, int tiles) {
        wgmma_wait<PENDING>(this->scores[0]);
        give_back(KEY, n);
        this->weigh(call, work, work.first_position + n * KEYS);
        pin(this->scores[0]);
        wait_for_keys(min(n + 1, tiles - 1));
    }

    __device__ void finish_sums(int n) {
        wgmma_wait<0>(this->sums[0]);
        give_back(VALUE, n);
    }

    /* Between the end of one tile's sums and the start of the next's. Far into a context, few tiles raise a maximum. */
    __device__ void take_weights() {
        if (__any_sync(ALL_LANES, this->shrinks[0] != 1 || this->shrinks[1] != 1)) {
            this->shrink_sums();
        }
        pin(this->scores[0]);
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            packed[k] = this->weights(0, k);
        }
    }
};

template <int PLAIN, int VALUE_DIM>
__device__ void attend_rows(shared_memory<PLAIN, VALUE_DIM> &shared, const latent_call &call, float *carried,
                            const expanded_work &work, int tiles, int group) {
    group_rows<PLAIN, VALUE_DIM, shared_memory<PLAIN, VALUE_DIM>::KEYS> rows(shared, group);
    rows.fetch_queries(shared.queries, call, work);
    rows.resume(carried, work);
    wait_for_copies();
    fence_shared_for_engines();
    sync_warpgroup(group);

    rows.wait_for_keys(0);
    rows.start_scores(0);
    rows.template finish_scores<0>(call, work, 0, tiles);
    rows.take_weights();
    for (int n = 1; n < tiles; n++) {
        rows.start_scores(n);
        rows.start_sums(n - 1);
        rows.template finish_scores<1>(call, work, n, tiles);
        rows.finish_sums(n - 1);
        rows.take_weights();
    }
    rows.start_sums(tiles - 1);
    rows.finish_sums(tiles - 1);
    sync_warpgroup(group); /* nobody still reads the queries */
    rows.finish(shared.queries, carried, call, work);
}
#endif

template <int PLAIN, int VALUE_DIM>
__global__ void __launch_bounds__(THREADS, 1)
    latent_expanded_hopper(const __grid_constant__ scratch_maps maps, latent_call call, float *carried,
                           const __grid_constant__ latent_pass pass) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ uint4 dynamic_shared[];
    auto &shared = *(shared_memory<PLAIN, VALUE_DIM> *)((char *)dynamic_shared +
                                                        -shared_address(dynamic_shared) % SWIZZLE_ALIGN_BYTES);
    let_next_kernel_start();
    if (threadIdx.x < 2 * BUFFERS) {
        shared.filled[threadIdx.x / BUFFERS][threadIdx.x % BUFFERS].init(1);
        shared.emptied[threadIdx.x / BUFFERS][threadIdx.x % BUFFERS].init(ROW_THREADS / WARP);
        fence_shared_for_engines();
    }
    expanded_work work(call, pass);
    int tiles = divide_up(work.end - work.first_position, shared.KEYS);
    int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP_THREADS, 0);
    __syncthreads();
    wait_for_inputs();
    if (group == 0) {
        give_up_registers<FETCH_REGISTERS>();
        if (threadIdx.x == 0) {
            fetch_tiles(shared, maps, work.head, work.first_key, tiles);
        }
    } else {
        take_registers<COMPUTE_REGISTERS>();
        attend_rows(shared, call, carried, work, tiles, group - 1);
    }
#endif
}

cudaError_t map_keys(CUtensorMap *map, const void *start, cuuint64_t width, cuuint64_t keys, cuuint32_t tile_keys) {
    return map_array<2>(map, start, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, {width, keys}, {width * sizeof(bf16)},
                        {LINE, tile_keys}, true);
}

} // namespace

cudaError_t launch_latent_expanded_hopper(const latent_call *call, const latent_pass *pass, latent_arrays arrays,
                                          kernel_queue *queue) {
    return launch_for_sizes(call, [&](auto plain, auto value) {
        constexpr int PLAIN = decltype(plain)::value, VALUE_DIM = decltype(value)::value;
        using memory = shared_memory<PLAIN, VALUE_DIM>;
        scratch_maps maps;
        cudaError_t error =
            map_keys(&maps.expanded, arrays.expanded, call->heads * (PLAIN + VALUE_DIM), pass->keys, memory::KEYS);
        error = error ? error : map_keys(&maps.rotated, arrays.rotated, ROPE, pass->keys, memory::KEYS);
        return error ? error
                     : launch(latent_expanded_hopper<PLAIN, VALUE_DIM>, pass->tiles * call->heads, THREADS,
                              sizeof(memory) + SWIZZLE_ALIGN_BYTES, queue, maps, *call, arrays.carried, *pass);
    });
}
