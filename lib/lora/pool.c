#include "lib/lora/pool.h"

#include <string.h>

#include "lib/base/mem.h"

void image_pool_init(image_pool *self, const backend_interface *interface, backend *device, void *memory, int32_t units,
                     int32_t max_rank) {
    *self = (image_pool){interface, device, memory, units, max_rank, .lock = PTHREAD_MUTEX_INITIALIZER};
}

void image_pool_free(image_pool *self) {
    VEC_FREE(&self->images);
}

/* The first image that ends after `unit`, or their count. */
static size_t search(const image_pool *self, int32_t unit) {
    size_t low = 0, high = self->images.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        const range *image = &self->images.items[middle];
        if (image->first + image->count > unit) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

bool image_pool_holds(image_pool *self, int32_t unit) {
    pthread_mutex_lock(&self->lock);
    size_t at = search(self, unit);
    bool holds = at < self->images.count && self->images.items[at].first == unit;
    pthread_mutex_unlock(&self->lock);
    return holds;
}

/* Forgets the images that `units` overlaps, and with `is_image` remembers it in their place. */
static void replace(image_pool *self, range units, bool is_image) {
    pthread_mutex_lock(&self->lock);
    VEC_RESERVE(&self->images, 1);
    range *images = self->images.items;
    size_t first = search(self, units.first), end = first;
    while (end < self->images.count && images[end].first < units.first + units.count) {
        end++;
    }
    memmove(images + first + is_image, images + end, (self->images.count - end) * sizeof *images);
    self->images.count = self->images.count - (end - first) + is_image;
    if (is_image) {
        images[first] = units;
    }
    pthread_mutex_unlock(&self->lock);
}

typedef struct {
    const image_pool *pool;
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

status image_pool_put(image_pool *self, int32_t unit, const image_source *source, _Atomic uint64_t *ticks) {
    range units = {unit, (int32_t)(image_bytes(source) / ADAPTER_UNIT_BYTES)};
    if (unit < 1 || (int64_t)unit - 1 + units.count > self->units) {
        return status_fail(STATUS_LIMIT, "an adapter of %d units does not fit at unit %d of a pool of %d", units.count,
                           unit, self->units);
    }
    VEC_EACH (module, source->modules) {
        if (module->rank > self->max_rank) {
            return status_fail(STATUS_LIMIT, "an adapter has rank %d, but lora.max_rank is %d", module->rank,
                               self->max_rank);
        }
    }
    replace(self, units, false);
    TRY(image_write(source, upload, &(destination){self, self->memory + (size_t)unit * ADAPTER_UNIT_BYTES, ticks}));
    replace(self, units, true);
    return STATUS_OK;
}
