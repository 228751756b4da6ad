#include "lib/checkpoint/schemes/claim.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAX_NAME_BYTES = 160 };

typedef struct {
    char text[MAX_NAME_BYTES];
} tensor_name;

/* A parameter's name stands for the word "weight", so "weight_scale" becomes NAME_scale, and "bias" NAME_bias. */
static tensor_name name_of(const module_claim *self, const char *part) {
    tensor_name name;
    bool is_implied = self->is_parameter && str_starts_with(str_of(part), STR("weight"));
    const char *joint = !self->is_parameter ? "." : is_implied ? "" : "_";
    snprintf(name.text, sizeof name.text, "%s%s%s", self->name, joint, is_implied ? part + strlen("weight") : part);
    return name;
}

const safetensor *claim_peek(const module_claim *self, const char *part) {
    return map_get(self->unclaimed, str_of(name_of(self, part).text));
}

const safetensor *claim_find(const module_claim *self, const char *part) {
    const safetensor *found = map_remove(self->unclaimed, str_of(name_of(self, part).text));
    if (found || !self->is_parameter) {
        return found;
    }
    /* ModelOpt keeps the word, as in gate_up_proj_weight_scale. */
    tensor_name longer;
    snprintf(longer.text, sizeof longer.text, "%s_%s", self->name, part);
    return map_remove(self->unclaimed, str_of(longer.text));
}

status claim_missing(const module_claim *self, const char *part, const char *hint) {
    return status_fail(STATUS_INVALID, "%s: the weights lack the tensor %s%s", self->folder, name_of(self, part).text,
                       hint);
}

status claim_take(const safetensor **out, const module_claim *self, const char *part, const char *hint) {
    *out = claim_find(self, part);
    return *out ? STATUS_OK : claim_missing(self, part, hint);
}

typedef struct {
    int64_t sizes[3];
    int32_t dimensions;
} shape;

static shape shape_of(const module_claim *self, int64_t rows, int64_t columns) {
    int32_t dimensions = columns ? 2 : 1;
    return self->experts ? (shape){{self->experts, rows, columns}, dimensions + 1}
                         : (shape){{rows, columns}, dimensions};
}

bool claim_has_shape(const module_claim *self, const safetensor *tensor, int64_t rows, int64_t columns) {
    shape wanted = shape_of(self, rows, columns);
    return tensor->dimensions == wanted.dimensions &&
           memcmp(tensor->shape, wanted.sizes, (size_t)wanted.dimensions * sizeof *wanted.sizes) == 0;
}

status claim_expect_shape(const module_claim *self, const safetensor *tensor, int64_t rows, int64_t columns) {
    shape wanted = shape_of(self, rows, columns);
    return safetensor_expect_sizes(tensor, wanted.sizes, wanted.dimensions);
}

status claim_expect(const module_claim *self, const safetensor *tensor, const char *type_name, int64_t rows,
                    int64_t columns) {
    TRY(safetensor_expect_type(tensor, type_name));
    return claim_expect_shape(self, tensor, rows, columns);
}

bool claim_is_single(const module_claim *self, const safetensor *tensor) {
    int64_t count = safetensor_rows(tensor);
    return tensor->bytes == count * tensor->element_bytes && (count == 1 || (count && count == self->experts));
}

status claim_expect_unpacked(const stored_module *out, const module_claim *self) {
    if (self->taps) {
        return safetensor_expect_sizes(out->weight, (int64_t[]){self->rows, 1, self->taps}, 3);
    }
    return out->transposed ? claim_expect_shape(self, out->weight, self->columns, self->rows)
                           : claim_expect_shape(self, out->weight, self->rows, self->columns);
}

status claim_expect_multiple(const stored_module *out, int32_t size, const char *what, int32_t multiple) {
    if (size % multiple != 0) {
        return status_fail(STATUS_UNSUPPORTED, "%s: %s is for %d %s, but packed %s codes need a multiple of %d",
                           out->weight->file->path, out->weight->name.ptr, size, what,
                           format_info_of(out->format)->name, multiple);
    }
    return STATUS_OK;
}

static bool states_format(const scheme *settings, weight_format format) {
    bool any = false;
    for (int32_t i = 0; i < settings->coding_count; i++) {
        any |= settings->codings[i].format == format;
    }
    return any;
}

