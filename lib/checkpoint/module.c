/* Safetensors are little-endian, like every host that Lockstep runs on. So a word that packs neighbouring columns from
 * its lowest bits up is already a run of a resident row, and only whole words ever need to move. */
#include "lib/checkpoint/module.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    LINE_BYTES = 64, /* of a cache */
    PREFETCHED_ROWS = 8,
    WORD_BITS = 32,
    WORD_NIBBLES = 8,
    E8M0_BIAS = 127,
    E8M0_NAN = 0xFF,
    E4M3_NAN = 0x7F, /* with either sign */
    SIGN_BIT = 0x80,
};

/* One of the module's tensors, without the dimension of the experts. A lone scale may serve all experts. */
static safetensor own_part(const stored_module *self, const safetensor *tensor) {
    bool is_shared = !self->has_experts || safetensor_rows(tensor) == 1;
    return self->has_experts && tensor->dimensions ? safetensor_at(tensor, is_shared ? 0 : self->expert) : *tensor;
}

/* to[rows, columns] from from[columns, rows]. It is inlined for each size, which makes the copy a single move.
 * The lines that it writes lie a row apart, which is too far for the processor to foresee. */
static inline __attribute__((always_inline)) void
transpose(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t rows, size_t columns, size_t size) {
    for (size_t y = 0; y < rows; y++) {
        __builtin_prefetch(to + (y + PREFETCHED_ROWS) * to_pitch, 1);
#pragma GCC unroll 8
        for (size_t x = 0; x < columns; x++) {
            memcpy(to + y * to_pitch + x * size, from + x * from_pitch + y * size, size);
        }
    }
}

/* For the rows of a buffer that is read down its columns: an odd number of cache lines, so that the rows do not all
 * compete for one set of the cache. */
static size_t spread_pitch(size_t bytes) {
    return (DIVIDE_UP(bytes, LINE_BYTES) | 1) * LINE_BYTES;
}

/* `part` counts the matrix as it would be if it were not transposed. It takes a strip of stored rows at a time: just
 * enough to write one whole cache line of each row of the result, so that the strip stays in the cache. */
static status read_transposed(const safetensor *from, char *to, size_t pitch, safetensor_slice part) {
    size_t size = (size_t)from->element_bytes, rows = (size_t)part.rows, strip_pitch = spread_pitch(rows * size);
    int64_t strip_rows = LINE_BYTES / from->element_bytes;
    char *strip = mem_resize(NULL, (size_t)MIN_OF(strip_rows, part.columns), strip_pitch);
    status error = STATUS_OK;
    for (int64_t done = 0; done < part.columns && !error; done += strip_rows) {
        safetensor_slice stored = {part.first_column + done, MIN_OF(strip_rows, part.columns - done), part.first_row,
                                   part.rows};
        error = safetensor_read_raw(from, strip, strip_pitch, stored);
        if (!error && size == 4) {
            transpose(to + done * 4, pitch, strip, strip_pitch, rows, (size_t)stored.rows, 4);
        } else if (!error && size == 2) {
            transpose(to + done * 2, pitch, strip, strip_pitch, rows, (size_t)stored.rows, 2);
        } else if (!error) {
            transpose(to + done, pitch, strip, strip_pitch, rows, (size_t)stored.rows, 1);
        }
    }
    free(strip);
    return error;
}

static bool is_transposed(const stored_module *self, const safetensor *own) {
    return self->transposed && own->dimensions == 2;
}

/* The elements of one of the module's tensors as they are, but always as [rows, columns]. */
static status read_elements(const stored_module *self, const safetensor *tensor, void *to, size_t pitch,
                            safetensor_slice part) {
    safetensor own = own_part(self, tensor);
    return is_transposed(self, &own) ? read_transposed(&own, to, pitch, part)
                                     : safetensor_read_raw(&own, to, pitch, part);
}

/* The same, converted to `type`. */
static status read_numbers(const stored_module *self, const safetensor *tensor, char *to, dtype type, size_t pitch,
                           safetensor_slice part) {
    safetensor own = own_part(self, tensor);
    if (!is_transposed(self, &own)) {
        return safetensor_read(&own, to, type, pitch / dtype_size(type), part);
    }
    if (type == own.type) {
        return read_transposed(&own, to, pitch, part);
    }
    size_t row_bytes = (size_t)part.columns * dtype_size(own.type);
    char *buffer = mem_resize(NULL, (size_t)part.rows, row_bytes);
    status error = read_transposed(&own, buffer, row_bytes, part);
    for (size_t y = 0; y < (size_t)part.rows && !error; y++) {
        dtype_convert(to + y * pitch, type, buffer + y * row_bytes, own.type, (size_t)part.columns);
    }
    free(buffer);
    return error;
}

/* The place, within an AWQ word, of the nibble of a row. */
static size_t awq_place(int64_t row) {
    return (size_t)(row % WORD_NIBBLES / 2 + row % 2 * 4);
}

