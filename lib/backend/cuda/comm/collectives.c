/* The NCCL world, and the buffers registered with it. Calls block for as long as a peer stays away; the daemon's
 * deadlines end that. */
#include <string.h>

#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

/* The NCCL that is loaded may be older than its headers were, so what it may lack is weak: NULL if absent. Without
 * ncclCommSplit it is refused for its version, and without the others, of 2.19, buffers are plain and unregistered. */
#if NCCL_VERSION_CODE < 21900
ncclResult_t ncclMemAlloc(void **memory, size_t bytes);
ncclResult_t ncclMemFree(void *memory);
ncclResult_t ncclCommRegister(ncclComm_t among, void *memory, size_t bytes, void **registration);
ncclResult_t ncclCommDeregister(ncclComm_t among, void *registration);
#endif
#pragma weak ncclCommSplit
#pragma weak ncclMemAlloc
#pragma weak ncclMemFree
#pragma weak ncclCommRegister
#pragma weak ncclCommDeregister

/* Older headers declare ncclBfloat16 only to C++. */
#define NCCL_BFLOAT16 ((ncclDataType_t)9)

/* An older NCCL does not reserve its files in /dev/shm, and dies of SIGBUS when they do not fit. */
enum { NCCL_REPORTS_FULL_SHARED_MEMORY = 21900 };

static status check_shared_memory(const backend *self) {
    const backend_options *options = &self->options;
    bool splits = options->tp_size > 1 && backend_world_size(options) > options->tp_size;
    return nvidia_check_shared_bytes(self->free_shared_bytes, self->ranks_on_node, splits);
}

/* NCCL links ranks as they join and warm up. If /dev/shm is full, its last words may be only that its proxy failed. */
static status nccl_check(const backend *self, ncclResult_t error, const char *call) {
    if (!error) {
        return STATUS_OK;
    }
    const char *name = ncclGetErrorString(error), *detail = ncclGetLastError(NULL);
    bool may_be_full = strstr(detail, "shared memory") || (error == ncclSystemError && self->ranks_on_node > 1);
    status shortage = may_be_full && !self->steps.submitted ? check_shared_memory(self) : STATUS_OK;
    if (shortage) {
        status explained = status_fail(STATUS_LIMIT, "%s (%s: %s: %s)", shortage->message, call, name, detail);
        status_free(shortage);
        return explained;
    }
    return status_fail(STATUS_DEVICE, "%s: %s: %s%s", call, name, detail,
                       strstr(detail, "driver version is insufficient")
                           ? ". This NCCL was built for a newer CUDA than the driver supports: upgrade the driver, "
                             "or install NCCL for the toolkit's major version"
                           : "");
}

int32_t collectives_version(void) {
    int version = 0;
    ncclGetVersion(&version);
    return version;
}

static status queue_collective(const backend *self, ncclComm_t among, int32_t rank, const collective_op *op) {
    static const ncclRedOp_t REDUCTIONS[] = {[REDUCTION_SUM] = ncclSum,
                                             [REDUCTION_AVG] = ncclAvg,
                                             [REDUCTION_MIN] = ncclMin,
                                             [REDUCTION_MAX] = ncclMax,
                                             [REDUCTION_PROD] = ncclProd};
    cudaStream_t stream = self->queue.stream;
    ncclDataType_t type = op->type == DTYPE_F32 ? ncclFloat : NCCL_BFLOAT16;
    ncclRedOp_t how = REDUCTIONS[op->reduction];
    void *all = op->data, *mine = (char *)all + rank * op->count * (op->type == DTYPE_F32 ? 4 : 2);
    switch (op->kind) {
    case COLLECTIVE_ALL_REDUCE:
        return nccl_check(self, ncclAllReduce(all, all, op->count, type, how, among, stream), "ncclAllReduce");
    case COLLECTIVE_ALL_GATHER:
        return nccl_check(self, ncclAllGather(mine, all, op->count, type, among, stream), "ncclAllGather");
    case COLLECTIVE_REDUCE_SCATTER:
        return nccl_check(self, ncclReduceScatter(all, mine, op->count, type, how, among, stream), "ncclReduceScatter");
    case COLLECTIVE_BROADCAST:
        return nccl_check(self, ncclBroadcast(all, all, op->count, type, op->peer, among, stream), "ncclBroadcast");
    case COLLECTIVE_SEND:
        return nccl_check(self, ncclSend(all, op->count, type, op->peer, among, stream), "ncclSend");
    default:
        return nccl_check(self, ncclRecv(all, op->count, type, op->peer, among, stream), "ncclRecv");
    }
}

