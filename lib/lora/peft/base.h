/* The two things about an adapter that take the base's weights. Any thread may call these. */
#pragma once

#include "lib/lora/peft.h"
#include "lib/lora/peft/tensors.h"

/* Fails once the request is cancelled. */
MUST_USE status peft_go_on(const peft_request *request);
/* Consumes an error about the base's files, and returns it as the request may show it. Success passes through. */
MUST_USE status peft_blame_base(const peft_request *request, status cause);

/* Fails unless `copy`, which has the right shape, holds the base's embedding or head. */
MUST_USE status peft_compare_with_base(const peft_request *request, const base_copy *copy);

/* Divides DoRA's magnitudes, which the modules' gains hold on entry, by the norms of the adapted matrices' outputs. The
 * result does not depend on the number of threads. */
MUST_USE status peft_finish_gains(const peft_request *request, void *packed, const packed_modules *modules);
