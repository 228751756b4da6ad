#include "daemon/front/front.h"

#include <malloc.h>
#include <signal.h>
#include <sodium.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "daemon/cluster/served_model.h"
#include "daemon/front/http/server.h"
#include "daemon/front/reload.h"
#include "daemon/front/routes.h"
#include "daemon/front/systemd_status.h"
#include "daemon/systemd/listener.h"
#include "daemon/systemd/notify.h"

/* For the requests that run, and for idle connections. */
enum { CONNECTIONS_BEYOND_QUEUE = 12288 };
/* For the last replies and the worker threads, once the ranks are gone. */
enum { LEAVING_MS = 5000 };

static const int SIGNALS[] = {SIGTERM, SIGINT, SIGHUP};

typedef struct {
    const config *settings;
    uv_loop_t loop;
    uv_signal_t signals[COUNT_OF(SIGNALS)];
    uv_timer_t leaving;
    uint64_t started_ns;
    net_address address;
    http_server *server;
    /* A worker thread fills the next three. */
    uv_work_t opening;
    served_model *model; /* the first deployment's */
    placement ranks;
    configured_adapters adapters;
    service service;
    reload reload;
    systemd_status systemd_status;
    status error;
} front;

static void on_request(void *context, http_exchange *exchange) {
    routes_handle(context, exchange);
}

/* A read of a pipe or of a dead mount cannot be interrupted, and exit() would wait for its thread too. */
static void on_left_late(uv_timer_t *timer) {
    const front *self = timer->data;
    log_warning("a worker thread is still busy, perhaps with a file that does not answer; exiting without it");
    if (self->error) {
        log_error("%s", self->error->message);
    }
    log_flush();
    _exit(self->error ? EXIT_FAILURE : EXIT_SUCCESS);
}

static void leave_loop(front *self) {
    uv_timer_init(&self->loop, &self->leaving);
    self->leaving.data = self;
    uv_timer_start(&self->leaving, on_left_late, LEAVING_MS, 0);
    uv_unref((uv_handle_t *)&self->leaving);
    startup_queue_close(&self->service.startup_queue, on_request, &self->service);
    http_server_stop(self->server);
    completions_close(&self->service.completions);
    changes_close(&self->service.changes);
    drain_close(&self->service.drain);
    reload_close(&self->reload);
    systemd_status_close(&self->systemd_status);
    for (size_t i = 0; i < COUNT_OF(self->signals); i++) {
        /* Still caught, so that one more cannot change the exit status. */
        uv_unref((uv_handle_t *)&self->signals[i]);
    }
}

static void end_requests(front *self, world_state state) {
    self->service.state = state;
    drain_skip(&self->service.drain);
    startup_queue_close(&self->service.startup_queue, on_request, &self->service);
    reload_keys_only(&self->reload);
    api_fault fault;
    status reason = service_unavailable(&self->service, &fault);
    completions_fail_all(&self->service.completions, fault, reason->message);
    changes_stop(&self->service.changes, fault, reason->message);
    loader_close(self->service.loader, fault, reason->message);
    self->service.loader = NULL;
    status_free(reason);
}

static const char *url_scheme(const front *self) {
    return self->service.access.tls ? "https" : "http";
}

static void log_ready(const front *self) {
    const api_model *model = &self->service.model;
    const router_status *ranks = router_get_status(self->service.router);
    bool chat = chat_template_source(model->chat->template).ptr;
    if (self->model->sampling_defaults.len > 0) {
        log_info("requests default to %s (model.generation_config)", self->model->sampling_defaults.ptr);
    }
    log_info("serving %s on %d %s rank%s, with a context of %d tokens", model->names[0], ranks->rank_count,
             ranks->backend, ranks->rank_count == 1 ? "" : "s", model->max_context);
    log_info("ready after %.1f s; try: curl %s://%s/v1/%s%s -H 'Content-Type: application/json' -d '{%s, "
             "\"max_tokens\": %d}'",
             (double)(uv_hrtime() - self->started_ns) / 1e9, url_scheme(self), address_format(&self->address).text,
             chat ? "chat/completions" : "completions",
             self->service.access.files[KEYS_API].path ? " -H \"Authorization: Bearer $KEY\"" : "",
             chat ? "\"messages\": [{\"role\": \"user\", \"content\": \"Why is the sky blue?\"}]"
                  : "\"prompt\": \"The sky is blue because\"",
             MIN_OF(64, model->max_context / 2));
}

