#include "lib/sched/cache/cache.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "lib/base/mem.h"
#include "lib/sched/cache/recurrent.h"

/* The branch log remembers at least the keys of so many prompts of the longest kind, beside one for each block. */
enum { LOGGED_CONTEXTS = 16 };

void cache_init(paged_cache *self, const plan_limits *limits, bool caches_prefixes) {
    *self = (paged_cache){
        .limits = *limits,
        .caches_prefixes = caches_prefixes,
        .has_states = limits->state_blocks > 0,
        .page_blocks = plan_page_blocks(limits),
    };
    for (int32_t group = 0; group < limits->group_count; group++) {
        self->has_windows |= limits->groups[group].kind == PLAN_GROUP_WINDOW;
        self->prefill_spans[group] = plan_span_pages(&limits->groups[group], plan_prefill_rows(limits));
    }
    assert(!self->has_windows || !self->has_states);
    page_pool_init(&self->pool, limits);
    page_keys_init(&self->keys);
    if ((self->has_windows || self->has_states) && caches_prefixes) {
        size_t context_pages = DIVIDE_UP(limits->max_context, PLAN_PAGE_TOKENS);
        branch_log_init(&self->branches, limits->kv_blocks + LOGGED_CONTEXTS * context_pages);
    }
}

void cache_free(paged_cache *self) {
    for (int32_t group = 0; group < PLAN_MAX_GROUPS; group++) {
        VEC_FREE(&self->found[group]);
    }
    branch_log_free(&self->branches);
    page_keys_free(&self->keys);
    page_pool_free(&self->pool);
}

void cache_reset(paged_cache *self) {
    page_keys_renew(&self->keys);
    for (int32_t page = 0; page < self->pool.total; page++) {
        page_pool_drop(&self->pool, page);
    }
}

/* Its page number `index` in the group, which it holds. */
static int32_t page_at(const paged_cache *self, const sequence *item, int32_t group, int32_t index) {
    const page_table *table = &item->kv.tables[group];
    return table->blocks.items[(size_t)(index - table->first) * self->limits.groups[group].tables];
}

bool cache_owes_page(const paged_cache *self, const sequence *item, const sequence *waiter) {
    int32_t group = waiter->kv.hit.awaited.group, index = waiter->kv.hit.awaited.index;
    if (group == PAGE_GROUP_STATES) {
        return recurrent_owes_snapshot(item, waiter);
    }
    return item->planned_rows < (index + 1) * PLAN_PAGE_TOKENS && index < item->kv.tables[group].end &&
           page_at(self, item, group, index) == waiter->kv.hit.awaited.page;
}

/* After its tables have changed. */
static void recount(const paged_cache *self, cache_entry *entry) {
    int32_t end = entry->tables[0].end;
    entry->blocks = (int32_t)entry->state.blocks.count;
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        end = MIN_OF(end, entry->tables[group].end);
        entry->blocks += (int32_t)entry->tables[group].blocks.count;
    }
    entry->covered_rows = end * PLAN_PAGE_TOKENS;
}

static void extend(paged_cache *self, sequence *item, int32_t group, int32_t end) {
    page_table *table = &item->kv.tables[group];
    if (end > table->end) {
        page_pool_take(&self->pool, &table->blocks, group, end - table->end);
        table->end = end;
    }
}

static int32_t due_end(const paged_cache *self, const sequence *item, int32_t group) {
    return MIN_OF(sequence_pages_needed(item), item->kv.tables[group].first + self->prefill_spans[group]);
}

int32_t cache_lack(const paged_cache *self, const sequence *item) {
    int32_t blocks = 0;
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        int32_t pages = due_end(self, item, group) - item->kv.tables[group].end;
        blocks += MAX_OF(pages, 0) * self->limits.groups[group].tables;
    }
    return blocks;
}

void cache_reserve_due(paged_cache *self, sequence *item) {
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        extend(self, item, group, due_end(self, item, group));
    }
    recount(self, &item->kv);
}

int32_t cache_reserve(paged_cache *self, sequence *item, int32_t end) {
    int32_t before = item->kv.blocks;
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        extend(self, item, group, DIVIDE_UP(end, PLAN_PAGE_TOKENS));
    }
    recount(self, &item->kv);
    return item->kv.blocks - before;
}

/* All of the hit is shared before a page is taken, which could evict a part of it. */
int32_t cache_start(paged_cache *self, sequence *item, int32_t spare) {
    cache_entry *entry = &item->kv;
    entry->stopped = false;
    entry->drafter_pages = 0;
    entry->published = entry->hit.rows / PLAN_PAGE_TOKENS;
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        page_table *table = &entry->tables[group];
        table->first = plan_first_page(&self->limits.groups[group], entry->hit.rows);
        table->end = table->promised = entry->published;
        VEC_EACH (page, &self->found[group]) {
            page_pool_share(&self->pool, &table->blocks, *page);
        }
    }
    if (self->has_states) {
        recurrent_start(self, item, spare);
    }
    cache_reserve_due(self, item);
    cache_promise(self, item);
    return entry->hit.rows;
}

