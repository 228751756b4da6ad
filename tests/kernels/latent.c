/* Latent attention over a cache in which all that the layer must not read is NaN: the rest of a sequence's last page,
 * the blocks of other tables, and another layer's pages between this one's. The reference takes the expanded form. */
#include <math.h>
#include <stdlib.h>

#include "lib/backend/latent_needs.h"
#include "lib/base/mem.h"
#include "tests/kernels/pool.h"
#include "tests/kernels/weights.h"

enum {
    OUT,
    IN,
    KV,
    QUERIES,
    QUERY_GAINS,
    LATENT_GAINS,
    FREQUENCIES,
    POOL,
    OWN_SCRATCH,
    WEIGHT_SCRATCH,
    QUERY_UP,
    KV_UP = QUERY_UP + WEIGHTS_TENSORS,
};

enum { SPARE_BLOCKS = 2 }; /* the first, which are full of NaN */

static const float QUERY_EPSILON = 0.05f, LATENT_EPSILON = 0.02f;

static size_t query_rank(const scene *self) {
    return self->shape->columns;
}

static size_t cached_width(const scene *self) {
    return latent_cached_width(&self->shape->latent);
}

static size_t expanded_width(const scene *self) {
    const latent_layout *heads = &self->shape->latent;
    return (size_t)heads->heads * (heads->plain_dim + heads->value_dim);
}

static float rope_scale(const scene *self) {
    return self->shape->rope_scale ? self->shape->rope_scale : 1;
}

/* Scores spread enough that a few positions matter, even among thousands. */
static float score_scale(const scene *self) {
    return 1.5f / sqrtf((float)(self->shape->latent.plain_dim + self->shape->latent.rope_dim));
}

static size_t block_elements(const scene *self) {
    return cached_width(self) * BATCH_PAGE_TOKENS * (self->shape->spaced_blocks ? 2 : 1);
}

static int32_t own_table(const scene *self) {
    return self->groups[0].tables / 2;
}

static int32_t *table_entry(const scene *self, const batch_sequence *sequence, int32_t position) {
    return &self->blocks[sequence->origins[0] + position / BATCH_PAGE_TOKENS * self->groups[0].tables +
                         own_table(self)];
}

static size_t cached_offset(const scene *self, const batch_sequence *sequence, int32_t position) {
    return *table_entry(self, sequence, position) * block_elements(self) +
           position % BATCH_PAGE_TOKENS * cached_width(self);
}

/* Blocks are dealt out shuffled, and only the positions before each sequence's first row hold numbers. */
static void add_kv(scene *self) {
    batch_sequence *end = self->sequences + self->step.sequence_count;
    int32_t pages = 0, dealt = 0, tables = MAX_OF(self->shape->tables, 1);
    self->group_count = 1;
    self->groups[0] = (batch_group){.tables = tables};
    for (batch_sequence *sequence = self->sequences; sequence < end; sequence++) {
        sequence->origins[0] = pages * tables;
        pages += DIVIDE_UP(sequence->position + sequence->rows, BATCH_PAGE_TOKENS);
    }
    self->step.block_count = pages * tables;
    self->step.blocks = self->blocks = mem_alloc(self->step.block_count, sizeof *self->blocks);
    int32_t *order = mem_alloc(pages, sizeof *order);
    scene_shuffle(self, order, pages);
    size_t count = (SPARE_BLOCKS + pages) * block_elements(self);
    float *kv =
        scene_add(self, KV, (tensor){"kv", STATE, AS_ACTIVATION, FIXED, count, cached_width(self), .values = NULL});
    for (batch_sequence *sequence = self->sequences; sequence < end; sequence++) {
        for (int32_t first = 0; first < sequence->position + sequence->rows; first += BATCH_PAGE_TOKENS) {
            *table_entry(self, sequence, first) = SPARE_BLOCKS + order[dealt++];
            size_t filled = MAX_OF(MIN_OF(sequence->position - first, BATCH_PAGE_TOKENS), 0);
            scene_fill(self, kv + cached_offset(self, sequence, first), filled * cached_width(self), self->precision, 0,
                       1);
        }
    }
    free(order);
}

/* The arithmetic is that of the expanded form without its expansion, which is the least that either form does. */
static void count_work(scene *self) {
    const latent_layout *heads = &self->shape->latent;
    self->bytes = weights_bytes(self, KV_UP) + (query_rank(self) ? weights_bytes(self, QUERY_UP) : 0);
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        double position = self->sequences[i].position, rows = self->sequences[i].rows;
        self->bytes += (position + rows) * (double)(cached_width(self) * dtype_size(self->precision));
        self->flops += 2 * rows * (position + (rows + 1) / 2) * heads->heads *
                       (heads->plain_dim + heads->rope_dim + heads->value_dim);
    }
}

