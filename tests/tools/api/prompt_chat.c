/* Usage: prompt_chat FOLDER. Makes prompts as the API does, with that folder's tokenizer, whatever the model's syntax
 * of calls. Answers each line of JSON on standard input with one line:
 *   {"template": a path, "kwargs": the operator's} loads it -> {"seconds" that its probes took, "markers"}
 *   {"body": a chat's as a string, "length_only"} -> {"text", "ids", "seconds"}
 * A failure is {"error"}. */
#include <stdio.h>
#include <time.h>

#include "lib/api/numbers.h"
#include "lib/api/openai/messages.h"
#include "lib/api/openai/tools.h"
#include "lib/chat/rendering.h"
#include "lib/chat/traits.h"

static double seconds_since(clock_t start) {
    return (double)(clock() - start) / CLOCKS_PER_SEC;
}

static status load(strbuf *answer, chat_format *chat, chat_template **template, const char *folder, const json *order) {
    chat_format_free(chat);
    chat_template_free(*template);
    TRY(chat_template_load(template, folder, json_get(order, "template")->text.ptr));
    chat->template = *template;
    chat->kwargs = json_get(order, "kwargs");
    clock_t start = clock();
    TRY(chat_format_learn(chat));
    strbuf_printf(answer, "\"seconds\":%.6f,\"markers\":", seconds_since(start));
    api_write_ids(answer, chat->spelling.markers.items, chat->spelling.markers.count);
    return STATUS_OK;
}

static status write_prompt(strbuf *answer, chat_prompt *prompt, int32_vec *ids, api_fields *fields, bool length_only) {
    TRY(openai_read_tools(fields));
    TRY(openai_read_messages(fields));
    clock_t start = clock();
    TRY(chat_render(prompt, fields->model->chat, &fields->talk));
    double seconds = seconds_since(start);
    if (!length_only) {
        TRY(chat_encode(ids, fields->model->chat, &fields->talk, prompt, (encode_options){0}));
        strbuf_add(answer, STR("\"text\":"));
        json_write_string(answer, strbuf_view(&prompt->text));
        strbuf_add(answer, STR(",\"ids\":"));
        api_write_ids(answer, ids->items, ids->count);
        strbuf_add_char(answer, ',');
    }
    strbuf_printf(answer, "\"length\":%zu,\"seconds\":%.6f", prompt->text.len, seconds);
    return STATUS_OK;
}

static status render(strbuf *answer, const api_model *model, const json *order) {
    if (!model->chat->traits) {
        return status_fail(STATUS_NOT_FOUND, "no template is loaded");
    }
    api_fields fields;
    api_fault fault;
    chat_prompt prompt = {0};
    int32_vec ids = {0};
    status error = api_fields_read(&fields, &fault, model, BODY_CHAT, json_get(order, "body")->text);
    error = error ? error : write_prompt(answer, &prompt, &ids, &fields, json_get(order, "length_only"));
    VEC_FREE(&ids);
    chat_prompt_free(&prompt);
    api_fields_free(&fields);
    return error;
}

static void serve(const tokenizer *vocabulary, const char *folder) {
    int32_vec stops = {0};
    chat_format chat = {.tokenizer = vocabulary, .stop_tokens = &stops, .vocab_size = tokenizer_vocab_size(vocabulary)};
    api_model model = {.names = (const char *const[]){"model"},
                       .name_count = 1,
                       .tokenizer = vocabulary,
                       .chat = &chat,
                       .stop_tokens = &stops,
                       .vocab_size = chat.vocab_size,
                       .max_context = 1 << 20};
    chat_template *template = NULL;
    arena loads = {0}; /* which hold the operator's kwargs */
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        arena pool = {0};
        strbuf answer = {0};
        str text = {line, (size_t)length};
        bool is_load = str_starts_with(text, STR("{\"template\""));
        const json *order;
        status error = json_parse(&order, is_load ? &loads : &pool, text, SIZE_MAX);
        if (!error) {
            error = is_load ? load(&answer, &chat, &template, folder, order) : render(&answer, &model, order);
        }
        if (error) {
            strbuf_add(&answer, STR("\"error\":"));
            json_write_string(&answer, str_of(error->message));
            status_free(error);
        }
        printf("{%s}\n", answer.ptr);
        strbuf_free(&answer);
        arena_free(&pool);
    }
    free(line);
    chat_format_free(&chat);
    chat_template_free(template);
    arena_free(&loads);
}

int main(int argc, char **argv) {
    tokenizer *vocabulary = NULL;
    status error = argc == 2 ? tokenizer_load(&vocabulary, argv[1]) : status_fail(STATUS_INVALID, "name one folder");
    if (error) {
        fprintf(stderr, "%s\n", error->message);
        status_free(error);
        return 1;
    }
    serve(vocabulary, argv[1]);
    tokenizer_free(vocabulary);
    return 0;
}
