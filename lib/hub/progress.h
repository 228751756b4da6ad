/* Shows how a download is going: as a bar on a terminal, and otherwise as a log line now and then. Plain data, for one
 * thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    bool enabled, on_terminal, bar_is_drawn;
    int64_t total_bytes, received_bytes;
    double started_seconds, shown_seconds;
} hub_progress;

typedef struct {
    char text[24];
} size_text;

/* Such as "1.5 GB". */
size_text hub_size_text(int64_t bytes);

hub_progress hub_progress_start(int64_t total_bytes, bool enabled);
/* `done_bytes` of the total are on disk, of which `new_bytes` have just arrived. */
void hub_progress_update(hub_progress *self, int64_t done_bytes, int64_t new_bytes);
/* Erases the bar, so that the next line of the log starts clean. */
void hub_progress_end(hub_progress *self);
