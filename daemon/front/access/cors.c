#include "daemon/front/access/cors.h"

#include <string.h>

void cors_set(cors_rules *self, const config_names *origins) {
    cors_free(self);
    const char **copies = arena_alloc(&self->pool, origins->count, sizeof *copies);
    for (size_t index = 0; index < origins->count; index++) {
        copies[index] = arena_format(&self->pool, "%s", origins->items[index]);
    }
    self->origins = (config_names){copies, origins->count};
}

void cors_free(cors_rules *self) {
    arena_free(&self->pool);
    *self = (cors_rules){0};
}

void cors_admit(const cors_rules *self, http_exchange *exchange, bool has_keys) {
    const char *origin = http_header(exchange, "Origin"), *allowed = NULL;
    for (size_t index = 0; origin && !allowed && index < self->origins.count; index++) {
        const char *listed = self->origins.items[index];
        if (strcmp(listed, "*") == 0) {
            allowed = has_keys ? "*" : NULL;
        } else if (strcmp(listed, origin) == 0) {
            allowed = origin;
        }
    }
    if (self->origins.count > 0) {
        http_share_with(exchange, allowed);
    }
}

bool cors_is_preflight(const http_exchange *exchange) {
    return http_is_shared(exchange) && strcmp(http_method(exchange), "OPTIONS") == 0 &&
           http_header(exchange, "Access-Control-Request-Method") && !http_has_body(exchange);
}

/* The SDKs send a dozen headers of their own, so whichever a page asks for are allowed. They are named, since "*" would
 * leave out Authorization. */
void cors_answer_preflight(http_exchange *exchange) {
    static const char NAMES[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_., ";
    const char *headers = http_header(exchange, "Access-Control-Request-Headers");
    http_respond_static(exchange, "text/plain; charset=utf-8", STR(""));
    http_add_header(exchange, "Access-Control-Allow-Methods", "GET, HEAD, POST, DELETE");
    http_add_header(exchange, "Access-Control-Max-Age", "600");
    if (headers && *headers && strspn(headers, NAMES) == strlen(headers)) {
        http_add_header(exchange, "Access-Control-Allow-Headers", headers);
    }
    /* Chromium asks this before a public page may reach a private address. */
    if (http_header(exchange, "Access-Control-Request-Private-Network")) {
        http_add_header(exchange, "Access-Control-Allow-Private-Network", "true");
    }
}
