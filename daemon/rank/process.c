#include "daemon/rank/process.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "daemon/net/child.h"
#include "daemon/rank/leader.h"
#include "daemon/rank/worker.h"

/* Whoever sends SIGTERM to all the daemon's processes means an orderly stop, so the front gets time to order one. */
enum { TERMINATE_GRACE_MS = 1000 };

typedef struct {
    uv_loop_t loop;
    uv_timer_t heartbeat, deadline;
    uv_signal_t terminate;
    net_link *front;
    worker *work;
    rendezvous *ranks;
    leader *lead; /* on rank 0, from when it is ready until it stops or fails */
    net_address leader_address;
    uint64_t join_timeout_ms;
    uint64_t stop_ticks;    /* its progress when the deadline for stopping was last set */
    int32_t draining_steps; /* on a leader that is stopping: those whose results have yet to come */
    bool is_leader, under_mps;
    bool gives_results; /* it is the first rank of the last stage */
    engine_settings settings;
    bool joined;  /* until then it has not touched its device */
    bool started; /* its start needs nothing more from the other ranks */
    bool stopping, failed;
} rank_process;

static heartbeat_message current_heartbeat(rank_process *self) {
    return self->work ? worker_heartbeat(self->work) : (heartbeat_message){.phase = STR("starting")};
}

static uint64_t all_ticks(rank_process *self) {
    heartbeat_message beat = current_heartbeat(self);
    return beat.ticks + beat.placing_ticks;
}

static void on_heartbeat(uv_timer_t *timer) {
    rank_process *self = timer->data;
    message beat = {.type = MESSAGE_HEARTBEAT, .heartbeat = current_heartbeat(self)};
    size_t resident_bytes = 0;
    uv_resident_set_memory(&resident_bytes);
    beat.heartbeat.resident_bytes = resident_bytes;
    link_send(self->front, &beat);
}

static void stop_leading(rank_process *self) {
    leader_close(self->lead);
    self->lead = NULL;
}

/* A failed rank stays until the front ends it. Leaving would break the others' connections, and bury the cause under
 * their errors. */
static void fail(void *context, status cause) {
    rank_process *self = context;
    if (self->stopping) {
        log_warning("while stopping: %s", cause->message);
        _exit(EXIT_FAILURE);
    }
    if (!self->failed) {
        self->failed = true;
        stop_leading(self);
        failure_message failure = {cause->code == STATUS_IO, current_heartbeat(self).phase, str_of(cause->message)};
        link_send(self->front, &(message){.type = MESSAGE_FAILURE, .failure = failure});
    }
    status_free(cause);
}

/* Exiting in the middle of work harms MPS as a kill does, so only a rank that gets no further gives up. */
static void on_stop_deadline(uv_timer_t *timer) {
    rank_process *self = timer->data;
    uint64_t ticks = all_ticks(self);
    if (ticks == self->stop_ticks) {
        fail(self, status_fail(STATUS_IO, "its work got no further for %d s", RANK_STOP_MS / 1000));
    }
    self->stop_ticks = ticks;
}

/* The leader sends its stop after its last plan, so all ranks end after the same step. It first waits for that step's
 * results, so that no stage leaves while a later one still needs its rows or its connections. */
static void finish_leading(rank_process *self) {
    if (self->draining_steps > 0) {
        return;
    }
    rendezvous_broadcast(self->ranks, &(message){.type = MESSAGE_STOP});
    steps_finish(worker_steps(self->work));
}

static void begin_stop(rank_process *self) {
    if (self->failed || !self->joined) {
        _exit(self->failed ? EXIT_FAILURE : EXIT_SUCCESS);
    }
    if (self->stopping) {
        return;
    }
    self->stopping = true;
    self->stop_ticks = all_ticks(self);
    uv_timer_start(&self->deadline, on_stop_deadline, RANK_STOP_MS, RANK_STOP_MS);
    if (self->lead) {
        self->draining_steps = leader_steps_in_flight(self->lead);
        stop_leading(self);
        finish_leading(self);
    }
}

