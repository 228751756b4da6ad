/* What happens to queries and keys before attention, where no attention kernel folds it in. */
#include "lib/backend/cuda/attention/heads.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int HEADS = 4; /* that a warp has in flight */
constexpr int ROW_THREADS = 512, MAX_PAIRS = 256;

/* For sequences with several rows: rotates the queries in place, and stores the keys and values in their pages. Each
 * tile has `tile_rows` blocks. Any further blocks take the decode items, and do the same for those of lone rows. */
template <int D, bool FP8, bool EXTRAS>
__global__ void rotate_tiles(attend_op given, attention_work work, int tile_rows, block_table table) {
    let_next_kernel_start();
    const attend_op op = specialized<EXTRAS>(given);
    prefill_tile tile;
    int in_tile = 0;
    if (int index = (int)blockIdx.x - work.counts.tiles * tile_rows; index < 0) {
        tile = work.tiles[blockIdx.x / tile_rows];
        in_tile = blockIdx.x % tile_rows;
    } else {
        decode_item item = work.items[index];
        tile = {item.row, item.parts && item.part == 0 && !item.rotated, item.position, item.origin, item.short_rope};
    }
    if (in_tile >= tile.rows) {
        return;
    }
    int row = tile.first_row + in_tile, position = tile.position + in_tile;
    int block = sequence_blocks(table, tile.origin).at(position);
    int first_key = op.heads.q_heads, first_value = first_key + op.heads.kv_heads;
    int end = op.sources == ATTEND_STORED ? first_key : first_value + op.heads.kv_heads;
    rotation<D> turn(op, position, tile.short_rope);
    wait_for_inputs();
    int warp = blockIdx.y * WARPS + threadIdx.x / WARP;
    for (int first = warp * HEADS; first < end; first += gridDim.y * WARPS * HEADS) {
        warp_head<D> heads[HEADS];
#pragma unroll
        for (int i = 0; i < HEADS; i++) {
            int index = min(first + i, end - 1);
            bool is_from_key = op.sources == ATTEND_KEY_AS_VALUE && index >= first_value;
            heads[i].load(qkv_head<D>(op, row, is_from_key ? index - op.heads.kv_heads : index), turn.turning);
        }
#pragma unroll
        for (int i = 0; i < HEADS; i++) {
            int index = first + i, side = index < first_value ? KEY : VALUE;
            if (index < first_value) {
                turn.apply(heads[i], {index < first_key ? op.q_norm : op.k_norm, turn.turning}, op.norm_epsilon);
            } else if (op.norms_values) {
                heads[i].normalize(op.norm_epsilon);
            }
            if (index < first_key) {
                heads[i].store(qkv_head<D>(op, row, index), turn.turning);
            } else if (index < end) {
                kv_page<D, FP8> to(op, block, index - (side == KEY ? first_key : first_value));
                cached_head<D, FP8>(heads[i]).store(to.row(side, position), to.scale(side, position), turn.turning);
            }
        }
    }
}

/* A thread block for each row. Its first threads work out the angles, and then the warps take the heads in turn. An
 * element is rounded once, after both its norm and its rotation. */
__global__ void rotate_parts(attend_op op, const device_row *rows) {
    __shared__ float cosines[MAX_PAIRS], sines[MAX_PAIRS];
    let_next_kernel_start();
    device_row row = rows[blockIdx.x];
    int head_dim = op.heads.head_dim, lane = threadIdx.x % WARP;
    int pairs = (head_dim - op.unrotated) / 2;
    int heads = op.heads.q_heads + (op.sources == ATTEND_STORED ? 0 : op.heads.kv_heads);
    if (threadIdx.x < pairs) {
        turn_by(cosines[threadIdx.x], sines[threadIdx.x], op, row.position, row.short_rope, threadIdx.x);
    }
    __syncthreads();
    bf16 *first = (bf16 *)op.qkv + (size_t)blockIdx.x * attend_row_heads(&op) * head_dim;
    wait_for_inputs();
    for (int index = threadIdx.x / WARP; index < heads; index += blockDim.x / WARP) {
        bf16 *head = first + index * head_dim;
        const bf16 *gains = (const bf16 *)(index < op.heads.q_heads ? op.q_norm : op.k_norm);
        float scale = 1;
        if (gains) {
            float squares = 0;
            for (int i = lane; i < head_dim / VECTOR; i += WARP) {
                squares = add_squares(squares, ((const uint4 *)head)[i]);
            }
            scale = rms_scale(lanes_sum(squares), head_dim, op.norm_epsilon);
            __syncwarp();
        }
        auto normed = [&](int i) { return gains ? (float)head[i] * scale * (float)gains[i] : (float)head[i]; };
        for (int pair = lane; pair < pairs; pair += WARP) {
            float x = normed(pair), y = normed(pair + pairs);
            head[pair] = x * cosines[pair] - y * sines[pair];
            head[pair + pairs] = y * cosines[pair] + x * sines[pair];
        }
        for (int i = 2 * pairs + lane; gains && i < head_dim; i += WARP) {
            head[i] = normed(i);
        }
    }
}

