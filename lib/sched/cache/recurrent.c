#include "lib/sched/cache/recurrent.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

#include "lib/base/mem.h"

enum {
    /* A useful snapshot takes at most so many times the memory of the pages that it adds to a hit. For Qwen3.5 those
     * are 600 to 800 tokens, so losing a fleeting one costs about that much prefill at most. */
    MOST_BLOCKS_PER_SAVED = 4,
    /* With more running sequences than this, moving their states is much of a step's time. A reply then takes a
     * snapshot only at every so many pages, and the slots take turns. */
    CROWD = 32,
    CROWD_PERIOD_PAGES = 4,
};

/* The next turn of a chat may rewrite the last few tokens of this prompt, such as those that open the thinking. So the
 * snapshot lies at least a page before its end. */
static int32_t prompt_point(const sequence *item) {
    return MAX_OF(item->request.prompt_tokens / PLAN_PAGE_TOKENS - 1, 0);
}

static const content_hash *key_at(paged_cache *self, sequence *item, int32_t point) {
    return page_keys_get(&self->keys, item, point - 1);
}

/* It may be only promised. */
static int32_t find_snapshot(paged_cache *self, sequence *item, int32_t point) {
    return point > 0 ? page_pool_find(&self->pool, PAGE_GROUP_STATES, key_at(self, item, point)) : PAGE_NONE;
}

static int32_t branches_at(paged_cache *self, sequence *item, int32_t point) {
    const branch_note *note = branch_log_find(&self->branches, key_at(self, item, point));
    return note ? note->branches : 0;
}

/* Of a snapshot at `point`, if a hit would otherwise end at `base`. */
static page_worth worth_of(const paged_cache *self, int32_t base, int32_t point) {
    int64_t saved = (int64_t)(point - base) * self->page_blocks;
    return saved * MOST_BLOCKS_PER_SAVED >= self->limits.state_blocks ? PAGE_USEFUL : PAGE_FLEETING;
}

/* Makes the snapshot at a point, if there is one, the one used most recently, and worth at least so much. */
static void refresh(paged_cache *self, sequence *item, int32_t point, page_worth least) {
    int32_t page = find_snapshot(self, item, point);
    if (page != PAGE_NONE) {
        page_pool_touch(&self->pool, page, MAX_OF((page_worth)self->pool.pages[page].worth, least));
    }
}

/* Whether `item` has the same tokens as `other` before a point, up to which `other` has its keys. */
static bool agrees(const sequence *item, const sequence *other, int32_t point) {
    return (size_t)point < item->kv.chain.count &&
           memcmp(&item->kv.chain.items[point], &other->kv.chain.items[point], sizeof(content_hash)) == 0;
}

/* Sequences wait for promised pages anyway. But pages that outlast their snapshot are cached, and nobody promises them:
 * without this, all requests that arrive together would compute such a prefix. */
static int32_t find_awaited(paged_cache *self, sequence *item, int32_t hit_point, int32_t pages) {
    if (worth_of(self, hit_point, pages) != PAGE_USEFUL) {
        return 0;
    }
    const sequence *other;
    LIST_FOREACH (other, &self->before_snapshot, kv.state.link) {
        int32_t point = MIN_OF(pages, prompt_point(other));
        if (point > other->kv.published && worth_of(self, hit_point, point) == PAGE_USEFUL &&
            agrees(other, item, point) && (point == prompt_point(other) || branches_at(self, item, point) > 0)) {
            return point;
        }
    }
    return 0;
}

state_match recurrent_match(paged_cache *self, sequence *item, int32_t pages) {
    state_match found = {.snapshot = PAGE_NONE};
    for (int32_t point = pages; point > 0 && found.base == 0; point--) {
        int32_t page = find_snapshot(self, item, point);
        if (page == PAGE_NONE || self->pool.pages[page].state != PAGE_CACHED) {
            continue;
        }
        if (found.point == 0) {
            found.point = point;
            found.snapshot = page;
        }
        found.base = self->pool.pages[page].worth == PAGE_USEFUL ? point : 0;
    }
    /* The hit must last while its sequence waits in the queue, and later turns fall back on the base. A snapshot that
     * was fleeting because nobody knew of a use for it now has one. */
    found.base = worth_of(self, found.base, found.point) == PAGE_USEFUL ? found.point : found.base;
    refresh(self, item, found.base, PAGE_USEFUL);
    refresh(self, item, found.point, PAGE_FLEETING);
    found.awaited = find_awaited(self, item, found.point, pages);
    return found;
}

