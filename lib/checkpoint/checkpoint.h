/* A Hugging Face model folder: its configuration, and its tensors by role. Opening reads only headers, and proves that
 * every tensor that the architecture needs is there, whole and of the right shape. Once open, any thread may use it. */
#pragma once

#include "lib/arch/roles.h"
#include "lib/base/status.h"
#include "lib/base/vec.h"
#include "lib/checkpoint/safetensors.h"

enum { CHECKPOINT_FINGERPRINT_BYTES = 32 };

typedef struct checkpoint checkpoint;

typedef struct {
    tensor_role role;
    int32_t layer; /* 0 for the roles outside layers */
    bool bias;     /* the projection's bias, rather than its weight */
    int32_t first_row, rows, first_column, columns;
} tensor_slice;

/* `rope_scaling` is a JSON object that replaces the file's, or NULL. */
MUST_USE status checkpoint_open(checkpoint **out, const char *folder, const char *rope_scaling);
/* For a child process of this executable, which inherits the descriptors of checkpoint_files as consecutive numbers.
 * Its checkpoint takes them over, opens no path, and has no stop tokens. */
void checkpoint_export(const checkpoint *self, strbuf *out);
MUST_USE status checkpoint_import(checkpoint **out, str exported, int first_descriptor);
/* Accepts NULL. */
void checkpoint_close(checkpoint *self);

const model_config *checkpoint_config(const checkpoint *self);
/* The union of the end-of-sequence ids in config.json and generation_config.json. */
const int32_vec *checkpoint_stop_tokens(const checkpoint *self);
/* The open weight files, at least one, in the order of their names. */
const safetensors *const *checkpoint_files(const checkpoint *self, size_t *count);
/* Covers the configuration as it is applied, and each tensor's name, type and shape. It reads no file: the weights
 * themselves are for digest.h. */
void checkpoint_fingerprint(const checkpoint *self, uint8_t out[CHECKPOINT_FINGERPRINT_BYTES]);

/* Reads a slice into rows that are `stride` elements apart, converted to `type`; the gaps are left alone. It reads and
 * does not map, so the weights never count as this process's memory. An FP8 matrix is multiplied by its
 * scales, unless `type` is FP8 too. A norm is read as the gains that it multiplies by. */
MUST_USE status checkpoint_read(const checkpoint *self, void *to, dtype type, size_t stride, const tensor_slice *slice);
/* Of a matrix that is stored in FP8: one for each of the slice's rows. */
MUST_USE status checkpoint_read_scales(const checkpoint *self, float *to, const tensor_slice *slice);
