#include "lib/model/holding.h"

/* The fewest columns that may share a scale. A GPU's kernels apply a scale to a whole step of their loop. */
enum { LEAST_CPU_BLOCK = 8, LEAST_GPU_FP8_BLOCK = 16, LEAST_GPU_INTEGER_BLOCK = 32 };

bool holding_stores_fp8(const architecture *model) {
    return architecture_quantized_formats(model) & (1u << FORMAT_FP8_ROWS | 1u << FORMAT_FP8_BLOCKS);
}

stack stack_at(const architecture *model, const tensor_spec *first) {
    stack parts = {first, first + 1};
    while (parts.end < model->tensors + model->tensor_count && parts.end->stacked) {
        parts.end++;
    }
    return parts;
}

static tensor_storage storage_of(stack parts) {
    tensor_storage stored = parts.first->stored;
    STACK_EACH(tensor, parts) {
        stored = tensor_storage_join(stored, tensor->stored);
    }
    return stored;
}

/* Rounding a second time would add to the error of a matrix that is quantized already. */
static bool is_quantizable(stack parts) {
    return tensor_is_quantizable(parts.first) && !format_is_quantized(storage_of(parts).format);
}

bool holding_quantizes(const architecture *model, const engine_settings *settings) {
    if (settings->quantization != PRECISION_FP8 || holding_stores_fp8(model)) {
        return false;
    }
    TENSORS_EACH (tensor, model) {
        if (!tensor->stacked && is_quantizable(stack_at(model, tensor))) {
            return true;
        }
    }
    return false;
}

weight_format holding_layer_format(const architecture *model, backend_kind kind, const engine_settings *settings) {
    bool has_fp8_rows =
        holding_quantizes(model, settings) || architecture_quantized_formats(model) >> FORMAT_FP8_ROWS & 1;
    return has_fp8_rows ? FORMAT_FP8_ROWS : backend_weight_format(kind, model->weight_type);
}

static holding plain(const holding_context *context, stack parts, weight_format format, int32_t columns) {
    holding out = {.shape = {.format = format, .columns = columns}};
    STACK_EACH(tensor, parts) {
        out.shape.rows += shard_rows(context->part, tensor).room;
    }
    return out;
}

holding holding_of_bias(const holding_context *context, stack parts) {
    return plain(context, parts, format_of_type(backend_activation_type(context->kind)), 1);
}

/* A code times its scale has more digits than the checkpoint's own type, so the CPU keeps the product in float32. FP8
 * with a scale for each row is far coarser than that type, and is rounded to it. */
static weight_format wide_format(const holding_context *context, const tensor_spec *first, tensor_storage stored) {
    if (first->use == TENSOR_FLOATS || first->use == TENSOR_FILTERS) {
        return FORMAT_F32;
    }
    if (first->use == TENSOR_NORM || first->use == TENSOR_ADDEND) {
        return format_of_type(backend_activation_type(context->kind));
    }
    dtype type = context->model->weight_type;
    if (format_is_quantized(stored.format)) {
        type = stored.format == FORMAT_FP8_ROWS ? type : DTYPE_F32;
    } else if (first->use == TENSOR_ROUTER || first->use == TENSOR_GATES) {
        type = stored.is_mixed ? DTYPE_F32 : format_info_of(stored.format)->type;
    }
    return backend_weight_format(context->kind, type);
}

/* 0 for a rank that has only padding. */
static int32_t first_held_column(const holding_context *context, stack parts) {
    range held = shard_columns(context->part, parts.first).held;
    return held.count ? held.first : 0;
}

/* The largest power of two whose blocks, counted from the first held column, each lie within one of the checkpoint's.
 */
static int32_t resident_block(const tensor_spec *tensor, int32_t stored_block, int32_t first_column) {
    bool is_power_of_two = (stored_block & (stored_block - 1)) == 0;
    if (stored_block == 0 || (stored_block >= tensor->columns.size && !is_power_of_two)) {
        return FORMAT_WHOLE_ROW;
    }
    int32_t both = stored_block | first_column;
    return both & -both;
}

/* Whether each band of the rank's rows comes from one row of the checkpoint's blocks, however the rows are reordered.
 * An expert's matrix may be a module of its own or a part of a fused one, so it must hold for both. */
static bool bands_fit(const shard *part, stack parts, int32_t block_rows) {
    bool fit = true;
    STACK_EACH(tensor, parts) {
        shard_span span = shard_rows(part, tensor);
        fit &= span.room % FORMAT_BAND_ROWS == 0;
        for (int32_t y = 0; y < span.held.count && fit; y++) {
            int32_t row = span.held.first + y, top = row - y % FORMAT_BAND_ROWS;
            fit = row / block_rows == top / block_rows &&
                  tensor_stored_row(tensor, row) / block_rows == tensor_stored_row(tensor, top) / block_rows;
        }
    }
    return fit;
}

