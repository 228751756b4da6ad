#include "lib/checkpoint/checkpoint.h"

#include <sodium.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/map.h"
#include "lib/checkpoint/schemes/row_scales.h"
#include "lib/checkpoint/schemes/scheme.h"
#include "lib/checkpoint/weight_files.h"

enum { MAX_NAME_BYTES = 128 };

struct checkpoint {
    architecture *model;
    VEC(safetensors *) files;
    stored_module *modules; /* for each of the model's tensors */
};

/* Buffers that older versions of transformers saved in any family, and that follow from the configuration. */
static const char *const rope_buffers[] = {"rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached",
                                           NULL};

/* A checkpoint while it is being opened. */
typedef struct {
    checkpoint *result;
    architecture *model; /* the result's */
    const char *folder;
    arena pool;
    map unclaimed;                 /* of stored tensors, by name */
    const name_prefixes *prefixes; /* NULL until a name has shown them */
} opener;

static str name_of(char buffer[MAX_NAME_BYTES], const opener *self, const tensor_spec *tensor, const char *part) {
    snprintf(buffer, MAX_NAME_BYTES, "%s.%s", tensor_module_name(self->model, self->prefixes, tensor).text, part);
    return str_of(buffer);
}

static bool ends_with_any(str name, const char *const *suffixes) {
    bool found = false;
    for (const char *const *suffix = suffixes; suffix && *suffix; suffix++) {
        found |= str_ends_with(name, str_of(*suffix));
    }
    return found;
}

static bool is_skipped(const architecture *model, str name) {
    return ends_with_any(name, rope_buffers) || ends_with_any(name, model->family->buffer_suffixes) ||
           tensor_name_is_foreign(model, name) || (model->is_quantized && scheme_is_calibration(name));
}

/* Takes over the file. */
static status add_file(opener *self, safetensors *file) {
    VEC_PUSH(&self->result->files, file);
    for (size_t i = 0; i < file->count; i++) {
        safetensor *tensor = &file->tensors[i];
        const safetensor *twin = map_get(&self->unclaimed, tensor->name);
        if (twin) {
            return status_fail(STATUS_INVALID, "tensor %.*s is in both %s and %s",
                               STR_ARG(str_excerpt(tensor->name, MAX_NAME_BYTES)), twin->file->path, file->path);
        }
        if (!is_skipped(self->model, tensor->name)) {
            map_put(&self->unclaimed, tensor->name, tensor);
            self->prefixes = self->prefixes ? self->prefixes : tensor_name_prefixes(self->model, tensor->name);
        }
    }
    return STATUS_OK;
}

/* transformers ties to whichever of the two is stored. When both are, it ties them only if they are equal, so using
 * each as it is gives the same result without reading them here. */
static void settle_tied_head(opener *self) {
    char buffers[2][MAX_NAME_BYTES];
    str embedding = name_of(buffers[0], self, architecture_embedding(self->model), "weight");
    str head = name_of(buffers[1], self, architecture_head(self->model), "weight");
    if (!self->model->shares_matrix || !map_get(&self->unclaimed, head)) {
        return;
    }
    if (map_get(&self->unclaimed, embedding)) {
        self->model->shares_matrix = false;
    } else {
        map_put(&self->unclaimed, embedding, map_remove(&self->unclaimed, head));
    }
}

/* `hint` ends the error. */
static status take(const safetensor **out, opener *self, const tensor_spec *tensor, const char *part,
                   const char *hint) {
    char buffer[MAX_NAME_BYTES];
    *out = map_remove(&self->unclaimed, name_of(buffer, self, tensor, part));
    return *out ? STATUS_OK
                : status_fail(STATUS_INVALID, "%s: the weights lack the tensor %s%s", self->folder, buffer, hint);
}

