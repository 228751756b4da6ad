#include "lib/lora/peft/own_rows.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "lib/lora/peft/base.h"

enum { BLOCK_ROWS = 64 };

/* A bf16 base that was loaded as f16 for training differs by this much in its smallest numbers. */
#define F16_SUBNORMAL_ERROR 0x1p-25f

/* Some consecutive rows. */
typedef struct {
    float *values; /* [BLOCK_ROWS, width] */
    float biases[BLOCK_ROWS];
} block;

/* The embedding or the head. */
typedef struct {
    const tensor_spec *base;
    const safetensor *matrix, *bias, *trained; /* each may be NULL */
    int32_t *trained_places;                   /* [size]: 1 + the token's row in `trained`, or 0; NULL without that */
    bool drops_bias;                           /* PEFT's layer for trained tokens leaves out the head's bias */
    packed_module module;                      /* of rank 0 without LoRA */
    module_source factors;
    int32_vec tokens; /* that have a row of their own */
    float *mean;      /* [width + 1], of the base's rows and then of its bias; made when it is first needed */
} end_rows;

struct own_rows {
    const peft_request *request;
    int32_t size, width;
    end_rows ends[END_COUNT];
    block blocks[2];
    /* While filling. */
    char *packed;
    const packed_vocabulary *vocabulary;
    status error;
};

/* Reading rows. */

static status read_stored(float *to, const safetensor *from, int64_t first, int64_t rows, int64_t columns) {
    return safetensor_read(from, to, DTYPE_F32, (size_t)columns, (safetensor_slice){first, rows, 0, columns});
}

static status read_base(const own_rows *self, const end_rows *end, float *to, bool bias, int32_t first, int32_t rows) {
    tensor_slice slice = {.tensor = architecture_index(self->request->model, end->base),
                          .bias = bias,
                          .first_row = first,
                          .rows = rows,
                          .columns = bias ? 1 : self->width};
    return peft_read_base(self->request, to, slice.columns, slice);
}

static status read_base_block(const own_rows *self, const end_rows *end, block *to, int32_t first, int32_t rows) {
    memset(to->biases, 0, sizeof to->biases);
    TRY(read_base(self, end, to->values, false, first, rows));
    return end->base->has_bias ? read_base(self, end, to->biases, true, first, rows) : STATUS_OK;
}

static status find_mean(own_rows *self, end_rows *end) {
    size_t width = self->width;
    int32_t size = end->base->rows.size;
    block *part = &self->blocks[1];
    double *sums = mem_alloc(width + 1, sizeof *sums);
    status error = STATUS_OK;
    for (int32_t first = 0; first < size && !error; first += BLOCK_ROWS) {
        int32_t rows = MIN_OF(BLOCK_ROWS, size - first);
        error = read_base_block(self, end, part, first, rows);
        for (int32_t row = 0; row < rows; row++) {
            for (size_t i = 0; i < width; i++) {
                sums[i] += part->values[row * width + i];
            }
            sums[width] += part->biases[row];
        }
    }
    end->mean = mem_alloc(width + 1, sizeof *end->mean);
    for (size_t i = 0; i <= width; i++) {
        end->mean[i] = (float)(sums[i] / size);
    }
    free(sums);
    return error;
}

/* The matrix or the bias, from the file if that has it. */
static status read_untrained(own_rows *self, end_rows *end, float *to, bool bias, int32_t first, int32_t rows) {
    const safetensor *stored = bias ? end->bias : end->matrix;
    size_t columns = bias ? 1 : self->width;
    if (stored) {
        return read_stored(to, stored, first, rows, (int64_t)columns);
    }
    int32_t known = MAX_OF(MIN_OF(rows, end->base->rows.size - first), 0);
    TRY(known ? read_base(self, end, to, bias, first, known) : STATUS_OK);
    TRY(known < rows && !end->mean ? find_mean(self, end) : STATUS_OK);
    for (int32_t row = known; row < rows; row++) {
        memcpy(to + row * columns, end->mean + (bias ? self->width : 0), columns * sizeof *to);
    }
    return STATUS_OK;
}

