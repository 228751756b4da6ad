#include "daemon/front/access/access.h"

#include <sodium.h>
#include <strings.h>

#include "daemon/front/access/origin.h"

static const struct {
    const char *word; /* the setting is server.WORD_key_file */
    size_t offset;    /* of its path in a config */
} KINDS[KEY_KINDS] = {
    [KEYS_ADMIN] = {"admin", offsetof(config, server.admin_key_file)},
    [KEYS_API] = {"api", offsetof(config, server.api_key_file)},
    [KEYS_METRICS] = {"metrics", offsetof(config, server.metrics_key_file)},
};

const char *access_key_path(const config *settings, key_kind kind) {
    return *(const char *const *)((const char *)settings + KINDS[kind].offset);
}

status access_read_keys(key_set *out, const char *path, key_kind kind) {
    return status_context(key_set_read(out, path, KINDS[kind].word), "server.%s_key_file", KINDS[kind].word);
}

status access_read_tls(tls_identity **out, const config *settings) {
    if (!settings->server.tls_cert) {
        return STATUS_OK;
    }
    return status_context(tls_identity_read(out, settings->server.tls_cert, settings->server.tls_key),
                          "server.tls_cert and server.tls_key");
}

/* The config has checked server.listen, but the socket may come from systemd, or from the config before a reload. */
static status check_listener(const config *settings, const net_address *bound) {
    if (!bound || settings->server.api_key_file || settings->server.allow_anonymous ||
        config_is_loopback(bound->host)) {
        return STATUS_OK;
    }
    return status_fail(STATUS_INVALID,
                       "the server listens on %s, which is not a loopback address; set server.api_key_file, or "
                       "server.allow_anonymous = true",
                       address_format(bound).text);
}

static status read_files(access_rules *self, const config *settings) {
    if (sodium_init() < 0) {
        return status_fail(STATUS_IO, "cannot initialise libsodium");
    }
    for (key_kind kind = 0; kind < KEY_KINDS; kind++) {
        const char *path = access_key_path(settings, kind);
        if (path) {
            self->files[kind].path = str_copy(str_of(path));
            TRY(access_read_keys(&self->files[kind].keys, path, kind));
        }
    }
    return access_read_tls(&self->tls, settings);
}

status access_prepare(access_rules *out, const config *settings, const net_address *bound) {
    *out = (access_rules){.allow_anonymous = settings->server.allow_anonymous};
    TRY(check_listener(settings, bound));
    cors_set(&out->cors, &settings->server.allowed_origins);
    status error = read_files(out, settings);
    if (error) {
        access_free(out);
    }
    return error;
}

void access_free(access_rules *self) {
    for (key_file *file = self->files; file != self->files + KEY_KINDS; file++) {
        free(file->path);
        key_set_free(&file->keys);
    }
    cors_free(&self->cors);
    tls_identity_release(self->tls);
    *self = (access_rules){0};
}

/* A config that is read while an editor is writing it may lack any line, and that must not open the server to all. */
status access_check_change(const access_rules *self, const config *next, const net_address *bound) {
    TRY(check_listener(next, bound));
    if (!self->tls != !next->server.tls_cert) {
        return status_fail(STATUS_INVALID, "server.tls_cert: turning TLS on or off needs a restart");
    }
    for (key_kind kind = 0; kind < KEY_KINDS; kind++) {
        if (self->files[kind].path && !access_key_path(next, kind)) {
            return status_fail(STATUS_INVALID,
                               "server.%s_key_file: turning keys off needs a restart. To revoke them all, empty %s",
                               KINDS[kind].word, self->files[kind].path);
        }
    }
    return STATUS_OK;
}

/* Empty if there is none. */
static str bearer_key(const http_exchange *exchange) {
    const str scheme = STR("Bearer ");
    const char *header = http_header(exchange, "Authorization");
    return header && strncasecmp(header, scheme.ptr, scheme.len) == 0 ? str_trim(str_of(header + scheme.len)) : STR("");
}

/* The same for the header of Anthropic's clients. */
static str anthropic_key(const http_exchange *exchange) {
    const char *header = http_header(exchange, "x-api-key");
    return str_trim(str_of(header ? header : ""));
}

static void ask_for_key(http_exchange *exchange, bool has_wrong_key) {
    const char *message = has_wrong_key
                              ? "The API key is not valid."
                              : "This route needs a key. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.";
    http_respond_error(exchange, (api_fault){401, NULL, has_wrong_key ? "invalid_api_key" : "missing_api_key"},
                       status_fail(STATUS_INVALID, "%s", message));
    http_add_header(exchange, "WWW-Authenticate", "Bearer");
}