/* A model that was given no name is called by its path, which only operators are to see. Either name works for
 * everyone, so a client keeps working whichever key it is given. */
static void hide_paths(service *target, const config *settings) {
    api_model *shown = &target->public_model;
    *shown = target->model;
    service_show_weights(target, settings);
    if (strcmp(shown->names[0], settings->model.public_name) != 0) {
        shown->unlisted_name = shown->names[0];
        shown->names = &settings->model.public_name;
        target->model.unlisted_name = settings->model.public_name;
    }
}

static void on_ready(void *context, const plan_limits *limits) {
    front *self = context;
    const config *settings = self->settings;
    self->service.grammars = CHECKED_GRAMMARS_EMPTY;
    self->service.responses = response_store_new();
    self->service.model = (api_model){
        .names = settings->model.names.items,
        .name_count = settings->model.names.count,
        .created = time(NULL),
        .tokenizer = self->model->tokenizer,
        .chat = &self->model->chat,
        .generation_config = self->model->generation_config,
        .stop_tokens = &self->model->stop_tokens,
        .grammars = &self->service.grammars,
        .responses = self->service.responses,
        .vocab_size = self->model->architecture->spec.vocab_size,
        .max_context = limits->max_context,
        .embedder = self->model->embedder,
        .only_embeds = self->model->architecture->lacks_head,
        .has_adapters = settings->engine.has_adapters,
        .defers_adapters = true,
    };
    hide_paths(&self->service, settings);
    self->service.loader = loader_create(&self->service.adapters, &self->adapters, &self->service.changes.weights,
                                         &self->service.model, &self->service.public_model);
    self->service.takes_adapter_orders = settings->lora.directory;
    completions_begin(&self->service.completions, self->service.router,
                      (size_t)limits->max_sequences + (size_t)settings->server.max_queue);
    self->service.state = WORLD_READY;
    log_ready(self);
    systemd_status_report(&self->systemd_status);
    reload_allow(&self->reload);
    startup_queue_close(&self->service.startup_queue, on_request, &self->service);
}

static void on_events(void *context, const generation_event *events, size_t count) {
    front *self = context;
    completions_deliver(&self->service.completions, events, count);
}

static void on_changed(void *context, status error) {
    front *self = context;
    changes_on_changed(&self->service.changes, error);
}

static void on_failed(void *context, const char *cause) {
    front *self = context;
    self->error = status_fail(STATUS_DEVICE, "%s", cause);
    end_requests(self, WORLD_FAILED);
}

static void on_stopped(void *context) {
    leave_loop(context);
}

static status open_model_and_adapters(front *self) {
    TRY(served_model_open(self->model, self->settings));
    TRY(placement_resolve(&self->ranks, self->settings));
    return configured_open(&self->adapters, self->settings, self->model, &self->ranks, &self->address);
}

/* On a worker thread, so that /live answers during a download. */
static void open_in_background(uv_work_t *work) {
    front *self = work->data;
    self->error = open_model_and_adapters(self);
    malloc_trim(0);
}

static void on_model_opened(uv_work_t *work, int cancelled) {
    (void)cancelled;
    front *self = work->data;
    if (!self->error) {
        configured_start(&self->adapters, &self->loop, &self->service.adapters);
        router_callbacks callbacks = {self, on_ready, on_events, on_changed, on_failed, on_stopped, NULL};
        self->error = router_start(&self->service.router, &self->loop, self->settings, &self->ranks, self->model,
                                   &self->service.adapters, &callbacks);
    }
    if (self->error) {
        self->service.state = WORLD_FAILED;
        leave_loop(self);
    }
}

static bool is_stopping(const front *self) {
    return self->service.state == WORLD_STOPPING || self->service.state == WORLD_FAILED;
}

static void stop(void *context) {
    front *self = context;
    if (!is_stopping(self)) {
        router_stop(self->service.router);
        end_requests(self, WORLD_STOPPING);
    }
}

