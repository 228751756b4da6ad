#include "lib/backend/cpu/peers.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/base/mem.h"

/* Up to here a second round of messages costs more than it saves, so every rank adds up everything. */
enum { SMALL_SUM_VALUES = 8192 };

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

/* Moves all transfers along together. Sending first would deadlock once a message outgrows the sockets' buffers. */
static status exchange(peers *self) {
    for (;;) {
        nfds_t waiting = 0;
        for (int32_t rank = 0; rank < self->world_size; rank++) {
            if (rank == self->rank) {
                continue;
            }
            peer_transfer *transfer = &self->transfers[rank];
            TRY(advance(transfer, self->sockets[rank], rank));
            short events = (short)((transfer->outgoing_bytes ? POLLOUT : 0) | (transfer->incoming_bytes ? POLLIN : 0));
            if (events) {
                self->polls[waiting++] = (struct pollfd){.fd = self->sockets[rank], .events = events};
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

status peers_all_gather(peers *self, void *all, const void *mine, size_t bytes) {
    for (int32_t rank = 0; rank < self->world_size; rank++) {
        self->transfers[rank] = (peer_transfer){mine, bytes, (char *)all + rank * bytes, bytes};
    }
    memcpy((char *)all + self->rank * bytes, mine, bytes);
    return exchange(self);
}

/* `terms` is [world_size, count]. */
static void add_in_rank_order(const peers *self, float *sums, const float *terms, size_t count) {
    memcpy(sums, terms, count * sizeof *sums);
    for (int32_t rank = 1; rank < self->world_size; rank++) {
#pragma omp simd
        for (size_t i = 0; i < count; i++) {
            sums[i] += terms[rank * count + i];
        }
    }
}

typedef struct {
    char *start;
    size_t bytes;
} slice;

static slice slice_of(const peers *self, float *values, size_t count, int32_t rank) {
    size_t begin = count * rank / self->world_size, end = count * (rank + 1) / self->world_size;
    return (slice){(char *)(values + begin), (end - begin) * sizeof *values};
}

/* Each rank adds up one slice, and hands it to the others. */
static status sum_by_slices(peers *self, float *values, size_t count, float *scratch) {
    slice mine = slice_of(self, values, count, self->rank);
    for (int32_t rank = 0; rank < self->world_size; rank++) {
        slice theirs = slice_of(self, values, count, rank);
        self->transfers[rank] =
            (peer_transfer){theirs.start, theirs.bytes, (char *)scratch + rank * mine.bytes, mine.bytes};
    }
    memcpy((char *)scratch + self->rank * mine.bytes, mine.start, mine.bytes);
    TRY(exchange(self));
    add_in_rank_order(self, (float *)mine.start, scratch, mine.bytes / sizeof *values);
    for (int32_t rank = 0; rank < self->world_size; rank++) {
        slice theirs = slice_of(self, values, count, rank);
        self->transfers[rank] = (peer_transfer){mine.start, mine.bytes, theirs.start, theirs.bytes};
    }
    return exchange(self);
}

status peers_sum(peers *self, float *values, size_t count, float *scratch) {
    if (self->world_size == 1) {
        return STATUS_OK;
    }
    if (count > SMALL_SUM_VALUES) {
        return sum_by_slices(self, values, count, scratch);
    }
    TRY(peers_all_gather(self, scratch, values, count * sizeof *values));
    add_in_rank_order(self, values, scratch, count);
    return STATUS_OK;
}

size_t peers_sum_scratch(const peers *self, size_t count) {
    return self->world_size * MAX_OF(DIVIDE_UP(count, self->world_size), (size_t)SMALL_SUM_VALUES);
}

static status check_ranks(peers *self) {
    int32_t *ranks = mem_alloc(self->world_size, sizeof *ranks);
    status result = peers_all_gather(self, ranks, &self->rank, sizeof *ranks);
    for (int32_t rank = 0; !result && rank < self->world_size; rank++) {
        if (ranks[rank] != rank) {
            result = status_fail(STATUS_IO, "the connection to rank %d leads to rank %d", rank, ranks[rank]);
        }
    }
    free(ranks);
    return result;
}

status peers_open(peers *self, const backend_options *options) {
    int32_t size = options->world_size;
    *self = (peers){.rank = options->rank,
                    .world_size = size,
                    .sockets = mem_alloc(size, sizeof *self->sockets),
                    .transfers = mem_alloc(size, sizeof *self->transfers),
                    .polls = mem_alloc(size, sizeof *self->polls)};
    status result = size > 1 ? options->host.connect_peers(options->host.context, self->sockets) : STATUS_OK;
    if (result) {
        self->world_size = 0; /* no socket became ours */
        return result;
    }
    return check_ranks(self);
}

void peers_close(peers *self) {
    for (int32_t rank = 0; rank < self->world_size; rank++) {
        if (rank != self->rank) {
            close(self->sockets[rank]);
        }
    }
    free(self->polls);
    free(self->transfers);
    free(self->sockets);
}
