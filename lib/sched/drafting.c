/* Speculation: which sequences of a step check drafts, and what the drafter does for each. See state.h for the other
 * parts.
 *
 * The drafter proposes in one step what the next one checks. That step is planned while the first is in flight, and
 * names the drafts by codes:
 *
 *     leader   plan N+1          | retire N, plan N+2 | retire N+1, plan N+3
 *     device   N: check, propose | N+1: check, propose | N+2: check, propose
 *
 * N-grams are guessed on the host, as if the step in flight gave just what the predictor expects.
 *
 * Under `auto` each sequence takes one or the other in each step. One that *copies*, with a long match, takes n-grams,
 * and the drafter proposes nothing for it. A shorter match serves only if the drafter has proposed nothing. Each source
 * has a controller of its own, so that the hits of one do not keep the other going.
 *
 * A source gives all sequences the same length as far as they can use it, so that few CUDA graphs serve. Drafts take
 * only what is left once each running sequence has a row and an output, and they never preempt. */
#include <string.h>

#include "lib/sched/pacing.h"
#include "lib/sched/state.h"

enum {
    /* Each sequence's predictor costs the host time in every step, and in a larger batch a few drafts gain little. */
    NGRAM_MOST_SEQUENCES = 64,
    /* A match of so many tokens is likelier to go on than a good drafter is to be right, and costs no passes. */
    COPYING_MATCH = 12,
    /* If the sequences with drafts have more rows together, a GPU attends to them as to prompts. The step then has no
     * CUDA graph, and a rejected row's KV, if it is not finite, spoils the rows before it in its tile. */
    MOST_ROWS_WITH_DRAFTS = 256,
};

static bool has_drafter(const scheduler *self) {
    return self->limits.drafter.max_drafts > 0;
}

static bool guesses_ngrams(const scheduler *self) {
    bool is_wanted = has_drafter(self) ? self->speculation == SPECULATION_AUTO : self->speculation != SPECULATION_OFF;
    return is_wanted && self->running <= NGRAM_MOST_SEQUENCES * self->stages;
}

/* How many drafts the drafter has made, or is making, for its next step. */
static int32_t proposed(const sequence *item) {
    return !item->decodes ? 0 : item->samples_in_flight > 0 ? item->drafts.proposing : item->drafts.count;
}

/* As of the last ngram_reach. */
static bool copies(const scheduler *self, const sequence *item) {
    return item->decodes && guesses_ngrams(self) && predictor_reach(&item->drafts.guesses) >= COPYING_MATCH;
}

/* How many tokens its predictor would draft after its next row; 0 if the drafter's are likely to be better. */
static int32_t ngram_reach(const scheduler *self, sequence *item) {
    if (!guesses_ngrams(self)) {
        return 0;
    }
    predictor_follow(&item->drafts.guesses, &item->request.tokens, item->total_rows);
    bool is_best = item->decodes && (proposed(item) == 0 || copies(self, item));
    int32_t reach = is_best ? predictor_reach(&item->drafts.guesses) : 0;
    return reach > 0 ? MIN_OF(reach, sequence_draft_room(item, &self->limits)) : 0;
}

/* Makes its next drafts n-grams, or with a `count` of 0, the drafter's. If the predictor is right, the step in flight
 * accepts those of its drafts that agree with the guess, and samples one token more. The n-grams come after these. */
static void guess_ngrams(sequence *item, int32_t count) {
    sequence_drafts *drafts = &item->drafts;
    if (count > 0) {
        int32_t guesses[2 * PLAN_MAX_DRAFT_TOKENS + 1], passed = 0;
        predictor_guess(&drafts->guesses, &item->request.tokens, guesses, drafts->unsettled + 1 + count);
        while (passed < drafts->unsettled && guesses[passed] == sequence_draft_tokens(item)[passed]) {
            passed++;
        }
        memcpy(drafts->ngrams, guesses + passed + item->samples_in_flight, count * sizeof *guesses);
    }
    drafts->takes_ngrams = count > 0;
}

