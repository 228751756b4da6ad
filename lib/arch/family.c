#include "lib/arch/family.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "lib/base/json_fields.h"

#define FAMILY(name) extern const model_family name##_family;
#include "lib/arch/families/table.h"
#undef FAMILY

static const model_family *const families[] = {
#define FAMILY(name) &name##_family,
#include "lib/arch/families/table.h"
#undef FAMILY
};

/* Most families have Llama's names, Qwen's for the norms of queries and keys, and DeepSeek's for experts. */
static const module_alias usual_modules[] = {
    {"embedding.tokens", "embed_tokens"},
    {"head.norm", "norm"},
    {"head.output", "lm_head"},
    {"layers", "layers"},
    {"mixer.norm_before", "input_layernorm"},
    {"feed_forward.norm_before", "post_attention_layernorm"},
    {"attention.query", "self_attn.q_proj"},
    {"attention.key", "self_attn.k_proj"},
    {"attention.value", "self_attn.v_proj"},
    {"attention.gate", "self_attn.q_proj"},
    {"attention.output", "self_attn.o_proj"},
    {"attention.query_norm", "self_attn.q_norm"},
    {"attention.key_norm", "self_attn.k_norm"},
    {"attention.sinks", "self_attn.sinks"},
    {"latent.query", "self_attn.q_proj"},
    {"latent.query_down", "self_attn.q_a_proj"},
    {"latent.query_norm", "self_attn.q_a_layernorm"},
    {"latent.query_up", "self_attn.q_b_proj"},
    {"latent.kv_down", "self_attn.kv_a_proj_with_mqa"},
    {"latent.kv_norm", "self_attn.kv_a_layernorm"},
    {"latent.kv_up", "self_attn.kv_b_proj"},
    {"latent.output", "self_attn.o_proj"},
    {"delta.query", "linear_attn.in_proj_qkv"},
    {"delta.key", "linear_attn.in_proj_qkv"},
    {"delta.value", "linear_attn.in_proj_qkv"},
    {"delta.output_gate", "linear_attn.in_proj_z"},
    {"delta.strength", "linear_attn.in_proj_b"},
    {"delta.step", "linear_attn.in_proj_a"},
    {"delta.query_taps", "linear_attn.conv1d"},
    {"delta.key_taps", "linear_attn.conv1d"},
    {"delta.value_taps", "linear_attn.conv1d"},
    {"delta.log_rates", "linear_attn.A_log"},
    {"delta.step_biases", "linear_attn.dt_bias"},
    {"delta.norm", "linear_attn.norm"},
    {"delta.output", "linear_attn.out_proj"},
    {"mlp.gate", "mlp.gate_proj"},
    {"mlp.up", "mlp.up_proj"},
    {"mlp.down", "mlp.down_proj"},
    {"experts.router", "mlp.gate"},
    {"experts.choice_bias", "mlp.gate.e_score_correction_bias"},
    {"experts.gate", "mlp.experts.gate_up_proj"},
    {"experts.up", "mlp.experts.gate_up_proj"},
    {"experts.down", "mlp.experts.down_proj"},
    {"shared_expert.gate", "mlp.shared_experts.gate_proj"},
    {"shared_expert.up", "mlp.shared_experts.up_proj"},
    {"shared_expert.down", "mlp.shared_experts.down_proj"},
    {"shared_expert.router", "mlp.shared_expert_gate"},
    {0},
};

/* Most checkpoints are published with a module for each expert, and quantizers give the others that form too. */
static const module_alias usual_file_modules[] = {
    {"experts.gate", "mlp.experts.*.gate_proj"},
    {"experts.up", "mlp.experts.*.up_proj"},
    {"experts.down", "mlp.experts.*.down_proj"},
    {0},
};

/* The second form is that of transformers' bare model, from which embedding models and their adapters are saved. */
static const name_prefixes usual_prefixes[] = {{"model.", ""}, {"", ""}, {0}};

const name_prefixes family_llava_prefixes[] = {
    {"model.", ""}, {"language_model.model.", "language_model."}, {"model.language_model.", ""}, {0}};
const char *const family_llava_image_prefixes[] = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                                                   "model.multi_modal_projector.", NULL};
const name_prefixes family_qwen_vl_prefixes[] = {{"model.language_model.", ""}, {0}};
const char *const family_qwen_vl_image_prefixes[] = {"model.visual.", NULL};

const module_alias family_mixtral_file_modules[] = {
    {"experts.router", "block_sparse_moe.gate"},
    {"experts.choice_bias", "block_sparse_moe.e_score_correction_bias"},
    {"experts.gate", "block_sparse_moe.experts.*.w1"},
    {"experts.up", "block_sparse_moe.experts.*.w3"},
    {"experts.down", "block_sparse_moe.experts.*.w2"},
    {0},
};

/* Much used architectures that have no family here, with what they would need. */
static const struct {
    const char *model_types[8];
    const char *missing;
} unserved[] = {
    {{"deepseek_v32", "glm_moe_dsa"}, "multi-head latent attention with a sparse indexer"},
    {{"nemotron_h", "granitemoehybrid"}, "Mamba-2 layers"},
};

