/* Checks or times the exchanges between a backend's ranks, which all use GPU 0 or the CPU. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"
#include "tests/collectives/world.h"

enum { PEER_TIMEOUT_MS = 20000, ABSENCE_TIMEOUT_MS = 2000, MAX_PARTS = 8 };

static const char USAGE[] = "usage: collectives cpu|nccl|peer RANKS STAGES REPLAYS check|absence|time\n"
                            "RANKS are those of one stage, and at most 8 in all. Only `peer` notices an absence.\n";

/* The pool comes first, since no buffer is made after a step. */
static const struct {
    const char *name;
    int32_t timeout_ms;
    world_part *parts[MAX_PARTS];
} PLAYS[] = {
    {"check",
     PEER_TIMEOUT_MS,
     {check_pool, check_collectives, check_reduces, check_sample, check_relay, check_replays}},
    {"absence", ABSENCE_TIMEOUT_MS, {check_absence}},
    {"time", PEER_TIMEOUT_MS, {time_reduce}},
};

static int32_t number(const char *text, long most) {
    long value = strtol(text, NULL, 10);
    return value > 0 && value <= most ? (int32_t)value : 0;
}

static bool parse_plan(world *plan, char **arguments) {
    bool peer = strcmp(arguments[1], "peer") == 0, on_gpu = peer || strcmp(arguments[1], "nccl") == 0;
    *plan = (world){.kind = on_gpu ? BACKEND_CUDA : BACKEND_CPU,
                    .options = {.tp_size = number(arguments[2], WORLD_MAX_RANKS),
                                .later_stages = number(arguments[3], WORLD_MAX_RANKS) - 1,
                                .collectives = peer ? COLLECTIVES_PEER : COLLECTIVES_NCCL},
                    .takes_turns = on_gpu && !getenv("CUDA_MPS_PIPE_DIRECTORY"),
                    .replays = number(arguments[4], INT32_MAX)};
    int32_t size = backend_world_size(&plan->options);
    return (on_gpu || strcmp(arguments[1], "cpu") == 0) && size > 1 && size <= WORLD_MAX_RANKS && plan->replays;
}

int main(int count, char **arguments) {
    world plan;
    setvbuf(stdout, NULL, _IOLBF, 0);
    log_setup("collectives", LOG_LEVEL_WARNING);
    for (size_t i = 0; count == 6 && i < COUNT_OF(PLAYS); i++) {
        if (strcmp(arguments[5], PLAYS[i].name) == 0 && parse_plan(&plan, arguments)) {
            plan.options.peer_timeout_ms = PLAYS[i].timeout_ms;
            return world_run(&plan, PLAYS[i].parts) ? EXIT_SUCCESS : EXIT_FAILURE;
        }
    }
    fputs(USAGE, stderr);
    return 2;
}
