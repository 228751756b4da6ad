/* One small reduce, many times over: with ranks delayed at random, with one that stays away, and against the clock.
 *
 * To change the inputs without a copy, each reduce sums rows that `embed` looks up. A token names two states, and the
 * ranks' rows for it add up to the steps that take the residual from the one to the other. All of it is exact, so a
 * single wrong sum stays in the residual until it is checked. */
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/mem.h"
#include "tests/collectives/world.h"

enum {
    WIDTH = 4096,
    STATES = 6,
    TOKENS = STATES * STATES,
    LINKS = 3, /* odd, so that a reduce of the graph meets both halves of an inbox */
    MOST_ROWS = 32,
    ROUNDS = 20,
    DELAY_ONE_IN = 64,
    LONGEST_DELAY_US = 200,
    TIMED_REDUCES = 200,
};
enum { PARTIAL, RESIDUAL, NORMED, NORM, FIRST_TABLE };

static const float EPSILON = 1e-5f;

static status reduce_and_norm(void *context) {
    const world *self = context;
    return self->api->reduce(self->device, &(reduce_op){.residual = self->buffers[RESIDUAL],
                                                        .partial = self->buffers[PARTIAL],
                                                        .width = WIDTH,
                                                        .norm = {NORM_RMS, EPSILON, self->buffers[NORM], NULL},
                                                        .normed.values = self->buffers[NORMED]});
}

/* Repeated lookups make another rank the last to arrive at each reduce. */
static status run_links(void *context) {
    const world *self = context;
    for (int32_t link = 0; link < LINKS; link++) {
        embed_op lookup = {.out = self->buffers[PARTIAL],
                           .table = {.data = self->buffers[FIRST_TABLE + link],
                                     .format = FORMAT_BF16,
                                     .rows = TOKENS,
                                     .columns = WIDTH},
                           .last_tokens = self->buffers[NORM]};
        for (int32_t i = 0; i <= (self->options.tp_rank + link) % LINKS; i++) {
            TRY(self->api->embed(self->device, &lookup));
        }
        TRY(reduce_and_norm(context));
    }
    return STATUS_OK;
}

/* The residual before a link. */
static float waypoint(size_t token, size_t link, size_t column) {
    size_t stream = link == 0 ? token / STATES : link == LINKS ? token % STATES : link * TOKENS + token;
    return world_whole(stream, column);
}

/* Each rank adds noise of its own, and takes its neighbour's away. */
static status write_tables(world *self) {
    size_t ranks = self->options.tp_size, rank = self->options.tp_rank;
    for (size_t link = 0; link < LINKS; link++) {
        size_t noise = (size_t)LINKS * TOKENS + link * ranks;
        for (size_t i = 0; i < (size_t)TOKENS * WIDTH; i++) {
            float move = waypoint(i / WIDTH, link + 1, i % WIDTH) - waypoint(i / WIDTH, link, i % WIDTH);
            self->values[i] =
                (rank ? 0 : move) + world_whole(noise + rank, i) - world_whole(noise + (rank + 1) % ranks, i);
        }
        TRY(world_put(self, self->buffers[FIRST_TABLE + link], DTYPE_BF16, (size_t)TOKENS * WIDTH));
    }
    for (size_t i = 0; i < WIDTH; i++) {
        self->values[i] = world_fraction(0, i);
    }
    return world_put(self, self->buffers[NORM], self->activations, WIDTH);
}

static status collect_one(world *self) {
    const batch_result *results;
    int32_t count;
    return self->api->collect(self->device, &results, &count);
}

/* Keeps steps in flight, as the daemon does. With a `seed`, tokens move on and this rank is delayed. After a
 * step has failed, the rest are still submitted: the other ranks count on them. */
static status replay(world *self, world_batch *work, int32_t replays, size_t seed) {
    for (int32_t i = 0; i < replays + BACKEND_STEPS_IN_FLIGHT; i++) {
        world_note_wrong(self, i >= BACKEND_STEPS_IN_FLIGHT ? collect_one(self) : STATUS_OK);
        if (i >= replays) {
            continue;
        }
        for (int32_t row = 0; seed && row < work->step.rows; row++) {
            int32_t next = (int32_t)(world_random(seed, (size_t)i * MOST_ROWS + row) % STATES);
            work->tokens[row] = work->tokens[row] % STATES * STATES + next;
        }
        uint32_t luck = world_random((seed + ROUNDS) * WORLD_MAX_RANKS + self->options.tp_rank, i);
        if (seed && luck % DELAY_ONE_IN == 0) {
            usleep(luck / DELAY_ONE_IN % LONGEST_DELAY_US);
        }
        TRY(self->api->submit(self->device, &work->step));
    }
    return STATUS_OK;
}

