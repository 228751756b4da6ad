#include "daemon/config/config.h"

#include <arpa/inet.h>
#include <assert.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "daemon/config/file.h"
#include "daemon/config/keys.h"
#include "lib/api/limits.h"
#include "lib/base/file.h"
#include "lib/base/map.h"

/* Where a key got its present value. */
typedef struct {
    const char *source; /* a file's path or an option; NULL for the default */
    int line;           /* in that file, or 0 */
    const char *text;
} origin;

typedef struct {
    config_adapter adapter;
    origin named, path; /* the first is where its name first appeared */
} adapter_section;

typedef struct {
    config *settings;
    origin *origins; /* in the order of config_keys */
    VEC(adapter_section *) adapters;
    map adapters_by_name;
    const char *file;
    const char *file_folder; /* NULL if it is the working directory */
} loader;

/* Where one value goes. */
typedef struct {
    const config_key *key;
    const char *section;
    void *field;
    size_t size;
    origin *origin;
} slot;

static slot slot_of(const loader *self, const config_key *key) {
    return (slot){key, key->section, (char *)self->settings + key->offset, key->size,
                  &self->origins[key - config_keys]};
}

static status find_adapter(adapter_section **out, loader *self, str name, origin from) {
    *out = map_get(&self->adapters_by_name, name);
    if (*out) {
        return STATUS_OK;
    }
    if (name.len > API_MAX_ADAPTER_NAME_BYTES || str_valid_utf8(name) != name.len) {
        return status_fail(STATUS_INVALID, "an adapter's name must be UTF-8 text of at most %d bytes",
                           API_MAX_ADAPTER_NAME_BYTES);
    }
    adapter_section *added = *out = arena_alloc(&self->settings->pool, 1, sizeof *added);
    added->named = from;
    VEC_PUSH(&self->adapters, added);
    map_put(&self->adapters_by_name, name, added);
    return status_context(
        config_parse_text(&added->adapter.name, &(config_value){.text = name, .pool = &self->settings->pool}),
        "the adapter's name");
}

static status find_slot(slot *out, loader *self, str section, str name, origin from) {
    const config_key *key;
    TRY(config_find_key(&key, section, name));
    *out = slot_of(self, key);
    str adapter_name = config_adapter_name(section);
    if (adapter_name.len > 0) {
        adapter_section *found;
        TRY(find_adapter(&found, self, adapter_name, from));
        *out = (slot){key, arena_format(&self->settings->pool, "adapter.%s", found->adapter.name), &found->adapter.path,
                      sizeof found->adapter.path, &found->path};
    }
    return STATUS_OK;
}

/* Empty text restores the default. */
static status assign(loader *self, slot to, str text, origin from) {
    const config_key *key = to.key;
    if (str_valid_utf8(text) != text.len) {
        return status_fail(STATUS_INVALID, "the value of %s.%s is not UTF-8 text", to.section, key->name);
    }
    config_value value = {key, text, from.line ? self->file_folder : NULL, &self->settings->pool};
    memset(to.field, 0, to.size);
    from.text = config_keep(value.pool, text);
    *to.origin = from;
    if (text.len == 0) {
        if (!key->fallback) {
            return STATUS_OK;
        }
        value.text = str_of(key->fallback);
    }
    return status_context(key->parse(to.field, &value), "%s.%s = %.*s", to.section, key->name,
                          STR_ARG(str_excerpt(text, CONFIG_QUOTED_BYTES)));
}

static status assign_entry(void *context, const config_entry *entry) {
    loader *self = context;
    origin here = {.source = self->file, .line = entry->line};
    if (!entry->name.ptr) {
        adapter_section *opened;
        str name = config_adapter_name(entry->section);
        return name.len > 0 ? find_adapter(&opened, self, name, here) : STATUS_OK;
    }
    slot to;
    TRY(find_slot(&to, self, entry->section, entry->name, here));
    str text = config_unquote(entry->value);
    if (to.origin->line && !str_is(text, to.origin->text)) {
        return status_fail(STATUS_INVALID, "%s.%s already has another value, on line %d; keep one of them", to.section,
                           to.key->name, to.origin->line);
    }
    return assign(self, to, text, here);
}

static status read_file(loader *self, const char *path) {
    const char *slash = strrchr(path, '/');
    self->file = self->settings->file = config_keep(&self->settings->pool, str_of(path));
    self->file_folder = slash ? config_keep(&self->settings->pool, (str){path, (size_t)(slash - path)}) : NULL;
    return config_file_read(path, assign_entry, self);
}

