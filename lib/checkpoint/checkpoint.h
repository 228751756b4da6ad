/* A model's weight files, matched with the tensors that its architecture declares. Opening reads only headers, and
 * proves that every declared tensor is there, whole and of the right shape, and that the files hold no other. The
 * caller owns the checkpoint; once it is open, any thread may use it. slices.h reads from it. */
#pragma once

#include "lib/arch/tensors.h"
#include "lib/checkpoint/safetensors.h"

enum { CHECKPOINT_FINGERPRINT_BYTES = 32 };

typedef struct checkpoint checkpoint;

/* Where a declared tensor lies in the files, and in what form. The parts of a fused module all have the same. */
typedef struct {
    const safetensor *weight;
    const safetensor *bias, *scales; /* each may be NULL */
    bool transposed;                 /* the weight is stored as [columns, rows] */
    bool adds_one;                   /* the gains of this norm are one more than what is stored */
} stored_module;

/* Takes over `model`, also after an error, and corrects what it says of the stored types from the files. */
MUST_USE status checkpoint_open(checkpoint **out, architecture *model, const char *folder);
/* The same for files that are open already, as consecutive descriptors, which it takes over. `paths` has a name for
 * each, ended by a NUL, which serves only for messages. */
MUST_USE status checkpoint_adopt(checkpoint **out, architecture *model, str paths, int first_descriptor);
/* Accepts NULL. */
void checkpoint_close(checkpoint *self);

const architecture *checkpoint_architecture(const checkpoint *self);
/* `tensor` is an index among the architecture's. */
const stored_module *checkpoint_module(const checkpoint *self, int32_t tensor);
/* The open weight files, at least one, in the order of their names. */
const safetensors *const *checkpoint_files(const checkpoint *self, size_t *count);
/* Covers the spec, which is the configuration as it is applied, whether activations are quantized, and each tensor's
 * name, type and shape. It reads no file: the weights themselves are for digest.h. */
void checkpoint_fingerprint(const checkpoint *self, uint8_t out[CHECKPOINT_FINGERPRINT_BYTES]);
