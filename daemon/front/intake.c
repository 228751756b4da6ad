#include "daemon/front/intake.h"

#include <malloc.h>

#include "lib/api/request.h"
#include "lib/base/mem.h"

/* The first is well under a millisecond of tokenizing. */
enum { SMALL_BODY_BYTES = 4 << 10, HUGE_BODY_BYTES = 1 << 20 };

typedef struct intake_job {
    intake *owner;
    intake_task task;
    http_exchange *exchange;
    strbuf body;
    bool is_huge, started;
    uv_work_t work;
    struct intake_job *next;
} intake_job;

static void finish(intake_job *job) {
    if (job->exchange) {
        http_watch(job->exchange, NULL, NULL);
    }
    strbuf_free(&job->body);
    job->task.done(job->task.context, job->exchange);
    free(job);
}

static void on_worker(uv_work_t *work) {
    intake_job *job = work->data;
    job->task.work(job->task.context, strbuf_view(&job->body));
    strbuf_free(&job->body);
    if (job->is_huge) {
        /* Or each worker would keep its peak for good. */
        malloc_trim(0);
    }
}

static void on_worked(uv_work_t *work, int cancelled);

static void start(intake_job *job) {
    job->started = true;
    job->work.data = job;
    uv_queue_work(job->owner->loop, &job->work, on_worker, on_worked);
}

static void start_next_huge(intake *self) {
    while (self->huge && !self->huge->exchange) {
        intake_job *abandoned = self->huge;
        self->huge = abandoned->next;
        finish(abandoned);
    }
    if (self->huge) {
        start(self->huge);
    }
}

static void on_worked(uv_work_t *work, int cancelled) {
    (void)cancelled;
    intake_job *job = work->data;
    if (job->is_huge) {
        job->owner->huge = job->next;
        start_next_huge(job->owner);
    }
    finish(job);
}

static void on_client_gone(void *context) {
    intake_job *job = context;
    job->exchange = NULL;
    if (job->started) {
        uv_cancel((uv_req_t *)&job->work);
    } else {
        strbuf_free(&job->body);
    }
}

void intake_run(intake *self, http_exchange *exchange, intake_task task) {
    intake_job *job = mem_alloc(1, sizeof *job);
    *job = (intake_job){.owner = self, .task = task, .exchange = exchange, .body = http_take_body(exchange)};
    if (job->body.len <= SMALL_BODY_BYTES && !api_request_may_compile(strbuf_view(&job->body))) {
        task.work(task.context, strbuf_view(&job->body));
        finish(job);
        return;
    }
    http_watch(exchange, on_client_gone, job);
    job->is_huge = job->body.len >= HUGE_BODY_BYTES;
    if (job->is_huge) {
        *(self->huge ? &self->last_huge->next : &self->huge) = job;
        self->last_huge = job;
    }
    if (!job->is_huge || self->huge == job) {
        start(job);
    }
}
