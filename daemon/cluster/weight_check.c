#include "daemon/cluster/weight_check.h"

#include "daemon/net/handle.h"
#include "daemon/systemd/notify.h"
#include "lib/hub/progress.h"

enum { POLL_MS = 5 };

struct weight_check {
    uv_timer_t timer; /* runs while there is something to wait for */
    const served_model *model;
    weight_check_callbacks callbacks;
    bool is_hashed; /* the first reading is over, and has been announced */
    bool has_begun;

    /* Of the present start. */
    digest *reading;     /* which may be the model's own; NULL once there is a verdict */
    bool matches;        /* `reading` has found the first bytes */
    bool is_loaded;      /* weight_check_confirm was called */
    bool is_repeated;    /* `reading` began after that */
    const char *written; /* a file that was written to before that, or NULL */

    /* Counted in polls, so that a pause of this process is no stall. */
    uint64_t stalled_ms, stall_limit_ms;
    int64_t seen_bytes;
};

static void drop_reading(weight_check *self) {
    if (self->reading != self->model->digest) {
        digest_free(self->reading);
    }
    self->reading = NULL;
    self->matches = false;
}

static status read_again(weight_check *self) {
    drop_reading(self);
    return digest_start(&self->reading, self->model->checkpoint, STR(""));
}

static void doubt(weight_check *self, status cause) {
    drop_reading(self);
    self->callbacks.doubted(self->callbacks.context, cause);
}

static void refuse(weight_check *self, status cause) {
    drop_reading(self);
    uv_timer_stop(&self->timer);
    self->callbacks.refused(self->callbacks.context, cause);
}

static void announce(weight_check *self) {
    const served_model *model = self->model;
    status error = digest_wait(model->digest, NULL);
    if (error) {
        refuse(self, error);
        return;
    }
    digest_progress done = digest_poll(model->digest);
    if (!model->notes->is_announced) {
        log_info("the model is %s%s%s, with the content hash %s (%s read in %.2f s)", model->folder,
                 *model->commit ? ", the hub's commit " : "", model->commit, model->content_hash,
                 hub_size_text(done.total_bytes).text, done.seconds);
        if (model->drafter.folder) {
            log_info("its drafter is %s, of the kind %s", model->drafter.folder,
                     drafter_kind_name(model->drafter.architecture->spec.drafter.kind));
        }
    }
    self->is_hashed = model->notes->is_announced = true;
    if (self->callbacks.hashed) {
        self->callbacks.hashed(self->callbacks.context);
    }
}

static void compare(weight_check *self) {
    status error = digest_compare(self->reading, self->model->digest, NULL);
    self->matches = !error;
    if (error && error->code == STATUS_INVALID) {
        status advised = status_fail(STATUS_INVALID,
                                     "%s, and ranks never load other weights. Start the daemon again to serve what "
                                     "is there now, or while it runs, update the weights",
                                     error->message);
        status_free(error);
        refuse(self, advised);
    } else if (error) {
        doubt(self, error);
    }
}

/* A file that was only renamed, deleted or given another mode has a new stamp too, so a second reading decides. After a
 * write, even equal bytes do not say what the ranks have seen in between. */
static void conclude(weight_check *self) {
    file_stamp before = digest_poll(self->reading).stamp, after = digest_stamp_now(self->model->checkpoint);
    if (!self->is_repeated && (before.is_fresh || after.value != before.value)) {
        self->is_repeated = true;
        self->written = after.writes != before.writes ? after.latest : NULL;
        status error = read_again(self);
        if (error) {
            doubt(self, error);
        }
    } else if (self->written) {
        doubt(self, status_fail(STATUS_IO, "%s was written to while the ranks loaded it", self->written));
    } else {
        drop_reading(self);
        self->model->notes->is_spent = true;
        self->callbacks.passed(self->callbacks.context);
    }
}

/* The ranks' watchdog cannot see this work, and they may be idle by now. */
static void watch_progress(weight_check *self, int64_t done_bytes) {
    self->stalled_ms = done_bytes == self->seen_bytes ? self->stalled_ms + POLL_MS : 0;
    self->seen_bytes = done_bytes;
    if (self->stalled_ms == 0) {
        notify_waiting();
    } else if (self->stalled_ms >= self->stall_limit_ms) {
        refuse(self,
               status_fail(STATUS_IO, "hashing the weights in %s got no further for %g s. Look for a stalled disk",
                           self->model->folder, (double)self->stall_limit_ms / 1000));
    }
}

/* One step at a time, since any callback may close the check. */
static void on_poll(uv_timer_t *timer) {
    weight_check *self = timer->data;
    digest *awaited = !self->is_hashed ? self->model->digest : self->matches ? NULL : self->reading;
    digest_progress now = awaited ? digest_poll(awaited) : (digest_progress){0};
    if (awaited && !now.is_over) {
        watch_progress(self, now.done_bytes);
    } else if (!self->is_hashed) {
        announce(self);
    } else if (awaited) {
        compare(self);
    } else if (self->matches && self->is_loaded) {
        conclude(self);
    } else {
        uv_timer_stop(timer);
    }
}

static void start_polling(weight_check *self) {
    uv_timer_start(&self->timer, on_poll, 0, POLL_MS);
}

weight_check *weight_check_create(uv_loop_t *loop, const config *settings, const served_model *model,
                                  const weight_check_callbacks *callbacks) {
    weight_check *self = mem_alloc(1, sizeof *self);
    uint64_t seconds = MAX_OF(settings->engine.step_timeout_seconds, settings->engine.join_timeout_seconds);
    *self = (weight_check){.model = model,
                           .callbacks = *callbacks,
                           .reading = model->notes->is_spent ? NULL : model->digest,
                           .stall_limit_ms = seconds * 1000};
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
    start_polling(self);
    return self;
}

void weight_check_close(weight_check *self) {
    if (self) {
        drop_reading(self);
        handle_close_and_free(&self->timer);
    }
}

/* The first start needs no reading but the first. A later one keeps a reading that is under way: ranks that fail on a
 * damaged file would otherwise restart faster than any reading could name it. */
status weight_check_begin(weight_check *self) {
    if (!self) {
        return STATUS_OK;
    }
    digest_progress last = self->reading ? digest_poll(self->reading) : (digest_progress){0};
    bool is_of_use = self->reading && (!self->has_begun || !last.is_over) &&
                     last.stamp.value == digest_stamp_now(self->model->checkpoint).value;
    self->has_begun = true;
    self->is_loaded = self->is_repeated = false;
    start_polling(self);
    return is_of_use ? STATUS_OK : read_again(self);
}

void weight_check_confirm(weight_check *self) {
    self->is_loaded = true;
    self->written = NULL;
    start_polling(self);
}
