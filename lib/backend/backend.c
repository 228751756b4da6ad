#include "lib/backend/backend.h"

#include <dlfcn.h>
#include <libgen.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/backend/cpu/cpu.h"
#include "lib/base/str.h"

#define CUDA_LIBRARY "liblockstep-cuda.so"

/* The library is never unloaded: the CUDA runtime leaves exit handlers behind. */
static status load_cuda_from(const backend_interface **out, const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const backend_interface *found = library ? dlsym(library, "lockstep_backend") : NULL;
    if (!found) {
        return status_fail(STATUS_DEVICE, "cannot load the CUDA backend: %s", dlerror());
    }
    if (found->abi != BACKEND_ABI) {
        return status_fail(STATUS_DEVICE, "%s is from another build: its interface version is %d, and ours is %d", path,
                           found->abi, BACKEND_ABI);
    }
    *out = found;
    return STATUS_OK;
}

static status load_cuda(const backend_interface **out) {
    char *executable = realpath("/proc/self/exe", NULL);
    if (!executable) {
        return status_errno("cannot locate the CUDA backend: /proc/self/exe");
    }
    const char *folder = dirname(executable);
    char *beside = str_format("%s/" CUDA_LIBRARY, folder);
    char *installed = str_format("%s/../lib/lockstep/" CUDA_LIBRARY, folder);
    const char *path = access(beside, F_OK) == 0 ? beside : access(installed, F_OK) == 0 ? installed : NULL;
    status result = path ? load_cuda_from(out, path)
                         : status_fail(STATUS_NOT_FOUND,
                                       "the CUDA backend is not at %s or %s; `make` builds it where nvcc is installed",
                                       beside, installed);
    free(installed);
    free(beside);
    free(executable);
    return result;
}

status backend_find(const backend_interface **out, backend_kind kind) {
    if (kind == BACKEND_CUDA) {
        return load_cuda(out);
    }
    *out = &cpu_backend;
    return STATUS_OK;
}

const char *backend_name(backend_kind kind) {
    return kind == BACKEND_CUDA ? "cuda" : "cpu";
}

dtype backend_activation_type(backend_kind kind) {
    return kind == BACKEND_CUDA ? DTYPE_BF16 : DTYPE_F32;
}

dtype backend_weight_type(backend_kind kind, dtype stored) {
    return kind == BACKEND_CUDA ? DTYPE_BF16 : stored;
}

status backend_check_capped_head_dim(backend_kind kind, int32_t head_dim) {
    if (kind == BACKEND_CUDA && head_dim != 128 && head_dim != 256) {
        return status_fail(
            STATUS_UNSUPPORTED,
            "attn_logit_softcapping with head size %d is not supported: the CUDA backend caps scores at 128 and 256",
            head_dim);
    }
    return STATUS_OK;
}

status backend_check_head_dim(backend_kind kind, int32_t head_dim) {
    if (kind == BACKEND_CUDA && head_dim != 64 && head_dim != 96 && head_dim != 128 && head_dim != 256) {
        return status_fail(STATUS_UNSUPPORTED,
                           "head size %d is not supported: the CUDA backend takes 64, 96, 128 and 256", head_dim);
    }
    if (head_dim <= 0 || head_dim > CPU_MAX_HEAD_DIM || head_dim % BACKEND_COLUMN_MULTIPLE) {
        return status_fail(STATUS_UNSUPPORTED,
                           "head size %d is not supported: the CPU backend takes multiples of %d up to %d", head_dim,
                           BACKEND_COLUMN_MULTIPLE, CPU_MAX_HEAD_DIM);
    }
    return STATUS_OK;
}