static status assign_setting(loader *self, const char *setting) {
    const char *equals = strchr(setting, '=');
    if (!equals) {
        return status_fail(STATUS_INVALID, "expected SECTION.KEY=VALUE, not \"%.*s\"",
                           STR_ARG(str_excerpt(str_of(setting), CONFIG_QUOTED_BYTES)));
    }
    str name = str_trim((str){setting, (size_t)(equals - setting)});
    const char *dot = memrchr(name.ptr, '.', name.len);
    str section = str_slice(name, 0, dot ? (size_t)(dot - name.ptr) : 0);
    origin option = {.source = "--set"};
    slot to;
    TRY(find_slot(&to, self, section, str_slice(name, dot ? section.len + 1 : 0, name.len), option));
    return assign(self, to, config_unquote(str_of(equals + 1)), option);
}

#define KEY_OF(member) key_at(offsetof(config, member))

static const config_key *key_at(size_t offset) {
    const config_key *key = config_keys;
    while (key->size == 0 || key->offset != offset) {
        key++;
        assert(key < config_keys + config_key_count);
    }
    return key;
}

static status assign_all(loader *self, const config_sources *sources) {
    for (size_t index = 0; index < config_key_count; index++) {
        TRY(assign(self, slot_of(self, &config_keys[index]), STR(""), (origin){0}));
    }
    if (sources->file) {
        TRY(read_file(self, sources->file));
    }
    if (sources->model) {
        origin option = {.source = "--model"};
        slot to = slot_of(self, KEY_OF(model.path));
        TRY(status_context(assign(self, to, config_unquote(str_of(sources->model)), option), "--model"));
    }
    for (size_t index = 0; index < sources->setting_count; index++) {
        TRY(status_context(assign_setting(self, sources->settings[index]), "--set"));
    }
    return STATUS_OK;
}

static status locate(const origin *from, status cause) {
    return from->line ? status_context(cause, "%s:%d", from->source, from->line)
                      : status_context(cause, "%s", from->source);
}

/* Puts in front of `cause` where a key that the operator set was set, and to what. */
static status blame(const loader *self, const config_key *key, status cause) {
    const origin *from = &self->origins[key - config_keys];
    return locate(from, status_context(cause, "%s.%s = %s", key->section, key->name, from->text));
}

