/* One safetensors file. Opening reads the header, and proves that its tensors fill the file exactly. The caller owns
 * the file, which owns its tensors; once it is open, any thread may read. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/dtype.h"
#include "lib/base/mem.h"
#include "lib/base/str.h"

enum { SAFETENSORS_MAX_DIMENSIONS = 8 };

typedef struct {
    const struct safetensors *file;
    str name;      /* also NUL-terminated */
    str type_name; /* as the file spells it, such as "BF16" */
    bool readable; /* false for the number formats that dtype lacks */
    dtype type;
    int32_t element_bytes; /* also of the integers that hold packed codes; 0 for a type that nothing here reads */
    int32_t dimensions;
    int64_t shape[SAFETENSORS_MAX_DIMENSIONS];
    int64_t offset, bytes; /* from the start of the file */
} safetensor;

/* It stays where it was opened, since its tensors point at it. */
typedef struct safetensors {
    const char *path;
    safetensor *tensors; /* in the order of their data */
    size_t count;
    int descriptor;
    int64_t bytes; /* as it was opened */
    arena pool;
} safetensors;

/* Part of a matrix. A vector counts as a matrix of one column, and all dimensions after the first as one. */
typedef struct {
    int64_t first_row, rows, first_column, columns;
} safetensor_slice;

/* Every error names the path. */
MUST_USE status safetensors_open(safetensors **out, const char *path);
/* The same for a file that is open already, which it then owns. A negative descriptor reports errno. */
MUST_USE status safetensors_adopt(safetensors **out, int descriptor, const char *path);
/* Accepts NULL. */
void safetensors_close(safetensors *file);
/* Fails if the file has become too short for them. */
MUST_USE status safetensors_read_bytes(const safetensors *file, void *to, size_t bytes, int64_t offset);

/* Its first dimension, and 1 for a scalar. */
int64_t safetensor_rows(const safetensor *tensor);
/* One of the tensors that lie along its first dimension, such as one expert's matrix. It keeps the whole's name. */
safetensor safetensor_at(const safetensor *tensor, int64_t index);
/* `type_name` is as the files spell it. */
bool safetensor_is(const safetensor *tensor, const char *type_name);
MUST_USE status safetensor_expect_type(const safetensor *tensor, const char *type_name);
/* Fails unless it is BF16, F16 or F32: FP8 means nothing without scales. */
MUST_USE status safetensor_expect_wide(const safetensor *tensor);
MUST_USE status safetensor_expect_sizes(const safetensor *tensor, const int64_t *shape, int32_t dimensions);
/* `columns` is 0 for a vector. */
MUST_USE status safetensor_expect_shape(const safetensor *tensor, int64_t rows, int64_t columns);
/* It is wide, and has that shape. */
MUST_USE status safetensor_expect(const safetensor *tensor, int64_t rows, int64_t columns);
/* Reads a slice of a readable tensor into rows that are `stride` elements apart, converted to `type`. */
MUST_USE status safetensor_read(const safetensor *tensor, void *to, dtype type, size_t stride, safetensor_slice slice);
/* The same without converting, for any tensor that has element_bytes. The rows of `to` are `pitch` bytes apart. */
MUST_USE status safetensor_read_raw(const safetensor *tensor, void *to, size_t pitch, safetensor_slice slice);
