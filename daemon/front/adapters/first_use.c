/* What a request's `model` means. A name that neither the config nor the API has loaded means the files that its folder
 * in lora.directory holds when the request arrives. The registry is only a cache of those, so every request looks at
 * the files' stamp, and the answer is the same whether or not they had been evicted. */
#include <pthread.h>

#include "daemon/front/adapters/internal.h"
#include "daemon/front/thread_job.h"

typedef struct first_use_job {
    loader *owner;
    first_use_phase phase;
    TAILQ_ENTRY(first_use_job) link;
    TAILQ_HEAD(, adapter_wait) waits;
    char *name;
    bool started;
    bool is_ending;   /* its waits are being answered, and whoever does that destroys it */
    uint64_t tenant;  /* whose turn started it */
    deployment *base; /* that a read is made against */
    /* The thread's. A look fills in the first two; a read has the stamp that it was begun for. */
    bool exists;
    peft_stamp stamp;
    adapter_content content;
    status error;
} first_use_job;

/* Jobs and their waits. */

static key_queue *queue_of(const first_use_job *job) {
    return &job->owner->first_uses.phases[job->phase].queue;
}

static void close_to_newcomers(first_use_job *job) {
    map *open_jobs = &job->owner->first_uses.phases[job->phase].open_jobs;
    if (map_get(open_jobs, str_of(job->name)) == job) {
        map_remove(open_jobs, str_of(job->name));
    }
}

static void destroy(first_use_job *job) {
    loader *self = job->owner;
    close_to_newcomers(job);
    if (job->started) {
        key_queue_finish(queue_of(job), job->tenant);
    }
    TAILQ_REMOVE(&self->first_uses.jobs, job, link);
    self->jobs--;
    uv_async_send(&self->wake);
    status_free(job->error);
    adapter_content_free(&job->content);
    deployment_release(job->base);
    free(job->name);
    free(job);
}

/* Takes the wait that came first out of the job. NULL if there is none. */
static adapter_wait *take_wait(first_use_job *job) {
    adapter_wait *wait = TAILQ_FIRST(&job->waits);
    if (wait) {
        TAILQ_REMOVE(&job->waits, wait, link);
        key_queue_remove(queue_of(job), &wait->ticket);
    }
    return wait;
}

/* A read under way goes on, or a client that gives up sooner than it takes would never be served. */
static void leave(adapter_wait *wait) {
    first_use_job *job = wait->job;
    TAILQ_REMOVE(&job->waits, wait, link);
    key_queue_remove(queue_of(job), &wait->ticket);
    if (!job->started && !job->is_ending && TAILQ_EMPTY(&job->waits)) {
        destroy(job);
    }
}

/* A look that has begun may already have missed a change, so nobody joins it. A read can be joined for as long as it is
 * of the files that the wait's own look has found. */
static void join(loader *self, first_use_phase phase, const char *name, const peft_stamp *stamp, adapter_wait *wait) {
    map *open_jobs = &self->first_uses.phases[phase].open_jobs;
    first_use_job *job = map_get(open_jobs, str_of(name));
    if (!job || (job->started && (phase == PHASE_LOOK || !peft_stamps_equal(&job->stamp, stamp)))) {
        job = mem_alloc(1, sizeof *job);
        *job = (first_use_job){.owner = self, .phase = phase, .name = str_copy(str_of(name))};
        TAILQ_INIT(&job->waits);
        TAILQ_INSERT_TAIL(&self->first_uses.jobs, job, link);
        map_put(open_jobs, str_of(name), job);
        self->jobs++;
    }
    wait->job = job;
    wait->leave = leave;
    wait->ticket = (key_ticket){.tenant = caller_tenant(&wait->caller), .context = job};
    TAILQ_INSERT_TAIL(&job->waits, wait, link);
    if (!job->started) {
        job->stamp = *stamp;
        key_queue_add(queue_of(job), &wait->ticket);
        uv_async_send(&self->wake);
    }
}

/* Answers. */

static void refuse_unknown(const loader *self, const char *name, adapter_wait *wait) {
    api_fault fault;
    status error = api_model_unknown(&fault, wait->caller.is_operator ? self->model : self->public_model, str_of(name));
    wait_fail(wait, fault, error);
}

