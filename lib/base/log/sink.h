/* A console or a file, with a thread that writes to it from a bounded queue, so that nobody else can be held up by it.
 * Internal to the log. Any thread may call these, and a sink lasts as long as the process. */
#pragma once

#include <stdint.h>

#include "lib/base/str.h"

typedef struct log_sink log_sink;

/* Called on the sink's thread, which holds no lock, when it begins to lose lines and when it has stopped to. */
typedef void log_sink_complaint(const char *message);

/* A file's sink drops lines silently until it has a path. NULL if there is no thread to be had. */
log_sink *log_sink_create(bool is_console, log_sink_complaint *complain);
/* Closes the file and opens `path`, which is copied and may be NULL. Its folders are created. If the file is renamed or
 * deleted later, the next line starts a new one. */
void log_sink_open(log_sink *self, const char *path);
/* Queues one line with its newline, or counts it as lost. */
void log_sink_add(log_sink *self, str line);
/* Waits until all that is queued has been dealt with. A sink that takes longer is not waited for again for a while. */
void log_sink_await(log_sink *self);
/* The same, but it waits longer, and also for a sink that was slow before. False if the time ran out. */
bool log_sink_flush(log_sink *self);
uint64_t log_sink_lost_lines(log_sink *self);
