/* One collective at one size, on one rank: how to make it, and whether its result is right. It belongs to the thread
 * that opened the backend, and every call is collective. */
#pragma once

#include "daemon/rank/doctor/pattern.h"
#include "lib/backend/backend.h"
#include "lib/model/model.h"

/* A case's size is in rows, each as long as 4096 values in bf16. */
enum { CASE_ROW_BYTES = 8192, CASE_MAX_ROWS = 512 };

/* What all the cases of a rank use. */
typedef struct {
    const backend_interface *interface;
    const backend_options *options;
    model_progress *progress;
    backend *device;
    void *data, *output, *residual, *norm; /* on the device */
    char *staging;                         /* on the host */
    pattern given, expected;
} case_fixture;

typedef struct {
    case_fixture *fixture;
    collective_kind kind; /* COLLECTIVE_SEND stands for sending to the next rank and receiving from the one before */
    reduction reduction;
    bool fused; /* the backend's `reduce`, in place of `kind` */
    bool all_stages;
    dtype type;   /* when fused, that of the activations */
    size_t bytes; /* of the whole result; when fused, a number of rows */
    int32_t repeats;
} collective_case;

/* Opens the device. The caller has set the first three fields and zeroed the rest. Only an open fixture is closed. */
MUST_USE status case_fixture_open(case_fixture *self);
void case_fixture_close(case_fixture *self);

rank_group collective_case_ranks(const collective_case *self);
/* Runs it once on known values. A wrong result is no error, but is described in *wrong for the caller to free. */
MUST_USE status collective_case_check(collective_case *self, status *wrong);
/* Before each collective_case_run. The case must not move until then. */
MUST_USE status collective_case_prepare(collective_case *self, int32_t repeats);
/* Returns when the device has finished. */
MUST_USE status collective_case_run(const collective_case *self);
