/* A scene's adapters. Their offsets leave room for floats, so that they are the same on every backend. */
#pragma once

#include "tests/kernels/scene.h"

typedef struct {
    size_t a_length; /* of `a`, along its side that is not the rank */
    int32_t parts, part_ends[ADAPTER_MAX_PARTS];
    float a_deviation;
    /* Of a layer of experts, whose parts are gate, up and down: how many the rank holds, and the above for `down`. */
    int32_t experts;
    size_t down_a_length;
    float down_a_deviation;
    bool without_gains;
    int32_t tokens; /* of an embedding or a head, which may have own rows */
    float own_deviation;
} pool_layout;

/* A module in the scene's own values. */
typedef struct {
    size_t rank;
    float scale;
    const float *a, *b, *gains;
} pool_module;

/* The same for an adapter_own_rows. */
typedef struct {
    int32_t count, end;
    const int32_t *tokens;
    const float *values, *biases;
} pool_own_rows;

bool pool_is_wanted(const shape *from);
/* Adds the pool as a tensor, sets the scene's site, and deals the adapters out to its sequences. */
void pool_add(scene *self, int index, const pool_layout *layout);
adapter_site pool_site(const scene *self, const void *pool);
/* Only the parts from `first` on, as if they were a matrix of their own. */
adapter_site pool_site_of_parts(const scene *self, const void *pool, int32_t first, int32_t parts);
/* Its rank is 0 if the row is left as it is. `held_expert` is 0 for a matrix that is not an expert's. */
pool_module pool_find(const scene *self, int index, int32_t row, int32_t part, int32_t held_expert);
/* Without a vocabulary of its own, the row's adapter has no rows and no end. */
pool_own_rows pool_find_own_rows(const scene *self, int index, int32_t row);
/* gains * (y + scale * b shrunk), for one row of the module's `b`. */
double pool_adapt(const pool_module *module, size_t row, double y, const double *shrunk);
/* The same for all of one part's results, `y`, from the input itself. */
void pool_adapt_part(double *y, const scene *self, const pool_module *module, int32_t part, const double *input);
/* The same scene without its pool, which shares everything else with `from`. */
void pool_remove(scene *out, const scene *from);
/* Copies the outputs of the rows that have an adapter. */
void pool_copy_adapted_rows(outcome *to, const scene *from, const outcome *adapted);
/* Writes the pool with `a` and `b` in the given type. What a narrower type frees is filled with NaN. */
void pool_encode(char *encoded, const scene *from, int index, dtype activation_type);
