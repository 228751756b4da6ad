#include "lib/chat/syntax.h"

#include <stdio.h>

#include "lib/chat/limits.h"
#include "lib/text/grammar.h"

struct model_syntax {
    const call_format *plain, *with_tools;
    bool reasons;
};

status model_syntax_learn(model_syntax **out, const chat_format *format) {
    str source = chat_template_source(format->template);
    str opening = str_of(marker_spelling(NULL, MARKER_THINK));
    *out = mem_alloc(1, sizeof **out);
    **out = (model_syntax){.plain = call_format_of(source),
                           .with_tools = call_format_of(chat_template_tool_source(format->template)),
                           .reasons = tokenizer_find(format->tokenizer, opening) != TOKEN_NONE ||
                                      str_contains(source, opening) ||
                                      str_contains(source, str_of(marker_spelling(NULL, MARKER_THINK_END)))};
    return STATUS_OK;
}

void model_syntax_free(model_syntax *self) {
    free(self);
}

status syntax_check(const chat_format *format, const conversation *talk) {
    bool has_tools = talk->tools.count > 0;
    if ((!has_tools && !conversation_has_calls(talk)) ||
        (has_tools ? format->syntax->with_tools : format->syntax->plain)) {
        return STATUS_OK;
    }
    str source = has_tools ? chat_template_tool_source(format->template) : chat_template_source(format->template);
    const char *cause = "does not support tools";
    if (format->syntax->with_tools) {
        cause = "takes tool calls and their results only in a request that has 'tools'";
    } else if (str_contains(source, STR("tools"))) {
        cause = "has tools in a format that is not supported; those of Qwen and Hermes, Llama 3 and Mistral are";
    }
    return status_fail(STATUS_UNSUPPORTED,
                       "This model's chat template %s. The server's model.chat_template can name another.", cause);
}

typedef struct {
    const chat_format *format;
    const conversation *talk;
    const call_format *calls;
    reasoning_start reasoning;
    bool skip_special_tokens;
} reply_setting;

/* TOKEN_NONE unless the marker is one token that the model can sample. */
static int32_t token_of(const reply_setting *reply, marker_kind kind) {
    int32_t token = tokenizer_find(reply->format->tokenizer, str_of(marker_spelling(reply->calls, kind)));
    return token < reply->format->vocab_size ? token : TOKEN_NONE;
}

static turn_marker marker_of(const reply_setting *reply, marker_kind kind) {
    turn_marker marker = {.token = TOKEN_NONE};
    const char *spelling = marker_spelling(reply->calls, kind);
    bool is_think = kind == MARKER_THINK || kind == MARKER_THINK_END;
    if (!spelling || (is_think && reply->reasoning == REASONING_NONE)) {
        return marker;
    }
    int32_t token = token_of(reply, kind);
    bool special = tokenizer_is_special(reply->format->tokenizer, token);
    if (special) {
        marker = (turn_marker){{(char)(MARKER_TOKEN_BYTE + kind)}, token};
    }
    if (!special || !reply->skip_special_tokens) {
        snprintf(marker.text + special, sizeof marker.text - special, "%s", spelling);
    }
    return marker;
}

turn_rules turn_rules_make(const chat_format *format, const conversation *talk, str prompt, bool skip_special_tokens) {
    turn_rules rules = {.reasoning = reasoning_after(prompt, format->syntax->reasons),
                        .format = conversation_may_call(talk) ? format->syntax->with_tools : NULL,
                        .single_call = talk->single_call};
    reply_setting reply = {format, talk, rules.format, rules.reasoning, skip_special_tokens};
    for (marker_kind kind = 0; kind < MARKER_COUNT; kind++) {
        rules.markers[kind] = marker_of(&reply, kind);
    }
    VEC_EACH (tool, &talk->tools) {
        if (tool->callable && rules.format->unmarked) {
            map_put(&rules.tool_names, tool->name, (void *)rules.format);
        }
    }
    return rules;
}

size_t turn_rules_bytes(const turn_rules *rules) {
    return rules->tool_names.count * CHAT_MAX_TOOL_NAME_BYTES;
}

void turn_rules_free(turn_rules *rules) {
    map_free(&rules->tool_names);
}

static void add_marker(strbuf *grammar, const reply_setting *reply, marker_kind kind) {
    int32_t token = token_of(reply, kind);
    if (token == TOKEN_NONE) {
        grammar_add_text(grammar, str_of(marker_spelling(reply->calls, kind)));
    } else {
        grammar_add_token(grammar, token);
    }
}

static void add_reasoning(strbuf *grammar, const reply_setting *reply) {
    if (reply->reasoning == REASONING_NONE) {
        return;
    }
    grammar_open(grammar, reply->reasoning == REASONING_OPEN ? GRAMMAR_SEQUENCE : GRAMMAR_OPTIONAL);
    if (reply->reasoning == REASONING_POSSIBLE) {
        grammar_add_space(grammar);
        add_marker(grammar, reply, MARKER_THINK);
    }
    int32_t end = token_of(reply, MARKER_THINK_END);
    bool special = tokenizer_is_special(reply->format->tokenizer, end);
    grammar_add_until(grammar, special ? STR("") : str_of(marker_spelling(NULL, MARKER_THINK_END)), end);
    grammar_close(grammar);
}

