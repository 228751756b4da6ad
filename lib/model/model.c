/* Starts a rank: it opens the device, agrees with the other ranks on the limits, allocates, loads and warms up. Steps
 * are then step.c's job. */
#include "lib/model/model.h"

#include <math.h>
#include <string.h>

#include "lib/base/mem.h"
#include "lib/model/blocks/vocabulary.h"
#include "lib/model/step.h"

typedef struct {
    int32_t rows;
    size_t embedding_values; /* that this rank gives */
} step_size;

struct model_runner {
    network net;
    network draft_net; /* its `model` is NULL without a drafter, and only the last stage fills in the rest */
    drafter_runner drafter;
    budget budget;
    backend_device device;
    step_staging staging;
    resident_pool adapters;
    /* The sizes of step n pass from the submitting thread to the collecting one in slot n % PLAN_STEPS_IN_FLIGHT. */
    step_size sizes[PLAN_STEPS_IN_FLIGHT];
    uint64_t submitted, collected;
    const routing_rule *routing; /* of the rank's layers with experts, or NULL */
    int32_t routed_layers;
    double expected_experts;
};

static void enter_phase(model_runner *self, const char *phase) {
    self->net.progress->phase = phase;
    self->net.progress->ticks++;
}

/* Collective, so it is also a barrier. */
static status least_over_ranks(int32_t *value, const backend_options *options) {
    int32_t *all = mem_alloc(backend_world_size(options), sizeof *all);
    status result = options->host.all_gather(options->host.context, all, value, sizeof *value);
    for (int32_t rank = 0; !result && rank < backend_world_size(options); rank++) {
        *value = MIN_OF(*value, all[rank]);
    }
    free(all);
    return result;
}

/* Collective. A rank that fails still takes part if `all_fail`, and then makes the others fail too. */
static status agree_on_limits(model_runner *self, const budget_request *request, const backend_options *options,
                              bool all_fail) {
    network *net = &self->net;
    size_t free_bytes = budget_share(&self->device, net->interface->kind, request);
    status error =
        status_context(budget_make(&self->budget, net->model, &net->part, net->interface->kind, request, free_bytes),
                       "%s", self->device.name);
    if (error && !all_fail) {
        return error;
    }
    int32_t kv_blocks = error ? 0 : self->budget.limits.kv_blocks;
    status lost = least_over_ranks(&kv_blocks, options);
    if (error || lost) {
        status_free(error && lost ? lost : NULL);
        return error ? error : lost;
    }
    return kv_blocks ? budget_agree(&self->budget, request, kv_blocks)
                     : status_fail(STATUS_LIMIT, "another rank cannot hold it");
}

/* Ranks that share a device all look at it after each has opened it, and before any has allocated. A drafter that the
 * operator did not ask for must not keep the model from starting or cost it context, so then all ranks try again
 * without it. */
static status agree_on_budget(model_runner *self, const model_options *options) {
    network *net = &self->net;
    bool is_first = backend_world_rank(&options->backend) == 0;
    TRY(least_over_ranks(&(int32_t){0}, &options->backend));
    TRY(net->interface->describe(net->device, &self->device));
    budget_request request = options->request;
    request.unified_memory = self->device.unified_memory;
    request.lacks_fp8_gemm = !self->device.multiplies_fp8;
    request.drafter = self->draft_net.model;
    bool is_optional = request.drafter && request.drafter->spec.drafter.is_optional;
    status error = agree_on_limits(self, &request, &options->backend, is_optional);
    if (error && is_optional) {
        if (is_first) {
            log_warning("the model's MTP layer is left unused: %s", error->message);
        }
        status_free(error);
        free(self->draft_net.model);
        request.drafter = self->draft_net.model = NULL;
        error = agree_on_limits(self, &request, &options->backend, false);
    }
    TRY(error);
    int32_t context = self->budget.limits.max_context;
    if (is_first && !request.settings.max_context && !request.promised_context &&
        context < net->model->spec.max_context) {
        log_warning("the context is lowered from the model's %d tokens to %d, which is what the KV cache holds",
                    net->model->spec.max_context, context);
    }
    return STATUS_OK;
}

static bool holds_drafter(const model_runner *self) {
    return self->draft_net.model && self->net.part.samples;
}

