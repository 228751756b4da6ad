#include "daemon/rank/grammar/masks.h"

#include <inttypes.h>
#include <pthread.h>
#include <string.h>

#include "daemon/rank/grammar/cursor.h"
#include "daemon/rank/model_files.h"
#include "lib/base/log.h"
#include "lib/base/map.h"

enum {
    /* On the loop's thread, while the next step runs: about 0.3 ms for a generation, and three times that for all. */
    EFFORT_EACH = 72000,
    EFFORT_IN_ALL = 3 * EFFORT_EACH,
    /* Drafts have their own, so that they never delay a mask that a token needs. */
    DRAFT_EFFORT_IN_ALL = 2 * EFFORT_EACH,
    MAX_COMPILING = 2, /* half of the pool */
    MAX_IDLE_GRAMMARS = 256,
    GRAMMAR_CACHE_BYTES = 16 << 20,
    /* Past this, idle grammars go, new ones wait, and those in use forget what they have learnt. */
    MAX_BYTES = 256 << 20,
    /* But a key that holds less than this does not wait for those that filled it. */
    BYTES_FOR_EVERY_KEY = 8 << 20,
    WORTH_FORGETTING_BYTES = 1 << 20,
    LEXICON_BYTES_PER_TOKEN = 64, /* about */
};

typedef struct grammar grammar;

/* The vocabulary of the adapters with one set of added tokens. It lasts as long as a grammar has it. */
typedef struct {
    strbuf changes;
    int32_t grammars;
    bool is_counted;         /* in the bytes of all grammars, from when the first has compiled */
    pthread_mutex_t reading; /* the first of them to compile reads it, and the others wait */
    lexicon tokens;
} adapter_lexicon;

typedef struct {
    uint64_t id;
    grammar *rules; /* NULL if it has only a filter */
    int32_t cached_tokens;
    bool is_due, dropped;
    grammar_cursor cursor; /* the pool's while it is in a job */
} masked_generation;

typedef VEC(masked_generation *) masked_generation_vec;

struct grammar {
    grammar_masks *owner;
    strbuf key;                /* a cache salt, the address of `adapted`, then the source */
    adapter_lexicon *adapted;  /* NULL for the base's tokens */
    uint64_t tenant, turn;     /* the lowest turn is compiled first */
    TAILQ_ENTRY(grammar) link; /* among the idle */
    int32_t users;
    size_t bytes, bytes_after_forgetting;
    masked_generation_vec due; /* that want a mask, or to be freed */
    bool is_pending, is_idle, is_busy, compiles;
    /* The pool's while it is busy. */
    uv_work_t work;
    masked_generation_vec job;
    bool forgets;
    matcher *compiled;
    status error;
};

struct grammar_masks {
    uv_loop_t *loop;
    grammar_masks_options options;
    map by_id, by_key, lexicons;
    VEC(grammar *) pending; /* each that has anything due */
    masked_generation_vec due_without_grammar;
    TAILQ_HEAD(, grammar) idle;
    int32_t idle_count, jobs, compiling;
    uint64_t turn; /* of the last grammar that began to compile */
    size_t bytes;
    int64_t draft_effort; /* what is left of it until the next grammar_masks_run */
    bool closed, is_reading, has_tokens;
    /* The pool's while it is reading. */
    uv_work_t reading;
    lexicon tokens;
    status read_error;
};

grammar_masks *grammar_masks_create(uv_loop_t *loop, const grammar_masks_options *options) {
    grammar_masks *self = mem_alloc(1, sizeof *self);
    *self = (grammar_masks){.loop = loop, .options = *options};
    TAILQ_INIT(&self->idle);
    return self;
}

static void release(masked_generation *item) {
    if (item->rules) {
        item->rules->users--;
    }
    grammar_cursor_free(&item->cursor, item->rules ? item->rules->compiled : NULL);
    free(item);
}

static size_t lexicon_bytes(const grammar_masks *self, const adapter_lexicon *adapted) {
    return adapted->changes.len + (size_t)self->options.vocab_size * LEXICON_BYTES_PER_TOKEN;
}

