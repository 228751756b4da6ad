/* A certificate chain with its private key. It counts its holders, so that a connection keeps the one that it began
 * with when the server is given another. One thread at a time. */
#pragma once

#include <gnutls/gnutls.h>

#include "lib/base/status.h"

typedef struct tls_identity tls_identity;

/* From PEM files, which may be one file. The key must belong to the first certificate. The caller holds the result. */
MUST_USE status tls_identity_read(tls_identity **out, const char *certificate_path, const char *key_path);
/* NULL is ignored. */
void tls_identity_release(tls_identity *self);

/* Has a session that has not yet shaken hands present `self`, which is held until tls_identity_detach. */
void tls_identity_attach(tls_identity *self, gnutls_session_t session);
void tls_identity_detach(tls_identity *self, gnutls_session_t session);
