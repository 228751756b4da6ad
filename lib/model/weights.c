#include "lib/model/weights.h"

#include <string.h>

#include "lib/model/carver.h"
#include "lib/model/quantize.h"

/* What fills one backend_piece. */
typedef struct {
    tensor_slice slice;
    weight_format format;
    size_t stride;
    float *scales; /* of an FP8 matrix: where its rows' go in the staged copy */
} piece_source;

/* Lays the weights out, and notes how to fill them. With a NULL base it only measures. */
typedef struct {
    const architecture *model;
    const shard *part;
    backend_kind kind;
    bool quantizes; /* every quantizable matrix, as it is read */
    carver memory, scale_memory;
    float *staged_scales; /* the readers fill this copy of scale_memory, which is then written at once */
    gemm_needs needs;
    const void *adapter_pool;
    VEC(backend_piece) pieces;
    VEC(piece_source) sources;
    const checkpoint *source;
    model_progress *progress;
} layout;

static matrix carve_matrix(layout *self, weight_format format, int32_t rows, int32_t columns) {
    matrix out = {.format = format, .rows = rows, .columns = columns};
    out.data = carve(&self->memory, 1, 1, matrix_data_bytes(&out));
    if (format_is_quantized(format)) {
        out.scales = carve(&self->scale_memory, 1, 1, matrix_scale_bytes(&out));
        size_t scratch_bytes = backend_weight_scratch_bytes(self->kind, &out, self->needs.take_codes);
        self->needs.weight_scratch_bytes = MAX_OF(self->needs.weight_scratch_bytes, scratch_bytes);
    }
    return out;
}

/* Declared tensors that lie one under the other in memory. */
typedef struct {
    const tensor_spec *first, *end;
} stack;

/* A stack is one matrix with one format, so where its parts are stored in different ones, all are dequantized. */
static weight_format format_of(const layout *self, stack parts, bool bias) {
    if (bias || parts.first->use == TENSOR_NORM || parts.first->use == TENSOR_ADDEND) {
        return format_of_type(backend_activation_type(self->kind));
    }
    weight_format format = self->quantizes ? FORMAT_FP8_ROWS : parts.first->format;
    bool keeps = format_is_quantized(format);
    for (const tensor_spec *tensor = parts.first; tensor < parts.end; tensor++) {
        keeps &= tensor_is_quantizable(tensor) && (self->quantizes || tensor->format == format);
    }
    return keeps ? format : backend_weight_format(self->kind, self->model->weight_type);
}

/* Fills `to` from its row `at` on. Padding is left as the zeros that it was allocated with. */
static void fill(layout *self, matrix to, int32_t at, tensor_slice slice) {
    if (!to.data || slice.columns == 0) {
        return;
    }
    size_t row_bytes = matrix_data_bytes(&(matrix){.format = to.format, .rows = 1, .columns = to.columns});
    int32_t piece_rows = (int32_t)(BACKEND_PIECE_BYTES / row_bytes);
    for (int32_t done = 0; done < slice.rows; done += piece_rows) {
        piece_source source = {slice, to.format, to.columns, NULL};
        if (to.scales) {
            ptrdiff_t first = (const float *)to.scales - (const float *)self->scale_memory.base;
            source.scales = self->staged_scales + first + at + done;
        }
        source.slice.first_row += done;
        source.slice.rows = MIN_OF(piece_rows, slice.rows - done);
        VEC_PUSH(&self->sources, source);
        VEC_PUSH(&self->pieces,
                 (backend_piece){(char *)to.data + (size_t)(at + done) * row_bytes, source.slice.rows * row_bytes});
    }
}

/* The rank's share of the stack's weights, or of its biases. */
static matrix place(layout *self, stack parts, bool bias) {
    shard_span columns = bias ? (shard_span){{0, 1}, 1} : shard_columns(self->part, parts.first);
    int32_t rows = 0, at = 0;
    for (const tensor_spec *tensor = parts.first; tensor < parts.end; tensor++) {
        rows += shard_rows(self->part, tensor).room;
    }
    matrix out = carve_matrix(self, format_of(self, parts, bias), rows, columns.room);
    for (const tensor_spec *tensor = parts.first; tensor < parts.end; tensor++) {
        shard_span span = shard_rows(self->part, tensor);
        fill(self, out, at,
             (tensor_slice){architecture_index(self->model, tensor), bias, span.held.first, span.held.count,
                            columns.held.first, columns.held.count});
        at += span.room;
    }
    return out;
}

