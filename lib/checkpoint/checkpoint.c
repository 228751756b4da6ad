#include "lib/checkpoint/checkpoint.h"

#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "lib/checkpoint/schemes/claim.h"
#include "lib/checkpoint/token_map.h"
#include "lib/checkpoint/weight_files.h"

enum { MAX_NAME_BYTES = 128 };

struct checkpoint {
    architecture *model;
    scheme quantization;
    VEC(safetensors *) files; /* none in a drafter's */
    size_t model_file_count;
    VEC(stored_module) modules; /* for each of the model's tensors in turn, one or one for each expert */
    size_t *first_modules;      /* by tensor */
    checkpoint *drafter;
    int32_t *token_map;
};

/* Buffers that older versions of transformers saved in any family, and that follow from the configuration. */
static const char *const rope_buffers[] = {"rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached",
                                           NULL};

/* A checkpoint while it is being opened. */
typedef struct {
    checkpoint *result;
    architecture *model; /* the result's */
    checkpoint *owner;   /* of the files: the result, or a drafter's target */
    size_t first_file;   /* of the owner's, from which on they hold the result's tensors */
    const char *folder;
    arena pool;
    map unclaimed;                 /* of stored tensors, by name */
    const name_prefixes *prefixes; /* NULL until a name has shown them */
    bool transposes_experts;       /* in the modules that hold all of a layer's */
} opener;

static bool ends_with_any(str name, const char *const *suffixes) {
    bool found = false;
    for (const char *const *suffix = suffixes; suffix && *suffix; suffix++) {
        found |= str_ends_with(name, str_of(*suffix));
    }
    return found;
}

static bool is_skipped(const opener *self, str name) {
    const architecture *model = self->model;
    return ends_with_any(name, rope_buffers) || ends_with_any(name, model->family->buffer_suffixes) ||
           tensor_name_is_foreign(model, name) || (self->result->quantization.method && scheme_is_calibration(name));
}

static status list_tensors(opener *self, safetensors *file) {
    for (size_t i = 0; i < file->count; i++) {
        safetensor *tensor = &file->tensors[i];
        const safetensor *twin = map_get(&self->unclaimed, tensor->name);
        if (twin) {
            return status_fail(STATUS_INVALID, "tensor %.*s is in both %s and %s",
                               STR_ARG(str_excerpt(tensor->name, MAX_NAME_BYTES)), twin->file->path, file->path);
        }
        if (!is_skipped(self, tensor->name)) {
            map_put(&self->unclaimed, tensor->name, tensor);
            self->prefixes = self->prefixes ? self->prefixes : tensor_name_prefixes(self->model, tensor->name);
        }
    }
    return STATUS_OK;
}

/* The owner takes over the file. */
static status add_file(opener *self, safetensors *file) {
    VEC_PUSH(&self->owner->files, file);
    return list_tensors(self, file);
}

static int32_t matrix_count(const tensor_spec *tensor) {
    return MAX_OF(tensor->experts, 1);
}

static stored_module *modules_of(const checkpoint *self, const tensor_spec *tensor) {
    return self->modules.items + self->first_modules[architecture_index(self->model, tensor)];
}

/* It borrows `name`. */
static module_claim claim_of(opener *self, const tensor_spec *tensor, const stored_name *name) {
    bool is_vector = tensor->use == TENSOR_NORM || tensor->use == TENSOR_FLOATS || tensor->use == TENSOR_FILTERS;
    return (module_claim){.unclaimed = &self->unclaimed,
                          .folder = self->folder,
                          .scheme = &self->result->quantization,
                          .name = name->module.text,
                          .is_parameter = name->is_parameter,
                          .has_bias = tensor->has_bias,
                          .rows = name->of_one_expert ? tensor->rows.size : tensor->module_rows,
                          .columns = is_vector ? 0 : tensor->columns.size,
                          .taps = tensor->use == TENSOR_FILTERS ? tensor->columns.size : 0,
                          .experts = name->of_one_expert ? 0 : tensor->experts};
}

/* Which of the tensor's names the files have, as tensor_stored_name counts them; -1 for none. */
static int32_t find_form(opener *self, const tensor_spec *tensor, bool (*is_there)(const module_claim *claim)) {
    stored_name name;
    for (int32_t form = 0; tensor_stored_name(&name, self->model, self->prefixes, tensor, form, 0); form++) {
        module_claim claim = claim_of(self, tensor, &name);
        if (is_there(&claim)) {
            return form;
        }
    }
    return -1;
}