static void add_function(strbuf *grammar, const reply_setting *reply, const chat_tool *tool, bool with_schema) {
    const char *arguments_key = reply->calls->arguments_key;
    strbuf text = {0};
    grammar_open(grammar, GRAMMAR_SEQUENCE);
    if (arguments_key) {
        strbuf_add(&text, STR("{\"name\": "));
        json_write_string(&text, tool->name);
        strbuf_printf(&text, ", \"%s\": ", arguments_key);
        grammar_add_text(grammar, strbuf_view(&text));
    } else {
        grammar_add_text(grammar, tool->name);
        add_marker(grammar, reply, MARKER_ARGUMENTS);
    }
    const json *schema = tool->parameters;
    strbuf_truncate(&text, 0);
    strbuf_printf(&text, "the parameters of the tool '%.*s'", STR_ARG(tool->name));
    if (schema) {
        grammar_add_object(grammar, with_schema ? schema : NULL, strbuf_view(&text));
    } else {
        grammar_add_text(grammar, STR("{}"));
    }
    if (arguments_key) {
        grammar_add_text(grammar, STR("}"));
    }
    grammar_close(grammar);
    strbuf_free(&text);
}

/* Spaced as the templates space it, which is what the models have learnt. */
static void add_call(strbuf *grammar, const reply_setting *reply, bool with_schemas) {
    const call_format *format = reply->calls;
    bool enclosed = format->markers[MARKER_CALL_END];
    if (!format->unmarked && !format->listed) {
        add_marker(grammar, reply, MARKER_CALL);
    }
    if (enclosed) {
        grammar_add_text(grammar, STR("\n"));
    }
    grammar_open(grammar, GRAMMAR_CHOICE);
    VEC_EACH (tool, &reply->talk->tools) {
        if (tool->callable) {
            add_function(grammar, reply, tool, with_schemas);
        }
    }
    grammar_close(grammar);
    if (enclosed) {
        grammar_add_text(grammar, STR("\n"));
        add_marker(grammar, reply, MARKER_CALL_END);
    }
}

static void add_calls(strbuf *grammar, const reply_setting *reply, bool with_schemas) {
    const call_format *format = reply->calls;
    grammar_add_space(grammar);
    if (format->listed) {
        add_marker(grammar, reply, MARKER_CALL);
        grammar_add_space(grammar);
        grammar_add_text(grammar, STR("["));
    }
    add_call(grammar, reply, with_schemas);
    if (!reply->talk->single_call && !format->one_call_turn) {
        grammar_open(grammar, GRAMMAR_REPEAT);
        if (format->separator) {
            grammar_add_text(grammar, str_of(format->separator));
        }
        add_call(grammar, reply, with_schemas);
        grammar_close(grammar);
    }
    if (format->listed) {
        grammar_add_text(grammar, STR("]"));
    }
}

void turn_grammar_add(strbuf *grammar, const chat_format *format, const conversation *talk, const turn_rules *rules,
                      str answer, bool loosely) {
    if (answer.len == 0 && !talk->call_required) {
        return;
    }
    reply_setting reply = {format, talk, rules->format, rules->reasoning, false};
    add_reasoning(grammar, &reply);
    if (talk->call_required) {
        add_calls(grammar, &reply, !loosely);
    } else if (rules->format) {
        grammar_open(grammar, GRAMMAR_CHOICE);
        grammar_open(grammar, GRAMMAR_SEQUENCE);
        add_calls(grammar, &reply, !loosely);
        grammar_close(grammar);
        grammar_open(grammar, GRAMMAR_SEQUENCE);
        grammar_add_source(grammar, answer);
        grammar_close(grammar);
        grammar_close(grammar);
    } else {
        grammar_add_source(grammar, answer);
    }
}

bool syntax_owns_token(const chat_format *format, int32_t id) {
    for (marker_kind kind = 0; format->syntax && kind < MARKER_COUNT; kind++) {
        const char *spelling = marker_spelling(format->syntax->with_tools, kind);
        if (spelling && str_is(tokenizer_token_name(format->tokenizer, id), spelling)) {
            return true;
        }
    }
    return false;
}

bool syntax_thinking_tags(const chat_format *format, str *open, str *close) {
    *open = str_of(marker_spelling(NULL, MARKER_THINK));
    *close = str_of(marker_spelling(NULL, MARKER_THINK_END));
    return format->syntax && format->syntax->reasons;
}

bool syntax_numbers_calls(const chat_format *format) {
    (void)format;
    return false;
}

void syntax_write_calls(strbuf *out, const chat_format *format, const chat_part *parts, size_t count) {
    (void)format;
    const char *separator = "";
    for (const chat_part *part = parts; part != parts + count; part++) {
        if (part->kind == PART_CALL) {
            strbuf_printf(out, "%s{\"name\": ", separator);
            json_write_string(out, part->name);
            strbuf_add(out, STR(", \"arguments\": "));
            json_write(out, part->arguments);
            strbuf_add_char(out, '}');
            separator = "\n";
        }
    }
}
