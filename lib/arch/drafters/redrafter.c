/* ReDrafter, as Apple's ml-recurrent-drafter saves it. */
#include "lib/arch/drafters/readers.h"
#include "lib/arch/transformer.h"
#include "lib/backend/operations.h"
#include "lib/base/json_fields.h"

static const name_prefixes prefixes[] = {{"", ""}, {0}};
static const module_alias modules[] = {
    {"drafter.projection", "input_proj"},           {"drafter.rnn_input", "rnn_w"}, {"drafter.rnn_state", "rnn_u"},
    {"drafter.residual_block", "lm_head.#.linear"}, {"head.output", "lm_head.#"},   {0},
};

const drafter_layout redrafter_layout = {DRAFTER_REDRAFTER, prefixes, .modules = modules};

status redrafter_read(model_spec *spec, const json *root, const model_spec *target) {
    drafter_spec *own = &spec->drafter;
    own->layout = LAYOUT_REDRAFTER;
    own->heads = 1;
    own->depth = -1;
    own->residual_bias = true;
    TRY(drafter_take_sizes(spec, root, target));
    TRY(field_integer(&own->width, root, "exit_dim", 1, TRANSFORMER_MAX_WIDTH));
    TRY(field_integer(&own->depth, root, "num_draft_layers", 0, DRAFTER_MAX_RESIDUAL_BLOCKS));
    TRY(field_bool(&own->has_rnn, root, "rnn"));
    if (!own->width || own->depth < 0) {
        return status_fail(STATUS_INVALID, "%s is missing", own->width ? "num_draft_layers" : "exit_dim");
    }
    return own->width % BACKEND_COLUMN_MULTIPLE == 0
               ? STATUS_OK
               : status_fail(STATUS_UNSUPPORTED, "exit_dim is %d, but must be a multiple of %d", own->width,
                             BACKEND_COLUMN_MULTIPLE);
}
