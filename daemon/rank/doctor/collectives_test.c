#include "daemon/rank/doctor/collectives_test.h"

#include <stdatomic.h>
#include <uv.h>

#include "daemon/rank/doctor/collective_case.h"
#include "lib/base/mem.h"

enum {
    TIMING_NS = 10000000, /* for one cell of the table, unless a single collective takes longer */
    MAX_REPEATS = 256,
    ODD_COUNT = 1009, /* for each rank, in the check that is made in f32 */
    NAME_COLUMNS = 16,
};

static const int32_t SIZES_IN_ROWS[] = {1, 32, CASE_MAX_ROWS};

typedef struct {
    const char *name, *phase;
    collective_case model;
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
    case_fixture fixture;
    report_line_writer *write_line;
    strbuf line;
    status first_wrong; /* of this rank's results */
} collectives_test;

static void end_line(collectives_test *self) {
    const backend_options *options = self->fixture.options;
    if (backend_world_rank(options) == 0) {
        self->write_line(options->host.context, strbuf_view(&self->line));
    }
    strbuf_truncate(&self->line, 0);
}

/* Gives every rank the largest of their numbers. No rank leaves before all have come. */
static status agree_on_most(const collectives_test *self, uint64_t *number) {
    const backend_options *options = self->fixture.options;
    const char *phase = atomic_exchange(&self->fixture.progress->phase, "waiting for the other ranks");
    uint64_t *all = mem_alloc(backend_world_size(options), sizeof *all);
    status error = options->host.all_gather(options->host.context, all, number, sizeof *number);
    for (int32_t rank = 0; rank < backend_world_size(options); rank++) {
        *number = MAX_OF(*number, all[rank]);
    }
    free(all);
    self->fixture.progress->phase = phase;
    return error;
}

static status barrier(const collectives_test *self) {
    return agree_on_most(self, &(uint64_t){0});
}

static status check(collectives_test *self, collective_case *tested, const char *name, uint64_t *any_wrong) {
    status wrong = STATUS_OK;
    TRY(collective_case_check(tested, &wrong));
    *any_wrong |= wrong != STATUS_OK;
    if (self->first_wrong) {
        status_free(wrong);
    } else {
        self->first_wrong = status_context(wrong, "%s of %zu bytes gave a wrong result", name, tested->bytes);
    }
    return STATUS_OK;
}

static status time_repeats(const collectives_test *self, collective_case *tested, uint64_t repeats,
                           uint64_t *slowest_ns) {
    TRY(collective_case_prepare(tested, (int32_t)repeats));
    TRY(barrier(self));
    uint64_t start_ns = uv_hrtime();
    TRY(collective_case_run(tested));
    *slowest_ns = MAX_OF(uv_hrtime() - start_ns, 1);
    return agree_on_most(self, slowest_ns);
}

/* The repeats follow from a time on which the ranks have agreed, so all make the same calls. */
static status add_timing(collectives_test *self, collective_case *tested, strbuf *cells) {
    uint64_t elapsed_ns;
    TRY(time_repeats(self, tested, 1, &elapsed_ns));
    uint64_t repeats = MIN_OF(TIMING_NS / elapsed_ns, (uint64_t)MAX_REPEATS);
    TRY(repeats > 1 ? time_repeats(self, tested, repeats, &elapsed_ns) : STATUS_OK);
    double each_ns = (double)elapsed_ns / tested->repeats;
    strbuf_printf(cells, "  %9.1f us %7.3f GB/s", each_ns / 1000, (double)tested->bytes / each_ns);
    return STATUS_OK;
}

/* A library picks its method by size, so each is checked, which also warms it up. */
static status try_each_size(collectives_test *self, collective_case *tested, const char *name, strbuf *cells,
                            uint64_t *any_wrong) {
    int32_t ranks = collective_case_ranks(tested).count;
    if (!tested->fused) {
        tested->type = DTYPE_F32;
        tested->bytes = (size_t)ranks * ODD_COUNT * sizeof(float);
        TRY(check(self, tested, name, any_wrong));
    }
    tested->type = tested->fused ? backend_activation_type(self->fixture.interface->kind) : DTYPE_BF16;
    for (size_t i = 0; i < COUNT_OF(SIZES_IN_ROWS); i++) {
        tested->bytes = (size_t)SIZES_IN_ROWS[i] * CASE_ROW_BYTES;
        TRY(check(self, tested, name, any_wrong));
        TRY(ranks > 1 ? add_timing(self, tested, cells) : STATUS_OK);
    }
    return agree_on_most(self, any_wrong);
}

