/* Which of the CUDA backend's kernels takes each sequence of a delta_op, and where in the scratch they meet. The
 * functions are pure and need no CUDA, and kernels read the lists.
 *
 * A sequence's rows in one step are a run. A short run, of up to DELTA_SHORT_ROWS, goes through the recurrence row by
 * row, in one kernel. A long one is cut into chunks, which the tensor cores absorb whole. A chunk ends wherever a state
 * is saved. */
#pragma once

#include "lib/backend/delta.h"

enum {
    DELTA_HEAD_DIM = 128, /* of the keys and the values that the kernels take */
    DELTA_TAPS = 4,
    DELTA_PIECE_SLOTS = 5, /* see cuda/recurrent/state.cuh */
    DELTA_CHUNK_ROWS = 32,
    DELTA_CHUNK_SUMS = 2, /* how many terms a chunk adds to the sum of its values' squares */
};

/* Of one value head's part of a state: S, and then a slot for each row of the history and two for a tentative one. */
SHARED_FUNCTION int32_t delta_head_pieces(int32_t tentative_rows) {
    int32_t slots = DELTA_TAPS - 1 + 2 * tentative_rows;
    return DELTA_HEAD_DIM / DELTA_PIECE_LINES + (slots + DELTA_PIECE_SLOTS - 1) / DELTA_PIECE_SLOTS;
}

/* A padding run is all zeros. */
typedef struct {
    int32_t first_row, rows;
    batch_state state;
    int32_t first_chunk, chunks; /* of a long run */
} delta_run;

typedef struct {
    int32_t first_row, rows;
    int32_t earlier_rows; /* of its run */
    int32_t from, kept;   /* as in its run's state */
} delta_chunk;

typedef struct {
    int32_t short_runs, long_runs, chunks;
    bool has_several_rows; /* some short run does */
} delta_counts;

typedef struct {
    delta_counts counts;
    delta_run *short_runs, *long_runs;
    delta_chunk *chunks;
} delta_work;

/* Of the chunk that starts after `done` rows of a long run; 0 at its end. */
SHARED_FUNCTION int32_t delta_chunk_rows(const delta_run *run, int32_t done) {
    int32_t end = run->rows - done < DELTA_CHUNK_ROWS ? run->rows : done + DELTA_CHUNK_ROWS;
    for (int32_t i = 0; i < BATCH_STATE_SAVES; i++) {
        int32_t saved = run->state.saves[i].rows;
        end = saved > done && saved < end ? saved : end;
    }
    return end - done;
}

/* Fills the lists, which have room for delta_most_work, and their counts. */
void delta_plan(delta_work *work, const batch *step);
delta_counts delta_most_work(int32_t max_sequences, int32_t max_rows);
/* How many blocks share a head: 1, 2 or 4 for a short run, and 2 or 4 for a long one. */
int32_t delta_decode_cluster(const delta_counts *counts, int32_t heads, int32_t multiprocessors, bool has_clusters);
int32_t delta_scan_blocks(const delta_counts *counts, int32_t heads, int32_t multiprocessors);

/* Offsets into the scratch, in bytes. The arrays are indexed by the batch's rows, so short chunks waste nothing. */
typedef struct {
    size_t queries_and_keys; /* [key_heads, rows, 2, DELTA_HEAD_DIM] of fp16 */
    size_t mixes;            /* [value_heads, rows, 2, DELTA_CHUNK_ROWS] of fp16 */
    size_t gates;            /* [value_heads, rows, 4] of float */
    size_t squares;          /* [value_heads, chunks, DELTA_CHUNK_SUMS] of float */
    size_t bytes;            /* of it all */
} delta_scratch_layout;

delta_scratch_layout delta_scratch_layout_of(const delta_layout *heads, int32_t rows);