weight_format claim_packed_format(const module_claim *self, const safetensor *words, bool transposed) {
    int64_t count = self->columns / (int32_t)sizeof(int32_t);
    bool fits_bytes = claim_has_shape(self, words, transposed ? count : self->rows, transposed ? self->rows : count);
    return !states_format(self->scheme, FORMAT_INT8) || (states_format(self->scheme, FORMAT_INT4) && !fits_bytes)
               ? FORMAT_INT4
               : FORMAT_INT8;
}

static bool scales_fit(const stored_module *out, const module_claim *self, const coding *blocks) {
    int64_t down = module_block_count(self->rows, blocks->block_rows);
    int64_t across = module_block_count(self->columns, blocks->block_columns);
    if (!blocks->block_rows && claim_is_single(self, out->scales)) {
        return true;
    }
    /* With a transposed layer, a vector of scales might as well be one for each input. */
    if (!blocks->block_columns && (!out->transposed || self->experts) && claim_has_shape(self, out->scales, down, 0)) {
        return true;
    }
    return out->transposed ? claim_has_shape(self, out->scales, across, down)
                           : claim_has_shape(self, out->scales, down, across);
}

static status refuse_scales(const stored_module *out, const module_claim *self, weight_format format) {
    const safetensor *scales = out->scales;
    strbuf text = {0};
    for (int32_t i = 0; i < scales->dimensions; i++) {
        strbuf_printf(&text, "%s%" PRId64, i ? ", " : "", scales->shape[i]);
    }
    strbuf_printf(&text, "] for %d outputs and %d inputs, but the configuration calls for", self->rows, self->columns);
    const char *joint = "";
    for (int32_t i = 0; i < self->scheme->coding_count; i++) {
        const coding *stated = &self->scheme->codings[i];
        if (stated->format == format && stated->block_columns) {
            strbuf_printf(&text, "%s a scale for each block of %d x %d", joint, stated->block_rows,
                          stated->block_columns);
            joint = " or";
        }
    }
    strbuf_printf(&text, "%s", *joint ? "" : " a scale per tensor or per channel, not per block");
    status error = status_fail(STATUS_INVALID, "%s: %s has shape [%s", scales->file->path, scales->name.ptr, text.ptr);
    strbuf_free(&text);
    return error;
}

/* Finds the stated codings of a format whose blocks give the scales their shape. The shape alone would not tell the
 * size of a block, since the last may be short. `out->format` stays unquantized if there are none. */
static status match_coding(coding *out, const stored_module *module, const module_claim *self, weight_format format) {
    *out = (coding){0};
    for (const coding *stated = self->scheme->codings; stated < self->scheme->codings + self->scheme->coding_count;
         stated++) {
        if (stated->format != format || !scales_fit(module, self, stated)) {
            continue;
        }
        bool is_first = !format_is_quantized(out->format);
        bool differs =
            (stated->block_rows != out->block_rows && module_block_count(self->rows, stated->block_rows) > 1) ||
            (stated->block_columns != out->block_columns &&
             module_block_count(self->columns, stated->block_columns) > 1);
        if (!is_first && differs) {
            return status_fail(STATUS_UNSUPPORTED,
                               "%s: %s could be for blocks of %d x %d or of %d x %d, since the configuration has both",
                               module->scales->file->path, module->scales->name.ptr, out->block_rows,
                               out->block_columns, stated->block_rows, stated->block_columns);
        }
        bool has_zeros = stated->has_zeros && (is_first || out->has_zeros);
        *out = *stated;
        out->has_zeros = has_zeros;
    }
    return STATUS_OK;
}

static bool holds_exponents(const safetensor *scales) {
    return safetensor_is(scales, "U8") || safetensor_is(scales, "F8_E8M0");
}

/* The name does not say whether the scales multiply or divide. They usually multiply, also under the first. */
static status take_fp8_scales(stored_module *out, const module_claim *self) {
    out->scales = claim_find(self, "weight_scale_inv");
    out->scales = out->scales ? out->scales : claim_find(self, "scale");
    return out->scales
               ? STATUS_OK
               : claim_take(&out->scales, self, "weight_scale", " (or weight_scale_inv), which an FP8 matrix needs");
}

