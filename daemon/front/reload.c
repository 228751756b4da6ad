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

static void remove_adapters(registry *adapters, const config *next) {
    map kept = {0};
    VEC_EACH (wanted, &next->adapters) {
        map_put(&kept, str_of(wanted->name), wanted);
    }
    for (size_t index = adapters->listed.count; index-- > 0;) {
        adapter *listed = adapters->listed.items[index];
        if (listed->source == ADAPTER_FROM_CONFIG && !map_get(&kept, str_of(listed->name))) {
            log_info("unloaded adapter \"%s\"", listed->name);
            registry_remove(adapters, listed);
        }
    }
    map_free(&kept);
}

static void add_adapter(registry *adapters, const config_adapter *wanted, adapter_content *content) {
    const adapter *listed = registry_find(adapters, str_of(wanted->name));
    if (listed && listed->source == ADAPTER_FROM_CONFIG && strcmp(listed->path, wanted->path) == 0 &&
        memcmp(listed->version->content.packed.hash, content->packed.hash, PACKED_HASH_BYTES) == 0) {
        return;
    }
    registry_add(adapters, wanted->name, wanted->path, ADAPTER_FROM_CONFIG, content);
    log_info("loaded adapter \"%s\" from %s", wanted->name, wanted->path);
}

static void apply(reload *self) {
    service *target = self->service;
    log_configure(&self->next.log);
    access_apply(&target->access, &self->access);
    target->drain_seconds = self->next.server.drain_seconds;
    remove_adapters(&target->adapters, &self->next);
    for (size_t index = 0; index < self->contents.count; index++) {
        add_adapter(&target->adapters, &self->next.adapters.items[index], &self->contents.items[index]);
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
