/* gpt-oss's Harmony. A turn is a series of messages, and the prompt has begun the first one's header:
 *
 *     <|channel|>analysis<|message|>REASONING<|end|>
 *     <|start|>assistant<|channel|>commentary<|message|>A PREAMBLE FOR THE USER<|end|>
 *     <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
 *
 * or last, on the channel `final`, the answer and <|return|>. A recipient makes a message a call on whichever channel,
 * and may stand before or after that. */
#include "lib/chat/syntax/reply_grammar.h"

#define START "<|start|>"
#define CHANNEL "<|channel|>"
#define CONSTRAIN "<|constrain|>"
#define MESSAGE "<|message|>"
#define END "<|end|>"
#define FUNCTIONS "functions."

enum { OWN_START = MARKER_OWN, OWN_CHANNEL, OWN_CONSTRAIN, OWN_MESSAGE, OWN_END };

static const reading_state state_header, state_body;

/* The word after `mark` in a header, where each marker is a line break. */
static str word_after(str header, str mark) {
    const char *found = memmem(header.ptr, header.len, mark.ptr, mark.len);
    str rest = found ? str_trim(str_slice(header, (size_t)(found - header.ptr) + mark.len, header.len)) : STR("");
    size_t end = 0;
    while (end < rest.len && !is_space(rest.ptr[end])) {
        end++;
    }
    return str_slice(rest, 0, end);
}

/* Two messages of one kind are two lines of one text. */
static void begin_text(turn_reading *self, part_kind kind) {
    const turn_parts *parts = &self->turn->parts;
    bool goes_on = parts->count > 0 && parts->items[parts->count - 1].kind == kind;
    strbuf_truncate(&self->space, 0);
    strbuf_add(&self->space, goes_on ? STR("\n") : STR(""));
    self->text_kind = kind;
}

static void begin_message(turn_reading *self) {
    str header = strbuf_view(&self->call.piece), recipient = word_after(header, STR("to="));
    bool is_function = str_starts_with(recipient, STR(FUNCTIONS));
    str name = is_function ? str_slice(recipient, STR(FUNCTIONS).len, recipient.len) : recipient;
    self->marked = true;
    bool is_call = self->rules->reads_calls && call_take_name(self, name, is_function);
    bool is_analysis = str_starts_with(word_after(header, STR(CHANNEL)), STR("analysis"));
    begin_text(self, is_analysis && !is_call ? PART_REASONING : PART_TEXT);
    strbuf_truncate(&self->call.piece, 0);
    strbuf_truncate(&self->held, 0);
    self->state = is_call ? &state_arguments : &state_body;
}

static uint32_t listen_in_header(const turn_reading *self) {
    (void)self;
    return MARKER_BIT(OWN_START) | MARKER_BIT(OWN_CHANNEL) | MARKER_BIT(OWN_CONSTRAIN) | MARKER_BIT(OWN_MESSAGE) |
           MARKER_BIT(OWN_END);
}

/* A header that never ends was text. A model that is cut short in one has said nothing. */
static bool take_header(turn_reading *self, symbol next) {
    strbuf *header = &self->call.piece;
    int kind = (int)next.kind;
    str said = str_trim(strbuf_view(header));
    bool is_header = self->call.opened || str_starts_with(said, STR("to="));
    if (kind == OWN_MESSAGE) {
        begin_message(self);
        return true;
    }
    bool is_empty = said.len == 0 || (self->call.opened && str_is(said, "assistant"));
    if (kind == OWN_END || (kind == MARKER_END && (is_empty || (is_header && self->turn->ending != ENDED_BY_MODEL)))) {
        strbuf_truncate(&self->held, 0);
        strbuf_truncate(header, 0);
        return true;
    }
    if (kind == MARKER_END || (kind == MARKER_NONE && header->len > CHAT_MAX_HEADER_BYTES)) {
        begin_text(self, PART_TEXT);
        return call_fail(self);
    }
    self->call.opened |= kind != MARKER_NONE;
    strbuf_add(header, kind == MARKER_NONE ? next.text : kind == OWN_CHANNEL ? STR("\n" CHANNEL) : STR("\n"));
    return reading_hold(self, next);
}

static const reading_state state_header = {listen_in_header, take_header};

static uint32_t listen_in_body(const turn_reading *self) {
    bool is_answer = self->rules->answer_is_held && self->text_kind == PART_TEXT && self->has_content;
    return is_answer ? 0 : MARKER_BIT(OWN_START) | MARKER_BIT(OWN_CHANNEL) | MARKER_BIT(OWN_END);
}

