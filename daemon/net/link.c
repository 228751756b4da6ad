#include "daemon/net/link.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/mem.h"

enum {
    READ_BYTES = 64 << 10,
    /* A buffer that a burst grew past this is given back. It exceeds a large plan, which is 2 MB for 1,024 sequences
     * of a model with several page tables, since freeing the buffer at every step would cost more than sending it. */
    KEPT_BUFFER_BYTES = 16 << 20,
};

struct net_link {
    union {
        uv_handle_t handle;
        uv_stream_t stream;
        uv_tcp_t tcp;
        uv_pipe_t pipe;
    };
    uv_idle_t flusher; /* active while there is something to write, or a failure to report */
    uv_connect_t connecting;
    uv_write_t write;
    link_handler handler;
    VEC(char) inbox;
    strbuf unsent, writing; /* libuv reads the latter until its write completes */
    status failure;
    bool closed;
    int open_handles;
};

static void on_handle_closed(uv_handle_t *handle) {
    net_link *self = handle->data;
    if (--self->open_handles) {
        return;
    }
    VEC_FREE(&self->inbox);
    strbuf_free(&self->unsent);
    strbuf_free(&self->writing);
    status_free(self->failure);
    free(self);
}

void link_close(net_link *self) {
    if (!self || self->closed) {
        return;
    }
    self->closed = true;
    if (self->unsent.len) {
        uv_try_write(&self->stream, &(uv_buf_t){self->unsent.ptr, self->unsent.len}, 1);
    }
    uv_close(&self->handle, on_handle_closed);
    uv_close((uv_handle_t *)&self->flusher, on_handle_closed);
}

static void lose(net_link *self, status cause) {
    if (self->closed) {
        status_free(cause);
        return;
    }
    link_close(self);
    self->handler.lost(self->handler.context, cause);
}

static status describe(int code) {
    return status_fail(STATUS_IO, "%s", code == UV_EOF ? "the connection was closed" : uv_strerror(code));
}

static void on_flush(uv_idle_t *flusher);

static void fail_soon(net_link *self, status cause) {
    status_free(self->failure);
    self->failure = cause;
    uv_idle_start(&self->flusher, on_flush);
}

static void on_written(uv_write_t *write, int code) {
    net_link *self = write->handle->data;
    if (code) {
        lose(self, describe(code));
        return;
    }
    if (self->writing.capacity > KEPT_BUFFER_BYTES) {
        strbuf_free(&self->writing);
    }
    self->writing.len = 0;
    if (self->unsent.len && !self->closed) {
        uv_idle_start(&self->flusher, on_flush);
    }
}

static void on_flush(uv_idle_t *flusher) {
    net_link *self = flusher->data;
    uv_idle_stop(flusher);
    if (self->failure) {
        status cause = self->failure;
        self->failure = STATUS_OK;
        lose(self, cause);
        return;
    }
    if (self->writing.len) {
        return;
    }
    strbuf spare = self->writing;
    self->writing = self->unsent;
    self->unsent = spare;
    int code = uv_write(&self->write, &self->stream, &(uv_buf_t){self->writing.ptr, self->writing.len}, 1, on_written);
    if (code) {
        lose(self, describe(code));
    }
}

/* False if nothing more may be added to `unsent`. */
static bool begin_send(net_link *self) {
    if (!self || self->closed || self->failure) {
        return false;
    }
    if (self->unsent.len + self->writing.len > LINK_MAX_UNSENT_BYTES) {
        fail_soon(self, status_fail(STATUS_LIMIT, "the peer has left %zu MiB unread", LINK_MAX_UNSENT_BYTES / MIB));
        return false;
    }
    uv_idle_start(&self->flusher, on_flush);
    return true;
}

void link_send(net_link *self, const message *outgoing) {
    if (begin_send(self)) {
        message_encode(&self->unsent, outgoing);
    }
}

void link_send_frames(net_link *self, str frames) {
    if (begin_send(self)) {
        strbuf_add(&self->unsent, frames);
    }
}

static status deliver(net_link *self, str body) {
    message incoming;
    TRY(message_decode(&incoming, body));
    status error = self->handler.received(self->handler.context, &incoming);
    message_free(&incoming);
    return error;
}

