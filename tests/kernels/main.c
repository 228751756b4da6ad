/* Checks or times a backend's operations. The CPU backend answers to a double-precision reference, and the CUDA backend
 * to the CPU backend. `kernels twin` holds the CPU backend to the reference on the GPU's cases, and needs no GPU.
 *
 * The cases run in a child process. A kernel that faults or hangs leaves the GPU's context unusable, so the child then
 * ends, and a new one goes on with the next shape. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/backend/cpu/cpu.h"
#include "lib/base/mem.h"
#include "tests/kernels/pool.h"
#include "tests/kernels/runner.h"

/* A sanitized case costs several times as much, so the levels take turns at the cases, and play half the variants. */
#ifdef __SANITIZE_ADDRESS__
static const bool IS_THINNED = true;
#else
static const bool IS_THINNED = false;
#endif

enum { GPU_CASE_SECONDS = 20, MAX_CHILDREN = 12 };

/* Shared by the parent and its children, of which only one runs at a time. */
typedef struct {
    subject_facts subject; /* without a GPU, the twin stands for a Hopper */
    bool on_gpu;
    bool times;
    const char *filter;
    int part, parts; /* every `parts`-th shape is played, from number `part` on */
    runner cpu, cuda;
    int shapes_done;   /* by earlier children */
    char playing[256]; /* the case in progress, or empty */
    int shapes, passed, failed;
    double worst; /* among the current operation's cases, as a share of the bound */
} session;

static status play_and_compare(session *self, runner *on, const scene *from, int32_t chunk_rows,
                               const outcome *expected, strictness level) {
    outcome actual;
    outcome_start(&actual, from);
    status result = runner_play(on, from, chunk_rows, &actual);
    result = result ? result : outcome_compare(from, &actual, expected, level, &self->worst);
    outcome_free(&actual);
    return result;
}

static status check_without_pool(session *self, const scene *from, const outcome *whole) {
    scene bare;
    outcome actual;
    pool_remove(&bare, from);
    outcome_start(&actual, &bare);
    status result = runner_play(&self->cpu, &bare, from->step.rows, &actual);
    pool_copy_adapted_rows(&actual, from, whole);
    result = result ? result : outcome_compare(from, &actual, whole, SAME_BITS, &self->worst);
    outcome_free(&actual);
    return status_context(result, "other bits without the pool");
}

/* The levels take turns at the ways to cut a batch, so that a case meets each way once. */
static status check_cpu_level(session *self, const scene *from, cpu_level level, const outcome *reference) {
    int32_t rows = from->step.rows, levels = (int32_t)cpu_best_level() + 1;
    const struct { int32_t threads, chunk_rows; } cuts[] = {{3, rows}, {1, rows <= 40 ? 1 : 5}, {2, rows / 2 + 1}};
    int32_t turn = (self->passed / levels + (int32_t)level) % levels;
    outcome whole;
    outcome_start(&whole, from);
    cpu_force(self->cpu.device, level, 1);
    status result = runner_play(&self->cpu, from, rows, &whole);
    result = result ? result : outcome_compare(from, &whole, reference, WITHIN_F32, &self->worst);
    if (!result && from->shape->base && turn == 0) {
        result = check_without_pool(self, from, &whole);
    }
    for (size_t i = turn; !result && i < (rows == 1 ? 1 : COUNT_OF(cuts)); i += levels) {
        cpu_force(self->cpu.device, level, cuts[i].threads);
        result = status_context(play_and_compare(self, &self->cpu, from, cuts[i].chunk_rows, &whole, SAME_BITS),
                                "other bits on %d threads in chunks of %d", cuts[i].threads, cuts[i].chunk_rows);
    }
    outcome_free(&whole);
    return status_context(result, "%s", cpu_level_name(level));
}

static status check(session *self, const scene *from) {
    status result = STATUS_OK;
    outcome expected;
    outcome_start(&expected, from);
    if (self->on_gpu) {
        result = status_context(runner_play(&self->cpu, from, from->step.rows, &expected), "the CPU twin");
        result = result ? result : play_and_compare(self, &self->cuda, from, from->step.rows, &expected, WITHIN_BF16);
    } else if (self->subject.kind == BACKEND_CUDA) {
        from->shape->operation->reference(from, &expected);
        result = play_and_compare(self, &self->cpu, from, from->step.rows, &expected, WITHIN_F32);
    } else {
        from->shape->operation->reference(from, &expected);
        for (cpu_level level = 0; !result && level <= cpu_best_level(); level++) {
            if (!IS_THINNED || level == self->passed % (cpu_best_level() + 1)) {
                result = check_cpu_level(self, from, level, &expected);
            }
        }
    }
    outcome_free(&expected);
    return result;
}

static status time_scene(runner *on, const scene *from) {
    double seconds;
    TRY(runner_time(on, from, &seconds));
    printf("%-52s %10.1f us %8.1f GB/s %8.3f TFLOP/s\n", from->name.ptr, seconds * 1e6, from->bytes / seconds / 1e9,
           from->flops / seconds / 1e12);
    return STATUS_OK;
}

