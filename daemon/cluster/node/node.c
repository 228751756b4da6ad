#include "daemon/cluster/node/node.h"

#include <signal.h>
#include <sodium.h>
#include <string.h>
#include <unistd.h>

#include "daemon/cluster/node/local_ranks.h"
#include "daemon/cluster/node/local_weights.h"
#include "daemon/cluster/node/systemd.h"
#include "daemon/cluster/shared_config.h"
#include "daemon/net/connector.h"
#include "daemon/systemd/notify.h"
#include "lib/base/file.h"

static const int STOP_SIGNALS[] = {SIGTERM, SIGINT};

typedef struct {
    uv_loop_t loop;
    uv_signal_t signals[COUNT_OF(STOP_SIGNALS)];
    spawn_site site; /* without a model */
    char *shared_config;
    const config_sources *sources;
    node_systemd node_systemd;
    connector *call;
    node_link *front;
    net_address own; /* from which it reaches the front */
    local_weights weights;
    VEC(local_ranks *) worlds; /* one for each replica here, and a second while one changes its weights */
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
    VEC_EACH (world, &self->worlds) {
        local_ranks_end(*world);
    }
    VEC_FREE(&self->worlds);
    local_weights_drop_all(&self->weights);
}

/* A node that can be of no use exits, so that its own log and its service show the cause. */
static bool on_failed(void *context, status cause) {
    node *self = context;
    if (self->site.ranks->replicas > self->site.ranks->nodes || local_weights_has_several(&self->weights)) {
        return false;
    }
    node_link_send(self->front, &(message){.type = MESSAGE_FAREWELL, .text = str_of(cause->message)});
    leave(self, cause);
    return true;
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

/* The front's orders. */

static local_ranks **find_world(const node *self, uint64_t number) {
    VEC_EACH (world, &self->worlds) {
        if (local_ranks_world(*world) == number) {
            return world;
        }
    }
    return NULL;
}

static status add_world(node *self, const settings_message *first) {
    const placement *ranks = self->site.ranks;
    local_ranks_options options = {self->site,  self->own.host, first->world, first->replica,
                                   self->front, self,           on_failed};
    options.site.model = local_weights_find(&self->weights, first->version);
    placement place = placement_of_replica(ranks, first->replica);
    if (first->replica < 0 || first->replica >= ranks->replicas ||
        !placement_uses_node(&place, self->site.settings->world.node_rank)) {
        return status_fail(STATUS_INVALID, "an order for replica %d, which is not on this node", first->replica);
    }
    if (!options.site.model && !first->tests_collectives) {
        return status_fail(STATUS_INVALID, "an order to load weights that this node does not hold");
    }
    VEC_PUSH(&self->worlds, local_ranks_create(&self->loop, &options));
    return STATUS_OK;
}

static void drop_world(node *self, uint64_t number) {
    local_ranks **world = find_world(self, number);
    if (world) {
        local_ranks_end(*world);
        *world = self->worlds.items[--self->worlds.count];
    }
}

/* A relay for an unknown world concerns ranks that were lost with this node's previous process. */
static status command_ranks(node *self, const message *order) {
    bool starts = order->type == MESSAGE_SETTINGS;
    uint32_t number = starts ? order->settings.world : order->relay.world;
    TRY(starts && !find_world(self, number) ? add_world(self, &order->settings) : STATUS_OK);
    local_ranks **world = find_world(self, number);
    return world ? local_ranks_handle(*world, order) : STATUS_OK;
}

static status obey(node *self, const message *order) {
    if (order->type == MESSAGE_SETTINGS || order->type == MESSAGE_RELAY) {
        return command_ranks(self, order);
    }
    if (order->type == MESSAGE_DROP_WORLD) {
        drop_world(self, order->id);
    } else if (order->type == MESSAGE_OPEN_WEIGHTS && self->sources) {
        local_weights_open(&self->weights, &order->weights);
    } else if (order->type == MESSAGE_DROP_WEIGHTS) {
        local_weights_drop(&self->weights, order->id);
    } else {
        return link_unexpected(order);
    }
    return STATUS_OK;
}

static status on_message(void *context, message *incoming) {
    node *self = context;
    if (incoming->type == MESSAGE_REFUSAL) {
        leave(self, status_fail(STATUS_INVALID, "node 0 turned this node away: %.*s", STR_ARG(incoming->text)));
        return STATUS_OK;
    }
    if (incoming->type != MESSAGE_FAREWELL) {
        return obey(self, incoming);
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
    self->own = address_of_socket(link_socket(link));
    address_interface(self->site.interface, &self->own);
    notify_progress("Waiting for the other nodes");
    log_info("joined node 0 from %s, on interface %s", self->own.host, self->site.interface);
    self->front = node_link_adopt(&self->loop, link, self->site.settings->engine.step_timeout_seconds * UINT64_C(1000),
                                  &(link_handler){self, on_message, on_lost, FRAME_MAX_BYTES});
    self->weights.front = self->front;
}

/* While it connects or leaves, the node counts as alive, since both have deadlines of their own. One replica that is
 * stuck is for the front to restart, and must not cost the others their node. */
static bool is_alive(void *context) {
    node *self = context;
    if (self->leaving || self->call) {
        return true;
    }
    bool has_progressed = self->worlds.count == 0;
    VEC_EACH (world, &self->worlds) {
        has_progressed |= local_ranks_have_progressed(*world);
    }
    return has_progressed && !node_link_is_quiet(self->front);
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

static status find_and_join(node *self) {
    const config *settings = self->site.settings;
    signal(SIGPIPE, SIG_IGN);
    TRY(credentials_load_secret(self->site.secret, settings->world.secret_file));
    notify_progress("Looking up node 0");
    TRY(find_front(&self->site.rendezvous, settings));
    int code = uv_loop_init(&self->loop);
    if (code) {
        return status_fail(STATUS_IO, "cannot create the event loop: %s", uv_strerror(code));
    }
    status error = join_and_serve(self);
    uv_loop_close(&self->loop);
    return error;
}

/* Without `sources`, it opens no model. */
static status take_part(const config *settings, const config_sources *sources, const placement *ranks) {
    node self = {.site = {.settings = settings, .ranks = ranks}, .sources = sources};
    self.weights = (local_weights){.loop = &self.loop, .site = &self.site, .sources = sources};
    status error = sources ? local_weights_open_first(&self.weights) : STATUS_OK;
    if (!error) {
        self.shared_config = shared_config_describe(settings, ranks, sources ? &self.weights.first : NULL);
        error = find_and_join(&self);
    }
    free(self.shared_config);
    local_weights_close(&self.weights);
    return error;
}

status node_test_collectives(const config *settings, const placement *ranks) {
    return take_part(settings, NULL, ranks);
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
    TRY(placement_resolve(&ranks, settings));
    return take_part(settings, sources, &ranks);
}
