#include "daemon/cluster/watchdog.h"

bool watchdog_hear(watchdog *self, int32_t rank, const heartbeat_message *beat) {
    watchdog_rank *known = &self->ranks[rank];
    bool progressed = beat->ticks != known->ticks;
    if (progressed) {
        self->stalled_ms = 0;
    }
    bool placed_more = beat->placing_ticks != known->placing_ticks;
    *known = (watchdog_rank){
        .heard = true,
        .busy = beat->busy,
        .ticks = beat->ticks,
        .placing = beat->placing,
        .placing_ticks = beat->placing_ticks,
        .placing_stalled_ms = beat->placing && !placed_more ? known->placing_stalled_ms : 0,
    };
    return progressed || placed_more;
}

watchdog_verdict watchdog_advance(watchdog *self, uint64_t elapsed_ms) {
    elapsed_ms = MIN_OF(elapsed_ms, (uint64_t)WATCHDOG_MAX_GAP_MS);
    bool busy = false;
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        watchdog_rank *known = &self->ranks[rank];
        known->silent_ms += elapsed_ms;
        known->placing_stalled_ms += known->placing ? elapsed_ms : 0;
        busy |= known->busy;
    }
    self->stalled_ms = busy ? self->stalled_ms + elapsed_ms : 0;
    uint64_t stall_limit_ms = self->ready ? self->step_timeout_ms : self->start_timeout_ms;
    bool stuck = self->stalled_ms >= stall_limit_ms;
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        const watchdog_rank *known = &self->ranks[rank];
        uint64_t limit_ms = known->heard || self->restarted ? self->step_timeout_ms : self->start_timeout_ms;
        /* A frozen rank stalls the others, and their deadline may come a moment before its own. */
        if (known->silent_ms >= (stuck ? limit_ms / 2 : limit_ms)) {
            return (watchdog_verdict){WATCHDOG_FROZEN, rank, limit_ms};
        }
    }
    for (int32_t rank = 0; rank < self->rank_count && !stuck; rank++) {
        if (self->ranks[rank].placing_stalled_ms >= self->step_timeout_ms) {
            return (watchdog_verdict){WATCHDOG_PLACING_STUCK, rank, self->step_timeout_ms};
        }
    }
    return (watchdog_verdict){stuck ? WATCHDOG_STUCK : WATCHDOG_WELL, 0, stall_limit_ms};
}

bool watchdog_in_doubt(const watchdog *self) {
    for (int32_t rank = 0; rank < self->rank_count; rank++) {
        if (self->ranks[rank].silent_ms >= WATCHDOG_DOUBT_MS) {
            return true;
        }
    }
    return false;
}
