#include "lib/backend/cpu/lora.h"

#include "lib/base/mem.h"

enum { TILE_INPUTS = 24, TILE_ROWS = 64 };

_Static_assert((int)ADAPTER_MAX_RANK <= (int)KERNEL_MAX_SPAN, "shrunk inputs are one span, and so need no packing");

lora_module lora_find(const adapter_site *site, int32_t adapter, int32_t part, int32_t held_expert) {
    if (!site->pool || adapter == ADAPTER_NONE) {
        return (lora_module){0};
    }
    const size_t unit_floats = ADAPTER_UNIT_BYTES / sizeof(float);
    const float *resident = (const float *)site->pool + adapter * unit_floats;
    const adapter_module *module = (const adapter_module *)resident + site->first_module + part;
    if (module->experts) {
        module = (const adapter_module *)(resident + module->experts * unit_floats) + held_expert;
    }
    if (!module->rank) {
        return (lora_module){0};
    }
    return (lora_module){.rank = module->rank,
                         .scale = module->scale,
                         .a = resident + module->a * unit_floats,
                         .b = resident + module->b * unit_floats,
                         .gains = module->gains ? resident + module->gains * unit_floats : NULL};
}

lora_own_rows lora_find_own_rows(const adapter_site *site, const batch_sequence *sequence) {
    if (!site->pool || !sequence->own_vocabulary) {
        return (lora_own_rows){.end = INT32_MAX};
    }
    const size_t unit_floats = ADAPTER_UNIT_BYTES / sizeof(float);
    const float *resident = (const float *)site->pool + sequence->adapter * unit_floats;
    const adapter_module *module = (const adapter_module *)resident + site->first_module;
    const adapter_own_rows *rows = (const adapter_own_rows *)(resident + module->own_rows * unit_floats);
    return (lora_own_rows){.count = rows->count,
                           .end = rows->end,
                           .tokens = (const int32_t *)(resident + rows->tokens * unit_floats),
                           .values = resident + rows->values * unit_floats,
                           .biases = resident + rows->biases * unit_floats};
}

static void expand_tile(const cpu_kernels *kernels, const lora_module *module, const lora_expansion *job,
                        int32_t first_input, int32_t offset) {
    int32_t rows = MIN_OF(job->rows - offset, TILE_ROWS), count = MIN_OF(job->input_count - first_input, TILE_INPUTS);
    size_t first_row = (size_t)job->first_row + offset;
    float terms[TILE_INPUTS][TILE_ROWS];
    kernels->multiply(&(kernel_gemm){
        .sums = (float *)terms,
        .sums_stride = TILE_ROWS,
        .weight = {.data = (float *)module->b + first_row * module->rank,
                   .format = FORMAT_F32,
                   .rows = rows,
                   .columns = module->rank},
        .rows = rows,
        .inputs = job->shrunk,
        .packed_count = job->input_count,
        .first_input = first_input,
        .input_count = count,
    });
    for (int32_t i = 0; i < count; i++) {
        float *sums = job->sums + (size_t)(first_input + i) * job->sums_stride + offset;
#pragma omp simd
        for (int32_t row = 0; row < rows; row++) {
            sums[row] += module->scale * terms[i][row];
        }
        if (module->gains) {
#pragma omp simd
            for (int32_t row = 0; row < rows; row++) {
                sums[row] *= module->gains[first_row + row];
            }
        }
    }
}

void lora_expand(const cpu_kernels *kernels, const lora_module *module, const lora_expansion *job) {
    for (int32_t offset = 0; offset < job->rows; offset += TILE_ROWS) {
        for (int32_t input = 0; input < job->input_count; input += TILE_INPUTS) {
            expand_tile(kernels, module, job, input, offset);
        }
    }
}