/* False, and the wait goes on, if the name is left to its folder. */
static bool answer_if_lasting(loader *self, const char *name, adapter_wait *wait) {
    adapter *listed = registry_find(self->adapters, str_of(name));
    if (listed && listed->source != ADAPTER_FROM_FIRST_USE) {
        rebase_then_succeed(self, wait, listed);
        return true;
    }
    const saved_order *order = adapter_state_find(&self->configured->state, name);
    if (!order || !order->loss) {
        return false;
    }
    wait_fail(wait, (api_fault){404, "model", "adapter_lost"},
              status_fail(STATUS_NOT_FOUND,
                          "The adapter '%s' was loaded before the server restarted, but its files have changed, are "
                          "gone or can no longer be served (%s). Load it again.",
                          name, wait->caller.is_operator ? order->loss->message : "the server's log says which"));
    return true;
}

/* The cached adapter, if it is of the files with that stamp. */
static adapter *find_current(const loader *self, const char *name, const peft_stamp *stamp) {
    adapter *listed = registry_find(self->adapters, str_of(name));
    return listed && listed->source == ADAPTER_FROM_FIRST_USE && peft_stamps_equal(&listed->stamp, stamp) ? listed
                                                                                                          : NULL;
}

static bool is_left_to_folder(const loader *self, const char *name) {
    const adapter *listed = registry_find(self->adapters, str_of(name));
    const saved_order *order = adapter_state_find(&self->configured->state, name);
    return (!listed || listed->source == ADAPTER_FROM_FIRST_USE) && (!order || !order->loss);
}

/* Looking. */

static void look(void *context) {
    first_use_job *job = context;
    pthread_setname_np(pthread_self(), "adapter");
    job->exists = adapter_is_in_directory(&job->owner->reader, job->name);
    if (job->exists) {
        job->stamp = adapter_stamp_confined(&job->owner->reader, job->name);
    }
}

static void drop_if_stale(const first_use_job *job) {
    loader *self = job->owner;
    adapter *listed = registry_find(self->adapters, str_of(job->name));
    if (listed && listed->source == ADAPTER_FROM_FIRST_USE && !find_current(self, job->name, &job->stamp)) {
        log_info("the folder of adapter \"%s\" %s", job->name, job->exists ? "has changed" : "is gone");
        registry_remove(self->adapters, listed);
    }
    if (!job->exists) {
        map_remove(&self->first_uses.served, str_of(job->name));
    }
}

static void on_looked(void *context) {
    first_use_job *job = context;
    loader *self = job->owner;
    drop_if_stale(job);
    for (adapter_wait *wait; (wait = take_wait(job));) {
        if (answer_if_lasting(self, job->name, wait)) {
            continue;
        }
        adapter *current = find_current(self, job->name, &job->stamp);
        if (current) {
            rebase_then_succeed(self, wait, current);
        } else if (job->exists) {
            join(self, PHASE_READ, job->name, &job->stamp, wait);
        } else {
            refuse_unknown(self, job->name, wait);
        }
    }
    destroy(job);
}

/* Reading. */

/* Callers of any rights may come to share the read, and so its error. */
static void read_folder(void *context) {
    first_use_job *job = context;
    pthread_setname_np(pthread_self(), "adapter");
    adapter_reader reader = job->owner->reader;
    reader.model = &job->base->model;
    reader.hides_paths = true;
    job->error = adapter_read_confined(&job->content, &reader, job->name, job->name, NULL);
}

static void end_read(first_use_job *job, adapter *found) {
    loader *self = job->owner;
    for (adapter_wait *wait; (wait = take_wait(job));) {
        if (answer_if_lasting(self, job->name, wait)) {
            continue;
        }
        if (found) {
            rebase_then_succeed(self, wait, found);
        } else if (job->error->code == STATUS_NOT_FOUND) {
            refuse_unknown(self, job->name, wait);
        } else {
            wait_fail(wait, (api_fault){400, "model", "invalid_adapter"},
                      status_fail(job->error->code, "%s", job->error->message));
        }
    }
    destroy(job);
}

