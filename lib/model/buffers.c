#include "lib/model/buffers.h"

#include "lib/backend/sampling.h"
#include "lib/model/blocks/vocabulary.h"

typedef struct {
    int32_t wide_columns, inner_columns, gate_columns;
    experts_shape experts; /* zeros without experts */
    bool reduces;          /* some block's result goes through `partial` even on a lone rank */
    bool branches;         /* some block uses `branch` */
} scratch_sizes;

static scratch_sizes size_scratch(const model_spec *spec, const shard *part) {
    int32_t projected_inputs = part->embeds ? spec->layer_count * spec->layer_inputs.width : 0;
    scratch_sizes most = {.wide_columns = MAX_OF(spec->hidden_size, projected_inputs),
                          .inner_columns = spec->layer_inputs.width};
    for (int32_t index = BLOCK_INDEX_LAYERS; index < spec_block_count(spec); index++) {
        const block_spec *block = spec_block(spec, index);
        if (shard_holds_block(part, index)) {
            block_needs needs = block_type_of(block)->needs(block, part);
            most.wide_columns = MAX_OF(most.wide_columns, needs.wide_columns);
            most.inner_columns = MAX_OF(most.inner_columns, needs.inner_columns);
            most.gate_columns = MAX_OF(most.gate_columns, needs.gate_columns);
            most.experts.expert_count = MAX_OF(most.experts.expert_count, needs.expert_count);
            most.experts.chosen = MAX_OF(most.experts.chosen, needs.chosen_experts);
            most.experts.width = MAX_OF(most.experts.width, needs.expert_width);
            most.reduces |= block->after.kind != NORM_NONE || spec->layers[spec_layer_of(index)].parallel;
            most.branches |= block->kind == BLOCK_EXPERTS && block->experts.norms_branches;
        }
    }
    return most;
}

static size_t mixer_scratch_bytes(const model_spec *spec, const shard *part, backend_kind kind, const budget *plan) {
    size_t most = 0;
    for (int32_t layer = part->layers.first; layer < part->layers.first + part->layers.count; layer++) {
        const block_spec *mixer = &spec->layers[layer].mixer;
        const block_type *type = block_type_of(mixer);
        most = MAX_OF(most, type->scratch_bytes ? type->scratch_bytes(mixer, part, kind, plan) : 0);
    }
    return most;
}

static void carve_codes(activation *out, carver *from, size_t rows, size_t columns) {
    out->codes = carve(from, rows, columns, dtype_size(DTYPE_F8));
    out->scales = carve(from, rows, 1, sizeof *out->scales);
}

static void carve_experts(buffers *out, carver *from, backend_kind kind, const experts_shape *shape) {
    out->routes.experts = carve(from, shape->max_rows, shape->chosen, sizeof *out->routes.experts);
    out->routes.weights = carve(from, shape->max_rows, shape->chosen, sizeof *out->routes.weights);
    out->experts_scratch = carve(from, 1, 1, backend_experts_scratch_bytes(kind, shape));
}

void buffers_carve(buffers *out, buffer_memory *memory, const architecture *model, const shard *part, backend_kind kind,
                   const budget *plan) {
    const model_spec *spec = &model->spec;
    const plan_limits *limits = &plan->limits;
    scratch_sizes scratch = size_scratch(spec, part);
    size_t element = dtype_size(backend_activation_type(kind));
    size_t rows = limits->max_rows, outputs = limits->max_outputs, slots = limits->max_sequences;
    size_t shard_width = vocabulary_shard_width(model, part), vocab_width = part->tp_size * shard_width;
    bool alone = part->tp_size == 1, relays = !part->embeds || !part->samples;
    /* A reduce may pad its rows to equal shares. */
    size_t summed_rows = rows + (alone ? 0 : part->tp_size);
    carver *own = &memory->own, *summed = alone ? own : &memory->exchanged;

    *out = (buffers){0};
    out->residual = carve(relays ? &memory->exchanged : summed, summed_rows, spec->hidden_size, element);
    out->partial = alone && !scratch.reduces ? NULL : carve(summed, summed_rows, spec->hidden_size, element);
    out->branch = scratch.branches ? carve(summed, summed_rows, spec->hidden_size, element) : NULL;
    if (spec->layer_inputs.width) {
        size_t columns = (size_t)spec->layer_count * spec->layer_inputs.width;
        out->layer_inputs = carve(relays ? &memory->exchanged : summed, summed_rows, columns, element);
    }
    out->normed.values = carve(summed, summed_rows, spec->hidden_size, element);
    out->wide = carve(own, rows, scratch.wide_columns, element);
    out->inner.values = carve(own, rows, scratch.inner_columns, element);
    out->gates = scratch.gate_columns ? carve(own, rows, scratch.gate_columns, element) : NULL;
    if (plan->gemms.take_codes) {
        carve_codes(&out->normed, own, rows, spec->hidden_size);
        carve_codes(&out->inner, own, rows, scratch.inner_columns);
    }
    if (plan->gemms.weight_scratch_bytes) {
        out->weight_scratch = carve(own, 1, 1, plan->gemms.weight_scratch_bytes);
    }
    if (plan->gemms.quantize_blocks) {
        int32_t columns = MAX_OF(spec->hidden_size, scratch.inner_columns);
        out->block_scratch = carve(own, 1, 1, backend_block_scratch_bytes(kind, limits->max_rows, columns));
    }
    size_t mixer_bytes = mixer_scratch_bytes(spec, part, kind, plan);
    out->mixer_scratch = mixer_bytes ? carve(own, 1, 1, mixer_bytes) : NULL;
    if (scratch.experts.chosen) {
        scratch.experts.max_rows = limits->max_rows;
        scratch.experts.hidden = spec->hidden_size;
        scratch.experts.max_adapter_rank = plan->max_adapter_rank;
        carve_experts(out, own, kind, &scratch.experts);
    }
    for (int rope = 0; rope < MODEL_MAX_ROPES; rope++) {
        out->ropes[rope].frequencies = carve(own, 1, 1, sizeof spec->ropes->frequencies);
        out->ropes[rope].short_frequencies = carve(own, 1, 1, sizeof spec->ropes->short_frequencies);
    }
    out->last_tokens = carve(own, slots, 1, sizeof(int32_t));
    if (rank_pools(model, part)) {
        out->pooled_totals = carve(own, slots, spec->hidden_size, sizeof(float));
    }
    if (rank_samples(model, part)) {
        out->logits = carve(summed, outputs, shard_width, sizeof(float));
        out->gathered = alone ? NULL : carve(summed, outputs, vocab_width, sizeof(float));
        out->marks = carve(own, slots, vocab_width, sizeof(uint32_t));
        out->biases = carve(own, slots, SAMPLING_BIAS_SLOTS, sizeof(float));
        out->masks = carve(own, slots, sampling_mask_words(spec->vocab_size), sizeof(uint32_t));
        if (plan->max_adapter_rank) {
            out->own_masks =
                carve(own, slots, sampling_mask_words(shard_vocabulary_room(part, model)), sizeof(uint32_t));
        }
    }
}
