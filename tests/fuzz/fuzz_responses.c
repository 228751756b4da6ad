/* Each line of the input is a body for /v1/responses, and all share one small store. The id of the response to line N
 * is "resp_" and N in 32 digits. A body that is accepted is answered twice, streamed and whole, by a model that repeats
 * the last message, and the two must agree. */
#include "lib/api/openai/responses/routes.h"
#include "lib/api/openai/responses/store.h"
#include "lib/api/reply.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/vocabularies.h"

enum { MAX_CONTEXT = 2048, MAX_BODIES = 12, ANSWERED_TOKENS = 400, SLICE_BYTES = 100, STORE_BYTES = 40 << 10 };

/* It never writes <|unused|>. The model goes on from the last <|end|> but one, which stands before a message's text. */
static const char TEMPLATE[] =
    "{% if tools %}<|start|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'user' %}<|end|>{% endif %}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n"
    "{\"name\": \"{{ call.function.name }}\", \"arguments\": {{ call.function.arguments | tojson }}}\n"
    "</tool_call>{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}";

static chat_format format;
static api_model model = {.names = (const char *const[]){"tiny"},
                          .name_count = 1,
                          .chat = &format,
                          .max_context = MAX_CONTEXT,
                          .has_adapters = true};
static int32_t end_token, unused_token;

