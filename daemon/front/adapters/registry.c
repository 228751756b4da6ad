#include "daemon/front/adapters/registry.h"

#include <string.h>
#include <time.h>

_Static_assert((int)PACKED_HASH_BYTES == (int)CONTENT_HASH_BYTES, "generations name an adapter by its packed hash");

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

static void free_bytes(uv_work_t *freeing) {
    adapter_version *self = freeing->data;
    free(self->content.packed.bytes);
}

static void on_bytes_freed(uv_work_t *freeing, int cancelled) {
    (void)cancelled;
    free(freeing->data);
}

/* Unmapping a large adapter takes milliseconds, which streams would feel. */
static void discard(adapter_version *self) {
    self->freeing.data = self;
    if (self->owner->loop) {
        uv_queue_work(self->owner->loop, &self->freeing, free_bytes, on_bytes_freed);
    } else {
        free_bytes(&self->freeing);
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

/* The least charge is what bounds their number. */
static int64_t charge(const adapter *self) {
    const adapter_version *version = self->version;
    int64_t least = DIVIDE_UP(first_use_room(version->owner), REGISTRY_MAX_FIRST_USE);
    return self->source == ADAPTER_FROM_FIRST_USE ? MAX_OF(version->content.units, least) : 0;
}

size_t adapter_lasting_bytes(const adapter *self) {
    return self && self->source != ADAPTER_FROM_FIRST_USE ? self->version->content.packed.size : 0;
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
        owner->held_charge -= charge(self);
        owner->lasting_bytes -= adapter_lasting_bytes(self);
        adapter_version_release(self->version);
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
    self->listed_charge -= charge(listed);
    self->lasting -= listed->source != ADAPTER_FROM_FIRST_USE;
    listed->listed = false;
    settle_if_unused(listed);
}

adapter *registry_add(registry *self, const char *name, const char *path, adapter_source source,
                      adapter_content *content) {
    adapter *added = mem_alloc(1, sizeof *added);
    *added = (adapter){
        .name = str_copy(str_of(name)),
        .path = str_copy(str_of(path)),
        .source = source,
        .created = time(NULL),
        .version = hold_content(self, content),
        .listed = true,
        .last_use = ++self->uses,
    };
    adapter *replaced = registry_find(self, str_of(name));
    if (replaced) {
        registry_remove(self, replaced);
    }
    VEC_PUSH(&self->listed, added);
    map_put(&self->by_name, str_of(name), added);
    self->held_charge += charge(added);
    self->listed_charge += charge(added);
    self->lasting_bytes += adapter_lasting_bytes(added);
    self->lasting += source != ADAPTER_FROM_FIRST_USE;
    return added;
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

/* If all are in use, one loses its name all the same. Its later requests then queue behind the read that wants the
 * room, so that steady traffic cannot keep a newcomer out. */
bool registry_make_room(registry *self) {
    while (self->held_charge >= first_use_room(self)) {
        adapter *victim = first_to_drop(self);
        if (!victim || (victim->holders > 0 && self->listed_charge < first_use_room(self))) {
            return false;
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
}
