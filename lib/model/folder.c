#include "lib/model/folder.h"

#include <string.h>

#include "lib/base/json_fields.h"
#include "lib/checkpoint/sentence_model.h"
#include "lib/checkpoint/weight_files.h"
#include "lib/model/blocks/layer_end.h"
#include "lib/model/blocks/vocabulary.h"
#include "lib/model/drafter_tensors.h"
#include "lib/model/forecast.h"

enum { MAX_OVERRIDE_VALUES = 1024, MAX_ORIGIN_BYTES = 128 };

static void declare_block(tensor_spec *slots, const model_spec *spec, int32_t index) {
    if (index < BLOCK_INDEX_LAYERS) {
        (index == BLOCK_INDEX_EMBEDDING ? embedding_declare : head_declare)(slots, spec);
        return;
    }
    const block_spec *block = spec_block(spec, index);
    bool is_mixer = index == spec_block_index(spec_layer_of(index));
    tensor_extent hidden = block_hidden_extent(spec);
    slots[SLOT_NORM_BEFORE] =
        block_declare_norm(is_mixer ? "mixer.norm_before" : "feed_forward.norm_before", block->before, hidden);
    slots[SLOT_NORM_AFTER] =
        block_declare_norm(is_mixer ? "mixer.norm_after" : "feed_forward.norm_after", block->after, hidden);
    block_type_of(block)->declare(slots, spec, block);
    if (!is_mixer && spec->layers[spec_layer_of(index)].scaled) {
        layer_end_declare(slots, spec, block);
    }
}

architecture *model_declare(const model_spec *spec) {
    architecture *model = mem_alloc(1, sizeof *model);
    memcpy(&model->spec, spec, sizeof *spec);
    model->family = family_named(str_of(spec->model_type));
    model->weight_type = DTYPE_F32;
    model->lacks_head = spec->head.optional;
    model->shares_matrix = spec->head.tied || model->lacks_head;
    for (int32_t index = 0; index < spec_block_count(spec); index++) {
        tensor_spec slots[BLOCK_MAX_SLOTS] = {0};
        declare_block(slots, spec, index);
        if (spec->drafter.kind) {
            drafter_declare(slots, spec, index);
        }
        architecture_add(&model, index, slots, BLOCK_MAX_SLOTS);
    }
    return model;
}

static const json *type_name(const json *object) {
    const json *name = json_get(object, "dtype");
    return name ? name : json_get(object, "torch_dtype");
}

/* Qwen3-VL names its type only in text_config. gpt-oss and MiniMax-M2 name none, but a checkpoint that was quantized
 * to save memory does not keep the rest in float32. */
static dtype declared_type(const json *root, bool is_quantized) {
    const json *name = type_name(root) ? type_name(root) : type_name(json_get(root, "text_config"));
    if (!name && is_quantized) {
        return DTYPE_BF16;
    }
    return json_is_text(name, "bfloat16") ? DTYPE_BF16 : json_is_text(name, "float16") ? DTYPE_F16 : DTYPE_F32;
}

static status parse_override(const json **out, arena *pool, const char *text) {
    if (!text || !*text) {
        return STATUS_OK;
    }
    TRY(status_context(json_parse(out, pool, str_of(text), MAX_OVERRIDE_VALUES), "the rope_scaling override"));
    if (!json_is(*out, JSON_OBJECT)) {
        return field_refuse(STATUS_INVALID, "the rope_scaling override", *out, "must be an object");
    }
    return STATUS_OK;
}

/* A model's settings while they are being read. */
typedef struct {
    arena pool;
    const json *root; /* of a drafter's config.json */
    scheme quantization;
    module_rules rules;
} description;

/* A model that has a head can generate even if its embeddings are not supported, and only its weight files may show
 * whether it has one. So unless config.json rules a head out, the refusal is left to whoever has opened those. */
static status read_pooling(model_spec *spec, arena *pool, const char *folder, const json *root) {
    sentence_model files;
    status error = sentence_model_read(&files, pool, folder);
    spec->head.pooling = (uint8_t)files.pooling;
    if (family_is_bare(family_named(str_of(spec->model_type)), root)) {
        return status_context(error, "%s", folder);
    }
    status_free(error);
    return STATUS_OK;
}

