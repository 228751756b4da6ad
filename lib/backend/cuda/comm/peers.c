/* Maps the inboxes of a stage's ranks into each other, proves against NCCL that the exchange over them works, and
 * settles which sizes use it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

enum {
    WORLDS_ON_SHARED_DEVICE = 8,
    TEST_ROWS = 3,
    TEST_WIDTH = 1000,
    TEST_GATHERED = 128,
    TEST_ROUNDS = 2,
    TEST_TIMEOUT_MS = 10000,
    DEFAULT_TIMEOUT_MS = 60000
};
#define NS_PER_MS 1000000ull

typedef struct {
    cudaIpcMemHandle_t inbox;
    bool takes_turns;   /* on its GPU, with other ranks and without MPS */
    char obstacle[160]; /* empty if this rank sees none */
} offer;

/* Collective. Leaves the offers of this stage's ranks in `of_stage`, and in `mine` the first obstacle of any rank,
 * and whether any takes turns. */
static status compare_offers(const backend *self, offer *of_stage, offer *mine) {
    const backend_options *options = &self->options;
    offer *all = mem_alloc(backend_world_size(options), sizeof *all);
    status result = options->host.all_gather(options->host.context, all, mine, sizeof *mine);
    memcpy(of_stage, all + (size_t)options->stage * options->tp_size, options->tp_size * sizeof *all);
    for (int32_t rank = backend_world_size(options) - 1; rank >= 0; rank--) {
        mine->takes_turns |= all[rank].takes_turns;
        if (*all[rank].obstacle) {
            memcpy(mine->obstacle, all[rank].obstacle, sizeof mine->obstacle - 1);
        }
    }
    free(all);
    return result;
}

static void note_obstacle(offer *mine, const backend *self, status cause) {
    if (cause && !*mine->obstacle) {
        snprintf(mine->obstacle, sizeof mine->obstacle, "rank %d: %s", backend_world_rank(&self->options),
                 cause->message);
    }
    status_free(cause);
    cudaGetLastError(); /* or NCCL would take it for its own */
}

static status make_inbox(backend *self, offer *mine) {
    const char *forbidding = nvidia_p2p_disabled_by();
    if (forbidding) {
        return status_fail(STATUS_UNSUPPORTED, "%s forbids peer memory", forbidding);
    }
    if (self->stage_spans_nodes) {
        return status_fail(STATUS_UNSUPPORTED, "its stage spans several nodes");
    }
    peer_links *links = &self->peers;
    size_t packets = peer_reduce_packets(links->tp_size) + (size_t)2 * PEER_GATHER_PACKETS;
    TRY(memory_allocate(self, &links->inboxes[links->tp_rank], packets * PEER_PACKET_BYTES));
    TRY(memory_allocate(self, (void **)&links->counters, sizeof *links->counters));
    CUDA_TRY(cudaMallocHost((void **)&links->silent_rank, sizeof *links->silent_rank));
    *links->silent_rank = -1;
    return cuda_check(cudaIpcGetMemHandle(&mine->inbox, links->inboxes[links->tp_rank]), "sharing its memory");
}

static status map_inboxes(backend *self, const offer *offers) {
    peer_links *links = &self->peers;
    for (int32_t rank = 0; rank < links->tp_size; rank++) {
        if (rank != links->tp_rank) {
            TRY(cuda_check(
                cudaIpcOpenMemHandle(&links->inboxes[rank], offers[rank].inbox, cudaIpcMemLazyEnablePeerAccess),
                "mapping another rank's memory"));
        }
    }
    return STATUS_OK;
}

/* Whole numbers so small that their sums are exact in any order. */
static void fill_with_test_values(uint16_t *bf16_values, int32_t rank, int32_t round) {
    for (int32_t i = 0; i < TEST_ROWS * TEST_WIDTH; i++) {
        float value = (float)((i * (rank + 2) + round * 7 + i / 29) % 31 - 15);
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        bf16_values[i] = (uint16_t)(bits >> 16);
    }
}

