#include "daemon/commands/doctor.h"

#include <signal.h>
#include <sodium.h>
#include <stdio.h>

#include "daemon/cluster/node/node.h"
#include "daemon/cluster/terms.h"
#include "daemon/cluster/world.h"
#include "daemon/commands/survey.h"

static const int STOP_SIGNALS[] = {SIGTERM, SIGINT};

typedef struct {
    uv_loop_t loop;
    uv_signal_t signals[COUNT_OF(STOP_SIGNALS)];
    world *ranks;
    status error;
} visit;

/* A rank is ready only once it has been examined, and has found nothing wrong. */
static void on_ready(void *context, const plan_limits *limits) {
    (void)limits;
    const visit *self = context;
    world_stop(self->ranks);
}

static void on_finding(void *context, str finding) {
    (void)context;
    printf("%.*s\n", STR_ARG(finding));
}

static void on_failed(void *context, const char *cause) {
    visit *self = context;
    self->error = status_fail(STATUS_DEVICE, "%s", cause);
}

static void on_stopped(void *context) {
    visit *self = context;
    for (size_t i = 0; i < COUNT_OF(self->signals); i++) {
        uv_close((uv_handle_t *)&self->signals[i], NULL);
    }
}

static void on_signal(uv_signal_t *handle, int number) {
    (void)number;
    visit *self = handle->data;
    if (world_get_status(self->ranks)->state == WORLD_STARTING) {
        self->error = status_fail(STATUS_IO, "interrupted before the collectives were examined");
        world_stop(self->ranks);
    }
}

static status examine_world(const config *settings, const placement *ranks) {
    visit self = {0};
    int code = uv_loop_init(&self.loop);
    if (code) {
        return status_fail(STATUS_IO, "cannot create the event loop: %s", uv_strerror(code));
    }
    world_callbacks callbacks = {
        .context = &self, .ready = on_ready, .failed = on_failed, .stopped = on_stopped, .finding = on_finding};
    char *terms = terms_describe(settings, ranks, NULL);
    self.error = world_start(&self.ranks, &self.loop, settings, ranks, NULL, terms, NULL, &callbacks);
    free(terms);
    for (size_t i = 0; i < COUNT_OF(self.signals) && !self.error; i++) {
        uv_signal_init(&self.loop, &self.signals[i]);
        self.signals[i].data = &self;
        uv_signal_start(&self.signals[i], on_signal, STOP_SIGNALS[i]);
    }
    uv_run(&self.loop, UV_RUN_DEFAULT);
    world_free(self.ranks);
    uv_loop_close(&self.loop);
    return self.error;
}

status doctor_run(const config *settings) {
    if (sodium_init() < 0) {
        return status_fail(STATUS_IO, "cannot initialise libsodium");
    }
    signal(SIGPIPE, SIG_IGN);
    setvbuf(stdout, NULL, _IOLBF, 0); /* so that what precedes a stall can be read during it */
    survey machine = survey_machine(settings);
    config bare = *settings;
    bare.model.path = bare.lora.directory = NULL;
    bare.adapters.count = 0;
    bare.engine.has_adapters = false;
    bool is_first_node = settings->world.node_rank == 0;
    if (machine.can_form) {
        TRY(is_first_node ? examine_world(&bare, &machine.ranks) : node_examine(&bare, &machine.ranks));
    }
    if (machine.faults) {
        return status_fail(STATUS_DEVICE, "found %d fault%s%s; see the report for what to do", machine.faults,
                           machine.faults == 1 ? "" : "s", machine.can_form ? "" : ", and did not form the world");
    }
    puts(is_first_node ? "\nNo fault found." : "\nNo fault found on this machine. Node 0 reports on the collectives.");
    return STATUS_OK;
}
