/* The `mxfp4` method of gpt-oss, which quantizes only the experts. NAME_blocks is [experts, outputs, blocks, 16 bytes]
 * for blocks of 32 inputs, and NAME_scales has an exponent for each block. Neither is transposed, though the same
 * family's unquantized experts are. */
#include "lib/checkpoint/schemes/table.h"

static status read(scheme_reader *self, const json *settings) {
    TRY(scheme_add(self, MODULES_OF_EXPERTS, STR(""), scheme_fixed_coding(FORMAT_MXFP4)));
    return scheme_add_named(self, json_get(settings, "modules_to_not_convert"), (coding){0});
}

static status claim(stored_module *out, const module_claim *module, bool is_packed) {
    if (!is_packed) {
        return STATUS_OK;
    }
    out->format = FORMAT_MXFP4;
    TRY(claim_e2m1_scales(out, module, "scales"));
    TRY(safetensor_expect_type(out->weight, "U8"));
    int64_t shape[] = {module->experts, module->rows, module->columns / out->block_columns, out->block_columns / 2};
    int32_t skipped = module->experts ? 0 : 1;
    return safetensor_expect_sizes(out->weight, shape + skipped, (int32_t)COUNT_OF(shape) - skipped);
}

const scheme_type mxfp4_scheme = {.method = "mxfp4", .codes = "blocks", .read = read, .claim = claim};