int32_t scheduler_drafts(scheduler *self, uint64_t id, const int32_t **tokens) {
    sequence *item = map_get(&self->open, MAP_KEY(id));
    int32_t count = item->samples_late ? item->drafts.unsettled : 0;
    if (!item->samples_late && item->state == SEQUENCE_RUNNING && item->decodes) {
        int32_t reach = ngram_reach(self, item), most = PLAN_DRAFT_MASKS / DIVIDE_UP(self->running, self->stages);
        count = MIN_OF(reach > 0 ? reach : proposed(item), most);
        guess_ngrams(item, reach > 0 ? count : 0);
    }
    *tokens = sequence_draft_tokens(item);
    return count;
}

/* The drafts of one that has its mask were fixed when that was given. */
static int32_t within_masks(const sequence *item, int32_t count, bool are_ngrams) {
    if (!item->mask.words) {
        return count;
    }
    return item->drafts.takes_ngrams == are_ngrams ? MIN_OF(count, item->drafts.mask_count) : 0;
}

static int32_t lag_of(const sequence *item) {
    return item->drafts.lags ? item->planned_rows - item->drafts.drafter_rows : 0;
}

/* How many drafts each of so many sequences can have. Prompts keep half of the rows, and an output each. */
static int32_t room_for_each(const scheduler *self, int32_t sequences, int32_t offering, bool prefills) {
    int32_t newcomers = MIN_OF(self->waiting, (int32_t)self->free_slots.count);
    int32_t rows = prefills || newcomers > 0 ? self->limits.max_rows / 2 : self->limits.max_rows;
    int32_t spare = MIN_OF(rows, self->limits.max_outputs - newcomers) - sequences;
    spare = MIN_OF(spare, MOST_ROWS_WITH_DRAFTS - offering);
    return offering > 0 && spare > 0 ? MIN_OF(spare / offering, PLAN_MAX_DRAFT_TOKENS) : 0;
}

/* Counts so many more sequences with `length` drafts. */
static void offer(draft_batch *batch, int32_t sequences, int32_t length) {
    for (int32_t index = 0; index < length; index++) {
        batch->offered[index] += sequences;
    }
}

/* The step's sequences, with what each source could draft for them. */
typedef struct {
    draft_batch ngrams, drafter;
} draft_survey;

/* Looks at every sequence that is to run, so only a step that may have drafts calls it. */
static draft_survey survey(scheduler *self, draft_deal *deal) {
    draft_batch ngrams = {.step = self->planned_steps};
    int32_t checking = 0, copying = 0;
    bool prefills = false;
    sequence *item;
    TAILQ_FOREACH (item, &self->queues[SEQUENCE_RUNNING], link) {
        if (item->sits_out || item->request.max_tokens == 0) {
            continue;
        }
        ngrams.sequences++;
        ngrams.positions += item->planned_rows;
        prefills |= !item->decodes;
        item->drafts.offered = within_masks(item, ngram_reach(self, item), true);
        offer(&ngrams, 1, item->drafts.offered);
        checking += item->drafts.offered > 0 || proposed(item) > 0;
        if (copies(self, item)) {
            copying++;
        } else if (!deal->probed || lag_of(item) < lag_of(deal->probed)) {
            deal->probed = item;
        }
    }
    deal->most = ngrams.most = room_for_each(self, ngrams.sequences, checking, prefills);
    /* On an idle server, the drafter's length is for the prompts that this step starts. */
    deal->sequences = ngrams.sequences > 0 ? ngrams.sequences : MIN_OF(self->waiting, self->limits.max_sequences);
    draft_batch drafter = {
        .step = self->planned_steps,
        .sequences = deal->sequences,
        .positions = ngrams.positions,
        .most = room_for_each(self, deal->sequences, deal->sequences, prefills),
        .least_lag = deal->probed ? lag_of(deal->probed) : 0,
    };
    if ((self->limits.drafter.may_lag || self->limits.drafter.recurs) && drafter.most > 0) {
        /* A small model's first pass has the same bound, and takes the new sample besides a sequence's rows. */
        drafter.most = MIN_OF(drafter.most, MOST_ROWS_WITH_DRAFTS / deal->sequences - 2);
    }
    offer(&drafter, deal->sequences - copying, self->limits.drafter.max_drafts);
    return (draft_survey){ngrams, drafter};
}

