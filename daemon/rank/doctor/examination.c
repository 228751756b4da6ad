#include "daemon/rank/doctor/examination.h"

#include <stdatomic.h>
#include <uv.h>

#include "daemon/rank/doctor/trial.h"
#include "lib/base/mem.h"

enum {
    TIMING_NS = 10000000, /* for one cell of the table, unless a single collective takes longer */
    MAX_REPEATS = 256,
    ODD_COUNT = 1009, /* for each rank, in the check that is made in f32 */
    NAME_COLUMNS = 16,
};

static const int32_t SIZES_IN_ROWS[] = {1, 32, TRIAL_MAX_ROWS};

typedef struct {
    const char *name, *stage;
    trial model;
} table_row;

#define ROW(name, ...)                                                                                                 \
    {                                                                                                                  \
        name, "examining " name, {                                                                                     \
            __VA_ARGS__                                                                                                \
        }                                                                                                              \
    }
static const table_row ROWS[] = {
    ROW("all-reduce sum", .reduction = REDUCTION_SUM),
    ROW("all-reduce avg", .reduction = REDUCTION_AVG),
    ROW("all-reduce min", .reduction = REDUCTION_MIN),
    ROW("all-reduce max", .reduction = REDUCTION_MAX),
    ROW("all-reduce prod", .reduction = REDUCTION_PROD),
    ROW("all-gather", .kind = COLLECTIVE_ALL_GATHER),
    ROW("reduce-scatter", .kind = COLLECTIVE_REDUCE_SCATTER),
    ROW("broadcast", .kind = COLLECTIVE_BROADCAST),
    ROW("send/receive", .kind = COLLECTIVE_SEND),
    ROW("fused reduce", .fused = true),
};

typedef struct {
    trial_bench bench;
    examination_tell *tell;
    strbuf line;
    status first_wrong; /* of this rank's results */
} examination;

static void end_line(examination *self) {
    const backend_options *options = self->bench.options;
    if (backend_global_rank(options) == 0) {
        self->tell(options->host.context, strbuf_view(&self->line));
    }
    strbuf_truncate(&self->line, 0);
}

/* Gives every rank the largest of their numbers. No rank leaves before all have come. */
static status agree_on_most(const examination *self, uint64_t *number) {
    const backend_options *options = self->bench.options;
    const char *stage = atomic_exchange(&self->bench.progress->stage, "waiting for the other ranks");
    uint64_t *all = mem_alloc(backend_global_size(options), sizeof *all);
    status error = options->host.all_gather(options->host.context, all, number, sizeof *number);
    for (int32_t rank = 0; rank < backend_global_size(options); rank++) {
        *number = MAX_OF(*number, all[rank]);
    }
    free(all);
    self->bench.progress->stage = stage;
    return error;
}

static status meet(const examination *self) {
    return agree_on_most(self, &(uint64_t){0});
}

static status check(examination *self, trial *attempt, const char *name, uint64_t *any_wrong) {
    status wrong = STATUS_OK;
    TRY(trial_check(attempt, &wrong));
    *any_wrong |= wrong != STATUS_OK;
    if (self->first_wrong) {
        status_free(wrong);
    } else {
        self->first_wrong = status_context(wrong, "%s of %zu bytes gave a wrong result", name, attempt->bytes);
    }
    return STATUS_OK;
}

static status time_repeats(const examination *self, trial *attempt, uint64_t repeats, uint64_t *slowest_ns) {
    TRY(trial_prepare(attempt, (int32_t)repeats));
    TRY(meet(self));
    uint64_t start_ns = uv_hrtime();
    TRY(trial_run(attempt));
    *slowest_ns = MAX_OF(uv_hrtime() - start_ns, 1);
    return agree_on_most(self, slowest_ns);
}

/* The repeats follow from a time on which the ranks have agreed, so all make the same calls. */
static status add_timing(examination *self, trial *attempt, strbuf *cells) {
    uint64_t elapsed_ns;
    TRY(time_repeats(self, attempt, 1, &elapsed_ns));
    uint64_t repeats = MIN_OF(TIMING_NS / elapsed_ns, (uint64_t)MAX_REPEATS);
    TRY(repeats > 1 ? time_repeats(self, attempt, repeats, &elapsed_ns) : STATUS_OK);
    double each_ns = (double)elapsed_ns / attempt->repeats;
    strbuf_printf(cells, "  %9.1f us %7.3f GB/s", each_ns / 1000, (double)attempt->bytes / each_ns);
    return STATUS_OK;
}

