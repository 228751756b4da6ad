#include "lib/backend/cuda/runtime/staging.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"

enum {
    /* Few rows of one adapter are spread over more tiles than they need, so as to reach more of the device. */
    LEAST_ADAPTER_TILES = 32,
    /* But each tile of outputs reads all of its adapter's own rows, which may be a whole head. */
    LEAST_OWN_TILE_ROWS = 8,
    ARRAY_ALIGN_BYTES = 16,
};

void staging_init(staging *self, const backend_limits *limits, bool is_drafters,
                  const int32_t wave_items[BATCH_MAX_GROUPS]) {
    *self = (staging){.limits = *limits, .is_drafters = is_drafters};
    memcpy(self->wave_items, wave_items, sizeof self->wave_items);
    staging_shape most = staging_largest_shape(self);
    self->rows = mem_alloc(most.rows, sizeof *self->rows);
    for (int32_t group = 0; group < limits->group_count; group++) {
        self->attention[group].items = mem_alloc(most.attention[group].items, sizeof(decode_item));
        self->attention[group].tiles = mem_alloc(most.attention[group].tiles, sizeof(prefill_tile));
    }
    self->recurrent.short_runs = mem_alloc(most.recurrent.short_runs, sizeof(delta_run));
    self->recurrent.long_runs = mem_alloc(most.recurrent.long_runs, sizeof(delta_run));
    self->recurrent.chunks = mem_alloc(most.recurrent.chunks, sizeof(delta_chunk));
    self->row_adapter_tiles = mem_alloc(most.row_adapter_tiles, sizeof *self->row_adapter_tiles);
    self->output_adapter_tiles = mem_alloc(most.output_adapter_tiles, sizeof *self->output_adapter_tiles);
    self->sort_keys = mem_alloc(MAX_OF(most.rows, most.outputs), sizeof *self->sort_keys);
}

void staging_free(staging *self) {
    free(self->rows);
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        free(self->attention[group].items);
        free(self->attention[group].tiles);
    }
    free(self->recurrent.short_runs);
    free(self->recurrent.long_runs);
    free(self->recurrent.chunks);
    free(self->row_adapter_tiles);
    free(self->output_adapter_tiles);
    free(self->sort_keys);
}

