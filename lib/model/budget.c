#include "lib/model/budget.h"

#include <stdio.h>

#include "lib/backend/fp8.h"
#include "lib/base/mem.h"
#include "lib/lora/packed.h"
#include "lib/model/blocks/block.h"
#include "lib/model/costs.h"
#include "lib/model/drafters/drafter.h"
#include "lib/model/holding.h"

/* A prompt is scored in slices of at least this many rows. Each draft is an output too, so those need more. */
enum { MIN_OUTPUTS = 128, MIN_OUTPUTS_WITH_DRAFTS = 256 };
/* A step's embeddings travel in one message, and this many floats fill half of the largest. */
enum { MAX_STEP_EMBEDDING_VALUES = 32 << 20 };
enum { MAX_GROWN_POOL_MIB = 1024 };
/* Leaves room to add a size to a place. */
enum { MAX_ADAPTER_UNITS = 1 << 30 };

/* A sequence's own recurrent state, and the snapshots that it starts from and leaves. */
enum { USABLE_STATES_PER_SEQUENCE = 8 };

/* Ranks that replace others may spend a third of the reserve. */
enum { RESERVE_MARGIN_DIVISOR = 3 };

static const struct {
    int32_t max_sequences, max_batch_tokens;
    size_t reserve_bytes, adapter_bytes;
    size_t kv_percent;    /* of the memory that remains; the host's is shared with everything else on the machine */
    size_t process_bytes; /* what a rank takes by opening the device, before it allocates: its CUDA context */
} defaults[] = {
    [BACKEND_CPU] = {64, 256, 0, 256 * MIB, 50, 0},
    [BACKEND_CUDA] = {1024, 8192, 1536 * MIB, 4096 * MIB, 100, 640 * MIB},
};

static status choose_limits(plan_limits *out, const model_spec *spec, backend_kind kind,
                            const budget_request *request) {
    const engine_settings *settings = &request->settings;
    if (settings->max_context > spec->max_context) {
        return status_fail(STATUS_INVALID,
                           "model.max_context is %d, but the model supports %d tokens; model.rope_scaling can extend "
                           "a model that was trained for it",
                           settings->max_context, spec->max_context);
    }
    int32_t sequences = settings->max_sequences ? settings->max_sequences : defaults[kind].max_sequences;
    int32_t rows =
        settings->max_batch_tokens ? settings->max_batch_tokens : MAX_OF(defaults[kind].max_batch_tokens, sequences);
    int32_t outputs = settings->speculation == SPECULATION_OFF ? MIN_OUTPUTS : MIN_OUTPUTS_WITH_DRAFTS;
    *out = (plan_limits){
        .max_sequences = MIN_OF(sequences, rows),
        .max_rows = rows,
        .max_outputs = MIN_OF(MAX_OF(sequences, outputs), rows),
        .max_context = settings->max_context ? settings->max_context : spec->max_context,
        .short_context = spec->short_context,
    };
    if (request->promised_context) {
        out->max_context = MIN_OF(out->max_context, request->promised_context);
    }
    return STATUS_OK;
}

static status choose_pooling(plan_limits *out, const architecture *model) {
    pooling_mode mode = (pooling_mode)model->spec.head.pooling;
    out->embedding_width = mode == POOLING_NONE ? 0 : model->spec.hidden_size;
    out->pools_all_rows = mode != POOLING_NONE && mode != POOLING_LAST;
    out->lacks_head = model->lacks_head;
    if ((int64_t)out->max_sequences * out->embedding_width > MAX_STEP_EMBEDDING_VALUES) {
        return status_fail(STATUS_INVALID,
                           "scheduler.max_sequences is %d, but a step holds at most %d embeddings of "
                           "this model",
                           out->max_sequences, MAX_STEP_EMBEDDING_VALUES / out->embedding_width);
    }
    return STATUS_OK;
}

/* The CPU's usual pool would not hold the trained embedding and head of even a small model, so it grows to take one
 * such adapter. For a large model that would be gigabytes which few users need, so the operator has to ask. */
