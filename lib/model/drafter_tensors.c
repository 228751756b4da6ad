#include "lib/model/drafter_tensors.h"

#include <assert.h>

#include "lib/model/blocks/block.h"

static_assert(DRAFT_SLOT_TAP_NORMS + DRAFTER_MAX_TAPS <= BLOCK_MAX_SLOTS, "each tap's norm has a slot");
static_assert(DRAFT_SLOT_RESIDUAL_BLOCKS + DRAFTER_MAX_RESIDUAL_BLOCKS <= BLOCK_MAX_SLOTS, "each block has a slot");
static_assert(DRAFT_SLOT_HEADS + DRAFTER_MAX_HEADS <= BLOCK_MAX_SLOTS, "each head has a slot");

static tensor_spec linear(const char *role, tensor_extent rows, tensor_extent columns, bool has_bias) {
    return (tensor_spec){.role = role, .use = TENSOR_LINEAR, .rows = rows, .columns = columns, .has_bias = has_bias};
}

static tensor_extent pair_extent(const model_spec *model) {
    return (tensor_extent){2 * model->hidden_size, "doubled hidden size"};
}

static tensor_extent width_extent(const model_spec *model) {
    return (tensor_extent){model->drafter.width, "width of the residual blocks"};
}

static void declare_taps(tensor_spec *slots, const model_spec *model) {
    const drafter_spec *spec = &model->drafter;
    tensor_extent one = {spec->target_size, "target's hidden size"}, all = {spec->tap_count * one.size, "taps' width"};
    slots[DRAFT_SLOT_PROJECTION] = linear("drafter.projection", block_hidden_extent(model), all, false);
    if (spec->tap_norm == TAP_NORM_JOINT) {
        slots[DRAFT_SLOT_TAP_NORMS] = block_declare_norm("drafter.taps_norm", model->head.norm, all);
    }
    for (int32_t tap = 0; spec->tap_norm == TAP_NORM_EACH && tap < spec->tap_count; tap++) {
        slots[DRAFT_SLOT_TAP_NORMS + tap] = block_declare_norm("drafter.tap_norm", model->head.norm, one);
        slots[DRAFT_SLOT_TAP_NORMS + tap].numbers[0] = (uint8_t)tap;
    }
}

/* Medusa's names count the head and then the block. ReDrafter's count only the block. */
static void number_in_head(tensor_spec *tensor, const drafter_spec *spec, int32_t head, int32_t block) {
    tensor->numbers[0] = (uint8_t)(spec->kind == DRAFTER_MEDUSA ? head : block);
    tensor->numbers[1] = (uint8_t)block;
}

static void declare_inputs(tensor_spec *slots, const model_spec *model) {
    const drafter_spec *spec = &model->drafter;
    tensor_extent hidden = block_hidden_extent(model), width = width_extent(model);
    if (spec->tap_count) {
        declare_taps(slots, model);
    } else if (spec->kind == DRAFTER_MTP) {
        slots[DRAFT_SLOT_PROJECTION] = linear("drafter.projection", hidden, pair_extent(model), false);
    } else if (spec->kind == DRAFTER_REDRAFTER && width.size != pair_extent(model).size) {
        slots[DRAFT_SLOT_PROJECTION] = linear("drafter.projection", width, pair_extent(model), true);
    }
    if (spec->kind != DRAFTER_DFLASH) {
        slots[DRAFT_SLOT_EMBEDDING_NORM] = block_declare_norm("drafter.embedding_norm", model->head.norm, hidden);
    }
    slots[DRAFT_SLOT_STATE_NORM] = block_declare_norm("drafter.state_norm", model->head.norm, hidden);
    if (spec->has_rnn) {
        slots[DRAFT_SLOT_RNN_INPUT] = linear("drafter.rnn_input", hidden, hidden, false);
        slots[DRAFT_SLOT_RNN_STATE] = linear("drafter.rnn_state", hidden, hidden, true);
    }
    for (int32_t block = 0; block < spec->heads * spec->depth; block++) {
        tensor_spec *tensor = &slots[DRAFT_SLOT_RESIDUAL_BLOCKS + block];
        *tensor = linear("drafter.residual_block", width, width, spec->residual_bias);
        number_in_head(tensor, spec, block / spec->depth, block % spec->depth);
    }
}

/* In the files a head's matrix is numbered on from its residual blocks. */
static void declare_heads(tensor_spec *slots, const model_spec *model) {
    const drafter_spec *spec = &model->drafter;
    tensor_spec *first = &slots[DRAFT_SLOT_HEADS];
    first->rows = (tensor_extent){spec->head_tokens, spec->maps_tokens ? "draft vocabulary size" : first->rows.name};
    first->columns = spec->kind == DRAFTER_REDRAFTER ? width_extent(model) : first->columns;
    for (int32_t head = 0; head < (spec->shares_output ? 1 : spec->heads); head++) {
        first[head] = *first;
        number_in_head(&first[head], spec, head, spec->depth);
    }
}

void drafter_declare(tensor_spec *slots, const model_spec *model, int32_t block) {
    drafter_kind kind = model->drafter.kind;
    if (kind != DRAFTER_MODEL && block < BLOCK_INDEX_LAYERS) {
        (block == BLOCK_INDEX_EMBEDDING ? declare_inputs : declare_heads)(slots, model);
    }
    if (kind == DRAFTER_EAGLE3 && block == spec_block_index(0)) {
        for (int32_t slot = SLOT_FIRST_OWN; slot == SLOT_FIRST_OWN || slots[slot].stacked; slot++) {
            slots[slot].columns = pair_extent(model);
        }
    }
    for (int32_t slot = 0; slot < BLOCK_MAX_SLOTS; slot++) {
        slots[slot].adaptable = false;
    }
}
