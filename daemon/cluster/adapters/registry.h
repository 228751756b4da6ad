/* The adapters that the front knows by name, and their bytes, of which it has the only copy outside the ranks' pools.
 * A name can be replaced or removed at any time, and whoever holds its adapter goes on with that one. Only the loop's
 * thread may touch any of it. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "daemon/cluster/adapters/reader.h"
#include "lib/base/map.h"

enum {
    REGISTRY_MAX_LASTING = 16384, /* lasting adapters come from the config or the API, and are never evicted */
    /* Those loaded on first use are kept up to this many pools' worth, and this number. */
    REGISTRY_FIRST_USE_POOLS = 2,
    REGISTRY_MAX_FIRST_USE = 4096,
    /* While requests hold all of those, this many more are open to keys that have brought few of them in. */
    REGISTRY_SPARE_POOLS = 1,
};

typedef struct registry registry;

typedef enum { ADAPTER_FROM_CONFIG, ADAPTER_FROM_API, ADAPTER_FROM_FIRST_USE } adapter_source;

/* One set of bytes, under however many names. */
typedef struct {
    registry *owner;
    adapter_content content;
    size_t holders;
    uv_work_t freeing;
} adapter_version;

typedef struct {
    const char *name, *path;
    adapter_source source;
    uint64_t tenant; /* whose order or request brought it in */
    int64_t created; /* Unix time */
} adapter_origin;

/* What one key has brought in. A field that the registry has too is this key's part of that. */
typedef struct {
    size_t lasting, lasting_bytes;
    size_t listed_bytes; /* the part of `lasting_bytes` that still has its name */
    int64_t held_charge;
} registry_usage;

/* What a name stands for, or did when it was taken hold of. */
typedef struct adapter {
    char *name, *path;
    adapter_source source;
    uint64_t tenant;
    int64_t created;
    peft_stamp stamp; /* of the files that it was read from */
    uint8_t identity[PACKED_HASH_BYTES];
    adapter_version *version;
    tokenizer_settings *settings; /* NULL for the base's */
    size_t settings_bytes;        /* it is charged for those if it was the one that brought them in */
    size_t holders;
    bool listed;
    uint64_t last_use;
    /* NULL unless `version` suits only one version of the base's weights. During an update such an adapter has a
     * second, for the other weights. */
    base_binding *binding;
    adapter_version *rebased;
    uint64_t rebased_for; /* the served_model's number */
    uint64_t failed_for;  /* likewise of the last one that it could not be read for, or 0 */
    LIST_ENTRY(adapter) bound_link;
} adapter;

/* The owner zeroes it and sets the first four fields. Others only read it. */
struct registry {
    uv_loop_t *loop;
    int32_t pool_units;
    /* Called, from within any call here, when registry_make_room may succeed again. */
    void (*room_freed)(void *context);
    void *context;

    VEC(adapter *) listed;      /* in the order of their loading */
    LIST_HEAD(, adapter) bound; /* all that have a binding, listed or not */
    map by_name, by_hash;
    size_t host_bytes;
    size_t lasting, lasting_bytes; /* the bytes count until the last holder has gone */
    uint64_t uses;
    int64_t held_charge, listed_charge; /* of those loaded on first use, in units */
    map usages;                         /* by tenant, for those that have anything */
    /* Shared with the worker threads that free versions. */
    atomic_size_t versions_to_free, untrimmed_bytes;
};

/* Once the loop has run out, and nothing is held. */
void registry_free(registry *self);

/* NULL if there is none. It is valid until the registry changes, unless it is held. */
adapter *registry_find(const registry *self, str name);
/* Takes over the content's bytes and settings, copies the texts, and replaces any adapter of that name. */
adapter *registry_add(registry *self, adapter_origin origin, adapter_content *content);
void registry_remove(registry *self, adapter *listed);
/* Drops the adapters loaded on first use that were used longest ago, to let one more in for `tenant`. False if requests
 * still hold too many of them. */
bool registry_make_room(registry *self, uint64_t tenant);
registry_usage registry_usage_of(const registry *self, uint64_t tenant);

/* What it adds to `lasting_bytes`. NULL adds nothing. */
size_t adapter_lasting_bytes(const adapter *self);
/* Holding counts as a use. Releasing NULL does nothing. */
adapter *adapter_hold(adapter *self);
void adapter_release(adapter *self);

/* Its bytes for ranks that have `base`. NULL if it has none that suit those weights. */
const adapter_version *adapter_version_for(const adapter *self, const served_model *base);
/* Takes over the bytes that adapter_read_again has read for `base`, as its second version. */
void adapter_add_rebased(adapter *self, const served_model *base, adapter_content *content);
/* Drops its second version, or its first if the second is the one for `base`. */
void adapter_settle_on(adapter *self, const served_model *base);

/* NULL if no name or request has those bytes any more. */
adapter_version *registry_hold_version(registry *self, const content_hash *hash);
void adapter_version_release(adapter_version *self);
content_hash adapter_version_hash(const adapter_version *self);
