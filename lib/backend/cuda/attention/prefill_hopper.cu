/* Attention for long chunks on Hopper. One warpgroup brings keys and values in from the pages, and two others take 64
 * rows each. They turn the scores of one tile of keys into weights while the tensor cores add up the tile before.
 *
 * A tile of keys or of values takes at most 32 KiB, and each has two buffers:
 *
 *   head size   rows x keys   each of the two warpgroups takes
 *   64, 128     128 x 128     64 of the rows
 *   256         128 x 64      64 of the rows
 *   512          64 x 32      all scores, and 256 columns of the values
 *
 * A short chunk behind a long context, such as a conversation's next turn, has too few blocks for the GPU. Its keys are
 * then split among the blocks of a cluster, and the first merges the others' sums in order, from their shared memory.
 */
#include "lib/backend/cuda/attention/flash.cuh"
#include "lib/backend/cuda/runtime/hopper.cuh"

namespace {

constexpr int BUFFERS = 2;
constexpr int GROUP_ROWS = 64, GROUPS = 2, THREADS = (1 + GROUPS) * GROUP_THREADS;
template <int D> constexpr int KEYS_FOR = (D <= 128 ? 4 : D == 256 ? 2 : 1) * BATCH_PAGE_TOKENS;
template <int D> constexpr int ROWS_FOR = GROUPS *GROUP_ROWS / SLICES<D>;

template <int D> struct shared_memory {
    swizzled<ROWS_FOR<D>, D> queries;
    swizzled<KEYS_FOR<D>, D> tiles[2][BUFFERS]; /* keys, values */
    phase_barrier filled[2][BUFFERS], emptied[2][BUFFERS];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int FETCH_REGISTERS = 72, COMPUTE_REGISTERS = 216;
constexpr int LINE_BYTES = LINE * sizeof(bf16);

/* The copy engine takes whole tiles of bf16. A last tile, which ends in garbage, and FP8 go through the threads. */
template <int D, bool FP8>
__device__ void fetch_tiles(shared_memory<D> &shared, const attend_op &op, const flash_work &work, int first_key,
                            const CUtensorMap *map) {
    constexpr int KEYS = KEYS_FOR<D>, PAGES = KEYS / BATCH_PAGE_TOKENS;
    fence_all_for_engines();
    for (int n = 0; first_key < work.end; n++, first_key += KEYS) {
        int block = work.block_at(first_key + threadIdx.x % PAGES * BATCH_PAGE_TOKENS), buffer = n % BUFFERS;
#pragma unroll 1
        for (int side = KEY; side <= VALUE; side++) {
            swizzled<KEYS, D> &tile = shared.tiles[side][buffer];
            phase_barrier &filled = shared.filled[side][buffer];
            shared.emptied[side][buffer].wait_for_end_of(n / BUFFERS - 1);
            if (FP8 || first_key + KEYS > work.end) {
                kv_page<D, FP8> pages[PAGES];
#pragma unroll
                for (int i = 0; i < PAGES; i++) {
                    pages[i] = {op, __shfl_sync(ALL_LANES, block, i), work.kv_head};
                }
                tile.fetch(pages, side, work.end - first_key);
                wait_for_copies();
                fence_shared_for_engines();
            } else if (int panel = threadIdx.x / PAGES; panel < D / LINE) {
                filled.expect(BATCH_PAGE_TOKENS * LINE_BYTES);
                int block_rows = op.block_stride / (D * sizeof(bf16));
                copy_box(tile.panels[panel][threadIdx.x % PAGES * BATCH_PAGE_TOKENS], map, panel * LINE,
                         block * block_rows + (2 * work.kv_head + side) * BATCH_PAGE_TOKENS, &filled);
            }
            filled.arrive();
        }
    }
}

template <int D> struct group_rows : warp_rows<SLICE<D>, 1, KEYS_FOR<D>> {
    static constexpr int KEYS = KEYS_FOR<D>;
    shared_memory<D> &shared;
    uint64_t queries;
    uint4 packed[KEYS / 16];
    int slice;

    __device__ group_rows(shared_memory<D> &memory, int group)
        : warp_rows<SLICE<D>, 1, KEYS>((threadIdx.x - GROUP_THREADS) / WARP % (ROWS_FOR<D> / 16)), shared(memory),
          queries(describe_operand(memory.queries.panels[0][SLICES<D> > 1 ? 0 : group * GROUP_ROWS],
                                   ROWS_FOR<D> * LINE_BYTES)),
          slice(SLICES<D> > 1 ? group : 0) {}

    __device__ uint64_t take(int side, int n, int first_panel) {
        shared.filled[side][n % BUFFERS].wait_for_end_of(n / BUFFERS);
        return describe_operand(shared.tiles[side][n % BUFFERS].panels[first_panel], KEYS * LINE_BYTES);
    }

    __device__ void give_back(int side, int n) {
        if (this->lane == 0) {
            shared.emptied[side][n % BUFFERS].arrive();
        }
    }

    __device__ void start_scores(int n) {
        uint64_t keys = take(KEY, n, 0);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < D / 16; k++) {
            auto vectors = [&](int rows) { return (k * 16 / LINE * rows * LINE + k * 16 % LINE) / VECTOR; };
            wgmma<KEYS>::add(this->scores[0], queries + vectors(ROWS_FOR<D>), keys + vectors(KEYS), k > 0);
        }
        wgmma_commit();
    }

    __device__ void start_sums(int n) {
        uint64_t values = take(VALUE, n, slice * SLICE<D> / LINE);
        pin(this->sums[0]);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            wgmma<SLICE<D>>::template add_fragment<true>(this->sums[0], packed[k], values + k * 16 * LINE / VECTOR);
        }
        wgmma_commit();
    }