/* A new one has no grammar yet. */
static adapter_lexicon *find_lexicon(grammar_masks *self, str changes) {
    adapter_lexicon *found = changes.len ? map_get(&self->lexicons, changes) : NULL;
    if (changes.len && !found) {
        found = mem_alloc(1, sizeof *found);
        *found = (adapter_lexicon){.reading = PTHREAD_MUTEX_INITIALIZER};
        strbuf_add(&found->changes, changes);
        map_put(&self->lexicons, changes, found);
    }
    return found;
}

static void release_lexicon(grammar_masks *self, adapter_lexicon *adapted) {
    if (adapted && --adapted->grammars == 0) {
        self->bytes -= adapted->is_counted ? lexicon_bytes(self, adapted) : 0;
        map_remove(&self->lexicons, strbuf_view(&adapted->changes));
        lexicon_free(&adapted->tokens);
        strbuf_free(&adapted->changes);
        free(adapted);
    }
}

static void destroy_grammar(grammar *rules) {
    VEC_EACH (item, &rules->due) {
        release(*item);
    }
    matcher_destroy(rules->compiled);
    release_lexicon(rules->owner, rules->adapted);
    status_free(rules->error);
    VEC_FREE(&rules->due);
    VEC_FREE(&rules->job);
    strbuf_free(&rules->key);
    free(rules);
}

static void destroy_if_unused(grammar_masks *self) {
    if (self->jobs > 0) {
        return;
    }
    size_t cursor = 0;
    for (masked_generation *item; (item = map_next(&self->by_id, &cursor));) {
        if (!item->is_due) {
            release(item);
        }
    }
    VEC_EACH (item, &self->due_without_grammar) {
        release(*item);
    }
    cursor = 0;
    for (grammar *rules; (rules = map_next(&self->by_key, &cursor));) {
        destroy_grammar(rules);
    }
    map_free(&self->by_id);
    map_free(&self->by_key);
    map_free(&self->lexicons);
    VEC_FREE(&self->pending);
    VEC_FREE(&self->due_without_grammar);
    lexicon_free(&self->tokens);
    status_free(self->read_error);
    free(self);
}

void grammar_masks_close(grammar_masks *self) {
    self->closed = true;
    destroy_if_unused(self);
}

static void mark_pending(grammar_masks *self, grammar *rules) {
    if (!rules->is_pending) {
        rules->is_pending = true;
        VEC_PUSH(&self->pending, rules);
    }
}

static void make_due(grammar_masks *self, masked_generation *item) {
    if (item->is_due) {
        return;
    }
    item->is_due = true;
    if (item->rules) {
        VEC_PUSH(&item->rules->due, item);
        mark_pending(self, item->rules);
    } else {
        VEC_PUSH(&self->due_without_grammar, item);
    }
}

static void end_idleness(grammar_masks *self, grammar *rules) {
    TAILQ_REMOVE(&self->idle, rules, link);
    self->idle_count--;
    rules->is_idle = false;
}

static bool awaits_compiling(const grammar *rules) {
    return !rules->is_busy && !rules->compiled;
}

/* Keys take turns, so a new grammar waits for all of its own key's, but for at most one of each other's. */
static uint64_t next_turn(const grammar_masks *self, uint64_t tenant) {
    uint64_t last = self->turn;
    VEC_EACH (entry, &self->pending) {
        if ((*entry)->tenant == tenant && awaits_compiling(*entry)) {
            last = MAX_OF(last, (*entry)->turn);
        }
    }
    return last + 1;
}

static grammar *use_grammar(grammar_masks *self, const generation *request) {
    adapter_lexicon *adapted =
        find_lexicon(self, (str){request->lexicon_changes.items, request->lexicon_changes.count});
    uintptr_t address = (uintptr_t)adapted;
    strbuf key = {0};
    strbuf_add(&key, MAP_KEY(request->cache_salt));
    strbuf_add(&key, MAP_KEY(address));
    strbuf_add(&key, (str){request->grammar.items, request->grammar.count});
    grammar *rules = map_get(&self->by_key, strbuf_view(&key));
    if (rules) {
        strbuf_free(&key);
    } else {
        rules = mem_alloc(1, sizeof *rules);
        *rules = (grammar){self, key, adapted, request->tenant, .turn = next_turn(self, request->tenant)};
        if (adapted) {
            adapted->grammars++;
        }
        map_put(&self->by_key, strbuf_view(&key), rules);
    }
    if (rules->is_idle) {
        end_idleness(self, rules);
    }
    rules->users++;
    return rules;
}

