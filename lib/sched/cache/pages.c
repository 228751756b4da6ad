#include "lib/sched/cache/pages.h"

#include <assert.h>
#include <string.h>

#include "lib/base/mem.h"

/* A page may be idle for so many times as long as one of the next lower worth. Without a bound, a server that has run
 * for a while would hold nothing but old useful pages, and lose every other page at once. At 4, Gemma 3's useful pages
 * last over twice as long as if all pages were equal, and the others over half as long. */
enum { USEFUL_LIFETIMES = 4 };

void page_pool_init(page_pool *self, const plan_limits *limits) {
    int32_t total = limits->kv_blocks;
    size_t buckets = 1;
    while (buckets < (size_t)total) {
        buckets *= 2;
    }
    *self = (page_pool){
        .pages = mem_alloc(total, sizeof *self->pages),
        .total = total,
        .buckets = mem_alloc(buckets, sizeof *self->buckets),
        .bucket_mask = buckets - 1,
    };
    for (int32_t group = 0; group < limits->group_count; group++) {
        self->sizes[group] = limits->groups[group].tables;
    }
    self->sizes[PAGE_GROUP_STATES] = limits->state_blocks;
    for (int worth = 0; worth < PAGE_WORTHS; worth++) {
        TAILQ_INIT(&self->idle[worth]);
    }
    for (int32_t block = total - 1; block >= 0; block--) {
        VEC_PUSH(&self->free, block);
    }
}

void page_pool_free(page_pool *self) {
    free(self->pages);
    free(self->buckets);
    VEC_FREE(&self->free);
    VEC_FREE(&self->borrowed);
}

static struct page_bucket *bucket_of(const page_pool *self, int32_t group, const content_hash *key) {
    size_t bits;
    memcpy(&bits, key->bytes, sizeof bits);
    return &self->buckets[(bits + group) & self->bucket_mask];
}

int32_t page_pool_find(const page_pool *self, int32_t group, const content_hash *key) {
    const page_record *item;
    LIST_FOREACH (item, bucket_of(self, group, key), in_bucket) {
        if (memcmp(&item->key, key, sizeof *key) == 0 && item->group == group) {
            return (int32_t)(item - self->pages);
        }
    }
    return PAGE_NONE;
}

static bool can_be_found(const page_record *item) {
    return item->state == PAGE_PROMISED || item->state == PAGE_CACHED;
}

static bool is_idle(const page_record *item) {
    return item->state == PAGE_CACHED && item->holders == 0;
}

/* False if another page has its key. */
static bool enter(page_pool *self, page_record *item) {
    if (page_pool_find(self, item->group, &item->key) != PAGE_NONE) {
        return false;
    }
    struct page_bucket *bucket = bucket_of(self, item->group, &item->key);
    LIST_INSERT_HEAD(bucket, item, in_bucket);
    return true;
}

static void begin_idle(page_pool *self, page_record *item) {
    item->idle_since = self->clock;
    TAILQ_INSERT_TAIL(&self->idle[item->worth], item, in_idle);
    self->idle_count += self->sizes[item->group];
}

static void end_idle(page_pool *self, page_record *item) {
    TAILQ_REMOVE(&self->idle[item->worth], item, in_idle);
    self->idle_count -= self->sizes[item->group];
}

/* `blocks` has room for them, as the free stack has for all. */
static void append_blocks(const page_pool *self, int32_vec *blocks, int32_t page) {
    for (int32_t block = page; block != PAGE_NONE; block = self->pages[block].next_block) {
        blocks->items[blocks->count++] = block;
    }
}

static void free_page(page_pool *self, page_record *item) {
    if (can_be_found(item)) {
        LIST_REMOVE(item, in_bucket);
    }
    item->state = PAGE_PLAIN;
    append_blocks(self, &self->free, (int32_t)(item - self->pages));
}

static void evict(page_pool *self, page_record *item) {
    end_idle(self, item);
    free_page(self, item);
}

