#include <string.h>

#include "daemon/front/http/internal.h"
#include "daemon/net/handle.h"
#include "lib/base/mem.h"

enum {
    PIECE_BYTES = 16 << 10,
    /* Bodies share this much, or twice the limit on one. */
    BODY_ROOM_BYTES = 128 << 20,
    /* Up to this size a body is part of its connection's memory, so a refusal can always be sent. */
    SMALL_BODY_BYTES = 4 << 10,
    /* Whole requests leave one connection in so many to clients that have yet to say who they are. */
    SPARE_CONNECTION_SHARE = 8,
    /* A client that has taken nothing of its response for this long is the first to lose its connection. */
    STALLED_MS = 500,
    /* libmicrohttpd can refuse a body only before its start or after its end. This much is read to get there. */
    MAX_DISCARDED_BYTES = 1 << 30,
    /* A client has the timeout for each so much of a body. */
    PROGRESS_BYTES = 256 << 10,
};

static const char REQUEST_ID_HEADER[] = "X-Request-Id";

typedef enum { ACCEPTED, BODY_TOO_LARGE, NO_BODY_ROOM, NO_CONNECTION_ROOM } verdict;

struct http_exchange {
    http_server *server;
    struct MHD_Connection *connection;
    const char *method, *path;
    int socket;
    request_record record;
    uv_poll_t hang_up; /* libmicrohttpd does not look at a suspended connection */
    bool watching_socket, suspended, handed_over, abandoned, body_unread;
    bool varies_by_origin;
    const char *shared_with;

    strbuf body;
    size_t discarded_bytes, untimed_bytes;
    verdict verdict;
    quota_claim body_claim, connection_claim;
    uint64_t sent_ms; /* when the client last had room for more of the response */

    void (*ended)(void *context);
    void *ended_context;

    struct MHD_Response *response;
    http_writer *write; /* NULL once it has written all */
    void *write_context;
    strbuf piece;
    size_t piece_sent;
};

const char *http_method(const http_exchange *self) {
    return self->method;
}

const char *http_path(const http_exchange *self) {
    return self->path;
}

typedef struct {
    const char *name;
    const char **values;
    size_t count, most;
} query_search;

static enum MHD_Result note_argument(void *context, enum MHD_ValueKind kind, const char *name, const char *value) {
    (void)kind;
    query_search *search = context;
    if (search->count < search->most && strcmp(name, search->name) == 0) {
        search->values[search->count++] = value ? value : "";
    }
    return MHD_YES;
}

size_t http_query(const http_exchange *self, const char *name, const char **values, size_t most) {
    query_search search = {name, values, .most = most};
    MHD_get_connection_values(self->connection, MHD_GET_ARGUMENT_KIND, note_argument, &search);
    return search.count;
}

const char *http_header(const http_exchange *self, const char *name) {
    return MHD_lookup_connection_value(self->connection, MHD_HEADER_KIND, name);
}