bool grammar_masks_add(grammar_masks *self, const generation *request) {
    if (!generation_is_masked(request) || map_get(&self->by_id, MAP_KEY(request->id)) || request->prompt_tokens < 1 ||
        (size_t)request->prompt_tokens > request->tokens.count) {
        return false; /* the scheduler refuses the last three */
    }
    masked_generation *item = mem_alloc(1, sizeof *item);
    *item = (masked_generation){.id = request->id, .rules = request->grammar.count ? use_grammar(self, request) : NULL};
    grammar_cursor_init(&item->cursor, request, self->options.vocab_size);
    map_put(&self->by_id, MAP_KEY(item->id), item);
    make_due(self, item);
    return true;
}

void grammar_masks_drop(grammar_masks *self, uint64_t id) {
    masked_generation *item = map_remove(&self->by_id, MAP_KEY(id));
    if (item) {
        item->dropped = true;
        make_due(self, item);
    }
}

void grammar_masks_note_event(grammar_masks *self, const generation_event *event) {
    masked_generation *item = map_get(&self->by_id, MAP_KEY(event->id));
    if (item && event->finish) {
        grammar_masks_drop(self, event->id);
    } else if (item && event->kind == EVENT_TOKEN) {
        item->cached_tokens = event->cached_tokens;
        VEC_PUSH(&item->cursor.tokens, event->token);
        make_due(self, item);
    }
}

static void end(grammar_masks *self, masked_generation *item, finish_reason finish) {
    VEC_PUSH(
        self->options.events,
        (generation_event){.id = item->id, .kind = EVENT_END, .finish = finish, .cached_tokens = item->cached_tokens});
    scheduler_cancel(self->options.schedule, item->id);
    map_remove(&self->by_id, MAP_KEY(item->id));
    release(item);
}

static void fail(grammar_masks *self, masked_generation *item, const char *cause) {
    log_warning("generation %" PRIu64 " cannot follow its grammar: %s", item->id, cause);
    end(self, item, FINISH_GRAMMAR);
}

static void give_masks(grammar_masks *self, masked_generation *item) {
    const int32_t *drafts;
    int32_t count = scheduler_drafts(self->options.schedule, item->id, &drafts);
    int64_t granted = MIN_OF(self->draft_effort, EFFORT_EACH), left = granted;
    count = grammar_cursor_try_drafts(&item->cursor, item->rules ? item->rules->compiled : NULL, drafts, count, &left);
    self->draft_effort -= granted - left;
    scheduler_give_mask(self->options.schedule, item->id, item->cursor.mask, item->cursor.draft_masks, count);
}

static void conclude(grammar_masks *self, masked_generation *item) {
    const grammar_cursor *cursor = &item->cursor;
    if (cursor->result != MATCH_OK) {
        fail(self, item,
             cursor->result == MATCH_REFUSED ? "it has a token that is not allowed" : "that is too complex");
    } else if (!cursor->mask.words && cursor->may_end) {
        end(self, item, FINISH_STOP);
    } else if (!cursor->mask.words && token_filter_is_set(&cursor->filter)) {
        end(self, item, FINISH_NO_TOKEN);
    } else if (!cursor->mask.words) {
        fail(self, item, "the vocabulary has no token that fits");
    } else {
        item->is_due = false;
        give_masks(self, item);
    }
}

static void count_bytes(grammar_masks *self, grammar *rules) {
    self->bytes -= rules->bytes;
    rules->bytes = rules->compiled ? 2 * rules->key.len + matcher_bytes(rules->compiled) : 0;
    self->bytes += rules->bytes;
    if (rules->compiled && rules->adapted && !rules->adapted->is_counted) {
        rules->adapted->is_counted = true;
        self->bytes += lexicon_bytes(self, rules->adapted);
    }
}

