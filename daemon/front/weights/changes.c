#include "daemon/front/weights/changes.h"

#include <pthread.h>

#include "daemon/cluster/update_folder.h"
#include "daemon/front/service.h"
#include "daemon/front/thread_job.h"

struct change_order {
    changes *owner;
    change_request request; /* owns its texts */
    TAILQ_ENTRY(change_order) link;
    uint64_t began_ns;
    bool is_opening; /* meanwhile the rest belongs to a thread */

    deployment *opened; /* until it becomes the incoming one */
    model_update update;
    update_folder folder;
    bool awaits_hash;
    status error;
};

static double seconds_of(const change_order *order) {
    return (double)(uv_hrtime() - order->began_ns) / 1e9;
}

static void answer(change_order *order, api_fault fault, status error) {
    void (*done)(void *, api_fault, status) = order->request.done;
    changes_forget(order);
    if (done) {
        done(order->request.context, fault, error);
    } else {
        status_free(error);
    }
}

static void destroy(change_order *order) {
    changes *self = order->owner;
    TAILQ_REMOVE(&self->orders, order, link);
    self->order_count--;
    deployment_release(order->opened);
    free(order->folder.path);
    free(order->folder.root);
    free((char *)order->request.revision);
    free((char *)order->request.path);
    free(order);
}

static void end(change_order *order, api_fault fault, status error) {
    order->owner->is_busy = false;
    uv_async_send(&order->owner->wake);
    answer(order, fault, error);
    destroy(order);
}

static void abort_requests(const change_order *order, const char *reason) {
    if (order->request.aborts) {
        completions_fail_all(&order->owner->service->completions, (api_fault){503, NULL, "request_aborted"}, reason);
    }
}

/* Updating. */

static void end_update(change_order *order, status error) {
    changes *self = order->owner;
    deployments *weights = &self->weights;
    deployment *unused = weights->incoming;
    if (!error) {
        unused = weights->serving;
        weights->serving = weights->incoming;
        service_show_weights(self->service, self->settings);
        log_info("the weights are now %s, from %s; the update took %.1f s",
                 api_fingerprint_of(weights->serving->model.content_hash).text, weights->serving->root,
                 seconds_of(order));
    } else if (order->request.is_confined) {
        log_warning("the weights were not updated: %s", error->message); /* a reload logs its own refusal */
    }
    weights->incoming = NULL;
    weights->is_rolling = false;
    loader_end_update(self->service->loader);
    deployment_release(unused);
    end(order, (api_fault){400, "model_path", "invalid_weights"}, error);
}

static void refuse_update(change_order *order, status error) {
    order->owner->refusals++;
    end_update(order, error);
}

static void on_adapters_ready(void *context, status error) {
    change_order *order = context;
    changes *self = order->owner;
    if (error) {
        refuse_update(order, error);
        return;
    }
    abort_requests(order, "The operator has ended this request, to change the model's weights. Send it again.");
    self->weights.is_rolling = true;
    router_update(self->service->router, &self->weights.incoming->model, order->folder.name);
}

static status open_model(change_order *order) {
    const config *settings = order->owner->settings;
    served_model *model = &order->opened->model;
    if (order->request.is_confined) {
        TRY(update_folder_find(&order->folder, settings->model.update_directory, order->request.path));
        order->update.path = order->folder.path;
        free(order->opened->root);
        order->opened->root = str_copy(str_of(order->folder.path));
    }
    TRY(served_model_open_update(model, settings, &order->update));
    TRY(order->request.is_confined ? update_folder_confirm(&order->folder, model) : STATUS_OK);
    return order->awaits_hash ? digest_wait(model->digest, order->update.cancelled) : STATUS_OK;
}

static void open_in_background(void *context) {
    change_order *order = context;
    pthread_setname_np(pthread_self(), "update");
    order->error = open_model(order);
}

static void on_opened(void *context) {
    change_order *order = context;
    changes *self = order->owner;
    order->is_opening = false;
    if (self->is_stopping) {
        status_free(order->error);
        destroy(order);
    } else if (order->error) {
        refuse_update(order, order->error);
    } else {
        order->opened->model.notes->is_spent = order->awaits_hash;
        self->weights.incoming = order->opened;
        order->opened = NULL;
        loader_prepare_update(self->service->loader, on_adapters_ready, order);
    }
}

/* Awake, the weights are hashed while the ranks load them. Asleep, nobody else would wait for the hash that names them.
 */