/* `usual` is the length in the modes that always draft. */
static draft_choice choose(const scheduler *self, draft_controller *controller, draft_batch *batch, int32_t usual) {
    while (batch->most > 0 && batch->offered[batch->most - 1] == 0) {
        batch->most--;
    }
    if (self->speculation == SPECULATION_AUTO && batch->most > 0) {
        return draft_controller_choose(controller, batch);
    }
    return (draft_choice){MIN_OF(batch->most, usual), false};
}

draft_deal drafting_begin(scheduler *self) {
    draft_deal deal = {
        .rows_left = self->limits.max_rows, .outputs_left = self->limits.max_outputs, .masks_left = PLAN_DRAFT_MASKS};
    if (!has_drafter(self) && !guesses_ngrams(self)) {
        return deal;
    }
    draft_survey found = survey(self, &deal);
    draft_choice choice = choose(self, &self->drafter_control, &found.drafter, self->limits.drafter.usual_drafts);
    deal.probed = choice.probes && self->limits.drafter.may_lag ? deal.probed : NULL;
    deal.length = choice.length;
    deal.ngram_length = choose(self, &self->ngram_control, &found.ngrams, PLAN_MAX_DRAFT_TOKENS).length;
    deal.is_active = has_drafter(self) || deal.ngram_length > 0;
    return deal;
}

/* Decides which drafts a decoding sequence's next step checks, and returns how many. */
static int32_t take_drafts(const scheduler *self, const draft_deal *deal, sequence *item) {
    int32_t most = item->masked ? MIN_OF(deal->most, deal->masks_left) : deal->most;
    /* One that copies goes without the drafter, so it gets at least the rows that were worth giving to that. */
    int32_t length = MAX_OF(deal->ngram_length, copies(self, item) ? self->drafter_control.length : 0);
    int32_t ngrams = MIN_OF(MIN_OF(item->drafts.offered, length), most);
    if (!item->mask.words) {
        guess_ngrams(item, ngrams);
    }
    if (ngrams > 0) {
        return ngrams;
    }
    int32_t count = MIN_OF(within_masks(item, proposed(item), false), most);
    return count > 0 ? MIN_OF(count, sequence_draft_room(item, &self->limits)) : 0;
}

/* Whether a drafter that may lag should have the sequence's rows. */
static bool is_worth_following(const scheduler *self, const draft_deal *deal, const sequence *item) {
    int32_t tokens_left = item->total_rows - sequence_ready_rows(item);
    if (deal->length == 0 || tokens_left < 2 || (deal->probed && deal->probed != item)) {
        return false;
    }
    int32_t lag = lag_of(item) + sequence_due_rows(item) - 1;
    return self->speculation != SPECULATION_AUTO || lag <= 0 ||
           draft_controller_repays(&self->drafter_control, deal->sequences, lag, tokens_left);
}

/* Of a sequence whose rows end with a sample. The step after must have room for a draft. */
static int32_t drafts_to_propose(const scheduler *self, const draft_deal *deal, const sequence *item, int32_t drafts) {
    int32_t end = sequence_ready_rows(item), ahead = plan_rows_ahead(&self->limits, deal->length);
    bool is_of_use = item->total_rows - end >= 2 && !copies(self, item);
    bool fits = end + item->drafts.unsettled + drafts + ahead <= self->limits.max_context &&
                deal->length <= deal->outputs_left && self->limits.drafter.block_rows <= deal->rows_left;
    return is_of_use && fits ? deal->length : 0;
}

/* Cuts the quota to the pages that can be had. After drafts, the next step's first row needs one in every outcome. */
static void cover(scheduler *self, sequence *item, sequence_quota *quota) {
    int32_t end = sequence_ready_rows(item) + item->drafts.unsettled;
    int32_t ahead = plan_rows_ahead(&self->limits, quota->proposes), beyond = MAX_OF(ahead, quota->drafts > 0);
    admission_cover_drafts(self, item, end + quota->drafts + beyond);
    int32_t spare = item->kv.covered_rows - end;
    if (quota->drafts + beyond > spare) {
        quota->drafts = MIN_OF(quota->drafts, MAX_OF(spare - 1, 0));
        quota->proposes = ahead > 0 ? 0 : quota->proposes;
    }
}

