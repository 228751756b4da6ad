/* What latent attention needs of each backend. Pure: any thread may call these. */
#pragma once

#include "lib/backend/backend.h"

enum { LATENT_CPU_MAX_WIDTH = 768 }; /* of each vector that its kernels multiply */

/* Fails, naming the sizes that work, if the backend has no kernel for these. `query_rank` may be 0. */
MUST_USE status latent_check(backend_kind kind, const latent_layout *heads, int32_t query_rank);
/* Of a latent_op, in steps of up to `max_rows`. */
size_t latent_scratch_bytes(backend_kind kind, const latent_layout *heads, int32_t max_rows);
