#include "lib/backend/delta_work.h"

#include <assert.h>

#include "lib/backend/scratch.h"
#include "lib/base/mem.h"

enum { HALF_BYTES = 2 };

static void cut_into_chunks(delta_work *work, delta_run *run) {
    run->first_chunk = work->counts.chunks;
    for (int32_t done = 0, rows; (rows = delta_chunk_rows(run, done)); done += rows) {
        work->chunks[work->counts.chunks++] =
            (delta_chunk){run->first_row + done, rows, done, run->state.from, run->state.kept};
        run->chunks++;
    }
}

void delta_plan(delta_work *work, const batch *step) {
    delta_counts *counts = &work->counts;
    *counts = (delta_counts){0};
    for (int32_t i = 0; i < step->sequence_count; i++) {
        const batch_sequence *sequence = &step->sequences[i];
        delta_run run = {.first_row = sequence->first_row, .rows = sequence->rows, .state = step->states[i]};
        if (run.rows <= DELTA_SHORT_ROWS) {
            counts->has_several_rows |= run.rows > 1;
            work->short_runs[counts->short_runs++] = run;
        } else {
            assert(!run.state.tentative);
            cut_into_chunks(work, &run);
            work->long_runs[counts->long_runs++] = run;
        }
    }
}

/* Only a chunk that ends at a save, or at the end of its run, can be less than whole. */
delta_counts delta_most_work(int32_t max_sequences, int32_t max_rows) {
    int32_t long_runs = MIN_OF(max_sequences, max_rows / (DELTA_SHORT_ROWS + 1));
    return (delta_counts){.short_runs = max_sequences,
                          .long_runs = long_runs,
                          .chunks = max_rows / DELTA_CHUNK_ROWS + long_runs * (BATCH_STATE_SAVES + 1),
                          .has_several_rows = true};
}

/* Each block of a cluster convolves all rows, so on an H100 several rows are faster with two than with four. */
int32_t delta_decode_cluster(const delta_counts *counts, int32_t heads, int32_t multiprocessors, bool has_clusters) {
    int32_t room = has_clusters ? multiprocessors / (counts->short_runs * heads) : 1;
    return room >= 4 && !counts->has_several_rows ? 4 : room >= 2 ? 2 : 1;
}

int32_t delta_scan_blocks(const delta_counts *counts, int32_t heads, int32_t multiprocessors) {
    return multiprocessors / (counts->long_runs * heads) >= 4 ? 4 : 2;
}

delta_scratch_layout delta_scratch_layout_of(const delta_layout *heads, int32_t rows) {
    size_t keys = (size_t)heads->key_heads * rows, values = (size_t)heads->value_heads * rows;
    delta_scratch_layout at = {0};
    at.queries_and_keys = scratch_append(&at.bytes, keys * 2 * DELTA_HEAD_DIM * HALF_BYTES);
    at.mixes = scratch_append(&at.bytes, values * 2 * DELTA_CHUNK_ROWS * HALF_BYTES);
    at.gates = scratch_append(&at.bytes, values * 4 * sizeof(float));
    at.squares = scratch_append(&at.bytes, values * DELTA_CHUNK_SUMS * sizeof(float)); /* no chunk is without a row */
    return at;
}