static size_t default_pool_bytes(const architecture *model, const shard *part, backend_kind kind) {
    size_t rows = shard_rows(part, architecture_embedding(model)).room, usual = defaults[kind].adapter_bytes;
    size_t both_ends = END_COUNT * rows * model->spec.hidden_size * sizeof(float);
    size_t grown = ROUND_UP(both_ends + usual / 2, MIB);
    return kind == BACKEND_CPU && grown <= MAX_GROWN_POOL_MIB * MIB ? MAX_OF(usual, grown) : usual;
}

static status size_pool(budget *self, const architecture *model, const shard *part, backend_kind kind,
                        const engine_settings *settings) {
    size_t bytes = settings->adapter_mb ? (size_t)settings->adapter_mb * MIB : default_pool_bytes(model, part, kind);
    size_t most_bytes = (size_t)MAX_ADAPTER_UNITS * ADAPTER_UNIT_BYTES;
    if (!settings->has_adapters) {
        return STATUS_OK;
    }
    if (settings->max_adapter_rank > PACKED_MAX_RANK) {
        return status_fail(STATUS_INVALID, "lora.max_rank is %d, but the most is %d", settings->max_adapter_rank,
                           PACKED_MAX_RANK);
    }
    if (bytes > most_bytes) {
        return status_fail(STATUS_INVALID, "lora.memory_mb is %zu, but the most is %zu", bytes / MIB, most_bytes / MIB);
    }
    self->limits.adapter_units = (int32_t)(bytes / ADAPTER_UNIT_BYTES);
    self->adapter_bytes = bytes + ADAPTER_UNIT_BYTES;
    self->max_adapter_rank = ROUND_UP(settings->max_adapter_rank, ADAPTER_RANK_MULTIPLE);
    return STATUS_OK;
}

static size_t fixed_bytes_of(const budget *self) {
    return self->weight_bytes + self->buffer_bytes + self->adapter_bytes + self->reserve_bytes;
}

static status too_little_memory(const budget *self, const budget_request *request, size_t kv_bytes, size_t free_bytes) {
    size_t needed = fixed_bytes_of(self) + kv_bytes;
    char pool[48] = "";
    if (self->adapter_bytes) {
        snprintf(pool, sizeof pool, ", adapters %zu", self->adapter_bytes / MIB);
    }
    return status_fail(STATUS_LIMIT,
                       "too little memory: %zu MiB are free for this rank, and %zu MiB are needed (weights %zu, "
                       "buffers %zu%s, reserve %zu, KV cache %zu). Stop what else uses the device, %sraise %s"
                       "world.tensor_parallel or pipeline_parallel, or lower %sscheduler.kv_cache_mb, max_sequences or "
                       "max_batch_tokens",
                       free_bytes / MIB, DIVIDE_UP(needed, MIB), DIVIDE_UP(self->weight_bytes, MIB),
                       DIVIDE_UP(self->buffer_bytes, MIB), pool, self->reserve_bytes / MIB, DIVIDE_UP(kv_bytes, MIB),
                       request->allowed_bytes ? "put fewer world.replicas on it, " : "",
                       request->settings.memory_share > 0 ? "world.memory_share, " : "",
                       self->adapter_bytes ? "lora.memory_mb, " : "");
}

/* The first ranks may have used every byte, and free memory is never quite the same twice. */
static void spend_reserve(budget *self, size_t kv_bytes, size_t free_bytes) {
    size_t needed = fixed_bytes_of(self) + kv_bytes;
    if (needed > free_bytes) {
        self->reserve_bytes -= MIN_OF(needed - free_bytes, self->reserve_bytes / RESERVE_MARGIN_DIVISOR);
    }
}

/* With windows the running sequences need far less than this, but the prefix cache can use the pages that they left. */
static size_t usable_blocks(const plan_limits *limits) {
    size_t pages = (size_t)limits->max_sequences * DIVIDE_UP(limits->max_context, PLAN_PAGE_TOKENS);
    size_t states = (size_t)limits->max_sequences * USABLE_STATES_PER_SEQUENCE;
    return MIN_OF(pages * plan_page_blocks(limits) + states * limits->state_blocks, INT32_MAX / PLAN_PAGE_TOKENS);
}

