#include "lib/checkpoint/checkpoint.h"

#include <assert.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>

#include "lib/arch/family.h"
#include "lib/base/map.h"
#include "lib/checkpoint/schemes/scheme.h"
#include "lib/checkpoint/weight_files.h"

enum { MAX_NAME_BYTES = 128 };

enum { WEIGHT, BIAS, SCALES, PART_COUNT };

struct checkpoint {
    model_config config;
    int32_vec stop_tokens;
    VEC(safetensors *) files;
    const safetensor *tensors[MODEL_MAX_LAYERS][ROLE_COUNT][PART_COUNT]; /* NULL where there is none */
};

/* Buffers that older versions of transformers saved, and that follow from the configuration. */
static const char *const skipped_suffixes[] = {"rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"};

/* A checkpoint while it is being opened. */
typedef struct {
    checkpoint *result;
    const char *folder;
    arena pool;
    file_names shards;
    map unclaimed; /* of tensors, by name */
    module_naming naming;
} opener;

static str name_of(char buffer[MAX_NAME_BYTES], const opener *self, int32_t layer, tensor_role role, const char *part) {
    module_name module = role_module_name(&self->result->config, self->naming, role, layer);
    snprintf(buffer, MAX_NAME_BYTES, "%s.%s", module.text, part);
    return str_of(buffer);
}

static bool is_skipped(const model_config *config, str name) {
    for (size_t i = 0; i < COUNT_OF(skipped_suffixes); i++) {
        if (str_ends_with(name, str_of(skipped_suffixes[i]))) {
            return true;
        }
    }
    return tensor_is_for_images(config, name) || (config->declares_quantization && quantization_is_calibration(name));
}

/* Takes over the file. */
static status add_shard(opener *self, safetensors *file) {
    VEC_PUSH(&self->result->files, file);
    for (size_t i = 0; i < file->count; i++) {
        safetensor *tensor = &file->tensors[i];
        const safetensor *twin = map_get(&self->unclaimed, tensor->name);
        if (twin) {
            return status_fail(STATUS_INVALID, "tensor %.*s is in both %s and %s",
                               STR_ARG(str_excerpt(tensor->name, MAX_NAME_BYTES)), twin->file->path, file->path);
        }
        if (!is_skipped(&self->result->config, tensor->name)) {
            map_put(&self->unclaimed, tensor->name, tensor);
            self->naming = self->naming ? self->naming : naming_of_tensor(&self->result->config, tensor->name);
        }
    }
    return STATUS_OK;
}

/* transformers ties to whichever of the two is stored. When both are, it ties them only if they are equal, so using
 * each as it is gives the same result without reading them here. */
static void settle_tied_head(opener *self) {
    char buffers[2][MAX_NAME_BYTES];
    str embedding = name_of(buffers[0], self, 0, TENSOR_EMBEDDING, "weight"),
        head = name_of(buffers[1], self, 0, TENSOR_HEAD, "weight");
    if (!self->result->config.tied_head || !map_get(&self->unclaimed, head)) {
        return;
    }
    if (map_get(&self->unclaimed, embedding)) {
        self->result->config.tied_head = false;
    } else {
        map_put(&self->unclaimed, embedding, map_remove(&self->unclaimed, head));
    }
}

/* Under either name the scales multiply: the second is the inverse of what the quantizer multiplied by. */
static status claim_scales(opener *self, int32_t layer, tensor_role role, int32_t rows) {
    char buffer[MAX_NAME_BYTES];
    const safetensor *scales = map_remove(&self->unclaimed, name_of(buffer, self, layer, role, "weight_scale_inv"));
    scales = scales ? scales : map_remove(&self->unclaimed, name_of(buffer, self, layer, role, "weight_scale"));
    if (!scales) {
        return status_fail(STATUS_INVALID, "%s: the weights lack the tensor %s, which an FP8 matrix needs",
                           self->folder, buffer);
    }
    self->result->tensors[layer][role][SCALES] = scales;
    self->result->config.fp8_roles[layer] |= (uint16_t)(1 << role);
    return quantization_expect_scales(scales, rows);
}

