#include <string.h>
#include <sys/stat.h>

#include "daemon/config/keys.h"

static bool same_text(const char *one, const char *other) {
    return one && other ? strcmp(one, other) == 0 : one == other;
}

static bool same_names(const config_names *one, const config_names *other) {
    bool same = one->count == other->count;
    for (size_t index = 0; same && index < one->count; index++) {
        same = same_text(one->items[index], other->items[index]);
    }
    return same;
}

static bool same_address(const config_address *one, const config_address *other) {
    return same_text(one->host, other->host) && one->port == other->port;
}

static bool same_value(const config_key *key, const void *one, const void *other) {
    if (key->parse == config_parse_text || key->parse == config_parse_path || key->parse == config_parse_model) {
        return same_text(*(const char *const *)one, *(const char *const *)other);
    }
    if (key->parse == config_parse_json) {
        return same_text(((const config_json *)one)->text, ((const config_json *)other)->text);
    }
    if (key->parse == config_parse_names) {
        return same_names(one, other);
    }
    return key->parse == config_parse_address ? same_address(one, other) : memcmp(one, other, key->size) == 0;
}

static status check_changes(const config *next, const config *running) {
    strbuf changed = {0};
    for (const config_key *key = config_keys; key != config_keys + config_key_count; key++) {
        if (!key->reloads && !same_value(key, (const char *)next + key->offset, (const char *)running + key->offset)) {
            strbuf_printf(&changed, "%s%s.%s", changed.len ? ", " : "", key->section, key->name);
        }
    }
    status error = changed.len ? status_fail(STATUS_INVALID, "a restart is needed to change %s", changed.ptr) : NULL;
    strbuf_free(&changed);
    if (!error && next->adapters.count > 0 && !running->engine.has_adapters) {
        error = status_fail(STATUS_INVALID,
                            "a restart is needed to add [adapter.%s]: the ranks keep a pool for adapters only if they "
                            "start with one, or with lora.directory",
                            next->adapters.items[0].name);
    }
    return error;
}

/* Clients go on asking for the model by the name that they know, whatever weights stand behind it. */
static status keep_default_name(config *next, const config *running) {
    next->model.names.items[0] = config_keep(&next->pool, str_of(running->model.names.items[0]));
    next->model.public_name = config_keep(&next->pool, str_of(running->model.public_name));
    VEC_EACH (adapter, &next->adapters) {
        if (config_is_model_name(next, adapter->name)) {
            return status_fail(STATUS_INVALID, "adapter \"%s\" has a name of the model itself; rename the adapter",
                               adapter->name);
        }
    }
    return STATUS_OK;
}

status config_reload(config *out, const config_sources *sources, const config *running) {
    struct stat file;
    if (sources->file && stat(sources->file, &file) == 0 && S_ISFIFO(file.st_mode)) {
        return status_fail(STATUS_INVALID, "%s is a pipe, and cannot be read again", sources->file);
    }
    TRY(config_load(out, sources));
    /* A relative folder that has been deleted since now reads as a hub id, though nobody has changed the key. */
    if (same_text(out->model.as_folder, running->model.as_folder)) {
        out->model.path = config_keep(&out->pool, str_of(running->model.path));
    }
    if (out->model.drafter && same_text(out->model.drafter_as_folder, running->model.drafter_as_folder)) {
        out->model.drafter = config_keep(&out->pool, str_of(running->model.drafter));
    }
    bool keeps_name = out->model.is_named_by_path && running->model.is_named_by_path;
    status error = keeps_name ? keep_default_name(out, running) : STATUS_OK;
    error = error ? error : check_changes(out, running);
    if (error) {
        config_free(out);
    }
    return error;
}
