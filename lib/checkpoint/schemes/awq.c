/* AWQ, in AutoAWQ's `gemm` layout. Everything is transposed: `qweight` is [inputs, outputs / 8], `qzeros` is
 * [groups, outputs / 8], and `scales` is [groups, outputs]. A word holds the nibbles of 8 neighbouring outputs. */
#include "lib/base/json_fields.h"
#include "lib/checkpoint/schemes/table.h"

enum { BITS = 4, PER_WORD = 8, USUAL_GROUP = 128 };

/* AutoAWQ's own file has other names for two of the keys. */
static const char *key_of(const json *settings, const char *usual, const char *early) {
    return json_get(settings, usual) ? usual : early;
}

static status check_layout(const json *settings) {
    static const char *const keys[] = {"version", "format"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json *layout = json_get(settings, keys[i]);
        if (layout && !scheme_is_word(layout, "gemm")) {
            return field_refuse(STATUS_UNSUPPORTED, keys[i], layout, "only AWQ's gemm layout is supported");
        }
    }
    const json *backend = json_get(settings, "backend");
    if (scheme_is_word(backend, "llm-awq")) {
        return field_refuse(STATUS_UNSUPPORTED, "backend", backend, "only AutoAWQ's gemm layout is supported");
    }
    return STATUS_OK;
}

static status read(scheme_reader *self, const json *settings) {
    const char *bits_key = key_of(settings, "bits", "w_bit");
    const json *bits = json_get(settings, bits_key);
    if (bits && !(json_is_number(bits) && json_number(bits) == BITS)) {
        return field_refuse(STATUS_UNSUPPORTED, bits_key, bits, "only 4 bits are supported for AWQ");
    }
    TRY(check_layout(settings));
    coding how = {.format = FORMAT_INT4, .block_rows = 1, .block_columns = USUAL_GROUP, .has_zeros = true};
    TRY(scheme_read_group_size(&how.block_columns, settings, key_of(settings, "group_size", "q_group_size")));
    TRY(field_bool(&how.has_zeros, settings, "zero_point"));
    TRY(scheme_add(self, MODULES_OF_LAYERS, STR(""), how));
    return scheme_add_named(self, json_get(settings, "modules_to_not_convert"), (coding){0});
}

static status claim(stored_module *out, const module_claim *module, bool is_packed) {
    if (!is_packed) {
        return STATUS_OK;
    }
    out->format = FORMAT_INT4;
    out->transposed = out->packs_rows = true;
    TRY(claim_expect_multiple(out, module->rows, "outputs", PER_WORD));
    TRY(claim_expect_multiple(out, module->columns, "inputs", PER_WORD));
    TRY(claim_expect(module, out->weight, "I32", module->columns, module->rows / PER_WORD));
    bool has_zeros = false;
    TRY(claim_integer_scales(out, &has_zeros, module, "scales"));
    if (!has_zeros && !claim_peek(module, "qzeros")) {
        return STATUS_OK;
    }
    TRY(claim_take(&out->zeros, module, "qzeros", ", which zero_point calls for"));
    return claim_expect(module, out->zeros, "I32", module_block_count(module->columns, out->block_columns),
                        module->rows / PER_WORD);
}

const scheme_type awq_scheme = {"awq", "quant_config.json", "qweight", read, claim};
