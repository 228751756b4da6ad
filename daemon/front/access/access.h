/* Who may use the server: its keys and its certificate, as read from the files that a config names. The front owns the
 * rules in force, and only the loop's thread may touch those. Rules keep no pointer into the config. */
#pragma once

#include "daemon/config/config.h"
#include "daemon/front/access/cors.h"
#include "daemon/front/access/keys.h"
#include "daemon/front/http/exchange.h"
#include "daemon/front/http/tls.h"
#include "daemon/net/address.h"

/* What a route needs. Without admin keys, any API key passes for ACCESS_ADMIN, but none for ACCESS_OPERATOR. */
typedef enum { ACCESS_USER, ACCESS_ADMIN, ACCESS_OPERATOR, ACCESS_METRICS, ACCESS_PUBLIC } access_level;

/* A key that is in several files has the rights of all of them, and its label from the first that names it. */
typedef enum { KEYS_ADMIN, KEYS_API, KEYS_METRICS, KEY_KINDS } key_kind;

typedef struct {
    char *path;   /* NULL if there is no such file */
    key_set keys; /* empty if all were revoked, and then the file's routes are closed */
} key_file;

typedef struct {
    key_file files[KEY_KINDS];
    bool allow_anonymous;
    cors_rules cors;
    tls_identity *tls; /* NULL for plain HTTP */
} access_rules;

/* Reads the files. `bound` is where the server really listens, or NULL if it does not. An error leaves nothing to free.
 */
MUST_USE status access_prepare(access_rules *out, const config *settings, const net_address *bound);
void access_free(access_rules *self);

/* For a reload. Fails if `next` would open the server wider than a running daemon may be opened. */
MUST_USE status access_check_change(const access_rules *self, const config *next, const net_address *bound);
/* NULL if `settings` has no such file. */
const char *access_key_path(const config *settings, key_kind kind);
/* key_set_read, with the setting's name in its error. On any thread, like the next. */
MUST_USE status access_read_keys(key_set *out, const char *path, key_kind kind);
/* Leaves `out` alone if `settings` has no certificate. */
MUST_USE status access_read_tls(tls_identity **out, const config *settings);

/* Judges a request by its headers, and responds if it is refused. Its record then says who sent it. */
void access_admit(const access_rules *self, http_exchange *exchange, access_level needed);
/* Judges an admitted request again, since its key may have been revoked while its body arrived or the model loaded.
 * It keeps its sender, but loses the rights that the key has lost. Responds and returns false if it is refused now, or
 * is a browser's preflight, which no route sees. */
bool access_confirm(const access_rules *self, http_exchange *exchange, access_level needed);
/* Adds the label of each key in force to `labels`, as a key of that map. */
void access_list_labels(const access_rules *self, map *labels);
