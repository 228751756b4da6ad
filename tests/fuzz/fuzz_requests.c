/* The input is a route on one line, then a body. After the route may stand a digit, which chooses the model's format of
 * tool calls. A request that is accepted is also answered, by a model that repeats the end of its prompt. */
#include <ctype.h>
#include <math.h>

#include "lib/api/admin/adapters.h"
#include "lib/api/openai/tokenize.h"
#include "lib/api/reply.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/vocabularies.h"

enum { MAX_CONTEXT = 2048, ANSWERED_CHOICES = 4, ANSWERED_TOKENS = 160, SLICE_BYTES = 100 };

/* It never writes <|unused|>. A turn is left open, so that a reply repeats the last message. */
static const char TEMPLATE[] =
    "{% if tools %}<|start|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.name }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ note }}<|end|>{{ m.content }}{% endfor %}";

static const char *const SYNTAXES[] = {NULL,       "hermes",  "mistral_args", "mistral",  "llama3_json",
                                       "qwen_xml", "harmony", "gemma4",       "pythonic", "kimi_k2"};

static chat_template *template;
static chat_format formats[COUNT_OF(SYNTAXES)];
static api_model model = {
    .names = (const char *const[]){"tiny", "alias"},
    .name_count = 2,
    .max_context = MAX_CONTEXT,
    .has_adapters = true,
};
static int32_t end_token, unused_token;

static void load_model(void) {
    static int32_vec stop_tokens = {&end_token, 1, 1};
    model.tokenizer = fuzz_vocabulary(VOCABULARY_BYTE_LEVEL);
    fuzz_write_file("chat_template.jinja", str_of(TEMPLATE));
    fuzz_require(chat_template_load(&template, fuzz_folder(), NULL));
    model.vocab_size = tokenizer_vocab_size(model.tokenizer) + 1;
    model.stop_tokens = &stop_tokens;
    end_token = tokenizer_find(model.tokenizer, STR("<|end|>"));
    unused_token = tokenizer_find(model.tokenizer, STR("<|unused|>"));
    for (size_t index = 0; index < COUNT_OF(formats); index++) {
        formats[index] = (chat_format){.tokenizer = model.tokenizer,
                                       .template = template,
                                       .tool_syntax = SYNTAXES[index],
                                       .stop_tokens = &stop_tokens,
                                       .vocab_size = model.vocab_size};
        fuzz_require(chat_format_learn(&formats[index]));
    }
}

static void check_object(str text, const char *member) {
    arena pool = {0};
    FUZZ_CHECK(json_get(fuzz_json(&pool, text), member));
    arena_free(&pool);
}

static void check_ids(const int32_vec *ids) {
    VEC_EACH (id, ids) {
        FUZZ_CHECK(*id >= 0 && *id < model.vocab_size);
    }
}

static void check_filter(const generation *work) {
    const int32_vec *allowed = &work->allowed_tokens, *runs = &work->bad_words;
    check_ids(allowed);
    for (size_t i = 1; i < allowed->count; i++) {
        FUZZ_CHECK(allowed->items[i - 1] < allowed->items[i]);
    }
    FUZZ_CHECK(runs->count <= API_MAX_BAD_WORD_TOKENS);
    for (size_t i = 0; i < runs->count; i++) {
        bool ends_a_run = runs->items[i] == TOKEN_NONE && i > 0 && runs->items[i - 1] >= 0;
        FUZZ_CHECK(ends_a_run || (runs->items[i] >= 0 && i + 1 < runs->count));
    }
}

