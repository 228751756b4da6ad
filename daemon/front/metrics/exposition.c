#include "daemon/front/metrics/exposition.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "daemon/front/metrics/request.h"
#include "lib/base/log.h"

/* All that one scrape reads. */
typedef struct {
    strbuf *out;
    const service *source;
    const caller *reader;
    const char *prefix;
    strbuf labels; /* that every sample has */
    const metric_totals *totals;
    router_status world;
    uint64_t running, waiting, healthy, adapters, resident_bytes, lost_log_lines;
    uint64_t prompt_tokens, generation_tokens, reload_refused, reloads_refused, asleep, failed_updates;
} scrape;

typedef struct metric metric;
typedef void sample_writer(scrape *self, const metric *row);

struct metric {
    const char *name, *type;
    sample_writer *write;
    size_t which; /* a histogram, or the offset of a uint64_t in what the writer reads */
    const char *help;
};

static void add_label(strbuf *out, const char *name, const char *value) {
    strbuf_printf(out, ",%s=\"", name);
    for (const char *byte = value; *byte; byte++) {
        if (strchr("\\\"\n", *byte)) {
            strbuf_add_char(out, '\\');
        }
        strbuf_add(out, *byte == '\n' ? STR("n") : (str){byte, 1});
    }
    strbuf_add_char(out, '"');
}

/* Its own labels come between this and end_sample. */
static void begin_sample(scrape *self, const metric *row, const char *suffix) {
    strbuf_printf(self->out, "%s%s%s{%s", self->prefix, row->name, suffix, self->labels.ptr);
}

static void end_sample(scrape *self, double value) {
    strbuf_printf(self->out, "} %.16g\n", value);
}

/* `label` may be NULL. */
static void add_sample(scrape *self, const metric *row, const char *suffix, const char *label, const char *label_value,
                       double value) {
    begin_sample(self, row, suffix);
    if (label) {
        add_label(self->out, label, label_value);
    }
    end_sample(self, value);
}

static void add_numbered_sample(scrape *self, const metric *row, const char *label, int number, double value) {
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    add_sample(self, row, "", label, text, value);
}

static double field_of(const void *owner, const metric *row) {
    uint64_t value;
    memcpy(&value, (const char *)owner + row->which, sizeof value);
    return (double)value;
}

static void write_field(scrape *self, const metric *row) {
    add_sample(self, row, "", NULL, NULL, field_of(self, row));
}

static double kv_use(const engine_counters *counters, int32_t pages_total) {
    return (double)counters->kv_pages_used / MAX_OF(pages_total, 1);
}

static void write_kv_use(scrape *self, const metric *row) {
    add_sample(self, row, "", NULL, NULL, kv_use(&self->world.counters, self->world.kv_pages_total));
}

static void write_backend(scrape *self, const metric *row) {
    if (self->world.backend) {
        add_sample(self, row, "", "backend", self->world.backend, 1);
    }
}

/* With the words that Python gives vLLM's settings. Kubernetes' inference gateway reads the first two labels. */
static void write_cache_config(scrape *self, const metric *row) {
    const engine_settings *engine = self->source->engine;
    if (self->world.kv_pages_total == 0) {
        return;
    }
    begin_sample(self, row, "");
    strbuf_printf(self->out, ",block_size=\"%d\",num_gpu_blocks=\"%d\"", PLAN_PAGE_TOKENS, self->world.kv_pages_total);
    add_label(self->out, "cache_dtype", engine->kv_dtype == PRECISION_FP8 ? "fp8" : "auto");
    add_label(self->out, "enable_prefix_caching", engine->prefix_cache ? "True" : "False");
    strbuf_printf(self->out, ",gpu_memory_utilization=\"%g\"", engine->memory_share > 0 ? engine->memory_share : 1);
    end_sample(self, 1);
}

/* A pool has room in bytes, and no fixed number of places. So this is how many adapters of the listed ones' mean size
 * fit in the pools of all replicas, or while none is listed how many of the least size. */
static int64_t adapters_that_fit(const scrape *self) {
    const registry *adapters = &self->source->adapters;
    int64_t units = 0;
    VEC_EACH (listed, &adapters->listed) {
        units += (*listed)->version->content.units;
    }
    int64_t in_one_pool = units ? adapters->pool_units * (int64_t)adapters->listed.count / units : adapters->pool_units;
    return in_one_pool * self->world.replica_count;
}

