#include "lib/model/costs.h"

#include <math.h>

#include "lib/model/blocks/block.h"
#include "lib/model/holding.h"

/* What the scheduler needs to know of a device. The GPU's figures are from an H100. */
static const struct {
    double paced_flops;     /* of one rank in a step that streams wait for, which takes PACED_MICROSECONDS */
    int32_t least_rows;     /* a GEMM with fewer is bound by reading its weights, so a shorter step would gain little */
    double attention_speed; /* its FLOPs in a second, over those of a GEMM */
    double fp8_speed;       /* of a GEMM in FP8, over one in bf16 */
    int32_t wave_head_rows; /* rows times query heads whose attention occupies the device once; 0 without waves */
    double experts_speed;   /* of the experts' GEMMs, with their gathering and part-filled tiles, over a dense one */
    int32_t least_expert_rows; /* what each expert should get of a step, which reads all of them however short it is */
    double read_bytes;         /* from memory, in a microsecond */
    /* In microseconds: the gaps between a block's kernels, its sum over several ranks, and what a sampled row adds for
     * each token of the vocabulary and for each layer's attention. */
    double block_gaps, reduce, logit, attention;
} speeds[] = {
    [BACKEND_CPU] = {4e9, 64, 1, 1, 0, 1, 16, 2e4, 5, 30, 2e-3, 5},
    [BACKEND_CUDA] = {22e12, 1024, 0.9, 1.6, 128 * 128, 0.7, 128, 3.2e6, 6, 6, 4e-5, 0.15},
};

enum { PACED_MICROSECONDS = 35000 };

enum { MIN_WAVE_ROWS = 16, MAX_WAVE_ROWS = 2048 };
/* For each row and each value of a recurrent state: it is read twice and updated once, at a third of a GEMM's speed. */
enum { DELTA_FLOPS_PER_VALUE = 18 };

/* A chunk of a prompt attends in the expanded form. It first makes every earlier position's keys and values again from
 * its latent vector, and its rows share that cost. */
static double latent_position_flops(const latent_layout *heads, int32_t chunk_rows) {
    double expanded = heads->plain_dim + heads->value_dim;
    return 2.0 * heads->heads * (expanded + heads->rope_dim + expanded * heads->latent_dim / chunk_rows);
}

static double delta_row_flops(const delta_layout *heads) {
    return DELTA_FLOPS_PER_VALUE * (double)heads->value_heads * heads->key_dim * heads->value_dim;
}

void costs_choose_pace(plan_limits *out, const architecture *model, int32_t tp_size, backend_kind kind,
                       const engine_settings *settings) {
    bool fp8 = weights_want_codes(model, settings);
    weight_count weights = architecture_layer_weights(model);
    double row_weights = (double)weights.dense + (double)weights.chosen / speeds[kind].experts_speed;
    double row_flops = 2 * row_weights / (fp8 ? speeds[kind].fp8_speed : 1);
    double position_flops = 0;
    int32_t q_heads = 1;
    for (int32_t layer = 0; layer < model->spec.layer_count; layer++) {
        const block_spec *mixer = &model->spec.layers[layer].mixer;
        block_needs needs = block_type_of(mixer)->needs(mixer, &(shard){.tp_size = 1});
        /* A window's cost ends with the window, but a long one counts as no bound. */
        int32_t seen = needs.window ? MIN_OF(needs.window, out->max_context) : out->max_context;
        position_flops += 4.0 * needs.heads.q_heads * needs.heads.head_dim * seen / out->max_context;
        position_flops += latent_position_flops(&needs.latent, speeds[kind].least_rows);
        /* A recurrent layer costs the same at every position, like a GEMM. */
        row_flops += delta_row_flops(&needs.delta);
        q_heads = MAX_OF(q_heads, needs.heads.q_heads + needs.latent.heads);
    }
    out->attention_parity = (int32_t)fmin(ceil(speeds[kind].attention_speed * row_flops / position_flops), INT32_MAX);
    double paced_rows = fmax(speeds[kind].paced_flops * tp_size / row_flops, speeds[kind].least_rows);
    if (weights.experts) {
        paced_rows =
            fmax(paced_rows, speeds[kind].least_expert_rows * (double)weights.experts / (double)weights.chosen);
    }
    out->paced_rows = (int32_t)fmin(paced_rows, INT32_MAX);
    int32_t wave_rows = speeds[kind].wave_head_rows / DIVIDE_UP(q_heads, tp_size);
    out->wave_rows = MIN_OF(MAX_OF(wave_rows, MIN_WAVE_ROWS), MAX_WAVE_ROWS);
}

