/* Slots and KV blocks: when a sequence gets them, and when it is preempted.
 *
 * A sequence normally starts in its turn, with the blocks that its prompt needs (cache/cache.h). If there is no room
 * and another party holds far more (shares.h), some of that party's sequences are preempted. Their slots and blocks
 * come back only when their steps retire, so the newcomer has a claim until then, which nobody else may take. */
#include "lib/sched/shares.h"
#include "lib/sched/state.h"

/* Each claim searches the running sequences for victims, so this bounds the time to plan a step. */
enum { MAX_CLAIMS_PER_STEP = 32 };
/* A prompt is a giant if it needs over a quarter of the blocks. */
enum { GIANT_DIVISOR = 4 };

static void count_first_start(scheduler *self, sequence *item) {
    item->began = true;
    VEC_PUSH(&self->started, item->request.id);
    item->cached_tokens = MIN_OF(item->planned_rows, item->request.prompt_tokens);
    /* One that comes with generated tokens began, and was counted, before a recovery. */
    if (item->request.tokens.count == (size_t)item->request.prompt_tokens) {
        self->totals.prompt_tokens += item->request.prompt_tokens;
        self->totals.cached_tokens += item->cached_tokens;
    }
}

/* Takes the pages that its match has just found. Its own are promised before its request's next sequence is priced. */
static void start(scheduler *self, sequence *item) {
    item->slot = self->free_slots.items[--self->free_slots.count];
    item->history_sent = item->mask_sent = item->decodes = item->backfills = item->sits_out = false;
    int32_t in_use = cache_in_use(&self->cache);
    /* Its need may have changed since it made a claim. */
    int32_t owed = self->claimed.blocks - item->fair.held.blocks + item->fair.need;
    item->planned_rows = cache_start(&self->cache, item, cache_available(&self->cache) - owed);
    item->drafts.drafter_rows = self->limits.drafter.may_lag ? cache_drafter_rows(&self->cache, item, 0) : 0;
    item->drafts.lags = self->limits.drafter.may_lag && item->drafts.drafter_rows < item->planned_rows;
    adapter_pool_use(&item->adapter, self->planned_steps);
    scheduler_change_state(self, item, SEQUENCE_RUNNING);
    fair_queue_hold(&self->turns, item, (holding){1, cache_in_use(&self->cache) - in_use});
    if (!item->began) {
        count_first_start(self, item);
    }
}

static holding free_now(const scheduler *self) {
    return (holding){(int32_t)self->free_slots.count, cache_available(&self->cache)};
}

/* Once the steps in flight have retired. */
static holding free_soon(const scheduler *self) {
    return (holding){self->limits.max_sequences - self->running, self->limits.kv_blocks - cache_in_use(&self->cache)};
}

static holding need_of(const sequence *item) {
    return (holding){1, item->fair.need};
}

static holding lack(holding wanted, holding there) {
    return (holding){MAX_OF(wanted.slots - there.slots, 0), MAX_OF(wanted.blocks - there.blocks, 0)};
}

static bool covers(holding there, holding wanted) {
    return there.slots >= wanted.slots && there.blocks >= wanted.blocks;
}

static int32_t growth_reserve(const scheduler *self) {
    return self->growing * self->cache.page_blocks;
}

/* A sequence may use up the snapshot of its hit. But those queued behind it often want the same one, and computing that
 * again would hold them up for longer than running one sequence fewer. Other tenants leave an overdue one only its
 * bare need, so that one must not wait for more. */
static int32_t snapshot_reserve(const scheduler *self, const sequence *item) {
    bool keeps = item->kv.hit.has_idle_snapshot && self->running > 0 && self->waiting > 1 &&
                 !shares_is_overdue(&self->turns, item->fair.request->tenant);
    return keeps ? self->limits.state_blocks : 0;
}

/* A sequence starts only if its prompt fits, and then a page is still free for each sequence that may grow. So a
 * prefill is not begun just to be thrown away, and a preempted sequence stays out until another has ended. */
