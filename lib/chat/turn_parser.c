/* The parser's loop, and its states outside calls. syntax/reading.h has the plan. */
#include "lib/chat/turn_parser.h"

#include <sodium.h>
#include <stdio.h>

#include "lib/chat/syntax/reading.h"

#define LONG_ID_PREFIX "call_"

enum { SHORT_ID_CHARACTERS = 9, LONG_ID_CHARACTERS = 24 };

/* Text. */

static void end_text(turn_parser *turn) {
    turn_part *last = turn->parts.count > 0 ? &turn->parts.items[turn->parts.count - 1] : NULL;
    if (last && last->state == PART_GROWING) {
        last->state = PART_WHOLE;
    }
}

void reading_add_part(turn_reading *self, turn_part part) {
    end_text(self->turn);
    VEC_PUSH(&self->turn->parts, part);
    VEC_PUSH(&self->calls_before, self->turn->whole_calls);
}

/* With the white space before it. */
static void emit(turn_reading *self, str text) {
    turn_parts *parts = &self->turn->parts;
    if (parts->count == 0 || parts->items[parts->count - 1].kind != self->text_kind) {
        reading_add_part(self, (turn_part){.kind = self->text_kind, .state = PART_GROWING});
    }
    strbuf *out = &parts->items[parts->count - 1].text;
    if (self->space.len > 0) {
        strbuf_add(out, strbuf_view(&self->space));
        strbuf_truncate(&self->space, 0);
    }
    strbuf_add(out, text);
    self->has_content |= self->text_kind == PART_TEXT;
    self->skips_lines = false;
}

/* The line breaks on either side of a thinking tag belong to it. So does all white space next to a call, or before the
 * tag that opens an answer. */
static bool may_be_dropped(const turn_reading *self, char byte) {
    if (self->text_kind == PART_REASONING) {
        return byte == '\n';
    }
    return is_space(byte) && (self->rules->reads_calls || (!self->has_content && self->markers->thinking.answer));
}

void reading_say(turn_reading *self, str text) {
    for (const char *byte = text.ptr; byte != text.ptr + text.len; byte++) {
        self->at_line_start = *byte == '\n';
        if (is_marker_byte(*byte)) {
            if (self->rules->shows_special && (uint8_t)*byte != MARKER_END_BYTE) {
                emit(self, marker_spelling(self->markers, *byte));
            }
        } else if (*byte == '\n' && self->skips_lines) {
            continue;
        } else if (may_be_dropped(self, *byte)) {
            strbuf_add_char(&self->space, *byte);
        } else {
            emit(self, (str){byte, 1});
        }
    }
}

static bool pass_tag(turn_reading *self, part_kind next) {
    self->state = next == PART_REASONING ? &state_reasoning : &state_content;
    self->text_kind = next;
    strbuf_truncate(&self->space, 0);
    self->skips_lines = true;
    return true;
}

/* A grammar opens reasoning with the tag's token, so the same letters are the start of the answer that it holds. */
static uint32_t listen_at_start(const turn_reading *self) {
    bool needs_token = self->rules->answer_is_held && self->markers->think_token;
    return needs_token && !self->saw_think_token ? 0 : MARKER_BIT(MARKER_THINK);
}

static bool take_at_start(turn_reading *self, symbol next) {
    if (is_space(next.byte)) {
        strbuf_add_char(&self->space, next.byte);
        return true;
    }
    return next.kind == MARKER_THINK ? pass_tag(self, PART_REASONING) : reading_pass_on(self, &state_content);
}

const reading_state state_start = {listen_at_start, take_at_start};

static uint32_t listen_in_reasoning(const turn_reading *self) {
    return MARKER_BIT(MARKER_THINK_END) | calls_openers(self);
}

static bool take_reasoning(turn_reading *self, symbol next) {
    if (next.kind == MARKER_THINK_END) {
        self->has_reasoned = true;
        self->in_answer = !self->markers->thinking.answer;
        return pass_tag(self, PART_TEXT);
    }
    if (next.kind != MARKER_NONE && next.kind != MARKER_END) {
        return calls_begin(self, next, DOUBT_IN_REASONING);
    }
    reading_say(self, next.text);
    return true;
}

const reading_state state_reasoning = {listen_in_reasoning, take_reasoning};

/* A grammar holds only the calls that begin with a marker, so beside one there are no others. */
static bool takes_unopened_calls(const turn_reading *self) {
    const turn_rules *rules = self->rules;
    return rules->reads_calls && self->family->style == CALL_OBJECT && !rules->calls_are_held && !rules->answer_is_held;
}

/* Gemma 4 may open a thought after some text, or although the prompt has closed one. Only a special token tells that
 * from a text about the tag. */
static bool may_think_again(const turn_rules *rules) {
    const marker_token *think = rules->markers ? rules->markers->think_token : NULL;
    return think && think->byte && !rules->markers->thinking.answer && !rules->answer_is_held;
}

