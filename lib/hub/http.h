/* Requests to the hub over libcurl, with redirects, retries and resumption, and its refusals put into words. The token
 * goes only to addresses under the endpoint. The caller owns a client, and uses it from one thread. */
#pragma once

#include <stdint.h>

#include "lib/base/str.h"
#include "lib/hub/hub.h"
#include "lib/hub/settings.h"

enum { HUB_MAX_HEADER_BYTES = 256 };

typedef struct hub_http hub_http;

typedef struct {
    const char *url;
    int attempts;       /* in a row that bring nothing new. Unless it is 1, a rate limit has retries of its own */
    bool is_download;   /* it may take long, and goes on where it broke off */
    int64_t first_byte; /* of a download */
    /* Takes the body in order. `offset` returns to 0 when the server starts over. Its error is final. NULL asks for the
     * headers only. */
    status (*sink)(void *context, int64_t offset, str bytes);
    void *context;
} hub_call;

/* A stored file, as the hub's headers describe it. */
typedef struct {
    char etag[HUB_MAX_HEADER_BYTES]; /* without quotes; empty if there is none */
    int64_t bytes;                   /* -1 if unknown */
} hub_file_info;

/* `settings` outlives the client. */
MUST_USE status hub_http_open(hub_http **out, const hub_settings *settings, hub_watcher watcher);
/* Accepts NULL. */
void hub_http_close(hub_http *self);

/* `text` as one segment of a URL's path. */
const char *hub_http_escape(hub_http *self, arena *pool, const char *text);
/* `info` may be NULL. What is missing is STATUS_NOT_FOUND; other refusals and network faults are STATUS_IO. */
MUST_USE status hub_http_fetch(hub_http *self, const hub_call *call, hub_file_info *info);
