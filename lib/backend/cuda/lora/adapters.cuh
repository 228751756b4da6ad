/* How kernels find a row's adapter. No step writes the pool, so all of it may be read before wait_for_inputs(). */
#pragma once

#include "lib/backend/cuda/gemm/arguments.cuh"

constexpr int TILE_GROUP = ADAPTER_TILE_ROWS / 2; /* a lane has the tile's rows quad and quad + TILE_GROUP */
constexpr int MMA_RANKS = 16;
constexpr int MAX_TILES_AT_ONCE = 256; /* blocks take further tiles in turn, and stop at the first of padding */

/* One part of a weight, as one adapter changes it. */
struct adapted_part {
    const char *resident;
    adapter_module module = {};
    int part, first_row;

    __device__ adapted_part(const adapter_site &site, int adapter, int part_index)
        : resident((const char *)site.pool + (size_t)adapter * ADAPTER_UNIT_BYTES), part(part_index),
          first_row(part == 0   ? 0
                    : part == 1 ? site.part_ends[0]
                    : part == 2 ? site.part_ends[1]
                                : site.part_ends[2]) {
        if (adapter != ADAPTER_NONE) {
            load((const adapter_module *)resident + site.first_module + part);
        }
    }

    __device__ void load(const adapter_module *from) {
        uint4 head = *(const uint4 *)from;
        module = {(int)head.x, __uint_as_float(head.y), head.z, head.w, from->gains, from->experts, 0, 0};
    }

    /* Goes on from a matrix of experts to one of those that the rank holds. */
    __device__ void enter_expert(int held_expert) {
        if (module.experts) {
            load((const adapter_module *)(resident + (size_t)module.experts * ADAPTER_UNIT_BYTES) + held_expert);
        }
    }

    __device__ const bf16 *a() const {
        return (const bf16 *)(resident + (size_t)module.a * ADAPTER_UNIT_BYTES);
    }

    __device__ const bf16 *b_row(int weight_row) const {
        return (const bf16 *)(resident + (size_t)module.b * ADAPTER_UNIT_BYTES) +
               (size_t)(weight_row - first_row) * module.rank;
    }

    /* NULL without DoRA. */
    __device__ const float *gains_from(int weight_row) const {
        const char *gains = resident + (size_t)module.gains * ADAPTER_UNIT_BYTES;
        return module.gains ? (const float *)gains + (weight_row - first_row) : nullptr;
    }

    __device__ float gain(int weight_row) const {
        return module.gains ? *gains_from(weight_row) : 1;
    }
};

__device__ inline int part_of_row(const adapter_site &site, int weight_row) {
    static_assert(ADAPTER_MAX_PARTS == 4);
    return (site.parts > 1 && weight_row >= site.part_ends[0]) + (site.parts > 2 && weight_row >= site.part_ends[1]) +
           (site.parts > 3 && weight_row >= site.part_ends[2]);
}

/* One split's term of scale * a x. */
__device__ inline float *shrunk_row(const shrunk_rows &shrunk, int split, int row, int part) {
    return shrunk.values + ((size_t)(row * ADAPTER_MAX_PARTS + part) * shrunk.splits + split) * shrunk.max_rank;
}
