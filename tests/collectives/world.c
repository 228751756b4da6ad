#include "tests/collectives/world.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/mem.h"

enum { STALL_SECONDS = 60 };

typedef int mesh[WORLD_MAX_RANKS][WORLD_MAX_RANKS]; /* [owner][the rank that it leads to] */

/* The messages are far smaller than a socket's buffer. */
static status all_gather(void *context, void *all, const void *mine, size_t bytes) {
    const world *self = context;
    int32_t size = backend_world_size(&self->options), me = backend_world_rank(&self->options);
    bool whole = true;
    for (int32_t rank = 0; rank < size; rank++) {
        whole &= rank == me || send(self->host_sockets[rank], mine, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
    }
    for (int32_t rank = 0; rank < size; rank++) {
        char *to = (char *)all + rank * bytes;
        whole &= rank == me || recv(self->host_sockets[rank], to, bytes, MSG_WAITALL) == (ssize_t)bytes;
    }
    memcpy((char *)all + me * bytes, mine, bytes);
    return whole ? STATUS_OK : status_fail(STATUS_IO, "another rank has left");
}

static status connect_peers(void *context, int *sockets) {
    const world *self = context;
    memcpy(sockets, self->peer_sockets, backend_world_size(&self->options) * sizeof *sockets);
    return STATUS_OK;
}

/* Under MPS, a rank that ends in the middle of a kernel can wedge the GPU. */
static void renew_deadline(const world *self) {
    if (self->kind == BACKEND_CPU || self->takes_turns) {
        alarm(STALL_SECONDS);
    }
}

typedef struct {
    uint64_t digest, failed;
} verdict;

static status judge(const world *self, const verdict *all) {
    int32_t stage_size = self->options.tp_size;
    for (int32_t rank = 0; rank < backend_world_size(&self->options); rank++) {
        if (all[rank].failed) {
            return status_fail(STATUS_INVALID, "rank %d failed", rank);
        }
        if (all[rank].digest != all[rank - rank % stage_size].digest) {
            return status_fail(STATUS_INVALID, "rank %d holds other bits than the first of its stage", rank);
        }
    }
    return STATUS_OK;
}

status world_agree(world *self, status mine) {
    if (mine && self->kind == BACKEND_CPU) {
        return mine; /* the others may be in a collective, which closing the backend ends */
    }
    world_note_wrong(self, mine);
    verdict all[WORLD_MAX_RANKS] = {0};
    world_note_wrong(self, all_gather(self, all, &(verdict){self->digest, self->wrong != NULL}, sizeof *all));
    world_note_wrong(self, judge(self, all));
    status result = self->wrong;
    self->wrong = STATUS_OK;
    renew_deadline(self);
    return result;
}

void world_note_wrong(world *self, status wrong) {
    if (self->wrong) {
        status_free(wrong);
    } else {
        self->wrong = wrong;
    }
}

void world_expect(world *self, const char *what, size_t index, double actual, double expected, double bound) {
    if (!(fabs(actual - expected) <= bound) && !self->wrong) {
        self->wrong = status_fail(STATUS_INVALID, "%s[%zu] is %.9g, not within %.3g of %.9g", what, index, actual,
                                  bound, expected);
    }
}

void world_digest(world *self, const void *data, size_t bytes) {
    uint64_t digest = self->digest;
    for (size_t at = 0; at < bytes; at += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, (const char *)data + at, sizeof word);
        digest = ((digest << 5 | digest >> 59) ^ word) * 0x100000001b3u;
    }
    self->digest = digest;
}

status world_put(world *self, void *to, dtype type, size_t count) {
    dtype_convert(self->encoded, type, self->values, DTYPE_F32, count);
    return self->api->write(self->device, to, self->encoded, count * dtype_size(type));
}

status world_get(world *self, const void *from, dtype type, size_t count) {
    TRY(self->api->read(self->device, self->encoded, from, count * dtype_size(type)));
    dtype_convert(self->values, DTYPE_F32, self->encoded, type, count);
    return STATUS_OK;
}

void world_batch_init(world_batch *out, int32_t rows, batch_form form) {
    int32_t sequences = form == AS_DECODES ? rows : 1;
    *out = (world_batch){.step = {rows, sequences, 0, rows, out->tokens, out->sequences, NULL, out->outputs}};
    for (int32_t i = 0; i < sequences; i++) {
        out->sequences[i] =
            (batch_sequence){.slot = i, .first_row = i, .rows = rows / sequences, .adapter = ADAPTER_NONE};
    }
    for (int32_t row = 0; row < rows; row++) {
        out->outputs[row] = (batch_output){
            .row = row, .slot = row % sequences, .target = BATCH_SAMPLE, .top_p = 1, .repetition_penalty = 1};
    }
}