static int32_t least_block(backend_kind kind, weight_format format) {
    int32_t fixed = format_info_of(format)->block_columns;
    if (fixed || kind == BACKEND_CPU) {
        return fixed ? fixed : LEAST_CPU_BLOCK;
    }
    return format == FORMAT_FP8_BLOCKS ? LEAST_GPU_FP8_BLOCK : LEAST_GPU_INTEGER_BLOCK;
}

/* `shape` is quantized. The CPU converts every format to floats as it goes, so it needs no more than for those. */
static status check_fit(const holding_context *context, stack parts, const matrix *shape, tensor_storage stored) {
    const format_info *format = format_info_of(shape->format);
    int32_t multiple = context->kind == BACKEND_CPU ? BACKEND_COLUMN_MULTIPLE : format->multiple;
    if (shape->rows % multiple || shape->columns % multiple) {
        return status_fail(STATUS_UNSUPPORTED, "a rank's share is %d x %d, but %s weights need multiples of %d",
                           shape->rows, shape->columns, format->name, multiple);
    }
    if (shape->format == FORMAT_FP8_BLOCKS && !bands_fit(context->part, parts, stored.block_rows)) {
        return status_fail(STATUS_UNSUPPORTED,
                           "its blocks have %d rows, but each run of %d of a rank's rows must share a scale",
                           stored.block_rows, FORMAT_BAND_ROWS);
    }
    int32_t first_column = first_held_column(context, parts);
    int32_t least = least_block(context->kind, shape->format);
    if (!stored.scatter && resident_block(parts.first, stored.block_columns, first_column) < least) {
        return status_fail(STATUS_UNSUPPORTED,
                           "%d inputs share a scale and a rank's share starts at input %d, but %s weights need "
                           "multiples of %d for both",
                           stored.block_columns, first_column, format->name, least);
    }
    return STATUS_OK;
}

static holding as_stored(const holding_context *context, stack parts, tensor_storage stored) {
    holding out = plain(context, parts, stored.format, shard_columns(context->part, parts.first).room);
    const format_info *format = format_info_of(stored.format);
    if (stored.scatter) {
        out.shape.scattered_blocks = DIVIDE_UP(parts.first->columns.size, stored.block_columns);
    } else if (!format->block_columns) {
        out.shape.block_columns = resident_block(parts.first, stored.block_columns, first_held_column(context, parts));
    }
    if (!format->scale_bytes) {
        out.shape.scale_type = context->kind == BACKEND_CUDA ? DTYPE_BF16 : stored.scale_type;
        out.has_zeros = stored.has_zeros;
    }
    return out;
}

/* A tied head is the embedding's table, which is never quantized. And the head's input never has codes, with which
 * FP8 by rows is planned to need no scratch. */
static bool head_stays_quantized(const holding_context *context, weight_format format) {
    return !context->model->shares_matrix && format != FORMAT_FP8_ROWS;
}

static status explain(status misfit, const holding_context *context, const tensor_spec *tensor) {
    const architecture *model = context->model;
    const char *other_world = context->part->tp_size == 1 ? ""
                              : tensor->experts           ? "another world.expert_parallel or world.tensor_parallel, "
                                                          : "another world.tensor_parallel, ";
    status error =
        status_fail(misfit->code, "a GPU cannot hold %s: %s; use %sthe CPU backend or another checkpoint",
                    tensor_module_name(model, architecture_prefixes(model), tensor).text, misfit->message, other_world);
    status_free(misfit);
    return error;
}

status holding_choose(holding *out, const holding_context *context, stack parts) {
    const tensor_spec *first = parts.first;
    int32_t columns = shard_columns(context->part, first).room;
    if (context->quantizes && is_quantizable(parts)) {
        *out = plain(context, parts, FORMAT_FP8_ROWS, columns);
        out->quantizes = true;
        return STATUS_OK;
    }
    tensor_storage stored = storage_of(parts);
    *out = plain(context, parts, wide_format(context, first, stored), columns);
    if (!format_is_quantized(stored.format) || stored.is_mixed || first->use != TENSOR_LINEAR || first->held_wide) {
        return STATUS_OK;
    }
    holding quantized = as_stored(context, parts, stored);
    status misfit = check_fit(context, parts, &quantized.shape, stored);
    if (misfit && context->kind == BACKEND_CUDA && tensor_is_in_layer(first)) {
        return explain(misfit, context, first);
    }
    if (!misfit && (tensor_is_in_layer(first) || head_stays_quantized(context, stored.format))) {
        *out = quantized;
    }
    status_free(misfit);
    return STATUS_OK;
}