static status expect_states(world *self, const world_batch *work, bool normed) {
    size_t count = (size_t)work->step.rows * WIDTH;
    TRY(world_get(self, self->buffers[normed ? NORMED : RESIDUAL], self->activations, count));
    world_digest(self, self->values, count * sizeof *self->values);
    for (size_t row = 0; row < (size_t)work->step.rows; row++) {
        double squares = 0, share = normed ? 1e-5 + world_roundoff(self->activations) : 0;
        for (size_t i = 0; i < WIDTH; i++) {
            double value = waypoint(work->tokens[row], LINKS, i);
            squares += value * value;
        }
        double scale = 1 / sqrt(squares / WIDTH + EPSILON);
        for (size_t i = 0, at = row * WIDTH; i < WIDTH; i++, at++) {
            double expected = waypoint(work->tokens[row], LINKS, i) * (normed ? scale * world_fraction(0, i) : 1);
            world_expect(self, normed ? "normed" : "residual", at, self->values[at], expected, share * fabs(expected));
        }
    }
    return STATUS_OK;
}

static status play_round(world *self, int32_t round, int32_t rows, int32_t replays) {
    world_batch work;
    world_batch_init(&work, rows, AS_DECODES);
    for (size_t i = 0; i < (size_t)rows * WIDTH; i++) {
        self->values[i] = waypoint(0, LINKS, i % WIDTH);
    }
    TRY(world_put(self, self->buffers[RESIDUAL], self->activations, (size_t)rows * WIDTH));
    TRY(replay(self, &work, replays, round + 1));
    TRY(expect_states(self, &work, false));
    return expect_states(self, &work, true);
}

status check_replays(world *self) {
    static const int32_t ROWS[] = {1, MOST_ROWS, 2, 1, 5, 1, 17, 3, 1, 8};
    int32_t rounds = MIN_OF(ROUNDS, self->replays);
    TRY(world_agree(self, write_tables(self)));
    TRY(world_prepare(self, MOST_ROWS, run_links, self));
    for (int32_t round = 0; round < rounds; round++) {
        int32_t rows = ROWS[round % COUNT_OF(ROWS)];
        TRY(status_context(world_agree(self, play_round(self, round, rows, DIVIDE_UP(self->replays, rounds))),
                           "replaying %d rows in round %d", rows, round));
    }
    return STATUS_OK;
}

/* The last rank submits nothing, and waits for the others on the host. */
status check_absence(world *self) {
    int32_t absent = self->options.tp_size - 1;
    TRY(world_prepare(self, 1, run_links, self));
    if (self->options.tp_rank != absent) {
        world_batch one;
        world_batch_init(&one, 1, AS_DECODES);
        double start = omp_get_wtime(), timeout = self->options.peer_timeout_ms / 1e3;
        status failure = world_step(self, &one.step, NULL);
        double seconds = omp_get_wtime() - start;
        char blame[64];
        snprintf(blame, sizeof blame, "rank %d did not answer", absent);
        printf("after %.2f s: %s\n", seconds, failure ? failure->message : "no failure");
        world_expect(self, "the absent rank is named", 0, failure && strstr(failure->message, blame), true, 0);
        /* No sooner than the deadline, and not once for each reduce. */
        world_expect(self, "seconds", 0, seconds, 1.9 * timeout, 0.95 * timeout);
        status_free(failure);
    }
    return world_agree(self, STATUS_OK);
}

static status run_timed(void *context) {
    for (int32_t i = 0; i < TIMED_REDUCES; i++) {
        TRY(reduce_and_norm(context));
    }
    return STATUS_OK;
}

/* Each reduce waits for the one before it. The time includes the launches of the graph. */
status time_reduce(world *self) {
    enum { RUNS = 5 };
    world_batch one;
    world_batch_init(&one, 1, AS_DECODES);
    TRY(world_prepare(self, 1, run_timed, self));
    TRY(world_agree(self, replay(self, &one, self->replays, 0)));
    for (int run = 0; run < RUNS; run++) {
        double start = omp_get_wtime();
        status result = replay(self, &one, self->replays, 0);
        double seconds = omp_get_wtime() - start;
        TRY(world_agree(self, result));
        if (backend_world_rank(&self->options) == 0) {
            printf("%.3f us\n", 1e6 * seconds / self->replays / TIMED_REDUCES);
        }
    }
    return STATUS_OK;
}
