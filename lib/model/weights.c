#include "lib/model/weights.h"

#include "lib/model/carver.h"
#include "lib/model/pieces.h"

/* Lays the weights out, and lists where each lies. With a NULL base it only measures. */
typedef struct {
    holding_context context;
    bool quantizes_inputs; /* of FP8 matrices */
    const void *adapter_pool;
    carver memory;
    gemm_needs needs;
    placements placed;
} layout;

/* NULL for an array that the matrices lack. */
static void *carve_array(layout *self, const placement *of, matrix_array array) {
    size_t bytes = pieces_array_bytes(&of->first, array, of->first.rows);
    return bytes ? carve(&self->memory, 1, (size_t)of->experts.count, bytes) : NULL;
}

static matrix place(layout *self, stack parts, bool bias, holding held) {
    placement out = {parts, bias, held.quantizes, shard_experts(self->context.part, parts.first->experts), held.shape};
    out.first.data = carve_array(self, &out, ARRAY_DATA);
    out.first.scales = carve_array(self, &out, ARRAY_SCALES);
    out.first.zeros = held.has_zeros ? carve_array(self, &out, ARRAY_ZEROS) : NULL;
    out.first.factors = carve_array(self, &out, ARRAY_FACTORS);
    out.first.column_blocks = carve_array(self, &out, ARRAY_COLUMN_BLOCKS);
    VEC_PUSH(&self->placed, out);
    return out.first;
}

/* The experts operation has a scratch of its own, so only an ordinary GEMM can need one for its weights. */
static void note_needs(layout *self, const tensor_spec *first, const matrix *shape) {
    bool takes_codes = self->quantizes_inputs && shape->format == FORMAT_FP8_ROWS;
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

static status lay_out_stack(layout *self, rank_weights *out, stack parts) {
    const architecture *model = self->context.model;
    const tensor_spec *first = parts.first, *table = architecture_embedding(model);
    weight *to = &out->blocks[first->block].slots[first->slot];
    if (model->shares_matrix && first == architecture_head(model) && self->context.part->embeds) {
        to->matrix = out->blocks[table->block].slots[table->slot].matrix;
    } else {
        holding held;
        TRY(holding_choose(&held, &self->context, parts));
        note_needs(self, first, &held.shape);
        to->matrix = place(self, parts, false, held);
    }
    if (first->has_bias && shard_holds_bias(self->context.part, first)) {
        to->bias = place(self, parts, true, holding_of_bias(&self->context, parts)).data;
    }
    if (first->adaptable) {
        to->adapters = site_of(self, parts);
    }
    return STATUS_OK;
}

/* The caller frees the table and the list, also after an error. */
static status lay_out(layout *self, rank_weights *out) {
    const architecture *model = self->context.model;
    out->blocks = mem_alloc(spec_block_count(&model->spec), sizeof *out->blocks);
    TENSORS_EACH (tensor, model) {
        bool is_absent = model->lacks_head && tensor == architecture_head(model);
        if (!is_absent && !tensor->stacked && shard_holds(self->context.part, tensor)) {
            TRY(lay_out_stack(self, out, stack_at(model, tensor)));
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

status weights_measure(size_t *bytes, gemm_needs *needs, const architecture *model, const shard *part,
                       backend_kind kind, const budget_request *request) {
    layout self = start_layout(model, part, kind, request);
    rank_weights unused;
    status error = lay_out(&self, &unused);
    free(unused.blocks);
    VEC_FREE(&self.placed);
    *bytes = self.memory.used_bytes;
    *needs = self.needs;
    return error;
}

status weights_load(rank_weights *out, const checkpoint *source, const shard *part, const void *adapter_pool,
                    backend *device, const model_options *options) {
    const architecture *model = checkpoint_architecture(source);
    const backend_interface *interface = options->interface;
    size_t bytes;
    void *memory;
    TRY(weights_measure(&bytes, &(gemm_needs){0}, model, part, interface->kind, &options->request));
    TRY(interface->allocate(device, &memory, bytes));
    layout self = start_layout(model, part, interface->kind, &options->request);
    self.memory.base = memory;
    self.adapter_pool = adapter_pool;
    status error = lay_out(&self, out);
    error = error ? error : pieces_load(&self.placed, source, part, device, options);
    VEC_FREE(&self.placed);
    return error;
}
