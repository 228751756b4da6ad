/* A rank's pool of adapters. The scheduler chooses where each lies; this only remembers where whole adapters start,
 * since kernels trust the offsets in one. One thread puts adapters while another asks. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "lib/lora/layout.h"

typedef struct {
    range units;
    bool spares_experts, own_vocabulary; /* as in batch_sequence */
} resident_adapter;

typedef struct {
    const backend_interface *interface;
    backend *device;
    char *memory;  /* NULL if there is no pool */
    int32_t units; /* numbered from 1 */
    int32_t max_rank;
    pthread_mutex_t lock;
    VEC(resident_adapter) residents; /* in order */
} resident_pool;

void resident_pool_init(resident_pool *self, const backend_interface *interface, backend *device, void *memory,
                        int32_t units, int32_t max_rank);
/* Accepts a zeroed pool. The memory is the backend's. */
void resident_pool_free(resident_pool *self);

MUST_USE status resident_pool_put(resident_pool *self, int32_t unit, const layout_source *source,
                                  _Atomic uint64_t *ticks);
/* The whole adapter that starts at `unit`. If there is none, it has no units. */
resident_adapter resident_pool_find(resident_pool *self, int32_t unit);
