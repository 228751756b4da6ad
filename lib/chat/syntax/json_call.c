/* Reads arguments that are one object, alone after a name or as a member of a CALL_OBJECT. They are passed on while
 * they are being written. */
#include "lib/chat/syntax/reading.h"

static uint32_t listen_in_object(const turn_reading *self) {
    const value_reader *reader = &self->call.reader;
    /* A string that lacks its closing quote must not swallow the next call. A mere bracket shows no such thing. */
    uint32_t ends = MARKER_BIT(MARKER_CLOSE) | MARKER_BIT(MARKER_SECTION_END) | MARKER_BIT(MARKER_OPEN);
    bool are_tags = self->markers->patterns[MARKER_SECTION_END].len != 1;
    return value_reader_may_run_away(reader) && are_tags ? ends : 0;
}

/* Some models quote the object, as OpenAI's replies do. */
static bool unquote_arguments(turn_reading *self) {
    arena pool = {0};
    const json *quoted = value_parse(&pool, strbuf_view(&self->call.piece));
    bool is_object = json_is(quoted, JSON_STRING) && json_is(value_parse(&pool, quoted->text), JSON_OBJECT);
    if (is_object) {
        strbuf_add(&call_in_hand(self)->text, str_trim(quoted->text));
    }
    arena_free(&pool);
    return is_object;
}

static bool has_begun(turn_reading *self) {
    return self->call.arguments_are_quoted || call_in_hand(self)->text.len > 0;
}

static read_result add_to_arguments(turn_reading *self, symbol next) {
    call_progress *call = &self->call;
    if (!has_begun(self) && !is_space(next.byte) && !is_among(next.byte, "{(\"")) {
        return READ_REFUSED;
    }
    call->arguments_are_quoted |= !has_begun(self) && next.byte == '"';
    strbuf *text = &call_in_hand(self)->text, *out = call->arguments_are_quoted ? &call->piece : text;
    read_result result = next.kind == MARKER_NONE    ? value_reader_add(&call->reader, out, next.byte)
                         : next.kind == MARKER_QUOTE ? value_reader_add_quote(&call->reader, out)
                                                     : READ_REFUSED;
    if (result == READ_ENDED && call->arguments_are_quoted && !unquote_arguments(self)) {
        return READ_REFUSED;
    }
    if (result == READ_ENDED) {
        strbuf_truncate(text, text->len - 1);
        call->has_arguments = true;
    }
    call_show(self);
    return result;
}

/* Arguments after a name. */

static uint32_t listen_in_arguments(const turn_reading *self) {
    const value_reader *reader = &self->call.reader;
    if (!self->call.listed && self->call.part.text.len == 0 && !self->call.arguments_are_quoted) {
        return MARKER_BIT(MARKER_FENCE_JSON) | MARKER_BIT(MARKER_FENCE) | MARKER_BIT(MARKER_CLOSE);
    }
    return value_reader_is_in_string(reader) ? listen_in_object(self) : MARKER_BIT(MARKER_QUOTE);
}

static bool take_arguments(turn_reading *self, symbol next) {
    if (next.kind == MARKER_FENCE_JSON || next.kind == MARKER_FENCE) {
        self->fenced = true;
        return reading_hold(self, next);
    }
    if (next.kind == MARKER_CLOSE && !has_begun(self)) {
        strbuf_add_char(&self->call.part.text, '{');
        call_finish(self);
        return false;
    }
    read_result result = add_to_arguments(self, next);
    if (result == READ_REFUSED) {
        return call_fail(self);
    }
    reading_hold(self, next);
    if (result == READ_ENDED) {
        call_finish(self);
    }
    return true;
}

const reading_state state_arguments = {listen_in_arguments, take_arguments};

/* An object with the name and the arguments. */

static bool is_whole(turn_reading *self) {
    return self->call.has_arguments && call_in_hand(self)->name.len > 0;
}

