#include "daemon/cluster/node/local_weights.h"

#include "daemon/cluster/shared_config.h"
#include "daemon/cluster/weight_check.h"

typedef enum { VERSION_OPENING, VERSION_HASHING, VERSION_HELD, VERSION_FAILED } version_state;

struct local_version {
    uv_work_t work;
    LIST_ENTRY(local_version) link;
    local_weights *owner; /* NULL once it has been dropped while it was being opened */
    uint32_t number;
    version_state state;
    weight_check *hashing;

    /* A worker thread's while it is being opened. */
    const config *running;
    const config_sources *sources;
    char *update_name;
    config reloaded; /* the model points into it */
    served_model model;
    status error;
};

static void destroy(local_version *self) {
    if (self) {
        weight_check_close(self->hashing);
        served_model_close(&self->model);
        config_free(&self->reloaded);
        status_free(self->error);
        free(self->update_name);
        free(self);
    }
}

/* Answering. */

static void refuse(void *context, status cause) {
    local_version *self = context;
    self->state = VERSION_FAILED;
    weight_check_close(self->hashing);
    self->hashing = NULL;
    served_model_close(&self->model);
    log_error("cannot open the weights that node 0 asks for: %s", cause->message);
    node_link_send(self->owner->front,
                   &(message){MESSAGE_MANIFEST, .weights = {self->number, .failure = str_of(cause->message)}});
    status_free(cause);
}

static void on_hashed(void *context) {
    local_version *self = context;
    const spawn_site *site = self->owner->site;
    self->state = VERSION_HELD;
    weight_check_close(self->hashing);
    self->hashing = NULL;
    char *shared_config = shared_config_describe(site->settings, site->ranks, &self->model);
    weights_message answer = {self->number, .shared_config = str_of(shared_config),
                              .manifest = digest_manifest(self->model.digest)};
    node_link_send(self->owner->front, &(message){MESSAGE_MANIFEST, .weights = answer});
    free(shared_config);
}

static void await_hashes(local_version *self) {
    self->state = VERSION_HASHING;
    weight_check_callbacks verdicts = {self, .hashed = on_hashed, .doubted = refuse, .refused = refuse};
    self->hashing = weight_check_create(self->owner->loop, self->owner->site->settings, &self->model, &verdicts);
}

/* Opening. */

/* The front has confined the name to its own folder. Whatever it leads to here is served only if its hashes are the
 * front's. */
static status open_update(local_version *self) {
    const char *directory = self->running->model.update_directory;
    if (!directory) {
        return status_fail(STATUS_INVALID, "its model.update_directory is not set. Set it on every node, to the folder "
                                           "in which that node finds new weights");
    }
    config settings = *self->running;
    settings.model.path = arena_format(&self->reloaded.pool, "%s%s/%s", *directory == '/' ? "" : "./", directory,
                                       self->update_name); /* so that it is never taken for a hub id */
    settings.model.revision = NULL;
    return served_model_open(&self->model, &settings);
}

static status open_configured(local_version *self) {
    config next;
    TRY(config_reload(&next, self->sources, self->running));
    self->reloaded = next;
    return served_model_open(&self->model, &self->reloaded);
}

static void open_in_background(uv_work_t *work) {
    local_version *self = work->data;
    self->error = *self->update_name ? open_update(self) : open_configured(self);
}

static void on_opened(uv_work_t *work, int cancelled) {
    (void)cancelled;
    local_version *self = work->data;
    if (!self->owner) {
        destroy(self);
    } else if (self->error) {
        status cause = self->error;
        self->error = STATUS_OK;
        refuse(self, cause);
    } else {
        await_hashes(self);
    }
}

status local_weights_open_own(const served_model **out, local_weights *self) {
    self->spare = mem_alloc(1, sizeof *self->spare);
    *out = &self->spare->model;
    return served_model_open(&self->spare->model, self->site->settings);
}

void local_weights_open(local_weights *self, const weights_message *order) {
    local_version *added = self->spare;
    self->spare = NULL;
    if (order->update_name.len) {
        destroy(added); /* the front has moved on since the start */
        added = NULL;
    }
    bool is_open = added != NULL;
    added = is_open ? added : mem_alloc(1, sizeof *added);
    added->owner = self;
    added->number = order->version;
    LIST_INSERT_HEAD(&self->versions, added, link);
    if (is_open) {
        await_hashes(added);
        return;
    }
    added->running = self->site->settings;
    added->sources = self->sources;
    added->update_name = str_copy(order->update_name);
    added->work.data = added;
    uv_queue_work(self->loop, &added->work, open_in_background, on_opened);
}

/* Dropping. */

static local_version *find(const local_weights *self, uint64_t number) {
    local_version *version;
    LIST_FOREACH (version, &self->versions, link) {
        if (version->number == number) {
            break;
        }
    }
    return version;
}

static void drop(local_version *self) {
    LIST_REMOVE(self, link);
    self->owner = NULL;
    if (self->state != VERSION_OPENING) {
        destroy(self);
    }
}

void local_weights_drop(local_weights *self, uint64_t number) {
    local_version *version = find(self, number);
    if (version) {
        drop(version);
    }
}

void local_weights_close(local_weights *self) {
    destroy(self->spare);
    self->spare = NULL;
    for (local_version *version = LIST_FIRST(&self->versions), *next; version; version = next) {
        next = LIST_NEXT(version, link);
        drop(version);
    }
}

const served_model *local_weights_find(const local_weights *self, uint32_t number) {
    const local_version *version = find(self, number);
    return version && version->state == VERSION_HELD ? &version->model : NULL;
}

bool local_weights_has_several(const local_weights *self) {
    const local_version *newest = LIST_FIRST(&self->versions);
    return newest && LIST_NEXT(newest, link);
}