static status compare_gathers(backend *self, bool *agrees, float *on_device, int32_t round) {
    float mine[TEST_GATHERED], all[2][PEER_MAX_RANKS * TEST_GATHERED];
    for (int32_t i = 0; i < TEST_GATHERED; i++) {
        mine[i] = (float)((round * PEER_MAX_RANKS + self->peers.tp_rank) * TEST_GATHERED + i);
    }
    float *source = on_device + sizeof all / sizeof(float);
    TRY(memory_write(self, source, mine, sizeof mine));
    TRY(collectives_gather(self, on_device, source, TEST_GATHERED));
    CUDA_TRY(launch_peer_gather(on_device + COUNT_OF(all[0]), source, TEST_GATHERED, &self->peers, &self->queue));
    TRY(memory_read(self, all, on_device, sizeof all));
    *agrees &= memcmp((void *)all[0], all[1], self->peers.tp_size * sizeof mine) == 0;
    return STATUS_OK;
}

/* Collective; every round is run, whatever the earlier ones gave. */
static status compare_with_nccl(backend *self, bool *agrees) {
    uint16_t values[2][TEST_ROWS * TEST_WIDTH];
    _Static_assert(sizeof values >= sizeof(float) * (2 * PEER_MAX_RANKS + 1) * TEST_GATHERED, "the gathers fit too");
    char *on_device;
    TRY(memory_allocate(self, (void **)&on_device, sizeof values));
    for (int32_t round = 0; round < TEST_ROUNDS; round++) {
        fill_with_test_values(values[0], self->peers.tp_rank, round);
        memcpy(values[1], values[0], sizeof values[0]);
        TRY(memory_write(self, on_device, values, sizeof values));
        TRY(collectives_run(self,
                            &(collective_op){.data = on_device, .count = COUNT_OF(values[0]), .type = DTYPE_BF16}));
        reduce_op ours = {.partial = on_device + sizeof values[0], .width = TEST_WIDTH};
        CUDA_TRY(launch_peer_reduce(&ours, TEST_ROWS, &self->peers, &self->queue));
        TRY(memory_read(self, values, on_device, sizeof values));
        *agrees &= memcmp(values[0], values[1], sizeof values[0]) == 0;
        TRY(compare_gathers(self, agrees, (float *)on_device, round));
    }
    return STATUS_OK;
}

/* Collective. Each stage goes on only while no rank of any has met an obstacle. */
static status try_peers(backend *self, offer *mine, offer *offers) {
    note_obstacle(mine, self, make_inbox(self, mine));
    TRY(compare_offers(self, offers, mine));
    note_obstacle(mine, self, *mine->obstacle ? STATUS_OK : map_inboxes(self, offers));
    TRY(compare_offers(self, offers, mine));
    if (*mine->obstacle) {
        return STATUS_OK;
    }
    bool agrees = true;
    TRY(compare_with_nccl(self, &agrees));
    note_obstacle(mine, self, peers_check(self));
    note_obstacle(mine, self, agrees ? STATUS_OK : status_fail(STATUS_DEVICE, "a test sum differs from NCCL's"));
    return compare_offers(self, offers, mine);
}

/* Collective. `how` receives the reason, for the log. Ranks that take turns on a GPU need milliseconds for any
 * collective, and would only time its scheduler. They keep peer memory, since NCCL links them by sockets. */
static status choose_sizes(backend *self, offer *mine, offer *offers, const char **how) {
    const backend_options *options = &self->options;
    if (*mine->obstacle) {
        return STATUS_OK;
    }
    if (options->peer_sizes) {
        *how = "as before the recovery";
        peer_timing_restore(self, options->peer_sizes);
        return STATUS_OK;
    }
    if (options->collectives == COLLECTIVES_PEER || mine->takes_turns) {
        *how = "a test sum agrees with NCCL's";
        peer_timing_assume(self, true);
        return STATUS_OK;
    }
    *how = "both were timed";
    TRY(peer_timing_choose(self));
    note_obstacle(mine, self, peers_check(self));
    return compare_offers(self, offers, mine);
}

