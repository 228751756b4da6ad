#include "proto/message.h"

#include <string.h>

#include "proto/wire.h"

/* These are copied whole, so they must have no padding, and a new field means a new PROTOCOL_VERSION. */
_Static_assert(sizeof(sampling_params) == 40 && sizeof(token_value) == 8 && sizeof(plan_sequence) == 56 &&
                   sizeof(plan_history) == 20 && sizeof(plan_state) == 32 && sizeof(plan_outcome) == 32 &&
                   sizeof(plan_limits) == 132 + PLAN_MAX_GROUPS * 12 && sizeof(engine_settings) == 68 &&
                   sizeof(engine_counters) == 96 + 16 * PLAN_MAX_DRAFT_TOKENS,
               "a structure on the wire has changed");

enum { MIN_EVENT_BYTES = 23, MIN_OUTPUT_BYTES = 64, MIN_RESULT_BYTES = 10, MIN_DEVICE_BYTES = 30 };

static void code_nothing(wire *line, message *self) {
    (void)line;
    (void)self;
}

static void code_challenge(wire *line, message *self) {
    WIRE_PLAIN(line, self->digest.nonce);
}

static void code_proof(wire *line, message *self) {
    WIRE_PLAIN(line, self->digest.nonce);
    WIRE_PLAIN(line, self->digest.proof);
}

static void code_hello(wire *line, message *self) {
    hello_message *hello = &self->hello;
    WIRE_PLAIN(line, hello->version);
    if (hello->version != PROTOCOL_VERSION) {
        line->input.len = 0;
        return;
    }
    WIRE_PLAIN(line, hello->incarnation);
    WIRE_PLAIN(line, hello->rank);
    WIRE_PLAIN(line, hello->world_size);
    wire_bool(line, &hello->cuda);
    WIRE_PLAIN(line, hello->collectives_version);
    WIRE_PLAIN(line, hello->fingerprint);
    WIRE_SMALL(line, hello->role, HELLO_ADAPTERS);
    wire_text(line, &hello->shared_config);
    WIRE_PLAIN(line, hello->world);
}

static void code_text(wire *line, message *self) {
    wire_text(line, &self->text);
}

static void code_output(wire *line, plan_output *output) {
    WIRE_PLAIN(line, output->sequence);
    WIRE_PLAIN(line, output->row);
    WIRE_PLAIN(line, output->mask);
    WIRE_PLAIN(line, output->target);
    WIRE_PLAIN(line, output->top_logprobs);
    wire_bool(line, &output->uses_history);
    wire_bool(line, &output->bans_stop_tokens);
    wire_bool(line, &output->masked);
    wire_bool(line, &output->late);
    WIRE_PLAIN(line, output->sampling);
}

static void code_plan_masks(wire *line, plan_masks *masks) {
    WIRE_PLAIN_VEC(line, &masks->indexes);
    WIRE_PLAIN_VEC(line, &masks->words);
    WIRE_PLAIN_VEC(line, &masks->caps);
}

static void code_masks(wire *line, message *self) {
    code_plan_masks(line, &self->masks);
}

static void code_plan(wire *line, message *self) {
    step_plan *plan = &self->plan;
    WIRE_PLAIN(line, plan->step);
    WIRE_PLAIN_VEC(line, &plan->sequences);
    WIRE_PLAIN_VEC(line, &plan->tokens);
    WIRE_PLAIN_VEC(line, &plan->blocks);
    WIRE_COUNT(line, &plan->outputs, MIN_OUTPUT_BYTES);
    VEC_EACH (output, &plan->outputs) {
        code_output(line, output);
    }
    WIRE_PLAIN_VEC(line, &plan->histories);
    WIRE_PLAIN_VEC(line, &plan->history_tokens);
    WIRE_PLAIN_VEC(line, &plan->biases);
    code_plan_masks(line, &plan->masks);
    WIRE_PLAIN_VEC(line, &plan->states);
    WIRE_PLAIN_VEC(line, &plan->catch_up_tokens);
}

