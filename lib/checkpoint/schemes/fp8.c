/* The `fp8` method of transformers, vLLM and DeepSeek: e4m3 weights with a scale for the tensor, for each row, or for
 * each block of `weight_block_size`. Its activation_scheme, static or dynamic, always quantizes the inputs. With
 * `scale_fmt: ue8m0` the scales are powers of two, which their tensor's type tells how to read. GPTQModel writes
 * the same method and names, but its scales divide, which only `weight_scale_semantics: inverse` shows. */
#include "lib/base/json_fields.h"
#include "lib/checkpoint/schemes/table.h"

static status read(scheme_reader *self, const json *settings) {
    const json *blocks = json_get(settings, "weight_block_size"), *format = json_get(settings, "fmt");
    const json *scale_format = json_get(settings, "scale_fmt"), *meaning = json_get(settings, "weight_scale_semantics");
    if (format && !scheme_is_word(format, "e4m3") && !scheme_is_word(format, "float8_e4m3fn")) {
        return field_refuse(STATUS_UNSUPPORTED, "fmt", format, "only e4m3 is supported");
    }
    if (scale_format && !scheme_is_word(scale_format, "ue8m0") && !scheme_is_word(scale_format, "float")) {
        return field_refuse(STATUS_UNSUPPORTED, "scale_fmt", scale_format, "only float and ue8m0 are supported");
    }
    self->out->scales_divide = scheme_is_word(meaning, "inverse");
    if (meaning && !self->out->scales_divide) {
        return field_refuse(STATUS_UNSUPPORTED, "weight_scale_semantics", meaning, "only inverse is supported");
    }
    coding how = scheme_fixed_coding(FORMAT_FP8_ROWS);
    TRY(blocks ? scheme_read_fp8_blocks(&how, blocks, "weight_block_size") : STATUS_OK);
    self->out->quantizes_activations = true;
    TRY(scheme_add(self, MODULES_OF_LAYERS, STR(""), how));
    TRY(scheme_add_named(self, json_get(settings, "modules_to_not_convert"), (coding){0}));
    return scheme_add_named(self, json_get(settings, "ignored_layers"), (coding){0});
}

static status claim(stored_module *out, const module_claim *module, bool is_packed) {
    (void)is_packed;
    return safetensor_is(out->weight, "F8_E4M3") ? claim_fp8(out, module) : STATUS_OK;
}

const scheme_type fp8_scheme = {.method = "fp8", .read = read, .claim = claim};
