/* Reads what surrounds the arguments of calls, in any family's pieces, and decides which calls count. */
#include <ctype.h>

#include "lib/chat/syntax/reading.h"
#include "lib/chat/syntax/writing.h"

#define FENCES (MARKER_BIT(MARKER_FENCE_JSON) | MARKER_BIT(MARKER_FENCE))
#define OPENERS (MARKER_BIT(MARKER_SECTION) | MARKER_BIT(MARKER_OPEN))
#define CLOSERS (MARKER_BIT(MARKER_TAIL) | MARKER_BIT(MARKER_CLOSE) | MARKER_BIT(MARKER_SECTION_END))

/* The call in hand. */

turn_part *call_in_hand(turn_reading *self) {
    return self->call.listed ? &self->turn->parts.items[self->turn->parts.count - 1] : &self->call.part;
}

void call_progress_free(call_progress *call) {
    strbuf_free(&call->part.name);
    strbuf_free(&call->part.text);
    strbuf_free(&call->piece);
    strbuf_free(&call->key);
    value_reader_free(&call->reader);
    map_free(&call->given);
    *call = (call_progress){0};
}

/* Whether the text so far is one of the openings that a grammar keeps out of an answer. */
static bool has_held_opening(const turn_reading *self, str name) {
    bool found = false;
    for (int variant = 0; variant < BARE_OPENINGS; variant++) {
        strbuf opening = bare_opening(self->family, name, variant);
        strbuf wanted = without_space(strbuf_view(&opening)), seen = without_space(strbuf_view(&self->held));
        found |= str_equal(strbuf_view(&seen), strbuf_view(&wanted));
        strbuf_free(&opening);
        strbuf_free(&wanted);
        strbuf_free(&seen);
    }
    return found;
}

bool call_take_name(turn_reading *self, str name, bool is_plain) {
    bool known = tool_table_has(&self->rules->tools, name);
    if (name.len == 0 || name.len > CHAT_MAX_TOOL_NAME_BYTES || !(known || (is_plain && self->marked))) {
        return false;
    }
    bool opens_reply = self->family->bare && !self->marked && self->turn->whole_calls == 0;
    if (opens_reply && self->rules->calls_are_held && !has_held_opening(self, name)) {
        return false;
    }
    strbuf_add(&self->call.part.name, name);
    return true;
}

static bool is_dropped(const turn_reading *self) {
    return self->rules->single_call && self->turn->whole_calls > 0;
}

void call_show(turn_reading *self) {
    turn_part *part = &self->call.part;
    if (part->name.len > 0 && part->text.len > 0 && self->doubt == DOUBT_NONE && !is_dropped(self)) {
        reading_add_part(self, (turn_part){PART_CALL, PART_GROWING, part->name, part->text});
        *part = (turn_part){0};
        self->call.listed = true;
    }
}

/* With `count`, the doubted calls become parts. Otherwise they are forgotten. */
static void settle_doubt(turn_reading *self, bool count) {
    VEC_EACH (part, &self->doubted) {
        if (count && !is_dropped(self)) {
            reading_add_part(self, *part);
            self->turn->whole_calls++;
        } else {
            strbuf_free(&part->name);
            strbuf_free(&part->text);
        }
    }
    if (count && self->doubted.count > 0) {
        strbuf_truncate(&self->held, 0);
        self->text_kind = PART_TEXT;
    }
    self->doubted.count = 0;
    self->doubt = DOUBT_NONE;
}

static bool leave_calls(turn_reading *self) {
    const reading_state *text = self->text_kind == PART_REASONING ? &state_reasoning : &state_content;
    self->marked = self->fenced = false;
    return reading_pass_on(self, self->family->messages ? self->family->messages->body : text);
}

bool call_fail(turn_reading *self) {
    call_in_hand(self)->state = PART_WITHDRAWN;
    call_progress_free(&self->call);
    settle_doubt(self, false);
    reading_say(self, strbuf_view(&self->held));
    strbuf_truncate(&self->held, 0);
    return leave_calls(self);
}

void call_finish(turn_reading *self) {
    call_show(self);
    turn_part *part = call_in_hand(self);
    strbuf_add_char(&part->text, '}');
    arena pool = {0};
    bool valid = json_is(value_parse(&pool, strbuf_view(&part->text)), JSON_OBJECT);
    arena_free(&pool);
    if (!valid) {
        strbuf_truncate(&part->text, part->text.len - 1);
        call_fail(self);
        return;
    }
    part->state = PART_WHOLE;
    self->turn->whole_calls += self->call.listed;
    if (self->doubt == DOUBT_NONE) {
        strbuf_truncate(&self->held, 0);
    } else {
        VEC_PUSH(&self->doubted, (turn_part){PART_CALL, PART_WHOLE, part->name, part->text});
        *part = (turn_part){0};
    }
    call_progress_free(&self->call);
    self->state = &state_after_call;
}

