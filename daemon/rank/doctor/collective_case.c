#include "daemon/rank/doctor/collective_case.h"

#include <string.h>

#include "lib/base/mem.h"

enum { MAX_DECODE_ROWS = 32 };

static const float NORM_EPSILON = 1e-5F;

status case_fixture_open(case_fixture *self) {
    const backend_interface *calls = self->interface;
    size_t bytes = (size_t)(CASE_MAX_ROWS + self->options->tp_size) * CASE_ROW_BYTES;
    self->staging = mem_alloc(bytes, 1);
    TRY(calls->open(&self->device, self->options));
    TRY(calls->take_buffer(self->device, &self->data, bytes));
    TRY(calls->take_buffer(self->device, &self->output, bytes));
    TRY(calls->take_buffer(self->device, &self->residual, bytes));
    return calls->allocate(self->device, &self->norm, CASE_ROW_BYTES);
}

void case_fixture_close(case_fixture *self) {
    self->interface->close(self->device);
    free(self->staging);
}

/* The shape of a case. */

rank_group collective_case_ranks(const collective_case *self) {
    const backend_options *options = self->fixture->options;
    return self->all_stages ? (rank_group){0, backend_world_size(options)}
                            : (rank_group){options->stage * options->tp_size, options->tp_size};
}

static int32_t own_place(const collective_case *self) {
    return backend_world_rank(self->fixture->options) - collective_case_ranks(self).first;
}

/* Between stages, rows go to the same rank of the next one. */
static int32_t ring_stride(const collective_case *self) {
    const backend_options *options = self->fixture->options;
    return collective_case_ranks(self).count > options->tp_size ? options->tp_size : 1;
}

static int32_t ring_neighbour(const collective_case *self, int32_t direction) {
    int32_t ranks = collective_case_ranks(self).count;
    return (own_place(self) + ranks + direction * ring_stride(self)) % ranks;
}

static int32_t parts_of(const collective_case *self) {
    bool is_split = self->kind == COLLECTIVE_ALL_GATHER || self->kind == COLLECTIVE_REDUCE_SCATTER;
    return is_split ? collective_case_ranks(self).count : 1;
}

/* The elements of one part. Those of whole rows stay aligned, as a model's are. */
static size_t part_count(const collective_case *self) {
    size_t bytes = self->bytes / parts_of(self);
    return (self->bytes % CASE_ROW_BYTES ? bytes : bytes - bytes % 16) / dtype_size(self->type);
}

static int32_t row_count(const collective_case *self) {
    return (int32_t)(self->bytes / CASE_ROW_BYTES);
}

static int32_t row_width(const collective_case *self) {
    return (int32_t)(CASE_ROW_BYTES / dtype_size(self->type));
}

/* Running it. */

static status exchange(const collective_case *self, collective_kind kind, void *data, int32_t peer) {
    collective_op op = {kind, self->all_stages, data, part_count(self), self->type, self->reduction, peer};
    return self->fixture->interface->collective(self->fixture->device, &op);
}

/* Every other rank receives first, since a send may wait. */
static status pass_round(const collective_case *self) {
    bool sends_first = own_place(self) / ring_stride(self) % 2 == 0;
    TRY(sends_first ? exchange(self, COLLECTIVE_SEND, self->fixture->data, ring_neighbour(self, 1)) : STATUS_OK);
    TRY(exchange(self, COLLECTIVE_RECEIVE, self->fixture->output, ring_neighbour(self, -1)));
    return sends_first ? STATUS_OK : exchange(self, COLLECTIVE_SEND, self->fixture->data, ring_neighbour(self, 1));
}

static status fused_pass(void *context) {
    const collective_case *self = context;
    case_fixture *fixture = self->fixture;
    reduce_op op = {.residual = fixture->residual,
                    .partial = fixture->data,
                    .width = row_width(self),
                    .norm = {.kind = NORM_RMS, .epsilon = NORM_EPSILON, .gains = fixture->norm},
                    .normed.values = fixture->output};
    for (int32_t i = 0; i < self->repeats; i++) {
        TRY(fixture->interface->reduce(fixture->device, &op));
        fixture->progress->ticks++;
    }
    return STATUS_OK;
}

/* Few rows are a decode step, which a GPU replays from a graph, and many are one prompt. */
static int32_t sequence_count(const collective_case *self) {
    return row_count(self) <= MAX_DECODE_ROWS ? row_count(self) : 1;
}

static status run_step(const collective_case *self) {
    static const int32_t ZEROS[CASE_MAX_ROWS];
    batch_sequence sequences[MAX_DECODE_ROWS];
    batch_output outputs[MAX_DECODE_ROWS];
    int32_t count = sequence_count(self), each = row_count(self) / count;
    for (int32_t i = 0; i < count; i++) {
        sequences[i] = (batch_sequence){.slot = i, .first_row = i * each, .rows = each, .adapter = ADAPTER_NONE};
        outputs[i] = (batch_output){.row = (i + 1) * each - 1, .slot = i, .target = BATCH_SAMPLE, .top_logprobs = -1};
    }
    batch step = {row_count(self), count, 0, count, ZEROS, sequences, .outputs = outputs};
    const batch_result *results;
    TRY(self->fixture->interface->submit(self->fixture->device, &step));
    return self->fixture->interface->collect(self->fixture->device, &results, &count);
}