const model_family *family_named(str model_type) {
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (str_is(model_type, families[i]->model_type)) {
            return families[i];
        }
    }
    return NULL;
}

static status refuse_family(const json *model_type) {
    if (!model_type) {
        return status_fail(STATUS_INVALID, "model_type is missing");
    }
    for (size_t i = 0; i < COUNT_OF(unserved); i++) {
        for (const char *const *name = unserved[i].model_types; *name; name++) {
            if (json_is_text(model_type, *name)) {
                return field_refuse(STATUS_UNSUPPORTED, "model_type", model_type, "Lockstep lacks what it needs: %s",
                                    unserved[i].missing);
            }
        }
    }
    strbuf names = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it takes family_named's NULL for a row of the table */
        strbuf_printf(&names, "%s%s", i ? ", " : "", families[i]->model_type);
    }
    status error =
        field_refuse(STATUS_UNSUPPORTED, "model_type", model_type, "the supported architectures are %s", names.ptr);
    strbuf_free(&names);
    return error;
}

/* Whether it names the family's class without the head, as MistralModel does for MistralForCausalLM. */
static bool is_bare_class(const json *name, const model_family *family) {
    const char *head = strstr(family->architecture, "For");
    size_t stem = head ? (size_t)(head - family->architecture) : strlen(family->architecture) - strlen("LMHeadModel");
    if (name->type != JSON_STRING || strncmp(name->text.ptr, family->architecture, stem) != 0) {
        return false;
    }
    str rest = str_slice(name->text, stem, name->text.len);
    return str_is(rest, "Model") || str_is(rest, "TextModel");
}

bool family_is_bare(const model_family *self, const json *root) {
    const json *names = json_get(root, "architectures");
    return json_is(names, JSON_ARRAY) && names->count == 1 && is_bare_class(names->items, self);
}

/* Classifiers and reward models share a family's model_type. Early Llama files spell it "LLaMA". */
static status check_architecture(const json *root, const model_family *family, bool may_lack_head) {
    const json *names = json_get(root, "architectures");
    if (!json_is(names, JSON_ARRAY) || names->count == 0) {
        return STATUS_OK;
    }
    if (family_is_bare(family, root)) {
        return may_lack_head ? STATUS_OK
                             : field_refuse(STATUS_UNSUPPORTED, "architectures", names,
                                            "only %s is supported for model_type %s, unless a modules.json of "
                                            "sentence-transformers says how the model gives embeddings",
                                            family->architecture, family->model_type);
    }
    JSON_EACH (name, names) {
        if ((name->type == JSON_STRING && strcasecmp(name->text.ptr, family->architecture) == 0) ||
            (family->other_architecture && json_is_text(name, family->other_architecture))) {
            return STATUS_OK;
        }
    }
    return field_refuse(STATUS_UNSUPPORTED, "architectures", names, "only %s is supported for model_type %s",
                        family->architecture, family->model_type);
}

/* In transformers this key lets every row of any family see the whole prompt. A model that holds the text model
 * passes its own value down. */
static status check_causal(const json *keys) {
    bool is_causal = true;
    TRY(field_bool(&is_causal, keys, "is_causal"));
    return is_causal ? STATUS_OK
                     : status_fail(STATUS_UNSUPPORTED, "is_causal is false, but only causal models are supported");
}

status family_read(model_spec *spec, const json *root, const json *rope_override) {
    const json *model_type = json_get(root, "model_type");
    const model_family *family = json_is(model_type, JSON_STRING) ? family_named(model_type->text) : NULL;
    if (!family) {
        return refuse_family(model_type);
    }
    TRY(check_architecture(root, family, spec->head.optional));
    const json *text = family->foreign_prefixes ? json_get(root, "text_config") : root;
    if (text && text->type != JSON_OBJECT) {
        return field_refuse(STATUS_INVALID, "text_config", text, "must be an object");
    }
    TRY(check_causal(root));
    TRY(check_causal(text));
    snprintf(spec->model_type, sizeof spec->model_type, "%s", family->model_type);
    TRY(family->read(spec, &(family_config){root, text, rope_override}));
    return spec_check(spec);
}

const char *family_find_module(const module_alias *modules, const char *role) {
    for (const module_alias *alias = modules; alias && alias->role; alias++) {
        if (strcmp(alias->role, role) == 0) {
            return alias->module;
        }
    }
    return NULL;
}

const char *family_module(const model_family *self, const char *role) {
    const char *module = family_find_module(self->modules, role);
    module = module ? module : family_find_module(usual_modules, role);
    assert(module); /* a family names each role that it uses and Llama lacks */
    return module;
}

const char *family_file_module(const model_family *self, const char *role, int32_t form) {
    const module_alias *const lists[] = {self->file_modules, usual_file_modules};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        const char *module = family_find_module(lists[i], role);
        if (module && form-- == 0) {
            return module;
        }
    }
    return NULL;
}

const name_prefixes *family_prefixes(const model_family *self) {
    return self->prefixes ? self->prefixes : usual_prefixes;
}