/* Under either name the scales multiply: the first is the inverse of what the quantizer multiplied by. */
static status claim_scales(stored_module *out, opener *self, const tensor_spec *tensor) {
    char buffer[MAX_NAME_BYTES];
    out->scales = map_remove(&self->unclaimed, name_of(buffer, self, tensor, "weight_scale_inv"));
    TRY(out->scales ? STATUS_OK : take(&out->scales, self, tensor, "weight_scale", ", which an FP8 matrix needs"));
    return row_scales_expect(out->scales, tensor->module_rows);
}

static status claim_weight(stored_module *out, opener *self, const tensor_spec *tensor) {
    const architecture *model = self->model;
    bool is_head = tensor == architecture_head(model), is_norm = tensor->use == TENSOR_NORM;
    if (is_head && model->shares_matrix) {
        *out = self->result->modules[architecture_index(model, architecture_embedding(model))];
        return STATUS_OK;
    }
    TRY(take(&out->weight, self, tensor, "weight", is_head ? ", and tie_word_embeddings is not set" : ""));
    out->adds_one = is_norm && model->family->norms_add_one;
    out->transposed = !is_norm && tensor_is_in_layer(tensor) && model->family->transposes_layers;
    /* A transposed matrix is never taken in FP8: a scale for each of its stored rows would be one for each input. */
    if (out->transposed) {
        return safetensor_expect(out->weight, tensor->columns.size, tensor->module_rows);
    }
    if (model->is_quantized && !is_norm && out->weight->type == DTYPE_F8) {
        TRY(safetensor_expect_shape(out->weight, tensor->module_rows, tensor->columns.size));
        return claim_scales(out, self, tensor);
    }
    return safetensor_expect(out->weight, tensor->module_rows, is_norm ? 0 : tensor->columns.size);
}

static status claim(stored_module *out, opener *self, const tensor_spec *tensor) {
    if (tensor->first_row) {
        *out = out[-1]; /* a later part of a fused module */
        return STATUS_OK;
    }
    TRY(claim_weight(out, self, tensor));
    if (!tensor->has_bias) {
        return STATUS_OK;
    }
    TRY(take(&out->bias, self, tensor, "bias", ""));
    return safetensor_expect(out->bias, tensor->module_rows, 0);
}

/* A tensor that nothing uses means that the model is not what its configuration says. */
static status refuse_strays(const opener *self) {
    VEC_EACH (file, &self->result->files) {
        for (size_t i = 0; i < (*file)->count; i++) {
            const safetensor *tensor = &(*file)->tensors[i];
            if (map_get(&self->unclaimed, tensor->name) == tensor) {
                return status_fail(STATUS_UNSUPPORTED, "%s: tensor %.*s is no part of the %s model in config.json",
                                   (*file)->path, STR_ARG(str_excerpt(tensor->name, MAX_NAME_BYTES)),
                                   self->model->spec.model_type);
            }
        }
    }
    return STATUS_OK;
}

static dtype common_matrix_type(const checkpoint *self) {
    dtype type = DTYPE_F8;
    for (int32_t i = 0; i < self->model->tensor_count; i++) {
        const safetensor *weight = self->modules[i].weight;
        if (weight->dimensions == 2 && weight->type != DTYPE_F8) {
            type = type == DTYPE_F8 || type == weight->type ? weight->type : DTYPE_F32;
        }
    }
    return type == DTYPE_F8 ? DTYPE_F32 : type;
}

static status claim_all(opener *self) {
    self->prefixes = self->prefixes ? self->prefixes : family_prefixes(self->model->family);
    settle_tied_head(self);
    TENSORS_EACH (tensor, self->model) {
        stored_module *module = &self->result->modules[architecture_index(self->model, tensor)];
        TRY(claim(module, self, tensor));
        tensor->format = module->scales ? FORMAT_FP8_ROWS : format_of_type(module->weight->type);
    }
    TRY(refuse_strays(self));
    self->model->weight_type = common_matrix_type(self->result);
    return STATUS_OK;
}

