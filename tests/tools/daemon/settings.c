/* Usage: settings FILE MODEL [SECTION.KEY=VALUE]... Prints the configuration as one JSON object, or its error. An empty
 * FILE or MODEL is not given. Nothing is opened but FILE. */
#include <stdio.h>

#include "daemon/config/config.h"
#include "lib/backend/backend.h"

static void add_string(strbuf *out, const char *text) {
    if (text) {
        json_write_string(out, str_of(text));
    } else {
        strbuf_add(out, STR("null"));
    }
}

static void add_text(strbuf *out, const char *key, const char *text) {
    strbuf_printf(out, "\"%s\": ", key);
    add_string(out, text);
    strbuf_add(out, STR(",\n"));
}

static void add_number(strbuf *out, const char *key, int32_t number) {
    strbuf_printf(out, "\"%s\": %d,\n", key, number);
}

static void add_address(strbuf *out, const char *key, config_address address) {
    strbuf_printf(out, "\"%s\": [\"%s\", %d],\n", key, address.host, address.port);
}

static void add_names(strbuf *out, const char *key, config_names names) {
    strbuf_printf(out, "\"%s\": [", key);
    for (size_t index = 0; index < names.count; index++) {
        strbuf_add(out, index ? STR(", ") : STR(""));
        add_string(out, names.items[index]);
    }
    strbuf_add(out, STR("],\n"));
}

static void add_model(strbuf *out, const config *settings) {
    add_text(out, "model.path", settings->model.path);
    add_text(out, "model.revision", settings->model.revision);
    add_text(out, "model.update_directory", settings->model.update_directory);
    add_names(out, "model.name", settings->model.names);
    add_number(out, "model.max_context", settings->engine.max_context);
    add_text(out, "model.rope_scaling", settings->model.rope_scaling.text);
    add_text(out, "model.template_kwargs", settings->model.template_kwargs.text);
    add_text(out, "model.generation_config", settings->model.generation_config.text);
    add_text(out, "model.chat_template", settings->model.chat_template);
    add_text(out, "model.tool_syntax", settings->model.tool_syntax);
}

static void add_world(strbuf *out, const config *settings) {
    static const char *const backends[] = {
        [CONFIG_BACKEND_AUTO] = "auto", [CONFIG_BACKEND_CUDA] = "cuda", [CONFIG_BACKEND_CPU] = "cpu"};
    add_text(out, "world.backend", backends[settings->world.backend]);
    add_number(out, "world.tensor_parallel", settings->world.tensor_parallel);
    strbuf_add(out, STR("\"world.devices\": ["));
    for (int32_t index = 0; index < settings->world.devices.count; index++) {
        strbuf_printf(out, "%s%d", index ? ", " : "", settings->world.devices.items[index]);
    }
    strbuf_add(out, STR("],\n"));
    static const char *const collectives[] = {
        [COLLECTIVES_AUTO] = "auto", [COLLECTIVES_NCCL] = "nccl", [COLLECTIVES_PEER] = "peer"};
    add_number(out, "world.pipeline_parallel", settings->engine.pipeline_parallel);
    add_number(out, "world.expert_parallel", settings->engine.expert_parallel);
    add_text(out, "world.collectives", collectives[settings->engine.collectives]);
    add_number(out, "world.nodes", settings->world.nodes);
    add_number(out, "world.node_rank", settings->world.node_rank);
    add_number(out, "world.replicas", settings->world.replicas);
    strbuf_printf(out, "\"world.memory_share\": %g,\n", (double)settings->engine.memory_share);
    add_address(out, "world.rendezvous", settings->world.rendezvous);
    add_text(out, "world.secret_file", settings->world.secret_file);
    add_number(out, "world.join_timeout_seconds", settings->engine.join_timeout_seconds);
    add_number(out, "world.step_timeout_seconds", settings->engine.step_timeout_seconds);
    add_number(out, "world.max_restarts", settings->world.max_restarts);
}

