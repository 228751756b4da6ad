/* inspect config FOLDER [ROPE_SCALING]: prints config.json as the library understands it, in JSON.
 * inspect open FOLDER: the same after opening the weights, with the stop tokens and the fingerprint.
 * inspect read FOLDER ROLE BIAS FIRST_ROW ROWS FIRST_COLUMN COLUMNS DTYPE STRIDE: writes a slice's bytes, over a
 * background of 0xEE. The slice is of the first tensor with that role, and a type is its enum's number. */
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "lib/arch/stop_tokens.h"
#include "lib/checkpoint/slices.h"
#include "lib/model/folder.h"

enum { READ_NUMBERS = 7 };

static void print_integers(const char *key, const int32_t *values, size_t count) {
    printf("\"%s\": [", key);
    for (size_t i = 0; i < count; i++) {
        printf("%s%d", i ? ", " : "", values[i]);
    }
    printf("], ");
}

static void print_rope(const char *key, const rope_spec *rope, const float *frequencies) {
    printf("\"%s_scale\": %.17g, \"%s_frequencies\": [", key, (double)rope->scale, key);
    for (int32_t pair = 0; pair < rope->rotary_dim / 2; pair++) {
        printf("%s%.17g", pair ? ", " : "", (double)frequencies[pair]);
    }
    printf("], ");
}

static void print_layers(const model_spec *spec) {
    int32_t windows[MODEL_MAX_LAYERS], ropes[MODEL_MAX_LAYERS];
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        windows[layer] = spec->layers[layer].mixer.attention.window;
        ropes[layer] = (int32_t)spec->layers[layer].mixer.attention.rope;
    }
    print_integers("windows", windows, (size_t)spec->layer_count);
    print_integers("ropes", ropes, (size_t)spec->layer_count);
}

/* The first layer stands for all, but `spec_hash` covers every field of every layer. */
static void print_config(const architecture *model) {
    const model_spec *spec = &model->spec;
    const attention_spec *attention = &spec->layers[0].mixer.attention;
    const mlp_spec *mlp = &spec->layers[0].feed_forward.mlp;
    const rope_spec *rope = &spec->ropes[ROPE_MAIN];
    const rope_spec *local = spec->ropes[ROPE_LOCAL].rotary_dim ? &spec->ropes[ROPE_LOCAL] : rope;
    printf("\"spec_hash\": \"%llx\", ", (unsigned long long)XXH3_64bits(spec, sizeof *spec));
    printf("\"family\": \"%s\", \"weight_type\": \"%s\", ", spec->model_type, dtype_name(model->weight_type));
    printf("\"layers\": %d, \"hidden_size\": %d, \"mlp_size\": %d, \"vocab_size\": %d, \"max_context\": %d, ",
           spec->layer_count, spec->hidden_size, mlp->width, spec->vocab_size, spec->max_context);
    printf("\"q_heads\": %d, \"kv_heads\": %d, \"head_dim\": %d, ", attention->q_heads, attention->kv_heads,
           attention->head_dim);
    printf("\"tied_head\": %d, \"qkv_bias\": %d, \"o_bias\": %d, \"mlp_bias\": %d, \"qk_norm\": %d, ",
           model->shares_matrix, attention->qkv_bias, attention->output_bias, mlp->bias,
           attention->head_norm.kind != NORM_NONE);
    print_layers(spec);
    print_rope("rope", rope, rope->frequencies);
    print_rope("window_rope", local, local->frequencies);
    print_rope("short_rope", rope, rope->short_frequencies);
    printf("\"score_scale\": %.17g, \"score_cap\": %.17g, \"logit_cap\": %.17g, ", (double)attention->score_scale,
           (double)attention->score_cap, (double)spec->head.logit_cap);
    printf("\"gates_by_gelu\": %d, \"norm_epsilon\": %.17g}\n", mlp->activation == ACTIVATION_GELU_TANH,
           (double)spec->head.norm.epsilon);
}

static void print_checkpoint(const checkpoint *source, const int32_vec *stop_tokens) {
    uint8_t fingerprint[CHECKPOINT_FINGERPRINT_BYTES];
    checkpoint_fingerprint(source, fingerprint);
    printf("{\"fingerprint\": \"");
    for (size_t i = 0; i < sizeof fingerprint; i++) {
        printf("%02x", fingerprint[i]);
    }
    printf("\", ");
    print_integers("stop_tokens", stop_tokens->items, stop_tokens->count);
    print_config(checkpoint_architecture(source));
}

static status write_slice(const checkpoint *source, char **arguments) {
    int32_t numbers[READ_NUMBERS];
    for (int i = 0; i < READ_NUMBERS; i++) {
        numbers[i] = (int32_t)strtol(arguments[1 + i], NULL, 10);
    }
    tensor_slice slice = {0, numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], 0};
    while (strcmp(checkpoint_architecture(source)->tensors[slice.tensor].role, arguments[0]) != 0) {
        slice.tensor++;
    }
    dtype type = (dtype)numbers[5];
    size_t stride = (size_t)numbers[6], bytes = (size_t)slice.rows * stride * dtype_size(type);
    void *buffer = memset(mem_alloc(bytes, 1), 0xEE, bytes);
    status error = slice_read(source, buffer, type, stride, &slice);
    fwrite(buffer, 1, bytes, stdout);
    free(buffer);
    return error;
}

static status run(int argc, char **argv) {
    if (strcmp(argv[1], "config") == 0) {
        architecture *model = NULL;
        TRY(model_folder_describe(&model, argv[2], argv[3]));
        printf("{");
        print_config(model);
        free(model);
        return STATUS_OK;
    }
    checkpoint *source = NULL;
    TRY(model_folder_open(&source, argv[2], NULL));
    const architecture *model = checkpoint_architecture(source);
    int32_vec stop_tokens = {0};
    status error = stop_tokens_read(&stop_tokens, model->family, model->spec.vocab_size, argv[2]);
    if (!error && argc == 4 + READ_NUMBERS) {
        error = write_slice(source, argv + 3);
    } else if (!error) {
        print_checkpoint(source, &stop_tokens);
    }
    VEC_FREE(&stop_tokens);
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