/* The ranks trust all of this. */
static void check_generation(const generation *work, bool chat) {
    FUZZ_CHECK(work->prompt_tokens > 0 && work->tokens.count == (size_t)work->prompt_tokens);
    FUZZ_CHECK(work->max_tokens >= !work->score_prompt && work->max_tokens <= MAX_CONTEXT - work->prompt_tokens);
    FUZZ_CHECK(work->top_logprobs >= -1 && work->top_logprobs <= GENERATION_MAX_TOP_LOGPROBS);
    FUZZ_CHECK(work->biases.count <= GENERATION_MAX_BIASES && work->stop_tokens.count <= GENERATION_MAX_STOP_TOKENS);
    check_ids(&work->tokens);
    check_ids(&work->stop_tokens);
    check_filter(work);
    VEC_EACH (bias, &work->biases) {
        FUZZ_CHECK(bias->token >= 0 && bias->token < model.vocab_size && isfinite(bias->value));
    }
    VEC_EACH (id, &work->tokens) {
        FUZZ_CHECK(!chat || *id != unused_token);
    }
    const sampling_params *sampling = &work->sampling;
    FUZZ_CHECK(sampling->temperature == 0 || (isfinite(1 / sampling->temperature) && sampling->top_p > 0));
    FUZZ_CHECK(sampling->top_k >= 0 && sampling->top_p <= 1 && sampling->repetition_penalty > 0);
}

static generation_event event_of(const generation *work, event_kind kind, int32_t token) {
    generation_event event = {.kind = kind, .token = token, .logprob = -1, .top_count = MAX_OF(work->top_logprobs, 0)};
    for (int32_t rank = 0; rank < event.top_count; rank++) {
        event.top[rank] = (token_value){(token + rank) % model.vocab_size, rank == 2 ? -INFINITY : -1};
    }
    return event;
}

static void generate(api_reply *reply, size_t choice, const generation *work, strbuf *out) {
    const int32_t *prompt = work->tokens.items;
    for (int32_t at = 1; work->score_prompt && at < work->prompt_tokens; at++) {
        generation_event event = event_of(work, EVENT_PROMPT_SCORE, prompt[at]);
        api_reply_add(reply, choice, &event);
    }
    int32_t first = work->prompt_tokens - 1;
    while (first > 0 && prompt[first - 1] != end_token) {
        first--;
    }
    int32_t count = MIN_OF(MIN_OF(work->max_tokens, work->prompt_tokens - first), ANSWERED_TOKENS);
    bool finished = false;
    for (int32_t made = 0; !finished; made++) {
        generation_event event = event_of(work, count ? EVENT_TOKEN : EVENT_END, prompt[first + made]);
        event.finish = made + 1 >= count ? FINISH_LENGTH : FINISH_NONE;
        VEC_EACH (stop, &work->stop_tokens) {
            event.finish = count && *stop == event.token ? FINISH_STOP : event.finish;
        }
        finished = api_reply_add(reply, choice, &event);
        FUZZ_CHECK(finished || event.finish == FINISH_NONE);
        if (!finished) {
            api_reply_write(reply, out, out->len + SLICE_BYTES);
        }
    }
}

static void check_stream(str events) {
    str done = STR("data: [DONE]\n\n"), prefix = STR("data: ");
    FUZZ_CHECK(str_ends_with(events, done));
    for (events.len -= done.len; events.len > 0;) {
        str line = fuzz_take_line(&events);
        FUZZ_CHECK(str_starts_with(line, prefix) && fuzz_take_line(&events).len == 0);
        check_object(str_slice(line, prefix.len, line.len), "choices");
    }
}

/* Each prompt token has its entry, and that of any but the first begins with the token itself. */
static void check_prompt_logprobs(str text, const api_request *request) {
    arena pool = {0};
    const json *reply = fuzz_json(&pool, text);
    const json *scores = json_get(request->options.chat ? reply : json_get(reply, "choices")->items, "prompt_logprobs");
    const int32_vec *prompt = &api_request_prompt(request, 0)->tokens;
    FUZZ_CHECK(request->options.prompt_logprobs < 0 ? !scores : scores && scores->count == prompt->count);
    for (size_t i = 1; scores && i < scores->count; i++) {
        char *id = str_format("%d", prompt->items[i]);
        FUZZ_CHECK(scores->items[i].count > 0 && str_is(scores->items[i].items[0].key, id));
        free(id);
    }
    arena_free(&pool);
}

