#include "lib/chat/syntax/reply_grammar.h"

#include "lib/chat/rendering.h"
#include "lib/chat/syntax/writing.h"

enum { MAX_OPENERS = 5 };

static const call_family *family_of(const reply_grammar *self) {
    return self->rules->markers->family;
}

/* The model chooses between text and a call by writing a marker, in whichever tokens it likes. */
static bool is_free(const reply_grammar *self) {
    return !self->talk->call_required && self->answer.len == 0;
}

/* Pieces. */

static void add_text(const reply_grammar *self, str text) {
    if (text.len > 0) {
        grammar_add_text(self->source, text);
    }
}

static void add_spelling(const reply_grammar *self, str piece) {
    size_t begin = 0;
    for (size_t at = 0; at < piece.len;) {
        const marker_token *token = marker_token_at(self->rules->markers, str_slice(piece, at, piece.len));
        if (!token && piece.ptr[at] != CALL_NUMBER[0]) {
            at++;
            continue;
        }
        add_text(self, str_slice(piece, begin, at));
        if (!token) {
            grammar_add_regex(self->source, family_of(self)->numbered ? STR("[0-9]{1,6}") : STR("[0-9A-Za-z_-]{1,48}"),
                              STR("a call's id"));
        } else if (!token->byte && is_free(self)) {
            grammar_add_marker(self->source, (grammar_marker){token->name, token->id});
        } else {
            grammar_add_token(self->source, token->id);
        }
        begin = at += token ? token->name.len : 1;
    }
    add_text(self, str_slice(piece, begin, piece.len));
}

void reply_grammar_add_piece(const reply_grammar *self, const char *piece) {
    add_spelling(self, piece_of(piece));
}

void reply_grammar_add_any(const reply_grammar *self, const char *const *pieces) {
    grammar_open(self->source, GRAMMAR_CHOICE);
    for (; *pieces; pieces++) {
        grammar_open(self->source, GRAMMAR_SEQUENCE);
        reply_grammar_add_piece(self, *pieces);
        grammar_close(self->source);
    }
    grammar_close(self->source);
}

static void add_optional(const reply_grammar *self, const char *piece) {
    if (piece) {
        grammar_open(self->source, GRAMMAR_OPTIONAL);
        reply_grammar_add_piece(self, piece);
        grammar_close(self->source);
    }
}

/* Such a piece comes as the reply's end, which no grammar spells. */
static bool ends_turn(const reply_grammar *self, const char *piece) {
    const marker_token *token = marker_token_at(self->rules->markers, str_trim(piece_of(piece)));
    VEC_EACH (stop, self->format->stop_tokens) {
        if (token && token->id == *stop) {
            return true;
        }
    }
    return false;
}

/* The piece's first special token. Or else its text, as far as the parser allows no white space in it. `rest` is what
 * follows that. */
static grammar_marker first_marker(const reply_grammar *self, str piece, str *rest) {
    const marker_set *markers = self->rules->markers;
    size_t end = 0;
    for (size_t at = 0; at < piece.len; at++) {
        const marker_token *token = marker_token_at(markers, str_slice(piece, at, piece.len));
        if (token && token->byte) {
            *rest = str_slice(piece, at + token->name.len, piece.len);
            return (grammar_marker){STR(""), token->id};
        }
        bool is_gap = piece.ptr[at] == '\n' || (at > 0 && piece.ptr[at - 1] == '>' && piece.ptr[at] == '<');
        end += end == at && !is_gap;
    }
    const marker_token *token = marker_token_at(markers, piece);
    *rest = str_slice(piece, end, piece.len);
    return (grammar_marker){str_slice(piece, 0, end), token && token->name.len == end ? token->id : TOKEN_NONE};
}

grammar_marker reply_grammar_marker(const reply_grammar *self, const char *piece) {
    return first_marker(self, str_trim(str_of(piece)), &(str){0});
}

/* Calls. */

