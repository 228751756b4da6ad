#include "daemon/cluster/placement.h"

#include <stdio.h>

#include "daemon/net/child.h"
#include "lib/model/budget.h"

enum { LISTING_TIMEOUT_SECONDS = 120 }; /* a cold driver takes seconds for each GPU */

typedef struct {
    gpu_list *found;
    status error;
    child *lister;
    uv_timer_t deadline;
    bool link_closed, exited;
} listing_run;

static void keep_first_error(listing_run *run, status error) {
    if (run->error) {
        status_free(error);
    } else {
        run->error = error;
    }
}

static status on_answer(void *context, message *incoming) {
    listing_run *run = context;
    if (incoming->type == MESSAGE_FAILURE) {
        status_free(run->error);
        run->error = status_fail(STATUS_DEVICE, "%.*s", STR_ARG(incoming->failure.cause));
        return STATUS_OK;
    }
    if (incoming->type == MESSAGE_VERSIONS) {
        const versions_message *versions = &incoming->versions;
        run->found->versions = (backend_versions){versions->driver, versions->runtime, versions->collectives};
        return STATUS_OK;
    }
    if (incoming->type != MESSAGE_DEVICES || incoming->devices.count > BACKEND_MAX_DEVICES) {
        return link_unexpected(incoming);
    }
    run->found->count = 0;
    VEC_EACH (device, &incoming->devices) {
        backend_device *gpu = &run->found->devices[run->found->count++];
        *gpu = (backend_device){.free_bytes = device->free_bytes,
                                .total_bytes = device->total_bytes,
                                .unified_memory = device->unified_memory,
                                .multiplies_fp8 = device->multiplies_fp8,
                                .peer_access = device->peer_access};
        snprintf(gpu->name, sizeof gpu->name, "%.*s", STR_ARG(device->name));
    }
    return STATUS_OK;
}

/* The exit is awaited too, so that the child's hold on the GPUs is gone before ranks measure their free memory. */
static void stop_if_over(listing_run *run) {
    if (run->link_closed && run->exited) {
        uv_stop(run->deadline.loop);
    }
}

static void on_link_closed(void *context, status cause) {
    listing_run *run = context;
    status_free(cause);
    run->link_closed = true;
    stop_if_over(run);
}

static void on_exited(void *context, const char *how) {
    listing_run *run = context;
    if (how) {
        keep_first_error(run, status_fail(STATUS_DEVICE, "the process that lists the GPUs %s", how));
    }
    run->exited = true;
    stop_if_over(run);
}

static void on_deadline(uv_timer_t *deadline) {
    listing_run *run = deadline->data;
    keep_first_error(run, status_fail(STATUS_DEVICE, "the NVIDIA driver did not list the GPUs within %d s",
                                      LISTING_TIMEOUT_SECONDS));
    child_kill(run->lister);
    uv_stop(deadline->loop);
}

status placement_list_gpus(gpu_list *out) {
    *out = (gpu_list){0};
    nvidia_find_gpu(out->sign, "");
    uv_loop_t loop;
    int code = uv_loop_init(&loop);
    if (code) {
        return status_fail(STATUS_IO, "cannot create an event loop: %s", uv_strerror(code));
    }
    listing_run run = {.found = out};
    uv_timer_init(&loop, &run.deadline);
    run.deadline.data = &run;
    child_options options = {CHILD_COMMAND_LIST_GPUS, NULL, NULL, -1, -1, &run, on_answer, on_link_closed, on_exited};
    run.error = child_spawn(&run.lister, &loop, &options);
    if (!run.error) {
        uv_timer_start(&run.deadline, on_deadline, LISTING_TIMEOUT_SECONDS * UINT64_C(1000), 0);
        uv_run(&loop, UV_RUN_DEFAULT);
    }
    child_release(run.lister);
    uv_close((uv_handle_t *)&run.deadline, NULL);
    uv_run(&loop, UV_RUN_DEFAULT);
    uv_loop_close(&loop);
    if (out->count == 0) {
        keep_first_error(&run, status_fail(STATUS_DEVICE, "no GPU is visible"));
    }
    return run.error;
}

