#include "daemon/rank/doctor/trial.h"

#include <string.h>

#include "lib/base/mem.h"

enum { MAX_DECODE_ROWS = 32 };

static const float NORM_EPSILON = 1e-5F;

status trial_bench_open(trial_bench *self) {
    const backend_interface *calls = self->interface;
    size_t bytes = (size_t)(TRIAL_MAX_ROWS + self->options->world_size) * TRIAL_ROW_BYTES;
    self->staged = mem_alloc(bytes, 1);
    TRY(calls->open(&self->device, self->options));
    TRY(calls->take_buffer(self->device, &self->data, bytes));
    TRY(calls->take_buffer(self->device, &self->output, bytes));
    TRY(calls->take_buffer(self->device, &self->residual, bytes));
    return calls->allocate(self->device, &self->norm, TRIAL_ROW_BYTES);
}

void trial_bench_close(trial_bench *self) {
    self->interface->close(self->device);
    free(self->staged);
}

/* The shape of a trial. */

rank_group trial_ranks(const trial *self) {
    const backend_options *options = self->bench->options;
    return self->all_stages ? (rank_group){0, backend_global_size(options)}
                            : (rank_group){options->stage * options->world_size, options->world_size};
}

static int32_t own_place(const trial *self) {
    return backend_global_rank(self->bench->options) - trial_ranks(self).first;
}

/* Between stages, rows go to the same rank of the next one. */
static int32_t ring_stride(const trial *self) {
    const backend_options *options = self->bench->options;
    return trial_ranks(self).count > options->world_size ? options->world_size : 1;
}

static int32_t ring_neighbour(const trial *self, int32_t direction) {
    int32_t ranks = trial_ranks(self).count;
    return (own_place(self) + ranks + direction * ring_stride(self)) % ranks;
}

static int32_t parts_of(const trial *self) {
    bool is_split = self->kind == COLLECTIVE_ALL_GATHER || self->kind == COLLECTIVE_REDUCE_SCATTER;
    return is_split ? trial_ranks(self).count : 1;
}

/* The elements of one part. Those of whole rows stay aligned, as a model's are. */
static size_t part_count(const trial *self) {
    size_t bytes = self->bytes / parts_of(self);
    return (self->bytes % TRIAL_ROW_BYTES ? bytes : bytes - bytes % 16) / dtype_size(self->type);
}

static int32_t row_count(const trial *self) {
    return (int32_t)(self->bytes / TRIAL_ROW_BYTES);
}

static int32_t row_width(const trial *self) {
    return (int32_t)(TRIAL_ROW_BYTES / dtype_size(self->type));
}

/* Running it. */

static status exchange(const trial *self, collective_kind kind, void *data, int32_t peer) {
    collective_op op = {kind, self->all_stages, data, part_count(self), self->type, self->reduction, peer};
    return self->bench->interface->collective(self->bench->device, &op);
}

/* Every other rank receives first, since a send may wait. */
static status pass_round(const trial *self) {
    bool sends_first = own_place(self) / ring_stride(self) % 2 == 0;
    TRY(sends_first ? exchange(self, COLLECTIVE_SEND, self->bench->data, ring_neighbour(self, 1)) : STATUS_OK);
    TRY(exchange(self, COLLECTIVE_RECEIVE, self->bench->output, ring_neighbour(self, -1)));
    return sends_first ? STATUS_OK : exchange(self, COLLECTIVE_SEND, self->bench->data, ring_neighbour(self, 1));
}

static status fused_pass(void *context) {
    const trial *self = context;
    trial_bench *bench = self->bench;
    reduce_op op = {.residual = bench->residual,
                    .partial = bench->data,
                    .width = row_width(self),
                    .norm = bench->norm,
                    .norm_epsilon = NORM_EPSILON,
                    .normed = bench->output};
    for (int32_t i = 0; i < self->repeats; i++) {
        TRY(bench->interface->reduce(bench->device, &op));
        bench->progress->ticks++;
    }
    return STATUS_OK;
}

/* Few rows are a decode step, which a GPU replays from a graph, and many are one prompt. */
static int32_t sequence_count(const trial *self) {
    return row_count(self) <= MAX_DECODE_ROWS ? row_count(self) : 1;
}

static status run_step(const trial *self) {
    static const int32_t ZEROS[TRIAL_MAX_ROWS];
    batch_sequence sequences[MAX_DECODE_ROWS];
    batch_output outputs[MAX_DECODE_ROWS];
    int32_t count = sequence_count(self), each = row_count(self) / count;
    for (int32_t i = 0; i < count; i++) {
        sequences[i] = (batch_sequence){.slot = i, .first_row = i * each, .rows = each, .adapter = ADAPTER_NONE};
        outputs[i] = (batch_output){.row = (i + 1) * each - 1, .slot = i, .target = BATCH_DRAW, .top_logprobs = -1};
    }
    batch step = {row_count(self), count, 0, count, ZEROS, sequences, NULL, outputs, false};
    const batch_result *results;
    TRY(self->bench->interface->submit(self->bench->device, &step));
    return self->bench->interface->collect(self->bench->device, &results, &count);
}