/* Fills the first block with the rows as they are before LoRA. It may overwrite the second. */
static status read_block(own_rows *self, end_rows *end, int32_t first, int32_t rows) {
    block *to = &self->blocks[0];
    TRY(peft_go_on(self->request));
    TRY(read_untrained(self, end, to->values, false, first, rows));
    memset(to->biases, 0, sizeof to->biases);
    TRY(end->base->has_bias && !end->drops_bias ? read_untrained(self, end, to->biases, true, first, rows) : STATUS_OK);
    for (int32_t row = 0; end->trained_places && row < rows; row++) {
        int32_t place = end->trained_places[first + row];
        TRY(place ? read_stored(to->values + (size_t)row * self->width, end->trained, place - 1, 1, self->width)
                  : STATUS_OK);
    }
    return STATUS_OK;
}

/* Planning. */

/* NaN differs from everything. */
static bool differ(const float *one, const float *other, size_t count) {
    int same = 1;
#pragma omp simd reduction(& : same)
    for (size_t i = 0; i < count; i++) {
        same &= fabsf(one[i] - other[i]) <= F16_SUBNORMAL_ERROR;
    }
    return !same;
}

static status are_equal(bool *out, own_rows *self, const safetensor *one, const safetensor *other) {
    *out = one == other || (one && other);
    for (int32_t first = 0; *out && one != other && first < self->size; first += BLOCK_ROWS) {
        int32_t rows = MIN_OF(BLOCK_ROWS, self->size - first);
        TRY(peft_go_on(self->request));
        TRY(read_stored(self->blocks[0].values, one, first, rows, self->width));
        TRY(read_stored(self->blocks[1].values, other, first, rows, self->width));
        *out = memcmp(self->blocks[0].values, self->blocks[1].values, sizeof(float) * rows * self->width) == 0;
    }
    return STATUS_OK;
}

/* In a tied model, PEFT loads a matrix that is not in modules_to_save into the memory that both ends share. */
static status choose_matrices(own_rows *self, const peft_options *options, const peft_tensors *tensors) {
    end_rows *embedding = &self->ends[END_EMBEDDING], *head = &self->ends[END_HEAD];
    bool is_tied = self->request->model->shares_matrix;
    for (model_end end = 0; end < END_COUNT; end++) {
        model_end opposite = end == END_HEAD ? END_EMBEDDING : END_HEAD;
        const end_tensors *other = &tensors->ends[opposite];
        const safetensor *shared = options->saves[opposite] && !options->ties_saved ? other->untrained : other->matrix;
        const safetensor *own = tensors->ends[end].matrix;
        self->ends[end].matrix = own || !(is_tied || options->ties_saved) ? own : shared;
    }
    bool same = false;
    TRY(are_equal(&same, self, embedding->matrix, head->matrix));
    head->matrix = same ? embedding->matrix : head->matrix;
    if (!same && (options->ties_saved || (is_tied && !options->saves[END_EMBEDDING] && !options->saves[END_HEAD]))) {
        return status_fail(STATUS_INVALID,
                           "%s and %s differ, but PEFT would load both into one tied matrix; to use each as it is, "
                           "name both in modules_to_save, and set ensure_weight_tying to false",
                           peft_tensor_name(embedding->matrix), peft_tensor_name(head->matrix));
    }
    return STATUS_OK;
}

static void add_tokens(end_rows *end, int32_t first, int32_t last) {
    for (int32_t token = first; token < last; token++) {
        VEC_PUSH(&end->tokens, token);
    }
}

static status list_changed_tokens(own_rows *self, end_rows *end, bool is_saved) {
    int32_t known = MIN_OF(self->size, end->base->rows.size);
    bool may_differ = end->matrix || end->bias || end->drops_bias, compares = may_differ && self->request->base;
    const block *ours = &self->blocks[0], *theirs = &self->blocks[1];
    for (int32_t first = 0; first < known && (may_differ || end->trained); first += BLOCK_ROWS) {
        int32_t rows = MIN_OF(BLOCK_ROWS, known - first);
        TRY(compares ? read_block(self, end, first, rows) : STATUS_OK);
        TRY(compares ? read_base_block(self, end, &self->blocks[1], first, rows) : STATUS_OK);
        for (int32_t row = 0; row < rows; row++) {
            size_t at = (size_t)row * self->width;
            bool changed = compares ? differ(ours->values + at, theirs->values + at, self->width) ||
                                          differ(ours->biases + row, theirs->biases + row, 1)
                                    : is_saved;
            if (changed || (end->trained_places && end->trained_places[first + row])) {
                VEC_PUSH(&end->tokens, first + row);
            }
        }
    }
    add_tokens(end, known, self->size);
    /* On the embedding, DoRA's norms run over all tokens, so one row changes all. The head is treated alike, since the
     * base's norms may be zero in rows that the adapter lacks. */
    if (end->module.gains.rows && (end->tokens.count || self->size != end->base->rows.size)) {
        end->tokens.count = 0;
        add_tokens(end, 0, self->size);
    }
    return STATUS_OK;
}

