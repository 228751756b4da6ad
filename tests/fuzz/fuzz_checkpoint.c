/* The input is a rope_scaling override, then the files of a model's folder or an adapter's. An adapter is for the model
 * beside it, or else for a fixed tiny one. A safetensors file that starts with "{" is only a header: it gets its
 * length, and as many bytes of data as its largest number says. */
#include <ctype.h>
#include <math.h>
#include <string.h>

#include "lib/checkpoint/safetensors.h"
#include "lib/lora/peft/folder.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_DATA_BYTES = 4096, MAX_RANK = 16 };

static const model_config TINY = {
    .family = "llama",
    .layers = 2,
    .hidden_size = 8,
    .mlp_size = 2,
    .vocab_size = 2,
    .q_heads = 1,
    .kv_heads = 1,
    .head_dim = 2,
    .tied_head = true,
    .declares_tied_head = true,
};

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
    fuzz_require(safetensor_read(tensor, whole, DTYPE_F32, columns, (safetensor_window){0, rows, 0, columns}));
    fuzz_require(safetensor_read(tensor, &corner, DTYPE_F32, 1, (safetensor_window){rows - 1, 1, columns - 1, 1}));
    FUZZ_CHECK(isnan(corner) || corner == whole[rows * columns - 1]);
    free(whole);
}

static void write_weights(const char *name, str content) {
    strbuf bytes = {0};
    bool is_header = str_starts_with(content, STR("{"));
    uint64_t length = content.len;
    strbuf_add(&bytes, (str){(const char *)&length, is_header ? sizeof length : 0});
    strbuf_add(&bytes, content);
    /* Finite numbers in every format. */
    for (size_t left = is_header ? largest_number(content) : 0; left > 0; left--) {
        strbuf_add_char(&bytes, (char)(0x38 + left % 4));
    }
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

static void check_rope(const rope_table *table, int32_t rotary_dim) {
    FUZZ_CHECK(isfinite(table->scale));
    for (int32_t pair = 0; pair < rotary_dim / 2; pair++) {
        FUZZ_CHECK(isfinite(table->frequencies[pair]));
    }
}

static void check_config(const model_config *config) {
    FUZZ_CHECK(config->layers > 0 && config->layers <= MODEL_MAX_LAYERS && config->max_context > 0);
    FUZZ_CHECK(config->head_dim > 0 && config->head_dim <= MODEL_MAX_HEAD_DIM && config->head_dim % 2 == 0);
    FUZZ_CHECK(config->kv_heads > 0 && config->q_heads % config->kv_heads == 0);
    FUZZ_CHECK(isfinite(config->norm_epsilon) && config->rotary_dim <= config->head_dim);
    check_rope(&config->rope, config->rotary_dim);
    check_rope(&config->window_rope, config->rotary_dim);
    check_rope(&config->short_rope, config->rotary_dim);
    int32_vec stop_tokens = {0};
    fuzz_ok(model_config_stop_tokens(&stop_tokens, config, fuzz_folder()));
    VEC_EACH (id, &stop_tokens) {
        FUZZ_CHECK(*id >= 0 && *id < config->vocab_size);
    }
    VEC_FREE(&stop_tokens);
}

/* Opening has promised that every tensor is there, in its shape. */
static void read_weights(const checkpoint *model) {
    const model_config *config = checkpoint_config(model);
    uint8_t fingerprint[CHECKPOINT_FINGERPRINT_BYTES];
    checkpoint_fingerprint(model, fingerprint);
    for (tensor_role role = 0; (int)role < ROLE_COUNT; role++) {
        role_shape shape = role_shape_of(config, role);
        tensor_slice slice = {.role = role,
                              .layer = role_is_in_layers(role) ? config->layers - 1 : 0,
                              .rows = shape.rows,
                              .columns = MAX_OF(shape.columns, 1)};
        float *values = mem_alloc((size_t)slice.rows * slice.columns, sizeof *values);
        status error = shape.rows ? checkpoint_read(model, values, DTYPE_F32, slice.columns, &slice) : STATUS_OK;
        FUZZ_CHECK(fuzz_ok(error) || role_is_stored_in_fp8(config, role, slice.layer));
        free(values);
    }
}

/* What the front packs, a rank must accept, and refuse once it is cut short. */
static void check_adapter(const checkpoint *base) {
    const model_config *config = base ? checkpoint_config(base) : &TINY;
    peft_request request = {
        .path = fuzz_folder(), .config = config, .base = base, .base_name = "tiny", .max_rank = MAX_RANK};
    packed_adapter adapter;
    if (!fuzz_ok(peft_read(&adapter, &request))) {
        return;
    }
    packed_modules modules = {0};
    fuzz_require(packed_parse(&modules, config, adapter.bytes, adapter.size));
    FUZZ_CHECK(modules.count == (size_t)adapter.modules && adapter.max_rank <= MAX_RANK);
    status error = packed_parse(&modules, config, adapter.bytes, adapter.size - 1);
    FUZZ_CHECK(error);
    status_free(error);
    VEC_FREE(&modules);
    free(adapter.bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *rope_scaling = str_copy(fuzz_unpack((str){(const char *)data, size}, write_file));
    checkpoint *model = NULL;
    model_config config;
    if (fuzz_has_file("config.json") && fuzz_ok(model_config_load(&config, fuzz_folder(), rope_scaling))) {
        check_config(&config);
        if (fuzz_ok(checkpoint_open(&model, fuzz_folder(), rope_scaling))) {
            read_weights(model);
        }
    }
    if (fuzz_has_file(PEFT_CONFIG_FILE)) {
        check_adapter(model);
    }
    checkpoint_close(model);
    free(rope_scaling);
    return 0;
}