    template <int PENDING> __device__ void finish_scores(const attend_op &op, int tile_position, int first_key, int n) {
        wgmma_wait<PENDING>(this->scores[0]);
        give_back(KEY, n);
        this->mask(op, tile_position, first_key + n * KEYS);
        this->soften(op.score_scale * LOG2_E);
    }

    /* The barrier has ended long ago. Its loop only keeps the assembler from moving the wait above the softmax, so that
     * the softmax overlaps the sums. Narrower heads are up to 8% faster without that. */
    __device__ void finish_sums(int n) {
        if constexpr (D >= 256) {
            pin(this->scores[0]);
            shared.filled[VALUE][n % BUFFERS].wait_for_end_of(n / BUFFERS);
        }
        wgmma_wait<0>(this->sums[0]);
        give_back(VALUE, n);
    }

    /* After the first tiles a row's maximum seldom rises, and wide heads have many sums for each key. */
    __device__ void shrink_if_needed() {
        if (D <= 128 || __any_sync(ALL_LANES, this->shrinks[0] != 1 || this->shrinks[1] != 1)) {
            this->shrink_sums();
        }
    }

    __device__ void pack_weights() {
        pin(this->scores[0]);
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            packed[k] = this->weights(0, k);
        }
    }

    /* Each thread has the same rows and columns in every block of the cluster. The sums take the place of the keys and
     * values, and in the other blocks the maxima and totals that of the queries. */
    __device__ void merge_splits(float scale, int split, int splits) {
        constexpr int QUADS = SLICE<D> / 8, READERS = GROUPS * GROUP_THREADS;
        static_assert(QUADS * READERS * sizeof(float4) <= sizeof shared.tiles);
        float4 *sums = (float4 *)shared.tiles + threadIdx.x - GROUP_THREADS;
        float4 *softmax = (float4 *)&shared.queries + threadIdx.x - GROUP_THREADS;
        float(&maxima)[2] = this->maxima, (&totals)[2] = this->totals, (&own)[QUADS][4] = this->sums[0];
        sync_some_warps<GROUPS, READERS>();
        if (split > 0) {
            *softmax = {maxima[0], maxima[1], totals[0], totals[1]};
#pragma unroll
            for (int n = 0; n < QUADS; n++) {
                sums[n * READERS] = {own[n][0], own[n][1], own[n][2], own[n][3]};
            }
        }
        sync_cluster();
        for (int other = 1; split == 0 && other < splits; other++) {
            float4 theirs = *of_block(softmax, other);
            float kept[2], taken[2];
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float maximum = r ? theirs.y : theirs.x, larger = fmaxf(maxima[r], maximum);
                float base = larger == -INFINITY ? 0 : larger;
                kept[r] = exp2_fast((maxima[r] - base) * scale), taken[r] = exp2_fast((maximum - base) * scale);
                totals[r] = totals[r] * kept[r] + (r ? theirs.w : theirs.z) * taken[r];
                maxima[r] = larger;
            }
            const float4 *from = of_block(sums, other);
#pragma unroll
            for (int n = 0; n < QUADS; n++) {
                float4 sum = from[n * READERS];
                own[n][0] = own[n][0] * kept[0] + sum.x * taken[0], own[n][1] = own[n][1] * kept[0] + sum.y * taken[0];
                own[n][2] = own[n][2] * kept[1] + sum.z * taken[1], own[n][3] = own[n][3] * kept[1] + sum.w * taken[1];
            }
        }
        sync_cluster(); /* a block's shared memory ends with it */
    }
};

