/* This follows only strings and brackets, and gives up at a byte that JSON cannot hold there. Whether a key or value is
 * valid is for json_parse to say, once, when it ends. */
#include "lib/chat/call_reader.h"

#include <string.h>

#include "lib/base/json.h"
#include "lib/chat/limits.h"

static const json *parse(arena *pool, str text, json_type type) {
    const json *value = NULL;
    status_free(json_parse(&value, pool, text, CHAT_MAX_JSON_VALUES));
    return json_is(value, type) ? value : NULL;
}

static bool take_key(call_reader *self, const turn_part *call, const json *key) {
    self->members++;
    if (json_is_text(key, "name") && call->name.len == 0) {
        self->member = MEMBER_NAME;
    } else if ((json_is_text(key, "arguments") || json_is_text(key, "parameters")) && !self->has_arguments) {
        self->member = MEMBER_ARGUMENTS;
    } else {
        self->member = MEMBER_OTHER;
        /* An answer in JSON should not wait for its end to be streamed. */
        return key && (!self->only_names || call->state == PART_WHOLE || json_is_text(key, "type"));
    }
    return true;
}

static bool take_name(const call_reader *self, turn_part *call, const json *name) {
    if (!name || name->text.len == 0 || (self->only_names && !map_get(self->only_names, name->text))) {
        return false;
    }
    strbuf_add(&call->name, name->text);
    return true;
}

static bool take_arguments(call_reader *self, turn_part *call, arena *pool) {
    str text = strbuf_view(&self->piece);
    /* Some models quote the object, as OpenAI's replies do. */
    const json *quoted = text.ptr[0] == '"' ? parse(pool, text, JSON_STRING) : NULL;
    text = quoted ? quoted->text : text;
    self->has_arguments = parse(pool, text, JSON_OBJECT) && !str_starts_with(text, STR(UTF8_BYTE_ORDER_MARK));
    if (self->has_arguments) {
        strbuf_add(&call->text, str_slice(text, call->text.len, text.len));
    }
    return self->has_arguments;
}

/* At a key's colon, or at the end of a string, object or array. */
static bool take_piece(call_reader *self, turn_part *call) {
    arena pool = {0};
    str text = strbuf_view(&self->piece);
    bool taken = true;
    if (self->member == MEMBER_KEY) {
        taken = take_key(self, call, parse(&pool, text, JSON_STRING));
    } else if (self->member != MEMBER_OTHER) {
        taken = self->member == MEMBER_NAME ? take_name(self, call, parse(&pool, text, JSON_STRING))
                                            : take_arguments(self, call, &pool);
        self->member = MEMBER_OTHER;
    }
    arena_free(&pool);
    strbuf_truncate(&self->piece, 0);
    if (self->has_arguments && call->name.len > 0) {
        call->state = PART_WHOLE;
    }
    return taken;
}

/* False if the byte cannot stand here. */
static bool follow(call_reader *self, char byte) {
    if (self->in_string) {
        self->in_string = self->escaped || byte != '"';
        self->escaped = !self->escaped && byte == '\\';
        return (uint8_t)byte >= ' ' && (uint8_t)byte < 0xF8;
    }
    self->in_string = byte == '"';
    self->depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    return byte && strchr("\"{}[],: \t\r\n0123456789+-.Etruefalsn", byte);
}

/* Between the members of the call's own object. */
static read_result add_punctuation(call_reader *self, turn_part *call, char byte) {
    if (byte == ':') {
        return self->member == MEMBER_KEY && take_piece(self, call) ? READ_ON : READ_REFUSED;
    }
    if (self->member != MEMBER_OTHER) {
        return READ_REFUSED;
    }
    strbuf_truncate(&self->piece, 0);
    self->member = MEMBER_KEY;
    /* A name alone is a call without arguments. Beside an unknown key, they may be under that; and without a marker
     * it is as likely an answer. */
    if (byte == '}' && self->members == 1 && !self->only_names && call->name.len > 0) {
        strbuf_add(&call->text, STR("{}"));
        call->state = PART_WHOLE;
    }
    return byte == ',' ? READ_ON : READ_ENDED;
}

read_result call_reader_add(call_reader *self, turn_part *call, char byte) {
    if (self->depth == 0) {
        self->depth = 1;
        return READ_ON;
    }
    bool outermost = self->depth == 1 && !self->in_string;
    if (outermost && byte && strchr(":,}]", byte)) {
        return add_punctuation(self, call, byte);
    }
    if (!follow(self, byte)) {
        return READ_REFUSED;
    }
    if (self->piece.len > 0 || str_trim((str){&byte, 1}).len > 0) {
        strbuf_add_char(&self->piece, byte);
    }
    bool closed = !outermost && self->depth == 1 && !self->in_string;
    if (closed && self->member != MEMBER_KEY) {
        return !take_piece(self, call) ? READ_REFUSED : self->bare ? READ_ENDED : READ_ON;
    }
    if (self->member == MEMBER_ARGUMENTS && call->name.len > 0 && self->piece.len > 0 && self->piece.ptr[0] == '{') {
        call->state = PART_GROWING;
        strbuf_add_char(&call->text, byte);
    }
    return READ_ON;
}

void call_reader_expect_arguments(call_reader *self) {
    self->depth = 1;
    self->member = MEMBER_ARGUMENTS;
    self->bare = true;
}

void call_reader_free(call_reader *self) {
    strbuf_free(&self->piece);
    *self = (call_reader){0};
}