static int compare_keys(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* Of the rows themselves, or of `outputs` if that is not NULL. Returns the count of tiles. */
static int32_t group_by_adapter(staging *self, adapter_tile *tiles, int32_t count, const batch_output *outputs) {
    for (int32_t i = 0; i < count; i++) {
        self->sort_keys[i] = (uint64_t)self->rows[outputs ? outputs[i].row : i].adapter << 32 | (uint32_t)i;
    }
    qsort(self->sort_keys, count, sizeof *self->sort_keys, compare_keys);
    int32_t made = 0, places = MAX_OF(DIVIDE_UP(count, LEAST_ADAPTER_TILES), 2);
    places = outputs && self->shape.has_own_vocabulary ? MAX_OF(places, LEAST_OWN_TILE_ROWS) : places;
    for (int32_t i = 0; i < count; made++) {
        adapter_tile *tile = &tiles[made];
        tile->adapter = (int32_t)(self->sort_keys[i] >> 32);
        for (int32_t place = 0; place < ADAPTER_TILE_ROWS; place++) {
            bool belongs = place < places && i < count && (int32_t)(self->sort_keys[i] >> 32) == tile->adapter;
            tile->rows[place] = belongs ? (int32_t)(self->sort_keys[i++] & UINT32_MAX) : -1;
        }
    }
    return made;
}

/* A drafter's layers are in no group with a window, and its rows may lie before the pages that such a group lists. */
static bool has_lists(const staging *self, int32_t group) {
    return !self->is_drafters || !self->limits.groups[group].window;
}

static void plan_rows(staging *self, const batch *step, const batch_sequence *in) {
    for (int32_t i = 0; i < in->rows; i++) {
        self->rows[in->first_row + i] = (device_row){.token = step->tokens[in->first_row + i],
                                                     .slot = in->slot,
                                                     .adapter = in->adapter,
                                                     .position = in->position + i,
                                                     .sequence = (int32_t)(in - step->sequences),
                                                     .source = in->source_row + i,
                                                     .short_rope = in->short_rope,
                                                     .is_real = true,
                                                     .is_checked = in->drafts > 0,
                                                     .drafts = (uint8_t)MIN_OF(i, in->drafts)};
    }
}

void staging_plan(staging *self, const batch *step) {
    self->shape = (staging_shape){.sequences = step->sequence_count, .rows = step->rows, .outputs = step->output_count};
    self->has_drafts = false;
    bool adapted = false, spares_experts = self->limits.has_experts;
    for (const batch_sequence *in = step->sequences; in < step->sequences + step->sequence_count; in++) {
        adapted |= in->adapter != ADAPTER_NONE && self->limits.max_adapter_rank;
        spares_experts &= in->adapter == ADAPTER_NONE || in->spares_experts;
        self->shape.has_own_vocabulary |= in->own_vocabulary;
        self->has_drafts |= in->drafts > 0;
        plan_rows(self, step, in);
    }
    for (const batch_output *output = step->outputs; output < step->outputs + step->output_count; output++) {
        self->shape.marks_drafts |= output->uses_history && self->rows[output->row].drafts;
    }
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        if (has_lists(self, group)) {
            attention_plan(&self->attention[group], step, group, self->limits.groups[group].window,
                           self->wave_items[group]);
        }
        self->shape.attention[group] = self->attention[group].counts;
    }
    self->recurrent.counts = (delta_counts){0};
    if (self->limits.delta.value_heads && step->states) {
        delta_plan(&self->recurrent, step);
        self->shape.recurrent = self->recurrent.counts;
        self->shape.next_sequences = self->is_drafters ? step->sequence_count : 0;
    }
    self->adapts = !adapted ? ADAPTS_NOTHING : spares_experts ? ADAPTS_ALL_BUT_EXPERTS : ADAPTS_ANYTHING;
    self->adapts = self->shape.has_own_vocabulary ? ADAPTS_VOCABULARY : self->adapts;
    if (adapted) {
        self->shape.spares_experts = spares_experts;
        self->shape.row_adapter_tiles = group_by_adapter(self, self->row_adapter_tiles, step->rows, NULL);
        self->shape.output_adapter_tiles =
            group_by_adapter(self, self->output_adapter_tiles, step->output_count, step->outputs);
    }
}

static int32_t most_adapter_tiles(int32_t sequences, int32_t rows) {
    return sequences + rows / ADAPTER_TILE_ROWS + LEAST_ADAPTER_TILES;
}

staging_shape staging_bucket_shape(const staging *self, staging_bucket bucket) {
    staging_shape largest = staging_largest_shape(self);
    staging_shape shape = {.sequences = bucket.sequences,
                           .rows = bucket.rows,
                           .outputs = bucket.outputs,
                           .spares_experts = bucket.adapts == ADAPTS_ALL_BUT_EXPERTS,
                           .marks_drafts = bucket.marks_drafts};
    if (bucket.adapts != ADAPTS_NOTHING) {
        shape.row_adapter_tiles = MIN_OF(bucket.rows, most_adapter_tiles(bucket.sequences, bucket.rows));
        shape.output_adapter_tiles = bucket.outputs;
    }
    if (self->limits.delta.value_heads) {
        shape.recurrent = (delta_counts){.short_runs = bucket.sequences, .has_several_rows = bucket.has_several_rows};
        shape.next_sequences = self->is_drafters ? bucket.sequences : 0;
    }
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        if (has_lists(self, group)) {
            int32_t items = attention_most_decode_work(bucket.rows, self->wave_items[group]).items;
            shape.attention[group] = (attention_counts){.items = MIN_OF(items, largest.attention[group].items),
                                                        .tiles = bucket.has_several_rows ? bucket.sequences : 0};
        }
    }
    return shape;
}

