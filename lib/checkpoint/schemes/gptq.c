/* GPTQ, as AutoGPTQ and GPTQModel save it. Everything is transposed. With n codes in a word, `qweight` is
 * [inputs / n, outputs], `qzeros` is [groups, outputs / n], and `scales` is [groups, outputs]. `g_idx` gives each
 * input's group, which `desc_act` scatters. The first version of the layout stores each zero point less one. */
#include <string.h>

#include "lib/base/json_fields.h"
#include "lib/checkpoint/schemes/table.h"

enum { WORD_BITS = 32, WORD_NIBBLES = 8, USUAL_GROUP = 128 };

/* Changes what `how` has from the members that are there. Symmetric weights have their zero point in the middle,
 * whatever `qzeros` holds: some published checkpoints store it in one version's way under the other's label. */
static status read_coding(coding *how, const json *settings) {
    const json *bits = json_get(settings, "bits");
    if (bits && !(json_is_number(bits) && (json_number(bits) == 4 || json_number(bits) == 8))) {
        return field_refuse(STATUS_UNSUPPORTED, "bits", bits, "only 4 and 8 bits are supported for GPTQ");
    }
    how->format = !bits ? how->format : json_number(bits) == 4 ? FORMAT_INT4 : FORMAT_INT8;
    bool is_symmetric = !how->has_zeros;
    TRY(field_bool(&is_symmetric, settings, "sym"));
    how->has_zeros = !is_symmetric;
    TRY(field_bool(&how->is_scattered, settings, "desc_act"));
    return scheme_read_group_size(&how->block_columns, settings, "group_size");
}

/* GPTQModel subtracted from whole words up to its release 7.3. It signs as "gptqmodel:VERSION" in `meta.quantizer`,
 * which is a list of such signatures, or in early releases just the one. */
static bool writer_borrows(const json *settings) {
    const json *writers = json_get(json_get(settings, "meta"), "quantizer");
    bool is_list = json_is(writers, JSON_ARRAY), borrows = false;
    for (size_t i = 0; i < (is_list ? writers->count : 1); i++) {
        const json *writer = is_list ? &writers->items[i] : writers;
        borrows |= json_is(writer, JSON_STRING) && str_starts_with(writer->text, STR("gptqmodel:")) &&
                   strverscmp(writer->text.ptr, "gptqmodel:7.4") < 0;
    }
    return borrows;
}

static status read_layout(scheme *out, const json *settings) {
    const char *key = json_get(settings, "checkpoint_format") ? "checkpoint_format" : "format";
    const json *layout = json_get(settings, key), *word = json_get(settings, "pack_dtype");
    bool is_marlin = false;
    TRY(field_bool(&is_marlin, settings, "is_marlin_format"));
    if (is_marlin) {
        return status_fail(STATUS_UNSUPPORTED, "is_marlin_format is true, but only gptq and gptq_v2 are supported");
    }
    if (layout && !scheme_is_word(layout, "gptq") && !scheme_is_word(layout, "gptq_v2")) {
        return field_refuse(STATUS_UNSUPPORTED, key, layout, "only gptq and gptq_v2 are supported");
    }
    if (word && !scheme_is_word(word, "int32")) {
        return field_refuse(STATUS_UNSUPPORTED, "pack_dtype", word, "only int32 is supported");
    }
    out->zero_storage = scheme_is_word(layout, "gptq_v2") ? ZEROS_AS_THEY_ARE
                        : writer_borrows(settings)        ? ZEROS_LESS_ONE_BORROWING
                                                          : ZEROS_LESS_ONE;
    return STATUS_OK;
}

/* Each key is a regular expression, after "-:" for modules that are left out, and perhaps after "+:" for those with
 * settings of their own. The first that matches holds, so they are added backwards. */
