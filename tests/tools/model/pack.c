/* pack MODEL ADAPTER [KEY=VALUE]...: reads an adapter, and describes the packed one in JSON. The keys are `within` (a
 * folder to stay in), `max_rank`, `added_tokens`, `max_bytes`, `out` (a file for the bytes), `weights` (no, to do
 * without the base's) and `cancelled` (yes). An error starts with "not found" or "refused". */
#include <sodium.h>
#include <stdio.h>
#include <string.h>

#include "lib/lora/peft.h"
#include "lib/model/folder.h"

static const char *option(char **arguments, const char *key, const char *otherwise) {
    for (size_t length = strlen(key); *arguments; arguments++) {
        if (strncmp(*arguments, key, length) == 0 && (*arguments)[length] == '=') {
            return *arguments + length + 1;
        }
    }
    return otherwise;
}

static void print_tensor(const char *key, const packed_tensor *tensor) {
    printf(", \"%s\": {\"offset\": %zu, \"type\": \"%s\", \"shape\": [%d, %d]}", key, tensor->offset,
           dtype_name(tensor->type), tensor->rows, tensor->columns);
}

static status describe(const packed_adapter *packed, const architecture *model) {
    packed_modules modules = {0};
    status error = packed_parse(&modules, model, packed->bytes, packed->size);
    char hash[2 * PACKED_HASH_BYTES + 1];
    printf("{\"hash\": \"%s\", \"size\": %zu, \"max_rank\": %d, \"modules\": {",
           sodium_bin2hex(hash, sizeof hash, packed->hash, sizeof packed->hash), packed->size, packed->max_rank);
    VEC_EACH (module, &modules) {
        const tensor_spec *base = &model->tensors[module->tensor];
        printf("%s\"%s", module == modules.items ? "" : ", ",
               tensor_module_name(model, family_prefixes(model->family), base).text);
        if (base->experts) {
            printf(" %s %d", base->role, module->expert);
        }
        printf("\": {\"rank\": %d, \"scale\": %.9g", module->rank, (double)module->scale);
        print_tensor("a", &module->a);
        print_tensor("b", &module->b);
        print_tensor("gains", &module->gains);
        printf("}");
    }
    packed_vocabulary own = error ? (packed_vocabulary){0} : packed_vocabulary_of(model, packed->bytes);
    printf("}, \"vocab_size\": %d, \"own_rows\": [%d, %d], \"shares_rows\": %s}\n", packed->vocab_size,
           own.ends[END_EMBEDDING].values.rows, own.ends[END_HEAD].values.rows, own.shares_values ? "true" : "false");
    VEC_FREE(&modules);
    return error;
}

static status save(const packed_adapter *packed, const char *path) {
    FILE *file = fopen(path, "wbe");
    if (!file) {
        return status_errno("cannot open %s", path);
    }
    bool written = fwrite(packed->bytes, 1, packed->size, file) == packed->size;
    return fclose(file) == 0 && written ? STATUS_OK : status_errno("cannot write %s", path);
}

static status run(const checkpoint *base, const char *path, char **options) {
    atomic_bool cancelled = strcmp(option(options, "cancelled", "no"), "yes") == 0;
    peft_request request = {.path = path,
                            .confined_to = option(options, "within", NULL),
                            .model = checkpoint_architecture(base),
                            .base = strcmp(option(options, "weights", "yes"), "no") == 0 ? NULL : base,
                            .base_name = "owner/served",
                            .max_rank = (int32_t)strtol(option(options, "max_rank", "64"), NULL, 10),
                            .added_tokens = (int32_t)strtol(option(options, "added_tokens", "64"), NULL, 10),
                            .max_bytes = strtoull(option(options, "max_bytes", "0"), NULL, 10),
                            .cancelled = &cancelled};
    packed_adapter packed;
    TRY(peft_read(&packed, &request));
    const char *out = option(options, "out", NULL);
    status error = out ? save(&packed, out) : STATUS_OK;
    error = error ? error : describe(&packed, request.model);
    free(packed.bytes);
    return error;
}

int main(int argc, char **argv) {
    if (argc < 3 || sodium_init() < 0) {
        return 2;
    }
    checkpoint *base = NULL;
    status error = model_folder_open(&base, argv[1], NULL);
    error = error ? error : run(base, argv[2], argv + 3);
    checkpoint_close(base);
    if (!error) {
        return 0;
    }
    fprintf(stderr, "%s: %s\n", error->code == STATUS_NOT_FOUND ? "not found" : "refused", error->message);
    status_free(error);
    return 1;
}
