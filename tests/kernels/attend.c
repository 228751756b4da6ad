/* Attention over a cache in which all that the layer must not read is NaN: the rest of a sequence's last page, and the
 * blocks of other tables, of other groups and of pages that have left the window. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/backend/fp8.h"
#include "lib/base/mem.h"
#include "tests/kernels/scene.h"

enum { OUT, QKV, KV, Q_NORM, K_NORM, FREQUENCIES, SINKS };

enum {
    SPARE_PAGES = 2, /* the first blocks, which are full of NaN */
    FREED_PAGES = 4, /* so many entries before a sequence's first live page name one of those */
    OWN_PAGES = 260, /* a sequence's older pages are all one shared page, which keeps far positions cheap */
    MAX_HEAD_DIM = 512,
};

static const float NORM_EPSILON = 0.05f;
static const double KEY_ERROR = 5e-6; /* of a rotation in floats, as a share of the head's largest element */

static float rope_scale(const scene *self) {
    return self->shape->rope_scale ? self->shape->rope_scale : 1;
}

/* Scores spread enough that a few positions matter, even among thousands. */
static float score_scale(const scene *self) {
    return 1.5f / sqrtf((float)self->shape->heads.head_dim);
}

/* The room of one head at the start of each block may belong to another layer. */
static int32_t foreign_heads(const scene *self) {
    return self->shape->spaced_blocks ? 1 : 0;
}

/* The runs of head_dim between a row's queries and its gates. */
static int32_t source_heads(const scene *self) {
    attend_sources sources = self->shape->sources;
    return self->shape->heads.kv_heads * (sources == ATTEND_STORED ? 0 : sources == ATTEND_KEY_AS_VALUE ? 1 : 2);
}

static float *row_head(const scene *self, int32_t row, size_t head) {
    return self->tensors[QKV].values + row * self->tensors[QKV].count + head * self->shape->heads.head_dim;
}

static float *row_key(const scene *self, int32_t row, int32_t kv_head) {
    return row_head(self, row, self->shape->heads.q_heads + kv_head);
}

static float *row_value(const scene *self, int32_t row, int32_t kv_head) {
    return row_key(self, row, source_heads(self) - self->shape->heads.kv_heads + kv_head);
}

/* Where the key of a position starts. Its value is a page's worth of keys later. */
static size_t key_offset(const scene *self, int32_t page, int32_t kv_head, int32_t position) {
    const head_layout *heads = &self->shape->heads;
    size_t head = (size_t)page * (foreign_heads(self) + heads->kv_heads) + foreign_heads(self) + kv_head;
    return (head * 2 * BATCH_PAGE_TOKENS + position % BATCH_PAGE_TOKENS) * heads->head_dim;
}

static int32_t own_group(const scene *self) {
    return self->group_count - 1;
}

static int32_t own_table(const scene *self) {
    return self->groups[own_group(self)].tables / 2;
}

static int32_t *table_entry(const scene *self, const batch_sequence *sequence, int32_t page) {
    int32_t group = own_group(self);
    return &self->blocks[sequence->origins[group] + page * self->groups[group].tables + own_table(self)];
}

static int32_t page_of(const scene *self, const batch_sequence *sequence, int32_t position) {
    return *table_entry(self, sequence, position / BATCH_PAGE_TOKENS);
}

static int32_t first_live_page(const batch_group *group, const batch_sequence *sequence) {
    return group->window ? MAX_OF(sequence->position - group->window + 1, 0) / BATCH_PAGE_TOKENS : 0;
}

static int32_t page_count(const batch_sequence *sequence) {
    return DIVIDE_UP(sequence->position + sequence->rows, BATCH_PAGE_TOKENS);
}

