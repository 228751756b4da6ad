#include "lib/arch/spec.h"

static status refuse(const char *what) {
    return status_fail(STATUS_UNSUPPORTED, "%s is not supported", what);
}

static status check_attention(const attention_spec *attention) {
    if (attention->head_norm.kind == NORM_LAYER) {
        return refuse("a LayerNorm of queries and keys");
    }
    /* A GPU grows queries in a pass before the kernel that applies the norm, which is the wrong order. */
    if (attention->head_norm.kind != NORM_NONE && attention->growth != 0) {
        return refuse("a norm of queries and keys, with queries that grow,");
    }
    return STATUS_OK;
}

/* The norm before a block makes its input, and in FP8 its codes, so no block can do without. The norm after it is
 * applied by the sum over ranks, which knows only RMSNorm. */
static status check_norms(const layer_spec *layer) {
    const block_spec *mixer = &layer->mixer, *feed_forward = &layer->feed_forward;
    if (!mixer->before.kind || (!layer->parallel && !feed_forward->before.kind)) {
        return refuse("a block without a norm before it");
    }
    if (layer->parallel && (feed_forward->before.kind || mixer->after.kind || feed_forward->after.kind)) {
        return refuse("a parallel layer with more than one norm");
    }
    if (mixer->after.kind == NORM_LAYER || feed_forward->after.kind == NORM_LAYER) {
        return refuse("a LayerNorm after a block");
    }
    return STATUS_OK;
}

static status check_layer(const layer_spec *layer) {
    TRY(check_norms(layer));
    /* The router applies the norm, and knows only RMSNorm. */
    const block_spec *normed = layer->parallel ? &layer->mixer : &layer->feed_forward;
    if (layer->feed_forward.kind == BLOCK_EXPERTS && normed->before.kind == NORM_LAYER) {
        return refuse("a LayerNorm before experts");
    }
    return layer->mixer.kind == BLOCK_ATTENTION ? check_attention(&layer->mixer.attention) : STATUS_OK;
}

int32_t spec_kv_source(const model_spec *spec, int32_t layer) {
    if (!spec_shares_kv(spec, layer)) {
        return layer;
    }
    int32_t source = layer - 1, window = spec->layers[layer].mixer.attention.window;
    while (source >= 0 && (spec->layers[source].mixer.kind != BLOCK_ATTENTION || spec_shares_kv(spec, source) ||
                           spec->layers[source].mixer.attention.window != window)) {
        source--;
    }
    return source;
}

/* The steps at a layer's end need all of the residual. Among several ranks, only a norm after the mixer ensures that.
 */
static status check_layer_end(const model_spec *spec, const layer_spec *layer) {
    bool has_branches = layer->feed_forward.kind == BLOCK_EXPERTS && layer->feed_forward.experts.norms_branches;
    if (!layer->scaled && (has_branches || spec->layer_inputs.width)) {
        return refuse("a layer with normed branches or an input of its own, but without a factor,");
    }
    return layer->scaled && !layer->mixer.after.kind ? refuse("a factor on a layer without a norm after its mixer")
                                                     : STATUS_OK;
}

static status check_shared_kv(const model_spec *spec, int32_t layer) {
    int32_t source = spec_kv_source(spec, layer);
    if (source < 0) {
        return status_fail(STATUS_INVALID, "it shares keys and values, but no earlier layer of its type has any");
    }
    const attention_spec *own = &spec->layers[layer].mixer.attention, *other = &spec->layers[source].mixer.attention;
    bool fits = own->q_heads == other->q_heads && own->kv_heads == other->kv_heads && own->head_dim == other->head_dim;
    return fits ? STATUS_OK : refuse("sharing the keys and values of a layer with other heads");
}

status spec_check(const model_spec *spec) {
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        TRY(status_context(check_layer_end(spec, &spec->layers[layer]), "layer %d", layer));
        TRY(spec_shares_kv(spec, layer) ? status_context(check_shared_kv(spec, layer), "layer %d", layer) : STATUS_OK);
        TRY(status_context(check_layer(&spec->layers[layer]), "layer %d", layer));
    }
    return spec->head.norm.kind ? STATUS_OK : refuse("a head without a norm");
}