size_t budget_share(const backend_device *device, backend_kind kind, const budget_request *request) {
    size_t limit = request->allowed_bytes ? request->allowed_bytes : SIZE_MAX;
    if (request->settings.memory_share > 0) {
        size_t all_ranks = (size_t)((double)device->total_bytes * request->settings.memory_share);
        limit = MIN_OF(limit, all_ranks / MAX_OF(request->ranks_on_device, 1));
    }
    /* Only free memory has the rank's own context taken off already. */
    limit -= MIN_OF(limit, defaults[kind].process_bytes);
    return MIN_OF(limit, device->free_bytes / MAX_OF(request->world_ranks_on_device, 1));
}

static status choose_blocks(budget *self, backend_kind kind, const budget_request *request, size_t free_bytes) {
    size_t asked_bytes = (size_t)request->settings.kv_cache_mb * MIB;
    size_t block_bytes = kv_block_bytes(&self->kv), first_bytes = budget_page_bytes(self) + budget_state_bytes(self);
    if (asked_bytes && asked_bytes < first_bytes) {
        return status_fail(STATUS_INVALID, "scheduler.kv_cache_mb is %zu, but one page of %d tokens%s takes %zu MiB",
                           asked_bytes / MIB, PLAN_PAGE_TOKENS,
                           self->limits.state_blocks ? " with a recurrent state" : "", DIVIDE_UP(first_bytes, MIB));
    }
    size_t promised_bytes = plan_sequence_footprint(&self->limits, request->promised_context).peak * block_bytes;
    if (promised_bytes) {
        spend_reserve(self, MAX_OF(asked_bytes, promised_bytes), free_bytes);
    }
    size_t fixed_bytes = fixed_bytes_of(self);
    size_t least_bytes = asked_bytes ? asked_bytes : first_bytes;
    if (free_bytes < fixed_bytes + least_bytes) {
        return too_little_memory(self, request, least_bytes, free_bytes);
    }
    size_t kv_percent = defaults[request->unified_memory ? BACKEND_CPU : kind].kv_percent;
    size_t kv_bytes = asked_bytes ? asked_bytes : (free_bytes - fixed_bytes) / 100 * kv_percent;
    kv_bytes = MAX_OF(kv_bytes, MIN_OF(promised_bytes, free_bytes - fixed_bytes));
    self->limits.kv_blocks = (int32_t)MIN_OF(MAX_OF(kv_bytes, first_bytes) / block_bytes, usable_blocks(&self->limits));

    /* A twin keeps its KV cache once this rank is gone, so it must get as large a one. Only a cache that takes a part
     * of the host's free memory is sure to leave that much, as long as no share was promised. */
    bool is_elastic = kv_percent < 100 && !asked_bytes && request->settings.memory_share == 0;
    size_t own_bytes = fixed_bytes + budget_kv_bytes(self);
    size_t twin_bytes = defaults[kind].process_bytes + (is_elastic ? 2 * fixed_bytes : own_bytes);
    self->has_room_for_twin = free_bytes >= own_bytes + twin_bytes;
    return STATUS_OK;
}

static status check_kernels(const architecture *model, backend_kind kind, const engine_settings *settings) {
    const model_spec *spec = &model->spec;
    const format_info *format = format_info_of(holding_layer_format(model, kind, settings));
    if (spec->hidden_size % format->multiple != 0) {
        return status_fail(STATUS_UNSUPPORTED, "hidden_size is %d, but %s weights need a multiple of %d",
                           spec->hidden_size, format->name, format->multiple);
    }
    for (int32_t index = BLOCK_INDEX_LAYERS; index < spec_block_count(spec); index++) {
        const block_spec *block = spec_block(spec, index);
        const block_type *type = block_type_of(block);
        TRY(type->check ? type->check(block, kind, format) : STATUS_OK);
    }
    return STATUS_OK;
}

