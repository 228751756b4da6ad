#include "tests/kernels/pool.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"

enum {
    UNIT_FLOATS = ADAPTER_UNIT_BYTES / sizeof(float),
    FIRST_MODULE = 9, /* past the adapter's first unit */
    MODULES = FIRST_MODULE + ADAPTER_MAX_PARTS + 1,
    TABLE_UNITS = DIVIDE_UP(MODULES * sizeof(adapter_module), ADAPTER_UNIT_BYTES),
};

static const int32_t RANKS[] = {8, 16, 24, 64, 136};
static const float SCALES[] = {2, 0.5f, 1.3f};

typedef struct {
    adapter_module modules[MODULES];
    adapter_module *of_experts; /* [parts, experts] */
    adapter_own_rows own;
    uint32_t start, units;
} adapter_plan;

bool pool_is_wanted(const shape *from) {
    return from->adapters || from->base;
}

/* Leaves a gap of NaN after each tensor. */
static uint32_t reserve(adapter_plan *plan, size_t floats) {
    uint32_t first = plan->units;
    plan->units += (uint32_t)DIVIDE_UP(floats, UNIT_FLOATS) + 1;
    return first;
}

static size_t part_rows(const scene *self, int32_t part) {
    return self->site.part_ends[part] - (part ? self->site.part_ends[part - 1] : 0);
}

/* Consecutive numbers differ in every trait. */
static adapter_module plan_module(adapter_plan *plan, const scene *self, int32_t number, int32_t part, bool has_gains) {
    const shape *from = self->shape;
    adapter_module module = {0};
    if ((number + part) % 7 < 2 && from->adapters * self->site.parts > 2) {
        return module;
    }
    module.rank = from->rank ? from->rank : RANKS[(number + number % 3 * part) % COUNT_OF(RANKS)];
    module.scale = SCALES[(number + part) % COUNT_OF(SCALES)];
    module.a = reserve(plan, self->a_lengths[part] * module.rank);
    module.b = reserve(plan, part_rows(self, part) * module.rank);
    module.gains = number % 2 && has_gains ? reserve(plan, part_rows(self, part)) : 0;
    return module;
}

/* Each expert counts as the next adapter. Where its gate and up have one rank they are fused, and of several adapters
 * some have no table for a part. */
static void plan_experts(adapter_plan *plan, const scene *self, int32_t number, int32_t part, bool has_gains) {
    size_t experts = self->adapted_experts;
    if ((number + part) % 5 == 0 && self->shape->adapters > 1) {
        return;
    }
    plan->modules[FIRST_MODULE + part].experts = reserve(plan, experts * sizeof(adapter_module) / sizeof(float));
    for (size_t expert = 0; expert < experts; expert++) {
        adapter_module *module = &plan->of_experts[part * experts + expert], *gate = &plan->of_experts[expert];
        *module = plan_module(plan, self, number + (int32_t)expert, part, has_gains);
        if (part == 1 && module->rank == gate->rank) {
            module->a = gate->a;
            module->scale = expert % 4 ? gate->scale : module->scale;
        }
    }
}

/* Only some adapters lack tokens, since beside their logits no other error would show. */
static void plan_own_rows(adapter_plan *plan, const scene *self, int32_t tokens, int32_t number) {
    adapter_own_rows *own = &plan->own;
    own->end = number % 4 == 3 ? tokens * 2 / 3 : tokens;
    own->count = own->end * self->shape->own_percent / 100;
    plan->modules[FIRST_MODULE].own_rows = reserve(plan, sizeof *own / sizeof(float));
    own->tokens = reserve(plan, own->count);
    own->biases = reserve(plan, own->count);
    own->values = reserve(plan, (size_t)own->count * self->shape->columns);
}

/* The modules of other matrices give NaN if they are applied. */
static void plan_adapter(adapter_plan *plan, const scene *self, const pool_layout *layout, int32_t number) {
    plan->units = TABLE_UNITS;
    plan->of_experts = mem_alloc((size_t)layout->parts * layout->experts, sizeof *plan->of_experts);
    for (int32_t i = 0; i < MODULES; i++) {
        plan->modules[i] = (adapter_module){.rank = ADAPTER_RANK_MULTIPLE, .scale = NAN};
    }
    for (int32_t part = 0; part < layout->parts; part++) {
        plan->modules[FIRST_MODULE + part] = (adapter_module){0};
        if (layout->experts) {
            plan_experts(plan, self, number, part, !layout->without_gains);
        } else {
            plan->modules[FIRST_MODULE + part] = plan_module(plan, self, number, part, !layout->without_gains);
        }
    }
    if (self->shape->own_percent && (number % 3 || self->shape->adapters == 1)) {
        plan_own_rows(plan, self, layout->tokens, number);
    }
}

static bool is_down(const pool_layout *layout, int32_t part) {
    return layout->experts && part == layout->parts - 1;
}

