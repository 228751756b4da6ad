#include "daemon/front/startup_queue.h"

#include <stdlib.h>

#include "lib/base/mem.h"

struct startup_queue_entry {
    TAILQ_ENTRY(startup_queue_entry) links;
    startup_queue *owner;
    http_exchange *exchange;
};

void startup_queue_open(startup_queue *self) {
    self->is_open = true;
    TAILQ_INIT(&self->entries);
}

static void on_client_gone(void *context) {
    struct startup_queue_entry *entry = context;
    TAILQ_REMOVE(&entry->owner->entries, entry, links);
    free(entry);
}

void startup_queue_add(startup_queue *self, http_exchange *exchange) {
    struct startup_queue_entry *entry = mem_alloc(1, sizeof *entry);
    *entry = (struct startup_queue_entry){.owner = self, .exchange = exchange};
    TAILQ_INSERT_TAIL(&self->entries, entry, links);
    http_watch(exchange, on_client_gone, entry);
}

void startup_queue_close(startup_queue *self, void (*handle)(void *context, http_exchange *exchange), void *context) {
    struct startup_queue_entry *entry = TAILQ_FIRST(&self->entries);
    *self = (startup_queue){0};
    while (entry) {
        struct startup_queue_entry *next = TAILQ_NEXT(entry, links);
        http_watch(entry->exchange, NULL, NULL);
        handle(context, entry->exchange);
        free(entry);
        entry = next;
    }
}