static void load_model(void) {
    static int32_vec stop_tokens = {&end_token, 1, 1};
    static chat_template *template;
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

/* Of the token after the last <|end|> but one. */
static size_t start_of_reply(const int32_vec *prompt) {
    size_t starts[2] = {0, 0};
    for (size_t at = 0; at < prompt->count; at++) {
        FUZZ_CHECK(prompt->items[at] != unused_token);
        if (prompt->items[at] == end_token) {
            starts[0] = starts[1];
            starts[1] = at + 1;
        }
    }
    return starts[0];
}

static bool write_slice(api_reply *reply, strbuf *out) {
    return api_reply_write(reply, out, out->len + SLICE_BYTES);
}

/* With `fails`, the ranks fail just before the last token. */
static void answer(strbuf *out, api_request *request, bool fails) {
    api_reply *reply = api_reply_new(request);
    generation work;
    FUZZ_CHECK(api_request_generation(&work, api_reply_request(reply), 0));
    FUZZ_CHECK(work.max_tokens > 0 && work.max_tokens <= MAX_CONTEXT - work.prompt_tokens);
    size_t first = start_of_reply(&work.tokens);
    size_t end = MIN_OF(work.tokens.count, first + (size_t)MIN_OF(work.max_tokens, ANSWERED_TOKENS));
    for (size_t at = first; at < end; at++) {
        generation_event event = {.kind = EVENT_TOKEN,
                                  .token = work.tokens.items[at],
                                  .logprob = -1,
                                  .top_count = MAX_OF(work.top_logprobs, 0)};
        event.finish = event.token == end_token ? FINISH_STOP : at + 1 == end ? FINISH_LENGTH : FINISH_NONE;
        if (fails && event.finish) {
            api_reply_fail(reply, (api_fault){503, NULL, "rank_failed"}, "A \"rank\" has failed.");
            break;
        }
        if (api_reply_add(reply, 0, &event)) {
            break;
        }
        FUZZ_CHECK(!write_slice(reply, out));
    }
    while (!write_slice(reply, out)) {
    }
    api_reply_free(reply);
}

static str text_of(const json *item) {
    const json *parts = json_get(item, "content") ? json_get(item, "content") : json_get(item, "summary");
    const json *text = parts ? json_get(&parts->items[0], "text") : json_get(item, "arguments");
    return text ? text->text : json_get(item, "input")->text;
}

static void check_item(arena *pool, const json *item, str deltas) {
    FUZZ_CHECK(str_equal(text_of(item), deltas));
    if (json_is_text(json_get(item, "type"), "function_call") && json_is_text(json_get(item, "status"), "completed")) {
        const json *arguments = NULL;
        status error = json_parse(&arguments, pool, deltas, SIZE_MAX);
        FUZZ_CHECK(error ? error->code == STATUS_LIMIT : json_is(arguments, JSON_OBJECT));
        status_free(error);
    }
}

/* Returns the response of the last event. */
static const json *check_stream(arena *pool, str events) {
    const json *event = NULL;
    strbuf deltas = {0};
    for (int64_t number = 0; events.len > 0; number++) {
        str name = fuzz_take_line(&events), data = fuzz_take_line(&events);
        FUZZ_CHECK(str_starts_with(name, STR("event: ")) && str_starts_with(data, STR("data: ")));
        FUZZ_CHECK(fuzz_take_line(&events).len == 0);
        event = fuzz_json(pool, str_slice(data, STR("data: ").len, data.len));
        FUZZ_CHECK(str_equal(json_get(event, "type")->text, str_slice(name, STR("event: ").len, name.len)));
        FUZZ_CHECK(json_get(event, "sequence_number")->integer == number);
        if (json_get(event, "delta")) {
            strbuf_add(&deltas, json_get(event, "delta")->text);
        } else if (str_ends_with(name, STR("output_item.done"))) {
            check_item(pool, json_get(event, "item"), strbuf_view(&deltas));
            strbuf_truncate(&deltas, 0);
        }
    }
    strbuf_free(&deltas);
    FUZZ_CHECK(json_get(event, "response"));
    return json_get(event, "response");
}

static void check_equal(const json *one, const json *other) {
    strbuf first = {0}, second = {0};
    json_write(&first, one);
    json_write(&second, other);
    FUZZ_CHECK(str_equal(strbuf_view(&first), strbuf_view(&second)));
    strbuf_free(&first);
    strbuf_free(&second);
}

/* NULL if the body is refused. A failed stream is not stored, and what is stored is deleted unless it is to `stay`. */
static const json *post(arena *pool, str body, api_stamp stamp, bool stream, bool fails, bool stays) {
    api_request request;
    api_fault fault = {0};
    status error = api_request_parse(&request, &fault, &model, &api_responses, body, stamp);
    if (error) {
        FUZZ_CHECK(fault.http_status >= 400 && fault.http_status < 500);
        fuzz_ok(error);
        return NULL;
    }
    request.options.stream = stream;
    bool has_logprobs = request.options.top_logprobs >= 0;
    strbuf out = {0};
    answer(&out, &request, fails);
    const json *response = stream ? check_stream(pool, strbuf_view(&out)) : fuzz_json(pool, strbuf_view(&out));
    str id = json_get(response, "id")->text;
    strbuf_truncate(&out, 0);
    if (fuzz_ok(api_response_get(&out, &fault, &model, &stamp.sender, id))) {
        FUZZ_CHECK(!json_is_text(json_get(response, "status"), "failed"));
        const json *stored = fuzz_json(pool, strbuf_view(&out));
        check_equal(has_logprobs ? response : stored, response);
        fuzz_require(stays ? STATUS_OK : api_response_delete(&out, &fault, &model, &stamp.sender, id));
    }
    strbuf_free(&out);
    return response;
}

/* -1 if the body is refused. */
static int64_t count_tokens(arena *pool, str body, api_stamp stamp) {
    strbuf out = {0};
    bool counted = fuzz_ok(api_response_count_tokens(&out, &(api_fault){0}, &model, body, stamp));
    int64_t count = counted ? json_get(fuzz_json(pool, strbuf_view(&out)), "input_tokens")->integer : -1;
    strbuf_free(&out);
    return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!model.tokenizer) {
        load_model();
    }
    model.responses = response_store_with_limit(STORE_BYTES);
    str rest = {(const char *)data, size};
    for (uint64_t line = 1; rest.len > 0 && line <= MAX_BODIES; line++) {
        str body = fuzz_take_line(&rest);
        api_stamp stamp = {.id = {0, line}};
        arena pool = {0};
        int64_t count = count_tokens(&pool, body, stamp);
        if (post(&pool, body, stamp, true, true, false)) {
            /* Making room for one answer may push out what the next refers to. */
            size_t before = response_store_bytes(model.responses);
            const json *streamed = post(&pool, body, stamp, true, false, false);
            bool is_unchanged = response_store_bytes(model.responses) == before;
            const json *whole = post(&pool, body, stamp, false, false, true);
            if (streamed && is_unchanged) {
                FUZZ_CHECK(whole && json_get(json_get(whole, "usage"), "input_tokens")->integer == count);
                check_equal(streamed, whole);
            }
        }
        FUZZ_CHECK(response_store_bytes(model.responses) <= STORE_BYTES);
        arena_free(&pool);
    }
    response_store_free(model.responses);
    return 0;
}
