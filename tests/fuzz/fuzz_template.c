/* The input is a chat template, then perhaps other files of a model's folder. It renders one fixed conversation. */
#include "lib/chat/chat_template.h"
#include "lib/text/jinja/jinja.h"
#include "tests/fuzz/fuzz.h"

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

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
jinja_value __real_jinja_render(jinja_run *run, const jinja_program *program, jinja_value variables);
jinja_value __wrap_jinja_render(jinja_run *run, const jinja_program *program, jinja_value variables);

/* A run starts near its limit, or each endless loop would cost seconds. Work that no step pays for still times out. */
jinja_value __wrap_jinja_render(jinja_run *run, const jinja_program *program, jinja_value variables) {
    run->steps = JINJA_MAX_STEPS - STEPS;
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

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static arena pool;
    static const json *request;
    request = request ? request : fuzz_json(&pool, str_of(REQUEST));
    str input = {(const char *)data, size}, source = fuzz_unpack(input, fuzz_write_file);
    if (source.len) {
        fuzz_write_file("chat_template.jinja", source);
    }
    chat_template *template;
    if (!fuzz_ok(chat_template_load(&template, fuzz_folder(), NULL))) {
        return 0;
    }
    chat_template_input conversation = {
        .messages = json_get(request, "messages"),
        .tools = json_get(request, "tools"),
        .add_generation_prompt = true,
        .default_kwargs = json_get(request, "default_kwargs"),
        .kwargs = json_get(request, "kwargs"),
    };
    chat_prompt prompt = {0};
    if (fuzz_ok(chat_template_render(&prompt, template, &conversation))) {
        check_prompt(&prompt, str_contains(input, STR(MARK)) || str_contains(input, STR("2603")));
    } else {
        FUZZ_CHECK(prompt.text.len == 0 && prompt.request_spans.count == 0);
    }
    chat_prompt_free(&prompt);
    chat_template_free(template);
    return 0;
}
