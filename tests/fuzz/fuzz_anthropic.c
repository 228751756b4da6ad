/* The input is what the model says on one line, with | for a line break, and then the body of a request to
 * /v1/messages. A body that is accepted is answered whole and as a stream. Both must give the same blocks, and
 * count_tokens must give the length of the prompt. */
#include "lib/api/anthropic/count_tokens.h"
#include "lib/api/reply.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/vocabularies.h"

enum { MAX_CONTEXT = 2048, SLICE_BYTES = 100 };

/* Hermes's calls, and thinking. It never writes <|unused|>. */
static const char TEMPLATE[] =
    "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{\"name\": \"{{ call.function.name }}\", "
    "\"arguments\": {{ call.function.arguments | tojson }}}\n</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}";

static chat_template *template;
static chat_format format;
static api_model model = {
    .names = (const char *const[]){"tiny"},
    .name_count = 1,
    .chat = &format,
    .max_context = MAX_CONTEXT,
    .has_adapters = true,
};
static int32_t end_token, unused_token;

static void load_model(void) {
    static int32_vec stop_tokens = {&end_token, 1, 1};
    model.tokenizer = fuzz_vocabulary(VOCABULARY_BYTE_LEVEL);
    model.vocab_size = tokenizer_vocab_size(model.tokenizer);
    model.stop_tokens = &stop_tokens;
    end_token = tokenizer_find(model.tokenizer, STR("<|end|>"));
    unused_token = tokenizer_find(model.tokenizer, STR("<|unused|>"));
    fuzz_write_file("chat_template.jinja", str_of(TEMPLATE));
    fuzz_require(chat_template_load(&template, fuzz_folder(), NULL));
    format = (chat_format){.tokenizer = model.tokenizer,
                           .template = template,
                           .stop_tokens = &stop_tokens,
                           .vocab_size = model.vocab_size};
    fuzz_require(chat_format_learn(&format));
}

static int32_vec tokens_of(str speech) {
    strbuf text = {0};
    for (size_t i = 0; i < str_valid_utf8(speech); i++) {
        strbuf_add(&text, speech.ptr[i] == '|' ? STR("\n") : str_slice(speech, i, i + 1));
    }
    int32_vec tokens = {0};
    fuzz_require(
        tokenizer_encode(model.tokenizer, &tokens, strbuf_view(&text), (encode_options){.max_tokens = SIZE_MAX}));
    VEC_PUSH(&tokens, end_token);
    strbuf_free(&text);
    return tokens;
}

/* The client reads a slice after every other token. Returns the length of the prompt. */
static size_t answer(strbuf *out, api_request *parsed, const int32_vec *speech, bool stream) {
    parsed->options.stream = stream;
    api_reply *reply = api_reply_new(parsed);
    generation work;
    FUZZ_CHECK(api_request_generation(&work, api_reply_request(reply), 0));
    FUZZ_CHECK(work.max_tokens > 0 && work.max_tokens <= MAX_CONTEXT - work.prompt_tokens);
    VEC_EACH (id, &work.tokens) {
        FUZZ_CHECK(*id >= 0 && *id < model.vocab_size && *id != unused_token);
    }
    for (size_t made = 0; !api_reply_complete(reply); made++) {
        FUZZ_CHECK(made % 2 || !api_reply_write(reply, out, out->len + SLICE_BYTES));
        FUZZ_CHECK(stream || out->len == 0);
        generation_event event = {
            .kind = EVENT_TOKEN, .token = speech->items[made], .cached_tokens = work.prompt_tokens / 2};
        if (made + 1 == speech->count) {
            event.finish = FINISH_STOP;
        } else if (made + 1 == (size_t)work.max_tokens) {
            event.finish = FINISH_LENGTH;
        }
        api_reply_add(reply, 0, &event);
    }
    while (!api_reply_write(reply, out, out->len + SLICE_BYTES)) {
    }
    api_reply_free(reply);
    return (size_t)work.prompt_tokens;
}

static void check_equal(const json *left, const json *right) {
    strbuf texts[2] = {0};
    FUZZ_CHECK(left && right);
    json_write(&texts[0], left);
    json_write(&texts[1], right);
    FUZZ_CHECK(str_equal(strbuf_view(&texts[0]), strbuf_view(&texts[1])));
    strbuf_free(&texts[0]);
    strbuf_free(&texts[1]);
}