static void log_choice(const backend *self, const char *reason) {
    strbuf sizes = {0};
    if (self->uses_peers) {
        strbuf_printf(&sizes, ". It takes reduces of ");
        method_describe(&sizes, &self->reduces);
        strbuf_printf(&sizes, ", and gathers of ");
        method_describe(&sizes, &self->gathers);
    }
    self->options.host.log(LOG_LEVEL_INFO, "small collectives use %s: %s%s", self->uses_peers ? "peer memory" : "NCCL",
                           reason, strbuf_view(&sizes).ptr);
    strbuf_free(&sizes);
}

status peers_open(backend *self) {
    const backend_options *options = &self->options;
    if (options->tp_size == 1) {
        options->host.log(LOG_LEVEL_INFO, "collectives: %s",
                          self->all_ranks ? "NCCL, between stages" : "none, since there is one rank");
        return STATUS_OK;
    }
    offer mine = {.takes_turns = options->ranks_on_device > 1 && !nvidia_under_mps()}, offers[PEER_MAX_RANKS];
    /* All waiting blocks of the ranks that share a device must fit it at once, under MPS beside other worlds'. */
    int32_t sharers = options->ranks_on_device > 1 ? options->ranks_on_device * WORLDS_ON_SHARED_DEVICE : 1;
    int32_t max_blocks = MAX_OF(self->properties.multiProcessorCount / sharers, 1);
    self->peers = (peer_links){.tp_rank = options->tp_rank,
                               .tp_size = options->tp_size,
                               .max_blocks = max_blocks,
                               .shares_device = options->ranks_on_device > 1,
                               .timeout_ns = TEST_TIMEOUT_MS * NS_PER_MS};
    if (options->collectives == COLLECTIVES_NCCL) {
        snprintf(mine.obstacle, sizeof mine.obstacle, "world.collectives says so");
    } else if (options->tp_size > PEER_MAX_RANKS) {
        snprintf(mine.obstacle, sizeof mine.obstacle, "a stage has more than %d ranks", PEER_MAX_RANKS);
    } else {
        TRY(try_peers(self, &mine, offers));
    }
    if (*mine.obstacle && options->collectives == COLLECTIVES_PEER) {
        return status_fail(STATUS_DEVICE, "world.collectives is peer, but %s; use auto or nccl", mine.obstacle);
    }
    const char *how = NULL;
    TRY(choose_sizes(self, &mine, offers, &how));
    if (*mine.obstacle) {
        peer_timing_assume(self, false);
    }
    self->uses_peers = self->reduces.by_peers || self->gathers.by_peers;
    self->peers.timeout_ns = (options->peer_timeout_ms ? options->peer_timeout_ms : DEFAULT_TIMEOUT_MS) * NS_PER_MS;
    log_choice(self, *mine.obstacle ? mine.obstacle : how);
    return STATUS_OK;
}

status peers_check(const backend *self) {
    int32_t rank = *(volatile int32_t *)self->peers.silent_rank;
    if (rank < 0) {
        return STATUS_OK;
    }
    return status_fail(
        STATUS_DEVICE,
        "rank %d did not answer over peer memory within %.3g s; if it is alive, try world.collectives = nccl",
        self->options.stage * self->options.tp_size + rank, (double)self->peers.timeout_ns / 1e9);
}

void peers_close(backend *self) {
    peer_links *links = &self->peers;
    for (int32_t rank = 0; rank < PEER_MAX_RANKS; rank++) {
        if (links->inboxes[rank] && rank != links->tp_rank) {
            cudaIpcCloseMemHandle(links->inboxes[rank]);
        }
    }
    cudaFreeHost(links->silent_rank);
}
