#include "lib/arch/shard.h"

#include <assert.h>
#include <string.h>

enum {
    TILE_SIZE = 64,     /* cuts that are not by heads fall on multiples of this, which every kernel's tile divides */
    UNEVEN_DIVISOR = 8, /* a share still counts as even if it is too large by an eighth */
    LEAST_EXPERT_WIDTH = 256, /* a GEMM with fewer inputs spends much of its time in starting and in writing results */
    /* Every step computes the logits of the rows that are kept for added tokens, also the base's. So by default they
     * are few, and no more than a small share of the vocabulary. */
    USUAL_ADDED_TOKENS = 512,
    ADDED_TOKENS_DIVISOR = 64,
};

/* As even as can be; the first ranks take the remainder. */
static range split(int32_t total, int32_t parts, int32_t part) {
    int32_t each = total / parts, extra = total % parts;
    return (range){part * each + MIN_OF(part, extra), each + (part < extra)};
}

static range clip(int32_t first, int32_t count, int32_t total) {
    first = MIN_OF(first, total);
    return (range){first, MIN_OF(count, total - first)};
}

/* Rounded up, to one tile at least. */
static int32_t whole_tiles(int32_t size) {
    return ROUND_UP(MAX_OF(size, 1), TILE_SIZE);
}

/* What the layers before each one weigh together, and last what all do. Experts count in full: they decide whether a
 * stage fits its device, and a step of many rows reads nearly all of them.
 *
 * A layer that reads another's keys and values must be on that one's stage, so here both count as one layer, together
 * with all that lie between them. */
typedef struct {
    int64_t before[MODEL_MAX_LAYERS + 1];
    int32_t starts[MODEL_MAX_LAYERS + 1]; /* which of the model's layers each begins with, and last their number */
    int32_t count;
} layer_costs;

static layer_costs weigh_layers(const architecture *model) {
    const model_spec *spec = &model->spec;
    int64_t weights[MODEL_MAX_LAYERS] = {0};
    TENSORS_EACH (tensor, model) {
        if (tensor_is_multiplied(tensor) && tensor_is_in_layer(tensor)) {
            weights[spec_layer_of(tensor->block)] += tensor_weights(tensor);
        }
    }
    layer_costs costs = {0};
    int64_t total = 0;
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        for (int32_t source = spec_kv_source(spec, layer); costs.starts[costs.count] > source;) {
            costs.count--;
        }
        total += weights[layer];
        costs.before[++costs.count] = total;
        costs.starts[costs.count] = layer + 1;
    }
    return costs;
}

static int64_t cost_of(const layer_costs *costs, int32_t first, int32_t end) {
    return costs->before[end] - costs->before[first];
}

/* Fills the stages from the last to the first, each with as many layers as cost at most `bound`, but with one at least.
 * So the first stage, which also holds the embedding, gets what is left. Returns whether all stages keep the bound. */
static bool fill_stages(range *layers, const layer_costs *costs, int32_t stages, int64_t head_cost, int64_t bound) {
    bool fits = true;
    int32_t end = costs->count;
    for (int32_t stage = stages - 1; stage >= 0; stage--) {
        int64_t room = bound - (stage == stages - 1 ? head_cost : 0);
        int32_t first = stage ? end - 1 : 0;
        /* The earlier stages share the rest evenly, so this one takes no layer that only makes it the slowest of them.
         */
        while (first > stage && cost_of(costs, first - 1, end) <= room &&
               (stage == stages - 1 || cost_of(costs, first, end) * (stage + 1) < cost_of(costs, 0, end))) {
            first--;
        }
        fits &= cost_of(costs, first, end) <= room;
        layers[stage] = (range){first, end - first};
        end = first;
    }
    return fits;
}

/* Bisects for the least bound that all stages can keep. A matrix costs what it weighs. */
static range layers_of_stage(const architecture *model, int32_t stages, int32_t stage) {
    layer_costs costs = weigh_layers(model);
    int64_t head_cost = model->lacks_head ? 0 : tensor_weights(architecture_head(model));
    int64_t too_low = 0, enough = cost_of(&costs, 0, costs.count) + head_cost;
    range layers[MODEL_MAX_LAYERS];
    while (enough - too_low > 1) {
        int64_t bound = too_low + (enough - too_low) / 2;
        *(fill_stages(layers, &costs, stages, head_cost, bound) ? &enough : &too_low) = bound;
    }
    fill_stages(layers, &costs, stages, head_cost, enough);
    int32_t first = costs.starts[layers[stage].first];
    return (range){first, costs.starts[layers[stage].first + layers[stage].count] - first};
}

