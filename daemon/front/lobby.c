#include "daemon/front/lobby.h"

#include <stdlib.h>

#include "lib/base/mem.h"

struct lobby_seat {
    TAILQ_ENTRY(lobby_seat) links;
    lobby *owner;
    http_exchange *exchange;
};

void lobby_open(lobby *self) {
    self->is_open = true;
    TAILQ_INIT(&self->seats);
}

static void vacate(void *context) {
    struct lobby_seat *seat = context;
    TAILQ_REMOVE(&seat->owner->seats, seat, links);
    free(seat);
}

void lobby_seat(lobby *self, http_exchange *exchange) {
    struct lobby_seat *seat = mem_alloc(1, sizeof *seat);
    *seat = (struct lobby_seat){.owner = self, .exchange = exchange};
    TAILQ_INSERT_TAIL(&self->seats, seat, links);
    http_watch(exchange, vacate, seat);
}

void lobby_close(lobby *self, void (*handle)(void *context, http_exchange *exchange), void *context) {
    struct lobby_seat *seat = TAILQ_FIRST(&self->seats);
    *self = (lobby){0};
    while (seat) {
        struct lobby_seat *next = TAILQ_NEXT(seat, links);
        http_watch(seat->exchange, NULL, NULL);
        handle(context, seat->exchange);
        free(seat);
        seat = next;
    }
}