static void take_results(rank_process *self, const step_results *results) {
    if (self->lead) {
        leader_retire(self->lead, results);
    } else if (self->draining_steps > 0) {
        self->draining_steps--;
        finish_leading(self);
    }
}

static void on_terminate_grace(uv_timer_t *timer) {
    fail(timer->data, status_fail(STATUS_INVALID, "it was sent SIGTERM; to stop the daemon, signal the front"));
}

static void on_terminate(uv_signal_t *handle, int number) {
    (void)number;
    rank_process *self = handle->data;
    if (!uv_is_active((uv_handle_t *)&self->deadline)) {
        uv_timer_start(&self->deadline, on_terminate_grace, TERMINATE_GRACE_MS, 0);
    }
}

/* From the other ranks. */

static void on_joined(void *context) {
    rank_process *self = context;
    self->joined = true;
    net_address local = rendezvous_local_address(self->ranks);
    worker_joined(self->work, &local);
}

static void on_gathered(void *context, str all) {
    rank_process *self = context;
    status error = worker_gathered(self->work, all);
    if (error) {
        fail(self, error);
    }
}

static status on_leader_message(void *context, message *incoming) {
    rank_process *self = context;
    if (incoming->type == MESSAGE_PLAN) {
        return steps_push(worker_steps(self->work), &incoming->plan);
    }
    if (incoming->type == MESSAGE_MASKS) {
        return steps_push_masks(worker_steps(self->work), &incoming->masks);
    }
    if (incoming->type != MESSAGE_STOP) {
        return link_unexpected(incoming);
    }
    self->started = true;
    begin_stop(self);
    steps_finish(worker_steps(self->work));
    return STATUS_OK;
}

static status on_follower_message(void *context, message *incoming) {
    rank_process *self = context;
    if (incoming->type != MESSAGE_RESULTS || self->gives_results) {
        return link_unexpected(incoming);
    }
    take_results(self, &incoming->results);
    return STATUS_OK;
}

static void on_rank_lost(void *context, status cause) {
    rank_process *self = context;
    if (!self->stopping || !self->started) {
        fail(self, cause);
        return;
    }
    status_free(cause);
    steps_finish(worker_steps(self->work));
}

/* From the step thread. */

static void on_join(void *context, const credentials *own) {
    rank_process *self = context;
    rendezvous_options options = {
        .own = *own,
        .listener = CHILD_LISTENER_FD,
        .leader = self->leader_address,
        .join_timeout_ms = self->join_timeout_ms,
        .context = self,
        .joined = on_joined,
        .gathered = on_gathered,
        .received = self->is_leader ? on_follower_message : on_leader_message,
        .failed = on_rank_lost,
    };
    status error = rendezvous_start(&self->ranks, &self->loop, &options);
    if (error) {
        fail(self, error);
    }
}

static void on_gather(void *context, str mine) {
    rank_process *self = context;
    rendezvous_gather(self->ranks, mine);
}

static void on_ready(void *context, const ready_message *ready) {
    rank_process *self = context;
    self->started = true;
    if (self->is_leader && self->stopping) {
        finish_leading(self);
    } else if (self->is_leader && !self->failed) {
        leader_options options = {self->front, self->ranks, worker_steps(self->work), self, fail, &self->settings};
        self->lead = leader_create(&self->loop, ready, &options);
    }
    on_heartbeat(&self->heartbeat);
    link_send(self->front, &(message){.type = MESSAGE_READY, .ready = *ready});
}

static void on_finished(void *context, const step_results *results) {
    rank_process *self = context;
    if (self->gives_results && self->is_leader) {
        take_results(self, results);
    } else if (self->gives_results) {
        rendezvous_send_to_leader(self->ranks, &(message){.type = MESSAGE_RESULTS, .results = *results});
    }
}

