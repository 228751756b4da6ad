#include "daemon/net/acceptor.h"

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
    acceptor *owner;
    net_link *link; /* NULL while the place is free */
    net_address address;
    nonce_pair nonces;
    uint64_t arrival, deadline_ms;
    bool proved;
} pending_peer;

struct acceptor {
    uv_tcp_t listener;
    uv_timer_t sweeper;
    credentials own;
    acceptor_callbacks callbacks;
    pending_peer peers[ACCEPTOR_MAX_HANDSHAKES];
    uint64_t arrivals, refusals;
    char last_refusal[FRAME_MAX_HANDSHAKE_BYTES];
};

/* Strangers must not be able to fill the log. */
static void log_refusal(pending_peer *peer, const char *reason) {
    uint64_t earlier = peer->proved ? 0 : peer->owner->refusals++;
    address_text from = address_format(&peer->address);
    if (earlier < MAX_LOGGED_REFUSALS) {
        log_warning("turned away a connection from %s: %s", from.text, reason);
    } else if (earlier == MAX_LOGGED_REFUSALS) {
        log_warning("more connections without the secret will be turned away without a word in the log");
    }
}

static void turn_away(pending_peer *peer, const char *reason) {
    log_refusal(peer, reason);
    link_close(peer->link);
    peer->link = NULL;
}

/* Unlike a connection that is only dropped, a caller that hears this does not try again. */
static void refuse(pending_peer *peer, const char *reason) {
    link_send(peer->link, &(message){.type = MESSAGE_REFUSAL, .text = str_of(reason)});
    snprintf(peer->owner->last_refusal, sizeof peer->owner->last_refusal, "%s: %s", peer->address.host, reason);
    turn_away(peer, reason);
}

const char *acceptor_last_refusal(const acceptor *self) {
    return self->last_refusal[0] ? self->last_refusal : NULL;
}

static status on_message(void *context, message *incoming);
static void on_lost(void *context, status cause);

static void on_proof(pending_peer *peer, const digest_message *shown) {
    const credentials *own = &peer->owner->own;
    memcpy(peer->nonces.caller, shown->nonce, MESSAGE_DIGEST_BYTES);
    if (!credentials_verify(own, PROVER_CALLER, &peer->nonces, shown)) {
        refuse(peer, "it has the wrong secret");
        return;
    }
    peer->proved = true;
    link_set_handler(peer->link, &(link_handler){peer, on_message, on_lost, FRAME_MAX_HELLO_BYTES});
    message proof = credentials_prove(own, PROVER_LISTENER, &peer->nonces);
    link_send(peer->link, &proof);
}

static void on_hello(pending_peer *peer, const hello_message *hello) {
    const acceptor_callbacks *callbacks = &peer->owner->callbacks;
    status error = credentials_compare_version(hello);
    error = error ? error : callbacks->check_hello(callbacks->context, hello);
    if (error) {
        refuse(peer, error->message);
        status_free(error);
        return;
    }
    net_link *link = peer->link;
    peer->link = NULL;
    link_send(link, &(message){.type = MESSAGE_WELCOME});
    callbacks->admit(callbacks->context, hello, link);
}

static status on_message(void *context, message *incoming) {
    pending_peer *peer = context;
    if (incoming->type != (peer->proved ? MESSAGE_HELLO : MESSAGE_PROOF)) {
        return link_unexpected(incoming);
    }
    if (peer->proved) {
        on_hello(peer, &incoming->hello);
    } else {
        on_proof(peer, &incoming->digest);
    }
    return STATUS_OK;
}

static void on_lost(void *context, status cause) {
    pending_peer *peer = context;
    log_refusal(peer, cause->message);
    status_free(cause);
    peer->link = NULL;
}

static void on_sweep(uv_timer_t *sweeper) {
    acceptor *self = sweeper->data;
    for (pending_peer *peer = self->peers; peer != self->peers + ACCEPTOR_MAX_HANDSHAKES; peer++) {
        if (peer->link && uv_now(sweeper->loop) >= peer->deadline_ms) {
            turn_away(peer, "it did not finish the handshake in time");
        }
    }
}

/* A rank finishes its handshake in milliseconds, so the oldest pending peer is the least likely to be one; and if it
 * is, it calls again. */
static pending_peer *make_room(acceptor *self) {
    pending_peer *oldest = self->peers;
    for (pending_peer *peer = self->peers; peer != self->peers + ACCEPTOR_MAX_HANDSHAKES; peer++) {
        if (!peer->link) {
            return peer;
        }
        oldest = peer->arrival < oldest->arrival ? peer : oldest;
    }
    turn_away(oldest, "too many others are waiting behind it");
    return oldest;
}

static void on_connection(uv_stream_t *listener, int code) {
    acceptor *self = listener->data;
    if (code) {
        return;
    }
    pending_peer *peer = make_room(self);
    *peer = (pending_peer){
        .owner = self,
        .link = link_accept(listener, &(link_handler){peer, on_message, on_lost, FRAME_MAX_HANDSHAKE_BYTES}),
        .arrival = self->arrivals++,
        .deadline_ms = uv_now(listener->loop) + ACCEPTOR_HANDSHAKE_MS,
    };
    peer->address = address_of_peer(link_socket(peer->link));
    randombytes_buf(peer->nonces.listener, MESSAGE_DIGEST_BYTES);
    message challenge = {.type = MESSAGE_CHALLENGE};
    memcpy(challenge.digest.nonce, peer->nonces.listener, MESSAGE_DIGEST_BYTES);
    link_send(peer->link, &challenge);
}

status acceptor_open(acceptor **out, uv_loop_t *loop, int listener, const credentials *own,
                     const acceptor_callbacks *callbacks) {
    acceptor *self = mem_alloc(1, sizeof *self);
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
        acceptor_close(self);
        return status_fail(STATUS_IO, "cannot accept connections: %s", uv_strerror(code));
    }
    uv_timer_start(&self->sweeper, on_sweep, SWEEP_MS, SWEEP_MS);
    *out = self;
    return STATUS_OK;
}

static void on_listener_closed(uv_handle_t *listener) {
    acceptor *self = listener->data;
    handle_close_and_free(&self->sweeper);
}

void acceptor_close(acceptor *self) {
    if (!self) {
        return;
    }
    for (size_t i = 0; i < ACCEPTOR_MAX_HANDSHAKES; i++) {
        link_close(self->peers[i].link);
    }
    uv_timer_stop(&self->sweeper);
    uv_close((uv_handle_t *)&self->listener, on_listener_closed);
}