static void add_adapters(strbuf *out, const config *settings) {
    add_text(out, "lora.directory", settings->lora.directory);
    add_number(out, "lora.max_rank", settings->engine.max_adapter_rank);
    add_number(out, "lora.max_added_tokens", settings->engine.max_added_tokens);
    add_number(out, "lora.memory_mb", settings->engine.adapter_mb);
    add_number(out, "lora.host_memory_mb", settings->lora.host_memory_mb);
    VEC_EACH (adapter, &settings->adapters) {
        char *key = str_format("adapter.%s.path", adapter->name);
        add_string(out, key);
        strbuf_add(out, STR(": "));
        add_string(out, adapter->path);
        strbuf_add(out, STR(",\n"));
        free(key);
    }
}

static void print_settings(const config *settings) {
    static const char *const levels[] = {[LOG_LEVEL_DEBUG] = "debug",
                                         [LOG_LEVEL_INFO] = "info",
                                         [LOG_LEVEL_WARNING] = "warning",
                                         [LOG_LEVEL_ERROR] = "error"};
    strbuf out = {0};
    add_model(&out, settings);
    add_number(&out, "model.quantization", settings->engine.quantization == PRECISION_FP8);
    add_number(&out, "model.kv_dtype", settings->engine.kv_dtype == PRECISION_FP8);
    add_address(&out, "server.listen", settings->server.listen);
    add_number(&out, "server.allow_anonymous", settings->server.allow_anonymous);
    add_names(&out, "server.allowed_origins", settings->server.allowed_origins);
    add_text(&out, "server.api_key_file", settings->server.api_key_file);
    add_text(&out, "server.admin_key_file", settings->server.admin_key_file);
    add_text(&out, "server.metrics_key_file", settings->server.metrics_key_file);
    add_text(&out, "server.state_directory", settings->server.state_directory);
    add_number(&out, "server.drain_notice_seconds", settings->server.drain_notice_seconds);
    add_text(&out, "server.tls_cert", settings->server.tls_cert);
    add_text(&out, "server.tls_key", settings->server.tls_key);
    add_number(&out, "server.client_timeout_seconds", settings->server.client_timeout_seconds);
    add_number(&out, "server.max_body_mb", settings->server.max_body_mb);
    add_number(&out, "server.max_queue", settings->server.max_queue);
    add_number(&out, "server.drain_seconds", settings->server.drain_seconds);
    add_text(&out, "server.metric_prefix", config_metric_prefixes[settings->server.metric_prefix]);
    add_world(&out, settings);
    add_number(&out, "scheduler.max_sequences", settings->engine.max_sequences);
    add_number(&out, "scheduler.max_batch_tokens", settings->engine.max_batch_tokens);
    add_number(&out, "scheduler.kv_cache_mb", settings->engine.kv_cache_mb);
    add_number(&out, "scheduler.prefix_cache", settings->engine.prefix_cache);
    static const char *const speculations[] = {"off", "ngram", "drafter", "auto"};
    add_text(&out, "scheduler.speculation", speculations[settings->engine.speculation]);
    add_text(&out, "model.drafter", settings->model.drafter);
    add_adapters(&out, settings);
    add_text(&out, "log.file_level", levels[settings->log.file_level]);
    add_text(&out, "log.directory", settings->log.directory);
    add_text(&out, "log.format", settings->log.format == LOG_FORMAT_JSON ? "json" : "text");
    printf("{\n%s\"log.level\": \"%s\"\n}\n", out.ptr, levels[settings->log.level]);
    strbuf_free(&out);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("usage: settings FILE MODEL [SECTION.KEY=VALUE]...\n", stderr);
        return 2;
    }
    config_sources sources = {*argv[1] ? argv[1] : NULL, *argv[2] ? argv[2] : NULL, (const char *const *)argv + 3,
                              (size_t)argc - 3, false};
    config settings;
    status error = config_load(&settings, &sources);
    if (error) {
        fprintf(stderr, "%s\n", error->message);
        status_free(error);
        return 1;
    }
    print_settings(&settings);
    config_free(&settings);
    return 0;
}
