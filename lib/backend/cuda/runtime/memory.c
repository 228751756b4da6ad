/* Device memory, and the ways into and out of it. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

/* Enough readers of the page cache to fill a PCIe 5 link. */
enum { LOAD_THREADS = 8 };

status memory_allocate(backend *self, void **out, size_t bytes) {
    cudaError_t error = cudaMalloc(out, bytes);
    if (error == cudaErrorMemoryAllocation) {
        size_t free_bytes = 0, total_bytes = 0;
        cudaMemGetInfo(&free_bytes, &total_bytes);
        return status_fail(STATUS_LIMIT, "GPU %d has %zu MiB free, and %zu MiB are needed", self->options.device,
                           free_bytes / MIB, DIVIDE_UP(bytes, MIB));
    }
    TRY(cuda_check(error, "cudaMalloc"));
    VEC_PUSH(&self->allocations, (allocation){*out, bytes});
    CUDA_TRY(cudaMemsetAsync(*out, 0, bytes, self->queue.stream));
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream)); /* or the zeroing could overtake a load or an upload */
    return STATUS_OK;
}

allocation memory_holding(const backend *self, const void *address) {
    VEC_EACH (block, &self->allocations) {
        if ((uintptr_t)address - (uintptr_t)block->start < block->bytes) {
            return *block;
        }
    }
    return (allocation){(char *)address, 0};
}

typedef struct {
    int32_t device;
    const backend_piece *pieces;
    size_t count;
    backend_reader *reader;
    void *context;
    atomic_size_t next;
} load_job;

static status copy_pieces(load_job *job, void *buffer) {
    for (size_t i; (i = job->next++) < job->count;) {
        TRY(job->reader(job->context, i, buffer));
        CUDA_TRY(cudaMemcpyAsync(job->pieces[i].to, buffer, job->pieces[i].bytes, cudaMemcpyHostToDevice,
                                 cudaStreamPerThread));
        CUDA_TRY(cudaStreamSynchronize(cudaStreamPerThread));
    }
    return STATUS_OK;
}

/* Returns a status. */
static void *load_thread(void *argument) {
    load_job *job = argument;
    void *buffer = NULL;
    cudaError_t error = cudaSetDevice(job->device);
    status result = cuda_check(error ? error : cudaMallocHost(&buffer, BACKEND_PIECE_BYTES), "pinning a buffer");
    result = result ? result : copy_pieces(job, buffer);
    job->next = job->count; /* after an error, the others stop too */
    cudaFreeHost(buffer);
    return result;
}

status memory_load(backend *self, const backend_piece *pieces, size_t count, backend_reader *reader, void *context) {
    load_job job = {self->options.device, pieces, count, reader, context, 0};
    pthread_t threads[LOAD_THREADS - 1];
    size_t started = 0;
    while (started < COUNT_OF(threads) && pthread_create(&threads[started], NULL, load_thread, &job) == 0) {
        started++;
    }
    status first = load_thread(&job);
    while (started) {
        void *result;
        pthread_join(threads[--started], &result);
        if (first) {
            status_free(result);
        } else {
            first = result;
        }
    }
    return first;
}

status memory_write(backend *self, void *to, const void *from, size_t bytes) {
    write_ring *ring = &self->writes;
    for (size_t done = 0; done < bytes;) {
        if (ring->used_bytes == WRITE_BUFFER_BYTES) {
            CUDA_TRY(cudaEventRecord(ring->drained[ring->current], self->queue.stream));
            ring->current = (ring->current + 1) % WRITE_BUFFERS;
            ring->used_bytes = 0;
            CUDA_TRY(cudaEventSynchronize(ring->drained[ring->current]));
        }
        size_t size = MIN_OF(bytes - done, WRITE_BUFFER_BYTES - ring->used_bytes);
        char *staged = ring->memory + (size_t)ring->current * WRITE_BUFFER_BYTES + ring->used_bytes;
        memcpy(staged, (const char *)from + done, size);
        CUDA_TRY(cudaMemcpyAsync((char *)to + done, staged, size, cudaMemcpyHostToDevice, self->queue.stream));
        ring->used_bytes += ROUND_UP(size, BACKEND_ALIGN_BYTES);
        done += size;
    }
    return STATUS_OK;
}

/* In pieces, so that a step's own copy never waits long for the bus. */
status memory_upload(backend *self, void *to, const void *from, size_t bytes) {
    upload_path *path = &self->uploads;
    CUDA_TRY(cudaSetDevice(self->options.device));
    for (size_t done = 0; done < bytes; done += WRITE_BUFFER_BYTES) {
        size_t size = MIN_OF(bytes - done, WRITE_BUFFER_BYTES);
        memcpy(path->memory, (const char *)from + done, size);
        CUDA_TRY(cudaMemcpyAsync((char *)to + done, path->memory, size, cudaMemcpyHostToDevice, path->stream));
        CUDA_TRY(cudaEventRecord(path->drained, path->stream));
        CUDA_TRY(cudaEventSynchronize(path->drained));
    }
    return STATUS_OK;
}

status memory_read(backend *self, void *to, const void *from, size_t bytes) {
    CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, self->queue.stream));
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream));
    return STATUS_OK;
}

status memory_open(backend *self) {
    write_ring *ring = &self->writes;
    CUDA_TRY(cudaMallocHost((void **)&ring->memory, (size_t)(WRITE_BUFFERS + 1) * WRITE_BUFFER_BYTES));
    self->uploads.memory = ring->memory + (size_t)WRITE_BUFFERS * WRITE_BUFFER_BYTES;
    CUDA_TRY(cudaStreamCreateWithFlags(&self->uploads.stream, cudaStreamNonBlocking));
    CUDA_TRY(cudaEventCreateWithFlags(&self->uploads.drained, cudaEventBlockingSync | cudaEventDisableTiming));
    for (int32_t i = 0; i < WRITE_BUFFERS; i++) {
        CUDA_TRY(cudaEventCreateWithFlags(&ring->drained[i], cudaEventBlockingSync | cudaEventDisableTiming));
    }
    return STATUS_OK;
}

void memory_close(backend *self) {
    for (int32_t i = 0; i < WRITE_BUFFERS && self->writes.drained[i]; i++) {
        cudaEventDestroy(self->writes.drained[i]);
    }
    if (self->uploads.drained) {
        cudaEventDestroy(self->uploads.drained);
    }
    if (self->uploads.stream) {
        cudaStreamDestroy(self->uploads.stream);
    }
    cudaFreeHost(self->writes.memory);
    VEC_EACH (block, &self->allocations) {
        cudaFree(block->start);
    }
    VEC_FREE(&self->allocations);
}
