/* Expands adapters for many rows, on the tensor cores. A block takes one tile of rows, and each of its warps a few
 * strips of columns. */
#include "lib/backend/cuda/lora/expand.cuh"

namespace {

constexpr int EXPAND_THREADS = 256;
constexpr int WARPS = EXPAND_THREADS / WARP;
constexpr int MAX_STRIPS = 4, BLOCKS_ACROSS = 8;

/* A tile's shrunk input in shared memory: [parts, ADAPTER_TILE_ROWS, max_rank], padded against bank conflicts. */
struct shrunk_tile {
    bf16 *values;
    int stride;

    __host__ __device__ static int stride_for(const shrunk_rows &shrunk) {
        return divide_up(shrunk.max_rank, LINE) * LINE + MMA_RANKS;
    }

    static size_t bytes(const gemm_op *op, const shrunk_rows &shrunk) {
        return sizeof(bf16) * op->adapters.parts * ADAPTER_TILE_ROWS * stride_for(shrunk);
    }

    __device__ explicit shrunk_tile(const shrunk_rows &shrunk) : stride(stride_for(shrunk)) {
        extern __shared__ uint4 dynamic_shared[];
        values = (bf16 *)dynamic_shared;
    }

    __device__ uint2 *at(int part, int place, int rank) const {
        return (uint2 *)(values + (part * ADAPTER_TILE_ROWS + place) * stride + rank);
    }

    /* A quad sums the splits of one row of one part. */
    __device__ void wait_and_fill(const adapter_site &site, const adapter_tile &tile, const shrunk_rows &shrunk) const {
        static_assert(ADAPTER_MAX_PARTS * ADAPTER_TILE_ROWS * QUAD <= EXPAND_THREADS);
        int part = threadIdx.x / QUAD / ADAPTER_TILE_ROWS, place = threadIdx.x / QUAD % ADAPTER_TILE_ROWS;
        int row = tile.rows[place],
            ranks = adapted_part(site, part < site.parts ? tile.adapter : ADAPTER_NONE, part).module.rank;
        wait_for_inputs();
        __syncthreads(); /* the last tile has been read */
        for (int rank = threadIdx.x % QUAD * 4; rank < ranks; rank += MMA_RANKS) {
            float4 sum = {};
#pragma unroll 4
            for (int split = 0; row >= 0 && split < shrunk.splits; split++) {
                add_shrunk(sum, shrunk, split, row, part, rank);
            }
            *at(part, place, rank) = pack_ranks(sum);
        }
        __syncthreads();
    }
};

/* A lane's share of a strip: VECTOR adjacent columns of two rows. */
template <bool FLOATS> struct strip {
    adapted_part part;
    int first_row, end_row, mine;
    stored_vector<FLOATS> bare[2];
    uint2 b[STRIP_MMAS];
    float y[2][VECTOR] = {};

    __device__ strip(const gemm_arguments &op, int adapter, int first, int end)
        : part(op.adapters, adapter, part_of_row(op.adapters, first)), first_row(first), end_row(end),
          mine(first + threadIdx.x % QUAD * VECTOR) {}

    __device__ void prefetch() const {
        for (int at = threadIdx.x % WARP * LINE; at < min(STRIP, end_row - first_row) * part.module.rank;
             at += WARP * LINE) {
            prefetch_to_l2(part.b_row(first_row) + at);
        }
    }

    __device__ void load_bare(const gemm_arguments &op, const void *from, const int (&rows)[2]) {
#pragma unroll
        for (int g = 0; g < 2; g++) {
            if (rows[g] >= 0 && mine < end_row) {
                bare[g].load(from, (size_t)rows[g] * op.weight.rows + mine);
            }
        }
    }

    __device__ void load_b(int rank) {
#pragma unroll
        for (int j = 0; j < STRIP_MMAS; j++) {
            int row = first_row + strip_row_for_mma(j);
            b[j] = rank < part.module.rank && row < end_row ? *(const uint2 *)(part.b_row(row) + rank) : uint2{};
        }
    }

    __device__ void add_term(const shrunk_tile &shrunk, int rank) {
        int quad = threadIdx.x % WARP / QUAD;
        uint2 top = rank < part.module.rank ? *shrunk.at(part.part, quad, rank) : uint2{};
        uint2 bottom = rank < part.module.rank ? *shrunk.at(part.part, quad + TILE_GROUP, rank) : uint2{};
#pragma unroll
        for (int j = 0; j < STRIP_MMAS; j++) {
            float c[4] = {y[0][2 * j], y[0][2 * j + 1], y[1][2 * j], y[1][2 * j + 1]};
            mma(c, {top.x, bottom.x, top.y, bottom.y}, b[j].x, b[j].y);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                y[i / 2][2 * j + i % 2] = c[i];
            }
        }
    }

