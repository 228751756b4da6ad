/* Expands adapters for a step of decodes, where a tile has few rows and the wait for b is all the cost. A thread has
 * two weight rows and next to no registers, so that all of b is asked for at once. */
#include <type_traits>

#include "lib/backend/cuda/lora/expand.cuh"

namespace {

constexpr int PLACES = 2; /* of a tile, at once */
constexpr int BLOCKS_PER_SM = 4;

__device__ void prefetch_b(const gemm_arguments &op, int adapter, int weight_row) {
    int row = min(weight_row, op.weight.rows - 1);
    adapted_part from(op.adapters, adapter, part_of_row(op.adapters, row));
    for (int at = 0; at < from.module.rank / VECTOR; at += 2) {
        prefetch_to_l2((const uint4 *)from.b_row(row) + at);
    }
}

/* One weight row. */
struct expansion {
    const uint4 *b;
    int row, part, vectors;
    float gain, bias;

    __device__ expansion(const gemm_arguments &op, int adapter, int weight_row)
        : row(min(weight_row, op.weight.rows - 1)) {
        adapted_part from(op.adapters, adapter, part_of_row(op.adapters, row));
        b = (const uint4 *)from.b_row(row);
        part = from.part;
        vectors = from.module.rank / VECTOR;
        gain = from.gain(row);
        bias = op.bias ? (float)((const bf16 *)op.bias)[row] : 0;
    }

    __device__ void add_terms(float (&y)[PLACES], const shrunk_tile &shrunk, int first_place, int at) const {
        uint4 weights = b[at];
#pragma unroll
        for (int p = 0; p < PLACES; p++) {
            uint4 t = *(const uint4 *)shrunk.at(part, first_place + p, at * VECTOR);
#pragma unroll
            for (int e = 0; e < VECTOR; e++) {
                y[p] = fmaf(element_of(weights, e), element_of(t, e), y[p]);
            }
        }
    }
};

template <gemm_epilogue EPILOGUE>
__device__ void expand_places(const gemm_arguments &op, const void *bare, const expansion (&mine)[2],
                              const shrunk_tile &shrunk, const adapter_tile &tile, int first_place, int second_row) {
    using stored = std::conditional_t<EPILOGUE == GEMM_LOGITS, float, bf16>;
    stored results[2][PLACES], residual[2][PLACES];
    float y[2][PLACES] = {};
    int rows[PLACES];
#pragma unroll
    for (int i = 0; i < 2 * PLACES; i++) {
        int p = i % PLACES;
        rows[p] = tile.rows[first_place + p];
        size_t index = (size_t)max(rows[p], 0) * op.weight.rows + mine[i / PLACES].row;
        results[i / PLACES][p] = ((const stored *)bare)[index];
        residual[i / PLACES][p] = EPILOGUE == GEMM_ADD ? ((const stored *)op.out)[index] : stored(0.f);
    }
#pragma unroll 1
    for (int at = 0; at < max(mine[0].vectors, mine[1].vectors); at++) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (at < mine[i].vectors) {
                mine[i].add_terms(y[i], shrunk, first_place, at);
            }
        }
    }
#pragma unroll
    for (int p = 0; p < PLACES && rows[p] >= 0; p++) {
        auto result = [&](int i) {
            return (y[i][p] + (float)results[i][p]) * mine[i].gain + mine[i].bias + (float)residual[i][p];
        };
        stored *out = (stored *)op.out + (size_t)rows[p] * op.out_width;
        out[mine[0].row] = EPILOGUE == GEMM_GATED ? silu_gate(result(0), result(1)) : result(0);
        if (EPILOGUE != GEMM_GATED && second_row < op.weight.rows) {
            out[second_row] = result(1);
        }
    }
}

/* A block's threads span a chunk of the weight rows. */
__host__ __device__ int chunks_of(const gemm_arguments &op) {
    return divide_up(op.weight.rows, 2 * EXPAND_THREADS);
}

/* The blocks divide themselves among the tiles that are not padding, and a tile's blocks take its chunks in turn. So
 * all are resident at once, and each follows the pointers to its adapter only once. */
template <gemm_epilogue EPILOGUE>
__global__ void __launch_bounds__(EXPAND_THREADS, BLOCKS_PER_SM)
    expand_few(gemm_arguments op, const void *bare, adapter_tiles list, shrunk_rows shrunk) {
    constexpr bool GATED = EPILOGUE == GEMM_GATED;
    constexpr int CHUNK_ROWS = EXPAND_THREADS * (GATED ? 1 : 2);
    shrunk_tile shared(shrunk);
    let_next_kernel_start();
    int tiles = __syncthreads_count(threadIdx.x < list.count && list.tiles[threadIdx.x].rows[0] >= 0);
    int tile_blocks = min(gridDim.x / max(tiles, 1), chunks_of(op));
    if (blockIdx.x / tile_blocks >= tiles) {
        return;
    }
    const adapter_tile &tile = list.tiles[blockIdx.x / tile_blocks];
    int adapter = tile.adapter, apart = GATED ? op.out_width : EXPAND_THREADS;
    int row = blockIdx.x % tile_blocks * CHUNK_ROWS + threadIdx.x, stride = tile_blocks * CHUNK_ROWS;
#pragma unroll 1
    for (int ahead = row; ahead < op.out_width; ahead += stride) {
        prefetch_b(op, adapter, ahead);
        prefetch_b(op, adapter, ahead + apart);
    }
    expansion mine[2] = {{op, adapter, row}, {op, adapter, row + apart}};
    shared.wait_and_fill(op.adapters, tile, shrunk);
#pragma unroll 1
    while (row < op.out_width) {
        bool changes = bare != op.out || op.bias || mine[0].vectors || mine[1].vectors;
#pragma unroll 1
        for (int place = 0; changes && place < ADAPTER_TILE_ROWS && tile.rows[place] >= 0; place += PLACES) {
            expand_places<EPILOGUE>(op, bare, mine, shared, tile, place, row + apart);
        }
        row += stride;
        if (row < op.out_width) {
            mine[0] = {op, adapter, row};
            mine[1] = {op, adapter, row + apart};
        }
    }
}

} // namespace

cudaError_t launch_expand_few(const gemm_op *op, const void *bare, adapter_tiles list, shrunk_rows shrunk,
                              kernel_queue *queue) {
    static_assert(FEW_EXPANDED_ROWS <= EXPAND_THREADS, "a thread counts one tile");
    int blocks =
        min(chunks_of(gemm_arguments(op)) * list.count, max(list.count, BLOCKS_PER_SM * queue->multiprocessors));
    return launch(KERNEL_FOR_EPILOGUE(op, expand_few), blocks, EXPAND_THREADS, shrunk_tile::bytes(op, shrunk), queue,
                  gemm_arguments(op), bare, list, shrunk);
}
