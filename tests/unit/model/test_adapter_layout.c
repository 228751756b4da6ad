#include <math.h>

#include "lib/base/mem.h"
#include "lib/base/str.h"
#include "lib/model/step.h"
#include "tests/unit/model/llama.h"
#include "tests/unit/unit.h"

/* On five ranks the heads are cut unevenly, and the last ranks have no MLP or vocabulary rows. */
static const transformer_shape SHAPE = {
    .layers = 2, .hidden_size = 24, .mlp_size = 140, .vocab_size = 150, .q_heads = 6, .kv_heads = 2, .head_dim = 8};

enum { EXPERT_WIDTH = 100, EXPERT_ROOM = 128 };

static const architecture *with_experts(transformer_shape shape, int32_t count) {
    return llama_with_experts(shape, &(experts_spec){.routing = {.count = count, .chosen = 1}, .width = EXPERT_WIDTH},
                              0);
}

typedef struct {
    packed_modules modules;
    packed_adapter packed;
} sample;

/* Small integers, which every type holds exactly, as it does their sums. */
static float value_at(const packed_tensor *tensor, size_t row, size_t column) {
    return (float)((tensor->offset / 16 + row * 31 + column * 17 + row * column) % 13) - 6;
}

static void fill(char *packed, const packed_tensor *tensor) {
    for (size_t i = 0; i < (size_t)tensor->rows * tensor->columns; i++) {
        float value = value_at(tensor, i / tensor->columns, i % tensor->columns);
        dtype_convert(packed + tensor->offset + i * dtype_size(tensor->type), tensor->type, &value, DTYPE_F32, 1);
    }
}

/* Every matrix but the second layer's k, with ranks, types and DoRA in turn. Experts have gate and up fused. */
static sample make_sample(const architecture *model, int32_t least_rank) {
    sample out = {0};
    for (int32_t i = 0; i < model->tensor_count; i++) {
        const tensor_spec *base = &model->tensors[i];
        bool is_adapted = base->adaptable && base != tensor_with_role(model, 1, "attention.key");
        for (int32_t expert = 0; is_adapted && expert < MAX_OF(base->experts, 1); expert++) {
            int32_t turn = i - (base->first_row > 0) + expert;
            packed_module module = packed_module_make(model, i, least_rank + turn % 11, turn % 3 != 2);
            module.expert = expert;
            module.shares_a = base->first_row > 0;
            module.scale = (float)i;
            module.a.type = (dtype)(turn % 3);
            module.b.type = (dtype)(i / 2 % 3);
            VEC_PUSH(&out.modules, module);
        }
    }
    expect_ok(packed_create(&out.packed, model, &out.modules, &(packed_vocabulary){0}, 0));
    VEC_EACH (module, &out.modules) {
        fill(out.packed.bytes, &module->a);
        fill(out.packed.bytes, &module->b);
        fill(out.packed.bytes, &module->gains);
    }
    return out;
}

static void free_sample(sample *self) {
    VEC_FREE(&self->modules);
    free(self->packed.bytes);
}

static status collect(void *context, size_t offset, const void *bytes, size_t count) {
    strbuf *resident = context;
    ck_assert_uint_eq(offset, resident->len);
    strbuf_add(resident, (str){bytes, count});
    return STATUS_OK;
}

static float read_resident(const strbuf *resident, uint32_t unit, dtype type, size_t index) {
    float value;
    size_t offset = (size_t)unit * ADAPTER_UNIT_BYTES + index * dtype_size(type);
    dtype_convert(&value, DTYPE_F32, resident->ptr + offset, type, 1);
    return value;
}

/* A rank's matrix of `room` rows or columns holds the whole one's `held`, and then zeros. */
static bool is_held(shard_span span, int32_t local, int32_t *whole) {
    *whole = span.held.first + local;
    return local < span.held.count;
}

