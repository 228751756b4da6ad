/* The NCCL world, and the buffers registered with it. Calls block for as long as a peer stays away; the daemon's
 * deadlines end that. */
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

static status queue_collective(ncclComm_t among, int32_t rank, const collective_op *op, cudaStream_t stream) {
    static const ncclRedOp_t REDUCTIONS[] = {[REDUCTION_SUM] = ncclSum,
                                             [REDUCTION_AVG] = ncclAvg,
                                             [REDUCTION_MIN] = ncclMin,
                                             [REDUCTION_MAX] = ncclMax,
                                             [REDUCTION_PROD] = ncclProd};
    ncclDataType_t type = op->type == DTYPE_F32 ? ncclFloat : ncclBfloat16;
    ncclRedOp_t how = REDUCTIONS[op->reduction];
    void *all = op->data, *mine = (char *)all + rank * op->count * (op->type == DTYPE_F32 ? 4 : 2);
    switch (op->kind) {
    case COLLECTIVE_ALL_REDUCE:
        return nccl_check(ncclAllReduce(all, all, op->count, type, how, among, stream), "ncclAllReduce");
    case COLLECTIVE_ALL_GATHER:
        return nccl_check(ncclAllGather(mine, all, op->count, type, among, stream), "ncclAllGather");
    case COLLECTIVE_REDUCE_SCATTER:
        return nccl_check(ncclReduceScatter(all, mine, op->count, type, how, among, stream), "ncclReduceScatter");
    case COLLECTIVE_BROADCAST:
        return nccl_check(ncclBroadcast(all, all, op->count, type, op->peer, among, stream), "ncclBroadcast");
    case COLLECTIVE_SEND:
        return nccl_check(ncclSend(all, op->count, type, op->peer, among, stream), "ncclSend");
    default:
        return nccl_check(ncclRecv(all, op->count, type, op->peer, among, stream), "ncclRecv");
    }
}

status collectives_run(backend *self, const collective_op *op) {
    const backend_options *options = &self->options;
    ncclComm_t among = op->all_stages ? self->all_ranks : self->stage_ranks;
    if (!among) {
        return STATUS_OK; /* a rank alone has the result already */
    }
    self->queue.after_collective = true;
    return queue_collective(among, op->all_stages ? backend_global_rank(options) : options->rank, op,
                            self->queue.stream);
}

status collectives_gather(backend *self, float *all, const float *mine, size_t count) {
    self->queue.after_collective = true;
    return nccl_check(ncclAllGather(mine, all, count, ncclFloat, self->stage_ranks, self->queue.stream),
                      "ncclAllGather");
}

static status make_buffer(backend *self, size_t bytes) {
    if (self->steps.submitted) {
        return status_fail(STATUS_INVALID, "no free communication buffer has %zu bytes, and none is made while serving",
                           bytes);
    }
    shared_buffer made = {.bytes = bytes};
    TRY(nccl_check(ncclMemAlloc(&made.memory, bytes), "allocating a communication buffer"));
    status result = self->stage_ranks
                        ? nccl_check(ncclCommRegister(self->stage_ranks, made.memory, bytes, &made.registration),
                                     "ncclCommRegister")
                        : STATUS_OK;
    VEC_PUSH(&self->buffers, made);
    return result;
}

status collectives_take_buffer(backend *self, void **out, size_t bytes) {
    size_t at = 0;
    while (at < self->buffers.count && (self->buffers.items[at].taken || self->buffers.items[at].bytes < bytes)) {
        at++;
    }
    if (at == self->buffers.count) {
        TRY(make_buffer(self, bytes));
    }
    self->buffers.items[at].taken = true;
    *out = self->buffers.items[at].memory;
    CUDA_TRY(cudaMemsetAsync(*out, 0, bytes, self->queue.stream));
    return STATUS_OK;
}

void collectives_return_buffer(backend *self, void *buffer) {
    VEC_EACH (candidate, &self->buffers) {
        candidate->taken &= candidate->memory != buffer;
    }
}

static status share_unique_id(const backend_options *options, ncclUniqueId *id) {
    if (backend_global_rank(options) == 0) {
        TRY(nccl_check(ncclGetUniqueId(id), "ncclGetUniqueId"));
    }
    ncclUniqueId *all = mem_alloc(backend_global_size(options), sizeof *all);
    status result = options->host.all_gather(options->host.context, all, id, sizeof *id);
    *id = all[0];
    free(all);
    return result;
}

/* A faulty path between GPUs shows here, before minutes are spent on loading. */
static status check_first_sum(backend *self) {
    int32_t ranks = backend_global_size(&self->options), expected = ranks * (ranks + 1) / 2;
    float value = (float)(backend_global_rank(&self->options) + 1);
    collective_op sum = {.all_stages = true, .count = 1, .type = DTYPE_F32};
    TRY(memory_allocate(self, &sum.data, sizeof value));
    TRY(memory_write(self, sum.data, &value, sizeof value));
    TRY(collectives_run(self, &sum));
    TRY(memory_read(self, &value, sum.data, sizeof value));
    if (value != (float)expected) {
        return status_fail(STATUS_DEVICE, "NCCL summed the numbers from 1 to %d as %g; try NCCL_P2P_DISABLE=1", ranks,
                           value);
    }
    return STATUS_OK;
}

status collectives_open(backend *self) {
    const backend_options *options = &self->options;
    int32_t ranks = backend_global_size(options), rank = backend_global_rank(options);
    if (ranks == 1) {
        return STATUS_OK;
    }
    ncclUniqueId id = {0};
    TRY(share_unique_id(options, &id));
    TRY(nccl_check(ncclCommInitRank(&self->all_ranks, ranks, id, rank), "ncclCommInitRank"));
    TRY(check_first_sum(self));
    if (ranks == options->world_size) {
        self->stage_ranks = self->all_ranks;
    } else if (options->world_size > 1) {
        TRY(nccl_check(ncclCommSplit(self->all_ranks, options->stage, options->rank, &self->stage_ranks, NULL),
                       "ncclCommSplit"));
    }
    if (rank == 0) {
        options->host.log(LOG_LEVEL_INFO, "NCCL %d joined %d ranks", collectives_version(), ranks);
    }
    return STATUS_OK;
}

/* Destroying waits for the peers, which only a world that started whole can count on. */
void collectives_close(backend *self, bool in_order) {
    ncclResult_t (*end)(ncclComm_t) = in_order ? ncclCommDestroy : ncclCommAbort;
    VEC_EACH (buffer, &self->buffers) {
        if (buffer->registration) {
            ncclCommDeregister(self->stage_ranks, buffer->registration);
        }
    }
    if (self->stage_ranks && self->stage_ranks != self->all_ranks) {
        end(self->stage_ranks);
    }
    if (self->all_ranks) {
        end(self->all_ranks);
    }
    VEC_EACH (buffer, &self->buffers) {
        ncclMemFree(buffer->memory);
    }
    VEC_FREE(&self->buffers);
}
