/* Usage: tokenize FOLDER. Loads a tokenizer and prints the CPU seconds that took, then answers each line of JSON on
 * standard input with one line:
 *   {"text", "add_special_tokens", "plain_text": [[begin, end]], "max_tokens", "count_only"} -> {"ids" or "error"}
 *   {"ids", "skip_special_tokens", "prompt_count"} -> {"text", "deltas"}
 * Every answer also has its CPU "seconds". */
#include <stdio.h>
#include <time.h>

#include "lib/base/json.h"
#include "lib/text/detokenizer.h"

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static bool flag(const json *request, const char *key) {
    const json *value = json_get(request, key);
    return value && value->boolean;
}

static size_t number(const json *request, const char *key) {
    const json *value = json_get(request, key);
    return value ? (size_t)value->integer : 0;
}

static void encode(const tokenizer *loaded, strbuf *answer, const json *request) {
    text_span_vec spans = {0};
    const json *plain_text = json_get(request, "plain_text");
    for (size_t index = 0; plain_text && index < plain_text->count; index++) {
        const json *edges = plain_text->items[index].items;
        VEC_PUSH(&spans, (text_span){(size_t)edges[0].integer, (size_t)edges[1].integer});
    }
    encode_options options = {
        .add_special_tokens = flag(request, "add_special_tokens"),
        .plain_text = &spans,
        .max_tokens = number(request, "max_tokens"),
    };
    int32_vec ids = {0};
    double start = cpu_seconds();
    status error = tokenizer_encode(loaded, &ids, json_get(request, "text")->text, options);
    strbuf_printf(answer, "{\"seconds\":%.9f,\"count\":%zu,", cpu_seconds() - start, ids.count);
    if (error) {
        strbuf_add(answer, STR("\"error\":"));
        json_write_string(answer, str_of(error->message));
        status_free(error);
    } else {
        strbuf_add(answer, STR("\"ids\":["));
        for (size_t index = 0; index < ids.count && !flag(request, "count_only"); index++) {
            strbuf_printf(answer, "%s%d", index ? "," : "", ids.items[index]);
        }
        strbuf_add_char(answer, ']');
    }
    VEC_FREE(&ids);
    VEC_FREE(&spans);
}

/* json_write_string would mend broken text, and so hide it. */
static void write_checked(strbuf *answer, strbuf *text) {
    str view = strbuf_view(text);
    json_write_string(answer, str_valid_utf8(view) == view.len ? view : STR("(not UTF-8)"));
    strbuf_truncate(text, 0);
}

static void decode(const tokenizer *loaded, strbuf *answer, const json *request) {
    int32_vec ids = {0};
    JSON_EACH (id, json_get(request, "ids")) {
        VEC_PUSH(&ids, (int32_t)id->integer);
    }
    bool skip = flag(request, "skip_special_tokens");
    strbuf text = {0};
    double start = cpu_seconds();
    tokenizer_decode(loaded, &text, ids.items, ids.count, skip);
    strbuf_printf(answer, "{\"seconds\":%.9f,\"text\":", cpu_seconds() - start);
    write_checked(answer, &text);
    strbuf_add(answer, STR(",\"deltas\":["));
    size_t prompt_count = number(request, "prompt_count");
    detokenizer stream = detokenizer_start(loaded, skip, ids.items, prompt_count);
    for (size_t index = prompt_count; index < ids.count; index++) {
        detokenizer_push(&stream, &text, ids.items[index]);
        write_checked(answer, &text);
        strbuf_add_char(answer, ',');
    }
    detokenizer_flush(&stream, &text);
    write_checked(answer, &text);
    strbuf_add_char(answer, ']');
    strbuf_free(&text);
    VEC_FREE(&ids);
}

static status answer_line(const tokenizer *loaded, str line) {
    arena pool = {0};
    const json *request;
    status error = json_parse(&request, &pool, line, SIZE_MAX);
    if (!error) {
        strbuf answer = {0};
        (json_get(request, "text") ? encode : decode)(loaded, &answer, request);
        printf("%s}\n", answer.ptr);
        strbuf_free(&answer);
    }
    arena_free(&pool);
    return error;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: tokenize FOLDER\n", stderr);
        return 2;
    }
    tokenizer *loaded;
    double start = cpu_seconds();
    status error = tokenizer_load(&loaded, argv[1]);
    if (!error) {
        printf("{\"seconds\":%.9f,\"vocab_size\":%d}\n", cpu_seconds() - start, tokenizer_vocab_size(loaded));
    }
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; !error && (length = getline(&line, &capacity, stdin)) > 0;) {
        error = answer_line(loaded, (str){line, (size_t)length});
    }
    free(line);
    tokenizer_free(loaded);
    if (error) {
        fprintf(stderr, "%s\n", error->message);
        status_free(error);
        return 1;
    }
    return 0;
}