static void add_query_up(scene *self) {
    int32_t width = latent_query_width(&self->shape->latent), rank = self->shape->columns;
    weights_add(self, QUERY_UP,
                &(weights_request){self->shape->weights, width, rank, 1, 1 / sqrtf((float)rank), false});
    weights_add_scratch(self, WEIGHT_SCRATCH, &self->tensors[QUERY_UP].weight);
    scene_add(self, QUERIES, (tensor){"queries", SCRATCH, AS_ACTIVATION, PER_ROW, .count = width});
    scene_add_random(self, QUERY_GAINS, (tensor){"query gains", INPUT, AS_ACTIVATION, .count = rank}, 1, 0.3f);
}

/* As in a model, it also holds the queries' low-rank vector after its norm. */
static size_t scratch_bytes(const scene *self, backend_kind kind) {
    size_t normed = scene_max_rows(self) * query_rank(self) * dtype_size(backend_activation_type(kind));
    return MAX_OF(latent_scratch_bytes(kind, &self->shape->latent, scene_max_rows(self)), normed);
}

static void build(scene *self) {
    const latent_layout *heads = &self->shape->latent;
    size_t latent = heads->latent_dim, rope = heads->rope_dim;
    size_t in_width = (query_rank(self) ? query_rank(self) : (size_t)latent_query_width(heads)) + cached_width(self);
    scene_add_random(self, IN, (tensor){"in", SCRATCH, AS_ACTIVATION, PER_ROW, .count = in_width}, 0, 0.8f);
    role kind = scene_spoil_sequence(self, IN) ? STATE : OUTPUT;
    if (!self->shape->only_stores) {
        scene_add(self, OUT,
                  (tensor){"out", kind, AS_ACTIVATION, PER_ROW, (size_t)heads->heads * heads->value_dim,
                           .compare_width = heads->value_dim});
    }
    add_kv(self);
    if (query_rank(self)) {
        add_query_up(self);
    }
    int32_t expanded = (int32_t)expanded_width(self);
    float deviation = 1 / sqrtf((float)latent);
    weights_add(self, KV_UP, &(weights_request){WEIGHTS_BF16, expanded, heads->latent_dim, 1, deviation, false});
    scene_add_random(self, LATENT_GAINS, (tensor){"latent gains", INPUT, AS_ACTIVATION, .count = latent}, 1, 0.3f);
    /* The short ones follow the others. */
    float *frequencies = scene_add(self, FREQUENCIES, (tensor){"frequencies", INPUT, AS_FLOAT, .count = rope});
    for (size_t i = 0; i < rope / 2; i++) {
        frequencies[i] = powf(10000, -2 * (float)i / (float)rope);
        frequencies[rope / 2 + i] = frequencies[i] * 0.75f;
    }
    if (pool_is_wanted(self->shape)) {
        pool_add(self, POOL,
                 &(pool_layout){.a_length = latent, .parts = 1, .part_ends = {expanded}, .a_deviation = deviation});
    }
    scene_add_scratch(self, OWN_SCRATCH, "scratch", scratch_bytes(self, self->subject));
    self->tensors[OWN_SCRATCH].cpu_count = scratch_bytes(self, BACKEND_CPU);
    self->bf16_tolerance = 0.025; /* as for ordinary attention */
    count_work(self);
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    latent_op op = {.out = at[OUT],
                    .in = at[IN],
                    .heads = self->shape->latent,
                    .latent_norm = {.kind = NORM_RMS, .epsilon = LATENT_EPSILON, .gains = at[LATENT_GAINS]},
                    .kv_up = weights_matrix(self, KV_UP, at),
                    .adapters = pool_site(self, at[POOL]),
                    .rope_frequencies = at[FREQUENCIES],
                    .short_frequencies = (float *)at[FREQUENCIES] + self->shape->latent.rope_dim / 2,
                    .rope_scale = rope_scale(self),
                    .interleaved_rope = !self->shape->halved_rope,
                    .score_scale = score_scale(self),
                    .kv = at[KV],
                    .block_stride = (int32_t)(block_elements(self) * dtype_size(backend_activation_type(api->kind))),
                    .table = own_table(self),
                    .scratch = at[OWN_SCRATCH]};
    if (query_rank(self)) {
        op.query_up = (gemm_op){.out.values = at[QUERIES],
                                .weight = weights_matrix(self, QUERY_UP, at),
                                .norm = {.kind = NORM_RMS, .epsilon = QUERY_EPSILON, .gains = at[QUERY_GAINS]},
                                .normed.values = at[OWN_SCRATCH],
                                .epilogue = GEMM_STORE,
                                .weight_scratch = at[WEIGHT_SCRATCH]};
    }
    return api->latent(device, &op);
}

static void rotate(double *values, const scene *self, const batch_sequence *sequence, int32_t position) {
    size_t half = self->shape->latent.rope_dim / 2;
    const float *frequencies = self->tensors[FREQUENCIES].values + (sequence->short_rope ? half : 0);
    for (size_t i = 0; i < half; i++) {
        double *first = values + (self->shape->halved_rope ? i : 2 * i);
        double *second = first + (self->shape->halved_rope ? half : 1);
        double angle = (float)position * frequencies[i], low = *first, high = *second;
        *first = (low * cos(angle) - high * sin(angle)) * rope_scale(self);
        *second = (high * cos(angle) + low * sin(angle)) * rope_scale(self);
    }
}

