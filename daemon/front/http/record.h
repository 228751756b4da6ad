/* What is logged of one request. It holds nothing that the client wrote but the id, and the name of an adapter that
 * exists: no path, header or error message, since those may quote a prompt or a key. A key goes by its label. Its
 * exchange owns it, and only the loop's thread may touch it. */
#pragma once

#include <stdint.h>

#include "daemon/front/access/caller.h"
#include "lib/api/reply.h"

enum {
    RECORD_MAX_ID_BYTES = 128,
    RECORD_STATUS_UNANSWERED = 499, /* nginx's, for a client that left first */
};

typedef struct {
    char id[RECORD_MAX_ID_BYTES + 1];
    uint64_t arrived_ns;
    bool is_post;
    bool is_late;                 /* its headers came after the daemon had stopped taking requests */
    caller caller;                /* from when its headers are admitted */
    const char *route;            /* static; NULL if there is none */
    const api_protocol *protocol; /* the route's; NULL if its errors are OpenAI's */
    int http_status;
    api_fault fault; /* also one that ended a stream, after its 200 */

    /* Of a chat or completion that was admitted. */
    bool generates;
    api_adapter_name adapter;
    api_usage usage;
    finish_reason finish; /* once every choice has one; FINISH_LENGTH if any has that */
    uint64_t first_token_ns;
} request_record;

/* `wanted_id` may be NULL. It is replaced by a random one unless it is printable ASCII that fits. */
void record_begin(request_record *self, const char *wanted_id, bool is_post);
/* `delivered` says whether the client stayed until all of the response had been made. */
void record_log(const request_record *self, bool delivered);
