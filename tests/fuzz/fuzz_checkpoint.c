/* The input is a rope_scaling override, then the files of a model's folder or an adapter's. An adapter is for the model
 * beside it, or else for a fixed tiny one. A safetensors file that starts with "{" is only a header: it gets its
 * length, and as many bytes of data as its largest number says. Since hardly any change to a shape leaves a header's
 * offsets right, one that starts with "[" is an outline, from which both header and data are made:
 *
 *     [{"NAME": ["DTYPE", [SIZE, ...]], "NAME": ["DTYPE", [SIZE, ...], [BYTE, ...]], ...}]
 *
 * A tensor repeats its bytes, if it has any, and is otherwise random.
 *
 * The model's drafter is in drafter.json and drafter.safetensors, or else is its own MTP layer. */
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "daemon/cluster/adapters/tokenizer_recipe.h"
#include "lib/arch/stop_tokens.h"
#include "lib/arch/transformer.h"
#include "lib/checkpoint/slices.h"
#include "lib/checkpoint/weight_files.h"
#include "lib/lora/layout.h"
#include "lib/lora/peft/folder.h"
#include "lib/model/folder.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/rank_weights.h"

enum { MAX_DATA_BYTES = 4096, MAX_OUTLINED_BYTES = 1 << 15, MAX_RANK = 16, ADDED_TOKENS = 200 };
enum { FIRST_INHERITED = 100 }; /* a descriptor above all that are in use */

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses this name. */
void __wrap_folder_let_settle(const folder_file *file);

