#include "daemon/front/adapters/loader.h"

#include <pthread.h>
#include <string.h>

#include "daemon/net/handle.h"

enum { MAX_PENDING_ORDERS = 4096 };

/* A first use passes through two lanes, so that a mistyped name is not kept waiting behind reads. */
typedef enum { LANE_LOOK, LANE_FIRST_USE, LANE_ORDER, LANE_COUNT } lane_kind;

static const size_t LANE_THREADS[LANE_COUNT] = {[LANE_LOOK] = 1, [LANE_FIRST_USE] = 2, [LANE_ORDER] = 2};

typedef struct loader_job {
    loader *owner;
    lane_kind lane;
    TAILQ_ENTRY(loader_job) link;
    TAILQ_HEAD(, adapter_wait) waits;
    char *name, *path;
    bool in_place, started;
    pthread_t thread;
    /* The thread's, until `ended`. */
    atomic_bool ended;
    bool exists;
    adapter_content content;
    status error;
} loader_job;

typedef struct {
    TAILQ_HEAD(, loader_job) jobs; /* those that have a thread come first */
    size_t count, running;
} lane;

struct loader {
    uv_async_t wake;
    registry *adapters;
    adapter_reader reader;
    const api_model *model;
    lane lanes[LANE_COUNT];
    map first_uses; /* by name */
    size_t max_lasting_bytes;
    uint64_t reads;
    atomic_bool closing;
};

/* Jobs. */

static void enter_lane(loader_job *job, lane_kind kind) {
    lane *queue = &job->owner->lanes[kind];
    job->lane = kind;
    job->started = false;
    job->ended = false;
    TAILQ_INSERT_TAIL(&queue->jobs, job, link);
    queue->count++;
    uv_async_send(&job->owner->wake);
}

static void leave_lane(loader_job *job) {
    lane *queue = &job->owner->lanes[job->lane];
    TAILQ_REMOVE(&queue->jobs, job, link);
    queue->count--;
    queue->running -= job->started;
}

static loader_job *create_job(loader *self, lane_kind kind, const char *name, const char *path) {
    loader_job *job = mem_alloc(1, sizeof *job);
    job->owner = self;
    job->name = str_copy(str_of(name));
    job->path = str_copy(str_of(path));
    TAILQ_INIT(&job->waits);
    enter_lane(job, kind);
    return job;
}

static void destroy_job(loader_job *job) {
    leave_lane(job);
    if (job->lane != LANE_ORDER) {
        map_remove(&job->owner->first_uses, str_of(job->name));
    }
    status_free(job->error);
    free(job->content.packed.bytes);
    free(job->path);
    free(job->name);
    free(job);
}

static void join_job(loader_job *job, adapter_wait *wait) {
    wait->job = job;
    TAILQ_INSERT_TAIL(&job->waits, wait, link);
}

static void end_waits(loader_job *job, adapter *found, api_fault fault, const char *message) {
    for (adapter_wait *wait; (wait = TAILQ_FIRST(&job->waits));) {
        TAILQ_REMOVE(&job->waits, wait, link);
        wait->job = NULL;
        wait->done(wait->context, found ? adapter_hold(found) : NULL, fault,
                   found ? STATUS_OK : status_fail(STATUS_INVALID, "%s", message));
    }
}

static void succeed(loader_job *job, adapter *found) {
    end_waits(job, found, (api_fault){0}, NULL);
    destroy_job(job);
}

static void refuse(loader_job *job, api_fault fault, status error) {
    end_waits(job, NULL, fault, error->message);
    status_free(error);
    destroy_job(job);
}

static void refuse_unknown(loader_job *job) {
    api_fault fault;
    status error = api_model_unknown(&fault, job->owner->model, str_of(job->name));
    refuse(job, fault, error);
}

static void *work(void *context) {
    loader_job *job = context;
    loader *self = job->owner;
    pthread_setname_np(pthread_self(), "adapter");
    if (job->lane == LANE_LOOK) {
        job->exists = adapter_is_in_directory(&self->reader, job->name);
    } else {
        job->error = adapter_read_confined(&job->content, &self->reader, job->name, job->path);
    }
    job->ended = true;
    uv_async_send(&self->wake);
    return NULL;
}

/* Starting them. */