static void run_shape(session *self, const shape *from) {
    runner *subject = self->on_gpu ? &self->cuda : &self->cpu;
    char *name = str_format("%s %s", from->operation->name, from->name);
    bool wanted = strstr(name, self->filter) && runner_supports(self->subject.kind, from) &&
                  self->shapes >= self->shapes_done && self->shapes % self->parts == self->part;
    free(name);
    int32_t variants = MAX_OF(from->variants, 1), stride = IS_THINNED && !self->on_gpu && variants > 2 ? 2 : 1;
    for (int32_t i = self->shapes++ % stride; wanted && i < variants; i += stride) {
        scene current;
        scene_build(&current, from, from->first_variant + i, self->subject);
        snprintf(self->playing, sizeof self->playing, "%s%s%s", current.name.ptr,
                 self->on_gpu && current.method.len ? "; " : "",
                 self->on_gpu && current.method.len ? current.method.ptr : "");
        alarm(self->on_gpu && !self->times ? GPU_CASE_SECONDS : 0);
        status result = self->times ? time_scene(subject, &current) : check(self, &current);
        alarm(0);
        if (result) {
            printf("FAIL %s: %s\n", self->playing, result->message);
        }
        if (result && !runner_still_works(subject)) {
            _exit(EXIT_FAILURE);
        }
        *self->playing = '\0';
        self->failed += result != STATUS_OK;
        self->passed += result == STATUS_OK;
        status_free(result);
        scene_free(&current);
    }
}

static void run_table(session *self, const char *title, const shape *table) {
    int reported = self->passed + self->failed;
    for (const shape *from = table; from->operation; from++) {
        run_shape(self, from);
        int cases = self->passed + self->failed - reported;
        if (!self->times && cases && from[1].operation != from->operation) {
            printf("%-8s %-8s %4d cases; the worst passing row is at %.0f%% of its bound\n", title,
                   from->operation->name, cases, 100 * self->worst);
            reported += cases;
            self->worst = 0;
        }
    }
}

static void run_all(session *self) {
    if (self->times) {
        run_table(self, "timed", TIMED_SHAPES);
        return;
    }
    run_table(self, "plain", PLAIN_SHAPES);
    run_table(self, "adapted", ADAPTED_SHAPES);
    run_table(self, "fp8", FP8_SHAPES);
    run_table(self, "family", FAMILY_SHAPES);
    run_table(self, "function", FUNCTION_SHAPES);
    run_table(self, "context", ATTENTION_SHAPES);
    run_table(self, "latent", LATENT_SHAPES);
    run_table(self, "state", DELTA_SHAPES);
    run_table(self, "packed", PACKED_SHAPES);
    run_table(self, "moe", EXPERTS_SHAPES);
    run_table(self, "drafts", DRAFT_SHAPES);
}

static bool parse_arguments(session *self, int count, char **arguments) {
    const char *subject = count > 1 ? arguments[1] : "";
    self->on_gpu = strcmp(subject, "cuda") == 0;
    self->subject.kind = self->on_gpu || strcmp(subject, "twin") == 0 ? BACKEND_CUDA : BACKEND_CPU;
    for (int i = 2; i < count; i++) {
        if (strcmp(arguments[i], "--time") == 0) {
            self->times = true;
        } else if (strncmp(arguments[i], "--part=", strlen("--part=")) == 0) {
            char *end;
            self->part = (int)strtol(arguments[i] + strlen("--part="), &end, 10) - 1;
            self->parts = *end == '/' ? (int)strtol(end + 1, NULL, 10) : 0;
        } else if (*self->filter || arguments[i][0] == '-') {
            return false;
        } else {
            self->filter = arguments[i];
        }
    }
    return self->part >= 0 && self->part < self->parts &&
           (self->subject.kind == BACKEND_CUDA || strcmp(subject, "cpu") == 0);
}

static void run_child(session *self) {
    self->cpu = self->cuda = (runner){0};
    self->shapes = 0;
    *self->playing = '\0';
    status result = runner_open(&self->cpu, BACKEND_CPU);
    if (!result && self->on_gpu) {
        result = runner_open(&self->cuda, BACKEND_CUDA);
        self->subject = self->cuda.facts;
    }
    if (result) {
        printf("FAIL %s\n", result->message);
        self->failed++;
        status_free(result);
    } else {
        run_all(self);
    }
    runner_close(&self->cuda);
    runner_close(&self->cpu);
}

/* Returns whether a case ended the child, so that others are left to play. */
static bool run_in_child(session *self) {
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_child(self);
        exit(EXIT_SUCCESS);
    }
    int ending = 0;
    if (child > 0 && waitpid(child, &ending, 0) == child && ending == 0) {
        return false;
    }
    printf("FAIL %s: %s\n", *self->playing ? self->playing : "outside any case",
           !WIFSIGNALED(ending)          ? "the process ended"
           : WTERMSIG(ending) == SIGALRM ? "it hangs"
                                         : strsignal(WTERMSIG(ending)));
    self->failed++;
    self->shapes_done = self->shapes;
    return *self->playing;
}

int main(int count, char **arguments) {
    session *self = mmap(NULL, sizeof *self, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (self == MAP_FAILED) {
        perror("mmap");
        return EXIT_FAILURE;
    }
    *self = (session){.filter = "", .parts = 1, .subject = {.multiplies_fp8 = true, .has_hopper_tiles = true}};
    if (!parse_arguments(self, count, arguments)) {
        fprintf(stderr, "usage: kernels cpu|cuda|twin [--time] [--part=I/N] [PART_OF_A_NAME]\n");
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    log_setup("kernels", LOG_LEVEL_WARNING);
    for (cpu_level level = 0; self->subject.kind == BACKEND_CPU && !self->times && level < CPU_LEVEL_COUNT; level++) {
        printf("%s: %s\n", cpu_level_name(level), level <= cpu_best_level() ? "tested" : "not on this processor");
    }
    bool is_unfinished = true;
    for (int children = 0; is_unfinished && children < MAX_CHILDREN; children++) {
        is_unfinished = run_in_child(self);
    }
    printf("%d passed, %d failed%s\n", self->passed, self->failed,
           is_unfinished ? ", and the rest were not played" : "");
    return self->failed || !self->passed ? EXIT_FAILURE : EXIT_SUCCESS;
}