static status claim(opener *self, int32_t layer, tensor_role role, bool bias, role_shape shape) {
    char buffer[MAX_NAME_BYTES];
    const safetensor *tensor =
        map_remove(&self->unclaimed, name_of(buffer, self, layer, role, bias ? "bias" : "weight"));
    if (!tensor) {
        return status_fail(STATUS_INVALID, "%s: the weights lack the tensor %s%s", self->folder, buffer,
                           role == TENSOR_HEAD ? ", and tie_word_embeddings is not set" : "");
    }
    self->result->tensors[layer][role][bias ? BIAS : WEIGHT] = tensor;
    if (self->result->config.declares_quantization && !bias && shape.columns && tensor->type == DTYPE_F8) {
        TRY(safetensor_expect_shape(tensor, shape.rows, shape.columns));
        return claim_scales(self, layer, role, shape.rows);
    }
    return safetensor_expect(tensor, shape.rows, bias ? 0 : shape.columns);
}

/* For a later part of a fused matrix, which the role before it has claimed. */
static void share_previous(checkpoint *self, int32_t layer, tensor_role role) {
    memcpy(self->tensors[layer][role], self->tensors[layer][role - 1], sizeof self->tensors[layer][role]);
    self->config.fp8_roles[layer] |= (uint16_t)(self->tensors[layer][role][SCALES] ? 1 << role : 0);
}

static status claim_layer(opener *self, int32_t layer) {
    for (tensor_role role = layer ? TENSOR_ATTENTION_NORM : TENSOR_EMBEDDING; (int)role < ROLE_COUNT; role++) {
        role_shape shape = role_shape_of(&self->result->config, role);
        role_place place = role_place_of(&self->result->config, role);
        if (place.first_row) {
            share_previous(self->result, layer, role);
            continue;
        }
        shape.rows = place.stored_rows;
        if (shape.rows) {
            TRY(claim(self, layer, role, false, shape));
        }
        if (shape.has_bias) {
            TRY(claim(self, layer, role, true, shape));
        }
    }
    return STATUS_OK;
}

/* A tensor that nothing uses means that the model is not what its configuration says. */
static status refuse_strays(const opener *self) {
    VEC_EACH (file, &self->result->files) {
        for (size_t i = 0; i < (*file)->count; i++) {
            const safetensor *tensor = &(*file)->tensors[i];
            if (map_get(&self->unclaimed, tensor->name) == tensor) {
                return status_fail(STATUS_UNSUPPORTED, "%s: tensor %.*s is no part of the %s model in config.json",
                                   (*file)->path, STR_ARG(str_excerpt(tensor->name, MAX_NAME_BYTES)),
                                   self->result->config.family);
            }
        }
    }
    return STATUS_OK;
}

static dtype common_matrix_type(const checkpoint *self) {
    dtype type = DTYPE_F8;
    for (int32_t layer = 0; layer < self->config.layers; layer++) {
        for (int role = 0; role < ROLE_COUNT; role++) {
            const safetensor *tensor = self->tensors[layer][role][WEIGHT];
            if (tensor && tensor->dimensions == 2 && tensor->type != DTYPE_F8) {
                type = type == DTYPE_F8 || type == tensor->type ? tensor->type : DTYPE_F32;
            }
        }
    }
    return type == DTYPE_F8 ? DTYPE_F32 : type;
}

/* The configuration gives the best reason to refuse a model, but a folder in another format often has none. */
static status load_config_and_shard_names(opener *self, const char *rope_scaling) {
    status config_error = model_config_load(&self->result->config, self->folder, rope_scaling);
    if (config_error && config_error->code != STATUS_NOT_FOUND) {
        return config_error;
    }
    status files_error = weight_files_of_folder(&self->shards, &self->pool, self->folder);
    if (files_error) {
        status_free(config_error);
        return files_error;
    }
    return config_error;
}

static int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static status claim_all(opener *self) {
    model_config *config = &self->result->config;
    settle_tied_head(self);
    memset(config->fp8_roles, 0, sizeof config->fp8_roles);
    int32_t layer = 0;
    do {
        TRY(claim_layer(self, layer));
    } while (++layer < config->layers);
    TRY(refuse_strays(self));
    config->weight_type = common_matrix_type(self->result);
    return STATUS_OK;
}

