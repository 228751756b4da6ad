/* What we know of NVIDIA's software: its files, the versions that work together, and the remedy when they do not. It
 * calls none of that software, so the daemon uses it without the CUDA backend. Any thread may call these while none
 * changes the environment.
 *
 * Versions are the libraries' own numbers: 12040 is CUDA 12.4, and 21805 is NCCL 2.18.5. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/backend/backend.h"

/* docs/requirements.md states these. They are macros so that the preprocessor can check the headers against them. */
#define NVIDIA_OLDEST_CUDA 12000
#define NVIDIA_OLDEST_NCCL 21800

enum { NVIDIA_SIGN_BYTES = 64 };

/* Whether an NVIDIA GPU is installed, usable or not: on the PCI bus, or by the files of its driver. `sign` receives the
 * path that shows it, or is left empty. `root` is put before each path: "" outside tests. */
bool nvidia_find_gpu(char sign[NVIDIA_SIGN_BYTES], const char *root);

/* Fails, with the remedy, if the driver is missing or cannot run the toolkit's programs, or if NCCL is too old. */
MUST_USE status nvidia_check_versions(const backend_versions *versions);

/* Within a major version, an older driver runs the toolkit's machine code, but refuses to compile its PTX. */
bool nvidia_driver_compiles_ptx(const backend_versions *versions);

/* The error for a CUDA backend that the dynamic loader refused with `reason`. */
MUST_USE status nvidia_load_failure(const char *reason);

/* The variable by which the operator has forbidden GPUs to reach each other's memory, or NULL. NCCL copies its
 * configuration files into the environment, so those count once it has started. */
const char *nvidia_p2p_disabled_by(void);

/* Whether this process would be a client of NVIDIA's Multi-Process Service. */
bool nvidia_under_mps(void);

/* Whether buffers may be registered with a communicator. */
bool nvidia_may_register(int32_t nccl_version, bool spans_nodes);

/* The free bytes of /dev/shm, or of what stands for it: 0 if it is missing, and SIZE_MAX if it has no limit. */
size_t nvidia_free_shared_bytes(const char *folder);

/* Fails, with the size to give it, if /dev/shm may be too small for a node's ranks. NCCL often takes less, and none
 * over NVLink or where the driver lets it share host memory another way. So this explains a failure, and foretells
 * none. A pipeline whose stages have several ranks has a second communicator, within each stage. */
MUST_USE status nvidia_check_shared_bytes(size_t free_bytes, int32_t ranks_on_node, bool has_stage_communicator);
