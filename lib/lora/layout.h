/* Cuts a packed adapter, by the shard map, into the image that lib/backend/adapter.h describes. Pure: any thread may
 * call these. */
#pragma once

#include "lib/backend/backend.h"
#include "lib/lora/packed.h"
#include "lib/model/shard.h"

/* An adapter's size in the pool: that of its largest image, so that every rank can keep it at the same unit. It reads
 * only the list of modules. */
MUST_USE status image_units(int32_t *out, const model_config *config, shard_grid grid, backend_kind kind,
                            const void *packed, size_t packed_bytes);

/* A matrix's place among an image's modules. `layer` counts from the rank's first. */
int32_t image_module_index(tensor_role role, int32_t layer);

/* Takes an image's bytes in order, a few MiB at a time. */
typedef status image_sink(void *context, size_t offset, const void *bytes, size_t count);

typedef struct {
    const void *packed;            /* aligned for a float */
    const packed_modules *modules; /* from packed_parse */
    const shard *part;
    backend_kind kind;
} image_source;

size_t image_bytes(const image_source *source);
MUST_USE status image_write(const image_source *source, image_sink *sink, void *context);