static status deliver_whole_frames(net_link *self) {
    str rest = {self->inbox.items, self->inbox.count};
    while (!self->closed && rest.len >= FRAME_HEADER_BYTES) {
        size_t length = message_frame_length(rest.ptr);
        if (length > self->handler.max_frame_bytes) {
            return status_fail(STATUS_LIMIT, "a message of %zu bytes, where at most %zu are allowed", length,
                               self->handler.max_frame_bytes);
        }
        size_t end = FRAME_HEADER_BYTES + length;
        if (end > rest.len) {
            break;
        }
        TRY(deliver(self, str_slice(rest, FRAME_HEADER_BYTES, end)));
        rest = str_slice(rest, end, rest.len);
    }
    if (rest.ptr != self->inbox.items) {
        memmove(self->inbox.items, rest.ptr, rest.len);
        self->inbox.count = rest.len;
    }
    if (rest.len == 0 && self->inbox.capacity > KEPT_BUFFER_BYTES) {
        VEC_FREE(&self->inbox);
    }
    return STATUS_OK;
}

static void on_allocate(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer) {
    (void)suggested;
    net_link *self = handle->data;
    size_t room = MIN_OF(self->handler.max_frame_bytes, (size_t)READ_BYTES);
    VEC_RESERVE(&self->inbox, room);
    *buffer = (uv_buf_t){self->inbox.items + self->inbox.count, room};
}

static void on_read(uv_stream_t *stream, ssize_t count, const uv_buf_t *buffer) {
    (void)buffer;
    net_link *self = stream->data;
    if (count < 0) {
        lose(self, describe((int)count));
        return;
    }
    self->inbox.count += count;
    status error = deliver_whole_frames(self);
    if (error) {
        lose(self, error);
    }
}

static net_link *create(uv_loop_t *loop, const link_handler *handler, bool tcp) {
    net_link *self = mem_alloc(1, sizeof *self);
    if (tcp) {
        uv_tcp_init(loop, &self->tcp);
        uv_tcp_nodelay(&self->tcp, 1);
    } else {
        uv_pipe_init(loop, &self->pipe, 0);
    }
    uv_idle_init(loop, &self->flusher);
    self->handle.data = self->flusher.data = self;
    self->open_handles = 2;
    self->handler = *handler;
    return self;
}

/* `code` is libuv's word on opening the stream. */
static void start_reading(net_link *self, int code) {
    code = code ? code : uv_read_start(&self->stream, on_allocate, on_read);
    if (code) {
        fail_soon(self, describe(code));
    }
}

net_link *link_adopt(uv_loop_t *loop, int socket, const link_handler *handler) {
    net_link *self = create(loop, handler, false);
    int code = uv_pipe_open(&self->pipe, socket);
    if (code) {
        close(socket);
    }
    start_reading(self, code);
    return self;
}

net_link *link_accept(uv_stream_t *listener, const link_handler *handler) {
    net_link *self = create(listener->loop, handler, true);
    start_reading(self, uv_accept(listener, &self->stream));
    return self;
}

static void on_connected(uv_connect_t *connecting, int code) {
    net_link *self = connecting->handle->data;
    if (!self->closed) {
        start_reading(self, code);
    }
}

net_link *link_connect(uv_loop_t *loop, const struct sockaddr *address, const link_handler *handler) {
    net_link *self = create(loop, handler, true);
    int code = uv_tcp_connect(&self->connecting, &self->tcp, address, on_connected);
    if (code) {
        fail_soon(self, describe(code));
    }
    return self;
}

void link_set_handler(net_link *self, const link_handler *handler) {
    self->handler = *handler;
}

int link_socket(const net_link *self) {
    uv_os_fd_t socket = -1;
    uv_fileno(&self->handle, &socket);
    return socket;
}

status link_take_socket(int *out, net_link *self) {
    *out = fcntl(link_socket(self), F_DUPFD_CLOEXEC, 0);
    status error = *out < 0 ? status_errno("cannot keep the connection") : STATUS_OK;
    link_close(self);
    if (!error) {
        fcntl(*out, F_SETFL, 0);
    }
    return error;
}

status link_unexpected(const message *incoming) {
    return status_fail(STATUS_INVALID, "an unexpected %s message", message_name(incoming->type));
}
