/* Expands adapters for a step of decodes, where a tile has few rows and the wait for b is all the cost. A thread has
 * two weight rows and next to no registers, so that all of b is asked for at once. */
#include <type_traits>

#include "lib/backend/cuda/adapter_expand.cuh"

namespace {

constexpr int PLACES = 2; /* of a tile, at once */

/* One weight row. */
struct expansion {
    const uint4 *b;
    int row, part, vectors;
    float gain, bias;

    __device__ expansion(const project_op &op, int adapter, int weight_row) : row(min(weight_row, op.weight.rows - 1)) {
        adapted_part from(op.adapters, adapter, part_of_row(op.adapters, row));
        b = (const uint4 *)from.b_row(row);
        part = from.part;
        vectors = from.module.rank / VECTOR;
        for (int at = 0; at < vectors; at += 2) {
            prefetch_to_l2(b + at);
        }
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

template <project_epilogue EPILOGUE>
__device__ void expand_places(const project_op &op, const void *product, const expansion (&mine)[2],
                              const shrunk_tile &shrunk, const adapter_tile &tile, int first_place, int second_row) {
    using stored = std::conditional_t<EPILOGUE == PROJECT_LOGITS, float, bf16>;
    stored bare[2][PLACES], residual[2][PLACES];
    float y[2][PLACES] = {};
    int rows[PLACES];
#pragma unroll
    for (int i = 0; i < 2 * PLACES; i++) {
        int p = i % PLACES;
        rows[p] = tile.rows[first_place + p];
        size_t index = (size_t)max(rows[p], 0) * op.weight.rows + mine[i / PLACES].row;
        bare[i / PLACES][p] = ((const stored *)product)[index];
        residual[i / PLACES][p] = EPILOGUE == PROJECT_ADD ? ((const stored *)op.out)[index] : stored(0.f);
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
            return (y[i][p] + (float)bare[i][p]) * mine[i].gain + mine[i].bias + (float)residual[i][p];
        };
        stored *out = (stored *)op.out + (size_t)rows[p] * output_width(op);
        out[mine[0].row] = EPILOGUE == PROJECT_GATED ? silu_gate(result(0), result(1)) : result(0);
        if (EPILOGUE != PROJECT_GATED && second_row < op.weight.rows) {
            out[second_row] = result(1);
        }
    }
}

/* The grid is [columns, tiles]. */
template <project_epilogue EPILOGUE>
__global__ void __launch_bounds__(EXPAND_THREADS, 4)
    expand_few(project_op op, const void *product, adapter_tiles list, shrunk_rows shrunk) {
    constexpr bool GATED = EPILOGUE == PROJECT_GATED;
    shrunk_tile shared(shrunk);
    let_next_kernel_start();
    int first_row = blockIdx.x * EXPAND_THREADS * (GATED ? 1 : 2) + threadIdx.x;
    int second_row = first_row + (GATED ? output_width(op) : EXPAND_THREADS);
    const adapter_tile &tile = list.tiles[blockIdx.y];
    int adapter = tile.adapter;
    if (tile.rows[0] < 0) {
        return;
    }
    expansion mine[2] = {{op, adapter, first_row}, {op, adapter, second_row}};
    shared.wait_and_fill(op.adapters, tile, shrunk);
    if (first_row >= output_width(op) || (product == op.out && !op.bias && !mine[0].vectors && !mine[1].vectors)) {
        return;
    }
#pragma unroll 1
    for (int place = 0; place < ADAPTER_TILE_ROWS && tile.rows[place] >= 0; place += PLACES) {
        expand_places<EPILOGUE>(op, product, mine, shared, tile, place, second_row);
    }
}

} // namespace

cudaError_t launch_expand_few(const project_op *op, const void *product, adapter_tiles list, shrunk_rows shrunk,
                              kernel_queue *queue) {
    return launch(KERNEL_FOR_EPILOGUE(op, expand_few), dim3(divide_up(op->weight.rows, 2 * EXPAND_THREADS), list.count),
                  EXPAND_THREADS, shrunk_tile::bytes(op, shrunk), queue, *op, product, list, shrunk);
}