/* Exchanges the bits of `lower` that `mask` selects with those of `upper` that lie `shift` places higher. */
static inline void exchange_bits(uint32_t *upper, uint32_t *lower, size_t count, int shift, uint32_t mask) {
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        uint32_t difference = (upper[i] >> shift ^ lower[i]) & mask;
        lower[i] ^= difference;
        upper[i] ^= difference << shift;
    }
}

/* The words at one place of 8 rows are a square of nibbles. This transposes `count` such squares side by side, by
 * exchanging the off-diagonal quarters of the square, then those of each quarter, and then those of each sixteenth. */
static void transpose_nibbles(uint32_t *rows, size_t stride, size_t count) {
    static const uint32_t masks[] = {[1] = 0x0F0F0F0F, [2] = 0x00FF00FF, [4] = 0x0000FFFF};
    for (size_t apart = 4; apart > 0; apart /= 2) {
        for (size_t row = 0; row < WORD_NIBBLES; row++) {
            if (!(row & apart)) {
                exchange_bits(rows + row * stride, rows + (row + apart) * stride, count, (int)apart * 4, masks[apart]);
            }
        }
    }
}

/* Like read_transposed, in strips. Once the nibbles of 8 stored rows are transposed, each word holds 8 columns of one
 * row of the result, and the word's row among those 8 is that row's place in an AWQ word. */
static status read_packed_rows(const safetensor *from, char *to, size_t pitch, safetensor_slice part) {
    enum { STRIP_ROWS = 2 * LINE_BYTES };
    int64_t first_word = part.first_row / WORD_NIBBLES;
    int64_t words = DIVIDE_UP(part.first_row + part.rows, WORD_NIBBLES) - first_word;
    size_t strip_pitch = spread_pitch((size_t)words * sizeof(uint32_t)), stride = strip_pitch / sizeof(uint32_t);
    uint32_t *strip = mem_resize(NULL, STRIP_ROWS, strip_pitch);
    status error = STATUS_OK;
    for (int64_t done = 0; done < part.columns && !error; done += STRIP_ROWS) {
        safetensor_slice stored = {part.first_column + done, MIN_OF(STRIP_ROWS, part.columns - done), first_word,
                                   words};
        size_t squares = (size_t)stored.rows / WORD_NIBBLES;
        error = safetensor_read_raw(from, strip, strip_pitch, stored);
        for (size_t square = 0; square < squares && !error; square++) {
            transpose_nibbles(strip + square * WORD_NIBBLES * stride, stride, (size_t)words);
        }
        for (int64_t y = 0; y < part.rows && !error; y++) {
            int64_t row = part.first_row + y;
            const uint32_t *first = strip + awq_place(row) * stride + (row / WORD_NIBBLES - first_word);
            transpose(to + (size_t)y * pitch + done / 2, pitch, (const char *)first, WORD_NIBBLES * strip_pitch, 1,
                      squares, sizeof *first);
        }
    }
    free(strip);
    return error;
}

/* Adds 128 to each, which turns a two's complement into the code of FORMAT_INT8. */
static void offset_bytes(uint8_t *bytes, size_t count) {
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        bytes[i] ^= SIGN_BIT;
    }
}

size_t module_row_bytes(const stored_module *self, dtype type, int64_t columns) {
    return format_is_quantized(self->format) ? (size_t)columns * format_info_of(self->format)->bits / 8
                                             : (size_t)columns * dtype_size(type);
}

status module_read(const stored_module *self, void *to, dtype type, size_t pitch, safetensor_slice part) {
    if (!format_is_quantized(self->format)) {
        return read_numbers(self, self->weight, to, type, pitch, part);
    }
    if (self->packs_rows) {
        safetensor own = own_part(self, self->weight);
        return read_packed_rows(&own, to, pitch, part);
    }
    int64_t per_element = self->weight->element_bytes * 8 / format_info_of(self->format)->bits;
    safetensor_slice elements = {part.first_row, part.rows, part.first_column / per_element,
                                 part.columns / per_element};
    TRY(read_elements(self, self->weight, to, pitch, elements));
    bool is_signed = safetensor_is(self->weight, "I8") && self->format == FORMAT_INT8;
    for (size_t y = 0; is_signed && y < (size_t)part.rows; y++) {
        offset_bytes((uint8_t *)to + y * pitch, (size_t)part.columns);
    }
    return STATUS_OK;
}

static status refuse_number(const safetensor *tensor, float number) {
    return status_fail(STATUS_INVALID, "%s: %s holds %g", tensor->file->path, tensor->name.ptr, number);
}

/* `*number` is one of the tensor's, which divides the codes or multiplies them. */
static status make_multiplier(float *number, const safetensor *tensor, bool divides) {
    float stored = *number;
    *number = divides ? 1 / stored : stored;
    return isfinite(stored) && isfinite(*number) ? STATUS_OK : refuse_number(tensor, stored);
}

