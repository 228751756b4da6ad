#include "lib/model/weights.h"

#include <string.h>

#include "lib/model/carver.h"
#include "lib/model/quantize.h"

/* What fills one backend_piece. */
typedef struct {
    tensor_slice slice;
    dtype type;
    size_t stride;
    float *scales; /* of an FP8 matrix: where its rows' go in the staged copy */
} piece_source;

/* Lays the weights out, and notes how to fill them. With a NULL base it only measures. */
typedef struct {
    const model_config *config;
    const shard *part;
    dtype matrix_type, vector_type;
    bool quantizes; /* every projection, as it is read */
    carver memory, scale_memory;
    float *staged_scales; /* the readers fill this copy of scale_memory, which is then written at once */
    int32_t max_fp8_columns;
    int32_t layer;
    VEC(backend_piece) pieces;
    VEC(piece_source) sources;
    const checkpoint *source;
    model_progress *progress;
} layout;

static matrix carve_matrix(layout *self, dtype type, int32_t rows, int32_t columns) {
    matrix out = {carve(&self->memory, rows, columns, dtype_size(type)), type, rows, columns, NULL};
    if (type == DTYPE_F8) {
        out.scales = carve(&self->scale_memory, rows, 1, sizeof(float));
        self->max_fp8_columns = MAX_OF(self->max_fp8_columns, columns);
    }
    return out;
}

/* A stack has one type, so where only a part of it is stored in FP8, that part is widened. */
static dtype type_of_stack(const layout *self, tensor_role first, tensor_role last) {
    bool is_fp8 = first >= TENSOR_Q;
    for (tensor_role role = first; role <= last; role++) {
        is_fp8 &= self->quantizes || role_is_stored_in_fp8(self->config, role, self->layer);
    }
    return is_fp8 ? DTYPE_F8 : self->matrix_type;
}

/* Fills `to` from its row `at` on. Padding is left as the zeros that it was allocated with. */
static void fill(layout *self, matrix to, int32_t at, tensor_slice slice) {
    if (!to.data || slice.columns == 0) {
        return;
    }
    size_t row_bytes = to.columns * dtype_size(to.type);
    int32_t piece_rows = (int32_t)(BACKEND_PIECE_BYTES / row_bytes);
    slice.layer = self->layer;
    for (int32_t done = 0; done < slice.rows; done += piece_rows) {
        piece_source source = {slice, to.type, to.columns, NULL};
        if (to.scales) {
            source.scales = self->staged_scales + (to.scales - (const float *)self->scale_memory.base) + at + done;
        }
        source.slice.first_row += done;
        source.slice.rows = MIN_OF(piece_rows, slice.rows - done);
        VEC_PUSH(&self->sources, source);
        VEC_PUSH(&self->pieces,
                 (backend_piece){(char *)to.data + (size_t)(at + done) * row_bytes, source.slice.rows * row_bytes});
    }
}

static void *whole_vector(layout *self, tensor_role role, bool bias, int32_t size) {
    matrix vector = carve_matrix(self, self->vector_type, size, 1);
    fill(self, vector, 0, (tensor_slice){.role = role, .bias = bias, .rows = size, .columns = 1});
    return vector.data;
}

/* NULL if the model has no such norm. */
static void *norm(layout *self, tensor_role role) {
    int32_t size = role_shape_of(self->config, role).rows;
    return size ? whole_vector(self, role, false, size) : NULL;
}

/* The rank's rows of the roles from `first` to `last`, one under the other. */
static matrix stack(layout *self, tensor_role first, tensor_role last, bool bias) {
    int32_t rows = 0, columns = bias ? 1 : self->config->hidden_size;
    for (tensor_role role = first; role <= last; role++) {
        rows += shard_span_of(self->part, role).room;
    }
    matrix out = carve_matrix(self, bias ? self->vector_type : type_of_stack(self, first, last), rows, columns);
    int32_t at = 0;
    for (tensor_role role = first; role <= last; role++) {
        shard_span span = shard_span_of(self->part, role);
        tensor_slice slice = {.role = role, .bias = bias, .columns = columns};
        slice.first_row = span.held.first;
        slice.rows = span.held.count;
        fill(self, out, at, slice);
        at += span.room;
    }
    return out;
}

static projection split_by_rows(layout *self, tensor_role first, tensor_role last, bool has_bias) {
    projection out = {.weight = stack(self, first, last, false), .first_role = first, .last_role = last};
    out.bias = has_bias ? stack(self, first, last, true).data : NULL;
    return out;
}

