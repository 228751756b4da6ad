#include "daemon/front/adapters/internal.h"

#include "daemon/net/handle.h"

void wait_succeed(adapter_wait *wait, adapter *found) {
    wait->job = NULL;
    wait->done(wait->context, found ? adapter_hold(found) : NULL, (api_fault){0}, STATUS_OK);
}

void wait_fail(adapter_wait *wait, api_fault fault, status error) {
    wait->job = NULL;
    wait->done(wait->context, NULL, fault, error);
}

static void on_wake(uv_async_t *wake) {
    loader *self = wake->data;
    if (!self->closing) {
        first_uses_advance(self);
        orders_advance(self);
        rebases_advance(self);
    } else if (self->jobs == 0 && !self->orders.is_writing) {
        first_uses_free(self);
        handle_close_and_free(&self->wake);
    }
}

static void on_room_freed(void *context) {
    loader *self = context;
    if (self->jobs > 0) {
        uv_async_send(&self->wake);
    }
}

static void on_state_changed(void *context) {
    loader *self = context;
    self->orders.has_reloaded = true;
    uv_async_send(&self->wake);
}

loader *loader_create(registry *adapters, configured_adapters *configured, const deployments *weights,
                      const api_model *model, const api_model *public_model) {
    loader *self = mem_alloc(1, sizeof *self);
    self->adapters = adapters;
    self->configured = configured;
    self->weights = weights;
    self->reader = configured->reader;
    self->reader.cancelled = &self->closing;
    self->model = model;
    self->public_model = public_model;
    first_uses_init(self);
    orders_init(self);
    TAILQ_INIT(&self->rebases.waits);
    uv_async_init(adapters->loop, &self->wake, on_wake);
    self->wake.data = self;
    adapters->room_freed = on_room_freed;
    configured->state_changed = on_state_changed;
    adapters->context = configured->context = self;
    return self;
}

void loader_close(loader *self, api_fault fault, const char *message) {
    if (!self) {
        return;
    }
    self->closing = true;
    self->adapters->room_freed = NULL;
    self->configured->state_changed = NULL;
    first_uses_close(self, fault, message);
    orders_close(self, fault, message);
    rebases_close(self, fault, message);
    uv_async_send(&self->wake);
}

void loader_cancel(adapter_wait *wait) {
    if (wait->job) {
        wait->leave(wait);
        wait->job = NULL;
    }
}

loader_counts loader_count(const loader *self) {
    return (loader_counts){self->jobs, self->reads, self->configured->state.lost};
}
