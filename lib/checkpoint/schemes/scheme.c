#include "lib/checkpoint/schemes/scheme.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "lib/base/json_fields.h"
#include "lib/checkpoint/schemes/table.h"

static const scheme_type *const types[] = {
    &awq_scheme, &compressed_tensors_scheme, &fp8_scheme, &gptq_scheme, &modelopt_scheme, &mxfp4_scheme,
};

static const char *const calibration_suffixes[] = {
    "input_scale",   "input_global_scale", "input_zero_point", "activation_scale", ".output_scale",
    ".q_scale",      ".k_scale",           ".v_scale",         ".kv_scale",        ".prob_scale",
    ".q_zero_point", ".k_zero_point",      ".v_zero_point",
};

bool scheme_is_word(const json *value, const char *word) {
    return json_is(value, JSON_STRING) && strcasecmp(value->text.ptr, word) == 0;
}

coding scheme_fixed_coding(weight_format format) {
    int32_t columns = format_info_of(format)->block_columns;
    return (coding){.format = format, .block_rows = 1, .block_columns = columns == FORMAT_WHOLE_ROW ? 0 : columns};
}

status scheme_read_group_size(int32_t *size, const json *settings, const char *key) {
    const json *stated = json_get(settings, key);
    TRY(field_integer(size, settings, key, -1, SCHEME_MAX_BLOCK));
    if (stated && *size == 0) {
        return field_refuse(STATUS_INVALID, key, stated, "must be positive, or -1 for whole rows");
    }
    *size = MAX_OF(*size, 0);
    return STATUS_OK;
}

static bool is_block_size(const json *size) {
    return json_is(size, JSON_INTEGER) && size->integer > 0 && size->integer <= SCHEME_MAX_BLOCK;
}

status scheme_read_fp8_blocks(coding *out, const json *sizes, const char *key) {
    if (!json_is(sizes, JSON_ARRAY) || sizes->count != 2 || !is_block_size(sizes->items) ||
        !is_block_size(sizes->items + 1)) {
        return field_refuse(STATUS_INVALID, key, sizes ? sizes : &(json){JSON_NULL},
                            "must be a block's rows and columns, such as [128, 128]");
    }
    *out = (coding){.format = FORMAT_FP8_BLOCKS,
                    .block_rows = (int32_t)sizes->items[0].integer,
                    .block_columns = (int32_t)sizes->items[1].integer};
    return STATUS_OK;
}

status scheme_add(scheme_reader *self, module_choice choice, str pattern, coding how) {
    scheme *out = self->out;
    VEC_PUSH(self->rules, (module_rule){choice, pattern, how});
    bool is_new = format_is_quantized(how.format);
    for (int32_t i = 0; i < out->coding_count; i++) {
        is_new &= memcmp(&out->codings[i], &how, sizeof how) != 0;
    }
    if (is_new && out->coding_count == SCHEME_MAX_CODINGS) {
        return status_fail(STATUS_LIMIT, "there are more than %d ways of quantizing weights", SCHEME_MAX_CODINGS);
    }
    if (is_new) {
        out->codings[out->coding_count++] = how;
    }
    return STATUS_OK;
}

status scheme_add_named(scheme_reader *self, const json *names, coding how) {
    if (!json_is(names, JSON_ARRAY)) {
        return STATUS_OK;
    }
    JSON_EACH (name, names) {
        if (name->type == JSON_STRING && str_starts_with(name->text, STR("re:"))) {
            TRY(scheme_add(self, MODULES_MATCHING, str_slice(name->text, strlen("re:"), name->text.len), how));
        } else if (name->type == JSON_STRING) {
            TRY(scheme_add(self, MODULES_NAMED, name->text, how));
        }
    }
    return STATUS_OK;
}

static status refuse_method(const json *method) {
    strbuf names = {0};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        strbuf_printf(&names, "%s%s", i ? ", " : "", types[i]->method);
    }
    status error = field_refuse(STATUS_UNSUPPORTED, "the checkpoint's quantization", method,
                                "the supported methods are %s", names.ptr);
    strbuf_free(&names);
    return error;
}

/* Weights that were rotated before they were rounded need their inputs rotated too, but their tensors look like any
 * others. These are the keys of compressed-tensors, GPTQModel and auto-round, which each write several methods. */
static status refuse_transforms(const json *settings) {
    static const char *const keys[] = {"transform_config", "rotation", "rotation_config", "spinquant_config"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json *transform = json_get(settings, keys[i]);
        if (transform && (transform->type != JSON_OBJECT || transform->count > 0)) {
            return field_refuse(STATUS_UNSUPPORTED, keys[i], transform,
                                "transforms are not supported; use a checkpoint that was quantized without one");
        }
    }
    return STATUS_OK;
}

/* `usual` is the scheme to assume if the settings name none, and may be NULL. */
static status read_settings(scheme_reader *self, const json *settings, const scheme_type *usual, const char *key) {
    const json *method = json_get(settings, "quant_method");
    /* Some versions of ModelOpt leave the method out, and checkpoints made for SGLang add to it, as in modelopt_fp4. */
    if (method ? json_is(method, JSON_STRING) && str_starts_with(method->text, STR("modelopt_"))
               : json_get(settings, "quant_algo") != NULL) {
        method = NULL;
        usual = &modelopt_scheme;
    }
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        if (method ? scheme_is_word(method, types[i]->method) : usual && types[i] == usual) {
            self->out->method = (int32_t)i + 1;
            status error = refuse_transforms(settings);
            error = error ? error : types[i]->read(self, settings);
            return key ? status_context(error, "%s", key) : error;
        }
    }
    return refuse_method(method ? method : settings);
}

