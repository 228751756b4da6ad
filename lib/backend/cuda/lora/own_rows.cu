/* An adapter's own rows of the embedding and the head. Both kernels overwrite what the base's operation has left, and
 * run only in a step in which some sequence has its own vocabulary.
 *
 * The logits are a GEMM that feeds the tensor cores straight from memory, as in shrink.cu. A block has one tile of
 * outputs that share an adapter, and each of its warps 16 of that adapter's rows:
 *
 *   sums[16 own rows, 2 groups of 8 outputs] = values[16, columns] normed[columns, 16]
 *
 * Blocks with the same rows are neighbours in the grid, so the L2 cache serves all of an adapter's tiles but one. */
#include "lib/backend/cuda/lora/adapters.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int WARP_ROWS = 16; /* the m of an mma */
constexpr int BLOCK_ROWS = THREADS / WARP * WARP_ROWS;

/* An adapter without a vocabulary of its own has no rows and no end. */
struct own_rows {
    int count = 0, end = INT_MAX;
    const int *tokens = nullptr;
    const uint4 *values = nullptr;
    const float *biases = nullptr;

    __device__ own_rows(const adapter_site &site, int adapter) {
        const char *resident = (const char *)site.pool + (size_t)adapter * ADAPTER_UNIT_BYTES;
        auto at = [&](uint32_t unit) { return resident + (size_t)unit * ADAPTER_UNIT_BYTES; };
        uint32_t unit = adapter == ADAPTER_NONE ? 0 : ((const adapter_module *)resident)[site.first_module].own_rows;
        if (unit) {
            adapter_own_rows rows = *(const adapter_own_rows *)at(unit);
            count = rows.count;
            end = rows.end;
            tokens = (const int *)at(rows.tokens);
            values = (const uint4 *)at(rows.values);
            biases = (const float *)at(rows.biases);
        }
    }

    /* The token's place among the rows, or -1. */
    __device__ int find(int token) const {
        int low = 0, high = count;
        while (low < high) {
            int middle = (low + high) / 2;
            if (tokens[middle] < token) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        return low < count && tokens[low] == token ? low : -1;
    }
};

/* A block has one row of the batch. It rounds where attention/embed.cu does. */
__global__ void own_embeddings(embed_op op, const device_row *rows) {
    let_next_kernel_start();
    wait_for_inputs();
    device_row row = rows[blockIdx.x];
    own_rows own(op.adapters, row.adapter);
    int place = own.find((row.token == BATCH_LAST_SAMPLE ? op.last_tokens[row.slot] : row.token) - op.first_token);
    size_t vectors = op.table.columns / VECTOR;
    for (size_t i = threadIdx.x; place >= 0 && i < vectors; i += THREADS) {
        uint4 x = own.values[place * vectors + i];
        if (op.scale) {
            x = pack_vector([&](int e) { return element_of(x, e) * op.scale; });
        }
        if (op.position_table) {
            uint4 learned = ((const uint4 *)op.position_table)[row.position * vectors + i];
            x = pack_vector([&](int e) { return element_of(x, e) + element_of(learned, e); });
        }
        ((uint4 *)op.out)[blockIdx.x * vectors + i] = x;
    }
}

/* The grid is [tiles, runs of BLOCK_ROWS]. A block computes that run of the own rows, and bans that run of the rank's
 * tokens as far as the adapter lacks them. No own row is of such a token, so no logit is written twice. */
__global__ void __launch_bounds__(THREADS)
    own_logits(gemm_arguments op, const uint4 *normed, const adapter_tile *tiles, float scale, float cap) {
    let_next_kernel_start();
    wait_for_inputs();
    const adapter_tile &tile = tiles[blockIdx.x];
    own_rows own(op.adapters, tile.adapter);
    auto logits_of = [&](int place) { return (float *)op.out + (size_t)tile.rows[place] * op.weight.rows; };
    int token = blockIdx.y * BLOCK_ROWS + threadIdx.x;
    bool bans = threadIdx.x < BLOCK_ROWS && token >= own.end && token < op.weight.rows;
    for (int place = 0; bans && place < ADAPTER_TILE_ROWS && tile.rows[place] >= 0; place++) {
        logits_of(place)[token] = ADAPTER_ABSENT_LOGIT;
    }

    int first = blockIdx.y * BLOCK_ROWS + threadIdx.x / WARP * WARP_ROWS;
    if (first >= own.count) {
        return;
    }
    int vectors = op.weight.columns / VECTOR, quad = threadIdx.x % WARP / QUAD, in_quad = threadIdx.x % QUAD;
    const uint4 *top = own.values + (size_t)min(first + quad, own.count - 1) * vectors;
    const uint4 *bottom = own.values + (size_t)min(first + TILE_GROUP + quad, own.count - 1) * vectors;
    int outputs[2] = {tile.rows[quad], tile.rows[TILE_GROUP + quad]};
    float sums[2][4] = {};
#pragma unroll 4
    for (int base = 0; base < vectors; base += QUAD) {
        int at = base + in_quad;
        uint4 from_top = at < vectors ? top[at] : uint4{}, from_bottom = at < vectors ? bottom[at] : uint4{};
#pragma unroll
        for (int g = 0; g < 2; g++) {
            uint4 x = at < vectors && outputs[g] >= 0 ? normed[(size_t)outputs[g] * vectors + at] : uint4{};
            mma_vectors(sums[g], from_top, from_bottom, x);
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int place = i / 4 * TILE_GROUP + 2 * in_quad + i % 2, row = first + quad + i / 2 % 2 * TILE_GROUP;
        if (tile.rows[place] >= 0 && row < own.count) {
            float y = (sums[i / 4][i % 4] + own.biases[row]) * scale;
            logits_of(place)[own.tokens[row]] = cap ? cap * tanhf(y / cap) : y;
        }
    }
}

} // namespace

cudaError_t launch_own_embeddings(const embed_op *op, const device_batch *step, kernel_queue *queue) {
    return launch(own_embeddings, step->row_count, THREADS, 0, queue, *op, step->rows);
}

cudaError_t launch_own_logits(const gemm_op *op, adapter_tiles list, kernel_queue *queue) {
    return launch(own_logits, dim3(list.count, divide_up(op->weight.rows, BLOCK_ROWS)), THREADS, 0, queue,
                  gemm_arguments(op), (const uint4 *)op->normed.values, list.tiles,
                  op->logit_scale ? op->logit_scale : 1, op->logit_cap);
}
