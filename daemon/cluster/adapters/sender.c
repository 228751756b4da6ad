#include "daemon/cluster/adapters/sender.h"

#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

enum { PIECE_BYTES = 128 << 10 }; /* copied into a socket in some tens of microseconds */

typedef struct transfer {
    STAILQ_ENTRY(transfer) link;
    adapter_version *version;
    strbuf header; /* the message that its bytes follow */
    /* Confirmations still to come. Each rank gives two, the end of the last write and its answer, in either order. */
    int32_t missing;
} transfer;

typedef struct {
    adapter_sender *owner;
    uv_pipe_t socket;
    uv_write_t write;
    transfer *sending, *awaited; /* the oldest not yet sent whole to this rank, and not yet placed by it */
    size_t sent_bytes;           /* of `sending`, with the piece being written */
} destination;

struct adapter_sender {
    registry *adapters;
    adapter_sender_callbacks callbacks;
    STAILQ_HEAD(, transfer) transfers;
    bool closed;
    int32_t rank_count, open_sockets;
    destination destinations[];
};

static void drop_oldest(adapter_sender *self) {
    transfer *oldest = STAILQ_FIRST(&self->transfers);
    STAILQ_REMOVE_HEAD(&self->transfers, link);
    adapter_version_release(oldest->version);
    strbuf_free(&oldest->header);
    free(oldest);
}

/* libuv may read a transfer's bytes until its socket is closed, so the transfers are freed only after the last one is.
 */
static void on_socket_closed(uv_handle_t *socket) {
    adapter_sender *self = ((destination *)socket->data)->owner;
    if (--self->open_sockets > 0) {
        return;
    }
    while (!STAILQ_EMPTY(&self->transfers)) {
        drop_oldest(self);
    }
    free(self);
}

void adapter_sender_close(adapter_sender *self) {
    if (self) {
        self->closed = true;
        for (destination *to = self->destinations; to != self->destinations + self->rank_count; to++) {
            uv_close((uv_handle_t *)&to->socket, on_socket_closed);
        }
    }
}

/* Each rank takes adapters in order, so only the oldest transfer can become complete. */
static void count_confirmation(adapter_sender *self, transfer *underway) {
    if (--underway->missing == 0) {
        fetched_message result = {adapter_version_hash(underway->version), true};
        drop_oldest(self);
        self->callbacks.delivered(self->callbacks.context, &result);
    }
}

static void report_failure(destination *to, int code) {
    const adapter_sender *self = to->owner;
    self->callbacks.failed(self->callbacks.context, (int32_t)(to - self->destinations),
                           status_fail(STATUS_IO, "%s", uv_strerror(code)));
}

static void on_written(uv_write_t *write, int code);

static void write_piece(destination *to) {
    const packed_adapter *packed = &to->sending->version->content.packed;
    uv_buf_t parts[] = {
        {to->sending->header.ptr, to->sent_bytes ? 0 : to->sending->header.len},
        {(char *)packed->bytes + to->sent_bytes, MIN_OF(packed->size - to->sent_bytes, (size_t)PIECE_BYTES)},
    };
    to->sent_bytes += parts[1].len;
    int code = uv_write(&to->write, (uv_stream_t *)&to->socket, parts, COUNT_OF(parts), on_written);
    if (code) {
        report_failure(to, code);
    }
}

static void on_written(uv_write_t *write, int code) {
    destination *to = write->handle->data;
    if (to->owner->closed) {
        return;
    }
    if (code) {
        report_failure(to, code);
        return;
    }
    if (to->sent_bytes == to->sending->version->content.packed.size) {
        transfer *written = to->sending;
        to->sending = STAILQ_NEXT(written, link);
        to->sent_bytes = 0;
        count_confirmation(to->owner, written);
    }
    if (to->sending) {
        write_piece(to);
    }
}

void adapter_sender_send(adapter_sender *self, const fetch_message *order) {
    adapter_version *version = registry_hold_version(self->adapters, &order->adapter);
    if (!version) {
        self->callbacks.delivered(self->callbacks.context, &(fetched_message){order->adapter, false});
        return;
    }
    transfer *added = mem_alloc(1, sizeof *added);
    *added = (transfer){.version = version, .missing = 2 * self->rank_count};
    adapter_message header = {order->unit, order->after_steps, version->content.packed.size};
    message_encode(&added->header, &(message){.type = MESSAGE_ADAPTER, .adapter = header});
    STAILQ_INSERT_TAIL(&self->transfers, added, link);
    for (destination *to = self->destinations; to != self->destinations + self->rank_count; to++) {
        to->awaited = to->awaited ? to->awaited : added;
        if (!to->sending) {
            to->sending = added;
            write_piece(to);
        }
    }
}

status adapter_sender_placed(adapter_sender *self, int32_t rank) {
    destination *from = &self->destinations[rank];
    transfer *placed = from->awaited;
    if (!placed) {
        return status_fail(STATUS_INVALID, "it has placed an adapter that it was not sent");
    }
    from->awaited = STAILQ_NEXT(placed, link);
    count_confirmation(self, placed);
    return STATUS_OK;
}

status adapter_sender_adopt(adapter_sender *self, int32_t rank, int socket) {
    int code = uv_pipe_open(&self->destinations[rank].socket, socket);
    if (code) {
        close(socket);
        return status_fail(STATUS_IO, "cannot watch the socket for adapters: %s", uv_strerror(code));
    }
    return STATUS_OK;
}

status adapter_sender_connect(adapter_sender *self, int32_t rank, int *rank_socket) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) {
        return status_errno("cannot create a socket for adapters");
    }
    status error = adapter_sender_adopt(self, rank, ends[0]);
    if (error) {
        close(ends[1]);
        return error;
    }
    *rank_socket = ends[1];
    return STATUS_OK;
}

adapter_sender *adapter_sender_create(registry *adapters, int32_t rank_count,
                                      const adapter_sender_callbacks *callbacks) {
    adapter_sender *self = mem_alloc(1, sizeof *self + rank_count * sizeof(destination));
    self->adapters = adapters;
    self->callbacks = *callbacks;
    self->rank_count = self->open_sockets = rank_count;
    STAILQ_INIT(&self->transfers);
    for (destination *to = self->destinations; to != self->destinations + rank_count; to++) {
        to->owner = self;
        uv_pipe_init(adapters->loop, &to->socket, 0);
        to->socket.data = to;
    }
    return self;
}
