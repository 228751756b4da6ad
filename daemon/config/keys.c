#include "daemon/config/keys.h"

#include <ctype.h>
#include <string.h>

#include "lib/backend/adapter.h"

#define CHOICES(...) ((const char *const[]){__VA_ARGS__, NULL})
#define FIELD(member) .offset = offsetof(config, member), .size = sizeof(((config *)0)->member)

enum { MILLION = 1000 * 1000, DAY_SECONDS = 24 * 60 * 60 };

/* Stands for every [adapter.NAME]. */
static const char ADAPTER_SECTION[] = "adapter.NAME";
static const char ADAPTER_PREFIX[] = "adapter.";

const char *const config_metric_prefixes[] = {"lockstep:", "lockstep_", "vllm:", NULL};

const config_key config_keys[] = {
    {"model", "path", config_parse_model, FIELD(model.path), .reloads = true},
    {"model", "revision", config_parse_text, FIELD(model.revision), .reloads = true},
    {"model", "update_directory", config_parse_path, FIELD(model.update_directory)},
    {"model", "drafter", config_parse_model, FIELD(model.drafter)},
    {"model", "name", config_parse_names, FIELD(model.names)},
    {"model", "max_context", config_parse_integer, FIELD(engine.max_context), .most = 100 * MILLION},
    {"model", "rope_scaling", config_parse_json, FIELD(model.rope_scaling)},
    {"model", "template_kwargs", config_parse_json, FIELD(model.template_kwargs)},
    {"model", "generation_config", config_parse_json, FIELD(model.generation_config)},
    {"model", "chat_template", config_parse_path, FIELD(model.chat_template)},
    {"model", "tool_syntax", config_parse_text, FIELD(model.tool_syntax)},
    {"model", "quantization", config_parse_choice, FIELD(engine.quantization), "none",
     .choices = CHOICES("none", "fp8")},
    {"model", "kv_dtype", config_parse_choice, FIELD(engine.kv_dtype), "auto", .choices = CHOICES("auto", "fp8")},

    {"server", "listen", config_parse_address, FIELD(server.listen), "127.0.0.1:8000"},
    {"server", "allow_anonymous", config_parse_boolean, FIELD(server.allow_anonymous), "false", .reloads = true},
    {"server", "allowed_origins", config_parse_origins, FIELD(server.allowed_origins), .reloads = true},
    {"server", "max_body_mb", config_parse_integer, FIELD(server.max_body_mb), "32", .least = 1, .most = 1024},
    {"server", "max_queue", config_parse_integer, FIELD(server.max_queue), "4096", .most = MILLION},
    {"server", "drain_seconds", config_parse_integer, FIELD(server.drain_seconds), "30", .most = DAY_SECONDS,
     .reloads = true},
    {"server", "drain_notice_seconds", config_parse_integer, FIELD(server.drain_notice_seconds), "7",
     .most = DAY_SECONDS, .reloads = true},
    {"server", "api_key_file", config_parse_path, FIELD(server.api_key_file), .reloads = true},
    {"server", "admin_key_file", config_parse_path, FIELD(server.admin_key_file), .reloads = true},
    {"server", "metrics_key_file", config_parse_path, FIELD(server.metrics_key_file), .reloads = true},
    {"server", "tls_cert", config_parse_path, FIELD(server.tls_cert), .reloads = true},
    {"server", "tls_key", config_parse_path, FIELD(server.tls_key), .reloads = true},
    {"server", "client_timeout_seconds", config_parse_integer, FIELD(server.client_timeout_seconds), "75", .least = 1,
     .most = DAY_SECONDS},
    {"server", "state_directory", config_parse_path, FIELD(server.state_directory)},
    {"server", "metric_prefix", config_parse_choice, FIELD(server.metric_prefix),
     "lockstep:", .choices = config_metric_prefixes},

    {"world", "backend", config_parse_choice, FIELD(world.backend), "auto", .choices = CHOICES("auto", "cuda", "cpu")},
    {"world", "tensor_parallel", config_parse_integer, FIELD(world.tensor_parallel), .most = CONFIG_MAX_RANKS},
    {"world", "devices", config_parse_devices, FIELD(world.devices), .most = CONFIG_MAX_RANKS - 1},
    {"world", "replicas", config_parse_integer, FIELD(world.replicas), "1", .least = 1, .most = CONFIG_MAX_RANKS},
    {"world", "memory_share", config_parse_share, FIELD(engine.memory_share), .nodes = NODES_KEEP_THEIRS},
    {"world", "rendezvous", config_parse_address, FIELD(world.rendezvous), "127.0.0.1:0"},
    {"world", "secret_file", config_parse_path, FIELD(world.secret_file)},
    {"world", "join_timeout_seconds", config_parse_integer, FIELD(engine.join_timeout_seconds), "120", .least = 1,
     .most = DAY_SECONDS, .nodes = NODES_FOLLOW},
    {"world", "step_timeout_seconds", config_parse_integer, FIELD(engine.step_timeout_seconds), "60", .least = 1,
     .most = DAY_SECONDS},
    {"world", "max_restarts", config_parse_integer, FIELD(world.max_restarts), "10", .most = 1000000},
    {"world", "pipeline_parallel", config_parse_integer, FIELD(engine.pipeline_parallel), "1", .least = 1,
     .most = CONFIG_MAX_RANKS},
    {"world", "expert_parallel", config_parse_integer, FIELD(engine.expert_parallel), .most = CONFIG_MAX_RANKS},
    {"world", "collectives", config_parse_choice, FIELD(engine.collectives), "auto",
     .choices = CHOICES("auto", "nccl", "peer")},
    {"world", "nodes", config_parse_integer, FIELD(world.nodes), "1", .least = 1, .most = CONFIG_MAX_RANKS},
    {"world", "node_rank", config_parse_integer, FIELD(world.node_rank), "0", .most = CONFIG_MAX_RANKS - 1},

    {"scheduler", "max_sequences", config_parse_integer, FIELD(engine.max_sequences), .most = 1 << 14},
    {"scheduler", "max_batch_tokens", config_parse_integer, FIELD(engine.max_batch_tokens), .most = 1 << 17},
    {"scheduler", "kv_cache_mb", config_parse_integer, FIELD(engine.kv_cache_mb), .most = 100 * MILLION,
     .nodes = NODES_KEEP_THEIRS},
    {"scheduler", "prefix_cache", config_parse_boolean, FIELD(engine.prefix_cache), "true"},
    {"scheduler", "speculation", config_parse_choice, FIELD(engine.speculation), "auto",
     .choices = CHOICES("off", "ngram", "drafter", "auto")},

    {"lora", "directory", config_parse_path, FIELD(lora.directory)},
    {"lora", "max_rank", config_parse_integer, FIELD(engine.max_adapter_rank), "64", .least = 1,
     .most = ADAPTER_MAX_RANK},
    {"lora", "max_added_tokens", config_parse_integer, FIELD(engine.max_added_tokens), .most = 1 << 18},
    {"lora", "memory_mb", config_parse_integer, FIELD(engine.adapter_mb), .most = 1 << 18},
    {"lora", "host_memory_mb", config_parse_integer, FIELD(lora.host_memory_mb), .most = 100 * MILLION},
    {ADAPTER_SECTION, "path", .parse = config_parse_model, .reloads = true}, /* its field is in a config_adapter */

    {"log", "level", config_parse_choice, FIELD(log.level), "info",
     .choices = CHOICES("debug", "info", "warning", "error"), .reloads = true},
    {"log", "file_level", config_parse_choice, FIELD(log.file_level), "info",
     .choices = CHOICES("debug", "info", "warning", "error"), .reloads = true},
    {"log", "directory", config_parse_path, FIELD(log.directory), .reloads = true},
    {"log", "format", config_parse_choice, FIELD(log.format), "text", .choices = CHOICES("text", "json"),
     .reloads = true},
};