/* Compares gains * b a, element by element, with the same part of the whole adapter's. */
static void check_module(const strbuf *resident, dtype type, const shard *part, const tensor_spec *base,
                         const packed_module *whole) {
    const adapter_module *entry = (const adapter_module *)resident->ptr + base->adapter_module;
    if (base->experts) {
        range held = shard_experts(part, base->experts);
        if (whole->expert < held.first || whole->expert >= held.first + held.count) {
            return;
        }
        entry = (const adapter_module *)(resident->ptr + (size_t)entry->experts * ADAPTER_UNIT_BYTES);
        entry += whole->expert - held.first;
    }
    ck_assert(entry->rank == ROUND_UP(whole->rank, ADAPTER_RANK_MULTIPLE) && entry->scale == whole->scale);
    ck_assert(!entry->gains == !whole->gains.rows);
    bool embeds = strcmp(base->role, "embedding.tokens") == 0;
    bool is_summed = strcmp(base->role, "attention.output") == 0 || strstr(base->role, ".down");
    bool cuts_inputs = embeds || is_summed;
    shard_span mine = is_summed ? shard_columns(part, base) : shard_rows(part, base);
    shard_span hidden = {{0, SHAPE.hidden_size}, SHAPE.hidden_size};
    shard_span outputs = cuts_inputs ? hidden : mine, inputs = cuts_inputs ? mine : hidden;
    size_t wrong = 0;
    for (int32_t i = 0; i < outputs.room * inputs.room; i++) {
        int32_t y = i / inputs.room, x = i % inputs.room, row = 0, column = 0;
        bool held = is_held(outputs, y, &row) && is_held(inputs, x, &column);
        float got = 0, expected = 0;
        for (int32_t k = 0; k < entry->rank; k++) {
            got += read_resident(resident, entry->b, type, y * entry->rank + k) *
                   read_resident(resident, entry->a, type, embeds ? x * entry->rank + k : k * inputs.room + x);
            expected += held && k < whole->rank ? value_at(&whole->b, row, k) * value_at(&whole->a, k, column) : 0;
        }
        wrong += got != expected;
        wrong += held && entry->gains &&
                 read_resident(resident, entry->gains, DTYPE_F32, y) != value_at(&whole->gains, row, 0);
    }
    ck_assert_msg(wrong == 0, "%s of block %d", base->role, base->block);
}

START_TEST(each_rank_holds_its_part_of_every_term) {
    /* With experts: by width, dealt so that a rank has none, and both. */
    static const shard_grid grids[] = {{1, 1, 0, 0}, {2, 1, 0, 0}, {3, 1, 0, 0}, {4, 1, 0, 0},
                                       {5, 1, 0, 0}, {3, 1, 1, 0}, {4, 1, 4, 0}, {4, 1, 2, 0}};
    shard_grid grid = grids[_i / 2];
    int32_t units = 0;
    backend_kind kind = _i % 2 ? BACKEND_CUDA : BACKEND_CPU;
    const architecture *model = grid.expert_parallel ? with_experts(SHAPE, 3) : llama_of(SHAPE);
    sample adapter = make_sample(model, 1);
    size_t largest = 0;
    for (int32_t rank = 0; rank < grid.tp_size; rank++) {
        shard part;
        strbuf resident = {0};
        expect_ok(shard_make(&part, model, grid, rank));
        expect_ok(layout_write(&(layout_source){adapter.packed.bytes, &adapter.modules, model, &part, kind}, collect,
                               &resident));
        VEC_EACH (module, &adapter.modules) {
            check_module(&resident, backend_activation_type(kind), &part, &model->tensors[module->tensor], module);
        }
        ck_assert_int_eq(
            ((const adapter_module *)resident.ptr)[tensor_with_role(model, 1, "attention.key")->adapter_module].rank,
            0);
        largest = MAX_OF(largest, resident.len);
        strbuf_free(&resident);
    }
    expect_ok(layout_units(&units, model, grid, kind, adapter.packed.bytes, adapter.packed.size));
    ck_assert_uint_eq((size_t)units * ADAPTER_UNIT_BYTES, largest);
    free_sample(&adapter);
}
END_TEST

