#include "lib/arch/family.h"

static status read_none(model_spec *spec, const family_config *config) {
    (void)spec, (void)config;
    return status_fail(STATUS_UNSUPPORTED, "multi-head latent attention is not built yet");
}

const model_family deepseek_v2_family = {.model_type = "deepseek_v2", .architecture = "", .read = read_none};

const model_family deepseek_v3_family = {.model_type = "deepseek_v3", .architecture = "", .read = read_none};

const model_family kimi_k2_family = {.model_type = "kimi_k2", .architecture = "", .read = read_none};

const model_family kimi_k25_family = {.model_type = "kimi_k25", .architecture = "", .read = read_none};

const model_family glm4_moe_lite_family = {.model_type = "glm4_moe_lite", .architecture = "", .read = read_none};
