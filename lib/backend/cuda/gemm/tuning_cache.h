/* Which of cuBLASLt's suggestions was fastest for each GEMM, kept on disk between starts. A choice is only a place
 * in the library's own list, so a stale or damaged file can cost time but never change what is valid. One thread at a
 * time.
 */
#pragma once

#include <stdint.h>

#include "lib/base/vec.h"

typedef struct {
    int32_t rows, outputs, inputs, kind;
} matmul_shape;

typedef struct {
    matmul_shape shape;
    int32_t place;
} matmul_choice;

typedef struct {
    char *path; /* NULL if there is no cache folder */
    VEC(matmul_choice) known;
} matmul_choices;

/* `device` tells apart the GPUs and library versions that share a cache folder. */
void choices_open(matmul_choices *self, const char *device);
void choices_close(matmul_choices *self);
/* -1 for a shape that was never timed. */
int32_t choices_find(const matmul_choices *self, matmul_shape shape);
void choices_add(matmul_choices *self, matmul_choice choice);
