/* The input is a frame without its length. One that decodes must encode to the same bytes. The rest of the input
 * also overwrites the end of an empty message of its type, which reaches every type whatever the protocol's version. */
#include <string.h>

#include "proto/message.h"
#include "tests/fuzz/fuzz.h"

static str body_of(const strbuf *frame) {
    FUZZ_CHECK(message_frame_length(frame->ptr) == frame->len - FRAME_HEADER_BYTES);
    return str_slice(strbuf_view(frame), FRAME_HEADER_BYTES, frame->len);
}

/* In a block of its exact size, so that a sanitizer sees any read past it. */
static bool round_trips(str body) {
    char *copy = mem_copy(body.ptr, body.len, 1);
    message decoded;
    bool accepted = fuzz_ok(message_decode(&decoded, (str){copy, body.len}));
    if (accepted) {
        strbuf frame = {0};
        message_encode(&frame, &decoded);
        bool is_foreign = decoded.type == MESSAGE_HELLO && decoded.hello.version != PROTOCOL_VERSION;
        FUZZ_CHECK(is_foreign ? str_starts_with(body, body_of(&frame)) : str_equal(body, body_of(&frame)));
        strbuf_free(&frame);
        message_free(&decoded);
    }
    free(copy);
    return accepted;
}

static void overlay_empty_message(message_type type, str fields) {
    message empty;
    memset(&empty, 0, sizeof empty);
    empty.type = type;
    if (type == MESSAGE_HELLO) {
        empty.hello.version = PROTOCOL_VERSION;
    }
    strbuf frame = {0};
    message_encode(&frame, &empty);
    str body = body_of(&frame);
    FUZZ_CHECK(round_trips(body));
    size_t overlaid = MIN_OF(fields.len, body.len - 1);
    memcpy(frame.ptr + frame.len - overlaid, fields.ptr, overlaid);
    round_trips(body);
    strbuf_free(&frame);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    str input = {(const char *)data, size};
    round_trips(input);
    if (size > 0) {
        overlay_empty_message((message_type)(data[0] % MESSAGE_TYPE_COUNT), str_slice(input, 1, size));
    }
    return 0;
}
