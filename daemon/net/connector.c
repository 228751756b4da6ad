#include "daemon/net/connector.h"

#include <sodium.h>
#include <string.h>

#include "daemon/net/acceptor.h"
#include "daemon/net/handle.h"
#include "lib/base/mem.h"

enum { RETRY_MS = 50 };

struct connector {
    uv_timer_t timer; /* ends the attempt under way, or the pause after one */
    struct sockaddr_storage listener;
    address_text name;
    credentials own;
    uint64_t timeout_ms, deadline_ms;
    connector_done *done;
    void *context;
    net_link *link;
    message_type expected;
    nonce_pair nonces;
    status last_error;
};

void connector_cancel(connector *self) {
    if (self) {
        link_close(self->link);
        status_free(self->last_error);
        handle_close_and_free(&self->timer);
    }
}

static void finish(connector *self, status error) {
    net_link *link = NULL;
    if (!error) {
        link = self->link;
        self->link = NULL;
    }
    connector_cancel(self);
    self->done(self->context, link, error);
}

static void answer_challenge(connector *self, const digest_message *challenge) {
    memcpy(self->nonces.listener, challenge->nonce, MESSAGE_DIGEST_BYTES);
    randombytes_buf(self->nonces.caller, MESSAGE_DIGEST_BYTES);
    message proof = credentials_prove(&self->own, PROVER_CALLER, &self->nonces);
    link_send(self->link, &proof);
    self->expected = MESSAGE_PROOF;
}

static status on_message(void *context, message *incoming) {
    connector *self = context;
    if (incoming->type == MESSAGE_REFUSAL) {
        finish(self, status_fail(STATUS_INVALID, "%s turned this %s away: %.*s", self->name.text,
                                 self->own.hello.role == HELLO_NODE ? "node" : "rank", STR_ARG(incoming->text)));
    } else if (incoming->type != self->expected) {
        return link_unexpected(incoming);
    } else if (incoming->type == MESSAGE_CHALLENGE) {
        answer_challenge(self, &incoming->digest);
    } else if (incoming->type == MESSAGE_WELCOME) {
        finish(self, STATUS_OK);
    } else if (credentials_verify(&self->own, PROVER_LISTENER, &self->nonces, &incoming->digest)) {
        link_send(self->link, &(message){.type = MESSAGE_HELLO, .hello = self->own.hello});
        self->expected = MESSAGE_WELCOME;
    } else {
        finish(self, status_fail(STATUS_INVALID, "%s does not know the secret", self->name.text));
    }
    return STATUS_OK;
}

static void on_timer(uv_timer_t *timer);

static void on_lost(void *context, status cause) {
    connector *self = context;
    self->link = NULL;
    status_free(self->last_error);
    self->last_error = cause;
    uv_timer_start(&self->timer, on_timer, RETRY_MS, 0);
}

static void on_timer(uv_timer_t *timer) {
    connector *self = timer->data;
    uint64_t now_ms = uv_now(timer->loop);
    if (now_ms >= self->deadline_ms) {
        finish(self, status_fail(STATUS_IO, "cannot join %s within %g s (world.join_timeout_seconds): %s",
                                 self->name.text, (double)self->timeout_ms / 1000,
                                 self->last_error ? self->last_error->message : "it does not answer"));
        return;
    }
    link_close(self->link);
    self->expected = MESSAGE_CHALLENGE;
    self->link = link_connect(timer->loop, (const struct sockaddr *)&self->listener,
                              &(link_handler){self, on_message, on_lost, FRAME_MAX_HANDSHAKE_BYTES});
    uv_timer_start(timer, on_timer, MIN_OF(self->deadline_ms - now_ms, (uint64_t)ACCEPTOR_HANDSHAKE_MS), 0);
}

status connector_start(connector **out, uv_loop_t *loop, const net_address *listener, const credentials *own,
                       uint64_t timeout_ms, connector_done *done, void *context) {
    struct sockaddr_storage parsed;
    TRY(address_parse(&parsed, listener));
    uv_update_time(loop);
    connector *self = mem_alloc(1, sizeof *self);
    *self = (connector){
        .listener = parsed,
        .name = address_format(listener),
        .own = *own,
        .timeout_ms = timeout_ms,
        .deadline_ms = uv_now(loop) + timeout_ms,
        .done = done,
        .context = context,
    };
    uv_timer_init(loop, &self->timer);
    self->timer.data = self;
    uv_timer_start(&self->timer, on_timer, 0, 0);
    *out = self;
    return STATUS_OK;
}