static void poison(scene *self, int32_t page, int32_t position) {
    size_t head_dim = self->shape->heads.head_dim;
    for (int32_t head = 0; head < self->shape->heads.kv_heads; head++) {
        float *key = self->tensors[KV].values + key_offset(self, page, head, position);
        for (size_t i = 0; i < head_dim; i++) {
            key[i] = key[BATCH_PAGE_TOKENS * head_dim + i] = NAN;
        }
    }
}

static void rotate(double *out, const scene *self, const float *head, int norm, const batch_sequence *sequence,
                   int32_t position) {
    size_t head_dim = self->shape->heads.head_dim, half = (head_dim - self->shape->unrotated) / 2;
    const float *frequencies = self->tensors[FREQUENCIES].values + (sequence->short_rope ? head_dim / 2 : 0);
    reference_norm(out, head, self->tensors[norm].values, head_dim, NORM_EPSILON);
    for (size_t i = 0; i < half; i++) {
        double angle = (float)position * frequencies[i], low = out[i], high = out[half + i];
        out[i] = (low * cos(angle) - high * sin(angle)) * rope_scale(self);
        out[half + i] = (high * cos(angle) + low * sin(angle)) * rope_scale(self);
    }
}

static void prepare_value(double *out, const scene *self, const float *head) {
    size_t head_dim = self->shape->heads.head_dim;
    double squares = 0;
    for (size_t i = 0; i < head_dim; i++) {
        squares += (double)head[i] * head[i];
    }
    for (size_t i = 0; i < head_dim; i++) {
        out[i] = self->shape->norms_values ? head[i] / sqrt(squares / (double)head_dim + NORM_EPSILON) : head[i];
    }
}

/* What an FP8 page gives back for a head whose every magnitude was first raised by `shift`. */
static void quantize_head(float *out, const double *head, size_t head_dim, double shift) {
    double rounded[MAX_HEAD_DIM], largest = 0, scale = ldexp(1, FP8_KV_LEAST_EXPONENT);
    for (size_t i = 0; i < head_dim; i++) {
        rounded[i] = reference_round(head[i] + copysign(1, head[i]) * shift, DTYPE_BF16);
        largest = MAX_OF(largest, fabs(rounded[i]));
    }
    while (largest > scale * FP8_LARGEST && scale < 1 << FP8_KV_MOST_EXPONENT) {
        scale *= 2;
    }
    for (size_t i = 0; i < head_dim; i++) {
        out[i] = (float)(reference_round(rounded[i] / scale, DTYPE_F8) * scale);
    }
}

/* An element of a head that could round either way under a float's error, or -1. */
static int32_t doubtful_element(const scene *self, const double *turned) {
    int32_t head_dim = self->shape->heads.head_dim;
    double error = 0;
    float low[MAX_HEAD_DIM], high[MAX_HEAD_DIM];
    for (int32_t i = 0; i < head_dim; i++) {
        error = MAX_OF(error, KEY_ERROR * fabs(turned[i]));
    }
    quantize_head(low, turned, head_dim, -error);
    quantize_head(high, turned, head_dim, error);
    for (int32_t i = 0; i < head_dim; i++) {
        if (low[i] != high[i] && !isnan(low[i])) {
            return i;
        }
    }
    return -1;
}

/* Each of these two changes a doubtful element, and returns whether there was one. */
static bool change_key(scene *self, int32_t row, int32_t kv_head) {
    const batch_sequence *sequence = scene_sequence_of(self, row);
    float *key = row_key(self, row, kv_head);
    double turned[MAX_HEAD_DIM];
    rotate(turned, self, key, K_NORM, sequence, sequence->position + row - sequence->first_row);
    int32_t half = (self->shape->heads.head_dim - self->shape->unrotated) / 2, element = doubtful_element(self, turned);
    if (element >= 2 * half) {
        scene_fill(self, key + element, 1, self->precision, 0, 2 * fabsf(key[element]));
    } else if (element >= 0) {
        float *low = key + (element < half ? element : element - half), size = fabsf(*low) + fabsf(low[half]);
        scene_fill(self, low, 1, self->precision, 0, size);
        scene_fill(self, low + half, 1, self->precision, 0, size);
    }
    return element >= 0;
}

