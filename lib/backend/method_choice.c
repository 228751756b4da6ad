#include "lib/backend/method_choice.h"

#include <stdlib.h>

#include "lib/base/mem.h"

enum { MOST_SPENT_US = 25000, KIB = 1024 };

/* NCCL must win by more than the noise, so that two starts on one machine rarely choose differently. */
#define WORTHWHILE_SHARE 0.9f

typedef struct {
    method_time peers, nccl;
} both_times;

static void keep_slower(method_time *slowest, method_time other) {
    slowest->each_us = MAX_OF(slowest->each_us, other.each_us);
    slowest->spent_us = MAX_OF(slowest->spent_us, other.spent_us);
}

/* A step waits for its slowest rank. All ranks see the same numbers here, and so go on to make the same calls. */
static status agree_on_slowest(both_times *times, const backend_options *options) {
    both_times *all = mem_alloc(backend_world_size(options), sizeof *all);
    status result = options->host.all_gather(options->host.context, all, times, sizeof *times);
    for (int32_t rank = 0; rank < backend_world_size(options); rank++) {
        keep_slower(&times->peers, all[rank].peers);
        keep_slower(&times->nccl, all[rank].nccl);
    }
    free(all);
    return result;
}

status method_choose(method_choice *self, const backend_options *options, method_timer *timer, void *context) {
    float spent_us = 0;
    bool by_peers = true;
    self->by_peers = 0;
    for (int32_t size = 0; size < METHOD_SIZES; size++) {
        if (spent_us < MOST_SPENT_US) {
            size_t bytes = self->smallest_bytes << size;
            both_times times = {0};
            TRY(timer(context, bytes, true, &times.peers));
            TRY(timer(context, bytes, false, &times.nccl));
            TRY(agree_on_slowest(&times, options));
            spent_us += times.peers.spent_us + times.nccl.spent_us;
            by_peers = times.nccl.each_us >= times.peers.each_us * WORTHWHILE_SHARE;
            options->host.log(LOG_LEVEL_DEBUG, "%zu KiB take %.1f us over peer memory, and %.1f us by NCCL",
                              bytes / KIB, times.peers.each_us, times.nccl.each_us);
        }
        self->by_peers |= (uint32_t)by_peers << size;
    }
    return STATUS_OK;
}

bool method_is_peers(const method_choice *self, size_t bytes) {
    int32_t size = 0;
    while (size < METHOD_SIZES && bytes > self->smallest_bytes << size) {
        size++;
    }
    return self->by_peers >> size & 1;
}

void method_describe(strbuf *out, const method_choice *self) {
    size_t smallest_kib = self->smallest_bytes / KIB;
    const char *joint = "";
    for (int32_t first = 0, end; first < METHOD_SIZES; first = end + 1) {
        for (end = first; self->by_peers >> end & 1;) {
            end++;
        }
        if (end == first) {
            continue;
        }
        if (first == 0) {
            strbuf_printf(out, "up to %zu KiB", smallest_kib << (end - 1));
        } else {
            strbuf_printf(out, "%s%zu to %zu KiB", joint, smallest_kib << (first - 1), smallest_kib << (end - 1));
        }
        joint = " and ";
    }
    if (!self->by_peers) {
        strbuf_printf(out, "no size");
    }
}
