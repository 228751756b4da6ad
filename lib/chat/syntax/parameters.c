/* Reads arguments that each stand in tags of their own, and makes a JSON object of them. A string is passed on while it
 * is being written. Any other value waits for its end, where the tool's schema says what its text means. */
#include "lib/chat/syntax/reading.h"

/* As much of a closing tag as shows that a misspelt one was meant. */
enum { CLOSING_TAG_START = 6 };

static const reading_state state_key, state_value, state_after_inner_tag;

static str tool_name(turn_reading *self) {
    return strbuf_view(&call_in_hand(self)->name);
}

/* Between two arguments. */

static uint32_t listen_between(const turn_reading *self) {
    (void)self;
    return MARKER_BIT(MARKER_KEY) | MARKER_BIT(MARKER_TAIL) | MARKER_BIT(MARKER_CLOSE) |
           MARKER_BIT(MARKER_SECTION_END) | MARKER_BIT(MARKER_OPEN) | MARKER_BIT(MARKER_HEAD);
}

static bool take_between(turn_reading *self, symbol next) {
    strbuf *text = &call_in_hand(self)->text;
    if (is_space(next.byte)) {
        return reading_hold(self, next);
    }
    if (next.kind == MARKER_KEY) {
        strbuf_truncate(&self->call.key, 0);
        self->state = &state_key;
        return reading_hold(self, next);
    }
    if (next.byte == '{' && text->len == 0) {
        return reading_pass_on(self, &state_arguments);
    }
    /* In a turn that was cut short, more arguments might have followed. */
    if (next.kind == MARKER_NONE || (next.kind == MARKER_END && (self->turn->ending == ENDED_EARLY || !text->len))) {
        return call_fail(self);
    }
    strbuf_add(text, text->len == 0 ? STR("{") : STR(""));
    call_finish(self);
    return false;
}

const reading_state state_parameters = {listen_between, take_between};

/* A key. */

static uint32_t listen_in_key(const turn_reading *self) {
    (void)self;
    return MARKER_BIT(MARKER_BEFORE_TEXT) | MARKER_BIT(MARKER_BEFORE_VALUE);
}

/* Without quotes or spaces around it, if only that makes it one of the tool's. */
static str key_in_hand(turn_reading *self) {
    str key = strbuf_view(&self->call.key), bare = str_trim(key);
    if (bare.len > 2 && is_among(bare.ptr[0], "\"'") && bare.ptr[bare.len - 1] == bare.ptr[0]) {
        bare = str_slice(bare, 1, bare.len - 1);
    }
    const tool_table *tools = &self->rules->tools;
    bool mend = !tool_table_declares(tools, tool_name(self), key) && tool_table_declares(tools, tool_name(self), bare);
    return mend ? bare : key;
}

static type_set types_after(turn_reading *self, marker_kind marker, str key) {
    if (strcmp(self->family->before_text, self->family->before_value) == 0) {
        return tool_table_types(&self->rules->tools, tool_name(self), key);
    }
    return marker == MARKER_BEFORE_TEXT ? TYPE_BIT(JSON_STRING) : ANY_TYPE & ~TYPE_BIT(JSON_STRING);
}

static bool take_key(turn_reading *self, symbol next) {
    call_progress *call = &self->call;
    if (next.kind == MARKER_NONE && next.byte != '\n' && !is_marker_byte(next.byte)) {
        strbuf_add_char(&call->key, next.byte);
        return reading_hold(self, next);
    }
    str key = key_in_hand(self);
    bool is_plain = tool_table_declares(&self->rules->tools, tool_name(self), key) ||
                    (!call->follows_unclosed && !str_contains(key, STR("</")));
    if (next.kind == MARKER_NONE || next.kind == MARKER_END || !is_plain || map_get(&call->given, key)) {
        return call_fail(self);
    }
    map_put(&call->given, key, call);
    strbuf *text = &call_in_hand(self)->text;
    strbuf_add(text, text->len == 0 ? STR("{") : STR(", "));
    json_write_string(text, key);
    strbuf_add(text, STR(": "));
    call->types = types_after(self, next.kind, key);
    call->typing = TYPE_UNSEEN;
    call->skips_line = str_ends_with(str_of(self->family->before_text), STR("\n"));
    call->holds_line = call->at_line_start = false;
    call->in_value = true;
    call->value_start = self->held.len + next.text.len;
    call_show(self);
    self->state = &state_value;
    return reading_hold(self, next);
}