/* Every file here is new, and nothing is writing to it. */
void __wrap_folder_let_settle(const folder_file *file) {
    (void)file;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static size_t largest_number(str text) {
    size_t largest = 0, number = 0;
    for (size_t at = 0; at < text.len; at++) {
        bool is_digit = isdigit((unsigned char)text.ptr[at]);
        largest = !is_digit && text.ptr[at] == ']' ? MAX_OF(largest, number) : largest;
        number = is_digit ? MIN_OF(number * 10 + (size_t)(text.ptr[at] - '0'), MAX_DATA_BYTES) : 0;
    }
    return largest;
}

static void check_tensor(const safetensor *tensor, int64_t file_bytes) {
    FUZZ_CHECK(tensor->offset > 0 && tensor->bytes >= 0 && tensor->offset + tensor->bytes <= file_bytes);
    if (!tensor->readable || tensor->dimensions > 2 || !tensor->bytes) {
        return;
    }
    int64_t rows = safetensor_rows(tensor), columns = tensor->dimensions == 2 ? tensor->shape[1] : 1;
    float *whole = mem_alloc(rows * columns, sizeof *whole), corner;
    fuzz_require(safetensor_read(tensor, whole, DTYPE_F32, columns, (safetensor_slice){0, rows, 0, columns}));
    fuzz_require(safetensor_read(tensor, &corner, DTYPE_F32, 1, (safetensor_slice){rows - 1, 1, columns - 1, 1}));
    FUZZ_CHECK(isnan(corner) || corner == whole[rows * columns - 1]);
    free(whole);
}

/* From these bytes, every format makes finite numbers. */
static char random_byte(size_t place) {
    return (char)(0x30 + ((uint32_t)(place * place * 2654435761u) >> 28));
}

static size_t element_bytes(str type) {
    return str_ends_with(type, STR("64"))   ? 8
           : str_ends_with(type, STR("32")) ? 4
           : str_ends_with(type, STR("16")) ? 2
                                            : 1;
}

static void add_outlined(strbuf *header, strbuf *data, const json *tensor) {
    if (!json_is(tensor, JSON_ARRAY) || tensor->count < 2 || !json_is(&tensor->items[1], JSON_ARRAY)) {
        return;
    }
    const json *type = &tensor->items[0], *shape = &tensor->items[1], *fill = &tensor->items[tensor->count - 1];
    bool is_filled = fill != shape && json_is(fill, JSON_ARRAY) && fill->count;
    size_t bytes = element_bytes(json_is(type, JSON_STRING) ? type->text : STR(""));
    JSON_EACH (size, shape) {
        bytes *= json_is(size, JSON_INTEGER) ? MIN_OF((uint64_t)size->integer, MAX_OUTLINED_BYTES) : 0;
        bytes = MIN_OF(bytes, MAX_OUTLINED_BYTES);
    }
    strbuf_add_char(header, ',');
    json_write_string(header, tensor->key);
    strbuf_add(header, STR(":{\"dtype\":"));
    json_write(header, type);
    strbuf_add(header, STR(",\"shape\":"));
    json_write(header, shape);
    strbuf_printf(header, ",\"data_offsets\":[%zu,%zu]}", data->len, data->len + bytes);
    for (size_t at = 0; at < bytes; at++) {
        bool is_given = is_filled && fill->items[at % fill->count].type == JSON_INTEGER;
        strbuf_add_char(data, (char)(is_given ? fill->items[at % fill->count].integer : random_byte(data->len)));
    }
}

static void expand_outline(strbuf *header, strbuf *data, str outline) {
    arena pool = {0};
    const json *root;
    strbuf_add(header, STR("{\"__metadata__\":{}"));
    if (fuzz_ok(json_parse(&root, &pool, outline, outline.len)) && root->count && json_is(root->items, JSON_OBJECT)) {
        JSON_EACH (tensor, root->items) {
            add_outlined(header, data, tensor);
        }
    }
    strbuf_add_char(header, '}');
    arena_free(&pool);
}

static void write_weights(const char *name, str content) {
    strbuf header = {0}, data = {0}, bytes = {0};
    if (str_starts_with(content, STR("["))) {
        expand_outline(&header, &data, content);
    } else if (str_starts_with(content, STR("{"))) {
        strbuf_add(&header, content);
        for (size_t left = largest_number(content); left > 0; left--) {
            strbuf_add_char(&data, random_byte(left));
        }
    } else {
        strbuf_add(&data, content);
    }
    uint64_t length = header.len;
    strbuf_add(&bytes, (str){(const char *)&length, length ? sizeof length : 0});
    strbuf_add(&bytes, strbuf_view(&header));
    strbuf_add(&bytes, strbuf_view(&data));
    strbuf_free(&header);
    strbuf_free(&data);
    fuzz_write_file(name, strbuf_view(&bytes));
    safetensors *file;
    if (fuzz_ok(safetensors_open(&file, fuzz_path(name)))) {
        for (size_t index = 0; index < file->count; index++) {
            check_tensor(&file->tensors[index], (int64_t)bytes.len);
        }
        safetensors_close(file);
    }
    strbuf_free(&bytes);
}

static void write_file(const char *name, str content) {
    (str_ends_with(str_of(name), STR(".safetensors")) ? write_weights : fuzz_write_file)(name, content);
}

static void check_rope(const rope_spec *rope) {
    FUZZ_CHECK(isfinite(rope->scale));
    for (int32_t pair = 0; pair < rope->rotary_dim / 2; pair++) {
        FUZZ_CHECK(isfinite(rope->frequencies[pair]) && isfinite(rope->short_frequencies[pair]));
    }
}

static void check_config(architecture *model) {
    model_spec *spec = &model->spec;
    FUZZ_CHECK(spec->layer_count > 0 && spec->layer_count <= MODEL_MAX_LAYERS && spec->max_context > 0);
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        if (spec->layers[layer].mixer.kind != BLOCK_ATTENTION) {
            continue;
        }
        const attention_spec *attention = transformer_attention(spec, layer);
        FUZZ_CHECK(attention->head_dim > 0 && attention->head_dim <= MODEL_MAX_HEAD_DIM &&
                   attention->head_dim % 2 == 0);
        FUZZ_CHECK(attention->kv_heads > 0 && attention->q_heads % attention->kv_heads == 0);
        FUZZ_CHECK(isfinite(spec->layers[layer].mixer.before.epsilon) && isfinite(attention->score_scale));
        FUZZ_CHECK(spec->ropes[attention->rope].rotary_dim <= attention->head_dim);
        check_rope(&spec->ropes[attention->rope]);
    }
    int32_vec stop_tokens = {0};
    fuzz_ok(stop_tokens_read(&stop_tokens, model->family, spec->vocab_size, fuzz_folder()));
    VEC_EACH (id, &stop_tokens) {
        FUZZ_CHECK(*id >= 0 && *id < spec->vocab_size);
    }
    VEC_FREE(&stop_tokens);
}

/* Opening has promised that every tensor is there, in its shape. */
static void read_weights(const checkpoint *source) {
    const architecture *model = checkpoint_architecture(source);
    TENSORS_EACH (tensor, model) {
        tensor_slice slice = {
            .tensor = architecture_index(model, tensor), .rows = tensor->rows.size, .columns = tensor->columns.size};
        float *values = mem_alloc((size_t)slice.rows * slice.columns, sizeof *values);
        for (; slice.expert < MAX_OF(tensor->experts, 1); slice.expert++) {
            FUZZ_CHECK(fuzz_ok(slice_read(source, values, DTYPE_F32, slice.columns, &slice)) ||
                       format_is_quantized(tensor->stored.format));
        }
        free(values);
    }
}

