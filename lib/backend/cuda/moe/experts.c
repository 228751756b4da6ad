/* Launches the kernels that experts_choice.h picks for routing and for the experts. The routes stay on the device, so
 * the launches depend only on the step's shape, and a CUDA graph can hold them. */
#include <assert.h>

#include "lib/backend/cuda/lora/experts.h"
#include "lib/backend/cuda/runtime/state.h"

static step_facts facts_for(const backend *self, bool has_pool) {
    step_facts step = facts_of_rows(self);
    step.adapted &= has_pool && !self->steps.batch.spares_experts;
    return step;
}

static status norm_rows(backend *self, const route_op *op, const void *gains, int32_t rows) {
    gemm_op norm = {.in = {.values = (void *)op->in}, .weight = op->weight, .norm = op->norm};
    norm.norm.gains = gains;
    CUDA_TRY(launch_norm(&norm, (activation){.values = op->normed}, rows, NULL, &self->queue));
    return STATUS_OK;
}

/* The portable GEMM sums in the same order on every rank, which a timed choice among cuBLASLt's kernels would not. */
static status route_in_passes(backend *self, const route_op *op, const route_state *routes, step_facts step) {
    float *logits = op->scratch;
    TRY(op->norm.kind ? norm_rows(self, op, op->norm.gains, step.rows) : STATUS_OK);
    tiled_gemm gemm = {.out = logits,
                       .in = op->norm.kind ? op->normed : op->in,
                       .rows = step.rows,
                       .input_rows = step.rows,
                       .tile_rows = choose_router_tile_rows(step.rows),
                       .weight = op->weight,
                       .bias = op->bias,
                       .epilogue = TILED_FLOATS};
    CUDA_TRY(launch_tiled_portable(&gemm, &self->queue));
    if (step.adapted) {
        CUDA_TRY(launch_adapt_router(op, logits, &self->steps.batch, &self->queue));
    }
    TRY(op->normed_gains ? norm_rows(self, op, op->normed_gains, step.rows) : STATUS_OK);
    CUDA_TRY(launch_choose(op, logits, routes, &self->steps.batch, &self->queue));
    return STATUS_OK;
}

bool folds_shared_expert(const backend *self, bool is_gated) {
    return choose_folding(is_gated, facts_of_rows(self));
}

status operation_route(backend *self, const route_op *op) {
    assert(op->weight.format == FORMAT_BF16);
    if (self->steps.routes.uncounted == COUNTED_ROUTES) {
        TRY(count_touched_experts(self));
    }
    /* A drafter's routes mark the spare row, which is never counted. */
    route_state routes = self->steps.routes;
    routes.uncounted = self->steps.batch.is_drafters ? COUNTED_ROUTES : self->steps.routes.uncounted++;
    step_facts step = facts_for(self, op->adapters.pool);
    route_method method = choose_route(op->rule.count, op->weight.columns, step);
    if (method == ROUTE_IN_PASSES) {
        assert(!op->folds_shared);
        TRY(route_in_passes(self, op, &routes, step));
    } else {
        CUDA_TRY(launch_route(op, method, &routes, &self->steps.batch, &self->queue));
    }
    return STATUS_OK;
}

status count_touched_experts(backend *self) {
    route_state *routes = &self->steps.routes;
    if (routes->uncounted) {
        CUDA_TRY(launch_count_touched(routes, &self->steps.batch, &self->queue));
        routes->uncounted = 0;
    }
    return STATUS_OK;
}

typedef struct {
    const experts_op *op;
    step_facts step;
    experts_choice choice;
    experts_layout layout;
} experts_launch;

static void *in_scratch(const experts_launch *job, size_t offset) {
    return (char *)job->op->scratch + offset;
}

static status multiply_groups(backend *self, const experts_launch *job, grouped_choice choice, tiled_gemm gemm) {
    if (choice.quantizes) {
        void *codes = in_scratch(job, job->layout.codes);
        float *scales = in_scratch(job, job->layout.scales);
        CUDA_TRY(launch_quantize_blocks(codes, scales, gemm.in, (norm_params){0}, gemm.input_rows, gemm.weight.columns,
                                        &self->queue));
        gemm.quantized = (quantized_rows){codes, scales, true};
    }
    CUDA_TRY((choice.on_hopper ? launch_tiled_hopper : launch_tiled_portable)(&gemm, &self->queue));
    return STATUS_OK;
}

