/* Tenants take turns to get places, each for its adapters in the order in which it first wanted them. If the first
 * finds no room, one run of units is chosen for it, and the adapters there grant no more claims. So that run empties
 * when their running generations end, whatever arrives meanwhile; if other room appears sooner, it takes that. */
#include "lib/sched/adapters.h"

#include "lib/base/mem.h"

/* Added to the cost of evicting an adapter that cannot be evicted yet. */
#define COST_IN_USE (UINT64_C(1) << 63)

/* An adapter keeps its queued generations for so many steps after the first of them starts, so a load is worth its
 * time.
 */
enum { TIME_SLICE_STEPS = 64 };

typedef enum { ADAPTER_WANTED, ADAPTER_LOADING, ADAPTER_LOADED } adapter_state;

struct pooled_adapter {
    TAILQ_ENTRY(pooled_adapter) link; /* in `wanted` */
    content_hash hash;
    adapter_state state;
    bool draining;
    int32_t unit, units;
    int32_t users; /* granted claims */
    uint64_t last_used;
    uint64_t tenant, round; /* while it is wanted: in whose turn, and in which round of turns */
    uint64_t slice_end;     /* the step; UINT64_MAX until it is used in its present place */
    TAILQ_HEAD(, adapter_claim) waiting, granted;
};

/* A run of units, with the adapters that it overlaps. */
typedef struct {
    int32_t unit;
    size_t first, end; /* in `placed` */
    uint64_t cost;     /* the highest of theirs; 0 if there are none */
} room;

void adapter_pool_init(adapter_pool *self, int32_t units) {
    *self = (adapter_pool){.units = units};
    TAILQ_INIT(&self->wanted);
}

void adapter_pool_free(adapter_pool *self) {
    pooled_adapter *item;
    for (size_t cursor = 0; (item = map_next(&self->by_hash, &cursor));) {
        free(item);
    }
    map_free(&self->by_hash);
    VEC_FREE(&self->placed);
    VEC_FREE(&self->granted);
}

static void grant(adapter_pool *self, adapter_claim *claim) {
    claim->unit = claim->adapter->unit;
    claim->adapter->users++;
    TAILQ_INSERT_TAIL(&claim->adapter->granted, claim, link);
    claim->adapter->last_used = ++self->clock;
}

static void grant_waiting(adapter_pool *self, pooled_adapter *item) {
    for (adapter_claim *claim; (claim = TAILQ_FIRST(&item->waiting));) {
        TAILQ_REMOVE(&item->waiting, claim, link);
        grant(self, claim);
        VEC_PUSH(&self->granted, claim->owner);
    }
}

static void stop_draining(adapter_pool *self) {
    for (size_t index = 0; self->draining && index < self->placed.count; index++) {
        pooled_adapter *item = self->placed.items[index];
        if (item->draining && item->state == ADAPTER_LOADED) {
            grant_waiting(self, item);
        }
        item->draining = false;
    }
    self->draining = false;
}

static void forget(adapter_pool *self, pooled_adapter *item) {
    map_remove(&self->by_hash, MAP_KEY(item->hash));
    free(item);
}

/* The round after the tenant's last wanted adapter, or else the present one. */
static uint64_t next_round(const adapter_pool *self, uint64_t tenant) {
    const pooled_adapter *item = TAILQ_LAST(&self->wanted, adapter_queue);
    while (item && item->tenant != tenant) {
        item = TAILQ_PREV(item, adapter_queue, link);
    }
    return item ? item->round + 1 : self->round;
}

/* It never passes the first, for which a run may be draining. */
static void want(adapter_pool *self, pooled_adapter *item, uint64_t tenant) {
    item->state = ADAPTER_WANTED;
    item->draining = false;
    item->round = next_round(self, tenant);
    item->tenant = tenant;
    pooled_adapter *before = TAILQ_LAST(&self->wanted, adapter_queue);
    while (before != TAILQ_FIRST(&self->wanted) && before->round > item->round) {
        before = TAILQ_PREV(before, adapter_queue, link);
    }
    if (before) {
        TAILQ_INSERT_AFTER(&self->wanted, before, item, link);
    } else {
        TAILQ_INSERT_HEAD(&self->wanted, item, link);
    }
}

/* Takes the places of placed[first, end). Those that claims wait for queue up again. */
static void evict(adapter_pool *self, size_t first, size_t end) {
    pooled_adapter **placed = self->placed.items;
    for (size_t index = first; index < end; index++) {
        if (TAILQ_EMPTY(&placed[index]->waiting)) {
            forget(self, placed[index]);
        } else {
            want(self, placed[index], TAILQ_FIRST(&placed[index]->waiting)->tenant);
        }
    }
    for (size_t index = end; index < self->placed.count; index++) {
        placed[first + index - end] = placed[index];
    }
    self->placed.count -= end - first;
}