const size_t config_key_count = COUNT_OF(config_keys);

int config_fold(char letter) {
    return letter == '-' ? '_' : tolower((unsigned char)letter);
}

/* Levenshtein's, over the start of a name that is too long to be near anything. */
static size_t edit_distance(str name, const char *candidate) {
    size_t length = MIN_OF(name.len, CONFIG_QUOTED_BYTES);
    size_t row[CONFIG_QUOTED_BYTES + 1];
    for (size_t at = 0; at <= length; at++) {
        row[at] = at;
    }
    for (const char *letter = candidate; *letter; letter++) {
        size_t diagonal = row[0]++;
        for (size_t at = 1; at <= length; at++) {
            size_t replaced = diagonal + (config_fold(name.ptr[at - 1]) != config_fold(*letter));
            diagonal = row[at];
            row[at] = MIN_OF(replaced, MIN_OF(row[at], row[at - 1]) + 1);
        }
    }
    return row[length];
}

const char *config_nearest(str name, const char *const *candidates) {
    const char *nearest = candidates[0];
    for (const char *const *candidate = candidates; *candidate; candidate++) {
        if (edit_distance(name, *candidate) < edit_distance(name, nearest)) {
            nearest = *candidate;
        }
    }
    return nearest;
}

str config_adapter_name(str section) {
    size_t prefix = strlen(ADAPTER_PREFIX);
    bool is_adapter = section.len > prefix && edit_distance(str_slice(section, 0, prefix), ADAPTER_PREFIX) == 0;
    return is_adapter ? config_unquote(str_slice(section, prefix, section.len)) : STR("");
}