static status await_device(const case_fixture *fixture) {
    float any;
    return fixture->interface->read(fixture->device, &any, fixture->data, sizeof any);
}

status collective_case_prepare(collective_case *self, int32_t repeats) {
    case_fixture *fixture = self->fixture;
    self->repeats = repeats;
    if (self->fused) {
        backend_limits limits = {
            .max_sequences = sequence_count(self), .max_rows = row_count(self), .max_outputs = sequence_count(self)};
        TRY(fixture->interface->prepare(fixture->device, &limits, fused_pass, self));
    }
    /* Zeros stay zeros however often they are combined, and no earlier result can pass for the next one. */
    memset(fixture->staging, 0, self->bytes);
    TRY(fixture->interface->write(fixture->device, fixture->data, fixture->staging, self->bytes));
    TRY(fixture->interface->write(fixture->device, fixture->output, fixture->staging, self->bytes));
    return await_device(fixture);
}

status collective_case_run(const collective_case *self) {
    if (self->fused) {
        return run_step(self);
    }
    int32_t root = collective_case_ranks(self).count - 1;
    for (int32_t i = 0; i < self->repeats; i++) {
        TRY(self->kind == COLLECTIVE_SEND ? pass_round(self) : exchange(self, self->kind, self->fixture->data, root));
        self->fixture->progress->ticks++;
    }
    return await_device(self->fixture);
}

/* Checking it. */

static status write_given(const collective_case *self, void *to, size_t count) {
    case_fixture *fixture = self->fixture;
    pattern_fill(fixture->staging, self->type, &fixture->given, 0, count);
    return fixture->interface->write(fixture->device, to, fixture->staging, count * dtype_size(self->type));
}

static bool is_reduction(const collective_case *self) {
    return self->kind == COLLECTIVE_ALL_REDUCE || self->kind == COLLECTIVE_REDUCE_SCATTER;
}

static void load_pattern_of(pattern *out, const collective_case *self, int32_t place) {
    rank_group among = collective_case_ranks(self);
    pattern_of_rank(out, among.first + place, among, is_reduction(self) ? self->reduction : REDUCTION_MAX);
}

/* The residual and the norm's weights are those of two ranks beyond the group. */
static status write_residual_and_norm(const collective_case *self) {
    case_fixture *fixture = self->fixture;
    rank_group among = collective_case_ranks(self);
    load_pattern_of(&fixture->given, self, among.count);
    TRY(write_given(self, fixture->residual, part_count(self)));
    pattern_reduced(&fixture->expected, among, REDUCTION_SUM, self->type);
    for (size_t i = 0; i < PATTERN_PERIOD; i++) {
        fixture->expected.values[i] += fixture->given.values[i];
    }
    load_pattern_of(&fixture->given, self, among.count + 1);
    return write_given(self, fixture->norm, row_width(self));
}

static status compare_part(const collective_case *self, int32_t part) {
    size_t count = part_count(self), first = part * count;
    const char *found = self->fixture->staging + first * dtype_size(self->type);
    return pattern_compare(found, self->type, &self->fixture->expected, first, count);
}

static status compare_result(const collective_case *self) {
    case_fixture *fixture = self->fixture;
    rank_group among = collective_case_ranks(self);
    if (self->fused) {
        return pattern_compare_normed(fixture->staging, self->type, &fixture->expected, &fixture->given,
                                      row_count(self), row_width(self), NORM_EPSILON);
    }
    if (is_reduction(self)) {
        pattern_reduced(&fixture->expected, among, self->reduction, self->type);
        return compare_part(self, self->kind == COLLECTIVE_REDUCE_SCATTER ? own_place(self) : 0);
    }
    int32_t sender = self->kind == COLLECTIVE_SEND ? ring_neighbour(self, -1) : among.count - 1;
    for (int32_t part = 0; part < parts_of(self); part++) {
        load_pattern_of(&fixture->expected, self, self->kind == COLLECTIVE_ALL_GATHER ? part : sender);
        TRY(compare_part(self, part));
    }
    return STATUS_OK;
}

status collective_case_check(collective_case *self, status *wrong) {
    case_fixture *fixture = self->fixture;
    TRY(collective_case_prepare(self, 1));
    load_pattern_of(&fixture->given, self, own_place(self));
    TRY(write_given(self, fixture->data, part_count(self) * parts_of(self)));
    TRY(self->fused ? write_residual_and_norm(self) : STATUS_OK);
    TRY(collective_case_run(self));
    const void *result = self->fused || self->kind == COLLECTIVE_SEND ? fixture->output : fixture->data;
    TRY(fixture->interface->read(fixture->device, fixture->staging, result, self->bytes));
    *wrong = compare_result(self);
    return STATUS_OK;
}