static uint32_t listen_in_content(const turn_reading *self) {
    const thinking_tags *tags = &self->markers->thinking;
    uint32_t kinds = self->in_answer ? MARKER_BIT(MARKER_ANSWER_END) : 0;
    kinds |= self->in_answer && tags->close_ends_answer ? MARKER_BIT(MARKER_THINK_END) : 0;
    kinds |= may_think_again(self->rules) ? MARKER_BIT(MARKER_THINK) : 0;
    if (self->has_content) {
        return kinds | (self->rules->answer_is_held ? 0 : calls_openers(self));
    }
    if (!self->in_answer && (self->has_reasoned || !tags->answer_needs_reasoning)) {
        kinds |= MARKER_BIT(MARKER_ANSWER);
    }
    if (takes_unopened_calls(self)) {
        kinds |= MARKER_BIT(MARKER_FENCE_JSON) | MARKER_BIT(MARKER_FENCE);
    }
    return kinds | calls_openers(self);
}

static bool take_byte_of_content(turn_reading *self, symbol next) {
    const call_family *family = self->family;
    if (!self->has_content && self->rules->reads_calls && family->bare && next.byte == (family->listed ? '[' : '{')) {
        return calls_begin(self, next, DOUBT_NONE);
    }
    if (!self->has_content && is_among(next.byte, "{[") && takes_unopened_calls(self)) {
        return calls_begin(self, next, DOUBT_UNMARKED);
    }
    if (next.byte == '{' && self->at_line_start && family->close && takes_unopened_calls(self)) {
        return calls_begin(self, next, DOUBT_AMID_TEXT);
    }
    reading_say(self, next.text);
    return true;
}

static bool take_content(turn_reading *self, symbol next) {
    switch (next.kind) {
    case MARKER_NONE:
    case MARKER_END:
        return take_byte_of_content(self, next);
    case MARKER_THINK:
        if (self->has_content && self->space.len > 0) {
            emit(self, STR(""));
        }
        return pass_tag(self, PART_REASONING);
    case MARKER_ANSWER:
    case MARKER_ANSWER_END:
    case MARKER_THINK_END:
        self->in_answer = next.kind == MARKER_ANSWER;
        return pass_tag(self, PART_TEXT);
    case MARKER_HEAD:
    case MARKER_FENCE_JSON:
    case MARKER_FENCE:
        return calls_begin(self, next, DOUBT_UNMARKED);
    default:
        return calls_begin(self, next, DOUBT_NONE);
    }
}

const reading_state state_content = {listen_in_content, take_content};

/* The loop. What is pending is no longer than a marker, so each byte costs a bounded time. */

static void drain(turn_reading *self, bool more_may_come) {
    while (self->pending.len > 0) {
        str text = strbuf_view(&self->pending);
        uint32_t kinds = self->state->listens(self) | MARKER_BIT(MARKER_END);
        kinds |= self->doubt == DOUBT_IN_REASONING ? MARKER_BIT(MARKER_THINK_END) : 0;
        marker_match match = marker_find(self->markers, kinds, text);
        if (match.may_grow && more_may_come) {
            return;
        }
        bool is_byte = match.kind == MARKER_NONE;
        symbol next = {match.kind, (char)(is_byte ? text.ptr[0] : 0), str_slice(text, 0, is_byte ? 1 : match.len)};
        if (next.kind == MARKER_THINK_END && self->doubt == DOUBT_IN_REASONING) {
            call_fail(self);
        } else if (self->state->take(self, next)) {
            strbuf_consume(&self->pending, next.text.len);
        }
    }
}

static void feed(turn_reading *self, str text) {
    for (size_t i = 0; i < text.len; i++) {
        strbuf_add_char(&self->pending, text.ptr[i]);
        drain(self, true);
    }
}

/* A stop string may cut a token's name short. What is left of it is then plain text. */
static void release_special(turn_reading *self) {
    if (self->special.len > 0) {
        feed(self, str_slice(strbuf_view(&self->special), 1, self->special.len));
        strbuf_truncate(&self->special, 0);
    }
}

/* A file that a call writes may hold such a token, and must not lose it. */
static void add_skipped(turn_reading *self) {
    if (self->skipped_read < self->skipped.count) {
        int32_t token = self->skipped.items[self->skipped_read++];
        if (self->call.in_value || value_reader_is_in_text(&self->call.reader)) {
            feed(self, tokenizer_token_name(self->markers->vocabulary, token));
        }
    }
}

static void add_byte(turn_reading *self, char byte) {
    if ((uint8_t)byte == MARKER_SKIPPED_BYTE) {
        add_skipped(self);
        return;
    }
    if (self->special.len == 0 && !(self->rules->shows_special && is_marker_byte(byte))) {
        feed(self, (str){&byte, 1});
        return;
    }
    strbuf_add_char(&self->special, byte);
    if (self->special.len > marker_spelling(self->markers, self->special.ptr[0]).len) {
        feed(self, (str){self->special.ptr, 1});
        strbuf_truncate(&self->special, 0);
    }
}

