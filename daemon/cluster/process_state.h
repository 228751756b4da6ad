/* What Linux says of a process on this machine. Any thread may ask. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Whether it has begun to exit, and has not been waited for. The kernel frees a process's memory, and may close its
 * GPU, before its sockets close or its parent hears of it, and that takes as long as the memory is large. False if
 * /proc cannot tell. */
bool process_is_exiting(int32_t pid);
