/* Where the ranks run: the backend, the number of ranks and each one's device, from the configuration and the GPUs at
 * hand. The caller never loads CUDA: a child process lists the GPUs. Plain data; placement_resolve blocks. */
#pragma once

#include "daemon/config/config.h"
#include "lib/arch/shard.h"
#include "lib/backend/nvidia.h"

typedef struct {
    backend_kind backend;
    int32_t world_size;                /* of all stages and nodes */
    int32_t devices[CONFIG_MAX_RANKS]; /* each rank's GPU on its node; 0 on the CPU */
    int32_t stages, nodes;             /* each takes an equal run of consecutive ranks */
    int32_t expert_parallel;           /* as the configuration has it */
    int32_t added_tokens;              /* as in shard_grid */
} placement;

typedef struct {
    int32_t count;
    backend_device devices[BACKEND_MAX_DEVICES]; /* by ordinal */
    backend_versions versions;                   /* also after an error; zeros if the CUDA backend cannot be loaded */
    char sign[NVIDIA_SIGN_BYTES];                /* also after an error: a path that shows a GPU to be installed */
} gpu_list;

/* Lists the GPUs only if the configuration leaves something open. `backend = auto` takes the CPU only where no NVIDIA
 * GPU is installed: one that cannot be used is an error, or a broken upgrade would serve a hundred times slower and
 * look healthy. GPUs that `devices` names are taken at its word, and a rank fails if its own is missing. */
MUST_USE status placement_resolve(placement *out, const config *settings);

/* The same, where `listing` is placement_list_gpus or a stand-in for it. */
MUST_USE status placement_resolve_with(placement *out, const config *settings, status (*listing)(gpu_list *out));

/* The GPUs with their free memory, as a child process sees them. Finding none is an error that says why. */
MUST_USE status placement_list_gpus(gpu_list *out);

/* The default of world.tensor_parallel where each node has so many GPUs. */
int32_t placement_fill(const config *settings, int32_t gpus);

static inline shard_grid placement_grid(const placement *self) {
    return (shard_grid){self->world_size / self->stages, self->stages, self->expert_parallel, self->added_tokens};
}

int32_t placement_ranks_per_node(const placement *self);
int32_t placement_node_of(const placement *self, int32_t rank);
/* How many ranks of its node use the device of `rank`, itself included. */
int32_t placement_ranks_on_device(const placement *self, int32_t rank);
