/* Medusa. Its authors' config.json gives only the numbers of heads and blocks, and their files number a head's matrix
 * on from its blocks. vLLM's form has other names, may lack the biases, and may have a reduced vocabulary. */
#include "lib/arch/drafters/readers.h"
#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

enum { USUAL_HEADS = 5 };

static const name_prefixes prefixes[] = {
    {"", ""}, {"medusa_head.", "medusa_head."}, {"medusa_heads.", "medusa_heads."}, {0}};
static const module_alias modules[] = {{"drafter.residual_block", "#.#.linear"}, {"head.output", "#.#"}, {0}};
static const module_alias vllm_modules[] = {
    {"drafter.residual_block", "blocks.#.layers.#"}, {"head.output", "lm_heads.#"}, {0}};
static const module_alias shared_modules[] = {{"drafter.residual_block", "blocks.#.layers.#"}, {0}};

const drafter_layout medusa_layout = {DRAFTER_MEDUSA, prefixes, .modules = modules, .token_map = "token_map"};
const drafter_layout medusa_vllm_layout = {DRAFTER_MEDUSA, prefixes, .modules = vllm_modules, .token_map = "token_map"};
const drafter_layout medusa_vllm_shared_layout = {DRAFTER_MEDUSA, prefixes, .modules = shared_modules,
                                                  .token_map = "token_map"};

status medusa_read(model_spec *spec, const json *root, const model_spec *target) {
    drafter_spec *own = &spec->drafter;
    bool is_original = json_get(root, "medusa_num_heads") != NULL;
    double logit_scale = 1;
    own->layout = is_original ? LAYOUT_MEDUSA : LAYOUT_MEDUSA_VLLM;
    own->heads = USUAL_HEADS;
    own->depth = 1;
    own->width = target->hidden_size;
    own->residual_bias = is_original; /* the files decide */
    TRY(drafter_take_sizes(spec, root, target));
    TRY(drafter_read_head_tokens(spec, root, "truncated_vocab_size"));
    TRY(field_integer(&own->heads, root, is_original ? "medusa_num_heads" : "num_heads", 1, INT32_MAX));
    TRY(field_integer(&own->depth, root, is_original ? "medusa_num_layers" : "num_hidden_layers", 1,
                      DRAFTER_MAX_RESIDUAL_BLOCKS));
    TRY(field_bool(&own->shares_output, root, "original_lm_head"));
    TRY(transformer_read_positive(&logit_scale, root, "logit_scale"));
    spec->head.logit_scale = logit_scale == 1 ? 0 : (float)logit_scale;
    own->heads = MIN_OF(own->heads, MIN_OF(DRAFTER_MAX_HEADS, DRAFTER_MAX_RESIDUAL_BLOCKS / own->depth));
    own->most_drafts = own->usual_drafts = own->heads;
    return STATUS_OK;
}
