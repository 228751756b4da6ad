/* The input is a chat template, then perhaps other files of a model's folder. It renders one fixed conversation.
 * With a file named `conversation` it also learns the template's traits, and renders the conversation whose lines are
 * a letter of add_line's and a text. If there is no template, a strict one stands in that must then show every text. */
#include <string.h>

#include "lib/chat/rendering.h"
#include "lib/chat/traits.h"
#include "lib/text/jinja/jinja.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/vocabularies.h"

enum { STEPS = 20000 };

/* A character that only the request holds, and that no change of case touches. */
#define MARK "☃"

static const char REQUEST[] =
    "{\"messages\": [{\"role\": \"system\", \"content\": \" Größe " MARK " ßΣ İǆ\\t<b>&\\u0000\\u2028\\r\\n\"},"
    " {\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"it's %s {} " MARK "\"}]},"
    " {\"role\": \"" MARK
    "\", \"content\": \"\", \"tool_calls\": [{\"function\": {\"name\": \"f\", \"arguments\": {}}}]}],"
    " \"tools\": [{\"name\": \"f" MARK "\", \"parameters\": {\"" MARK "\": [1.5, null, true]}}],"
    " \"kwargs\": {\"s\": \"a," MARK " É\\n😀\", \"n\": [3, -1, 9223372036854775807, 2.5],"
    " \"d\": {\"b\": 1, \"" MARK "\": \"" MARK "\"}},"
    " \"default_kwargs\": {\"s\": 0, \"w\": [\"pear\", \"Apple\", \"fig\"]}}";

/* It wants one system message, then users and assistants by turns, one call a turn, and each result after a call. */
static const char STRICT[] =
    "{% set ns = namespace(turn=0, called=false) %}{{ tools | tojson }}{% for m in messages %}<|start|>"
    "{% if m.role == 'system' and loop.first %}{{ m.content }}{% elif m.role == 'tool' %}"
    "{{ m.content if ns.called else '' }}{% elif m.tool_calls %}{% set ns.called = true %}"
    "{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}"
    "{% elif m.role == ['user', 'assistant'][ns.turn % 2] %}{% set ns.turn = ns.turn + 1 %}{% set ns.called = false %}"
    "{{ m.content }}{% else %}{{ raise_exception('out of turn') }}{% endif %}<|end|>{% endfor %}";

static bool is_strict;
static str script; /* of the conversation, in the input */

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
jinja_value __real_jinja_render(jinja_run *run, const jinja_program *program, jinja_value variables);
jinja_value __wrap_jinja_render(jinja_run *run, const jinja_program *program, jinja_value variables);

