/* Usage: render_chat. Answers each line of JSON on standard input with one line:
 *   {"folder", "override"} loads a chat template -> {"source", "special_tokens"}
 *   {"messages", "tools", "add_generation_prompt", "default_kwargs", "kwargs", "length_only"} renders the last one
 *       loaded -> {"text", "spans", "length", "seconds"}
 * A failure is {"error", "code"}. */
#include <stdio.h>
#include <time.h>

#include "lib/chat/chat_template.h"

static status load(chat_template **template, strbuf *answer, const json *request) {
    const json *override = json_get(request, "override");
    chat_template_free(*template);
    TRY(chat_template_load(template, json_get(request, "folder")->text.ptr, override ? override->text.ptr : NULL));
    str source = chat_template_source(*template);
    strbuf_add(answer, STR("\"source\":"));
    json_write(answer, &(json){.type = source.ptr ? JSON_STRING : JSON_NULL, .text = source});
    strbuf_add(answer, STR(",\"special_tokens\":"));
    json_write(answer, chat_template_special_tokens(*template));
    return STATUS_OK;
}

static status render(const chat_template *template, strbuf *answer, const json *request) {
    if (!template) {
        return status_fail(STATUS_NOT_FOUND, "no template is loaded");
    }
    const json *add_generation_prompt = json_get(request, "add_generation_prompt");
    chat_template_input input = {
        .messages = json_get(request, "messages"),
        .tools = json_get(request, "tools"),
        .add_generation_prompt = add_generation_prompt && add_generation_prompt->boolean,
        .default_kwargs = json_get(request, "default_kwargs"),
        .kwargs = json_get(request, "kwargs"),
    };
    chat_prompt prompt = {0};
    clock_t start = clock();
    status error = chat_template_render(&prompt, template, &input);
    strbuf_printf(answer, "\"seconds\":%.6f,", (double)(clock() - start) / CLOCKS_PER_SEC);
    TRY(error);
    str text = strbuf_view(&prompt.text);
    strbuf_printf(answer, "\"length\":%zu", text.len);
    if (!json_get(request, "length_only")) {
        strbuf_add(answer, STR(",\"text\":"));
        /* json_write_string would mend broken text, and so hide it. */
        json_write_string(answer, str_valid_utf8(text) == text.len ? text : STR("(not UTF-8)"));
        strbuf_add(answer, STR(",\"spans\":["));
        VEC_EACH (span, &prompt.request_spans) {
            strbuf_printf(answer, "%s[%zu,%zu]", span == prompt.request_spans.items ? "" : ",", span->begin, span->end);
        }
        strbuf_add_char(answer, ']');
    }
    chat_prompt_free(&prompt);
    return STATUS_OK;
}

int main(void) {
    static const char *const codes[] = {
        [STATUS_INVALID] = "invalid", [STATUS_UNSUPPORTED] = "unsupported",
        [STATUS_LIMIT] = "limit",     [STATUS_NOT_FOUND] = "not found",
        [STATUS_IO] = "io",
    };
    chat_template *template = NULL;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        arena pool = {0};
        strbuf answer = {0};
        const json *request;
        status error = json_parse(&request, &pool, (str){line, (size_t)length}, SIZE_MAX);
        if (!error) {
            error =
                json_get(request, "folder") ? load(&template, &answer, request) : render(template, &answer, request);
        }
        if (error) {
            strbuf_printf(&answer, "\"code\":\"%s\",\"error\":", codes[error->code]);
            json_write_string(&answer, str_of(error->message));
            status_free(error);
        }
        printf("{%s}\n", answer.ptr);
        strbuf_free(&answer);
        arena_free(&pool);
    }
    free(line);
    chat_template_free(template);
    return 0;
}