sequence_quota drafting_quota(scheduler *self, draft_deal *deal, sequence *item, int32_t rows) {
    const plan_drafter *drafter = &self->limits.drafter;
    sequence_quota quota = {.rows = rows, .drafts = item->decodes ? take_drafts(self, deal, item) : 0};
    bool follows = has_drafter(self) && !item->request.embeds;
    /* A small model's first pass also takes the new sample, if it proposes. */
    int32_t first_pass = drafter->may_lag ? rows + quota.drafts : 0;
    if (drafter->may_lag) {
        follows = follows && lag_of(item) == 0 && first_pass <= deal->rows_left && is_worth_following(self, deal, item);
    }
    if (follows && rows == sequence_due_rows(item) && first_pass < deal->rows_left) {
        quota.proposes = drafts_to_propose(self, deal, item, quota.drafts);
    }
    if (quota.drafts + quota.proposes > 0) {
        cover(self, item, &quota);
    }
    quota.follows = follows && (drafter->keeps_kv || quota.proposes > 0);
    if (quota.proposes > 0) {
        deal->rows_left -= drafter->may_lag ? 1 : drafter->block_rows;
        deal->outputs_left -= quota.proposes;
    }
    deal->rows_left -= follows ? first_pass : 0;
    if (item->masked) {
        quota.first_mask = self->limits.max_sequences + PLAN_DRAFT_MASKS - deal->masks_left;
        deal->masks_left -= quota.drafts;
    }
    return quota;
}

/* Gives the drafter some of the rows that it lacks before the step's own. If that is all of them it follows again, but
 * proposes only in the next step, since this one's pages are listed already. */
static void catch_up(scheduler *self, draft_deal *deal, sequence_step *step, plan_sequence *rows, step_plan *plan) {
    sequence *item = step->owner;
    sequence_drafts *drafts = &item->drafts;
    drafts->drafter_rows = cache_drafter_rows(&self->cache, item, drafts->drafter_rows);
    int32_t count = MIN_OF(rows->position - drafts->drafter_rows, deal->rows_left);
    if (count > 0) {
        rows->drafter.catch_up_position = drafts->drafter_rows;
        rows->drafter.catch_up_rows = count;
        VEC_APPEND(&plan->catch_up_tokens, item->request.tokens.items + drafts->drafter_rows, count);
        step->drafter_rows = drafts->drafter_rows += count;
        deal->rows_left -= count;
    }
    if (drafts->drafter_rows == rows->position && rows->unsettled == 0 && rows->rows <= deal->rows_left) {
        sequence_follow(step, rows);
        deal->rows_left -= rows->rows;
    }
}

void drafting_catch_up(scheduler *self, draft_deal *deal, step_record *record, step_plan *plan) {
    /* Streams wait for these rows as they do for a prompt's. */
    deal->rows_left = (int32_t)MIN_OF(deal->rows_left, pacing_usual_budget(&self->limits));
    for (size_t index = 0; index < record->sequences.count && deal->rows_left > 0; index++) {
        sequence_step *step = &record->sequences.items[index];
        if (step->owner->drafts.lags && is_worth_following(self, deal, step->owner)) {
            catch_up(self, deal, step, &plan->sequences.items[index], plan);
        }
    }
}

void drafting_count(scheduler *self, const sequence_step *step, const sequence_step *kept) {
    /* Drafts past max_tokens, which only an unsettled sequence can have, could not have been kept. */
    int32_t drafted = MIN_OF(step->drafts, step->owner->total_rows - kept->position - 1);
    if (step->owner->ended || step->undone || drafted <= 0) {
        return;
    }
    self->totals.drafted_tokens += drafted;
    self->totals.accepted_tokens += kept->drafts;
    for (int32_t index = 0; index < drafted; index++) {
        self->totals.drafted_at[index]++;
        self->totals.accepted_at[index] += index < kept->drafts;
    }
    draft_controller_observe(step->has_ngrams ? &self->ngram_control : &self->drafter_control, drafted, kept->drafts);
}
