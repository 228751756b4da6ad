/* Finds and opens a GPU, and exports the backend's table. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/backend/cpu/machine.h"
#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

enum { OLDEST_ARCHITECTURE = 8, FIRST_OVERLAPPING_ARCHITECTURE = 9 };

/* An older driver cannot capture a kernel in a CUDA graph so that it starts before the one before it has ended. */
enum { FIRST_OVERLAPPING_DRIVER = 12030 };

/* For the errors that are the machine's, and not ours. */
static const char *remedy_for(cudaError_t error) {
    switch (error) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
        return ". Upgrade the NVIDIA driver, or build with a toolkit no newer than the CUDA that nvidia-smi shows";
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorNoKernelImageForDevice:
        return ". The CUDA backend has no machine code for this GPU, and the driver cannot compile any for it. Upgrade "
               "the driver to the toolkit's CUDA version, or build with a toolkit and CUDA_ARCHS that cover the GPU";
    case cudaErrorSystemDriverMismatch:
        return ". NVIDIA's kernel module and libcuda.so.1 are of different versions: reboot after a driver upgrade";
    case cudaErrorCompatNotSupportedOnDevice:
        return ". Reboot if the driver was upgraded, or take the cuda-compat package off the library path";
    case cudaErrorStubLibrary:
        return ". Take the toolkit's folder of stubs off LD_LIBRARY_PATH";
    case cudaErrorSystemNotReady:
        return ". Start nvidia-fabricmanager, in the same version as the driver";
    case cudaErrorNoDevice:
        return ". Check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists the GPUs for this user";
    default:
        return "";
    }
}

status cuda_check(cudaError_t error, const char *call) {
    if (!error) {
        return STATUS_OK;
    }
    return status_fail(STATUS_DEVICE, "%s: %s%s", call, cudaGetErrorString(error), remedy_for(error));
}

/* Of unified memory, CUDA counts the page cache as used, and knows nothing of a container's limit. */
static status read_memory(backend_device *out) {
    if (!out->unified_memory) {
        return cuda_check(cudaMemGetInfo(&out->free_bytes, &out->total_bytes), "reading its free memory");
    }
    backend_device host;
    TRY(machine_describe(&host, ""));
    out->free_bytes = host.free_bytes;
    out->total_bytes = host.total_bytes;
    return STATUS_OK;
}

/* The kernels that every GPU from sm_80 on runs, so that one machine can test them all. */
static bool wants_portable_kernels(void) {
    return getenv("LOCKSTEP_PORTABLE_KERNELS") != NULL;
}

static bool multiplies_fp8(const struct cudaDeviceProp *properties) {
    return matmul_has_fp8(properties) && !wants_portable_kernels();
}

static status describe_current(backend_device *out, int32_t device, const struct cudaDeviceProp *properties) {
    snprintf(out->name, sizeof out->name, "GPU %d (%.64s)", device, properties->name);
    out->unified_memory = properties->integrated;
    out->multiplies_fp8 = multiplies_fp8(properties);
    return status_context(read_memory(out), "%s", out->name);
}

static backend_versions versions(void) {
    backend_versions found = {.runtime = CUDART_VERSION, .collectives = collectives_version()};
    cudaDriverGetVersion(&found.driver);
    return found;
}

static status count_devices(int *count) {
    backend_versions found = versions();
    TRY(nvidia_check_versions(&found));
    return cuda_check(cudaGetDeviceCount(count), "looking for GPUs");
}

static status list_devices(backend_device *devices, int32_t *count) {
    int found = 0;
    TRY(count_devices(&found));
    *count = MIN_OF(found, BACKEND_MAX_DEVICES);
    for (int32_t i = 0; i < *count; i++) {
        struct cudaDeviceProp properties;
        CUDA_TRY(cudaGetDeviceProperties(&properties, i));
        devices[i] = (backend_device){.total_bytes = properties.totalGlobalMem};
        for (int32_t other = 0; other < *count; other++) {
            int reaches = 0;
            CUDA_TRY(other == i ? cudaSuccess : cudaDeviceCanAccessPeer(&reaches, i, other));
            devices[i].peer_access |= (uint64_t)reaches << other;
        }
        /* A GPU too full to take a context is still listed, with nothing free, so that it is refused for that. */
        cudaSetDevice(i);
        status_free(describe_current(&devices[i], i, &properties));
    }
    return STATUS_OK;
}

