/* How a rank's kernels reach the other ranks of its stage. Plain data. */
#pragma once

#include <stddef.h>

#include "lib/backend/batch.h"

/* An inbox holds [2, senders, PEER_MAX_ROWS, PEER_ROW_PACKETS] for reduces, then [2, PEER_GATHER_PACKETS] for gathers.
 * Half of a packet's bytes are values. */
enum {
    PEER_MAX_RANKS = 8,
    PEER_MAX_ROWS = 32, /* every rank sends all of each row to every other, so with more NCCL's rings move less */
    PEER_MAX_WIDTH = 16384,
    PEER_PACKET_BYTES = 16,
    PEER_ROW_PACKETS = PEER_MAX_WIDTH / 4,
    PEER_GATHER_PACKETS = 1 << 19,
    PEER_GATHER_BLOCKS = 16,
};

SHARED_FUNCTION size_t peer_reduce_packets(int32_t tp_size) {
    return (size_t)2 * tp_size * PEER_MAX_ROWS * PEER_ROW_PACKETS;
}

/* In device memory, since a graph would freeze an argument. */
typedef struct {
    uint32_t row_epochs[PEER_MAX_ROWS], gather_epochs[PEER_GATHER_BLOCKS];
    uint32_t gave_up;
} peer_counters;

typedef struct {
    void *inboxes[PEER_MAX_RANKS];
    peer_counters *counters;
    int32_t *silent_rank; /* in host memory: -1, or the rank for which a wait passed its deadline */
    uint64_t timeout_ns;
    int32_t tp_rank, tp_size, max_blocks;
    bool shares_device;
} peer_links;