static bool change_value(scene *self, int32_t row, int32_t kv_head) {
    float *value = row_value(self, row, kv_head);
    double normed[MAX_HEAD_DIM];
    prepare_value(normed, self, value);
    int32_t element = self->shape->norms_values ? doubtful_element(self, normed) : -1;
    if (element >= 0) {
        scene_fill(self, value + element, 1, self->precision, 0, 0.5f);
    }
    return element >= 0;
}

/* One flipped rounding moves a key by up to an eighth, which would need a wide tolerance for all that attends to it. So
 * keys and values are changed until none can flip, and the pages must then be exact. */
static void settle_row(scene *self, int32_t row) {
    for (int32_t head = 0; source_heads(self) && head < self->shape->heads.kv_heads;) {
        head += !change_key(self, row, head) && !change_value(self, row, head);
    }
}

static void multiply_head(float *head, size_t head_dim, float factor) {
    for (size_t i = 0; i < head_dim; i++) {
        head[i] *= factor;
    }
}

/* With a norm, keys keep their size whatever they start from. */
static int key_exponent(const scene *self, size_t kv_head) {
    static const int EXPONENTS[] = {9, -12, 0, 4};
    return self->shape->head_norm ? 0 : EXPONENTS[kv_head % COUNT_OF(EXPONENTS)];
}

/* Values reach past both bounds of an FP8 scale, and a few are zero. Tokens differ too, so each needs its own scale. */
static void resize_token(scene *self, float *key, float *value, size_t kv_head) {
    static const int EXPONENTS[] = {-9, 16, -35, 5};
    size_t head_dim = self->shape->heads.head_dim;
    multiply_head(key, head_dim, ldexpf(1, key_exponent(self, kv_head) - scene_random(self, 3)));
    float factor = ldexpf(1, EXPONENTS[kv_head % COUNT_OF(EXPONENTS)] - scene_random(self, 3));
    multiply_head(value, head_dim, scene_random(self, 50) ? factor : 0);
}

/* Queries make up for their keys, so that the scores stay the same size. */
static void resize_row(scene *self, int32_t row) {
    const head_layout *heads = &self->shape->heads;
    size_t head_dim = heads->head_dim;
    float *queries = self->tensors[QKV].values + row * self->tensors[QKV].count;
    for (int32_t head = 0; head < heads->q_heads; head++) {
        multiply_head(queries + head * head_dim, head_dim,
                      ldexpf(1, -key_exponent(self, (head + heads->group_offset) / heads->group)));
    }
    for (size_t head = 0; head < (size_t)heads->kv_heads; head++) {
        float *key = queries + (heads->q_heads + head) * head_dim;
        resize_token(self, key, key + heads->kv_heads * head_dim, head);
    }
}

static void fill_pages(scene *self, int32_t pages) {
    const shape *from = self->shape;
    size_t head_dim = from->heads.head_dim, count = key_offset(self, pages, -foreign_heads(self), 0);
    float *kv = scene_add(
        self, KV,
        (tensor){"kv", STATE, from->fp8_kv ? AS_FP8_KV : AS_ACTIVATION, FIXED, count, .compare_width = head_dim});
    scene_fill(self, kv, count, from->fp8_kv ? DTYPE_F8 : self->precision, 0, 1);
    for (int32_t token = 0; from->uneven_heads && token < pages * BATCH_PAGE_TOKENS; token++) {
        for (int32_t head = 0; head < from->heads.kv_heads; head++) {
            float *key = kv + key_offset(self, token / BATCH_PAGE_TOKENS, head, token);
            resize_token(self, key, key + BATCH_PAGE_TOKENS * head_dim, head);
        }
    }
    for (int32_t page = 0; foreign_heads(self) && page < pages; page++) {
        for (size_t i = key_offset(self, page, -1, 0); i < key_offset(self, page, 0, 0); i++) {
            kv[i] = NAN;
        }
    }
    float largest = ldexpf(FP8_LARGEST, FP8_KV_MOST_EXPONENT);
    for (size_t i = 0; from->fp8_kv && from->uneven_heads && i < count; i++) {
        kv[i] = fabsf(kv[i]) > largest ? copysignf(largest, kv[i]) : kv[i];
    }
}