/* A run starts near its limit, or each endless loop would cost seconds. Work that no step pays for still times out. */
jinja_value __wrap_jinja_render(jinja_run *run, const jinja_program *program, jinja_value variables) {
    run->steps = is_strict ? 0 : JINJA_MAX_STEPS - STEPS;
    return __real_jinja_render(run, program, variables);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void check_prompt(const chat_prompt *prompt, bool may_write_mark) {
    str text = strbuf_view(&prompt->text);
    size_t end = 0;
    for (size_t index = 0; index <= prompt->request_spans.count; index++) {
        bool last = index == prompt->request_spans.count;
        text_span span = last ? (text_span){text.len, text.len} : prompt->request_spans.items[index];
        FUZZ_CHECK(end <= span.begin && (last || span.begin < span.end) && span.end <= text.len);
        str own = str_slice(text, end, span.begin);
        FUZZ_CHECK(fuzz_is_utf8(own) && fuzz_is_utf8(str_slice(text, span.begin, span.end)));
        FUZZ_CHECK(may_write_mark || !str_contains(own, STR(MARK)));
        end = span.end;
    }
}

static void add_tool(conversation *talk, str schema) {
    const json *parameters = NULL;
    bool parsed =
        fuzz_ok(json_parse(&parameters, &talk->pool, schema, schema.len + 1)) && json_is(parameters, JSON_OBJECT);
    json inner[] = {json_as_member(STR("name"), json_of_text(STR("f"))),
                    json_as_member(STR("parameters"), parsed ? *parameters : (json){0})};
    json function = json_as_member(STR("function"), json_of_items(&talk->pool, JSON_OBJECT, inner, 1 + (size_t)parsed));
    VEC_PUSH(&talk->tools, (chat_tool){.name = STR("f"),
                                       .parameters = parsed ? parameters : NULL,
                                       .callable = true,
                                       .definition = json_of_items(&talk->pool, JSON_OBJECT, &function, 1)});
}

/* S, D, U and A: a message of that role. T and C: reasoning, or a call's arguments, for the assistant. R: a result.
 * The first character of those two is also their id. F: a tool's parameters. E: the effort. +: continue the last. */
static void add_line(conversation *talk, char letter, str text) {
    static const char roles[] = "SDUA";
    const char *role = letter ? strchr(roles, letter) : NULL;
    str id = str_excerpt(text, 1);
    bool extends = talk->messages.count > 0 && talk->messages.items[talk->messages.count - 1].role == ROLE_ASSISTANT;
    if ((letter == 'T' || letter == 'C') && !extends) {
        conversation_add(talk, ROLE_ASSISTANT);
    }
    if (role) {
        chat_message_add_text(conversation_add(talk, (chat_role)(role - roles)), PART_TEXT, text);
    } else if (letter == 'T') {
        chat_message_add_text(&talk->messages.items[talk->messages.count - 1], PART_REASONING, text);
    } else if (letter == 'C') {
        json *arguments = arena_alloc(&talk->pool, 1, sizeof *arguments);
        *arguments = json_of_text(str_slice(text, id.len, text.len));
        fuzz_ok(conversation_add_call(talk, id, STR("f"), arguments));
    } else if (letter == 'R') {
        conversation_add_result(talk, id, text);
    } else if (letter == 'F') {
        add_tool(talk, text);
    } else if (letter == 'E') {
        talk->reasoning_effort = text;
    } else if (letter == '+') {
        talk->ending = ENDING_CONTINUED;
    }
}

static size_t count_of(str text, str part) {
    size_t count = 0;
    for (size_t at = 0; at < text.len; at++) {
        count += str_starts_with(str_slice(text, at, text.len), part);
    }
    return count;
}

/* Only the template's own text becomes a special token. */
static void check_tokens(const chat_format *format, const conversation *talk, const chat_prompt *prompt) {
    str text = strbuf_view(&prompt->text), tag = STR("<|unused|>");
    int32_vec ids = {0};
    fuzz_require(chat_encode(&ids, format, talk, prompt, (encode_options){0}));
    size_t own = count_of(text, tag), tokens = 0;
    VEC_EACH (span, &prompt->request_spans) {
        own -= count_of(str_slice(text, span->begin, span->end), tag);
    }
    VEC_EACH (id, &ids) {
        tokens += *id == tokenizer_find(format->tokenizer, tag);
    }
    FUZZ_CHECK(tokens <= own && !(is_strict && tokens > 0));
    VEC_FREE(&ids);
}

static void check_conversation(const chat_template *template, const tokenizer *vocabulary, bool may_write_mark) {
    conversation talk = {0};
    for (str rest = str_slice(script, 0, str_valid_utf8(script)); rest.len > 0;) {
        str line = fuzz_take_line(&rest);
        if (line.len > 0 && line.ptr[0] > 0) {
            add_line(&talk, line.ptr[0], str_slice(line, 1, line.len));
        }
    }
    chat_format format = {.tokenizer = vocabulary, .template = template};
    /* The probes take far longer than one conversation. */
    static template_traits *strict_traits;
    format.traits = is_strict && strict_traits ? strict_traits : template_traits_learn(&format);
    strict_traits = is_strict ? format.traits : strict_traits;
    chat_prompt prompt = {0};
    bool rendered = fuzz_ok(chat_render(&prompt, &format, &talk));
    check_prompt(&prompt, may_write_mark);
    check_tokens(&format, &talk, &prompt);
    bool shows_all = is_strict && talk.ending == ENDING_NEW_TURN;
    FUZZ_CHECK(rendered || (prompt.text.len == 0 && !shows_all));
    VEC_EACH (message, &talk.messages) {
        VEC_EACH (part, &message->parts) {
            bool is_text = part->kind == PART_TEXT || part->kind == PART_RESULT;
            FUZZ_CHECK(!shows_all || !is_text || str_contains(strbuf_view(&prompt.text), str_trim(part->text)));
        }
    }
    chat_prompt_free(&prompt);
    template_traits_free(is_strict ? NULL : format.traits);
    conversation_free(&talk);
}

static void write_file(const char *name, str content) {
    script = strcmp(name, "conversation") == 0 ? content : script;
    fuzz_write_file(name, content);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static arena pool;
    static const json *request;
    request = request ? request : fuzz_json(&pool, str_of(REQUEST));
    static const tokenizer *vocabulary;
    vocabulary = vocabulary ? vocabulary : fuzz_vocabulary(VOCABULARY_BYTE_LEVEL);
    script = (str){0};
    str input = {(const char *)data, size}, source = fuzz_unpack(input, write_file);
    is_strict = source.len == 0 && script.len > 0;
    if (source.len || is_strict) {
        fuzz_write_file("chat_template.jinja", is_strict ? str_of(STRICT) : source);
    }
    chat_template *template;
    if (!fuzz_ok(chat_template_load(&template, fuzz_folder(), NULL))) {
        return 0;
    }
    chat_template_input fixed = {
        .messages = json_get(request, "messages"),
        .tools = json_get(request, "tools"),
        .add_generation_prompt = true,
        .default_kwargs = json_get(request, "default_kwargs"),
        .kwargs = json_get(request, "kwargs"),
    };
    chat_prompt prompt = {0};
    bool may_write_mark = str_contains(input, STR(MARK)) || str_contains(input, STR("2603"));
    if (fuzz_ok(chat_template_render(&prompt, template, &fixed))) {
        check_prompt(&prompt, may_write_mark);
    } else {
        FUZZ_CHECK(prompt.text.len == 0 && prompt.request_spans.count == 0);
    }
    chat_prompt_free(&prompt);
    if (script.len > 0) {
        check_conversation(template, vocabulary, may_write_mark);
    }
    chat_template_free(template);
    return 0;
}