static size_t announced_bytes(const http_exchange *self) {
    const char *length = http_header(self, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return length ? strtoull(length, NULL, 10) : 0;
}

bool http_has_body(const http_exchange *self) {
    return announced_bytes(self) > 0 || http_header(self, MHD_HTTP_HEADER_TRANSFER_ENCODING);
}

request_record *http_record(http_exchange *self) {
    return &self->record;
}

strbuf http_take_body(http_exchange *self) {
    strbuf body = self->body;
    self->body = (strbuf){0};
    return body;
}

void http_release_body(http_exchange *self) {
    strbuf_free(&self->body);
    quota_release(&self->server->body_room, &self->body_claim);
}

/* Whether there is room for a body of this size in all, maybe at the cost of larger users. */
static bool hold_body_room(http_exchange *self, size_t bytes) {
    size_t held = self->body_claim.amount;
    return bytes <= MAX_OF(held, (size_t)SMALL_BODY_BYTES) ||
           quota_grow(&self->server->body_room, &self->body_claim, bytes - held);
}

void http_watch(http_exchange *self, void (*ended)(void *context), void *context) {
    self->ended = ended;
    self->ended_context = context;
}

static void tell_watcher(http_exchange *self) {
    void (*ended)(void *context) = self->ended;
    self->ended = NULL;
    if (ended) {
        ended(self->ended_context);
    }
}

static void suspend(http_exchange *self) {
    self->suspended = true;
    MHD_suspend_connection(self->connection);
}

void http_wake(http_exchange *self) {
    if (self->suspended) {
        self->suspended = false;
        self->sent_ms = uv_now(self->server->loop);
        MHD_resume_connection(self->connection);
        http_server_run_soon(self->server);
    }
}

void http_drop(http_exchange *self) {
    self->abandoned = true;
    /* libmicrohttpd misses an end of input that arrives together with data. This it notices. */
    shutdown(self->socket, SHUT_RDWR);
    http_wake(self);
}

void http_exchange_abandon(http_exchange *self) {
    tell_watcher(self);
    http_drop(self);
}

static api_fault fault_of(verdict reason) {
    return reason == BODY_TOO_LARGE ? (api_fault){413, NULL, "request_too_large"}
                                    : (api_fault){429, NULL, "server_busy"};
}

/* This is called from within another exchange's call, so the watcher hears of it only when libmicrohttpd next runs. An
 * upload hears of it at its end, since libmicrohttpd cannot answer sooner. */
static void give_way(http_exchange *self, verdict reason) {
    self->verdict = reason;
    if (self->response) {
        self->record.fault = fault_of(reason);
        http_drop(self);
    } else if (self->handed_over) {
        http_wake(self);
    } else {
        http_release_body(self);
    }
}

static void on_body_displaced(void *context) {
    give_way(context, NO_BODY_ROOM);
}

static void on_connection_displaced(void *context) {
    give_way(context, NO_CONNECTION_ROOM);
}

bool http_is_stalled(const http_exchange *self) {
    return self->response && !self->suspended && uv_now(self->server->loop) - self->sent_ms >= STALLED_MS;
}

static claim_standing standing_of(void *context) {
    const http_exchange *self = context;
    if (!self->response) {
        return CLAIM_WAITING;
    }
    return http_is_stalled(self) ? CLAIM_STALLED : CLAIM_SERVED;
}

void http_exchanges_init(http_server *server, size_t max_connections) {
    server->body_room = (quota){.limit = MAX_OF((size_t)BODY_ROOM_BYTES, 2 * server->options.max_body_bytes),
                                .displaced = on_body_displaced};
    server->connection_room = (quota){.limit = max_connections - max_connections / SPARE_CONNECTION_SHARE,
                                      .displaced = on_connection_displaced,
                                      .standing = standing_of};
}

static void on_hang_up(uv_poll_t *poll, int failure, int events) {
    (void)failure;
    (void)events;
    http_exchange *self = poll->data;
    uv_poll_stop(poll);
    /* What is ready in full is still sent, for a client that has closed only its own direction. */
    if (!self->response || self->write) {
        http_exchange_abandon(self);
    }
}

static bool watch_socket(http_exchange *self) {
    if (!self->watching_socket && uv_poll_init_socket(self->server->loop, &self->hang_up, self->socket) == 0) {
        self->watching_socket = true;
        self->hang_up.data = self;
        uv_poll_start(&self->hang_up, UV_DISCONNECT, on_hang_up);
    }
    return self->watching_socket;
}

void http_add_header(http_exchange *self, const char *name, const char *value) {
    MHD_add_response_header(self->response, name, value);
}

void http_share_with(http_exchange *self, const char *origin) {
    self->varies_by_origin = true;
    self->shared_with = origin;
}

bool http_is_shared(const http_exchange *self) {
    return self->shared_with;
}

bool http_has_response(const http_exchange *self) {
    return self->response;
}

static void set_response(http_exchange *self, int http_status, const char *type, struct MHD_Response *response) {
    self->sent_ms = uv_now(self->server->loop);
    self->record.http_status = http_status;
    self->response = response;
    self->abandoned |= !response;
    if (response) {
        http_add_header(self, MHD_HTTP_HEADER_CONTENT_TYPE, type);
        http_add_header(self, REQUEST_ID_HEADER, self->record.id);
    }
    if (response && self->record.protocol && self->record.protocol->id_header) {
        http_add_header(self, self->record.protocol->id_header, self->record.id);
    }
    if (response && self->varies_by_origin) {
        http_add_header(self, MHD_HTTP_HEADER_VARY, "Origin");
    }
    if (response && self->shared_with) {
        http_add_header(self, "Access-Control-Allow-Origin", self->shared_with);
        http_add_header(self, "Access-Control-Expose-Headers", "X-Request-Id, request-id, Retry-After, x-should-retry");
    }
    http_wake(self);
}

static void refuse(http_exchange *self, verdict reason) {
    status error;
    if (reason == BODY_TOO_LARGE) {
        error = status_fail(STATUS_LIMIT, "The request body is larger than %zu MiB (server.max_body_mb).",
                            self->server->options.max_body_bytes / MIB);
    } else if (reason == NO_BODY_ROOM) {
        error = status_fail(STATUS_LIMIT,
                            "Too many large bodies are being received or sent, and the largest users give way first. "
                            "Try again shortly.");
    } else {
        error = status_fail(STATUS_LIMIT, "Too many requests are open, and the key with the most gives way first. "
                                          "Try again shortly.");
    }
    http_respond_error(self, fault_of(reason), error);
}

/* It takes the request's place in the room, or clients that never read could pile up large replies without end. */
static void respond_whole(http_exchange *self, int http_status, const char *type, strbuf *body) {
    http_release_body(self);
    if (!hold_body_room(self, body->len)) {
        strbuf_free(body);
        refuse(self, NO_BODY_ROOM);
        return;
    }
    set_response(self, http_status, type,
                 MHD_create_response_from_buffer_with_free_callback(body->len, body->ptr, free));
    *body = (strbuf){0};
}

void http_respond(http_exchange *self, int http_status, strbuf *body) {
    respond_whole(self, http_status, "application/json", body);
}

void http_respond_as(http_exchange *self, const char *content_type, strbuf *body) {
    respond_whole(self, MHD_HTTP_OK, content_type, body);
}

void http_respond_text(http_exchange *self, strbuf *body) {
    respond_whole(self, MHD_HTTP_OK, "text/plain; charset=utf-8", body);
    /* It may quote a user, and no browser is to take that for a page. */
    http_add_header(self, "X-Content-Type-Options", "nosniff");
}

void http_respond_static(http_exchange *self, const char *content_type, str body) {
    http_release_body(self);
    set_response(self, MHD_HTTP_OK, content_type,
                 MHD_create_response_from_buffer(body.len, (void *)body.ptr, MHD_RESPMEM_PERSISTENT));
}

void http_respond_error(http_exchange *self, api_fault fault, status error) {
    strbuf body = {0};
    self->record.fault = fault;
    (self->record.protocol ? self->record.protocol->write_error : api_error_write)(&body, fault, error->message);
    status_free(error);
    http_respond(self, fault.http_status, &body);
    if (fault.http_status == MHD_HTTP_TOO_MANY_REQUESTS || fault.http_status == MHD_HTTP_SERVICE_UNAVAILABLE) {
        http_add_header(self, MHD_HTTP_HEADER_RETRY_AFTER, "1");
    }
}

static ssize_t read_piece(void *context, uint64_t position, char *out, size_t room) {
    (void)position;
    http_exchange *self = context;
    if (self->abandoned) {
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    self->sent_ms = uv_now(self->server->loop);
    if (self->piece_sent == self->piece.len) {
        strbuf_truncate(&self->piece, 0);
        self->piece_sent = 0;
        if (!self->write) {
            return MHD_CONTENT_READER_END_OF_STREAM;
        }
        if (self->write(self->write_context, &self->piece, PIECE_BYTES)) {
            self->write = NULL;
        } else if (self->piece.len == 0) {
            suspend(self);
        }
    }
    size_t bytes = MIN_OF(room, self->piece.len - self->piece_sent);
    memcpy(out, strbuf_view(&self->piece).ptr + self->piece_sent, bytes);
    self->piece_sent += bytes;
    return (ssize_t)bytes;
}

void http_respond_in_pieces(http_exchange *self, const char *content_type, strbuf *start, http_writer *write,
                            void *context) {
    http_release_body(self);
    self->piece = *start;
    *start = (strbuf){0};
    self->write = write;
    self->write_context = context;
    set_response(self, MHD_HTTP_OK, content_type,
                 MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, PIECE_BYTES, read_piece, self, NULL));
}

void http_end_with(http_exchange *self, str last) {
    strbuf_add(&self->piece, last);
    self->write = NULL;
    http_wake(self);
}

static verdict judge_body(http_exchange *self, size_t bytes) {
    if (bytes > self->server->options.max_body_bytes) {
        return BODY_TOO_LARGE;
    }
    return hold_body_room(self, bytes) ? ACCEPTED : NO_BODY_ROOM;
}

static enum MHD_Result take_data(http_exchange *self, str data) {
    self->untimed_bytes += data.len;
    if (self->untimed_bytes >= PROGRESS_BYTES) {
        self->untimed_bytes = 0;
        clients_restart_clock(self->connection, self->body_claim.tenant);
    }
    if (self->verdict == ACCEPTED) {
        self->verdict = judge_body(self, self->body.len + data.len);
    }
    if (self->verdict != ACCEPTED) {
        http_release_body(self);
        self->discarded_bytes += data.len;
        return self->discarded_bytes <= MAX_DISCARDED_BYTES ? MHD_YES : MHD_NO;
    }
    strbuf_add(&self->body, data);
    return MHD_YES;
}

static enum MHD_Result send_response(http_exchange *self) {
    if (self->abandoned) {
        return MHD_NO;
    }
    if (self->server->draining) {
        http_add_header(self, MHD_HTTP_HEADER_CONNECTION, "close");
    }
    return MHD_queue_response(self->connection, (unsigned)self->record.http_status, self->response);
}

/* Before libmicrohttpd answers an Expect header, so a client that asks first sends nothing in vain. A body takes the
 * room for its announced size now, or a large one would displace others while it still looked small. */
static enum MHD_Result take_headers(http_exchange *self) {
    self->server->options.admit(self->server->options.context, self);
    uint64_t tenant = caller_tenant(&self->record.caller);
    self->body_claim.tenant = self->connection_claim.tenant = tenant;
    clients_restart_clock(self->connection, tenant);
    self->verdict = self->response ? ACCEPTED : judge_body(self, announced_bytes(self));
    if (self->verdict != ACCEPTED) {
        refuse(self, self->verdict);
    }
    if (self->response || self->abandoned) {
        self->body_unread = http_has_body(self);
        return send_response(self);
    }
    return strcmp(self->method, MHD_HTTP_METHOD_GET) == 0 || watch_socket(self) ? MHD_YES : MHD_NO;
}

/* A request without room stays on the clock, so its connection goes if others need it. Unless it is a POST it is still
 * answered, since a probe must not fail for the load. */
static void hand_over(http_exchange *self) {
    self->handed_over = true;
    if (self->verdict == ACCEPTED && quota_grow(&self->server->connection_room, &self->connection_claim, 1)) {
        clients_stop_clock(self->connection);
    } else if (self->verdict == ACCEPTED && self->record.is_post) {
        self->verdict = NO_CONNECTION_ROOM;
    }
    if (self->verdict == ACCEPTED) {
        self->server->options.handle(self->server->options.context, self);
    }
}

/* Called when the body has ended, and again after each wake. */
static enum MHD_Result await_response(http_exchange *self) {
    if (!self->handed_over) {
        hand_over(self);
    }
    if (self->verdict != ACCEPTED && !self->response) {
        tell_watcher(self);
        refuse(self, self->verdict);
    }
    if (self->response || self->abandoned) {
        return send_response(self);
    }
    if (!watch_socket(self)) {
        return MHD_NO;
    }
    suspend(self);
    return MHD_YES;
}

enum MHD_Result http_exchange_advance(void *server, struct MHD_Connection *connection, const char *path,
                                      const char *method, const char *version, const char *data, size_t *data_bytes,
                                      void **exchange) {
    (void)version;
    http_exchange *self = *exchange;
    if (!self) {
        *exchange = self = mem_alloc(1, sizeof *self);
        *self = (http_exchange){.server = server, .connection = connection, .method = method, .path = path};
        self->body_claim.context = self->connection_claim.context = self;
        self->socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
        record_begin(&self->record, http_header(self, REQUEST_ID_HEADER), strcmp(method, MHD_HTTP_METHOD_POST) == 0);
        map_put(&self->server->exchanges, MAP_KEY(self), self);
        return take_headers(self);
    }
    if (self->abandoned) {
        return MHD_NO;
    }
    str arrived = {data, *data_bytes};
    *data_bytes = 0;
    return arrived.len > 0 ? take_data(self, arrived) : await_response(self);
}

/* The socket is still open here, and libuv must let go of it before it is closed. */
void http_exchange_complete(void *server, struct MHD_Connection *connection, void **exchange,
                            enum MHD_RequestTerminationCode code) {
    clients_mark_idle(connection);
    http_server *owner = server;
    http_exchange *self = *exchange;
    if (!self) {
        return;
    }
    *exchange = NULL;
    tell_watcher(self);
    /* Not by `code`, since a client may hang up on a stream's last event, before the end of the body. */
    record_log(&self->record, self->response && !self->write && !self->abandoned);
    owner->options.finished(owner->options.context, &self->record);
    map_remove(&owner->exchanges, MAP_KEY(self));
    if (self->body_unread && code == MHD_REQUEST_TERMINATED_COMPLETED_OK) {
        linger_on(&owner->lingering, owner->loop, self->socket);
    }
    http_release_body(self);
    quota_release(&owner->connection_room, &self->connection_claim);
    strbuf_free(&self->piece);
    if (self->response) {
        MHD_destroy_response(self->response);
    }
    if (self->watching_socket) {
        handle_close_and_free(&self->hang_up);
    } else {
        free(self);
    }
}
