#include "daemon/cluster/rollout.h"

#include "lib/base/log.h"

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define EACH_SEAT(seat, self) for (int32_t seat = 0; (seat) < (self)->work->seat_count; (seat)++)

static dispatch_seat *work_of(const rollout *self, int32_t seat) {
    return &self->work->seats[seat];
}

bool rollout_is_spare(const rollout *self, int32_t seat) {
    return !self->work->routes && seat != self->active;
}

static bool has_world(const rollout *self, int32_t seat) {
    return self->seats[seat].phase == SEAT_STARTING || self->seats[seat].phase == SEAT_UP;
}

/* How many seats are in a phase, with `model` unless that is NULL. */
static int32_t count_in(const rollout *self, seat_phase phase, const served_model *model) {
    int32_t count = 0;
    EACH_SEAT (seat, self) {
        count += self->seats[seat].phase == phase && (!model || work_of(self, seat)->model == model);
    }
    return count;
}

/* Replicas that have a world, or will get one without being asked. */
static int32_t count_alive(const rollout *self) {
    int32_t count = 0;
    EACH_SEAT (seat, self) {
        count += has_world(self, seat) || (!self->seats[seat].cause && !rollout_is_spare(self, seat));
    }
    return count;
}

static const served_model *target_of(const rollout *self) {
    return self->change == CHANGE_UPDATE ? self->next : self->model;
}

static void set_text(char **field, const char *text) {
    char *copy = text ? str_copy(str_of(text)) : NULL;
    free(*field);
    *field = copy;
}

static void start_seat(rollout *self, int32_t seat, bool retries) {
    self->seats[seat].phase = SEAT_STARTING;
    work_of(self, seat)->model = target_of(self);
    self->start(self->context, seat, target_of(self), retries);
}

static void stop_seat(rollout *self, int32_t seat) {
    self->seats[seat].phase = SEAT_STOPPING;
    dispatcher_vacate(self->work, seat);
    self->stop(self->context, seat);
}

static void start_empty_seats(rollout *self, bool retries) {
    EACH_SEAT (seat, self) {
        if (self->seats[seat].phase == SEAT_EMPTY && !rollout_is_spare(self, seat)) {
            start_seat(self, seat, retries);
        }
    }
}

void rollout_begin(rollout *self) {
    start_empty_seats(self, false);
}

void rollout_retry(rollout *self, int32_t seat) {
    start_seat(self, seat, true);
}

void rollout_free(rollout *self) {
    for (size_t seat = 0; seat < COUNT_OF(self->seats); seat++) {
        free(self->seats[seat].cause);
    }
    free(self->cause);
}

/* What becomes of the worlds. */

void rollout_seat_ready(rollout *self, int32_t seat, bool has_room_for_twin) {
    if (self->seats[seat].cause && self->work->routes) {
        log_info("replica %d serves again", seat);
    }
    set_text(&self->seats[seat].cause, NULL);
    self->seats[seat].phase = SEAT_UP;
    /* A twin measures the room for a third, but has itself shown that there is room for two. */
    self->seats[seat].has_room_for_twin = has_room_for_twin || rollout_is_spare(self, seat);
}

void rollout_seat_stopped(rollout *self, int32_t seat) {
    self->seats[seat].phase = SEAT_EMPTY;
}

static void leave_out(rollout *self, int32_t seat, const char *cause) {
    set_text(&self->seats[seat].cause, cause);
    if (self->change != CHANGE_ROLLBACK || count_alive(self) == 0) {
        set_text(&self->cause, cause);
    }
    if (count_alive(self) > 0) {
        log_error("replica %d is left out until the next update or /wake_up: %s", seat, cause);
    }
}

static void roll_back(rollout *self, const char *cause) {
    set_text(&self->cause, cause);
    self->change = CHANGE_ROLLBACK;
}

/* A replica that starts on neither version is at fault itself, or else the old files are no longer what they were.
 * Either way, going back would lose replicas that the new weights keep. */
static void fail_to_roll_back(rollout *self, int32_t seat, const char *cause) {
    bool is_last = count_alive(self) == 1 && !self->seats[seat].cause;
    if (!self->has_turned && (is_last || count_in(self, SEAT_UP, self->next) > 0)) {
        log_warning("the old weights do not start either, so the update goes on: %s", cause);
        self->has_turned = true;
        self->change = CHANGE_UPDATE;
        if (is_last) {
            return;
        }
    }
    leave_out(self, seat, cause);
}

