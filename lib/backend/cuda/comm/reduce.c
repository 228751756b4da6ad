/* The operations that exchange rows between ranks, by the methods that kernel_choice.h picks. */
#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

enum { BF16_BYTES = 2 };

static status exchange_rows(backend *self, collective_kind kind, void *data, int32_t rows, int32_t width) {
    return collectives_run(
        self, &(collective_op){.kind = kind, .data = data, .count = (size_t)rows * width, .type = DTYPE_BF16});
}

static void *skip_bytes(void *start, size_t bytes) {
    return start ? (char *)start + bytes : NULL;
}

/* What is left of an op with a residual once `partial` holds the sum. */
static status add_sum(backend *self, const reduce_op *op, int32_t rows) {
    CUDA_TRY((op->sum_norm.kind ? launch_norm_and_add : launch_add_and_norm)(op, rows, &self->queue));
    return STATUS_OK;
}

/* Each rank adds and norms only its share of the rows. Only values are gathered, so the codes are made afterwards. */
static status reduce_by_shares(backend *self, const reduce_op *op, int32_t rows) {
    int32_t share = DIVIDE_UP(rows, self->options.tp_size);
    size_t before = (size_t)self->options.tp_rank * share * op->width * BF16_BYTES;
    reduce_op mine = *op;
    mine.residual = skip_bytes(op->residual, before);
    mine.partial = skip_bytes(op->partial, before);
    mine.normed = (activation){.values = skip_bytes(op->normed.values, before)};
    TRY(exchange_rows(self, COLLECTIVE_REDUCE_SCATTER, op->partial, share, op->width));
    TRY(add_sum(self, &mine, share));
    TRY(exchange_rows(self, COLLECTIVE_ALL_GATHER, op->norm.kind ? op->normed.values : op->residual, share, op->width));
    return op->norm.kind ? operation_quantize(self, &(quantize_op){op->normed, op->width}) : STATUS_OK;
}

status reduce_all_rows(backend *self, const reduce_op *op, int32_t rows, bool by_peers) {
    if (by_peers) {
        reduce_op sum_alone = {.partial = op->partial, .width = op->width};
        CUDA_TRY(launch_peer_reduce(op->sum_norm.kind ? &sum_alone : op, rows, &self->peers, &self->queue));
        return op->sum_norm.kind ? add_sum(self, op, rows) : STATUS_OK;
    }
    TRY(exchange_rows(self, COLLECTIVE_ALL_REDUCE, op->partial, rows, op->width));
    return op->residual ? add_sum(self, op, rows) : STATUS_OK;
}

status operation_reduce(backend *self, const reduce_op *op) {
    step_facts step = facts_of_rows(self);
    bool peers_are_faster = method_is_peers(&self->reduces, (size_t)step.rows * op->width * BF16_BYTES);
    reduce_method method = choose_reduce(op, step.rows, self->options.tp_size, peers_are_faster);
    reduce_op wanted = *op;
    wanted.normed.codes = step_quantizes(step, &op->normed) ? op->normed.codes : NULL;
    return method == REDUCE_BY_SHARES ? reduce_by_shares(self, &wanted, step.rows)
                                      : reduce_all_rows(self, &wanted, step.rows, method == REDUCE_BY_PEERS);
}

status operation_relay(backend *self, const relay_op *op) {
    int32_t step = op->receives ? -self->options.tp_size : self->options.tp_size;
    return collectives_run(self, &(collective_op){.kind = op->receives ? COLLECTIVE_RECEIVE : COLLECTIVE_SEND,
                                                  .all_stages = true,
                                                  .data = op->rows,
                                                  .count = (size_t)self->steps.batch.row_count * op->width,
                                                  .type = DTYPE_BF16,
                                                  .peer = backend_world_rank(&self->options) + step});
}

status gather_floats(backend *self, float *all, const float *mine, size_t count, bool by_peers) {
    if (by_peers) {
        CUDA_TRY(launch_peer_gather(all, mine, count, &self->peers, &self->queue));
        return STATUS_OK;
    }
    return collectives_gather(self, all, mine, count);
}

/* The largest size of `gathers` is what an inbox holds. */
status gather_over_stage(backend *self, float *all, const float *mine, size_t count) {
    size_t bytes = count * self->options.tp_size * sizeof(float);
    return gather_floats(self, all, mine, count, count % 2 == 0 && method_is_peers(&self->gathers, bytes));
}
