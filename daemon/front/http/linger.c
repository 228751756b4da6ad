#include "daemon/front/http/linger.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "daemon/net/handle.h"
#include "lib/base/mem.h"

enum { LINGER_MS = 5000, DISCARD_BYTES = 1 << 16 };

typedef struct lingering_socket {
    struct lingering_socket **slot;
    int socket;
    uv_poll_t readable;
    uv_timer_t deadline;
} lingering_socket;

static void on_poll_closed(uv_handle_t *handle) {
    lingering_socket *self = handle->data;
    close(self->socket);
    handle_close_and_free(&self->deadline);
}

static void finish(lingering_socket *self) {
    *self->slot = NULL;
    uv_timer_stop(&self->deadline);
    uv_close((uv_handle_t *)&self->readable, on_poll_closed);
}

static void on_deadline(uv_timer_t *timer) {
    finish(timer->data);
}

static void on_readable(uv_poll_t *poll, int failure, int events) {
    (void)events;
    lingering_socket *self = poll->data;
    char discarded[DISCARD_BYTES];
    ssize_t bytes = failure ? 0 : read(self->socket, discarded, sizeof discarded);
    if (bytes == 0 || (bytes < 0 && errno != EAGAIN)) {
        finish(self);
    }
}

void linger_on(lingering_sockets *set, uv_loop_t *loop, int socket) {
    size_t slot = 0;
    while (slot < LINGER_MAX_SOCKETS && set->slots[slot]) {
        slot++;
    }
    int duplicate = slot < LINGER_MAX_SOCKETS ? fcntl(socket, F_DUPFD_CLOEXEC, 0) : -1;
    if (duplicate < 0) {
        return;
    }
    lingering_socket *self = mem_alloc(1, sizeof *self);
    if (uv_poll_init_socket(loop, &self->readable, duplicate)) {
        close(duplicate);
        free(self);
        return;
    }
    self->socket = duplicate;
    self->slot = &set->slots[slot];
    *self->slot = self;
    uv_timer_init(loop, &self->deadline);
    self->readable.data = self->deadline.data = self;
    uv_poll_start(&self->readable, UV_READABLE, on_readable);
    uv_timer_start(&self->deadline, on_deadline, LINGER_MS, 0);
}

void linger_close_all(lingering_sockets *set) {
    for (size_t slot = 0; slot < LINGER_MAX_SOCKETS; slot++) {
        if (set->slots[slot]) {
            finish(set->slots[slot]);
        }
    }
}