template <int D>
__device__ void attend_rows(shared_memory<D> &shared, const attend_op &op, const flash_work &work, int first_key,
                            int group, int splits) {
    constexpr int FETCHED = ROWS_FOR<D> / GROUPS;
    auto sync_readers_of_queries = [&] {
        SLICES<D> > 1 ? sync_some_warps<0, GROUPS * GROUP_THREADS>() : sync_warpgroup(group);
    };
    shared.queries.template fetch_queries<FETCHED>(op, work, group * FETCHED);
    wait_for_copies();
    fence_shared_for_engines();
    sync_readers_of_queries();

    group_rows<D> rows(shared, group);
    int tiles = divide_up(work.end - first_key, KEYS_FOR<D>);
    if (splits == 1 || tiles > 0) { /* beside a long context, a short one may leave a block no keys */
        rows.start_scores(0);
        rows.template finish_scores<0>(op, work.tile.position, first_key, 0);
        rows.pack_weights();
        for (int n = 1; n < tiles; n++) {
            rows.start_scores(n);
            rows.start_sums(n - 1);
            rows.template finish_scores<1>(op, work.tile.position, first_key, n);
            rows.finish_sums(n - 1);
            rows.shrink_if_needed();
            rows.pack_weights();
        }
        rows.start_sums(tiles - 1);
        rows.finish_sums(tiles - 1);
    }
    sync_readers_of_queries(); /* before the results overwrite them */
    if (splits > 1) {
        rows.merge_splits(op.score_scale * LOG2_E, blockIdx.x % splits, splits);
    }
    if (blockIdx.x % splits == 0) {
        rows.store(shared.queries, op, work, rows.slice);
    }
}

__device__ bool is_compiled = true;
#else
__device__ bool is_compiled = false;
#endif

template <int D, bool FP8, bool EXTRAS>
__global__ void __launch_bounds__(THREADS, 1)
    attend_hopper(attend_op given, const prefill_tile *tiles, block_table table, int given_splits,
                  const __grid_constant__ CUtensorMap map) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const attend_op op = specialized<EXTRAS>(given);
    extern __shared__ uint4 dynamic_shared[];
    auto &shared =
        *(shared_memory<D> *)((char *)dynamic_shared + -shared_address(dynamic_shared) % SWIZZLE_ALIGN_BYTES);
    let_next_kernel_start();
    if (threadIdx.x < 2 * BUFFERS) {
        shared.filled[threadIdx.x / BUFFERS][threadIdx.x % BUFFERS].init(GROUP_THREADS);
        shared.emptied[threadIdx.x / BUFFERS][threadIdx.x % BUFFERS].init((THREADS - GROUP_THREADS) / WARP);
        fence_shared_for_engines();
    }
    int splits = EXTRAS ? given_splits : 1;
    flash_work work(op, tiles, table, ROWS_FOR<D>, splits);
    if (ROWS_FOR<D> < PREFILL_TILE_ROWS && work.tile.rows <= 0) {
        return;
    }
    int first_key = work.first_key(op);
    if (splits > 1) {
        int share = divide_up(work.end - first_key, KEYS_FOR<D> * splits) * KEYS_FOR<D>;
        first_key += blockIdx.x % splits * share;
        work.end = min(work.end, first_key + share);
    }
    int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP_THREADS, 0);
    __syncthreads();
    wait_for_inputs();
    if (group == 0) {
        give_up_registers<FETCH_REGISTERS>();
        fetch_tiles<D, FP8>(shared, op, work, first_key, &map);
    } else {
        take_registers<COMPUTE_REGISTERS>();
        attend_rows(shared, op, work, first_key, group - 1, splits);
    }
#endif
}

/* A layer's pages as rows of head_dim, in boxes of one panel of a page. */
cudaError_t map_pages(CUtensorMap *map, const attend_op *op) {
    cuuint64_t head_dim = op->heads.head_dim;
    return map_array<2>(map, op->kv, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, {head_dim, INT32_MAX}, {head_dim * sizeof(bf16)},
                        {LINE, BATCH_PAGE_TOKENS}, true);
}

} // namespace

cudaError_t hopper_setup(bool *available) {
    return cudaMemcpyFromSymbol(available, is_compiled, sizeof *available);
}

cudaError_t launch_attend_hopper(const attend_op *op, const attention_work *work, block_table table, int32_t splits,
                                 kernel_queue *queue) {
    CUtensorMap map = {};
    if (cudaError_t error = op->kv_is_fp8 ? cudaSuccess : map_pages(&map, op)) {
        return error;
    }
    return launch_for_op(op, [&](auto kind) {
        constexpr int D = kind.D;
        if constexpr (D % LINE == 0) {
            auto kernel = needs_extras(op) || splits > 1 ? attend_hopper<D, kind.FP8, true>
                                                         : attend_hopper<D, kind.FP8, ALWAYS_EXTRAS<D>>;
            return launch_clusters(kernel, flash_work::block_count(op, work, ROWS_FOR<D>) * splits, splits, THREADS,
                                   sizeof(shared_memory<D>) + SWIZZLE_ALIGN_BYTES, queue, *op, work->tiles, table,
                                   splits, map);
        } else {
            return cudaErrorInvalidValue; /* attention_prefill_kernel never chooses this kernel for such heads */
        }
    });
}
