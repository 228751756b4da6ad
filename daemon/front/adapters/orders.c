/* The API's loads and unloads. An order waits for its key's turn, a load is then read, and both are written to the
 * state one at a time. Only then does the name change, and the client get its answer. Whether an order is allowed is
 * judged again just before that write, since other orders may have overtaken it. */
#include <pthread.h>
#include <string.h>

#include "daemon/front/adapters/internal.h"
#include "daemon/front/thread_job.h"

enum { MAX_WAITING_ORDERS = 4096 };

typedef struct order_job {
    loader *owner;
    adapter_wait *wait; /* NULL once its client has gone */
    caller sender;
    bool in_place, has_other_keys;
    char *name, *path; /* an unload has no path */
    char *former_path; /* of the name's last load, as of the start of this one. May be NULL */
    key_ticket ticket;
    quota_claim claim;
    TAILQ_ENTRY(order_job) link, commit_link;
    bool started;
    deployment *base; /* that a load is read against */
    /* The thread's. */
    adapter_content content;
    peft_hashes hashes;
    bool shadows_folder; /* its name is that of a folder for first use, and would come to mean other weights */
    bool was_folder;     /* the last load was of that folder, so others may know the name as the folder's */
    status error;
    /* As of the write. */
    int64_t time;
} order_job;

static key_queue *queue_of(const order_job *job) {
    return job->path ? &job->owner->orders.loads : &job->owner->orders.unloads;
}

/* Answers the client with `error`, or with success, and destroys the job. */
static void end(order_job *job, api_fault fault, status error) {
    loader *self = job->owner;
    key_queue_remove(queue_of(job), &job->ticket);
    quota_release(&self->orders.waiting, &job->claim);
    if (job->started) {
        key_queue_finish(queue_of(job), job->ticket.tenant);
    }
    TAILQ_REMOVE(&self->orders.jobs, job, link);
    self->jobs--;
    uv_async_send(&self->wake);
    if (job->wait && error) {
        wait_fail(job->wait, fault, error);
    } else if (job->wait) {
        wait_succeed(job->wait, NULL);
    } else {
        status_free(error);
    }
    adapter_content_free(&job->content);
    deployment_release(job->base);
    free(job->former_path);
    free(job->path);
    free(job->name);
    free(job);
}

/* Whether an order is allowed. */

static const saved_order *last_order(const order_job *job) {
    return adapter_state_find(&job->owner->configured->state, job->name);
}

static bool is_loaded(const order_job *job) {
    return registry_find(job->owner->adapters, str_of(job->name)) || first_use_has_served(job->owner, job->name);
}

static status refuse_not_owner(api_fault *fault, const order_job *job, const char *why) {
    *fault = (api_fault){403, "lora_name", "adapter_not_yours"};
    return status_fail(STATUS_INVALID,
                       "The name '%s' %s. Choose another name, or use a key from server.admin_key_file.", job->name,
                       why);
}

static status check_rights(api_fault *fault, const order_job *job) {
    const saved_order *last = last_order(job);
    bool is_own = last && last->record.path && memcmp(&last->record.key, &job->sender.key, sizeof(key_digest)) == 0;
    if (job->sender.is_operator || (is_own && !(job->has_other_keys && job->was_folder))) {
        return STATUS_OK;
    }
    if (!is_own && (last || is_loaded(job) || configured_find(job->owner->configured, job->name))) {
        return refuse_not_owner(fault, job, "belongs to an adapter that this key did not load");
    }
    return job->shadows_folder ? refuse_not_owner(fault, job, "is that of another folder in lora.directory")
                               : STATUS_OK;
}

/* A client cannot know that the server has restarted, and may load its adapters after every start. So the first load of
 * a restored name may find that it has nothing to change. Until its files are read, it gets the benefit of the doubt.
 */
static bool repeats_last_run(const order_job *job) {
    const saved_order *last = last_order(job);
    return last && last->is_from_last_run && last->record.path &&
           (!job->content.packed.bytes || memcmp(&last->record.hashes, &job->hashes, sizeof job->hashes) == 0);
}

static status check_name(api_fault *fault, const order_job *job) {
    TRY(check_rights(fault, job));
    const saved_order *last = last_order(job);
    if (!job->path && !is_loaded(job) && !(last && last->loss)) {
        *fault = (api_fault){404, "lora_name", "adapter_not_found"};
        return status_fail(STATUS_NOT_FOUND, "The adapter '%s' cannot be found.", job->name);
    }
    if (job->path && is_loaded(job) && !job->in_place && !repeats_last_run(job)) {
        *fault = (api_fault){400, "lora_name", "adapter_already_loaded"};
        return status_fail(STATUS_INVALID,
                           "The adapter '%s' has already been loaded. To replace it, set 'load_inplace' to true.",
                           job->name);
    }
    return STATUS_OK;
}

