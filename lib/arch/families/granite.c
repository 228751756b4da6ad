/* Granite: Llama's layers, with a multiplier each on the embedding, the scores, the blocks' outputs and the logits.
 * `granitemoe` has experts in place of every MLP, which are routed as Mixtral's are. */
#include <math.h>

#include "lib/arch/mixture.h"
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

static const transformer_shape defaults = {
    .layers = 32,
    .hidden_size = 4096,
    .mlp_size = 11008,
    .vocab_size = 32000,
    .max_context = 2048,
    .q_heads = 32,
    .norm_epsilon = 1e-6,
};

static const module_alias experts_modules[] = {
    {"experts.router", "block_sparse_moe.router"},
    {"experts.gate", "block_sparse_moe.experts.gate_up_proj"},
    {"experts.up", "block_sparse_moe.experts.gate_up_proj"},
    {"experts.down", "block_sparse_moe.experts.down_proj"},
    {0},
};

static const module_alias experts_file_modules[] = {
    {"experts.router", "block_sparse_moe.router.layer"},
    {"experts.gate", "block_sparse_moe.input_linear"},
    {"experts.up", "block_sparse_moe.input_linear"},
    {"experts.down", "block_sparse_moe.output_linear"},
    {0},
};

/* Each block adds m times its output to the residual. We hold the residual divided by m, so that blocks add their
 * outputs as they are. Only RMSNorms read the residual, and they give the same result for it if their epsilon is
 * divided by m squared. */
static status read_residual_scales(model_spec *spec, const json *text) {
    double embedding = 1, residual = 1;
    TRY(transformer_read_positive(&embedding, text, "embedding_multiplier"));
    TRY(transformer_read_positive(&residual, text, "residual_multiplier"));
    spec->embedding.scale = (float)(embedding / residual);
    spec->head.norm.epsilon = (float)((double)spec->head.norm.epsilon / (residual * residual));
    spec->layers[0].mixer.before = spec->layers[0].feed_forward.before = spec->head.norm;
    if (!isnormal(spec->embedding.scale) || !isfinite(spec->head.norm.epsilon)) {
        return status_fail(
            STATUS_INVALID,
            "residual_multiplier is %g, which is out of proportion to embedding_multiplier or rms_norm_eps", residual);
    }
    return STATUS_OK;
}

static status read_granite(model_spec *spec, const family_config *config) {
    double score_scale = 1, logit_divisor = 1;
    TRY(transformer_read(spec, config, defaults));
    TRY(transformer_read_attention_bias(spec, config->text));
    TRY(field_bool(&transformer_mlp(spec, 0)->bias, config->text, "mlp_bias"));
    TRY(read_residual_scales(spec, config->text));
    TRY(transformer_read_positive(&score_scale, config->text, "attention_multiplier"));
    TRY(transformer_read_positive(&logit_divisor, config->text, "logits_scaling"));
    transformer_attention(spec, 0)->score_scale = (float)score_scale;
    spec->head.logit_scale = (float)(1 / logit_divisor);
    transformer_repeat_layer(spec);
    return rope_read(spec, config, (rope_defaults){.theta = 1e4});
}

static status read_granitemoe(model_spec *spec, const family_config *config) {
    TRY(read_granite(spec, config));
    TRY(mixture_read_everywhere(spec, config->text, (experts_spec){.routing = {.count = 8, .chosen = 2}}));
    transformer_repeat_layer(spec);
    return STATUS_OK;
}

const model_family granite_family = {
    .model_type = "granite",
    .architecture = "GraniteForCausalLM",
    .read = read_granite,
    .stop_tokens = {2},
};

const model_family granitemoe_family = {
    .model_type = "granitemoe",
    .architecture = "GraniteMoeForCausalLM",
    .read = read_granitemoe,
    .stop_tokens = {2},
    .modules = experts_modules,
    .file_modules = experts_file_modules,
};
