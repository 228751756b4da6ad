/* The cores and memory that this process may use, within its affinity and control groups. Any thread may call these.
 * `root` is put before /proc and /sys: "" outside tests. */
#pragma once

#include "lib/backend/backend.h"

int32_t machine_core_count(const char *root);
MUST_USE status machine_describe(backend_device *out, const char *root);
