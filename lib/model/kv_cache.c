#include "lib/model/kv_cache.h"

#include <assert.h>
#include <string.h>

#include "lib/base/mem.h"

/* A group's last table may leave layers of its blocks unused, but at most one for so many that are used. */
enum { LAYERS_PER_UNUSED = 16 };

/* Returns the group with this window, after adding it if it is new; -1 if there is no room for it. */
static int32_t find_group(plan_limits *limits, int32_t window) {
    for (int32_t group = 0; group < limits->group_count; group++) {
        if (limits->groups[group].window == window) {
            return group;
        }
    }
    if (limits->group_count == PLAN_MAX_GROUPS) {
        return -1;
    }
    limits->groups[limits->group_count] =
        (plan_group){.kind = window ? PLAN_GROUP_WINDOW : PLAN_GROUP_FULL, .window = window};
    return limits->group_count++;
}

static bool wastes_little(const int32_t *group_layers, int32_t block_layers) {
    bool little = true;
    for (int32_t group = 0; group < PLAN_MAX_GROUPS; group++) {
        int32_t unused = ROUND_UP(group_layers[group], block_layers) - group_layers[group];
        little &= unused * LAYERS_PER_UNUSED <= group_layers[group];
    }
    return little;
}

/* Every plan lists each table of each sequence, so tables should be few, and blocks as large as the waste allows.
 * `group_layers` has the most layers that any stage has in each group. Blocks of one layer waste nothing. Returns
 * the layers of the largest block. */
static int32_t choose_tables(plan_limits *limits, const int32_t *group_layers) {
    int32_t block_layers = 1;
    for (int32_t group = 0; group < limits->group_count; group++) {
        block_layers = MAX_OF(block_layers, group_layers[group]);
    }
    while (block_layers > 1 && !wastes_little(group_layers, block_layers)) {
        block_layers--;
    }
    int32_t largest = 0;
    for (int32_t group = 0; group < limits->group_count; group++) {
        limits->groups[group].tables = DIVIDE_UP(group_layers[group], block_layers);
        assert(limits->groups[group].tables > 0); /* a layer made the group */
        largest = MAX_OF(largest, DIVIDE_UP(group_layers[group], limits->groups[group].tables));
    }
    return largest;
}

/* Windows of `least_full` positions or more count as none. `cost` is what a sequence of the whole context then takes at
 * its peak on the stage with the largest blocks, in pages of one layer. */
static status make_groups(kv_layout *out, int64_t *cost, plan_limits *limits, const kv_need *layers,
                          int32_t layer_count, int32_t least_full) {
    int32_t by_stage[MODEL_MAX_LAYERS][PLAN_MAX_GROUPS] = {0}, most[PLAN_MAX_GROUPS] = {0};
    limits->group_count = 0;
    memset(limits->groups, 0, sizeof limits->groups);
    for (int32_t layer = 0; layer < layer_count; layer++) {
        int32_t group = find_group(limits, layers[layer].window < least_full ? layers[layer].window : 0);
        if (group < 0) {
            return status_fail(STATUS_UNSUPPORTED,
                               "the model's layers have more than %d different windows, which the KV cache cannot keep",
                               PLAN_MAX_GROUPS);
        }
        out->places[layer].group = group;
        int32_t on_stage = ++by_stage[layers[layer].stage][group];
        most[group] = MAX_OF(most[group], on_stage);
    }
    int32_t block_layers = choose_tables(limits, most);
    *cost = block_layers * plan_sequence_footprint(limits, limits->max_context).peak;
    return STATUS_OK;
}

/* Every stage has memory for the blocks of every group, even of one in which it has few layers or none. So groups can
 * cost more than they save: with a context that barely exceeds the window, or a stage whose layers have no window.
 * Comparing the peaks means that groups never make a context need a larger cache than it would without them. */
static status choose_groups(kv_layout *out, plan_limits *limits, const kv_need *layers, int32_t layer_count) {
    int64_t without_windows = 0, with_windows = 0;
    TRY(make_groups(out, &without_windows, limits, layers, layer_count, 0));
    TRY(make_groups(out, &with_windows, limits, layers, layer_count, limits->max_context));
    return with_windows < without_windows ? STATUS_OK
                                          : make_groups(out, &without_windows, limits, layers, layer_count, 0);
}

/* A group's layers take turns at its tables, so a stage with fewer layers than another has smaller blocks. */
status kv_layout_make(kv_layout *out, plan_limits *limits, const kv_need *layers, int32_t layer_count, int32_t stage) {
    *out = (kv_layout){0};
    TRY(choose_groups(out, limits, layers, layer_count));
    int32_t placed[PLAN_MAX_GROUPS] = {0};
    for (int32_t layer = 0; layer < layer_count; layer++) {
        if (layers[layer].stage != stage) {
            continue;
        }
        /* Layers of different groups take turns at the same memory, and so must agree on where a block starts. */
        if (out->layer_page_bytes && out->layer_page_bytes != layers[layer].page_bytes) {
            return status_fail(STATUS_UNSUPPORTED,
                               "layer %d has other KV heads than the layers before it, which the KV cache cannot keep",
                               layer);
        }
        out->layer_page_bytes = layers[layer].page_bytes;
        kv_place *place = &out->places[layer];
        int32_t index = placed[place->group]++, tables = limits->groups[place->group].tables;
        place->table = index % tables;
        place->block_layer = index / tables;
        out->block_layers = MAX_OF(out->block_layers, place->block_layer + 1);
    }
    return STATUS_OK;
}

/* A longer sequence never needs fewer blocks, so bisection finds it. */
int32_t kv_longest_context(const plan_limits *limits) {
    int32_t fits = 0, most = limits->max_context;
    while (fits < most) {
        int32_t middle = most - (most - fits) / 2;
        if (plan_sequence_footprint(limits, middle).peak <= limits->kv_blocks) {
            fits = middle;
        } else {
            most = middle - 1;
        }
    }
    return fits;
}

int64_t kv_whole_sequences(const plan_limits *limits) {
    plan_footprint need = plan_sequence_footprint(limits, limits->max_context);
    assert(need.decoding > 0);
    return limits->kv_blocks < need.peak ? 0 : 1 + (limits->kv_blocks - need.peak) / need.decoding;
}

/* A sequence's window and rows are one run of positions, which may reach into a further page at each end. */
int64_t kv_most_plan_blocks(const plan_limits *limits) {
    int64_t blocks = 0, sequences = limits->max_sequences;
    for (const plan_group *group = limits->groups; group < limits->groups + limits->group_count; group++) {
        int64_t pages = sequences * DIVIDE_UP(limits->max_context, PLAN_PAGE_TOKENS);
        if (group->kind == PLAN_GROUP_WINDOW) {
            pages = MIN_OF(pages, (sequences * group->window + limits->max_rows) / PLAN_PAGE_TOKENS + 2 * sequences);
        }
        blocks += pages * group->tables;
    }
    return blocks;
}