static bool has_room(const scheduler *self, const sequence *item, holding taken) {
    holding reserve = {0, growth_reserve(self) + snapshot_reserve(self, item)};
    holding others = holding_add(holding_add(self->claimed, taken), reserve);
    return covers(free_now(self), holding_add(need_of(item), others));
}

/* Returns whether the tenant stays open. */
static bool close_unless_room(const scheduler *self, const sequence *item, const fair_tenant *neediest, holding taken) {
    fair_tenant *tenant = item->fair.request->tenant;
    taken.slots += tenant->kept_slots;
    tenant->closed = !has_room(self, item, holding_add(taken, shares_reserve(&self->turns, neediest, item)));
    tenant->gave_way = tenant->closed && has_room(self, item, taken);
    return !tenant->closed;
}

bool admission_try(scheduler *self, sequence *item, holding taken) {
    const fair_tenant *tenant, *neediest = shares_neediest(&self->turns);
    if (close_unless_room(self, item, neediest, taken)) {
        start(self, item);
        return true;
    }
    /* Choosing a turn looks at every tenant, so refusing them turn by turn would take quadratic time. */
    TAILQ_FOREACH (tenant, &self->turns.tenants, link) {
        if (tenant != neediest && !tenant->closed && tenant->wanted.slots > 0) {
            close_unless_room(self, fair_queue_head(&self->turns, tenant), neediest, taken);
        }
    }
    return false;
}

static void reserve(scheduler *self, sequence *item, int32_t end) {
    fair_queue_hold(&self->turns, item, (holding){0, cache_reserve(&self->cache, item, end)});
}

int32_t admission_cover_chunk(scheduler *self, sequence *item, int32_t rows, int32_t missing_blocks) {
    int32_t end = item->planned_rows + rows;
    if (end > item->kv.covered_rows) {
        int32_t kept = shares_reserve(&self->turns, shares_neediest(&self->turns), item).blocks;
        int64_t spare =
            (int64_t)free_now(self).blocks - self->claimed.blocks - missing_blocks - growth_reserve(self) - kept;
        int64_t spare_rows = MAX_OF(spare, 0) / self->cache.page_blocks * PLAN_PAGE_TOKENS;
        end = (int32_t)MIN_OF(end, item->kv.covered_rows + spare_rows);
        reserve(self, item, end);
    }
    return end - item->planned_rows;
}

/* Drafts take no page for which a running sequence might have to preempt. */
void admission_cover_drafts(scheduler *self, sequence *item, int32_t end) {
    if (end <= item->kv.covered_rows) {
        return;
    }
    int32_t pages = DIVIDE_UP(end - item->kv.covered_rows, PLAN_PAGE_TOKENS);
    int32_t spare_pages = (free_now(self).blocks - self->claimed.blocks) / self->cache.page_blocks;
    if (spare_pages - pages >= self->running - 1) {
        reserve(self, item, end);
    }
}

/* What is borrowed comes back with the step, so it may come from the pages that are kept free for growth. On a busy
 * server those are all that is ever free. */
state_room admission_state_room(const scheduler *self, int32_t missing_blocks) {
    holding free = free_now(self);
    int32_t blocks = free.blocks - self->claimed.blocks - missing_blocks;
    /* Newcomers each need a state. */
    int64_t wanted = (int64_t)MIN_OF(self->waiting, free.slots) * self->limits.state_blocks;
    return (state_room){.blocks = blocks,
                        .unwanted_blocks = (int32_t)MAX_OF(blocks - growth_reserve(self) - wanted, 0),
                        .running = self->running};
}

static void preempt(scheduler *self, sequence *item) {
    self->totals.preemptions++;
    scheduler_change_state(self, item, SEQUENCE_WAITING);
}

