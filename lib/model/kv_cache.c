#include "lib/model/kv_cache.h"

#include <assert.h>
#include <string.h>

#include "lib/base/mem.h"

/* A group's last table may leave cells of its blocks unused, but at most one for so many that are used. The same goes
 * for the bytes by which a cell is larger than the largest page. */
enum { USED_PER_UNUSED = 16 };
/* In the counts of cells, the states come after the groups. */
enum { STATES = PLAN_MAX_GROUPS };

/* How one rank's layers fill cells. */
typedef struct {
    size_t cell_bytes;
    int32_t cells[STATES + 1];
    struct {
        int32_t cell, offset; /* the cell counts within the layer's group */
        int32_t cell_pieces;
    } layers[MODEL_MAX_LAYERS];
} packing;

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

/* The largest page or piece. It grows a little if one more of the smaller pages then fits, as when FP8 pages have
 * scales, and so are a little over half as large as others. */
static size_t choose_cell_bytes(const kv_need *layers, int32_t layer_count) {
    size_t largest = 0;
    for (int32_t layer = 0; layer < layer_count; layer++) {
        largest = MAX_OF(largest, layers[layer].bytes);
    }
    size_t bytes = largest;
    for (int32_t layer = 0; layer < layer_count; layer++) {
        size_t rounded = layers[layer].bytes ? ROUND_UP(largest, layers[layer].bytes) : largest;
        bytes = (rounded - largest) * USED_PER_UNUSED <= largest ? MAX_OF(bytes, rounded) : bytes;
    }
    return bytes;
}

/* Each page goes into the first of its group's cells that has room for it. A drafter's pieces may have another
 * size than the model's, and then they start a new cell. */
static void pack(packing *out, const kv_layout *groups, kv_model model, int32_t stage, int32_t tp_rank) {
    const kv_need *layers = model.layers + (size_t)tp_rank * model.layer_count;
    size_t filled[PLAN_MAX_GROUPS][MODEL_MAX_LAYERS] = {0};
    int32_t pieces = 0;
    size_t piece_bytes = 0;
    *out = (packing){.cell_bytes = choose_cell_bytes(layers, model.layer_count)};
    for (int32_t layer = 0; layer < model.layer_count; layer++) {
        const kv_need *need = &layers[layer];
        if (need->stage == stage && need->kind == KV_STATE && need->pieces > 0) {
            int32_t cell_pieces = (int32_t)(out->cell_bytes / need->bytes);
            assert(cell_pieces > 0);
            pieces = need->bytes == piece_bytes ? pieces : out->cells[STATES] * cell_pieces;
            piece_bytes = need->bytes;
            out->layers[layer].cell_pieces = cell_pieces;
            out->layers[layer].offset = pieces;
            pieces += need->pieces;
            out->cells[STATES] = DIVIDE_UP(pieces, cell_pieces);
        } else if (need->stage == stage && need->kind == KV_PAGES) {
            int32_t group = groups->places[layer].group, cell = 0;
            while (filled[group][cell] + need->bytes > out->cell_bytes) {
                cell++;
            }
            out->layers[layer].cell = cell;
            out->layers[layer].offset = (int32_t)filled[group][cell];
            filled[group][cell] += need->bytes;
            out->cells[group] = MAX_OF(out->cells[group], cell + 1);
        }
    }
}

static bool wastes_little(const int32_t *cells, int32_t planes) {
    bool little = true;
    for (int32_t group = 0; group < PLAN_MAX_GROUPS; group++) {
        int32_t unused = ROUND_UP(cells[group], planes) - cells[group];
        little &= unused * USED_PER_UNUSED <= cells[group];
    }
    return little;
}

/* Every plan lists each table of each sequence, so tables should be few, and blocks as large as the waste allows.
 * `cells` has the most that any rank fills in each group. Blocks of one cell waste nothing, and a state is so large
 * that the rest of its last block does not matter. Returns the planes of the largest block. */
static int32_t choose_tables(plan_limits *limits, const int32_t *cells) {
    int32_t planes = 1;
    for (int32_t group = 0; group < limits->group_count; group++) {
        planes = MAX_OF(planes, cells[group]);
    }
    while (planes > 1 && !wastes_little(cells, planes)) {
        planes--;
    }
    int32_t largest = 1;
    for (int32_t group = 0; group < limits->group_count; group++) {
        limits->groups[group].tables = MAX_OF(DIVIDE_UP(cells[group], planes), 1);
        largest = MAX_OF(largest, DIVIDE_UP(cells[group], limits->groups[group].tables));
    }
    limits->state_blocks = DIVIDE_UP(cells[STATES], largest);
    return largest;
}

/* Windows of `least_full` positions or more count as none. `cost` is what a sequence of the whole context then takes at
 * its peak on the rank with the largest blocks, in cells. */
