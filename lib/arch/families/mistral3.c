/* Mistral 3: a text model of another family, beside a model for images that is not read. Mistral Small 3.1 and 3.2 hold
 * a `mistral`, and Ministral 3 holds a `ministral3`. */
#include "lib/arch/family.h"
#include "lib/base/json_fields.h"

static status read_mistral3(model_spec *spec, const family_config *config) {
    const json *text_type = json_get(config->text, "model_type");
    if (!config->text) {
        return status_fail(STATUS_INVALID, "text_config is missing");
    }
    if (text_type && !json_is_text(text_type, "mistral") && !json_is_text(text_type, "ministral3")) {
        return field_refuse(STATUS_UNSUPPORTED, "text_config.model_type", text_type,
                            "only mistral and ministral3 are supported");
    }
    TRY(family_named(text_type ? text_type->text : STR("mistral"))->read(spec, config));
    /* Unlike those families, this one ties by default. A checkpoint that stores a head is served with it even so. */
    spec->head.tied = true;
    return field_bool(&spec->head.tied, config->root, "tie_word_embeddings");
}

const model_family mistral3_family = {
    .model_type = "mistral3",
    .architecture = "Mistral3ForConditionalGeneration",
    .read = read_mistral3,
    .stop_tokens = {2},
    .prefixes = family_llava_prefixes,
    .foreign_prefixes = family_llava_image_prefixes,
};