/* Before a call. */

uint32_t calls_openers(const turn_reading *self) {
    const turn_rules *rules = self->rules;
    bool by_head = head_opens_call(self->family, rules->calls_are_held || rules->answer_is_held);
    return rules->reads_calls ? OPENERS | (by_head ? MARKER_BIT(MARKER_HEAD) : 0) : 0;
}

/* It takes the symbol, so a call that fails at once is not begun again at the same place. */
bool calls_begin(turn_reading *self, symbol first, call_doubt doubt) {
    self->doubt = doubt;
    self->state = &state_before_call;
    return self->state->take(self, first);
}

static uint32_t listen_before_call(const turn_reading *self) {
    (void)self;
    return OPENERS | MARKER_BIT(MARKER_HEAD) | FENCES;
}

static const reading_state state_name;

static bool take_opener(turn_reading *self, symbol next) {
    if (next.kind == MARKER_SECTION ? self->marked : self->call.opened) {
        return call_fail(self);
    }
    if (self->doubt == DOUBT_UNMARKED) {
        settle_doubt(self, true);
    }
    self->marked = true;
    self->call.opened = next.kind == MARKER_OPEN;
    return reading_hold(self, next);
}

static bool take_before_call(turn_reading *self, symbol next) {
    switch (next.kind) {
    case MARKER_SECTION:
    case MARKER_OPEN:
        return take_opener(self, next);
    case MARKER_HEAD:
        self->call.headed = true;
        self->state = &state_name;
        return reading_hold(self, next);
    case MARKER_FENCE_JSON:
    case MARKER_FENCE:
        self->fenced = true;
        return reading_hold(self, next);
    default:
        break;
    }
    if (is_space(next.byte) || next.byte == '[') {
        return reading_hold(self, next);
    }
    /* Models of the other styles at times fall back into the JSON of their forerunners. */
    if (next.byte == '{') {
        return object_begin(self, next);
    }
    return self->family->style == CALL_OBJECT ? call_fail(self) : reading_pass_on(self, &state_name);
}

const reading_state state_before_call = {listen_before_call, take_before_call};

/* A name that stands before the arguments. */

static uint32_t listen_in_name(const turn_reading *self) {
    uint32_t kinds = OPENERS | MARKER_BIT(MARKER_ID) | MARKER_BIT(MARKER_MIDDLE);
    kinds |= self->family->style == CALL_PARAMETERS ? MARKER_BIT(MARKER_KEY) | CLOSERS : 0;
    return kinds | (self->call.headed ? 0 : MARKER_BIT(MARKER_HEAD));
}

static bool is_identifier(str name) {
    for (size_t i = 0; i < name.len; i++) {
        if (!isalnum((unsigned char)name.ptr[i]) && !is_among(name.ptr[i], "_-.")) {
            return false;
        }
    }
    return true;
}

static str name_in_hand(const turn_reading *self) {
    str name = str_trim(strbuf_view(&self->call.piece));
    size_t end = name.len;
    while (self->family->numbered && end > 0 && isdigit((unsigned char)name.ptr[end - 1])) {
        end--;
    }
    if (end > 0 && end < name.len && name.ptr[end - 1] == ':') {
        name.len = end - 1;
    }
    bool is_quoted = name.len > 2 && is_among(name.ptr[0], "\"'") && name.ptr[name.len - 1] == name.ptr[0];
    return is_quoted && !tool_table_has(&self->rules->tools, name) ? str_slice(name, 1, name.len - 1) : name;
}

/* Enters the arguments, or fails. */
static bool end_name(turn_reading *self, bool is_plain) {
    if (!call_take_name(self, name_in_hand(self), is_plain && (self->call.headed || !self->family->head))) {
        return call_fail(self);
    }
    call_style style = self->family->style;
    strbuf_truncate(&self->call.piece, 0);
    self->call.reader.notation = style == CALL_PYTHON   ? VALUE_KEYWORDS
                                 : style == CALL_QUOTED ? VALUE_QUOTED
                                                        : VALUE_JSON;
    self->state = style == CALL_PARAMETERS ? &state_parameters : &state_arguments;
    return true;
}

