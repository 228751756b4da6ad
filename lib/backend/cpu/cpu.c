#include "lib/backend/cpu/cpu.h"

#include <assert.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/backend/cpu/machine.h"
#include "lib/backend/cpu/state.h"
#include "lib/base/mem.h"

/* A step with fewer multiplications is over before other threads would have woken. */
enum { MIN_SHARED_MULTIPLY_ADDS = 4 << 20 };

struct mapping {
    mapping *next;
    void *start;
    size_t bytes;
    bool returned; /* by return_buffer, and not taken since */
};

static int32_t collectives_version(void) {
    return 0;
}

static status describe(backend *self, backend_device *out) {
    (void)self;
    TRY(machine_describe(out, ""));
    out->multiplies_fp8 = true; /* in float32, but on the same codes as a GPU */
    return STATUS_OK;
}

static status list_devices(backend_device *devices, int32_t *count) {
    *count = 1;
    return describe(NULL, devices);
}

static void release_step_memory(backend *self) {
    free(self->scratch);
    self->scratch = NULL;
    free(self->output_rows);
    self->output_rows = NULL;
    free(self->pooled_sequences);
    self->pooled_sequences = NULL;
    for (size_t i = 0; i < COUNT_OF(self->results); i++) {
        free(self->results[i].items);
        self->results[i].items = NULL;
        free(self->results[i].vectors);
        self->results[i].vectors = NULL;
        free(self->results[i].outcomes);
        self->results[i].outcomes = NULL;
    }
    cpu_drafts_free(self);
}

static void close_backend(backend *self) {
    while (self->mappings) {
        mapping *first = self->mappings;
        self->mappings = first->next;
        munmap(first->start, first->bytes);
        free(first);
    }
    release_step_memory(self);
    peers_close(&self->peers);
    free(self);
}

static int32_t choose_thread_count(int32_t ranks_on_device) {
    const char *requested = getenv("OMP_NUM_THREADS");
    if (requested && *requested) {
        return omp_get_max_threads();
    }
    int32_t share = machine_core_count("") / MAX_OF(ranks_on_device, 1);
    return MAX_OF(share, 1);
}

static status open_backend(backend **out, const backend_options *options) {
    backend *self = mem_alloc(1, sizeof *self);
    cpu_level level = cpu_best_level();
    self->kernels = cpu_kernels_for(level);
    self->threads = choose_thread_count(options->ranks_on_device);
    self->is_last_stage = !options->later_stages;
    status result = peers_open(&self->peers, options);
    if (result) {
        close_backend(self);
        return result;
    }
    if (options->host.log) {
        options->host.log(LOG_LEVEL_INFO, "computing on %d CPU thread%s with %s instructions", self->threads,
                          self->threads == 1 ? "" : "s", cpu_level_name(level));
        options->host.log(LOG_LEVEL_INFO, "collectives: %s",
                          backend_world_size(options) == 1 ? "none, since there is one rank" : "over sockets");
    }
    *out = self;
    return STATUS_OK;
}

int32_t cpu_thread_count(const backend *self) {
    return self->threads;
}

void cpu_force(backend *self, cpu_level level, int32_t threads) {
    assert(level <= cpu_best_level() && threads > 0);
    self->kernels = cpu_kernels_for(level);
    self->threads = threads;
    self->threads_forced = true;
    self->pass = NULL;
}

/* Pages are committed when first written, so KV costs only what has been used. */
static status allocate(backend *self, void **out, size_t bytes) {
    bytes = MAX_OF(bytes, 1);
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
        return status_fail(STATUS_LIMIT, "cannot allocate %zu MiB of memory", bytes / MIB);
    }
    self->mappings = mem_copy(&(mapping){self->mappings, start, bytes, false}, 1, sizeof(mapping));
    *out = start;
    return STATUS_OK;
}