    /* gains * (bare + term) + bias */
    __device__ void finish(const gemm_arguments &op) {
        stored_vector<false> bias;
        if (op.bias) {
            bias.load(op.bias, mine);
        }
#pragma unroll
        for (int e = 0; e < VECTOR; e++) {
            float gain = part.gain(mine + e);
            y[0][e] = (y[0][e] + bare[0][e]) * gain + bias[e];
            y[1][e] = (y[1][e] + bare[1][e]) * gain + bias[e];
        }
    }
};

template <gemm_epilogue EPILOGUE>
__device__ void expand_strip(const gemm_arguments &op, const void *bare, const shrunk_tile &shrunk, int adapter,
                             const int (&rows)[2], int first_row, int width) {
    constexpr bool GATED = EPILOGUE == GEMM_GATED, FLOATS = EPILOGUE == GEMM_LOGITS;
    strip<FLOATS> own(op, adapter, first_row, width),
        up(op, GATED ? adapter : ADAPTER_NONE, width + first_row, 2 * width);
    if (bare == op.out && !own.part.module.rank && !op.bias) {
        return;
    }
    stored_vector<false> residual[2];
    own.load_bare(op, bare, rows);
    if (GATED) {
        up.load_bare(op, bare, rows);
    }
#pragma unroll
    for (int g = 0; g < 2; g++) {
        if (EPILOGUE == GEMM_ADD && rows[g] >= 0 && own.mine < width) {
            residual[g].load(op.out, (size_t)rows[g] * width + own.mine);
        }
    }
#pragma unroll 1
    for (int first = 0; first < max(own.part.module.rank, up.part.module.rank); first += MMA_RANKS) {
        int rank = first + threadIdx.x % QUAD * 4;
        own.load_b(rank);
        if (GATED) {
            up.load_b(rank);
            up.add_term(shrunk, rank);
        }
        own.add_term(shrunk, rank);
    }
    if (own.mine >= width) {
        return;
    }
    own.finish(op);
    if (GATED) {
        up.finish(op);
    }
#pragma unroll
    for (int g = 0; g < 2; g++) {
        const float(&y)[VECTOR] = own.y[g];
        size_t index = (size_t)rows[g] * width + own.mine;
        if (rows[g] >= 0) {
            store_vector<FLOATS>(op.out, index, [&](int e) {
                return GATED ? silu_gate(y[e], up.y[g][e]) : FLOATS ? y[e] : y[e] + residual[g][e];
            });
        }
    }
}

/* The grid is [columns, tiles]. */
template <gemm_epilogue EPILOGUE>
__global__ void __launch_bounds__(WARPS *WARP, EPILOGUE == GEMM_GATED ? 2 : 3)
    expand(gemm_arguments op, const void *bare, adapter_tiles list, shrunk_rows shrunk, int strips) {
    shrunk_tile shared(shrunk);
    let_next_kernel_start();
    int width = op.out_width, quad = threadIdx.x % WARP / QUAD;
    int first_row = (blockIdx.x * strips * WARPS + threadIdx.x / WARP) * STRIP;
    int end_row = min(first_row + strips * WARPS * STRIP, width);
    for (int t = blockIdx.y; t < list.count; t += gridDim.y) {
        const adapter_tile &tile = list.tiles[t];
        int rows[2] = {tile.rows[quad], tile.rows[TILE_GROUP + quad]};
        int adapter = tile.adapter;
        if (tile.rows[0] < 0) {
            break;
        }
        for (int row = first_row; row < end_row; row += WARPS * STRIP) {
            strip<false>(op, adapter, row, width).prefetch();
            strip<false>(op, EPILOGUE == GEMM_GATED ? adapter : ADAPTER_NONE, width + row, 2 * width).prefetch();
        }
        shared.wait_and_fill(op.adapters, tile, shrunk);
#pragma unroll 1
        for (int row = first_row; row < end_row; row += WARPS * STRIP) {
            expand_strip<EPILOGUE>(op, bare, shared, adapter, rows, row, width);
        }
    }
}

} // namespace

cudaError_t launch_expand_many(const gemm_op *op, const void *bare, adapter_tiles list, shrunk_rows shrunk,
                               kernel_queue *queue) {
    int strips = min(divide_up(gemm_out_width(op), BLOCKS_ACROSS * WARPS * STRIP), MAX_STRIPS);
    return launch(KERNEL_FOR_EPILOGUE(op, expand),
                  dim3(divide_up(gemm_out_width(op), strips * WARPS * STRIP), min(list.count, MAX_TILES_AT_ONCE)),
                  EXPAND_THREADS, shrunk_tile::bytes(op, shrunk), queue, gemm_arguments(op), bare, list, shrunk,
                  strips);
}