static void code_results(wire *line, message *self) {
    WIRE_COUNT(line, &self->results.outputs, MIN_RESULT_BYTES);
    VEC_EACH (result, &self->results.outputs) {
        WIRE_PLAIN(line, result->token);
        wire_bool(line, &result->finite);
        WIRE_PLAIN(line, result->logprob);
        WIRE_SMALL(line, result->top_count, GENERATION_MAX_TOP_LOGPROBS);
        wire_bytes(line, result->top, result->top_count * sizeof *result->top);
    }
    WIRE_PLAIN_VEC(line, &self->results.embeddings);
    WIRE_PLAIN_VEC(line, &self->results.outcomes);
}

static void code_settings(wire *line, message *self) {
    settings_message *settings = &self->settings;
    /* Only a process of the same release sends this, so the struct has the same layout at both ends. */
    WIRE_PLAIN(line, settings->engine);
    wire_require_bool(line, &settings->engine.prefix_cache);
    wire_require_bool(line, &settings->engine.has_adapters);
    WIRE_PLAIN(line, settings->incarnation);
    WIRE_PLAIN(line, settings->rank);
    WIRE_PLAIN(line, settings->world_size);
    WIRE_PLAIN(line, settings->node);
    WIRE_PLAIN(line, settings->device);
    WIRE_PLAIN(line, settings->ranks_on_device);
    WIRE_PLAIN(line, settings->world_ranks_on_device);
    WIRE_PLAIN(line, settings->allowed_bytes);
    WIRE_PLAIN(line, settings->world);
    WIRE_PLAIN(line, settings->version);
    WIRE_PLAIN(line, settings->replica);
    wire_bool(line, &settings->cuda);
    wire_bool(line, &settings->under_mps);
    wire_bool(line, &settings->tests_collectives);
    wire_text(line, &settings->rendezvous_host);
    WIRE_PLAIN(line, settings->rendezvous_port);
    WIRE_PLAIN(line, settings->secret);
    WIRE_PLAIN(line, settings->promised_context);
    WIRE_PLAIN(line, settings->peer_sizes);
}

static void code_submit(wire *line, message *self) {
    generation *request = &self->request;
    WIRE_PLAIN(line, request->id);
    WIRE_PLAIN(line, request->tenant);
    WIRE_PLAIN(line, request->request_id);
    WIRE_PLAIN(line, request->priority);
    WIRE_PLAIN_VEC(line, &request->tokens);
    WIRE_PLAIN(line, request->prompt_tokens);
    WIRE_PLAIN(line, request->max_tokens);
    WIRE_PLAIN(line, request->min_tokens);
    WIRE_PLAIN_VEC(line, &request->stop_tokens);
    WIRE_PLAIN_VEC(line, &request->biases);
    WIRE_PLAIN(line, request->sampling);
    WIRE_PLAIN(line, request->top_logprobs);
    wire_bool(line, &request->score_prompt);
    wire_bool(line, &request->embeds);
    WIRE_PLAIN(line, request->adapter.bytes);
    WIRE_PLAIN(line, request->cache_salt.bytes);
    WIRE_PLAIN(line, request->adapter_units);
    WIRE_PLAIN_VEC(line, &request->grammar);
    WIRE_PLAIN_VEC(line, &request->allowed_tokens);
    WIRE_PLAIN_VEC(line, &request->bad_words);
    WIRE_PLAIN_VEC(line, &request->lexicon_changes);
    WIRE_PLAIN(line, request->vocab_size);
}

static void code_id(wire *line, message *self) {
    WIRE_PLAIN(line, self->id);
}

static void code_heartbeat(wire *line, message *self) {
    heartbeat_message *heartbeat = &self->heartbeat;
    WIRE_PLAIN(line, heartbeat->ticks);
    WIRE_PLAIN(line, heartbeat->finished_step);
    WIRE_PLAIN(line, heartbeat->resident_bytes);
    wire_bool(line, &heartbeat->busy);
    wire_text(line, &heartbeat->phase);
    WIRE_PLAIN(line, heartbeat->placing_ticks);
    wire_bool(line, &heartbeat->placing);
    WIRE_PLAIN(line, heartbeat->step_ns);
}

static void code_device(wire *line, device_message *device) {
    wire_text(line, &device->name);
    WIRE_PLAIN(line, device->free_bytes);
    WIRE_PLAIN(line, device->total_bytes);
    WIRE_PLAIN(line, device->peer_access);
    wire_bool(line, &device->unified_memory);
    wire_bool(line, &device->multiplies_fp8);
}

