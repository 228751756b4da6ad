#include "lib/model/buffers.h"

#include "lib/backend/sampling.h"
#include "lib/model/blocks/vocabulary.h"

/* The most that any block of the model or its drafter needs. */
typedef struct {
    int32_t hidden_columns, layer_input_columns, wide_columns, inner_columns, gate_columns, logit_columns;
    int32_t chosen_experts; /* 0 without experts */
    size_t mixer_bytes, experts_bytes;
    bool uses_partial; /* even on a lone rank */
    bool branches;     /* some block uses `branch` */
    gemm_needs gemms;
} scratch_sizes;

static void add_blocks(scratch_sizes *most, const held_model *held, backend_kind kind, const budget *plan) {
    const model_spec *spec = &held->model->spec;
    experts_shape experts = {
        .max_rows = plan->limits.max_rows, .hidden = spec->hidden_size, .max_adapter_rank = plan->max_adapter_rank};
    for (int32_t index = BLOCK_INDEX_LAYERS; index < spec_block_count(spec); index++) {
        if (!shard_holds_block(&held->part, index)) {
            continue;
        }
        const block_spec *block = spec_block(spec, index);
        const block_type *type = block_type_of(block);
        block_needs needs = type->needs(block, &held->part);
        size_t mixer_bytes = type->scratch_bytes ? type->scratch_bytes(block, &held->part, kind, plan) : 0;
        most->mixer_bytes = MAX_OF(most->mixer_bytes, mixer_bytes);
        most->wide_columns = MAX_OF(most->wide_columns, needs.wide_columns);
        most->inner_columns = MAX_OF(most->inner_columns, needs.inner_columns);
        most->gate_columns = MAX_OF(most->gate_columns, needs.gate_columns);
        experts.expert_count = MAX_OF(experts.expert_count, needs.expert_count);
        experts.chosen = MAX_OF(experts.chosen, needs.chosen_experts);
        experts.width = MAX_OF(experts.width, needs.expert_width);
        most->uses_partial |= block->after.kind != NORM_NONE || spec->layers[spec_layer_of(index)].parallel;
        most->branches |= block->kind == BLOCK_EXPERTS && block->experts.norms_branches;
    }
    if (experts.chosen) {
        size_t bytes = backend_experts_scratch_bytes(kind, &experts);
        most->experts_bytes = MAX_OF(most->experts_bytes, bytes);
        most->chosen_experts = MAX_OF(most->chosen_experts, experts.chosen);
    }
}

static void add_model(scratch_sizes *most, const held_model *held, const gemm_needs *gemms, backend_kind kind,
                      const budget *plan) {
    const model_spec *spec = &held->model->spec;
    int32_t hidden = MAX_OF(spec->hidden_size, spec->drafter.width);
    int32_t layer_inputs = spec->layer_count * spec->layer_inputs.width;
    int32_t logits = vocabulary_shard_width(held->model, &held->part);
    most->hidden_columns = MAX_OF(most->hidden_columns, hidden);
    most->layer_input_columns = MAX_OF(most->layer_input_columns, layer_inputs);
    most->wide_columns = MAX_OF(most->wide_columns, MAX_OF(hidden, held->part.embeds ? layer_inputs : 0));
    most->inner_columns = MAX_OF(most->inner_columns, spec->layer_inputs.width);
    most->logit_columns = MAX_OF(most->logit_columns, logits);
    most->gemms.take_codes |= gemms->take_codes;
    most->gemms.quantize_blocks |= gemms->quantize_blocks;
    most->gemms.weight_scratch_bytes = MAX_OF(most->gemms.weight_scratch_bytes, gemms->weight_scratch_bytes);
    if (spec->drafter.kind) { /* it embeds into `partial`, and joins that with a state in `inner` */
        most->uses_partial = true;
        most->inner_columns = MAX_OF(most->inner_columns, 2 * spec->hidden_size);
    }
    add_blocks(most, held, kind, plan);
}

static void carve_codes(activation *out, carver *from, size_t rows, size_t columns) {
    out->codes = carve(from, rows, columns, dtype_size(DTYPE_F8));
    out->scales = carve(from, rows, 1, sizeof *out->scales);
}

/* What never leaves the rank. `widest_input` is that of any GEMM outside the layers. */
static void carve_scratch(buffers *out, carver *own, const scratch_sizes *sizes, int32_t widest_input,
                          backend_kind kind, int32_t rows) {
    size_t element = dtype_size(backend_activation_type(kind));
    out->wide = carve(own, rows, sizes->wide_columns, element);
    out->inner.values = carve(own, rows, sizes->inner_columns, element);
    out->gates = sizes->gate_columns ? carve(own, rows, sizes->gate_columns, element) : NULL;
    if (sizes->gemms.take_codes) {
        carve_codes(&out->normed, own, rows, sizes->hidden_columns);
        carve_codes(&out->inner, own, rows, sizes->inner_columns);
    }
    if (sizes->gemms.weight_scratch_bytes) {
        out->weight_scratch = carve(own, 1, 1, sizes->gemms.weight_scratch_bytes);
    }
    if (sizes->gemms.quantize_blocks) {
        int32_t columns = MAX_OF(widest_input, sizes->inner_columns);
        out->block_scratch = carve(own, 1, 1, backend_block_scratch_bytes(kind, rows, columns));
    }
    out->mixer_scratch = sizes->mixer_bytes ? carve(own, 1, 1, sizes->mixer_bytes) : NULL;
    if (sizes->chosen_experts) {
        out->routes.experts = carve(own, rows, sizes->chosen_experts, sizeof *out->routes.experts);
        out->routes.weights = carve(own, rows, sizes->chosen_experts, sizeof *out->routes.weights);
        out->experts_scratch = carve(own, 1, 1, sizes->experts_bytes);
    }
}