static void add_adapter_names(scrape *self, const char *label, bool running) {
    strbuf names = {0};
    request_metrics_list_adapters(&names, self->totals, running);
    add_label(self->out, label, names.len ? names.ptr : "");
    strbuf_free(&names);
}

/* vLLM keeps a sample for each set of labels that it has ever had, so the gateway takes the one with the latest time.
 */
static void write_lora_requests(scrape *self, const metric *row) {
    begin_sample(self, row, "");
    strbuf_printf(self->out, ",max_lora=\"%lld\"", (long long)adapters_that_fit(self));
    add_adapter_names(self, "running_lora_adapters", true);
    add_adapter_names(self, "waiting_lora_adapters", false);
    end_sample(self, (double)time(NULL));
}

static void write_weights(scrape *self, const metric *row) {
    api_fingerprint name = service_fingerprint(self->world.model);
    if (*name.text) {
        add_sample(self, row, "", "fingerprint", name.text, 1);
    }
}

static void write_replicas(scrape *self, const metric *row) {
    for (int32_t number = 0; number < self->world.replica_count; number++) {
        add_numbered_sample(self, row, "replica", number, field_of(&self->world.replicas[number], row));
    }
}

static void write_replica_health(scrape *self, const metric *row) {
    for (int32_t number = 0; number < self->world.replica_count; number++) {
        add_numbered_sample(self, row, "replica", number, self->world.replicas[number].is_healthy);
    }
}

static void write_replica_kv_use(scrape *self, const metric *row) {
    for (int32_t number = 0; number < self->world.replica_count; number++) {
        const replica_status *replica = &self->world.replicas[number];
        add_numbered_sample(self, row, "replica", number, kv_use(&replica->counters, replica->kv_pages_total));
    }
}

static void write_replica_info(scrape *self, const metric *row) {
    for (int32_t number = 0; number < self->world.replica_count; number++) {
        const replica_status *replica = &self->world.replicas[number];
        begin_sample(self, row, "");
        strbuf_printf(self->out, ",replica=\"%d\"", number);
        add_label(self->out, "state", replica_state_name(replica->state));
        add_label(self->out, "fingerprint", service_fingerprint(replica->model).text);
        end_sample(self, 1);
    }
}

static void write_endings(scrape *self, const metric *row) {
    static const char *const reasons[ENDING_COUNT] = {
        [ENDING_STOP] = "stop", [ENDING_LENGTH] = "length", [ENDING_ABORT] = "abort", [ENDING_ERROR] = "error"};
    for (size_t ending = 0; ending < ENDING_COUNT; ending++) {
        add_sample(self, row, "", "finished_reason", reasons[ending], (double)self->totals->endings[ending]);
    }
}

/* Those to alert on are there from the start, since a rate needs a sample from before the first. */
static void write_responses(scrape *self, const metric *row) {
    for (int code = 0; code < HTTP_STATUS_COUNT; code++) {
        if (self->totals->responses[code] > 0 || code == 200 || code == 429 || code == 500 || code == 503) {
            add_numbered_sample(self, row, "status", code, (double)self->totals->responses[code]);
        }
    }
}

static void write_histogram(scrape *self, const metric *row) {
    const histogram *counted = &self->totals->histograms[row->which];
    const double *bounds = histogram_bounds((histogram_kind)row->which);
    double count = (double)counted->counts[0];
    for (size_t bucket = 0; isfinite(bounds[bucket]); count += (double)counted->counts[++bucket]) {
        /* vLLM writes 1 as "1.0", and Prometheus 2 matches the label as text. */
        char bound[32];
        snprintf(bound, sizeof bound, bounds[bucket] == floor(bounds[bucket]) ? "%.1f" : "%g", bounds[bucket]);
        add_sample(self, row, "_bucket", "le", bound, count);
    }
    add_sample(self, row, "_bucket", "le", "+Inf", count);
    add_sample(self, row, "_sum", NULL, NULL, counted->sum);
    add_sample(self, row, "_count", NULL, NULL, count);
}

