#include "lib/checkpoint/slices.h"

#include <stdlib.h>
#include <string.h>

enum {
    REORDERED_BYTES = 256 << 10, /* are read at a time, and are still in the core's cache when they are moved */
    WORD_COLUMNS = 8,            /* a multiple of the codes in a stored word */
};

/* A slice of a tensor, with the module that stores it. */
typedef struct {
    const stored_module *module;
    const tensor_spec *tensor;
    safetensor_slice part; /* counts the tensor's own rows, in the kernels' order */
} selection;

static selection select_slice(const checkpoint *source, const tensor_slice *slice) {
    return (selection){checkpoint_module(source, slice->tensor, slice->expert),
                       &checkpoint_architecture(source)->tensors[slice->tensor],
                       {slice->first_row, slice->rows, slice->first_column, slice->columns}};
}

/* The module's row that holds row `y` of the selection. */
static int64_t stored_row(const selection *self, int64_t y) {
    int64_t row = self->part.first_row + y;
    return self->module->of_one_expert ? row : tensor_stored_row(self->tensor, (int32_t)row);
}

/* The least run of the module's rows that holds all of the selection, which is not empty. */
static safetensor_slice stored_part(const selection *self) {
    int64_t first = INT64_MAX, last = 0;
    for (int64_t y = 0; y < self->part.rows; y++) {
        int64_t row = stored_row(self, y);
        first = MIN_OF(first, row);
        last = MAX_OF(last, row);
    }
    return (safetensor_slice){first, last + 1 - first, self->part.first_column, self->part.columns};
}

static bool alternates(const selection *self) {
    return self->tensor->alternates && !self->module->of_one_expert;
}

/* As module_read, through a buffer from which each row moves to its place. `next_to` may be NULL; otherwise it receives
 * the stored row that follows each of these. */
static status read_reordered(const selection *self, char *to, char *next_to, dtype type, size_t pitch) {
    size_t row_bytes = module_row_bytes(self->module, type, self->part.columns);
    /* Every batch of a transposed module's rows is a pass over all of its file's bytes, so there is only one. */
    int64_t batch = self->module->transposed ? self->part.rows : (int64_t)DIVIDE_UP(REORDERED_BYTES / 2, row_bytes);
    batch = ROUND_UP(batch, MAX_OF(self->tensor->interleave.head_dim, 1));
    char *buffer = NULL;
    status error = STATUS_OK;
    for (int64_t done = 0; done < self->part.rows && !error; done += batch) {
        selection some = *self;
        some.part.first_row += done;
        some.part.rows = MIN_OF(batch, self->part.rows - done);
        safetensor_slice stored = stored_part(&some);
        stored.rows += next_to != NULL;
        buffer = mem_resize(buffer, (size_t)stored.rows, row_bytes);
        error = module_read(self->module, buffer, type, row_bytes, stored);
        for (int64_t y = 0; y < some.part.rows && !error; y++) {
            const char *row = buffer + (size_t)(stored_row(&some, y) - stored.first_row) * row_bytes;
            memcpy(to + (size_t)(done + y) * pitch, row, row_bytes);
            if (next_to) {
                memcpy(next_to + (size_t)(done + y) * pitch, row + row_bytes, row_bytes);
            }
        }
    }
    free(buffer);
    return error;
}

/* As module_read, for a tensor whose module's parts take turns. It reads each turn's rows alone, and so passes over
 * none of the other parts. */
static status read_in_turns(const selection *self, char *to, dtype type, size_t pitch) {
    int64_t run = self->tensor->rows.size / self->tensor->turns;
    safetensor_slice stored = self->part;
    for (int64_t y = 0; y < self->part.rows; y += stored.rows) {
        stored.first_row = stored_row(self, y);
        stored.rows = MIN_OF(run - (self->part.first_row + y) % run, self->part.rows - y);
        TRY(module_read(self->module, to + (size_t)y * pitch, type, pitch, stored));
    }
    return STATUS_OK;
}