static void set_up_end(own_rows *self, model_end which, const peft_selection *selection, const peft_options *options,
                       const peft_tensors *tensors) {
    const architecture *model = self->request->model;
    end_rows *end = &self->ends[which];
    const json *ids = options->trained_tokens[which];
    end->base = model_end_tensor(model, which);
    end->bias = tensors->ends[which].bias;
    end->trained = tensors->ends[options->ties_tokens ? END_EMBEDDING : which].trained;
    end->drops_bias = ids && end->base->has_bias;
    end->trained_places = ids ? mem_alloc(self->size, sizeof *end->trained_places) : NULL;
    for (size_t i = 0; ids && i < ids->count; i++) {
        end->trained_places[ids->items[i].integer] = (int32_t)i + 1;
    }
    for (size_t i = 0; i < selection->modules.count; i++) {
        if (selection->modules.items[i].tensor == architecture_index(model, end->base)) {
            end->module = selection->modules.items[i];
            end->factors = selection->sources.items[i];
        }
    }
}

static void drop_module(peft_selection *selection, int32_t tensor) {
    size_t kept = 0;
    for (size_t i = 0; i < selection->modules.count; i++) {
        selection->modules.items[kept] = selection->modules.items[i];
        selection->sources.items[kept] = selection->sources.items[i];
        kept += selection->modules.items[i].tensor != tensor;
    }
    selection->modules.count = selection->sources.count = kept;
}

/* The type that holds the rows as exactly as they will be used. */
static dtype type_of(const own_rows *self, const end_rows *end) {
    if (self->request->rows_in_bf16) {
        return DTYPE_BF16;
    }
    bool is_copy = end->matrix && !end->module.rank && (!end->trained || end->trained->type == end->matrix->type);
    return is_copy ? end->matrix->type : DTYPE_F32;
}

static bool have_same_rows(const own_rows *self) {
    const end_rows *embedding = &self->ends[END_EMBEDDING], *head = &self->ends[END_HEAD];
    size_t count = head->tokens.count;
    return embedding->matrix == head->matrix && (head->matrix || self->request->model->shares_matrix) &&
           embedding->trained == head->trained && !embedding->module.rank && !head->module.rank && count &&
           embedding->tokens.count == count &&
           memcmp(embedding->tokens.items, head->tokens.items, count * sizeof(int32_t)) == 0;
}

status own_rows_plan(own_rows **out, packed_vocabulary *vocabulary, peft_selection *selection,
                     const peft_request *request, const peft_options *options, const peft_tensors *tensors) {
    own_rows *self = *out = mem_alloc(1, sizeof *self);
    *self = (own_rows){.request = request, .size = tensors->vocab_size, .width = request->model->spec.hidden_size};
    for (size_t i = 0; i < COUNT_OF(self->blocks); i++) {
        self->blocks[i].values = mem_alloc((size_t)BLOCK_ROWS * self->width, sizeof(float));
    }
    for (model_end end = 0; end < END_COUNT; end++) {
        set_up_end(self, end, selection, options, tensors);
    }
    TRY(choose_matrices(self, options, tensors));
    bool is_own = self->size != request->model->spec.vocab_size;
    for (model_end which = 0; which < END_COUNT; which++) {
        end_rows *end = &self->ends[which];
        TRY(list_changed_tokens(self, end, options->saves[which]));
        if (end->module.rank && end->tokens.count == (size_t)self->size) {
            drop_module(selection, end->module.tensor);
        }
        vocabulary->ends[which] = packed_rows_make(request->model, (int32_t)end->tokens.count, type_of(self, end));
        is_own |= end->tokens.count > 0;
    }
    vocabulary->size = is_own ? self->size : 0;
    vocabulary->shares_values = have_same_rows(self);
    return STATUS_OK;
}