static status check_order(api_fault *fault, const loader_job *job) {
    const registry *adapters = job->owner->adapters;
    const adapter *listed = registry_find(adapters, str_of(job->name));
    if (listed && !job->in_place) {
        *fault = (api_fault){400, "lora_name", "adapter_already_loaded"};
        return status_fail(STATUS_INVALID,
                           "The adapter '%s' has already been loaded. To replace it, set 'load_inplace' to true.",
                           job->name);
    }
    if (!listed && adapters->lasting >= REGISTRY_MAX_LASTING) {
        return api_refuse(fault, "lora_name", "%d adapters are loaded already. Unload one first.",
                          REGISTRY_MAX_LASTING);
    }
    return STATUS_OK;
}

static void start(loader_job *job) {
    loader *self = job->owner;
    api_fault fault;
    status error = job->lane == LANE_ORDER ? check_order(&fault, job) : STATUS_OK;
    int code = error ? 0 : pthread_create(&job->thread, NULL, work, job);
    if (code) {
        fault = (api_fault){429, NULL, "server_busy"};
        error = status_fail(STATUS_LIMIT, "No thread can be started to read the adapter: %s.", strerror(code));
    }
    if (error) {
        refuse(job, fault, error);
        return;
    }
    job->started = true;
    self->lanes[job->lane].running++;
    self->reads += job->lane != LANE_LOOK;
}

static bool must_wait(const loader_job *job) {
    const lane *queue = &job->owner->lanes[job->lane];
    if (queue->running == LANE_THREADS[job->lane]) {
        return true;
    }
    for (const loader_job *earlier = TAILQ_FIRST(&queue->jobs); earlier != job; earlier = TAILQ_NEXT(earlier, link)) {
        if (strcmp(earlier->name, job->name) == 0) {
            return true;
        }
    }
    return job->lane == LANE_FIRST_USE && !registry_make_room(job->owner->adapters);
}

/* Finishing them. */

/* What it replaces is not counted, so that a full server can still take a new version. */
static status check_host_memory(api_fault *fault, const loader_job *job) {
    const loader *self = job->owner;
    size_t others =
        self->adapters->lasting_bytes - adapter_lasting_bytes(registry_find(self->adapters, str_of(job->name)));
    if (others + job->content.packed.size <= self->max_lasting_bytes) {
        return STATUS_OK;
    }
    return api_refuse(fault, "lora_path",
                      "The adapter takes %.1f MiB of host memory, and the loaded ones hold %.1f of %zu MiB "
                      "(lora.host_memory_mb). Unload one first.",
                      (double)job->content.packed.size / (double)MIB, (double)others / (double)MIB,
                      self->max_lasting_bytes / MIB);
}

static void finish_order(loader_job *job) {
    status error = job->error;
    job->error = STATUS_OK;
    if (error) {
        log_warning("%s", error->message);
        bool absent = error->code == STATUS_NOT_FOUND;
        refuse(job, (api_fault){absent ? 404 : 400, "lora_path", absent ? "adapter_not_found" : "invalid_adapter"},
               error);
        return;
    }
    api_fault fault;
    error = check_host_memory(&fault, job);
    if (error) {
        refuse(job, fault, error);
        return;
    }
    loader *self = job->owner;
    adapter *added = registry_add(self->adapters, job->name, job->path, ADAPTER_FROM_API, &job->content);
    log_info("loaded adapter \"%s\" from %s", job->name, job->path);
    /* Those who wait to have this name read from the directory need wait no longer. */
    loader_job *first_use = map_get(&self->first_uses, str_of(job->name));
    if (first_use) {
        end_waits(first_use, added, (api_fault){0}, NULL);
    }
    if (first_use && !first_use->started) {
        destroy_job(first_use);
    }
    succeed(job, added);
}

static void finish_first_use(loader_job *job) {
    registry *adapters = job->owner->adapters;
    adapter *listed = registry_find(adapters, str_of(job->name));
    status error = job->error;
    if (listed) {
        succeed(job, listed);
    } else if (error && error->code == STATUS_NOT_FOUND) {
        refuse_unknown(job);
    } else if (error) {
        job->error = STATUS_OK;
        log_warning("%s", error->message);
        refuse(job, (api_fault){400, "model", "invalid_adapter"}, error);
    } else {
        log_debug("loaded adapter \"%s\" on first use", job->name);
        succeed(job, registry_add(adapters, job->name, job->path, ADAPTER_FROM_FIRST_USE, &job->content));
    }
}

static void finish(loader_job *job) {
    pthread_join(job->thread, NULL);
    if (job->owner->closing || (job->lane == LANE_LOOK && TAILQ_EMPTY(&job->waits))) {
        destroy_job(job);
    } else if (job->lane == LANE_ORDER) {
        finish_order(job);
    } else if (job->lane == LANE_FIRST_USE) {
        finish_first_use(job);
    } else if (job->exists) {
        leave_lane(job);
        enter_lane(job, LANE_FIRST_USE);
    } else {
        refuse_unknown(job);
    }
}

