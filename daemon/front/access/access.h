/* Who may use the server: its keys and its certificate, as read from the files that a config names. The front owns the
 * rules in force, and only the loop's thread may touch those. Rules keep no pointer into the config. */
#pragma once

#include "daemon/config.h"
#include "daemon/front/access/keys.h"
#include "daemon/front/http/exchange.h"
#include "daemon/front/http/tls.h"
#include "daemon/net/address.h"

typedef enum { ACCESS_USER, ACCESS_ADMIN, ACCESS_PUBLIC } access_level;

typedef struct {
    key_set user_keys, admin_keys; /* empty only if there is no such file */
    bool allow_anonymous;
    tls_identity *tls; /* NULL for plain HTTP */
} access_rules;

/* Reads the files. `bound` is where the server really listens, or NULL if it does not. `current` are the rules in
 * force, or NULL at the start. An error leaves nothing to free. */
MUST_USE status access_prepare(access_rules *out, const config *settings, const net_address *bound,
                               const access_rules *current);
/* Takes over `prepared`. Requests that were admitted go on, and open connections keep their certificate. */
void access_apply(access_rules *current, access_rules *prepared);
void access_free(access_rules *self);

/* Judges a request by its headers, and responds if it is refused. */
void access_admit(const access_rules *self, http_exchange *exchange, access_level needed);
