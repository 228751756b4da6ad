#include "daemon/cluster/adapters/registry.h"

#include <malloc.h>
#include <string.h>

_Static_assert((int)PACKED_HASH_BYTES == (int)CONTENT_HASH_BYTES, "generations name an adapter by its packed hash");

enum { TRIM_AFTER_BYTES = 8 << 20 }; /* a trim locks each heap in turn, the loop's too */

/* Versions. */

content_hash adapter_version_hash(const adapter_version *self) {
    content_hash hash;
    memcpy(hash.bytes, self->content.packed.hash, sizeof hash.bytes);
    return hash;
}

adapter_version *registry_hold_version(registry *self, const content_hash *hash) {
    adapter_version *found = map_get(&self->by_hash, MAP_KEY(*hash));
    if (found) {
        found->holders++;
    }
    return found;
}

/* Small adapters lie in the heap of the thread that read them, and their successors in another's. Without a trim, each
 * heap would stay as large as it ever was. */
static void free_bytes(uv_work_t *freeing) {
    adapter_version *self = freeing->data;
    free(self->content.packed.bytes);
    registry *owner = self->owner;
    owner->untrimmed_bytes += self->content.packed.size;
    if (--owner->versions_to_free == 0 && owner->untrimmed_bytes >= TRIM_AFTER_BYTES) {
        owner->untrimmed_bytes = 0;
        malloc_trim(0);
    }
}

static void on_bytes_freed(uv_work_t *freeing, int cancelled) {
    (void)cancelled;
    free(freeing->data);
}

/* Unmapping a large adapter takes milliseconds, which streams would feel. */
static void discard(adapter_version *self) {
    self->freeing.data = self;
    if (self->owner->loop) {
        self->owner->versions_to_free++;
        uv_queue_work(self->owner->loop, &self->freeing, free_bytes, on_bytes_freed);
    } else {
        free(self->content.packed.bytes);
        free(self);
    }
}

void adapter_version_release(adapter_version *self) {
    if (--self->holders == 0) {
        map_remove(&self->owner->by_hash, MAP_KEY(self->content.packed.hash));
        self->owner->host_bytes -= self->content.packed.size;
        discard(self);
    }
}

static adapter_version *hold_content(registry *self, adapter_content *content) {
    adapter_version *fresh = mem_alloc(1, sizeof *fresh);
    *fresh = (adapter_version){.owner = self, .content = *content, .holders = 1};
    *content = (adapter_content){0};
    content_hash hash = adapter_version_hash(fresh);
    adapter_version *known = registry_hold_version(self, &hash);
    if (known) {
        discard(fresh);
        return known;
    }
    map_put(&self->by_hash, MAP_KEY(hash), fresh);
    self->host_bytes += fresh->content.packed.size;
    return fresh;
}

/* Names. */

static int64_t first_use_room(const registry *self) {
    return (int64_t)self->pool_units * REGISTRY_FIRST_USE_POOLS;
}

/* What an adapter loaded on first use counts against their room. A tiny one counts as a minimum, which bounds their
 * number. */
static int64_t charge(const adapter *self) {
    const adapter_version *version = self->version;
    int64_t units = version->content.units + (int64_t)(self->settings_bytes / ADAPTER_UNIT_BYTES);
    int64_t least = DIVIDE_UP(first_use_room(version->owner), REGISTRY_MAX_FIRST_USE);
    return self->source == ADAPTER_FROM_FIRST_USE ? MAX_OF(units, least) : 0;
}

size_t adapter_lasting_bytes(const adapter *self) {
    return self && self->source != ADAPTER_FROM_FIRST_USE ? self->version->content.packed.size + self->settings_bytes
                                                          : 0;
}

registry_usage registry_usage_of(const registry *self, uint64_t tenant) {
    const registry_usage *usage = map_get(&self->usages, MAP_KEY(tenant));
    return usage ? *usage : (registry_usage){0};
}

/* Enters the memory that an adapter holds in the books, or with a `sign` of -1 takes it out. */
static void account(const adapter *self, int sign) {
    registry *owner = self->version->owner;
    registry_usage *usage = map_get(&owner->usages, MAP_KEY(self->tenant));
    if (!usage) {
        usage = mem_alloc(1, sizeof *usage);
        map_put(&owner->usages, MAP_KEY(self->tenant), usage);
    }
    size_t bytes = (size_t)sign * adapter_lasting_bytes(self);
    owner->held_charge += sign * charge(self);
    usage->held_charge += sign * charge(self);
    owner->lasting_bytes += bytes;
    usage->lasting_bytes += bytes;
    if (usage->held_charge == 0 && usage->lasting_bytes == 0) {
        free(map_remove(&owner->usages, MAP_KEY(self->tenant)));
    }
}

/* The same for its name, between those two calls. */
static void account_name(const adapter *self, int sign) {
    registry *owner = self->version->owner;
    registry_usage *usage = map_get(&owner->usages, MAP_KEY(self->tenant));
    size_t names = self->source == ADAPTER_FROM_FIRST_USE ? 0 : (size_t)sign;
    owner->listed_charge += sign * charge(self);
    owner->lasting += names;
    usage->lasting += names;
    usage->listed_bytes += (size_t)sign * adapter_lasting_bytes(self);
}

