#include "lib/backend/cpu/thread_pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <omp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lib/base/mem.h"

/* Longer than the gap between two operations, which is shorter than waking a thread takes. */
static const double SPIN_SECONDS = 100e-6;

static void await_ring(thread_pool_bell *bell, unsigned seen) {
    double deadline = omp_get_wtime() + SPIN_SECONDS;
    while (atomic_load(&bell->rings) == seen) {
        if (omp_get_wtime() > deadline) {
            /* A ringer that misses this sleeper has already changed `rings`, so the kernel does not let it sleep. */
            atomic_fetch_add(&bell->sleepers, 1);
            syscall(SYS_futex, &bell->rings, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
            atomic_fetch_sub(&bell->sleepers, 1);
        }
    }
}

static void ring(thread_pool_bell *bell) {
    atomic_fetch_add(&bell->rings, 1);
    if (atomic_load(&bell->sleepers)) {
        syscall(SYS_futex, &bell->rings, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
    }
}

/* Claims shrink as the job runs out, so that threads stream long runs of memory and still finish together. The job is
 * read only after a claim: it cannot be replaced while that claim is unfinished. */
static void work(thread_pool *self, int32_t thread) {
    int left = atomic_load(&self->unclaimed);
    while (left > 0) {
        int claim = DIVIDE_UP(left, 2 * self->size);
        if (!atomic_compare_exchange_weak(&self->unclaimed, &left, left - claim)) {
            continue;
        }
        int32_t first = self->task_count - left;
        for (int32_t index = first; index < first + claim; index++) {
            self->task(self->context, index, thread);
        }
        if (atomic_fetch_sub(&self->unfinished, claim) == claim) {
            ring(&self->finished);
        }
        left = atomic_load(&self->unclaimed);
    }
}

static void stand_by(thread_pool *self, int32_t thread) {
    for (;;) {
        unsigned seen = atomic_load(&self->posted.rings);
        if (atomic_load(&self->dismissed)) {
            return;
        }
        work(self, thread);
        await_ring(&self->posted, seen);
    }
}

status thread_pool_lead(thread_pool *self, int32_t size, status (*lead)(void *context), void *context) {
    status result = STATUS_OK;
    self->size = size;
    atomic_store(&self->dismissed, false);
#pragma omp parallel num_threads(size)
    if (omp_get_thread_num() == 0) {
        result = lead(context);
        atomic_store(&self->dismissed, true);
        ring(&self->posted);
    } else {
        stand_by(self, omp_get_thread_num());
    }
    return result;
}

void thread_pool_run(thread_pool *self, int32_t count, thread_pool_task *task, void *context) {
    if (count <= 1 || self->size == 1) {
        for (int32_t index = 0; index < count; index++) {
            task(context, index, 0);
        }
        return;
    }
    unsigned seen = atomic_load(&self->finished.rings);
    self->task = task;
    self->context = context;
    self->task_count = count;
    atomic_store(&self->unfinished, count);
    atomic_store(&self->unclaimed, count);
    ring(&self->posted);
    work(self, 0);
    await_ring(&self->finished, seen);
}
