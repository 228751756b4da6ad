/* The pipe that takes a child's standard output and error into the parent's log, line by line. So only one process
 * writes logs, and what a library prints, or a crash, gets a time and a rank too. Only the loop's thread may touch it.
 */
#pragma once

#include <uv.h>

#include "lib/base/status.h"

typedef struct child_output child_output;

/* `rank` may be LOG_FRONT. The caller gives `write_end` to the child, and closes it. */
MUST_USE status child_output_open(child_output **out, int *write_end, uv_loop_t *loop, int32_t rank);
/* Logs what the child has printed so far. */
void child_output_drain(child_output *self);
/* Drains it first. The loop frees it. */
void child_output_close(child_output *self);
