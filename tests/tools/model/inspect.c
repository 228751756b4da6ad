/* inspect config FOLDER [ROPE_SCALING]: prints config.json as the library understands it, in JSON.
 * inspect open FOLDER: the same after opening the weights, with the stop tokens and the fingerprint.
 * inspect read FOLDER ROLE LAYER BIAS FIRST_ROW ROWS FIRST_COLUMN COLUMNS DTYPE STRIDE: writes a slice's bytes, over a
 * background of 0xEE. Roles and types are their enums' numbers. */
#include <stdio.h>
#include <string.h>

#include "lib/base/mem.h"
#include "lib/checkpoint/checkpoint.h"

enum { READ_NUMBERS = 9 };

static void print_integers(const char *key, const int32_t *values, size_t count) {
    printf("\"%s\": [", key);
    for (size_t i = 0; i < count; i++) {
        printf("%s%d", i ? ", " : "", values[i]);
    }
    printf("], ");
}

static void print_rope(const char *key, const rope_table *rope, int32_t rotary_dim) {
    printf("\"%s_scale\": %.17g, \"%s_frequencies\": [", key, (double)rope->scale, key);
    for (int32_t pair = 0; pair < rotary_dim / 2; pair++) {
        printf("%s%.17g", pair ? ", " : "", (double)rope->frequencies[pair]);
    }
    printf("], ");
}

static void print_config(const model_config *config) {
    printf("\"family\": \"%s\", \"weight_type\": \"%s\", ", config->family, dtype_name(config->weight_type));
    printf("\"layers\": %d, \"hidden_size\": %d, \"mlp_size\": %d, \"vocab_size\": %d, \"max_context\": %d, ",
           config->layers, config->hidden_size, config->mlp_size, config->vocab_size, config->max_context);
    printf("\"q_heads\": %d, \"kv_heads\": %d, \"head_dim\": %d, ", config->q_heads, config->kv_heads,
           config->head_dim);
    printf("\"tied_head\": %d, \"qkv_bias\": %d, \"o_bias\": %d, \"mlp_bias\": %d, \"qk_norm\": %d, ",
           config->tied_head, config->qkv_bias, config->o_bias, config->mlp_bias, config->qk_norm);
    print_integers("windows", config->windows, (size_t)config->layers);
    print_rope("rope", &config->rope, config->rotary_dim);
    print_rope("window_rope", &config->window_rope, config->rotary_dim);
    print_rope("short_rope", &config->short_rope, config->rotary_dim);
    printf("\"score_scale\": %.17g, \"score_cap\": %.17g, \"logit_cap\": %.17g, ", (double)config->score_scale,
           (double)config->score_cap, (double)config->logit_cap);
    printf("\"gates_by_gelu\": %d, \"norm_epsilon\": %.17g}\n", config->gates_by_gelu, (double)config->norm_epsilon);
}

static void print_checkpoint(const checkpoint *source) {
    uint8_t fingerprint[CHECKPOINT_FINGERPRINT_BYTES];
    checkpoint_fingerprint(source, fingerprint);
    printf("{\"fingerprint\": \"");
    for (size_t i = 0; i < sizeof fingerprint; i++) {
        printf("%02x", fingerprint[i]);
    }
    printf("\", ");
    print_integers("stop_tokens", checkpoint_stop_tokens(source)->items, checkpoint_stop_tokens(source)->count);
    print_config(checkpoint_config(source));
}

static status write_slice(const checkpoint *source, char **arguments) {
    int32_t numbers[READ_NUMBERS];
    for (int i = 0; i < READ_NUMBERS; i++) {
        numbers[i] = (int32_t)strtol(arguments[i], NULL, 10);
    }
    tensor_slice slice = {
        (tensor_role)numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5], numbers[6]};
    dtype type = (dtype)numbers[7];
    size_t stride = (size_t)numbers[8], bytes = (size_t)slice.rows * stride * dtype_size(type);
    void *buffer = memset(mem_alloc(bytes, 1), 0xEE, bytes);
    status error = checkpoint_read(source, buffer, type, stride, &slice);
    fwrite(buffer, 1, bytes, stdout);
    free(buffer);
    return error;
}

static status run(int argc, char **argv) {
    if (strcmp(argv[1], "config") == 0) {
        model_config config;
        TRY(model_config_load(&config, argv[2], argv[3]));
        printf("{");
        print_config(&config);
        return STATUS_OK;
    }
    checkpoint *source = NULL;
    TRY(checkpoint_open(&source, argv[2], NULL));
    status error = STATUS_OK;
    if (argc == 3 + READ_NUMBERS) {
        error = write_slice(source, argv + 3);
    } else {
        print_checkpoint(source);
    }
    checkpoint_close(source);
    return error;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        return 2;
    }
    status error = run(argc, argv);
    if (!error) {
        return 0;
    }
    fprintf(stderr, "%s\n", error->message);
    status_free(error);
    return 1;
}