static void add_schema(const reply_grammar *self, const chat_tool *tool, const grammar_notation *notation) {
    char *label = str_format("the parameters of the tool '%.*s'", STR_ARG(tool->name));
    const json *schema = tool->strict || !self->loosely ? tool->parameters : NULL;
    grammar_add_arguments(self->source, schema, str_of(label), notation, tool->strict);
    free(label);
}

/* No value holds a text at which parameters.c would take it for ended. */
static void add_in_notation(const reply_grammar *self, const chat_tool *tool) {
    const call_family *family = family_of(self);
    arena pool = {0};
    const marker_set *markers = self->rules->markers;
    grammar_marker *tokens = arena_alloc(&pool, markers->tokens.count, sizeof *tokens);
    for (size_t i = 0; i < markers->tokens.count; i++) {
        tokens[i] = (grammar_marker){markers->tokens.items[i].name, markers->tokens.items[i].id};
    }
    grammar_notation notation = {.before_key = family->key,
                                 .before_text = family->before_text,
                                 .before_value = family->style == CALL_PYTHON ? "=" : family->before_value,
                                 .after_value = family->after_value,
                                 .separator = family->style == CALL_PYTHON ? ", " : NULL,
                                 .quote = family->quote,
                                 .python_constants = true,
                                 .tokens = tokens,
                                 .token_count = markers->tokens.count};
    const char *ends[] = {family->after_value, family->key, family->close ? family->close : family->tail};
    for (size_t i = 0; family->style == CALL_PARAMETERS && i < COUNT_OF(ends); i++) {
        notation.ends[i] = arena_format(&pool, "%.*s", STR_ARG(str_trim(str_of(ends[i]))));
    }
    add_schema(self, tool, &notation);
    arena_free(&pool);
}

void reply_grammar_add_arguments(const reply_grammar *self, const chat_tool *tool) {
    call_style style = family_of(self)->style;
    add_text(self, style == CALL_PYTHON ? STR("(") : STR(""));
    if (!tool->parameters) {
        add_text(self, style == CALL_PYTHON || style == CALL_PARAMETERS ? STR("") : STR("{}"));
    } else if (style == CALL_OBJECT || style == CALL_JSON) {
        add_schema(self, tool, NULL);
    } else {
        add_in_notation(self, tool);
    }
    add_text(self, style == CALL_PYTHON ? STR(")") : STR(""));
}

/* A bare call is chosen by its first words, so the model may space those as it likes. */
static void add_words(const reply_grammar *self, const char *const *words) {
    for (; *words; words++) {
        grammar_add_space(self->source);
        add_text(self, str_of(*words));
    }
}

static void add_before_name(const reply_grammar *self) {
    const call_family *family = family_of(self);
    if (!family->bare || !is_free(self)) {
        reply_grammar_add_piece(self, family_before_name(family));
        return;
    }
    add_words(self, (const char *const[]){"{", NULL});
    grammar_open(self->source, GRAMMAR_OPTIONAL);
    add_words(self, (const char *const[]){"\"type\":", "\"function\",", NULL});
    grammar_close(self->source);
    add_words(self, (const char *const[]){"\"name\":", NULL});
    grammar_add_space(self->source);
}

static void add_function(const reply_grammar *self, const chat_tool *tool) {
    const call_family *family = family_of(self);
    grammar_open(self->source, GRAMMAR_SEQUENCE);
    if (family->style == CALL_OBJECT) {
        strbuf text = {0};
        json_write_string(&text, tool->name);
        strbuf_printf(&text, ", \"%s\": ", family_arguments_key(family));
        add_text(self, strbuf_view(&text));
        strbuf_free(&text);
    } else {
        add_text(self, tool->name);
        reply_grammar_add_piece(self, family->middle);
    }
    reply_grammar_add_arguments(self, tool);
    grammar_close(self->source);
}

/* Spaced as the templates space it, which is what the models have learnt. A model that is free may begin at any piece
 * at which the parser would, since to forbid its slip would only derail it. */
