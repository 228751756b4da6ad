/* A model's weight files, matched with the tensors that its architecture declares. Opening proves that every declared
 * tensor is there, whole and of the right shape, and that the files hold no other. It reads only the headers, and the
 * small vectors that say how a GPTQ matrix is to be held. The caller owns the checkpoint; once it is open, any thread
 * may use it. slices.h reads from it.
 *
 * A model's drafter has a checkpoint of its own, which is added before other threads see the model's. The model's owns
 * it and all files, so whatever watches or hands over the model's files covers the drafter's too. */
#pragma once

#include "lib/arch/tensors.h"
#include "lib/checkpoint/module.h"
#include "lib/checkpoint/schemes/scheme.h"

enum { CHECKPOINT_FINGERPRINT_BYTES = 32 };

typedef struct checkpoint checkpoint;

/* Takes over `model`, also after an error, and corrects what it says of the stored types from the files. */
MUST_USE status checkpoint_open(checkpoint **out, architecture *model, const scheme *quantization, const char *folder);
/* The same for files that are open already, as consecutive descriptors, which it takes over. `paths` has a name for
 * each, ended by a NUL, which serves only for messages. */
MUST_USE status checkpoint_adopt(checkpoint **out, architecture *model, const scheme *quantization, str paths,
                                 int first_descriptor);
/* As those two, for the drafter of `self`, which an error leaves as it was. A drafter in the model's own files has a
 * NULL `folder` or empty `paths`, and is STATUS_NOT_FOUND if they hold nothing of it. The files also settle the
 * drafter's layout, and what it borrows. */
MUST_USE status checkpoint_open_drafter(checkpoint *self, architecture *drafter, const scheme *quantization,
                                        const char *folder);
MUST_USE status checkpoint_adopt_drafter(checkpoint *self, architecture *drafter, const scheme *quantization, str paths,
                                         int first_descriptor);
/* Accepts NULL. */
void checkpoint_close(checkpoint *self);

const architecture *checkpoint_architecture(const checkpoint *self);
/* The model's drafter, which it owns, or NULL. */
const checkpoint *checkpoint_drafter(const checkpoint *self);
/* For a drafter that `maps_tokens`, the target's token for each row of its head; otherwise NULL. No two are the same,
 * and all are in the target's vocabulary. */
const int32_t *checkpoint_token_map(const checkpoint *self);
const scheme *checkpoint_scheme(const checkpoint *self);
/* `tensor` is an index among the architecture's, and `expert` is 0 unless that is an expert's. The parts of a fused
 * module all have the same. */
const stored_module *checkpoint_module(const checkpoint *self, int32_t tensor, int32_t expert);
/* A model's open weight files, at least one, in the order of their names, and then likewise its drafter's own. */
const safetensors *const *checkpoint_files(const checkpoint *self, size_t *count);
/* How many of those are the model's. */
size_t checkpoint_model_file_count(const checkpoint *self);
/* Covers the spec, which is the configuration as it is applied, the quantization scheme, and each tensor's name, type
 * and shape; and all of those of its drafter. It reads no file: the weights themselves are for digest.h. */
void checkpoint_fingerprint(const checkpoint *self, uint8_t out[CHECKPOINT_FINGERPRINT_BYTES]);
