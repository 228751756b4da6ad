#include "daemon/net/credentials.h"

#include <sodium.h>
#include <string.h>

#include "lib/base/file.h"

enum { MAX_SECRET_FILE_BYTES = 64 << 10, SHOWN_FINGERPRINT_BYTES = 6 };

status credentials_load_secret(uint8_t secret[MESSAGE_DIGEST_BYTES], const char *path) {
    if (sodium_init() < 0) {
        return status_fail(STATUS_IO, "libsodium cannot start");
    }
    if (!path) {
        randombytes_buf(secret, MESSAGE_DIGEST_BYTES);
        return STATUS_OK;
    }
    strbuf file = {0};
    status error = file_read_text(&file, path, MAX_SECRET_FILE_BYTES);
    str text = str_trim(strbuf_view(&file));
    if (!error && text.len == 0) {
        error = status_fail(STATUS_INVALID, "%s is empty", path);
    }
    crypto_hash_sha256(secret, (const uint8_t *)text.ptr, text.len);
    strbuf_free(&file);
    return status_context(error, "world.secret_file must hold text, such as the output of `openssl rand -hex 32`");
}

message credentials_prove(const credentials *self, prover side, const nonce_pair *nonces) {
    uint8_t statement[1 + sizeof *nonces] = {(uint8_t)side};
    memcpy(statement + 1, nonces, sizeof *nonces);
    message out = {.type = MESSAGE_PROOF};
    memcpy(out.digest.nonce, side == PROVER_CALLER ? nonces->caller : nonces->listener, MESSAGE_DIGEST_BYTES);
    crypto_auth_hmacsha256(out.digest.proof, statement, sizeof statement, self->secret);
    return out;
}

bool credentials_verify(const credentials *self, prover side, const nonce_pair *nonces, const digest_message *shown) {
    message expected = credentials_prove(self, side, nonces);
    return crypto_verify_32(expected.digest.proof, shown->proof) == 0;
}

static status compare_number(const char *what, int64_t theirs, int64_t ours) {
    if (theirs == ours) {
        return STATUS_OK;
    }
    return status_fail(STATUS_INVALID, "its %s is %lld, but the world's is %lld", what, (long long)theirs,
                       (long long)ours);
}

static status compare_fingerprints(const uint8_t *theirs, const uint8_t *ours) {
    if (memcmp(theirs, ours, MESSAGE_DIGEST_BYTES) == 0) {
        return STATUS_OK;
    }
    char their_hex[2 * SHOWN_FINGERPRINT_BYTES + 1], our_hex[sizeof their_hex];
    return status_fail(STATUS_INVALID, "it has another checkpoint: its fingerprint is %s, but the world's is %s",
                       sodium_bin2hex(their_hex, sizeof their_hex, theirs, SHOWN_FINGERPRINT_BYTES),
                       sodium_bin2hex(our_hex, sizeof our_hex, ours, SHOWN_FINGERPRINT_BYTES));
}

status credentials_compare_version(const hello_message *caller) {
    return compare_number("protocol version", caller->version, PROTOCOL_VERSION);
}

status credentials_compare(const credentials *self, const hello_message *caller) {
    const hello_message *ours = &self->hello;
    if (caller->role != HELLO_RANK) {
        return status_fail(STATUS_INVALID, "only ranks meet here; node 0 needs the same world.nodes as the others");
    }
    TRY(compare_number("replica", caller->world, ours->world));
    TRY(compare_number("generation", caller->incarnation, ours->incarnation));
    TRY(compare_number("number of ranks", caller->world_size, ours->world_size));
    if (caller->cuda != ours->cuda) {
        return status_fail(STATUS_INVALID, "its backend is %s, but the world's is %s", caller->cuda ? "cuda" : "cpu",
                           ours->cuda ? "cuda" : "cpu");
    }
    TRY(compare_number("NCCL version", caller->collectives_version, ours->collectives_version));
    TRY(compare_fingerprints(caller->fingerprint, ours->fingerprint));
    /* Ranks call only those below them. */
    if (caller->rank <= ours->rank || caller->rank >= ours->world_size) {
        return status_fail(STATUS_INVALID, "rank %d has no place here in a world of %d", caller->rank,
                           ours->world_size);
    }
    return STATUS_OK;
}
