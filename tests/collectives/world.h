/* One rank of a world of forked processes that drive a backend. Every rank makes the same calls. A wrong result is only
 * noted, and an error ends all ranks at their next `world_agree`, so none is left waiting on the device. */
#pragma once

#include "lib/backend/backend.h"

enum { WORLD_MAX_RANKS = 8, WORLD_MAX_ROWS = 300, WORLD_BUFFERS = 7, WORLD_BUFFER_BYTES = 24 << 20 };

typedef struct {
    backend_kind kind;
    backend_options options;
    bool takes_turns; /* on a GPU without MPS, where a collective takes milliseconds */
    int32_t replays;

    int host_sockets[WORLD_MAX_RANKS], peer_sockets[WORLD_MAX_RANKS];
    const backend_interface *api;
    backend *device;
    dtype activations;
    void *buffers[WORLD_BUFFERS]; /* from take_buffer */
    float *values; /* WORLD_BUFFER_BYTES of host memory, from which `put` writes and to which `get` reads */
    void *encoded;
    uint64_t digest; /* of results that must be the same bits on all ranks of a stage */
    status wrong;    /* the first wrong result since the last `world_agree` */
} world;

typedef status world_part(world *self);

/* Forks the ranks of `plan`, each of which opens its backend and plays the parts up to a NULL. Returns whether all
 * passed. */
bool world_run(const world *plan, world_part *const *parts);

/* Waits for all ranks, and fails on each if any has an error, a wrong result, or another digest than its stage's. */
MUST_USE status world_agree(world *self, status mine);
void world_note_wrong(world *self, status wrong);
void world_expect(world *self, const char *what, size_t index, double actual, double expected, double bound);
void world_digest(world *self, const void *data, size_t bytes);

MUST_USE status world_put(world *self, void *to, dtype type, size_t count);
MUST_USE status world_get(world *self, const void *from, dtype type, size_t count);

typedef enum { AS_DECODES, AS_PROMPT } batch_form; /* a GPU pads the first and replays it from a graph */

/* Every row has an output. */
typedef struct {
    batch step;
    int32_t tokens[WORLD_MAX_ROWS];
    batch_sequence sequences[WORLD_MAX_ROWS];
    batch_output outputs[WORLD_MAX_ROWS];
} world_batch;

void world_batch_init(world_batch *out, int32_t rows, batch_form form);
MUST_USE status world_prepare(world *self, int32_t max_rows, backend_pass *pass, void *context);
/* Submits and collects. On the CPU, an allocation in between is wrong. `results` may be NULL. */
MUST_USE status world_step(world *self, const batch *step, const batch_result **results);

/* A hash of its arguments. */
static inline uint32_t world_random(size_t stream, size_t index) {
    uint64_t mixed = (stream + 1) * 0x9e3779b97f4a7c15u + index * 0xd1342543de82ef95u;
    return (uint32_t)((mixed ^ mixed >> 32) * 0xd6e8feb86659fd93u >> 32);
}

/* From -7 to 7, so that sums of up to 36 are exact in bf16, in any order. */
static inline float world_whole(size_t stream, size_t index) {
    return (float)(world_random(stream, index) % 15) - 7;
}

/* Exact in bf16, with all its bits in use, and from 1/4 to 4 in size. */
static inline float world_fraction(size_t stream, size_t index) {
    uint32_t bits = world_random(stream, index);
    return (float)((128 + bits % 128) << (bits >> 7) % 4) * (bits >> 9 & 1 ? 0x1p-9f : -0x1p-9f);
}

/* The most by which one rounding changes a value, as a share of it. */
static inline double world_roundoff(dtype type) {
    return type == DTYPE_BF16 ? 0x1p-8 : 0x1p-24;
}

/* Calls to the C library's allocators and to mmap from this program's own code, which includes the CPU backend. */
size_t allocation_count(void);

status check_pool(world *self);
status check_collectives(world *self);
status check_reduces(world *self);
status check_sample(world *self);
status check_relay(world *self);
status check_replays(world *self);
status check_absence(world *self);
status time_reduce(world *self);
