/* The routes by which a trainer changes the weights and shares the GPUs. Each answers once its change is complete. Only
 * the loop's thread may call these, and the service is ready. */
#pragma once

#include "daemon/front/post_routes.h"

post_handler post_update_weights, post_sleep, post_wake_up, post_reset_prefix_cache;
