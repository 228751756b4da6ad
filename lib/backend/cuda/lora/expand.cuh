/* The second half of the adapters' terms: add b times the shrunk input to a bare GEMM, and then do what the
 * GEMM's epilogue would have. This is what the kernels for few and for many rows share. */
#pragma once

#include "lib/backend/cuda/lora/adapters.cuh"

#define KERNEL_FOR_EPILOGUE(op, kernel)                                                                                \
    ((op)->epilogue == GEMM_STORE   ? kernel<GEMM_STORE>                                                               \
     : (op)->epilogue == GEMM_ADD   ? kernel<GEMM_ADD>                                                                 \
     : (op)->epilogue == GEMM_GATED ? kernel<GEMM_GATED>                                                               \
                                    : kernel<GEMM_LOGITS>)

constexpr int EXPAND_THREADS = 256;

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
                float4 term = *(const float4 *)(shrunk_row(shrunk, split, row, part) + rank);
                sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
            }
            *at(part, place, rank) = {pack_pair(sum.x, sum.y), pack_pair(sum.z, sum.w)};
        }
        __syncthreads();
    }
};
