/* The protocol of /v1/messages. */
#include "lib/api/anthropic/body.h"
#include "lib/api/anthropic/writer.h"

static status read_body(api_fields *fields, const json *body) {
    message_wishes *wishes = mem_alloc(1, sizeof *wishes);
    fields->state = wishes;
    fields->state_bytes = sizeof *wishes + message_writer_bytes();
    TRY(anthropic_read_limits(wishes, fields, body));
    return anthropic_read_prompt(wishes, fields, body);
}

const api_protocol api_messages = {
    .kind = BODY_AGENT,
    .read = read_body,
    .free_state = free,
    .writer_new = message_writer_new,
    .writer_free = message_writer_free,
    .note = message_writer_note,
    .write = message_writer_write,
    .write_failure = message_writer_fail,
    .write_error = anthropic_write_error,
    .id_header = "request-id",
    /* Anthropic's SDKs drop a ping before they look at the order of events, so one may precede message_start. */
    .keep_alive = "event: ping\ndata: {\"type\":\"ping\"}\n\n",
};