static size_t head_page_bytes(int32_t head_dim, backend_kind kind, bool fp8) {
    return fp8 ? (size_t)fp8_kv_head_bytes(head_dim)
               : dtype_size(backend_activation_type(kind)) * 2 * PLAN_PAGE_TOKENS * head_dim;
}

/* What decides the size of a layer's pages or state, besides its shape. */
typedef struct {
    backend_kind kind;
    bool fp8;
    int32_t tentative_rows;
} cache_form;

static status describe_need(kv_need *out, const block_spec *mixer, const shard *part, cache_form form) {
    block_needs needs = block_type_of(mixer)->needs(mixer, part);
    out->window = needs.window;
    if (needs.delta.key_dim) {
        needs.delta.tentative_rows = form.tentative_rows;
        out->kind = KV_STATE;
        out->bytes = delta_piece_bytes(&needs.delta);
        out->pieces = backend_delta_pieces(form.kind, &needs.delta);
    } else if (needs.latent.latent_dim) {
        if (form.fp8) {
            return status_fail(STATUS_UNSUPPORTED,
                               "model.kv_dtype is fp8, but the KV cache of multi-head latent attention has no FP8 "
                               "form; leave the setting out");
        }
        out->bytes = dtype_size(backend_activation_type(form.kind)) * PLAN_PAGE_TOKENS *
                     (needs.latent.latent_dim + needs.latent.rope_dim);
    } else {
        out->kind = needs.shares_kv ? KV_SHARED_PAGES : KV_PAGES;
        out->bytes = needs.heads.kv_heads * head_page_bytes(needs.heads.head_dim, form.kind, form.fp8);
    }
    return STATUS_OK;
}

/* Fills in the layers of `held` on every rank of its stage. A rank's layers are `stride` after those of the one before.
 */
static status describe_stage(kv_need *layers, int32_t stride, held_model held, int32_t stage, cache_form form) {
    const model_spec *spec = &held.model->spec;
    shard *peer = &held.part;
    for (peer->tp_rank = 0; peer->tp_rank < peer->tp_size; peer->tp_rank++) {
        for (int32_t layer = peer->layers.first; layer < peer->layers.first + peer->layers.count; layer++) {
            kv_need *need = &layers[peer->tp_rank * stride + layer];
            need->stage = stage;
            need->keeps_all = spec->drafter.kind != DRAFTER_NONE;
            TRY(describe_need(need, &spec->layers[layer].mixer, peer, form));
        }
    }
    return STATUS_OK;
}

/* The groups depend on what every rank holds, so this asks the layers of all of them. `layers` is as in kv_model. */
static status describe_needs(kv_need *layers, int32_t layer_count, const held_model *target,
                             const architecture *drafter, cache_form form) {
    const shard *part = &target->part;
    shard_grid grid = {part->tp_size, part->stages, part->expert_parallel, part->added_tokens};
    held_model peer = {.model = target->model}, drafting = {.model = drafter};
    for (int32_t stage = 0; stage < part->stages; stage++) {
        TRY(shard_make(&peer.part, peer.model, grid, stage * part->tp_size));
        TRY(describe_stage(layers, layer_count, peer, stage, form));
    }
    if (!drafter) {
        return STATUS_OK;
    }
    TRY(shard_make_drafter(&drafting.part, drafter, &peer.part));
    return describe_stage(layers + peer.model->spec.layer_count, layer_count, drafting, part->stages - 1, form);
}

static status lay_out_kv(budget *self, const held_model *target, backend_kind kind, const budget_request *request) {
    const shard *part = &target->part;
    int32_t count = target->model->spec.layer_count + (request->drafter ? request->drafter->spec.layer_count : 0);
    if (count > MODEL_MAX_LAYERS) {
        return status_fail(STATUS_UNSUPPORTED, "the model and its drafter have %d layers, but the most is %d", count,
                           MODEL_MAX_LAYERS);
    }
    cache_form form = {kind, request->settings.kv_dtype == PRECISION_FP8, self->tentative_rows};
    kv_need *layers = mem_alloc((size_t)part->tp_size * count, sizeof *layers);
    status error = describe_needs(layers, count, target, request->drafter, form);
    if (!error) {
        kv_model whole = {layers, count, part->tp_size};
        error = kv_layout_make(&self->kv, &self->limits, whole, layers[part->layers.first].stage, part->tp_rank);
    }
    free(layers);
    return error;
}