turn_parser turn_parser_start(const turn_rules *rules) {
    static const marker_set no_markers = {.family = &family_plain};
    static const reading_state *const first[] = {[START_IN_CONTENT] = &state_content,
                                                 [START_MAY_REASON] = &state_start,
                                                 [START_IN_REASONING] = &state_reasoning};
    const marker_set *markers = rules->markers ? rules->markers : &no_markers;
    const message_layout *messages = markers->family->messages;
    bool reasons = rules->start == START_IN_REASONING;
    turn_reading *self = mem_alloc(1, sizeof *self);
    *self = (turn_reading){
        .rules = rules,
        .markers = markers,
        .family = markers->family,
        .state = first[rules->start],
        .text_kind = reasons ? PART_REASONING : PART_TEXT,
        .skips_lines = reasons && !rules->continues,
        .has_content = !reasons && rules->continues,
        .in_answer = !reasons && rules->continues && !markers->thinking.answer_needs_reasoning,
    };
    if (messages) {
        self->state = rules->start == START_MAY_REASON ? messages->header : messages->body;
    }
    return (turn_parser){.reading = self};
}

void turn_parser_note_token(turn_parser *self, int32_t token) {
    turn_reading *reading = self->reading;
    const marker_token *think = reading->markers->think_token;
    reading->saw_think_token |= think && think->id == token;
    if ((uint8_t)turn_rules_marker(reading->rules, token) == MARKER_SKIPPED_BYTE) {
        VEC_PUSH(&reading->skipped, token);
    }
}

void turn_parser_add(turn_parser *self, str text) {
    self->reading->turn = self;
    for (size_t i = 0; i < text.len; i++) {
        add_byte(self->reading, text.ptr[i]);
    }
}

void turn_parser_end(turn_parser *self) {
    turn_reading *reading = self->reading;
    reading->turn = self;
    release_special(reading);
    if (reading->state == &state_after_call && reading->doubt == DOUBT_NONE) {
        /* It is the start of a closing marker. */
        strbuf_truncate(&reading->pending, 0);
    }
    /* Only a turn that is over bears out a value without its closing tag. */
    drain(reading, self->ending != ENDED_EARLY);
    strbuf_add_char(&reading->pending, (char)MARKER_END_BYTE);
    drain(reading, false);
    if (reading->text_kind == PART_TEXT && self->whole_calls == 0 && reading->space.len > 0) {
        emit(reading, STR(""));
    }
    end_text(self);
}

bool turn_parser_is_reasoning(const turn_parser *self) {
    return self->reading->text_kind == PART_REASONING;
}

call_id turn_call_id(const turn_parser *self, size_t index, str seed) {
    static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
    const turn_reading *reading = self->reading;
    bool is_short = reading->rules->short_ids;
    call_id id = is_short ? (call_id){""} : (call_id){LONG_ID_PREFIX};
    if (reading->family->numbered) {
        snprintf(id.text, sizeof id.text, "%s%s:%zu", reading->family->head, self->parts.items[index].name.ptr,
                 reading->rules->first_call_number + reading->calls_before.items[index]);
        return id;
    }
    uint8_t hash[LONG_ID_CHARACTERS];
    crypto_generichash(hash, sizeof hash, (const uint8_t *)seed.ptr, seed.len, NULL, 0);
    char *end = id.text + str_of(id.text).len;
    for (size_t i = 0; i < (is_short ? SHORT_ID_CHARACTERS : LONG_ID_CHARACTERS); i++) {
        end[i] = alphabet[hash[i] % (sizeof alphabet - 1)];
    }
    return id;
}

static void free_parts(turn_parts *parts) {
    VEC_EACH (part, parts) {
        strbuf_free(&part->name);
        strbuf_free(&part->text);
    }
    VEC_FREE(parts);
}

void turn_parser_free(turn_parser *self) {
    turn_reading *reading = self->reading;
    free_parts(&self->parts);
    if (reading) {
        free_parts(&reading->doubted);
        call_progress_free(&reading->call);
        strbuf_free(&reading->pending);
        strbuf_free(&reading->special);
        strbuf_free(&reading->space);
        strbuf_free(&reading->held);
        VEC_FREE(&reading->skipped);
        VEC_FREE(&reading->calls_before);
        free(reading);
    }
    self->reading = NULL;
}

bool turn_rules_are_plain(const turn_rules *rules) {
    const marker_set *markers = rules->markers;
    return !markers ||
           (!rules->reads_calls && rules->start == START_IN_CONTENT && !markers->family->messages &&
            !may_think_again(rules) && (!markers->thinking.answer || markers->thinking.answer_needs_reasoning));
}

char turn_rules_marker(const turn_rules *rules, int32_t token) {
    if (turn_rules_are_plain(rules)) {
        return 0;
    }
    VEC_EACH (marker, &rules->markers->tokens) {
        if (marker->id == token) {
            return marker->byte;
        }
    }
    const tokenizer *vocabulary = rules->markers->vocabulary;
    bool is_skipped =
        rules->reads_calls && !rules->shows_special && vocabulary && tokenizer_is_special(vocabulary, token);
    return (char)(is_skipped ? MARKER_SKIPPED_BYTE : 0);
}
