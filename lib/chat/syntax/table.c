#include <strings.h>

#include "lib/chat/syntax/family.h"

/* Of two that fit a template equally well, the earlier is taken. */
const call_family *const call_families[] = {
    &family_hermes,
    &family_qwen,
    &family_seed,
    &family_glm47,
    &family_glm45,
    &family_harmony,
    &family_gemma4,
    &family_functiongemma,
    &family_mistral,
    &family_mistral_args,
    &family_deepseek_v3,
    &family_deepseek_v31,
    &family_deepseek_v32,
    &family_deepseek_v4,
    &family_deepseek_v41,
    &family_kimi,
    &family_solar,
    &family_apriel,
    &family_minimax_m1,
    &family_minimax_m2,
    &family_phi4,
    &family_granite,
    &family_granite_20b,
    &family_functools,
    &family_functionary,
    &family_lfm2,
    &family_olmo3,
    &family_nemotron,
    &family_cohere,
    &family_apertus,
    &family_internlm,
    &family_gigachat,
    &family_llama,
    &family_plain,
    &family_xlam,
    &family_pythonic,
    NULL,
};

status call_family_find(const call_family **out, const char *name) {
    strbuf known = {0};
    *out = NULL;
    for (const call_family *const *family = call_families; *family; family++) {
        *out = strcasecmp((*family)->name, name) == 0 ? *family : *out;
        strbuf_printf(&known, "%s%s", known.len > 0 ? ", " : "", (*family)->name);
    }
    status error = *out ? STATUS_OK
                        : status_fail(STATUS_INVALID,
                                      "model.tool_syntax is \"%s\", which is none of these: %s. Leave it out to have "
                                      "it learnt from the chat template",
                                      name, known.ptr);
    strbuf_free(&known);
    return error;
}
