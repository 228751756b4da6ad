#include "daemon/cluster/environment.h"

#include <string.h>
#include <unistd.h>

#include "daemon/systemd/notify.h"

enum { NCCL_SHARED_MEMORY_MIB = 33 }; /* for each rank on NCCL's network transport */

static bool shares_a_gpu(const placement *ranks) {
    for (int32_t rank = 0; ranks->backend == BACKEND_CUDA && rank < ranks->world_size; rank++) {
        if (placement_world_ranks_on_device(ranks, rank) > 1) {
            return true;
        }
    }
    return false;
}

static bool uses_network(const placement *ranks) {
    return ranks->backend == BACKEND_CUDA && (placement_spans_nodes(ranks) || shares_a_gpu(ranks));
}

static void add_default(environment *self, const char *name, const char *value) {
    if (!getenv(name)) {
        VEC_PUSH(self, str_format("%s=%s", name, value));
    }
}

/* NCCL refuses two ranks on one GPU unless it takes them for different hosts, and two nodes may be one machine. So the
 * host id is the one variable that cannot stay as the operator set it, and is extended instead. */
static void add_for_nccl(environment *self, const placement *ranks, int32_t rank, const char *interface) {
    bool shared = shares_a_gpu(ranks);
    add_default(self, "NCCL_RAS_ENABLE", "0");      /* it would listen on a fixed port */
    add_default(self, "NCCL_RUNTIME_CONNECT", "0"); /* or the first long prompt would wait for new connections */
    if (placement_spans_nodes(ranks)) {
        /* NCCL would register every buffer of a CUDA graph by itself, also in the versions that then hang: see
         * nvidia_may_register. The backend registers its buffers where that is safe. */
        add_default(self, "NCCL_GRAPH_REGISTER", "0");
    }
    if (uses_network(ranks)) {
        const char *host = getenv("NCCL_HOSTID");
        VEC_PUSH(self, str_format("NCCL_HOSTID=%s-%s-%d", host ? host : "lockstep", shared ? "rank" : "node",
                                  shared ? rank : placement_node_of(ranks, rank)));
    }
    if (placement_spans_nodes(ranks) ? strcmp(interface, "lo") == 0 : shared) {
        add_default(self, "NCCL_SOCKET_IFNAME", "lo");
        add_default(self, "NCCL_IB_DISABLE", "1");
        return;
    }
    char *exactly = str_format("=%s", interface); /* a bare name is a prefix to NCCL */
    add_default(self, "NCCL_SOCKET_IFNAME", exactly);
    free(exactly);
}

environment environment_for_rank(const placement *ranks, int32_t rank, const char *interface) {
    environment self = {0};
    bool renames_host = uses_network(ranks);
    for (char **entry = environ; *entry; entry++) {
        bool renamed = renames_host && str_starts_with(str_of(*entry), STR("NCCL_HOSTID="));
        if (!renamed && !notify_owns_variable(*entry)) {
            VEC_PUSH(&self, str_copy(str_of(*entry)));
        }
    }
    if (ranks->backend == BACKEND_CPU) {
        /* OpenMP's idle threads would spin for milliseconds. The backend does its own waiting within a step. */
        add_default(&self, "OMP_WAIT_POLICY", "passive");
    } else {
        add_for_nccl(&self, ranks, rank, interface);
    }
    VEC_PUSH(&self, NULL);
    return self;
}

void environment_free(environment *self) {
    VEC_EACH (entry, self) {
        free(*entry);
    }
    VEC_FREE(self);
}

status environment_check_shared_memory(const placement *ranks, const char *folder) {
    if (!uses_network(ranks)) {
        return STATUS_OK;
    }
    int32_t count = placement_world_ranks_per_node(ranks);
    size_t free_mib = nvidia_free_shared_bytes(folder) / MIB, needed_mib = (size_t)count * NCCL_SHARED_MEMORY_MIB;
    if (free_mib < needed_mib) {
        return status_fail(STATUS_LIMIT,
                           "%s has %zu MiB free, but NCCL needs %zu MiB for %d rank%s %s. In a container, "
                           "raise --shm-size",
                           folder, free_mib, needed_mib, count, count == 1 ? "" : "s",
                           placement_spans_nodes(ranks) ? "of a world of several nodes" : "that share a GPU");
    }
    return STATUS_OK;
}

bool environment_under_mps(const placement *ranks) {
    return ranks->backend == BACKEND_CUDA && nvidia_under_mps();
}