/* Kernels trust all of these. */
static void check_drafter(const checkpoint *drafter, const model_spec *target) {
    const architecture *model = checkpoint_architecture(drafter);
    const drafter_spec *spec = &model->spec.drafter;
    FUZZ_CHECK(spec->kind == DRAFTER_MODEL || model->spec.vocab_size == target->vocab_size);
    FUZZ_CHECK(!(model->borrows_embedding || model->borrows_head) || model->spec.hidden_size == target->hidden_size);
    FUZZ_CHECK(spec->mask_token >= 0 && spec->mask_token < target->vocab_size);
    for (int32_t tap = 0; tap < spec->tap_count; tap++) {
        FUZZ_CHECK(spec->taps[tap] >= 0 && spec->taps[tap] <= target->layer_count);
    }
    const int32_t *tokens = checkpoint_token_map(drafter);
    FUZZ_CHECK(spec->maps_tokens == (tokens != NULL));
    for (int32_t row = 0; tokens && row < spec->head_tokens; row++) {
        FUZZ_CHECK(tokens[row] >= 0 && tokens[row] < target->vocab_size);
    }
    read_weights(drafter);
}

/* What the front has opened, a rank must find again. */
static void check_handover(const checkpoint *source) {
    size_t count;
    const safetensors *const *files = checkpoint_files(source, &count);
    for (size_t i = 0; i < count; i++) {
        FUZZ_CHECK(dup2(files[i]->descriptor, FIRST_INHERITED + (int)i) >= 0);
    }
    strbuf exported = {0};
    checkpoint *imported = NULL;
    uint8_t sent[CHECKPOINT_FINGERPRINT_BYTES], found[CHECKPOINT_FINGERPRINT_BYTES];
    model_folder_export(source, &exported);
    fuzz_require(model_folder_import(&imported, strbuf_view(&exported), FIRST_INHERITED));
    checkpoint_fingerprint(source, sent);
    checkpoint_fingerprint(imported, found);
    FUZZ_CHECK(memcmp(sent, found, sizeof sent) == 0);
    checkpoint_close(imported);
    strbuf_free(&exported);
}

static void move_over(const char *name, const char *replaced) {
    char *from = str_copy(str_of(fuzz_path(name)));
    FUZZ_CHECK(rename(from, fuzz_path(replaced)) == 0);
    free(from);
}

/* The model's files are open, so the drafter's can take their places in the one folder. */
static void add_drafter(checkpoint *source) {
    const architecture *target = checkpoint_architecture(source);
    bool has_own = fuzz_has_file("drafter.json") && fuzz_has_file("drafter.safetensors") && fuzz_has_file(WEIGHTS_FILE);
    const char *folder = has_own ? fuzz_folder() : NULL;
    if (has_own) {
        move_over("drafter.json", "config.json");
        move_over("drafter.safetensors", WEIGHTS_FILE);
    }
    architecture *described = NULL;
    if (fuzz_ok(model_folder_describe_drafter(&described, target, fuzz_folder(), folder)) &&
        fuzz_ok(model_folder_add_drafter(source, folder, false))) {
        check_drafter(checkpoint_drafter(source), &target->spec);
    }
    free(described);
    check_handover(source);
}

static architecture *declare_tiny(void) {
    static model_spec spec = {.model_type = "llama"};
    transformer_shape shape = {
        .layers = 2, .hidden_size = 8, .mlp_size = 2, .vocab_size = 2, .q_heads = 1, .head_dim = 2, .tied_head = true};
    fuzz_require(transformer_build(&spec, &shape));
    transformer_repeat_layer(&spec);
    return model_declare(&spec);
}

static status append_resident(void *context, size_t offset, const void *bytes, size_t count) {
    strbuf *resident = context;
    FUZZ_CHECK(offset == resident->len);
    strbuf_add(resident, (str){bytes, count});
    return STATUS_OK;
}

/* Kernels trust all of these. Returns how many of the rows are of tokens that the base lacks. */
static int32_t check_own_rows(str resident, const layout_source *source, model_end end) {
    const tensor_spec *base = model_end_tensor(source->model, end);
    const adapter_module *module = (const adapter_module *)resident.ptr + base->adapter_module;
    const adapter_own_rows *own = (const void *)(resident.ptr + (size_t)module->own_rows * ADAPTER_UNIT_BYTES);
    const int32_t *tokens = (const void *)(resident.ptr + (size_t)own->tokens * ADAPTER_UNIT_BYTES);
    size_t row_bytes = base->columns.size * dtype_size(backend_activation_type(source->kind));
    FUZZ_CHECK(module->own_rows && (size_t)own->values * ADAPTER_UNIT_BYTES + own->count * row_bytes <= resident.len);
    int32_t room = shard_rows(source->part, base).room, added = 0;
    for (int32_t i = 0; i < own->count; i++) {
        FUZZ_CHECK(tokens[i] > (i ? tokens[i - 1] : -1) && tokens[i] < MIN_OF(own->end, room));
        added += source->part->tp_rank * room + tokens[i] >= base->rows.size;
    }
    return added;
}