void cache_promise(paged_cache *self, sequence *item) {
    int32_t known_rows = MIN_OF(page_keys_known_rows(item), item->total_rows);
    int32_t complete = self->caches_prefixes ? known_rows / PLAN_PAGE_TOKENS : 0;
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        page_table *table = &item->kv.tables[group];
        for (; table->promised < MIN_OF(complete, table->end); table->promised++) {
            page_pool_promise(&self->pool, page_at(self, item, group, table->promised),
                              page_keys_get(&self->keys, item, table->promised));
        }
    }
}

/* Keeps the windows for a hit at either end of page `index`. The earlier one serves a prompt that ends exactly with the
 * page, whose last token must be computed again, and a chat whose template rewrites the last few tokens of a turn. */
static void keep_windows(paged_cache *self, const sequence *item, int32_t index) {
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        const plan_group *shape = &self->limits.groups[group];
        if (shape->kind != PLAN_GROUP_WINDOW) {
            continue;
        }
        int32_t first = MAX_OF(plan_first_page(shape, index * PLAN_PAGE_TOKENS), item->kv.tables[group].first);
        for (int32_t kept = first; kept <= index; kept++) {
            page_pool_mark_useful(&self->pool, page_at(self, item, group, kept));
        }
    }
}

/* `position` is the first row of the step whose results were finite. Once the window that a hit needs is evicted, a
 * prompt is computed again from its start, although most of its pages are still cached. The same goes for a
 * snapshot. So in such models a new page replaces the idle one with its key, or the prompt would lie in the pool twice.
 */
static void publish_page(paged_cache *self, sequence *item, int32_t index, int32_t position) {
    const content_hash *key = page_keys_get(&self->keys, item, index);
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        page_table *table = &item->kv.tables[group];
        table->promised = MAX_OF(table->promised, index + 1);
        if (index < plan_first_page(&self->limits.groups[group], position)) {
            continue; /* the window passed it while results were not finite */
        }
        if (self->has_windows || self->has_states) {
            page_pool_supersede(&self->pool, page_at(self, item, group, index), key);
        }
        page_pool_publish(&self->pool, page_at(self, item, group, index), key);
    }
    bool ends_prompt = index + 1 == item->request.prompt_tokens / PLAN_PAGE_TOKENS;
    if (self->has_windows && (branch_log_note(&self->branches, key)->branches || ends_prompt)) {
        keep_windows(self, item, index);
    }
}

void cache_publish(paged_cache *self, sequence *item, int32_t position, int32_t end) {
    int32_t complete = self->caches_prefixes ? end / PLAN_PAGE_TOKENS : 0;
    for (; item->kv.published < complete; item->kv.published++) {
        publish_page(self, item, item->kv.published, position);
    }
}

static bool has_drafter_kv(const paged_cache *self, const sequence *item, int32_t index) {
    bool has = index < item->kv.published;
    for (int32_t group = 0; has && group < self->limits.group_count; group++) {
        has = self->limits.groups[group].kind != PLAN_GROUP_FULL ||
              self->pool.pages[page_at(self, item, group, index)].has_drafter_kv;
    }
    return has;
}

int32_t cache_drafter_rows(const paged_cache *self, const sequence *item, int32_t rows) {
    int32_t index = rows / PLAN_PAGE_TOKENS;
    while (has_drafter_kv(self, item, index)) {
        index++;
    }
    return MAX_OF(rows, index * PLAN_PAGE_TOKENS);
}

void cache_note_drafter_rows(paged_cache *self, sequence *item, int32_t rows) {
    cache_entry *entry = &item->kv;
    for (; entry->drafter_pages < MIN_OF(rows / PLAN_PAGE_TOKENS, entry->published); entry->drafter_pages++) {
        for (int32_t group = 0; group < self->limits.group_count; group++) {
            if (self->limits.groups[group].kind == PLAN_GROUP_FULL) {
                self->pool.pages[page_at(self, item, group, entry->drafter_pages)].has_drafter_kv = true;
            }
        }
    }
}

static void drop_before(paged_cache *self, sequence *item, int32_t group, int32_t first) {
    page_table *table = &item->kv.tables[group];
    for (int32_t index = table->first; index < first; index++) {
        if (!item->kv.stopped) {
            page_pool_stop(&self->pool, page_at(self, item, group, index));
        }
        page_pool_release(&self->pool, page_at(self, item, group, index));
    }
    size_t dropped = (size_t)(first - table->first) * self->limits.groups[group].tables;
    table->blocks.count -= dropped;
    memmove(table->blocks.items, table->blocks.items + dropped, table->blocks.count * sizeof *table->blocks.items);
    table->first = first;
    table->promised = MAX_OF(table->promised, first);
}

/* Extends the front of a window with up to `blocks`, which its back has just freed. A decoding sequence takes its next
 * page now, before it needs it: otherwise a newcomer could take the blocks, only to be preempted for them. */