static adapter_site site_of(const layout *self, stack parts) {
    adapter_site site = {.pool = self->adapter_pool, .first_module = parts.first->adapter_module};
    int32_t end = 0;
    for (const tensor_spec *tensor = parts.first; tensor < parts.end; tensor++) {
        end += shard_rows(self->part, tensor).room;
        site.part_ends[site.parts++] = end;
    }
    return site;
}

static void lay_out_stack(layout *self, rank_weights *out, stack parts) {
    const tensor_spec *first = parts.first, *table = architecture_embedding(self->model);
    weight *to = &out->blocks[first->block].slots[first->slot];
    bool is_held_already = self->model->shares_matrix && first == architecture_head(self->model) && self->part->embeds;
    to->matrix = is_held_already ? out->blocks[table->block].slots[table->slot].matrix : place(self, parts, false);
    if (first->has_bias && shard_holds_bias(self->part, first)) {
        to->bias = place(self, parts, true).data;
    }
    if (first->adaptable) {
        to->adapters = site_of(self, parts);
    }
}

static void lay_out(layout *self, rank_weights *out) {
    const tensor_spec *end = self->model->tensors + self->model->tensor_count;
    out->blocks = mem_alloc(spec_block_count(&self->model->spec), sizeof *out->blocks);
    for (stack parts = {.first = self->model->tensors}; parts.first < end; parts.first = parts.end) {
        parts.end = parts.first + 1;
        while (parts.end < end && parts.end->stacked) {
            parts.end++;
        }
        if (shard_holds(self->part, parts.first)) {
            lay_out_stack(self, out, parts);
        }
    }
}

weight_format weights_layer_format(const architecture *model, backend_kind kind, bool quantize) {
    return quantize || architecture_stores_fp8(model) ? FORMAT_FP8_ROWS
                                                      : backend_weight_format(kind, model->weight_type);
}

bool weights_want_codes(const architecture *model, bool quantize) {
    return quantize || (model->quantizes_activations && architecture_stores_fp8(model));
}

static layout start_layout(const architecture *model, const shard *part, backend_kind kind, bool quantize) {
    return (layout){
        .model = model, .part = part, .kind = kind, .quantizes = quantize && !architecture_stores_fp8(model)};
}

static layout measure(layout self) {
    rank_weights unused;
    lay_out(&self, &unused);
    free(unused.blocks);
    return self;
}

size_t weights_measure(gemm_needs *needs, const architecture *model, const shard *part, backend_kind kind,
                       const budget_request *request) {
    layout empty = start_layout(model, part, kind, request->settings.quantization == PRECISION_FP8);
    empty.needs.take_codes =
        weights_want_codes(model, request->settings.quantization == PRECISION_FP8) && !request->lacks_fp8_gemm;
    layout sizes = measure(empty);
    *needs = sizes.needs;
    return sizes.memory.used_bytes + sizes.scale_memory.used_bytes;
}

static status read_piece(void *context, size_t index, void *buffer) {
    const layout *self = context;
    const piece_source *piece = &self->sources.items[index];
    if (piece->stride != (size_t)piece->slice.columns) {
        memset(buffer, 0, self->pieces.items[index].bytes);
    }
    self->progress->ticks++;
    if (piece->scales) {
        return quantize_read(self->source, buffer, piece->stride, piece->scales, &piece->slice);
    }
    return slice_read(self->source, buffer, format_info_of(piece->format)->type, piece->stride, &piece->slice);
}

status weights_load(rank_weights *out, const checkpoint *source, const shard *part, const void *adapter_pool,
                    backend *device, const model_options *options) {
    const backend_interface *interface = options->interface;
    layout self = start_layout(checkpoint_architecture(source), part, interface->kind,
                               options->request.settings.quantization == PRECISION_FP8);
    layout sizes = measure(self);
    size_t scale_bytes = sizes.scale_memory.used_bytes;
    void *memory;
    TRY(interface->allocate(device, &memory, sizes.memory.used_bytes + scale_bytes));
    self.memory.base = memory;
    self.scale_memory.base = self.memory.base + sizes.memory.used_bytes;
    self.staged_scales = mem_alloc(scale_bytes, 1);
    self.source = source;
    self.adapter_pool = adapter_pool;
    self.progress = options->progress;
    lay_out(&self, out);
    status result = interface->load(device, self.pieces.items, self.pieces.count, read_piece, &self);
    result = result ? result : interface->write(device, self.scale_memory.base, self.staged_scales, scale_bytes);
    free(self.staged_scales);
    VEC_FREE(&self.pieces);
    VEC_FREE(&self.sources);
    return result;
}