static void on_read(void *context) {
    first_use_job *job = context;
    loader *self = job->owner;
    adapter *added = NULL;
    if (!self->closing && is_left_to_folder(self, job->name)) {
        if (!job->error) {
            log_debug("loaded adapter \"%s\" on first use", job->name);
            adapter_origin origin = {job->name, job->name, ADAPTER_FROM_FIRST_USE, job->tenant, time(NULL)};
            added = registry_add(self->adapters, origin, &job->content);
            map_put(&self->first_uses.served, str_of(job->name), self);
        } else if (job->error->code != STATUS_NOT_FOUND) {
            log_warning("%s", job->error->message);
        }
    }
    end_read(job, added);
}

static bool needs_no_read(const first_use_job *job) {
    return !is_left_to_folder(job->owner, job->name) || find_current(job->owner, job->name, &job->stamp);
}

static bool may_read(const key_ticket *ticket) {
    const first_use_job *job = ticket->context;
    return needs_no_read(job) || registry_make_room(job->owner->adapters, ticket->tenant);
}

/* The interface. */

static first_use_job *start(const key_ticket *ticket) {
    first_use_job *job = ticket->context;
    job->started = true;
    job->tenant = ticket->tenant;
    for (adapter_wait *wait = TAILQ_FIRST(&job->waits); wait; wait = TAILQ_NEXT(wait, link)) {
        key_queue_remove(queue_of(job), &wait->ticket);
    }
    return job;
}

void first_uses_advance(loader *self) {
    uv_loop_t *loop = self->wake.loop;
    for (key_ticket *ticket; (ticket = key_queue_start_next(&self->first_uses.phases[PHASE_LOOK].queue, NULL));) {
        thread_job_start(loop, look, on_looked, start(ticket));
    }
    for (key_ticket *ticket; (ticket = key_queue_start_next(&self->first_uses.phases[PHASE_READ].queue, may_read));) {
        first_use_job *job = start(ticket);
        if (needs_no_read(job)) {
            end_read(job, find_current(self, job->name, &job->stamp));
        } else {
            self->reads++;
            job->base = deployment_hold(self->weights->serving);
            thread_job_start(loop, read_folder, on_read, job);
        }
    }
}

void loader_find(loader *self, const char *name, adapter_wait *wait) {
    if (answer_if_lasting(self, name, wait)) {
        return;
    }
    if (self->reader.settings->lora.directory) {
        join(self, PHASE_LOOK, name, &(peft_stamp){0}, wait);
    } else {
        refuse_unknown(self, name, wait);
    }
}

bool first_use_has_served(const loader *self, const char *name) {
    return map_get(&self->first_uses.served, str_of(name));
}

void first_use_give_way(loader *self, const char *name) {
    map_remove(&self->first_uses.served, str_of(name));
    first_use_job *job = map_get(&self->first_uses.phases[PHASE_READ].open_jobs, str_of(name));
    if (!job || is_left_to_folder(self, name)) {
        return;
    }
    job->is_ending = true;
    for (adapter_wait *wait; (wait = take_wait(job));) {
        answer_if_lasting(self, name, wait);
    }
    if (!job->started) {
        destroy(job);
    }
}

void first_uses_init(loader *self) {
    TAILQ_INIT(&self->first_uses.jobs);
    for (first_use_phase phase = 0; phase < PHASE_COUNT; phase++) {
        key_queue_init(&self->first_uses.phases[phase].queue, LOADER_THREADS, LOADER_THREADS_FOR_KEY);
    }
}

void first_uses_close(loader *self, api_fault fault, const char *message) {
    for (first_use_job *job = TAILQ_FIRST(&self->first_uses.jobs), *next; job; job = next) {
        job->is_ending = true;
        for (adapter_wait *wait; (wait = take_wait(job));) {
            wait_fail(wait, fault, status_fail(STATUS_LIMIT, "%s", message));
        }
        next = TAILQ_NEXT(job, link);
        if (!job->started) {
            destroy(job);
        }
    }
}

void first_uses_free(loader *self) {
    for (first_use_phase phase = 0; phase < PHASE_COUNT; phase++) {
        map_free(&self->first_uses.phases[phase].open_jobs);
    }
    map_free(&self->first_uses.served);
}
