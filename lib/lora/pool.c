#include "lib/lora/pool.h"

#include <string.h>

#include "lib/base/mem.h"

void resident_pool_init(resident_pool *self, const backend_interface *interface, backend *device, void *memory,
                        int32_t units, int32_t max_rank) {
    *self = (resident_pool){interface, device, memory, units, max_rank, .lock = PTHREAD_MUTEX_INITIALIZER};
}

void resident_pool_free(resident_pool *self) {
    VEC_FREE(&self->residents);
}

/* The first adapter that ends after `unit`, or their count. */
static size_t search(const resident_pool *self, int32_t unit) {
    size_t low = 0, high = self->residents.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        const range *resident = &self->residents.items[middle].units;
        if (resident->first + resident->count > unit) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

resident_adapter resident_pool_find(resident_pool *self, int32_t unit) {
    pthread_mutex_lock(&self->lock);
    size_t at = search(self, unit);
    bool holds = at < self->residents.count && self->residents.items[at].units.first == unit;
    resident_adapter found = holds ? self->residents.items[at] : (resident_adapter){0};
    pthread_mutex_unlock(&self->lock);
    return found;
}

/* Forgets the adapters that `adapter` overlaps, and with `is_whole` remembers it in their place. */
static void replace(resident_pool *self, resident_adapter adapter, bool is_whole) {
    range units = adapter.units;
    pthread_mutex_lock(&self->lock);
    VEC_RESERVE(&self->residents, 1);
    resident_adapter *residents = self->residents.items;
    size_t first = search(self, units.first), end = first;
    while (end < self->residents.count && residents[end].units.first < units.first + units.count) {
        end++;
    }
    memmove(residents + first + is_whole, residents + end, (self->residents.count - end) * sizeof *residents);
    self->residents.count = self->residents.count - (end - first) + is_whole;
    if (is_whole) {
        residents[first] = adapter;
    }
    pthread_mutex_unlock(&self->lock);
}

typedef struct {
    const resident_pool *pool;
    char *start;
    _Atomic uint64_t *ticks;
} destination;

static status upload(void *context, size_t offset, const void *bytes, size_t count) {
    const destination *to = context;
    if (to->ticks) {
        ++*to->ticks;
    }
    return to->pool->interface->upload(to->pool->device, to->start + offset, bytes, count);
}

status resident_pool_put(resident_pool *self, int32_t unit, const layout_source *source, _Atomic uint64_t *ticks) {
    range units = {unit, (int32_t)(layout_bytes(source) / ADAPTER_UNIT_BYTES)};
    if (unit < 1 || (int64_t)unit - 1 + units.count > self->units) {
        return status_fail(STATUS_LIMIT, "an adapter of %d units does not fit at unit %d of a pool of %d", units.count,
                           unit, self->units);
    }
    int32_t vocab_size = packed_vocabulary_of(source->model, source->packed).size;
    if (vocab_size > shard_vocabulary_room(source->part, source->model)) {
        return status_fail(STATUS_LIMIT, "an adapter has %d tokens, which lora.max_added_tokens does not allow",
                           vocab_size);
    }
    resident_adapter adapter = {units, .spares_experts = true, .own_vocabulary = vocab_size > 0};
    VEC_EACH (module, source->modules) {
        const tensor_spec *base = &source->model->tensors[module->tensor];
        adapter.spares_experts &= !base->experts && base->use != TENSOR_ROUTER;
        if (module->rank > self->max_rank) {
            return status_fail(STATUS_LIMIT, "an adapter has rank %d, but lora.max_rank is %d", module->rank,
                               self->max_rank);
        }
    }
    replace(self, adapter, false);
    TRY(layout_write(source, upload, &(destination){self, self->memory + (size_t)unit * ADAPTER_UNIT_BYTES, ticks}));
    replace(self, adapter, true);
    return STATUS_OK;
}
