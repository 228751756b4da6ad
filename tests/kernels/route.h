/* A scene's router, which the scenes of experts.c use too. It takes the first ROUTER_TENSORS of the scene's tensors. */
#pragma once

#include "tests/kernels/scene.h"

enum {
    ROUTER_IN,
    ROUTER_EXPERTS,
    ROUTER_WEIGHTS,
    ROUTER_SCRATCH,
    ROUTER_NORMED,
    ROUTER_GAINS,
    ROUTER_NORMED_GAINS,
    ROUTER_BIAS,
    ROUTER_CHOICE_BIAS,
    ROUTER_EXPERT_SCALES,
    ROUTER_SHARED_GATE, /* in bf16 */
    ROUTER_POOL,
    ROUTER_MATRIX, /* in a format without scales, and so a single tensor */
    ROUTER_TENSORS
};

/* Adds the scratch of both operations, for experts of the shape's width. */
void router_add_scratch(scene *self);
/* Adds all but the scratch. The routes, and the normed rows, are among the scene's outputs. */
void router_add(scene *self, bool has_norm, bool has_bias);
row_routes router_routes(const scene *self, void *const *at);
route_op router_op(const scene *self, void *const *at);
void router_reference(const scene *self, outcome *out);