static status read_own_file(scheme_reader *self, const char *folder) {
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        if (!types[i]->own_file) {
            continue;
        }
        const char *path = arena_format(self->pool, "%s/%s", folder, types[i]->own_file);
        const json *settings = NULL;
        status error = json_parse_file(&settings, self->pool, path);
        if (error && error->code == STATUS_NOT_FOUND) {
            status_free(error);
            continue;
        }
        TRY(error);
        if (settings->type != JSON_OBJECT) {
            return field_refuse(STATUS_INVALID, path, settings, "must be an object");
        }
        self->out->own_file = (int32_t)i + 1;
        return status_context(read_settings(self, settings, types[i], NULL), "%s", path);
    }
    return STATUS_OK;
}

status scheme_read(scheme *out, module_rules *rules, arena *pool, const char *folder, const json *root) {
    static const char *const keys[] = {"quantization_config", "compression_config", "quantization"};
    *out = (scheme){0};
    scheme_reader self = {out, rules, pool};
    const json *settings = NULL;
    const char *key = NULL;
    for (size_t i = 0; i < COUNT_OF(keys) && !settings; i++) {
        key = keys[i];
        settings = json_get(root, key);
    }
    if (!settings) {
        /* transformers looks here too, for a checkpoint of which only the text model was quantized. */
        key = "text_config.quantization_config";
        settings = json_get(json_get(root, "text_config"), keys[0]);
    }
    if (!settings) {
        return read_own_file(&self, folder);
    }
    return status_context(read_settings(&self, settings, NULL, key), "%s/config.json", folder);
}

const char *scheme_own_file(const scheme *self) {
    return self->own_file ? types[self->own_file - 1]->own_file : NULL;
}

const char *scheme_file_at(int32_t index) {
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        if (types[i]->own_file && index-- == 0) {
            return types[i]->own_file;
        }
    }
    return NULL;
}

bool scheme_is_calibration(str tensor_name) {
    for (size_t i = 0; i < COUNT_OF(calibration_suffixes); i++) {
        if (str_ends_with(tensor_name, str_of(calibration_suffixes[i]))) {
            return true;
        }
    }
    return false;
}

static const scheme_type *type_of(const scheme *self) {
    static const scheme_type none = {0};
    return self->method ? types[self->method - 1] : &none;
}

bool scheme_has_module(const module_claim *claim) {
    const char *codes = type_of(claim->scheme)->codes;
    return claim_peek(claim, "weight") || (codes && claim_peek(claim, codes));
}

/* Names what else the weight might have been, or else the codes that are there although no scheme is declared. */
static status refuse_missing(const module_claim *claim, const char *hint) {
    const scheme_type *type = type_of(claim->scheme);
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        const safetensor *codes = types[i]->codes && claim->columns ? claim_peek(claim, types[i]->codes) : NULL;
        if (codes) {
            return status_fail(STATUS_INVALID, "%s: %s holds packed codes, but config.json has %s quantization_config",
                               codes->file->path, codes->name.ptr, type->method ? "another method's" : "no");
        }
    }
    char ending[2 * SCHEME_QUOTED_BYTES];
    bool may_be_packed = type->codes && claim->columns;
    snprintf(ending, sizeof ending, " (or %s)%s", may_be_packed ? type->codes : "", hint);
    return claim_missing(claim, "weight", may_be_packed ? ending : hint);
}

/* ModelOpt's early releases have their settings only in its own file, which is easily left out of a copy. */
static status refuse_undeclared_codes(const safetensor *weight) {
    if (!safetensor_is(weight, "F8_E4M3") && !safetensor_is(weight, "U8") && !safetensor_is(weight, "I8")) {
        return STATUS_OK;
    }
    return status_fail(STATUS_INVALID,
                       "%s: %s is stored as %s, but config.json has no quantization_config, and there is no %s; "
                       "copy the checkpoint with all of its files",
                       weight->file->path, weight->name.ptr, weight->type_name.ptr, modelopt_scheme.own_file);
}

status scheme_claim(stored_module *out, const module_claim *claim, const char *hint) {
    const scheme_type *type = type_of(claim->scheme);
    bool may_be_quantized = type->claim && claim->columns, may_be_packed = may_be_quantized && type->codes;
    out->weight = may_be_packed ? claim_find(claim, type->codes) : NULL;
    bool is_packed = out->weight != NULL;
    out->weight = is_packed ? out->weight : claim_find(claim, "weight");
    if (!out->weight) {
        return refuse_missing(claim, hint);
    }
    TRY(may_be_quantized ? type->claim(out, claim, is_packed) : STATUS_OK);
    if (format_is_quantized(out->format)) {
        return STATUS_OK;
    }
    TRY(!type->method && claim->columns ? refuse_undeclared_codes(out->weight) : STATUS_OK);
    TRY(safetensor_expect_wide(out->weight));
    out->format = format_of_type(out->weight->type);
    return claim_expect_unpacked(out, claim);
}