status adapter_pool_claim(adapter_pool *self, adapter_claim *claim, const content_hash *adapter, int32_t units,
                          uint64_t tenant, void *owner) {
    if (units < 1 || units > self->units) {
        return status_fail(STATUS_LIMIT, "its adapter takes %d units, and the pool has %d", units, self->units);
    }
    pooled_adapter *item = map_get(&self->by_hash, MAP_KEY(*adapter));
    if (item && item->units != units) {
        return status_fail(STATUS_INVALID, "its adapter takes %d units, but took %d before", units, item->units);
    }
    if (!item) {
        item = mem_alloc(1, sizeof *item);
        *item = (pooled_adapter){.hash = *adapter, .units = units};
        TAILQ_INIT(&item->waiting);
        TAILQ_INIT(&item->granted);
        map_put(&self->by_hash, MAP_KEY(item->hash), item);
        want(self, item, tenant);
    } else if (item->state == ADAPTER_WANTED && item->tenant != tenant && item != TAILQ_FIRST(&self->wanted) &&
               next_round(self, tenant) < item->round) {
        TAILQ_REMOVE(&self->wanted, item, link);
        want(self, item, tenant);
    }
    *claim = (adapter_claim){.adapter = item, .tenant = tenant, .owner = owner};
    self->claims++;
    if (item->state == ADAPTER_LOADED && !item->draining) {
        grant(self, claim);
    } else {
        TAILQ_INSERT_TAIL(&item->waiting, claim, link);
    }
    return STATUS_OK;
}

static void withdraw(adapter_pool *self, adapter_claim *claim) {
    pooled_adapter *item = claim->adapter;
    TAILQ_REMOVE(&item->waiting, claim, link);
    if (item->state == ADAPTER_WANTED && TAILQ_EMPTY(&item->waiting)) {
        if (item == TAILQ_FIRST(&self->wanted)) {
            stop_draining(self);
        }
        TAILQ_REMOVE(&self->wanted, item, link);
        forget(self, item);
    }
}

static void end_grant(adapter_pool *self, adapter_claim *claim) {
    pooled_adapter *item = claim->adapter;
    TAILQ_REMOVE(&item->granted, claim, link);
    claim->unit = PLAN_NO_ADAPTER;
    if (--item->users == 0) {
        item->last_used = ++self->clock;
        self->worth_searching = true;
    }
}

void adapter_pool_use(adapter_claim *claim, uint64_t step) {
    if (claim->adapter) {
        claim->adapter->slice_end = MIN_OF(claim->adapter->slice_end, step + TIME_SLICE_STEPS);
    }
}

void adapter_pool_recall(adapter_pool *self, uint64_t step, bool (*give_up)(void *context, void *owner),
                         void *context) {
    for (size_t index = 0; self->draining && index < self->placed.count; index++) {
        pooled_adapter *item = self->placed.items[index];
        adapter_claim *claim = item->draining && step >= item->slice_end ? TAILQ_FIRST(&item->granted) : NULL;
        for (adapter_claim *next; claim; claim = next) {
            next = TAILQ_NEXT(claim, link);
            if (give_up(context, claim->owner)) {
                end_grant(self, claim);
                TAILQ_INSERT_TAIL(&item->waiting, claim, link);
            }
        }
    }
}

void adapter_pool_release(adapter_pool *self, adapter_claim *claim) {
    pooled_adapter *item = claim->adapter;
    if (!item) {
        return;
    }
    if (claim->unit == PLAN_NO_ADAPTER) {
        withdraw(self, claim);
    } else {
        end_grant(self, claim);
    }
    self->claims--;
    *claim = (adapter_claim){0};
}

/* Of those in use, the one that was asked for longest ago is likely to be free first. */
static uint64_t eviction_cost(const pooled_adapter *item) {
    return item->last_used + (item->users > 0 || item->state == ADAPTER_LOADING ? COST_IN_USE : 0);
}

static bool is_better(room a, room b) {
    return a.cost != b.cost ? a.cost < b.cost : a.end - a.first < b.end - b.first;
}

/* Slides a range over the pool, from the end of one adapter to the end of the next. `peaks` lists those in the range
 * that cost more than every later one there, so its first is the costliest, and the search is linear. */