/* Every node uses the GPUs that `devices` names, or else its first ones. */
static status place(placement *out, const config *settings, backend_kind kind, int32_t tensor_parallel) {
    TRY(config_check_shape(settings, tensor_parallel));
    int32_t stages = settings->engine.pipeline_parallel;
    *out = (placement){kind,
                       tensor_parallel * stages,
                       .stages = stages,
                       .nodes = settings->world.nodes,
                       .expert_parallel = settings->engine.expert_parallel,
                       .added_tokens = budget_added_tokens(&settings->engine),
                       .replicas = settings->world.replicas};
    const config_devices *named = &settings->world.devices;
    for (int32_t local = 0; kind == BACKEND_CUDA && local < placement_ranks_per_node(out); local++) {
        out->node_devices[local] = named->count ? named->items[local] : local;
    }
    return STATUS_OK;
}

static int32_t all_stages(const config *settings) {
    return settings->engine.pipeline_parallel * settings->world.replicas;
}

/* The smallest world.tensor_parallel with which every node gets the same number of ranks. */
static int32_t least_tp_size(const config *settings) {
    int32_t ranks = 1;
    while (ranks * all_stages(settings) % settings->world.nodes) {
        ranks++;
    }
    return ranks;
}

static status place_on_cpu(placement *out, const config *settings) {
    int32_t wanted = settings->world.tensor_parallel;
    return place(out, settings, BACKEND_CPU, wanted ? wanted : least_tp_size(settings));
}

int32_t placement_fill(const config *settings, int32_t gpus) {
    int32_t least = least_tp_size(settings);
    int32_t most = MIN_OF(gpus * settings->world.nodes, CONFIG_MAX_RANKS) / all_stages(settings);
    return MAX_OF(most - most % least, least);
}

static status place_on_listed(placement *out, const config *settings, status (*listing)(gpu_list *out)) {
    gpu_list gpus = {0};
    status error = listing(&gpus);
    if (error && settings->world.backend == CONFIG_BACKEND_AUTO && *gpus.sign) {
        status explained = status_fail(STATUS_DEVICE,
                                       "an NVIDIA GPU is installed (%s), but cannot be used: %s. To serve on the CPU "
                                       "instead, set world.backend = cpu",
                                       gpus.sign, error->message);
        status_free(error);
        return explained;
    }
    if (error && settings->world.backend == CONFIG_BACKEND_AUTO) {
        log_info("using the CPU, since no NVIDIA GPU is installed");
        log_debug("looking for GPUs gave: %s", error->message);
        status_free(error);
        return place_on_cpu(out, settings);
    }
    TRY(status_context(error, "world.backend is cuda, but there is no usable GPU"));
    int32_t wanted = settings->world.tensor_parallel;
    wanted = wanted ? wanted : placement_fill(settings, gpus.count);
    TRY(place(out, settings, BACKEND_CUDA, wanted));
    if (placement_ranks_per_node(out) <= gpus.count) {
        return STATUS_OK;
    }
    char shape[128] = "";
    if (out->replicas > 1) {
        snprintf(shape, sizeof shape,
                 ", world.pipeline_parallel is %d and world.replicas is %d, so this node has %d ranks", out->stages,
                 out->replicas, placement_ranks_per_node(out));
    } else if (wanted != placement_ranks_per_node(out)) {
        snprintf(shape, sizeof shape, " and world.pipeline_parallel is %d, so this node has %d ranks", out->stages,
                 placement_ranks_per_node(out));
    }
    return status_fail(STATUS_INVALID,
                       "world.tensor_parallel is %d%s, but only %d GPU%s visible. To share a GPU between ranks, name "
                       "it more than once, as in world.devices = 0,0",
                       wanted, shape, gpus.count, gpus.count == 1 ? " is" : "s are");
}