static void write_draft_positions(scrape *self, const metric *row) {
    const uint64_t *counts = (const void *)((const char *)&self->world.counters + row->which);
    for (int position = 0; position < PLAN_MAX_DRAFT_TOKENS; position++) {
        add_numbered_sample(self, row, "position", position, (double)counts[position]);
    }
}

static void write_ranks(scrape *self, const metric *row) {
    for (int32_t rank = 0; rank < self->world.rank_count; rank++) {
        add_numbered_sample(self, row, "rank", rank, field_of(&self->world.ranks[rank], row));
    }
}

static void write_rank_seconds(scrape *self, const metric *row) {
    for (int32_t rank = 0; rank < self->world.rank_count; rank++) {
        add_numbered_sample(self, row, "rank", rank, field_of(&self->world.ranks[rank], row) / 1e9);
    }
}

static void write_uses(scrape *self, const metric *row, const char *label, const use_table *table) {
    const named_use *use;
    for (size_t cursor = 0; (use = map_next(&table->by_name, &cursor));) {
        add_sample(self, row, "", label, use->name, field_of(use, row));
    }
    if (table->others.requests > 0 || table->others.throttled > 0) {
        add_sample(self, row, "", label, "", field_of(&table->others, row));
    }
}

static void write_adapters(scrape *self, const metric *row) {
    write_uses(self, row, "adapter", &self->totals->adapters);
}

static void write_keys(scrape *self, const metric *row) {
    const named_use *own = map_get(&self->totals->keys.by_name, str_of(self->reader->label.text));
    if (self->reader->sees_all_usage) {
        write_uses(self, row, "key", &self->totals->keys);
    } else if (own) {
        add_sample(self, row, "", "key", own->name, field_of(own, row));
    }
}

static void write_metric(scrape *self, const metric *row) {
    if (row->name) {
        strbuf_printf(self->out, "# HELP %s%s %s\n", self->prefix, row->name, row->help);
        strbuf_printf(self->out, "# TYPE %s%s %s\n", self->prefix, row->name, row->type);
    }
    row->write(self, row);
}

static void write_engine_counters(scrape *self, const metric *unnamed) {
    (void)unnamed;
    for (const counter_row *row = counter_rows; row != counter_rows + ENGINE_COUNTER_COUNT; row++) {
        if (row->metric_name) {
            write_metric(self, &(metric){row->metric_name, row->kind == COUNTER_TOTAL ? "counter" : "gauge",
                                         write_field, offsetof(scrape, world.counters) + row->offset, row->help});
        }
    }
}

#define GAUGE(member) "gauge", write_field, offsetof(scrape, member)
#define COUNTER(member) "counter", write_field, offsetof(scrape, member)
#define HISTOGRAM(which) "histogram", write_histogram, which
#define OF_DRAFT_POSITIONS(member) "counter", write_draft_positions, offsetof(engine_counters, member)
#define OF_REPLICAS(type, member) type, write_replicas, offsetof(replica_status, member)
#define OF_RANKS(type, member) type, write_ranks, offsetof(world_rank_status, member)
#define OF_ADAPTERS(member) "counter", write_adapters, offsetof(named_use, member)
#define OF_KEYS(type, member) type, write_keys, offsetof(named_use, member)

