/* A scene's matrices, in any format: made at random as the bytes that a loader would write, and decoded from the
 * formats' definitions, without lib/backend/formats.c. A matrix is named by the index of its first tensor. */
#pragma once

#include "tests/kernels/scene.h"

enum { WEIGHTS_TENSORS = 5 }; /* that a matrix takes, in the order data, scales, zeros, factors, column_blocks */

typedef struct {
    weights_kind kind;
    int32_t rows, columns;
    int32_t count;   /* of equal matrices, one after the other */
    float deviation; /* of a weight */
    bool exact;      /* of FP8: the scales are powers of two, so that bf16 holds each weight */
} weights_request;

weight_format weights_format(weights_kind kind);
void weights_add(scene *self, int index, const weights_request *request);
/* Adds the same weights as plain floats. */
void weights_add_decoded(scene *self, int index, int from_index);
/* Of FP8 with a scale for each row, whose two tensors the caller has made. It can only be given to a backend. */
void weights_declare_fp8(scene *self, int index, int32_t rows, int32_t columns);
/* Adds the scratch that the subject's GEMM needs for such a matrix, if any. */
void weights_add_scratch(scene *self, int index, const matrix *weight);

/* The first of the matrices, given the addresses of the scene's tensors. */
matrix weights_matrix(const scene *self, int index, void *const *at);
/* Of one of the matrices, with its scales. */
double weights_bytes(const scene *self, int index);
/* Rows are counted through all of the matrices. */
double weights_value(const scene *self, int index, size_t row, size_t column);
/* [rows, columns] of one of the matrices. The caller frees them. */
float *weights_decode(const scene *self, int index, int32_t which);
/* Gives a weight in FP8 a new code. */
void weights_redraw(scene *self, int index, size_t row, size_t column);
