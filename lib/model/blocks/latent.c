/* Multi-head latent attention, as DeepSeek-V2 introduced it. One GEMM makes a row's two low-rank vectors and its rotary
 * key, the latent operation does all that follows up to the heads' results, and a last GEMM projects those. Ranks share
 * out the heads. Each makes the low-rank vectors itself, and keeps the whole KV cache of its layers. */
#include "lib/backend/latent_needs.h"
#include "lib/model/blocks/block.h"

/* FIRST makes the queries' low-rank vector, or in a model without one the queries themselves. */
enum { FIRST = SLOT_FIRST_OWN, KV_DOWN, QUERY_NORM, QUERY_UP, KV_NORM, KV_UP, OUTPUT };

static tensor_cut head_cut(int32_t head_dim) {
    return (tensor_cut){.rule = CUT_HEADS, .name = "query heads", .head_dim = head_dim, .group = 1};
}

static tensor_spec linear(const char *role, tensor_extent rows, tensor_extent columns, bool has_bias) {
    return (tensor_spec){
        .role = role, .use = TENSOR_LINEAR, .rows = rows, .columns = columns, .has_bias = has_bias, .adaptable = true};
}

static norm_spec inner_norm(const latent_spec *spec) {
    return (norm_spec){NORM_RMS, spec->norm_epsilon};
}

static void declare(tensor_spec *slots, const model_spec *model, const block_spec *block) {
    const latent_spec *spec = &block->latent;
    int32_t query_dim = spec->plain_dim + spec->rope_dim, expanded_dim = spec->plain_dim + spec->value_dim;
    tensor_extent hidden = block_hidden_extent(model), queries = {spec->heads * query_dim, "query width"};
    tensor_extent rank = {spec->query_rank, "q_lora_rank"}, latent = {spec->latent_dim, "kv_lora_rank"};
    if (spec->query_rank) {
        slots[FIRST] = linear("latent.query_down", rank, hidden, spec->bias);
        slots[QUERY_NORM] = block_declare_norm("latent.query_norm", inner_norm(spec), rank);
        slots[QUERY_UP] = linear("latent.query_up", queries, rank, false);
    } else {
        slots[FIRST] = linear("latent.query", queries, hidden, false);
    }
    slots[spec->query_rank ? QUERY_UP : FIRST].cut = head_cut(query_dim);

    tensor_extent cached = {spec->latent_dim + spec->rope_dim, "kv_lora_rank plus qk_rope_head_dim"};
    slots[KV_DOWN] = linear("latent.kv_down", cached, hidden, spec->bias);
    slots[KV_DOWN].stacked = true;
    slots[KV_NORM] = block_declare_norm("latent.kv_norm", inner_norm(spec), latent);
    slots[KV_UP] =
        linear("latent.kv_up", (tensor_extent){spec->heads * expanded_dim, "width of keys and values"}, latent, false);
    slots[KV_UP].cut = head_cut(expanded_dim);
    slots[KV_UP].held_wide = true;

    slots[OUTPUT] =
        linear("latent.output", hidden, (tensor_extent){spec->heads * spec->value_dim, "value width"}, spec->bias);
    slots[OUTPUT].cut = head_cut(spec->value_dim);
    slots[OUTPUT].cut.of_columns = true;
}

static latent_layout layout_with(const latent_spec *spec, int32_t heads) {
    return (latent_layout){heads, spec->latent_dim, spec->rope_dim, spec->plain_dim, spec->value_dim};
}

static status check(const block_spec *block, backend_kind kind, const format_info *format) {
    const latent_spec *spec = &block->latent;
    latent_layout heads = layout_with(spec, spec->heads);
    TRY(latent_check(kind, &heads, spec->query_rank));
    const struct {
        const char *name;
        int32_t size;
    } sizes[] = {{"q_lora_rank", spec->query_rank},
                 {"kv_lora_rank plus qk_rope_head_dim", spec->latent_dim + spec->rope_dim},
                 {"qk_nope_head_dim plus qk_rope_head_dim", spec->plain_dim + spec->rope_dim},
                 {"v_head_dim", spec->value_dim}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        if (sizes[i].size % format->multiple != 0) {
            return status_fail(STATUS_UNSUPPORTED, "%s is %d, but %s weights need a multiple of %d", sizes[i].name,
                               sizes[i].size, format->name, format->multiple);
        }
    }
    return STATUS_OK;
}