/* Gives `drafter` its part. Every rank checks it and describes it, though only those of the last stage hold it. */
static status plan_drafter_part(budget *self, held_model *drafter, const held_model *target, backend_kind kind,
                                const budget_request *request) {
    const architecture *model = drafter->model;
    plan_limits *limits = &self->limits;
    TRY(check_kernels(model, kind, &request->settings));
    TRY(shard_make_drafter(&drafter->part, model, &target->part));
    limits->drafter = drafter_describe(&model->spec);
    limits->drafter.cost = costs_of_pass(model, target->part.tp_size, kind, &request->settings, limits->max_context);
    TRY(weights_measure(&self->drafter_bytes, &self->drafter_gemms, drafter, target, kind, request));
    self->weight_bytes += self->drafter_bytes;
    return STATUS_OK;
}

status budget_make(budget *out, const architecture *model, const shard *part, backend_kind kind,
                   const budget_request *request, size_t free_bytes) {
    const engine_settings *settings = &request->settings;
    held_model target = {model, *part}, drafter = {.model = request->drafter};
    /* A late sample's row is tentative, and so is each draft's. */
    *out = (budget){.reserve_bytes = defaults[kind].reserve_bytes,
                    .tentative_rows = 1 + (settings->speculation == SPECULATION_OFF ? 0 : PLAN_MAX_DRAFT_TOKENS)};
    TRY(check_kernels(model, kind, settings));
    TRY(choose_limits(&out->limits, &model->spec, kind, request));
    TRY(choose_pooling(&out->limits, model));
    costs_choose_pace(&out->limits, model, part->tp_size, kind, settings);
    out->limits.cost = costs_of_pass(model, part->tp_size, kind, settings, out->limits.max_context);
    TRY(size_pool(out, model, part, kind, settings));
    TRY(weights_measure(&out->weight_bytes, &out->gemms, &target, NULL, kind, request));
    if (drafter.model) {
        TRY(status_context(plan_drafter_part(out, &drafter, &target, kind, request), "the drafter"));
    }
    buffer_memory sizes = {0};
    buffers_carve(&(buffers){0}, &(buffers){0}, &sizes, &target, &drafter, kind, out);
    out->buffer_bytes = sizes.own.used_bytes + sizes.exchanged.used_bytes;
    out->exchanged_bytes = sizes.exchanged.used_bytes;
    TRY(lay_out_kv(out, &target, kind, request));
    return choose_blocks(out, kind, request, free_bytes);
}

bool budget_quantizes_weights(const architecture *model, const engine_settings *settings) {
    return holding_quantizes(model, settings);
}

status budget_agree(budget *self, const budget_request *request, int32_t kv_blocks) {
    self->limits.kv_blocks = kv_blocks;
    int32_t held_tokens = kv_longest_context(&self->limits);
    if (request->promised_context > held_tokens) {
        return status_fail(STATUS_LIMIT,
                           "clients were promised a context of %d tokens, but the KV cache now holds %d; stop what "
                           "else has begun to use the device, or restart the daemon",
                           request->promised_context, held_tokens);
    }
    if (request->settings.max_context > held_tokens) {
        return status_fail(STATUS_LIMIT,
                           "model.max_context is %d, but the KV cache holds %d tokens; set it to %d or less, or give "
                           "the cache more memory",
                           request->settings.max_context, held_tokens, held_tokens);
    }
    if (request->drafter && request->drafter->spec.drafter.is_optional && held_tokens < self->limits.max_context) {
        return status_fail(STATUS_LIMIT,
                           "it would lower the context to %d tokens; to use it, set model.max_context to that or less",
                           held_tokens);
    }
    self->limits.max_context = held_tokens;
    return STATUS_OK;
}
