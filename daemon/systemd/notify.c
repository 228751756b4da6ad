#include "daemon/systemd/notify.h"

#include <ctype.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <systemd/sd-daemon.h>
#include <uv.h>

#include "lib/hub/progress.h"

#define SECOND_US UINT64_C(1000000)

enum {
    LINE_BYTES = 512,
    /* Beyond the daemon's own deadlines, whose messages name a cause. */
    MARGIN_SECONDS = 30,
    STOP_SECONDS = 90,
    FEEDS_PER_DEADLINE = 4,
    PROGRESS_PERIOD_US = 250000,
};

typedef enum { PHASE_UNHEARD, PHASE_STARTING, PHASE_RUNNING, PHASE_STOPPING } phase;

static struct {
    pthread_mutex_t lock;
    phase phase;
    uint64_t extension_us, watchdog_us;
    uint64_t fed_us, progressed_us;
    char line[LINE_BYTES], refusal[LINE_BYTES];
} manager = {.lock = PTHREAD_MUTEX_INITIALIZER};

static uint64_t now_us(void) {
    return uv_hrtime() / 1000;
}

/* A line break would begin another assignment, and systemd drops a status that is not UTF-8. */
static void make_plain(char *line) {
    line[str_valid_utf8(str_of(line))] = '\0';
    for (; *line; line++) {
        if (iscntrl((unsigned char)*line)) {
            *line = ' ';
        }
    }
}

static void send_status(void) {
    bool refused = *manager.refusal && manager.phase == PHASE_RUNNING;
    sd_notifyf(0, "STATUS=%s%s%s", manager.line, refused ? ". The last reload was refused: " : "",
               refused ? manager.refusal : "");
}

PRINTF_LIKE(1, 0) static void set_status(const char *format, va_list arguments) {
    char line[LINE_BYTES];
    vsnprintf(line, sizeof line, format, arguments);
    make_plain(line);
    if (manager.phase != PHASE_UNHEARD && strcmp(line, manager.line) != 0) {
        snprintf(manager.line, sizeof manager.line, "%s", line);
        send_status();
    }
}

void notify_start(const config *settings) {
    if (!getenv("NOTIFY_SOCKET")) {
        return;
    }
    int32_t step_seconds = settings->engine.step_timeout_seconds;
    manager.phase = PHASE_STARTING;
    manager.extension_us = (MAX_OF(step_seconds, settings->engine.join_timeout_seconds) + MARGIN_SECONDS) * SECOND_US;
    sd_watchdog_enabled(0, &manager.watchdog_us);
    uint64_t unfed_us = step_seconds * SECOND_US + manager.watchdog_us / FEEDS_PER_DEADLINE;
    if (manager.watchdog_us && manager.watchdog_us < unfed_us) {
        log_warning("the unit's WatchdogSec of %g s may end the daemon before it finds a frozen rank; make it twice "
                    "world.step_timeout_seconds, which is %d",
                    (double)manager.watchdog_us / SECOND_US, step_seconds);
    }
    notify_progress("Opening %s", settings->model.path);
}

bool notify_is_heard(void) {
    return manager.extension_us > 0;
}

bool notify_owns_variable(const char *entry) {
    static const char *const names[] = {
        "NOTIFY_SOCKET=", "WATCHDOG_USEC=", "WATCHDOG_PID=", "LISTEN_FDS=", "LISTEN_PID=", "LISTEN_FDNAMES="};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (str_starts_with(str_of(entry), str_of(names[i]))) {
            return true;
        }
    }
    return false;
}

void notify_status(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&manager.lock);
    set_status(format, arguments);
    pthread_mutex_unlock(&manager.lock);
    va_end(arguments);
}

static void extend_start(void) {
    sd_notifyf(0, "EXTEND_TIMEOUT_USEC=%" PRIu64, manager.extension_us);
}

void notify_progress(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&manager.lock);
    if (manager.phase == PHASE_STARTING) {
        set_status(format, arguments);
        extend_start();
    }
    pthread_mutex_unlock(&manager.lock);
    va_end(arguments);
}

static bool is_due(uint64_t *last_us, uint64_t period_us) {
    pthread_mutex_lock(&manager.lock);
    uint64_t now = now_us();
    bool due = !*last_us || now - *last_us >= period_us;
    *last_us = due ? now : *last_us;
    pthread_mutex_unlock(&manager.lock);
    return due;
}

void notify_download(int64_t done_bytes, int64_t total_bytes) {
    if (is_due(&manager.progressed_us, PROGRESS_PERIOD_US)) {
        notify_progress("Downloading: %s of %s", hub_size_text(done_bytes).text, hub_size_text(total_bytes).text);
    }
}

void notify_waiting(void) {
    bool due = is_due(&manager.progressed_us, PROGRESS_PERIOD_US);
    pthread_mutex_lock(&manager.lock);
    if (due && manager.phase == PHASE_STARTING) {
        extend_start();
    }
    pthread_mutex_unlock(&manager.lock);
}

void notify_ready(void) {
    pthread_mutex_lock(&manager.lock);
    if (manager.phase == PHASE_STARTING) {
        manager.phase = PHASE_RUNNING;
        sd_notify(0, "READY=1");
    }
    pthread_mutex_unlock(&manager.lock);
}

void notify_alive(void) {
    if (manager.watchdog_us && is_due(&manager.fed_us, manager.watchdog_us / FEEDS_PER_DEADLINE)) {
        sd_notify(0, "WATCHDOG=1");
    }
}

void notify_reloading(void) {
    pthread_mutex_lock(&manager.lock);
    if (manager.phase == PHASE_RUNNING) {
        sd_notifyf(0, "RELOADING=1\nMONOTONIC_USEC=%" PRIu64, now_us());
    }
    pthread_mutex_unlock(&manager.lock);
}

void notify_reloaded(const char *refusal, bool took_weights) {
    if (refusal) {
        log_error("the reload was refused, and apart from key files%s nothing has changed: %s",
                  took_weights ? " and the weights" : "", refusal);
    } else {
        log_info("reloaded the config");
    }
    pthread_mutex_lock(&manager.lock);
    snprintf(manager.refusal, sizeof manager.refusal, "%s", refusal ? refusal : "");
    make_plain(manager.refusal);
    if (manager.phase == PHASE_RUNNING) {
        send_status();
        sd_notify(0, "READY=1");
    }
    pthread_mutex_unlock(&manager.lock);
}

void notify_stopping(int32_t drain_seconds) {
    pthread_mutex_lock(&manager.lock);
    if (manager.phase == PHASE_STARTING || manager.phase == PHASE_RUNNING) {
        manager.phase = PHASE_STOPPING;
        sd_notifyf(0, "STOPPING=1\nEXTEND_TIMEOUT_USEC=%" PRIu64, (drain_seconds + STOP_SECONDS) * SECOND_US);
    }
    pthread_mutex_unlock(&manager.lock);
}