static const metric metrics[] = {
    /* Under vLLM's names. */
    {"num_requests_running", GAUGE(running), "Requests that are being computed."},
    {"num_requests_waiting", GAUGE(waiting), "Requests that wait for room, an adapter or the ranks."},
    {"kv_cache_usage_perc", "gauge", write_kv_use, 0, "The share of the KV cache that requests hold, from 0 to 1."},
    {"prompt_tokens_total", COUNTER(prompt_tokens), "Tokens of the prompts that were read, cached ones included."},
    {"generation_tokens_total", COUNTER(generation_tokens), "Tokens generated."},
    {.write = write_engine_counters}, /* stands for the rows of proto/counters.h */
    {"spec_decode_num_drafts_total", COUNTER(world.counters.drafted_at[0]), "Drafts that were checked."},
    {"spec_decode_num_draft_tokens_per_pos_total", OF_DRAFT_POSITIONS(drafted_at),
     "Tokens drafted at each position of a draft."},
    {"spec_decode_num_accepted_tokens_per_pos_total", OF_DRAFT_POSITIONS(accepted_at),
     "Tokens accepted at each position of a draft."},
    {"request_success_total", "counter", write_endings, 0, "Requests that have ended, by the reason."},
    {"time_to_first_token_seconds", HISTOGRAM(HISTOGRAM_FIRST_TOKEN), "From a request's arrival to its first token."},
    {"inter_token_latency_seconds", HISTOGRAM(HISTOGRAM_BETWEEN_TOKENS), "From one token of a request to its next."},
    {"e2e_request_latency_seconds", HISTOGRAM(HISTOGRAM_WHOLE_REQUEST), "From a request's arrival to its last token."},
    {"request_queue_time_seconds", HISTOGRAM(HISTOGRAM_QUEUE), "From a request's admission until it first runs."},
    {"request_prefill_time_seconds", HISTOGRAM(HISTOGRAM_PREFILL),
     "From when a request first runs to its first token."},
    {"request_decode_time_seconds", HISTOGRAM(HISTOGRAM_DECODE), "From a request's first token to its last."},
    {"request_inference_time_seconds", HISTOGRAM(HISTOGRAM_INFERENCE), "A request's prefill and decode together."},
    {"request_prompt_tokens", HISTOGRAM(HISTOGRAM_PROMPT_LENGTH), "Prompt tokens of each finished request."},
    {"request_generation_tokens", HISTOGRAM(HISTOGRAM_GENERATION_LENGTH), "Generated tokens of each finished request."},
    {"request_max_num_generation_tokens", HISTOGRAM(HISTOGRAM_LONGEST_CHOICE),
     "Tokens of each prompt's longest choice."},
    {"cache_config_info", "gauge", write_cache_config, 0, "Always 1. Its labels describe the KV cache."},
    {"lora_requests_info", "gauge", write_lora_requests, 0, "The Unix time. Its labels name the adapters in use."},

    {"healthy", GAUGE(healthy), "1 while some replica can serve, else 0."},
    {"asleep", GAUGE(asleep), "1 from an order to sleep until a wake-up has succeeded, else 0."},
    {"backend_info", "gauge", write_backend, 0, "Always 1. Its label says what the ranks compute on: cuda or cpu."},
    {"recoveries_total", COUNTER(world.recoveries), "Times that ranks were started again after a fault."},
    {"failovers_total", COUNTER(world.failovers), "Requests that went on on another replica after a fault."},
    {"weights_info", "gauge", write_weights, 0, "Always 1. Its label is the system_fingerprint of the weights."},
    {"weight_updates_total", COUNTER(world.updates), "Times that new weights were taken."},
    {"weight_updates_failed_total", COUNTER(failed_updates), "Times that new weights were refused or rolled back."},
    {"last_reload_refused", GAUGE(reload_refused), "1 from a refused reload until one is applied, else 0."},
    {"reloads_refused_total", COUNTER(reloads_refused), "Reloads that were refused."},
    {"http_requests_total", "counter", write_responses, 0, "HTTP requests that have ended, by status."},
    {"log_lines_lost_total", COUNTER(lost_log_lines), "Lines that the console or a log file did not take."},
    {"front_resident_bytes", GAUGE(resident_bytes), "Host memory of the front."},

    {"replica_info", "gauge", write_replica_info, 0, "Always 1. Its labels are the replica's state and weights."},
    {"replica_healthy", "gauge", write_replica_health, 0, "1 while the replica's ranks are ready and making progress."},
    {"replica_requests_running", OF_REPLICAS("gauge", counters.running), "Requests that the replica is computing."},
    {"replica_requests_waiting", OF_REPLICAS("gauge", counters.waiting), "Requests in the replica's queue."},
    {"replica_kv_cache_usage_perc", "gauge", write_replica_kv_use, 0, "The share of its KV cache that requests hold."},
    {"replica_requests_total", OF_REPLICAS("counter", generations), "Requests that the replica was given."},
    {"replica_recoveries_total", OF_REPLICAS("counter", recoveries), "Times that it was started again after a fault."},

    {"rank_steps_total", OF_RANKS("counter", steps), "Steps that the rank has finished."},
    {"rank_step_seconds_total", "counter", write_rank_seconds, offsetof(world_rank_status, step_ns),
     "Time that those steps took."},
    {"rank_resident_bytes", OF_RANKS("gauge", resident_bytes), "Host memory of the rank."},
    {"rank_weight_bytes", OF_RANKS("gauge", weight_bytes), "Device memory for the rank's weights."},
    {"rank_kv_cache_bytes", OF_RANKS("gauge", kv_bytes), "Device memory for the rank's KV cache."},
    {"rank_buffer_bytes", OF_RANKS("gauge", buffer_bytes), "Device memory for the rank's working buffers."},
    {"rank_adapter_pool_bytes", OF_RANKS("gauge", adapter_bytes), "Device memory for the rank's pool of adapters."},

    {"adapters_loaded", GAUGE(adapters), "Adapters that are listed by name."},
    {"adapter_placements_total", COUNTER(world.placements), "Times that an adapter was put in the ranks' pools."},
    {"adapter_requests_total", OF_ADAPTERS(requests), "Requests for the adapter."},
    {"adapter_prompt_tokens_total", OF_ADAPTERS(prompt_tokens), "Prompt tokens read with the adapter."},
    {"adapter_generation_tokens_total", OF_ADAPTERS(generation_tokens), "Tokens generated with the adapter."},

    {"key_requests_total", OF_KEYS("counter", requests), "Requests that the key has sent to the model."},
    {"key_prompt_tokens_total", OF_KEYS("counter", prompt_tokens), "Prompt tokens read for the key."},
    {"key_generation_tokens_total", OF_KEYS("counter", generation_tokens), "Tokens generated for the key."},
    {"key_throttled_total", OF_KEYS("counter", throttled), "HTTP requests of the key that got a 429."},
};