static status write_ropes(const network *net) {
    for (int index = 0; index < MODEL_MAX_ROPES; index++) {
        const rope_spec *rope = &net->model->spec.ropes[index];
        TRY(net->interface->write(net->device, net->buffers.ropes[index].frequencies, rope->frequencies,
                                  sizeof rope->frequencies));
        TRY(net->interface->write(net->device, net->buffers.ropes[index].short_frequencies, rope->short_frequencies,
                                  sizeof rope->short_frequencies));
    }
    return STATUS_OK;
}

static status allocate_state(model_runner *self) {
    network *net = &self->net;
    const budget *plan = &self->budget;
    held_model target = {net->model, net->part}, held = {.model = self->draft_net.model};
    TRY(held.model ? shard_make_drafter(&held.part, held.model, &net->part) : STATUS_OK);
    void *own, *exchanged = NULL, *kv;
    TRY(net->interface->allocate(net->device, &own, plan->buffer_bytes - plan->exchanged_bytes));
    TRY(plan->exchanged_bytes ? net->interface->take_buffer(net->device, &exchanged, plan->exchanged_bytes)
                              : STATUS_OK);
    buffer_memory memory = {{.base = own}, {.base = exchanged}};
    buffers_carve(&net->buffers, &self->draft_net.buffers, &memory, &target, &held, net->interface->kind, plan);
    TRY(net->interface->allocate(net->device, &kv, budget_kv_bytes(plan)));
    net->gemms = plan->gemms;
    net->kv = kv;
    net->kv_layout = plan->kv;
    net->kv_blocks = plan->limits.kv_blocks;
    net->tentative_rows = plan->tentative_rows;
    net->reader = held.model ? &held.model->spec.drafter : NULL;
    self->draft_net.part = held.part;
    step_staging_init(&self->staging, net, &plan->limits, &self->adapters, holds_drafter(self) ? &self->drafter : NULL);
    return write_ropes(net);
}

/* Its network has its model, part and buffers by now, and shares the device and the KV cache with the target's. */
static status load_drafter(model_runner *self, const checkpoint *source, const model_options *options) {
    const network *target = &self->net;
    network *net = &self->draft_net;
    *net = (network){.interface = target->interface,
                     .device = target->device,
                     .model = net->model,
                     .part = net->part,
                     .buffers = net->buffers,
                     .gemms = self->budget.drafter_gemms,
                     .kv = target->kv,
                     .kv_layout = target->kv_layout,
                     .first_kv_layer = target->model->spec.layer_count,
                     .kv_blocks = target->kv_blocks,
                     .tentative_rows = target->tentative_rows,
                     .kv_is_fp8 = target->kv_is_fp8,
                     .progress = target->progress};
    TRY(weights_load_drafter(&net->weights, source, &net->part, &(held_model){target->model, target->part},
                             &target->weights, net->device, options));
    if (net->buffers.token_map) {
        TRY(net->interface->write(net->device, net->buffers.token_map, checkpoint_token_map(source),
                                  net->model->spec.drafter.head_tokens * sizeof *net->buffers.token_map));
    }
    drafter_init(&self->drafter, net, target);
    return write_ropes(net);
}

static status allocate_pool(model_runner *self, const engine_settings *settings) {
    network *net = &self->net;
    int32_t max_rank = settings->has_adapters ? settings->max_adapter_rank : 0;
    void *memory = NULL;
    TRY(max_rank ? net->interface->allocate(net->device, &memory, self->budget.adapter_bytes) : STATUS_OK);
    resident_pool_init(&self->adapters, net->interface, net->device, memory, self->budget.limits.adapter_units,
                       max_rank);
    return STATUS_OK;
}

static int32_t vector_width(const model_runner *self) {
    return rank_pools(self->net.model, &self->net.part) ? self->budget.limits.embedding_width : 0;
}

/* A model's recurrent layers are all alike, as are those with latent attention. */
static status describe_mixers(backend_limits *sizes, const network *net) {
    range layers = net->part.layers;
    for (int32_t layer = layers.first; layer < layers.first + layers.count; layer++) {
        const block_spec *mixer = &net->model->spec.layers[layer].mixer;
        block_needs needs = block_type_of(mixer)->needs(mixer, &net->part);
        sizes->latent = needs.latent.heads ? needs.latent : sizes->latent;
        sizes->delta = needs.delta.value_heads ? needs.delta : sizes->delta;
        if (!needs.heads.q_heads || memcmp(&needs.heads, &sizes->heads, sizeof needs.heads) == 0) {
            continue;
        }
        head_layout *place = sizes->heads.q_heads ? &sizes->other_heads : &sizes->heads;
        if (place->q_heads && memcmp(&needs.heads, place, sizeof *place) != 0) {
            return status_fail(STATUS_UNSUPPORTED, "layer %d has a third shape of attention heads, but the most is two",
                               layer);
        }
        *place = needs.heads;
    }
    sizes->delta.tentative_rows = sizes->delta.value_heads ? net->tentative_rows : 0;
    return STATUS_OK;
}