/* A loaded adapter is never taken away to make room, so the room has to be kept free beforehand: a key that already has
 * something may grow only to the size of what it leaves. One key then gets up to half, the next up to a quarter, and so
 * on. `own` and `all` are without the addition. */
static bool is_fair(const order_job *job, size_t own, size_t all, size_t addition, size_t limit) {
    return !job->has_other_keys || own == 0 || own + addition <= limit - all - addition;
}

static status check_count(api_fault *fault, const order_job *job) {
    const registry *adapters = job->owner->adapters;
    const adapter_state *state = &job->owner->configured->state;
    const saved_order *last = last_order(job);
    if (adapter_lasting_bytes(registry_find(adapters, str_of(job->name))) > 0 || (last && last->loss)) {
        return STATUS_OK;
    }
    size_t all = adapters->lasting + state->lost, own = registry_usage_of(adapters, job->ticket.tenant).lasting;
    if (all >= REGISTRY_MAX_LASTING) {
        return api_refuse(fault, "lora_name", "%d adapters are loaded already. Unload one first.",
                          REGISTRY_MAX_LASTING);
    }
    if (!is_fair(job, own, all, 1, REGISTRY_MAX_LASTING)) {
        return api_refuse(fault, "lora_name",
                          "This key has %zu adapters, and the other names are kept for other keys. Unload one first.",
                          own);
    }
    return STATUS_OK;
}

/* What it replaces is not counted, so that a full server can still take a new version. */
static status check_host_memory(api_fault *fault, const order_job *job) {
    const registry *adapters = job->owner->adapters;
    size_t replaced = adapter_lasting_bytes(registry_find(adapters, str_of(job->name)));
    size_t all = adapters->lasting_bytes - replaced, size = job->content.packed.size + job->content.beside.new_bytes;
    size_t limit = job->owner->reader.host_bytes;
    if (all + size > limit) {
        return api_refuse(fault, "lora_path",
                          "The adapter takes %.1f MiB of host memory, and the loaded ones hold %.1f of %zu MiB "
                          "(lora.host_memory_mb). Unload one first.",
                          in_mib(size), in_mib(all), limit / MIB);
    }
    /* A key whose share has shrunk as others came may still renew what it has, once its old versions are gone. */
    registry_usage usage = registry_usage_of(adapters, job->ticket.tenant);
    bool only_renews = size <= replaced && usage.listed_bytes == usage.lasting_bytes;
    size_t own = usage.lasting_bytes - MIN_OF(replaced, usage.lasting_bytes);
    if (!only_renews && !is_fair(job, own, all, size, limit)) {
        return api_refuse(fault, "lora_path",
                          "The adapter takes %.1f MiB of host memory, and this key's others hold %.1f MiB. The rest of "
                          "lora.host_memory_mb is kept for other keys. Unload one first.",
                          in_mib(size), in_mib(own));
    }
    return STATUS_OK;
}

static status check(api_fault *fault, const order_job *job) {
    TRY(check_name(fault, job));
    TRY(job->path ? check_count(fault, job) : STATUS_OK);
    return job->content.packed.bytes ? check_host_memory(fault, job) : STATUS_OK;
}

/* Writing the state, and changing the name. */

static state_record record_of(const order_job *job) {
    const applied_section *section = configured_find(job->owner->configured, job->name);
    return (state_record){job->name,       job->path, section ? section->path : NULL,
                          job->sender.key, job->time, job->hashes};
}

static void change_name(order_job *job) {
    loader *self = job->owner;
    adapter *listed = registry_find(self->adapters, str_of(job->name));
    if (job->path) {
        adapter_origin origin = {job->name, job->path, ADAPTER_FROM_API, job->ticket.tenant, job->time};
        registry_add(self->adapters, origin, &job->content);
        log_info("loaded adapter \"%s\" from %s", job->name, job->path);
    } else {
        if (listed) {
            registry_remove(self->adapters, listed);
        }
        log_info("unloaded adapter \"%s\"", job->name);
    }
    first_use_give_way(self, job->name);
}

static void release_reload(loader *self, status error) {
    loader_reload request = self->orders.reload;
    self->orders.reload = (loader_reload){0};
    request.ready(request.context, error);
}

static void write_state(void *context) {
    loader *self = context;
    pthread_setname_np(pthread_self(), "state");
    self->orders.write_error = adapter_state_write(&self->configured->state, strbuf_view(&self->orders.lines));
}