static size_t bytes_on_first_rank(const architecture *model, shard_grid grid, const char *role) {
    packed_modules modules = {0};
    const tensor_spec *base = tensor_with_role(model, 0, role);
    for (int32_t expert = 0; expert < MAX_OF(base->experts, 1); expert++) {
        VEC_PUSH(&modules, packed_module_make(model, architecture_index(model, base), 16, false));
        modules.items[expert].expert = expert;
    }
    shard part;
    expect_ok(shard_make(&part, model, grid, 0));
    packed_adapter packed;
    expect_ok(packed_create(&packed, model, &modules, &(packed_vocabulary){0}, 0));
    size_t bytes = layout_bytes(&(layout_source){packed.bytes, &modules, model, &part, BACKEND_CUDA});
    free(packed.bytes);
    VEC_FREE(&modules);
    return bytes;
}

START_TEST(an_adapter_pays_only_for_the_experts_that_it_changes_on_the_rank) {
    const architecture *few = with_experts(SHAPE, 2), *many = with_experts(SHAPE, 512);
    shard_grid alone = {1, 1, 1, 0}, dealt = {4, 1, 4, 0};
    ck_assert_uint_eq(bytes_on_first_rank(many, alone, "attention.query"),
                      bytes_on_first_rank(few, alone, "attention.query"));
    size_t table = ROUND_UP(many->adaptable_count * sizeof(adapter_module), ADAPTER_UNIT_BYTES);
    size_t each = sizeof(adapter_module) + sizeof(uint16_t) * 16 * (SHAPE.hidden_size + EXPERT_ROOM);
    ck_assert_uint_eq(bytes_on_first_rank(many, alone, "experts.down"), table + 512 * each);
    ck_assert_uint_eq(bytes_on_first_rank(many, dealt, "experts.down"), table + 128 * each);
}
END_TEST

START_TEST(a_damaged_or_foreign_adapter_is_refused_or_stays_in_bounds) {
    const architecture *model = _i ? with_experts(SHAPE, 3) : llama_of(SHAPE);
    sample adapter = make_sample(model, 1);
    char *bytes = adapter.packed.bytes;
    size_t size = adapter.packed.size, accepted = 0, table_bytes = adapter.modules.items[0].a.offset;
    packed_modules parsed = {0};
    transformer_shape other = SHAPE;
    other.vocab_size++;
    expect_error(packed_parse(&parsed, llama_of(other), bytes, size), "another model");
    for (size_t cut = 0; cut < size; cut += cut < table_bytes ? 1 : 997) {
        expect_error(packed_parse(&parsed, model, bytes, cut), "damaged");
    }
    for (size_t bit = 0; bit < table_bytes * 8; bit++) {
        bytes[bit / 8] = (char)(bytes[bit / 8] ^ 1 << bit % 8);
        status error = packed_parse(&parsed, model, bytes, size);
        accepted += !error;
        for (size_t i = 0; !error && i < parsed.count; i++) {
            const packed_module *module = &parsed.items[i];
            ck_assert(module->gains.offset + module->gains.rows * sizeof(float) <= size && isfinite(module->scale));
            ck_assert(module->tensor < model->tensor_count && model->tensors[module->tensor].adaptable);
            ck_assert(module->expert >= 0 && module->expert < MAX_OF(model->tensors[module->tensor].experts, 1));
            ck_assert(module->a.rows == module->rank && module->a.offset < module->b.offset);
        }
        status_free(error);
        bytes[bit / 8] = (char)(bytes[bit / 8] ^ 1 << bit % 8);
    }
    ck_assert_uint_lt(accepted, table_bytes * 8 / 3);
    VEC_FREE(&parsed);
    free_sample(&adapter);
}
END_TEST