static void refill(paged_cache *self, sequence *item, int32_t group, int32_t blocks) {
    const plan_group *shape = &self->limits.groups[group];
    const page_table *table = &item->kv.tables[group];
    int32_t decode_end = MIN_OF(table->first + plan_span_pages(shape, plan_decode_rows(&self->limits)),
                                DIVIDE_UP(item->total_rows, PLAN_PAGE_TOKENS));
    int32_t end = MAX_OF(due_end(self, item, group), decode_end);
    extend(self, item, group, MIN_OF(end, table->end + blocks / shape->tables));
}

int32_t cache_advance(paged_cache *self, sequence *item, int32_t rows) {
    int32_t in_use = cache_in_use(self);
    bool moved = false;
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        int32_t first = plan_first_page(&self->limits.groups[group], rows - rows % PLAN_PAGE_TOKENS);
        if (first <= item->kv.tables[group].first) {
            continue;
        }
        moved = true;
        int32_t available = cache_available(self);
        drop_before(self, item, group, first);
        if (!item->kv.stopped) {
            refill(self, item, group, cache_available(self) - available);
        }
    }
    if (moved) {
        recount(self, &item->kv);
    }
    /* A sequence that waits for this one's pages follows its promises, so there must be no gap in them. */
    if (moved && !item->kv.stopped) {
        cache_promise(self, item);
    }
    return in_use - cache_in_use(self);
}

int32_t cache_stop(paged_cache *self, sequence *item) {
    int32_t in_use = cache_in_use(self);
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        for (int32_t index = item->kv.tables[group].first; index < item->kv.tables[group].end; index++) {
            page_pool_stop(&self->pool, page_at(self, item, group, index));
        }
    }
    if (self->has_states) {
        page_pool_stop(&self->pool, item->kv.state.blocks.items[0]);
    }
    item->kv.stopped = true;
    return in_use - cache_in_use(self);
}

/* The last page goes first, and so is evicted first: what is left of a prefix is then still a prefix. */
static void release_groups(paged_cache *self, sequence *item, plan_group_kind kind) {
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        page_table *table = &item->kv.tables[group];
        if (self->limits.groups[group].kind != (int32_t)kind) {
            continue;
        }
        for (int32_t index = table->end - 1; index >= table->first; index--) {
            page_pool_mark_useful(&self->pool, page_at(self, item, group, index));
            page_pool_release(&self->pool, page_at(self, item, group, index));
        }
        table->blocks.count = 0;
        table->first = table->end = 0;
    }
}

/* The last windows serve one hit, and the full pages every hit along the sequence, so those are evicted later. */
void cache_release(paged_cache *self, sequence *item) {
    if (self->has_states) {
        recurrent_release(self, item);
    }
    release_groups(self, item, PLAN_GROUP_WINDOW);
    release_groups(self, item, PLAN_GROUP_FULL);
    recount(self, &item->kv);
}

/* Appends the table's pages. False unless it lists each with just the blocks that the pool has for it. */
static bool gather_table(const paged_cache *self, const sequence *item, int32_t group, int32_vec *pages) {
    const page_table *table = &item->kv.tables[group];
    size_t listed = 0;
    if (table->blocks.count != (size_t)(table->end - table->first) * self->limits.groups[group].tables) {
        return false;
    }
    for (int32_t index = table->first; index < table->end; index++) {
        int32_t page = page_at(self, item, group, index);
        VEC_PUSH(pages, page);
        for (int32_t block = page; block != PAGE_NONE; block = self->pool.pages[block].next_block) {
            if (self->pool.pages[page].group != group || listed == table->blocks.count ||
                table->blocks.items[listed++] != block) {
                return false;
            }
        }
    }
    return listed == table->blocks.count;
}

static status audit_entry(const paged_cache *self, const sequence *item, int32_vec *pages) {
    cache_entry counted = item->kv;
    recount(self, &counted);
    bool right = counted.blocks == item->kv.blocks && counted.covered_rows == item->kv.covered_rows;
    bool runs = item->state == SEQUENCE_RUNNING;
    for (int32_t group = 0; group < self->limits.group_count; group++) {
        right = right && gather_table(self, item, group, pages);
        /* With no step in flight, it holds the window of its present page and nothing before that. */
        int32_t page_start = item->planned_rows - item->planned_rows % PLAN_PAGE_TOKENS;
        int32_t first = plan_first_page(&self->limits.groups[group], page_start);
        right = right && (!runs || item->steps_in_flight > 0 || item->kv.tables[group].first == first);
    }
    if (!right || (item->kv.blocks > 0 && item->kv.stopped == runs)) {
        return status_fail(STATUS_INVALID, "the page tables of generation %" PRIu64 " are wrong", item->request.id);
    }
    return STATUS_OK;
}

status cache_audit(const paged_cache *self, const sequence_vec *sequences) {
    int32_vec running = {0}, stopped = {0};
    status error = STATUS_OK;
    for (size_t index = 0; !error && index < sequences->count; index++) {
        const sequence *item = sequences->items[index];
        error = audit_entry(self, item, item->kv.stopped ? &stopped : &running);
        if (!error && self->has_states) {
            error = recurrent_audit(self, item, &running, &stopped);
        }
    }
    error = error ? error : page_pool_audit(&self->pool, &running, &stopped);
    VEC_FREE(&running);
    VEC_FREE(&stopped);
    return error;
}
