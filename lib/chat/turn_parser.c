#include "lib/chat/turn_parser.h"

#include <string.h>

#include "lib/chat/limits.h"

static void add_byte(turn_parser *self, char byte);

static bool is_among(char byte, const char *bytes) {
    return byte && strchr(bytes, byte);
}

static bool is_space(char byte) {
    return is_among(byte, " \t\r\n");
}

static str marker(const turn_parser *self, marker_kind kind) {
    return str_of(self->rules->markers[kind].text);
}

/* Whether `held` and then `byte` are the start of a marker. No marker's first byte comes again within it, so after a
 * mismatch only `byte` can begin another. */
static bool continues(const turn_parser *self, marker_kind kind, char byte) {
    str whole = marker(self, kind);
    return whole.len > self->held.len && whole.ptr[self->held.len] == byte &&
           str_starts_with(whole, strbuf_view(&self->held));
}

/* True if that completes the marker. */
static bool hold(turn_parser *self, marker_kind kind, char byte) {
    strbuf_add_char(&self->held, byte);
    return self->held.len == marker(self, kind).len;
}

static void enter(turn_parser *self, turn_state state) {
    self->state = state;
    strbuf_truncate(&self->held, 0);
}

static void end_text(turn_parser *self) {
    turn_part *last = self->parts.count > 0 ? &self->parts.items[self->parts.count - 1] : NULL;
    if (last && last->state == PART_GROWING) {
        last->state = PART_WHOLE;
    }
}

static strbuf *text_in_hand(turn_parser *self) {
    part_kind kind = self->state == TURN_REASONING ? PART_REASONING : PART_TEXT;
    if (self->parts.count == 0 || self->parts.items[self->parts.count - 1].kind != kind) {
        end_text(self);
        VEC_PUSH(&self->parts, (turn_part){.kind = kind, .state = PART_GROWING});
    }
    self->has_content |= kind == PART_TEXT;
    return &self->parts.items[self->parts.count - 1].text;
}

static void emit(turn_parser *self, str text) {
    for (size_t i = 0; i < text.len; i++) {
        if ((uint8_t)text.ptr[i] >= MARKER_TOKEN_BYTE) {
            continue;
        }
        strbuf *out = text_in_hand(self);
        if (self->space.len > 0) {
            strbuf_add(out, strbuf_view(&self->space));
            strbuf_truncate(&self->space, 0);
        }
        strbuf_add_char(out, text.ptr[i]);
        self->skips_space = false;
    }
}

static void release_held(turn_parser *self) {
    emit(self, strbuf_view(&self->held));
    strbuf_truncate(&self->held, 0);
}

/* Reasoning. */

/* The line breaks on either side of <think> and </think> belong to them. */
static void pass_think_marker(turn_parser *self, turn_state next) {
    enter(self, next);
    strbuf_truncate(&self->space, 0);
    self->skips_space = true;
}

static void begin_without_reasoning(turn_parser *self) {
    strbuf again = self->held;
    self->held = (strbuf){0};
    self->state = TURN_CONTENT;
    turn_parser_add(self, strbuf_view(&again));
    strbuf_free(&again);
}

static void add_at_start(turn_parser *self, char byte) {
    if (continues(self, MARKER_THINK, byte)) {
        if (hold(self, MARKER_THINK, byte)) {
            pass_think_marker(self, TURN_REASONING);
        }
    } else if (self->held.len == 0 && is_space(byte)) {
        strbuf_add_char(&self->space, byte);
    } else {
        begin_without_reasoning(self);
        add_byte(self, byte);
    }
}

static void add_reasoning(turn_parser *self, char byte) {
    if (!continues(self, MARKER_THINK_END, byte)) {
        release_held(self);
    }
    if (continues(self, MARKER_THINK_END, byte)) {
        if (hold(self, MARKER_THINK_END, byte)) {
            pass_think_marker(self, TURN_CONTENT);
        }
    } else if (byte != '\n') {
        emit(self, (str){&byte, 1});
    } else if (!self->skips_space) {
        strbuf_add_char(&self->space, byte);
    }
}

/* Calls. */

static turn_part *call_in_hand(turn_parser *self) {
    return self->listed ? &self->parts.items[self->parts.count - 1] : &self->unlisted;
}

static void free_call(turn_part *call) {
    strbuf_free(&call->name);
    strbuf_free(&call->text);
    *call = (turn_part){0};
}

static void end_call(turn_parser *self) {
    turn_part *call = call_in_hand(self);
    if (call->state == PART_WHOLE) {
        enter(self, TURN_AFTER_CALL);
    } else {
        call->state = PART_WITHDRAWN;
        self->state = TURN_CONTENT;
        release_held(self);
    }
    free_call(&self->unlisted);
    call_reader_free(&self->reader);
    self->listed = false;
}

static void add_to_call(turn_parser *self, char byte) {
    turn_part *call = call_in_hand(self);
    bool was_whole = call->state == PART_WHOLE;
    read_result result = call_reader_add(&self->reader, call, byte);
    bool dropped = self->rules->single_call && self->whole_calls > 0;
    self->whole_calls += !dropped && !was_whole && call->state == PART_WHOLE;
    if (!self->listed && !dropped && call->state != PART_UNNAMED) {
        end_text(self);
        call->kind = PART_CALL;
        VEC_PUSH(&self->parts, *call);
        self->unlisted = (turn_part){0};
        self->listed = true;
    }
    if (result != READ_REFUSED) {
        strbuf_add_char(&self->held, byte);
    }
    if (result != READ_ON) {
        end_call(self);
    }
    if (result == READ_REFUSED) {
        add_byte(self, byte);
    }
}

