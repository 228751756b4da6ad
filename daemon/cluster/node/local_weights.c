#include "daemon/cluster/node/local_weights.h"

#include "daemon/cluster/shared_config.h"
#include "daemon/cluster/weight_check.h"

typedef enum { VERSION_OPENING, VERSION_HASHING, VERSION_HELD, VERSION_FAILED } version_state;

struct local_version {
    uv_work_t work;
    LIST_ENTRY(local_version) link;
    local_weights *owner;
    uint32_t number;
    version_state state;
    served_model *model; /* `opened`, or the owner's first */
    weight_check *hashing;
    atomic_bool is_dropped;

    /* A worker thread's while it is being opened. */
    char *update_name;
    served_model opened;
    status error;
};

static void close_files(local_version *self) {
    weight_check_close(self->hashing);
    self->hashing = NULL;
    if (self->model == &self->opened) {
        served_model_close(self->model);
    } else {
        served_model_close_weights(self->model);
    }
}

static void destroy(local_version *self) {
    if (self->state != VERSION_FAILED) {
        close_files(self);
    }
    status_free(self->error);
    free(self->update_name);
    free(self);
}

/* Answering. */

static void refuse(void *context, status cause) {
    local_version *self = context;
    self->state = VERSION_FAILED;
    close_files(self);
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
    char *shared_config = shared_config_describe(site->settings, site->ranks, self->model);
    weights_message answer = {self->number, .shared_config = str_of(shared_config),
                              .manifest = digest_manifest(self->model->digest)};
    node_link_send(self->owner->front, &(message){MESSAGE_MANIFEST, .weights = answer});
    free(shared_config);
}

static void await_hashes(local_version *self) {
    self->state = VERSION_HASHING;
    weight_check_callbacks verdicts = {self, .hashed = on_hashed, .doubted = refuse, .refused = refuse};
    self->hashing = weight_check_create(self->owner->loop, self->owner->site->settings, self->model, &verdicts);
}

/* Opening. */

static status open_at(local_version *self, const char *path, const char *revision) {
    model_update wanted = {&self->owner->first, path, revision, self->number, .cancelled = &self->is_dropped};
    return served_model_open_update(&self->opened, self->owner->site->settings, &wanted);
}

/* The front has confined the name to its own folder. Whatever it leads to here is served only if its hashes are the
 * front's. */
static status open_update(local_version *self) {
    const char *directory = self->owner->site->settings->model.update_directory;
    if (!directory) {
        return status_fail(STATUS_INVALID, "its model.update_directory is not set. Set it on every node, to the folder "
                                           "in which that node finds new weights");
    }
    /* Spelt so that it is never taken for a hub id. */
    char *path = str_format("%s%s/%s", *directory == '/' ? "" : "./", directory, self->update_name);
    status error = open_at(self, path, NULL);
    free(path);
    return error;
}

static status open_configured(local_version *self) {
    config now;
    TRY(config_reload(&now, self->owner->sources, self->owner->site->settings));
    status error = open_at(self, now.model.path, now.model.revision);
    config_free(&now);
    return error;
}

static void open_in_background(uv_work_t *work) {
    local_version *self = work->data;
    self->error = *self->update_name ? open_update(self) : open_configured(self);
}

static void on_opened(uv_work_t *work, int cancelled) {
    (void)cancelled;
    local_version *self = work->data;
    if (self->is_dropped) {
        destroy(self);
    } else if (self->error) {
        status cause = self->error;
        self->error = STATUS_OK;
        refuse(self, cause);
    } else {
        await_hashes(self);
    }
}

status local_weights_open_first(local_weights *self) {
    return served_model_open(&self->first, self->site->settings);
}

void local_weights_open(local_weights *self, const weights_message *order) {
    local_version *added = mem_alloc(1, sizeof *added);
    added->owner = self;
    added->number = order->version;
    LIST_INSERT_HEAD(&self->versions, added, link);
    bool is_first_order = !self->has_been_asked;
    self->has_been_asked = true;
    if (is_first_order && order->update_name.len == 0) {
        added->model = &self->first;
        await_hashes(added);
        return;
    }
    if (is_first_order) {
        served_model_close_weights(&self->first); /* the front has moved on since it started */
    }
    added->model = &added->opened;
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
    self->is_dropped = true;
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

void local_weights_drop_all(local_weights *self) {
    for (local_version *version = LIST_FIRST(&self->versions), *next; version; version = next) {
        next = LIST_NEXT(version, link);
        drop(version);
    }
}

void local_weights_close(local_weights *self) {
    served_model_close(&self->first);
}

const served_model *local_weights_find(const local_weights *self, uint32_t number) {
    const local_version *version = find(self, number);
    return version && version->state == VERSION_HELD ? version->model : NULL;
}

bool local_weights_has_several(const local_weights *self) {
    const local_version *newest = LIST_FIRST(&self->versions);
    return newest && LIST_NEXT(newest, link);
}