static latent_layout layout_of(const latent_spec *spec, const shard *part) {
    tensor_cut cut = head_cut(1);
    return layout_with(spec, shard_cut(part, &cut, spec->heads).held.count);
}

/* The queries lie in `wide`. The low-rank vectors then need another place, and borrow `inner` from this element on,
 * which is past the first row of the heads' results. */
static int32_t low_rank_start(const latent_layout *heads) {
    return ROUND_UP(heads->heads * heads->value_dim, BACKEND_ALIGN_BYTES);
}

static block_needs needs(const block_spec *block, const shard *part) {
    const latent_spec *spec = &block->latent;
    latent_layout heads = layout_of(spec, part);
    int32_t cached = latent_cached_width(&heads), low_rank = spec->query_rank ? spec->query_rank + cached : 0;
    return (block_needs){.wide_columns = latent_query_width(&heads) + (low_rank ? 0 : cached),
                         .inner_columns = low_rank_start(&heads) + low_rank,
                         .latent = heads};
}

/* Before the operation uses it, it holds the queries' low-rank vector after its norm. */
static size_t scratch_bytes(const block_spec *block, const shard *part, backend_kind kind, const budget *plan) {
    latent_layout heads = layout_of(&block->latent, part);
    size_t rows = plan->limits.max_rows, element = dtype_size(backend_activation_type(kind));
    return MAX_OF(latent_scratch_bytes(kind, &heads, plan->limits.max_rows), rows * block->latent.query_rank * element);
}

static gemm_op query_up(const block_call *call) {
    const network *net = call->net;
    gemm_op op = {.out.values = net->buffers.wide,
                  .norm = block_norm(inner_norm(&call->spec->latent), &call->weights[QUERY_NORM]),
                  .normed = block_activation_for(net->buffers.inner, &call->weights[QUERY_UP]),
                  .epilogue = GEMM_STORE};
    op.normed.values = net->buffers.mixer_scratch;
    return block_gemm_op(net, op, &call->weights[QUERY_UP]);
}

static status attend(const block_call *call, void *in) {
    const network *net = call->net;
    const latent_spec *spec = &call->spec->latent;
    layer_pages pages = network_layer_pages(net, call->layer);
    latent_op op = {.out = call->only_stores ? NULL : net->buffers.inner.values,
                    .in = in,
                    .heads = layout_of(spec, &net->part),
                    .latent_norm = block_norm(inner_norm(spec), &call->weights[KV_NORM]),
                    .kv_up = call->weights[KV_UP].matrix,
                    .adapters = call->weights[KV_UP].adapters,
                    .rope_frequencies = net->buffers.ropes[spec->rope].frequencies,
                    .short_frequencies = net->buffers.ropes[spec->rope].short_frequencies,
                    .rope_scale = net->model->spec.ropes[spec->rope].scale,
                    .interleaved_rope = spec->interleaved_rope,
                    .score_scale = spec->score_scale,
                    .kv = pages.kv,
                    .block_stride = pages.block_stride,
                    .cache_group = pages.group,
                    .table = pages.table,
                    .scratch = net->buffers.mixer_scratch};
    if (spec->query_rank) {
        op.query_up = query_up(call);
    }
    return net->interface->latent(net->device, &op);
}

static status run(const block_call *call) {
    const network *net = call->net;
    gemm_op first = call->first;
    latent_layout heads = layout_of(&call->spec->latent, &net->part);
    size_t skipped = low_rank_start(&heads) * dtype_size(backend_activation_type(net->interface->kind));
    first.out.values = call->spec->latent.query_rank ? (char *)net->buffers.inner.values + skipped : net->buffers.wide;
    first.epilogue = GEMM_STORE;
    TRY(block_gemm(net, first, &call->weights[FIRST]));
    TRY(attend(call, first.out.values));
    return call->only_stores ? STATUS_OK : block_project_inner(net, call->last, &call->weights[OUTPUT]);
}

const block_type latent_block = {
    .declare = declare, .check = check, .needs = needs, .run = run, .scratch_bytes = scratch_bytes};
