#include "lib/model/weights.h"

#include "lib/model/carver.h"
#include "lib/model/pieces.h"

/* Lays the weights out, and lists where each lies. With a NULL base it only measures. */
typedef struct {
    holding_context context;
    bool quantizes_inputs; /* of FP8 matrices */
    const void *adapter_pool;
    const held_model *target; /* only of a drafter, */
    const rank_weights *lent; /* and its weights, unless this only measures */
    carver memory;
    gemm_needs needs;
    placements placed;
} layout;

/* NULL for an array that the matrices lack. */
static void *carve_array(layout *self, const placement *of, matrix_array array) {
    size_t bytes = pieces_array_bytes(&of->first, array, of->first.rows);
    return bytes ? carve(&self->memory, 1, (size_t)of->experts.count, bytes) : NULL;
}

/* `shared` is as in a placement. */
static matrix place(layout *self, stack parts, bool bias, holding held, stack shared) {
    placement out = {parts,      bias,  held.quantizes, shard_experts(self->context.part, parts.first->experts),
                     held.shape, shared};
    out.experts.count += shared.first != NULL;
    out.first.data = carve_array(self, &out, ARRAY_DATA);
    out.first.scales = carve_array(self, &out, ARRAY_SCALES);
    out.first.zeros = held.has_zeros ? carve_array(self, &out, ARRAY_ZEROS) : NULL;
    out.first.factors = carve_array(self, &out, ARRAY_FACTORS);
    out.first.column_blocks = carve_array(self, &out, ARRAY_COLUMN_BLOCKS);
    VEC_PUSH(&self->placed, out);
    return out.first;
}

/* The experts operation has a scratch of its own, so only an ordinary GEMM can need one for its weights. Outside the
 * layers no input has codes. */
static void note_needs(layout *self, const tensor_spec *first, const matrix *shape) {
    bool takes_codes = self->quantizes_inputs && shape->format == FORMAT_FP8_ROWS && tensor_is_in_layer(first);
    self->needs.take_codes |= takes_codes;
    self->needs.quantize_blocks |= self->quantizes_inputs && shape->format == FORMAT_FP8_BLOCKS;
    if (format_is_quantized(shape->format) && !first->experts) {
        size_t bytes = backend_weight_scratch_bytes(self->context.kind, shape, takes_codes);
        self->needs.weight_scratch_bytes = MAX_OF(self->needs.weight_scratch_bytes, bytes);
    }
}

static adapter_site site_of(const layout *self, stack parts) {
    adapter_site site = {.pool = self->adapter_pool, .first_module = parts.first->adapter_module};
    int32_t end = 0;
    STACK_EACH(tensor, parts) {
        end += shard_rows(self->context.part, tensor).room;
        site.part_ends[site.parts++] = end;
    }
    return site;
}

static bool are_held_alike(const holding *one, const holding *other) {
    const matrix *a = &one->shape, *b = &other->shape;
    return one->has_zeros == other->has_zeros && one->quantizes == other->quantizes && a->format == b->format &&
           a->rows == b->rows && a->columns == b->columns && a->block_columns == b->block_columns &&
           a->scale_type == b->scale_type && a->scattered_blocks == b->scattered_blocks;
}

/* Finds the same matrices of the block's shared expert, if they can follow these of its routed ones. The rank must hold
 * all experts, so that it has the same share of the width of both. Ordinary GEMMs read the shared expert too, so its
 * arrays must stay aligned. */
static status find_shared(stack *out, const layout *self, stack routed, const holding *held) {
    const architecture *model = self->context.model;
    const tensor_spec *first = routed.first, *twin = routed.end, *end = model->tensors + model->tensor_count;
    while (twin < end && twin->block == first->block &&
           !(twin->may_fold && twin->cut.of_columns == first->cut.of_columns)) {
        twin++;
    }
    if (twin == end || twin->block != first->block || self->context.part->expert_parallel > 1) {
        return STATUS_OK;
    }
    holding own;
    TRY(holding_choose(&own, &self->context, stack_at(model, twin)));
    bool fits = are_held_alike(held, &own);
    for (matrix_array array = 0; array < ARRAY_COUNT; array++) {
        size_t bytes =
            array == ARRAY_ZEROS && !held->has_zeros ? 0 : pieces_array_bytes(&held->shape, array, held->shape.rows);
        fits &= first->experts * bytes % BACKEND_ALIGN_BYTES == 0;
    }
    *out = fits ? stack_at(model, twin) : *out;
    return STATUS_OK;
}

static status lay_out_weights(layout *self, block_weights *block, stack parts) {
    const tensor_spec *first = parts.first;
    holding held;
    stack shared = {0};
    TRY(holding_choose(&held, &self->context, parts));
    note_needs(self, first, &held.shape);
    if (block->slots[first->slot].follows_experts) {
        return STATUS_OK;
    }
    TRY(first->experts ? find_shared(&shared, self, parts, &held) : STATUS_OK);
    matrix placed = block->slots[first->slot].matrix = place(self, parts, false, held, shared);
    if (shared.first) {
        block->slots[shared.first->slot] =
            (weight){.matrix = placed.data ? matrix_at(&placed, first->experts) : placed, .follows_experts = true};
    }
    return STATUS_OK;
}