static void carve_slots(buffers *out, carver *own, const held_model *target, const budget *plan) {
    const architecture *model = target->model;
    const shard *part = &target->part;
    size_t slots = plan->limits.max_sequences, masks = buffers_mask_count(&plan->limits);
    out->last_tokens = carve(own, slots, 1, sizeof(int32_t));
    if (rank_pools(model, part)) {
        out->pooled_totals = carve(own, slots, model->spec.hidden_size, sizeof(float));
    }
    if (rank_samples(model, part)) {
        out->marks = carve(own, slots, (size_t)part->tp_size * vocabulary_shard_width(model, part), sizeof(uint32_t));
        out->biases = carve(own, slots, SAMPLING_BIAS_SLOTS, sizeof(float));
        out->masks = carve(own, masks, sampling_mask_words(model->spec.vocab_size), sizeof(uint32_t));
        if (plan->max_adapter_rank) {
            out->own_masks =
                carve(own, masks, sampling_mask_words(shard_vocabulary_room(part, model)), sizeof(uint32_t));
        }
    }
}

/* Adds what is one model's alone. To be given codes is to be asked to quantize, so those that only the other model
 * wants are taken away: a drafter must not change the model's arithmetic. */
static void specialize(buffers *out, carver *own, const model_spec *spec, const gemm_needs *gemms) {
    for (int rope = 0; rope < MODEL_MAX_ROPES; rope++) {
        out->ropes[rope].frequencies = carve(own, 1, 1, sizeof spec->ropes->frequencies);
        out->ropes[rope].short_frequencies = carve(own, 1, 1, sizeof spec->ropes->short_frequencies);
    }
    out->token_map = spec->drafter.maps_tokens ? carve(own, spec->drafter.head_tokens, 1, sizeof(int32_t)) : NULL;
    out->layer_inputs = spec->layer_inputs.width ? out->layer_inputs : NULL;
    out->block_scratch = gemms->quantize_blocks ? out->block_scratch : NULL;
    if (!gemms->take_codes) {
        out->normed = (activation){.values = out->normed.values};
        out->inner = (activation){.values = out->inner.values};
    }
}

void buffers_carve(buffers *out, buffers *of_drafter, buffer_memory *memory, const held_model *target,
                   const held_model *drafter, backend_kind kind, const budget *plan) {
    const shard *part = &target->part;
    const plan_limits *limits = &plan->limits;
    bool alone = part->tp_size == 1, relays = !part->embeds || !part->samples, drafts = drafter->model && part->samples;
    scratch_sizes sizes = {0};
    add_model(&sizes, target, &plan->gemms, kind, plan);
    if (drafts) {
        add_model(&sizes, drafter, &plan->drafter_gemms, kind, plan);
    }
    int32_t tap_columns = drafter->model ? drafter->model->spec.drafter.tap_count * target->model->spec.hidden_size : 0;
    size_t element = dtype_size(backend_activation_type(kind)), hidden = sizes.hidden_columns;
    /* A reduce may pad its rows to equal shares. */
    size_t rows = (size_t)limits->max_rows + (alone ? 0 : part->tp_size);
    carver *own = &memory->own, *summed = alone ? own : &memory->exchanged;
    carver *relayed = relays ? &memory->exchanged : summed;

    *out = (buffers){0};
    out->residual = carve(relayed, rows, hidden, element);
    out->partial = alone && !sizes.uses_partial ? NULL : carve(summed, rows, hidden, element);
    out->branch = sizes.branches ? carve(summed, rows, hidden, element) : NULL;
    out->layer_inputs = sizes.layer_input_columns ? carve(relayed, rows, sizes.layer_input_columns, element) : NULL;
    out->taps = tap_columns ? carve(relays ? relayed : own, rows, tap_columns, element) : NULL;
    out->carried = drafts ? carve(summed, rows, hidden, element) : NULL;
    out->normed.values = carve(summed, rows, hidden, element);
    carve_scratch(out, own, &sizes, MAX_OF(sizes.hidden_columns, tap_columns), kind, limits->max_rows);
    carve_slots(out, own, target, plan);
    if (rank_samples(target->model, part)) {
        size_t logits = (size_t)limits->max_outputs * sizes.logit_columns;
        out->logits = carve(summed, 1, logits, sizeof(float));
        out->gathered = alone ? NULL : carve(summed, part->tp_size, logits, sizeof(float));
    }
    if (drafts) {
        *of_drafter = *out;
        specialize(of_drafter, own, &drafter->model->spec, &plan->drafter_gemms);
    }
    specialize(out, own, &target->model->spec, &plan->gemms);
}
