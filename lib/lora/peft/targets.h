/* Which of a model's matrices an adapter's options select, and at what rank and scale, by PEFT's rules. Any thread may
 * call it. */
#pragma once

#include "lib/lora/packed.h"
#include "lib/lora/peft/options.h"

/* Clears `ties_head` unless the embedding and the head were trained with the same factors. It comes before
 * peft_targets. `stores_head` says that the adapter's file has factors for the head. */
MUST_USE status peft_settle_tie(peft_options *options, const architecture *model, bool stores_head);

/* The modules are as from packed_module_make, with their scales. There may be none. A fused matrix gives
 * one for each of its parts. */
MUST_USE status peft_targets(packed_modules *out, const peft_options *options, const architecture *model,
                             const name_prefixes *prefixes, int32_t max_rank);
