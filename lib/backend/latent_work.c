#include "lib/backend/latent_work.h"

#include "lib/backend/scratch.h"
#include "lib/base/mem.h"

enum {
    /* Expanding a key costs as much as about so many rows save on it, since the absorbed form has two to three times
     * the arithmetic, and runs at a lower rate. */
    LEAST_EXPANDED_ROWS = 128,
    /* With few keys before it, a chunk's time goes mostly to absorbing its rows, which costs more than expanding. */
    EARLY_POSITIONS = 512,
    LEAST_EARLY_EXPANDED_ROWS = 64,
    /* A chunk with an adapter has a pass of its own, and must pay for its launches and for merging the adapter. */
    LEAST_ADAPTED_EXPANDED_ROWS = 256,
    LEAST_PART_PAGES = 4,   /* with fewer, a part's start and its merging cost more than it saves */
    LEAST_PASS_KEYS = 4096, /* so that small steps do not cut a long context into many passes */
};

latent_scratch latent_scratch_of(const latent_layout *heads, int32_t max_rows) {
    latent_scratch out = {.most_keys = ROUND_UP(MAX_OF(max_rows, LEAST_PASS_KEYS), LATENT_KEY_MULTIPLE)};
    size_t keys = out.most_keys, width = (size_t)heads->heads * (heads->plain_dim + heads->value_dim);
    size_t tiles = (size_t)DIVIDE_UP(max_rows, PREFILL_TILE_ROWS) * heads->heads;
    out.latents = scratch_append(&out.bytes, keys * heads->latent_dim * dtype_size(DTYPE_BF16));
    out.rotated = scratch_append(&out.bytes, keys * heads->rope_dim * dtype_size(DTYPE_BF16));
    out.expanded = scratch_append(&out.bytes, keys * width * dtype_size(DTYPE_BF16));
    out.merged = scratch_append(&out.bytes, width * heads->latent_dim * dtype_size(DTYPE_BF16));
    out.carried = scratch_append(&out.bytes, tiles * latent_carried_floats(heads->value_dim) * dtype_size(DTYPE_F32));
    size_t absorbed = 0;
    scratch_append(&absorbed, (size_t)max_rows * heads->heads * latent_cached_width(heads) * dtype_size(DTYPE_BF16));
    out.partials = scratch_append(&absorbed, (size_t)LATENT_SPLIT_BLOCKS * LATENT_BLOCK_QUERIES *
                                                 LATENT_PARTIAL_FLOATS * dtype_size(DTYPE_F32));
    out.bytes = MAX_OF(out.bytes, absorbed);
    return out;
}

/* A sequence's tiles are adjacent. Two sequences never have one origin, since each lists its own first page. */
latent_chunk latent_chunk_at(const attention_work *work, int32_t tile) {
    const prefill_tile *first = &work->tiles[tile], *end = work->tiles + work->counts.attended_tiles;
    latent_chunk chunk = {first->first_row, 0, first->position, first->origin, tile, 0, ADAPTER_NONE};
    for (const prefill_tile *next = first; next < end && next->origin == first->origin; next++) {
        chunk.rows += next->rows;
        chunk.tiles++;
    }
    return chunk;
}

/* The chunk lies in the last run, which it cuts in two. */
bool latent_rows_expand(latent_rows *self, const latent_chunk *chunk) {
    int32_t least = chunk->adapter != ADAPTER_NONE      ? LEAST_ADAPTED_EXPANDED_ROWS
                    : chunk->position < EARLY_POSITIONS ? LEAST_EARLY_EXPANDED_ROWS
                                                        : LEAST_EXPANDED_ROWS;
    int32_t last = self->count - 1, end = self->runs[last].end, after = chunk->first_row + chunk->rows;
    int32_t count = last + (self->runs[last].first < chunk->first_row) + (after < end);
    if (chunk->rows < least || count > LATENT_MAX_RUNS) {
        return false;
    }
    self->runs[last].end = chunk->first_row;
    self->count = count;
    if (after < end) {
        self->runs[count - 1].first = after;
        self->runs[count - 1].end = end;
    }
    return true;
}

static int32_t query_runs(const prefill_tile *tile, int32_t heads) {
    return DIVIDE_UP(tile->rows * heads, LATENT_BLOCK_QUERIES);
}

/* Only the pages before a tile are shared out, so that every query sees each part. The even share of them is rounded
 * up, and a tile's count of parts down, so there are at most twice `wave` blocks. */
latent_splits latent_split_tiles(const attention_work *work, const latent_rows *absorbed, int32_t heads,
                                 int32_t multiprocessors) {
    int32_t wave = MIN_OF(multiprocessors, LATENT_SPLIT_BLOCKS / 2), runs = 0;
    int64_t pages = 0;
    latent_splits out = {0};
    for (int32_t index = 0; index < work->counts.attended_tiles; index++) {
        const prefill_tile *tile = &work->tiles[index];
        if (!latent_rows_hold(absorbed, tile->first_row)) {
            continue;
        }
        runs += query_runs(tile, heads);
        if (out.count == LATENT_SPLIT_TILES || runs > wave) {
            return (latent_splits){0};
        }
        out.tiles[out.count++].tile = index;
        pages += (int64_t)query_runs(tile, heads) * (tile->position / BATCH_PAGE_TOKENS);
    }
    int64_t even_pages = MAX_OF(DIVIDE_UP(pages, wave), LEAST_PART_PAGES);
    for (latent_split *split = out.tiles; split < out.tiles + out.count; split++) {
        const prefill_tile *tile = &work->tiles[split->tile];
        split->parts = (int32_t)MAX_OF(tile->position / BATCH_PAGE_TOKENS / even_pages, 1);
        split->first_block = out.blocks;
        out.blocks += query_runs(tile, heads) * split->parts;
    }
    return out.blocks > runs ? out : (latent_splits){0};
}

/* Only an empty pass takes a part of a context. So a pass has at most one piece that carries sums to the next, and that
 * is its only piece; and the piece that takes them up is the first of the next pass. */
bool latent_pass_add(latent_pass *self, const latent_chunk *chunk, int32_t *position, int32_t most_keys) {
    int32_t end = chunk->position + chunk->rows;
    if (self->piece_count && (self->piece_count == LATENT_PASS_PIECES || self->adapter != chunk->adapter ||
                              end - *position > most_keys - self->keys)) {
        return false;
    }
    int32_t keys = MIN_OF(end - *position, most_keys);
    int32_t finished = MAX_OF(*position - chunk->position, 0) / PREFILL_TILE_ROWS;
    self->pieces[self->piece_count++] = (latent_piece){.origin = chunk->origin,
                                                       .first_position = *position,
                                                       .end_position = *position + keys,
                                                       .first_key = self->keys,
                                                       .first_tile = chunk->first_tile + finished,
                                                       .tiles = chunk->tiles - finished,
                                                       .first_carried = finished};
    self->adapter = chunk->adapter;
    self->keys += ROUND_UP(keys, LATENT_KEY_MULTIPLE);
    self->tiles += chunk->tiles - finished;
    *position += keys;
    return *position == end;
}