static room find_room(const adapter_pool *self, int32_t units) {
    pooled_adapter **placed = self->placed.items;
    size_t *peaks = mem_alloc(self->placed.count, sizeof *peaks);
    size_t head = 0, tail = 0;
    room best = {.cost = UINT64_MAX};
    for (room next = {.unit = 1}; next.unit - 1 <= self->units - units; next.first++) {
        for (; next.end < self->placed.count && placed[next.end]->unit - next.unit < units; next.end++) {
            while (tail > head && eviction_cost(placed[peaks[tail - 1]]) <= eviction_cost(placed[next.end])) {
                tail--;
            }
            peaks[tail++] = next.end;
        }
        next.cost = tail > head ? eviction_cost(placed[peaks[head]]) : 0;
        best = is_better(next, best) ? next : best;
        if (next.first == next.end) {
            break;
        }
        head += peaks[head] == next.first;
        next.unit = placed[next.first]->unit + placed[next.first]->units;
    }
    free(peaks);
    return best;
}

static void place(adapter_pool *self, pooled_adapter *item, room at) {
    TAILQ_REMOVE(&self->wanted, item, link);
    self->round = item->round + 1;
    evict(self, at.first, at.end);
    stop_draining(self);
    VEC_PUSH(&self->placed, item);
    for (size_t index = self->placed.count - 1; index > at.first; index--) {
        self->placed.items[index] = self->placed.items[index - 1];
    }
    self->placed.items[at.first] = item;
    item->state = ADAPTER_LOADING;
    item->unit = at.unit;
    item->slice_end = UINT64_MAX;
    item->last_used = ++self->clock;
    self->loading++;
}

bool adapter_pool_next_load(adapter_pool *self, adapter_load *load) {
    pooled_adapter *item = TAILQ_FIRST(&self->wanted);
    if (!item || (self->draining && !self->worth_searching)) {
        return false;
    }
    self->worth_searching = false;
    room found = find_room(self, item->units);
    if (found.cost < COST_IN_USE) {
        place(self, item, found);
        *load = (adapter_load){item->hash, item->unit, item->units};
        return true;
    }
    for (size_t index = found.first; !self->draining && index < found.end; index++) {
        self->placed.items[index]->draining = true;
    }
    self->draining = true;
    return false;
}

status adapter_pool_finish_load(adapter_pool *self, const content_hash *adapter, bool loaded) {
    pooled_adapter *item = map_get(&self->by_hash, MAP_KEY(*adapter));
    if (!item || item->state != ADAPTER_LOADING) {
        return status_fail(STATUS_INVALID, "an adapter's load ended that had not begun");
    }
    self->loading--;
    self->worth_searching = true;
    if (loaded) {
        /* Even if it is draining: a load that served nobody could be repeated for ever. */
        item->state = ADAPTER_LOADED;
        grant_waiting(self, item);
        return STATUS_OK;
    }
    size_t index = 0;
    while (self->placed.items[index] != item) {
        index++;
    }
    evict(self, index, index + 1);
    return STATUS_OK;
}

static status audit_places(const adapter_pool *self) {
    int64_t end = 1;
    for (size_t index = 0; index < self->placed.count; index++) {
        const pooled_adapter *item = self->placed.items[index];
        if (item->unit < end || item->units - 1 > self->units - item->unit || item->state == ADAPTER_WANTED) {
            return status_fail(STATUS_INVALID, "the adapter at unit %d is out of place", item->unit);
        }
        end = (int64_t)item->unit + item->units;
    }
    return STATUS_OK;
}

status adapter_pool_audit(const adapter_pool *self, int32_t granted, int32_t waiting) {
    int32_t users = 0, queued = 0, loading = 0;
    const pooled_adapter *item;
    for (size_t cursor = 0; (item = map_next(&self->by_hash, &cursor));) {
        bool awaited = !TAILQ_EMPTY(&item->waiting);
        bool usable = item->state == ADAPTER_LOADED && !item->draining;
        if (awaited ? usable : item->state == ADAPTER_WANTED) {
            return status_fail(STATUS_INVALID, "an adapter is %s for no reason", awaited ? "awaited" : "wanted");
        }
        users += item->users;
        loading += item->state == ADAPTER_LOADING;
        for (const adapter_claim *claim = TAILQ_FIRST(&item->waiting); claim; claim = TAILQ_NEXT(claim, link)) {
            queued++;
        }
    }
    if (users != granted || queued != waiting || self->claims != granted + waiting || loading != self->loading) {
        return status_fail(STATUS_INVALID, "adapters have %d users, %d waiting and %d loads, in place of %d, %d and %d",
                           users, queued, loading, granted, waiting, self->loading);
    }
    return audit_places(self);
}