/* Whether the largest of `parts` shares, made of whole units, is close to an even share. */
static bool is_nearly_even(int32_t size, int32_t unit, int32_t parts) {
    int64_t largest = (int64_t)DIVIDE_UP(DIVIDE_UP(size, unit), parts) * unit;
    return largest * parts <= size + size / UNEVEN_DIVISOR;
}

static int32_t longest_scale_block(const architecture *model) {
    int32_t longest = 0;
    TENSORS_EACH (tensor, model) {
        longest = MAX_OF(longest, tensor_storage_run(&tensor->stored));
    }
    return longest;
}

/* Cutting by width gives all ranks the same work whichever experts a row chooses, so it is best for few rows. But it
 * must not make the GEMMs narrow, pad them much, or cut inside the blocks of a format. So the experts are dealt over
 * the fewest runs of ranks that avoid those, and never over more runs than there are experts. */
static int32_t choose_expert_parallel(const tensor_spec *down, int32_t tp_size) {
    int32_t width = down->columns.size, unit = whole_tiles(tensor_storage_run(&down->stored)), chosen = 1;
    for (int32_t runs = 1; runs <= MIN_OF(tp_size, down->experts); runs++) {
        if (tp_size % runs == 0) {
            chosen = runs;
            if (width / (tp_size / runs) >= LEAST_EXPERT_WIDTH && is_nearly_even(width, unit, tp_size / runs)) {
                break;
            }
        }
    }
    return chosen;
}

static int32_t expert_parallel_of(const architecture *model, shard_grid grid) {
    const tensor_spec *down = architecture_experts(model);
    if (!down) {
        return 1;
    }
    return grid.expert_parallel ? grid.expert_parallel : choose_expert_parallel(down, grid.tp_size);
}

static int32_t cut_size(const tensor_spec *tensor) {
    return tensor->cut.of_columns ? tensor->columns.size : tensor->rows.size;
}

static int32_t query_heads(const tensor_cut *cut, int32_t size) {
    return size / cut->head_dim * cut->group;
}

int32_t shard_added_tokens(const architecture *model, shard_grid grid) {
    int32_t usual = MIN_OF(whole_tiles(model->spec.vocab_size / ADDED_TOKENS_DIVISOR), USUAL_ADDED_TOKENS);
    return grid.added_tokens == SHARD_USUAL_TOKENS ? usual : grid.added_tokens;
}

static status check_heads(const architecture *model, int32_t tp_size) {
    TENSORS_EACH (tensor, model) {
        bool leads = tensor->cut.rule == CUT_HEADS && tensor->cut.group == 1; /* the other heads follow such ones */
        if (leads && tp_size > query_heads(&tensor->cut, cut_size(tensor))) {
            return status_fail(STATUS_INVALID, "world.tensor_parallel is %d, but the %s has only %d %s to share out",
                               tp_size, model->spec.drafter.kind ? "drafter" : "model",
                               query_heads(&tensor->cut, cut_size(tensor)), tensor->cut.name);
        }
    }
    return STATUS_OK;
}

status shard_make(shard *out, const architecture *model, shard_grid grid, int32_t rank) {
    int32_t layers = model->spec.layer_count, stage = rank / grid.tp_size;
    if (grid.stages > layers) {
        return status_fail(STATUS_INVALID,
                           "world.pipeline_parallel is %d, but the model has only %d layer%s to share out", grid.stages,
                           layers, layers == 1 ? "" : "s");
    }
    int32_t most_stages = weigh_layers(model).count;
    if (grid.stages > most_stages) {
        return status_fail(STATUS_INVALID,
                           "world.pipeline_parallel is %d, but the most is %d, since layers that share their keys and "
                           "values must be on one stage",
                           grid.stages, most_stages);
    }
    assert(!grid.expert_parallel || grid.tp_size % grid.expert_parallel == 0);
    TRY(check_heads(model, grid.tp_size));
    *out = (shard){.tp_rank = rank % grid.tp_size,
                   .tp_size = grid.tp_size,
                   .stages = grid.stages,
                   .expert_parallel = expert_parallel_of(model, grid),
                   .scale_block = longest_scale_block(model),
                   .added_tokens = shard_added_tokens(model, grid),
                   .layers = layers_of_stage(model, grid.stages, stage),
                   .embeds = stage == 0,
                   .samples = stage == grid.stages - 1};
    return STATUS_OK;
}