status collectives_run(backend *self, const collective_op *op) {
    const backend_options *options = &self->options;
    ncclComm_t among = op->all_stages ? self->all_ranks : self->stage_ranks;
    if (!among) {
        return STATUS_OK; /* a rank alone has the result already */
    }
    self->queue.after_collective = true;
    return queue_collective(self, among, op->all_stages ? backend_world_rank(options) : options->tp_rank, op);
}

status collectives_gather(backend *self, float *all, const float *mine, size_t count) {
    self->queue.after_collective = true;
    return nccl_check(self, ncclAllGather(mine, all, count, ncclFloat, self->stage_ranks, self->queue.stream),
                      "ncclAllGather");
}

static status make_buffer(backend *self, size_t bytes) {
    if (self->steps.submitted) {
        return status_fail(STATUS_INVALID, "no free communication buffer has %zu bytes, and none is made while serving",
                           bytes);
    }
    shared_buffer made = {.bytes = bytes};
    /* Memory that is not NCCL's own is freed with the backend's other allocations. */
    TRY(ncclMemAlloc ? nccl_check(self, ncclMemAlloc(&made.memory, bytes), "allocating a communication buffer")
                     : memory_allocate(self, &made.memory, bytes));
    bool registers =
        self->stage_ranks && ncclCommRegister && nvidia_may_register(collectives_version(), self->stage_spans_nodes);
    status result = registers
                        ? nccl_check(self, ncclCommRegister(self->stage_ranks, made.memory, bytes, &made.registration),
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

/* Collective. Every rank has looked at /dev/shm before any goes on to fill it. */
static status survey_nodes(backend *self) {
    const backend_options *options = &self->options;
    self->free_shared_bytes = nvidia_free_shared_bytes("/dev/shm");
    int32_t *nodes = mem_alloc(backend_world_size(options), sizeof *nodes);
    status result = options->host.all_gather(options->host.context, nodes, &options->node, sizeof *nodes);
    for (int32_t rank = 0; rank < backend_world_size(options); rank++) {
        self->ranks_on_node += nodes[rank] == options->node;
        self->stage_spans_nodes |= rank / options->tp_size == options->stage && nodes[rank] != options->node;
    }
    free(nodes);
    TRY(result);
    bool could_crash = self->ranks_on_node > 1 && collectives_version() < NCCL_REPORTS_FULL_SHARED_MEMORY;
    return could_crash ? check_shared_memory(self) : STATUS_OK;
}

static status share_unique_id(const backend *self, ncclUniqueId *id) {
    const backend_options *options = &self->options;
    if (backend_world_rank(options) == 0) {
        TRY(nccl_check(self, ncclGetUniqueId(id), "ncclGetUniqueId"));
    }
    ncclUniqueId *all = mem_alloc(backend_world_size(options), sizeof *all);
    status result = options->host.all_gather(options->host.context, all, id, sizeof *id);
    *id = all[0];
    free(all);
    return result;
}

/* A faulty path between GPUs shows here, before minutes are spent on loading. */
static status check_first_sum(backend *self) {
    int32_t ranks = backend_world_size(&self->options), expected = ranks * (ranks + 1) / 2;
    float value = (float)(backend_world_rank(&self->options) + 1);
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
    int32_t ranks = backend_world_size(options), rank = backend_world_rank(options);
    if (ranks == 1) {
        return STATUS_OK;
    }
    ncclUniqueId id = {0};
    TRY(survey_nodes(self));
    TRY(share_unique_id(self, &id));
    TRY(nccl_check(self, ncclCommInitRank(&self->all_ranks, ranks, id, rank), "ncclCommInitRank"));
    TRY(check_first_sum(self));
    if (ranks == options->tp_size) {
        self->stage_ranks = self->all_ranks;
    } else if (options->tp_size > 1) {
        TRY(nccl_check(self, ncclCommSplit(self->all_ranks, options->stage, options->tp_rank, &self->stage_ranks, NULL),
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
        if (ncclMemFree) {
            ncclMemFree(buffer->memory);
        }
    }
    VEC_FREE(&self->buffers);
}
