#include "daemon/front/access/origin.h"

#include <arpa/inet.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/base/mem.h"

/* The public DNS has none of these. Containers reach their host by the last. */
static const char *const PRIVATE_NAMES[] = {"localhost", "localhost.", "*.localhost", "*.internal"};

static bool is_same_origin(const http_exchange *exchange) {
    /* The browser's own verdict also holds behind a proxy that rewrites Host. "none" is the address bar. */
    const char *site = http_header(exchange, "Sec-Fetch-Site");
    if (site) {
        return strcmp(site, "same-origin") == 0 || strcmp(site, "none") == 0;
    }
    const char *origin = http_header(exchange, "Origin"), *host = http_header(exchange, "Host");
    const char *scheme_end = origin ? strstr(origin, "://") : NULL;
    return !origin || (scheme_end && host && strcasecmp(scheme_end + strlen("://"), host) == 0);
}

/* An old browser's form has no Origin, but cannot claim to be JSON. `curl -d` claims to be a form, with no Referer. */
static bool is_form_of_a_page(const http_exchange *exchange) {
    const char *type = http_header(exchange, "Content-Type");
    return http_has_body(exchange) && http_header(exchange, "Referer") && !http_header(exchange, "Origin") &&
           !(type && fnmatch("application/json*", type, FNM_CASEFOLD) == 0);
}

status origin_check_sender(const http_exchange *exchange) {
    if (is_same_origin(exchange) && !is_form_of_a_page(exchange)) {
        return STATUS_OK;
    }
    return status_fail(STATUS_INVALID, "A page on another origin may not use a server that has no API keys, unless "
                                       "server.allowed_origins lists that origin.");
}

status origin_check_host(const http_exchange *exchange) {
    const char *host = http_header(exchange, "Host");
    if (!host || *host == '[') {
        return STATUS_OK;
    }
    char *name = str_copy((str){host, strcspn(host, ":")});
    bool is_own = inet_pton(AF_INET, name, &(struct in_addr){0}) == 1;
    for (size_t index = 0; index < COUNT_OF(PRIVATE_NAMES); index++) {
        is_own |= fnmatch(PRIVATE_NAMES[index], name, FNM_CASEFOLD) == 0;
    }
    free(name);
    return is_own
               ? STATUS_OK
               : status_fail(STATUS_INVALID,
                             "This server has no API keys, so it answers only as localhost or by its address, not as "
                             "'%.*s'. Behind a proxy, set server.api_key_file or server.allow_anonymous.",
                             STR_ARG(str_excerpt(str_of(host), 200)));
}