/* N-grams are drafts too, so the last stage can accept some even without a drafter. */
static status describe_drafting(drafting_setup *out, model_runner *self) {
    const network *net = &self->net;
    if (rank_samples(net->model, &net->part)) {
        out->last_tokens = net->buffers.last_tokens;
        out->marks = net->buffers.marks;
        out->slot_marks = net->part.tp_size * vocabulary_shard_width(net->model, &net->part);
    }
    if (holds_drafter(self)) {
        backend_limits mixers = {0};
        TRY(status_context(describe_mixers(&mixers, &self->draft_net), "the drafter"));
        out->pass_count = drafter_pass_count(&self->drafter);
        out->pass = drafter_run;
        out->context = &self->drafter;
        out->heads = mixers.heads;
        out->other_heads = mixers.other_heads;
        out->latent = mixers.latent;
        out->delta = mixers.delta;
        out->block_rows = self->budget.limits.drafter.block_rows;
    }
    return STATUS_OK;
}

static status prepare(model_runner *self) {
    const plan_limits *limits = &self->budget.limits;
    backend_limits sizes = {.max_sequences = limits->max_sequences,
                            .max_rows = limits->max_rows,
                            .max_outputs = limits->max_outputs,
                            .max_blocks = (int32_t)MIN_OF(kv_most_plan_blocks(limits), INT32_MAX),
                            .max_adapter_rank = self->budget.max_adapter_rank,
                            .vector_width = vector_width(self),
                            .has_experts = architecture_experts(self->net.model) != NULL};
    TRY(describe_mixers(&sizes, &self->net));
    TRY(describe_drafting(&sizes.drafting, self));
    bool attends = sizes.heads.q_heads || sizes.latent.heads || (holds_drafter(self) && limits->drafter.keeps_kv);
    sizes.group_count = attends ? limits->group_count : 0;
    for (int32_t group = 0; group < sizes.group_count; group++) {
        sizes.groups[group] = (batch_group){limits->groups[group].window, limits->groups[group].tables};
    }
    return self->net.interface->prepare(self->net.device, &sizes, forward_pass, &self->net);
}

static void find_routers(model_runner *self) {
    range layers = self->net.part.layers;
    for (int32_t layer = layers.first; layer < layers.first + layers.count; layer++) {
        const block_spec *block = &self->net.model->spec.layers[layer].feed_forward;
        if (block->kind == BLOCK_EXPERTS) {
            self->routing = &block->experts.routing;
            self->routed_layers++;
        }
    }
}

static status start(model_runner *self, const checkpoint *source, const model_options *options) {
    network *net = &self->net;
    shard_grid grid = {options->backend.tp_size, backend_world_size(&options->backend) / options->backend.tp_size,
                       options->request.settings.expert_parallel, budget_added_tokens(&options->request.settings)};
    TRY(shard_make(&net->part, net->model, grid, backend_world_rank(&options->backend)));
    find_routers(self);
    enter_phase(self, "opening the device and making the first collective");
    TRY(net->interface->open(&net->device, &options->backend));
    enter_phase(self, "planning memory");
    TRY(agree_on_budget(self, options));
    TRY(allocate_state(self));
    TRY(allocate_pool(self, &options->request.settings));
    enter_phase(self, "loading weights");
    TRY(weights_load(&net->weights, source, &net->part, self->adapters.memory, net->device, options));
    TRY(holds_drafter(self) ? load_drafter(self, checkpoint_drafter(source), options) : STATUS_OK);
    /* A rank that waited for a slower loader inside a device collective would look stuck. */
    TRY(least_over_ranks(&(int32_t){0}, &options->backend));
    enter_phase(self, "warming up");
    TRY(prepare(self));
    enter_phase(self, "running a step");
    return net->interface->describe(net->device, &self->device);
}

