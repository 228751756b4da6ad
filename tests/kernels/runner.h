/* An open backend on which scenes are played, through the public interface alone. The main thread owns it. */
#pragma once

#include "tests/kernels/scene.h"

typedef struct {
    const backend_interface *api;
    backend *device;
    subject_facts facts;
    char *memory; /* a backend frees nothing before it closes, so every scene is carved from this */
} runner;

MUST_USE status runner_open(runner *self, backend_kind kind);
void runner_close(runner *self);
/* After an error. A launch that was refused leaves a GPU usable, and a kernel that faulted does not. */
bool runner_still_works(runner *self);
bool runner_supports(backend_kind kind, const shape *wanted);

/* Plays the batch in steps of up to `chunk_rows`, into a started outcome. A damaged guard is an error. */
MUST_USE status runner_play(runner *self, const scene *from, int32_t chunk_rows, outcome *out);
/* The best time of one call, among calls that follow each other within a step and find their inputs out of cache. */
MUST_USE status runner_time(runner *self, const scene *from, double *seconds);