static void advance(lane *queue) {
    for (loader_job *job = TAILQ_FIRST(&queue->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (job->started && job->ended) {
            finish(job);
        } else if (!job->started && must_wait(job)) {
            return;
        } else if (!job->started) {
            start(job);
        }
    }
}

static void on_wake(uv_async_t *wake) {
    loader *self = wake->data;
    for (lane *queue = self->lanes; queue != self->lanes + LANE_COUNT; queue++) {
        advance(queue);
    }
    if (self->closing && loader_count(self).pending == 0) {
        map_free(&self->first_uses);
        handle_close_and_free(&self->wake);
    }
}

static void on_room_freed(void *context) {
    loader *self = context;
    if (self->lanes[LANE_FIRST_USE].count > 0) {
        uv_async_send(&self->wake);
    }
}

/* The interface. */

static size_t host_memory_limit(const config *settings) {
    if (settings->lora.host_memory_mb > 0) {
        return (size_t)settings->lora.host_memory_mb * MIB;
    }
    uint64_t total = uv_get_total_memory(), allowed = uv_get_constrained_memory();
    return (allowed > 0 ? MIN_OF(allowed, total) : total) / 4;
}

loader *loader_create(registry *adapters, const adapter_reader *reader, const api_model *model) {
    loader *self = mem_alloc(1, sizeof *self);
    self->adapters = adapters;
    self->reader = *reader;
    self->reader.cancelled = &self->closing;
    self->model = model;
    self->max_lasting_bytes = host_memory_limit(reader->settings);
    for (lane *queue = self->lanes; queue != self->lanes + LANE_COUNT; queue++) {
        TAILQ_INIT(&queue->jobs);
    }
    uv_async_init(adapters->loop, &self->wake, on_wake);
    self->wake.data = self;
    adapters->room_freed = on_room_freed;
    adapters->context = self;
    return self;
}

void loader_close(loader *self, api_fault fault, const char *message) {
    if (!self) {
        return;
    }
    self->closing = true;
    self->adapters->room_freed = NULL;
    for (lane *queue = self->lanes; queue != self->lanes + LANE_COUNT; queue++) {
        for (loader_job *job = TAILQ_FIRST(&queue->jobs), *next; job; job = next) {
            next = TAILQ_NEXT(job, link);
            end_waits(job, NULL, fault, message);
            if (!job->started) {
                destroy_job(job);
            }
        }
    }
    uv_async_send(&self->wake);
}

void loader_find(loader *self, const char *name, adapter_wait *wait) {
    adapter *listed = registry_find(self->adapters, str_of(name));
    if (listed) {
        wait->done(wait->context, adapter_hold(listed), (api_fault){0}, STATUS_OK);
        return;
    }
    if (!self->reader.settings->lora.directory) {
        api_fault fault;
        status error = api_model_unknown(&fault, self->model, str_of(name));
        wait->done(wait->context, NULL, fault, error);
        return;
    }
    loader_job *job = map_get(&self->first_uses, str_of(name));
    if (!job) {
        job = create_job(self, LANE_LOOK, name, name);
        map_put(&self->first_uses, str_of(name), job);
    }
    join_job(job, wait);
}

void loader_load(loader *self, const api_adapter_order *order, adapter_wait *wait) {
    if (self->lanes[LANE_ORDER].count >= MAX_PENDING_ORDERS) {
        wait->done(
            wait->context, NULL, (api_fault){429, NULL, "queue_full"},
            status_fail(STATUS_LIMIT, "%d adapters are waiting to be loaded. Try again shortly.", MAX_PENDING_ORDERS));
        return;
    }
    loader_job *job = create_job(self, LANE_ORDER, order->name.text, order->path);
    job->in_place = order->in_place;
    join_job(job, wait);
}

void loader_cancel(adapter_wait *wait) {
    loader_job *job = wait->job;
    if (!job) {
        return;
    }
    TAILQ_REMOVE(&job->waits, wait, link);
    wait->job = NULL;
    /* A read under way goes on, or a client that gives up sooner than it takes would never be served. */
    if (job->lane != LANE_ORDER && !job->started && TAILQ_EMPTY(&job->waits)) {
        destroy_job(job);
    }
}

loader_counts loader_count(const loader *self) {
    loader_counts counts = {.reads = self->reads};
    for (const lane *queue = self->lanes; queue != self->lanes + LANE_COUNT; queue++) {
        counts.pending += queue->count;
    }
    return counts;
}