static status describe(backend *self, backend_device *out) {
    out->has_hopper_tiles = self->has_hopper_tiles;
    out->peer_collectives = self->reduces.by_peers != 0;
    out->peer_sizes = peer_timing_encode(self);
    return describe_current(out, self->options.device, &self->properties);
}

static status take_device(backend *self) {
    int32_t device = self->options.device;
    int count = 0;
    TRY(count_devices(&count));
    if (device >= count) {
        return status_fail(STATUS_DEVICE, "world.devices names GPU %d, but only %d are visible", device, count);
    }
    CUDA_TRY(cudaGetDeviceProperties(&self->properties, device));
    if (self->properties.major < OLDEST_ARCHITECTURE) {
        return status_fail(STATUS_UNSUPPORTED, "GPU %d (%s) is sm_%d%d; bf16 needs sm_80 or newer", device,
                           self->properties.name, self->properties.major, self->properties.minor);
    }
    TRY(status_context(cuda_check(cudaSetDevice(device), "cudaSetDevice"),
                       "GPU %d (%s) cannot be opened; does another process hold it?", device, self->properties.name));
    CUDA_TRY(cudaStreamCreateWithFlags(&self->queue.stream, cudaStreamNonBlocking));
    self->queue.multiprocessors = self->properties.multiProcessorCount;
    int compiled_for = 0;
    TRY(status_context(cuda_check(kernels_setup(&compiled_for), "loading the kernels"), "GPU %d (%s) is sm_%d%d",
                       device, self->properties.name, self->properties.major, self->properties.minor));
    self->multiplies_fp8 = multiplies_fp8(&self->properties);
    if (wants_portable_kernels()) {
        return STATUS_OK;
    }
    CUDA_TRY(hopper_setup(&self->has_hopper_kernels));
    self->has_hopper_tiles = self->has_hopper_kernels && TOOLKIT_HAS_HOPPER_TILES;
    /* Kernels built for an older architecture lack the waits that make overlapping safe, whatever they run on. */
    self->queue.can_overlap =
        compiled_for >= FIRST_OVERLAPPING_ARCHITECTURE * 10 && versions().driver >= FIRST_OVERLAPPING_DRIVER;
    return STATUS_OK;
}

static void close_backend(backend *self) {
    bool started_whole = self->steps.graphs.count > 0;
    steps_close(self); /* NCCL waits for every graph that captured it */
    peers_close(self);
    collectives_close(self, started_whole);
    matmul_close(self);
    memory_close(self);
    if (self->queue.stream) {
        cudaStreamDestroy(self->queue.stream);
    }
    free(self);
}

static status open_parts(backend *self) {
    TRY(take_device(self));
    TRY(memory_open(self));
    TRY(matmul_open(self));
    TRY(collectives_open(self));
    return peers_open(self);
}

static status open_backend(backend **out, const backend_options *options) {
    backend *self = mem_alloc(1, sizeof *self);
    self->options = *options;
    status result = open_parts(self);
    if (result) {
        close_backend(self);
        return result;
    }
    *out = self;
    return STATUS_OK;
}

__attribute__((visibility("default"))) const backend_interface lockstep_backend = {
    .abi = BACKEND_ABI,
    .kind = BACKEND_CUDA,
    .collectives_version = collectives_version,
    .versions = versions,
    .list_devices = list_devices,
    .open = open_backend,
    .close = close_backend,
    .describe = describe,
    .allocate = memory_allocate,
    .take_buffer = collectives_take_buffer,
    .return_buffer = collectives_return_buffer,
    .load = memory_load,
    .arrange = operation_arrange,
    .write = memory_write,
    .upload = memory_upload,
    .read = memory_read,
    .prepare = steps_prepare,
    .submit = steps_submit,
    .sample_late = steps_sample_late,
    .collect = steps_collect,
    .touched_experts = steps_touched_experts,
    .vectors = steps_vectors,
    .outcomes = steps_outcomes,
    .collective = collectives_run,
    .embed = operation_embed,
    .gemm = operation_gemm,
    .quantize = operation_quantize,
    .wide_norm = operation_wide_norm,
    .attend = operation_attend,
    .latent = operation_latent,
    .delta = operation_delta,
    .join = operation_join,
    .copy = operation_copy,
    .folds_shared_expert = folds_shared_expert,
    .route = operation_route,
    .experts = operation_experts,
    .reduce = operation_reduce,
    .relay = operation_relay,
    .pooling = steps_pooling,
    .sample = operation_sample,
};
