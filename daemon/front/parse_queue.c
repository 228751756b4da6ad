#include "daemon/front/parse_queue.h"

#include <malloc.h>

#include "lib/api/openai/request.h"
#include "lib/base/mem.h"

enum {
    INLINE_BODY_BYTES = 4 << 10, /* well under a millisecond of tokenizing */
    LONG_BODY_BYTES = 64 << 10,  /* about as long to tokenize as the moment that a schema is first given */
    HUGE_BODY_BYTES = 1 << 20,
    THREADS = 4, /* libuv's pool, so that no job waits in the pool's own queue, which is first come, first served */
};

/* One huge body at a time bounds the memory that parsing takes. */
static const size_t LANE_THREADS[LANE_COUNT] = {
    [LANE_SHORT] = THREADS, [LANE_LONG] = THREADS, [LANE_HUGE] = 1, [LANE_SLOW_SCHEMA] = 1};

/* One key's jobs in one lane. They start in the order in which they would end if they shared a thread equally, which is
 * weighted fair queueing. `progress` is how far each would have got, in bytes. */
typedef struct parse_queue_sender {
    uint64_t tenant;
    TAILQ_HEAD(, parse_job) queue;
    size_t waiting, running;
    uint64_t progress;
    TAILQ_ENTRY(parse_queue_sender) link;
} sender;

typedef struct parse_job {
    parse_queue *owner;
    parse_task task;
    http_exchange *exchange;
    strbuf body;
    size_t cost; /* in bytes of text that would take as long */
    parse_lane_kind lane;
    sender *sender;
    uint64_t due; /* its sender's progress at which it would end */
    bool started, ran_out;
    uv_work_t work;
    TAILQ_ENTRY(parse_job) link;
} parse_job;

void parse_queue_init(parse_queue *self, uv_loop_t *loop) {
    *self = (parse_queue){.loop = loop};
    for (size_t kind = 0; kind < LANE_COUNT; kind++) {
        TAILQ_INIT(&self->lanes[kind].senders);
    }
}

static sender *find_or_add_sender(parse_lane *lane, uint64_t tenant) {
    sender *found;
    TAILQ_FOREACH (found, &lane->senders, link) {
        if (found->tenant == tenant) {
            return found;
        }
    }
    found = mem_alloc(1, sizeof *found);
    found->tenant = tenant;
    TAILQ_INIT(&found->queue);
    TAILQ_INSERT_TAIL(&lane->senders, found, link);
    return found;
}

/* Sends a key to the back of its lane, or forgets it if it has no job left there. */
static void end_turn(parse_lane *lane, sender *key) {
    TAILQ_REMOVE(&lane->senders, key, link);
    if (key->waiting + key->running > 0) {
        TAILQ_INSERT_TAIL(&lane->senders, key, link);
    } else {
        free(key);
    }
}

static void enqueue(parse_job *job, parse_lane_kind lane) {
    job->lane = lane;
    job->started = false;
    job->sender = find_or_add_sender(&job->owner->lanes[lane], caller_tenant(&http_record(job->exchange)->caller));
    job->due = job->sender->progress + job->cost;
    job->sender->waiting++;
    TAILQ_INSERT_TAIL(&job->sender->queue, job, link);
}

static void dequeue(parse_job *job) {
    job->sender->waiting--;
    TAILQ_REMOVE(&job->sender->queue, job, link);
}

static void finish(parse_job *job) {
    if (job->exchange) {
        http_watch(job->exchange, NULL, NULL);
    }
    strbuf_free(&job->body);
    job->task.done(job->task.context, job->exchange);
    free(job);
}

static void on_worker(uv_work_t *work) {
    parse_job *job = work->data;
    bool has_time = job->lane == LANE_HUGE || job->lane == LANE_SLOW_SCHEMA;
    job->ran_out = false;
    job->task.work(job->task.context, strbuf_view(&job->body), has_time ? NULL : &job->ran_out);
    if (!job->ran_out) {
        strbuf_free(&job->body);
    }
    if (has_time) {
        /* Or each worker would keep its peak for good. */
        malloc_trim(0);
    }
}

/* NULL if the lane has nothing waiting, or has all the threads that it may. */
static parse_job *next_in_lane(parse_queue *self, parse_lane_kind kind) {
    parse_lane *lane = &self->lanes[kind];
    size_t in_long_lanes = self->running - self->lanes[LANE_SHORT].running;
    if (lane->running == LANE_THREADS[kind] || (kind != LANE_SHORT && in_long_lanes == THREADS - 1)) {
        return NULL;
    }
    sender *key = TAILQ_FIRST(&lane->senders);
    while (key && key->waiting == 0) {
        key = TAILQ_NEXT(key, link);
    }
    parse_job *next = key ? TAILQ_FIRST(&key->queue) : NULL;
    for (parse_job *other = next; other; other = TAILQ_NEXT(other, link)) {
        next = other->due < next->due ? other : next;
    }
    return next;
}

static void on_worked(uv_work_t *work, int cancelled);

static void start(parse_job *job) {
    parse_queue *self = job->owner;
    sender *key = job->sender;
    key->progress += DIVIDE_UP(job->cost, key->waiting);
    dequeue(job);
    key->running++;
    end_turn(&self->lanes[job->lane], key);
    self->lanes[job->lane].running++;
    self->running++;
    self->last_lane = job->lane;
    job->started = true;
    job->work.data = job;
    uv_queue_work(self->loop, &job->work, on_worker, on_worked);
}

/* The lanes take turns too. */
static void fill_threads(parse_queue *self) {
    while (self->running < THREADS) {
        parse_job *next = NULL;
        for (size_t step = 1; step <= LANE_COUNT && !next; step++) {
            next = next_in_lane(self, (self->last_lane + step) % LANE_COUNT);
        }
        if (!next) {
            return;
        }
        start(next);
    }
}

static void on_worked(uv_work_t *work, int cancelled) {
    (void)cancelled;
    parse_job *job = work->data;
    parse_queue *self = job->owner;
    self->running--;
    self->lanes[job->lane].running--;
    job->sender->running--;
    end_turn(&self->lanes[job->lane], job->sender);
    if (job->ran_out && job->exchange) {
        enqueue(job, LANE_SLOW_SCHEMA);
    } else {
        finish(job);
    }
    fill_threads(self);
}

static void on_client_gone(void *context) {
    parse_job *job = context;
    job->exchange = NULL;
    if (!job->started) {
        dequeue(job);
        end_turn(&job->owner->lanes[job->lane], job->sender);
        finish(job);
    }
}

void parse_queue_run(parse_queue *self, http_exchange *exchange, parse_task task) {
    parse_job *job = mem_alloc(1, sizeof *job);
    *job = (parse_job){.owner = self, .task = task, .exchange = exchange, .body = http_take_body(exchange)};
    size_t bytes = job->body.len;
    bool may_compile = bytes < LONG_BODY_BYTES && api_request_may_compile(strbuf_view(&job->body));
    if (bytes <= INLINE_BODY_BYTES && !may_compile) {
        task.work(task.context, strbuf_view(&job->body), NULL);
        finish(job);
        return;
    }
    http_watch(exchange, on_client_gone, job);
    job->cost = bytes + (may_compile ? LONG_BODY_BYTES : 0);
    enqueue(job, bytes >= HUGE_BODY_BYTES ? LANE_HUGE : bytes >= LONG_BODY_BYTES ? LANE_LONG : LANE_SHORT);
    fill_threads(self);
}
