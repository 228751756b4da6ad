/* `lockstepd check`: what serving would refuse at its start, found without starting ranks or reading weights. It
 * blocks, and runs on the main thread. */
#pragma once

#include "daemon/config/config.h"

/* Prints the model, and each rank's shard and memory plan, on standard output. */
MUST_USE status check_run(const config *settings);
