#include "lib/backend/cpu/peers.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/base/mem.h"

enum {
    SMALL_REDUCTION_VALUES = 8192, /* up to here a second round of messages costs more than it saves */
    PIECE_VALUES = 65536,          /* bounds the memory for other ranks' terms */
    BLOCK_VALUES = 512,
};

/* What is still to be sent to one rank, and received from it. */
struct peer_transfer {
    const char *outgoing;
    size_t outgoing_bytes;
    char *incoming;
    size_t incoming_bytes;
};

static bool is_fatal(ssize_t result) {
    return result < 0 && errno != EAGAIN && errno != EINTR;
}

static status advance(peer_transfer *transfer, int socket, int32_t rank) {
    if (transfer->outgoing_bytes) {
        ssize_t sent = send(socket, transfer->outgoing, transfer->outgoing_bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (is_fatal(sent)) {
            return status_errno("lost the connection to rank %d", rank);
        }
        transfer->outgoing += MAX_OF(sent, 0);
        transfer->outgoing_bytes -= MAX_OF(sent, 0);
    }
    if (transfer->incoming_bytes) {
        ssize_t received = recv(socket, transfer->incoming, transfer->incoming_bytes, MSG_DONTWAIT);
        if (received == 0) {
            return status_fail(STATUS_IO, "lost the connection to rank %d: it closed its end", rank);
        }
        if (is_fatal(received)) {
            return status_errno("lost the connection to rank %d", rank);
        }
        transfer->incoming += MAX_OF(received, 0);
        transfer->incoming_bytes -= MAX_OF(received, 0);
    }
    return STATUS_OK;
}

/* Moves the group's transfers along together, and leaves none. Sending first would deadlock once a message outgrows the
 * sockets' buffers. */
static status exchange(peers *self, peer_group group) {
    self->transfers[group.rank] = (peer_transfer){0};
    for (;;) {
        nfds_t waiting = 0;
        for (int32_t rank = 0; rank < group.size; rank++) {
            peer_transfer *transfer = &self->transfers[rank];
            int socket = self->sockets[group.first + rank];
            TRY(advance(transfer, socket, group.first + rank));
            short events = (short)((transfer->outgoing_bytes ? POLLOUT : 0) | (transfer->incoming_bytes ? POLLIN : 0));
            if (events) {
                self->polls[waiting++] = (struct pollfd){.fd = socket, .events = events};
            }
        }
        if (!waiting) {
            return STATUS_OK;
        }
        if (is_fatal(poll(self->polls, waiting, -1))) {
            return status_errno("cannot wait for the other ranks");
        }
    }
}

static status gather(peers *self, peer_group group, void *all, const void *mine, size_t bytes) {
    for (int32_t rank = 0; rank < group.size; rank++) {
        self->transfers[rank] = (peer_transfer){mine, bytes, (char *)all + rank * bytes, bytes};
    }
    memcpy((char *)all + group.rank * bytes, mine, bytes);
    return exchange(self, group);
}

status peers_all_gather(peers *self, void *all, const void *mine, size_t bytes) {
    return gather(self, self->stage, all, mine, bytes);
}

static void fold(float *so_far, const float *terms, size_t count, reduction how) {
    if (how == REDUCTION_SUM || how == REDUCTION_AVG) {
#pragma omp simd
        for (size_t i = 0; i < count; i++) {
            so_far[i] += terms[i];
        }
        return;
    }
    for (size_t i = 0; i < count; i++) {
        so_far[i] = how == REDUCTION_PROD  ? so_far[i] * terms[i]
                    : how == REDUCTION_MIN ? fminf(so_far[i], terms[i])
                                           : fmaxf(so_far[i], terms[i]);
    }
}

/* Reduces self->terms, which is [ranks, count]. */
static void combine(const peers *self, char *out, int32_t ranks, size_t count, const collective_op *op) {
    size_t size = dtype_size(op->type);
    for (size_t at = 0; at < count; at += BLOCK_VALUES) {
        size_t length = MIN_OF(count - at, (size_t)BLOCK_VALUES);
        float so_far[BLOCK_VALUES], terms[BLOCK_VALUES];
        dtype_convert(so_far, DTYPE_F32, self->terms + at * size, op->type, length);
        for (int32_t rank = 1; rank < ranks; rank++) {
            dtype_convert(terms, DTYPE_F32, self->terms + (rank * count + at) * size, op->type, length);
            fold(so_far, terms, length, op->reduction);
        }
        for (size_t i = 0; op->reduction == REDUCTION_AVG && i < length; i++) {
            so_far[i] /= (float)ranks;
        }
        dtype_convert(out + at * size, op->type, so_far, DTYPE_F32, length);
    }
}

typedef struct {
    char *start;
    size_t bytes;
} slice;

/* Of a rank's even share of `total` values, at most `most` after the first `skipped`. */
static slice slice_of(const collective_op *op, size_t total, int32_t ranks, int32_t rank, size_t skipped, size_t most) {
    size_t end = total * (rank + 1) / ranks, begin = MIN_OF(total * rank / ranks + skipped, end);
    return (slice){(char *)op->data + begin * dtype_size(op->type), MIN_OF(end - begin, most) * dtype_size(op->type)};
}

static status reduce_shares(peers *self, peer_group group, const collective_op *op, size_t total) {
    for (size_t done = 0; done < DIVIDE_UP(total, group.size); done += PIECE_VALUES) {
        slice mine = slice_of(op, total, group.size, group.rank, done, PIECE_VALUES);
        for (int32_t rank = 0; rank < group.size; rank++) {
            slice theirs = slice_of(op, total, group.size, rank, done, PIECE_VALUES);
            self->transfers[rank] =
                (peer_transfer){theirs.start, theirs.bytes, self->terms + rank * mine.bytes, mine.bytes};
        }
        memcpy(self->terms + group.rank * mine.bytes, mine.start, mine.bytes);
        TRY(exchange(self, group));
        combine(self, mine.start, group.size, mine.bytes / dtype_size(op->type), op);
    }
    return STATUS_OK;
}

static status gather_shares(peers *self, peer_group group, const collective_op *op, size_t total) {
    slice mine = slice_of(op, total, group.size, group.rank, 0, total);
    for (int32_t rank = 0; rank < group.size; rank++) {
        slice theirs = slice_of(op, total, group.size, rank, 0, total);
        self->transfers[rank] = (peer_transfer){mine.start, mine.bytes, theirs.start, theirs.bytes};
    }
    return exchange(self, group);
}

static status all_reduce(peers *self, peer_group group, const collective_op *op) {
    if (op->count > SMALL_REDUCTION_VALUES) {
        TRY(reduce_shares(self, group, op, op->count));
        return gather_shares(self, group, op, op->count);
    }
    TRY(gather(self, group, self->terms, op->data, op->count * dtype_size(op->type)));
    combine(self, op->data, group.size, op->count, op);
    return STATUS_OK;
}

/* A broadcast, a send or a receive. */
static status pass_on(peers *self, peer_group group, const collective_op *op) {
    bool broadcasts = op->kind == COLLECTIVE_BROADCAST, is_root = op->peer == group.rank;
    if (op->peer < 0 || op->peer >= group.size || (is_root && !broadcasts)) {
        return status_fail(STATUS_INVALID, "rank %d of %d has no peer %d", group.rank, group.size, op->peer);
    }
    size_t bytes = op->count * dtype_size(op->type);
    peer_transfer transfer = is_root || op->kind == COLLECTIVE_SEND
                                 ? (peer_transfer){.outgoing = op->data, .outgoing_bytes = bytes}
                                 : (peer_transfer){.incoming = op->data, .incoming_bytes = bytes};
    for (int32_t rank = 0; rank < group.size; rank++) {
        self->transfers[rank] = is_root || rank == op->peer ? transfer : (peer_transfer){0};
    }
    return exchange(self, group);
}

status peers_run(peers *self, const collective_op *op) {
    peer_group group = op->all_stages ? self->all : self->stage;
    if (group.size == 1) {
        return STATUS_OK;
    }
    switch (op->kind) {
    case COLLECTIVE_ALL_REDUCE:
        return all_reduce(self, group, op);
    case COLLECTIVE_ALL_GATHER:
        return gather_shares(self, group, op, op->count * group.size);
    case COLLECTIVE_REDUCE_SCATTER:
        return reduce_shares(self, group, op, op->count * group.size);
    default:
        return pass_on(self, group, op);
    }
}

static status check_ranks(peers *self) {
    int32_t *ranks = mem_alloc(self->all.size, sizeof *ranks);
    status result = gather(self, self->all, ranks, &self->all.rank, sizeof *ranks);
    for (int32_t rank = 0; !result && rank < self->all.size; rank++) {
        if (ranks[rank] != rank) {
            result = status_fail(STATUS_IO, "the connection to rank %d leads to rank %d", rank, ranks[rank]);
        }
    }
    free(ranks);
    return result;
}

status peers_open(peers *self, const backend_options *options) {
    int32_t size = backend_world_size(options);
    *self = (peers){.all = {0, size, backend_world_rank(options)},
                    .stage = {options->stage * options->tp_size, options->tp_size, options->tp_rank},
                    .sockets = mem_alloc(size, sizeof *self->sockets),
                    .transfers = mem_alloc(size, sizeof *self->transfers),
                    .polls = mem_alloc(size, sizeof *self->polls),
                    .terms = mem_alloc(size, PIECE_VALUES * sizeof(float))};
    status result = size > 1 ? options->host.connect_peers(options->host.context, self->sockets) : STATUS_OK;
    if (result) {
        self->all.size = 0; /* no socket became ours */
        return result;
    }
    return check_ranks(self);
}

void peers_close(peers *self) {
    for (int32_t rank = 0; rank < self->all.size; rank++) {
        if (rank != self->all.rank) {
            close(self->sockets[rank]);
        }
    }
    free(self->terms);
    free(self->polls);
    free(self->transfers);
    free(self->sockets);
}
