/* What the two kernels of the expanded form share. Both run flash attention over the keys and values that a GEMM has
 * left in the scratch, with a thread block for each tile of rows and head, in which eight warps take 16 rows each. A
 * key is a head's own PLAIN elements, and then the rotated ones that all heads share. */
#pragma once

#include "lib/backend/cuda/attention/flash.cuh"
#include "lib/backend/cuda/latent/rows.cuh"

constexpr int ROW_THREADS = PREFILL_TILE_ROWS / 16 * WARP;

/* Calls launch_sizes with a head's plain and value sizes as constants. */
template <typename Launch> cudaError_t launch_for_sizes(const latent_call *call, Launch launch_sizes) {
    auto with_plain = [&](auto plain) {
        return call->value_dim == 128 ? launch_sizes(plain, std::integral_constant<int, 128>())
                                      : launch_sizes(plain, std::integral_constant<int, 256>());
    };
    return call->plain_dim == 128 ? with_plain(std::integral_constant<int, 128>())
                                  : with_plain(std::integral_constant<int, 192>());
}

/* What one thread block does. Heads share no keys here, so the blocks that run together keep to a few heads, whose keys
 * then stay in the L2 cache. Among those, later tiles see more keys, and go first. */
struct expanded_work {
    static constexpr int HEADS_TOGETHER = 4;
    prefill_tile tile;
    int head;
    int first_position, end; /* of the keys that it attends to in this pass */
    int first_key;           /* where those start in the scratch */
    int carried;             /* its place among the sums that are carried between passes */

    __device__ expanded_work(const latent_call &call, const latent_pass &pass) {
        int first_head = blockIdx.x / (HEADS_TOGETHER * pass.tiles) * HEADS_TOGETHER;
        int heads = min(call.heads - first_head, HEADS_TOGETHER), within = blockIdx.x - first_head * pass.tiles;
        int index = pass.tiles - 1 - within / heads;
        const latent_piece *piece = pass.pieces;
        for (; index >= piece->tiles; piece++) {
            index -= piece->tiles;
        }
        tile = call.tiles[piece->first_tile + index];
        head = first_head + within % heads;
        first_position = piece->first_position;
        end = min(piece->end_position, tile.position + tile.rows);
        first_key = piece->first_key;
        carried = (piece->first_carried + index) * call.heads + head;
    }
};

/* It holds the queries, and at the end the results on their way out. */
template <int PLAIN, int VALUE_DIM>
using query_tile = swizzled<PREFILL_TILE_ROWS, (PLAIN + ROPE > VALUE_DIM ? PLAIN + ROPE : VALUE_DIM)>;

/* How a warp's rows start and end. It touches only its own rows of the query tile. */
template <int PLAIN, int VALUE_DIM, int KEYS> struct expanded_rows : warp_rows<VALUE_DIM, 1, KEYS> {
    static constexpr int TILES = VALUE_DIM / 8;

    __device__ explicit expanded_rows(int warp) : warp_rows<VALUE_DIM, 1, KEYS>(warp) {}

    /* Starts to copy the plain parts, and rotates the others. Rows past the tile's last repeat that one. */
    __device__ void fetch_queries(query_tile<PLAIN, VALUE_DIM> &to, const latent_call &call,
                                  const expanded_work &work) const {
        auto query = [&](int row) {
            return query_of(call, work.tile.first_row + min(row, work.tile.rows - 1), work.head);
        };
        float2 pairs[16];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            int row = this->first_row + i;
            if (this->lane < PLAIN / VECTOR) {
                copy_async(to.at(row, this->lane), query(row) + this->lane * VECTOR, true);
            }
            pairs[i] = pair_turn::load(call, query(row) + PLAIN);
        }
#pragma unroll
        for (int i = 0; i < 16; i++) {
            int row = this->first_row + i;
            float2 turned = pair_turn(call, work.tile.position + row, work.tile.short_rope).apply(pairs[i]);
#pragma unroll
            for (int which = 0; which < 2; which++) {
                int element = PLAIN + pair_turn::element(call, which);
                ((bf16 *)to.at(row, element / VECTOR))[element % VECTOR] = which ? turned.y : turned.x;
            }
        }
    }

    /* The thread's registers lie there as they are, ROW_THREADS vectors apart. */
    __device__ float4 *carried_of(float *carried, const expanded_work &work) const {
        return (float4 *)(carried + (size_t)work.carried * latent_carried_floats(VALUE_DIM)) +
               this->first_row / 16 * WARP + this->lane;
    }

    /* Takes up where the pass before left off, if there was one. */
    __device__ void resume(float *carried, const expanded_work &work) {
        if (work.first_position == 0) {
            return;
        }
        const float4 *from = carried_of(carried, work);
#pragma unroll
        for (int n = 0; n < TILES; n++) {
            float4 v = __ldcg(from + n * ROW_THREADS);
            float(&sums)[4] = this->sums[0][n];
            sums[0] = v.x, sums[1] = v.y, sums[2] = v.z, sums[3] = v.w;
        }
        float4 v = __ldcg(from + TILES * ROW_THREADS);
        this->maxima[0] = v.x, this->maxima[1] = v.y, this->totals[0] = v.z, this->totals[1] = v.w;
    }

    __device__ void suspend(float *carried, const expanded_work &work) const {
        float4 *to = carried_of(carried, work);
#pragma unroll
        for (int n = 0; n < TILES; n++) {
            const float(&sums)[4] = this->sums[0][n];
            to[n * ROW_THREADS] = {sums[0], sums[1], sums[2], sums[3]};
        }
        to[TILES * ROW_THREADS] = {this->maxima[0], this->maxima[1], this->totals[0], this->totals[1]};
    }

    /* The results pass through the query tile, so that global stores are whole vectors. */
    __device__ void finish(query_tile<PLAIN, VALUE_DIM> &through, float *carried, const latent_call &call,
                           const expanded_work &work) const {
        if (work.end < work.tile.position + work.tile.rows) {
            suspend(carried, work);
            return;
        }
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float scale = 1 / lanes_sum<QUAD>(this->totals[r]);
#pragma unroll
            for (int n = 0; n < TILES; n++) {
                const float *pair = &this->sums[0][n][2 * r];
                ((unsigned *)through.at(this->row_of(r), n))[this->lane % QUAD] =
                    pack_pair(pair[0] * scale, pair[1] * scale);
            }
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 16 * TILES / WARP; i++) {
            int row = this->first_row + (i * WARP + this->lane) / TILES, vector = this->lane % TILES;
            if (row < work.tile.rows) {
                ((uint4 *)result_of(call, work.tile.first_row + row, work.head))[vector] = *through.at(row, vector);
            }
        }
    }

    /* Turns the scores of the keys from `position` on into weights. */
    __device__ void weigh(const latent_call &call, const expanded_work &work, int position) {
        this->mask(attend_op{}, work.tile.position, position);
        this->soften(call.score_scale * LOG2_E);
    }
};