static status describe(architecture **out, description *self, const char *folder, const char *rope_scaling) {
    const char *path = arena_format(&self->pool, "%s/config.json", folder);
    const json *root = NULL, *override = NULL;
    TRY(json_parse_file(&root, &self->pool, path));
    TRY(parse_override(&override, &self->pool, rope_scaling));
    model_spec *spec = arena_alloc(&self->pool, 1, sizeof *spec);
    spec->head.optional = sentence_model_is_in(folder);
    TRY(status_context(family_read(spec, root, override), "%s", path));
    TRY(spec->head.optional ? read_pooling(spec, &self->pool, folder, root) : STATUS_OK);
    TRY(scheme_read(&self->quantization, &self->rules, &self->pool, folder, root));
    architecture *model = *out = model_declare(spec);
    model->weight_type = declared_type(root, self->quantization.method != 0);
    model->quantizes_activations = self->quantization.quantizes_activations;
    return STATUS_OK;
}

static void description_free(description *self) {
    VEC_FREE(&self->rules);
    arena_free(&self->pool);
}

status model_folder_describe(architecture **out, const char *folder, const char *rope_scaling) {
    description settings = {0};
    status error = describe(out, &settings, folder, rope_scaling);
    if (!error) {
        forecast_storage(*out, &settings.rules);
    }
    description_free(&settings);
    return error;
}

/* The configuration gives the best reason to refuse a model. But a folder in another format often has none, and then
 * its weight files say more. */
static status explain_missing_config(status missing, const char *folder) {
    arena pool = {0};
    file_names names = {0};
    status files_error = weight_files_of_folder(&names, &pool, folder);
    VEC_FREE(&names);
    arena_free(&pool);
    if (files_error) {
        status_free(missing);
    }
    return files_error ? files_error : missing;
}

status model_folder_open(checkpoint **out, const char *folder, const char *rope_scaling) {
    architecture *model = NULL;
    description settings = {0};
    status error = describe(&model, &settings, folder, rope_scaling);
    description_free(&settings);
    if (error) {
        return error->code == STATUS_NOT_FOUND ? explain_missing_config(error, folder) : error;
    }
    return checkpoint_open(out, model, &settings.quantization, folder);
}

static status read_drafter(model_spec *spec, description *self, const model_spec *target, const char *folder) {
    const char *path = arena_format(&self->pool, "%s/config.json", folder);
    TRY(json_parse_file(&self->root, &self->pool, path));
    TRY(status_context(drafter_read(spec, self->root, target), "%s", path));
    return scheme_read(&self->quantization, &self->rules, &self->pool, folder, self->root);
}

static status describe_drafter(architecture **out, description *self, const architecture *target, const char *folder) {
    model_spec *spec = arena_alloc(&self->pool, 1, sizeof *spec);
    TRY(folder ? read_drafter(spec, self, &target->spec, folder) : drafter_read_mtp(spec, &target->spec));
    architecture *model = *out = model_declare(spec);
    drafter_kind kind = spec->drafter.kind;
    model->weight_type = folder ? declared_type(self->root, self->quantization.method != 0) : target->weight_type;
    model->quantizes_activations = folder ? self->quantization.quantizes_activations : target->quantizes_activations;
    /* This is how they are usually published. The weight files decide. */
    model->borrows_embedding = kind != DRAFTER_MODEL && spec->hidden_size == target->spec.hidden_size;
    model->borrows_head = kind == DRAFTER_MTP || (kind == DRAFTER_DFLASH && !spec->drafter.maps_tokens);
    return STATUS_OK;
}

/* The likeliest reason why a drafter does not fit is that it is another model's. */
static status name_origin(status misfit, const description *self) {
    const json *origin = drafter_trained_for(self->root);
    if (!misfit || misfit->code != STATUS_INVALID || !origin) {
        return misfit;
    }
    status error = status_fail(STATUS_INVALID, "%s. It was trained for %.*s", misfit->message,
                               STR_ARG(str_excerpt(origin->text, MAX_ORIGIN_BYTES)));
    status_free(misfit);
    return error;
}