static void answer(api_request *parsed) {
    api_reply *reply = api_reply_new(parsed);
    api_reply_name_weights(reply, api_fingerprint_of("0123456789ab"));
    const api_request *request = api_reply_request(reply);
    size_t choices = api_request_choices(request);
    FUZZ_CHECK(choices > 0 && choices <= API_MAX_CHOICES);
    strbuf out = {0};
    for (size_t choice = 0; choice < MIN_OF(choices, ANSWERED_CHOICES); choice++) {
        generation work;
        if (api_request_generation(&work, request, choice)) {
            check_generation(&work, request->options.chat);
            generate(reply, choice, &work, &out);
        }
    }
    if (choices <= ANSWERED_CHOICES) {
        FUZZ_CHECK(api_reply_complete(reply));
        while (!api_reply_write(reply, &out, out.len + SLICE_BYTES)) {
        }
        request->options.stream ? check_stream(strbuf_view(&out)) : check_object(strbuf_view(&out), "choices");
        if (!request->options.stream) {
            check_prompt_logprobs(strbuf_view(&out), request);
        }
    }
    strbuf_free(&out);
    api_reply_free(reply);
}

static status post_generation(api_fault *fault, str body, bool chat) {
    api_request request;
    TRY(api_request_parse(&request, fault, &model, chat ? &api_chat : &api_completions, body, (api_stamp){0}));
    FUZZ_CHECK(request.grammar.len == 0 || api_request_may_compile(body));
    answer(&request);
    return STATUS_OK;
}

static status post_tokens(api_fault *fault, str body, bool encode) {
    strbuf out = {0};
    status error = (encode ? api_tokenize : api_detokenize)(&out, fault, &model, body);
    if (!error) {
        check_object(strbuf_view(&out), encode ? "tokens" : "prompt");
    }
    strbuf_free(&out);
    return error;
}

static status post_adapter(api_fault *fault, str body, bool load) {
    api_adapter_order order = {0};
    TRY((load ? api_load_parse : api_unload_parse)(&order, fault, &model, body));
    str name = str_of(order.name.text);
    FUZZ_CHECK(name.len > 0 && fuzz_is_utf8(name));
    FUZZ_CHECK(!load || (*order.path && !api_model_own_name(&model, name)));
    free(order.path);
    return STATUS_OK;
}

static const struct {
    const char *path;
    status (*post)(api_fault *fault, str body, bool variant);
    bool variant;
} routes[] = {
    {"/v1/chat/completions", post_generation, true},
    {"/v1/completions", post_generation, false},
    {"/tokenize", post_tokens, true},
    {"/detokenize", post_tokens, false},
    {"/v1/load_lora_adapter", post_adapter, true},
    {"/v1/unload_lora_adapter", post_adapter, false},
};

static void check_refusal(api_fault fault, status error, str body) {
    FUZZ_CHECK(fault.http_status >= 400 && fault.http_status < 500);
    /* JSON that is not the body's is our own, unless the message only quotes the request. */
    str message = str_of(error->message), unreadable = STR("cannot be read: invalid JSON");
    FUZZ_CHECK(!str_contains(message, unreadable) || str_contains(message, STR("body")) ||
               str_contains(body, unreadable));
    strbuf out = {0};
    api_error_write(&out, fault, error->message);
    check_object(strbuf_view(&out), "error");
    strbuf_free(&out);
    fuzz_ok(error);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!model.tokenizer) {
        load_model();
    }
    str body = {(const char *)data, size}, path = fuzz_take_line(&body);
    size_t format = path.len && isdigit((unsigned char)path.ptr[path.len - 1]) ? path.ptr[--path.len] - '0' : 0;
    model.chat = &formats[format % COUNT_OF(formats)];
    for (size_t index = 0; index < COUNT_OF(routes); index++) {
        api_fault fault = {0};
        status error =
            str_is(str_trim(path), routes[index].path) ? routes[index].post(&fault, body, routes[index].variant) : NULL;
        if (error) {
            check_refusal(fault, error, body);
        }
    }
    return 0;
}