static void begin_update(change_order *order) {
    changes *self = order->owner;
    log_info("opening new weights");
    order->opened = deployment_new(self->wake.loop, order->request.path);
    order->update = (model_update){.first = &self->weights.first->model,
                                   .path = order->request.path,
                                   .revision = order->request.revision,
                                   .number = ++self->versions,
                                   .tokenizer_hash = self->weights.serving->model.tokenizer_hash,
                                   .cancelled = &self->is_stopping};
    order->awaits_hash = self->is_asleep;
    order->is_opening = true;
    thread_job_start(self->wake.loop, open_in_background, on_opened, order);
}

/* Sleeping and waking. */

status changes_check_awake(const changes *self, api_fault *fault, bool can_wait) {
    bool will_wake = false;
    const change_order *order;
    TAILQ_FOREACH (order, &self->orders, link) {
        will_wake |= order->request.kind == ORDER_WAKE;
    }
    if (!self->is_asleep || (can_wait && will_wake)) {
        return STATUS_OK;
    }
    *fault = (api_fault){503, NULL, "model_asleep"};
    return status_fail(STATUS_LIMIT, will_wake ? "The model is waking up."
                                               : "The model is asleep, until an operator posts to /wake_up.");
}

static void abort_for_sleep(const change_order *order) {
    abort_requests(order, "The operator has ended this request, to put the model to sleep.");
}

static void begin_sleep(change_order *order) {
    changes *self = order->owner;
    self->is_asleep = true;
    abort_for_sleep(order);
    router_sleep(self->service->router);
}

static void end_wake(change_order *order, status error) {
    changes *self = order->owner;
    self->is_asleep = error != STATUS_OK;
    error = status_context(error, "The ranks could not start, so the model is still asleep");
    if (error) {
        log_error("%s", error->message);
    }
    end(order, (api_fault){503, NULL, "wake_up_failed"}, error);
    api_fault fault;
    status asleep = changes_check_awake(self, &fault, true);
    if (asleep) {
        completions_fail_all(&self->service->completions, fault, asleep->message); /* those that waited for it */
        status_free(asleep);
    }
}

/* The queue. */

static void on_wake(uv_async_t *wake) {
    changes *self = wake->data;
    change_order *order = TAILQ_FIRST(&self->orders);
    if (!order || self->is_busy || self->is_stopping) {
        return;
    }
    self->is_busy = true;
    order->began_ns = uv_hrtime();
    if (order->request.kind == ORDER_UPDATE) {
        begin_update(order);
    } else if (order->request.kind == ORDER_SLEEP) {
        begin_sleep(order);
    } else {
        router_wake(self->service->router);
    }
}

void changes_on_changed(changes *self, status error) {
    change_order *order = TAILQ_FIRST(&self->orders);
    if (order->request.kind == ORDER_UPDATE) {
        end_update(order, error);
    } else if (order->request.kind == ORDER_WAKE) {
        end_wake(order, error);
    } else {
        end(order, (api_fault){0}, error);
    }
}

static const char *copy_of(const char *text) {
    return text ? str_copy(str_of(text)) : NULL;
}

change_order *changes_add(changes *self, const change_request *request) {
    change_order *order = mem_alloc(1, sizeof *order);
    *order = (change_order){.owner = self, .request = *request};
    order->request.path = copy_of(request->path);
    order->request.revision = copy_of(request->revision);
    TAILQ_INSERT_TAIL(&self->orders, order, link);
    self->order_count++;
    /* The order under way may be waiting for those very requests, and cannot be called off. */
    if (request->kind == ORDER_SLEEP && self->is_busy) {
        abort_for_sleep(order);
    }
    uv_async_send(&self->wake);
    return order;
}

void changes_forget(change_order *order) {
    order->request.done = NULL;
}

void changes_init(changes *self, struct service *owner, uv_loop_t *loop, const config *settings) {
    deployment *first = deployment_new(loop, settings->model.path);
    *self = (changes){.weights = {first, first}, .service = owner, .settings = settings};
    TAILQ_INIT(&self->orders);
    uv_async_init(loop, &self->wake, on_wake);
    self->wake.data = self;
}

/* An incoming deployment stays, since the router may use it until it has stopped. */
void changes_stop(changes *self, api_fault fault, const char *message) {
    self->is_stopping = true;
    for (change_order *order = TAILQ_FIRST(&self->orders), *next; order; order = next) {
        next = TAILQ_NEXT(order, link);
        answer(order, fault, status_fail(STATUS_LIMIT, "%s", message));
        if (!order->is_opening) {
            destroy(order);
        }
    }
}

void changes_close(changes *self) {
    uv_close((uv_handle_t *)&self->wake, NULL);
}
