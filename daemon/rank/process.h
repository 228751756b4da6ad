/* The life of a rank's process, on its loop thread: it takes its settings from the front, joins the world, passes plans
 * to the step thread, sends heartbeats, and stops or fails. */
#pragma once

/* Returns the exit status after an orderly stop. Any other end is by _exit, since the step thread may be anywhere. */
int rank_process_run(void);