static projection split_by_columns(layout *self, tensor_role role, bool has_bias) {
    int32_t hidden = self->config->hidden_size;
    shard_span span = shard_span_of(self->part, role);
    projection out = {.weight = carve_matrix(self, type_of_stack(self, role, role), hidden, span.room),
                      .first_role = role,
                      .last_role = role};
    fill(self, out.weight, 0,
         (tensor_slice){.role = role, .rows = hidden, .first_column = span.held.first, .columns = span.held.count});
    /* The ranks' products are summed, so only the first adds the bias. */
    out.bias = has_bias && self->part->q_heads.first == 0 ? whole_vector(self, role, true, hidden) : NULL;
    return out;
}

static void lay_out_layer(layout *self, layer_weights *out) {
    const model_config *config = self->config;
    out->attention_norm = norm(self, TENSOR_ATTENTION_NORM);
    out->mlp_norm = norm(self, TENSOR_MLP_NORM);
    out->attention_output_norm = norm(self, TENSOR_ATTENTION_OUTPUT_NORM);
    out->mlp_output_norm = norm(self, TENSOR_MLP_OUTPUT_NORM);
    out->q_norm = norm(self, TENSOR_Q_NORM);
    out->k_norm = norm(self, TENSOR_K_NORM);
    out->qkv = split_by_rows(self, TENSOR_Q, TENSOR_V, config->qkv_bias);
    out->o = split_by_columns(self, TENSOR_O, config->o_bias);
    out->gate_up = split_by_rows(self, TENSOR_GATE, TENSOR_UP, config->mlp_bias);
    out->down = split_by_columns(self, TENSOR_DOWN, config->mlp_bias);
}

static matrix vocabulary_matrix(layout *self, tensor_role role) {
    return stack(self, role, role, false);
}

static void lay_out(layout *self, weights *out) {
    const shard *part = self->part;
    out->embedding = part->embeds ? vocabulary_matrix(self, TENSOR_EMBEDDING) : (matrix){0};
    if (part->samples) {
        bool tied = self->config->tied_head;
        out->head =
            tied && part->embeds ? out->embedding : vocabulary_matrix(self, tied ? TENSOR_EMBEDDING : TENSOR_HEAD);
        out->final_norm = norm(self, TENSOR_FINAL_NORM);
    }
    for (int32_t i = 0; i < self->part->layers.count; i++) {
        self->layer = self->part->layers.first + i;
        lay_out_layer(self, &out->layers[i]);
    }
    out->max_fp8_columns = self->max_fp8_columns;
}

bool weights_use_fp8(const model_config *config, bool quantize) {
    return quantize || projections_are_stored_in_fp8(config);
}

static layout start_layout(const model_config *config, const shard *part, backend_kind kind, bool quantize) {
    return (layout){.config = config,
                    .part = part,
                    .matrix_type = backend_weight_type(kind, config->weight_type),
                    .vector_type = backend_activation_type(kind),
                    .quantizes = quantize && !projections_are_stored_in_fp8(config)};
}

static layout measure(layout self) {
    weights unused;
    lay_out(&self, &unused);
    return self;
}

size_t weights_bytes(const model_config *config, const shard *part, backend_kind kind, bool quantize) {
    layout sizes = measure(start_layout(config, part, kind, quantize));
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
    return checkpoint_read(self->source, buffer, piece->type, piece->stride, &piece->slice);
}

status weights_load(weights *out, const checkpoint *source, const shard *part, backend *device,
                    const model_options *options) {
    const backend_interface *interface = options->interface;
    layout self = start_layout(checkpoint_config(source), part, interface->kind, options->request.fp8_weights);
    layout sizes = measure(self);
    size_t scale_bytes = sizes.scale_memory.used_bytes;
    void *memory;
    TRY(interface->allocate(device, &memory, sizes.memory.used_bytes + scale_bytes));
    self.memory.base = memory;
    self.scale_memory.base = self.memory.base + sizes.memory.used_bytes;
    self.staged_scales = mem_alloc(scale_bytes, 1);
    self.source = source;
    self.progress = options->progress;
    lay_out(&self, out);
    status result = interface->load(device, self.pieces.items, self.pieces.count, read_piece, &self);
    result = result ? result : interface->write(device, self.scale_memory.base, self.staged_scales, scale_bytes);
    free(self.staged_scales);
    VEC_FREE(&self.pieces);
    VEC_FREE(&self.sources);
    return result;
}
