/* Cuts a packed adapter down to one rank's part of it, and lays that out as it lies in the pool: the resident adapter
 * that lib/backend/adapter.h describes. A module is cut just as the matrix that it adapts, and one of another rank's
 * expert is left out. Pure: any thread may call these. */
#pragma once

#include "lib/arch/shard.h"
#include "lib/backend/backend.h"
#include "lib/lora/packed.h"

/* An adapter's size in the pool: that of its largest part, so that every rank can keep it at the same unit. It reads
 * only the lists of modules and of tokens. */
MUST_USE status layout_units(int32_t *out, const architecture *model, shard_grid grid, backend_kind kind,
                             const void *packed, size_t packed_bytes);

/* Takes a resident adapter's bytes in order, a few MiB at a time. */
typedef status layout_sink(void *context, size_t offset, const void *bytes, size_t count);

typedef struct {
    const void *packed;            /* aligned for a float */
    const packed_modules *modules; /* from packed_parse */
    const architecture *model;
    const shard *part;
    backend_kind kind;
} layout_source;

size_t layout_bytes(const layout_source *source);
MUST_USE status layout_write(const layout_source *source, layout_sink *sink, void *context);