static void code_ready(wire *line, message *self) {
    ready_message *ready = &self->ready;
    WIRE_PLAIN(line, ready->limits);
    wire_require(line, (uint32_t)ready->limits.group_count <= PLAN_MAX_GROUPS);
    WIRE_PLAIN(line, ready->weight_bytes);
    WIRE_PLAIN(line, ready->kv_bytes);
    WIRE_PLAIN(line, ready->buffer_bytes);
    code_device(line, &ready->device);
    WIRE_PLAIN(line, ready->adapter_bytes);
    WIRE_PLAIN(line, ready->pipeline_stage);
    WIRE_PLAIN(line, ready->first_layer);
    WIRE_PLAIN(line, ready->layer_count);
    WIRE_PLAIN(line, ready->first_expert);
    WIRE_PLAIN(line, ready->expert_count);
    WIRE_PLAIN(line, ready->expert_width);
    WIRE_PLAIN(line, ready->vocab_size);
    WIRE_PLAIN(line, ready->peer_sizes);
    wire_bool(line, &ready->has_room_for_twin);
}

/* Only the alternatives in use are sent, so a plain token costs MIN_EVENT_BYTES. */
static void code_event(wire *line, generation_event *event) {
    WIRE_PLAIN(line, event->id);
    WIRE_SMALL(line, event->kind, EVENT_START);
    WIRE_SMALL(line, event->finish, FINISH_REFUSED);
    WIRE_PLAIN(line, event->token);
    WIRE_PLAIN(line, event->logprob);
    WIRE_PLAIN(line, event->cached_tokens);
    WIRE_SMALL(line, event->top_count, GENERATION_MAX_TOP_LOGPROBS);
    wire_bytes(line, event->top, event->top_count * sizeof *event->top);
    if (event->finish == FINISH_REFUSED) {
        wire_text(line, &event->cause);
    }
    if (event->kind == EVENT_EMBEDDING) {
        wire_text(line, &event->embedding);
    }
}

static void code_report(wire *line, message *self) {
    report_message *report = &self->report;
    WIRE_PLAIN(line, report->counters);
    WIRE_COUNT(line, &report->events, MIN_EVENT_BYTES);
    VEC_EACH (event, &report->events) {
        code_event(line, event);
    }
}

static void code_failure(wire *line, message *self) {
    wire_bool(line, &self->failure.may_be_echo);
    wire_text(line, &self->failure.phase);
    wire_text(line, &self->failure.cause);
}

static void code_devices(wire *line, message *self) {
    WIRE_COUNT(line, &self->devices, MIN_DEVICE_BYTES);
    VEC_EACH (device, &self->devices) {
        code_device(line, device);
    }
}

static void code_fetch(wire *line, message *self) {
    WIRE_PLAIN(line, self->fetch.adapter.bytes);
    WIRE_PLAIN(line, self->fetch.unit);
    WIRE_PLAIN(line, self->fetch.after_steps);
}

static void code_adapter(wire *line, message *self) {
    WIRE_PLAIN(line, self->adapter.unit);
    WIRE_PLAIN(line, self->adapter.after_steps);
    WIRE_PLAIN(line, self->adapter.bytes);
}

static void code_fetched(wire *line, message *self) {
    WIRE_PLAIN(line, self->fetched.adapter.bytes);
    wire_bool(line, &self->fetched.placed);
}

static void code_versions(wire *line, message *self) {
    WIRE_PLAIN(line, self->versions.driver);
    WIRE_PLAIN(line, self->versions.runtime);
    WIRE_PLAIN(line, self->versions.collectives);
}

static void code_relay(wire *line, message *self) {
    relay_message *relay = &self->relay;
    WIRE_SMALL(line, relay->kind, RELAY_EXITED);
    WIRE_PLAIN(line, relay->incarnation);
    WIRE_PLAIN(line, relay->rank);
    WIRE_PLAIN(line, relay->pid);
    WIRE_PLAIN(line, relay->device);
    wire_text(line, &relay->text);
    WIRE_PLAIN(line, relay->world);
    WIRE_PLAIN(line, relay->port);
}

static void code_weights(wire *line, message *self) {
    weights_message *weights = &self->weights;
    WIRE_PLAIN(line, weights->version);
    wire_text(line, &weights->update_name);
    wire_text(line, &weights->failure);
    wire_text(line, &weights->shared_config);
    wire_text(line, &weights->manifest);
}