static status place_ranks(placement *out, const config *settings, status (*listing)(gpu_list *out)) {
    if (settings->world.backend == CONFIG_BACKEND_CPU) {
        return place_on_cpu(out, settings);
    }
    bool is_settled = settings->world.backend == CONFIG_BACKEND_CUDA && settings->world.tensor_parallel;
    if (is_settled || settings->world.devices.count) {
        return place(out, settings, BACKEND_CUDA, settings->world.tensor_parallel);
    }
    return place_on_listed(out, settings, listing);
}

static int32_t index_on_node(const placement *self, int32_t rank) {
    return placement_global_rank(self, rank) % placement_ranks_per_node(self);
}

static bool replicas_share_a_device(const placement *self) {
    for (int32_t local = 0; local < placement_ranks_per_node(self); local++) {
        placement owner = placement_of_replica(self, local / self->world_size);
        int32_t rank = local % self->world_size;
        if (placement_ranks_on_device(&owner, rank) > placement_world_ranks_on_device(&owner, rank)) {
            return true;
        }
    }
    return false;
}

/* `first` and `count` are a run of a node's ranks. */
static int32_t count_on_device(const placement *self, int32_t device, int32_t first, int32_t count) {
    int32_t found = 0;
    for (int32_t local = first; local < first + count; local++) {
        found += self->node_devices[local] == device;
    }
    return found;
}

status placement_list_cpu(gpu_list *out) {
    *out = (gpu_list){0};
    const backend_interface *cpu;
    TRY(backend_find(&cpu, BACKEND_CPU));
    return cpu->list_devices(out->devices, &out->count);
}

static void divide_memory(placement *self, const gpu_list *found) {
    int32_t count = replicas_share_a_device(self) ? placement_ranks_per_node(self) : 0;
    for (int32_t local = 0; local < count; local++) {
        int32_t device = self->node_devices[local];
        if (device < found->count) { /* or else the rank will report it missing */
            uint64_t part = found->devices[device].free_bytes / count_on_device(self, device, 0, count);
            self->allowed_bytes[local] = MAX_OF(part, 1);
        }
    }
}

status placement_resolve_with(placement *out, const config *settings, status (*listing)(gpu_list *out)) {
    TRY(place_ranks(out, settings, listing));
    if (!replicas_share_a_device(out)) {
        return STATUS_OK;
    }
    gpu_list found = {0};
    TRY(status_context(out->backend == BACKEND_CPU ? placement_list_cpu(&found) : listing(&found),
                       "measuring the memory that replicas share"));
    divide_memory(out, &found);
    return STATUS_OK;
}

status placement_resolve(placement *out, const config *settings) {
    return placement_resolve_with(out, settings, placement_list_gpus);
}

placement placement_of_replica(const placement *any, int32_t replica) {
    placement other = *any;
    other.replica = replica;
    return other;
}

int32_t placement_global_rank(const placement *self, int32_t rank) {
    return self->replica * self->world_size + rank;
}

int32_t placement_node_of(const placement *self, int32_t rank) {
    return placement_global_rank(self, rank) / placement_ranks_per_node(self);
}

int32_t placement_device_of(const placement *self, int32_t rank) {
    return self->node_devices[index_on_node(self, rank)];
}

uint64_t placement_allowed_bytes(const placement *self, int32_t rank) {
    return self->allowed_bytes[index_on_node(self, rank)];
}

int32_t placement_ranks_per_node(const placement *self) {
    return self->replicas * self->world_size / self->nodes;
}

int32_t placement_world_ranks_per_node(const placement *self) {
    return MIN_OF(self->world_size, placement_ranks_per_node(self));
}

bool placement_spans_nodes(const placement *self) {
    return self->nodes > self->replicas;
}

bool placement_uses_node(const placement *self, int32_t node) {
    return node >= placement_node_of(self, 0) && node <= placement_node_of(self, self->world_size - 1);
}

int32_t placement_ranks_on_device(const placement *self, int32_t rank) {
    return count_on_device(self, placement_device_of(self, rank), 0, placement_ranks_per_node(self));
}

int32_t placement_world_ranks_on_device(const placement *self, int32_t rank) {
    return count_on_device(self, placement_device_of(self, rank), index_on_node(self, 0),
                           placement_world_ranks_per_node(self));
}
