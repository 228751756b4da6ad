#include "lib/model/shard.h"

#include "lib/base/mem.h"

/* MLP and vocabulary cuts fall on multiples of this, which every kernel's tile divides. */
enum { CUT_ROWS = 64 };

/* As even as can be; the first ranks take the remainder. */
static range split(int32_t total, int32_t world_size, int32_t rank) {
    int32_t each = total / world_size, extra = total % world_size;
    return (range){rank * each + MIN_OF(rank, extra), each + (rank < extra)};
}

static range clip(int32_t first, int32_t count, int32_t total) {
    first = MIN_OF(first, total);
    return (range){first, MIN_OF(count, total - first)};
}

/* The count that makes the slowest stage as fast as can be, a matrix costing what it weighs. */
static int32_t layers_of_last_stage(const model_config *config, int32_t stages) {
    int64_t layer_rows = 2LL * (config->q_heads + config->kv_heads) * config->head_dim + 3LL * config->mlp_size;
    int64_t least_rows = INT64_MAX;
    int32_t best = 1;
    for (int32_t count = 1; count <= config->layers - (stages - 1); count++) {
        int64_t others = DIVIDE_UP(config->layers - count, stages - 1) * layer_rows;
        int64_t slowest = MAX_OF(others, count * layer_rows + config->vocab_size);
        if (slowest <= least_rows) {
            least_rows = slowest;
            best = count;
        }
    }
    return best;
}

static range layers_of_stage(const model_config *config, int32_t stages, int32_t stage) {
    int32_t earlier = stages == 1 ? 0 : config->layers - layers_of_last_stage(config, stages);
    if (stages == 1 || stage == stages - 1) {
        return (range){earlier, config->layers - earlier};
    }
    /* From the far end, so that the first stage, which also holds the embedding, takes none of the remainder. */
    range mirrored = split(earlier, stages - 1, stages - 2 - stage);
    return (range){earlier - mirrored.first - mirrored.count, mirrored.count};
}

status shard_make(shard *out, const model_config *config, shard_grid grid, int32_t rank) {
    int32_t world_size = grid.stage_ranks, stage = rank / world_size;
    rank %= world_size;
    if (grid.stages > config->layers) {
        return status_fail(STATUS_INVALID,
                           "world.pipeline_parallel is %d, but the model has only %d layer%s to share out", grid.stages,
                           config->layers, config->layers == 1 ? "" : "s");
    }
    if (world_size > config->q_heads) {
        return status_fail(STATUS_INVALID,
                           "world.tensor_parallel is %d, but the model has only %d query heads to share out",
                           world_size, config->q_heads);
    }
    int32_t group = config->q_heads / config->kv_heads;
    range q_heads = split(config->q_heads, world_size, rank);
    int32_t first_kv_head = q_heads.first / group;
    int32_t kv_heads = DIVIDE_UP(q_heads.first + q_heads.count, group) - first_kv_head;
    range mlp_cuts = split(DIVIDE_UP(config->mlp_size, CUT_ROWS), world_size, rank);
    int32_t vocab_width = ROUND_UP(DIVIDE_UP(config->vocab_size, world_size), CUT_ROWS);
    *out = (shard){
        .q_heads = q_heads,
        .kv_heads = {first_kv_head, kv_heads},
        .mlp_rows = clip(mlp_cuts.first * CUT_ROWS, mlp_cuts.count * CUT_ROWS, config->mlp_size),
        .vocab_rows = clip(rank * vocab_width, vocab_width, config->vocab_size),
        .layers = layers_of_stage(config, grid.stages, stage),
        .embeds = stage == 0,
        .samples = stage == grid.stages - 1,
        .mlp_width = MAX_OF(mlp_cuts.count, 1) * CUT_ROWS,
        .vocab_width = vocab_width,
        .heads = {q_heads.count, kv_heads, config->head_dim, group, q_heads.first % group},
    };
    return STATUS_OK;
}

static shard_span span_of_heads(range heads, int32_t head_dim) {
    return (shard_span){{heads.first * head_dim, heads.count * head_dim}, heads.count * head_dim};
}

shard_span shard_span_of(const shard *self, tensor_role matrix_role) {
    switch (matrix_role) {
    case TENSOR_Q:
    case TENSOR_O:
        return span_of_heads(self->q_heads, self->heads.head_dim);
    case TENSOR_K:
    case TENSOR_V:
        return span_of_heads(self->kv_heads, self->heads.head_dim);
    case TENSOR_GATE:
    case TENSOR_UP:
    case TENSOR_DOWN:
        return (shard_span){self->mlp_rows, self->mlp_width};
    default:
        return (shard_span){self->vocab_rows, self->vocab_width};
    }
}