staging_shape staging_largest_shape(const staging *self) {
    const backend_limits *most = &self->limits;
    int32_t adapted = most->max_adapter_rank > 0;
    int32_t block_rows =
        self->is_drafters ? MIN_OF(most->max_sequences * most->drafting.block_rows, most->max_rows) : 0;
    staging_shape shape = {.sequences = most->max_sequences,
                           .rows = most->max_rows,
                           .outputs = most->max_outputs,
                           .row_adapter_tiles = adapted * most_adapter_tiles(most->max_sequences, most->max_rows),
                           .output_adapter_tiles = adapted * most->max_outputs,
                           .has_own_vocabulary = adapted};
    if (most->delta.value_heads) {
        shape.recurrent = delta_most_work(most->max_sequences, most->max_rows);
        shape.next_sequences = self->is_drafters ? most->max_sequences : 0;
    }
    for (int32_t group = 0; group < most->group_count; group++) {
        shape.attention[group] = attention_most_work(most->max_sequences, most->max_rows, self->wave_items[group]);
        shape.attention[group].items += block_rows;
    }
    return shape;
}

/* The sequences come first. */
typedef struct {
    size_t rows, outputs, own_outputs, row_adapter_tiles, output_adapter_tiles;
    size_t items[BATCH_MAX_GROUPS], tiles[BATCH_MAX_GROUPS];
    size_t next_sequences, short_runs, long_runs, chunks;
    size_t end;
} offsets;

static size_t after(size_t start, int32_t count, size_t size) {
    return start + ROUND_UP(count * size, ARRAY_ALIGN_BYTES);
}

static offsets offsets_of(staging_shape shape) {
    offsets at = {.rows = after(0, shape.sequences, sizeof(device_sequence))};
    at.outputs = after(at.rows, shape.rows, sizeof(device_row));
    at.own_outputs = after(at.outputs, shape.outputs, sizeof(batch_output));
    at.row_adapter_tiles = after(at.own_outputs, shape.has_own_vocabulary ? shape.outputs : 0, sizeof(batch_output));
    at.output_adapter_tiles = after(at.row_adapter_tiles, shape.row_adapter_tiles, sizeof(adapter_tile));
    size_t next = after(at.output_adapter_tiles, shape.output_adapter_tiles, sizeof(adapter_tile));
    for (int32_t group = 0; group < BATCH_MAX_GROUPS; group++) {
        at.items[group] = next;
        at.tiles[group] = after(at.items[group], shape.attention[group].items, sizeof(decode_item));
        next = after(at.tiles[group], shape.attention[group].tiles, sizeof(prefill_tile));
    }
    at.next_sequences = next;
    at.short_runs = after(next, shape.next_sequences, sizeof(device_sequence));
    at.long_runs = after(at.short_runs, shape.recurrent.short_runs, sizeof(delta_run));
    at.chunks = after(at.long_runs, shape.recurrent.long_runs, sizeof(delta_run));
    at.end = after(at.chunks, shape.recurrent.chunks, sizeof(delta_chunk));
    return at;
}

size_t staging_bytes(staging_shape shape) {
    return offsets_of(shape).end;
}

size_t staging_shared_bytes(int32_t blocks) {
    return after(0, 1, sizeof(step_report)) + blocks * sizeof(int32_t);
}

device_batch staging_view(void *arrays, void *anchor, staging_shape shape) {
    offsets at = offsets_of(shape);
    char *base = arrays;
    device_batch view = {
        .sequence_count = shape.sequences,
        .row_count = shape.rows,
        .output_count = shape.outputs,
        .adapted_rows = {(adapter_tile *)(base + at.row_adapter_tiles), shape.row_adapter_tiles},
        .adapted_outputs = {(adapter_tile *)(base + at.output_adapter_tiles), shape.output_adapter_tiles},
        .spares_experts = shape.spares_experts,
        .marks_drafts = shape.marks_drafts,
        .report = anchor,
        .sequences = arrays,
        .rows = (device_row *)(base + at.rows),
        .outputs = (batch_output *)(base + at.outputs),
        .own_outputs = shape.has_own_vocabulary ? (batch_output *)(base + at.own_outputs) : NULL,
        .blocks = (int32_t *)((char *)anchor + staging_shared_bytes(0))};
    for (int32_t group = 0; group < BATCH_MAX_GROUPS; group++) {
        view.attention[group] = (attention_work){shape.attention[group], (decode_item *)(base + at.items[group]),
                                                 (prefill_tile *)(base + at.tiles[group])};
    }
    return view;
}

