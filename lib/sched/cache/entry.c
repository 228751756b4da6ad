#include "lib/sched/cache/entry.h"

#include <assert.h>

int32_t cache_entry_list(const cache_entry *self, const plan_limits *limits, int32_t position, int32_t rows,
                         int32_vec *blocks) {
    size_t before = blocks->count;
    assert(position + rows <= self->covered_rows);
    for (int32_t index = 0; index < limits->group_count; index++) {
        const plan_group *group = &limits->groups[index];
        const page_table *table = &self->tables[index];
        int32_t skipped = plan_first_page(group, position) - table->first;
        size_t count = (size_t)plan_live_pages(group, position, rows) * group->tables;
        assert(skipped >= 0);
        VEC_APPEND(blocks, table->blocks.items + (size_t)skipped * group->tables, count);
    }
    return (int32_t)(blocks->count - before);
}

void cache_entry_free(cache_entry *self) {
    for (int32_t index = 0; index < PLAN_MAX_GROUPS; index++) {
        VEC_FREE(&self->tables[index].blocks);
    }
    VEC_FREE(&self->chain);
    VEC_FREE(&self->state.blocks);
    VEC_FREE(&self->state.loans);
}