static void end_job(grammar_masks *self) {
    self->jobs--;
    if (self->closed) {
        destroy_if_unused(self);
    } else {
        self->options.progressed(self->options.context);
    }
}

static status compile(grammar *rules) {
    adapter_lexicon *adapted = rules->adapted;
    if (adapted) {
        pthread_mutex_lock(&adapted->reading);
        status error = adapted->tokens.size
                           ? STATUS_OK
                           : model_files_read_lexicon(&adapted->tokens, rules->owner->options.vocab_size,
                                                      strbuf_view(&adapted->changes));
        pthread_mutex_unlock(&adapted->reading);
        TRY(error);
    }
    str source = str_slice(strbuf_view(&rules->key), sizeof(content_hash) + sizeof(uintptr_t), rules->key.len);
    return matcher_create(&rules->compiled, source, adapted ? &adapted->tokens : &rules->owner->tokens,
                          GRAMMAR_CACHE_BYTES);
}

static void work_on_grammar(uv_work_t *work) {
    grammar *rules = work->data;
    if (!rules->compiled) {
        rules->error = compile(rules);
    } else if (rules->forgets) {
        matcher_forget(rules->compiled);
    }
    for (size_t i = 0; i < rules->job.count && !rules->error; i++) {
        grammar_cursor_follow(&rules->job.items[i]->cursor, rules->compiled, &(int64_t){MATCH_ANY_EFFORT});
    }
}

static void on_grammar_worked(uv_work_t *work, int cancelled) {
    (void)cancelled;
    grammar *rules = work->data;
    grammar_masks *self = rules->owner;
    rules->is_busy = false;
    self->compiling -= rules->compiles;
    count_bytes(self, rules);
    if (rules->compiles || rules->forgets) {
        rules->bytes_after_forgetting = rules->bytes;
    }
    VEC_EACH (item, &rules->job) {
        if ((*item)->dropped || rules->error || self->closed) {
            VEC_PUSH(&rules->due, *item);
        } else {
            conclude(self, *item);
        }
    }
    rules->job.count = 0;
    mark_pending(self, rules);
    end_job(self);
}

static void start_job(grammar_masks *self, grammar *rules) {
    VEC_APPEND(&rules->job, rules->due.items, rules->due.count);
    rules->due.count = 0;
    rules->is_busy = true;
    rules->compiles = !rules->compiled;
    self->compiling += rules->compiles;
    self->jobs++;
    rules->work.data = rules;
    uv_queue_work(self->loop, &rules->work, work_on_grammar, on_grammar_worked);
}

static void read_tokens(uv_work_t *work) {
    grammar_masks *self = work->data;
    self->read_error = model_files_read_lexicon(&self->tokens, self->options.vocab_size, STR(""));
}

static void on_tokens_read(uv_work_t *work, int cancelled) {
    (void)cancelled;
    grammar_masks *self = work->data;
    self->is_reading = false;
    self->has_tokens = !self->read_error;
    end_job(self);
}

static void start_reading(grammar_masks *self) {
    self->is_reading = true;
    self->jobs++;
    self->reading.data = self;
    uv_queue_work(self->loop, &self->reading, read_tokens, on_tokens_read);
}

/* Leaves due only those that need the pool. */
static void serve_on_loop(grammar_masks *self, grammar *rules, int64_t *effort) {
    status error = rules->error || self->is_reading ? rules->error : self->read_error;
    size_t kept = 0;
    VEC_EACH (entry, &rules->due) {
        masked_generation *item = *entry;
        item->cursor.result = MATCH_UNFINISHED;
        if (rules->compiled && !rules->forgets && !item->dropped) {
            int64_t granted = MIN_OF(*effort, EFFORT_EACH), left = granted;
            grammar_cursor_follow(&item->cursor, rules->compiled, &left);
            *effort -= granted - left;
        }
        if (item->dropped) {
            release(item);
        } else if (error) {
            fail(self, item, error->message);
        } else if (item->cursor.result != MATCH_UNFINISHED) {
            conclude(self, item);
        } else {
            rules->due.items[kept++] = item;
        }
    }
    rules->due.count = kept;
    count_bytes(self, rules);
}

