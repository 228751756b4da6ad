/* Takes the place of CUDA, NCCL, cuBLAS and the kernels under the CUDA backend's real C code, so that tests can show it
 * machines that we do not have. Nothing is computed: a call that is not defined here just succeeds. Collectives advance
 * an imagined clock by their latency plus the bytes that a rank sends, and CUDA's events read that clock.
 *
 * Files in SIMULATED_FOLDER describe the machine, each with one number:
 *
 *   gpus, driver, nccl   how many there are (2), and the versions (the toolkit's, and 22809)
 *   major                of the GPUs' compute capability (9)
 *   link, link-RANK      GB/s between GPUs (400), and for that rank alone
 *   unified              1 if the GPU's memory is the host's. CUDA then reports 1 GiB free, as with a full page cache
 *   no-p2p               1 if GPUs cannot reach each other's memory. NCCL then needs 40 MiB of /dev/shm for each rank
 *
 * `calls-RANK` gets a line for each registration, for each reduce of the model with its method and bytes, and for each
 * matrix that is dequantized. `graphs-RANK` gets the number of CUDA graphs whenever that changes. */
#include <assert.h>
#include <cublasLt.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>

#include "lib/backend/cuda/runtime/kernels.h"
#include "lib/base/mem.h"
#include "lib/base/str.h"

enum { PEER_LATENCY_US = 4, NCCL_LATENCY_US = 20, SHARED_MIB_PER_RANK = 40, GPU_GIB = 8 };

/* An event holds a time, and a graph a duration. */
struct CUevent_st {
    double us;
};
struct CUgraphExec_st {
    double us;
    bool is_destroyed;
};
struct ncclComm {
    int ranks;
};

static double clock_us, capture_start_us, captured_us;
static int own_rank;
static bool runs_model;
static struct ncclComm world, stage;
static const char *last_nccl_error = "";

/* The linker gives it the name of every other call. */
int simulated_success(void);
int simulated_success(void) {
    return 0;
}

static FILE *open_in_folder(const char *name, int rank, const char *mode) {
    char *path = rank < 0 ? str_format("%s/%s", getenv("SIMULATED_FOLDER"), name)
                          : str_format("%s/%s-%d", getenv("SIMULATED_FOLDER"), name, rank);
    FILE *file = fopen(path, mode);
    free(path);
    return file;
}

static int read_setting(const char *name, int rank, int otherwise) {
    FILE *file = open_in_folder(name, rank, "r");
    if (!file) {
        return otherwise;
    }
    char text[32];
    int value = fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : otherwise;
    fclose(file);
    return value;
}

static int setting(const char *name, int otherwise) {
    return read_setting(name, -1, otherwise);
}

static void note_call(const char *what, size_t bytes) {
    FILE *file = open_in_folder("calls", own_rank, "a");
    fprintf(file, "%s %zu\n", what, bytes);
    fclose(file);
}

static void spend(int latency_us, double sent_bytes) {
    clock_us += latency_us + sent_bytes / 1000 / read_setting("link", own_rank, setting("link", 400));
}

/* Devices and memory. */

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    *driverVersion = setting("driver", CUDART_VERSION);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = setting("gpus", 2);
    return setting("driver", CUDART_VERSION) / 1000 < CUDART_VERSION / 1000 ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    (void)device;
    *prop = (struct cudaDeviceProp){.name = "Simulated GPU",
                                    .totalGlobalMem = (size_t)GPU_GIB << 30,
                                    .major = setting("major", 9),
                                    .multiProcessorCount = 132,
                                    .integrated = setting("unified", 0)};
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice) {
    (void)device, (void)peerDevice;
    *canAccessPeer = !setting("no-p2p", 0);
    return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned flags) {
    (void)devPtr, (void)handle, (void)flags;
    return setting("no-p2p", 0) ? cudaErrorPeerAccessUnsupported : cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    (void)error;
    return "a simulated error";
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *total = (size_t)GPU_GIB << 30;
    *free = setting("unified", 0) ? (size_t)1 << 30 : *total;
    return cudaSuccess;
}

/* Zeros that take no memory until they are written. */
cudaError_t cudaMalloc(void **devPtr, size_t size) {
    *devPtr = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *devPtr == MAP_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaMallocHost(void **ptr, size_t size) {
    return cudaMalloc(ptr, size);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind, cudaStream_t stream) {
    (void)kind, (void)stream;
    memcpy(dst, src, count);
    return cudaSuccess;
}

/* Time. */

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = mem_alloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    (void)flags;
    return cudaEventCreate(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    (void)stream;
    event->us = clock_us;
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    *ms = (float)((end->us - start->us) / 1000);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    (void)stream, (void)mode;
    capture_start_us = clock_us;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
    (void)stream, (void)pGraph;
    captured_us = clock_us - capture_start_us;
    clock_us = capture_start_us;
    return cudaSuccess;
}

static void count_graphs(int change) {
    static int count;
    FILE *file = open_in_folder("graphs", own_rank, "a");
    fprintf(file, "%d\n", count += change);
    fclose(file);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph, unsigned long long flags) {
    (void)graph, (void)flags;
    *pGraphExec = mem_alloc(1, sizeof **pGraphExec);
    (*pGraphExec)->us = captured_us;
    count_graphs(1);
    return cudaSuccess;
}

/* Its memory stays, so that a later use is noticed. */
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
    assert(!graphExec->is_destroyed);
    graphExec->is_destroyed = true;
    count_graphs(-1);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
    (void)stream;
    assert(!graphExec->is_destroyed);
    clock_us += graphExec->us;
    return cudaSuccess;
}

