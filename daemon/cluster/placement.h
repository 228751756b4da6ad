/* Where the ranks run: the backend, the number of ranks and each one's device, from the configuration and the GPUs at
 * hand. The caller never loads CUDA: a child process lists the GPUs. Plain data; placement_resolve blocks. */
#pragma once

#include "daemon/config/config.h"
#include "lib/arch/shard.h"
#include "lib/backend/nvidia.h"

/* One replica's place. All functions here number ranks within that replica's world. The replicas' ranks follow each
 * other, and each node takes an equal run of them. A replica lies within one node, or takes whole nodes. */
typedef struct {
    backend_kind backend;
    int32_t world_size;                     /* of one replica, over all its stages and nodes */
    int32_t node_devices[CONFIG_MAX_RANKS]; /* the GPU of each rank of a node; 0 on the CPU */
    int32_t stages;                         /* each takes an equal run of a world's ranks */
    int32_t nodes;                          /* of all replicas */
    int32_t expert_parallel;                /* as the configuration has it */
    int32_t added_tokens;                   /* as in shard_grid */
    int32_t replicas, replica;
    /* If replicas share a device, then for each rank of this node: its even part of what was free on its device before
     * any rank started. Otherwise 0. Replicas start at different times, so they cannot divide what is free by then. */
    uint64_t allowed_bytes[CONFIG_MAX_RANKS];
} placement;

typedef struct {
    int32_t count;
    backend_device devices[BACKEND_MAX_DEVICES]; /* by ordinal */
    backend_versions versions;                   /* also after an error; zeros if the CUDA backend cannot be loaded */
    char sign[NVIDIA_SIGN_BYTES];                /* also after an error: a path that shows a GPU to be installed */
} gpu_list;

/* Gives replica 0. Lists the GPUs only if the configuration leaves something open, or replicas share one. `backend =
 * auto` takes the CPU only where no NVIDIA GPU is installed: one that cannot be used is an error, or a broken upgrade
 * would serve a hundred times slower and look healthy. GPUs that `devices` names are taken at its word, and a rank
 * fails if its own is missing. */
MUST_USE status placement_resolve(placement *out, const config *settings);

/* The same, where `listing` is placement_list_gpus or a stand-in for it. */
MUST_USE status placement_resolve_with(placement *out, const config *settings, status (*listing)(gpu_list *out));

/* The GPUs with their free memory, as a child process sees them. Finding none is an error that says why. */
MUST_USE status placement_list_gpus(gpu_list *out);

/* The same for the CPU, where the machine is the one device. */
MUST_USE status placement_list_cpu(gpu_list *out);

/* The default of world.tensor_parallel where each node has so many GPUs. */
int32_t placement_fill(const config *settings, int32_t gpus);

static inline shard_grid placement_grid(const placement *self) {
    return (shard_grid){self->world_size / self->stages, self->stages, self->expert_parallel, self->added_tokens};
}

placement placement_of_replica(const placement *any, int32_t replica);
/* The rank's number among those of all replicas, as operators see it. */
int32_t placement_global_rank(const placement *self, int32_t rank);
int32_t placement_node_of(const placement *self, int32_t rank);
int32_t placement_device_of(const placement *self, int32_t rank);
/* Only for a rank of this node. */
uint64_t placement_allowed_bytes(const placement *self, int32_t rank);

/* Of all replicas. */
int32_t placement_ranks_per_node(const placement *self);
/* How many of this world's ranks are on each of its nodes. */
int32_t placement_world_ranks_per_node(const placement *self);
bool placement_spans_nodes(const placement *self);
bool placement_uses_node(const placement *self, int32_t node);

/* How many ranks of its node use the device of `rank`, itself included: of all replicas, and of its own world. */
int32_t placement_ranks_on_device(const placement *self, int32_t rank);
int32_t placement_world_ranks_on_device(const placement *self, int32_t rank);
