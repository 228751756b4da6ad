/* The GEMM in every format, at sizes that all of them allow, and that a GPU's tiled kernels therefore take. Every name
 * starts with "packed" and the format. */
#include "tests/kernels/cases/cases.h"

// clang-format off
#define PACKED(name, batch, rows, width, ...) \
    {&GEMM, "packed " name " " #rows "x" #width " " #batch, batch, .weight_rows = (rows), .columns = (width), \
     __VA_ARGS__}

/* The rows cross each border between kernels and tiles. 2880 columns end in half a block of 128. */
#define ALL_SIZES(name, ...) \
    PACKED(name, DECODES(1), 64, 64, .variants = 7, __VA_ARGS__), \
    PACKED(name, DECODES(1), 192, 2880, .variants = 3, GPU_ONLY, __VA_ARGS__), \
    PACKED(name, DECODES(1), 64, 14336, ONLY(1), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, DECODES(1), 9024, 256, ONLY(4), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, DECODES(2), 64, 1600, ONLY(5), __VA_ARGS__), \
    PACKED(name, DECODES(7), 192, 4096, ONLY(2), .variants = 2, GPU_ONLY, __VA_ARGS__), \
    PACKED(name, DECODES(9), 64, 8256, ONLY(6), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, DECODES(16), 4544, 192, ONLY(0), .variants = 2, GPU_ONLY, __VA_ARGS__), \
    PACKED(name, PROMPT(13), 128, 448, ONLY(8), .variants = 4, GPU_ONLY, __VA_ARGS__), \
    PACKED(name, DECODES(17), 64, 192, .variants = 7, __VA_ARGS__), \
    PACKED(name, PROMPT(32), 192, 2880, ONLY(1), .variants = 2, GPU_ONLY, __VA_ARGS__), \
    PACKED(name, PROMPT(33), 128, 8192, ONLY(5), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, DECODES(64), 320, 1088, ONLY(2), .variants = 2, GPU_ONLY, __VA_ARGS__), \
    PACKED(name, PROMPT(65), 17024, 128, ONLY(7), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, PROMPT(128), 192, 2880, ONLY(6), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, PROMPT(129), 320, 576, ONLY(9), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, PROMPT(257), 192, 1024, ONLY(11), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, PROMPT(2000), 1216, 320, ONLY(4), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, PROMPT(2049), 64, 192, ONLY(2), GPU_ONLY, __VA_ARGS__), \
    PACKED(name " NaN", DECODES(5), 64, 192, ONLY(2), .nan_sequence = true, __VA_ARGS__), \
    PACKED(name " NaN", DECODES(35), 64, 192, ONLY(1), .nan_sequence = true, GPU_ONLY, __VA_ARGS__), \
    PACKED(name " gelu", DECODES(3), 64, 192, ONLY(2), .function = ACTIVATION_GELU_TANH, GPU_ONLY, __VA_ARGS__), \
    PACKED(name " gelu", PROMPT(40), 64, 192, ONLY(2), .function = ACTIVATION_GELU_TANH, GPU_ONLY, __VA_ARGS__), \
    PACKED(name " lora", DECODES(1), 192, 320, ONLY(0), ONE_ADAPTER, GPU_ONLY, __VA_ARGS__), \
    PACKED(name " lora", DECODES(6), 64, 320, ONLY(1), BASE_AND(2), GPU_ONLY, __VA_ARGS__), \
    PACKED(name " lora", MIXED, 64, 192, ONLY(2), BASE_AND(2), __VA_ARGS__)

/* One case for each kind of kernel. */
#define SOME_SIZES(name, ...) \
    PACKED(name, DECODES(1), 64, 2880, ONLY(2), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, DECODES(11), 64, 832, ONLY(5), __VA_ARGS__), \
    PACKED(name, PROMPT(70), 192, 1344, ONLY(2), GPU_ONLY, __VA_ARGS__), \
    PACKED(name, PROMPT(2100), 64, 320, ONLY(7), GPU_ONLY, __VA_ARGS__)

