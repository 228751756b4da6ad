#include "daemon/front/status_report.h"

#include <inttypes.h>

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

static void write_rank(strbuf *out, const world_rank_status *rank) {
    strbuf_printf(out, "{\"rank\":%d,\"pid\":%d", rank->rank, rank->pid);
    write_text(out, "device", rank->device);
    write_text(out, "device_name", rank->device_name);
    write_text(out, "stage", rank->stage);
    write_count(out, "weight_bytes", rank->weight_bytes);
    write_count(out, "kv_bytes", rank->kv_bytes);
    write_count(out, "buffer_bytes", rank->buffer_bytes);
    write_count(out, "device_free_bytes", rank->device_free_bytes);
    write_count(out, "device_total_bytes", rank->device_total_bytes);
    write_count(out, "resident_bytes", rank->resident_bytes);
    strbuf_add_char(out, '}');
}

void status_report_write(strbuf *out, world_state state, const world_status *ranks) {
    world_status now = ranks ? *ranks : (world_status){0};
    strbuf_printf(out, "{\"state\":\"%s\"", world_state_name(state));
    write_count(out, "generation", now.generation);
    write_text(out, "backend", now.backend);
    write_count(out, "running", (uint64_t)now.running);
    write_count(out, "waiting", (uint64_t)now.waiting);
    write_count(out, "kv_pages_used", (uint64_t)now.kv_pages_used);
    write_count(out, "kv_pages_total", (uint64_t)now.kv_pages_total);
    write_count(out, "preemptions", now.preemptions);
    write_count(out, "steps", now.steps);
    strbuf_add(out, STR(",\"ranks\":["));
    for (int32_t rank = 0; rank < now.rank_count; rank++) {
        strbuf_add(out, rank > 0 ? STR(",") : STR(""));
        write_rank(out, &now.ranks[rank]);
    }
    strbuf_add(out, STR("]}"));
}
