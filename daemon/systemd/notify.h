/* What the daemon tells systemd about itself. The state is the process's, and any thread may call these. They do
 * nothing before notify_start, or without a service manager. */
#pragma once

#include "daemon/config/config.h"

enum { NOTIFY_PERIOD_MS = 100 }; /* how often a loop should consider calling notify_alive */

void notify_start(const config *settings);
bool notify_is_heard(void);
/* Whether an entry of the environment is the service manager's word to this process, which no child may inherit. */
bool notify_owns_variable(const char *entry);

/* The line of `systemctl status`. Repeating it sends nothing. */
void notify_status(const char *format, ...) PRINTF_LIKE(1, 2);
/* The start has got further, and so gets more time. Both do nothing once it is over. */
void notify_progress(const char *format, ...) PRINTF_LIKE(1, 2);
void notify_download(int64_t done_bytes, int64_t total_bytes);
/* The start waits for others, who have deadlines of their own. It gets more time, and keeps its status line. */
void notify_waiting(void);
/* Only the first call counts. */
void notify_ready(void);
/* Feeds the watchdog if that is due. */
void notify_alive(void);

void notify_reloading(void);
/* `refusal` is NULL for success. It stays in the status line until the next reload. The log gets the outcome too, with
 * or without a service manager. */
void notify_reloaded(const char *refusal, bool took_weights);
/* Asks for time to drain, and then to end the ranks. */
void notify_stopping(int32_t drain_seconds);
