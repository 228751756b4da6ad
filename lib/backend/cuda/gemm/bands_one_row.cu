/* The GEMM of one row with a quantized matrix, or with one in bf16 that is too wide for one_row.cu. A block takes one
 * band, or in a gated GEMM a band of the gate and the same band of `up`. Each band's warps split its columns as
 * bands.cuh shows, and the first warp adds their sums in order. */
#include "lib/backend/cuda/gemm/bands.cuh"

namespace {

/* With the first a multiprocessor holds 32 warps. The other formats would spill, which costs more than four warps. */
constexpr int registers_for(weight_format format) {
    return format == FORMAT_FP8_BLOCKS || format == FORMAT_MXFP4 || format == FORMAT_INT8 ? 72 : 64;
}

template <typename Reader>
__global__ void MAX_REGISTERS(registers_for(Reader::OF_FORMAT))
    bands_one_row(band_gemm op, const batch_output *gather, const row_term *terms) {
    using product = lone_row_product<Reader>;
    extern __shared__ uint4 staged[];
    __shared__ float of_warp[BAND_MAX_WARPS][BAND + 1]; /* the last is of the input's squares */
    __shared__ band_finish<Reader> finishes[2];
    __shared__ row_term adapted[WARP];
    __shared__ uint4 residual[BAND / VECTOR];
    let_next_kernel_start();
    int warp = warp_index(), splits = op.weight.splits, split = warp < splits ? warp : warp - splits;
    product mine;
    int first_row = blockIdx.x * BAND + (warp < splits ? 0 : op.out_width());
    mine.round.start(op.weight, 0, first_row, split);
    if (split == 0) {
        finishes[warp >= splits].fetch(op.weight, op.bias, 0, first_row);
    }
    auto &my_staging = ((typename product::staging *)staged)[warp];
    fetch_gains(my_staging, op.weight, op.gains, split * product::DEPTH);
    prefetch_gains(op.gains, op.weight.columns);
    const uint4 *in = (const uint4 *)op.in + (gather ? gather->row : 0) * op.weight.row_vectors();
    wait_for_inputs();

    mine.load_input(op.weight, in, split * product::DEPTH);
    if (threadIdx.x < BAND / VECTOR) {
        op.fetch_residual((bf16 *)&residual[threadIdx.x], 0, first_row + threadIdx.x * VECTOR);
    }
    if (terms && split == 0 && lane_index() < min(BAND, op.weight.rows - first_row)) {
        copy_pair_async(&adapted[(warp < splits ? 0 : BAND) + lane_index()], terms + first_row + lane_index());
    }
    mine.run(op.weight, split, in, op.gains, my_staging);
    mine.publish(of_warp[warp]);
    if (op.gains) {
        of_warp[warp][BAND] = lanes_sum(mine.squares);
    }
    wait_for_copies();
    __syncthreads();
    if (warp) {
        return;
    }

    /* Each lane finishes a weight row. */
    int i = threadIdx.x % BAND, is_up = op.epilogue == GEMM_GATED && threadIdx.x >= BAND;
    float y = 0, squares = 0;
#pragma unroll 4
    for (int s = 0; s < splits; s++) {
        y += of_warp[s + (is_up ? splits : 0)][i];
        squares += of_warp[s][BAND];
    }
    y *= finishes[is_up].factor(i);
    if (terms) {
        y = (y + adapted[is_up * BAND + i].term) * adapted[is_up * BAND + i].gain;
    }
    float offset = (float)finishes[is_up].biases[i] + (float)((const bf16 *)residual)[i];
    y = y * (op.gains ? rms_scale(squares, op.weight.columns, op.epsilon) : 1) + offset;
    float up = __shfl_down_sync(ALL_LANES, y, BAND);
    if (int column = blockIdx.x * BAND + i; threadIdx.x < BAND && column < op.out_width()) {
        store_result(op.out, column, op.epilogue, y, up);
    }
}

} // namespace

cudaError_t launch_bands_one_row(const gemm_op *op, int32_t splits, const batch_output *gather, const row_term *terms,
                                 kernel_queue *queue) {
    int warps = splits * (op->epilogue == GEMM_GATED ? 2 : 1);
    return with_reader(op->weight, [&](auto reader) {
        using Reader = decltype(reader);
        return launch(bands_one_row<Reader>, divide_up(gemm_out_width(op), BAND), warps * WARP,
                      warps * sizeof(typename lone_row_product<Reader>::staging), queue, band_gemm(op, splits), gather,
                      terms);
    });
}