delta_work staging_view_recurrent(void *arrays, staging_shape shape) {
    offsets at = offsets_of(shape);
    char *base = arrays;
    return (delta_work){shape.recurrent, (delta_run *)(base + at.short_runs), (delta_run *)(base + at.long_runs),
                        (delta_chunk *)(base + at.chunks)};
}

const device_sequence *staging_view_next(void *arrays, staging_shape shape) {
    return (device_sequence *)((char *)arrays + offsets_of(shape).next_sequences);
}

size_t staging_recurrent_offset(staging_shape shape) {
    return offsets_of(shape).short_runs;
}

static void pack_adapter_tiles(adapter_tile *to, int32_t room, const adapter_tile *from, int32_t count) {
    memcpy(to, from, count * sizeof *to);
    for (adapter_tile *padding = to + count; padding < to + room; padding++) {
        memset(padding->rows, -1, sizeof padding->rows);
    }
}

/* Outputs are in the order of their rows, and so of their sequences. */
static void split_outputs(batch_output *outputs, batch_output *own_outputs, const batch *step) {
    const batch_sequence *sequence = step->sequences;
    for (int32_t i = 0; i < step->output_count; i++) {
        while (outputs[i].row >= sequence->first_row + sequence->rows) {
            sequence++;
        }
        own_outputs[i] = outputs[i];
        (sequence->own_vocabulary ? outputs : own_outputs)[i].slot = -1;
    }
}

static void pack_sequences(const staging *self, device_sequence *to, const batch *step) {
    for (int32_t i = 0; i < step->sequence_count; i++) {
        to[i].planned = step->sequences[i];
    }
    for (const batch_output *output = step->outputs; output < step->outputs + step->output_count; output++) {
        to[self->rows[output->row].sequence].uses_history = output->uses_history;
    }
}

void staging_pack(const staging *self, void *arrays, staging_shape shape, const batch *step) {
    offsets at = offsets_of(shape);
    char *base = memset(arrays, 0, at.end);
    pack_sequences(self, arrays, step);
    memcpy(base + at.rows, self->rows, self->shape.rows * sizeof *self->rows);
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        const attention_work *work = &self->attention[group];
        memcpy(base + at.items[group], work->items, work->counts.items * sizeof *work->items);
        memcpy(base + at.tiles[group], work->tiles, work->counts.tiles * sizeof *work->tiles);
    }
    device_sequence *next = (device_sequence *)(base + at.next_sequences);
    for (int32_t i = 0; i < self->shape.next_sequences; i++) {
        next[i].planned = (batch_sequence){.slot = step->sequences[i].slot, .unsettled = BATCH_MAX_DRAFTS};
    }
    const delta_work *recurrent = &self->recurrent;
    memcpy(base + at.short_runs, recurrent->short_runs, recurrent->counts.short_runs * sizeof(delta_run));
    memcpy(base + at.long_runs, recurrent->long_runs, recurrent->counts.long_runs * sizeof(delta_run));
    memcpy(base + at.chunks, recurrent->chunks, recurrent->counts.chunks * sizeof(delta_chunk));
    pack_adapter_tiles((adapter_tile *)(base + at.row_adapter_tiles), shape.row_adapter_tiles, self->row_adapter_tiles,
                       self->shape.row_adapter_tiles);
    pack_adapter_tiles((adapter_tile *)(base + at.output_adapter_tiles), shape.output_adapter_tiles,
                       self->output_adapter_tiles, self->shape.output_adapter_tiles);
    batch_output *outputs = (batch_output *)(base + at.outputs);
    for (int32_t i = 0; i < shape.outputs; i++) {
        outputs[i] = i < step->output_count ? step->outputs[i] : (batch_output){.slot = -1};
    }
    if (shape.has_own_vocabulary) {
        split_outputs(outputs, (batch_output *)(base + at.own_outputs), step);
    }
}

void staging_pack_shared(void *anchor, const batch *step, step_report report) {
    *(step_report *)anchor = report;
    if (step->block_count) {
        memcpy((char *)anchor + staging_shared_bytes(0), step->blocks, step->block_count * sizeof *step->blocks);
    }
}
