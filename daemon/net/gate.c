#include "daemon/net/gate.h"

#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "daemon/net/address.h"
#include "daemon/net/handle.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"

enum { SWEEP_MS = 1000, MAX_LOGGED_REFUSALS = 20 };

typedef struct {
    gate *owner;
    net_link *link; /* NULL while the place is free */
    net_address address;
    nonce_pair nonces;
    uint64_t arrival, deadline_ms;
    bool proved;
} visitor;

struct gate {
    uv_tcp_t listener;
    uv_timer_t sweeper;
    credentials own;
    gate_callbacks callbacks;
    visitor visitors[GATE_MAX_VISITORS];
    uint64_t arrivals, refusals;
    char last_refusal[FRAME_MAX_HANDSHAKE_BYTES];
};

/* Strangers must not be able to fill the log. */
static void log_refusal(visitor *guest, const char *reason) {
    uint64_t earlier = guest->proved ? 0 : guest->owner->refusals++;
    address_text from = address_format(&guest->address);
    if (earlier < MAX_LOGGED_REFUSALS) {
        log_warning("turned away a connection from %s: %s", from.text, reason);
    } else if (earlier == MAX_LOGGED_REFUSALS) {
        log_warning("more connections without the secret will be turned away without a word in the log");
    }
}

static void turn_away(visitor *guest, const char *reason) {
    log_refusal(guest, reason);
    link_close(guest->link);
    guest->link = NULL;
}

/* Unlike a connection that is only dropped, a caller that hears this does not try again. */
static void refuse(visitor *guest, const char *reason) {
    link_send(guest->link, &(message){.type = MESSAGE_REFUSAL, .text = str_of(reason)});
    snprintf(guest->owner->last_refusal, sizeof guest->owner->last_refusal, "%s: %s", guest->address.host, reason);
    turn_away(guest, reason);
}

const char *gate_last_refusal(const gate *self) {
    return self->last_refusal[0] ? self->last_refusal : NULL;
}

static status on_message(void *context, message *incoming);
static void on_lost(void *context, status cause);

static void check_proof(visitor *guest, const digest_message *shown) {
    const credentials *own = &guest->owner->own;
    memcpy(guest->nonces.caller, shown->nonce, MESSAGE_DIGEST_BYTES);
    if (!credentials_verify(own, PROVER_CALLER, &guest->nonces, shown)) {
        refuse(guest, "it has the wrong secret");
        return;
    }
    guest->proved = true;
    link_set_handler(guest->link, &(link_handler){guest, on_message, on_lost, FRAME_MAX_HELLO_BYTES});
    message proof = credentials_prove(own, PROVER_LISTENER, &guest->nonces);
    link_send(guest->link, &proof);
}

static void check_hello(visitor *guest, const hello_message *hello) {
    const gate_callbacks *callbacks = &guest->owner->callbacks;
    status error = credentials_compare_version(hello);
    error = error ? error : callbacks->vet(callbacks->context, hello);
    if (error) {
        refuse(guest, error->message);
        status_free(error);
        return;
    }
    net_link *link = guest->link;
    guest->link = NULL;
    link_send(link, &(message){.type = MESSAGE_WELCOME});
    callbacks->admit(callbacks->context, hello, link);
}

static status on_message(void *context, message *incoming) {
    visitor *guest = context;
    if (incoming->type != (guest->proved ? MESSAGE_HELLO : MESSAGE_PROOF)) {
        return link_unexpected(incoming);
    }
    if (guest->proved) {
        check_hello(guest, &incoming->hello);
    } else {
        check_proof(guest, &incoming->digest);
    }
    return STATUS_OK;
}

static void on_lost(void *context, status cause) {
    visitor *guest = context;
    log_refusal(guest, cause->message);
    status_free(cause);
    guest->link = NULL;
}

static void on_sweep(uv_timer_t *sweeper) {
    gate *self = sweeper->data;
    for (visitor *guest = self->visitors; guest != self->visitors + GATE_MAX_VISITORS; guest++) {
        if (guest->link && uv_now(sweeper->loop) >= guest->deadline_ms) {
            turn_away(guest, "it did not finish the handshake in time");
        }
    }
}

/* A rank needs milliseconds, so the oldest visitor is the least likely to be one; and if it is, it calls again. */
static visitor *make_room(gate *self) {
    visitor *oldest = self->visitors;
    for (visitor *guest = self->visitors; guest != self->visitors + GATE_MAX_VISITORS; guest++) {
        if (!guest->link) {
            return guest;
        }
        oldest = guest->arrival < oldest->arrival ? guest : oldest;
    }
    turn_away(oldest, "too many others are waiting behind it");
    return oldest;
}

static void on_connection(uv_stream_t *listener, int code) {
    gate *self = listener->data;
    if (code) {
        return;
    }
    visitor *guest = make_room(self);
    *guest = (visitor){
        .owner = self,
        .link = link_accept(listener, &(link_handler){guest, on_message, on_lost, FRAME_MAX_HANDSHAKE_BYTES}),
        .arrival = self->arrivals++,
        .deadline_ms = uv_now(listener->loop) + GATE_HANDSHAKE_MS,
    };
    guest->address = address_of_peer(link_socket(guest->link));
    randombytes_buf(guest->nonces.listener, MESSAGE_DIGEST_BYTES);
    message challenge = {.type = MESSAGE_CHALLENGE};
    memcpy(challenge.digest.nonce, guest->nonces.listener, MESSAGE_DIGEST_BYTES);
    link_send(guest->link, &challenge);
}

status gate_open(gate **out, uv_loop_t *loop, int listener, const credentials *own, const gate_callbacks *callbacks) {
    gate *self = mem_alloc(1, sizeof *self);
    self->own = *own;
    self->callbacks = *callbacks;
    uv_tcp_init(loop, &self->listener);
    uv_timer_init(loop, &self->sweeper);
    self->listener.data = self->sweeper.data = self;
    int code = uv_tcp_open(&self->listener, listener);
    if (code) {
        close(listener);
    } else {
        code = uv_listen((uv_stream_t *)&self->listener, SOMAXCONN, on_connection);
    }
    if (code) {
        gate_close(self);
        return status_fail(STATUS_IO, "cannot accept connections: %s", uv_strerror(code));
    }
    uv_timer_start(&self->sweeper, on_sweep, SWEEP_MS, SWEEP_MS);
    *out = self;
    return STATUS_OK;
}

static void on_listener_closed(uv_handle_t *listener) {
    gate *self = listener->data;
    handle_close_and_free(&self->sweeper);
}

void gate_close(gate *self) {
    if (!self) {
        return;
    }
    for (size_t i = 0; i < GATE_MAX_VISITORS; i++) {
        link_close(self->visitors[i].link);
    }
    uv_timer_stop(&self->sweeper);
    uv_close((uv_handle_t *)&self->listener, on_listener_closed);
}
