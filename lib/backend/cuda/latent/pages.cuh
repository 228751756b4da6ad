/* How pages reach a thread block of the absorbed form: through two buffers in shared memory, the second of which
 * first holds the queries. There are two feeds, with the same calls:
 *
 *   the constructor   starts what no kernel of this step writes, and so comes before wait_for_inputs()
 *   start_rest        comes after it
 *   take              gives the next page, once all threads are done with the one before and with the queries
 *   land              comes before the barrier that ends the work on a page
 *
 * Both leave zeros after a context's last position, since a weight of zero would not cancel a NaN that the page's last
 * owner left. */
#pragma once

#include "lib/backend/cuda/attention/flash.cuh"
#include "lib/backend/cuda/latent/rows.cuh"
#include "lib/backend/cuda/runtime/hopper.cuh"

constexpr int PAGE_THREADS = 8 * WARP, KEYS = BATCH_PAGE_TOKENS, ROW_LANES = PAGE_THREADS / KEYS;

constexpr int BUFFERS = 2; /* all that the smaller GPUs have room for; on an H100 more were no faster */

using page_rows = swizzled<KEYS, CACHED>;

/* What one thread block does. Its queries are neighbours in `absorbed`, from head `first_head` of `row` on. */
struct absorbed_work {
    int row, first_head, queries;
    int position, origin; /* of that row */
    int first_page, end_page;
    int end;         /* the position after the last that any query sees */
    int settled_end; /* no kernel of this step writes a position before it */
    float *partials; /* where its queries' partial results go, or NULL if it has the whole context */

    __device__ bool is_settled(int page) const {
        return (page + 1) * KEYS <= settled_end;
    }

    /* Past its last page, it gives that one's. */
    __device__ int block_at(const latent_call &call, int page) const {
        return block_of(call, origin, min(page, end_page - 1));
    }
};

/* Starts to copy 32 rows of 576, of which those from `valid_rows` on become zeros. */
__device__ inline void fetch_rows(page_rows &to, const uint4 *from, int valid_rows) {
    int row = threadIdx.x / ROW_LANES;
    from += min(row, valid_rows - 1) * (CACHED / VECTOR);
#pragma unroll
    for (int i = 0; i < CACHED / LINE; i++) {
        int vector = i * ROW_LANES + threadIdx.x % ROW_LANES;
        copy_async(to.at(row, vector), from + vector, row < valid_rows);
    }
}

/* On any GPU the threads copy. The two pages after those in the buffers wait in the L2 cache. A page's place is looked
 * up a round before it is needed. */
struct thread_feed {
    struct source {};
    static constexpr bool IS_COMPILED = true;
    static constexpr int AHEAD = 3;
    const latent_call &call;
    const absorbed_work &job;
    page_rows *ring;
    int page, blocks[AHEAD + 1];

    __device__ thread_feed(const latent_call &of, const absorbed_work &in, const source &, phase_barrier *,
                           page_rows *buffers)
        : call(of), job(in), ring(buffers), page(in.first_page) {
#pragma unroll
        for (int i = 0; i <= AHEAD; i++) {
            blocks[i] = job.block_at(call, page + i);
        }
        if (job.is_settled(page)) {
            start<0>();
        } else {
            prefetch<0>();
        }
        prefetch<1>();
        prefetch<2>();
    }

    template <int LATER> __device__ void prefetch() const {
        int lines = page + LATER < job.end_page ? min(job.end - (page + LATER) * KEYS, KEYS) * CACHED / LINE : 0;
#pragma unroll
        for (int first = 0; first < KEYS * CACHED / LINE; first += PAGE_THREADS) {
            if (int line = first + threadIdx.x; line < lines) {
                prefetch_to_l2(cached_at(call, blocks[LATER], 0) + line * (LINE / VECTOR));
            }
        }
    }

    template <int LATER> __device__ void start() const {
        if (page + LATER < job.end_page) {
            fetch_rows(ring[(page + LATER - job.first_page) % BUFFERS], cached_at(call, blocks[LATER], 0),
                       job.end - (page + LATER) * KEYS);
        }
    }

    __device__ void start_rest() const {
        if (!job.is_settled(page)) {
            start<0>();
        }
        wait_for_copies();
    }

    __device__ page_rows &take() {
        start<1>();
        prefetch<AHEAD>();
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            blocks[i] = blocks[i + 1];
        }
        blocks[AHEAD] = job.block_at(call, page + AHEAD + 1);
        return ring[(page++ - job.first_page) % BUFFERS];
    }

    __device__ void land() const {
        wait_for_copies();
    }
};

/* On Hopper the copy engine takes a page in one request, which keeps the threads' path to shared memory free. */
struct engine_feed {
    struct source {
        CUtensorMap pages; /* [blocks, 1, 9 panels, 32 rows, 64] */
    };
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    static constexpr bool IS_COMPILED = true;
#else
    static constexpr bool IS_COMPILED = false;
#endif
    const latent_call &call;
    const absorbed_work &job;
    const source &from;
    phase_barrier *filled;
    page_rows *ring;
    /* The last threads each fill one buffer, round after round. The others have an `own` beyond the ring. */
    int own = PAGE_THREADS - 1 - threadIdx.x, own_page, own_block;
    int page;

    __device__ engine_feed(const latent_call &of, const absorbed_work &in, const source &map, phase_barrier *barriers,
                           page_rows *buffers)
        : call(of), job(in), from(map), filled(barriers), ring(buffers), own_page(in.first_page + own),
          page(in.first_page) {
        if (own < BUFFERS) {
            prefetch_map(&from.pages);
            own_block = job.block_at(call, own_page);
            filled[own].init(1);
            fence_shared_for_engines();
            if (own + 1 < BUFFERS && job.is_settled(own_page)) {
                start();
            } else if (own_page < job.end_page) {
                prefetch_run_to_l2(cached_at(call, own_block, 0), sizeof(page_rows));
            }
        }
    }

    __device__ void start() {
        if (own_page < job.end_page) {
            filled[own].expect(sizeof(page_rows));
            filled[own].arrive();
            copy_box(&ring[own], &from.pages, make_int3(0, 0, own_block), cache_policy(false), &filled[own]);
        }
        own_page += BUFFERS;
        own_block = job.block_at(call, own_page);
    }

    __device__ void start_rest() {
        if (own < BUFFERS) {
            fence_all_for_engines();
            if (own + 1 < BUFFERS && own_page == page + own) {
                start();
            }
        }
        wait_for_copies();
        fence_shared_for_engines(); /* the engine will overwrite the queries */
    }

    /* Only the sums need the zeros, and a barrier comes before those. */
    __device__ page_rows &take() {
        unsigned taken = page - job.first_page;
        if (own == (taken + BUFFERS - 1) % BUFFERS) {
            start();
        }
        __syncwarp();
        page_rows &rows = ring[taken % BUFFERS];
        filled[taken % BUFFERS].wait_for_end_of(taken / BUFFERS);
        if (int row = threadIdx.x / ROW_LANES; page++ * KEYS + row >= job.end) {
#pragma unroll
            for (int i = 0; i < LATENT / LINE; i++) {
                *rows.at(row, i * ROW_LANES + threadIdx.x % ROW_LANES) = {};
            }
        }
        __syncwarp();
        return rows;
    }

    __device__ void land() const {}
};
