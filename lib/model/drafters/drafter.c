#include "lib/model/drafters/drafter.h"

#include "lib/model/blocks/vocabulary.h"

/* Each further draft is accepted less often, and costs a drafter of several passes as much as the first. */
enum { USUAL_DRAFTS = 3 };

static const drafter_type *const types[] = {
    [DRAFTER_MODEL] = &small_model_drafter, [DRAFTER_MTP] = &mtp_drafter,
    [DRAFTER_EAGLE3] = &eagle3_drafter,     [DRAFTER_DFLASH] = &dflash_drafter,
    [DRAFTER_MEDUSA] = &medusa_drafter,     [DRAFTER_REDRAFTER] = &redrafter_drafter,
};

static bool has_recurrent_layers(const model_spec *model) {
    bool found = false;
    for (int32_t layer = 0; layer < model->layer_count; layer++) {
        found |= model->layers[layer].mixer.kind == BLOCK_DELTA;
    }
    return found;
}

/* A longer block than the backends take is cut. It still has rows for twice as many drafts as a step can check. */
plan_drafter drafter_describe(const model_spec *model) {
    const drafter_spec *spec = &model->drafter;
    drafter_following following = types[spec->kind]->following;
    int32_t most = spec->most_drafts ? MIN_OF(spec->most_drafts, PLAN_MAX_DRAFT_TOKENS) : PLAN_MAX_DRAFT_TOKENS;
    bool recurs = has_recurrent_layers(model);
    return (plan_drafter){.max_drafts = most,
                          .usual_drafts = MIN_OF(spec->usual_drafts ? spec->usual_drafts : USUAL_DRAFTS, most),
                          .block_rows = MIN_OF(spec->block_rows, BATCH_MAX_MOVING_ROWS),
                          .keeps_kv = following != FOLLOWS_NOTHING,
                          .may_lag = following == FOLLOWS_TOKENS && !recurs,
                          .recurs = recurs};
}

void drafter_init(drafter_runner *self, const network *own, const network *target) {
    const drafter_spec *spec = &own->model->spec.drafter;
    *self = (drafter_runner){types[spec->kind], spec, target, *own, *own};
    self->proposer.buffers.residual = own->buffers.carried;
}

/* One of a step's batches follows. If the others are too few, the last has all layers that remain. */
range drafter_block_layers(const drafter_runner *self, int32_t index) {
    const model_spec *model = &self->proposer.model->spec;
    int32_t first = 0, end = 0;
    for (int32_t run = 0; run <= index; run++) {
        bool is_last = run == BATCH_MAX_DRAFTER_BATCHES - 2;
        first = end;
        while (end < model->layer_count && (is_last || model->layers[end].mixer.attention.sees_block ==
                                                           model->layers[first].mixer.attention.sees_block)) {
            end++;
        }
    }
    return (range){first, end - first};
}

/* Passes with one number share their CUDA graphs, so all drafts after the first have one, unless each has a head. */
int32_t drafter_pass_count(const drafter_runner *self) {
    int32_t runs = 0;
    while (self->spec->block_rows && drafter_block_layers(self, runs).count > 0) {
        runs++;
    }
    return DRAFTER_PROPOSES + (runs ? runs : MAX_OF(self->spec->heads, self->spec->most_drafts == 1 ? 1 : 2));
}

/* A small model's vocabulary may be padded further than the target's, and those tokens must not be drafted. */
static status pick_drafts(const drafter_runner *self) {
    const network *net = &self->proposer;
    int32_t tokens = self->spec->head_tokens, target_tokens = self->target->model->spec.vocab_size;
    sample_op op = {.logits = net->buffers.logits,
                    .gathered = net->buffers.gathered,
                    .shard_width = vocabulary_shard_width(net->model, &net->part),
                    .vocab_size = MIN_OF(tokens, target_tokens),
                    .token_map = net->buffers.token_map};
    return net->interface->sample(net->device, &op);
}

status drafter_run(void *context, int32_t pass) {
    const drafter_runner *self = context;
    if (pass < DRAFTER_PROPOSES) {
        return self->type->follow ? self->type->follow(self, pass == DRAFTER_FOLLOWS) : STATUS_OK;
    }
    TRY(self->type->propose(self, pass - DRAFTER_PROPOSES));
    return pick_drafts(self);
}