static str weight_name(opener *self, const tensor_spec *tensor) {
    return str_of(arena_format(&self->pool, "%s.weight", tensor_module_name(self->model, self->prefixes, tensor).text));
}

/* Files that were saved from transformers' bare model have no head, even if config.json names a class with a tied one,
 * as Qwen3-Embedding's does. Such a model was trained without it, and would generate nonsense. */
static void settle_optional_head(opener *self) {
    architecture *model = self->model;
    if (model->spec.head.optional) {
        bool is_stored = find_form(self, architecture_head(model), scheme_has_module) >= 0;
        model->lacks_head = !is_stored && (!model->spec.head.tied || !*self->prefixes->body);
        model->shares_matrix = model->spec.head.tied || model->lacks_head;
    }
}

/* transformers ties to whichever of the two is stored. When both are, it ties them only if they are equal, so using
 * each as it is gives the same result without reading them here. */
static void settle_tied_head(opener *self) {
    const tensor_spec *embedding = architecture_embedding(self->model), *head = architecture_head(self->model);
    if (!self->model->shares_matrix || find_form(self, head, scheme_has_module) < 0) {
        return;
    }
    void *weight = find_form(self, embedding, scheme_has_module) < 0
                       ? map_remove(&self->unclaimed, weight_name(self, head))
                       : NULL;
    if (weight) {
        map_put(&self->unclaimed, weight_name(self, embedding), weight);
    }
    self->model->shares_matrix = weight != NULL;
}

static int32_t count_stored(opener *self) {
    int32_t count = 0;
    TENSORS_EACH (tensor, self->model) {
        count += find_form(self, tensor, scheme_has_module) >= 0;
    }
    return count;
}

/* config.json does not always say which of its kind's layouts a drafter has. So the names under which most of its
 * tensors are found win, and a damaged file is explained in its own terms. */
static void settle_layout(opener *self) {
    drafter_spec *spec = &self->model->spec.drafter;
    drafter_layout_index best_layout = spec->layout;
    const name_prefixes *best_prefixes = self->prefixes = architecture_prefixes(self->model);
    int32_t most = count_stored(self);
    for (spec->layout = LAYOUT_FAMILY + 1; spec->layout < LAYOUT_COUNT; spec->layout++) {
        const drafter_layout *layout = drafter_layout_at(spec->layout);
        bool may_apply = layout->kind == spec->kind && !layout->within;
        for (self->prefixes = layout->prefixes; may_apply && self->prefixes->body; self->prefixes++) {
            int32_t count = count_stored(self);
            if (count > most) {
                most = count;
                best_layout = spec->layout;
                best_prefixes = self->prefixes;
            }
        }
    }
    spec->layout = best_layout;
    self->prefixes = best_prefixes;
}

/* vLLM's form of Medusa may or may not have them, and its config.json need not say. */
static void settle_residual_biases(opener *self) {
    bool *has_bias = &self->model->spec.drafter.residual_bias;
    *has_bias = false;
    TENSORS_EACH (tensor, self->model) {
        if (tensor->block == BLOCK_INDEX_EMBEDDING && tensor->use == TENSOR_LINEAR) {
            stored_name name = {.module = tensor_module_name(self->model, self->prefixes, tensor)};
            module_claim claim = claim_of(self, tensor, &name);
            tensor->has_bias = *has_bias = *has_bias || claim_peek(&claim, "bias");
        }
    }
}

/* Only a head over the whole vocabulary, after layers, can be the target's. It then gives logits as the target's does.
 */
static status settle_borrowing(opener *self) {
    architecture *model = self->model;
    const model_spec *target = &self->owner->model->spec;
    tensor_spec *head = &model->tensors[architecture_index(model, architecture_head(model))];
    model->borrows_embedding = find_form(self, architecture_embedding(model), scheme_has_module) < 0;
    model->borrows_head =
        model->spec.layer_count && !model->spec.drafter.maps_tokens && find_form(self, head, scheme_has_module) < 0;
    if (model->borrows_head) {
        head->has_bias = model->spec.head.bias = target->head.bias;
        model->spec.head.logit_scale = target->head.logit_scale;
        model->spec.head.logit_cap = target->head.logit_cap;
    }
    if ((model->borrows_embedding || model->borrows_head) && model->spec.hidden_size != target->hidden_size) {
        return status_fail(STATUS_INVALID,
                           "%s has no %s, and cannot take the model's, since its hidden size is %d and the model's %d",
                           self->folder, model->borrows_head ? "lm_head" : "embed_tokens", model->spec.hidden_size,
                           target->hidden_size);
    }
    return STATUS_OK;
}

