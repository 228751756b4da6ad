#include "daemon/front/parse_queue.h"

#include <malloc.h>

#include "lib/api/request.h"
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

typedef struct {
    parse_queue *owner;
    parse_task task;
    http_exchange *exchange;
    strbuf body;
    parse_lane_kind lane;
    key_ticket ticket; /* its cost is in bytes of text that would take as long */
    bool ran_out;
    uv_work_t work;
} parse_job;

void parse_queue_init(parse_queue *self, uv_loop_t *loop) {
    *self = (parse_queue){.loop = loop};
    for (size_t kind = 0; kind < LANE_COUNT; kind++) {
        key_queue_init(&self->lanes[kind], LANE_THREADS[kind], LANE_THREADS[kind]);
    }
}

static void enqueue(parse_job *job, parse_lane_kind lane) {
    job->lane = lane;
    key_queue_add(&job->owner->lanes[lane], &job->ticket);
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
        /* glibc keeps a heap for each thread, so without this each worker would hold its peak memory for good. */
        malloc_trim(0);
    }
}

static void on_worked(uv_work_t *work, int cancelled);

/* False if the lane has nothing waiting, or has all the threads that it may. */
static bool start_next(parse_queue *self, parse_lane_kind lane) {
    size_t in_long_lanes = self->running - self->lanes[LANE_SHORT].running;
    if (lane != LANE_SHORT && in_long_lanes == THREADS - 1) {
        return false;
    }
    const key_ticket *ticket = key_queue_start_next(&self->lanes[lane], NULL);
    if (!ticket) {
        return false;
    }
    parse_job *job = ticket->context;
    self->running++;
    self->last_lane = lane;
    job->work.data = job;
    uv_queue_work(self->loop, &job->work, on_worker, on_worked);
    return true;
}

/* The lanes take turns too. */
static void fill_threads(parse_queue *self) {
    for (bool started = true; started && self->running < THREADS;) {
        started = false;
        for (size_t step = 1; step <= LANE_COUNT && !started; step++) {
            started = start_next(self, (self->last_lane + step) % LANE_COUNT);
        }
    }
}

static void on_worked(uv_work_t *work, int cancelled) {
    (void)cancelled;
    parse_job *job = work->data;
    parse_queue *self = job->owner;
    self->running--;
    key_queue_finish(&self->lanes[job->lane], job->ticket.tenant);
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
    if (job->ticket.line) {
        key_queue_remove(&job->owner->lanes[job->lane], &job->ticket);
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
    job->ticket = (key_ticket){.tenant = caller_tenant(&http_record(exchange)->caller),
                               .context = job,
                               .cost = bytes + (may_compile ? LONG_BODY_BYTES : 0)};
    enqueue(job, bytes >= HUGE_BODY_BYTES ? LANE_HUGE : bytes >= LONG_BODY_BYTES ? LANE_LONG : LANE_SHORT);
    fill_threads(self);
}