/* The stored numbers or codes in the kernels' order, with nothing applied to them. */
static status read_stored(const selection *self, void *to, dtype type, size_t pitch) {
    if (self->part.rows == 0 || self->part.columns == 0) {
        return STATUS_OK;
    }
    if (self->tensor->interleave.rotary_dim || alternates(self) || (self->tensor->turns && self->module->transposed)) {
        return read_reordered(self, to, NULL, type, pitch);
    }
    if (self->tensor->turns) {
        return read_in_turns(self, to, type, pitch);
    }
    safetensor_slice stored = self->part;
    stored.first_row = stored_row(self, 0);
    return module_read(self->module, to, type, pitch, stored);
}

status slice_read_rows(const safetensor *from, const tensor_spec *tensor, void *to, dtype type, size_t stride,
                       safetensor_slice part) {
    return read_stored(&(selection){&(stored_module){.weight = from}, tensor, part}, to, type,
                       stride * dtype_size(type));
}

static int32_t blocks_across(const selection *self) {
    return module_block_count(self->tensor->columns.size, self->module->block_columns);
}

/* The checkpoint's blocks that a selection touches. Scattered ones may each have a column anywhere. */
static safetensor_slice blocks_of(const selection *self, bool are_scattered) {
    safetensor_slice stored = stored_part(self), blocks = {.columns = blocks_across(self)};
    int32_t rows = self->module->block_rows, columns = self->module->block_columns;
    blocks.first_row = module_block_of(stored.first_row, rows);
    blocks.rows = module_block_of(stored.first_row + stored.rows - 1, rows) + 1 - blocks.first_row;
    if (!are_scattered) {
        blocks.first_column = module_block_of(stored.first_column, columns);
        blocks.columns = module_block_of(stored.first_column + stored.columns - 1, columns) + 1 - blocks.first_column;
    }
    return blocks;
}

/* Where those of the selection's row `y` start, in an array of `blocks`. */
static size_t first_block_of(const selection *self, safetensor_slice blocks, int64_t y) {
    return (size_t)((module_block_of(stored_row(self, y), self->module->block_rows) - blocks.first_row) *
                    blocks.columns);
}

static status read_column_blocks(const selection *self, int32_t *to) {
    return module_read_column_blocks(self->module, to, (int32_t)self->part.first_column, (int32_t)self->part.columns,
                                     blocks_across(self));
}

/* All that the values of a quantized selection are made from. */
typedef struct {
    safetensor_slice blocks;
    uint8_t *codes, *zeros;
    float *scales, factor;
    int32_t *column_blocks;
} quantized_parts;

/* The caller frees the arrays, also after an error. */
static status read_parts(quantized_parts *out, const selection *self, size_t row_bytes) {
    const stored_module *module = self->module;
    out->blocks = blocks_of(self, module->groups != NULL);
    size_t count = (size_t)(out->blocks.rows * out->blocks.columns);
    out->codes = mem_alloc((size_t)self->part.rows, row_bytes);
    out->scales = mem_alloc(count, sizeof *out->scales);
    out->zeros = mem_alloc(count, 1);
    out->column_blocks = mem_alloc((size_t)self->part.columns, sizeof *out->column_blocks);
    TRY(module_read_scales(module, out->scales, out->blocks));
    TRY(format_has_integers(module->format) ? module_read_zeros(module, out->zeros, out->blocks) : STATUS_OK);
    TRY(module_read_factor(module, &out->factor));
    TRY(read_column_blocks(self, out->column_blocks));
    return read_stored(self, out->codes, DTYPE_F8, row_bytes);
}