static void on_written(void *context) {
    loader *self = context;
    order_job *job = self->orders.committing;
    status error = self->orders.write_error;
    self->orders.is_writing = false;
    strbuf_free(&self->orders.lines);
    uv_async_send(&self->wake);
    /* If only the last flush failed, the file is already the new one. */
    self->configured->state.is_dirty |= error && !self->configured->state.folder.unwritable;
    if (self->orders.is_for_reload) {
        self->orders.is_for_reload = false;
        self->configured->state.is_dirty |= !error; /* in case the daemon is stopping, and does not apply it */
        release_reload(self, status_context(error, "it would overrule the API's order for an adapter"));
        return;
    }
    if (job && error) {
        end(job, (api_fault){503, NULL, "state_not_writable"},
            status_fail(STATUS_IO,
                        "The server cannot save its list of adapters, so it has changed nothing (%s). It needs a "
                        "server.state_directory that it can write to.",
                        job->sender.is_operator ? error->message : "its log has the cause"));
    } else if (job) {
        state_record record = record_of(job);
        adapter_state_put(&self->configured->state, &record);
        change_name(job);
        end(job, (api_fault){0}, STATUS_OK);
    }
    status_free(error);
}

/* `job` may be NULL. */
static void write_lines(loader *self, order_job *job) {
    self->configured->state.is_dirty = self->orders.has_reloaded = false;
    self->orders.is_writing = true;
    self->orders.committing = job;
    thread_job_start(self->wake.loop, write_state, on_written, self);
}

/* The same. */
static void begin_write(loader *self, order_job *job) {
    state_record record;
    if (job) {
        job->time = time(NULL);
        record = record_of(job);
    }
    adapter_state_draft(&self->configured->state, &self->orders.lines, job ? &record : NULL);
    write_lines(self, job);
}

static void commit_reload(loader *self) {
    self->orders.is_for_reload = configured_draft(self->configured, self->orders.reload.next, &self->orders.lines);
    if (self->orders.is_for_reload) {
        write_lines(self, NULL);
    } else {
        release_reload(self, STATUS_OK);
    }
}

static void commit(order_job *job) {
    loader *self = job->owner;
    api_fault fault;
    status error = check(&fault, job);
    const saved_order *last = last_order(job);
    const adapter *listed = registry_find(self->adapters, str_of(job->name));
    bool is_kept = (listed && listed->source != ADAPTER_FROM_FIRST_USE) || (last && last->loss);
    if (error) {
        end(job, fault, error);
    } else if (job->path || is_kept) {
        begin_write(self, job);
    } else {
        change_name(job); /* the state knows nothing of a first use */
        end(job, (api_fault){0}, STATUS_OK);
    }
}

/* Reading. */

static void read_files(void *context) {
    order_job *job = context;
    pthread_setname_np(pthread_self(), "adapter");
    adapter_reader reader = job->owner->reader;
    reader.model = &job->base->model;
    reader.hides_paths = !job->sender.is_operator;
    job->error = adapter_read_confined(&job->content, &reader, job->name, job->path, &job->hashes);
    if (!job->error && adapter_is_in_directory(&reader, job->name)) {
        /* Only a key that has the server to itself may serve a folder's checkpoint under the folder's name. */
        adapter_place place = adapter_place_of(&reader, job->path, job->name);
        job->shadows_folder = place == ADAPTER_ELSEWHERE || (place == ADAPTER_INSIDE_FOLDER && job->has_other_keys);
        job->was_folder =
            job->former_path && adapter_place_of(&reader, job->former_path, job->name) == ADAPTER_IS_FOLDER;
    }
}

static void on_read(void *context) {
    order_job *job = context;
    loader *self = job->owner;
    if (job->error || self->closing) {
        bool absent = job->error && job->error->code == STATUS_NOT_FOUND;
        if (!self->closing) {
            log_warning("%s", job->error->message);
        }
        end(job, (api_fault){absent ? 404 : 400, "lora_path", absent ? "adapter_not_found" : "invalid_adapter"},
            job->error);
        return;
    }
    TAILQ_INSERT_TAIL(&self->orders.commits, job, commit_link);
    uv_async_send(&self->wake);
}

/* One load of a name at a time, or a quick one would overtake an earlier one. */
static bool may_load(const key_ticket *ticket) {
    const order_job *job = ticket->context;
    for (const order_job *other = TAILQ_FIRST(&job->owner->orders.jobs); other->started;
         other = TAILQ_NEXT(other, link)) {
        if (other->path && strcmp(other->name, job->name) == 0) {
            return false;
        }
    }
    return true;
}

