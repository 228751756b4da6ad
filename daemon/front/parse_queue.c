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

struct parse_job {
    parse_queue *owner;
    parse_task task;
    parse_lane_kind lane;
    key_ticket ticket; /* its cost is in bytes of text that would take as long */
    bool ran_out, is_withdrawn;
    uv_work_t work;
};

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

static void on_worker(uv_work_t *work) {
    parse_job *job = work->data;
    bool has_time = job->lane == LANE_HUGE || job->lane == LANE_SLOW_SCHEMA;
    job->ran_out = false;
    job->task.work(job->task.context, has_time ? NULL : &job->ran_out);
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
    if (job->ran_out && !job->is_withdrawn) {
        enqueue(job, LANE_SLOW_SCHEMA);
    } else {
        job->task.done(job->task.context);
        free(job);
    }
    fill_threads(self);
}

bool parse_queue_withdraw(parse_job *job) {
    job->is_withdrawn = true;
    if (!job->ticket.line) {
        return false;
    }
    key_queue_remove(&job->owner->lanes[job->lane], &job->ticket);
    free(job);
    return true;
}

parse_job *parse_queue_run(parse_queue *self, uint64_t tenant, str body, parse_task task) {
    size_t bytes = body.len;
    bool may_compile = bytes < LONG_BODY_BYTES && api_request_may_compile(body);
    if (bytes <= INLINE_BODY_BYTES && !may_compile) {
        task.work(task.context, NULL);
        return NULL;
    }
    parse_job *job = mem_alloc(1, sizeof *job);
    *job = (parse_job){.owner = self, .task = task};
    job->ticket = (key_ticket){.tenant = tenant, .context = job, .cost = bytes + (may_compile ? LONG_BODY_BYTES : 0)};
    enqueue(job, bytes >= HUGE_BODY_BYTES ? LANE_HUGE : bytes >= LONG_BODY_BYTES ? LANE_LONG : LANE_SHORT);
    fill_threads(self);
    return job;
}