static bool is_in_section(const config_key *key, str section) {
    if (key->section == ADAPTER_SECTION) {
        return config_adapter_name(section).len > 0;
    }
    return edit_distance(section, key->section) == 0;
}

status config_check_section(str section) {
    const char *sections[COUNT_OF(config_keys) + 1] = {0};
    for (size_t index = 0; index < COUNT_OF(config_keys); index++) {
        if (is_in_section(&config_keys[index], section)) {
            return STATUS_OK;
        }
        sections[index] = config_keys[index].section;
    }
    /* The name after it would count as so many typing errors. */
    bool like_adapter = edit_distance(str_excerpt(section, strlen(ADAPTER_PREFIX)), ADAPTER_PREFIX) <= 2;
    return status_fail(STATUS_INVALID, "unknown section [%.*s]; the nearest is [%s]",
                       STR_ARG(str_excerpt(section, CONFIG_QUOTED_BYTES)),
                       like_adapter ? ADAPTER_SECTION : config_nearest(section, sections));
}

/* Being in another section counts for a little more than one typing error. */
static size_t key_distance(const config_key *key, str section, str name) {
    return 2 * edit_distance(name, key->name) + (is_in_section(key, section) ? 0 : 3);
}

/* Something is always nearest, but a key that shares only a few letters would send the operator astray. */
static bool is_like(const config_key *key, str name) {
    size_t length = strlen(key->name), edits = edit_distance(name, key->name);
    bool one_holds_the_other = edits == MAX_OF(length, name.len) - MIN_OF(length, name.len);
    return one_holds_the_other || edits <= MAX_OF(2, length / 3);
}

static status refuse_key(const config_key *nearest, str section, str name) {
    str quoted = str_excerpt(name, CONFIG_QUOTED_BYTES);
    char *advice = config_advise_on_vllm_option(name, false);
    if (!advice) {
        TRY(section.len > 0 ? config_check_section(section) : STATUS_OK);
        advice = is_like(nearest, name)
                     ? str_format("the nearest %sis %s.%s", section.len ? "" : "key ", nearest->section, nearest->name)
                     : str_copy(STR("docs/configuration.md lists the keys"));
    }
    status error = section.len == 0
                       ? status_fail(STATUS_INVALID, "\"%.*s\" has no section; %s", STR_ARG(quoted), advice)
                       : status_fail(STATUS_INVALID, "unknown key \"%.*s\" in [%.*s]; %s", STR_ARG(quoted),
                                     STR_ARG(str_excerpt(section, CONFIG_QUOTED_BYTES)), advice);
    free(advice);
    return error;
}

status config_find_key(const config_key **out, str section, str name) {
    const config_key *nearest = config_keys;
    for (const config_key *key = config_keys; key < config_keys + COUNT_OF(config_keys); key++) {
        if (key_distance(key, section, name) < key_distance(nearest, section, name)) {
            nearest = key;
        }
    }
    if (key_distance(nearest, section, name) > 0) {
        return refuse_key(nearest, section, name);
    }
    *out = nearest;
    return STATUS_OK;
}