/* Beside a head with the whole vocabulary, a map can only be the identity. */
static status claim_token_map(opener *self) {
    const model_spec *spec = &self->model->spec;
    const drafter_layout *layout = drafter_layout_at(spec->drafter.layout);
    const safetensor *stored = layout->token_map ? map_remove(&self->unclaimed, str_of(layout->token_map)) : NULL;
    if (!spec->drafter.maps_tokens) {
        return STATUS_OK;
    }
    if (!stored) {
        return status_fail(
            STATUS_INVALID,
            "%s: the weights lack the tensor %s, which says which of the model's %d tokens the drafter's %d are",
            self->folder, layout->token_map, spec->vocab_size, spec->drafter.head_tokens);
    }
    self->result->token_map = mem_alloc(spec->drafter.head_tokens, sizeof *self->result->token_map);
    return token_map_read(self->result->token_map, stored, spec, layout->maps_by_offset);
}

static status settle_drafter(opener *self) {
    drafter_kind kind = self->model->spec.drafter.kind;
    if (kind == DRAFTER_MODEL) {
        /* The first two versions of EAGLE have the config.json of an ordinary Llama with one layer. */
        return map_get(&self->unclaimed, STR("fc.weight"))
                   ? status_fail(STATUS_UNSUPPORTED,
                                 "%s has a tensor fc.weight, but config.json has no draft_vocab_size, so it seems to "
                                 "be EAGLE-1 or EAGLE-2. Only EAGLE-3 is supported",
                                 self->folder)
                   : STATUS_OK;
    }
    if (kind == DRAFTER_MTP && self->unclaimed.count == 0) {
        return status_fail(STATUS_NOT_FOUND, "the weights in %s have no MTP layer", self->folder);
    }
    settle_layout(self);
    if (kind == DRAFTER_MEDUSA) {
        settle_residual_biases(self);
    }
    TRY(settle_borrowing(self));
    return claim_token_map(self);
}

/* A square matrix does not show its layout. But gate and up together and down are never both square, so the first
 * fused module whose shape tells speaks for all. If none does, the family's published layout names what is wrong. */
static bool are_experts_transposed(opener *self) {
    experts_layout layout = self->model->family->fused_experts;
    TENSORS_EACH (tensor, self->model) {
        stored_name name;
        int32_t form = layout == EXPERTS_BY_SHAPE && tensor->experts ? find_form(self, tensor, scheme_has_module) : -1;
        if (form < 0 || !tensor_stored_name(&name, self->model, self->prefixes, tensor, form, 0)) {
            continue;
        }
        module_claim claim = claim_of(self, tensor, &name);
        const safetensor *weight = claim_peek(&claim, "weight");
        if (weight && claim.experts && claim.rows != claim.columns) {
            return !claim_has_shape(&claim, weight, claim.rows, claim.columns);
        }
    }
    return layout != EXPERTS_PLAIN;
}

/* Of a weight that has one element for each number. */
static bool is_transposed(const opener *self, const tensor_spec *tensor, const module_claim *claim) {
    return claim->experts ? self->transposes_experts
                          : claim->columns && tensor_is_in_layer(tensor) && self->model->family->transposes_layers;
}

static status claim_module(stored_module *out, opener *self, const tensor_spec *tensor, const stored_name *name) {
    const architecture *model = self->model;
    module_claim claim = claim_of(self, tensor, name);
    bool is_head = tensor == architecture_head(model);
    if (is_head && model->shares_matrix) {
        *out = *modules_of(self->result, architecture_embedding(model));
    } else {
        *out = (stored_module){.has_experts = claim.experts > 0,
                               .of_one_expert = name->of_one_expert,
                               .transposed = is_transposed(self, tensor, &claim),
                               .adds_one =
                                   tensor->use == TENSOR_NORM && model->family->norms_add_one && !tensor->plain_gains};
        TRY(scheme_claim(out, &claim,
                         is_head && !model->spec.drafter.layout ? ", and tie_word_embeddings is not set" : ""));
    }
    if (!tensor->has_bias || (is_head && model->lacks_head)) {
        return STATUS_OK;
    }
    TRY(claim_take(&out->bias, &claim, "bias", ""));
    TRY(safetensor_expect_wide(out->bias));
    return claim_expect_shape(&claim, out->bias, claim.rows, 0);
}

