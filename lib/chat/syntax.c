#include "lib/chat/syntax.h"

#include "lib/chat/syntax/probes.h"
#include "lib/chat/syntax/reply_grammar.h"
#include "lib/chat/syntax/writing.h"
#include "lib/chat/traits.h"

struct model_syntax {
    arena pool;
    marker_set *markers;
    const char *evidence; /* for the family. NULL if the model has none, and is held to the plain one */
    bool always_ends_closed;
};

status model_syntax_learn(model_syntax **out, const chat_format *format) {
    const call_family *family = NULL;
    const char *evidence = "model.tool_syntax says so";
    if (format->tool_syntax && format->tool_syntax[0]) {
        TRY(call_family_find(&family, format->tool_syntax));
    } else {
        family = probe_family(format, &evidence);
    }
    model_syntax *self = mem_alloc(1, sizeof *self);
    thinking_tags thinking = probe_thinking(&self->pool, format, family, &self->always_ends_closed);
    self->markers = marker_set_new(format, family ? family : &family_plain, thinking);
    self->evidence = family ? evidence : NULL;
    *out = self;
    return STATUS_OK;
}

void model_syntax_free(model_syntax *self) {
    if (self) {
        marker_set_free(self->markers);
        arena_free(&self->pool);
        free(self);
    }
}

static void write_calls(strbuf *out, const chat_format *format, const chat_part *calls, size_t count) {
    family_write_calls(out, format->syntax->markers->family, calls, count, chat_add_own_text);
}

/* A thinking tag that is more than one token, or that begins with text, is made of a turn's boundaries. */
static bool is_part_of_boundary(const marker_set *markers, str name) {
    const thinking_tags *thinking = &markers->thinking;
    const char *tags[] = {thinking->open, thinking->close, thinking->answer};
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        str tag = piece_of(tags[i]);
        if (str_contains(tag, name) && (!str_starts_with(tag, name) || strpbrk(tag.ptr + name.len, "<["))) {
            return true;
        }
    }
    return str_equal(piece_of(thinking->answer_end), name);
}

chat_spelling model_syntax_spelling(const model_syntax *self) {
    const marker_set *markers = self->markers;
    chat_spelling spelling = {0};
    if (markers->family->messages) {
        return spelling;
    }
    VEC_EACH (token, &markers->tokens) {
        bool ends_turn = str_equal(piece_of(markers->family->stops[0]), token->name);
        if (!ends_turn && !is_part_of_boundary(markers, token->name)) {
            VEC_PUSH(&spelling.markers, token->id);
        }
    }
    spelling.write_calls = markers->family == &family_plain ? NULL : write_calls;
    return spelling;
}

static void remove_token(int32_vec *tokens, int32_t id) {
    size_t kept = 0;
    VEC_EACH (token, tokens) {
        if (*token != id) {
            tokens->items[kept++] = *token;
        }
    }
    tokens->count = kept;
}

static int32_t token_named(const chat_format *format, const char *name) {
    int32_t id = name ? tokenizer_find(format->tokenizer, str_of(name)) : TOKEN_NONE;
    return id < format->vocab_size ? id : TOKEN_NONE;
}

void syntax_mend_stop_tokens(const chat_format *format, int32_vec *stop_tokens) {
    const call_family *family = format->syntax->markers->family;
    remove_token(stop_tokens, token_named(format, family->no_stop));
    for (size_t i = 0; i < FAMILY_STOPS; i++) {
        int32_t id = token_named(format, family->stops[i]);
        bool is_new = id != TOKEN_NONE;
        VEC_EACH (token, stop_tokens) {
            is_new &= *token != id;
        }
        if (is_new) {
            VEC_PUSH(stop_tokens, id);
        }
    }
}

void syntax_describe_calls(strbuf *out, const chat_format *format) {
    const model_syntax *self = format->syntax;
    if (self->evidence) {
        strbuf_printf(out, "%s, since %s", self->markers->family->name, self->evidence);
    } else {
        strbuf_add(out, STR("no known syntax, so only required or named calls; model.tool_syntax can name one"));
    }
}

void syntax_describe_reasoning(strbuf *out, const chat_format *format) {
    const marker_set *markers = format->syntax->markers;
    const thinking_tags *tags = &markers->thinking;
    if (tags->close) {
        strbuf_printf(out, "from %s to %s", tags->open ? tags->open : "the start of a reply", tags->close);
    } else {
        strbuf_add(out, markers->family->messages ? STR("in messages of its own") : STR("none"));
    }
}

/* A forced call is spelt around its name, which must not hold what ends a name. */
static bool can_be_named(const call_family *family, str name) {
    const char *ends = family->messages ? " \t\r\n<" : family->style == CALL_PYTHON ? " \n()[]{" : "\n{<>\"[";
    for (size_t i = 0; family->style != CALL_OBJECT && i < name.len; i++) {
        if (is_among(name.ptr[i], ends) || (is_space(name.ptr[i]) && (i == 0 || i + 1 == name.len))) {
            return false;
        }
    }
    return true;
}