static scrape take_readings(const service *source) {
    scrape self = {.source = source, .prefix = source->metric_prefix, .totals = &source->totals};
    if (source->router) {
        self.world = *router_get_status(source->router);
        self.healthy = source->state == WORLD_READY && router_healthy(source->router);
    }
    /* The leader does not know of those that wait for an adapter to be read, or for the ranks to come back. */
    self.running = MIN_OF(self.world.counters.running, self.totals->open_choices);
    self.waiting = self.totals->open_choices - self.running;
    self.asleep = self.world.is_asleep || self.world.change == CHANGE_SLEEP;
    self.healthy &= !self.asleep;
    self.failed_updates = service_failed_updates(source, &self.world);
    self.prompt_tokens = self.totals->prompt_tokens;
    self.generation_tokens = self.totals->generation_tokens;
    self.adapters = source->adapters.listed.count;
    self.reload_refused = source->reloads.refusal != NULL;
    self.reloads_refused = source->reloads.refusals;
    self.lost_log_lines = log_lost_lines();
    size_t resident_bytes = 0;
    uv_resident_set_memory(&resident_bytes);
    self.resident_bytes = resident_bytes;
    return self;
}

/* A full table makes room for new names, once the last counts of those that are gone have been reported. */
static void forget_reported(service *source, const caller *reader) {
    metric_totals *totals = &source->totals;
    if (use_table_is_full(&totals->adapters)) {
        use_table_forget(&totals->adapters, &source->adapters.by_name);
    }
    if (use_table_is_full(&totals->keys) && reader->sees_all_usage) {
        map labels = {0};
        access_list_labels(&source->access, &labels);
        use_table_forget(&totals->keys, &labels);
        map_free(&labels);
    }
}

void exposition_write(strbuf *out, service *source, const caller *reader) {
    scrape self = take_readings(source);
    self.out = out;
    self.reader = reader;
    /* vLLM has these metrics once for each replica, but Kubernetes' inference gateway reads only the first sample. So
     * here they are sums, under one number. */
    strbuf_add(&self.labels, STR("engine=\"0\""));
    add_label(&self.labels, "model_name", reader->is_operator ? source->model_name : source->public_model_name);
    for (const metric *row = metrics; row != metrics + COUNT_OF(metrics); row++) {
        write_metric(&self, row);
    }
    strbuf_free(&self.labels);
    forget_reported(source, reader);
}