static void add_call(const reply_grammar *self) {
    const call_family *family = family_of(self);
    (is_free(self) && head_opens_call(family, true) ? add_optional : reply_grammar_add_piece)(self, family->open);
    if (family->style == CALL_OBJECT) {
        add_before_name(self);
    }
    reply_grammar_add_piece(self, family->head);
    grammar_open(self->source, GRAMMAR_CHOICE);
    VEC_EACH (tool, &self->talk->tools) {
        if (tool->callable) {
            add_function(self, tool);
        }
    }
    grammar_close(self->source);
    reply_grammar_add_piece(self, family->style == CALL_OBJECT ? "}" : family->tail);
    reply_grammar_add_piece(self, family->close);
}

static bool makes_one_call(const reply_grammar *self) {
    return self->talk->single_call || family_of(self)->one_call;
}

static void add_calls(const reply_grammar *self) {
    const call_family *family = family_of(self);
    bool opens_later = family->bare || family->open || head_opens_call(family, true);
    if (is_free(self) && opens_later) {
        add_optional(self, family->section);
    } else if (family->other_section) {
        reply_grammar_add_any(self, (const char *const[]){family->section, family->other_section, NULL});
    } else if (!family->bare) {
        reply_grammar_add_piece(self, family->section);
    }
    if (family->listed && !family->bare) {
        grammar_add_space(self->source);
    }
    reply_grammar_add_piece(self, family->listed ? "[" : NULL);
    add_call(self);
    if (!makes_one_call(self)) {
        grammar_open(self->source, GRAMMAR_REPEAT);
        reply_grammar_add_piece(self, family->separator);
        add_call(self);
        grammar_close(self->source);
    }
    reply_grammar_add_piece(self, family->listed ? "]" : NULL);
    reply_grammar_add_piece(self, ends_turn(self, family->section_end) ? NULL : family->section_end);
}

/* Reasoning and answers. */

/* Up to the end of the closing tag. A model that must call or answer gets no marker's token before that, so that it
 * closes its reasoning when it wants to call. If it was asked not to think, it may still write the empty thought that
 * many are used to. */
static void add_thought(const reply_grammar *self) {
    const thinking_tags *tags = &self->rules->markers->thinking;
    if (self->rules->start == START_MAY_REASON) {
        grammar_add_space(self->source);
        reply_grammar_add_piece(self, tags->open);
    }
    str rest;
    grammar_marker end = first_marker(self, str_of(tags->close), &rest);
    if (is_free(self)) {
        grammar_add_free_text(self->source, &end, 1, NULL, 0);
        grammar_add_marker(self->source, end);
    } else if (self->rules->start == START_MAY_REASON && chat_declines_thinking(self->format, self->talk)) {
        grammar_add_space(self->source);
        rest = str_of(tags->close);
    } else {
        grammar_add_until(self->source, end.text, end.token);
    }
    add_spelling(self, rest);
}

static bool answer_takes_space(const reply_grammar *self) {
    strbuf space = {0};
    grammar_add_space(&space);
    bool takes = self->answer.len == 0 || str_starts_with(self->answer, strbuf_view(&space));
    strbuf_free(&space);
    return takes;
}

/* A pattern must match all of the content, so only the line breaks that the parser drops may precede it. */
static void add_reasoning(const reply_grammar *self) {
    if (self->rules->start != START_IN_CONTENT) {
        grammar_open(self->source, self->rules->start == START_IN_REASONING ? GRAMMAR_SEQUENCE : GRAMMAR_OPTIONAL);
        add_thought(self);
        const char *line = answer_takes_space(self) ? NULL : "\n";
        add_optional(self, line);
        add_optional(self, line);
        grammar_close(self->source);
    }
}

