/* Puts the packed formats into the order that weights.cuh describes. Within a band that is a transposition, and a band
 * can be larger than shared memory, so a run of bands is copied to a scratch and the kernels gather from there. A
 * thread makes one 16-byte vector of codes, or one scale. It runs once, at load, and overlaps with nothing. */
#include <algorithm>

#include "lib/backend/cuda/gemm/weights.cuh"

namespace {

constexpr int THREADS = 256;

/* The grid is [bands, parts of a band]. `across` counts what a row has: tiles here, and blocks in the next kernel. */
template <weight_format FORMAT> __global__ void arrange_codes(uint4 *out, const uint8_t *in, int across) {
    constexpr int LOADS = tile_codes<FORMAT>::LOADS, ROW_BYTES = tile_codes<FORMAT>::TILE_BYTES / BAND;
    int vector = blockIdx.y * THREADS + threadIdx.x, lane = vector % WARP, load = vector / WARP;
    if (load >= across * LOADS) {
        return;
    }
    /* The codes of the fragment's register `part`, which are those of two adjacent columns. */
    auto pair_at = [&](int step, int part) {
        size_t row = (size_t)blockIdx.x * BAND + lane / QUAD + part % 2 * (BAND / 2);
        int pair = (load / LOADS * TILE_COLUMNS + step * STEP_COLUMNS) / 2 + part / 2 * QUAD + lane % QUAD;
        const uint8_t *codes = in + row * across * ROW_BYTES;
        return FORMAT == FORMAT_INT8 ? uint2{codes[2 * pair], codes[2 * pair + 1]}
                                     : uint2{codes[pair] % 16u, codes[pair] / 16u};
    };
    unsigned words[4] = {};
#pragma unroll
    for (int i = 0; i < 16 / LOADS; i++) {
        int part = i % 4;
        if constexpr (FORMAT == FORMAT_INT8) {
            uint2 pair = pair_at(load % 2 * 2 + i / 4, part);
            words[i / 2] |= (pair.x | pair.y << 16) << part % 2 * 8;
        } else {
            uint2 pair = pair_at(i / 4, part);
            words[i / 4] |= place_code<FORMAT>(pair.x, part) | place_code<FORMAT>(pair.y, part) << 16;
        }
    }
    out[(size_t)blockIdx.x * across * LOADS * WARP + vector] = {words[0], words[1], words[2], words[3]};
}

/* Also for zeros. A quad's scales lie together for each block of an integer format, and for each tile of the others. */
template <weight_format FORMAT, typename Scale>
__global__ void arrange_scales(Scale *out, const Scale *in, int across) {
    constexpr int TOGETHER = is_integer(FORMAT)       ? 1
                             : FORMAT == FORMAT_MXFP4 ? 2
                                                      : 4,
                  PAIRED = is_integer(FORMAT) ? 1 : 2;
    int at = blockIdx.y * THREADS + threadIdx.x;
    if (at >= across * BAND) {
        return;
    }
    int of_quad = at % (2 * TOGETHER), quad = at / (2 * TOGETHER) % (BAND / 2);
    int block = at / (BAND * TOGETHER) * TOGETHER + of_quad / (2 * PAIRED) * PAIRED + of_quad % PAIRED;
    size_t band = (size_t)blockIdx.x * across * BAND;
    Scale scale = in[band + (quad + of_quad / PAIRED % 2 * (BAND / 2)) * across + block];
    out[band + at] = FORMAT == FORMAT_MXFP4 ? place_e8m0(scale) : scale;
}

struct arrangement {
    size_t bands;
    void *scratch;
    size_t scratch_bytes;
    cudaStream_t stream;

    /* One array, of which a band has `count` values of the type that the kernel writes. */
    template <typename Out, typename In>
    cudaError_t run(void (*kernel)(Out *, const In *, int), const void *array, int across, int count) const {
        size_t band_bytes = count * sizeof(Out), at_once = scratch_bytes / band_bytes;
        cudaError_t error = cudaSuccess;
        for (size_t first = 0; array && first < bands && !error; first += at_once) {
            size_t now = std::min(at_once, bands - first);
            Out *place = (Out *)array + first * count;
            kernel_queue alone = {};
            alone.stream = stream;
            error = cudaMemcpyAsync(scratch, place, now * band_bytes, cudaMemcpyDeviceToDevice, stream);
            error = error ? error
                          : launch(kernel, dim3(now, divide_up(count, THREADS)), THREADS, 0, &alone, place,
                                   (const In *)scratch, across);
        }
        return error;
    }

    template <weight_format FORMAT, typename Scale> cudaError_t run(const matrix &first) const {
        int tiles = first.columns / TILE_COLUMNS, blocks = matrix_blocks_across(&first);
        cudaError_t error = run(arrange_codes<FORMAT>, first.data, tiles, tiles * tile_codes<FORMAT>::LOADS * WARP);
        error = error ? error : run(arrange_scales<FORMAT, Scale>, first.scales, blocks, blocks * BAND);
        return error ? error : run(arrange_scales<FORMAT, uint8_t>, first.zeros, blocks, blocks * BAND);
    }
};

} // namespace

cudaError_t launch_arrange(const matrix *first, int32_t count, void *scratch, size_t scratch_bytes,
                           kernel_queue *queue) {
    arrangement job = {(size_t)count * first->rows / BAND, scratch, scratch_bytes, queue->stream};
    switch (first->format) {
    case FORMAT_INT4:
        return job.run<FORMAT_INT4, uint16_t>(*first);
    case FORMAT_INT8:
        return job.run<FORMAT_INT8, uint16_t>(*first);
    case FORMAT_MXFP4:
        return job.run<FORMAT_MXFP4, uint8_t>(*first);
    case FORMAT_NVFP4:
        return job.run<FORMAT_NVFP4, uint8_t>(*first);
    default:
        return cudaSuccess;
    }
}