static status take_buffer(backend *self, void **out, size_t bytes) {
    for (mapping *candidate = self->mappings; candidate; candidate = candidate->next) {
        if (candidate->returned && candidate->bytes >= bytes) {
            candidate->returned = false;
            *out = memset(candidate->start, 0, bytes);
            return STATUS_OK;
        }
    }
    if (self->submitted) {
        return status_fail(STATUS_INVALID, "no free communication buffer has %zu bytes, and none is made while serving",
                           bytes);
    }
    return allocate(self, out, bytes);
}

static void return_buffer(backend *self, void *buffer) {
    for (mapping *candidate = self->mappings; candidate; candidate = candidate->next) {
        candidate->returned |= candidate->start == buffer;
    }
}

/* Every step streams all the weights, which is faster with fewer address translations. It is only a hint. */
static void prefer_huge_pages(const backend_piece *piece) {
    size_t offset = (uintptr_t)piece->to % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)piece->to - offset, piece->bytes + offset, MADV_HUGEPAGE);
}

static status load(backend *self, const backend_piece *pieces, size_t count, backend_reader *reader, void *context) {
    for (size_t i = 0; i < count; i++) {
        prefer_huge_pages(&pieces[i]);
    }
    _Atomic(status) first_error = STATUS_OK;
#pragma omp parallel for schedule(dynamic) num_threads(self->threads)
    for (size_t i = 0; i < count; i++) {
        status none = STATUS_OK;
        status error = atomic_load(&first_error) ? STATUS_OK : reader(context, i, pieces[i].to);
        if (error && !atomic_compare_exchange_strong(&first_error, &none, error)) {
            status_free(error);
        }
    }
    return atomic_load(&first_error);
}

/* The CPU's kernels read a matrix as it was loaded. */
static status arrange(backend *self, const matrix *first, int32_t count) {
    (void)self, (void)first, (void)count;
    return STATUS_OK;
}

/* Steps finish within `submit`, so there is never earlier work to wait for. */
static status copy(backend *self, void *to, const void *from, size_t bytes) {
    (void)self;
    if (bytes) {
        memcpy(to, from, bytes);
    }
    return STATUS_OK;
}

static status prepare(backend *self, const backend_limits *limits, backend_pass *pass, void *context) {
    release_step_memory(self);
    self->pass = NULL;
    self->limits = *limits;
    self->scratch_bytes = BACKEND_ALIGN_BYTES;
    for (int32_t i = 0; i < limits->drafting.pass_count; i++) {
        TRY(limits->drafting.pass(limits->drafting.context, i));
    }
    self->multiply_adds_per_row = 0;
    TRY(pass(context));
    self->scratch = aligned_alloc(BACKEND_ALIGN_BYTES, ROUND_UP(self->scratch_bytes, BACKEND_ALIGN_BYTES));
    if (!self->scratch) {
        return status_fail(STATUS_LIMIT, "cannot allocate %zu MiB of scratch memory", self->scratch_bytes / MIB);
    }
    for (size_t i = 0; i < COUNT_OF(self->results); i++) {
        self->results[i].items = mem_alloc(limits->max_outputs, sizeof(batch_result));
        self->results[i].vectors = mem_alloc((size_t)limits->max_sequences * limits->vector_width, sizeof(float));
        self->results[i].outcomes = mem_alloc(limits->max_sequences, sizeof(batch_outcome));
    }
    cpu_drafts_prepare(self);
    self->pooled_sequences = mem_alloc(limits->max_sequences, sizeof *self->pooled_sequences);
    self->output_rows = mem_alloc(limits->max_outputs, sizeof *self->output_rows);
    self->pass = pass;
    self->pass_context = context;
    return STATUS_OK;
}

/* What `submit` or `sample_late` has to do. */
typedef struct {
    backend *self;
    const batch *step;
    const sample_op *late; /* NULL for `submit` */
} step_part;

