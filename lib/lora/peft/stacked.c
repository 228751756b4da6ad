#include "lib/lora/peft/stacked.h"

#include <string.h>

#include "lib/lora/peft.h"

typedef enum { STACKS_PLAIN, STACKS_TRANSPOSED, STACKS_UNKNOWN } stack_form;

/* Before 0.19.0, PEFT took every stack for [experts, inputs, outputs], which is so only where transformers holds it
 * transposed. That is always for gpt-oss, and for Qwen3-VL-MoE until transformers 5. From 0.19.1 on PEFT asks the
 * model, and 0.19.0 took the answer the wrong way round. Before 0.18 it did not save its release, but neither do other
 * tools. */
static stack_form form_by_release(const peft_options *options, experts_layout layout) {
    int32_t asks = PEFT_RELEASE(0, 19, 0), is_right = PEFT_RELEASE(0, 19, 1), last_before = PEFT_RELEASE(0, 18, 1);
    if (options->release >= is_right + options->is_development) {
        return STACKS_PLAIN;
    }
    if (layout == EXPERTS_TRANSPOSED && options->release <= last_before) {
        return STACKS_PLAIN;
    }
    bool is_certain = options->release <= last_before || (options->release == asks && !options->is_development);
    return layout == EXPERTS_PLAIN && options->release && is_certain ? STACKS_TRANSPOSED : STACKS_UNKNOWN;
}

status stacks_are_transposed(bool *out, const peft_selection *selection, const peft_options *options,
                             const architecture *model) {
    const safetensor *square = NULL;
    for (size_t i = 0; i < selection->modules.count; i++) {
        const module_source *source = &selection->sources.items[i];
        const tensor_spec *base = &model->tensors[selection->modules.items[i].tensor];
        if (source->form != FACTORS_STACKED || !source->a) {
            continue;
        }
        if (base->module_rows != base->columns.size) {
            *out = source->a->dimensions == 2 && source->a->shape[1] == base->module_rows;
            return STATUS_OK;
        }
        square = square ? square : source->a;
    }
    stack_form form = square ? form_by_release(options, model->family->fused_experts) : STACKS_PLAIN;
    *out = form == STACKS_TRANSPOSED;
    if (form != STACKS_UNKNOWN) {
        return STATUS_OK;
    }
    return status_fail(STATUS_UNSUPPORTED,
                       "%s adapts square matrices, so its shape does not show whether it is transposed, as PEFT before "
                       "0.19.1 may save it, and neither does peft_version in " PEFT_CONFIG_FILE
                       ". If it works with PEFT 0.19.1 or later, set peft_version to that; otherwise merge the adapter "
                       "into its base, and serve that",
                       peft_tensor_name(square));
}

/* One of the two stored factors. A feature is an input or an output. The strides count elements. */
typedef struct {
    const char *data;
    size_t expert_stride, rank_stride, feature_stride;
} stack_view;

/* Inlined for each size, which makes the copy a single move. */
static inline __attribute__((always_inline)) void gather_sized(char *to, const char *from, size_t count, size_t stride,
                                                               size_t size) {
    for (size_t i = 0; i < count; i++) {
        memcpy(to + i * size, from + i * stride * size, size);
    }
}

/* Fills one row of a packed tensor with every `stride`th element from `first` on. */
static void gather_row(char *packed, const packed_tensor *to, size_t row, const char *from, size_t first,
                       size_t stride) {
    size_t size = dtype_size(to->type), count = to->columns;
    char *start = packed + to->offset + row * count * size;
    if (size == sizeof(float)) {
        gather_sized(start, from + first * size, count, stride, sizeof(float));
    } else {
        gather_sized(start, from + first * size, count, stride, sizeof(uint16_t));
    }
}

void stack_unpack(char *packed, const packed_module *first, const tensor_spec *base, const void *lora_a,
                  const void *lora_b, bool transposed) {
    size_t experts = base->experts, rank = first->rank;
    size_t a_columns = transposed ? base->module_rows : base->columns.size;
    stack_view by_rows = {lora_a, rank * a_columns, a_columns, 1}, by_columns = {lora_b, 1, experts, rank * experts};
    stack_view a = transposed ? by_columns : by_rows, b = transposed ? by_rows : by_columns;
    for (size_t expert = 0; expert < experts && !first->shares_a; expert++) {
        for (size_t row = 0; row < rank; row++) {
            gather_row(packed, &first[expert].a, row, a.data, expert * a.expert_stride + row * a.rank_stride,
                       a.feature_stride);
        }
    }
    /* The experts are the inner loop, since they all have a share of each cache line of lora_B. */
    for (int32_t row = 0; row < base->rows.size; row++) {
        size_t start = tensor_stored_row(base, row) * b.feature_stride;
        for (size_t expert = 0; expert < experts; expert++) {
            gather_row(packed, &first[expert].b, row, b.data, start + expert * b.expert_stride, b.rank_stride);
        }
    }
}