/* A claim lapses if the pages that it meant to share have gone, or have been promised anew. */
static void settle_claims(scheduler *self) {
    for (sequence *item = TAILQ_FIRST(&self->queues[SEQUENCE_CLAIMING]), *next; item; item = next) {
        next = TAILQ_NEXT(item, link);
        bool waits = fair_queue_price(&self->turns, item).wait;
        if (!waits && covers(free_now(self), need_of(item))) {
            start(self, item);
        } else if (waits || !covers(free_soon(self), need_of(item)) || self->planned_steps == self->retired_steps) {
            scheduler_change_state(self, item, SEQUENCE_WAITING);
        }
    }
}

/* Only the neediest tenant may take from other tenants, or use what is free without regard to growth. Any other may
 * only swap: one of its own requests gives up all that the newcomer needs. */
static shares_donor find_donor(scheduler *self, const sequence *item, const fair_tenant *neediest, holding *goal) {
    const fair_queue *turns = &self->turns;
    if (has_room(self, item, shares_reserve(turns, neediest, item))) {
        return (shares_donor){0};
    }
    bool first = item->fair.request->tenant == neediest;
    *goal = holding_add(first ? self->claimed : free_soon(self), need_of(item));
    holding missing = lack(*goal, free_soon(self));
    shares_donor donor = {0};
    if (first && item == fair_queue_head(turns, neediest)) {
        donor = shares_richer_tenant(turns, item, missing);
    }
    return donor.tenant ? donor : shares_richer_request(turns, item, missing);
}

static bool claim(scheduler *self, sequence *item, const fair_tenant *neediest) {
    holding goal = {0};
    /* Its price may be old, but a fresh one takes a walk through the cache, which is worth it only with a donor. */
    if (!find_donor(self, item, neediest, &goal).tenant || fair_queue_price(&self->turns, item).wait) {
        return false;
    }
    shares_donor donor = find_donor(self, item, neediest, &goal);
    while (donor.tenant && !covers(free_soon(self), goal)) {
        sequence *victim = shares_victim(&self->turns, donor);
        if (!victim) {
            return false;
        }
        preempt(self, victim);
    }
    if (donor.tenant) {
        scheduler_change_state(self, item, SEQUENCE_CLAIMING);
    }
    return donor.tenant != NULL;
}

/* The sequence whose turn it is may find no donor where a shorter one would. */
static bool claim_for(scheduler *self, const fair_tenant *tenant, const fair_tenant *neediest) {
    sequence *head = fair_queue_head(&self->turns, tenant);
    if (!head || claim(self, head, neediest)) {
        return head != NULL;
    }
    sequence *shortest = fair_tenant_first(tenant, BY_SIZE);
    return shortest != head && claim(self, shortest, neediest);
}

static bool make_claim(scheduler *self) {
    const fair_tenant *tenant, *neediest = shares_neediest(&self->turns);
    if (!neediest || claim_for(self, neediest, neediest)) {
        return neediest != NULL;
    }
    /* Swaps could keep up a load that must drain for an overdue tenant. */
    if (shares_is_overdue(&self->turns, neediest)) {
        return false;
    }
    TAILQ_FOREACH (tenant, &self->turns.tenants, link) {
        if (tenant != neediest && claim_for(self, tenant, neediest)) {
            return true;
        }
    }
    return false;
}

/* What would be free without the sequences that backfill. A shared page counts once for each of its holders. */
static holding free_without_backfill(const scheduler *self) {
    holding left = {self->limits.max_sequences, self->limits.kv_blocks};
    const sequence *item;
    TAILQ_FOREACH (item, &self->queues[SEQUENCE_RUNNING], link) {
        left = item->backfills ? left : holding_add(left, (holding){-1, -item->kv.blocks});
    }
    return left;
}

static void claim_from_backfill(scheduler *self, sequence *giant) {
    bool waits = fair_queue_price(&self->turns, giant).wait;
    holding goal = holding_add(self->claimed, need_of(giant));
    if (waits || covers(free_soon(self), goal) || !covers(free_without_backfill(self), goal)) {
        return;
    }
    sequence *item = TAILQ_LAST(&self->queues[SEQUENCE_RUNNING], sequence_list);
    for (sequence *before; item && !covers(free_soon(self), goal); item = before) {
        before = TAILQ_PREV(item, sequence_list, link);
        if (item->backfills) {
            preempt(self, item);
        }
    }
    scheduler_change_state(self, giant, SEQUENCE_CLAIMING);
}