enum { ADDED_TOKENS = 450, OWN_ROWS = 300 };

/* It has a row for every other token, and no module. */
static packed_vocabulary make_own_rows(packed_adapter *out, const architecture *model, bool shares) {
    packed_rows rows = packed_rows_make(model, OWN_ROWS, DTYPE_F16);
    packed_vocabulary vocabulary = {2 * OWN_ROWS - 1, shares, {rows, rows}};
    expect_ok(packed_create(out, model, &(packed_modules){0}, &vocabulary, 0));
    for (model_end end = 0; end < END_COUNT; end++) {
        fill(out->bytes, &vocabulary.ends[end].values);
        fill(out->bytes, &vocabulary.ends[end].biases);
        for (int32_t row = 0; row < OWN_ROWS; row++) {
            ((int32_t *)((char *)out->bytes + vocabulary.ends[end].tokens.offset))[row] = 2 * row;
        }
    }
    return vocabulary;
}

/* Returns how many rows the rank has. */
static int32_t check_own_rows(const strbuf *resident, const layout_source *source, const packed_vocabulary *from,
                              model_end end) {
    const tensor_spec *base = model_end_tensor(source->model, end);
    uint32_t unit = ((const adapter_module *)resident->ptr)[base->adapter_module].own_rows;
    ck_assert_int_eq(unit != 0, shard_holds(source->part, base));
    if (!unit) {
        return 0;
    }
    const adapter_own_rows *own = (const void *)(resident->ptr + (size_t)unit * ADAPTER_UNIT_BYTES);
    const int32_t *tokens = (const void *)(resident->ptr + (size_t)own->tokens * ADAPTER_UNIT_BYTES);
    int32_t first = source->part->tp_rank * shard_rows(source->part, base).room, columns = base->columns.size;
    ck_assert_int_eq(own->end, MAX_OF(from->size - first, 0));
    bool same = true;
    for (int32_t i = 0; i < own->count; i++) {
        int32_t row = first / 2 + i;
        same &= first + tokens[i] == 2 * row;
        same &= read_resident(resident, own->biases, DTYPE_F32, i) == value_at(&from->ends[end].biases, row, 0);
        for (int32_t x = 0; x < columns; x++) {
            same &= read_resident(resident, own->values, backend_activation_type(source->kind),
                                  (size_t)i * columns + x) == value_at(&from->ends[end].values, row, x);
        }
    }
    ck_assert(same);
    return own->count;
}

START_TEST(each_own_row_is_on_the_rank_that_has_its_token) {
    const architecture *model = llama_of(SHAPE);
    shard_grid grid = {_i / 4 % 2 ? 6 : 1, 1 + _i / 8, 0, ADDED_TOKENS};
    packed_adapter packed;
    packed_vocabulary vocabulary = make_own_rows(&packed, model, _i / 2 % 2);
    packed_modules modules = {0};
    expect_ok(packed_parse(&modules, model, packed.bytes, packed.size));
    int32_t rows = 0;
    for (int32_t rank = 0; rank < grid.tp_size * grid.stages; rank++) {
        shard part;
        strbuf resident = {0};
        expect_ok(shard_make(&part, model, grid, rank));
        layout_source source = {packed.bytes, &modules, model, &part, _i % 2 ? BACKEND_CUDA : BACKEND_CPU};
        expect_ok(layout_write(&source, collect, &resident));
        ck_assert_uint_eq(resident.len, layout_bytes(&source));
        for (model_end end = 0; end < END_COUNT; end++) {
            rows += check_own_rows(&resident, &source, &vocabulary, end);
        }
        strbuf_free(&resident);
    }
    ck_assert_int_eq(rows, (intmax_t)END_COUNT * OWN_ROWS);

    int32_t *last = (int32_t *)((char *)packed.bytes + vocabulary.ends[END_HEAD].tokens.offset) + OWN_ROWS - 1;
    *last = _i % 2 ? vocabulary.size : last[-1];
    expect_error(packed_parse(&modules, model, packed.bytes, packed.size), "damaged");
    free(packed.bytes);
}
END_TEST