static status make_groups(kv_layout *out, int64_t *cost, plan_limits *limits, kv_model model, int32_t least_full) {
    limits->group_count = 0;
    memset(limits->groups, 0, sizeof limits->groups);
    int32_t stages = 0, most[STATES + 1] = {0};
    for (int32_t layer = 0; layer < model.layer_count; layer++) {
        const kv_need *need = &model.layers[layer];
        int32_t window = need->window < least_full && !need->keeps_all ? need->window : 0;
        int32_t group = need->kind == KV_STATE ? -1 : find_group(limits, window);
        if (group < 0 && need->kind != KV_STATE) {
            return status_fail(STATUS_UNSUPPORTED,
                               "the model's layers have more than %d different windows, which the KV cache cannot keep",
                               PLAN_MAX_GROUPS);
        }
        out->places[layer] = (kv_place){.kind = need->kind, .group = group};
        stages = MAX_OF(stages, need->stage + 1);
    }
    /* The prefix cache finds a snapshot of a state through the pages before it, even if no layer uses those. */
    if (limits->group_count == 0) {
        find_group(limits, 0);
    }
    for (int32_t rank = 0; rank < stages * model.tp_size; rank++) {
        packing packed;
        pack(&packed, out, model, rank / model.tp_size, rank % model.tp_size);
        for (int32_t group = 0; group <= STATES; group++) {
            most[group] = MAX_OF(most[group], packed.cells[group]);
        }
    }
    int32_t planes = choose_tables(limits, most);
    *cost = planes * plan_sequence_footprint(limits, limits->max_context).peak;
    return STATUS_OK;
}

/* Every stage has memory for the blocks of every group, even of one in which it has few layers or none. So groups can
 * cost more than they save: with a context that barely exceeds the window, or a stage whose layers have no window.
 * Comparing the peaks means that groups never make a context need a larger cache than it would without them. */
static status choose_groups(kv_layout *out, plan_limits *limits, kv_model model) {
    int64_t without_windows = 0, with_windows = 0;
    TRY(make_groups(out, &without_windows, limits, model, 0));
    if (limits->state_blocks > 0) {
        return STATUS_OK;
    }
    TRY(make_groups(out, &with_windows, limits, model, limits->max_context));
    return with_windows < without_windows ? STATUS_OK : make_groups(out, &without_windows, limits, model, 0);
}

/* Also checks the layers of other stages, so that all ranks refuse a model alike. */
static status share_places(kv_layout *out, kv_model model) {
    const kv_need *layers = model.layers;
    for (int32_t layer = 0; layer < model.layer_count; layer++) {
        if (layers[layer].kind != KV_SHARED_PAGES) {
            continue;
        }
        int32_t source = layer - 1;
        while (source >= 0 && (layers[source].kind != KV_PAGES || layers[source].window != layers[layer].window)) {
            source--;
        }
        if (source < 0) {
            return status_fail(STATUS_INVALID, "layer %d shares the KV of an earlier layer, but none has its window",
                               layer);
        }
        if (layers[source].stage != layers[layer].stage) {
            return status_fail(STATUS_UNSUPPORTED,
                               "layer %d reads the KV of layer %d, which another stage of the pipeline holds; lower "
                               "world.pipeline_parallel",
                               layer, source);
        }
        out->places[layer] = out->places[source];
        out->places[layer].kind = KV_SHARED_PAGES;
    }
    return STATUS_OK;
}

/* A group's cells take turns at its tables, so a stage with fewer layers than another has smaller blocks. */
status kv_layout_make(kv_layout *out, plan_limits *limits, kv_model model, int32_t stage, int32_t tp_rank) {
    *out = (kv_layout){0};
    TRY(choose_groups(out, limits, model));
    packing packed;
    pack(&packed, out, model, stage, tp_rank);
    out->cell_bytes = packed.cell_bytes;
    out->planes = MAX_OF(DIVIDE_UP(packed.cells[STATES], MAX_OF(limits->state_blocks, 1)), 1);
    for (int32_t layer = 0; layer < model.layer_count; layer++) {
        kv_place *place = &out->places[layer];
        place->offset = packed.layers[layer].offset;
        place->cell_pieces = packed.layers[layer].cell_pieces;
        if (model.layers[layer].stage == stage && place->kind == KV_PAGES) {
            int32_t tables = limits->groups[place->group].tables;
            place->table = packed.layers[layer].cell % tables;
            place->plane = packed.layers[layer].cell / tables;
            out->planes = MAX_OF(out->planes, place->plane + 1);
        }
    }
    return share_places(out, model);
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

/* A sequence's window and plan_reach are one run of positions, which may reach into a further page at each end. */
int64_t kv_most_plan_blocks(const plan_limits *limits) {
    int64_t sequences = limits->max_sequences, blocks = sequences * (1 + PLAN_STATE_SAVES) * limits->state_blocks;
    int32_t beyond_rows = PLAN_MAX_DRAFT_TOKENS + plan_rows_ahead(limits, limits->drafter.max_drafts);
    for (const plan_group *group = limits->groups; group < limits->groups + limits->group_count; group++) {
        int64_t pages = sequences * DIVIDE_UP(limits->max_context, PLAN_PAGE_TOKENS);
        if (group->kind == PLAN_GROUP_WINDOW) {
            int64_t positions = sequences * ((int64_t)group->window + beyond_rows) + limits->max_rows;
            pages = MIN_OF(pages, positions / PLAN_PAGE_TOKENS + 2 * sequences);
        }
        blocks += pages * group->tables;
    }
    return blocks;
}