static void drop_rebased(adapter *self) {
    if (self->rebased) {
        adapter_version_release(self->rebased);
        self->rebased = NULL;
    }
}

static void settle_if_unused(adapter *self) {
    registry *owner = self->version->owner;
    if (self->holders > 0) {
        return;
    }
    if (self->source == ADAPTER_FROM_FIRST_USE && owner->room_freed) {
        owner->room_freed(owner->context);
    }
    if (!self->listed) {
        account(self, -1);
        adapter_version_release(self->version);
        drop_rebased(self);
        if (self->binding) {
            LIST_REMOVE(self, bound_link);
            free(self->binding);
        }
        tokenizer_settings_release(self->settings);
        free(self->path);
        free(self->name);
        free(self);
    }
}

adapter *adapter_hold(adapter *self) {
    self->holders++;
    self->last_use = ++self->version->owner->uses;
    return self;
}

void adapter_release(adapter *self) {
    if (self) {
        self->holders--;
        settle_if_unused(self);
    }
}

adapter *registry_find(const registry *self, str name) {
    return map_get(&self->by_name, name);
}

void registry_remove(registry *self, adapter *listed) {
    size_t index = --self->listed.count;
    while (self->listed.items[index] != listed) {
        index--;
    }
    memmove(&self->listed.items[index], &self->listed.items[index + 1],
            (self->listed.count - index) * sizeof *self->listed.items);
    map_remove(&self->by_name, str_of(listed->name));
    account_name(listed, -1);
    listed->listed = false;
    settle_if_unused(listed);
}

adapter *registry_add(registry *self, adapter_origin origin, adapter_content *content) {
    adapter *added = mem_alloc(1, sizeof *added);
    *added = (adapter){
        .name = str_copy(str_of(origin.name)),
        .path = str_copy(str_of(origin.path)),
        .source = origin.source,
        .tenant = origin.tenant,
        .created = origin.created,
        .stamp = content->stamp,
        .settings = content->beside.settings,
        .settings_bytes = content->beside.new_bytes,
        .listed = true,
        .last_use = ++self->uses,
        .binding = content->binding,
    };
    content->binding = NULL;
    if (added->binding) {
        LIST_INSERT_HEAD(&self->bound, added, bound_link);
    }
    memcpy(added->identity, content->identity, sizeof added->identity);
    content->beside =
        (found_settings){0}; /* a version is only the weights, which other names may have with other settings */
    added->version = hold_content(self, content);
    adapter *replaced = registry_find(self, str_of(origin.name));
    if (replaced) {
        registry_remove(self, replaced);
    }
    VEC_PUSH(&self->listed, added);
    map_put(&self->by_name, str_of(origin.name), added);
    account(added, 1);
    account_name(added, 1);
    return added;
}

const adapter_version *adapter_version_for(const adapter *self, const served_model *base) {
    if (!self->binding || self->binding->version == base->number) {
        return self->version;
    }
    return self->rebased_for == base->number ? self->rebased : NULL;
}

void adapter_add_rebased(adapter *self, const served_model *base, adapter_content *content) {
    drop_rebased(self);
    self->rebased = hold_content(self->version->owner, content);
    self->rebased_for = base->number;
}

/* The two may differ in size, since only the token rows that differ from the base's are kept. */
void adapter_settle_on(adapter *self, const served_model *base) {
    if (self->rebased && self->rebased_for == base->number) {
        if (self->listed) {
            account_name(self, -1);
        }
        account(self, -1);
        adapter_version *former = self->version;
        self->version = self->rebased;
        self->rebased = former;
        self->binding->version = base->number;
        account(self, 1);
        if (self->listed) {
            account_name(self, 1);
        }
    }
    drop_rebased(self);
}

static bool goes_before(const adapter *one, const adapter *other) {
    return !one->holders != !other->holders ? !one->holders : one->last_use < other->last_use;
}

static adapter *first_to_drop(const registry *self) {
    adapter *first = NULL;
    VEC_EACH (each, &self->listed) {
        if ((*each)->source == ADAPTER_FROM_FIRST_USE && (!first || goes_before(*each, first))) {
            first = *each;
        }
    }
    return first;
}

/* A key may have as much as it leaves of the spare room, so the key that filled the rest gets none of it. */
static bool has_spare_room(const registry *self, uint64_t tenant) {
    int64_t left = first_use_room(self) + (int64_t)self->pool_units * REGISTRY_SPARE_POOLS - self->held_charge;
    return registry_usage_of(self, tenant).held_charge < left;
}

/* If all are in use, one loses its name all the same. Its later requests then queue behind the read that wants the
 * room, so that steady traffic cannot keep a newcomer out. */
bool registry_make_room(registry *self, uint64_t tenant) {
    while (self->held_charge >= first_use_room(self)) {
        adapter *victim = first_to_drop(self);
        if (!victim || (victim->holders > 0 && self->listed_charge < first_use_room(self))) {
            return has_spare_room(self, tenant);
        }
        registry_remove(self, victim);
    }
    return true;
}

void registry_free(registry *self) {
    self->loop = NULL;
    self->room_freed = NULL;
    while (self->listed.count > 0) {
        registry_remove(self, self->listed.items[self->listed.count - 1]);
    }
    VEC_FREE(&self->listed);
    map_free(&self->by_name);
    map_free(&self->by_hash);
    map_free(&self->usages);
}