status world_prepare(world *self, int32_t max_rows, backend_pass *pass, void *context) {
    backend_limits limits = {max_rows, max_rows, max_rows, .heads = {1, 1, 64, 1, 0}};
    TRY(world_agree(self, STATUS_OK));
    return world_agree(self, self->api->prepare(self->device, &limits, pass, context));
}

status world_step(world *self, const batch *step, const batch_result **results) {
    const batch_result *unused;
    int32_t count;
    size_t allocations = allocation_count();
    TRY(self->api->submit(self->device, step));
    TRY(self->api->collect(self->device, results ? results : &unused, &count));
    world_expect(self, "allocations in a step", 0, (double)(allocation_count() - allocations), 0, 0);
    world_expect(self, "results", 0, count, self->options.later_stages ? 0 : step->output_count, 0);
    return STATUS_OK;
}

/* NCCL takes ranks that share a GPU only for different hosts. */
static void set_environment(int32_t rank) {
    char host[64];
    snprintf(host, sizeof host, "lockstep-rank-%d", rank);
    setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
    setenv("NCCL_RAS_ENABLE", "0", 0);
}

static status play_parts(world *self, world_part *const *parts) {
    backend_device device = {0};
    TRY(backend_find(&self->api, self->kind));
    TRY(self->api->open(&self->device, &self->options));
    TRY(self->api->describe(self->device, &device));
    world_expect(self, "uses peer memory", 0, device.peer_collectives,
                 self->options.collectives == COLLECTIVES_PEER && self->options.tp_size > 1, 0);
    status result = STATUS_OK;
    for (size_t i = 0; !result && i < WORLD_BUFFERS; i++) {
        result = self->api->take_buffer(self->device, &self->buffers[i], WORLD_BUFFER_BYTES);
    }
    TRY(world_agree(self, result));
    for (size_t i = 0; parts[i]; i++) {
        TRY(parts[i](self));
    }
    return STATUS_OK;
}

/* Closes all but a rank's own ends, which go to `kept`. */
static void keep_ends(mesh ends, int32_t size, int32_t rank, int *kept) {
    for (int32_t owner = 0; owner < size; owner++) {
        for (int32_t peer = 0; peer < size; peer++) {
            if (owner == rank) {
                kept[peer] = ends[owner][peer];
            } else if (owner != peer) {
                close(ends[owner][peer]);
            }
        }
    }
}

static bool play_rank(world *self, int32_t rank, world_part *const *parts) {
    backend_options *options = &self->options;
    options->ranks_on_device = backend_world_size(options);
    options->tp_rank = rank % options->tp_size;
    options->stage = rank / options->tp_size;
    options->later_stages -= options->stage;
    options->host = (backend_host){self, log_write, all_gather, connect_peers};
    self->activations = backend_activation_type(self->kind);
    self->values = mem_alloc(WORLD_BUFFER_BYTES, 1);
    self->encoded = mem_alloc(WORLD_BUFFER_BYTES, 1);
    set_environment(rank);
    renew_deadline(self);
    status result = play_parts(self, parts);
    if (result) {
        printf("FAIL on rank %d: %s\n", rank, result->message);
    }
    for (int32_t peer = 0; peer < options->ranks_on_device; peer++) {
        if (peer != rank) {
            close(self->host_sockets[peer]);
        }
    }
    if (self->device) {
        self->api->close(self->device);
    }
    bool passed = !result;
    status_free(result);
    status_free(self->wrong);
    free(self->encoded);
    free(self->values);
    return passed;
}

static bool make_mesh(mesh ends, int32_t size) {
    for (int32_t a = 0; a < size; a++) {
        ends[a][a] = -1;
        for (int32_t b = 0; b < a; b++) {
            int pair[2];
            if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair)) {
                return false;
            }
            ends[a][b] = pair[0];
            ends[b][a] = pair[1];
        }
    }
    return true;
}

bool world_run(const world *plan, world_part *const *parts) {
    int32_t size = backend_world_size(&plan->options), passed = 0;
    mesh host_ends, peer_ends;
    if (!make_mesh(host_ends, size) || !make_mesh(peer_ends, size)) {
        perror("socketpair");
        return false;
    }
    for (int32_t rank = 0; rank < size; rank++) {
        if (fork() == 0) {
            world self = *plan;
            keep_ends(host_ends, size, rank, self.host_sockets);
            keep_ends(peer_ends, size, rank, self.peer_sockets);
            exit(play_rank(&self, rank, parts) ? EXIT_SUCCESS : EXIT_FAILURE);
        }
    }
    keep_ends(host_ends, size, -1, NULL);
    keep_ends(peer_ends, size, -1, NULL);
    for (int ending; wait(&ending) > 0;) {
        passed += ending == 0;
        if (WIFSIGNALED(ending)) {
            printf("FAIL: a rank ended by signal %d\n", WTERMSIG(ending));
        }
    }
    return passed == size;
}
