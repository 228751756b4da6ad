#include "daemon/front/key_queue.h"

#include <stdlib.h>

#include "lib/base/mem.h"

/* It exists while its key has anything that waits or runs. */
typedef struct key_line {
    uint64_t tenant;
    size_t waiting, running;
    uint64_t progress; /* how far each of its jobs would have got on a shared thread, in units of cost */
    TAILQ_HEAD(ticket_list, key_ticket) tickets; /* by `due` */
    TAILQ_ENTRY(key_line) link;
} key_line;

void key_queue_init(key_queue *out, size_t max_running, size_t max_running_for_key) {
    *out = (key_queue){.max_running = max_running, .max_running_for_key = max_running_for_key};
    TAILQ_INIT(&out->lines);
}

void key_queue_add(key_queue *self, key_ticket *ticket) {
    key_line *line = map_get(&self->by_tenant, MAP_KEY(ticket->tenant));
    if (!line) {
        line = mem_alloc(1, sizeof *line);
        line->tenant = ticket->tenant;
        TAILQ_INIT(&line->tickets);
        TAILQ_INSERT_TAIL(&self->lines, line, link);
        map_put(&self->by_tenant, MAP_KEY(line->tenant), line);
    }
    ticket->line = line;
    ticket->due = line->progress + ticket->cost;
    line->waiting++;
    key_ticket *before = TAILQ_LAST(&line->tickets, ticket_list);
    while (before && before->due > ticket->due) {
        before = TAILQ_PREV(before, ticket_list, link);
    }
    if (before) {
        TAILQ_INSERT_AFTER(&line->tickets, before, ticket, link);
    } else {
        TAILQ_INSERT_HEAD(&line->tickets, ticket, link);
    }
}

static void send_to_back(key_queue *self, key_line *line) {
    TAILQ_REMOVE(&self->lines, line, link);
    TAILQ_INSERT_TAIL(&self->lines, line, link);
}

static void drop_if_idle(key_queue *self, key_line *line) {
    if (line->running + line->waiting > 0) {
        return;
    }
    TAILQ_REMOVE(&self->lines, line, link);
    map_remove(&self->by_tenant, MAP_KEY(line->tenant));
    free(line);
    if (self->by_tenant.count == 0) {
        map_free(&self->by_tenant);
    }
}

void key_queue_remove(key_queue *self, key_ticket *ticket) {
    key_line *line = ticket->line;
    if (line) {
        ticket->line = NULL;
        line->waiting--;
        TAILQ_REMOVE(&line->tickets, ticket, link);
        drop_if_idle(self, line);
    }
}

key_ticket *key_queue_start_next(key_queue *self, bool (*may_start)(const key_ticket *ticket)) {
    if (self->running == self->max_running) {
        return NULL;
    }
    for (key_line *line = TAILQ_FIRST(&self->lines); line; line = TAILQ_NEXT(line, link)) {
        key_ticket *first = TAILQ_FIRST(&line->tickets);
        if (first && line->running < self->max_running_for_key && (!may_start || may_start(first))) {
            self->running++;
            line->running++;
            line->progress += DIVIDE_UP(first->cost, line->waiting);
            send_to_back(self, line);
            key_queue_remove(self, first);
            return first;
        }
    }
    return NULL;
}

void key_queue_finish(key_queue *self, uint64_t tenant) {
    key_line *line = map_get(&self->by_tenant, MAP_KEY(tenant));
    self->running--;
    line->running--;
    send_to_back(self, line);
    drop_if_idle(self, line);
}