/* A thread block for each row. A rotation is linear, so the factor may come before it. */
__global__ void grow_queries(attend_op op, const device_row *rows) {
    let_next_kernel_start();
    float factor = query_growth_at(op.growth, rows[blockIdx.x].position);
    int head_vectors = op.heads.head_dim / VECTOR;
    uint4 *queries = (uint4 *)op.qkv + (size_t)blockIdx.x * attend_row_heads(&op) * head_vectors;
    wait_for_inputs();
    for (int i = threadIdx.x; factor != 1 && i < op.heads.q_heads * head_vectors; i += blockDim.x) {
        uint4 x = queries[i];
        queries[i] = pack_vector([&](int e) { return element_of(x, e) * factor; });
    }
}

/* A row's queries if blockIdx.y is 0, and its keys if it is 1. */
struct head_run {
    uint4 *vectors;
    int count;

    __device__ explicit head_run(const wide_norm_op &op) {
        int head_vectors = op.heads.head_dim / VECTOR;
        size_t row_start = (size_t)blockIdx.x * (op.heads.q_heads + 2 * op.heads.kv_heads);
        vectors = (uint4 *)op.qkv + (row_start + blockIdx.y * op.heads.q_heads) * head_vectors;
        count = (blockIdx.y ? op.heads.kv_heads : op.heads.q_heads) * head_vectors;
    }
};

/* The grid of both is [rows, 2]. */
__global__ void square_heads(wide_norm_op op) {
    let_next_kernel_start();
    head_run run(op);
    int first = blockIdx.y ? first_counted_kv_head(op.heads) * op.heads.head_dim / VECTOR : 0;
    wait_for_inputs();
    float squares = 0;
    for (int i = first + threadIdx.x; i < run.count; i += blockDim.x) {
        squares = add_squares(squares, run.vectors[i]);
    }
    squares = block_sum(squares);
    if (threadIdx.x == 0) {
        op.squares[2 * blockIdx.x + blockIdx.y] = squares;
    }
}

__global__ void scale_heads(wide_norm_op op, const float *of_ranks, int ranks) {
    let_next_kernel_start();
    head_run run(op);
    const uint4 *gains = (const uint4 *)(blockIdx.y ? op.k_gains : op.q_gains);
    wait_for_inputs();
    float squares = 0;
    for (int rank = 0; rank < ranks; rank++) {
        squares += __ldcg(of_ranks + 2 * (rank * gridDim.x + blockIdx.x) + blockIdx.y);
    }
    float scale = rms_scale(squares, blockIdx.y ? op.key_width : op.query_width, op.epsilon);
    for (int i = threadIdx.x; i < run.count; i += blockDim.x) {
        uint4 x = run.vectors[i], gain = gains[i];
        run.vectors[i] = pack_vector([&](int e) { return element_of(x, e) * scale * element_of(gain, e); });
    }
}

} // namespace

cudaError_t launch_square_heads(const wide_norm_op *op, int32_t rows, kernel_queue *queue) {
    return launch(square_heads, dim3(rows, 2), WARPS * WARP, 0, queue, *op);
}

cudaError_t launch_scale_heads(const wide_norm_op *op, const float *squares, int32_t ranks, int32_t rows,
                               kernel_queue *queue) {
    return launch(scale_heads, dim3(rows, 2), WARPS * WARP, 0, queue, *op, squares, ranks);
}

cudaError_t launch_grow_queries(const attend_op *op, const device_batch *step, kernel_queue *queue) {
    return launch(grow_queries, step->row_count, ROW_THREADS, 0, queue, *op, step->rows);
}

cudaError_t launch_rotate_parts(const attend_op *op, const device_batch *step, kernel_queue *queue) {
    return launch(rotate_parts, step->row_count, ROW_THREADS, 0, queue, *op, step->rows);
}

cudaError_t launch_rotate_tiles(const attend_op *op, const attention_work *work, block_table table,
                                kernel_queue *queue) {
    int tile_rows = work->counts.attended_tiles ? (int)PREFILL_TILE_ROWS : (int)DECODE_MAX_ROWS;
    /* Drafts leave the device idle, so a row's heads are shared out until no warp waits for memory twice. */
    int shares = work->counts.attended_tiles ? 1 : divide_up(op->heads.q_heads + 2 * op->heads.kv_heads, WARPS * HEADS);
    dim3 blocks(work->counts.tiles * tile_rows + (op->out ? 0 : work->counts.items), shares);
    return launch_for_op(op, [&](auto kind) {
        constexpr int D = kind.D;
        auto kernel = needs_extras(op) ? rotate_tiles<D, kind.FP8, true> : rotate_tiles<D, kind.FP8, ALWAYS_EXTRAS<D>>;
        return launch(kernel, blocks, WARPS * WARP, 0, queue, *op, *work, tile_rows, table);
    });
}