static void on_placed(void *context) {
    rank_process *self = context;
    link_send(self->front, &(message){.type = MESSAGE_PLACED});
}

static void on_doctor_line(void *context, str doctor_line) {
    rank_process *self = context;
    link_send(self->front, &(message){.type = MESSAGE_DOCTOR_LINE, .text = doctor_line});
}

static void on_closed(void *context) {
    rank_process *self = context;
    rendezvous_close(self->ranks);
    link_close(self->front);
    uv_close((uv_handle_t *)&self->terminate, NULL);
    signal(SIGTERM, SIG_IGN);
    uv_close((uv_handle_t *)&self->deadline, NULL);
    uv_close((uv_handle_t *)&self->heartbeat, NULL);
}

/* From the front. */

static void start(rank_process *self, const settings_message *settings) {
    self->is_leader = settings->rank == 0;
    self->gives_results =
        settings->rank == settings->world_size - settings->world_size / settings->engine.pipeline_parallel;
    self->under_mps = settings->under_mps;
    self->settings = settings->engine;
    self->join_timeout_ms = (uint64_t)settings->engine.join_timeout_seconds * 1000;
    self->leader_address.port = settings->rendezvous_port;
    snprintf(self->leader_address.host, sizeof self->leader_address.host, "%.*s", STR_ARG(settings->rendezvous_host));
    if (self->under_mps) {
        child_outlast_parent();
    }
    worker_callbacks callbacks = {self,      on_join, on_gather, on_ready,      on_finished,
                                  on_placed, fail,    on_closed, on_doctor_line};
    status error = worker_start(&self->work, &self->loop, settings, &callbacks);
    if (error) {
        fail(self, error);
    }
    uv_timer_start(&self->heartbeat, on_heartbeat, 0, RANK_HEARTBEAT_MS);
}

static status on_front_message(void *context, message *incoming) {
    rank_process *self = context;
    if (incoming->type == MESSAGE_SETTINGS && !self->work) {
        start(self, &incoming->settings);
    } else if (incoming->type == MESSAGE_STOP) {
        begin_stop(self);
    } else if (incoming->type == MESSAGE_SUBMIT && self->lead) {
        leader_submit(self->lead, &incoming->request);
    } else if (incoming->type == MESSAGE_CANCEL && self->lead) {
        leader_cancel(self->lead, incoming->id);
    } else if (incoming->type == MESSAGE_RESET_CACHE && self->lead) {
        leader_reset_cache(self->lead);
    } else if (incoming->type == MESSAGE_FETCHED && self->lead) {
        leader_fetched(self->lead, &incoming->fetched);
    } else if (!self->failed) {
        return link_unexpected(incoming);
    }
    return STATUS_OK;
}

static void on_front_lost(void *context, status cause) {
    rank_process *self = context;
    self->front = NULL;
    log_error("lost the front: %s", cause->message);
    status_free(cause);
    if (!self->under_mps) {
        _exit(EXIT_FAILURE);
    }
    begin_stop(self);
}

int rank_process_run(void) {
    rank_process self = {0};
    int code = uv_loop_init(&self.loop);
    if (code) {
        log_error("cannot create an event loop: %s", uv_strerror(code));
        return EXIT_FAILURE;
    }
    uv_timer_init(&self.loop, &self.heartbeat);
    uv_timer_init(&self.loop, &self.deadline);
    uv_signal_init(&self.loop, &self.terminate);
    self.heartbeat.data = self.deadline.data = self.terminate.data = &self;
    uv_signal_start(&self.terminate, on_terminate, SIGTERM);
    link_handler handler = {&self, on_front_message, on_front_lost, FRAME_MAX_BYTES};
    self.front = link_adopt(&self.loop, CHILD_LINK_FD, &handler);
    uv_run(&self.loop, UV_RUN_DEFAULT);
    return uv_loop_close(&self.loop) ? EXIT_FAILURE : EXIT_SUCCESS;
}