static bool take_byte_of_name(turn_reading *self, symbol next) {
    call_progress *call = &self->call;
    call_style style = self->family->style;
    if (next.byte == (style == CALL_PYTHON ? '(' : '{')) {
        bool has_middle = self->markers->patterns[MARKER_MIDDLE].len > 0;
        if (!has_middle || tool_table_has(&self->rules->tools, name_in_hand(self))) {
            end_name(self, is_identifier(name_in_hand(self)));
            return false;
        }
    }
    /* Without a marker this is likely prose, which should not wait. */
    bool is_prose = !self->marked && is_among(next.byte, " \n]") && !self->markers->patterns[MARKER_MIDDLE].len;
    bool too_long = call->piece.len > CHAT_MAX_HEADER_BYTES;
    if (is_prose || too_long || is_marker_byte(next.byte) || (call->name_ended && !is_space(next.byte))) {
        return call_fail(self);
    }
    call->name_ended |= next.byte == '\n';
    strbuf_add_char(&call->piece, (char)(call->in_id ? ' ' : next.byte));
    return reading_hold(self, next);
}

static bool take_name(turn_reading *self, symbol next) {
    switch (next.kind) {
    case MARKER_NONE:
        return take_byte_of_name(self, next);
    case MARKER_HEAD:
        if (self->family->head[0] != CALL_NUMBER[0]) {
            return call_fail(self);
        }
        strbuf_truncate(&self->call.piece, 0);
        self->call.headed = true;
        return reading_hold(self, next);
    case MARKER_ID:
        self->call.in_id = true;
        return reading_hold(self, next);
    case MARKER_MIDDLE:
        return end_name(self, true) && reading_hold(self, next);
    case MARKER_KEY:
    case MARKER_TAIL:
    case MARKER_CLOSE:
        /* "Put it between <tool_call> and </tool_call>" calls no tool named "and". */
        end_name(self, next.kind == MARKER_KEY && is_identifier(name_in_hand(self)));
        return false;
    default:
        return call_fail(self);
    }
}

static const reading_state state_name = {listen_in_name, take_name};

/* After a call, where any closing piece may be missing or doubled. */

static uint32_t listen_after_call(const turn_reading *self) {
    if (self->family->messages) {
        return 0;
    }
    return OPENERS | CLOSERS | MARKER_BIT(MARKER_HEAD) | (self->fenced ? MARKER_BIT(MARKER_FENCE) : 0);
}

static bool skip(turn_reading *self, symbol next) {
    return self->doubt == DOUBT_NONE || reading_hold(self, next);
}

static bool take_closer(turn_reading *self, symbol next) {
    const call_family *family = self->family;
    self->fenced &= next.kind != MARKER_FENCE;
    bool closes = next.kind == MARKER_CLOSE || next.kind == MARKER_SECTION_END;
    if (closes && self->doubt != DOUBT_IN_REASONING) {
        settle_doubt(self, true);
    }
    skip(self, next);
    if (closes && self->doubt == DOUBT_NONE && !self->fenced && (next.kind == MARKER_SECTION_END || !family->section)) {
        self->skips_lines = true;
        leave_calls(self);
    }
    return true;
}

static bool take_after_call(turn_reading *self, symbol next) {
    const call_family *family = self->family;
    if (MARKER_BIT(next.kind) & (CLOSERS | FENCES)) {
        return take_closer(self, next);
    }
    if (is_space(next.byte) || is_among(next.byte, ",;]}")) {
        self->call.list_ended |= next.byte == ']';
        return skip(self, next);
    }
    if (next.kind == MARKER_END && self->turn->ending == ENDED_BY_MODEL && self->doubt != DOUBT_AMID_TEXT) {
        settle_doubt(self, true);
    }
    bool goes_on = family->style == CALL_OBJECT && next.byte == '{';
    goes_on |= family->style == CALL_PYTHON && !self->call.list_ended && next.kind == MARKER_NONE;
    goes_on |= next.kind != MARKER_NONE && next.kind != MARKER_END && self->doubt != DOUBT_AMID_TEXT;
    self->call.list_ended = false;
    if (goes_on) {
        self->marked &= next.kind != MARKER_SECTION;
        return reading_pass_on(self, &state_before_call);
    }
    return self->doubt == DOUBT_NONE ? leave_calls(self) : call_fail(self);
}

const reading_state state_after_call = {listen_after_call, take_after_call};
