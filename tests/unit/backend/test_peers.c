/* The CPU collectives between real processes. The test is rank 0, and a child's exit code says how its part went. */
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/backend/cpu/peers.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

enum { MOST_RANKS = 4 };

/* Below the number of ranks, around the change of algorithm, and more than the sockets' buffers hold. */
static const size_t COUNTS[] = {1, 2, 3, 7, 1001, 8191, 8192, 8193, 8195, 700001};
#define LARGEST_COUNT COUNTS[COUNT_OF(COUNTS) - 1]

typedef struct {
    int32_t size, rank;
    int ends[MOST_RANKS][MOST_RANKS]; /* [owner][the rank that it leads to] */
    bool crossed;                     /* rank 0's sockets to ranks 1 and 2 are swapped */
} mesh;

typedef status rank_part(peers *self);

static status connect_peers(void *context, int *sockets) {
    const mesh *wires = context;
    for (int32_t owner = 0; owner < wires->size; owner++) {
        for (int32_t peer = 0; peer < wires->size; peer++) {
            if (owner == wires->rank) {
                sockets[wires->crossed && owner == 0 && peer ? 3 - peer : peer] = wires->ends[owner][peer];
            } else if (owner != peer) {
                close(wires->ends[owner][peer]);
            }
        }
    }
    return STATUS_OK;
}

static status play(mesh wires, int32_t rank, rank_part *part) {
    wires.rank = rank;
    backend_options options = {
        .tp_rank = rank, .tp_size = wires.size, .host = {.context = &wires, .connect_peers = connect_peers}};
    peers self;
    status result = peers_open(&self, &options);
    result = result ? result : part(&self);
    peers_close(&self);
    return result;
}

/* Returns rank 0's result, and counts the other ranks whose part returned an error. */
static status run_world(mesh wires, rank_part *part, int *failed_children) {
    for (int32_t a = 0; a < wires.size; a++) {
        wires.ends[a][a] = -1;
        for (int32_t b = 0; b < a; b++) {
            int pair[2];
            ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
            wires.ends[a][b] = pair[0];
            wires.ends[b][a] = pair[1];
        }
    }
    pid_t children[MOST_RANKS] = {0};
    for (int32_t rank = 1; rank < wires.size; rank++) {
        children[rank] = fork();
        ck_assert_int_ge(children[rank], 0);
        if (children[rank] == 0) {
            _exit(play(wires, rank, part) ? EXIT_FAILURE : EXIT_SUCCESS);
        }
    }
    status result = play(wires, 0, part);
    *failed_children = 0;
    for (int32_t rank = 1; rank < wires.size; rank++) {
        int ending;
        ck_assert_int_eq(waitpid(children[rank], &ending, 0), children[rank]);
        ck_assert(WIFEXITED(ending) || WTERMSIG(ending) == SIGKILL);
        *failed_children += WIFEXITED(ending) && WEXITSTATUS(ending);
    }
    return result;
}

/* Magnitudes differ so much that another order of additions gives other bits. */
static float term(int32_t rank, size_t index) {
    static const float SCALES[] = {1, 1e-4f, 3e3f, -3e3f, 0.1f};
    return (float)((index * 31 + (size_t)rank * 17) % 101 + 1) / 7 * SCALES[(index + rank) % COUNT_OF(SCALES)];
}

static float *terms_of(int32_t rank, size_t count) {
    float *values = mem_alloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        values[i] = term(rank, i);
    }
    return values;
}

static status sum_once(peers *self, size_t count) {
    float *values = terms_of(self->all.rank, count);
    status result = peers_run(self, &(collective_op){.data = values, .count = count, .type = DTYPE_F32});
    for (size_t i = 0; !result && i < count; i++) {
        float expected = term(0, i);
        for (int32_t rank = 1; rank < self->all.size; rank++) {
            expected += term(rank, i);
        }
        if (values[i] != expected) {
            result = status_fail(STATUS_INVALID, "sum %zu of %zu is %a, not %a", i, count, values[i], expected);
        }
    }
    free(values);
    return result;
}

static status gather_once(peers *self, size_t bytes) {
    size_t count = DIVIDE_UP(bytes, sizeof(float));
    float *mine = terms_of(self->all.rank, count);
    char *all = mem_alloc(self->all.size, bytes);
    status result = peers_all_gather(self, all, mine, bytes);
    for (int32_t rank = 0; !result && rank < self->all.size; rank++) {
        float *theirs = terms_of(rank, count);
        if (memcmp(all + rank * bytes, theirs, bytes) != 0) {
            result = status_fail(STATUS_INVALID, "rank %d's %zu bytes did not arrive", rank, bytes);
        }
        free(theirs);
    }
    free(all);
    free(mine);
    return result;
}

static status sum_and_gather_every_count(peers *self) {
    for (size_t i = 0; i < COUNT_OF(COUNTS); i++) {
        TRY(sum_once(self, COUNTS[i]));
        TRY(gather_once(self, COUNTS[i]));
    }
    return STATUS_OK;
}

START_TEST(every_rank_gets_the_same_bits) {
    int failed;
    expect_ok(run_world((mesh){.size = _i}, sum_and_gather_every_count, &failed));
    ck_assert_int_eq(failed, 0);
}
END_TEST

static void last_rank_dies(const peers *self) {
    if (self->all.rank == self->all.size - 1) {
        usleep(20 * 1000); /* the others are then waiting, though it must work either way */
        raise(SIGKILL);
    }
}

static status die_in_a_small_sum(peers *self) {
    last_rank_dies(self);
    return sum_once(self, 3);
}

static status die_in_a_large_sum(peers *self) {
    last_rank_dies(self);
    return sum_once(self, LARGEST_COUNT);
}

static status die_in_a_gather(peers *self) {
    last_rank_dies(self);
    return gather_once(self, LARGEST_COUNT);
}

START_TEST(a_dead_peer_is_an_error_on_every_other_rank) {
    rank_part *parts[] = {die_in_a_small_sum, die_in_a_large_sum, die_in_a_gather};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        int failed;
        expect_error(run_world((mesh){.size = _i}, parts[i], &failed), "lost the connection to rank");
        ck_assert_int_eq(failed, _i - 2);
    }
}
END_TEST

START_TEST(crossed_sockets_are_refused) {
    int failed;
    expect_error(run_world((mesh){.size = 3, .crossed = true}, sum_and_gather_every_count, &failed),
                 "the connection to rank 1 leads to rank 2");
    ck_assert_int_eq(failed, 2);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("CPU collectives");
    TCase *tests = tcase_create("processes");
    tcase_set_timeout(tests, 60);
    tcase_add_loop_test(tests, every_rank_gets_the_same_bits, 1, MOST_RANKS + 1);
    tcase_add_loop_test(tests, a_dead_peer_is_an_error_on_every_other_rank, 2, MOST_RANKS + 1);
    tcase_add_test(tests, crossed_sockets_are_refused);
    suite_add_tcase(suite, tests);
    return suite;
}
