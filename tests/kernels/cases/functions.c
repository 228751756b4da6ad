/* LayerNorm, the activation functions with and without a gate, and a head's bias and scale. Each meets the GEMMs for
 * one row, a few and many, and each kernel that expands adapters. Then pooling, in every mode. */
#include "tests/kernels/cases/cases.h"

// clang-format off
#define GATED ONLY(2)
#define GATED_BIAS ONLY(6)
#define LOGITS ONLY(3)
#define EVERY_KERNEL(name, ...) \
    NAMED_GEMM(name, DECODES(1), 200, 576, __VA_ARGS__), \
    NAMED_GEMM(name, DECODES(5), 200, 72, __VA_ARGS__), \
    NAMED_GEMM(name, DECODES(13), 24, 2312, __VA_ARGS__), \
    NAMED_GEMM(name, MIXED, 2056, 64, __VA_ARGS__), \
    NAMED_GEMM(name, DECODES(20), 24, 72, .nan_sequence = true, __VA_ARGS__), \
    NAMED_GEMM(name " lora", DECODES(1), 96, 576, ONE_ADAPTER, __VA_ARGS__), \
    NAMED_GEMM(name " lora", DECODES(11), 96, 72, BASE_AND(2), __VA_ARGS__), \
    NAMED_GEMM(name " lora", MIXED, 96, 72, BASE_AND(2), __VA_ARGS__), \
    NAMED_GEMM(name " lora", PROMPT(301), 96, 72, ONE_ADAPTER, __VA_ARGS__)
#define UNGATED(name, which) EVERY_KERNEL("ungated " name, GATED_BIAS, .ungated = true, .function = (which))
#define MLP(name, batch, ...) \
    {&CHAIN, name " fp8 32x1040 " #batch, batch, .weight_rows = 32, .columns = 1040, FP8, .variants = 2, __VA_ARGS__}
#define POOL(batch, ...) {&POOLING, #batch, batch, .variants = 5, __VA_ARGS__}

const shape FUNCTION_SHAPES[] = {
    EVERY_KERNEL("layer norm", .variants = 5, .layer_norm = true),
    NAMED_GEMM("layer norm", DECODES(2), 8, 8, PLAIN, .layer_norm = true),
    NAMED_GEMM("layer norm", PROMPT(5), 24, 72, ONLY(13), .layer_norm = true),
    NAMED_GEMM("layer norm fp8", DECODES(1), 48, 576, .variants = 4, .layer_norm = true, FP8),
    NAMED_GEMM("layer norm fp8", DECODES(33), 48, 576, .variants = 4, .layer_norm = true, FP8),
    NAMED_GEMM("layer norm fp8", PROMPT(17), 16, 2064, .layer_norm = true, FP8),
    NAMED_GEMM("layer norm fp8 lora", DECODES(17), 112, 80, .variants = 4, .layer_norm = true, FP8, BASE_AND(2)),

    UNGATED("silu", ACTIVATION_SILU),
    UNGATED("gelu by tanh", ACTIVATION_GELU_TANH),
    UNGATED("gelu", ACTIVATION_GELU),
    UNGATED("relu", ACTIVATION_RELU),
    NAMED_GEMM("ungated layer norm", DECODES(1), 72, 64, GATED_BIAS, .ungated = true, .layer_norm = true),
    EVERY_KERNEL("gated gelu", GATED, .function = ACTIVATION_GELU),
    EVERY_KERNEL("gated relu", GATED_BIAS, .function = ACTIVATION_RELU),

    EVERY_KERNEL("head bias", LOGITS, .head_bias = true, .layer_norm = true),
    EVERY_KERNEL("head bias, scale and cap", LOGITS, .head_bias = true, .scale = 3, .cap = 2.5f),
    NAMED_GEMM("head scale", DECODES(1), 200, 72, PLAIN, .scale = 1.5f),
    NAMED_GEMM("head scale", DECODES(33), 1032, 72, LOGITS, .scale = 1.5f),

    MLP("ungated gelu", DECODES(3), .ungated = true, .function = ACTIVATION_GELU),
    MLP("ungated gelu", DECODES(33), .ungated = true, .function = ACTIVATION_GELU),
    MLP("ungated relu", PROMPT(17), .ungated = true, .function = ACTIVATION_RELU),
    MLP("gated relu", PROMPT(17), .function = ACTIVATION_RELU),

    POOL(DECODES(1), .columns = 8),
    POOL(DECODES(5), .columns = 136, .nan_sequence = true),
    POOL(MIXED, .columns = 1032),
    POOL(MIXED, .columns = 72, .nan_sequence = true, .layer_norm = true),
    POOL(PROMPT(301), .columns = 264),
    POOL(PROMPT(2049), .columns = 4096, .gpu_only = true),
    {0},
};
// clang-format on