status claim_fp8(stored_module *out, const module_claim *self) {
    TRY(claim_expect_unpacked(out, self));
    TRY(take_fp8_scales(out, self));
    coding blocks;
    TRY(match_coding(&blocks, out, self, FORMAT_FP8_BLOCKS));
    bool has_blocks = format_is_quantized(blocks.format);
    bool may_be_exponents =
        states_format(self->scheme, FORMAT_FP8_BLOCKS) && !self->scheme->scales_divide && holds_exponents(out->scales);
    TRY(may_be_exponents ? STATUS_OK : safetensor_expect_wide(out->scales));
    if (!has_blocks) {
        blocks = (coding){FORMAT_FP8_ROWS, .block_rows = 1};
        bool by_row = scales_fit(out, self, &blocks);
        TRY(by_row || claim_is_single(self, out->scales) ? STATUS_OK : refuse_scales(out, self, FORMAT_FP8_BLOCKS));
        TRY(safetensor_expect_wide(out->scales));
        blocks.block_rows = by_row;
    }
    out->format = blocks.format;
    out->divides = self->scheme->scales_divide;
    out->block_rows = blocks.block_rows;
    out->block_columns = blocks.block_columns;
    return STATUS_OK;
}

status claim_integer_scales(stored_module *out, bool *has_zeros, const module_claim *self, const char *part) {
    TRY(claim_take(&out->scales, self, part, ", which a matrix of integers needs"));
    TRY(safetensor_expect_wide(out->scales));
    coding blocks;
    TRY(match_coding(&blocks, out, self, out->format));
    if (!states_format(self->scheme, out->format)) {
        return status_fail(STATUS_INVALID, "%s: %s holds %s codes, but the configuration calls for none",
                           out->weight->file->path, out->weight->name.ptr, format_info_of(out->format)->name);
    }
    out->block_rows = blocks.block_rows;
    out->block_columns = blocks.block_columns;
    *has_zeros = blocks.has_zeros;
    return format_is_quantized(blocks.format) ? STATUS_OK : refuse_scales(out, self, out->format);
}

status claim_groups(stored_module *out, const module_claim *self, const char *part) {
    bool are_scattered = true;
    for (int32_t i = 0; i < self->scheme->coding_count; i++) {
        const coding *stated = &self->scheme->codings[i];
        are_scattered &= stated->format != out->format || (stated->is_scattered && out->block_columns);
    }
    out->groups = claim_find(self, part);
    TRY(are_scattered && !out->groups
            ? claim_take(&out->groups, self, part, ", which a matrix in activation order needs")
            : STATUS_OK);
    if (out->groups && module_block_count(self->columns, out->block_columns) > UINT16_MAX) {
        return status_fail(STATUS_LIMIT, "%s: %s has more than %d groups", out->groups->file->path,
                           out->groups->name.ptr, UINT16_MAX);
    }
    return out->groups ? claim_expect(self, out->groups, "I32", self->columns, 0) : STATUS_OK;
}

status claim_e2m1_scales(stored_module *out, const module_claim *self, const char *part) {
    out->transposed = false;
    out->block_rows = 1;
    out->block_columns = format_info_of(out->format)->block_columns;
    TRY(claim_expect_multiple(out, self->columns, "inputs", out->block_columns));
    TRY(claim_take(&out->scales, self, part, ", which a matrix of 4-bit floats needs"));
    if (out->format == FORMAT_NVFP4 || !holds_exponents(out->scales)) {
        TRY(safetensor_expect_type(out->scales, out->format == FORMAT_NVFP4 ? "F8_E4M3" : "U8"));
    }
    return claim_expect_shape(self, out->scales, self->rows, self->columns / out->block_columns);
}

status claim_nvfp4(stored_module *out, const module_claim *self, const char *factor_part) {
    out->format = FORMAT_NVFP4;
    TRY(claim_expect(self, out->weight, "U8", self->rows, self->columns / 2));
    TRY(claim_e2m1_scales(out, self, "weight_scale"));
    TRY(claim_take(&out->factor, self, factor_part, ", which an NVFP4 matrix needs"));
    TRY(safetensor_expect_wide(out->factor));
    return claim_is_single(self, out->factor) ? STATUS_OK : claim_expect_shape(self, out->factor, 1, 0);
}
