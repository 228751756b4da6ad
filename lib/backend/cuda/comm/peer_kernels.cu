/* Small collectives over the other ranks' memory. A rank pushes its values into every peer's inbox, each word beside
 * the number of the exchange, and polls its own: one trip, with no barrier. An inbox has two halves, used in turn. A
 * rank can only begin exchange n + 2 once every peer has begun n + 1, and so has finished reading n.
 *
 * The fused reduce is also the kernel for the residual and the norm after NCCL's sum, in a world of one. */
#include "lib/backend/cuda/gemm/fp8.cuh"

namespace {

constexpr int MAX_THREADS = 512;
constexpr int POLLS_BETWEEN_CLOCKS = 1024;

__device__ uint64_t now_ns() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

/* Eight bytes arrive whole, so a word is there when the epoch beside it is. */
__device__ void push(uint4 *packet, uint2 words, unsigned epoch) {
    asm volatile("st.volatile.global.v4.u32 [%0], {%1,%3,%2,%3};" ::"l"(packet), "r"(words.x), "r"(words.y), "r"(epoch)
                 : "memory");
}

__device__ uint4 peek(const uint4 *packet) {
    uint4 v;
    asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(packet)
                 : "memory");
    return v;
}

/* `seen` is a first look at the packet. Past the deadline it gives garbage, and makes every later wait do so soon. */
__device__ uint2 await(const peer_links &links, const uint4 *packet, uint4 seen, unsigned epoch, int sender) {
    uint64_t deadline = 0;
    for (int polls = 1; seen.y != epoch || seen.w != epoch; polls++, seen = peek(packet)) {
        if (polls % POLLS_BETWEEN_CLOCKS) {
            continue;
        }
        deadline = deadline ? deadline : now_ns() + links.timeout_ns;
        if (*(volatile uint32_t *)&links.counters->gave_up) {
            break;
        }
        if (now_ns() > deadline) {
            *(volatile int32_t *)links.silent_rank = sender;
            *(volatile uint32_t *)&links.counters->gave_up = 1;
        }
    }
    return {seen.x, seen.z};
}

/* On a shared GPU the next kernel's waiting blocks would take the room that a peer needs in order to answer. */
__device__ void let_next_start_if(const peer_links &links, bool has_answers) {
    if (has_answers == links.shares_device && threadIdx.x == 0) {
        let_next_kernel_start();
    }
}

/* A rank that has given up holds garbage, and falls silent so that no peer takes that for an answer. */
__device__ bool may_push(const peer_links &links) {
    return !*(volatile uint32_t *)&links.counters->gave_up;
}

/* One row's place in the inboxes. */
struct row_exchange {
    const peer_links &links;
    unsigned epoch;
    int row;

    /* A vector travels as two packets, PEER_ROW_PACKETS / 2 apart. */
    __device__ uint4 *packet(int receiver, int sender, int vector) const {
        return (uint4 *)links.inboxes[receiver] +
               ((epoch % 2 * links.tp_size + sender) * PEER_MAX_ROWS + row) * PEER_ROW_PACKETS + vector;
    }

    __device__ void send(uint4 mine, int vector, bool pushes) const {
        for (int step = 1; pushes && step < links.tp_size; step++) {
            uint4 *to = packet((links.tp_rank + step) % links.tp_size, links.tp_rank, vector);
            push(to, {mine.x, mine.y}, epoch);
            push(to + PEER_ROW_PACKETS / 2, {mine.z, mine.w}, epoch);
        }
    }

    /* In the order of the ranks, so that all get the same bits. */
    template <int RANKS> __device__ void sum(float (&sums)[VECTOR], uint4 mine, int vector) const {
        uint4 seen[RANKS][2];
#pragma unroll
        for (int r = 0; r < RANKS; r++) {
            if (r < links.tp_size && r != links.tp_rank) {
                seen[r][0] = peek(packet(links.tp_rank, r, vector));
                seen[r][1] = peek(packet(links.tp_rank, r, vector) + PEER_ROW_PACKETS / 2);
            }
        }
#pragma unroll
        for (int r = 0; r < RANKS; r++) {
            uint4 theirs = r == links.tp_rank ? mine : uint4{};
            if (r < links.tp_size && r != links.tp_rank) {
                uint2 low = await(links, packet(links.tp_rank, r, vector), seen[r][0], epoch, r);
                uint2 high =
                    await(links, packet(links.tp_rank, r, vector) + PEER_ROW_PACKETS / 2, seen[r][1], epoch, r);
                theirs = {low.x, low.y, high.x, high.y};
            }
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                sums[e] += element_of(theirs, e);
            }
        }
    }
};

/* Each thread reads back only what it wrote itself. Its first vector, which in most models is its only one, is still in
 * registers. */
__device__ void norm_row(const reduce_op &op, int row, float squares, uint4 first, uint4 first_gain) {
    size_t vectors = op.width / VECTOR;
    const uint4 *in = (const uint4 *)op.residual + row * vectors;
    uint4 *normed = (uint4 *)op.normed.values + row * vectors;
    float scale = rms_scale(block_sum(squares), op.width, op.norm.epsilon), largest = 0;
    auto value = [&](uint4 x, uint4 gain, int e) { return element_of(x, e) * element_of(gain, e) * scale; };
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
        uint4 x = first, gain = first_gain;
        if (i != threadIdx.x) {
            x = in[i];
            gain = ((const uint4 *)op.norm.gains)[i];
        }
        uint4 y = pack_vector([&](int e) { return value(x, gain, e); });
        normed[i] = y;
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            largest = fmaxf(largest, fabsf(element_of(y, e)));
        }
    }
    if (op.normed.codes) {
        float factor = scale_row(op.normed.scales, row, largest);
        for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
            uint4 y = normed[i];
            ((uint2 *)op.normed.codes)[row * vectors + i] =
                narrow_vector([&](int e) { return element_of(y, e) * factor; });
        }
    }
}

