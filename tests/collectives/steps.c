/* The other operations that reach across ranks: the gather of logits within `sample`, and `relay`. */
#include <math.h>

#include "lib/base/mem.h"
#include "tests/collectives/world.h"

/* Two ranks' logits for the most outputs outgrow the CUDA backend's inboxes. */
enum { SHARD_WIDTH = 16032, MOST_OUTPUTS = 40, PEAK = 10, RELAY_WIDTH = 1000 };
enum { LOGITS, GATHERED, LAST_TOKENS };

static status run_sample(void *context) {
    const world *self = context;
    if (self->options.later_stages) {
        return STATUS_OK;
    }
    return self->api->sample(self->device, &(sample_op){.logits = self->buffers[LOGITS],
                                                        .gathered = self->buffers[GATHERED],
                                                        .shard_width = SHARD_WIDTH,
                                                        .vocab_size = SHARD_WIDTH * self->options.tp_size,
                                                        .last_tokens = self->buffers[LAST_TOKENS]});
}

/* The likeliest tokens are the two ends of each shard, in an order that turns with `turn`. */
static int32_t peak_token(int32_t ranks, int32_t turn, int32_t place) {
    int32_t end = (turn + place) % (2 * ranks);
    return end / 2 * SHARD_WIDTH + end % 2 * (SHARD_WIDTH - 1);
}

static float logit(int32_t ranks, int32_t turn, int32_t token) {
    for (int32_t place = 0; (token + 1) % SHARD_WIDTH < 2 && place < 2 * ranks; place++) {
        if (token == peak_token(ranks, turn, place)) {
            return PEAK - (float)place / 8;
        }
    }
    return world_whole(turn, token);
}

static void expect_result(world *self, const batch_result *result, int32_t turn) {
    int32_t ranks = self->options.tp_size;
    double total = 0;
    for (int32_t token = 0; token < ranks * SHARD_WIDTH; token++) {
        total += exp((double)logit(ranks, turn, token));
    }
    world_expect(self, "token", turn, result->token, peak_token(ranks, turn, 0), 0);
    world_expect(self, "logprob", turn, result->logprob, PEAK - log(total), 1e-4);
    for (int32_t place = 0; place < 2 * ranks; place++) {
        world_expect(self, "likeliest tokens", place, result->top_tokens[place], peak_token(ranks, turn, place), 0);
    }
}

static status sample_once(world *self, int32_t outputs) {
    int32_t ranks = self->options.tp_size, rank = self->options.tp_rank;
    world_batch work;
    world_batch_init(&work, outputs, AS_DECODES);
    for (int32_t output = 0; output < outputs; output++) {
        work.outputs[output].top_logprobs = 2 * ranks;
        for (int32_t i = 0; i < SHARD_WIDTH; i++) {
            self->values[output * SHARD_WIDTH + i] = logit(ranks, outputs + output, rank * SHARD_WIDTH + i);
        }
    }
    TRY(world_put(self, self->buffers[LOGITS], DTYPE_F32, (size_t)outputs * SHARD_WIDTH));
    const batch_result *results;
    TRY(world_step(self, &work.step, &results));
    for (int32_t output = 0; !self->options.later_stages && output < outputs; output++) {
        world_digest(self, &results[output].token, sizeof results->token);
        world_digest(self, &results[output].logprob, sizeof results->logprob);
        if (output % ranks == rank) {
            expect_result(self, &results[output], outputs + output);
        }
    }
    return STATUS_OK;
}

status check_sample(world *self) {
    static const int32_t OUTPUTS[] = {1, 5, 2, MOST_OUTPUTS, 1, 8};
    TRY(world_prepare(self, MOST_OUTPUTS, run_sample, self));
    for (size_t i = 0; i < COUNT_OF(OUTPUTS); i++) {
        if (self->kind == BACKEND_CUDA || OUTPUTS[i] < MOST_OUTPUTS) {
            TRY(status_context(world_agree(self, sample_once(self, OUTPUTS[i])), "sampling %d outputs", OUTPUTS[i]));
        }
    }
    return STATUS_OK;
}

static status run_relay(void *context) {
    const world *self = context;
    relay_op op = {.rows = self->buffers[0], .width = RELAY_WIDTH, .receives = true};
    TRY(self->options.stage ? self->api->relay(self->device, &op) : STATUS_OK);
    op.receives = false;
    return self->options.later_stages ? self->api->relay(self->device, &op) : STATUS_OK;
}

/* Each rank ends with the rows of the same rank of the first stage. */
static status relay_once(world *self, int32_t rows, batch_form form) {
    size_t count = (size_t)rows * RELAY_WIDTH, stream = ((size_t)rows * 2 + form) * WORLD_MAX_RANKS;
    for (size_t i = 0; i < count; i++) {
        self->values[i] = world_fraction(stream + backend_world_rank(&self->options), i);
    }
    TRY(world_put(self, self->buffers[0], self->activations, count));
    world_batch work;
    world_batch_init(&work, rows, form);
    TRY(world_step(self, &work.step, NULL));
    TRY(world_get(self, self->buffers[0], self->activations, count));
    for (size_t i = 0; i < count; i++) {
        world_expect(self, "rows", i, self->values[i], world_fraction(stream + self->options.tp_rank, i), 0);
    }
    return STATUS_OK;
}

status check_relay(world *self) {
    static const int32_t ROWS[] = {1, 5, WORLD_MAX_ROWS};
    if (self->options.stage + self->options.later_stages == 0) {
        return STATUS_OK;
    }
    TRY(world_prepare(self, WORLD_MAX_ROWS, run_relay, self));
    for (size_t i = 0; i < COUNT_OF(ROWS); i++) {
        for (batch_form form = AS_DECODES; form <= AS_PROMPT; form++) {
            TRY(status_context(world_agree(self, relay_once(self, ROWS[i], form)), "relaying %d rows", ROWS[i]));
        }
    }
    return STATUS_OK;
}
