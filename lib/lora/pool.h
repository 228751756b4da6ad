/* A rank's pool of adapters. The scheduler chooses where each lies; this only remembers where whole images start, since
 * kernels trust the offsets in one. One thread puts adapters while another asks. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "lib/lora/layout.h"

typedef struct {
    const backend_interface *interface;
    backend *device;
    char *memory;  /* NULL if there is no pool */
    int32_t units; /* numbered from 1 */
    int32_t max_rank;
    pthread_mutex_t lock;
    VEC(range) images; /* in units, in order */
} image_pool;

void image_pool_init(image_pool *self, const backend_interface *interface, backend *device, void *memory, int32_t units,
                     int32_t max_rank);
/* Accepts a zeroed pool. The memory is the backend's. */
void image_pool_free(image_pool *self);

MUST_USE status image_pool_put(image_pool *self, int32_t unit, const image_source *source, _Atomic uint64_t *ticks);
bool image_pool_holds(image_pool *self, int32_t unit);