bool own_rows_depend_on_base(const own_rows *self) {
    bool depends = false;
    for (const end_rows *end = self->ends; end != self->ends + END_COUNT; end++) {
        depends |= end->matrix || end->bias || end->drops_bias || end->tokens.count;
    }
    return depends;
}

/* Filling. */

/* LoRA's factors in floats. A token's row changes by the sum over k of its weight k times direction k. */
typedef struct {
    float *weights; /* the embedding's lora_A [rank, size], or the head's lora_B [size, rank] */
    size_t token_stride, rank_stride;
    float *directions; /* [rank, width] */
    float *gains;      /* DoRA's: [width] for the embedding, and the head's magnitudes [size]; otherwise NULL */
} factors;

static status read_floats(float **out, const safetensor *from) {
    int64_t columns = from->dimensions == 2 ? from->shape[1] : 1;
    *out = mem_alloc((size_t)(from->shape[0] * columns), sizeof **out);
    return read_stored(*out, from, 0, from->shape[0], columns);
}

/* The caller frees the arrays, also after an error. */
static status read_factors(factors *out, const own_rows *self, const end_rows *end) {
    bool embeds = end->base->use == TENSOR_TABLE;
    size_t rank = end->module.rank, width = self->width;
    out->token_stride = embeds ? 1 : rank;
    out->rank_stride = embeds ? (size_t)self->size : 1;
    TRY(read_floats(&out->weights, embeds ? end->factors.a : end->factors.b));
    TRY(read_floats(&out->directions, embeds ? end->factors.b : end->factors.a));
    if (embeds) {
        float *stored = out->directions;
        out->directions = mem_alloc(rank * width, sizeof *stored);
        for (size_t i = 0; i < rank * width; i++) {
            out->directions[i % rank * width + i / rank] = stored[i];
        }
        free(stored);
    }
    return end->factors.magnitudes ? read_floats(&out->gains, end->factors.magnitudes) : STATUS_OK;
}

static void add_term(float *row, const own_rows *self, const end_rows *end, const factors *lora, int32_t token) {
    for (int32_t k = 0; lora->weights && k < end->module.rank; k++) {
        float weight = end->module.scale * lora->weights[token * lora->token_stride + k * lora->rank_stride];
        const float *direction = lora->directions + (size_t)k * self->width;
#pragma omp simd
        for (int32_t i = 0; i < self->width; i++) {
            row[i] += weight * direction[i];
        }
    }
}

/* Turns the embedding's magnitudes into its gains. */
static status divide_by_column_norms(own_rows *self, end_rows *end, factors *lora) {
    double *sums = mem_alloc(self->width, sizeof *sums);
    status error = STATUS_OK;
    for (int32_t token = 0; token < self->size && !error; token++) {
        error = token % BLOCK_ROWS ? STATUS_OK : read_block(self, end, token, MIN_OF(BLOCK_ROWS, self->size - token));
        float *row = self->blocks[0].values + (size_t)(token % BLOCK_ROWS) * self->width;
        add_term(row, self, end, lora, token);
        for (int32_t i = 0; i < self->width; i++) {
            sums[i] += (double)row[i] * row[i];
        }
    }
    for (int32_t i = 0; i < self->width; i++) {
        lora->gains[i] = (float)(lora->gains[i] / sqrt(sums[i]));
    }
    free(sums);
    return error;
}

static void apply_gains(float *row, const own_rows *self, const end_rows *end, const factors *lora, int32_t token) {
    bool embeds = end->base->use == TENSOR_TABLE;
    double squares = 0;
    for (int32_t i = 0; !embeds && i < self->width; i++) {
        squares += (double)row[i] * row[i];
    }
    float of_row = embeds ? 0 : (float)(lora->gains[token] / sqrt(squares));
    for (int32_t i = 0; i < self->width; i++) {
        row[i] *= embeds ? lora->gains[i] : of_row;
    }
}

static bool are_finite(const float *values, int32_t count) {
    int finite = 1;
#pragma omp simd reduction(& : finite)
    for (int32_t i = 0; i < count; i++) {
        finite &= fabsf(values[i]) <= FLT_MAX;
    }
    return finite;
}

