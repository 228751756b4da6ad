/* `collective`, against double-precision arithmetic, and the pool of buffers. */
#include <math.h>
#include <string.h>

#include "lib/base/mem.h"
#include "tests/collectives/world.h"

enum { GUARD_VALUES = 16, GUARD = 99, SMALL_BUFFER_VALUES = 1000 };

static const char *const KIND_NAMES[] = {"all-reduce", "all-gather", "reduce-scatter", "broadcast", "send"};
static const char *const REDUCTION_NAMES[] = {"sum", "avg", "min", "max", "prod"};

typedef struct {
    collective_op op;
    int32_t first, size, rank; /* the group's first global rank, and this one within it */
} exchange;

/* Whole numbers, whose sums must be exact, alternate with values whose sums depend on their order. */
static float term(const exchange *job, int32_t rank, size_t index) {
    size_t stream = job->op.count * WORLD_MAX_RANKS + job->first + rank;
    return index % 2 ? world_whole(stream, index) : world_fraction(stream, index);
}

/* NCCL rounds after each rank, and for an average also 1/n and each term. */
static void expect_reduced(world *self, const exchange *job, size_t index) {
    double sum = 0, magnitude = 0, least = INFINITY, most = -INFINITY, product = 1;
    for (int32_t rank = 0; rank < job->size; rank++) {
        double value = term(job, rank, index);
        sum += value;
        magnitude += fabs(value);
        product *= value;
        least = MIN_OF(least, value);
        most = MAX_OF(most, value);
    }
    double size = job->size, roundoff = world_roundoff(job->op.type);
    const struct {
        double value, bound;
    } expected[] = {[REDUCTION_SUM] = {sum, index % 2 ? 0 : size * roundoff * magnitude},
                    [REDUCTION_AVG] = {sum / size, (size + 2) * roundoff * magnitude / size},
                    [REDUCTION_MIN] = {least, 0},
                    [REDUCTION_MAX] = {most, 0},
                    [REDUCTION_PROD] = {product, size * roundoff * fabs(product)}};
    world_expect(self, "result", index, self->values[index], expected[job->op.reduction].value,
                 expected[job->op.reduction].bound);
}

static void expect_result(world *self, const exchange *job, size_t total) {
    const collective_op *op = &job->op;
    for (size_t i = 0; i < op->count && op->kind == COLLECTIVE_ALL_REDUCE; i++) {
        expect_reduced(self, job, i);
    }
    for (size_t i = 0; i < op->count && op->kind == COLLECTIVE_REDUCE_SCATTER; i++) {
        expect_reduced(self, job, job->rank * op->count + i);
    }
    for (size_t i = 0; op->count > 0 && i < total && op->kind == COLLECTIVE_ALL_GATHER; i++) {
        world_expect(self, "result", i, self->values[i], term(job, (int32_t)(i / op->count), i), 0);
    }
    for (size_t i = 0; i < total && (op->kind == COLLECTIVE_BROADCAST || op->kind == COLLECTIVE_SEND); i++) {
        world_expect(self, "result", i, self->values[i], term(job, op->peer, i), 0);
    }
    for (size_t i = total; i < total + GUARD_VALUES; i++) {
        world_expect(self, "guard", i, self->values[i], GUARD, 0);
    }
    if (op->kind == COLLECTIVE_ALL_REDUCE) {
        world_digest(self, self->values, total * sizeof *self->values);
    }
}

/* The peer's values go once round the ranks. */
static status send_round(world *self, const exchange *job) {
    collective_op op = job->op;
    if (job->rank != job->op.peer) {
        op.kind = COLLECTIVE_RECEIVE;
        op.peer = (job->rank + job->size - 1) % job->size;
        TRY(self->api->collective(self->device, &op));
    }
    op.kind = COLLECTIVE_SEND;
    op.peer = (job->rank + 1) % job->size;
    return op.peer == job->op.peer ? STATUS_OK : self->api->collective(self->device, &op);
}

static status run_exchange(world *self, const exchange *job) {
    const collective_op *op = &job->op;
    bool has_rows = op->kind == COLLECTIVE_ALL_GATHER || op->kind == COLLECTIVE_REDUCE_SCATTER;
    size_t total = op->count * (has_rows ? job->size : 1);
    for (size_t i = 0; i < total + GUARD_VALUES; i++) {
        self->values[i] = i < total ? term(job, job->rank, i) : GUARD;
    }
    TRY(world_put(self, op->data, op->type, total + GUARD_VALUES));
    TRY(op->kind == COLLECTIVE_SEND ? send_round(self, job) : self->api->collective(self->device, op));
    TRY(world_get(self, op->data, op->type, total + GUARD_VALUES));
    expect_result(self, job, total);
    return STATUS_OK;
}

