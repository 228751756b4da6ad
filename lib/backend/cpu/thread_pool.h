/* The threads that share a step's work. One leader posts jobs, and works on them too.
 *
 * A step is one OpenMP region, not one for each operation: OpenMP's barriers wait for every thread, which costs a time
 * slice each on a busy machine. A job waits only for the threads that took a part of it. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "lib/base/status.h"

/* `thread` is below the thread pool's size, and picks scratch memory. */
typedef void thread_pool_task(void *context, int32_t index, int32_t thread);

/* A counter on whose change a thread can wait. */
typedef struct {
    atomic_uint rings, sleepers;
} thread_pool_bell;

/* A zeroed thread pool is ready for thread_pool_lead. */
typedef struct {
    int32_t size;
    thread_pool_task *task;
    void *context;
    int32_t task_count;
    atomic_int unclaimed, unfinished;
    atomic_bool dismissed;
    thread_pool_bell posted, finished;
} thread_pool;

/* Calls `lead` on this thread, with `size` - 1 others standing by. They sleep between calls. */
MUST_USE status thread_pool_lead(thread_pool *self, int32_t size, status (*lead)(void *context), void *context);
/* Within `lead`: runs tasks [0, count), and returns when all are done. A thread takes runs of neighbouring tasks. */
void thread_pool_run(thread_pool *self, int32_t count, thread_pool_task *task, void *context);