/* Scales are left out, since they are a few percent at most. */
static double bytes_of_weight(const tensor_spec *tensor, const architecture *model, backend_kind kind, bool quantizes) {
    weight_format format = backend_weight_format(kind, model->weight_type);
    if (format_is_quantized(tensor->stored.format) && !tensor->held_wide) {
        format = tensor->stored.format;
    } else if (quantizes && tensor_is_quantizable(tensor)) {
        format = FORMAT_FP8_ROWS;
    }
    return format_info_of(format)->bits / 8.0;
}

static void add_matrices(plan_cost *out, const architecture *model, int32_t tp_size, backend_kind kind,
                         const engine_settings *settings) {
    bool quantizes = holding_quantizes(model, settings);
    double flops = speeds[kind].paced_flops / PACED_MICROSECONDS;
    double layer_flops = flops * (weights_want_codes(model, settings) ? speeds[kind].fp8_speed : 1);
    TENSORS_EACH (tensor, model) {
        if (!tensor_is_multiplied(tensor)) {
            continue;
        }
        double weights = (double)tensor_weights(tensor) / (tensor->cut.rule == CUT_NONE ? 1 : tp_size);
        double reading = weights * bytes_of_weight(tensor, model, kind, quantizes) / speeds[kind].read_bytes;
        double arithmetic = 2 * weights / (tensor_is_in_layer(tensor) ? layer_flops : flops);
        if (tensor->experts) {
            const routing_rule *rule = &spec_block(&model->spec, tensor->block)->experts.routing;
            out->expert_share = (float)rule->chosen / (float)rule->count;
            out->experts += (float)reading;
            out->row += (float)(arithmetic * out->expert_share / speeds[kind].experts_speed);
        } else {
            out->weights += (float)reading;
            out->row += (float)arithmetic;
        }
    }
}

/* The first rank stands for all, since it has the largest share of the heads. */
static void add_mixers(plan_cost *out, const model_spec *spec, int32_t tp_size, backend_kind kind,
                       const engine_settings *settings, int32_t max_context) {
    size_t element_bytes = dtype_size(settings->kv_dtype == PRECISION_FP8 ? DTYPE_F8 : backend_activation_type(kind));
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        const block_spec *mixer = &spec->layers[layer].mixer;
        block_needs needs = block_type_of(mixer)->needs(mixer, &(shard){.tp_size = tp_size});
        double elements = 2.0 * needs.heads.kv_heads * needs.heads.head_dim + latent_cached_width(&needs.latent);
        double seen = needs.window ? fmin((double)needs.window / max_context, 1) : 1;
        out->context += (float)(seen * elements * (double)element_bytes / speeds[kind].read_bytes);
        out->output += (float)(speeds[kind].attention +
                               delta_row_flops(&needs.delta) * PACED_MICROSECONDS / speeds[kind].paced_flops);
    }
}

plan_cost costs_of_pass(const architecture *model, int32_t tp_size, backend_kind kind, const engine_settings *settings,
                        int32_t max_context) {
    const model_spec *spec = &model->spec;
    plan_cost cost = {0};
    add_matrices(&cost, model, tp_size, kind, settings);
    if (spec->drafter.heads > 1) { /* a pass of Medusa reads only one head */
        cost.weights /= (float)spec->drafter.heads;
        cost.row /= (float)spec->drafter.heads;
    }
    add_mixers(&cost, spec, tp_size, kind, settings, max_context);
    cost.weights += (float)(spec_block_count(spec) * (speeds[kind].block_gaps + (tp_size > 1) * speeds[kind].reduce));
    cost.output += (float)(architecture_head(model)->rows.size * speeds[kind].logit);
    return cost;
}
