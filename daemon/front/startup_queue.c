#include "daemon/front/startup_queue.h"

#include <stdlib.h>

#include "lib/base/mem.h"

struct startup_queue_seat {
    TAILQ_ENTRY(startup_queue_seat) links;
    startup_queue *owner;
    http_exchange *exchange;
};

void startup_queue_open(startup_queue *self) {
    self->is_open = true;
    TAILQ_INIT(&self->seats);
}

static void vacate(void *context) {
    struct startup_queue_seat *seat = context;
    TAILQ_REMOVE(&seat->owner->seats, seat, links);
    free(seat);
}

void startup_queue_seat(startup_queue *self, http_exchange *exchange) {
    struct startup_queue_seat *seat = mem_alloc(1, sizeof *seat);
    *seat = (struct startup_queue_seat){.owner = self, .exchange = exchange};
    TAILQ_INSERT_TAIL(&self->seats, seat, links);
    http_watch(exchange, vacate, seat);
}

void startup_queue_close(startup_queue *self, void (*handle)(void *context, http_exchange *exchange), void *context) {
    struct startup_queue_seat *seat = TAILQ_FIRST(&self->seats);
    *self = (startup_queue){0};
    while (seat) {
        struct startup_queue_seat *next = TAILQ_NEXT(seat, links);
        http_watch(seat->exchange, NULL, NULL);
        handle(context, seat->exchange);
        free(seat);
        seat = next;
    }
}
