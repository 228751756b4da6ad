/* How a checkpoint will turn out to hold each tensor, judged from its quantization settings alone. That lets the memory
 * be planned before the weights are downloaded. Nothing is ever loaded by it: opening the checkpoint replaces all of it
 * with what the files show. Any thread may call it. */
#pragma once

#include "lib/checkpoint/checkpoint.h"

/* Fills in each tensor's `stored`. A rule that cannot be understood chooses nothing. */
void forecast_storage(architecture *model, const module_rules *rules);