static status write_rows(own_rows *self, end_rows *end, const factors *lora, const packed_rows *to) {
    const int32_t *tokens = end->tokens.items;
    size_t count = end->tokens.count, row_bytes = self->width * dtype_size(to->values.type);
    float *biases = (float *)(self->packed + to->biases.offset);
    for (size_t first = 0, rows; first < count; first += rows) {
        for (rows = 1;
             rows < BLOCK_ROWS && first + rows < count && tokens[first + rows] == tokens[first] + (int32_t)rows;) {
            rows++;
        }
        TRY(read_block(self, end, tokens[first], (int32_t)rows));
        for (size_t at = first; at < first + rows; at++) {
            float *row = self->blocks[0].values + (at - first) * self->width;
            add_term(row, self, end, lora, tokens[at]);
            if (lora->gains) {
                apply_gains(row, self, end, lora, tokens[at]);
            }
            biases[at] = self->blocks[0].biases[at - first];
            if (!are_finite(row, self->width) || !are_finite(&biases[at], 1)) {
                return status_fail(STATUS_INVALID, "%s has values that are not finite (NaN or infinity) for token %d",
                                   family_module(self->request->model->family, end->base->role), tokens[at]);
            }
            dtype_convert(self->packed + to->values.offset + at * row_bytes, to->values.type, row, DTYPE_F32,
                          self->width);
        }
    }
    return STATUS_OK;
}

static status fill_end(own_rows *self, end_rows *end, const packed_rows *to) {
    factors lora = {0};
    status error = end->module.rank ? read_factors(&lora, self, end) : STATUS_OK;
    if (!error && lora.gains && end->base->use == TENSOR_TABLE) {
        error = divide_by_column_norms(self, end, &lora);
    }
    error = error ? error : write_rows(self, end, &lora, to);
    free(lora.gains);
    free(lora.directions);
    free(lora.weights);
    free(end->mean);
    end->mean = NULL;
    return error;
}

/* For digest_guard, which may call it again. */
static status fill_ends(void *context) {
    own_rows *self = context;
    status_free(self->error);
    self->error = STATUS_OK;
    for (model_end end = 0; end < END_COUNT && !self->error; end++) {
        if (self->ends[end].tokens.count) {
            self->error = fill_end(self, &self->ends[end], &self->vocabulary->ends[end]);
        }
    }
    return STATUS_OK;
}

static bool copies_from_base(const end_rows *end) {
    bool copies = end->tokens.count && end->base->has_bias && !end->bias && !end->drops_bias;
    VEC_EACH (token, &end->tokens) {
        copies |= !end->matrix && !(end->trained_places && end->trained_places[*token]);
    }
    return copies;
}

status own_rows_fill(own_rows *self, char *packed, const packed_vocabulary *vocabulary) {
    const peft_request *request = self->request;
    bool needs_base = false;
    for (model_end end = 0; end < END_COUNT; end++) {
        const int32_vec *tokens = &self->ends[end].tokens;
        if (tokens->count) {
            memcpy(packed + vocabulary->ends[end].tokens.offset, tokens->items, tokens->count * sizeof *tokens->items);
        }
        needs_base |= copies_from_base(&self->ends[end]);
    }
    if (!request->base) {
        return STATUS_OK;
    }
    self->packed = packed;
    self->vocabulary = vocabulary;
    /* The base's files may have been overwritten since the start. */
    status changed = needs_base && request->base_digest
                         ? digest_guard(request->base_digest, fill_ends, self, request->cancelled)
                         : fill_ends(self);
    if (changed) {
        status_free(self->error);
        return status_context(peft_blame_base(request, changed), "its tokens need the weights of %s",
                              request->base_name);
    }
    return self->error;
}

void own_rows_free(own_rows *self) {
    if (!self) {
        return;
    }
    for (model_end end = 0; end < END_COUNT; end++) {
        free(self->ends[end].mean);
        free(self->ends[end].trained_places);
        VEC_FREE(&self->ends[end].tokens);
    }
    for (size_t i = 0; i < COUNT_OF(self->blocks); i++) {
        free(self->blocks[i].values);
    }
    free(self);
}
