/* Finds a sequence's longest hit in the prefix cache, and what it would need beyond that. See cache.h. */
#include "lib/base/mem.h"
#include "lib/sched/cache/recurrent.h"

static int32_t look_up(paged_cache *self, sequence *item, int32_t group, int32_t index) {
    return page_pool_find(&self->pool, group, page_keys_get(&self->keys, item, index));
}

static bool is_promised(const paged_cache *self, int32_t page) {
    return self->pool.pages[page].state == PAGE_PROMISED;
}

/* Once for each sequence: marks where it leaves the prompts before it, and logs the rest for those after it. This
 * happens when it arrives, so the first of a queue of prompts already keeps the window that the others will want. */
static void note_branch(paged_cache *self, sequence *item) {
    int32_t pages = MIN_OF(sequence_ready_rows(item), page_keys_known_rows(item)) / PLAN_PAGE_TOKENS, known = pages;
    for (; known > 0; known--) {
        branch_note *note = branch_log_find(&self->branches, page_keys_get(&self->keys, item, known - 1));
        if (note) {
            note->branches = MIN_OF(note->branches + 1, BRANCH_OFTEN);
            break;
        }
    }
    for (int32_t index = known; index < pages; index++) {
        branch_log_note(&self->branches, page_keys_get(&self->keys, item, index));
    }
}

static void prepare_keys(paged_cache *self, sequence *item) {
    if (item->short_rope != sequence_is_short(item)) {
        item->short_rope = sequence_is_short(item);
        item->kv.chain.count = 0;
        item->kv.hit.wait = false;
    }
    if (self->caches_prefixes && item->kv.chain.count == 0) {
        page_keys_start(&self->keys, item);
        if (self->has_windows || self->has_states) {
            note_branch(self, item);
        }
    }
}

/* One that had to wait need not walk through all its pages again to learn that it still must. */
static bool still_waits(paged_cache *self, sequence *item) {
    const cache_hit *last = &item->kv.hit;
    return last->wait && last->awaited.group != PAGE_GROUP_STATES && is_promised(self, last->awaited.page) &&
           look_up(self, item, last->awaited.group, last->awaited.index) == last->awaited.page;
}

/* Collects the pages that the group needs for a hit of `pages`, up to the first that is missing, and returns that one's
 * number, or `pages`. In a full group, a run of promised pages also ends the walk, since it must be waited for. */
static int32_t walk(paged_cache *self, sequence *item, int32_t group, int32_t pages) {
    const plan_group *shape = &self->limits.groups[group];
    int32_t index = plan_first_page(shape, pages * PLAN_PAGE_TOKENS);
    self->found[group].count = 0;
    for (bool waits = false; index < pages; index++) {
        int32_t page = look_up(self, item, group, index);
        if (page == PAGE_NONE || (waits && !is_promised(self, page))) {
            break;
        }
        VEC_PUSH(&self->found[group], page);
        waits = shape->kind == PLAN_GROUP_FULL && is_promised(self, page);
    }
    return index;
}

/* The most pages, up to `pages`, for which every full group has a prefix. */
static int32_t match_prefixes(paged_cache *self, sequence *item, int32_t pages) {
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        if (self->limits.groups[group].kind == PLAN_GROUP_FULL) {
            pages = walk(self, item, group, pages);
        }
    }
    return pages;
}

/* The most pages, up to `pages`, before whose end every window group has its window. A page that one window lacks is
 * also in every window that ends between it and this one, so the search goes on from that page. */
static int32_t match_windows(paged_cache *self, sequence *item, int32_t pages) {
    for (int32_t tried = -1; tried != pages;) {
        tried = pages;
        for (int32_t group = 0; group < self->limits.group_count && tried == pages; group++) {
            if (self->limits.groups[group].kind == PLAN_GROUP_WINDOW) {
                pages = walk(self, item, group, pages);
            }
        }
    }
    return pages;
}

/* The hit of `pages` that the found pages make. Those of a window group may not have been looked for, and then count as
 * held: the sequence that is waited for will hold them. */
static cache_hit describe(paged_cache *self, const sequence *item, int32_t pages) {
    cache_hit hit = {.rows = pages * PLAN_PAGE_TOKENS, .need = self->limits.state_blocks};
    int32_t final_pages = sequence_pages_needed(item) + sequence_may_grow(item);
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        int32_vec *found = &self->found[group];
        int32_t first = plan_first_page(&self->limits.groups[group], hit.rows), index = first, idle = 0;
        found->count = MIN_OF(found->count, (size_t)(pages - first));
        VEC_EACH (page, found) {
            idle += self->pool.pages[*page].holders == 0;
            if (is_promised(self, *page) && (!hit.wait || index > hit.awaited.index)) {
                hit.wait = true;
                hit.awaited.group = group;
                hit.awaited.index = index;
                hit.awaited.page = *page;
            }
            index++;
        }
        /* It adds the hit's idle pages and all pages after the hit, but never holds more than a span at once. */
        int32_t added = MIN_OF(idle + final_pages - pages, self->prefill_spans[group]);
        hit.need += added * self->limits.groups[group].tables;
    }
    return hit;
}

/* The hit must last while its sequence waits in the queue, and where one sequence has a hit, others tend to follow. */
static void keep_found_windows(paged_cache *self) {
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        if (self->limits.groups[group].kind == PLAN_GROUP_WINDOW) {
            VEC_EACH (page, &self->found[group]) {
                page_pool_mark_useful(&self->pool, *page);
            }
        }
    }
}

/* The hit ends at the last snapshot within the `pages` that were found, unless a much later one is on its way. */
static cache_hit match_state(paged_cache *self, sequence *item, int32_t pages) {
    state_match found = recurrent_match(self, item, pages);
    cache_hit hit = describe(self, item, found.awaited ? found.awaited : found.point);
    hit.snapshot = found.snapshot;
    hit.base = found.base;
    hit.has_idle_snapshot =
        found.base > 0 && found.base == found.point && self->pool.pages[found.snapshot].holders == 0;
    if (found.awaited) {
        hit.wait = true;
        hit.awaited.group = PAGE_GROUP_STATES;
        hit.awaited.index = found.awaited - 1;
    }
    return hit;
}

cache_hit cache_match(paged_cache *self, sequence *item) {
    prepare_keys(self, item);
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        self->found[group].count = 0;
    }
    if (still_waits(self, item)) {
        return item->kv.hit;
    }
    int32_t pages = match_prefixes(self, item, self->caches_prefixes ? sequence_reusable_pages(item) : 0);
    cache_hit hit = describe(self, item, pages);
    if (self->has_windows && !hit.wait) {
        hit = describe(self, item, match_windows(self, item, pages));
        if (!hit.wait) {
            keep_found_windows(self);
        }
    }
    if (self->has_states && !hit.wait) {
        hit = match_state(self, item, pages);
    }
    return item->kv.hit = hit;
}

int32_t cache_unshared_need(const paged_cache *self, const sequence *item) {
    return (int32_t)plan_sequence_footprint(&self->limits, sequence_ready_rows(item)).peak;
}