void rollout_seat_gave_up(rollout *self, int32_t seat, const char *cause) {
    bool is_on_target = work_of(self, seat)->model == target_of(self);
    self->seats[seat].phase = SEAT_STOPPING;
    dispatcher_vacate(self->work, seat);
    if (rollout_is_spare(self, seat) && is_on_target) {
        log_warning("the new weights did not start beside the old ones, so they take their place instead: %s", cause);
    } else if (!is_on_target) {
        log_error("%s", cause); /* it was about to be replaced anyway */
    } else if (self->change == CHANGE_UPDATE && !self->has_turned) {
        log_warning("the new weights have failed, so the update is rolled back");
        roll_back(self, cause);
    } else if (self->change == CHANGE_ROLLBACK) {
        fail_to_roll_back(self, seat, cause);
    } else {
        leave_out(self, seat, cause);
    }
}

/* Updates and their rollback, which differ only in the target. */

void rollout_update(rollout *self, const served_model *next) {
    self->change = CHANGE_UPDATE;
    self->next = next;
    self->is_approved = self->has_tried_twin = self->has_turned = false;
}

void rollout_approve(rollout *self, const char *refusal) {
    self->is_approved = true;
    if (refusal) {
        self->has_turned = true;
        roll_back(self, refusal);
    }
}

/* A single replica passes to its spare seat as soon as that is the better way to the target. */
static void switch_seats_if_due(rollout *self) {
    int32_t spare = 1 - self->active;
    if (!self->work->routes && has_world(self, spare) && work_of(self, spare)->model == target_of(self) &&
        (self->seats[spare].phase == SEAT_UP || !has_world(self, self->active))) {
        self->active = spare;
    }
}

/* Starts and stops what serves nobody, and returns whether all of that is over. */
static bool settle_idle_seats(rollout *self) {
    const served_model *target = target_of(self);
    EACH_SEAT (seat, self) {
        if (self->seats[seat].phase == SEAT_STARTING && work_of(self, seat)->model != target) {
            stop_seat(self, seat);
            if (count_alive(self) == 0) {
                set_text(&self->seats[seat].cause, NULL);
            }
        }
    }
    if (count_in(self, SEAT_STOPPING, NULL) > 0) {
        return false;
    }
    bool is_settled = true;
    EACH_SEAT (seat, self) {
        const rollout_seat *each = &self->seats[seat];
        if (each->phase == SEAT_EMPTY && !each->cause && !rollout_is_spare(self, seat)) {
            /* Until the new weights have run somewhere, they are the likeliest cause of a failure. */
            start_seat(self, seat, target == self->model || self->has_turned || count_in(self, SEAT_UP, target) > 0);
        }
        is_settled &= each->phase != SEAT_STARTING;
    }
    return is_settled;
}

/* The last replica that is ready stays in rotation while another is recovering. */
static bool may_take_out(const rollout *self, int32_t seat) {
    bool is_covered = !work_of(self, seat)->is_ready || count_in(self, SEAT_UP, NULL) == 1;
    EACH_SEAT (other, self) {
        is_covered |= other != seat && work_of(self, other)->is_ready;
    }
    return is_covered;
}

/* The one that is draining already, or else the one with the least to finish. -1 if there is none for now. */
static int32_t next_to_take_out(const rollout *self) {
    int32_t best = -1;
    size_t least = SIZE_MAX;
    EACH_SEAT (seat, self) {
        const dispatch_seat *work = work_of(self, seat);
        size_t cost = work->is_draining ? 0 : 1 + open_generations_count(&work->open);
        if (self->seats[seat].phase == SEAT_UP && work->model != target_of(self) && may_take_out(self, seat) &&
            cost < least) {
            best = seat;
            least = cost;
        }
    }
    return best;
}

static void drain_only(rollout *self, int32_t chosen) {
    EACH_SEAT (seat, self) {
        work_of(self, seat)->is_draining = seat == chosen;
    }
    dispatcher_balance(self->work, 0);
}

static void stop_if_drained(rollout *self, int32_t seat) {
    const dispatch_seat *work = work_of(self, seat);
    bool has_heir = false;
    EACH_SEAT (other, self) {
        has_heir |= other != seat && work_of(self, other)->is_ready && work_of(self, other)->model == work->model;
    }
    if (open_generations_count(&work->open) > 0) {
        return;
    }
    if (has_heir || !dispatcher_needs_model(self->work, work->model)) {
        stop_seat(self, seat);
    } else {
        dispatcher_unblock(self->work);
    }
}