static void evict(grammar_masks *self, grammar *rules) {
    self->bytes -= rules->bytes;
    map_remove(&self->by_key, strbuf_view(&rules->key));
    destroy_grammar(rules);
}

static void evict_idle(grammar_masks *self) {
    while (self->idle_count > MAX_IDLE_GRAMMARS || (self->idle_count > 0 && self->bytes > MAX_BYTES)) {
        grammar *oldest = TAILQ_FIRST(&self->idle);
        end_idleness(self, oldest);
        evict(self, oldest);
    }
}

static void set_aside(grammar_masks *self, grammar *rules) {
    if (!rules->compiled) {
        evict(self, rules);
        return;
    }
    rules->is_idle = true;
    self->idle_count++;
    TAILQ_INSERT_TAIL(&self->idle, rules, link);
}

/* Fills `held` with a size_t for each key. */
static void count_bytes_by_key(map *held, arena *pool, const grammar_masks *self) {
    const grammar *rules;
    for (size_t cursor = 0; (rules = map_next(&self->by_key, &cursor));) {
        size_t *bytes = map_get(held, MAP_KEY(rules->tenant));
        if (!bytes) {
            bytes = arena_alloc(pool, 1, sizeof *bytes);
            map_put(held, MAP_KEY(rules->tenant), bytes);
        }
        *bytes += rules->bytes;
    }
}

static grammar *next_to_compile(const grammar_masks *self) {
    map held = {0};
    arena pool = {0};
    if (self->bytes > MAX_BYTES) {
        count_bytes_by_key(&held, &pool, self);
    }
    grammar *next = NULL;
    VEC_EACH (entry, &self->pending) {
        if (awaits_compiling(*entry) && (!next || (*entry)->turn < next->turn)) {
            const size_t *bytes = map_get(&held, MAP_KEY((*entry)->tenant));
            next = !bytes || *bytes < BYTES_FOR_EVERY_KEY ? *entry : next;
        }
    }
    map_free(&held);
    arena_free(&pool);
    return next;
}

static void start_jobs(grammar_masks *self) {
    if (self->pending.count > 0 && !self->has_tokens && !self->is_reading) {
        start_reading(self);
    }
    VEC_EACH (entry, &self->pending) {
        if (!(*entry)->is_busy && (*entry)->compiled) {
            start_job(self, *entry);
        }
    }
    for (grammar *next; self->has_tokens && self->compiling < MAX_COMPILING && (next = next_to_compile(self));) {
        self->turn = next->turn;
        start_job(self, next);
    }
}

/* A filter's mask takes microseconds, and needs no lexicon. */
static void serve_without_grammar(grammar_masks *self) {
    VEC_EACH (entry, &self->due_without_grammar) {
        masked_generation *item = *entry;
        if (item->dropped) {
            release(item);
        } else {
            grammar_cursor_follow(&item->cursor, NULL, NULL);
            conclude(self, item);
        }
    }
    self->due_without_grammar.count = 0;
}

void grammar_masks_run(grammar_masks *self) {
    self->draft_effort = DRAFT_EFFORT_IN_ALL;
    serve_without_grammar(self);
    int64_t effort = EFFORT_IN_ALL;
    VEC_EACH (entry, &self->pending) {
        grammar *rules = *entry;
        if (!rules->is_busy) {
            rules->forgets =
                self->bytes > MAX_BYTES && rules->bytes > rules->bytes_after_forgetting + WORTH_FORGETTING_BYTES;
            serve_on_loop(self, rules, &effort);
        }
    }
    if (!self->is_reading) {
        status_free(self->read_error); /* the next generation tries again */
        self->read_error = STATUS_OK;
    }
    size_t kept = 0;
    VEC_EACH (entry, &self->pending) {
        grammar *rules = *entry;
        rules->is_pending = rules->due.count > 0;
        self->pending.items[kept] = rules;
        kept += rules->is_pending;
        if (rules->users == 0) {
            set_aside(self, rules);
        }
    }
    self->pending.count = kept;
    evict_idle(self);
    start_jobs(self);
}
