/* One request and its response. The server owns an exchange, which is valid during the call that hands it over and,
 * for whoever calls http_watch there, until `ended`. Only the loop's thread may touch it, and no callback is made from
 * within a call to this module.
 *
 * Exchanges share the room for bodies, and the connections, by quota.h's rule. One that gives way ends for its watcher
 * as if the client had gone. The client gets a 429, or loses its connection if the response has begun. */
#pragma once

#include "daemon/front/http/record.h"
#include "lib/api/error.h"

typedef struct http_exchange http_exchange;

const char *http_method(const http_exchange *self);
/* Decoded, and without the query. */
const char *http_path(const http_exchange *self);
/* Fills `values` with up to `most` of those that the query gives for `name`, decoded, and returns how many. */
size_t http_query(const http_exchange *self, const char *name, const char **values, size_t most);
/* Of the request, or NULL. */
const char *http_header(const http_exchange *self, const char *name);
/* Whether its headers announce one. */
bool http_has_body(const http_exchange *self);
/* What will be logged of it, for others to add to. */
request_record *http_record(http_exchange *self);
/* The caller frees it. It counts against the server's room for bodies until the response begins, or until the next call
 * says that what was made of it is now counted elsewhere. */
strbuf http_take_body(http_exchange *self);
void http_release_body(http_exchange *self);

/* `ended` is called once, when the response has been sent or the client is gone. A later call replaces this one, and
 * NULL withdraws it. */
void http_watch(http_exchange *self, void (*ended)(void *context), void *context);

/* Before the response: it depends on who asks, and a page of `origin` may read it. That is the request's own Origin
 * header, "*", or NULL for no page. */
void http_share_with(http_exchange *self, const char *origin);
bool http_is_shared(const http_exchange *self);

bool http_has_response(const http_exchange *self);
/* Whether its client has taken nothing of a waiting response for half a second. */
bool http_is_stalled(const http_exchange *self);
/* An exchange gets one response. This one takes over the JSON in `body`. Like the next two it becomes a 429 if the room
 * for bodies cannot hold it. */
void http_respond(http_exchange *self, int http_status, strbuf *body);
/* A 200 that takes over `body`. */
void http_respond_as(http_exchange *self, const char *content_type, strbuf *body);
/* A 200 that takes over the plain text in `body`. */
void http_respond_text(http_exchange *self, strbuf *body);
/* A 200 with bytes that last as long as the process. */
void http_respond_static(http_exchange *self, const char *content_type, str body);
/* Consumes `error`. A 429 or a 503 carries Retry-After. */
void http_respond_error(http_exchange *self, api_fault fault, status error);

/* Appends what is ready to the empty `out`, stopping soon after `enough` bytes, and returns true at the body's end. If
 * nothing is ready it is not asked again until http_wake. It is only asked for what the client is able to take. */
typedef bool http_writer(void *context, strbuf *out, size_t enough);

/* A 200 whose body is `start`, which is taken over, and then whatever `write` gives. */
void http_respond_in_pieces(http_exchange *self, const char *content_type, strbuf *start, http_writer *write,
                            void *context);
/* Such a body ends with `last`, after what has been written so far. `write` is not called again. */
void http_end_with(http_exchange *self, str last);
/* Closes the connection, wherever the response has got to. */
void http_drop(http_exchange *self);
/* After a call that responds, within the same pass of the loop. */
void http_add_header(http_exchange *self, const char *name, const char *value);
void http_wake(http_exchange *self);