static const struct {
    const char *name;
    void (*code)(wire *line, message *self);
} types[MESSAGE_TYPE_COUNT] = {
    [MESSAGE_CHALLENGE] = {"challenge", code_challenge},
    [MESSAGE_PROOF] = {"proof", code_proof},
    [MESSAGE_HELLO] = {"hello", code_hello},
    [MESSAGE_WELCOME] = {"welcome", code_nothing},
    [MESSAGE_REFUSAL] = {"refusal", code_text},
    [MESSAGE_GATHER] = {"gather", code_text},
    [MESSAGE_PLAN] = {"plan", code_plan},
    [MESSAGE_RESULTS] = {"results", code_results},
    [MESSAGE_STOP] = {"stop", code_nothing},
    [MESSAGE_SETTINGS] = {"settings", code_settings},
    [MESSAGE_SUBMIT] = {"submit", code_submit},
    [MESSAGE_CANCEL] = {"cancel", code_id},
    [MESSAGE_HEARTBEAT] = {"heartbeat", code_heartbeat},
    [MESSAGE_READY] = {"ready", code_ready},
    [MESSAGE_REPORT] = {"report", code_report},
    [MESSAGE_FAILURE] = {"failure", code_failure},
    [MESSAGE_DEVICES] = {"devices", code_devices},
    [MESSAGE_FETCH] = {"fetch", code_fetch},
    [MESSAGE_ADAPTER] = {"adapter", code_adapter},
    [MESSAGE_PLACED] = {"placed", code_nothing},
    [MESSAGE_FETCHED] = {"fetched", code_fetched},
    [MESSAGE_VERSIONS] = {"versions", code_versions},
    [MESSAGE_DOCTOR_LINE] = {"doctor line", code_text},
    [MESSAGE_KEEPALIVE] = {"keepalive", code_nothing},
    [MESSAGE_RELAY] = {"relay", code_relay},
    [MESSAGE_FAREWELL] = {"farewell", code_text},
    [MESSAGE_MASKS] = {"masks", code_masks},
    [MESSAGE_MANIFEST] = {"manifest", code_weights},
    [MESSAGE_OPEN_WEIGHTS] = {"open weights", code_weights},
    [MESSAGE_DROP_WEIGHTS] = {"drop weights", code_id},
    [MESSAGE_DROP_WORLD] = {"drop world", code_id},
    [MESSAGE_RESET_CACHE] = {"reset cache", code_nothing},
};

const char *message_name(message_type type) {
    return types[type].name;
}

static void code_message(wire *line, message *self) {
    WIRE_SMALL(line, self->type, MESSAGE_TYPE_COUNT - 1);
    types[self->type].code(line, self);
}

void message_encode(strbuf *out, const message *source) {
    size_t start = out->len;
    wire line = {.output = out};
    uint32_t length = 0;
    WIRE_PLAIN(&line, length);
    message shallow = *source;
    code_message(&line, &shallow);
    length = (uint32_t)(out->len - start - FRAME_HEADER_BYTES);
    memcpy(out->ptr + start, &length, sizeof length);
}

size_t message_frame_length(const char *header) {
    uint32_t length;
    memcpy(&length, header, sizeof length);
    return length;
}

status message_decode(message *out, str body) {
    memset(out, 0, sizeof *out);
    if (body.len == 0 || (uint8_t)body.ptr[0] >= MESSAGE_TYPE_COUNT) {
        return status_fail(STATUS_INVALID, "a message of no known type");
    }
    wire line = {.input = body};
    code_message(&line, out);
    if (line.failed || line.input.len) {
        message_free(out);
        return status_fail(STATUS_INVALID, "a malformed %s message", message_name(out->type));
    }
    return STATUS_OK;
}

void message_free(message *self) {
    if (self->type == MESSAGE_PLAN) {
        step_plan_free(&self->plan);
    } else if (self->type == MESSAGE_MASKS) {
        plan_masks_free(&self->masks);
    } else if (self->type == MESSAGE_RESULTS) {
        step_results_free(&self->results);
    } else if (self->type == MESSAGE_SUBMIT) {
        generation_free(&self->request);
    } else if (self->type == MESSAGE_REPORT) {
        VEC_FREE(&self->report.events);
    } else if (self->type == MESSAGE_DEVICES) {
        VEC_FREE(&self->devices);
    }
}
