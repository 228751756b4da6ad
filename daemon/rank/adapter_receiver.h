/* A rank's thread for adapters. It takes them one at a time from a socket of their own, puts each in the pool while
 * steps go on, and keeps no copy. */
#pragma once

#include <pthread.h>

#include "daemon/rank/steps.h"

/* The owner zeroes it. Any thread may read the last three fields. */
typedef struct {
    pthread_t thread;
    int socket;
    model_runner *runner;
    steps *queue;
    steps_notify *notify;
    void *context;

    _Atomic uint64_t placed;
    _Atomic uint64_t ticks; /* grows every few MiB that are read or placed */
    atomic_bool busy;       /* with an adapter, so `ticks` ought to grow */
} adapter_receiver;

/* On the step thread. `socket` blocks, and stays the caller's. `notify` is called on the new thread whenever `placed`
 * has grown, or with its last word, an error. */
MUST_USE status adapter_receiver_start(adapter_receiver *self, int socket, model_runner *runner, steps *queue,
                                       steps_notify *notify, void *context);
/* After steps_run has returned, and before the model is closed. An adapter that has not arrived whole is dropped. */
void adapter_receiver_stop(adapter_receiver *self);
