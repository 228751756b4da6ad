#include "lib/model/pieces.h"

#include <string.h>

#include "lib/model/quantize.h"

enum {
    /* Of a piece of any array but the data. Scales pass through floats as they are read, and this keeps those few. */
    SMALL_PIECE_BYTES = 1 << 20,
    MAX_STAGED_BYTES = 32 << 20,
};

/* What fills one backend_piece: rows of one array, counted through all the matrices of a placement. A piece may so span
 * several experts, which keeps the pieces large however small the checkpoint's tensors are. */
typedef struct {
    const placement *from;
    matrix_array array;
    int64_t first_row, rows;
    float *scales; /* of rows that are quantized as they are read; the loader frees it */
} piece_source;

typedef struct {
    const checkpoint *source;
    const shard *part;
    const backend_interface *interface;
    backend *device;
    model_progress *progress;
    VEC(backend_piece) pieces;
    VEC(piece_source) sources;
    size_t staged_bytes; /* of the sources' scales */
} loader;

size_t pieces_array_bytes(const matrix *shape, matrix_array array, int64_t rows) {
    const format_info *format = format_info_of(shape->format);
    matrix band = *shape;
    band.rows = MAX_OF(format->block_rows, 1);
    switch (array) {
    case ARRAY_DATA:
        return (size_t)rows * shape->columns * format->bits / 8;
    case ARRAY_SCALES:
        return (size_t)(rows / band.rows) * matrix_scale_bytes(&band);
    case ARRAY_ZEROS:
        return format_is_quantized(shape->format) ? (size_t)rows * matrix_blocks_across(shape) : 0;
    case ARRAY_FACTORS:
        return shape->format == FORMAT_NVFP4 ? (size_t)rows * sizeof *shape->factors : 0;
    default:
        return shape->scattered_blocks ? (size_t)(rows / shape->rows) * shape->columns * sizeof *shape->column_blocks
                                       : 0;
    }
}

static char *array_of(const matrix *self, matrix_array array) {
    const void *arrays[ARRAY_COUNT] = {self->data, self->scales, self->zeros, self->factors, self->column_blocks};
    return (char *)arrays[array];
}

static shard_span columns_of(const loader *self, const placement *from) {
    return from->bias ? (shard_span){{0, 1}, 1} : shard_columns(self->part, from->parts.first);
}

static bool is_padded(const loader *self, const placement *from) {
    shard_span columns = columns_of(self, from);
    bool any = columns.held.count < columns.room;
    STACK_EACH(tensor, from->parts) {
        shard_span rows = shard_rows(self->part, tensor);
        any |= rows.held.count < rows.room;
    }
    return any;
}

/* `row` is the place of the slice's first row within the piece. */
static status read_slice(const loader *self, const piece_source *piece, char *buffer, int64_t row,
                         const tensor_slice *slice) {
    const matrix *shape = &piece->from->first;
    char *to = buffer + pieces_array_bytes(shape, piece->array, row);
    if (piece->scales) {
        return quantize_read(self->source, (uint8_t *)to, (size_t)shape->columns, piece->scales + row, slice);
    }
    if (format_is_quantized(shape->format)) {
        return slice_read_array(self->source, to, piece->array, shape, slice);
    }
    return slice_read(self->source, to, format_info_of(shape->format)->type, (size_t)shape->columns, slice);
}

/* Reads what the piece has of one matrix, whose first row is row `top` of the piece, and so may lie before it. */
static status read_matrix(const loader *self, const piece_source *piece, char *buffer, int32_t expert, int64_t top) {
    const placement *from = piece->from;
    const matrix *shape = &from->first;
    range columns = columns_of(self, from).held;
    bool may_pair = piece->array == ARRAY_DATA && format_is_quantized(shape->format) && !from->quantizes && top >= 0 &&
                    top + shape->rows <= piece->rows;
    bool is_shared = from->shared.first && expert == from->parts.first->experts;
    stack parts = is_shared ? from->shared : from->parts;
    STACK_EACH(tensor, parts) {
        shard_span span = shard_rows(self->part, tensor);
        int64_t first = MAX_OF(top, 0), end = MIN_OF(top + span.held.count, piece->rows);
        tensor_slice slice = {architecture_index(checkpoint_architecture(self->source), tensor),
                              from->bias,
                              (int32_t)(span.held.first + first - top),
                              (int32_t)(end - first),
                              columns.first,
                              columns.count,
                              is_shared ? 0 : expert};
        top += span.room;
        if (slice.rows <= 0 || slice.columns == 0) {
            continue;
        }
        if (may_pair && slice_has_pair(self->source, shape, &slice)) {
            return slice_read_pair(self->source, buffer + pieces_array_bytes(shape, ARRAY_DATA, first),
                                   buffer + pieces_array_bytes(shape, ARRAY_DATA, top), shape, &slice);
        }
        TRY(read_slice(self, piece, buffer, first, &slice));
        if (piece->array == ARRAY_COLUMN_BLOCKS) {
            break; /* all parts have the same */
        }
    }
    return STATUS_OK;
}