static opener start_opening(architecture *model) {
    checkpoint *result = mem_alloc(1, sizeof *result);
    *result = (checkpoint){.model = model, .modules = mem_alloc(model->tensor_count, sizeof *result->modules)};
    return (opener){.result = result, .model = model};
}

static status finish_opening(checkpoint **out, opener *self, status error) {
    map_free(&self->unclaimed);
    arena_free(&self->pool);
    if (error) {
        checkpoint_close(self->result);
    }
    *out = error ? NULL : self->result;
    return error;
}

static int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static status open_files(opener *self, file_names *names) {
    TRY(weight_files_of_folder(names, &self->pool, self->folder));
    qsort(names->items, names->count, sizeof *names->items, compare_names);
    VEC_EACH (name, names) {
        safetensors *file = NULL;
        TRY(safetensors_open(&file, arena_format(&self->pool, "%s/%s", self->folder, *name)));
        TRY(add_file(self, file));
    }
    return claim_all(self);
}

status checkpoint_open(checkpoint **out, architecture *model, const char *folder) {
    opener self = start_opening(model);
    self.folder = folder;
    file_names names = {0};
    status error = open_files(&self, &names);
    VEC_FREE(&names);
    return finish_opening(out, &self, error);
}

static status adopt_files(opener *self, str paths, int descriptor) {
    self->folder = arena_format(&self->pool, "%.*s", (int)(strrchr(paths.ptr, '/') - paths.ptr), paths.ptr);
    for (const char *path = paths.ptr; path < paths.ptr + paths.len; path += strlen(path) + 1) {
        safetensors *file = NULL;
        TRY(safetensors_adopt(&file, descriptor++, path));
        TRY(add_file(self, file));
    }
    return claim_all(self);
}

status checkpoint_adopt(checkpoint **out, architecture *model, str paths, int first_descriptor) {
    opener self = start_opening(model);
    return finish_opening(out, &self, adopt_files(&self, paths, first_descriptor));
}

void checkpoint_close(checkpoint *self) {
    if (!self) {
        return;
    }
    VEC_EACH (file, &self->files) {
        safetensors_close(*file);
    }
    VEC_FREE(&self->files);
    free(self->modules);
    free(self->model);
    free(self);
}

const architecture *checkpoint_architecture(const checkpoint *self) {
    return self->model;
}

const stored_module *checkpoint_module(const checkpoint *self, int32_t tensor) {
    return &self->modules[tensor];
}

const safetensors *const *checkpoint_files(const checkpoint *self, size_t *count) {
    *count = self->files.count;
    return (const safetensors *const *)self->files.items;
}

static void hash_bytes(crypto_generichash_state *hash, const void *bytes, size_t count) {
    crypto_generichash_update(hash, bytes, count);
}

/* Accepts NULL. */
static void hash_tensor(crypto_generichash_state *hash, const safetensor *tensor) {
    if (tensor) {
        hash_bytes(hash, tensor->name.ptr, tensor->name.len);
        hash_bytes(hash, tensor->type_name.ptr, tensor->type_name.len);
        hash_bytes(hash, tensor->shape, sizeof tensor->shape);
    }
}

void checkpoint_fingerprint(const checkpoint *self, uint8_t out[CHECKPOINT_FINGERPRINT_BYTES]) {
    crypto_generichash_state hash;
    crypto_generichash_init(&hash, NULL, 0, CHECKPOINT_FINGERPRINT_BYTES);
    hash_bytes(&hash, &self->model->spec, sizeof self->model->spec);
    hash_bytes(&hash, &self->model->quantizes_activations, sizeof self->model->quantizes_activations);
    for (const stored_module *module = self->modules; module < self->modules + self->model->tensor_count; module++) {
        hash_tensor(&hash, module->weight);
        hash_tensor(&hash, module->bias);
        hash_tensor(&hash, module->scales);
    }
    crypto_generichash_final(&hash, out, CHECKPOINT_FINGERPRINT_BYTES);
}
