/* A mixture of experts: the route operation norms the input and chooses each row's experts, and the experts operation
 * sums their weighted results. A shared expert is an ordinary MLP, which runs between the two.
 *
 * Every rank of a stage has the whole router and every row, so all route alike, and no row travels to its experts. A
 * rank holds a range of the experts and a range of their width (shard.h), and the reduce after the block sums both.
 *
 * In a small step those kernels cost more than their work. So a shared expert that is like the others is loaded as one
 * more of them, and where the backend finds that better it is *folded* in: the router gives every row a route to it.
 *
 * With `norms_branches` the MLP and the experts each norm the residual themselves, and their results stay apart, since
 * each gets a norm once it is summed over the ranks. layer_end.c joins them. */
#include <math.h>

#include "lib/model/blocks/mlp.h"

enum {
    ROUTER = SLOT_FIRST_OWN,
    CHOICE_BIAS,
    GATE,
    UP,
    DOWN,
    ROUTER_NORM,
    EXPERT_SCALES,
    EXPERTS_NORM,
    SHARED_ROUTER,
    SHARED,
    SHARED_DOWN = SHARED + DOWN - GATE
};

_Static_assert(SHARED + MLP_SLOTS <= SLOT_LAYER_END, "the shared expert needs slots too");

static bool may_fold(const experts_spec *spec) {
    gate_function gate = spec->shared.activation == ACTIVATION_SILU ? GATE_SILU : GATE_GELU_TANH;
    return spec->shared.width == spec->width && spec->shared.gated && gate == spec->gate && !spec->bias &&
           !spec->shared.bias && !spec->norms_branches && spec->routing.count < EXPERTS_MAX_COUNT &&
           spec->routing.chosen < EXPERTS_MAX_CHOSEN;
}

static void declare(tensor_spec *slots, const model_spec *model, const block_spec *block) {
    static const mlp_names routed = {"experts.gate", "experts.up", "experts.down", "expert size", "expert rows"};
    static const mlp_names shared = {"shared_expert.gate", "shared_expert.up", "shared_expert.down",
                                     "shared expert's size", "shared rows"};
    const experts_spec *spec = &block->experts;
    tensor_extent count = {spec->routing.count, "number of experts"};
    slots[ROUTER] = (tensor_spec){.role = "experts.router",
                                  .use = TENSOR_ROUTER,
                                  .rows = count,
                                  .columns = block_hidden_extent(model),
                                  .has_bias = spec->router_bias,
                                  .adaptable = true};
    if (spec->choice_bias) {
        slots[CHOICE_BIAS] =
            (tensor_spec){.role = "experts.choice_bias", .use = TENSOR_FLOATS, .rows = count, .columns.size = 1};
    }
    mlp_declare(slots + GATE, model, &(mlp_spec){.width = spec->width, .gated = true, .bias = spec->bias}, &routed);
    for (int slot = GATE; slot <= DOWN; slot++) {
        slots[slot].experts = count.size;
        slots[slot].cut.rule = CUT_EXPERT;
    }
    if (spec->shared.width) {
        mlp_declare(slots + SHARED, model, &spec->shared, &shared);
        slots[SHARED].may_fold = slots[SHARED_DOWN].may_fold = may_fold(spec);
    }
    if (spec->norms_branches) {
        slots[ROUTER_NORM] = block_declare_norm("experts.router_norm", block->before, block_hidden_extent(model));
        slots[ROUTER_NORM].is_parameter = true;
        slots[EXPERT_SCALES] =
            (tensor_spec){.role = "experts.scales", .use = TENSOR_FLOATS, .rows = count, .columns.size = 1};
        slots[EXPERTS_NORM] = block_declare_norm("experts.norm_before", block->before, block_hidden_extent(model));
    }
    if (spec->gates_shared) {
        slots[SHARED_ROUTER] = block_declare_gates("shared_expert.router", model,
                                                   (tensor_extent){1, "number of shared experts"}, (tensor_cut){0});
    }
}

static block_needs needs(const block_spec *block, const shard *part) {
    const experts_spec *spec = &block->experts;
    block_needs needs = spec->shared.width ? mlp_needs(&spec->shared, part) : (block_needs){0};
    needs.gate_columns = spec->gates_shared ? BLOCK_GATES_MULTIPLE : 0;
    needs.expert_count = spec->routing.count + may_fold(spec);
    needs.chosen_experts = spec->routing.chosen + may_fold(spec);
    needs.expert_width = shard_cut(part, &(tensor_cut){.rule = CUT_EXPERT}, spec->width).room;
    return needs;
}

