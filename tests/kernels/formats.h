/* How a backend holds a scene's tensors. `count` values start at `values`; a pool is always taken whole. */
#pragma once

#include "tests/kernels/scene.h"

size_t format_bytes(const scene *from, int index, backend_kind kind, size_t count);
void format_encode(char *encoded, const scene *from, int index, backend_kind kind, const float *values, size_t count);
void format_decode(float *values, const scene *from, int index, backend_kind kind, const char *encoded, size_t count);
