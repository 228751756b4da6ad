#include "daemon/front/http/tls.h"

#include <gnutls/x509.h>
#include <stdlib.h>
#include <time.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/mem.h"

enum { MAX_PEM_BYTES = 1 << 20 };

struct tls_identity {
    gnutls_certificate_credentials_t credentials;
    size_t holders;
};

static gnutls_datum_t datum_of(const strbuf *text) {
    return (gnutls_datum_t){(unsigned char *)strbuf_view(text).ptr, (unsigned)text->len};
}

/* Only a warning: with a wrong clock, or a renewal under way, a server that starts is worth more. */
static void warn_if_expired(const tls_identity *self, const char *path) {
    gnutls_x509_crt_t *chain;
    unsigned length;
    if (gnutls_certificate_get_x509_crt(self->credentials, 0, &chain, &length) < 0) {
        return;
    }
    for (unsigned index = 0; index < length; index++) {
        if (gnutls_x509_crt_get_expiration_time(chain[index]) < time(NULL)) {
            log_warning("certificate %u of %s has expired, and clients will refuse it", index + 1, path);
        }
        gnutls_x509_crt_deinit(chain[index]);
    }
    gnutls_free(chain);
}

static status explain(int code, const char *certificate_path, const char *key_path) {
    switch (code) {
    case GNUTLS_E_CERTIFICATE_KEY_MISMATCH:
        return status_fail(STATUS_INVALID, "the key in %s does not belong to the first certificate in %s", key_path,
                           certificate_path);
    case GNUTLS_E_DECRYPTION_FAILED:
        return status_fail(STATUS_INVALID, "%s has a passphrase; `openssl pkey` writes the key without it", key_path);
    default:
        return status_fail(STATUS_INVALID,
                           "%s must hold certificates and %s a private key, both as PEM; GnuTLS says: %s",
                           certificate_path, key_path, gnutls_strerror(code));
    }
}

static status import(tls_identity *self, const char *certificate_path, const char *key_path) {
    strbuf chain = {0}, key = {0};
    status error = file_read_text(&chain, certificate_path, MAX_PEM_BYTES);
    if (!error) {
        error = file_read_text(&key, key_path, MAX_PEM_BYTES);
    }
    if (!error) {
        gnutls_datum_t chain_pem = datum_of(&chain), key_pem = datum_of(&key);
        int code = gnutls_certificate_set_x509_key_mem(self->credentials, &chain_pem, &key_pem, GNUTLS_X509_FMT_PEM);
        error = code < 0 ? explain(code, certificate_path, key_path) : STATUS_OK;
    }
    strbuf_free(&chain);
    strbuf_free(&key);
    return error;
}

status tls_identity_read(tls_identity **out, const char *certificate_path, const char *key_path) {
    gnutls_certificate_credentials_t credentials;
    int code = gnutls_certificate_allocate_credentials(&credentials);
    if (code < 0) {
        return status_fail(STATUS_IO, "GnuTLS cannot start: %s", gnutls_strerror(code));
    }
    tls_identity *self = mem_alloc(1, sizeof *self);
    *self = (tls_identity){credentials, 1};
    status error = import(self, certificate_path, key_path);
    if (error) {
        tls_identity_release(self);
        return error;
    }
    warn_if_expired(self, certificate_path);
    *out = self;
    return STATUS_OK;
}

void tls_identity_release(tls_identity *self) {
    if (self && --self->holders == 0) {
        gnutls_certificate_free_credentials(self->credentials);
        free(self);
    }
}

void tls_identity_attach(tls_identity *self, gnutls_session_t session) {
    self->holders++;
    gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, self->credentials);
}

void tls_identity_detach(tls_identity *self, gnutls_session_t session) {
    gnutls_credentials_clear(session);
    tls_identity_release(self);
}
