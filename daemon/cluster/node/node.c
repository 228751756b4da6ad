#include "daemon/cluster/node/node.h"

#include <signal.h>
#include <sodium.h>
#include <string.h>
#include <unistd.h>

#include "daemon/cluster/node/local_ranks.h"
#include "daemon/cluster/node/systemd.h"
#include "daemon/cluster/shared_config.h"
#include "daemon/net/connector.h"
#include "daemon/systemd/notify.h"
#include "lib/base/file.h"

static const int STOP_SIGNALS[] = {SIGTERM, SIGINT};

typedef struct {
    uv_loop_t loop;
    uv_signal_t signals[COUNT_OF(STOP_SIGNALS)];
    spawn_site site;
    const char *shared_config;
    const config_sources *sources;
    node_systemd node_systemd;
    connector *call;
    node_link *front;
    local_ranks *ranks;
    bool leaving;
    status error;
} node;

/* Takes over `error`. The loop runs out once the ranks are gone. */
static void leave(node *self, status error) {
    self->leaving = true;
    notify_stopping(0);
    self->error = error;
    connector_cancel(self->call);
    node_link_close(self->front);
    local_ranks_end(self->ranks);
}

static void on_failed(void *context, status cause) {
    node *self = context;
    node_link_send(self->front, &(message){.type = MESSAGE_FAREWELL, .text = str_of(cause->message)});
    leave(self, cause);
}

static void on_signal(uv_signal_t *handle, int number) {
    node *self = handle->data;
    if (!self->leaving) {
        log_info("stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
        str reason = STR("it was told to stop; to stop the whole world, signal node 0");
        node_link_send(self->front, &(message){.type = MESSAGE_FAREWELL, .text = reason});
        leave(self, STATUS_OK);
    }
}

static status on_message(void *context, message *incoming) {
    node *self = context;
    if (incoming->type == MESSAGE_REFUSAL) {
        leave(self, status_fail(STATUS_INVALID, "node 0 turned this node away: %.*s", STR_ARG(incoming->text)));
        return STATUS_OK;
    }
    if (incoming->type != MESSAGE_FAREWELL) {
        return local_ranks_handle(self->ranks, incoming);
    }
    if (incoming->text.len) {
        leave(self, status_fail(STATUS_DEVICE, "node 0 has failed: %.*s", STR_ARG(incoming->text)));
    } else {
        log_info("node 0 has stopped");
        leave(self, STATUS_OK);
    }
    return STATUS_OK;
}

static void on_lost(void *context, status cause) {
    node *self = context;
    self->front = NULL;
    leave(self, status_context(cause, "lost node 0 (%s)", self->site.rendezvous.host));
}

static void on_connected(void *context, net_link *link, status error) {
    node *self = context;
    self->call = NULL;
    if (error) {
        leave(self, status_context(error, "node 0"));
        return;
    }
    net_address local = address_of_socket(link_socket(link));
    address_interface(self->site.interface, &local);
    notify_progress("Waiting for the other nodes");
    log_info("joined node 0 from %s, on interface %s", local.host, self->site.interface);
    self->front = node_link_adopt(&self->loop, link, self->site.settings->engine.step_timeout_seconds * UINT64_C(1000),
                                  &(link_handler){self, on_message, on_lost, FRAME_MAX_BYTES});
    self->ranks = local_ranks_create(&self->loop, &(local_ranks_options){&self->site, self->front, self, on_failed});
}

/* While it connects or leaves, the node counts as alive, since both have deadlines of their own. */
static bool is_alive(void *context) {
    node *self = context;
    return self->leaving || self->call ||
           (!node_link_is_quiet(self->front) && local_ranks_have_progressed(self->ranks));
}

static status join_and_serve(node *self) {
    const config *settings = self->site.settings;
    credentials own = {.hello = {PROTOCOL_VERSION, .rank = settings->world.node_rank, .role = HELLO_NODE,
                                 .shared_config = str_of(self->shared_config)}};
    memcpy(own.secret, self->site.secret, sizeof own.secret);
    notify_progress("Calling node 0");
    log_info("calling node 0 at %s", address_format(&self->site.rendezvous).text);
    TRY(connector_start(&self->call, &self->loop, &self->site.rendezvous, &own,
                        settings->engine.join_timeout_seconds * UINT64_C(1000), on_connected, self));
    for (size_t i = 0; i < COUNT_OF(self->signals); i++) {
        uv_signal_init(&self->loop, &self->signals[i]);
        self->signals[i].data = self;
        uv_signal_start(&self->signals[i], on_signal, STOP_SIGNALS[i]);
        uv_unref((uv_handle_t *)&self->signals[i]);
    }
    node_systemd_start(&self->node_systemd, &self->loop, settings, self->sources, is_alive, self);
    uv_run(&self->loop, UV_RUN_DEFAULT);
    node_systemd_close(&self->node_systemd);
    for (size_t i = 0; i < COUNT_OF(self->signals); i++) {
        uv_close((uv_handle_t *)&self->signals[i], NULL);
        signal(STOP_SIGNALS[i], SIG_IGN);
    }
    uv_run(&self->loop, UV_RUN_DEFAULT);
    return self->error;
}

/* In a cluster, node 0 may get its name only when it starts. */
static status find_front(net_address *out, const config *settings) {
    const config_address *wanted = &settings->world.rendezvous;
    status error = address_resolve(out, wanted->host, wanted->port);
    uint64_t deadline_ns = uv_hrtime() + settings->engine.join_timeout_seconds * UINT64_C(1000000000);
    while (error && uv_hrtime() < deadline_ns) {
        status_free(error);
        uv_sleep(500);
        error = address_resolve(out, wanted->host, wanted->port);
    }
    return status_context(error, "world.rendezvous, tried for %d s", settings->engine.join_timeout_seconds);
}

static status take_part(const config *settings, const config_sources *sources, const placement *ranks,
                        const served_model *model, const char *shared_config) {
    node self = {.site = {settings, ranks, .model = model}, .shared_config = shared_config, .sources = sources};
    signal(SIGPIPE, SIG_IGN);
    TRY(credentials_load_secret(self.site.secret, settings->world.secret_file));
    notify_progress("Looking up node 0");
    TRY(find_front(&self.site.rendezvous, settings));
    int code = uv_loop_init(&self.loop);
    if (code) {
        return status_fail(STATUS_IO, "cannot create the event loop: %s", uv_strerror(code));
    }
    status error = join_and_serve(&self);
    uv_loop_close(&self.loop);
    return error;
}

status node_test_collectives(const config *settings, const placement *ranks) {
    char *shared_config = shared_config_describe(settings, ranks, NULL);
    status error = take_part(settings, NULL, ranks, NULL, shared_config);
    free(shared_config);
    return error;
}

/* A download cannot be interrupted, but resumes at the next start. */
static void exit_at_once(int number) {
    (void)number;
    _exit(EXIT_SUCCESS);
}

status node_serve(const config *settings, const config_sources *sources) {
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++) {
        signal(STOP_SIGNALS[i], exit_at_once);
    }
    if (sodium_init() < 0) {
        return status_fail(STATUS_IO, "cannot initialise libsodium");
    }
    file_raise_open_limit(); /* starting a rank takes two descriptors for each weight file, for a moment */
    placement ranks;
    served_model model;
    TRY(placement_resolve(&ranks, settings));
    TRY(served_model_open(&model, settings));
    char *shared_config = shared_config_describe(settings, &ranks, &model);
    status error = take_part(settings, sources, &ranks, &model, shared_config);
    free(shared_config);
    served_model_close(&model);
    return error;
}
