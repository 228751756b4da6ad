#include "daemon/front/reload.h"

#include <string.h>

#include "daemon/systemd/notify.h"

static status prepare(reload *self) {
    TRY(config_reload(&self->next, self->sources, self->running));
    /* Nothing changes the rules in force until this reload ends. */
    TRY(access_prepare(&self->access, &self->next, self->bound, &self->service->access));
    VEC_EACH (wanted, &self->next.adapters) {
        adapter_content content;
        TRY(adapter_read_configured(&content, &self->reader, wanted));
        VEC_PUSH(&self->contents, content);
    }
    return STATUS_OK;
}

static void on_worker(uv_work_t *work) {
    reload *self = work->data;
    self->error = prepare(self);
}

/* What the config last said of a name. Orders through the API may have changed the name since. */
typedef struct {
    char *name, *path;
    uint8_t hash[PACKED_HASH_BYTES];
} applied_adapter;

static void free_applied(applied_adapter *known) {
    free(known->path);
    free(known->name);
    free(known);
}

static void remove_adapters(reload *self) {
    registry *adapters = &self->service->adapters;
    map kept = {0};
    VEC_EACH (wanted, &self->next.adapters) {
        applied_adapter *known = map_remove(&self->applied, str_of(wanted->name));
        if (known) {
            map_put(&kept, str_of(known->name), known);
        }
    }
    applied_adapter *dropped;
    for (size_t cursor = 0; (dropped = map_next(&self->applied, &cursor));) {
        adapter *listed = registry_find(adapters, str_of(dropped->name));
        if (listed && listed->source == ADAPTER_FROM_CONFIG) {
            log_info("unloaded adapter \"%s\"", listed->name);
            registry_remove(adapters, listed);
        }
    }
    reload_free(self);
    self->applied = kept;
}

void reload_apply_adapter(reload *self, const config_adapter *wanted, adapter_content *content) {
    applied_adapter *known = map_get(&self->applied, str_of(wanted->name));
    if (!known) {
        known = mem_alloc(1, sizeof *known);
        known->name = str_copy(str_of(wanted->name));
        map_put(&self->applied, str_of(known->name), known);
    } else if (strcmp(known->path, wanted->path) == 0 &&
               memcmp(known->hash, content->packed.hash, PACKED_HASH_BYTES) == 0) {
        return;
    }
    free(known->path);
    known->path = str_copy(str_of(wanted->path));
    memcpy(known->hash, content->packed.hash, PACKED_HASH_BYTES);
    registry_add(&self->service->adapters, wanted->name, wanted->path, ADAPTER_FROM_CONFIG, content);
    log_info("loaded adapter \"%s\" from %s", wanted->name, wanted->path);
}

static void apply(reload *self) {
    service *target = self->service;
    log_configure(&self->next.log);
    access_apply(&target->access, &self->access);
    target->drain_seconds = self->next.server.drain_seconds;
    remove_adapters(self);
    for (size_t index = 0; index < self->contents.count; index++) {
        reload_apply_adapter(self, &self->next.adapters.items[index], &self->contents.items[index]);
    }
}

static void clear(reload *self) {
    status_free(self->error);
    VEC_EACH (content, &self->contents) {
        free(content->packed.bytes);
    }
    VEC_FREE(&self->contents);
    access_free(&self->access);
    config_free(&self->next);
    self->busy = false;
}

static void begin_if_due(reload *self);

static void on_prepared(uv_work_t *work, int cancelled) {
    (void)cancelled;
    reload *self = work->data;
    if (!self->closed) {
        if (!self->error) {
            apply(self);
        }
        notify_reloaded(self->error ? self->error->message : NULL);
    }
    clear(self);
    begin_if_due(self);
}

static void begin_if_due(reload *self) {
    if (self->wanted && self->allowed && !self->busy && !self->closed) {
        self->wanted = false;
        self->busy = true;
        self->work.data = self;
        notify_reloading();
        uv_queue_work(self->loop, &self->work, on_worker, on_prepared);
    }
}

void reload_request(reload *self) {
    log_reopen();
    if (!self->allowed && !self->closed) {
        log_info("the config will be reloaded once the model is ready");
    }
    self->wanted = true;
    begin_if_due(self);
}

void reload_allow(reload *self, const adapter_reader *reader) {
    self->reader = *reader;
    self->reader.cancelled = &self->closed;
    self->allowed = true;
    begin_if_due(self);
}

void reload_close(reload *self) {
    self->closed = true;
}

void reload_free(reload *self) {
    applied_adapter *known;
    for (size_t cursor = 0; (known = map_next(&self->applied, &cursor));) {
        free_applied(known);
    }
    map_free(&self->applied);
}