/* Blocks pile up unused while a giant prompt waits for running sequences to end, which can take minutes. Meanwhile each
 * tenant may start a small prompt a step, and take up to half of what is free. These never delay the giant: they are
 * preempted once they are all that is in its way. */
static void backfill(scheduler *self) {
    const fair_tenant *tenant, *neediest = shares_neediest(&self->turns);
    sequence *giant = neediest ? fair_queue_head(&self->turns, neediest) : NULL;
    if (!giant || giant->fair.need <= MAX_OF(self->limits.kv_blocks / GIANT_DIVISOR, free_soon(self).blocks)) {
        return;
    }
    if (covers(free_without_backfill(self), holding_add(self->claimed, need_of(giant)))) {
        claim_from_backfill(self, giant);
        return;
    }
    TAILQ_FOREACH (tenant, &self->turns.tenants, link) {
        /* An overdue tenant that started something would no longer be overdue. */
        bool keeps_its_place = tenant == neediest && shares_is_overdue(&self->turns, tenant);
        sequence *item = keeps_its_place ? NULL : fair_tenant_first(tenant, BY_SIZE);
        if (item && has_room(self, item, tenant->held) && !fair_queue_price(&self->turns, item).wait &&
            item->fair.need <= self->limits.kv_blocks / FAIR_BANDS && has_room(self, item, tenant->held)) {
            start(self, item);
            item->backfills = true;
        }
    }
}

/* If the blocks that it lacks are neither free nor on their way back, others are preempted. If it is the first victim
 * itself, it goes as far as its pages reach and then sits out, and loses them only when another needs them. The oldest
 * sequence is never a victim, and what is due to it fits the pool, so it always gets on. `spoken_for` counts the blocks
 * that others wait for. Returns the blocks that it still lacks. */
static int32_t grow(scheduler *self, sequence *item, int32_t *spoken_for) {
    int32_t wanted = cache_lack(&self->cache, item);
    while (free_soon(self).blocks < *spoken_for + wanted) {
        sequence *victim = shares_victim(&self->turns, (shares_donor){0});
        if (!victim || victim == item) {
            return wanted;
        }
        preempt(self, victim);
    }
    if (free_now(self).blocks < *spoken_for + wanted) {
        *spoken_for += wanted;
        return wanted;
    }
    cache_reserve_due(&self->cache, item);
    fair_queue_hold(&self->turns, item, (holding){0, wanted});
    return 0;
}

static int32_t grow_all(scheduler *self) {
    self->scratch.count = 0;
    sequence *item;
    TAILQ_FOREACH (item, &self->queues[SEQUENCE_RUNNING], link) {
        if (sequence_lacks_page(item) && cache_lack(&self->cache, item) > 0) {
            VEC_PUSH(&self->scratch, item);
        }
    }
    int32_t missing = 0, spoken_for = self->claimed.blocks;
    VEC_EACH (each, &self->scratch) {
        if ((*each)->state == SEQUENCE_RUNNING) {
            missing += grow(self, *each, &spoken_for);
        }
    }
    return missing;
}

/* They compute all their rows again, as after a preemption. */
static void restart_past_short_rope(scheduler *self) {
    for (sequence *item = TAILQ_FIRST(&self->queues[SEQUENCE_RUNNING]), *next; item; item = next) {
        next = TAILQ_NEXT(item, link);
        if (sequence_outgrows_rope(item)) {
            scheduler_change_state(self, item, SEQUENCE_WAITING);
        }
    }
}

int32_t admission_make_room(scheduler *self) {
    if (self->limits.short_context > 0) {
        restart_past_short_rope(self);
    }
    settle_claims(self);
    int32_t claims = 0;
    while (claims < MAX_CLAIMS_PER_STEP && make_claim(self)) {
        claims++;
    }
    backfill(self);
    settle_claims(self);
    return grow_all(self);
}
