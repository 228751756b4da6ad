/* Which of a model's matrices an adapter's options select, and at what rank and scale, by PEFT's rules. Any thread may
 * call it. */
#pragma once

#include "lib/lora/packed.h"
#include "lib/lora/peft/options.h"

/* The modules are as from packed_module_make, with their scales. There may be none. A fused matrix gives
 * one for each of its parts. */
MUST_USE status peft_targets(packed_modules *out, const peft_options *options, const architecture *model,
                             const name_prefixes *prefixes, int32_t max_rank);
