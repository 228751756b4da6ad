#include "daemon/commands/doctor.h"

#include <signal.h>
#include <sodium.h>
#include <stdio.h>

#include "daemon/cluster/node/node.h"
#include "daemon/cluster/router.h"
#include "daemon/commands/machine_report.h"

static const int STOP_SIGNALS[] = {SIGTERM, SIGINT};

typedef struct {
    uv_loop_t loop;
    uv_signal_t signals[COUNT_OF(STOP_SIGNALS)];
    router *ranks;
    status error;
} doctor_run_state;

/* A rank is ready only once it has tested its collectives, and has found nothing wrong. */
static void on_ready(void *context, const plan_limits *limits) {
    (void)limits;
    const doctor_run_state *self = context;
    router_stop(self->ranks);
}

static void on_doctor_line(void *context, str doctor_line) {
    (void)context;
    printf("%.*s\n", STR_ARG(doctor_line));
}

static void on_failed(void *context, const char *cause) {
    doctor_run_state *self = context;
    self->error = status_fail(STATUS_DEVICE, "%s", cause);
}

static void on_stopped(void *context) {
    doctor_run_state *self = context;
    for (size_t i = 0; i < COUNT_OF(self->signals); i++) {
        uv_close((uv_handle_t *)&self->signals[i], NULL);
    }
}

static void on_signal(uv_signal_t *handle, int number) {
    (void)number;
    doctor_run_state *self = handle->data;
    if (router_get_status(self->ranks)->state == WORLD_STARTING) {
        self->error = status_fail(STATUS_IO, "interrupted before the collectives were examined");
        router_stop(self->ranks);
    }
}

static status test_collectives(const config *settings, const placement *ranks) {
    doctor_run_state self = {0};
    int code = uv_loop_init(&self.loop);
    if (code) {
        return status_fail(STATUS_IO, "cannot create the event loop: %s", uv_strerror(code));
    }
    router_callbacks callbacks = {
        .context = &self, .ready = on_ready, .failed = on_failed, .stopped = on_stopped, .doctor_line = on_doctor_line};
    self.error = router_start(&self.ranks, &self.loop, settings, ranks, NULL, NULL, &callbacks);
    for (size_t i = 0; i < COUNT_OF(self.signals) && !self.error; i++) {
        uv_signal_init(&self.loop, &self.signals[i]);
        self.signals[i].data = &self;
        uv_signal_start(&self.signals[i], on_signal, STOP_SIGNALS[i]);
    }
    uv_run(&self.loop, UV_RUN_DEFAULT);
    router_free(self.ranks);
    uv_loop_close(&self.loop);
    return self.error;
}

status doctor_run(const config *settings) {
    if (sodium_init() < 0) {
        return status_fail(STATUS_IO, "cannot initialise libsodium");
    }
    signal(SIGPIPE, SIG_IGN);
    setvbuf(stdout, NULL, _IOLBF, 0); /* so that what precedes a stall can be read during it */
    machine_report machine = machine_report_print(settings);
    config bare = *settings;
    bare.model.path = bare.lora.directory = NULL;
    bare.adapters.count = 0;
    bare.engine.has_adapters = false;
    bool is_first_node = settings->world.node_rank == 0;
    if (machine.can_form) {
        TRY(is_first_node ? test_collectives(&bare, &machine.ranks) : node_test_collectives(&bare, &machine.ranks));
    }
    if (machine.faults) {
        return status_fail(STATUS_DEVICE, "found %d fault%s%s; see the report for what to do", machine.faults,
                           machine.faults == 1 ? "" : "s", machine.can_form ? "" : ", and did not form the world");
    }
    puts(is_first_node ? "\nNo fault found." : "\nNo fault found on this machine. Node 0 reports on the collectives.");
    return STATUS_OK;
}