/* A call that has both may lack its last brace. */
static bool break_off(turn_reading *self) {
    if (!is_whole(self)) {
        return call_fail(self);
    }
    call_finish(self);
    return false;
}

static bool take_key(turn_reading *self, const json *key) {
    call_progress *call = &self->call;
    str name = strbuf_view(&call_in_hand(self)->name);
    call->members++;
    call->member = MEMBER_OTHER;
    if (!json_is(key, JSON_STRING)) {
        return false;
    }
    if ((json_is_text(key, "name") || json_is_text(key, "tool_name")) && name.len == 0) {
        call->member = MEMBER_NAME;
    } else if ((json_is_text(key, "arguments") || json_is_text(key, "parameters")) && !call->has_arguments) {
        call->member = MEMBER_ARGUMENTS;
    } else if (!json_is_text(key, "type") && !json_is_text(key, "id") && is_whole(self)) {
        /* One of the tool's parameters out here means that a brace came too early. */
        return !tool_table_declares(&self->rules->tools, name, key->text);
    } else {
        /* An answer in JSON should not wait for its end to be streamed. */
        return self->marked || is_whole(self) || json_is_text(key, "type");
    }
    return true;
}

/* A key, or a value other than the arguments. */
static bool take_piece(turn_reading *self) {
    call_progress *call = &self->call;
    arena pool = {0};
    const json *value = value_parse(&pool, strbuf_view(&call->piece));
    bool taken = true;
    if (call->place == IN_KEY) {
        taken = take_key(self, value);
    } else if (call->member == MEMBER_NAME) {
        taken = json_is(value, JSON_STRING) && call_take_name(self, value->text, true);
    }
    arena_free(&pool);
    return taken;
}

static bool take_in_member(turn_reading *self, symbol next) {
    call_progress *call = &self->call;
    bool in_arguments = call->place == IN_VALUE && call->member == MEMBER_ARGUMENTS;
    read_result result = in_arguments               ? add_to_arguments(self, next)
                         : next.kind == MARKER_NONE ? value_reader_add(&call->reader, &call->piece, next.byte)
                                                    : READ_REFUSED;
    if (result == READ_REFUSED) {
        return break_off(self);
    }
    bool taken = result != READ_ENDED_BEFORE && reading_hold(self, next);
    if (result == READ_ON) {
        return true;
    }
    if (!in_arguments && !take_piece(self)) {
        call_fail(self);
        return taken;
    }
    call->place = call->place == IN_KEY ? AFTER_KEY : AFTER_VALUE;
    strbuf_truncate(&call->piece, 0);
    value_reader_free(&call->reader);
    return taken;
}

static bool take_last_brace(turn_reading *self, symbol brace) {
    call_progress *call = &self->call;
    /* A name alone is a call without arguments. Beside an unknown key, they may be under that; and without a marker it
     * is as likely an answer. */
    if (call->members == 1 && self->marked && call->part.name.len > 0) {
        strbuf_add_char(&call->part.text, '{');
        call->has_arguments = true;
    }
    reading_hold(self, brace);
    break_off(self);
    return true;
}

static bool take_object(turn_reading *self, symbol next) {
    call_progress *call = &self->call;
    if (call->place == IN_KEY || call->place == IN_VALUE) {
        return take_in_member(self, next);
    }
    if (next.byte == '}' && call->place != AFTER_KEY) {
        return take_last_brace(self, next);
    }
    if (call->place == BEFORE_KEY && is_among(next.byte, "\"'")) {
        call->place = IN_KEY;
        return false;
    }
    if (call->place == AFTER_KEY && next.byte == ':') {
        call->place = IN_VALUE;
    } else if (call->place == AFTER_VALUE && next.byte == ',') {
        call->place = BEFORE_KEY;
    } else if (!is_space(next.byte)) {
        return break_off(self);
    }
    return reading_hold(self, next);
}

const reading_state state_object = {listen_in_object, take_object};

bool object_begin(turn_reading *self, symbol brace) {
    self->state = &state_object;
    return reading_hold(self, brace);
}