bool recurrent_owes_snapshot(const sequence *item, const sequence *waiter) {
    int32_t point = waiter->kv.hit.awaited.index + 1;
    return item->planned_rows < point * PLAN_PAGE_TOKENS && agrees(item, waiter, point);
}

static void unlist(sequence *item) {
    if (item->kv.state.listed) {
        LIST_REMOVE(item, kv.state.link);
        item->kv.state.listed = false;
    }
}

void recurrent_start(paged_cache *self, sequence *item, int32_t spare) {
    state_entry *state = &item->kv.state;
    const cache_hit *hit = &item->kv.hit;
    state->source = PAGE_NONE;
    state->base = hit->base;
    state->latest_point = item->kv.published;
    state->reply_point = state->tentative = state->absorbed = 0;
    state->listed = self->caches_prefixes && item->kv.published < prompt_point(item);
    if (state->listed) {
        LIST_INSERT_HEAD(&self->before_snapshot, item, kv.state.link);
    }
    if (hit->rows > 0) {
        /* Holding a snapshot that was idle takes its blocks from those that are available. */
        bool takes_it = self->pool.pages[hit->snapshot].holders == 0 && spare < self->limits.state_blocks;
        page_pool_share(&self->pool, &state->blocks, hit->snapshot);
        if (takes_it) {
            page_pool_withdraw(&self->pool, hit->snapshot);
            state->base = hit->base < item->kv.published ? hit->base : 0;
            return;
        }
        page_pool_stop(&self->pool, hit->snapshot);
        state->source = hit->snapshot;
        state->blocks.count = 0;
    }
    page_pool_take(&self->pool, &state->blocks, PAGE_GROUP_STATES, 1);
}

static bool has_room_for(const paged_cache *self, page_worth worth, state_room room) {
    return (worth == PAGE_USEFUL ? room.blocks : room.unwanted_blocks) >= self->limits.state_blocks;
}

/* A chat's next turn often parts from the last prompt one page past its hit. A snapshot there would cost it a step. */
static bool wants_branch(paged_cache *self, sequence *item, int32_t point) {
    return branches_at(self, item, point) >= (point == item->kv.hit.rows / PLAN_PAGE_TOKENS + 1 ? BRANCH_OFTEN : 1);
}

/* The first point among the rows (position, end] of a prompt at which to take a snapshot, or 0. */
static int32_t next_prompt_point(paged_cache *self, sequence *item, int32_t position, int32_t end, state_room room) {
    int32_t last = self->caches_prefixes ? MIN_OF(end / PLAN_PAGE_TOKENS, prompt_point(item)) : 0;
    for (int32_t point = position / PLAN_PAGE_TOKENS + 1; point <= last; point++) {
        if ((point == prompt_point(item) || wants_branch(self, item, point)) &&
            has_room_for(self, worth_of(self, item->kv.state.base, point), room) &&
            find_snapshot(self, item, point) == PAGE_NONE) {
            return point;
        }
    }
    return 0;
}

/* A chunk of a long prompt may have no such point. Its last page then gets a fleeting snapshot, so that little is lost
 * if the prompt is preempted, or is sent again after a cancellation or with a change in the middle. */
static int32_t passing_point(paged_cache *self, sequence *item, int32_t position, int32_t end, state_room room) {
    int32_t point = end / PLAN_PAGE_TOKENS;
    bool is_due = self->caches_prefixes && point * PLAN_PAGE_TOKENS > position && point < prompt_point(item) &&
                  worth_of(self, item->kv.state.latest_point, point) == PAGE_USEFUL;
    /* The next chunk may be planned while this one is in flight, and must still find room for a better snapshot. */
    room.unwanted_blocks -= self->limits.state_blocks;
    is_due = is_due && has_room_for(self, PAGE_FLEETING, room);
    return is_due && find_snapshot(self, item, point) == PAGE_NONE ? point : 0;
}

