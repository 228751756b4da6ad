#include "daemon/front/status_report.h"

#include <inttypes.h>
#include <sodium.h>

static void write_text(strbuf *out, const char *key, const char *value) {
    strbuf_printf(out, ",\"%s\":", key);
    if (value) {
        json_write_string(out, str_of(value));
    } else {
        strbuf_add(out, STR("null"));
    }
}

static void write_count(strbuf *out, const char *key, uint64_t value) {
    strbuf_printf(out, ",\"%s\":%" PRIu64, key, value);
}

static void write_counters(strbuf *out, const engine_counters *counters) {
    for (const counter_row *row = counter_rows; row != counter_rows + ENGINE_COUNTER_COUNT; row++) {
        write_count(out, row->status_name, counters_get(counters, row));
    }
}

static void write_by_draft_position(strbuf *out, const char *key, const uint64_t *counts) {
    strbuf_printf(out, ",\"%s\":[", key);
    for (int position = 0; position < PLAN_MAX_DRAFT_TOKENS; position++) {
        strbuf_printf(out, "%s%" PRIu64, position ? "," : "", counts[position]);
    }
    strbuf_add_char(out, ']');
}

static void write_rank(strbuf *out, const world_rank_status *rank) {
    strbuf_printf(out, "{\"rank\":%d,\"node\":%d,\"pid\":%d", rank->rank, rank->node, rank->pid);
    write_count(out, "replica", (uint64_t)rank->replica);
    write_text(out, "device", rank->device);
    write_text(out, "device_name", rank->device_name);
    write_text(out, "stage", rank->phase);
    write_count(out, "pipeline_stage", (uint64_t)rank->pipeline_stage);
    write_count(out, "first_layer", (uint64_t)rank->first_layer);
    write_count(out, "layer_count", (uint64_t)rank->layer_count);
    write_count(out, "first_expert", (uint64_t)rank->first_expert);
    write_count(out, "expert_count", (uint64_t)rank->expert_count);
    write_count(out, "expert_width", (uint64_t)rank->expert_width);
    write_count(out, "weight_bytes", rank->weight_bytes);
    write_count(out, "kv_bytes", rank->kv_bytes);
    write_count(out, "buffer_bytes", rank->buffer_bytes);
    write_count(out, "adapter_bytes", rank->adapter_bytes);
    write_count(out, "device_free_bytes", rank->device_free_bytes);
    write_count(out, "device_total_bytes", rank->device_total_bytes);
    write_count(out, "resident_bytes", rank->resident_bytes);
    strbuf_add_char(out, '}');
}

static void write_fingerprint(strbuf *out, const served_model *model) {
    api_fingerprint name = service_fingerprint(model);
    write_text(out, "fingerprint", *name.text ? name.text : NULL);
}

static void write_replica(strbuf *out, const router_status *now, int32_t number, const caller *reader) {
    const replica_status *replica = &now->replicas[number];
    strbuf_printf(out, "{\"replica\":%d,\"healthy\":%s", number, replica->is_healthy ? "true" : "false");
    write_text(out, "state", replica_state_name(replica->state));
    write_fingerprint(out, replica->model);
    write_text(out, "error", reader->is_operator ? replica->cause : NULL);
    write_count(out, "generation", replica->incarnation);
    write_count(out, "recoveries", replica->recoveries);
    write_count(out, "requests", replica->generations);
    write_counters(out, &replica->counters);
    write_count(out, "kv_pages_total", (uint64_t)replica->kv_pages_total);
    strbuf_add_char(out, '}');
}

static void write_replicas(strbuf *out, const service *source, const router_status *now, const caller *reader) {
    static const char *const change_names[] = {
        [CHANGE_UPDATE] = "update", [CHANGE_ROLLBACK] = "rollback", [CHANGE_SLEEP] = "sleep", [CHANGE_WAKE] = "wake"};
    write_fingerprint(out, now->model);
    write_text(out, "change", change_names[now->change]);
    write_count(out, "updates", now->updates);
    write_count(out, "failed_updates", service_failed_updates(source, now));
    write_count(out, "recoveries", now->recoveries);
    write_count(out, "failovers", now->failovers);
    strbuf_add(out, STR(",\"replicas\":["));
    for (int32_t number = 0; number < now->replica_count; number++) {
        strbuf_add(out, number > 0 ? STR(",") : STR(""));
        write_replica(out, now, number, reader);
    }
    strbuf_add_char(out, ']');
}