/* An adapter's term must be added before the gate, so with adapters its kernel applies the gate. */
static status run_by_groups(backend *self, const experts_launch *job) {
    const experts_op *op = job->op;
    const experts_layout *at = &job->layout;
    const device_batch *step = &self->steps.batch;
    bool adapted = job->step.adapted;
    sorted_pairs sorted = {in_scratch(job, at->counts), in_scratch(job, at->tiles), in_scratch(job, at->sources),
                           in_scratch(job, at->pairs), in_scratch(job, at->places)};
    void *gated = in_scratch(job, at->gated), *results = in_scratch(job, at->results);
    pair_places places = {sorted.pairs, &sorted.counts->places, job->choice.max_places};
    row_groups groups = {.tiles = sorted.tiles,
                         .count = &sorted.counts->tiles,
                         .max_count = job->choice.max_tiles,
                         .matrices = op->held,
                         .cursor = &sorted.counts->cursor};
    CUDA_TRY(launch_sort_pairs(op, sorted, step->row_count, &job->choice, &self->queue));

    tiled_gemm widen = {.out = adapted ? in_scratch(job, at->ungated) : gated,
                        .in = op->in,
                        .sources = sorted.sources,
                        .rows = places.max_count,
                        .input_rows = step->row_count,
                        .groups = groups,
                        .tile_rows = job->choice.tile_rows,
                        .weight = op->widen,
                        .bias = op->widen_bias,
                        .epilogue = adapted ? TILED_STORE : TILED_GATED,
                        .gate = op->gate};
    if (job->choice.spreads_rows) {
        CUDA_TRY(launch_spread(op, results, sorted.places, step->row_count, &self->queue));
        widen.in = results;
        widen.sources = NULL;
        widen.input_rows = places.max_count;
    }
    TRY(multiply_groups(self, job, job->choice.widen, widen));
    if (adapted) {
        CUDA_TRY(launch_adapt_widen(op, gated, widen.out, places, step, &self->queue));
    }

    groups.are_settled = true;
    tiled_gemm down = {.out = results,
                       .in = gated,
                       .rows = places.max_count,
                       .input_rows = places.max_count,
                       .groups = groups,
                       .tile_rows = job->choice.tile_rows,
                       .weight = op->down,
                       .bias = op->down_bias,
                       .epilogue = TILED_STORE};
    TRY(multiply_groups(self, job, job->choice.down, down));
    if (adapted) {
        CUDA_TRY(launch_adapt_down(op, results, gated, places, step, &self->queue));
    }
    CUDA_TRY(launch_combine(op, results, sorted.places, step->row_count, &self->queue));
    return STATUS_OK;
}

status operation_experts(backend *self, const experts_op *op) {
    step_facts step = facts_for(self, op->widen_adapters.pool || op->down_adapters.pool);
    experts_shape shape = {.max_rows = step.rows,
                           .hidden = op->down.rows,
                           .width = op->down.columns,
                           .expert_count = op->held,
                           .chosen = op->routes.chosen,
                           .max_adapter_rank = step.adapted ? self->steps.shrunk.max_rank : 0};
    experts_launch job = {op, step, choose_experts(op, step, self->has_hopper_tiles), experts_layout_of(&shape)};
    switch (job.choice.method) {
    case EXPERTS_NONE_HELD:
        CUDA_TRY(launch_combine(op, NULL, NULL, step.rows, &self->queue));
        return STATUS_OK;
    case EXPERTS_BY_PAIRS:
        CUDA_TRY(launch_widen_pairs(op, step.rows, in_scratch(&job, job.layout.gated), &self->queue));
        CUDA_TRY(launch_down_pairs(op, step.rows, in_scratch(&job, job.layout.gated), &self->queue));
        return STATUS_OK;
    case EXPERTS_BY_GROUPS:
        break;
    }
    return run_by_groups(self, &job);
}
