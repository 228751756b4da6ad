/* What a rank shows to be let into a world: proof that it holds the shared secret, and a hello that fits. The secret
 * itself never crosses a TCP connection. Plain data: any thread may use it. */
#pragma once

#include "proto/message.h"

typedef struct {
    uint8_t secret[MESSAGE_DIGEST_BYTES];
    hello_message hello;
} credentials;

/* Both sides' fresh random bytes, so that a recorded proof is worth nothing. */
typedef struct {
    uint8_t listener[MESSAGE_DIGEST_BYTES], caller[MESSAGE_DIGEST_BYTES];
} nonce_pair;

/* Part of the proof, so that one side's cannot be reflected as the other's. */
typedef enum { PROVER_CALLER = 'C', PROVER_LISTENER = 'L' } prover;

/* The SHA-256 of the file's text without the white space around it; random if `path` is NULL. */
MUST_USE status credentials_load_secret(uint8_t secret[MESSAGE_DIGEST_BYTES], const char *path);

/* The proof is HMAC-SHA-256 over the prover's letter and the two nonces. */
message credentials_prove(const credentials *self, prover side, const nonce_pair *nonces);
bool credentials_verify(const credentials *self, prover side, const nonce_pair *nonces, const digest_message *shown);

MUST_USE status credentials_compare_version(const hello_message *caller);
/* Fails with the first thing in which a calling rank differs from us, or unless it is above us and within the world. */
MUST_USE status credentials_compare(const credentials *self, const hello_message *caller);