/* The one that has been idle longest for its worth. */
static page_record *next_victim(const page_pool *self) {
    page_record *victim = NULL;
    uint64_t allowed = 0; /* the age at which a page of the worth at hand equals the victim */
    for (int worth = 0; worth < PAGE_WORTHS; worth++, allowed *= USEFUL_LIFETIMES) {
        page_record *oldest = TAILQ_FIRST(&self->idle[worth]);
        if (oldest && (!victim || self->clock - oldest->idle_since > allowed)) {
            victim = oldest;
            allowed = self->clock - oldest->idle_since;
        }
    }
    return victim;
}

/* Writes the page's blocks to `out`. */
static void make_page(page_pool *self, int32_t *out, int32_t group, int32_t size) {
    while (self->free.count < (size_t)size) {
        evict(self, next_victim(self));
    }
    self->clock += size;
    int32_t page = PAGE_NONE;
    for (int32_t table = size - 1; table >= 0; table--) {
        out[table] = self->free.items[--self->free.count];
        self->pages[out[table]].next_block = page;
        page = out[table];
    }
    page_record *item = &self->pages[page];
    item->group = (uint8_t)group;
    item->worth = PAGE_ORDINARY;
    item->has_drafter_kv = false;
    item->holders = item->runners = 1;
}

void page_pool_take(page_pool *self, int32_vec *blocks, int32_t group, int32_t count) {
    int32_t size = self->sizes[group];
    assert(count * size <= page_pool_available(self));
    VEC_RESERVE(blocks, (size_t)count * size);
    for (int32_t made = 0; made < count; made++) {
        make_page(self, blocks->items + blocks->count, group, size);
        blocks->count += size;
    }
}

void page_pool_share(page_pool *self, int32_vec *blocks, int32_t page) {
    page_record *item = &self->pages[page];
    assert(item->state == PAGE_CACHED);
    if (item->holders == 0) {
        end_idle(self, item);
    } else if (item->runners == 0) {
        self->returning -= self->sizes[item->group];
    }
    item->holders++;
    item->runners++;
    VEC_RESERVE(blocks, self->sizes[item->group]);
    append_blocks(self, blocks, page);
}

void page_pool_stop(page_pool *self, int32_t page) {
    page_record *item = &self->pages[page];
    self->returning += --item->runners == 0 ? self->sizes[item->group] : 0;
}

void page_pool_touch(page_pool *self, int32_t page, page_worth worth) {
    page_record *item = &self->pages[page];
    bool idle = is_idle(item);
    if (idle) {
        end_idle(self, item);
    }
    item->worth = (uint8_t)worth;
    if (idle) {
        begin_idle(self, item);
    }
}

void page_pool_mark_useful(page_pool *self, int32_t page) {
    if (self->pages[page].worth != PAGE_USEFUL) {
        page_pool_touch(self, page, PAGE_USEFUL);
    }
}

void page_pool_drop(page_pool *self, int32_t page) {
    if (is_idle(&self->pages[page])) {
        evict(self, &self->pages[page]);
    }
}

void page_pool_list(const page_pool *self, int32_vec *blocks, int32_t page) {
    VEC_RESERVE(blocks, self->sizes[self->pages[page].group]);
    append_blocks(self, blocks, page);
}

int32_t page_pool_borrow(page_pool *self, int32_t group) {
    self->borrowed.count = 0;
    page_pool_take(self, &self->borrowed, group, 1);
    page_pool_stop(self, self->borrowed.items[0]);
    return self->borrowed.items[0];
}

void page_pool_withdraw(page_pool *self, int32_t page) {
    page_record *item = &self->pages[page];
    assert(item->state == PAGE_CACHED && item->holders == 1);
    LIST_REMOVE(item, in_bucket);
    item->state = PAGE_PLAIN;
}

/* The pages after a copy are reached through its original, which must therefore outlast them. If the original is gone,
 * the copy takes its place. */
static void settle_copy(page_pool *self, page_record *copy) {
    if (enter(self, copy)) {
        copy->state = PAGE_CACHED;
    } else {
        int32_t original = page_pool_find(self, copy->group, &copy->key);
        page_pool_touch(self, original, MAX_OF(self->pages[original].worth, copy->worth));
    }
}