/* The point among the rows of a reply. Nobody knows where that will end, but for the last page that max_tokens allows.
 */
static int32_t next_reply_point(const paged_cache *self, const sequence *item, int32_t position, int32_t end,
                                state_room room) {
    int32_t point = end / PLAN_PAGE_TOKENS;
    if (!self->caches_prefixes || point * PLAN_PAGE_TOKENS <= position) {
        return 0;
    }
    bool is_due = room.running <= CROWD || (point + item->slot) % CROWD_PERIOD_PAGES == 0 ||
                  point == item->total_rows / PLAN_PAGE_TOKENS;
    return is_due && has_room_for(self, PAGE_FLEETING, room) ? point : 0;
}

int32_t recurrent_cut_chunk(paged_cache *self, sequence *item, int32_t rows, state_room room) {
    int32_t position = item->planned_rows, end = position + rows;
    int32_t first_end = next_prompt_point(self, item, position, end, room) * PLAN_PAGE_TOKENS;
    return first_end > 0 && next_prompt_point(self, item, first_end, end, room) > 0 ? first_end - position : rows;
}

/* For the rows before `end`. A prompt's snapshot is promised, so that no other sequence takes the same. */
static void borrow_snapshot(paged_cache *self, state_loan *loan, const sequence_step *step, int32_t end,
                            state_room room) {
    sequence *item = step->owner;
    loan->point = next_prompt_point(self, item, step->position, end, room);
    if (loan->point == 0 && step->position >= item->request.prompt_tokens) {
        loan->point = next_reply_point(self, item, step->position, end, room);
    } else if (loan->point == 0) {
        loan->point = passing_point(self, item, step->position, end, room);
        loan->in_passing = true;
    }
    if (loan->point > 0) {
        item->kv.state.latest_point = loan->point;
        loan->snapshot = page_pool_borrow(&self->pool, PAGE_GROUP_STATES);
    }
    if (loan->point > 0 && loan->point <= prompt_point(item)) {
        page_pool_promise(&self->pool, loan->snapshot, key_at(self, item, loan->point));
    }
}

void recurrent_plan(paged_cache *self, const sequence_step *step, step_plan *plan, state_room room) {
    state_entry *state = &step->owner->kv.state;
    plan_sequence *rows = &plan->sequences.items[plan->sequences.count - 1];
    int32_t listed = 1;
    state_loan loan = {.former = state->source, .snapshot = PAGE_NONE};
    state->source = PAGE_NONE;
    /* A page may end among the rows of only some outcomes. recurrent_retire sees whether it did. */
    borrow_snapshot(self, &loan, step, step->end + rows->unsettled, room);
    VEC_PUSH(&state->loans, loan);

    plan_state out = {.from = step->position > 0 ? 0 : PLAN_NO_STATE,
                      .from_tentative = state->tentative,
                      .from_absorbed = state->absorbed,
                      .tentative = step->drafts + step->owner->samples_late,
                      .saves[PLAN_SAVE_OWN] = {rows->rows, 0}};
    state->tentative = out.tentative;
    state->absorbed = step->owner->samples_late;
    VEC_APPEND(&plan->blocks, state->blocks.items, state->blocks.count);
    if (loan.former != PAGE_NONE) {
        page_pool_list(&self->pool, &plan->blocks, loan.former);
        out.from = listed++;
    }
    if (loan.snapshot != PAGE_NONE) {
        page_pool_list(&self->pool, &plan->blocks, loan.snapshot);
        out.saves[PLAN_SAVE_SNAPSHOT].rows = loan.point * PLAN_PAGE_TOKENS - step->position;
        out.saves[PLAN_SAVE_SNAPSHOT].to = listed++;
    }
    rows->block_count += listed * self->limits.state_blocks;
    VEC_PUSH(&plan->states, out);
}

void recurrent_take_back(sequence *item) {
    item->kv.state.absorbed = 0;
}

/* The snapshots of earlier turns keep their worth. After a loop of tool calls, a template may drop the thinking of all
 * of them, and the next prompt then needs the snapshot from before the loop. */
