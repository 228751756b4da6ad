/* A queue for a few threads that all API keys share. Each key has a line of its own, and goes to the back of the round
 * when one of its jobs starts or ends. So however much one key sends, another waits for no more than one round.
 *
 * Within a line, jobs start in the order in which they would end if they shared one thread equally, which is weighted
 * fair queueing: cheap jobs pass costly ones without starving them. Jobs without a cost start in order of arrival.
 *
 * Pure, for one thread at a time. The caller owns the queue and the tickets, and bounds their number. A queue in which
 * nothing waits or runs has nothing to free. */
#pragma once

#include <stdint.h>
#include <sys/queue.h>

#include "lib/base/map.h"

/* The caller sets the first three fields and zeroes the rest. It must not move while it waits. */
typedef struct key_ticket {
    uint64_t tenant;
    void *context;
    size_t cost;           /* in any unit that is proportional to the job's time, or 0 */
    uint64_t due;          /* its line's progress at which it would end */
    struct key_line *line; /* NULL unless it waits */
    TAILQ_ENTRY(key_ticket) link;
} key_ticket;

typedef struct {
    size_t max_running, max_running_for_key;
    size_t running; /* the caller may read this */
    map by_tenant;
    TAILQ_HEAD(, key_line) lines; /* the next to be served is first */
} key_queue;

/* The queue must not move afterwards. */
void key_queue_init(key_queue *out, size_t max_running, size_t max_running_for_key);
void key_queue_add(key_queue *self, key_ticket *ticket);
/* A ticket that does not wait is ignored. */
void key_queue_remove(key_queue *self, key_ticket *ticket);

/* Takes the next ticket out, and counts its key as running one more job; or gives NULL. A line whose first ticket
 * `may_start` rejects is passed over. `may_start` may be NULL, and leaves the queue alone. */
key_ticket *key_queue_start_next(key_queue *self, bool (*may_start)(const key_ticket *ticket));
/* One of that key's jobs has ended. */
void key_queue_finish(key_queue *self, uint64_t tenant);
