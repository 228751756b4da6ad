#include "tests/kernels/pool.h"

#include <math.h>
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

static size_t part_rows(const pool_layout *layout, int32_t part) {
    return layout->part_ends[part] - (part ? layout->part_ends[part - 1] : 0);
}

/* Consecutive numbers differ in every trait. The modules of other matrices give NaN if they are applied. */
static void plan_adapter(adapter_plan *plan, const shape *from, const pool_layout *layout, int32_t number) {
    plan->units = TABLE_UNITS;
    for (int32_t i = 0; i < MODULES; i++) {
        plan->modules[i] = (adapter_module){.rank = ADAPTER_RANK_MULTIPLE, .scale = NAN};
    }
    for (int32_t part = 0; part < layout->parts; part++) {
        adapter_module *module = &plan->modules[FIRST_MODULE + part];
        *module = (adapter_module){0};
        if ((number + part) % 7 < 2 && from->adapters * layout->parts > 2) {
            continue;
        }
        module->rank = from->rank ? from->rank : RANKS[(number + number % 3 * part) % COUNT_OF(RANKS)];
        module->scale = SCALES[(number + part) % COUNT_OF(SCALES)];
        module->a = reserve(plan, layout->a_length * module->rank);
        module->b = reserve(plan, part_rows(layout, part) * module->rank);
        module->gains = number % 2 ? reserve(plan, part_rows(layout, part)) : 0;
    }
}

/* An adapter's term is about as large as the output that it changes. */
static void fill_adapter(scene *self, float *resident, const adapter_plan *plan, const pool_layout *layout) {
    memcpy(resident, plan->modules, sizeof plan->modules);
    for (int32_t part = 0; part < layout->parts; part++) {
        const adapter_module *module = &plan->modules[FIRST_MODULE + part];
        size_t rank = module->rank, rows = part_rows(layout, part);
        if (rank) {
            scene_fill(self, resident + (size_t)module->a * UNIT_FLOATS, layout->a_length * rank, self->precision, 0,
                       layout->a_deviation);
            scene_fill(self, resident + (size_t)module->b * UNIT_FLOATS, rows * rank, self->precision, 0,
                       0.6f / module->scale / sqrtf((float)rank));
        }
        if (module->gains) {
            scene_fill(self, resident + (size_t)module->gains * UNIT_FLOATS, rows, DTYPE_F32, 0.9f, 0.2f);
        }
    }
}

void pool_add(scene *self, int index, const pool_layout *layout) {
    const shape *from = self->shape;
    adapter_plan plans[SCENE_MAX_SEQUENCES];
    int32_t first_number = scene_random(self, 2 * 3 * 5 * 7), turns = from->adapters + from->base;
    uint32_t units = 1;
    for (int32_t i = 0; i < from->adapters; i++) {
        plan_adapter(&plans[i], from, layout, first_number + i);
        plans[i].start = units;
        units += plans[i].units;
    }
    self->site = (adapter_site){.first_module = FIRST_MODULE, .parts = layout->parts};
    memcpy(self->site.part_ends, layout->part_ends, sizeof layout->part_ends);
    self->max_adapter_rank = from->rank ? from->rank : RANKS[COUNT_OF(RANKS) - 1];
    self->a_length = layout->a_length;
    float *pool = scene_add(self, index, (tensor){"pool", INPUT, AS_POOL, FIXED, .count = (size_t)units * UNIT_FLOATS});
    for (int32_t i = 0; i < from->adapters; i++) {
        fill_adapter(self, pool + (size_t)plans[i].start * UNIT_FLOATS, &plans[i], layout);
    }
    int32_t first_turn = scene_random(self, turns);
    for (int32_t i = 0; i < self->step.sequence_count; i++) {
        int32_t turn = (first_turn + i) % turns;
        self->sequences[i].adapter = turn < from->adapters ? (int32_t)plans[turn].start : ADAPTER_NONE;
    }
}

adapter_site pool_site(const scene *self, const void *pool) {
    adapter_site site = self->site;
    site.pool = pool;
    return site;
}

pool_module pool_find(const scene *self, int index, int32_t row, int32_t part) {
    int32_t adapter = scene_sequence_of(self, row)->adapter;
    if (adapter == ADAPTER_NONE) {
        return (pool_module){0};
    }
    const float *resident = self->tensors[index].values + (size_t)adapter * UNIT_FLOATS;
    adapter_module module;
    memcpy(&module, (const char *)resident + (FIRST_MODULE + part) * sizeof module, sizeof module);
    return (pool_module){module.rank, module.scale, resident + (size_t)module.a * UNIT_FLOATS,
                         resident + (size_t)module.b * UNIT_FLOATS,
                         module.gains ? resident + (size_t)module.gains * UNIT_FLOATS : NULL};
}

double pool_adapt(const pool_module *module, size_t row, double y, const double *shrunk) {
    for (size_t i = 0; i < module->rank; i++) {
        y += module->scale * shrunk[i] * module->b[row * module->rank + i];
    }
    return module->gains ? module->gains[row] * y : y;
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
    const adapter_site *site = &from->site;
    memcpy(encoded, pool, from->tensors[index].count * sizeof *pool);
    int32_t turns = from->shape->adapters + from->shape->base;
    for (int32_t i = 0; i < MIN_OF(from->step.sequence_count, turns); i++) {
        for (int32_t part = 0; part < site->parts; part++) {
            pool_module module = pool_find(from, index, from->sequences[i].first_row, part);
            size_t rows = site->part_ends[part] - (part ? site->part_ends[part - 1] : 0);
            if (module.rank) {
                narrow(encoded, pool, module.a, from->a_length * module.rank, activation_type);
                narrow(encoded, pool, module.b, rows * module.rank, activation_type);
            }
        }
    }
}