status model_open(model_runner **out, const checkpoint *source, const model_options *options) {
    model_runner *self = mem_alloc(1, sizeof *self);
    network *net = &self->net;
    net->interface = options->interface;
    net->model = architecture_copy(checkpoint_architecture(source));
    if (checkpoint_drafter(source)) {
        self->draft_net.model = architecture_copy(checkpoint_architecture(checkpoint_drafter(source)));
    }
    net->kv_is_fp8 = options->request.settings.kv_dtype == PRECISION_FP8;
    net->progress = options->progress;
    status result = start(self, source, options);
    if (result) {
        model_close(self);
        return result;
    }
    *out = self;
    return STATUS_OK;
}

void model_close(model_runner *self) {
    step_staging_free(&self->staging);
    resident_pool_free(&self->adapters);
    if (self->net.device) {
        self->net.interface->close(self->net.device);
    }
    free(self->net.weights.blocks);
    free(self->net.model);
    free(self->draft_net.weights.blocks);
    free(self->draft_net.model);
    free(self);
}

const budget *model_budget(const model_runner *self) {
    return &self->budget;
}

const shard *model_shard(const model_runner *self) {
    return &self->net.part;
}

const architecture *model_architecture(const model_runner *self) {
    return self->net.model;
}

const backend_device *model_device(const model_runner *self) {
    return &self->device;
}

status model_submit(model_runner *self, const step_plan *plan) {
    self->sizes[self->submitted++ % PLAN_STEPS_IN_FLIGHT] =
        (step_size){(int32_t)plan->tokens.count, plan_pooled_sequences(plan) * vector_width(self)};
    return step_submit(&self->staging, &self->net, plan);
}

status model_sample_late(model_runner *self, const plan_masks *masks) {
    return step_sample_late(&self->staging, &self->net, masks);
}

/* A row that chooses at random passes over a given expert with the chance 1 - chosen / count. */
static double expected_experts(const routing_rule *rule, int32_t rows) {
    return rule->count * (1 - pow(1 - (double)rule->chosen / rule->count, rows));
}

static void take_outcomes(const network *net, step_results *results) {
    int32_t count;
    const batch_outcome *from = net->interface->outcomes(net->device, &count);
    results->outcomes.count = 0;
    for (int32_t i = 0; i < count; i++) {
        plan_outcome outcome = {.accepted = from[i].accepted};
        memcpy(outcome.drafts, from[i].drafts, sizeof outcome.drafts);
        VEC_PUSH(&results->outcomes, outcome);
    }
}

status model_collect(model_runner *self, step_results *results) {
    const batch_result *from;
    int32_t count;
    TRY(self->net.interface->collect(self->net.device, &from, &count));
    step_size size = self->sizes[self->collected++ % PLAN_STEPS_IN_FLIGHT];
    self->expected_experts += self->routing ? self->routed_layers * expected_experts(self->routing, size.rows) : 0;
    results->outputs.count = results->embeddings.count = 0;
    if (size.embedding_values > 0) {
        VEC_APPEND(&results->embeddings, self->net.interface->vectors(self->net.device), size.embedding_values);
    }
    take_outcomes(&self->net, results);
    VEC_RESERVE(&results->outputs, count);
    for (const batch_result *in = from; in < from + count; in++) {
        plan_result *out = &results->outputs.items[results->outputs.count++];
        out->token = in->token;
        out->finite = in->finite;
        out->logprob = in->logprob;
        out->top_count = in->finite ? in->top_count : 0;
        for (int32_t i = 0; i < out->top_count; i++) {
            out->top[i] = (token_value){in->top_tokens[i], in->top_logprobs[i]};
        }
    }
    self->net.progress->ticks++;
    return STATUS_OK;
}

expert_use model_expert_use(const model_runner *self) {
    return (expert_use){self->net.interface->touched_experts(self->net.device),
                        (uint64_t)round(self->expected_experts)};
}

status model_put_adapter(model_runner *self, int32_t unit, const void *packed, size_t packed_bytes,
                         _Atomic uint64_t *ticks) {
    const network *net = &self->net;
    packed_modules modules = {0};
    status error = packed_parse(&modules, net->model, packed, packed_bytes);
    if (!error) {
        layout_source source = {packed, &modules, net->model, &net->part, net->interface->kind};
        error = resident_pool_put(&self->adapters, unit, &source, ticks);
    }
    VEC_FREE(&modules);
    return error;
}
