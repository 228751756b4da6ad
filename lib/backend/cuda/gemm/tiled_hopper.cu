#include "lib/backend/cuda/gemm/tiles.h"

cudaError_t launch_tiled_hopper(const tiled_gemm *, kernel_queue *) {
    return cudaErrorNotSupported;
}
