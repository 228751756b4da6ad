/* Reduces as a model chains them: one with no residual, two with norms, which may leave the residual in shares, and one
 * that must make it whole again. The ranks share out the checking of rows, and compare the bits of all. */
#include <math.h>

#include "lib/base/mem.h"
#include "tests/collectives/world.h"

enum { LINKS = 4, RESIDUAL = LINKS, FIRST_NORMED, WIDEST = 16384 };

static const float EPSILON = 0.25f;

typedef struct {
    world *world;
    int32_t width, rows;
    void *norm;
} chain;

static status run_chain(void *context) {
    const chain *job = context;
    const world *self = job->world;
    for (int link = 0; link < LINKS; link++) {
        reduce_op op = {
            .residual = link ? self->buffers[RESIDUAL] : NULL, .partial = self->buffers[link], .width = job->width};
        if (link > 0 && link < LINKS - 1) {
            op.norm = (norm_params){.kind = NORM_RMS, .epsilon = EPSILON, .gains = job->norm};
            op.normed.values = self->buffers[RESIDUAL + link];
        }
        TRY(self->api->reduce(self->device, &op));
    }
    return STATUS_OK;
}

/* Odd columns have whole numbers, whose sums must be exact. The others depend on the order of a sum, and are too small
 * to blur a norm. Rows differ in size, so that each needs its own scale. */
static float term(const chain *job, int buffer, int32_t rank, size_t row, size_t column) {
    size_t stream = ((size_t)job->rows * WORLD_BUFFERS + buffer) * WORLD_MAX_RANKS + rank,
           at = row * job->width + column;
    stream += (size_t)job->world->options.stage << 20;
    return (float)(1 << row % 3) * (column % 2 ? world_whole(stream, at) : world_fraction(stream, at) / 64);
}

static float gain(size_t column) {
    return world_fraction(0, column);
}

typedef struct {
    double value, magnitude, bound;
} expectation;

/* What is in the residual after `link`, or in the first link's own buffer. Each rank's addition may be rounded. */
static expectation expect_sum(const chain *job, int link, size_t row, size_t column) {
    int32_t ranks = job->world->options.tp_size;
    double first = link ? term(job, RESIDUAL, 0, row, column) : 0;
    expectation sum = {first, fabs(first), 0};
    for (int added = MIN_OF(link, 1); added <= link; added++) {
        for (int32_t rank = 0; rank < ranks; rank++) {
            double value = term(job, added, rank, row, column);
            sum.value += value;
            sum.magnitude += fabs(value);
        }
        sum.bound += column % 2 ? 0 : ranks * world_roundoff(job->world->activations) * sum.magnitude;
    }
    return sum;
}

static void expect_row(const chain *job, int link, size_t row) {
    static expectation sums[WIDEST];
    world *self = job->world;
    size_t width = job->width;
    double squares = (double)width * EPSILON, bound_squares = 0;
    for (size_t i = 0; i < width; i++) {
        sums[i] = expect_sum(job, link, row, i);
        squares += sums[i].value * sums[i].value;
        bound_squares += sums[i].bound * sums[i].bound;
    }
    /* The scale is off by what the sums may be, and by f32's own sum of squares. */
    double scale = sqrt((double)width / squares);
    double share = sqrt(bound_squares / squares) + 1e-5 + 1.1 * world_roundoff(self->activations);
    for (size_t i = 0, at = row * width; i < width; i++, at++) {
        if (link == 0 || link == LINKS - 1) {
            world_expect(self, link ? "residual" : "sum", at, self->values[at], sums[i].value, sums[i].bound);
        } else {
            double factor = scale * gain(i), bound = sums[i].bound + (fabs(sums[i].value) + sums[i].bound) * share;
            world_expect(self, "normed", at, self->values[at], sums[i].value * factor, bound * fabs(factor));
        }
    }
}

static status check_chain(const chain *job, batch_form form) {
    world *self = job->world;
    size_t rows = job->rows, width = job->width;
    for (int buffer = 0; buffer <= RESIDUAL; buffer++) {
        for (size_t row = 0; row < rows; row++) {
            for (size_t i = 0; i < width; i++) {
                self->values[row * width + i] =
                    term(job, buffer, buffer == RESIDUAL ? 0 : self->options.tp_rank, row, i);
            }
        }
        TRY(world_put(self, self->buffers[buffer], self->activations, rows * width));
    }
    world_batch work;
    world_batch_init(&work, job->rows, form);
    TRY(world_step(self, &work.step, NULL));
    static const int RESULTS[LINKS] = {0, FIRST_NORMED, FIRST_NORMED + 1, RESIDUAL};
    for (int link = 0; link < LINKS; link++) {
        TRY(world_get(self, self->buffers[RESULTS[link]], self->activations, rows * width));
        world_digest(self, self->values, rows * width * sizeof *self->values);
        for (size_t row = self->options.tp_rank; row < rows; row += self->options.tp_size) {
            expect_row(job, link, row);
        }
    }
    return STATUS_OK;
}

/* The CUDA backend changes its method after 32 rows and after 256. Each list rises, and ends with 0. */
static const struct {
    int32_t width, rows[8];
    bool gpu_only; /* slow, and at no border of the CPU's */
} SHAPES[] = {
    {1000, {1, 5, 32, 33, 256, 257, 300}, false},
    {8, {1, 5, 32, 33, 256, 257, 300}, false},
    {WIDEST, {1, 5}, false},
    {WIDEST, {32, 33}, true},
    {4096, {1, 5, 32, 33, 256, 257}, true},
};

static status check_width(chain *job, const int32_t *rows) {
    world *self = job->world;
    size_t count = 0;
    while (rows[count]) {
        count++;
    }
    TRY(world_prepare(self, rows[count - 1], run_chain, job));
    for (size_t i = 0; i < count; i++) {
        job->rows = rows[i];
        for (batch_form form = AS_DECODES; form <= AS_PROMPT; form++) {
            bool one_will_do = self->kind == BACKEND_CPU || self->takes_turns;
            if (!one_will_do || form == i % 2) {
                TRY(status_context(world_agree(self, check_chain(job, form)), "reducing %d %s of width %d", job->rows,
                                   form == AS_DECODES ? "decodes" : "rows of a prompt", job->width));
            }
        }
    }
    return STATUS_OK;
}

status check_reduces(world *self) {
    chain job = {.world = self};
    TRY(self->api->allocate(self->device, &job.norm, WIDEST * sizeof(float)));
    for (size_t i = 0; i < WIDEST; i++) {
        self->values[i] = gain(i);
    }
    TRY(world_put(self, job.norm, self->activations, WIDEST));
    for (size_t i = 0; i < (self->takes_turns ? 1 : COUNT_OF(SHAPES)); i++) {
        job.width = SHAPES[i].width;
        TRY(SHAPES[i].gpu_only && self->kind == BACKEND_CPU ? STATUS_OK : check_width(&job, SHAPES[i].rows));
    }
    return STATUS_OK;
}
