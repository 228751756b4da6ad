/* The NCCL world. Calls block for as long as a peer stays away; the daemon's deadlines end that. */
#include "lib/backend/cuda/state.h"
#include "lib/base/mem.h"

static status nccl_check(ncclResult_t error, const char *call) {
    if (!error) {
        return STATUS_OK;
    }
    return status_fail(STATUS_DEVICE, "%s: %s: %s", call, ncclGetErrorString(error), ncclGetLastError(NULL));
}

int32_t collectives_version(void) {
    int version = 0;
    ncclGetVersion(&version);
    return version;
}

status collectives_sum(backend *self, void *values, size_t count, ncclDataType_t type) {
    self->queue.after_collective = true;
    return nccl_check(ncclAllReduce(values, values, count, type, ncclSum, self->communicator, self->queue.stream),
                      "ncclAllReduce");
}

status collectives_gather(backend *self, float *all, const float *mine, size_t count) {
    self->queue.after_collective = true;
    return nccl_check(ncclAllGather(mine, all, count, ncclFloat, self->communicator, self->queue.stream),
                      "ncclAllGather");
}

static status share_unique_id(const backend_options *options, ncclUniqueId *id) {
    if (options->rank == 0) {
        TRY(nccl_check(ncclGetUniqueId(id), "ncclGetUniqueId"));
    }
    ncclUniqueId *all = mem_alloc(options->world_size, sizeof *all);
    status result = options->host.all_gather(options->host.context, all, id, sizeof *id);
    *id = all[0];
    free(all);
    return result;
}

/* A faulty path between GPUs shows here, before minutes are spent on loading. */
static status check_first_sum(backend *self) {
    int32_t world_size = self->options.world_size, value = self->options.rank + 1;
    void *on_device;
    TRY(memory_allocate(self, &on_device, sizeof value));
    TRY(memory_write(self, on_device, &value, sizeof value));
    TRY(collectives_sum(self, on_device, 1, ncclInt32));
    TRY(memory_read(self, &value, on_device, sizeof value));
    if (value != world_size * (world_size + 1) / 2) {
        return status_fail(STATUS_DEVICE, "NCCL summed the numbers from 1 to %d as %d; try NCCL_P2P_DISABLE=1",
                           world_size, value);
    }
    return STATUS_OK;
}

status collectives_open(backend *self) {
    const backend_options *options = &self->options;
    if (options->world_size == 1) {
        return STATUS_OK;
    }
    ncclUniqueId id = {0};
    TRY(share_unique_id(options, &id));
    TRY(nccl_check(ncclCommInitRank(&self->communicator, options->world_size, id, options->rank), "ncclCommInitRank"));
    TRY(check_first_sum(self));
    if (options->rank == 0) {
        options->host.log(LOG_LEVEL_INFO, "NCCL %d joined %d ranks", collectives_version(), options->world_size);
    }
    return STATUS_OK;
}

/* Destroying waits for the peers, which only a world that started whole can count on. */
void collectives_close(backend *self, bool in_order) {
    if (self->communicator) {
        (in_order ? ncclCommDestroy : ncclCommAbort)(self->communicator);
    }
}