static const json *take_event(arena *pool, str *events) {
    str name = fuzz_take_line(events), data = fuzz_take_line(events);
    FUZZ_CHECK(str_starts_with(name, STR("event: ")) && str_starts_with(data, STR("data: ")));
    FUZZ_CHECK(fuzz_take_line(events).len == 0);
    const json *event = fuzz_json(pool, str_slice(data, STR("data: ").len, data.len));
    FUZZ_CHECK(str_equal(json_get(event, "type")->text, str_slice(name, STR("event: ").len, name.len)));
    return event;
}

static bool is_event(const json *event, const char *type) {
    return json_is_text(json_get(event, "type"), type);
}

/* The next events must build `block`. */
static void check_block(arena *pool, str *events, const json *block, int64_t index) {
    const json *event = take_event(pool, events);
    FUZZ_CHECK(is_event(event, "content_block_start"));
    check_equal(json_get(json_get(event, "content_block"), "type"), json_get(block, "type"));
    strbuf text = {0};
    do {
        event = take_event(pool, events);
        FUZZ_CHECK(json_get(event, "index")->integer == index);
        const json *delta = json_get(event, "delta");
        if (json_get(delta, "signature")) {
            check_equal(json_get(delta, "signature"), json_get(block, "signature"));
        } else if (delta) {
            strbuf_add(&text, delta->items[1].text);
        }
    } while (is_event(event, "content_block_delta"));
    FUZZ_CHECK(is_event(event, "content_block_stop"));
    if (json_is_text(json_get(block, "type"), "tool_use")) {
        FUZZ_CHECK(json_is(json_get(block, "input"), JSON_OBJECT));
        check_equal(fuzz_json(pool, strbuf_view(&text)), json_get(block, "input"));
    } else {
        FUZZ_CHECK(str_equal(strbuf_view(&text), json_get(block, json_get(block, "type")->text.ptr)->text));
    }
    strbuf_free(&text);
}

static void check_stream(arena *pool, str events, const json *message) {
    FUZZ_CHECK(is_event(take_event(pool, &events), "message_start"));
    const json *content = json_get(message, "content");
    JSON_EACH (block, content) {
        check_block(pool, &events, block, block - content->items);
    }
    const json *ending = take_event(pool, &events);
    check_equal(json_get(json_get(ending, "delta"), "stop_reason"), json_get(message, "stop_reason"));
    check_equal(json_get(ending, "usage"), json_get(message, "usage"));
    FUZZ_CHECK(is_event(take_event(pool, &events), "message_stop") && events.len == 0);
}

static void check_refusal(arena *pool, api_fault fault, status error) {
    FUZZ_CHECK(fault.http_status >= 400 && fault.http_status < 500);
    strbuf out = {0};
    api_messages.write_error(&out, fault, error->message);
    FUZZ_CHECK(json_is(json_get(json_get(fuzz_json(pool, strbuf_view(&out)), "error"), "message"), JSON_STRING));
    strbuf_free(&out);
    fuzz_ok(error);
}

/* Or -1 for a body that is refused. */
static int64_t count_tokens(arena *pool, str body) {
    strbuf out = {0};
    api_fault fault = {0};
    status error = api_count_tokens(&out, &fault, &model, body);
    int64_t count = error ? -1 : json_get(fuzz_json(pool, strbuf_view(&out)), "input_tokens")->integer;
    if (error) {
        check_refusal(pool, fault, error);
    }
    strbuf_free(&out);
    return count;
}

/* `request` is what `body` gave. */
static void check_replies(arena *pool, api_request *request, str body, str speech, int64_t count) {
    int32_vec tokens = tokens_of(speech);
    strbuf whole = {0}, events = {0};
    FUZZ_CHECK((int64_t)answer(&whole, request, &tokens, false) == count);
    fuzz_require(api_request_parse(request, &(api_fault){0}, &model, &api_messages, body, (api_stamp){0}));
    answer(&events, request, &tokens, true);
    check_stream(pool, strbuf_view(&events), fuzz_json(pool, strbuf_view(&whole)));
    strbuf_free(&whole);
    strbuf_free(&events);
    VEC_FREE(&tokens);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!model.tokenizer) {
        load_model();
    }
    str body = {(const char *)data, size}, speech = fuzz_take_line(&body);
    arena pool = {0};
    int64_t count = count_tokens(&pool, body);
    api_request request;
    api_fault fault = {0};
    status error = api_request_parse(&request, &fault, &model, &api_messages, body, (api_stamp){0});
    if (error) {
        check_refusal(&pool, fault, error);
    } else {
        check_replies(&pool, &request, body, speech, count);
    }
    arena_free(&pool);
    return 0;
}