const shape PACKED_SHAPES[] = {
    ALL_SIZES("bf16", .weights = WEIGHTS_BF16),
    ALL_SIZES("row-FP8", .weights = WEIGHTS_FP8),
    ALL_SIZES("row-FP8 quantizing", FP8),
    ALL_SIZES("block-FP8", BLOCK_FP8),
    ALL_SIZES("block-FP8 quantizing", BLOCK_FP8, QUANTIZING),
    ALL_SIZES("int4", INT4),
    ALL_SIZES("int4 zeros", INT4, ZEROS),
    ALL_SIZES("int8", INT8),
    ALL_SIZES("MXFP4", MXFP4),
    ALL_SIZES("NVFP4", NVFP4),

    SOME_SIZES("block-FP8 by 16", BLOCK_FP8, BLOCKS_OF(16)),
    SOME_SIZES("block-FP8 by 32", BLOCK_FP8, BLOCKS_OF(32)),
    SOME_SIZES("block-FP8 by 64, quantizing", BLOCK_FP8, BLOCKS_OF(64), QUANTIZING),
    SOME_SIZES("block-FP8 by 256, quantizing", BLOCK_FP8, BLOCKS_OF(256), QUANTIZING),
    SOME_SIZES("block-FP8 by rows, quantizing", BLOCK_FP8, BLOCKS_OF(FORMAT_WHOLE_ROW), QUANTIZING),
    SOME_SIZES("int4 by 32", INT4, BLOCKS_OF(32)),
    SOME_SIZES("int4 by 32, zeros", INT4, BLOCKS_OF(32), ZEROS),
    SOME_SIZES("int4 by 64, zeros", INT4, BLOCKS_OF(64), ZEROS),
    SOME_SIZES("int4 by 256", INT4, BLOCKS_OF(256)),
    SOME_SIZES("int4 by rows, zeros", INT4, BLOCKS_OF(FORMAT_WHOLE_ROW), ZEROS),
    SOME_SIZES("int4 scattered", INT4, SCATTERED),
    SOME_SIZES("int4 scattered by 32, zeros", INT4, BLOCKS_OF(32), SCATTERED, ZEROS),
    SOME_SIZES("int8 zeros", INT8, ZEROS),
    SOME_SIZES("int8 by 32, zeros", INT8, BLOCKS_OF(32), ZEROS),
    SOME_SIZES("int8 by rows", INT8, BLOCKS_OF(FORMAT_WHOLE_ROW)),
    SOME_SIZES("int8 scattered, zeros", INT8, SCATTERED, ZEROS),

    /* Block FP8 alone has rows and columns that 64 does not divide. */
    PACKED("block-FP8", DECODES(1), 16, 16, .variants = 3, BLOCK_FP8),
    PACKED("block-FP8", DECODES(1), 208, 1552, .variants = 3, BLOCK_FP8, GPU_ONLY),
    PACKED("block-FP8 quantizing", DECODES(13), 48, 784, .variants = 3, BLOCK_FP8, QUANTIZING),
    PACKED("block-FP8 quantizing", PROMPT(100), 208, 144, .variants = 3, BLOCK_FP8, QUANTIZING),
    PACKED("block-FP8 quantizing", PROMPT(100), 128, 1040, .variants = 3, BLOCK_FP8, QUANTIZING, GPU_ONLY),

    PACKED("int4 layer norm", DECODES(3), 64, 192, ONLY(2), .layer_norm = true, .ungated = true, INT4),
    PACKED("int4 layer norm", MIXED, 64, 192, ONLY(2), .layer_norm = true, .ungated = true, INT4),
    PACKED("NVFP4 capped", DECODES(20), 192, 192, ONLY(3), .cap = 1.5f, .head_bias = true, NVFP4),
    PACKED("int4 head", PROMPT(700), 320, 192, ONLY(3), INT4, GPU_ONLY),
    PACKED("int4 head in slabs", DECODES(17), 32832, 4096, ONLY(3), INT4, SCATTERED, ZEROS, GPU_ONLY),
    PACKED("int4 head", PROMPT(5), 64, 64, ONLY(13), INT4),
    {0},
};
// clang-format on