static status load(opener *self, const char *rope_scaling) {
    TRY(load_config_and_shard_names(self, rope_scaling));
    TRY(model_config_stop_tokens(&self->result->stop_tokens, &self->result->config, self->folder));
    qsort(self->shards.items, self->shards.count, sizeof *self->shards.items, compare_names);
    VEC_EACH (name, &self->shards) {
        safetensors *file = NULL;
        TRY(safetensors_open(&file, arena_format(&self->pool, "%s/%s", self->folder, *name)));
        TRY(add_shard(self, file));
    }
    return claim_all(self);
}

static status finish_opening(checkpoint **out, opener *self, status error) {
    map_free(&self->unclaimed);
    VEC_FREE(&self->shards);
    arena_free(&self->pool);
    if (error) {
        checkpoint_close(self->result);
    }
    *out = error ? NULL : self->result;
    return error;
}

status checkpoint_open(checkpoint **out, const char *folder, const char *rope_scaling) {
    opener self = {.result = mem_alloc(1, sizeof(checkpoint)), .folder = folder};
    return finish_opening(out, &self, load(&self, rope_scaling));
}

/* The configuration's bytes, then the family's name and each file's path, each with its NUL. The name stands in for
 * the configuration's one pointer, which means nothing in another process. */
void checkpoint_export(const checkpoint *self, strbuf *out) {
    strbuf_add(out, (str){(const char *)&self->config, sizeof self->config});
    strbuf_add(out, (str){self->config.family, strlen(self->config.family) + 1});
    VEC_EACH (file, &self->files) {
        strbuf_add(out, (str){(*file)->path, strlen((*file)->path) + 1});
    }
}

static status load_exported(opener *self, str exported, int descriptor) {
    model_config *config = &self->result->config;
    memcpy(config, exported.ptr, sizeof *config);
    str family = str_of(exported.ptr + sizeof *config);
    config->family = family_named(family)->name;
    const char *path = family.ptr + family.len + 1;
    self->folder = arena_format(&self->pool, "%.*s", (int)(strrchr(path, '/') - path), path);
    for (; path < exported.ptr + exported.len; path += strlen(path) + 1) {
        safetensors *file = NULL;
        TRY(safetensors_adopt(&file, descriptor++, path));
        TRY(add_shard(self, file));
    }
    return claim_all(self);
}

status checkpoint_import(checkpoint **out, str exported, int first_descriptor) {
    opener self = {.result = mem_alloc(1, sizeof(checkpoint))};
    return finish_opening(out, &self, load_exported(&self, exported, first_descriptor));
}

void checkpoint_close(checkpoint *self) {
    if (!self) {
        return;
    }
    VEC_EACH (file, &self->files) {
        safetensors_close(*file);
    }
    VEC_FREE(&self->files);
    VEC_FREE(&self->stop_tokens);
    free(self);
}

const model_config *checkpoint_config(const checkpoint *self) {
    return &self->config;
}

const int32_vec *checkpoint_stop_tokens(const checkpoint *self) {
    return &self->stop_tokens;
}

const safetensors *const *checkpoint_files(const checkpoint *self, size_t *count) {
    *count = self->files.count;
    return (const safetensors *const *)self->files.items;
}

static void hash_bytes(crypto_generichash_state *hash, const void *bytes, size_t count) {
    crypto_generichash_update(hash, bytes, count);
}

/* The rest of the configuration shows in the tensors' shapes. */
static void hash_config(crypto_generichash_state *hash, const model_config *config) {
    const int32_t sizes[] = {config->q_heads,    config->kv_heads,      config->head_dim,     config->max_context,
                             config->rotary_dim, config->short_context, config->gates_by_gelu};
    const float scales[] = {config->norm_epsilon, config->score_scale, config->score_cap, config->logit_cap};
    hash_bytes(hash, sizes, sizeof sizes);
    hash_bytes(hash, scales, sizeof scales);
    hash_bytes(hash, config->windows, sizeof config->windows);
    const rope_table ropes[] = {config->rope, config->window_rope, config->short_rope};
    hash_bytes(hash, ropes, sizeof ropes);
}