/* A library picks its method by size, so each is checked, which also warms it up. */
static status try_each_size(examination *self, trial *attempt, const char *name, strbuf *cells, uint64_t *any_wrong) {
    int32_t ranks = trial_ranks(attempt).count;
    if (!attempt->fused) {
        attempt->type = DTYPE_F32;
        attempt->bytes = (size_t)ranks * ODD_COUNT * sizeof(float);
        TRY(check(self, attempt, name, any_wrong));
    }
    attempt->type = attempt->fused ? backend_activation_type(self->bench.interface->kind) : DTYPE_BF16;
    for (size_t i = 0; i < COUNT_OF(SIZES_IN_ROWS); i++) {
        attempt->bytes = (size_t)SIZES_IN_ROWS[i] * TRIAL_ROW_BYTES;
        TRY(check(self, attempt, name, any_wrong));
        TRY(ranks > 1 ? add_timing(self, attempt, cells) : STATUS_OK);
    }
    return agree_on_most(self, any_wrong);
}

static status examine_row(examination *self, const table_row *row, bool all_stages) {
    trial attempt = row->model;
    attempt.bench = &self->bench;
    attempt.all_stages = all_stages;
    self->bench.progress->stage = row->stage;
    strbuf_printf(&self->line, "%-*s", NAME_COLUMNS, row->name);
    if (attempt.kind == COLLECTIVE_SEND && trial_ranks(&attempt).count == 1) {
        strbuf_printf(&self->line, "needs two ranks");
        return STATUS_OK;
    }
    strbuf cells = {0};
    uint64_t any_wrong = 0;
    status error = try_each_size(self, &attempt, row->name, &cells, &any_wrong);
    strbuf_printf(&self->line, "%-*s%s", cells.len ? 6 : 0, any_wrong ? "WRONG" : "ok", strbuf_view(&cells).ptr);
    strbuf_free(&cells);
    return error;
}

static void tell_heading(examination *self, bool all_stages) {
    const backend_options *options = self->bench.options;
    int32_t ranks = all_stages ? backend_global_size(options) : options->world_size;
    bool is_whole = ranks == backend_global_size(options);
    strbuf_printf(&self->line, "\nCollectives on %d %s rank%s%s\n%-*sresult", ranks,
                  backend_name(self->bench.interface->kind), ranks == 1 ? "" : "s",
                  all_stages ? ", across the stages"
                  : is_whole ? ""
                             : ", in each stage at once",
                  NAME_COLUMNS, "collective");
    for (size_t i = 0; i < COUNT_OF(SIZES_IN_ROWS) && ranks > 1; i++) {
        strbuf_printf(&self->line, "  %21d KiB", SIZES_IN_ROWS[i] * TRIAL_ROW_BYTES / 1024);
    }
    end_line(self);
}

static status examine_table(examination *self, bool all_stages) {
    tell_heading(self, all_stages);
    for (const table_row *row = ROWS; row < ROWS + COUNT_OF(ROWS); row++) {
        if (!row->model.fused || !all_stages) {
            TRY(examine_row(self, row, all_stages));
            end_line(self);
        }
    }
    return STATUS_OK;
}

static status tell_method(examination *self) {
    const trial_bench *bench = &self->bench;
    backend_device device = {0};
    TRY(bench->interface->describe(bench->device, &device));
    strbuf_printf(&self->line, "The fused reduce uses %s.",
                  bench->options->world_size == 1         ? "no exchange, since a stage has one rank"
                  : bench->interface->kind == BACKEND_CPU ? "sockets"
                  : device.peer_collectives               ? "peer memory for small sizes, and NCCL for large ones"
                                                          : "NCCL");
    end_line(self);
    return STATUS_OK;
}

static status examine(examination *self) {
    const backend_options *options = self->bench.options;
    self->bench.progress->stage = "opening the device";
    TRY(trial_bench_open(&self->bench));
    TRY(backend_global_size(options) > options->world_size ? examine_table(self, true) : STATUS_OK);
    TRY(examine_table(self, false));
    return tell_method(self);
}

static status verdict(const examination *self) {
    if (!self->first_wrong) {
        return STATUS_OK;
    }
    return status_fail(STATUS_DEVICE, "%s. Do not serve from this world. %s", self->first_wrong->message,
                       self->bench.interface->kind == BACKEND_CPU
                           ? "Test the memory and the network of its machines"
                           : "Try world.collectives = nccl and NCCL_P2P_DISABLE=1, turn off ACS and the IOMMU, and "
                             "look for Xid errors in dmesg");
}

status examination_run(const model_options *options, examination_tell *tell) {
    examination *self = mem_alloc(1, sizeof *self);
    self->bench.interface = options->interface;
    self->bench.options = &options->backend;
    self->bench.progress = options->progress;
    self->tell = tell;
    /* After an error the device stays open, as a model's does: closing it could wait for ranks that never come. */
    TRY(examine(self)); /* NOLINT(clang-analyzer-unix.Malloc): the process can only be ended */
    options->progress->stage = "closing the device";
    trial_bench_close(&self->bench);
    options->progress->stage = "examined";
    /* A failure ends all ranks, so it waits until the report is out and no device is in use. */
    status error = meet(self);
    error = error ? error : verdict(self);
    status_free(self->first_wrong);
    strbuf_free(&self->line);
    free(self);
    return error;
}
