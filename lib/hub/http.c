#include "lib/hub/http.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#include "lib/base/log.h"

enum {
    MAX_REDIRECTS = 10,
    FIRST_PAUSE_MS = 250,
    /* The next three are huggingface_hub's. */
    RATE_LIMIT_RETRIES = 5,
    FIRST_RATE_LIMIT_PAUSE_MS = 1000,
    MAX_RATE_LIMIT_PAUSE_MS = 8000, /* where the hub names no time */
    MAX_ASKED_SECONDS = 3600,
    RECEIVE_BYTES = 512 << 10,
    MAX_IGNORED_BYTES = 1 << 20,
};

typedef enum {
    HEADER_ETAG,
    HEADER_LENGTH,
    HEADER_LINKED_ETAG, /* the linked ones describe the file behind a redirect to a CDN */
    HEADER_LINKED_SIZE,
    HEADER_ERROR_CODE,
    HEADER_ERROR_MESSAGE,
    HEADER_RATE_LIMIT,
    HEADER_COUNT,
} header;

static const char *const header_names[HEADER_COUNT] = {
    "etag:", "content-length:", "x-linked-etag:", "x-linked-size:", "x-error-code:", "x-error-message:", "ratelimit:",
};

struct hub_http {
    const hub_settings *settings;
    hub_watcher watcher;
    CURL *curl;
    struct curl_slist *authorization;
    char error_text[CURL_ERROR_SIZE];
};

/* One request and its reply. */
typedef struct {
    hub_http *client;
    const hub_call *call;
    int64_t first_byte, body_bytes;
    int64_t position; /* how much of the resource the sink holds */
    long code;
    char headers[HEADER_COUNT][HUB_MAX_HEADER_BYTES];
    status sink_error;
    bool transient;
} exchange;

static size_t on_header(char *bytes, size_t size, size_t count, void *context) {
    exchange *reply = context;
    str line = {bytes, size * count};
    /* A proxy's reply may come first. */
    if (str_starts_with(line, STR("HTTP/"))) {
        memset(reply->headers, 0, sizeof reply->headers);
    }
    for (int i = 0; i < HEADER_COUNT; i++) {
        size_t len = strlen(header_names[i]);
        if (line.len >= len && strncasecmp(bytes, header_names[i], len) == 0) {
            str value = str_trim(str_slice(line, len, line.len));
            snprintf(reply->headers[i], HUB_MAX_HEADER_BYTES, "%.*s", STR_ARG(value));
        }
    }
    return line.len;
}

static bool is_success(long code) {
    return code == 200 || code == 206;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context) {
    exchange *reply = context;
    str body = {bytes, size * count};
    curl_easy_getinfo(reply->client->curl, CURLINFO_RESPONSE_CODE, &reply->code);
    int64_t offset = (reply->code == 206 ? reply->first_byte : 0) + reply->body_bytes;
    reply->body_bytes += (int64_t)body.len;
    if (!is_success(reply->code)) {
        return reply->body_bytes > MAX_IGNORED_BYTES ? 0 : body.len;
    }
    reply->sink_error = reply->call->sink(reply->call->context, offset, body);
    reply->position = offset + (int64_t)body.len;
    return reply->sink_error ? 0 : body.len;
}

