/* Adapters across updates of the base. DoRA's gains and an adapter's own token rows are worked out from the base's
 * weights, so such an adapter is read again from its files for each version, one adapter at a time.
 *
 * Before an update begins, that is done for all that are loaded or in use. Any other is caught up with when a request
 * finds it: one that was only cached, or one that was being read at that moment. So a request starts only once its
 * adapter has bytes for each version that may come to run it. */
#include <pthread.h>

#include "daemon/front/adapters/internal.h"
#include "daemon/front/thread_job.h"

typedef struct rebase_wait {
    loader *owner;
    adapter_wait *wait;
    adapter *held;
    TAILQ_ENTRY(rebase_wait) link;
} rebase_wait;

/* The first version that it has no bytes for, or NULL. */
static deployment *lacking(const loader *self, const adapter *wanted, bool with_incoming) {
    const deployments *weights = self->weights;
    if (!adapter_version_for(wanted, &weights->serving->model)) {
        return weights->serving;
    }
    deployment *incoming = with_incoming ? weights->incoming : NULL;
    return incoming && !adapter_version_for(wanted, &incoming->model) ? incoming : NULL;
}

static bool is_lasting(const adapter *wanted) {
    return wanted->listed && wanted->source != ADAPTER_FROM_FIRST_USE;
}

/* Waits. */

static void leave(adapter_wait *wait) {
    rebase_wait *place = wait->job;
    TAILQ_REMOVE(&place->owner->rebases.waits, place, link);
    adapter_release(place->held);
    free(place);
}

void rebase_then_succeed(loader *self, adapter_wait *wait, adapter *found) {
    if (!lacking(self, found, self->weights->is_rolling)) {
        wait_succeed(wait, found);
        return;
    }
    rebase_wait *place = mem_alloc(1, sizeof *place);
    *place = (rebase_wait){self, wait, .held = adapter_hold(found)};
    TAILQ_INSERT_TAIL(&self->rebases.waits, place, link);
    wait->job = place;
    wait->leave = leave;
    uv_async_send(&self->wake);
}

/* Answering one wait may end others, so each search starts anew. NULL stands for those that lack nothing. */
static rebase_wait *find_wait(const loader *self, const adapter *wanted) {
    rebase_wait *place;
    TAILQ_FOREACH (place, &self->rebases.waits, link) {
        if (wanted ? place->held == wanted : !lacking(self, place->held, self->weights->is_rolling)) {
            break;
        }
    }
    return place;
}

static void succeed_where_possible(loader *self) {
    for (rebase_wait *place; (place = find_wait(self, NULL));) {
        adapter_wait *wait = place->wait;
        adapter *found = adapter_hold(place->held);
        leave(wait);
        wait_succeed(wait, found);
        adapter_release(found);
    }
}

static void fail_wait(rebase_wait *place, api_fault fault, status error) {
    adapter_wait *wait = place->wait;
    leave(wait);
    wait_fail(wait, fault, error);
}

/* Reading. */

static void end_preparation(loader *self, status error) {
    rebases *all = &self->rebases;
    void (*prepared)(void *, status) = all->prepared;
    all->prepared = NULL;
    prepared(all->context, error);
}

static void report_failure(loader *self, const adapter *wanted, const char *cause) {
    succeed_where_possible(self);
    for (rebase_wait *place; (place = find_wait(self, wanted));) {
        fail_wait(place, (api_fault){404, "model", "adapter_lost"},
                  status_fail(STATUS_NOT_FOUND,
                              "The adapter '%s' had to be read again for new weights of the model, and could not be "
                              "(%s). Load it again.",
                              wanted->name, place->wait->caller.is_operator ? cause : "the server's log says why"));
    }
    if (self->rebases.prepared && is_lasting(wanted)) {
        end_preparation(self,
                        status_fail(STATUS_INVALID,
                                    "%s. DoRA and an adapter's own tokens depend on the base's weights, so it has "
                                    "to be read again. Load it anew, or unload it",
                                    cause));
    } else {
        log_warning("%s, so it cannot follow the new weights", cause);
    }
}

static void read_again(void *context) {
    loader *self = context;
    rebases *all = &self->rebases;
    pthread_setname_np(pthread_self(), "adapter");
    adapter_reader reader = self->reader;
    reader.model = &all->base->model;
    all->error = adapter_read_again(&all->content, &reader, all->reading->name, all->reading->binding);
}

static void on_read(void *context) {
    loader *self = context;
    rebases *all = &self->rebases;
    bool is_of_use = !self->closing && (all->base == self->weights->serving || all->base == self->weights->incoming);
    if (is_of_use && all->error) {
        all->reading->failed_for = all->base->model.number;
        report_failure(self, all->reading, all->error->message);
    } else if (is_of_use) {
        adapter_add_rebased(all->reading, &all->base->model, &all->content);
        if (all->base == self->weights->serving) {
            adapter_settle_on(all->reading, &all->base->model);
        }
    }
    status_free(all->error);
    adapter_content_free(&all->content);
    deployment_release(all->base);
    adapter_release(all->reading);
    all->reading = NULL;
    self->jobs--;
    uv_async_send(&self->wake);
}

static void start(loader *self, adapter *wanted) {
    self->rebases.reading = adapter_hold(wanted);
    self->rebases.base = deployment_hold(lacking(self, wanted, true));
    self->jobs++;
    self->reads++;
    thread_job_start(self->wake.loop, read_again, on_read, self);
}

/* An adapter's files may not be there for long, so one that is loaded does not wait for a request. */
static adapter *next_in_use(const loader *self) {
    adapter *each;
    LIST_FOREACH (each, &self->adapters->bound, bound_link) {
        const deployment *base = each->holders > 0 || is_lasting(each) ? lacking(self, each, true) : NULL;
        if (base && each->failed_for != base->model.number) {
            break;
        }
    }
    return each;
}

/* The interface. */

void rebases_advance(loader *self) {
    rebases *all = &self->rebases;
    succeed_where_possible(self);
    if (all->reading) {
        return;
    }
    const rebase_wait *first = TAILQ_FIRST(&all->waits);
    adapter *wanted = first ? first->held : next_in_use(self);
    if (wanted) {
        start(self, wanted);
    } else if (all->prepared) {
        end_preparation(self, STATUS_OK);
    }
}

void loader_prepare_update(loader *self, void (*prepared)(void *context, status error), void *context) {
    self->rebases.prepared = prepared;
    self->rebases.context = context;
    uv_async_send(&self->wake);
}

void loader_end_update(loader *self) {
    adapter *each;
    LIST_FOREACH (each, &self->adapters->bound, bound_link) {
        adapter_settle_on(each, &self->weights->serving->model);
    }
    uv_async_send(&self->wake);
}

void rebases_close(loader *self, api_fault fault, const char *message) {
    for (rebase_wait *place; (place = TAILQ_FIRST(&self->rebases.waits));) {
        fail_wait(place, fault, status_fail(STATUS_LIMIT, "%s", message));
    }
}
