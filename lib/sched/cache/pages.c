#include "lib/sched/cache/pages.h"

#include <assert.h>
#include <string.h>

#include "lib/base/mem.h"

void page_pool_init(page_pool *self, int32_t total) {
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
    TAILQ_INIT(&self->idle);
    for (int32_t page = total - 1; page >= 0; page--) {
        VEC_PUSH(&self->free, page);
    }
}

void page_pool_free(page_pool *self) {
    free(self->pages);
    free(self->buckets);
    VEC_FREE(&self->free);
}

int32_t page_pool_available(const page_pool *self) {
    return (int32_t)self->free.count + self->idle_count;
}

int32_t page_pool_in_use(const page_pool *self) {
    return self->total - page_pool_available(self) - self->returning;
}

static struct page_bucket *bucket_of(const page_pool *self, const content_hash *key) {
    size_t bits;
    memcpy(&bits, key->bytes, sizeof bits);
    return &self->buckets[bits & self->bucket_mask];
}

int32_t page_pool_find(const page_pool *self, const content_hash *key) {
    for (const page_record *item = LIST_FIRST(bucket_of(self, key)); item; item = LIST_NEXT(item, in_bucket)) {
        if (memcmp(&item->key, key, sizeof *key) == 0) {
            return (int32_t)(item - self->pages);
        }
    }
    return PAGE_NONE;
}

static bool can_be_found(const page_record *item) {
    return item->state == PAGE_PROMISED || item->state == PAGE_CACHED;
}

/* False if another page has its key. */
static bool enter(page_pool *self, page_record *item) {
    if (page_pool_find(self, &item->key) != PAGE_NONE) {
        return false;
    }
    struct page_bucket *bucket = bucket_of(self, &item->key);
    LIST_INSERT_HEAD(bucket, item, in_bucket);
    return true;
}

static void make_plain(page_record *item) {
    if (can_be_found(item)) {
        LIST_REMOVE(item, in_bucket);
    }
    item->state = PAGE_PLAIN;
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

static void begin_idle(page_pool *self, page_record *item) {
    TAILQ_INSERT_TAIL(&self->idle, item, in_idle);
    self->idle_count++;
}

static void end_idle(page_pool *self, page_record *item) {
    TAILQ_REMOVE(&self->idle, item, in_idle);
    self->idle_count--;
}

static int32_t evict_oldest(page_pool *self) {
    page_record *oldest = TAILQ_FIRST(&self->idle);
    end_idle(self, oldest);
    make_plain(oldest);
    return (int32_t)(oldest - self->pages);
}

void page_pool_take(page_pool *self, int32_vec *table, int32_t count) {
    assert(count <= page_pool_available(self));
    VEC_RESERVE(table, count);
    for (int32_t taken = 0; taken < count; taken++) {
        int32_t page = self->free.count > 0 ? self->free.items[--self->free.count] : evict_oldest(self);
        self->pages[page].holders = self->pages[page].runners = 1;
        table->items[table->count++] = page;
    }
}

void page_pool_share(page_pool *self, int32_vec *table, int32_t page) {
    page_record *item = &self->pages[page];
    assert(item->state == PAGE_CACHED);
    if (item->holders == 0) {
        end_idle(self, item);
    } else if (item->runners == 0) {
        self->returning--;
    }
    item->holders++;
    item->runners++;
    VEC_PUSH(table, page);
}

void page_pool_stop(page_pool *self, const int32_vec *table) {
    for (size_t index = 0; index < table->count; index++) {
        self->returning += --self->pages[table->items[index]].runners == 0;
    }
}

/* The pages after a copy are reached through its original, which must therefore outlast them. If the original is gone,
 * the copy takes its place. */
static void settle_copy(page_pool *self, page_record *copy) {
    if (enter(self, copy)) {
        copy->state = PAGE_CACHED;
        return;
    }
    page_record *original = &self->pages[page_pool_find(self, &copy->key)];
    if (original->holders == 0) {
        end_idle(self, original);
        begin_idle(self, original);
    }
}

void page_pool_release(page_pool *self, int32_vec *table) {
    while (table->count > 0) {
        int32_t page = table->items[--table->count];
        page_record *item = &self->pages[page];
        if (--item->holders > 0) {
            continue;
        }
        self->returning--;
        if (item->state == PAGE_COPY) {
            settle_copy(self, item);
        }
        if (item->state == PAGE_CACHED) {
            begin_idle(self, item);
        } else {
            make_plain(item);
            VEC_PUSH(&self->free, page);
        }
    }
}

/* Where the audit finds one page. */
typedef struct {
    int32_t free, idle, running, stopped;
} sightings;

static status audit_page(const page_pool *self, int32_t page, sightings seen) {
    const page_record *item = &self->pages[page];
    int32_t holders = seen.running + seen.stopped;
    bool cached = item->state == PAGE_CACHED;
    int32_t owners = seen.free + seen.idle + (cached ? holders > 0 : holders);
    if (owners != 1) {
        return status_fail(STATUS_INVALID, "KV page %d has %d owners", page, owners);
    }
    if (item->holders != holders || item->runners != seen.running) {
        return status_fail(STATUS_INVALID, "KV page %d counts %d holders and %d runners, but has %d and %d", page,
                           item->holders, item->runners, holders, seen.running);
    }
    if ((seen.free && item->state != PAGE_PLAIN) || (seen.idle && !cached) ||
        can_be_found(item) != (page_pool_find(self, &item->key) == page)) {
        return status_fail(STATUS_INVALID, "KV page %d is in the wrong state", page);
    }
    return STATUS_OK;
}

static status audit_pages(const page_pool *self, const sightings *seen) {
    int32_t idle = 0, returning = 0;
    for (int32_t page = 0; page < self->total; page++) {
        TRY(audit_page(self, page, seen[page]));
        idle += seen[page].idle;
        returning += seen[page].stopped > 0 && seen[page].running == 0;
    }
    if (idle != self->idle_count || returning != self->returning) {
        return status_fail(STATUS_INVALID, "%d KV pages are idle and %d on their way back, in place of %d and %d", idle,
                           returning, self->idle_count, self->returning);
    }
    return STATUS_OK;
}

status page_pool_audit(const page_pool *self, const int32_vec *running, const int32_vec *stopped) {
    sightings *seen = mem_alloc(self->total, sizeof *seen);
    VEC_EACH (page, &self->free) {
        seen[*page].free++;
    }
    for (const page_record *item = TAILQ_FIRST(&self->idle); item; item = TAILQ_NEXT(item, in_idle)) {
        seen[item - self->pages].idle++;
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
