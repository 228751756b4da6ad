#include "lib/arch/shard.h"

#include <string.h>

/* CUT_TILES and CUT_VOCABULARY fall on multiples of this, which every kernel's tile divides. */
enum { TILE_SIZE = 64 };

/* As even as can be; the first ranks take the remainder. */
static range split(int32_t total, int32_t parts, int32_t part) {
    int32_t each = total / parts, extra = total % parts;
    return (range){part * each + MIN_OF(part, extra), each + (part < extra)};
}

static range clip(int32_t first, int32_t count, int32_t total) {
    first = MIN_OF(first, total);
    return (range){first, MIN_OF(count, total - first)};
}

/* The count that makes the slowest stage as fast as can be. A matrix costs what it weighs, and each layer is taken to
 * weigh the same. */
static int32_t layers_of_last_stage(const architecture *model, int32_t stages) {
    int32_t layers = model->spec.layer_count, best = 1;
    int64_t layer_cost = architecture_layer_weights(model) / layers, least_cost = INT64_MAX;
    int64_t head_cost = (int64_t)model->spec.vocab_size * model->spec.hidden_size;
    for (int32_t count = 1; count <= layers - (stages - 1); count++) {
        int64_t slowest = MAX_OF(DIVIDE_UP(layers - count, stages - 1) * layer_cost, count * layer_cost + head_cost);
        if (slowest <= least_cost) {
            least_cost = slowest;
            best = count;
        }
    }
    return best;
}

static range layers_of_stage(const architecture *model, int32_t stages, int32_t stage) {
    int32_t layers = model->spec.layer_count;
    int32_t earlier = stages == 1 ? 0 : layers - layers_of_last_stage(model, stages);
    if (stages == 1 || stage == stages - 1) {
        return (range){earlier, layers - earlier};
    }
    /* From the far end, so that the first stage, which also holds the embedding, takes none of the remainder. */
    range mirrored = split(earlier, stages - 1, stages - 2 - stage);
    return (range){earlier - mirrored.first - mirrored.count, mirrored.count};
}

static int32_t cut_size(const tensor_spec *tensor) {
    return tensor->cut.of_columns ? tensor->columns.size : tensor->rows.size;
}

static int32_t query_heads(const tensor_cut *cut, int32_t size) {
    return size / cut->head_dim * cut->group;
}

status shard_make(shard *out, const architecture *model, shard_grid grid, int32_t rank) {
    int32_t layers = model->spec.layer_count, stage = rank / grid.tp_size;
    if (grid.stages > layers) {
        return status_fail(STATUS_INVALID,
                           "world.pipeline_parallel is %d, but the model has only %d layer%s to share out", grid.stages,
                           layers, layers == 1 ? "" : "s");
    }
    TENSORS_EACH (tensor, model) {
        if (tensor->cut.rule == CUT_HEADS && grid.tp_size > query_heads(&tensor->cut, cut_size(tensor))) {
            return status_fail(STATUS_INVALID,
                               "world.tensor_parallel is %d, but the model has only %d query heads to share out",
                               grid.tp_size, query_heads(&tensor->cut, cut_size(tensor)));
        }
    }
    *out = (shard){.tp_rank = rank % grid.tp_size,
                   .tp_size = grid.tp_size,
                   .stages = grid.stages,
                   .layers = layers_of_stage(model, grid.stages, stage),
                   .embeds = stage == 0,
                   .samples = stage == grid.stages - 1};
    return STATUS_OK;
}

bool shard_holds_block(const shard *self, int32_t block) {
    if (block < BLOCK_INDEX_LAYERS) {
        return block == BLOCK_INDEX_EMBEDDING ? self->embeds : self->samples;
    }
    int32_t layer = spec_layer_of(block) - self->layers.first;
    return layer >= 0 && layer < self->layers.count;
}

bool shard_holds(const shard *self, const tensor_spec *tensor) {
    return shard_holds_block(self, tensor->block) && (tensor->cut.rule != CUT_FIRST_RANK || self->tp_rank == 0);
}

static shard_span whole(int32_t size) {
    return (shard_span){{0, size}, size};
}

/* The query heads are split, and a rank holds each head that serves one of its own. */
static shard_span cut_heads(const shard *self, const tensor_cut *cut, int32_t size) {
    range queries = split(query_heads(cut, size), self->tp_size, self->tp_rank);
    int32_t first = queries.first / cut->group;
    int32_t count = DIVIDE_UP(queries.first + queries.count, cut->group) - first;
    return (shard_span){{first * cut->head_dim, count * cut->head_dim}, count * cut->head_dim};
}

shard_span shard_cut(const shard *self, const tensor_cut *cut, int32_t size) {
    switch (cut->rule) {
    case CUT_HEADS:
        return cut_heads(self, cut, size);
    case CUT_TILES: {
        range tiles = split(DIVIDE_UP(size, TILE_SIZE), self->tp_size, self->tp_rank);
        return (shard_span){clip(tiles.first * TILE_SIZE, tiles.count * TILE_SIZE, size),
                            MAX_OF(tiles.count, 1) * TILE_SIZE};
    }
    case CUT_VOCABULARY: {
        int32_t room = ROUND_UP(DIVIDE_UP(size, self->tp_size), TILE_SIZE);
        return (shard_span){clip(self->tp_rank * room, room, size), room};
    }
    default:
        return whole(size);
    }
}

shard_span shard_rows(const shard *self, const tensor_spec *tensor) {
    return tensor->cut.of_columns ? whole(tensor->rows.size) : shard_cut(self, &tensor->cut, tensor->rows.size);
}

shard_span shard_columns(const shard *self, const tensor_spec *tensor) {
    return tensor->cut.of_columns ? shard_cut(self, &tensor->cut, tensor->columns.size) : whole(tensor->columns.size);
}

static void add_share(shard_shares *shares, const shard *self, const tensor_spec *tensor) {
    bool is_new = tensor->cut.name != NULL;
    VEC_EACH (share, shares) {
        is_new = is_new && strcmp(share->name, tensor->cut.name) != 0;
    }
    if (is_new) {
        range held = shard_cut(self, &tensor->cut, cut_size(tensor)).held;
        int32_t unit = tensor->cut.rule == CUT_HEADS ? tensor->cut.head_dim : 1;
        VEC_PUSH(shares, (shard_share){tensor->cut.name, {held.first / unit, held.count / unit}});
    }
}

shard_shares shard_describe(const shard *self, const architecture *model) {
    shard_shares shares = {0};
    VEC_PUSH(&shares, (shard_share){"layers", self->layers});
    TENSORS_EACH (tensor, model) {
        if (tensor_is_in_layer(tensor)) {
            add_share(&shares, self, tensor);
        }
    }
    const tensor_spec *table = architecture_embedding(model);
    VEC_PUSH(&shares,
             (shard_share){table->cut.name, self->embeds || self->samples ? shard_rows(self, table).held : (range){0}});
    return shares;
}