status shard_make_drafter(shard *out, const architecture *drafter, const shard *of_target) {
    TRY(check_heads(drafter, of_target->tp_size));
    /* An MTP layer's experts are like the target's, so the operator's choice for those holds for them too. */
    shard_grid grid = {.tp_size = of_target->tp_size,
                       .expert_parallel = drafter->spec.drafter.kind == DRAFTER_MTP ? of_target->expert_parallel : 0};
    *out = (shard){.tp_rank = of_target->tp_rank,
                   .tp_size = of_target->tp_size,
                   .stages = 1,
                   .expert_parallel = expert_parallel_of(drafter, grid),
                   .scale_block = longest_scale_block(drafter),
                   .added_tokens = of_target->added_tokens,
                   .layers = {0, of_target->samples ? drafter->spec.layer_count : 0},
                   .embeds = of_target->samples,
                   .samples = of_target->samples};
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

/* How many ranks share out the width of the same experts. */
static int32_t ranks_of_expert(const shard *self) {
    return self->tp_size / self->expert_parallel;
}

bool shard_holds_bias(const shard *self, const tensor_spec *tensor) {
    return !tensor->cut.of_columns || self->tp_rank % (tensor->experts ? ranks_of_expert(self) : self->tp_size) == 0;
}

range shard_experts(const shard *self, int32_t count) {
    return count ? split(count, self->expert_parallel, self->tp_rank / ranks_of_expert(self)) : (range){0, 1};
}

static shard_span whole(int32_t size) {
    return (shard_span){{0, size}, size};
}

static shard_span padded(const tensor_cut *cut, range held) {
    return (shard_span){held, ROUND_UP(held.count, MAX_OF(cut->multiple, 1))};
}

/* The query heads are split, and a rank holds each head that serves one of its own. */
static shard_span cut_heads(const shard *self, const tensor_cut *cut, int32_t size) {
    range queries = split(query_heads(cut, size), self->tp_size, self->tp_rank);
    int32_t first = queries.first / cut->group;
    int32_t count = DIVIDE_UP(queries.first + queries.count, cut->group) - first;
    return padded(cut, (range){first * cut->head_dim, count * cut->head_dim});
}

/* Whole blocks of scales are preferred to single tiles, since a share that starts inside a block needs more scales. */
static shard_span cut_tiles(const shard *self, int32_t size, int32_t parts) {
    int32_t block = whole_tiles(self->scale_block);
    int32_t unit = is_nearly_even(size, block, parts) ? block : TILE_SIZE;
    range units = split(DIVIDE_UP(size, unit), parts, self->tp_rank % parts);
    range held = clip(units.first * unit, units.count * unit, size);
    return (shard_span){held, whole_tiles(held.count)};
}

shard_span shard_cut(const shard *self, const tensor_cut *cut, int32_t size) {
    switch (cut->rule) {
    case CUT_HEADS:
        return cut_heads(self, cut, size);
    case CUT_TILES:
        return cut_tiles(self, size, self->tp_size);
    case CUT_EXPERT:
        return cut_tiles(self, size, ranks_of_expert(self));
    case CUT_VOCABULARY: {
        int32_t room = ROUND_UP(DIVIDE_UP(size + self->added_tokens, self->tp_size), TILE_SIZE);
        return (shard_span){clip(self->tp_rank * room, room, size), room};
    }
    default:
        return padded(cut, (range){0, size});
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
    if (is_new && tensor->experts) {
        VEC_PUSH(shares, (shard_share){"experts", shard_experts(self, tensor->experts)});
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