/* The other groups have other windows, so that work lists which were made for them would show. Every entry names block
 * 0 for now. */
static void add_tables(scene *self) {
    static const batch_group OTHERS[BATCH_MAX_GROUPS] = {{0, 2}, {3, 1}, {70, 5}};
    const shape *from = self->shape;
    self->group_count = MAX_OF(from->groups, 1);
    memcpy(self->groups, OTHERS, sizeof OTHERS);
    self->groups[own_group(self)] = (batch_group){from->in_full_group ? 0 : from->window, MAX_OF(from->tables, 1)};
    for (batch_sequence *sequence = self->sequences; sequence < self->sequences + self->step.sequence_count;
         sequence++) {
        for (int32_t i = 0; i < self->group_count; i++) {
            const batch_group *group = &self->groups[i];
            int32_t first = first_live_page(group, sequence), absent = MAX_OF(first - FREED_PAGES, 0);
            sequence->origins[i] = self->step.block_count - absent * group->tables;
            self->step.block_count += (page_count(sequence) - absent) * group->tables;
        }
    }
    self->step.blocks = self->blocks = mem_alloc(self->step.block_count, sizeof *self->blocks);
}

/* The first pages belong to nobody and the next is the shared one. The rest are dealt out shuffled. */
static void add_kv(scene *self) {
    add_tables(self);
    const batch_group *group = &self->groups[own_group(self)];
    int32_t owned = 0, dealt = 0;
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        owned += MIN_OF(page_count(&self->sequences[i]) - first_live_page(group, &self->sequences[i]), OWN_PAGES);
    }
    int32_t *order = mem_alloc(owned, sizeof *order);
    scene_shuffle(self, order, owned);
    fill_pages(self, SPARE_PAGES + 1 + owned);
    for (int32_t position = 0; position < SPARE_PAGES * BATCH_PAGE_TOKENS; position++) {
        poison(self, position / BATCH_PAGE_TOKENS, position);
    }
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        const batch_sequence *sequence = &self->sequences[i];
        int32_t pages = page_count(sequence);
        for (int32_t page = first_live_page(group, sequence); page < pages; page++) {
            *table_entry(self, sequence, page) = SPARE_PAGES + (page < pages - OWN_PAGES ? 0 : 1 + order[dealt++]);
        }
        int32_t stored = sequence->position + (source_heads(self) ? 0 : sequence->rows);
        for (int32_t position = stored; position < pages * BATCH_PAGE_TOKENS; position++) {
            poison(self, page_of(self, sequence, position), position);
        }
    }
    free(order);
}

static void count_work(scene *self) {
    const head_layout *heads = &self->shape->heads;
    size_t element_bytes = dtype_size(self->shape->fp8_kv ? DTYPE_F8 : self->precision);
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        double position = self->sequences[i].position, rows = self->sequences[i].rows;
        self->bytes += 2 * (position + rows) * heads->kv_heads * heads->head_dim * (double)element_bytes;
        self->flops += 4 * rows * (position + (rows + 1) / 2) * heads->q_heads * heads->head_dim;
    }
}