static status await_device(const trial_bench *bench) {
    float any;
    return bench->interface->read(bench->device, &any, bench->data, sizeof any);
}

status trial_prepare(trial *self, int32_t repeats) {
    trial_bench *bench = self->bench;
    self->repeats = repeats;
    if (self->fused) {
        backend_limits limits = {
            .max_sequences = sequence_count(self), .max_rows = row_count(self), .max_outputs = sequence_count(self)};
        TRY(bench->interface->prepare(bench->device, &limits, fused_pass, self));
    }
    /* Zeros stay zeros however often they are combined, and no earlier result can pass for the next one. */
    memset(bench->staged, 0, self->bytes);
    TRY(bench->interface->write(bench->device, bench->data, bench->staged, self->bytes));
    TRY(bench->interface->write(bench->device, bench->output, bench->staged, self->bytes));
    return await_device(bench);
}

status trial_run(const trial *self) {
    if (self->fused) {
        return run_step(self);
    }
    int32_t root = trial_ranks(self).count - 1;
    for (int32_t i = 0; i < self->repeats; i++) {
        TRY(self->kind == COLLECTIVE_SEND ? pass_round(self) : exchange(self, self->kind, self->bench->data, root));
        self->bench->progress->ticks++;
    }
    return await_device(self->bench);
}

/* Checking it. */

static status write_given(const trial *self, void *to, size_t count) {
    trial_bench *bench = self->bench;
    pattern_fill(bench->staged, self->type, &bench->given, 0, count);
    return bench->interface->write(bench->device, to, bench->staged, count * dtype_size(self->type));
}

static bool is_reduction(const trial *self) {
    return self->kind == COLLECTIVE_ALL_REDUCE || self->kind == COLLECTIVE_REDUCE_SCATTER;
}

static void load_pattern_of(pattern *out, const trial *self, int32_t place) {
    rank_group among = trial_ranks(self);
    pattern_of_rank(out, among.first + place, among, is_reduction(self) ? self->reduction : REDUCTION_MAX);
}

/* The residual and the norm's weights are those of two ranks beyond the group. */
static status write_residual_and_norm(const trial *self) {
    trial_bench *bench = self->bench;
    rank_group among = trial_ranks(self);
    load_pattern_of(&bench->given, self, among.count);
    TRY(write_given(self, bench->residual, part_count(self)));
    pattern_reduced(&bench->expected, among, REDUCTION_SUM, self->type);
    for (size_t i = 0; i < PATTERN_PERIOD; i++) {
        bench->expected.values[i] += bench->given.values[i];
    }
    load_pattern_of(&bench->given, self, among.count + 1);
    return write_given(self, bench->norm, row_width(self));
}

static status compare_part(const trial *self, int32_t part) {
    size_t count = part_count(self), first = part * count;
    const char *found = self->bench->staged + first * dtype_size(self->type);
    return pattern_compare(found, self->type, &self->bench->expected, first, count);
}

static status compare_result(const trial *self) {
    trial_bench *bench = self->bench;
    rank_group among = trial_ranks(self);
    if (self->fused) {
        return pattern_compare_normed(bench->staged, self->type, &bench->expected, &bench->given, row_count(self),
                                      row_width(self), NORM_EPSILON);
    }
    if (is_reduction(self)) {
        pattern_reduced(&bench->expected, among, self->reduction, self->type);
        return compare_part(self, self->kind == COLLECTIVE_REDUCE_SCATTER ? own_place(self) : 0);
    }
    int32_t sender = self->kind == COLLECTIVE_SEND ? ring_neighbour(self, -1) : among.count - 1;
    for (int32_t part = 0; part < parts_of(self); part++) {
        load_pattern_of(&bench->expected, self, self->kind == COLLECTIVE_ALL_GATHER ? part : sender);
        TRY(compare_part(self, part));
    }
    return STATUS_OK;
}

status trial_check(trial *self, status *wrong) {
    trial_bench *bench = self->bench;
    TRY(trial_prepare(self, 1));
    load_pattern_of(&bench->given, self, own_place(self));
    TRY(write_given(self, bench->data, part_count(self) * parts_of(self)));
    TRY(self->fused ? write_residual_and_norm(self) : STATUS_OK);
    TRY(trial_run(self));
    const void *result = self->fused || self->kind == COLLECTIVE_SEND ? bench->output : bench->data;
    TRY(bench->interface->read(bench->device, bench->staged, result, self->bytes));
    *wrong = compare_result(self);
    return STATUS_OK;
}