static status check_every_kind(world *self, bool all_stages, dtype type, size_t count) {
    const backend_options *options = &self->options;
    exchange job = {.op = {.all_stages = all_stages, .data = self->buffers[0], .count = count, .type = type},
                    .first = all_stages ? 0 : options->stage * options->tp_size,
                    .size = all_stages ? backend_world_size(options) : options->tp_size,
                    .rank = all_stages ? backend_world_rank(options) : options->tp_rank};
    job.op.peer = (int32_t)((count / 2 + type) % job.size);
    for (job.op.kind = 0; job.op.kind <= COLLECTIVE_SEND; job.op.kind++) {
        bool reduces = job.op.kind == COLLECTIVE_ALL_REDUCE || job.op.kind == COLLECTIVE_REDUCE_SCATTER;
        for (job.op.reduction = 0; job.op.reduction <= (reduces ? REDUCTION_PROD : REDUCTION_SUM); job.op.reduction++) {
            TRY(status_context(world_agree(self, run_exchange(self, &job)), "%s (%s) of %zu %s among %s",
                               KIND_NAMES[job.op.kind], REDUCTION_NAMES[job.op.reduction], count, dtype_name(type),
                               all_stages ? "all ranks" : "a stage"));
        }
    }
    return STATUS_OK;
}

/* The last count outgrows a socket's buffer, and one piece of a reduction on the CPU. */
status check_collectives(world *self) {
    static const size_t COUNTS[] = {1001, 1, 7, 8193, 70001};
    for (int all_stages = 0; all_stages <= (self->options.stage + self->options.later_stages > 0); all_stages++) {
        for (size_t i = 0; i < (self->takes_turns ? 1 : COUNT_OF(COUNTS)); i++) {
            TRY(check_every_kind(self, all_stages, DTYPE_BF16, COUNTS[i]));
            TRY(check_every_kind(self, all_stages, DTYPE_F32, COUNTS[i]));
        }
    }
    return STATUS_OK;
}

/* Takes a buffer, which must be zeroed and aligned, and soils it. */
static status take_and_soil(world *self, void **out, size_t count) {
    TRY(self->api->take_buffer(self->device, out, count * sizeof(float)));
    world_expect(self, "misalignment", 0, (double)((uintptr_t)*out % BACKEND_ALIGN_BYTES), 0, 0);
    TRY(world_get(self, *out, DTYPE_F32, count));
    for (size_t i = 0; i < count; i++) {
        world_expect(self, "a buffer just taken", i, self->values[i], 0, 0);
        self->values[i] = GUARD;
    }
    return world_put(self, *out, DTYPE_F32, count);
}

static void expect_no_buffer(world *self, size_t count) {
    void *buffer;
    status refusal = self->api->take_buffer(self->device, &buffer, count * sizeof(float));
    world_expect(self, "a new buffer is refused", count, refusal && strstr(refusal->message, "while serving"), true, 0);
    status_free(refusal);
}

static status reduce_first_buffer(void *context) {
    world *self = context;
    return self->api->reduce(self->device, &(reduce_op){.partial = self->buffers[0], .width = 8});
}

static status take_before_serving(world *self, void **small) {
    void *other, *larger, *again;
    TRY(take_and_soil(self, small, SMALL_BUFFER_VALUES));
    TRY(take_and_soil(self, &other, SMALL_BUFFER_VALUES));
    self->api->return_buffer(self->device, *small);
    TRY(take_and_soil(self, &larger, SMALL_BUFFER_VALUES + 1));
    TRY(take_and_soil(self, &again, SMALL_BUFFER_VALUES - 1));
    world_expect(self, "a taken or small buffer is given", 0, other == *small || larger == *small, false, 0);
    world_expect(self, "a returned buffer is given", 0, again == *small, true, 0);
    return STATUS_OK;
}

static status take_while_serving(world *self, void *small) {
    world_batch one;
    void *again;
    world_batch_init(&one, 1, AS_DECODES);
    TRY(world_step(self, &one.step, NULL));
    expect_no_buffer(self, 1);
    self->api->return_buffer(self->device, small);
    expect_no_buffer(self, SMALL_BUFFER_VALUES + 1);
    TRY(take_and_soil(self, &again, SMALL_BUFFER_VALUES));
    world_expect(self, "a returned buffer is given", 1, again == small, true, 0);
    return STATUS_OK;
}

status check_pool(world *self) {
    void *small = NULL;
    TRY(world_agree(self, take_before_serving(self, &small)));
    TRY(world_prepare(self, 1, reduce_first_buffer, self));
    return world_agree(self, take_while_serving(self, small));
}