/* The number that each code stands for, before its zero and its scale. */
static void decode(float *to, weight_format format, const uint8_t *codes, size_t count) {
    static const float e2m1[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    if (format_is_fp8(format)) {
        dtype_convert(to, DTYPE_F32, codes, DTYPE_F8, count);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        int code = format == FORMAT_INT8 ? codes[i] : codes[i / 2] >> i % 2 * 4 & 15;
        to[i] = format_has_integers(format) ? (float)code : e2m1[code];
    }
}

/* Unlike a resident matrix, this takes blocks of any shape and a slice at any place. */
static status read_dequantized(selection self, char *to, dtype type, size_t pitch) {
    size_t wanted = (size_t)self.part.columns, skipped = (size_t)self.part.first_column % WORD_COLUMNS;
    int64_t end = MIN_OF(ROUND_UP(self.part.first_column + self.part.columns, WORD_COLUMNS), self.tensor->columns.size);
    self.part.first_column -= (int64_t)skipped;
    self.part.columns = end - self.part.first_column;
    size_t columns = (size_t)self.part.columns, row_bytes = module_row_bytes(self.module, type, self.part.columns);
    float *row = mem_alloc(columns, sizeof *row);
    quantized_parts parts;
    status error = read_parts(&parts, &self, row_bytes);
    for (size_t y = 0; y < (size_t)self.part.rows && !error; y++) {
        int64_t first = (int64_t)first_block_of(&self, parts.blocks, (int64_t)y) - parts.blocks.first_column;
        decode(row, self.module->format, parts.codes + y * row_bytes, columns);
        for (size_t x = 0; x < columns; x++) {
            int64_t block = first + parts.column_blocks[x];
            row[x] = (row[x] - (float)parts.zeros[block]) * parts.scales[block] * parts.factor;
        }
        dtype_convert(to + y * pitch, type, row + skipped, DTYPE_F32, wanted);
    }
    free(parts.codes);
    free(parts.zeros);
    free(parts.scales);
    free(parts.column_blocks);
    free(row);
    return error;
}

static status read_plus_one(const selection *self, char *to, dtype type, size_t pitch) {
    float *gains = mem_alloc((size_t)self->part.rows, sizeof *gains);
    status error = read_stored(self, gains, DTYPE_F32, sizeof *gains);
    for (size_t i = 0; i < (size_t)self->part.rows; i++) {
        gains[i] += 1;
        dtype_convert(to + i * pitch, type, gains + i, DTYPE_F32, 1);
    }
    free(gains);
    return error;
}

status slice_read(const checkpoint *source, void *to, dtype type, size_t stride, const tensor_slice *slice) {
    selection self = select_slice(source, slice);
    const stored_module *module = self.module;
    size_t pitch = stride * dtype_size(type);
    if (slice->bias) {
        stored_module bias = {.weight = module->bias,
                              .expert = module->expert,
                              .has_experts = module->has_experts,
                              .of_one_expert = module->of_one_expert};
        return read_stored(&(selection){&bias, self.tensor, self.part}, to, type, pitch);
    }
    if (format_is_quantized(module->format) && slice->rows && slice->columns) {
        return read_dequantized(self, to, type, pitch);
    }
    return module->adds_one ? read_plus_one(&self, to, type, pitch) : read_stored(&self, to, type, pitch);
}

static size_t data_pitch(const matrix *like) {
    return matrix_data_bytes(&(matrix){.format = like->format, .rows = 1, .columns = like->columns});
}

/* A code of 0 is not the number 0 in the integer formats, and the padding may share a block, and so a scale, with the
 * last of the slice's columns. So it gets that block's zero point as its code. */
static status pad_integers(const selection *self, uint8_t *to, const matrix *like) {
    selection last = *self;
    last.part.first_column += last.part.columns - 1;
    last.part.columns = 1;
    safetensor_slice blocks = blocks_of(&last, false);
    int32_t block = 0;
    TRY(read_column_blocks(&last, &block));
    blocks.first_column = block;
    uint8_t *zeros = mem_alloc((size_t)blocks.rows, 1);
    status error = module_read_zeros(self->module, zeros, blocks);
    size_t pitch = data_pitch(like), filled = module_row_bytes(self->module, DTYPE_F8, self->part.columns);
    for (int64_t y = 0; y < self->part.rows; y++) {
        int zero = zeros[first_block_of(self, blocks, y)];
        memset(to + (size_t)y * pitch + filled, like->format == FORMAT_INT4 ? zero << 4 | zero : zero, pitch - filled);
    }
    free(zeros);
    return error;
}

static status read_codes(const selection *self, uint8_t *to, const matrix *like) {
    TRY(read_stored(self, to, DTYPE_F8, data_pitch(like)));
    return format_has_integers(like->format) && like->columns > self->part.columns ? pad_integers(self, to, like)
                                                                                   : STATUS_OK;
}

/* Gives each block of `like` the entry of the checkpoint's block that it lies in. `from` is an array of `blocks`, with
 * entries of `size` bytes. */
static void spread_blocks(const selection *self, char *to, const matrix *like, const char *from,
                          safetensor_slice blocks, size_t size) {
    int64_t band = format_info_of(like->format)->block_rows, width = matrix_block_columns(like);
    int64_t count = like->scattered_blocks ? like->scattered_blocks : DIVIDE_UP(self->part.columns, width);
    size_t pitch = (size_t)matrix_blocks_across(like) * size;
    bool are_the_same = like->scattered_blocks || width == self->module->block_columns;
    for (int64_t y = 0; y < self->part.rows; y += band, to += pitch) {
        const char *row = from + first_block_of(self, blocks, y) * size;
        if (are_the_same) {
            memcpy(to, row, (size_t)count * size);
            continue;
        }
        for (int64_t x = 0; x < count; x++) {
            int64_t block = module_block_of(self->part.first_column + x * width, self->module->block_columns);
            memcpy(to + (size_t)x * size, row + (size_t)(block - blocks.first_column) * size, size);
        }
    }
}

static status read_scales_as(const stored_module *module, void *to, dtype type, safetensor_slice blocks) {
    if (type == DTYPE_F32) {
        return module_read_scales(module, to, blocks);
    }
    size_t count = (size_t)(blocks.rows * blocks.columns);
    float *floats = mem_alloc(count, sizeof *floats);
    status error = module_read_scales(module, floats, blocks);
    dtype_convert(to, type, floats, DTYPE_F32, count);
    free(floats);
    return error;
}

/* The scales or the zeros. */
static status read_by_block(const selection *self, char *to, matrix_array array, const matrix *like) {
    safetensor_slice blocks = blocks_of(self, like->scattered_blocks);
    dtype type = format_has_integers(like->format) ? like->scale_type : DTYPE_F32;
    bool are_bytes = array == ARRAY_ZEROS || format_info_of(like->format)->scale_bytes == 1;
    size_t size = are_bytes ? 1 : dtype_size(type);
    void *stored = mem_resize(NULL, (size_t)(blocks.rows * blocks.columns), size);
    status error = array == ARRAY_ZEROS ? module_read_zeros(self->module, stored, blocks)
                   : are_bytes          ? module_read_scale_bytes(self->module, stored, blocks)
                                        : read_scales_as(self->module, stored, type, blocks);
    if (!error) {
        spread_blocks(self, to, like, stored, blocks, size);
    }
    free(stored);
    return error;
}

static status read_factors(const selection *self, float *to) {
    TRY(module_read_factor(self->module, to));
    for (int64_t y = 1; y < self->part.rows; y++) {
        to[y] = to[0];
    }
    return STATUS_OK;
}

/* The padding joins the block of the last column, as pad_integers expects. */
static status read_scattering(const selection *self, uint16_t *to, const matrix *like) {
    int32_t *blocks = mem_alloc((size_t)self->part.columns, sizeof *blocks);
    status error = read_column_blocks(self, blocks);
    for (int64_t x = 0; x < like->columns; x++) {
        to[x] = (uint16_t)blocks[MIN_OF(x, self->part.columns - 1)];
    }
    free(blocks);
    return error;
}

status slice_read_array(const checkpoint *source, void *to, matrix_array array, const matrix *like,
                        const tensor_slice *slice) {
    selection self = select_slice(source, slice);
    switch (array) {
    case ARRAY_DATA:
        return read_codes(&self, to, like);
    case ARRAY_FACTORS:
        return read_factors(&self, to);
    case ARRAY_COLUMN_BLOCKS:
        return read_scattering(&self, to, like);
    default:
        return read_by_block(&self, to, array, like);
    }
}

bool slice_has_pair(const checkpoint *source, const matrix *like, const tensor_slice *slice) {
    selection self = select_slice(source, slice);
    return alternates(&self) && self.tensor->first_row == 0 && like->columns == slice->columns;
}

status slice_read_pair(const checkpoint *source, void *to, void *next_to, const matrix *like,
                       const tensor_slice *slice) {
    selection self = select_slice(source, slice);
    return read_reordered(&self, to, next_to, DTYPE_F8, data_pitch(like));
}