static const reading_state state_key = {listen_in_key, take_key};

/* A value. */

static void begin_string(turn_reading *self) {
    call_progress *call = &self->call;
    strbuf *text = &call_in_hand(self)->text;
    strbuf_add_char(text, '"');
    for (size_t i = 0; i < call->piece.len; i++) {
        value_add_escaped(text, call->piece.ptr[i]);
    }
    strbuf_truncate(&call->piece, 0);
    call->typing = TYPE_STRING;
}

static bool must_be_string(type_set types, char first) {
    static const char *const first_bytes[] = {
        [JSON_NULL] = "nN",          [JSON_BOOL] = "tfTF", [JSON_INTEGER] = "-0123456789",
        [JSON_REAL] = "-0123456789", [JSON_STRING] = "",   [JSON_ARRAY] = "[",
        [JSON_OBJECT] = "{"};
    for (json_type type = 0; type < COUNT_OF(first_bytes); type++) {
        if ((types & TYPE_BIT(type)) && is_among(first, first_bytes[type])) {
            return false;
        }
    }
    return types & TYPE_BIT(JSON_STRING);
}

static void add_to_value(turn_reading *self, str text) {
    call_progress *call = &self->call;
    for (const char *byte = text.ptr; byte != text.ptr + text.len; byte++) {
        if (call->typing == TYPE_UNSEEN && !is_space(*byte)) {
            call->typing = TYPE_AT_END;
            if (must_be_string(call->types, *byte)) {
                begin_string(self);
            }
        }
        if (call->typing == TYPE_STRING) {
            value_add_escaped(&call_in_hand(self)->text, *byte);
        } else {
            strbuf_add_char(&call->piece, *byte);
        }
    }
}

/* Where a string would do, only strict JSON or a constant of another allowed type is not one. Where none would, any
 * literal is taken, and text that is none stays a string, so that the tool can tell the model of its mistake. */
static bool add_as_typed(turn_reading *self) {
    call_progress *call = &self->call;
    str written = str_trim(strbuf_view(&call->piece));
    strbuf converted = {0};
    arena pool = {0};
    const json *value = value_convert(&converted, written) ? value_parse(&pool, strbuf_view(&converted)) : NULL;
    bool is_typed = value;
    if (value && (call->types & TYPE_BIT(JSON_STRING))) {
        bool is_strict = value->type == JSON_NULL || value->type == JSON_BOOL || value_parse(&pool, written);
        is_typed = is_strict && value->type != JSON_STRING && (call->types & type_set_of(value));
    }
    if (is_typed) {
        strbuf_add(&call_in_hand(self)->text, strbuf_view(&converted));
    }
    arena_free(&pool);
    strbuf_free(&converted);
    return is_typed;
}

static void end_value(turn_reading *self, bool is_closed) {
    call_progress *call = &self->call;
    if (call->holds_line && is_closed && self->family->after_value[0] != '\n') {
        add_to_value(self, STR("\n"));
    }
    if (call->typing != TYPE_STRING && !add_as_typed(self)) {
        begin_string(self);
    }
    strbuf_add(&call_in_hand(self)->text, call->typing == TYPE_STRING ? STR("\"") : STR(""));
    strbuf_truncate(&call->piece, 0);
    call->in_value = false;
    call->follows_unclosed = !is_closed;
    self->state = &state_parameters;
}