status module_read_scale_bytes(const stored_module *self, uint8_t *to, safetensor_slice blocks) {
    size_t count = (size_t)(blocks.rows * blocks.columns);
    TRY(read_elements(self, self->scales, to, (size_t)blocks.columns, blocks));
    bool has_nan = memchr(to, E8M0_NAN, count) || (self->scales->readable && memchr(to, E4M3_NAN, count));
    return has_nan ? refuse_number(self->scales, NAN) : STATUS_OK;
}

static status read_exponents(const stored_module *self, float *to, safetensor_slice blocks) {
    size_t count = (size_t)(blocks.rows * blocks.columns);
    uint8_t *exponents = mem_alloc(count, 1);
    status error = module_read_scale_bytes(self, exponents, blocks);
    for (size_t i = 0; i < count; i++) {
        to[i] = ldexpf(1, exponents[i] - E8M0_BIAS);
    }
    free(exponents);
    return error;
}

status module_read_scales(const stored_module *self, float *to, safetensor_slice blocks) {
    if (!self->scales->readable) {
        return read_exponents(self, to, blocks);
    }
    TRY(read_numbers(self, self->scales, (char *)to, DTYPE_F32, (size_t)blocks.columns * sizeof *to, blocks));
    for (int64_t i = 0; i < blocks.rows * blocks.columns; i++) {
        TRY(make_multiplier(&to[i], self->scales, self->divides && !self->factor));
    }
    return STATUS_OK;
}

/* Every scheme packs the zeros of neighbouring rows into one word. */
static status read_packed_zeros(const stored_module *self, uint8_t *to, safetensor_slice blocks) {
    int32_t bits = format_info_of(self->format)->bits, per_word = WORD_BITS / bits;
    safetensor_slice packed = blocks;
    packed.first_row /= per_word;
    packed.rows = DIVIDE_UP(blocks.first_row + blocks.rows, per_word) - packed.first_row;
    size_t columns = (size_t)blocks.columns;
    uint32_t *words = mem_alloc((size_t)packed.rows * columns, sizeof *words);
    uint32_t mask = (1u << bits) - 1, own_one = self->zero_storage == ZEROS_LESS_ONE;
    uint32_t word_of_ones = self->zero_storage == ZEROS_LESS_ONE_BORROWING ? UINT32_MAX / mask : 0;
    status error = read_elements(self, self->zeros, words, columns * sizeof *words, packed);
    for (int64_t row = blocks.first_row; row < blocks.first_row + blocks.rows; row++, to += columns) {
        const uint32_t *from = words + (row / per_word - packed.first_row) * blocks.columns;
        size_t shift = (self->packs_rows ? awq_place(row) : (size_t)(row % per_word)) * (size_t)bits;
#pragma omp simd
        for (size_t x = 0; x < columns; x++) {
            to[x] = (uint8_t)((((from[x] + word_of_ones) >> shift) + own_one) & mask);
        }
    }
    free(words);
    return error;
}

status module_read_zeros(const stored_module *self, uint8_t *to, safetensor_slice blocks) {
    size_t count = (size_t)(blocks.rows * blocks.columns);
    int32_t middle = 1 << (format_info_of(self->format)->bits - 1);
    if (!self->zeros) {
        memset(to, middle, count);
        return STATUS_OK;
    }
    if (!safetensor_is(self->zeros, "I8")) {
        return read_packed_zeros(self, to, blocks);
    }
    TRY(read_elements(self, self->zeros, to, (size_t)blocks.columns, blocks));
    for (size_t i = 0; i < count; i++) {
        int32_t zero = to[i] - (to[i] & SIGN_BIT) * 2;
        if (zero < -middle || zero >= middle) {
            return refuse_number(self->zeros, (float)zero);
        }
        to[i] = (uint8_t)(zero + middle);
    }
    return STATUS_OK;
}

status module_read_factor(const stored_module *self, float *out) {
    *out = 1;
    if (!self->factor) {
        return STATUS_OK;
    }
    safetensor own = own_part(self, self->factor);
    TRY(safetensor_read(&own, out, DTYPE_F32, 1, (safetensor_slice){0, 1, 0, 1}));
    return make_multiplier(out, self->factor, self->divides);
}

status module_read_column_blocks(const stored_module *self, int32_t *to, int32_t first_column, int32_t columns,
                                 int32_t block_count) {
    if (!self->groups) {
        for (int32_t i = 0; i < columns; i++) {
            to[i] = (int32_t)module_block_of(first_column + i, self->block_columns);
        }
        return STATUS_OK;
    }
    safetensor own = own_part(self, self->groups);
    TRY(safetensor_read_raw(&own, to, sizeof *to, (safetensor_slice){first_column, columns, 0, 1}));
    for (int32_t i = 0; i < columns; i++) {
        if (to[i] < 0 || to[i] >= block_count) {
            return status_fail(STATUS_INVALID, "%s: %s puts input %d in group %d, but the groups are 0 to %d",
                               own.file->path, own.name.ptr, first_column + i, to[i], block_count - 1);
        }
    }
    return STATUS_OK;
}