static void start(order_job *job) {
    loader *self = job->owner;
    job->started = true;
    quota_release(&self->orders.waiting, &job->claim);
    TAILQ_REMOVE(&self->orders.jobs, job, link);
    TAILQ_INSERT_HEAD(&self->orders.jobs, job, link);
    api_fault fault;
    status error = check(&fault, job);
    if (error) {
        end(job, fault, error);
    } else if (job->path) {
        const saved_order *last = last_order(job);
        job->former_path = last && last->record.path ? str_copy(str_of(last->record.path)) : NULL;
        self->reads++;
        job->base = deployment_hold(self->weights->serving);
        thread_job_start(self->wake.loop, read_files, on_read, job);
    } else {
        TAILQ_INSERT_TAIL(&self->orders.commits, job, commit_link);
    }
}

/* The interface. */

void orders_advance(loader *self) {
    orders *all = &self->orders;
    for (key_ticket *ticket; (ticket = key_queue_start_next(&all->unloads, NULL));) {
        start(ticket->context);
    }
    for (key_ticket *ticket; (ticket = key_queue_start_next(&all->loads, may_load));) {
        start(ticket->context);
    }
    if (!all->is_writing && all->reload.ready) {
        commit_reload(self);
    }
    for (order_job *job; !all->is_writing && (job = TAILQ_FIRST(&all->commits));) {
        TAILQ_REMOVE(&all->commits, job, commit_link);
        commit(job);
    }
    if (!all->is_writing && all->has_reloaded) {
        begin_write(self, NULL);
    }
}

static void refuse_as_too_many(void *context) {
    end(context, (api_fault){429, NULL, "queue_full"},
        status_fail(STATUS_LIMIT, "%d adapters are waiting to be loaded or unloaded. Try again shortly.",
                    MAX_WAITING_ORDERS));
}

static void leave(adapter_wait *wait) {
    order_job *job = wait->job;
    job->wait = NULL;
}

void loader_order(loader *self, const api_adapter_order *order, bool has_other_keys, adapter_wait *wait) {
    order_job *job = mem_alloc(1, sizeof *job);
    uint64_t tenant = caller_tenant(&wait->caller);
    *job = (order_job){
        .owner = self,
        .wait = wait,
        .sender = wait->caller,
        .in_place = order->in_place,
        .has_other_keys = has_other_keys && !wait->caller.is_operator,
        .name = str_copy(str_of(order->name.text)),
        .path = order->path ? str_copy(str_of(order->path)) : NULL,
        .ticket = {.tenant = tenant, .context = job},
        .claim = {.tenant = tenant, .context = job},
    };
    wait->job = job;
    wait->leave = leave;
    TAILQ_INSERT_TAIL(&self->orders.jobs, job, link);
    self->jobs++;
    if (!quota_grow(&self->orders.waiting, &job->claim, 1)) {
        refuse_as_too_many(job);
        return;
    }
    key_queue_add(queue_of(job), &job->ticket);
    uv_async_send(&self->wake);
}

void loader_admit_reload(loader *self, loader_reload request) {
    self->orders.reload = request;
    uv_async_send(&self->wake);
}

void orders_init(loader *self) {
    orders *all = &self->orders;
    key_queue_init(&all->loads, LOADER_THREADS, LOADER_THREADS_FOR_KEY);
    key_queue_init(&all->unloads, LOADER_THREADS, 1);
    all->waiting = (quota){.limit = MAX_WAITING_ORDERS, .displaced = refuse_as_too_many};
    TAILQ_INIT(&all->jobs);
    TAILQ_INIT(&all->commits);
}

/* An order that is being written may still take effect, as when the process is killed. */
void orders_close(loader *self, api_fault fault, const char *message) {
    orders *all = &self->orders;
    if (all->reload.ready && !all->is_for_reload) {
        release_reload(self, status_fail(STATUS_LIMIT, "%s", message));
    }
    for (order_job *job; (job = TAILQ_FIRST(&all->commits));) {
        TAILQ_REMOVE(&all->commits, job, commit_link);
        end(job, fault, status_fail(STATUS_LIMIT, "%s", message));
    }
    for (order_job *job = TAILQ_FIRST(&all->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (!job->started) {
            end(job, fault, status_fail(STATUS_LIMIT, "%s", message));
        } else if (job->wait) {
            adapter_wait *wait = job->wait;
            job->wait = NULL;
            wait_fail(wait, fault, status_fail(STATUS_LIMIT, "%s", message));
        }
    }
}
