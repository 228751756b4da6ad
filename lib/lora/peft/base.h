/* Reads the base's weights for an adapter, and computes DoRA's gains from them. Any thread may call these. */
#pragma once

#include "lib/checkpoint/slices.h"
#include "lib/lora/peft.h"

/* Fails once the request is cancelled. */
MUST_USE status peft_go_on(const peft_request *request);
/* Consumes an error about the base's files, and returns it as the request may show it. Success passes through. */
MUST_USE status peft_blame_base(const peft_request *request, status cause);

/* As slice_read, with the two above. */
MUST_USE status peft_read_base(const peft_request *request, float *to, size_t stride, tensor_slice slice);

/* Divides DoRA's magnitudes, which the modules' gains hold on entry, by the norms of the adapted matrices' outputs. The
 * result does not depend on the number of threads. */
MUST_USE status peft_finish_gains(const peft_request *request, void *packed, const packed_modules *modules);