static status test_row(collectives_test *self, const table_row *row, bool all_stages) {
    collective_case tested = row->model;
    tested.fixture = &self->fixture;
    tested.all_stages = all_stages;
    self->fixture.progress->phase = row->phase;
    strbuf_printf(&self->line, "%-*s", NAME_COLUMNS, row->name);
    if (tested.kind == COLLECTIVE_SEND && collective_case_ranks(&tested).count == 1) {
        strbuf_printf(&self->line, "needs two ranks");
        return STATUS_OK;
    }
    strbuf cells = {0};
    uint64_t any_wrong = 0;
    status error = try_each_size(self, &tested, row->name, &cells, &any_wrong);
    strbuf_printf(&self->line, "%-*s%s", cells.len ? 6 : 0, any_wrong ? "WRONG" : "ok", strbuf_view(&cells).ptr);
    strbuf_free(&cells);
    return error;
}

static void write_heading(collectives_test *self, bool all_stages) {
    const backend_options *options = self->fixture.options;
    int32_t ranks = all_stages ? backend_world_size(options) : options->tp_size;
    bool is_whole = ranks == backend_world_size(options);
    strbuf_printf(&self->line, "\nCollectives on %d %s rank%s%s\n%-*sresult", ranks,
                  backend_name(self->fixture.interface->kind), ranks == 1 ? "" : "s",
                  all_stages ? ", across the stages"
                  : is_whole ? ""
                             : ", in each stage at once",
                  NAME_COLUMNS, "collective");
    for (size_t i = 0; i < COUNT_OF(SIZES_IN_ROWS) && ranks > 1; i++) {
        strbuf_printf(&self->line, "  %21d KiB", SIZES_IN_ROWS[i] * CASE_ROW_BYTES / 1024);
    }
    end_line(self);
}

static status test_table(collectives_test *self, bool all_stages) {
    write_heading(self, all_stages);
    for (const table_row *row = ROWS; row < ROWS + COUNT_OF(ROWS); row++) {
        if (!row->model.fused || !all_stages) {
            TRY(test_row(self, row, all_stages));
            end_line(self);
        }
    }
    return STATUS_OK;
}

static status write_method(collectives_test *self) {
    const case_fixture *fixture = &self->fixture;
    backend_device device = {0};
    TRY(fixture->interface->describe(fixture->device, &device));
    strbuf_printf(&self->line, "The fused reduce uses %s.",
                  fixture->options->tp_size == 1            ? "no exchange, since a stage has one rank"
                  : fixture->interface->kind == BACKEND_CPU ? "sockets"
                  : device.peer_collectives                 ? "peer memory for small sizes, and NCCL for large ones"
                                                            : "NCCL");
    end_line(self);
    return STATUS_OK;
}

static status test_all(collectives_test *self) {
    const backend_options *options = self->fixture.options;
    self->fixture.progress->phase = "opening the device";
    TRY(case_fixture_open(&self->fixture));
    TRY(backend_world_size(options) > options->tp_size ? test_table(self, true) : STATUS_OK);
    TRY(test_table(self, false));
    return write_method(self);
}

static status verdict(const collectives_test *self) {
    if (!self->first_wrong) {
        return STATUS_OK;
    }
    return status_fail(STATUS_DEVICE, "%s. Do not serve from this world. %s", self->first_wrong->message,
                       self->fixture.interface->kind == BACKEND_CPU
                           ? "Test the memory and the network of its machines"
                           : "Try world.collectives = nccl and NCCL_P2P_DISABLE=1, turn off ACS and the IOMMU, and "
                             "look for Xid errors in dmesg");
}

status collectives_test_run(const model_options *options, report_line_writer *write_line) {
    collectives_test *self = mem_alloc(1, sizeof *self);
    self->fixture.interface = options->interface;
    self->fixture.options = &options->backend;
    self->fixture.progress = options->progress;
    self->write_line = write_line;
    /* After an error the device stays open, as a model's does: closing it could wait for ranks that never come. */
    TRY(test_all(self)); /* NOLINT(clang-analyzer-unix.Malloc): the process can only be ended */
    options->progress->phase = "closing the device";
    case_fixture_close(&self->fixture);
    options->progress->phase = "examined";
    /* A failure ends all ranks, so it waits until the report is out and no device is in use. */
    status error = barrier(self);
    error = error ? error : verdict(self);
    status_free(self->first_wrong);
    strbuf_free(&self->line);
    free(self);
    return error;
}