bool config_is_loopback(const char *host) {
    struct in_addr version4;
    struct in6_addr version6;
    if (inet_pton(AF_INET, host, &version4) == 1) {
        return ntohl(version4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    }
    if (inet_pton(AF_INET6, host, &version6) == 1) {
        return memcmp(&version6, &in6addr_loopback, sizeof version6) == 0;
    }
    return strcasecmp(host, "localhost") == 0;
}

/* `from` is where a folder or hub id was set. */
static status read_as_folder(const char **out, const loader *self, const origin *from) {
    arena *pool = &self->settings->pool;
    TRY(config_parse_path(out, &(config_value){NULL, str_of(from->text), from->line ? self->file_folder : NULL, pool}));
    *out = **out == '/' ? *out : arena_format(pool, "./%s", *out);
    return STATUS_OK;
}

/* The model's name for callers who may see no paths. A hub id, or a folder's bare name, tells nothing about this
 * machine, so it stays as it is. */
static const char *name_without_path(config *settings, const char *written) {
    str name = file_name_of(str_of(written));
    bool is_hub_id = isalnum((unsigned char)*written) && access(settings->model.path, F_OK) != 0;
    return is_hub_id || name.ptr == written ? written : arena_format(&settings->pool, "local/%.*s", STR_ARG(name));
}

static status settle_model(loader *self) {
    config *settings = self->settings;
    if (!settings->model.path) {
        return status_fail(STATUS_INVALID, "model.path is not set; give a folder or a hub id with --model, or as "
                                           "path under [model] in a file given with -c");
    }
    if (settings->model.names.count == 0) {
        const char **name = arena_alloc(&settings->pool, 1, sizeof *name);
        *name = self->origins[KEY_OF(model.path) - config_keys].text;
        settings->model.names = (config_names){name, 1};
        settings->model.is_named_by_path = true;
        settings->model.public_name = name_without_path(settings, *name);
    } else {
        settings->model.public_name = settings->model.names.items[0];
    }
    if (settings->model.drafter) {
        TRY(read_as_folder(&settings->model.drafter_as_folder, self,
                           &self->origins[KEY_OF(model.drafter) - config_keys]));
    }
    return read_as_folder(&settings->model.as_folder, self, &self->origins[KEY_OF(model.path) - config_keys]);
}

static status settle_server(const loader *self) {
    const config *settings = self->settings;
    if (!settings->server.tls_cert != !settings->server.tls_key) {
        return blame(self, settings->server.tls_cert ? KEY_OF(server.tls_cert) : KEY_OF(server.tls_key),
                     status_fail(STATUS_INVALID, "TLS needs both server.tls_cert and server.tls_key"));
    }
    const config_names *origins = &settings->server.allowed_origins;
    for (size_t index = 0; !settings->server.api_key_file && index < origins->count; index++) {
        if (str_is(STR("*"), origins->items[index])) {
            return blame(self, KEY_OF(server.allowed_origins),
                         status_fail(STATUS_INVALID, "* would let every web site use the model; list your pages' "
                                                     "origins, or set server.api_key_file"));
        }
    }
    if (settings->server.api_key_file || settings->server.allow_anonymous ||
        config_is_loopback(settings->server.listen.host)) {
        return STATUS_OK;
    }
    return blame(self, KEY_OF(server.listen),
                 status_fail(STATUS_INVALID, "that is not a loopback address, so anyone who reaches it could use the "
                                             "model; set server.api_key_file, or set server.allow_anonymous = true if "
                                             "that is meant"));
}

static status settle_nodes(const loader *self) {
    const config *settings = self->settings;
    if (settings->world.node_rank >= settings->world.nodes) {
        return blame(self, KEY_OF(world.node_rank),
                     status_fail(STATUS_INVALID, "nodes count from 0, and world.nodes is %d", settings->world.nodes));
    }
    if (settings->world.nodes == 1) {
        return STATUS_OK;
    }
    if (!settings->world.secret_file) {
        return blame(self, KEY_OF(world.nodes),
                     status_fail(STATUS_INVALID, "several nodes need world.secret_file, with the same text on each, "
                                                 "such as the output of `openssl rand -hex 32`"));
    }
    const config_address *meeting = &settings->world.rendezvous;
    bool is_wildcard = meeting->host[strspn(meeting->host, "0.:")] == '\0';
    if (meeting->port == 0 || is_wildcard) {
        return blame(self, KEY_OF(world.nodes),
                     status_fail(STATUS_INVALID, "several nodes need world.rendezvous: one address of node 0 that the "
                                                 "others reach, and a fixed port, such as 10.0.0.1:29500"));
    }
    return STATUS_OK;
}

static status settle_devices(loader *self) {
    config *settings = self->settings;
    int32_t devices = settings->world.devices.count, stages = settings->engine.pipeline_parallel;
    int32_t ranks = devices * settings->world.nodes, given = settings->world.tensor_parallel;
    int32_t all_stages = stages * settings->world.replicas;
    if (devices == 0) {
        return STATUS_OK;
    }
    if (settings->world.backend == CONFIG_BACKEND_CPU) {
        return blame(self, KEY_OF(world.devices),
                     status_fail(STATUS_INVALID, "it names GPUs, but world.backend is cpu; leave it empty, and set the "
                                                 "number of ranks with world.tensor_parallel"));
    }
    if (given ? given * all_stages == ranks : ranks % all_stages == 0) {
        settings->world.tensor_parallel = ranks / all_stages;
        return STATUS_OK;
    }
    const char *shape = given        ? arena_format(&settings->pool, "world.tensor_parallel is %d", given)
                        : stages > 1 ? "stages are of equal size"
                                     : "replicas are of equal size";
    if (settings->world.replicas > 1) {
        shape = arena_format(&settings->pool, "%s, with world.replicas = %d", shape, settings->world.replicas);
    }
    if (stages > 1 || settings->world.nodes > 1) {
        shape = arena_format(&settings->pool, "%s, with world.pipeline_parallel = %d and world.nodes = %d", shape,
                             stages, settings->world.nodes);
    }
    return blame(self, KEY_OF(world.devices),
                 status_fail(STATUS_INVALID, "it needs one GPU for each rank%s, and %s; name a GPU twice to share it",
                             settings->world.nodes > 1 ? " of one node" : "", shape));
}

static status settle_world(loader *self) {
    TRY(settle_nodes(self));
    TRY(settle_devices(self));
    const config *settings = self->settings;
    return settings->world.tensor_parallel ? config_check_shape(settings, settings->world.tensor_parallel) : STATUS_OK;
}

/* A folder that has been deleted must not become a stranger's repository. No adapter on the hub lacks an owner, and
 * trained/support is a folder if `trained` is here. */
static bool is_missing_folder(const config_adapter *adapter, arena *pool) {
    if (strchr(adapter->path, '@') || access(adapter->as_folder, F_OK) == 0) {
        return false;
    }
    const char *last_slash = strrchr(adapter->as_folder, '/');
    const char *parent = config_keep(pool, (str){adapter->as_folder, (size_t)(last_slash + 1 - adapter->as_folder)});
    return isalnum((unsigned char)*adapter->path) && access(parent, F_OK) == 0;
}

/* An empty path leaves the adapter out, as an empty value undoes any other key. */
static status settle_adapter(const loader *self, adapter_section *section) {
    config *settings = self->settings;
    config_adapter *adapter = &section->adapter;
    if (!section->path.source) {
        return status_fail(STATUS_INVALID, "[adapter.%s] needs a path", adapter->name);
    }
    if (!adapter->path) {
        return STATUS_OK;
    }
    if (config_is_model_name(settings, adapter->name)) {
        return status_fail(STATUS_INVALID, "adapter \"%s\" has a name of the model itself; rename one of them",
                           adapter->name);
    }
    TRY(read_as_folder(&adapter->as_folder, self, &section->path));
    adapter->path = is_missing_folder(adapter, &settings->pool) ? adapter->as_folder : adapter->path;
    const char *written = section->path.text, *slash = strchr(written, '/');
    adapter->is_spelt_as_id = isalnum((unsigned char)*written) && slash && slash[1] && !strchr(slash + 1, '/');
    VEC_PUSH(&settings->adapters, *adapter);
    return STATUS_OK;
}

static status settle_adapters(const loader *self) {
    VEC_EACH (section, &self->adapters) {
        TRY(locate(&(*section)->named, settle_adapter(self, *section)));
    }
    config *settings = self->settings;
    settings->engine.has_adapters = settings->lora.directory || settings->adapters.count > 0;
    return STATUS_OK;
}

static status load(loader *self, const config_sources *sources) {
    TRY(assign_all(self, sources));
    TRY(sources->needs_no_model ? STATUS_OK : settle_model(self));
    TRY(settle_server(self));
    TRY(settle_adapters(self));
    return settle_world(self);
}

status config_load(config *out, const config_sources *sources) {
    *out = (config){0};
    loader self = {.settings = out, .origins = mem_alloc(config_key_count, sizeof *self.origins)};
    status error = load(&self, sources);
    map_free(&self.adapters_by_name);
    VEC_FREE(&self.adapters);
    free(self.origins);
    if (error) {
        config_free(out);
    }
    return error;
}

void config_free(config *self) {
    VEC_FREE(&self->adapters);
    arena_free(&self->pool);
    *self = (config){0};
}

/* A replica lies within one node or takes whole nodes, so that a lost node takes no part of another's replica. */
static status check_replicas(const config *self, int32_t ranks_each) {
    int32_t replicas = self->world.replicas, nodes = self->world.nodes;
    if (replicas * ranks_each > CONFIG_MAX_RANKS) {
        return status_fail(STATUS_INVALID, "%d world.replicas of them are %d, but a daemon has at most %d", replicas,
                           replicas * ranks_each, CONFIG_MAX_RANKS);
    }
    if (replicas % nodes == 0 || (nodes % replicas == 0 && ranks_each % (nodes / replicas) == 0)) {
        return STATUS_OK;
    }
    return status_fail(STATUS_INVALID,
                       "%d world.replicas of them do not fit world.nodes = %d. Give each node the same number of whole "
                       "replicas, or divide each replica's ranks evenly among nodes of its own",
                       replicas, nodes);
}

status config_check_shape(const config *self, int32_t tensor_parallel) {
    int32_t runs = self->engine.expert_parallel;
    if (runs && tensor_parallel % runs != 0) {
        return status_fail(STATUS_INVALID,
                           "world.expert_parallel is %d, but must divide world.tensor_parallel, which is %d", runs,
                           tensor_parallel);
    }
    int32_t stages = self->engine.pipeline_parallel, ranks = tensor_parallel * stages;
    status error = STATUS_OK;
    if (ranks > CONFIG_MAX_RANKS) {
        error = status_fail(STATUS_INVALID, "a world has at most %d", CONFIG_MAX_RANKS);
    } else if (self->world.replicas > 1) {
        error = check_replicas(self, ranks);
    } else if (ranks % self->world.nodes) {
        error = status_fail(STATUS_INVALID, "they do not divide evenly among world.nodes = %d", self->world.nodes);
    }
    return status_context(error, "world.tensor_parallel = %d and world.pipeline_parallel = %d make %d rank%s",
                          tensor_parallel, stages, ranks, ranks == 1 ? "" : "s");
}

bool config_is_model_name(const config *self, const char *name) {
    bool found = self->model.public_name && strcmp(name, self->model.public_name) == 0;
    for (size_t index = 0; index < self->model.names.count; index++) {
        found |= strcmp(name, self->model.names.items[index]) == 0;
    }
    return found;
}
