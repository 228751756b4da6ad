/* A checkpoint's quantization scheme: what its config.json says of how the weights are stored. A scheme names and packs
 * tensors; how they then lie in a backend's memory is a format (lib/backend/formats.h), and several schemes may give
 * the same one. Each scheme is one file of this folder and a row of the table in scheme.c. Pure: any thread may call
 * these. */
#pragma once

#include "lib/backend/formats.h"
#include "lib/base/json.h"

#define SUPPORTED_WEIGHTS "only bf16, f16 and f32 weights, and FP8 with a scale per tensor or channel, are supported"

/* All zeros for a checkpoint without one. */
typedef struct {
    bool is_declared; /* so the files may hold scales, if only those of inputs or of the KV cache */
    /* Of the layers' matrices, but for those that it leaves out. Any unquantized format means that it has none. */
    weight_format format;
    bool quantizes_activations; /* the inputs of all those matrices */
} scheme;

/* Refuses any other scheme by name. Lists of ignored layers are not read, since each tensor's type tells. */
MUST_USE status scheme_read(scheme *out, const json *root);

/* Whether a tensor holds the calibrated scale of an input or of the KV cache. */
bool scheme_is_calibration(str tensor_name);