static const float *input_of(const scene *self, const batch_sequence *sequence, int32_t position) {
    return self->tensors[IN].values + (sequence->first_row + position - sequence->position) * self->tensors[IN].count;
}

/* Gives what the cache holds for a position, and first stores that of a new row. */
static void take_position(double *cached, const scene *self, outcome *out, const batch_sequence *sequence,
                          int32_t position) {
    size_t latent = self->shape->latent.latent_dim, width = cached_width(self);
    float *stored = out->values[KV] + cached_offset(self, sequence, position);
    if (position >= sequence->position) {
        const float *in = input_of(self, sequence, position) + self->tensors[IN].count - width;
        reference_norm(cached, in, self->tensors[LATENT_GAINS].values, latent, LATENT_EPSILON);
        reference_norm(cached + latent, in + latent, NULL, width - latent, 0);
        rotate(cached + latent, self, sequence, position);
        for (size_t i = 0; i < width; i++) {
            stored[i] = (float)cached[i];
        }
    }
    reference_norm(cached, stored, NULL, width, 0);
}

static void multiply(double *out, const double *in, const float *weights, size_t rows, size_t columns) {
    for (size_t i = 0; i < rows; i++) {
        out[i] = reference_dot(in, weights + i * columns, columns);
    }
}

static void make_queries(double *queries, const scene *self, const float *query_up, const float *in) {
    size_t width = latent_query_width(&self->shape->latent), rank = query_rank(self);
    if (!rank) {
        reference_norm(queries, in, NULL, width, 0);
        return;
    }
    double *normed = mem_alloc(rank, sizeof *normed);
    reference_norm(normed, in, self->tensors[QUERY_GAINS].values, rank, QUERY_EPSILON);
    multiply(queries, normed, query_up, width, rank);
    free(normed);
}

/* A sequence's positions so far, each as the cache holds it and then as every head's plain key and value. */
typedef struct {
    double *values;
    size_t width, count;
} history;

/* Scores are small here, so a double holds their exponentials as they are. */
static void attend_head(float *out, const scene *self, const history *seen, size_t head, const double *query) {
    const latent_layout *heads = &self->shape->latent;
    double sums[LATENT_CPU_MAX_WIDTH] = {0}, total = 0;
    for (const double *each = seen->values; each < seen->values + seen->count * seen->width; each += seen->width) {
        const double *key = each + cached_width(self) + head * (heads->plain_dim + heads->value_dim);
        double score = 0;
        for (int32_t i = 0; i < heads->plain_dim; i++) {
            score += query[i] * key[i];
        }
        for (int32_t i = 0; i < heads->rope_dim; i++) {
            score += query[heads->plain_dim + i] * each[heads->latent_dim + i];
        }
        double weight = exp(score * score_scale(self));
        total += weight;
        for (int32_t i = 0; i < heads->value_dim; i++) {
            sums[i] += weight * key[heads->plain_dim + i];
        }
    }
    for (int32_t i = 0; i < heads->value_dim; i++) {
        out[i] = (float)(sums[i] / total);
    }
}

static void attend_sequence(const scene *self, outcome *out, const batch_sequence *sequence, const float *query_up,
                            const float *kv_up) {
    const latent_layout *heads = &self->shape->latent;
    int32_t end = sequence->position + sequence->rows;
    pool_module module = pool_find(self, POOL, sequence->first_row, 0, 0);
    history seen = {.width = cached_width(self) + expanded_width(self)};
    seen.values = mem_alloc(end * seen.width, sizeof *seen.values);
    double *queries = mem_alloc(latent_query_width(heads), sizeof *queries);
    for (int32_t position = 0; position < end; position++) {
        double *cached = seen.values + seen.count++ * seen.width, *expanded = cached + cached_width(self);
        take_position(cached, self, out, sequence, position);
        multiply(expanded, cached, kv_up, expanded_width(self), heads->latent_dim);
        pool_adapt_part(expanded, self, &module, 0, cached);
    }
    for (int32_t position = sequence->position; !self->shape->only_stores && position < end; position++) {
        seen.count = self->shape->sees_block ? end : position + 1;
        make_queries(queries, self, query_up, input_of(self, sequence, position));
        float *row =
            out->values[OUT] + (sequence->first_row + position - sequence->position) * self->tensors[OUT].count;
        for (size_t head = 0; head < (size_t)heads->heads; head++) {
            double *query = queries + head * (heads->plain_dim + heads->rope_dim);
            rotate(query + heads->plain_dim, self, sequence, position);
            attend_head(row + head * heads->value_dim, self, &seen, head, query);
        }
    }
    free(queries);
    free(seen.values);
}

static void reference(const scene *self, outcome *out) {
    float *query_up = query_rank(self) ? weights_decode(self, QUERY_UP, 0) : NULL;
    float *kv_up = weights_decode(self, KV_UP, 0);
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        attend_sequence(self, out, &self->sequences[i], query_up, kv_up);
    }
    free(kv_up);
    free(query_up);
}

const operation LATENT = {"latent", build, call, .reference = reference};