static void set_fixed_options(hub_http *self) {
    const hub_settings *settings = self->settings;
    curl_easy_setopt(self->curl, CURLOPT_USERAGENT, "lockstepd");
    curl_easy_setopt(self->curl, CURLOPT_ERRORBUFFER, self->error_text);
    curl_easy_setopt(self->curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(self->curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(self->curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BYTES);
    curl_easy_setopt(self->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    if (settings->ca_file) {
        curl_easy_setopt(self->curl, CURLOPT_CAINFO, settings->ca_file);
    }
    if (settings->ca_folder) {
        curl_easy_setopt(self->curl, CURLOPT_CAPATH, settings->ca_folder);
    }
    if (settings->token) {
        char *line = str_format("Authorization: Bearer %s", settings->token);
        self->authorization = curl_slist_append(NULL, line);
        free(line);
    }
}

static bool is_web_address(const char *url) {
    return str_starts_with(str_of(url), STR("https://")) || str_starts_with(str_of(url), STR("http://"));
}

status hub_http_open(hub_http **out, const hub_settings *settings, hub_watcher watcher) {
    *out = NULL;
    if (!is_web_address(settings->endpoint)) {
        return status_fail(STATUS_INVALID, "HF_ENDPOINT is \"%s\", but must start with https:// or http://",
                           settings->endpoint);
    }
    CURL *curl = curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK ? curl_easy_init() : NULL;
    if (!curl) {
        return status_fail(STATUS_IO, "cannot start libcurl");
    }
    *out = mem_copy(&(hub_http){.settings = settings, .watcher = watcher, .curl = curl}, 1, sizeof **out);
    set_fixed_options(*out);
    return STATUS_OK;
}

void hub_http_close(hub_http *self) {
    if (self) {
        curl_easy_cleanup(self->curl);
        curl_slist_free_all(self->authorization);
        curl_global_cleanup();
        free(self);
    }
}

const char *hub_http_escape(hub_http *self, arena *pool, const char *text) {
    char *escaped = curl_easy_escape(self->curl, text, 0);
    const char *copy = arena_format(pool, "%s", escaped ? escaped : "");
    curl_free(escaped);
    return copy;
}

static bool is_under_endpoint(const hub_settings *settings, const char *url) {
    return str_starts_with(str_of(url), str_of(settings->endpoint)) && url[strlen(settings->endpoint)] == '/';
}

static bool is_permanent(CURLcode result) {
    return result == CURLE_URL_MALFORMAT || result == CURLE_PEER_FAILED_VERIFICATION ||
           result == CURLE_SSL_CACERT_BADFILE;
}

static status perform(exchange *reply, const char *url) {
    hub_http *self = reply->client;
    const hub_settings *settings = self->settings;
    bool is_download = reply->call->is_download;
    long seconds = is_download ? settings->stall_timeout_seconds : settings->metadata_timeout_seconds;
    char range[32];
    snprintf(range, sizeof range, "%" PRId64 "-", reply->first_byte);
    curl_easy_setopt(self->curl, CURLOPT_URL, url);
    curl_easy_setopt(self->curl, reply->call->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(self->curl, CURLOPT_HTTPHEADER, is_under_endpoint(settings, url) ? self->authorization : NULL);
    curl_easy_setopt(self->curl, CURLOPT_RANGE, reply->first_byte ? range : NULL);
    curl_easy_setopt(self->curl, CURLOPT_CONNECTTIMEOUT, seconds);
    curl_easy_setopt(self->curl, CURLOPT_LOW_SPEED_TIME, seconds);
    curl_easy_setopt(self->curl, CURLOPT_TIMEOUT, is_download ? 0L : seconds);
    curl_easy_setopt(self->curl, CURLOPT_HEADERDATA, reply);
    curl_easy_setopt(self->curl, CURLOPT_WRITEDATA, reply);
    reply->body_bytes = 0;
    CURLcode result = curl_easy_perform(self->curl);
    curl_easy_getinfo(self->curl, CURLINFO_RESPONSE_CODE, &reply->code);
    if (result == CURLE_OK || reply->sink_error) {
        return reply->sink_error;
    }
    reply->transient = !is_permanent(result);
    return status_fail(STATUS_IO, "the connection to %s failed: %s", settings->endpoint,
                       *self->error_text ? self->error_text : curl_easy_strerror(result));
}

static status explain_denial(const exchange *reply) {
    const hub_settings *settings = reply->client->settings;
    /* The hub does not tell strangers whether a private repository exists. */
    bool gated = strcmp(reply->headers[HEADER_ERROR_CODE], "GatedRepo") == 0;
    const char *cause = gated ? "the model is gated: accept its terms on its page" : "no such model, or it is private";
    if (!settings->token) {
        return status_fail(gated ? STATUS_IO : STATUS_NOT_FOUND,
                           "%s (HTTP %ld from %s). No token was sent: set HF_TOKEN, or run `hf auth login`", cause,
                           reply->code, settings->endpoint);
    }
    return status_fail(gated ? STATUS_IO : STATUS_NOT_FOUND,
                       "%s (HTTP %ld from %s). The token in %s is not valid, or has no access to it", cause,
                       reply->code, settings->endpoint, settings->token_source);
}

static status explain_rate_limit(const hub_settings *settings) {
    return status_fail(STATUS_IO, "too many requests (HTTP 429 from %s). %s%s", settings->endpoint,
                       settings->token ? "The limit is that of the token in "
                                       : "No token was sent: for a higher limit, set HF_TOKEN or run `hf auth login`",
                       settings->token ? settings->token_source : "");
}

static status explain_refusal(exchange *reply, bool from_hub) {
    const char *endpoint = reply->client->settings->endpoint, *message = reply->headers[HEADER_ERROR_MESSAGE];
    if (from_hub && (reply->code == 401 || reply->code == 403)) {
        return explain_denial(reply);
    }
    if (from_hub && reply->code == 404) {
        bool revision = strcmp(reply->headers[HEADER_ERROR_CODE], "RevisionNotFound") == 0;
        return status_fail(STATUS_NOT_FOUND, "%s (HTTP 404 from %s)", revision ? "no such revision" : "not found",
                           endpoint);
    }
    /* A signed address on the CDN expires, and asking the hub again gives a new one. */
    reply->transient = !from_hub || reply->code == 408 || reply->code == 429 || reply->code >= 500;
    if (from_hub && reply->code == 429) {
        return explain_rate_limit(reply->client->settings);
    }
    return status_fail(STATUS_IO, "HTTP %ld from %s%s%s%s", reply->code, from_hub ? "" : "the file server of ",
                       endpoint, *message ? ": " : "", message);
}

static bool is_described_by_link(const exchange *reply) {
    return *reply->headers[HEADER_LINKED_ETAG] && *reply->headers[HEADER_LINKED_SIZE];
}

/* Redirects are followed here, not by libcurl, to decide for each address whether it gets the token. */
static status follow(exchange *reply, arena *pool) {
    const char *url = reply->call->url;
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        TRY(perform(reply, url));
        char *next = NULL;
        curl_easy_getinfo(reply->client->curl, CURLINFO_REDIRECT_URL, &next);
        if (is_success(reply->code) || (next && !reply->call->sink && is_described_by_link(reply))) {
            return STATUS_OK;
        }
        if (!next) {
            return explain_refusal(reply, is_under_endpoint(reply->client->settings, url));
        }
        if (!is_web_address(next)) {
            return status_fail(STATUS_IO, "the hub redirects to an address that is not HTTP or HTTPS");
        }
        url = arena_format(pool, "%s", next);
    }
    return status_fail(STATUS_IO, "the hub redirects more than %d times", MAX_REDIRECTS);
}

static void describe(hub_file_info *info, const exchange *reply) {
    const char *etag = reply->headers[*reply->headers[HEADER_LINKED_ETAG] ? HEADER_LINKED_ETAG : HEADER_ETAG];
    const char *size = reply->headers[*reply->headers[HEADER_LINKED_SIZE] ? HEADER_LINKED_SIZE : HEADER_LENGTH];
    etag += str_starts_with(str_of(etag), STR("W/")) ? 2 : 0;
    etag += *etag == '"';
    snprintf(info->etag, sizeof info->etag, "%.*s", (int)strcspn(etag, "\""), etag);
    char *end = NULL;
    int64_t bytes = strtoll(size, &end, 10);
    info->bytes = *size && !*end && bytes >= 0 ? bytes : -1;
}

/* RateLimit is a list of quotas, each such as `"api";r=0;t=55`: the requests that remain, and the seconds until there
 * are more. Every reply has it, so only a quota that is used up explains a refusal. -1 if none is. */
static long seconds_until_reset(const char *quotas) {
    long longest = -1, remaining = -1, seconds = -1;
    for (const char *at = quotas; *at; at++) {
        char name[2], digits[10];
        if (*at == ',') {
            remaining = seconds = -1;
        } else if (sscanf(at, "; %1[rt] = %9[0-9]", name, digits) == 2) {
            *(*name == 'r' ? &remaining : &seconds) = strtol(digits, NULL, 10);
            longest = remaining == 0 ? MAX_OF(longest, seconds) : longest;
        }
    }
    return longest;
}

/* `failures` counts those of this reply's kind, from 1. */
static long choose_pause_ms(const exchange *reply, int failures) {
    curl_off_t retry_after = 0;
    curl_easy_getinfo(reply->client->curl, CURLINFO_RETRY_AFTER, &retry_after);
    long asked = reply->code == 429 ? seconds_until_reset(reply->headers[HEADER_RATE_LIMIT]) : -1;
    asked = asked < 0 && retry_after > 0 ? retry_after : asked;
    if (asked >= 0) {
        return (MIN_OF(asked, MAX_ASKED_SECONDS) + 1) * 1000; /* the server may have rounded down */
    }
    return reply->code == 429 ? MIN_OF((long)FIRST_RATE_LIMIT_PAUSE_MS << (failures - 1), MAX_RATE_LIMIT_PAUSE_MS)
                              : (long)FIRST_PAUSE_MS << (failures - 1);
}

/* A pause may last minutes, so the watcher hears of it, and can end it. */
static status pause_for(const hub_http *self, long pause_ms) {
    for (; pause_ms > 0; pause_ms -= FIRST_PAUSE_MS) {
        TRY(self->watcher.call ? self->watcher.call(self->watcher.context, 0, 0) : STATUS_OK);
        nanosleep(&(struct timespec){.tv_nsec = FIRST_PAUSE_MS * 1000000L}, NULL);
    }
    return STATUS_OK;
}

status hub_http_fetch(hub_http *self, const hub_call *call, hub_file_info *info) {
    int64_t position = call->first_byte, furthest = position;
    for (int failures = 0, rate_limits = 0;;) {
        exchange reply = {.client = self, .call = call, .first_byte = position, .position = position};
        arena pool = {0};
        status error = follow(&reply, &pool);
        arena_free(&pool);
        position = call->is_download ? reply.position : 0;
        if (position > furthest) {
            furthest = position;
            failures = rate_limits = 0;
        }
        if (!error && info) {
            describe(info, &reply);
        }
        bool is_limited = reply.code == 429 && call->attempts > 1;
        bool gives_up = is_limited ? ++rate_limits > RATE_LIMIT_RETRIES : ++failures >= call->attempts;
        if (!error || !reply.transient || gives_up) {
            return error;
        }
        long pause_ms = choose_pause_ms(&reply, is_limited ? rate_limits : failures);
        log_warning("%s; trying again in %g s", error->message, (double)pause_ms / 1000);
        status_free(error);
        TRY(pause_for(self, pause_ms));
    }
}