/* An adapter's term is about as large as the output that it changes. */
static void fill_module(scene *self, float *resident, const adapter_module *module, const pool_layout *layout,
                        int32_t part) {
    size_t rank = module->rank, rows = part_rows(self, part);
    if (rank) {
        scene_fill(self, resident + (size_t)module->a * UNIT_FLOATS, self->a_lengths[part] * rank, self->precision, 0,
                   is_down(layout, part) ? layout->down_a_deviation : layout->a_deviation);
        scene_fill(self, resident + (size_t)module->b * UNIT_FLOATS, rows * rank, self->precision, 0,
                   0.6f / module->scale / sqrtf((float)rank));
    }
    if (module->gains) {
        scene_fill(self, resident + (size_t)module->gains * UNIT_FLOATS, rows, DTYPE_F32, 0.9f, 0.2f);
    }
}

static void fill_own_rows(scene *self, float *resident, const adapter_plan *plan, const pool_layout *layout) {
    const adapter_own_rows *own = &plan->own;
    memcpy(resident + (size_t)plan->modules[FIRST_MODULE].own_rows * UNIT_FLOATS, own, sizeof *own);
    for (int32_t token = 0, taken = 0; token < own->end; token++) {
        if (scene_random(self, own->end - token) < own->count - taken) {
            memcpy(resident + (size_t)own->tokens * UNIT_FLOATS + taken++, &token, sizeof token);
        }
    }
    scene_fill(self, resident + (size_t)own->biases * UNIT_FLOATS, own->count, DTYPE_F32, 0, 0.5f);
    scene_fill(self, resident + (size_t)own->values * UNIT_FLOATS, (size_t)own->count * self->shape->columns,
               self->precision, 0, layout->own_deviation);
}

static void fill_adapter(scene *self, float *resident, const adapter_plan *plan, const pool_layout *layout) {
    memcpy(resident, plan->modules, sizeof plan->modules);
    if (plan->modules[FIRST_MODULE].own_rows) {
        fill_own_rows(self, resident, plan, layout);
    }
    for (int32_t part = 0; part < layout->parts; part++) {
        const adapter_module *own = &plan->modules[FIRST_MODULE + part];
        const adapter_module *table = own->experts ? plan->of_experts + (size_t)part * layout->experts : own;
        if (own->experts) {
            memcpy(resident + (size_t)own->experts * UNIT_FLOATS, table, layout->experts * sizeof *table);
        }
        for (int32_t i = 0; i < (own->experts ? layout->experts : 1); i++) {
            fill_module(self, resident, &table[i], layout, part);
        }
    }
}

void pool_add(scene *self, int index, const pool_layout *layout) {
    const shape *from = self->shape;
    adapter_plan plans[SCENE_MAX_SEQUENCES];
    int32_t first_number = scene_random(self, 2 * 3 * 5 * 7), turns = from->adapters + from->base;
    uint32_t units = 1;
    self->site = (adapter_site){.first_module = FIRST_MODULE, .parts = layout->parts};
    memcpy(self->site.part_ends, layout->part_ends, sizeof layout->part_ends);
    self->adapted_experts = layout->experts;
    for (int32_t part = 0; part < layout->parts; part++) {
        self->a_lengths[part] = is_down(layout, part) ? layout->down_a_length : layout->a_length;
    }
    for (int32_t i = 0; i < from->adapters; i++) {
        plan_adapter(&plans[i], self, layout, first_number + i);
        plans[i].start = units;
        units += plans[i].units;
    }
    self->max_adapter_rank = from->rank ? from->rank : RANKS[COUNT_OF(RANKS) - 1];
    float *pool = scene_add(self, index, (tensor){"pool", INPUT, AS_POOL, FIXED, .count = (size_t)units * UNIT_FLOATS});
    for (int32_t i = 0; i < from->adapters; i++) {
        fill_adapter(self, pool + (size_t)plans[i].start * UNIT_FLOATS, &plans[i], layout);
        free(plans[i].of_experts);
    }
    int32_t first_turn = scene_random(self, turns);
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        int32_t turn = (first_turn + i) % turns;
        self->sequences[i].adapter = turn < from->adapters ? (int32_t)plans[turn].start : ADAPTER_NONE;
        self->sequences[i].own_vocabulary = turn < from->adapters && plans[turn].modules[FIRST_MODULE].own_rows;
    }
}

adapter_site pool_site(const scene *self, const void *pool) {
    adapter_site site = self->site;
    site.pool = pool;
    return site;
}

adapter_site pool_site_of_parts(const scene *self, const void *pool, int32_t first, int32_t parts) {
    adapter_site site = {pool, FIRST_MODULE + first, parts, {0}};
    for (int32_t part = 0, end = 0; part < parts; part++) {
        site.part_ends[part] = end += (int32_t)part_rows(self, first + part);
    }
    return site;
}