status syntax_check(const chat_format *format, const conversation *talk) {
    const call_family *family = format->syntax->markers->family;
    if (conversation_may_call(talk) && !talk->call_required && !format->syntax->evidence) {
        const chat_traits *traits = chat_traits_of(format, true);
        return status_fail(STATUS_UNSUPPORTED,
                           "This model's chat template %s, so the model cannot be left to choose a call. Require a "
                           "call or name one in 'tool_choice'; or set the server's model.tool_syntax or "
                           "model.chat_template.",
                           traits->shows_tools || traits->shows_calls ? "has tools in a format that is not supported"
                                                                      : "does not support tools");
    }
    VEC_EACH (tool, &talk->tools) {
        if (tool->callable && (talk->call_required || tool->strict) && !can_be_named(family, tool->name)) {
            return status_fail(STATUS_UNSUPPORTED,
                               "This model's syntax for calls, %s, cannot spell the tool's name '%.*s'. Use letters, "
                               "digits, '_', '-' and '.'.",
                               family->name, STR_ARG(tool->name));
        }
    }
    return STATUS_OK;
}

/* The rules of a reply. */

static bool ends_with_tag(str text, const char *tag) {
    return tag && str_ends_with(str_trim(text), str_of(tag));
}

static turn_start start_of_new_turn(const model_syntax *self, str prompt) {
    const thinking_tags *tags = &self->markers->thinking;
    if (self->markers->family->messages) {
        return ends_with_tag(prompt, "<|message|>") ? START_IN_CONTENT : START_MAY_REASON;
    }
    if (!tags->close || (ends_with_tag(prompt, tags->close) && !self->always_ends_closed)) {
        return START_IN_CONTENT;
    }
    return !tags->open || ends_with_tag(prompt, tags->open) ? START_IN_REASONING : START_MAY_REASON;
}

/* The prompt ends with `last`. Only that is searched for tags, since a user's text may mention them. */
static turn_start start_after(const thinking_tags *tags, const chat_part *last, str prompt) {
    str said = str_trim(last->text), before = str_trim(prompt);
    bool is_last = str_ends_with(before, said);
    if (last->kind == PART_REASONING) {
        return is_last ? START_IN_REASONING : START_IN_CONTENT;
    }
    if (!tags->open || str_contains(said, str_of(tags->close))) {
        return START_IN_CONTENT;
    }
    before.len -= is_last ? said.len : 0;
    return str_starts_with(said, str_of(tags->open)) || ends_with_tag(before, tags->open) ? START_IN_REASONING
                                                                                          : START_IN_CONTENT;
}

/* NULL unless the reply goes on from some text. */
static const chat_part *continued_part(const conversation *talk) {
    const chat_part *last = NULL;
    if (talk->ending == ENDING_CONTINUED && talk->messages.count > 0) {
        VEC_EACH (part, &talk->messages.items[talk->messages.count - 1].parts) {
            last = part->kind != PART_CALL && part->text.len > 0 ? part : last;
        }
    }
    return last;
}

/* Past any that an id shows, so that ids stay unique although a client drops old turns. */
static size_t next_call_number(const conversation *talk) {
    enum { MAX_DIGITS = 6 };
    size_t next = 0;
    VEC_EACH (message, &talk->messages) {
        VEC_EACH (part, &message->parts) {
            str digits = part->kind == PART_CALL ? text_after(part->call_id, STR(":")) : STR("");
            char number[MAX_DIGITS + 1] = "";
            memcpy(number, digits.ptr, digits.len <= MAX_DIGITS ? digits.len : 0);
            size_t shown = strspn(number, "0123456789") == digits.len ? strtoul(number, NULL, 10) : 0;
            next = part->kind == PART_CALL ? MAX_OF(next, shown) + 1 : next;
        }
    }
    return next;
}

turn_rules turn_rules_make(const chat_format *format, const conversation *talk, str prompt, bool skip_special_tokens) {
    const marker_set *markers = format->syntax->markers;
    const chat_part *continued = continued_part(talk);
    turn_rules rules = {
        .markers = markers,
        .start =
            continued ? start_after(&markers->thinking, continued, prompt) : start_of_new_turn(format->syntax, prompt),
        .shows_special = !skip_special_tokens,
        .reads_calls = conversation_may_call(talk),
        .single_call = talk->single_call,
        .short_ids = chat_traits_of(format, true)->ids == IDS_SHORT || markers->family->short_ids,
        .first_call_number = markers->family->numbered ? next_call_number(talk) : 0,
    };
    /* A bare call is seen only at the start of a text, so a required one begins anew. */
    rules.continues = continued && !(talk->call_required && rules.start == START_IN_CONTENT);
    VEC_EACH (tool, &talk->tools) {
        if (tool->callable) {
            tool_table_add(&rules.tools, tool);
        }
    }
    return rules;
}

size_t turn_rules_bytes(const turn_rules *rules) {
    return rules->tools.bytes;
}

void turn_rules_free(turn_rules *rules) {
    tool_table_free(&rules->tools);
}

void turn_grammar_add(strbuf *grammar, const chat_format *format, const conversation *talk, turn_rules *rules,
                      str answer, bool loosely) {
    rules->answer_is_held = answer.len > 0 && !talk->call_required;
    rules->calls_are_held = false;
    VEC_EACH (tool, &talk->tools) {
        rules->calls_are_held |= tool->callable && (tool->strict || (tool->prefers_strict && !loosely));
    }
    if (rules->calls_are_held || rules->answer_is_held || talk->call_required) {
        reply_grammar_add(&(reply_grammar){grammar, format, talk, rules, answer, loosely});
    }
}