static void on_signal(uv_signal_t *handle, int number) {
    front *self = handle->data;
    if (number == SIGHUP) {
        reload_request(&self->reload);
        return;
    }
    if (is_stopping(self)) {
        return;
    }
    log_info("stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
    notify_stopping(self->service.drain.allowed.seconds);
    if (!self->service.router) {
        /* A download cannot be interrupted, but resumes at the next start. No rank or request exists yet. */
        _exit(EXIT_SUCCESS);
    }
    if (number == SIGINT || service_is_draining(&self->service) || self->service.state == WORLD_STARTING) {
        stop(self);
        return;
    }
    reload_keys_only(&self->reload);
    drain_begin(&self->service.drain);
}

static void on_headers(void *context, http_exchange *exchange) {
    routes_admit(context, exchange);
}

static void on_request_finished(void *context, const request_record *record) {
    service *owner = context;
    metric_totals_add_response(&owner->totals, record->http_status, record->caller.label.text);
}

static status listen_for_http(front *self) {
    const config *settings = self->settings;
    http_options options = {
        .max_connections = (size_t)settings->server.max_queue + CONNECTIONS_BEYOND_QUEUE,
        .max_body_bytes = (size_t)settings->server.max_body_mb * MIB,
        .timeout_seconds = (unsigned)settings->server.client_timeout_seconds,
        .identity = &self->service.access.tls,
        .context = &self->service,
        .admit = on_headers,
        .handle = on_request,
        .finished = on_request_finished,
    };
    TRY(listener_open(&options.listener, &self->address, settings));
    status error = access_prepare(&self->service.access, settings, &self->address);
    if (error) {
        close(options.listener);
        return error;
    }
    return http_server_start(&self->server, &self->loop, &options);
}

static void serve(front *self, const config_sources *sources) {
    self->reload = (reload){
        &self->loop, sources, self->settings, &self->address, .service = &self->service, .adapters = &self->adapters};
    reload_init(&self->reload);
    changes_init(&self->service.changes, &self->service, &self->loop, self->settings);
    self->model = &self->service.changes.weights.first->model;
    self->service.drain =
        (drain){self->server, listener_is_passed(), drain_times_of(self->settings), self, .over = stop};
    drain_init(&self->service.drain, &self->loop);
    systemd_status_start(&self->systemd_status, &self->loop, &self->service);
    parse_queue_init(&self->service.parse_queue, &self->loop);
    if (listener_is_passed()) {
        startup_queue_open(&self->service.startup_queue);
    }
    completions_init(&self->service.completions, &self->loop, &self->service.totals);
    self->service.model_name = self->settings->model.names.items[0];
    self->service.public_model_name = self->settings->model.public_name;
    self->service.engine = &self->settings->engine;
    self->service.metric_prefix = config_metric_prefixes[self->settings->server.metric_prefix];
    for (size_t i = 0; i < COUNT_OF(self->signals); i++) {
        uv_signal_init(&self->loop, &self->signals[i]);
        self->signals[i].data = self;
        uv_signal_start(&self->signals[i], on_signal, SIGNALS[i]);
    }
    log_info("listening on %s://%s", url_scheme(self), address_format(&self->address).text);
    self->opening.data = self;
    uv_queue_work(&self->loop, &self->opening, open_in_background, on_model_opened);
    uv_run(&self->loop, UV_RUN_DEFAULT);

    uv_close((uv_handle_t *)&self->leaving, NULL);
    for (size_t i = 0; i < COUNT_OF(self->signals); i++) {
        uv_close((uv_handle_t *)&self->signals[i], NULL);
        signal(SIGNALS[i], SIG_IGN);
    }
    uv_run(&self->loop, UV_RUN_DEFAULT);
    reload_free(&self->reload);
    http_server_free(self->server);
    response_store_free(self->service.responses);
    completions_free(&self->service.completions);
    metric_totals_free(&self->service.totals);
    router_free(self->service.router);
    configured_free(&self->adapters);
    registry_free(&self->service.adapters);
    deployments_free(&self->service.changes.weights);
}

/* glibc would raise both thresholds after one large request, and each worker thread would then keep tens of MiB. */
static void pin_heap_thresholds(void) {
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    mallopt(M_TRIM_THRESHOLD, 4 << 20);
}

status front_serve(const config *settings, const config_sources *sources) {
    front self = {.settings = settings, .started_ns = uv_hrtime()};
    signal(SIGPIPE, SIG_IGN);
    pin_heap_thresholds();
    if (sodium_init() < 0) {
        return status_fail(STATUS_IO, "cannot initialise libsodium");
    }
    int code = uv_loop_init(&self.loop);
    if (code) {
        return status_fail(STATUS_IO, "cannot create the event loop: %s", uv_strerror(code));
    }
    self.error = listen_for_http(&self);
    if (!self.error) {
        serve(&self, sources);
    }
    access_free(&self.service.access);
    uv_loop_close(&self.loop);
    return self.error;
}