static bool take_body(turn_reading *self, symbol next) {
    if (next.kind == MARKER_NONE || next.kind == MARKER_END) {
        reading_say(self, next.text);
        return true;
    }
    call_progress_free(&self->call);
    self->state = &state_header;
    return take_header(self, next);
}

static const reading_state state_body = {listen_in_body, take_body};

/* The grammar. */

static void add_free_text(const reply_grammar *grammar) {
    grammar_marker ends[] = {reply_grammar_marker(grammar, START), reply_grammar_marker(grammar, CHANNEL),
                             reply_grammar_marker(grammar, END)};
    grammar_add_free_text(grammar->source, ends, COUNT_OF(ends), NULL, 0);
}

static const char *const call_channels[] = {CHANNEL "commentary", CHANNEL "analysis", NULL};

static void add_recipient(const reply_grammar *grammar, const chat_tool *tool, bool comes_first) {
    grammar_open(grammar->source, GRAMMAR_SEQUENCE);
    if (!comes_first) {
        reply_grammar_add_any(grammar, call_channels);
    }
    grammar_add_text(grammar->source, STR(" to=" FUNCTIONS));
    grammar_add_text(grammar->source, tool->name);
    if (comes_first) {
        reply_grammar_add_any(grammar, call_channels);
    }
    grammar_close(grammar->source);
}

/* The end of a header, with the content's type in any of the spellings that the models use. */
static void add_header_end(const reply_grammar *grammar) {
    static const char *const types[] = {
        " " CONSTRAIN "json", " " CONSTRAIN "JSON", CONSTRAIN "json", " json", " code", NULL};
    grammar_open(grammar->source, GRAMMAR_OPTIONAL);
    reply_grammar_add_any(grammar, types);
    grammar_close(grammar->source);
    reply_grammar_add_piece(grammar, MESSAGE);
}

static void add_call(const reply_grammar *grammar, const chat_tool *tool) {
    grammar_open(grammar->source, GRAMMAR_SEQUENCE);
    grammar_open(grammar->source, GRAMMAR_CHOICE);
    add_recipient(grammar, tool, true);
    add_recipient(grammar, tool, false);
    grammar_close(grammar->source);
    add_header_end(grammar);
    reply_grammar_add_arguments(grammar, tool);
    grammar_close(grammar->source);
}

static void add_answer(const reply_grammar *grammar) {
    if (grammar->answer.len > 0) {
        grammar_add_source(grammar->source, grammar->answer);
    } else {
        add_free_text(grammar);
    }
}

/* A preamble is content, so it cannot precede an answer in a format. And a model that must call thinks only once, so
 * that it cannot put the call off for ever. */
static void add_grammar(const reply_grammar *grammar) {
    bool is_required = grammar->talk->call_required, is_free = !is_required && grammar->answer.len == 0;
    turn_start start = grammar->rules->start;
    if (start == START_IN_CONTENT && !is_required) {
        add_answer(grammar);
        return;
    }
    if (start == START_IN_REASONING) {
        add_free_text(grammar);
    }
    reply_grammar_add_piece(grammar, start == START_MAY_REASON ? NULL : END START "assistant");
    grammar_open(grammar->source, is_free ? GRAMMAR_REPEAT : GRAMMAR_OPTIONAL);
    reply_grammar_add_any(grammar, (const char *const[]){CHANNEL "analysis" MESSAGE,
                                                         is_free ? CHANNEL "commentary" MESSAGE : NULL, NULL});
    add_free_text(grammar);
    reply_grammar_add_piece(grammar, END START "assistant");
    grammar_close(grammar->source);
    grammar_open(grammar->source, GRAMMAR_CHOICE);
    VEC_EACH (tool, &grammar->talk->tools) {
        if (tool->callable) {
            add_call(grammar, tool);
        }
    }
    if (!is_required) {
        grammar_open(grammar->source, GRAMMAR_SEQUENCE);
        reply_grammar_add_piece(grammar, CHANNEL "final");
        add_header_end(grammar);
        add_answer(grammar);
        grammar_close(grammar->source);
    }
    grammar_close(grammar->source);
}

const call_family family_harmony = {
    .name = "harmony",
    .style = CALL_JSON,
    .head = " to=" FUNCTIONS,
    .middle = CHANNEL "commentary json" MESSAGE,
    .stops = {"<|return|>", "<|call|>"},
    .no_stop = END,
    .messages = &(const message_layout){&state_header, &state_body, add_grammar},
    .own = {START, CHANNEL, CONSTRAIN, MESSAGE, END},
};