/* NCCL. Its rings send each byte of a sum twice, and each of a gather once, less the rank's own share. */

ncclResult_t ncclGetVersion(int *version) {
    *version = setting("nccl", 22809);
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    (void)result;
    return "unhandled system error";
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return last_nccl_error;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    (void)commId;
    struct statvfs usage;
    if (setting("no-p2p", 0) && statvfs("/dev/shm", &usage) == 0 &&
        usage.f_bavail * usage.f_frsize < (size_t)nranks * SHARED_MIB_PER_RANK * MIB) {
        last_nccl_error = "Error while creating shared memory segment /dev/shm/nccl-XXXXXX";
        return ncclSystemError;
    }
    own_rank = rank;
    world.ranks = nranks;
    *comm = &world;
    return ncclSuccess;
}

/* A pipeline here has two stages. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *config) {
    (void)color, (void)key, (void)config;
    stage.ranks = comm->ranks / 2;
    *newcomm = &stage;
    return ncclSuccess;
}

#if NCCL_VERSION_CODE < 21900
ncclResult_t ncclMemAlloc(void **ptr, size_t size);
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle);
#endif

ncclResult_t ncclMemAlloc(void **ptr, size_t size) {
    return cudaMalloc(ptr, size) ? ncclSystemError : ncclSuccess;
}

/* NOLINTNEXTLINE(misc-misplaced-const): as NCCL declares it */
ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buff, size_t size, void **handle) {
    (void)comm, (void)buff, (void)handle;
    note_call("register", size);
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    (void)sendbuff, (void)op, (void)stream;
    int ranks = comm->ranks, sum_of_ranks = ranks * (ranks + 1) / 2;
    if (datatype == ncclFloat) {
        *(float *)recvbuff = (float)sum_of_ranks; /* what the first collective must give */
    } else if (runs_model) {
        note_call("nccl", count * 2);
    }
    spend(NCCL_LATENCY_US, 2.0 * (double)(count * 2) * (ranks - 1) / ranks);
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
    (void)sendbuff, (void)stream;
    if (!runs_model && datatype == ncclFloat) {
        memset(recvbuff, 0, sendcount * comm->ranks * sizeof(float));
    }
    spend(NCCL_LATENCY_US, (double)(sendcount * sizeof(float)) * (comm->ranks - 1));
    return ncclSuccess;
}

/* The kernels. A rank sends its part to every other, and half of each packet is its epoch. */

cudaError_t launch_peer_reduce(const reduce_op *op, int32_t rows, const peer_links *links, kernel_queue *queue) {
    (void)queue;
    size_t bytes = (size_t)rows * op->width * 2;
    if (runs_model) {
        note_call("peer", bytes);
    }
    spend(PEER_LATENCY_US, 2.0 * (double)bytes * (links->tp_size - 1));
    return cudaSuccess;
}

cudaError_t launch_peer_gather(float *all, const float *mine, size_t count, const peer_links *links,
                               kernel_queue *queue) {
    (void)mine, (void)queue;
    memset(all, 0, count * links->tp_size * sizeof *all);
    spend(PEER_LATENCY_US, 2.0 * (double)(count * sizeof *all) * (links->tp_size - 1));
    return cudaSuccess;
}

cudaError_t hopper_setup(bool *available) {
    *available = setting("major", 9) == 9;
    return cudaSuccess;
}

cudaError_t launch_embed(const embed_op *op, const device_batch *step, kernel_queue *queue) {
    (void)op, (void)step, (void)queue;
    runs_model = true;
    return cudaSuccess;
}

/* It writes all that the kernel would. */
cudaError_t launch_dequantize(const gemm_op *op, kernel_queue *queue) {
    (void)queue;
    size_t bytes = (size_t)op->weight.rows * op->weight.columns * 2;
    memset(op->weight_scratch, 0, bytes);
    note_call("dequantize", bytes);
    return cudaSuccess;
}

size_t cublasLtGetVersion(void) {
    return CUBLAS_VERSION;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc,
                                              cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                              cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                              cublasLtMatmulPreference_t preference, int requestedAlgoCount,
                                              cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
                                              int *returnAlgoCount) {
    (void)lightHandle, (void)operationDesc, (void)Adesc, (void)Bdesc, (void)Cdesc, (void)Ddesc, (void)preference;
    (void)requestedAlgoCount;
    heuristicResultsArray[0] = (cublasLtMatmulHeuristicResult_t){0};
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}
