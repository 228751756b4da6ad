/* A rank's step thread, as its loop thread sees it. It does all that blocks: it opens the checkpoint, the backend and
 * the model, runs the steps, and closes the model. The functions and callbacks here run on the loop thread. */
#pragma once

#include <uv.h>

#include "daemon/net/address.h"
#include "daemon/net/credentials.h"
#include "daemon/rank/steps.h"

typedef struct worker worker;

typedef struct {
    void *context;
    /* The step thread waits until these two are answered, by worker_joined and worker_gathered. */
    void (*join)(void *context, const credentials *own);
    void (*gather)(void *context, str mine);
    void (*ready)(void *context, const ready_message *ready);
    /* Once for each plan pushed, in order. Only the last stage has results. */
    void (*finished)(void *context, const step_results *results);
    /* Once for each adapter that the front sent, in order. */
    void (*placed)(void *context);
    /* The callee owns `cause`. The process can then only be ended. */
    void (*failed)(void *context, status cause);
    /* After steps_finish: the model is closed, and the loop frees the worker. */
    void (*closed)(void *context);
    /* Only in a test of the collectives: the next line of the doctor's report. */
    void (*doctor_line)(void *context, str doctor_line);
} worker_callbacks;

/* The settings are copied. */
MUST_USE status worker_start(worker **out, uv_loop_t *loop, const settings_message *settings,
                             const worker_callbacks *callbacks);

/* `local` is where the other ranks reach this one. */
void worker_joined(worker *self, const net_address *local);
MUST_USE status worker_gathered(worker *self, str all);

/* For pushing plans and finishing. */
steps *worker_steps(worker *self);
/* All but resident_bytes. */
heartbeat_message worker_heartbeat(worker *self);