/* Where a weight is missing, what belongs beside it shows under which name to miss it. */
static bool has_companion(const module_claim *claim) {
    static const char *const parts[] = {"bias", "scales", "weight_scale", "weight_scale_inv"};
    bool any = false;
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        any |= claim_peek(claim, parts[i]) != NULL;
    }
    return any;
}

/* Fills in one module for each of the tensor's experts. */
static status claim_modules(stored_module *out, opener *self, const tensor_spec *tensor) {
    if (architecture_borrows(self->model, tensor)) {
        const architecture *target = self->owner->model;
        bool is_head = tensor->block == BLOCK_INDEX_HEAD;
        *out = *modules_of(self->owner, is_head ? architecture_head(target) : architecture_embedding(target));
        return STATUS_OK;
    }
    int32_t count = matrix_count(tensor);
    const stored_module *previous = modules_of(self->result, tensor - tensor->part_distance);
    if (tensor->part_distance && !previous->of_one_expert) {
        memcpy(out, previous, (size_t)count * sizeof *out); /* a later part of a fused module */
        return STATUS_OK;
    }
    int32_t form = find_form(self, tensor, scheme_has_module);
    form = form < 0 ? find_form(self, tensor, has_companion) : form;
    for (int32_t expert = 0; expert < count; expert++) {
        if (expert && out->has_experts) {
            out[expert] = *out;
            out[expert].expert = expert;
            continue;
        }
        stored_name name;
        tensor_stored_name(&name, self->model, self->prefixes, tensor, MAX_OF(form, 0), expert);
        TRY(claim_module(&out[expert], self, tensor, &name));
    }
    return STATUS_OK;
}

/* GPTQ saves each column's group even where the groups are in order, and such a matrix needs no list. Otherwise the
 * list joins `*scatter`. */
static status settle_groups(uint64_t *scatter, stored_module *module, int32_t columns, int32_t expert) {
    int32_t *blocks = mem_resize(NULL, (size_t)columns, sizeof *blocks);
    status error =
        module_read_column_blocks(module, blocks, 0, columns, module_block_count(columns, module->block_columns));
    int32_t width = module->block_columns ? module->block_columns : columns, strays = 0;
    for (int32_t first = 0, block = 0; first < columns && !error; first += width, block++) {
        for (int32_t column = first; column < MIN_OF(first + width, columns); column++) {
            strays |= blocks[column] ^ block;
        }
    }
    if (strays) {
        *scatter = XXH3_64bits_withSeed(blocks, (size_t)columns * sizeof *blocks, *scatter + (uint64_t)expert) | 1;
    }
    module->groups = strays ? module->groups : NULL;
    free(blocks);
    return error;
}

static tensor_storage storage_of(const stored_module *module) {
    const safetensor *scales = module->scales;
    return (tensor_storage){.format = module->format,
                            .block_rows = module->block_rows,
                            .block_columns = module->block_columns,
                            .scale_type = scales && scales->readable ? scales->type : DTYPE_F32,
                            .has_zeros = module->zeros != NULL};
}

/* What holds all of the tensor's experts. */
static status note_storage(tensor_spec *tensor, stored_module *modules) {
    tensor_storage all = storage_of(modules);
    uint64_t scatter = 0;
    bool blocks_differ = false;
    for (int32_t expert = 0; expert < matrix_count(tensor); expert++) {
        stored_module *module = &modules[expert];
        TRY(module->groups ? settle_groups(&scatter, module, tensor->columns.size, expert) : STATUS_OK);
        blocks_differ |= module->block_columns != modules->block_columns;
        all = tensor_storage_join(all, storage_of(module));
    }
    all.scatter = scatter;
    all.is_mixed |= scatter && blocks_differ;
    tensor->stored = all;
    return STATUS_OK;
}