static void hash_tensor(crypto_generichash_state *hash, const safetensor *tensor) {
    hash_bytes(hash, tensor->name.ptr, tensor->name.len);
    hash_bytes(hash, tensor->type_name.ptr, tensor->type_name.len);
    hash_bytes(hash, tensor->shape, sizeof tensor->shape);
}

void checkpoint_fingerprint(const checkpoint *self, uint8_t out[CHECKPOINT_FINGERPRINT_BYTES]) {
    crypto_generichash_state hash;
    crypto_generichash_init(&hash, NULL, 0, CHECKPOINT_FINGERPRINT_BYTES);
    hash_config(&hash, &self->config);
    for (int32_t layer = 0; layer < self->config.layers; layer++) {
        for (int slot = 0; slot < PART_COUNT * ROLE_COUNT; slot++) {
            const safetensor *tensor = self->tensors[layer][slot / PART_COUNT][slot % PART_COUNT];
            if (tensor) {
                hash_tensor(&hash, tensor);
            }
        }
    }
    crypto_generichash_final(&hash, out, CHECKPOINT_FINGERPRINT_BYTES);
}

static safetensor_window window_of(const checkpoint *self, const tensor_slice *slice) {
    int32_t first_row = role_place_of(&self->config, slice->role).first_row + slice->first_row;
    return (safetensor_window){first_row, slice->rows, slice->first_column, slice->columns};
}

status checkpoint_read_scales(const checkpoint *self, float *to, const tensor_slice *slice) {
    assert(role_is_stored_in_fp8(&self->config, slice->role, slice->layer));
    return quantization_read_scales(to, self->tensors[slice->layer][slice->role][SCALES],
                                    (int32_t)window_of(self, slice).first_row, slice->rows);
}

static status read_dequantized(const checkpoint *self, char *to, dtype type, size_t stride, const tensor_slice *slice) {
    size_t rows = slice->rows, columns = slice->columns;
    float *scales = mem_alloc(rows + columns, sizeof *scales), *row = scales + rows;
    uint8_t *codes = mem_alloc(rows, columns);
    status error = checkpoint_read_scales(self, scales, slice);
    if (!error) {
        error = safetensor_read(self->tensors[slice->layer][slice->role][WEIGHT], codes, DTYPE_F8, columns,
                                window_of(self, slice));
    }
    for (size_t y = 0; y < rows && !error; y++) {
        dtype_convert(row, DTYPE_F32, codes + y * columns, DTYPE_F8, columns);
#pragma omp simd
        for (size_t x = 0; x < columns; x++) {
            row[x] *= scales[y];
        }
        dtype_convert(to + y * stride * dtype_size(type), type, row, DTYPE_F32, columns);
    }
    free(codes);
    free(scales);
    return error;
}

static status read_gains(const checkpoint *self, char *to, dtype type, size_t stride, const tensor_slice *slice) {
    float *gains = mem_alloc(slice->rows, sizeof *gains);
    status error =
        safetensor_read(self->tensors[slice->layer][slice->role][WEIGHT], gains, DTYPE_F32, 1, window_of(self, slice));
    for (size_t i = 0; i < (size_t)slice->rows; i++) {
        gains[i] += 1;
        dtype_convert(to + i * stride * dtype_size(type), type, gains + i, DTYPE_F32, 1);
    }
    free(gains);
    return error;
}

status checkpoint_read(const checkpoint *self, void *to, dtype type, size_t stride, const tensor_slice *slice) {
    assert(slice->layer >= 0 && slice->layer < self->config.layers);
    const safetensor *tensor = self->tensors[slice->layer][slice->role][slice->bias ? BIAS : WEIGHT];
    assert(tensor);
    if (self->config.norms_add_one && !role_shape_of(&self->config, slice->role).columns) {
        return read_gains(self, to, type, stride, slice);
    }
    if (tensor->type == DTYPE_F8 && type != DTYPE_F8) {
        return read_dequantized(self, to, type, stride, slice);
    }
    return safetensor_read(tensor, to, type, stride, window_of(self, slice));
}
