/* The `fp8` method of transformers and vLLM. Its activation_scheme, static or dynamic, always quantizes the inputs. */
#include "lib/base/json_fields.h"
#include "lib/checkpoint/schemes/row_scales.h"
#include "lib/checkpoint/schemes/table.h"

status fp8_method_read(scheme *out, const json *settings) {
    const json *blocks = json_get(settings, "weight_block_size"), *format = json_get(settings, "fmt");
    if (blocks) {
        return field_refuse(STATUS_UNSUPPORTED, "weight_block_size", blocks, BY_TENSOR_OR_CHANNEL);
    }
    if (format && !scheme_is_word(format, "e4m3")) {
        return field_refuse(STATUS_UNSUPPORTED, "fmt", format, "only e4m3 is supported");
    }
    out->format = FORMAT_FP8_ROWS;
    out->quantizes_activations = true;
    return STATUS_OK;
}