void page_pool_release(page_pool *self, int32_t page) {
    page_record *item = &self->pages[page];
    if (--item->holders > 0) {
        return;
    }
    self->returning -= self->sizes[item->group];
    if (item->state == PAGE_COPY) {
        settle_copy(self, item);
    }
    if (item->state == PAGE_CACHED) {
        begin_idle(self, item);
    } else {
        free_page(self, item);
    }
}

void page_pool_promise(page_pool *self, int32_t page, const content_hash *key) {
    page_record *item = &self->pages[page];
    assert(item->state == PAGE_PLAIN && item->holders == 1);
    item->key = *key;
    item->state = enter(self, item) ? PAGE_PROMISED : PAGE_PLAIN;
}

void page_pool_publish(page_pool *self, int32_t page, const content_hash *key) {
    page_record *item = &self->pages[page];
    assert(item->state != PAGE_CACHED && item->holders == 1);
    item->key = *key;
    item->state = item->state == PAGE_PROMISED || enter(self, item) ? PAGE_CACHED : PAGE_COPY;
}

void page_pool_supersede(page_pool *self, int32_t page, const content_hash *key) {
    page_record *item = &self->pages[page];
    int32_t original = page_pool_find(self, item->group, key);
    if (original != PAGE_NONE && is_idle(&self->pages[original])) {
        item->worth = MAX_OF(item->worth, self->pages[original].worth);
        evict(self, &self->pages[original]);
    }
}

/* Where the audit finds one block: all but `owners` count only for a page's first. */
typedef struct {
    int32_t idle, running, stopped;
    int32_t owners; /* the free list, and the pages that it is part of */
} sightings;

static status audit_page(const page_pool *self, int32_t page, sightings seen) {
    const page_record *item = &self->pages[page];
    int32_t holders = seen.running + seen.stopped;
    if (item->holders != holders || item->runners != seen.running) {
        return status_fail(STATUS_INVALID, "KV page %d counts %d holders and %d runners, but has %d and %d", page,
                           item->holders, item->runners, holders, seen.running);
    }
    bool fits_holders = item->state == PAGE_CACHED || holders == 1 || (holders == 0 && item->state == PAGE_PLAIN);
    if (!fits_holders || seen.idle != is_idle(item) ||
        can_be_found(item) != (page_pool_find(self, item->group, &item->key) == page)) {
        return status_fail(STATUS_INVALID, "KV page %d is in the wrong state", page);
    }
    return STATUS_OK;
}

static status audit_pages(const page_pool *self, sightings *seen) {
    int32_t idle = 0, returning = 0;
    for (int32_t page = 0; page < self->total; page++) {
        TRY(audit_page(self, page, seen[page]));
        bool exists = seen[page].idle + seen[page].running + seen[page].stopped > 0;
        for (int32_t block = exists ? page : PAGE_NONE; block != PAGE_NONE; block = self->pages[block].next_block) {
            seen[block].owners++;
            idle += seen[page].idle;
            returning += seen[page].stopped > 0 && seen[page].running == 0;
        }
    }
    for (int32_t block = 0; block < self->total; block++) {
        if (seen[block].owners != 1) {
            return status_fail(STATUS_INVALID, "KV block %d has %d owners", block, seen[block].owners);
        }
    }
    if (idle != self->idle_count || returning != self->returning) {
        return status_fail(STATUS_INVALID, "%d KV blocks are idle and %d on their way back, in place of %d and %d",
                           idle, returning, self->idle_count, self->returning);
    }
    return STATUS_OK;
}

status page_pool_audit(const page_pool *self, const int32_vec *running, const int32_vec *stopped) {
    sightings *seen = mem_alloc(self->total, sizeof *seen);
    VEC_EACH (block, &self->free) {
        seen[*block].owners++;
    }
    for (int worth = 0; worth < PAGE_WORTHS; worth++) {
        const page_record *item;
        TAILQ_FOREACH (item, &self->idle[worth], in_idle) {
            seen[item - self->pages].idle += item->worth == worth;
        }
    }
    VEC_EACH (page, running) {
        seen[*page].running++;
    }
    VEC_EACH (page, stopped) {
        seen[*page].stopped++;
    }
    status error = audit_pages(self, seen);
    free(seen);
    return error;
}