static bool folds(const block_call *call) {
    const network *net = call->net;
    return call->weights[SHARED].follows_experts && call->weights[SHARED_DOWN].follows_experts &&
           net->interface->folds_shared_expert(net->device, call->spec->experts.gates_shared);
}

static row_routes routes_of(const block_call *call) {
    row_routes routes = call->net->buffers.routes;
    routes.chosen = call->spec->experts.routing.chosen + folds(call);
    return routes;
}

/* The normed input is in the buffer `normed` afterwards, whether the router has put it there or the reduce before. */
static status route(const block_call *call) {
    const network *net = call->net;
    const weight *router = &call->weights[ROUTER];
    route_op op = {.out = routes_of(call),
                   .in = call->first.in.values,
                   .norm = call->first.norm,
                   .normed = call->first.normed.values,
                   .weight = router->matrix,
                   .bias = router->bias,
                   .choice_bias = call->weights[CHOICE_BIAS].matrix.data,
                   .rule = call->spec->experts.routing,
                   .adapters = router->adapters,
                   .scratch = net->buffers.experts_scratch,
                   .expert_scales = call->weights[EXPERT_SCALES].matrix.data,
                   .folds_shared = folds(call),
                   .shared_gate = call->weights[SHARED_ROUTER].matrix};
    if (call->spec->experts.norms_branches) {
        op.norm = block_norm(call->spec->before, &call->weights[ROUTER_NORM]);
        op.normed_gains = call->weights[EXPERTS_NORM].matrix.data;
        op.logit_scale = 1 / sqrtf((float)router->matrix.columns);
    }
    return net->interface->route(net->device, &op);
}

/* The router takes no codes, so none have been made of the input yet. */
static status run_shared(const block_call *call) {
    const network *net = call->net;
    const experts_spec *spec = &call->spec->experts;
    gemm_op first = {.in = block_activation_for(net->buffers.normed, &call->weights[SHARED])};
    TRY(net->interface->quantize(net->device, &(quantize_op){first.in, net->model->spec.hidden_size}));
    if (!spec->gates_shared) {
        return mlp_run(net, &spec->shared, call->weights + SHARED, first, call->last);
    }
    gemm_op gate = {.out.values = net->buffers.gates, .in.values = first.in.values, .epilogue = GEMM_STORE};
    TRY(block_gemm(net, gate, &call->weights[SHARED_ROUTER]));
    return mlp_run_gated(net, &spec->shared, call->weights + SHARED, first, call->last);
}

static status run_experts(const block_call *call, void *out, bool adds) {
    const network *net = call->net;
    const experts_spec *spec = &call->spec->experts;
    const weight *widen = &call->weights[GATE], *down = &call->weights[DOWN];
    range held = shard_experts(&net->part, spec->routing.count);
    experts_op op = {.out = out,
                     .adds = adds,
                     .in = net->buffers.normed.values,
                     .routes = routes_of(call),
                     .expert_count = spec->routing.count + folds(call),
                     .first_expert = held.first,
                     .held = held.count + folds(call),
                     .widen = widen->matrix,
                     .down = down->matrix,
                     .widen_bias = widen->bias,
                     .down_bias = down->bias,
                     .gate = spec->gate,
                     .quantizes_inputs = net->gemms.take_codes || net->gemms.quantize_blocks,
                     .widen_adapters = widen->adapters,
                     .down_adapters = down->adapters,
                     .scratch = net->buffers.experts_scratch};
    return net->interface->experts(net->device, &op);
}

/* The input is the residual itself, since the mixer of such a layer has a norm after it. The MLP goes first, since it
 * takes the buffer `normed` for scratch. */
static status run_branches(const block_call *call) {
    const network *net = call->net;
    TRY(mlp_run(net, &call->spec->experts.shared, call->weights + SHARED, call->first, call->last));
    TRY(route(call));
    return run_experts(call, net->buffers.branch, false);
}

static status run(const block_call *call) {
    const experts_spec *spec = &call->spec->experts;
    if (spec->norms_branches) {
        return run_branches(call);
    }
    TRY(route(call));
    bool runs_shared = spec->shared.width && !folds(call);
    TRY(runs_shared ? run_shared(call) : STATUS_OK);
    return run_experts(call, call->last.out.values, runs_shared || call->last.epilogue == GEMM_ADD);
}

const block_type experts_block = {declare, NULL, needs, run, NULL};