/* Such as </path> after the value of "path". We cannot tell whether that is part of the value. */
static bool ends_in_wrong_tag(turn_reading *self) {
    str held = strbuf_view(&self->held);
    held = str_slice(held, held.len - MIN_OF(held.len, CHAT_MAX_HEADER_BYTES), held.len);
    const char *bracket = memrchr(held.ptr, '<', held.len);
    str last = bracket ? str_slice(held, (size_t)(bracket - held.ptr), held.len) : STR("");
    str right = str_slice(str_trim(str_of(self->family->after_value)), 0, CLOSING_TAG_START);
    return str_starts_with(last, right) ||
           (str_starts_with(last, STR("</")) && str_starts_with(str_slice(last, 2, last.len), key_in_hand(self)));
}

/* A value may be XML with a <parameter> of its own, as Maven's and Tomcat's files are. */
static bool may_close_inner_tag(const turn_reading *self, str closing) {
    size_t from = MAX_OF(self->call.value_start, self->held.len - MIN_OF(self->held.len, CHAT_MAX_HEADER_BYTES));
    str recent = str_slice(strbuf_view(&self->held), from, self->held.len),
        name = str_slice(closing, 2, closing.len - 1);
    for (size_t at = recent.len; at-- > 0;) {
        str tag = str_slice(recent, at, recent.len);
        if (str_starts_with(tag, closing)) {
            return false;
        }
        if (tag.ptr[0] == '<' && tag.len > name.len + 1 && str_starts_with(str_slice(tag, 1, tag.len), name)) {
            return is_among(tag.ptr[name.len + 1], "> ");
        }
    }
    return false;
}

static uint32_t listen_in_value(const turn_reading *self) {
    bool key_fits = self->call.at_line_start || !str_ends_with(str_of(self->family->after_value), STR("\n"));
    return MARKER_BIT(MARKER_AFTER_VALUE) | MARKER_BIT(MARKER_LAST_CALL_END) | MARKER_BIT(MARKER_NEXT_CALL) |
           MARKER_BIT(MARKER_RUNAWAY) | (key_fits ? MARKER_BIT(MARKER_KEY) : 0);
}

static bool take_byte_of_value(turn_reading *self, symbol next) {
    call_progress *call = &self->call;
    if (call->holds_line) {
        add_to_value(self, STR("\n"));
    }
    call->at_line_start = next.byte == '\n';
    call->holds_line = call->at_line_start && !call->skips_line;
    call->skips_line = false;
    if (!call->at_line_start) {
        add_to_value(self, is_marker_byte(next.byte) ? marker_spelling(self->markers, next.byte) : next.text);
    }
    return reading_hold(self, next);
}

static bool take_value(turn_reading *self, symbol next) {
    if (next.kind == MARKER_NONE) {
        return take_byte_of_value(self, next);
    }
    if (next.kind == MARKER_AFTER_VALUE && str_starts_with(next.text, STR("</")) &&
        may_close_inner_tag(self, next.text)) {
        self->call.inner_tag_start = self->held.len;
        self->state = &state_after_inner_tag;
        return reading_hold(self, next);
    }
    if (next.kind == MARKER_AFTER_VALUE) {
        end_value(self, true);
        return reading_hold(self, next);
    }
    if (next.kind == MARKER_END || next.kind == MARKER_RUNAWAY || ends_in_wrong_tag(self)) {
        return call_fail(self);
    }
    end_value(self, false);
    return false;
}

static const reading_state state_value = {listen_in_value, take_value};

/* Such a tag closed the value after all if the call goes on from it. */
static bool take_after_inner_tag(turn_reading *self, symbol next) {
    if (is_space(next.byte)) {
        return reading_hold(self, next);
    }
    if (next.kind != MARKER_NONE) {
        end_value(self, true);
        return false;
    }
    strbuf text = {0};
    strbuf_add(&text, str_slice(strbuf_view(&self->held), self->call.inner_tag_start, self->held.len));
    strbuf_truncate(&self->held, self->call.inner_tag_start);
    for (size_t i = 0; i < text.len; i++) {
        take_byte_of_value(self, (symbol){MARKER_NONE, text.ptr[i], {&text.ptr[i], 1}});
    }
    strbuf_free(&text);
    return reading_pass_on(self, &state_value);
}

static const reading_state state_after_inner_tag = {listen_between, take_after_inner_tag};