static bool start_twin(rollout *self) {
    bool may = !self->work->routes && self->change == CHANGE_UPDATE && !self->has_tried_twin &&
               self->seats[self->active].has_room_for_twin && work_of(self, self->active)->is_ready;
    self->has_tried_twin = true;
    if (may) {
        start_seat(self, 1 - self->active, false);
    }
    return may;
}

/* Returns whether every replica that is not left out serves the target. */
static bool roll(rollout *self) {
    if (self->change == CHANGE_UPDATE && self->has_turned &&
        count_in(self, SEAT_UP, self->model) == count_alive(self)) {
        self->change = CHANGE_ROLLBACK; /* the replicas that spoke for the new weights have failed as well */
    }
    switch_seats_if_due(self);
    const served_model *other = self->change == CHANGE_UPDATE ? self->model : self->next;
    bool is_settled = settle_idle_seats(self), has_other = count_in(self, SEAT_UP, other) > 0;
    if (!has_other) {
        dispatcher_abandon(self->work, other);
    }
    int32_t seat = is_settled && has_other && !start_twin(self) ? next_to_take_out(self) : -1;
    drain_only(self, seat);
    if (seat >= 0) {
        stop_if_drained(self, seat);
    }
    return is_settled && !has_other;
}

static rollout_news advance_update(rollout *self) {
    if (!self->is_approved || (!self->is_asleep && !roll(self))) {
        return ROLLOUT_NO_NEWS;
    }
    bool has_failed = self->change == CHANGE_ROLLBACK;
    dispatcher_abandon(self->work, has_failed ? self->next : self->model);
    self->model = target_of(self);
    self->next = NULL;
    self->change = CHANGE_NONE;
    if (!has_failed && !self->is_asleep) {
        start_empty_seats(self, true);
    }
    return has_failed ? ROLLOUT_CHANGE_FAILED : ROLLOUT_CHANGED;
}

/* Sleep. */

void rollout_sleep(rollout *self) {
    self->change = CHANGE_SLEEP;
    dispatcher_set_gate(self->work, true);
}

static rollout_news advance_sleep(rollout *self) {
    if (!self->is_asleep && dispatcher_has_early_requests(self->work)) {
        dispatcher_unblock(self->work);
        return ROLLOUT_NO_NEWS;
    }
    EACH_SEAT (seat, self) {
        if (has_world(self, seat)) {
            stop_seat(self, seat);
        }
    }
    if (count_in(self, SEAT_STOPPING, NULL) > 0) {
        return ROLLOUT_NO_NEWS;
    }
    self->change = CHANGE_NONE;
    self->is_asleep = true;
    return ROLLOUT_CHANGED;
}

void rollout_wake(rollout *self) {
    self->change = CHANGE_WAKE;
    dispatcher_set_gate(self->work, false);
    start_empty_seats(self, true);
}

static rollout_news advance_wake(rollout *self) {
    bool has_woken = count_in(self, SEAT_UP, NULL) > 0;
    EACH_SEAT (seat, self) {
        const rollout_seat *each = &self->seats[seat];
        if (has_woken ? each->phase == SEAT_STARTING && !each->cause : each->phase != SEAT_EMPTY) {
            return ROLLOUT_NO_NEWS;
        }
    }
    self->change = CHANGE_NONE;
    self->is_asleep = !has_woken;
    if (has_woken) {
        return ROLLOUT_CHANGED;
    }
    /* Most likely a trainer still holds the memory, which is no replica's fault. */
    EACH_SEAT (seat, self) {
        set_text(&self->seats[seat].cause, NULL);
    }
    dispatcher_set_gate(self->work, true);
    return ROLLOUT_CHANGE_FAILED;
}

rollout_news rollout_advance(rollout *self) {
    /* A sleep that has begun to stop the worlds may have stopped one that was left out and starting again. */
    bool is_going_to_sleep = self->change == CHANGE_SLEEP && !dispatcher_has_early_requests(self->work);
    if (!self->is_asleep && !is_going_to_sleep && count_alive(self) == 0) {
        return ROLLOUT_NONE_LEFT;
    }
    switch (self->change) {
    case CHANGE_UPDATE:
    case CHANGE_ROLLBACK:
        return advance_update(self);
    case CHANGE_SLEEP:
        return advance_sleep(self);
    case CHANGE_WAKE:
        return advance_wake(self);
    default:
        return ROLLOUT_NO_NEWS;
    }
}