static void write_adapter(strbuf *out, const adapter *listed, const caller *reader) {
    static const char *const sources[] = {
        [ADAPTER_FROM_CONFIG] = "config", [ADAPTER_FROM_API] = "api", [ADAPTER_FROM_FIRST_USE] = "first_use"};
    const adapter_content *content = &listed->version->content;
    char hash[2 * PACKED_HASH_BYTES + 1];
    strbuf_add(out, STR("{\"name\":"));
    json_write_string(out, str_of(listed->name));
    write_text(out, "path", reader->is_operator ? listed->path : NULL);
    write_text(out, "source", sources[listed->source]);
    write_text(out, "hash", sodium_bin2hex(hash, sizeof hash, listed->identity, PACKED_HASH_BYTES));
    write_count(out, "rank", (uint64_t)content->packed.max_rank);
    write_count(out, "pool_bytes", (uint64_t)content->units * ADAPTER_UNIT_BYTES);
    write_count(out, "requests", listed->holders);
    strbuf_add_char(out, '}');
}

static void write_adapters(strbuf *out, const service *source, const caller *reader) {
    loader_counts loads = source->loader ? loader_count(source->loader) : (loader_counts){0};
    write_count(out, "adapter_reads", loads.reads);
    write_count(out, "adapter_reads_pending", loads.pending);
    write_count(out, "adapters_lost", loads.lost);
    write_count(out, "adapter_host_bytes", source->adapters.host_bytes);
    strbuf_add(out, STR(",\"adapters\":["));
    VEC_EACH (listed, &source->adapters.listed) {
        strbuf_add(out, listed == source->adapters.listed.items ? STR("") : STR(","));
        write_adapter(out, *listed, reader);
    }
    strbuf_add_char(out, ']');
}

static void write_reloads(strbuf *out, const reload_outcome *reloads, const caller *reader) {
    strbuf_printf(out, ",\"reload\":{\"pending\":%s,\"refused\":%s", reloads->is_pending ? "true" : "false",
                  reloads->refusal ? "true" : "false");
    write_text(out, "error", reader->is_operator ? reloads->refusal : NULL);
    strbuf_add_char(out, '}');
}

void status_report_write(strbuf *out, const service *source, const caller *reader) {
    router_status now = source->router ? *router_get_status(source->router) : (router_status){0};
    world_state state = now.state == WORLD_RECOVERING ? now.state : source->state;
    const char *name = state == WORLD_READY && now.is_asleep ? "asleep" : world_state_name(state);
    strbuf_printf(out, "{\"state\":\"%s\"", service_is_draining(source) ? "draining" : name);
    write_count(out, "generation", now.incarnation);
    write_text(out, "backend", now.backend);
    strbuf_add(out, STR(",\"model\":{"));
    api_model_write_identity(out, &source->model);
    strbuf_add_char(out, '}');
    write_counters(out, &now.counters);
    write_by_draft_position(out, "drafted_by_position", now.counters.drafted_at);
    write_by_draft_position(out, "accepted_by_position", now.counters.accepted_at);
    write_count(out, "kv_pages_total", (uint64_t)now.kv_pages_total);
    write_count(out, "prompt_tokens", source->totals.prompt_tokens);
    write_count(out, "generated_tokens", source->totals.generation_tokens);
    write_count(out, "adapter_placements", now.placements);
    write_reloads(out, &source->reloads, reader);
    write_adapters(out, source, reader);
    write_replicas(out, source, &now, reader);
    strbuf_add(out, STR(",\"ranks\":["));
    for (int32_t rank = 0; rank < now.rank_count; rank++) {
        strbuf_add(out, rank > 0 ? STR(",") : STR(""));
        write_rank(out, &now.ranks[rank]);
    }
    strbuf_add(out, STR("]}"));
}