static status read_overrides(scheme_reader *self, const json *overrides, coding usual) {
    for (size_t i = json_is(overrides, JSON_OBJECT) ? overrides->count : 0; i-- > 0;) {
        str pattern = overrides->items[i].key;
        bool leaves_out = str_starts_with(pattern, STR("-:"));
        coding how = leaves_out ? (coding){0} : usual;
        TRY(leaves_out ? STATUS_OK
                       : status_context(read_coding(&how, &overrides->items[i]), "dynamic: %.*s",
                                        STR_ARG(str_excerpt(pattern, SCHEME_QUOTED_BYTES))));
        size_t start = leaves_out || str_starts_with(pattern, STR("+:")) ? strlen("+:") : 0;
        TRY(scheme_add(self, MODULES_MATCHING, str_slice(pattern, start, pattern.len), how));
    }
    return STATUS_OK;
}

static status read(scheme_reader *self, const json *settings) {
    coding how = {.format = FORMAT_INT4, .block_rows = 1, .block_columns = USUAL_GROUP, .has_zeros = true};
    bool has_head = false;
    TRY(read_coding(&how, settings));
    TRY(read_layout(self->out, settings));
    TRY(field_bool(&has_head, settings, "lm_head"));
    TRY(scheme_add(self, MODULES_OF_LAYERS, STR(""), how));
    TRY(has_head ? scheme_add(self, MODULES_NAMED, STR("lm_head"), how) : STATUS_OK);
    TRY(scheme_add_named(self, json_get(settings, "modules_to_not_convert"), (coding){0}));
    return read_overrides(self, json_get(settings, "dynamic"), how);
}

/* The stored zeros can be ignored only if no module may be asymmetric. */
static bool any_has_zeros(const scheme *settings) {
    bool any = false;
    for (int32_t i = 0; i < settings->coding_count; i++) {
        any |= settings->codings[i].has_zeros;
    }
    return any;
}

/* AutoGPTQ gives every module a bias, which is all zeros where the model has none. */
static status drop_empty_bias(const module_claim *module) {
    const safetensor *bias = module->has_bias || module->experts ? NULL : claim_find(module, "bias");
    if (!bias) {
        return STATUS_OK;
    }
    TRY(safetensor_expect(bias, module->rows, 0));
    float *values = mem_alloc((size_t)module->rows, sizeof *values);
    status error = safetensor_read(bias, values, DTYPE_F32, 1, (safetensor_slice){0, module->rows, 0, 1});
    for (int32_t row = 0; row < module->rows && !error; row++) {
        if (values[row] != 0) {
            error =
                status_fail(STATUS_UNSUPPORTED, "%s: %s is not all zeros, but config.json gives that module no bias",
                            bias->file->path, bias->name.ptr);
        }
    }
    free(values);
    return error;
}

static status claim(stored_module *out, const module_claim *module, bool is_packed) {
    if (!is_packed) {
        return STATUS_OK;
    }
    out->format = claim_packed_format(module, out->weight, true);
    out->transposed = true;
    out->zero_storage = module->scheme->zero_storage;
    int32_t per_word = WORD_BITS / format_info_of(out->format)->bits;
    TRY(claim_expect_multiple(out, module->columns, "inputs", WORD_NIBBLES));
    TRY(claim_expect(module, out->weight, "I32", module->columns / per_word, module->rows));
    TRY(claim_integer_scales(out, &(bool){false}, module, "scales"));
    TRY(claim_groups(out, module, "g_idx"));
    TRY(drop_empty_bias(module));
    bool has_zeros = any_has_zeros(module->scheme);
    if (!has_zeros && !claim_peek(module, "qzeros")) {
        return STATUS_OK;
    }
    const safetensor *zeros = NULL;
    TRY(claim_take(&zeros, module, "qzeros", ", which an asymmetric matrix needs"));
    out->zeros = has_zeros ? zeros : NULL;
    return claim_expect(module, zeros, "I32", module_block_count(module->columns, out->block_columns),
                        DIVIDE_UP(module->rows, per_word));
}

const scheme_type gptq_scheme = {"gptq", "quantize_config.json", "qweight", read, claim};