static bool uploads_fail;

static status upload(backend *device, void *to, const void *from, size_t bytes) {
    (void)device;
    memcpy(to, from, bytes);
    return uploads_fail ? status_fail(STATUS_DEVICE, "the device is gone") : STATUS_OK;
}

static batch_sequence submitted;

static status submit(backend *device, const batch *step) {
    (void)device;
    submitted = step->sequences[0];
    return STATUS_OK;
}

static const backend_interface UPLOADER = {.upload = upload, .submit = submit};

static status submit_with(resident_pool *pool, int32_t adapter) {
    network net = {.interface = &UPLOADER, .model = llama_of(SHAPE), .part.tp_size = 1};
    step_plan plan = {0};
    step_staging staging;
    VEC_PUSH(&plan.sequences, (plan_sequence){.rows = 1, .block_count = 1, .adapter = adapter});
    VEC_PUSH(&plan.tokens, 0);
    VEC_PUSH(&plan.blocks, 0);
    step_staging_init(&staging, &net,
                      &(plan_limits){.max_sequences = 1,
                                     .max_rows = 1,
                                     .max_context = 1,
                                     .kv_blocks = 1,
                                     .group_count = 1,
                                     .groups = {{.tables = 1}}},
                      pool, NULL);
    status error = step_submit(&staging, &net, &plan);
    step_staging_free(&staging);
    step_plan_free(&plan);
    return error;
}

static bool holds(resident_pool *pool, int32_t unit) {
    return resident_pool_find(pool, unit).units.count > 0;
}

/* Even a rank that has nothing of the one module must know of it, or it would route with other kernels than the rest.
 */
START_TEST(every_rank_knows_whether_an_adapter_spares_the_experts) {
    static const char *const roles[] = {"attention.query", "experts.router", "experts.down"};
    const architecture *model = with_experts(SHAPE, 2);
    packed_modules modules = {0};
    packed_adapter packed;
    VEC_PUSH(&modules,
             packed_module_make(model, architecture_index(model, tensor_with_role(model, 0, roles[_i])), 1, false));
    expect_ok(packed_create(&packed, model, &modules, &(packed_vocabulary){0}, 0));
    resident_pool pool;
    resident_pool_init(&pool, &UPLOADER, NULL, mem_alloc(101, ADAPTER_UNIT_BYTES), 100, 1);
    for (int32_t rank = 0; rank < 2; rank++) {
        shard part;
        expect_ok(shard_make(&part, model, (shard_grid){2, 1, 2, 0}, rank));
        expect_ok(
            resident_pool_put(&pool, 1, &(layout_source){packed.bytes, &modules, model, &part, BACKEND_CPU}, NULL));
        expect_ok(submit_with(&pool, 1));
        ck_assert(submitted.spares_experts == (_i == 0));
    }
    free(pool.memory);
    resident_pool_free(&pool);
    free(packed.bytes);
    VEC_FREE(&modules);
}
END_TEST