/* An MTP layer is quantized by the settings of the model whose files hold it. */
static status read_target_scheme(description *self, const char *folder) {
    const json *root = NULL;
    TRY(json_parse_file(&root, &self->pool, arena_format(&self->pool, "%s/config.json", folder)));
    return scheme_read(&self->quantization, &self->rules, &self->pool, folder, root);
}

status model_folder_describe_drafter(architecture **out, const architecture *target, const char *target_folder,
                                     const char *folder) {
    description settings = {0};
    *out = NULL;
    status error = name_origin(describe_drafter(out, &settings, target, folder), &settings);
    error = error || folder ? error : read_target_scheme(&settings, target_folder);
    if (error) {
        free(*out);
        *out = NULL;
    } else {
        forecast_storage(*out, &settings.rules);
    }
    description_free(&settings);
    return error;
}

status model_folder_add_drafter(checkpoint *target, const char *folder, bool is_optional) {
    if (checkpoint_architecture(target)->lacks_head) {
        return status_fail(STATUS_NOT_FOUND, "the model gives only embeddings, so there is nothing to draft");
    }
    architecture *drafter = NULL;
    description settings = {.quantization = *checkpoint_scheme(target)};
    status error = describe_drafter(&drafter, &settings, checkpoint_architecture(target), folder);
    if (!error) {
        drafter->spec.drafter.is_optional = is_optional;
        error = checkpoint_open_drafter(target, drafter, &settings.quantization, folder);
    }
    error = name_origin(error, &settings);
    description_free(&settings);
    return error;
}

/* The model's part, and then its drafter's if it has one. A part has the architecture's bytes before `family`, whose
 * address means nothing in another process; the scheme's; each of its own files' paths with its NUL; and one more NUL.
 */
static void export_part(strbuf *out, const checkpoint *part, const safetensors *const *files, size_t count) {
    strbuf_add(out, (str){(const char *)checkpoint_architecture(part), offsetof(architecture, family)});
    strbuf_add(out, (str){(const char *)checkpoint_scheme(part), sizeof(scheme)});
    for (size_t i = 0; i < count; i++) {
        strbuf_add(out, (str){files[i]->path, strlen(files[i]->path) + 1});
    }
    strbuf_add_char(out, '\0');
}

void model_folder_export(const checkpoint *source, strbuf *out) {
    size_t count, own = checkpoint_model_file_count(source);
    const safetensors *const *files = checkpoint_files(source, &count);
    export_part(out, source, files, own);
    if (checkpoint_drafter(source)) {
        export_part(out, checkpoint_drafter(source), files + own, count - own);
    }
}

/* `*exported` moves past the part. */
static architecture *import_part(str *exported, scheme *quantization, str *paths) {
    size_t bytes = offsetof(architecture, family);
    architecture *sent = memcpy(mem_alloc(1, sizeof *sent), exported->ptr, bytes);
    architecture *model = memcpy(model_declare(&sent->spec), sent, bytes);
    free(sent);
    memcpy(quantization, exported->ptr + bytes, sizeof *quantization);
    *paths = (str){exported->ptr + bytes + sizeof *quantization, 0};
    while (paths->ptr[paths->len]) {
        paths->len += strlen(paths->ptr + paths->len) + 1;
    }
    *exported = str_slice(*exported, bytes + sizeof *quantization + paths->len + 1, exported->len);
    return model;
}

status model_folder_import(checkpoint **out, str exported, int first_descriptor) {
    scheme quantization;
    str paths;
    architecture *model = import_part(&exported, &quantization, &paths);
    TRY(checkpoint_adopt(out, model, &quantization, paths, first_descriptor));
    if (exported.len == 0) {
        return STATUS_OK;
    }
    architecture *drafter = import_part(&exported, &quantization, &paths);
    first_descriptor += (int)checkpoint_model_file_count(*out);
    status error = checkpoint_adopt_drafter(*out, drafter, &quantization, paths, first_descriptor);
    if (error) {
        checkpoint_close(*out);
        *out = NULL;
    }
    return error;
}