static void add_answer(const reply_grammar *self) {
    const thinking_tags *tags = &self->rules->markers->thinking;
    bool has_tags = !tags->answer_needs_reasoning;
    grammar_open(self->source, GRAMMAR_SEQUENCE);
    if (tags->answer && has_tags && !self->rules->continues) {
        grammar_open(self->source, GRAMMAR_OPTIONAL);
        grammar_add_space(self->source);
        reply_grammar_add_piece(self, tags->answer);
        grammar_close(self->source);
    }
    grammar_add_source(self->source, self->answer);
    grammar_close(self->source);
}

/* A reply that is free until it begins a call. */

static size_t gather_openers(const reply_grammar *self, grammar_marker *openers) {
    const call_family *family = family_of(self);
    const char *pieces[] = {family->section, family->other_section, family->open,
                            head_opens_call(family, true) ? family->head : NULL};
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        if (pieces[i]) {
            openers[count++] = reply_grammar_marker(self, pieces[i]);
        }
    }
    return count;
}

static void add_free_text(const reply_grammar *self) {
    grammar_marker openers[MAX_OPENERS];
    size_t count = gather_openers(self, openers);
    grammar_add_free_text(self->source, openers, count, NULL, 0);
}

/* The first branch lets reasoning mention a call, as long as it then closes. The second holds a call that ends the turn
 * inside reasoning, which the parser takes for one. */
static void add_free_reply(const reply_grammar *self) {
    const call_family *family = family_of(self);
    grammar_open(self->source, GRAMMAR_CHOICE);
    if (self->rules->start != START_IN_CONTENT) {
        grammar_open(self->source, GRAMMAR_SEQUENCE);
        add_thought(self);
        add_free_text(self);
        grammar_close(self->source);
    }
    add_free_text(self);
    grammar_close(self->source);
    bool is_series = family->close && !family->section && !makes_one_call(self);
    grammar_open(self->source, is_series ? GRAMMAR_REPEAT : GRAMMAR_OPTIONAL);
    (is_series ? add_call : add_calls)(self);
    /* Without a closing marker, the parser would take more of the same for further calls. */
    if (family->section ? family->section_end && !ends_turn(self, family->section_end) : family->close != NULL) {
        add_free_text(self);
    }
    grammar_close(self->source);
}

static void add_bare_answer(const reply_grammar *self) {
    grammar_marker openers[MAX_OPENERS];
    size_t count = gather_openers(self, openers);
    if (self->rules->start == START_MAY_REASON) {
        openers[count++] = reply_grammar_marker(self, self->rules->markers->thinking.open);
    }
    arena pool = {0};
    VEC(str) openings = {0};
    VEC_EACH (tool, &self->talk->tools) {
        for (int variant = 0; tool->callable && variant < BARE_OPENINGS; variant++) {
            strbuf opening = bare_opening(family_of(self), tool->name, variant);
            const char *end = family_of(self)->style == CALL_PYTHON ? "(" : "";
            VEC_PUSH(&openings, str_of(arena_format(&pool, "%s%s", opening.ptr, end)));
            strbuf_free(&opening);
        }
    }
    grammar_add_free_text(self->source, openers, count, openings.items, openings.count);
    VEC_FREE(&openings);
    arena_free(&pool);
}

void reply_grammar_add(const reply_grammar *self) {
    const call_family *family = family_of(self);
    if (family->messages) {
        family->messages->add_grammar(self);
        return;
    }
    if (is_free(self) && !family->bare) {
        add_free_reply(self);
        return;
    }
    add_reasoning(self);
    grammar_open(self->source, GRAMMAR_CHOICE);
    /* The parser looks for a bare call only at the start of a turn's text. */
    bool is_under_way = self->rules->continues && self->rules->start == START_IN_CONTENT;
    if (self->talk->call_required || (self->rules->reads_calls && !is_under_way)) {
        grammar_open(self->source, GRAMMAR_SEQUENCE);
        grammar_add_space(self->source);
        add_calls(self);
        grammar_close(self->source);
    }
    if (!self->talk->call_required) {
        (self->answer.len > 0 ? add_answer : add_bare_answer)(self);
    }
    grammar_close(self->source);
}
