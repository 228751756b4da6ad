/* One collective at one size, on one rank: how to make it, and whether its result is right. It belongs to the thread
 * that opened the backend, and every call is collective. */
#pragma once

#include "daemon/rank/doctor/pattern.h"
#include "lib/backend/backend.h"
#include "lib/model/model.h"

/* A trial's size is in rows, each as long as 4096 values in bf16. */
enum { TRIAL_ROW_BYTES = 8192, TRIAL_MAX_ROWS = 512 };

/* What all the trials of a rank use. */
typedef struct {
    const backend_interface *interface;
    const backend_options *options;
    model_progress *progress;
    backend *device;
    void *data, *output, *residual, *norm; /* on the device */
    char *staged;                          /* on the host */
    pattern given, expected;
} trial_bench;

typedef struct {
    trial_bench *bench;
    collective_kind kind; /* COLLECTIVE_SEND stands for sending to the next rank and receiving from the one before */
    reduction reduction;
    bool fused; /* the backend's `reduce`, in place of `kind` */
    bool all_stages;
    dtype type;   /* when fused, that of the activations */
    size_t bytes; /* of the whole result; when fused, a number of rows */
    int32_t repeats;
} trial;

/* Opens the device. The caller has set the first three fields and zeroed the rest. Only an open bench is closed. */
MUST_USE status trial_bench_open(trial_bench *self);
void trial_bench_close(trial_bench *self);

rank_group trial_ranks(const trial *self);
/* Runs it once on known values. A wrong result is no error, but is described in *wrong for the caller to free. */
MUST_USE status trial_check(trial *self, status *wrong);
/* Before each trial_run. The trial stays where it is until then. */
MUST_USE status trial_prepare(trial *self, int32_t repeats);
/* Returns when the device has finished. */
MUST_USE status trial_run(const trial *self);
