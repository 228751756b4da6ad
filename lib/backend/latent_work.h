/* In which form a GPU computes latent attention for each row of a batch, and how it lays out its scratch. The plans
 * are plain data that kernels read. Pure, and free of CUDA: any thread may call these. */
#pragma once

#include "lib/backend/attention_work.h"
#include "lib/backend/latent.h"

enum {
    LATENT_GPU_DIM = 512,
    LATENT_GPU_ROPE_DIM = 64,
    LATENT_KEY_MULTIPLE = 128, /* a piece's keys are padded with zeros to this */
    LATENT_PASS_PIECES = 64,
    LATENT_MAX_RUNS = 32,
    LATENT_BLOCK_QUERIES = 32,                  /* the most that one thread block of the absorbed form attends for */
    LATENT_PARTIAL_FLOATS = LATENT_GPU_DIM + 4, /* a query's sums over a part of its context, their maximum and total */
    /* Up to these, one kernel attends for a lone row, though each head then reads the whole context for itself. */
    LATENT_BRIEF_CONTEXT = 768,
    LATENT_BRIEF_HEADS = 32,
    LATENT_SPLIT_TILES = 8,
    LATENT_SPLIT_BLOCKS = 320,
};

/* A GPU's scratch, in bytes from the start. The two forms take turns in it. The absorbed one has its queries at the
 * start, [rows, heads, latent_cached_width], and then `partials`. */
typedef struct {
    size_t partials;   /* [LATENT_SPLIT_BLOCKS, LATENT_BLOCK_QUERIES, LATENT_PARTIAL_FLOATS] */
    int32_t most_keys; /* of a pass */
    size_t latents;    /* [keys, latent_dim] */
    size_t rotated;    /* [keys, rope_dim] */
    size_t expanded;   /* [keys, heads, plain_dim + value_dim] */
    size_t merged;     /* kv_up with an adapter merged into it */
    size_t carried;    /* for each tile and head, latent_carried_floats */
    size_t bytes;
} latent_scratch;

latent_scratch latent_scratch_of(const latent_layout *heads, int32_t max_rows);

/* A tile's sums for one head, and the maximum and the total of each of the four threads that share a row. */
SHARED_FUNCTION int32_t latent_carried_floats(int32_t value_dim) {
    return PREFILL_TILE_ROWS * (value_dim + 2 * 4);
}

/* The rows that one sequence has in a step, which are the attended tiles from `first_tile` on. */
typedef struct {
    int32_t first_row, rows, position, origin;
    int32_t first_tile, tiles;
    int32_t adapter; /* for the caller to set, where the layer has a pool */
} latent_chunk;

/* The chunk that starts with this one of the attended tiles. */
latent_chunk latent_chunk_at(const attention_work *work, int32_t tile);

/* The rows of a step that take the absorbed form, as rising runs of which none is empty. */
typedef struct {
    int32_t count;
    struct {
        int32_t first, end;
    } runs[LATENT_MAX_RUNS];
} latent_rows;

static inline latent_rows latent_all_rows(int32_t rows) {
    latent_rows all = {1, {{0, rows}}};
    return all;
}

/* Takes the chunk's rows out if the expanded form is the faster for them, and returns whether it did. Chunks come in
 * the order of their rows. */
bool latent_rows_expand(latent_rows *self, const latent_chunk *chunk);

SHARED_FUNCTION bool latent_rows_hold(const latent_rows *self, int32_t row) {
    bool held = false;
    for (int32_t i = 0; i < self->count; i++) {
        held |= row >= self->runs[i].first && row < self->runs[i].end;
    }
    return held;
}

/* A tile whose queries, in runs of LATENT_BLOCK_QUERIES, each get a thread block for every part of the context. */
typedef struct {
    int32_t tile, parts;
    int32_t first_block;
} latent_split;

typedef struct {
    int32_t count, blocks;
    latent_split tiles[LATENT_SPLIT_TILES];
} latent_splits;

/* A few short chunks at the end of long contexts, such as the new turns of cached conversations, would leave most of a
 * GPU idle. For those this lists all attended tiles of the absorbed form. Otherwise its count is 0. */
latent_splits latent_split_tiles(const attention_work *work, const latent_rows *absorbed, int32_t heads,
                                 int32_t multiprocessors);

/* Some of the keys of one chunk's sequence, and those of its tiles that see any of them. */
typedef struct {
    int32_t origin;
    int32_t first_position, end_position;
    int32_t first_key; /* where they lie in the scratch */
    int32_t first_tile, tiles;
    int32_t first_carried; /* the place of the first of those tiles in `carried` */
} latent_piece;

/* What one GEMM expands, and one launch attends to. A context that exceeds the scratch takes several passes, between
 * which its tiles carry their sums in floats. */
typedef struct {
    int32_t adapter; /* of all pieces */
    int32_t piece_count, keys, tiles;
    latent_piece pieces[LATENT_PASS_PIECES];
} latent_pass;

/* Adds the chunk's keys from `*position` on, and moves that past what it took. If it returns false, the pass must be
 * run and zeroed before this is called again for the rest. */
bool latent_pass_add(latent_pass *self, const latent_chunk *chunk, int32_t *position, int32_t most_keys);