pool_module pool_find(const scene *self, int index, int32_t row, int32_t part, int32_t held_expert) {
    int32_t adapter = scene_sequence_of(self, row)->adapter;
    if (adapter == ADAPTER_NONE) {
        return (pool_module){0};
    }
    const float *resident = self->tensors[index].values + (size_t)adapter * UNIT_FLOATS;
    adapter_module module;
    memcpy(&module, (const char *)resident + (FIRST_MODULE + part) * sizeof module, sizeof module);
    if (module.experts) {
        const float *table = resident + (size_t)module.experts * UNIT_FLOATS;
        memcpy(&module, (const char *)table + held_expert * sizeof module, sizeof module);
    }
    return (pool_module){module.rank, module.scale, resident + (size_t)module.a * UNIT_FLOATS,
                         resident + (size_t)module.b * UNIT_FLOATS,
                         module.gains ? resident + (size_t)module.gains * UNIT_FLOATS : NULL};
}

pool_own_rows pool_find_own_rows(const scene *self, int index, int32_t row) {
    const batch_sequence *sequence = scene_sequence_of(self, row);
    if (!sequence->own_vocabulary) {
        return (pool_own_rows){.end = INT32_MAX};
    }
    const float *resident = self->tensors[index].values + (size_t)sequence->adapter * UNIT_FLOATS;
    adapter_module module;
    adapter_own_rows own;
    memcpy(&module, (const char *)resident + FIRST_MODULE * sizeof module, sizeof module);
    memcpy(&own, resident + (size_t)module.own_rows * UNIT_FLOATS, sizeof own);
    return (pool_own_rows){own.count, own.end, (const int32_t *)(resident + (size_t)own.tokens * UNIT_FLOATS),
                           resident + (size_t)own.values * UNIT_FLOATS, resident + (size_t)own.biases * UNIT_FLOATS};
}

double pool_adapt(const pool_module *module, size_t row, double y, const double *shrunk) {
    for (size_t i = 0; i < module->rank; i++) {
        y += module->scale * shrunk[i] * module->b[row * module->rank + i];
    }
    return module->gains ? module->gains[row] * y : y;
}

void pool_adapt_part(double *y, const scene *self, const pool_module *module, int32_t part, const double *input) {
    double shrunk[ADAPTER_MAX_RANK];
    for (size_t i = 0; i < module->rank; i++) {
        shrunk[i] = reference_dot(input, module->a + i * self->a_lengths[part], self->a_lengths[part]);
    }
    for (size_t i = 0; module->rank && i < part_rows(self, part); i++) {
        y[i] = pool_adapt(module, i, y[i], shrunk);
    }
}

void pool_remove(scene *out, const scene *from) {
    *out = *from;
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        if (from->tensors[i].storage == AS_POOL) {
            out->tensors[i] = (tensor){0};
        }
    }
    out->max_adapter_rank = 0;
    for (int32_t i = 0; i < from->step.sequence_count; i++) {
        out->sequences[i].adapter = ADAPTER_NONE;
        out->sequences[i].own_vocabulary = false;
    }
}

void pool_copy_adapted_rows(outcome *to, const scene *from, const outcome *adapted) {
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        const tensor *item = &from->tensors[i];
        size_t units = item->role >= OUTPUT && item->extent != FIXED ? scene_elements(from, i) / item->count : 0;
        for (size_t unit = 0; unit < units; unit++) {
            int32_t row = item->extent == PER_OUTPUT ? from->outputs[unit].row : (int32_t)unit;
            if (scene_sequence_of(from, row)->adapter != ADAPTER_NONE) {
                memcpy(to->values[i] + unit * item->count, adapted->values[i] + unit * item->count,
                       item->count * sizeof(float));
            }
        }
    }
}

static void narrow(char *encoded, const float *pool, const float *values, size_t count, dtype type) {
    char *to = encoded + (values - pool) * sizeof *pool;
    memset(to, 0xff, ROUND_UP(count + UNIT_FLOATS, UNIT_FLOATS) * sizeof *pool);
    dtype_convert(to, type, values, DTYPE_F32, count);
}

void pool_encode(char *encoded, const scene *from, int index, dtype activation_type) {
    const float *pool = from->tensors[index].values;
    memcpy(encoded, pool, from->tensors[index].count * sizeof *pool);
    int32_t turns = from->shape->adapters + from->shape->base;
    for (int32_t i = 0; i < MIN_OF(from->step.sequence_count, turns); i++) {
        pool_own_rows own = pool_find_own_rows(from, index, from->sequences[i].first_row);
        if (own.count) {
            narrow(encoded, pool, own.values, (size_t)own.count * from->shape->columns, activation_type);
        }
        for (int32_t at = 0; at < from->site.parts * MAX_OF(from->adapted_experts, 1); at++) {
            int32_t part = at % from->site.parts;
            pool_module module = pool_find(from, index, from->sequences[i].first_row, part, at / from->site.parts);
            if (module.rank) {
                narrow(encoded, pool, module.a, from->a_lengths[part] * module.rank, activation_type);
                narrow(encoded, pool, module.b, part_rows(from, part) * module.rank, activation_type);
            }
        }
    }
}