static void admit_without_key(const access_rules *self, http_exchange *exchange) {
    api_fault fault = {403, NULL, "host_not_allowed"};
    status error = self->allow_anonymous ? STATUS_OK : origin_check_host(exchange);
    if (!error && !http_is_shared(exchange)) {
        fault.code = "origin_not_allowed";
        error = origin_check_sender(exchange);
    }
    if (error) {
        http_respond_error(exchange, fault, error);
    }
}

static bool lists(const access_rules *self, key_kind kind, const key_digest *key) {
    return key_set_find(&self->files[kind].keys, key);
}

/* The file whose keys a route asks for. Admin keys open every route as well. */
static key_kind kind_for(const access_rules *self, access_level needed) {
    if (needed == ACCESS_OPERATOR) {
        return KEYS_ADMIN;
    }
    key_kind own = needed == ACCESS_ADMIN ? KEYS_ADMIN : needed == ACCESS_METRICS ? KEYS_METRICS : KEYS_API;
    return self->files[own].path ? own : KEYS_API;
}

static bool opens(const access_rules *self, key_kind asked, const key_digest *key) {
    bool needs_no_key = !self->files[asked].path && !self->files[KEYS_API].path;
    return needs_no_key || lists(self, asked, key) || lists(self, KEYS_ADMIN, key);
}

static void grant_rights(const access_rules *self, caller *sender) {
    bool has_no_keys = !self->files[KEYS_API].path && !self->files[KEYS_ADMIN].path;
    sender->is_operator = has_no_keys || lists(self, KEYS_ADMIN, &sender->key);
    sender->sees_all_usage = sender->is_operator || lists(self, KEYS_METRICS, &sender->key);
}

/* A key that no file lists counts as none: OpenAI's clients send one even to a server that asks for none. */
static caller identify(const access_rules *self, str key) {
    key_digest digest = key_digest_of(key);
    const known_key *best = NULL;
    for (key_kind kind = 0; kind < KEY_KINDS; kind++) {
        const known_key *known = key_set_find(&self->files[kind].keys, &digest);
        best = known && (!best || (known->is_named && !best->is_named)) ? known : best;
    }
    caller sender = best ? (caller){.key = digest, .label = best->label} : (caller){0};
    grant_rights(self, &sender);
    return sender;
}

static void refuse_known_key(http_exchange *exchange, key_kind asked) {
    static const char *const codes[KEY_KINDS] = {
        [KEYS_ADMIN] = "admin_key_required", [KEYS_API] = "metrics_key_only", [KEYS_METRICS] = "metrics_key_required"};
    http_respond_error(
        exchange, (api_fault){403, NULL, codes[asked]},
        status_fail(STATUS_INVALID, "This route needs a key from server.%s_key_file.", KINDS[asked].word));
}

/* No public route takes a body, and strangers are not to fill the room for those. */
static bool is_open_to_all(const http_exchange *exchange, access_level needed) {
    return needed == ACCESS_PUBLIC && !http_has_body(exchange);
}

static bool check_key(const access_rules *self, http_exchange *exchange, access_level needed) {
    const key_digest *key = &http_record(exchange)->caller.key;
    key_kind asked = kind_for(self, needed);
    if (opens(self, asked, key)) {
        return true;
    }
    if (lists(self, KEYS_API, key) || lists(self, KEYS_METRICS, key)) {
        refuse_known_key(exchange, asked);
    } else {
        ask_for_key(exchange, bearer_key(exchange).len > 0 || anthropic_key(exchange).len > 0);
    }
    return false;
}

void access_admit(const access_rules *self, http_exchange *exchange, access_level needed) {
    cors_admit(&self->cors, exchange, self->files[KEYS_API].path);
    if (is_open_to_all(exchange, needed) || cors_is_preflight(exchange)) {
        return;
    }
    caller *sender = &http_record(exchange)->caller;
    *sender = identify(self, bearer_key(exchange));
    if (!*sender->label.text && anthropic_key(exchange).len > 0) {
        *sender = identify(self, anthropic_key(exchange));
    }
    if (check_key(self, exchange, needed) && !*sender->label.text) {
        admit_without_key(self, exchange);
    }
}

bool access_confirm(const access_rules *self, http_exchange *exchange, access_level needed) {
    if (cors_is_preflight(exchange)) {
        cors_answer_preflight(exchange);
        return false;
    }
    grant_rights(self, &http_record(exchange)->caller);
    return is_open_to_all(exchange, needed) || check_key(self, exchange, needed);
}

void access_list_labels(const access_rules *self, map *labels) {
    for (const key_file *file = self->files; file != self->files + KEY_KINDS; file++) {
        known_key *known;
        for (size_t cursor = 0; (known = map_next(&file->keys.by_digest, &cursor));) {
            map_put(labels, str_of(known->label.text), known);
        }
    }
}
