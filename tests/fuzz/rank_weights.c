#include "tests/fuzz/rank_weights.h"

#include <math.h>
#include <string.h>

#include "lib/checkpoint/slices.h"
#include "lib/model/weights.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_WORLD = 2, POISON = 0x5A };

/* A GPU's scales are rounded to bf16, which near the ends of float's range may also give zero or infinity. */
static const float tolerance = 0x1p-7f, least_compared = 1e-30f, most_compared = 1e30f;

/* A backend that only holds weights. Its handle is the address of the pointer to them. */
static status allocate(backend *self, void **out, size_t bytes) {
    *out = *(void **)self = mem_alloc(bytes, 1);
    return STATUS_OK;
}

/* Each piece has a buffer of its own, so that a sanitizer sees a reader that overruns it. */
static status load(backend *self, const backend_piece *pieces, size_t count, backend_reader *reader, void *context) {
    (void)self;
    status error = STATUS_OK;
    for (size_t index = 0; index < count && !error; index++) {
        void *buffer = memset(mem_alloc(pieces[index].bytes, 1), POISON, pieces[index].bytes);
        error = reader(context, index, buffer);
        memcpy(pieces[index].to, buffer, pieces[index].bytes);
        free(buffer);
    }
    return error;
}

static status keep_order(backend *self, const matrix *first, int32_t count) {
    (void)self, (void)first, (void)count;
    return STATUS_OK;
}

/* The rows of `held` from `top` on are the rank's share of one expert's tensor. */
static void compare(const checkpoint *source, const shard *part, const tensor_spec *tensor, int32_t expert,
                    const matrix *held, int32_t top) {
    shard_span rows = shard_rows(part, tensor), columns = shard_columns(part, tensor);
    tensor_slice slice = {.tensor = architecture_index(checkpoint_architecture(source), tensor),
                          .first_row = rows.held.first,
                          .rows = rows.held.count,
                          .first_column = columns.held.first,
                          .columns = columns.held.count,
                          .expert = expert};
    float *expected = mem_alloc((size_t)rows.room * columns.room, sizeof *expected);
    float *found = mem_alloc(columns.room, sizeof *found);
    if (slice.rows && slice.columns) {
        fuzz_require(slice_read(source, expected, DTYPE_F32, columns.room, &slice));
    }
    for (int32_t row = 0; row < rows.room; row++) {
        format_info_of(held->format)->to_float(found, held, top + row, 0, columns.room);
        for (int32_t column = 0; column < columns.room; column++) {
            float wanted = expected[(size_t)row * columns.room + column];
            bool differs = fabsf(found[column] - wanted) > tolerance * fabsf(wanted) + least_compared;
            FUZZ_CHECK(!differs || fabsf(wanted) > most_compared);
        }
    }
    free(found);
    free(expected);
}

static void compare_all(const checkpoint *source, const shard *part, const rank_weights *weights) {
    const matrix *first = NULL;
    int32_t top = 0;
    TENSORS_EACH (tensor, checkpoint_architecture(source)) {
        if (!tensor->stacked) {
            first = &weights->blocks[tensor->block].slots[tensor->slot].matrix;
            top = 0;
        }
        range experts = shard_experts(part, tensor->experts);
        for (int32_t index = 0; first && format_is_quantized(first->format) && index < experts.count; index++) {
            matrix held = matrix_at(first, index);
            compare(source, part, tensor, experts.first + index, &held, top);
        }
        top += shard_rows(part, tensor).room;
    }
}

/* `drafter` may be NULL. */
static void check_drafter(const checkpoint *drafter, const held_model *target, const rank_weights *lent,
                          model_options options) {
    const architecture *model = options.request.drafter = drafter ? checkpoint_architecture(drafter) : NULL;
    if (!model || !fuzz_ok(budget_make(&(budget){0}, target->model, &target->part, options.interface->kind,
                                       &options.request, SIZE_MAX))) {
        return;
    }
    shard part;
    void *memory = NULL;
    rank_weights weights = {0};
    fuzz_require(shard_make_drafter(&part, model, &target->part));
    if (fuzz_ok(weights_load_drafter(&weights, drafter, &part, target, lent, (backend *)&memory, &options))) {
        compare_all(drafter, &part, &weights);
    }
    free(weights.blocks);
    free(memory);
}

static void check_rank(const checkpoint *source, backend_kind kind, int32_t world, int32_t rank) {
    const architecture *model = checkpoint_architecture(source);
    backend_interface interface = {.kind = kind, .allocate = allocate, .load = load, .arrange = keep_order};
    model_options options = {.interface = &interface,
                             .request.settings = {.kv_cache_mb = 1, .prefix_cache = true},
                             .progress = &(model_progress){0}};
    shard part;
    if (!fuzz_ok(shard_make(&part, model, (shard_grid){.tp_size = world, .stages = 1, .expert_parallel = 1}, rank)) ||
        !fuzz_ok(budget_make(&(budget){0}, model, &part, kind, &options.request, SIZE_MAX))) {
        return;
    }
    void *memory = NULL;
    rank_weights weights = {0};
    if (fuzz_ok(weights_load(&weights, source, &part, NULL, (backend *)&memory, &options))) {
        compare_all(source, &part, &weights);
        check_drafter(checkpoint_drafter(source), &(held_model){model, part}, &weights, options);
    }
    free(weights.blocks);
    free(memory);
}

void fuzz_check_rank_weights(const checkpoint *source) {
    for (int32_t world = 1; world <= MAX_WORLD; world++) {
        for (int32_t rank = 0; rank < world; rank++) {
            check_rank(source, BACKEND_CPU, world, rank);
            check_rank(source, BACKEND_CUDA, world, rank);
        }
    }
}
