#include "daemon/net/node_link.h"

#include "daemon/net/handle.h"
#include "lib/base/mem.h"

enum { KEEPALIVE_MS = 100, QUIET_MS = 2000 };

struct node_link {
    uv_timer_t timer;
    net_link *link;
    link_handler handler;
    uint64_t timeout_ms, silent_ms, last_tick_ms;
};

void node_link_close(node_link *self) {
    if (self) {
        link_close(self->link);
        handle_close_and_free(&self->timer);
    }
}

static void on_lost(void *context, status cause) {
    node_link *self = context;
    node_link_close(self);
    self->handler.lost(self->handler.context, cause);
}

static status on_message(void *context, message *incoming) {
    node_link *self = context;
    self->silent_ms = 0;
    return incoming->type == MESSAGE_KEEPALIVE ? STATUS_OK : self->handler.received(self->handler.context, incoming);
}

static void on_timer(uv_timer_t *timer) {
    node_link *self = timer->data;
    /* A longer gap means that this process was held up, with keepalives still unread. */
    self->silent_ms += MIN_OF(uv_now(timer->loop) - self->last_tick_ms, UINT64_C(2) * KEEPALIVE_MS);
    self->last_tick_ms = uv_now(timer->loop);
    if (self->silent_ms < self->timeout_ms) {
        link_send(self->link, &(message){.type = MESSAGE_KEEPALIVE});
        return;
    }
    on_lost(self, status_fail(STATUS_IO,
                              "nothing heard for %g s (world.step_timeout_seconds). Look for a cut link, a firewall, "
                              "or a machine that is down or frozen",
                              (double)self->timeout_ms / 1000));
}

node_link *node_link_adopt(uv_loop_t *loop, net_link *link, uint64_t timeout_ms, const link_handler *handler) {
    node_link *self = mem_alloc(1, sizeof *self);
    *self = (node_link){.link = link, .handler = *handler, .timeout_ms = timeout_ms, .last_tick_ms = uv_now(loop)};
    link_set_handler(link, &(link_handler){self, on_message, on_lost, handler->max_frame_bytes});
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
    uv_timer_start(&self->timer, on_timer, KEEPALIVE_MS, KEEPALIVE_MS);
    return self;
}

void node_link_send(node_link *self, const message *outgoing) {
    if (self) {
        link_send(self->link, outgoing);
    }
}

void node_link_relay(node_link *self, relay_message envelope, const message *inner) {
    strbuf frame = {0};
    message_encode(&frame, inner);
    envelope.kind = RELAY_MESSAGE;
    envelope.text = str_slice(strbuf_view(&frame), FRAME_HEADER_BYTES, frame.len);
    node_link_send(self, &(message){.type = MESSAGE_RELAY, .relay = envelope});
    strbuf_free(&frame);
}

bool node_link_is_quiet(const node_link *self) {
    return self->silent_ms >= QUIET_MS;
}

bool node_link_in_doubt(const node_link *self) {
    return self->silent_ms >= self->timeout_ms / 2;
}