static void build(scene *self) {
    const head_layout *heads = &self->shape->heads;
    size_t head_dim = heads->head_dim;
    size_t qkv_width = ((self->shape->gated ? 2 : 1) * heads->q_heads + source_heads(self)) * head_dim;
    scene_add_random(self, QKV, (tensor){"qkv", SCRATCH, AS_ACTIVATION, PER_ROW, .count = qkv_width}, 0,
                     self->shape->head_norm ? 0.5f : 1);
    role kind = scene_spoil_sequence(self, QKV) ? STATE : OUTPUT;
    if (!self->shape->only_stores) {
        scene_add(self, OUT,
                  (tensor){"out", kind, AS_ACTIVATION, PER_ROW, heads->q_heads * head_dim, .compare_width = head_dim});
    }
    add_kv(self);
    if (self->shape->head_norm) {
        scene_add_random(self, Q_NORM, (tensor){"q_norm", INPUT, AS_ACTIVATION, FIXED, .count = head_dim}, 1, 0.3f);
        scene_add_random(self, K_NORM, (tensor){"k_norm", INPUT, AS_ACTIVATION, FIXED, .count = head_dim}, 1, 0.3f);
    }
    if (self->shape->sinks) { /* They range from negligible to the largest of thousands of scores. */
        scene_add_random(self, SINKS, (tensor){"sinks", INPUT, AS_FLOAT, FIXED, .count = heads->q_heads}, 3, 3);
    }
    /* The short ones follow the others. */
    float *frequencies = scene_add(self, FREQUENCIES, (tensor){"frequencies", INPUT, AS_FLOAT, .count = head_dim});
    for (size_t i = 0; i < head_dim / 2; i++) {
        frequencies[i] = self->shape->no_rope ? 0 : powf(10000, -2 * (float)i / (float)head_dim);
        frequencies[head_dim / 2 + i] = frequencies[i] * 0.75f;
    }
    for (int32_t row = 0; row < self->step.rows; row++) {
        if (self->shape->gated) { /* from nearly shut to nearly open */
            multiply_head(row_head(self, row, heads->q_heads + source_heads(self)), heads->q_heads * head_dim, 4);
        }
        if (self->shape->uneven_heads) {
            resize_row(self, row);
        }
        if (self->shape->fp8_kv) {
            settle_row(self, row);
        }
    }
    /* Rounding queries and keys to bf16 moves a score by about 0.005, and its weight by as large a share. */
    self->bf16_tolerance = 0.025;
    count_work(self);
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    int32_t head_dim = self->shape->heads.head_dim, block_heads = foreign_heads(self) + self->shape->heads.kv_heads;
    int32_t head_bytes = self->shape->fp8_kv ? fp8_kv_head_bytes(head_dim)
                                             : 2 * BATCH_PAGE_TOKENS * head_dim *
                                                   (int32_t)dtype_size(backend_activation_type(api->kind));
    return api->attend(device, &(attend_op){.out = at[OUT],
                                            .qkv = at[QKV],
                                            .kv = (char *)at[KV] + (ptrdiff_t)foreign_heads(self) * head_bytes,
                                            .kv_is_fp8 = self->shape->fp8_kv,
                                            .cache_group = own_group(self),
                                            .table = own_table(self),
                                            .heads = self->shape->heads,
                                            .q_norm = at[Q_NORM],
                                            .k_norm = at[K_NORM],
                                            .norm_epsilon = NORM_EPSILON,
                                            .unrotated = self->shape->unrotated,
                                            .rope_frequencies = at[FREQUENCIES],
                                            .short_frequencies = (float *)at[FREQUENCIES] + head_dim / 2,
                                            .rope_scale = rope_scale(self),
                                            .score_scale = score_scale(self),
                                            .window = self->shape->window,
                                            .score_cap = self->shape->cap,
                                            .growth = self->shape->growth,
                                            .sinks = at[SINKS],
                                            .block_stride = foreign_heads(self) ? block_heads * head_bytes : 0,
                                            .sources = (uint8_t)self->shape->sources,
                                            .norms_values = self->shape->norms_values,
                                            .gated = self->shape->gated});
}