/* Padding is zeros in every array: a code of 0 is the number 0, or else has a scale of 0. */
static status read_piece(void *context, size_t index, void *buffer) {
    const loader *self = context;
    const piece_source *piece = &self->sources.items[index];
    const placement *from = piece->from;
    if (is_padded(self, from)) {
        memset(buffer, 0, self->pieces.items[index].bytes);
    }
    int64_t rows = from->first.rows;
    for (int64_t held = piece->first_row / rows; held * rows < piece->first_row + piece->rows; held++) {
        self->progress->ticks++;
        TRY(read_matrix(self, piece, buffer, from->experts.first + (int32_t)held, held * rows - piece->first_row));
    }
    return STATUS_OK;
}

/* Loads the pieces that have been added, and forgets them. */
static status flush(loader *self) {
    status error = self->interface->load(self->device, self->pieces.items, self->pieces.count, read_piece, self);
    VEC_EACH (piece, &self->sources) {
        if (piece->scales && !error) {
            float *to = (float *)array_of(&piece->from->first, ARRAY_SCALES) + piece->first_row;
            error = self->interface->write(self->device, to, piece->scales, (size_t)piece->rows * sizeof *to);
        }
        free(piece->scales);
    }
    self->pieces.count = self->sources.count = self->staged_bytes = 0;
    return error;
}

/* Whole matrices if one fits, so that a fused module is read in one pass. */
static int64_t rows_of_piece(const matrix *shape, matrix_array array) {
    size_t most_bytes = array == ARRAY_DATA ? BACKEND_PIECE_BYTES : SMALL_PIECE_BYTES;
    bool takes_whole = array == ARRAY_COLUMN_BLOCKS || pieces_array_bytes(shape, array, shape->rows) <= most_bytes;
    int64_t unit = takes_whole ? shape->rows : array == ARRAY_SCALES ? format_info_of(shape->format)->block_rows : 1;
    return MAX_OF((int64_t)(most_bytes / pieces_array_bytes(shape, array, unit)), 1) * unit;
}

static void add_array(loader *self, const placement *from, matrix_array array) {
    const matrix *shape = &from->first;
    int64_t rows = (int64_t)from->experts.count * shape->rows, each = rows_of_piece(shape, array);
    for (int64_t first = 0; first < rows; first += each) {
        piece_source source = {from, array, first, MIN_OF(each, rows - first), NULL};
        if (from->quantizes) {
            source.scales = mem_alloc((size_t)source.rows, sizeof *source.scales);
            self->staged_bytes += (size_t)source.rows * sizeof *source.scales;
        }
        VEC_PUSH(&self->sources, source);
        VEC_PUSH(&self->pieces, (backend_piece){array_of(shape, array) + pieces_array_bytes(shape, array, first),
                                                pieces_array_bytes(shape, array, source.rows)});
    }
}

static status load_all(loader *self, const placements *all) {
    VEC_EACH (from, all) {
        for (matrix_array array = 0; array < (from->quantizes ? ARRAY_SCALES : ARRAY_COUNT); array++) {
            if (array_of(&from->first, array)) {
                add_array(self, from, array);
            }
        }
        TRY(self->staged_bytes > MAX_STAGED_BYTES ? flush(self) : STATUS_OK);
    }
    TRY(flush(self));
    VEC_EACH (from, all) {
        if (format_is_quantized(from->first.format) && from->experts.count) {
            TRY(self->interface->arrange(self->device, &from->first, from->experts.count));
        }
    }
    return STATUS_OK;
}

status pieces_load(const placements *all, const checkpoint *source, const shard *part, backend *device,
                   const model_options *options) {
    loader self = {source, part, options->interface, device, .progress = options->progress};
    status error = load_all(&self, all);
    VEC_FREE(&self.pieces);
    VEC_FREE(&self.sources);
    return error;
}