/* A tensor that nothing uses means that the model is not what its configuration says. */
static status refuse_strays(const opener *self) {
    const model_spec *spec = &self->model->spec;
    for (size_t index = self->first_file; index < self->owner->files.count; index++) {
        const safetensors *file = self->owner->files.items[index];
        for (const safetensor *tensor = file->tensors; tensor < file->tensors + file->count; tensor++) {
            if (map_get(&self->unclaimed, tensor->name) == tensor) {
                return status_fail(STATUS_UNSUPPORTED, "%s: tensor %.*s is no part of the %s %s in config.json",
                                   file->path, STR_ARG(str_excerpt(tensor->name, MAX_NAME_BYTES)),
                                   spec->drafter.layout ? drafter_kind_name(spec->drafter.kind) : spec->model_type,
                                   spec->drafter.layout ? "drafter" : "model");
            }
        }
    }
    return STATUS_OK;
}

/* Routers, gates and convolutions are held in a type of their own. Some families keep them in float32, which must not
 * widen every other matrix. Nor must a target's type widen its drafter's. `usual` serves if all are quantized. */
static dtype common_matrix_type(const checkpoint *self, dtype usual) {
    dtype type = DTYPE_F8;
    TENSORS_EACH (tensor, self->model) {
        bool is_apart = tensor->use == TENSOR_ROUTER || tensor->use == TENSOR_GATES || tensor->use == TENSOR_FILTERS ||
                        architecture_borrows(self->model, tensor);
        for (int32_t expert = 0; expert < matrix_count(tensor) && !is_apart; expert++) {
            const stored_module *module = modules_of(self, tensor) + expert;
            if (module->weight->dimensions > 1 && !format_is_quantized(module->format)) {
                type = type == DTYPE_F8 || type == module->weight->type ? module->weight->type : DTYPE_F32;
            }
        }
    }
    return type == DTYPE_F8 ? usual : type;
}

static status claim_all(opener *self) {
    checkpoint *result = self->result;
    self->prefixes = self->prefixes ? self->prefixes : family_prefixes(self->model->family);
    TRY(self->model->spec.drafter.kind ? settle_drafter(self) : STATUS_OK);
    settle_optional_head(self);
    settle_tied_head(self);
    self->transposes_experts = are_experts_transposed(self);
    TENSORS_EACH (tensor, self->model) {
        result->first_modules[architecture_index(self->model, tensor)] = result->modules.count;
        VEC_RESERVE(&result->modules, matrix_count(tensor));
        result->modules.count += (size_t)matrix_count(tensor);
        TRY(claim_modules(modules_of(result, tensor), self, tensor));
        TRY(note_storage(tensor, modules_of(result, tensor)));
    }
    TRY(refuse_strays(self));
    self->model->weight_type =
        common_matrix_type(result, self->owner == result ? DTYPE_F32 : self->owner->model->weight_type);
    return STATUS_OK;
}

static opener start_opening(architecture *model, const scheme *quantization) {
    checkpoint *result = mem_alloc(1, sizeof *result);
    *result = (checkpoint){.model = model,
                           .quantization = *quantization,
                           .first_modules = mem_alloc(model->tensor_count, sizeof *result->first_modules)};
    return (opener){.result = result, .model = model, .owner = result};
}

static void close_files_from(checkpoint *self, size_t first) {
    while (self->files.count > first) {
        safetensors_close(self->files.items[--self->files.count]);
    }
}

static status finish_opening(checkpoint **out, opener *self, status error) {
    map_free(&self->unclaimed);
    arena_free(&self->pool);
    if (self->owner == self->result) {
        self->result->model_file_count = self->result->files.count;
    }
    if (error) {
        close_files_from(self->owner, self->owner->model_file_count);
        checkpoint_close(self->result);
    }
    *out = error ? NULL : self->result;
    return error;
}

static int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static status open_named_files(opener *self, file_names *names) {
    qsort(names->items, names->count, sizeof *names->items, compare_names);
    VEC_EACH (name, names) {
        safetensors *file = NULL;
        TRY(safetensors_open(&file, arena_format(&self->pool, "%s/%s", self->folder, *name)));
        TRY(add_file(self, file));
    }
    return claim_all(self);
}

static status open_files(opener *self, const char *folder) {
    file_names names = {0};
    self->folder = folder;
    status error =
        (self->owner == self->result ? weight_files_of_folder : weight_files_of_drafter)(&names, &self->pool, folder);
    error = error ? error : open_named_files(self, &names);
    VEC_FREE(&names);
    return error;
}