static status run_part(void *context) {
    const step_part *part = context;
    backend *self = part->self;
    bool settles = self->drafts.needs.settles;
    if (part->late) {
        cpu_take_batch(self, settles ? &self->drafts.settled : part->step);
        cpu_sample_late(self, part->late);
    } else {
        cpu_take_batch(self, settles ? cpu_settle(self, part->step) : part->step);
        TRY(self->pass(self->pass_context));
    }
    bool has_sampled = part->late || !part->step->samples_late;
    return has_sampled && self->drafts.needs.accepts ? cpu_accept_and_draft(self, part->step) : STATUS_OK;
}

static status run_step(backend *self, const batch *step, const sample_op *late) {
    bool shared = self->threads_forced || self->multiply_adds_per_row * step->rows >= MIN_SHARED_MULTIPLY_ADDS;
    status result =
        thread_pool_lead(&self->thread_pool, shared ? self->threads : 1, run_part, &(step_part){self, step, late});
    self->step = NULL;
    return result;
}

static status submit(backend *self, const batch *step) {
    assert(self->pass);
    TRY(step_check(&self->limits, step));
    self->drafts.needs = drafts_needs_of(&self->limits, step);
    cpu_results *results = cpu_current_results(self);
    results->count = self->is_last_stage ? step->output_count : 0;
    results->outcome_count = self->drafts.needs.reports ? step->sequence_count : 0;
    results->touched_experts = 0;
    TRY(run_step(self, step, NULL));
    self->submitted += !step->samples_late;
    return STATUS_OK;
}

static status sample_late(backend *self, const batch *step, const sample_op *op) {
    TRY(run_step(self, step, op));
    self->submitted++;
    return STATUS_OK;
}

static status collect(backend *self, const batch_result **results, int32_t *count) {
    if (self->collected == self->submitted) {
        return status_fail(STATUS_INVALID, "there is no step to collect");
    }
    size_t index = self->collected % BACKEND_STEPS_IN_FLIGHT;
    *results = self->results[index].items;
    *count = self->results[index].count;
    self->touched_experts += self->results[index].touched_experts;
    self->collected++;
    return STATUS_OK;
}

static uint64_t touched_experts(backend *self) {
    return self->touched_experts;
}

static const float *vectors(backend *self) {
    return self->results[(self->collected - 1) % BACKEND_STEPS_IN_FLIGHT].vectors;
}

static const batch_outcome *outcomes(backend *self, int32_t *count) {
    const cpu_results *results = &self->results[(self->collected - 1) % BACKEND_STEPS_IN_FLIGHT];
    *count = results->outcome_count;
    return results->outcomes;
}

static status collective(backend *self, const collective_op *op) {
    return peers_run(&self->peers, op);
}

const backend_interface cpu_backend = {
    .abi = BACKEND_ABI,
    .kind = BACKEND_CPU,
    .collectives_version = collectives_version,
    .list_devices = list_devices,
    .open = open_backend,
    .close = close_backend,
    .describe = describe,
    .allocate = allocate,
    .take_buffer = take_buffer,
    .return_buffer = return_buffer,
    .load = load,
    .arrange = arrange,
    .write = copy,
    .upload = copy,
    .read = copy,
    .prepare = prepare,
    .submit = submit,
    .sample_late = sample_late,
    .collect = collect,
    .touched_experts = touched_experts,
    .vectors = vectors,
    .outcomes = outcomes,
    .collective = collective,
    .embed = cpu_embed,
    .gemm = cpu_gemm,
    .quantize = cpu_quantize,
    .wide_norm = cpu_wide_norm,
    .attend = cpu_attend,
    .latent = cpu_latent,
    .delta = cpu_delta,
    .join = cpu_join,
    .copy = cpu_copy,
    .folds_shared_expert = cpu_folds_shared_expert,
    .route = cpu_route,
    .experts = cpu_experts,
    .reduce = cpu_reduce,
    .relay = cpu_relay,
    .pooling = cpu_pooling,
    .sample = cpu_sample,
};