static void begin_json(turn_parser *self) {
    self->state = TURN_CALL;
    self->reader.only_names = self->marked ? NULL : &self->rules->tool_names;
    add_to_call(self, '{');
}

static void pass_call_marker(turn_parser *self) {
    self->state = marker(self, MARKER_ARGUMENTS).len > 0 ? TURN_NAME : TURN_OPENED;
    self->name_begin = self->held.len;
    self->marked = true;
}

static void add_after_marker(turn_parser *self, char byte) {
    if (byte == '{') {
        begin_json(self);
    } else if (is_space(byte) || byte == '[') {
        strbuf_add_char(&self->held, byte);
    } else {
        end_call(self);
        add_byte(self, byte);
    }
}

/* NAME[ARGS], or NAME[CALL_ID]ID[ARGS]. */
static void add_to_name(turn_parser *self, char byte) {
    bool too_long = self->held.len - self->name_begin > 2 * (size_t)CHAT_MAX_TOOL_NAME_BYTES && (byte & 0xC0) != 0x80;
    if (byte == '\n' || too_long) {
        end_call(self);
        add_byte(self, byte);
        return;
    }
    strbuf_add_char(&self->held, byte);
    str name = str_slice(strbuf_view(&self->held), self->name_begin, self->held.len);
    if (!str_ends_with(name, marker(self, MARKER_ARGUMENTS))) {
        return;
    }
    str id_marker = marker(self, MARKER_CALL_ID);
    name.len -= marker(self, MARKER_ARGUMENTS).len;
    const char *id = memmem(name.ptr, name.len, id_marker.ptr, id_marker.len);
    name = str_trim(id ? str_slice(name, 0, (size_t)(id - name.ptr)) : name);
    if (name.len == 0 || str_valid_utf8(name) < name.len) {
        end_call(self);
        return;
    }
    strbuf_add(&self->unlisted.name, name);
    call_reader_expect_arguments(&self->reader);
    self->state = TURN_CALL;
}

static void add_after_call(turn_parser *self, char byte) {
    if (continues(self, MARKER_CALL_END, byte)) {
        if (hold(self, MARKER_CALL_END, byte)) {
            enter(self, TURN_CONTENT);
            self->skips_space = true;
        }
    } else if (self->held.len == 0 && byte == '{') {
        begin_json(self);
    } else if (self->held.len > 0 || !(is_space(byte) || is_among(byte, ",;]}"))) {
        /* What is held may still begin the next call's marker. */
        self->state = TURN_CONTENT;
        add_byte(self, byte);
    }
}

static void add_content(turn_parser *self, char byte) {
    const call_format *format = self->rules->format;
    if (!continues(self, MARKER_CALL, byte)) {
        release_held(self);
    }
    if (continues(self, MARKER_CALL, byte)) {
        if (hold(self, MARKER_CALL, byte)) {
            pass_call_marker(self);
        }
    } else if (byte == '{' && format && format->unmarked && !self->has_content) {
        self->marked = false;
        begin_json(self);
    } else if (byte == '\n' && self->skips_space) {
        return;
    } else if (format && is_space(byte)) {
        strbuf_add_char(&self->space, byte);
    } else {
        emit(self, (str){&byte, 1});
    }
}

static void add_byte(turn_parser *self, char byte) {
    static void (*const states[])(turn_parser *, char) = {
        [TURN_START] = add_at_start,        [TURN_REASONING] = add_reasoning, [TURN_CONTENT] = add_content,
        [TURN_OPENED] = add_after_marker,   [TURN_NAME] = add_to_name,        [TURN_CALL] = add_to_call,
        [TURN_AFTER_CALL] = add_after_call,
    };
    states[self->state](self, byte);
}

turn_parser turn_parser_start(const turn_rules *rules) {
    static const turn_state first[] = {
        [REASONING_NONE] = TURN_CONTENT, [REASONING_POSSIBLE] = TURN_START, [REASONING_OPEN] = TURN_REASONING};
    return (turn_parser){
        .rules = rules, .state = first[rules->reasoning], .skips_space = rules->reasoning == REASONING_OPEN};
}

void turn_parser_add(turn_parser *self, str text) {
    for (size_t i = 0; i < text.len; i++) {
        add_byte(self, text.ptr[i]);
    }
}

void turn_parser_end(turn_parser *self) {
    if (self->state == TURN_OPENED || self->state == TURN_NAME || self->state == TURN_CALL) {
        end_call(self);
    }
    if (self->state == TURN_AFTER_CALL) {
        strbuf_truncate(&self->held, 0);
    }
    release_held(self);
    if (self->state != TURN_REASONING && self->whole_calls == 0 && self->space.len > 0) {
        strbuf_add(text_in_hand(self), strbuf_view(&self->space));
    }
    end_text(self);
    strbuf_truncate(&self->space, 0);
}

bool turn_parser_is_reasoning(const turn_parser *self) {
    return self->state == TURN_REASONING;
}

call_id turn_call_id(const turn_parser *self, size_t index, str seed) {
    (void)index;
    return call_id_from(self->rules->format, seed);
}

bool turn_rules_are_plain(const turn_rules *rules) {
    return !rules->format && rules->reasoning == REASONING_NONE;
}

void turn_parser_free(turn_parser *self) {
    VEC_EACH (call, &self->parts) {
        free_call(call);
    }
    VEC_FREE(&self->parts);
    free_call(&self->unlisted);
    call_reader_free(&self->reader);
    strbuf_free(&self->space);
    strbuf_free(&self->held);
}