START_TEST(the_pool_knows_where_whole_adapters_start) {
    const architecture *model = llama_of(SHAPE);
    sample adapter = make_sample(model, 1);
    shard part;
    expect_ok(shard_make(&part, model, (shard_grid){1, 1, 0, 0}, 0));
    layout_source source = {adapter.packed.bytes, &adapter.modules, model, &part, BACKEND_CPU};
    int32_t size = (int32_t)(layout_bytes(&source) / ADAPTER_UNIT_BYTES), third = 1 + 2 * size, fourth = third + size;
    resident_pool pool;
    resident_pool_init(&pool, &UPLOADER, NULL, mem_alloc(4 * size + 1, ADAPTER_UNIT_BYTES), 4 * size, 11);
    for (int32_t unit = fourth; unit > 0; unit -= size) {
        ck_assert(!holds(&pool, unit));
        expect_ok(resident_pool_put(&pool, unit, &source, NULL));
        ck_assert(holds(&pool, unit) && !holds(&pool, unit + 1));
    }
    expect_ok(submit_with(&pool, PLAN_NO_ADAPTER));
    expect_ok(submit_with(&pool, third));
    ck_assert_int_eq(submitted.adapter, third);
    expect_error(submit_with(&pool, third + 1), "adapters are out of bounds");
    expect_error(submit_with(&pool, -1), "adapters are out of bounds");
    expect_error(resident_pool_put(&pool, fourth + 1, &source, NULL), "does not fit");
    expect_error(resident_pool_put(&pool, ADAPTER_NONE, &source, NULL), "does not fit");
    expect_error(resident_pool_put(&pool, INT32_MAX, &source, NULL), "does not fit");

    expect_ok(resident_pool_put(&pool, third - 1, &source, NULL));
    ck_assert(!holds(&pool, 1 + size) && !holds(&pool, third));
    ck_assert(holds(&pool, 1) && holds(&pool, third - 1) && holds(&pool, fourth));
    uploads_fail = true;
    expect_error(resident_pool_put(&pool, 1, &source, NULL), "gone");
    uploads_fail = false;
    pool.max_rank--;
    expect_error(resident_pool_put(&pool, fourth, &source, NULL), "lora.max_rank is 10");
    ck_assert(!holds(&pool, 1) && holds(&pool, fourth));
    free(pool.memory);
    resident_pool_free(&pool);
    free_sample(&adapter);
}
END_TEST

START_TEST(a_large_adapter_goes_up_in_pieces) {
    transformer_shape shape = SHAPE;
    shape.mlp_size = 4096;
    const architecture *model = llama_of(shape);
    sample adapter = make_sample(model, 120);
    shard part;
    strbuf resident = {0};
    expect_ok(shard_make(&part, model, (shard_grid){1, 1, 0, 0}, 0));
    layout_source source = {adapter.packed.bytes, &adapter.modules, model, &part, BACKEND_CPU};
    expect_ok(layout_write(&source, collect, &resident));
    ck_assert_uint_eq(resident.len, layout_bytes(&source));

    resident_pool pool;
    _Atomic uint64_t ticks = 0;
    int32_t units = (int32_t)(resident.len / ADAPTER_UNIT_BYTES);
    resident_pool_init(&pool, &UPLOADER, NULL, mem_alloc(units + 1, ADAPTER_UNIT_BYTES), units, PACKED_MAX_RANK);
    expect_ok(resident_pool_put(&pool, 1, &source, &ticks));
    ck_assert(ticks > 1 && memcmp(pool.memory + ADAPTER_UNIT_BYTES, resident.ptr, resident.len) == 0);
    free(pool.memory);
    resident_pool_free(&pool);
    strbuf_free(&resident);
    free_sample(&adapter);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("adapter layout");
    TCase *cases = tcase_create("pool");
    tcase_set_timeout(cases, 60);
    tcase_add_loop_test(cases, each_rank_holds_its_part_of_every_term, 0, 16);
    tcase_add_test(cases, an_adapter_pays_only_for_the_experts_that_it_changes_on_the_rank);
    tcase_add_loop_test(cases, a_damaged_or_foreign_adapter_is_refused_or_stays_in_bounds, 0, 2);
    tcase_add_loop_test(cases, every_rank_knows_whether_an_adapter_spares_the_experts, 0, 3);
    tcase_add_loop_test(cases, each_own_row_is_on_the_rank_that_has_its_token, 0, 16);
    tcase_add_test(cases, the_pool_knows_where_whole_adapters_start);
    tcase_add_test(cases, a_large_adapter_goes_up_in_pieces);
    suite_add_tcase(suite, cases);
    return suite;
}