static void publish_in_prompt(paged_cache *self, sequence *item, state_loan loan) {
    state_entry *state = &item->kv.state;
    page_worth worth = loan.in_passing ? PAGE_FLEETING : worth_of(self, state->base, loan.point);
    page_pool_touch(&self->pool, loan.snapshot, worth);
    state->base = worth == PAGE_USEFUL ? loan.point : state->base;
}

/* It is fleeting until the reply ends, since the next one will replace it. */
static void publish_in_reply(paged_cache *self, sequence *item, state_loan loan) {
    int32_t replaced = find_snapshot(self, item, item->kv.state.reply_point);
    if (replaced != PAGE_NONE && self->pool.pages[replaced].worth == PAGE_FLEETING) {
        page_pool_drop(&self->pool, replaced);
    }
    page_pool_touch(&self->pool, loan.snapshot, PAGE_FLEETING);
    item->kv.state.reply_point = loan.point;
}

/* A sequence holds its pages, but its snapshots age while it runs. */
static void refresh_prompt(paged_cache *self, sequence *item) {
    refresh(self, item, item->kv.state.base, PAGE_FLEETING);
    refresh(self, item, prompt_point(item), PAGE_FLEETING);
}

void recurrent_retire(paged_cache *self, const sequence_step *step, bool published) {
    sequence *item = step->owner;
    state_entry *state = &item->kv.state;
    /* If a later step is in flight, the device has added the accepted drafts for that. */
    state->absorbed += item->steps_in_flight == 0 ? step->drafts : 0;
    state_loan loan = state->loans.items[0];
    memmove(state->loans.items, state->loans.items + 1, --state->loans.count * sizeof loan);
    if (loan.former != PAGE_NONE) {
        page_pool_release(&self->pool, loan.former);
    }
    if (loan.snapshot != PAGE_NONE) {
        int32_t rows = loan.point * PLAN_PAGE_TOKENS;
        if (published && rows > step->position && rows <= step->end) {
            page_pool_publish(&self->pool, loan.snapshot, key_at(self, item, loan.point));
            (loan.point <= prompt_point(item) ? publish_in_prompt : publish_in_reply)(self, item, loan);
        }
        page_pool_release(&self->pool, loan.snapshot);
    }
    if (published && self->caches_prefixes && item->kv.published >= prompt_point(item)) {
        unlist(item);
        refresh_prompt(self, item);
    }
}

void recurrent_release(paged_cache *self, sequence *item) {
    state_entry *state = &item->kv.state;
    unlist(item);
    if (state->source != PAGE_NONE) {
        page_pool_release(&self->pool, state->source);
    }
    page_pool_release(&self->pool, state->blocks.items[0]);
    state->blocks.count = 0;
    if (self->caches_prefixes) {
        refresh_prompt(self, item);
        refresh(self, item, state->reply_point, worth_of(self, state->base, state->reply_point));
    }
}

static void add_if_any(int32_vec *pages, int32_t page) {
    if (page != PAGE_NONE) {
        VEC_PUSH(pages, page);
    }
}

status recurrent_audit(const paged_cache *self, const sequence *item, int32_vec *running, int32_vec *stopped) {
    const state_entry *state = &item->kv.state;
    bool right =
        state->blocks.count == (size_t)self->limits.state_blocks && state->loans.count == (size_t)item->steps_in_flight;
    int32_t own = right ? state->blocks.items[0] : PAGE_NONE, block = own;
    for (size_t index = 0; right && index < state->blocks.count; index++) {
        right = state->blocks.items[index] == block;
        block = right ? self->pool.pages[block].next_block : block;
    }
    if (!right || self->pool.pages[own].state != PAGE_PLAIN) {
        return status_fail(STATUS_INVALID, "the recurrent state of generation %" PRIu64 " is wrong", item->request.id);
    }
    VEC_PUSH(item->kv.stopped ? stopped : running, own);
    add_if_any(stopped, state->source);
    VEC_EACH (loan, &state->loans) {
        add_if_any(stopped, loan->former);
        add_if_any(stopped, loan->snapshot);
    }
    return STATUS_OK;
}
