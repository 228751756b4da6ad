/* Usage: answer_chat FOLDER. Stands in for a model with that folder's tokenizer and template. Each line of standard
 * input is {"request": a chat's body as a string, "say": token ids, "cut_short": whether the last is no stop token},
 * and is answered by a line {"body": the reply as a string, "seconds"} or {"error"}. */
#include <stdio.h>
#include <time.h>

#include "lib/api/reply.h"

static void recite(api_reply *reply, strbuf *body, const json *order) {
    const json *ids = json_get(order, "say");
    finish_reason last = json_get(order, "cut_short")->boolean ? FINISH_LENGTH : FINISH_STOP;
    for (size_t choice = 0; choice < api_request_choices(api_reply_request(reply)); choice++) {
        bool finished = false;
        for (size_t i = 0; !finished; i++) {
            generation_event event = {.kind = EVENT_TOKEN,
                                      .token = (int32_t)ids->items[i].integer,
                                      .finish = i + 1 == ids->count ? last : FINISH_NONE};
            finished = api_reply_add(reply, choice, &event);
            api_reply_write(reply, body, SIZE_MAX);
        }
    }
}

static void answer(strbuf *out, const api_model *model, const json *order) {
    api_request request;
    api_fault fault;
    status error =
        api_request_parse(&request, &fault, model, &api_chat, json_get(order, "request")->text, (api_stamp){0});
    if (error) {
        api_error_write(out, fault, error->message);
        status_free(error);
        return;
    }
    api_reply *reply = api_reply_new(&request);
    strbuf body = {0};
    clock_t start = clock();
    recite(reply, &body, order);
    strbuf_printf(out, "{\"seconds\":%.6f,\"body\":", (double)(clock() - start) / CLOCKS_PER_SEC);
    /* json_write_string would mend broken text, and so hide it. */
    json_write_string(out, str_valid_utf8(strbuf_view(&body)) == body.len ? strbuf_view(&body) : STR("(not UTF-8)"));
    strbuf_add_char(out, '}');
    strbuf_free(&body);
    api_reply_free(reply);
}

static status serve(const api_model *model) {
    status error = STATUS_OK;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; !error && (length = getline(&line, &capacity, stdin)) > 0;) {
        arena pool = {0};
        strbuf out = {0};
        const json *order;
        error = json_parse(&order, &pool, (str){line, (size_t)length}, SIZE_MAX);
        if (!error) {
            answer(&out, model, order);
            puts(out.ptr);
        }
        strbuf_free(&out);
        arena_free(&pool);
    }
    free(line);
    return error;
}

int main(int argc, char **argv) {
    tokenizer *vocabulary = NULL;
    chat_template *template = NULL;
    status error = argc == 2 ? tokenizer_load(&vocabulary, argv[1]) : status_fail(STATUS_INVALID, "name one folder");
    error = error ? error : chat_template_load(&template, argv[1], NULL);
    chat_format chat = {.tokenizer = vocabulary, .template = template, .stop_tokens = &(int32_vec){0}};
    if (!error) {
        chat.vocab_size = tokenizer_vocab_size(vocabulary);
        error = chat_format_learn(&chat);
    }
    if (!error) {
        error = serve(&(api_model){.names = (const char *const[]){"model"},
                                   .name_count = 1,
                                   .tokenizer = vocabulary,
                                   .chat = &chat,
                                   .stop_tokens = &(int32_vec){0},
                                   .vocab_size = tokenizer_vocab_size(vocabulary),
                                   .max_context = 1 << 20});
    }
    chat_format_free(&chat);
    chat_template_free(template);
    tokenizer_free(vocabulary);
    bool failed = error;
    if (failed) {
        fprintf(stderr, "%s\n", error->message);
    }
    status_free(error);
    return failed;
}
