#include "lib/backend/nvidia.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/mem.h"

enum {
    /* A registered transfer over GPUDirect RDMA can hang for ever if it follows small ones (NVIDIA/nccl#2389). The fix
     * came during 2.32, so only later versions are sure to have it. */
    NCCL_REGISTERS_SAFELY = 23300,
    /* NCCL's proxy takes 33 MiB, and each incoming link through host memory 9.2. Four channels, each with a ring and
     * both directions of a tree, make twelve links. */
    AMPLE_SHARED_MIB = 160,
};

static bool attribute_starts_with(const char *device, const char *name, str start) {
    char *path = str_format("%s/%s", device, name);
    strbuf text = {0};
    status_free(file_read_text(&text, path, 64));
    bool matches = str_starts_with(strbuf_view(&text), start);
    strbuf_free(&text);
    free(path);
    return matches;
}

/* Class 3 is the display controllers. NVIDIA also makes bridges, and the audio function of each card. */
static bool is_nvidia_gpu(const char *pci_device) {
    return attribute_starts_with(pci_device, "vendor", STR("0x10de")) &&
           attribute_starts_with(pci_device, "class", STR("0x03"));
}

bool nvidia_find_gpu(char sign[NVIDIA_SIGN_BYTES], const char *root) {
    /* libcuda.so.1 is no sign by itself, since container images carry it to machines without a GPU. The kernel
     * module is one, since it loads only where it finds a GPU. */
    static const struct {
        const char *pattern;
        bool (*confirms)(const char *path); /* NULL if any match counts */
    } SIGNS[] = {
        {"/dev/nvidia[0-9]*", NULL},
        {"/dev/nvidiactl", NULL},
        {"/proc/driver/nvidia/version", NULL},
        {"/dev/nvgpu", NULL},                    /* Jetson */
        {"/usr/lib/wsl/lib/libcuda.so.1", NULL}, /* Windows mounts it from the host's driver */
        {"/sys/bus/pci/devices/*", is_nvidia_gpu},
    };
    *sign = '\0';
    for (size_t i = 0; i < COUNT_OF(SIGNS) && !*sign; i++) {
        char *pattern = str_format("%s%s", root, SIGNS[i].pattern);
        glob_t found = {0};
        glob(pattern, 0, NULL, &found);
        for (size_t at = 0; at < found.gl_pathc && !*sign; at++) {
            if (!SIGNS[i].confirms || SIGNS[i].confirms(found.gl_pathv[at])) {
                snprintf(sign, NVIDIA_SIGN_BYTES, "%s", found.gl_pathv[at] + strlen(root));
            }
        }
        globfree(&found);
        free(pattern);
    }
    return *sign;
}

static int32_t cuda_major(int32_t version) {
    return version / 1000;
}

static int32_t cuda_minor(int32_t version) {
    return version % 1000 / 10;
}

status nvidia_check_versions(const backend_versions *versions) {
    int32_t driver = versions->driver, toolkit = versions->runtime, nccl = versions->collectives;
    if (!driver) {
        return status_fail(STATUS_DEVICE, "no NVIDIA driver is installed, or its libcuda.so.1 is not found. Install "
                                          "it, or start the container with --gpus all");
    }
    if (cuda_major(driver) < cuda_major(toolkit)) {
        return status_fail(STATUS_DEVICE,
                           "the NVIDIA driver supports CUDA up to %d.%d, but the CUDA backend was built with %d.%d. "
                           "Upgrade the driver, or build with an older toolkit, from CUDA %d.%d on",
                           cuda_major(driver), cuda_minor(driver), cuda_major(toolkit), cuda_minor(toolkit),
                           cuda_major(NVIDIA_OLDEST_CUDA), cuda_minor(NVIDIA_OLDEST_CUDA));
    }
    if (nccl < NVIDIA_OLDEST_NCCL) {
        return status_fail(STATUS_DEVICE, "NCCL %d.%d is too old. Install NCCL 2.%d or newer, built for CUDA %d",
                           nccl / 10000, nccl / 100 % 100, NVIDIA_OLDEST_NCCL / 100 % 100, cuda_major(toolkit));
    }
    return STATUS_OK;
}

bool nvidia_driver_compiles_ptx(const backend_versions *versions) {
    return versions->driver >= versions->runtime;
}

status nvidia_load_failure(const char *reason) {
    static const char CUBLAS[] = "libcublasLt.so.";
    const char *cublas = strstr(reason, CUBLAS);
    if (cublas) {
        return status_fail(STATUS_DEVICE,
                           "cannot load the CUDA backend: %s. Install cuBLAS for CUDA %ld, with which the backend was "
                           "built, or add its folder to LD_LIBRARY_PATH",
                           reason, strtol(cublas + strlen(CUBLAS), NULL, 10));
    }
    if (strstr(reason, "libnccl.so") || strstr(reason, "symbol: nccl")) {
        return status_fail(STATUS_DEVICE,
                           "cannot load the CUDA backend: %s. Install NCCL 2.%d or newer (the package libnccl2), or "
                           "add its folder to LD_LIBRARY_PATH",
                           reason, NVIDIA_OLDEST_NCCL / 100 % 100);
    }
    return status_fail(STATUS_DEVICE, "cannot load the CUDA backend: %s. Build it on this machine, with `make`",
                       reason);
}

/* As NCCL reads them: only the number 1 disables, and the level LOC, once called 0, allows no other GPU. */
const char *nvidia_p2p_disabled_by(void) {
    const char *disable = getenv("NCCL_P2P_DISABLE"), *level = getenv("NCCL_P2P_LEVEL");
    if (disable && strtol(disable, NULL, 0) == 1) {
        return "NCCL_P2P_DISABLE";
    }
    return level && (strcmp(level, "LOC") == 0 || strcmp(level, "0") == 0) ? "NCCL_P2P_LEVEL" : NULL;
}

bool nvidia_under_mps(void) {
    return getenv("CUDA_MPS_PIPE_DIRECTORY") || access("/tmp/nvidia-mps/control", F_OK) == 0;
}

bool nvidia_may_register(int32_t nccl_version, bool spans_nodes) {
    return !spans_nodes || nccl_version >= NCCL_REGISTERS_SAFELY;
}

size_t nvidia_free_shared_bytes(const char *folder) {
    struct statvfs usage;
    if (statvfs(folder, &usage)) {
        return 0;
    }
    /* A tmpfs without a size limit reports no blocks at all. */
    return usage.f_blocks ? usage.f_bavail * usage.f_frsize : SIZE_MAX;
}

status nvidia_check_shared_bytes(size_t free_bytes, int32_t ranks_on_node, bool has_stage_communicator) {
    size_t ample_mib = (size_t)ranks_on_node * (has_stage_communicator ? 2 : 1) * AMPLE_SHARED_MIB;
    if (free_bytes / MIB >= ample_mib) {
        return STATUS_OK;
    }
    return status_fail(STATUS_LIMIT,
                       "/dev/shm has %zu MiB free, but NCCL needs up to %zu MiB for %d rank%s without P2P. In a "
                       "container, use --shm-size=%zum",
                       free_bytes / MIB, ample_mib, ranks_on_node, ranks_on_node == 1 ? "" : "s", ample_mib);
}