status checkpoint_open(checkpoint **out, architecture *model, const scheme *quantization, const char *folder) {
    opener self = start_opening(model, quantization);
    return finish_opening(out, &self, open_files(&self, folder));
}

static const char *folder_of(opener *self, const char *path) {
    return arena_format(&self->pool, "%.*s", (int)(strrchr(path, '/') - path), path);
}

static status adopt_files(opener *self, str paths, int descriptor) {
    self->folder = folder_of(self, paths.ptr);
    for (const char *path = paths.ptr; path < paths.ptr + paths.len; path += strlen(path) + 1) {
        safetensors *file = NULL;
        TRY(safetensors_adopt(&file, descriptor++, path));
        TRY(add_file(self, file));
    }
    return claim_all(self);
}

status checkpoint_adopt(checkpoint **out, architecture *model, const scheme *quantization, str paths,
                        int first_descriptor) {
    opener self = start_opening(model, quantization);
    return finish_opening(out, &self, adopt_files(&self, paths, first_descriptor));
}

static opener start_opening_drafter(checkpoint *target, architecture *drafter, const scheme *quantization) {
    opener self = start_opening(drafter, quantization);
    self.owner = target;
    self.first_file = target->files.count;
    return self;
}

static status share_files(opener *self) {
    self->first_file = 0;
    self->folder = folder_of(self, self->owner->files.items[0]->path);
    VEC_EACH (file, &self->owner->files) {
        TRY(list_tensors(self, *file));
    }
    return claim_all(self);
}

status checkpoint_open_drafter(checkpoint *self, architecture *drafter, const scheme *quantization,
                               const char *folder) {
    opener own = start_opening_drafter(self, drafter, quantization);
    return finish_opening(&self->drafter, &own, folder ? open_files(&own, folder) : share_files(&own));
}

status checkpoint_adopt_drafter(checkpoint *self, architecture *drafter, const scheme *quantization, str paths,
                                int first_descriptor) {
    opener own = start_opening_drafter(self, drafter, quantization);
    status error = paths.len ? adopt_files(&own, paths, first_descriptor) : share_files(&own);
    return finish_opening(&self->drafter, &own, error);
}

void checkpoint_close(checkpoint *self) {
    if (!self) {
        return;
    }
    checkpoint_close(self->drafter);
    close_files_from(self, 0);
    free(self->token_map);
    VEC_FREE(&self->files);
    VEC_FREE(&self->modules);
    free(self->first_modules);
    free(self->model);
    free(self);
}

const architecture *checkpoint_architecture(const checkpoint *self) {
    return self->model;
}

const checkpoint *checkpoint_drafter(const checkpoint *self) {
    return self->drafter;
}

const int32_t *checkpoint_token_map(const checkpoint *self) {
    return self->token_map;
}

const scheme *checkpoint_scheme(const checkpoint *self) {
    return &self->quantization;
}

const stored_module *checkpoint_module(const checkpoint *self, int32_t tensor, int32_t expert) {
    return modules_of(self, &self->model->tensors[tensor]) + expert;
}

const safetensors *const *checkpoint_files(const checkpoint *self, size_t *count) {
    *count = self->files.count;
    return (const safetensors *const *)self->files.items;
}

size_t checkpoint_model_file_count(const checkpoint *self) {
    return self->model_file_count;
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

static void hash_checkpoint(crypto_generichash_state *hash, const checkpoint *self) {
    hash_bytes(hash, &self->model->spec, sizeof self->model->spec);
    hash_bytes(hash, &self->quantization, sizeof self->quantization);
    VEC_EACH (module, &self->modules) {
        const safetensor *parts[] = {module->weight, module->bias,   module->scales,
                                     module->zeros,  module->factor, module->groups};
        for (size_t i = 0; i < COUNT_OF(parts) && module->expert == 0; i++) {
            hash_tensor(hash, parts[i]);
        }
    }
}

void checkpoint_fingerprint(const checkpoint *self, uint8_t out[CHECKPOINT_FINGERPRINT_BYTES]) {
    crypto_generichash_state hash;
    crypto_generichash_init(&hash, NULL, 0, CHECKPOINT_FINGERPRINT_BYTES);
    for (const checkpoint *part = self; part; part = part->drafter) {
        hash_checkpoint(&hash, part);
    }
    crypto_generichash_final(&hash, out, CHECKPOINT_FINGERPRINT_BYTES);
}