/* Blocks take the rows in turn, in the same order on every rank. RANKS is at least the world's size. */
template <int RANKS>
__global__ void __launch_bounds__(MAX_THREADS)
    reduce_rows(reduce_op op, int rows, const __grid_constant__ peer_links links) {
    let_next_start_if(links, false);
    size_t vectors = op.width / VECTOR;
    uint4 first_gain =
        op.norm.kind && threadIdx.x < vectors ? load_early((const uint4 *)op.norm.gains + threadIdx.x) : uint4{};
    for (int at = blockDim.x * VECTOR + threadIdx.x * LINE; op.norm.kind && at < op.width; at += blockDim.x * LINE) {
        prefetch_to_l2((const bf16 *)op.norm.gains + at);
    }
    wait_for_inputs();
    for (int row = blockIdx.x; row < rows; row += gridDim.x) {
        uint4 *partial = (uint4 *)op.partial + row * vectors,
              *out = op.residual ? (uint4 *)op.residual + row * vectors : partial;
        row_exchange exchange = {links, RANKS > 1 ? links.counters->row_epochs[row] + 1 : 0, row};
        bool pushes = RANKS > 1 && may_push(links);
        for (int i = threadIdx.x; RANKS > 1 && i < vectors; i += blockDim.x) {
            exchange.send(partial[i], i, pushes);
        }
        float squares = 0;
        uint4 first = {};
        for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
            uint4 before = op.residual ? out[i] : uint4{};
            float sums[VECTOR] = {};
            exchange.sum<RANKS>(sums, partial[i], i);
            uint4 after = pack_vector([&](int e) { return sums[e] + element_of(before, e); });
            out[i] = after;
            first = i == threadIdx.x ? after : first;
            squares = add_squares(squares, after);
        }
        if (row + gridDim.x >= rows) {
            let_next_start_if(links, true);
        }
        if (op.norm.kind) {
            norm_row(op, row, squares, first, first_gain);
        }
        __syncthreads(); /* all have read the epoch */
        if (RANKS > 1 && threadIdx.x == 0) {
            links.counters->row_epochs[row] = exchange.epoch;
        }
    }
}

/* Always PEER_GATHER_BLOCKS blocks, so that each counts every exchange. */
__global__ void __launch_bounds__(MAX_THREADS)
    gather(uint2 *all, const uint2 *mine, int packets, const __grid_constant__ peer_links links) {
    constexpr int STRIDE = PEER_GATHER_BLOCKS * MAX_THREADS;
    let_next_start_if(links, false);
    wait_for_inputs();
    unsigned epoch = links.counters->gather_epochs[blockIdx.x] + 1;
    size_t start = peer_reduce_packets(links.tp_size) + epoch % 2 * PEER_GATHER_PACKETS;
    bool pushes = may_push(links);
    int first = blockIdx.x * MAX_THREADS + threadIdx.x;
    for (int i = first; i < packets; i += STRIDE) {
        uint2 words = all[links.tp_rank * packets + i] = mine[i];
        for (int step = 1; pushes && step < links.tp_size; step++) {
            push((uint4 *)links.inboxes[(links.tp_rank + step) % links.tp_size] + start + links.tp_rank * packets + i,
                 words, epoch);
        }
    }
    for (int step = 1; step < links.tp_size; step++) {
        int sender = (links.tp_rank + step) % links.tp_size;
        for (int i = sender * packets + first; i < (sender + 1) * packets; i += STRIDE) {
            const uint4 *packet = (const uint4 *)links.inboxes[links.tp_rank] + start + i;
            all[i] = await(links, packet, peek(packet), epoch, sender);
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        links.counters->gather_epochs[blockIdx.x] = epoch;
    }
}

int threads_for(const reduce_op *op) {
    return min(divide_up(op->width / VECTOR, WARP) * WARP, MAX_THREADS);
}

} // namespace

cudaError_t launch_add_and_norm(const reduce_op *op, int32_t rows, kernel_queue *queue) {
    peer_links alone = {};
    alone.tp_size = 1;
    return launch(reduce_rows<1>, rows, threads_for(op), 0, queue, *op, rows, alone);
}

cudaError_t launch_peer_reduce(const reduce_op *op, int32_t rows, const peer_links *links, kernel_queue *queue) {
    auto kernel = links->tp_size == 2   ? reduce_rows<2>
                  : links->tp_size <= 4 ? reduce_rows<4>
                                        : reduce_rows<PEER_MAX_RANKS>;
    return launch(kernel, min(rows, links->max_blocks), threads_for(op), 0, queue, *op, rows, *links);
}

cudaError_t launch_peer_gather(float *all, const float *mine, size_t count, const peer_links *links,
                               kernel_queue *queue) {
    return launch(gather, PEER_GATHER_BLOCKS, MAX_THREADS, 0, queue, (uint2 *)all, (const uint2 *)mine,
                  (int)(count / 2), *links);
}