/* Between them, two ranks have a row at each end for every added token. */
static void check_vocabulary(const architecture *model, const packed_adapter *adapter, const packed_modules *modules) {
    int32_t added = 0;
    for (int32_t rank = 0; rank < 2; rank++) {
        shard part;
        if (!fuzz_ok(shard_make(&part, model, (shard_grid){2, 1, 1, ADDED_TOKENS}, rank))) {
            return;
        }
        layout_source source = {adapter->bytes, modules, model, &part, rank ? BACKEND_CUDA : BACKEND_CPU};
        strbuf resident = {0};
        fuzz_require(layout_write(&source, append_resident, &resident));
        FUZZ_CHECK(resident.len == layout_bytes(&source));
        for (model_end end = 0; end < END_COUNT; end++) {
            added += check_own_rows(strbuf_view(&resident), &source, end);
        }
        strbuf_free(&resident);
    }
    FUZZ_CHECK(added == END_COUNT * MAX_OF(adapter->vocab_size - model->spec.vocab_size, 0));
}

/* An adapter that has the base's own files adds nothing to them, and any files make a configuration that parses. */
static void check_companions(const companions *files) {
    parsed_companions own, none = {0};
    if (fuzz_ok(companions_parse(&own, files, "folder"))) {
        tokenizer_recipe copy = tokenizer_recipe_make(&own, &own, STR("base"), STR("base"));
        FUZZ_CHECK(!copy.own_template && !copy.generation_config && !copy.eos_tokens);
        tokenizer_recipe alone = tokenizer_recipe_make(&own, &none, (str){0}, (str){0});
        FUZZ_CHECK(alone.files[COMPANION_TEMPLATE].text.ptr == own.template.text.ptr);
        const json *config;
        fuzz_require(json_parse_file_text(&config, &own.pool, strbuf_view(&alone.config), "config"));
        strbuf_free(&alone.config);
        strbuf_free(&copy.config);
    }
    parsed_companions_free(&own);
}

/* What the front packs, a rank must accept, and refuse once it is cut short. `base` may be NULL. */
static void check_adapter(const architecture *model, const checkpoint *base) {
    companions files = {0};
    peft_request request = {.path = fuzz_folder(),
                            .model = model,
                            .base = base,
                            .base_name = "tiny",
                            .max_rank = MAX_RANK,
                            .added_tokens = ADDED_TOKENS,
                            .companions = &files};
    packed_adapter adapter;
    bool is_read = fuzz_ok(peft_read(&adapter, &request));
    check_companions(&files);
    companions_free(&files);
    if (!is_read) {
        return;
    }
    packed_modules modules = {0};
    fuzz_require(packed_parse(&modules, model, adapter.bytes, adapter.size));
    FUZZ_CHECK(modules.count == (size_t)adapter.modules && adapter.max_rank <= MAX_RANK);
    FUZZ_CHECK(adapter.vocab_size > 0 && adapter.vocab_size <= model->spec.vocab_size + ADDED_TOKENS);
    if (packed_vocabulary_of(model, adapter.bytes).size) {
        check_vocabulary(model, &adapter, &modules);
    }
    status error = packed_parse(&modules, model, adapter.bytes, adapter.size - 1);
    FUZZ_CHECK(error);
    status_free(error);
    VEC_FREE(&modules);
    free(adapter.bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *rope_scaling = str_copy(fuzz_unpack((str){(const char *)data, size}, write_file));
    checkpoint *source = NULL;
    architecture *described = NULL, *tiny = declare_tiny();
    if (fuzz_has_file("config.json") && fuzz_ok(model_folder_describe(&described, fuzz_folder(), rope_scaling))) {
        check_config(described);
        if (fuzz_ok(model_folder_open(&source, fuzz_folder(), rope_scaling))) {
            read_weights(source);
        }
    }
    if (fuzz_has_file(PEFT_CONFIG_FILE)) {
        check_adapter(source ? checkpoint_architecture(source) : tiny, source);
    }
    if (source) {
        add_drafter(source);
        fuzz_check_rank_weights(source);
    }
    checkpoint_close(source);
    free(described);
    free(tiny);
    free(rope_scaling);
    return 0;
}