/* Scores are small here, so a double holds their exponentials as they are. */
static void attend_head(float *out, const scene *self, const float *kv, const batch_sequence *sequence,
                        int32_t position, int32_t head, const double *query) {
    size_t head_dim = self->shape->heads.head_dim;
    int32_t kv_head = (head + self->shape->heads.group_offset) / self->shape->heads.group;
    double sums[MAX_HEAD_DIM] = {0}, total = self->shape->sinks ? exp((double)self->tensors[SINKS].values[head]) : 0;
    int32_t window = self->shape->window;
    for (int32_t seen = position; seen >= 0 && (!window || position - seen < window); seen--) {
        const float *key = kv + key_offset(self, page_of(self, sequence, seen), kv_head, seen);
        double score = 0;
#pragma omp simd reduction(+ : score)
        for (size_t i = 0; i < head_dim; i++) {
            score += query[i] * key[i];
        }
        double weight = exp(reference_cap(score * score_scale(self), self->shape->cap));
        total += weight;
#pragma omp simd
        for (size_t i = 0; i < head_dim; i++) {
            sums[i] += weight * key[BATCH_PAGE_TOKENS * head_dim + i];
        }
    }
    for (size_t i = 0; i < head_dim; i++) {
        out[i] = (float)(sums[i] / total);
    }
}

static void store_head(float *stored, const scene *self, const double *head) {
    size_t head_dim = self->shape->heads.head_dim;
    for (size_t i = 0; i < head_dim; i++) {
        stored[i] = (float)head[i];
    }
    if (self->shape->fp8_kv) {
        quantize_head(stored, head, head_dim, 0);
    }
}

static void store_row(const scene *self, outcome *out, const batch_sequence *sequence, int32_t row) {
    const head_layout *heads = &self->shape->heads;
    size_t head_dim = heads->head_dim;
    int32_t position = sequence->position + row - sequence->first_row;
    double turned[MAX_HEAD_DIM];
    for (int32_t head = 0; source_heads(self) && head < heads->kv_heads; head++) {
        float *stored = out->values[KV] + key_offset(self, page_of(self, sequence, position), head, position);
        rotate(turned, self, row_key(self, row, head), K_NORM, sequence, position);
        store_head(stored, self, turned);
        prepare_value(turned, self, row_value(self, row, head));
        store_head(stored + BATCH_PAGE_TOKENS * head_dim, self, turned);
    }
}

static void attend_row(const scene *self, outcome *out, const batch_sequence *sequence, int32_t row) {
    const head_layout *heads = &self->shape->heads;
    size_t head_dim = heads->head_dim;
    int32_t position = sequence->position + row - sequence->first_row;
    int32_t last_seen = self->shape->sees_block ? sequence->position + sequence->rows - 1 : position;
    double turned[MAX_HEAD_DIM];
    query_growth growth = self->shape->growth;
    double factor = growth.beta ? 1 + growth.beta * log(1 + floor((double)position / growth.period)) : 1;
    for (int32_t head = 0; head < heads->q_heads; head++) {
        rotate(turned, self, row_head(self, row, head), Q_NORM, sequence, position);
        for (size_t i = 0; i < head_dim; i++) {
            turned[i] *= factor;
        }
        float *result = out->values[OUT] + row * self->tensors[OUT].count + head * head_dim;
        attend_head(result, self, out->values[KV], sequence, last_seen, head, turned);
        for (size_t i = 0; self->shape->gated && i < head_dim; i++) {
            double gate = row_head(self, row, heads->q_heads + source_heads(self) + head)[i];
            result[i] = (float)(result[i] / (1 + exp(-gate)));
        }
    }
}

static void reference(const scene *self, outcome *out) {
    for (int32_t row = 0; row < self->step.rows; row++) {
        store_row(self, out, scene_sequence_of(self, row), row);
    }
    for (int32_t row = 0; !self->shape->only_stores && row < self->step.rows; row++) {
        attend_row(self, out, scene_sequence_of(self, row), row);
    }
}

const operation ATTEND = {"attend", build, call, .reference = reference};
