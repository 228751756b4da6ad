#include "lib/base/mem.h"
#include "tests/kernels/pool.h"

enum { OUT, TABLE, LAST_TOKENS, POOL, POSITIONS };

/* Odd variants hold the middle third of a vocabulary. */
static int32_t first_token(const scene *self) {
    return self->variant % 2 * self->shape->weight_rows;
}

/* It ends with the last position of the batch, so that a read past that meets the guard. */
static void add_positions(scene *self) {
    size_t end = 0;
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        end = MAX_OF(end, (size_t)self->sequences[i].position + self->sequences[i].rows);
    }
    scene_add_random(self, POSITIONS,
                     (tensor){"positions", INPUT, AS_ACTIVATION, FIXED, .count = end * self->shape->columns}, 0, 1);
    self->bf16_tolerance += 0x1p-8;
}

static void build(scene *self) {
    int32_t rows = self->shape->weight_rows, first = first_token(self), vocab_size = rows + 2 * first;
    size_t columns = self->shape->columns;
    strbuf_printf(&self->name, ", from token %d", first);
    scene_add(self, OUT, (tensor){"out", OUTPUT, AS_ACTIVATION, PER_ROW, .count = columns});
    scene_add_random(self, TABLE, (tensor){"table", INPUT, AS_WEIGHT, FIXED, .count = rows * columns}, 0, 1);
    int32_t *last_tokens =
        (int32_t *)scene_add(self, LAST_TOKENS, (tensor){"last_tokens", OUTPUT, AS_INTEGER, .count = self->slots});
    for (int32_t slot = 0; slot < self->slots; slot++) {
        last_tokens[slot] = scene_random(self, vocab_size);
    }
    const int32_t edges[] = {first + rows - 1, first, (first + rows) % vocab_size, first ? first - 1 : 0};
    for (int32_t row = 0; row < self->step.rows; row++) {
        self->tokens[row] = row < 8 && row % 2 == 0 ? edges[row / 2] : scene_random(self, vocab_size);
    }
    for (int32_t i = 1; i < self->step.sequence_count; i += 2) {
        self->tokens[self->sequences[i].first_row] = BATCH_LAST_SAMPLE;
    }
    self->bf16_tolerance = self->shape->scale ? 0x1p-8 : 0;
    if (pool_is_wanted(self->shape)) {
        pool_add(self, POOL,
                 &(pool_layout){.a_length = rows,
                                .parts = 1,
                                .part_ends = {self->shape->columns},
                                .a_deviation = 1,
                                .tokens = rows,
                                .own_deviation = 1});
        self->bf16_tolerance = 0.01;
    }
    if (self->shape->learned_positions) {
        add_positions(self);
    }
}

static status call(const scene *self, const backend_interface *api, backend *device, void *const *at) {
    matrix table = {.data = at[TABLE],
                    .format = scene_format(self),
                    .rows = self->shape->weight_rows,
                    .columns = self->shape->columns};
    return api->embed(device, &(embed_op){at[OUT], table, first_token(self), self->shape->scale, at[LAST_TOKENS],
                                          pool_site(self, at[POOL]), at[POSITIONS]});
}

static void reference(const scene *self, outcome *out) {
    const int32_t *last_tokens = (const int32_t *)self->tensors[LAST_TOKENS].values;
    size_t columns = self->shape->columns;
    const float *positions = self->tensors[POSITIONS].values;
    double scale = self->shape->scale ? self->shape->scale : 1;
    for (int32_t row = 0; row < self->step.rows; row++) {
        const batch_sequence *sequence = scene_sequence_of(self, row);
        int32_t slot = sequence->slot, position = sequence->position + row - sequence->first_row;
        int32_t entry =
            (self->tokens[row] == BATCH_LAST_SAMPLE ? last_tokens[slot] : self->tokens[row]) - first_token(self);
        bool is_held = entry >= 0 && entry < self->shape->weight_rows;
        pool_module module = pool_find(self, POOL, row, 0, 0);
        double shrunk[ADAPTER_MAX_RANK];
        for (size_t i = 0; is_held && i < module.rank; i++) {
            shrunk[i] = module.a[entry * module.rank + i];
        }
        pool_own_rows own = pool_find_own_rows(self, POOL, row);
        const float *replaced = NULL;
        for (int32_t i = 0; i < own.count; i++) {
            replaced = own.tokens[i] == entry ? own.values + i * columns : replaced;
        }
        for (size_t i = 0; i < columns; i++) {
            double token =
                is_held ? pool_adapt(&module, i, self->tensors[TABLE].values[entry * columns + i], shrunk) : 0;
            token = replaced ? replaced[i] : token;
            double learned = positions ? positions[position * columns + i] : 0;
            out->values[OUT][row * columns + i] = (float)(scale * token + learned);
        }
    }
}

const operation EMBED = {"embed", build, call, .reference = reference};
