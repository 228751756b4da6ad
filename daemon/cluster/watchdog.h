/* Tells from the heartbeats whether a rank is frozen or the world is stuck. Ranks wait for each other, so the world is
 * stuck only when one has work and none gets further. Placing an adapter is timed apart, on each rank, since steps may
 * go on while it hangs. Pure: time is what the caller says has passed. */
#pragma once

#include "daemon/config/config.h"
#include "proto/message.h"

enum {
    /* A longer gap means that the watcher itself was held up, with heartbeats still unread. */
    WATCHDOG_MAX_GAP_MS = 500,
    WATCHDOG_DOUBT_MS = 5000, /* of silence, after which a rank no longer counts as healthy */
};

typedef struct {
    bool heard, busy;
    uint64_t ticks, silent_ms;
    bool placing;
    uint64_t placing_ticks, placing_stalled_ms;
} watchdog_rank;

/* The owner zeroes it and sets the first four fields. */
typedef struct {
    int32_t rank_count;
    uint64_t step_timeout_ms;
    uint64_t start_timeout_ms; /* for a rank's first heartbeat, and for progress until the world is ready */
    bool restarted;            /* the program is in memory, so the first heartbeat gets no more time than others */
    bool ready;
    uint64_t stalled_ms;
    watchdog_rank ranks[CONFIG_MAX_RANKS];
} watchdog;

typedef struct {
    enum { WATCHDOG_WELL, WATCHDOG_FROZEN, WATCHDOG_STUCK, WATCHDOG_PLACING_STUCK } kind;
    int32_t rank; /* at fault, unless the whole world is stuck */
    uint64_t timeout_ms;
} watchdog_verdict;

/* Whether the rank has got further since its last heartbeat. */
bool watchdog_hear(watchdog *self, int32_t rank, const heartbeat_message *beat);
watchdog_verdict watchdog_advance(watchdog *self, uint64_t elapsed_ms);
bool watchdog_in_doubt(const watchdog *self);