static status lay_out_stack(layout *self, rank_weights *out, stack parts) {
    const architecture *model = self->context.model;
    const tensor_spec *first = parts.first, *table = architecture_embedding(model);
    weight *to = &out->blocks[first->block].slots[first->slot];
    if (model->shares_matrix && first == architecture_head(model) && self->context.part->embeds) {
        to->matrix = out->blocks[table->block].slots[table->slot].matrix;
    } else {
        TRY(lay_out_weights(self, &out->blocks[first->block], parts));
    }
    if (first->has_bias && shard_holds_bias(self->context.part, first)) {
        to->bias = place(self, parts, true, holding_of_bias(&self->context, parts), (stack){0}).data;
    }
    if (first->adaptable) {
        to->adapters = site_of(self, parts);
    }
    return STATUS_OK;
}

/* The target's tensor that serves for this one of a drafter, or NULL. The last stage of a pipeline has the embedding's
 * table only if that is also the head's matrix; otherwise the drafter loads a copy. */
static const tensor_spec *find_lent(const layout *self, const tensor_spec *tensor) {
    const architecture *model = self->context.model;
    if (!self->target) {
        return NULL;
    }
    const architecture *target = self->target->model;
    if (model->borrows_head && tensor == architecture_head(model)) {
        return architecture_head(target);
    }
    if (model->borrows_embedding && tensor == architecture_embedding(model)) {
        return self->target->part.embeds ? architecture_embedding(target)
               : target->shares_matrix   ? architecture_head(target)
                                         : NULL;
    }
    return NULL;
}

static bool is_unused(const architecture *model, const tensor_spec *tensor) {
    return (model->lacks_head && tensor == architecture_head(model)) ||
           (model->spec.drafter.kind == DRAFTER_MEDUSA && tensor == architecture_embedding(model));
}

/* The caller frees the table and the list, also after an error. */
static status lay_out(layout *self, rank_weights *out) {
    const architecture *model = self->context.model;
    out->blocks = mem_alloc(spec_block_count(&model->spec), sizeof *out->blocks);
    TENSORS_EACH (tensor, model) {
        if (is_unused(model, tensor) || tensor->stacked || !shard_holds(self->context.part, tensor)) {
            continue;
        }
        const tensor_spec *lent = find_lent(self, tensor);
        if (!lent) {
            TRY(lay_out_stack(self, out, stack_at(model, tensor)));
        } else if (self->lent) {
            const weight *from = &self->lent->blocks[lent->block].slots[lent->slot];
            out->blocks[tensor->block].slots[tensor->slot] =
                (weight){.matrix = from->matrix, .bias = tensor->has_bias ? from->bias : NULL};
        }
    }
    return STATUS_OK;
}

bool weights_want_codes(const architecture *model, const engine_settings *settings) {
    return holding_stores_fp8(model) ? model->quantizes_activations || settings->quantization == PRECISION_FP8
                                     : holding_quantizes(model, settings);
}

static layout start_layout(const architecture *model, const shard *part, backend_kind kind,
                           const budget_request *request) {
    return (layout){.context = {model, part, kind, holding_quantizes(model, &request->settings)},
                    .quantizes_inputs = weights_want_codes(model, &request->settings) && !request->lacks_fp8_gemm};
}

/* Measures with a copy, so that the caller's layout can then be used to load. */
static status measure(size_t *bytes, gemm_needs *needs, layout self) {
    rank_weights unused;
    status error = lay_out(&self, &unused);
    free(unused.blocks);
    VEC_FREE(&self.placed);
    *bytes = self.memory.used_bytes;
    *needs = self.needs;
    return error;
}

status weights_measure(size_t *bytes, gemm_needs *needs, const held_model *held, const held_model *target,
                       backend_kind kind, const budget_request *request) {
    layout self = start_layout(held->model, &held->part, kind, request);
    self.target = target;
    return measure(bytes, needs, self);
}

static status load(layout *self, rank_weights *out, const checkpoint *source, backend *device,
                   const model_options *options) {
    size_t bytes;
    void *memory;
    TRY(measure(&bytes, &(gemm_needs){0}, *self));
    TRY(options->interface->allocate(device, &memory, bytes));
    self->memory.base = memory;
    status error = lay_out(self, out);
    error = error ? error : pieces_load(&self->placed, source, self->context.part, device, options);
    VEC_FREE(&self->placed);
    return error;
}

status weights_load(rank_weights *out, const checkpoint *source, const shard *part, const void *adapter_pool,
                    backend *device, const model_options *options) {
    layout self = start_layout(checkpoint_architecture(source), part, options->interface->kind, &options->request);
    self.adapter_pool = adapter_pool;
    return load(&self, out, source, device, options);
}

status weights_load_drafter(rank_weights *out, const checkpoint *source, const shard *part, const held_model *target,
                            const rank_weights *lent, backend *device, const model_options *options) {
    layout self = start_layout(checkpoint_architecture(source), part, options->interface->kind, &options->request);
    self.target = target;
    self.lent = lent;
    return load(&self, out, source, device, options);
}
