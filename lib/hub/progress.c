#include "lib/hub/progress.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "lib/base/log.h"
#include "lib/base/mem.h"

#define BAR_INTERVAL_SECONDS 0.1
#define LOG_INTERVAL_SECONDS 10.0
#define FULL_BAR "========================"
#define ERASE_TO_LINE_END "\033[K"

static double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

size_text hub_size_text(int64_t bytes) {
    static const char *const units[] = {"kB", "MB", "GB", "TB"};
    double amount = (double)bytes / 1000;
    size_t unit = 0;
    for (; amount >= 1000 && unit + 1 < COUNT_OF(units); unit++) {
        amount /= 1000;
    }
    size_text size;
    snprintf(size.text, sizeof size.text, "%.1f %s", amount, units[unit]);
    return size;
}

hub_progress hub_progress_start(int64_t total_bytes, bool enabled) {
    double now = now_seconds();
    return (hub_progress){.enabled = enabled && total_bytes > 0,
                          .on_terminal = isatty(STDERR_FILENO),
                          .total_bytes = total_bytes,
                          .started_seconds = now,
                          .shown_seconds = now};
}

static void show(hub_progress *self, int64_t done_bytes) {
    double fraction = (double)done_bytes / (double)self->total_bytes;
    double rate = (double)self->received_bytes / (self->shown_seconds - self->started_seconds);
    long seconds_left = (long)MIN_OF((double)(self->total_bytes - done_bytes) / rate, 999 * 60.0);
    char line[160];
    snprintf(line, sizeof line, "%d%% of %s, %s/s, %ld:%02ld left", (int)(100 * fraction),
             hub_size_text(self->total_bytes).text, hub_size_text((int64_t)rate).text, seconds_left / 60,
             seconds_left % 60);
    if (self->on_terminal) {
        /* The cursor goes back to the start, so that a warning overwrites the bar. */
        int width = sizeof FULL_BAR - 1;
        fprintf(stderr, "[%-*.*s] %s" ERASE_TO_LINE_END "\r", width, (int)(fraction * width), FULL_BAR, line);
        self->bar_is_drawn = true;
    } else {
        log_info("downloaded %s", line);
    }
}

void hub_progress_update(hub_progress *self, int64_t done_bytes, int64_t new_bytes) {
    self->received_bytes += new_bytes;
    double now = now_seconds();
    if (self->enabled &&
        now - self->shown_seconds >= (self->on_terminal ? BAR_INTERVAL_SECONDS : LOG_INTERVAL_SECONDS)) {
        self->shown_seconds = now;
        show(self, done_bytes);
    }
}

void hub_progress_end(hub_progress *self) {
    if (self->bar_is_drawn) {
        fputs(ERASE_TO_LINE_END, stderr);
        self->bar_is_drawn = false;
    }
}
