/* Usage: answer_chat FOLDER [TOOL_SYNTAX]. Stands in for a model with that folder's tokenizer and template. Its first
 * line is what was learnt: {"calls", "reasoning", "stop_tokens", "seconds"}. Then each line of standard input is
 *   {"request": a chat's body as a string, "say": token ids, "cut_short": whether the last is no stop token, "walk"}
 * and is answered by a line {"body": the reply as a string, "seconds", "allowed"} or {"error"}. "allowed" tells whether
 * the request's grammar allows what was said, and is null if there is no grammar. With a seed in "walk", the model
 * instead says any tokens that the grammar allows, with a liking for stretches of "say"; the answer has them as "said".
 */
#include <stdio.h>
#include <time.h>

#include "lib/api/reply.h"
#include "lib/chat/syntax.h"
#include "lib/text/grammar/matcher.h"

enum { MAX_WALK_TOKENS = 3000, CACHE_BYTES = 64 << 20 };

typedef struct {
    const api_model *model;
    lexicon tokens;
    strbuf grammar; /* of the last request that had one */
    matcher *rules;
} stand_in;

static double seconds_since(clock_t start) {
    return (double)(clock() - start) / CLOCKS_PER_SEC;
}

static void require(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "answer_chat: %s\n", what);
        abort();
    }
}

static int32_t open_reply(stand_in *self, str grammar) {
    if (!str_equal(grammar, strbuf_view(&self->grammar))) {
        matcher_destroy(self->rules);
        require(!matcher_create(&self->rules, grammar, &self->tokens, CACHE_BYTES), "a grammar does not compile");
        strbuf_truncate(&self->grammar, 0);
        strbuf_add(&self->grammar, grammar);
    }
    return matcher_open(self->rules);
}

static bool advance(stand_in *self, int32_t reply, int32_t token) {
    return matcher_advance(self->rules, reply, token, &(int64_t){MATCH_ANY_EFFORT}) == MATCH_OK;
}

static match_choices choices_of(stand_in *self, int32_t reply) {
    match_choices choices;
    require(matcher_choices(self->rules, reply, &choices, &(int64_t){MATCH_ANY_EFFORT}) == MATCH_OK, "no mask");
    return choices;
}

/* The last token is the stop token. */
static bool is_allowed(stand_in *self, str grammar, const int32_vec *said) {
    int32_t reply = open_reply(self, grammar);
    bool allowed = true;
    for (size_t i = 0; allowed && i + 1 < said->count; i++) {
        allowed = advance(self, reply, said->items[i]);
    }
    allowed = allowed && choices_of(self, reply).may_end;
    matcher_close(self->rules, reply);
    return allowed;
}

static bool is_stop_token(const stand_in *self, const int32_vec *script, int32_t token) {
    bool stops = token == script->items[script->count - 1];
    VEC_EACH (stop, self->model->stop_tokens) {
        stops |= *stop == token;
    }
    return stops;
}

static int32_t any_token(const stand_in *self, const int32_vec *script, match_choices choices, unsigned *seed) {
    int32_t sampled = TOKEN_NONE, total = 0;
    for (int32_t token = 0; token < self->tokens.size; token++) {
        if (mask_has(choices.tokens, token) && !is_stop_token(self, script, token) && rand_r(seed) % ++total == 0) {
            sampled = token;
        }
    }
    return sampled;
}

/* Free text ends only at a marker, which chance alone would never spell. So the walk mostly reads on in the script, and
 * jumps to a random place in it. Returns whether the reply came to its end. */
static bool walk(stand_in *self, int32_vec *said, str grammar, const int32_vec *script, unsigned seed) {
    require(script->count > 1, "a walk needs a script");
    int32_t reply = open_reply(self, grammar);
    size_t length = script->count - 1, at = rand_r(&seed) % 2 ? 0 : length;
    bool ended = false;
    while (!ended && said->count < MAX_WALK_TOKENS) {
        match_choices choices = choices_of(self, reply);
        bool reads_on = at < length && rand_r(&seed) % 40 > 0 && mask_has(choices.tokens, script->items[at]);
        at = reads_on ? at : (size_t)rand_r(&seed) % length;
        reads_on |= rand_r(&seed) % 2 && mask_has(choices.tokens, script->items[at]);
        int32_t token = reads_on ? script->items[at] : any_token(self, script, choices, &seed);
        at = reads_on ? at + 1 : length;
        ended = choices.may_end && (token == TOKEN_NONE || rand_r(&seed) % 12 == 0);
        require(ended || advance(self, reply, token), "a walk ran into a corner");
        VEC_PUSH(said, ended ? script->items[length] : token);
    }
    matcher_close(self->rules, reply);
    return ended;
}

static void recite(api_reply *reply, strbuf *body, const int32_vec *said, finish_reason last) {
    for (size_t choice = 0; choice < api_request_choices(api_reply_request(reply)); choice++) {
        bool finished = false;
        for (size_t i = 0; !finished; i++) {
            generation_event event = {
                .kind = EVENT_TOKEN, .token = said->items[i], .finish = i + 1 == said->count ? last : FINISH_NONE};
            finished = api_reply_add(reply, choice, &event);
            api_reply_write(reply, body, SIZE_MAX);
        }
    }
}

static void write_ids(strbuf *out, const char *key, const int32_vec *ids) {
    strbuf_printf(out, "\"%s\":[", key);
    VEC_EACH (id, ids) {
        strbuf_printf(out, "%s%d", id == ids->items ? "" : ",", *id);
    }
    strbuf_add(out, STR("],"));
}

static void answer(strbuf *out, stand_in *self, const json *order) {
    api_request request;
    api_fault fault;
    status error =
        api_request_parse(&request, &fault, self->model, &api_chat, json_get(order, "request")->text, (api_stamp){0});
    if (error) {
        api_error_write(out, fault, error->message);
        status_free(error);
        return;
    }
    int32_vec script = {0}, walked = {0};
    const json *ids = json_get(order, "say"), *seed = json_get(order, "walk");
    JSON_EACH (id, ids) {
        VEC_PUSH(&script, (int32_t)id->integer);
    }
    require(script.count > 0, "an order says nothing");
    str grammar = strbuf_view(&request.grammar);
    bool ended =
        seed ? walk(self, &walked, grammar, &script, (unsigned)seed->integer) : !json_get(order, "cut_short")->boolean;
    const char *allowed = grammar.len == 0 ? "null" : is_allowed(self, grammar, &script) ? "true" : "false";
    strbuf_printf(out, "{\"allowed\":%s,", allowed);
    write_ids(out, "said", &walked);
    api_reply *reply = api_reply_new(&request);
    api_reply_name_weights(reply, api_fingerprint_of("0123456789ab"));
    strbuf body = {0};
    clock_t start = clock();
    recite(reply, &body, seed ? &walked : &script, ended ? FINISH_STOP : FINISH_LENGTH);
    strbuf_printf(out, "\"seconds\":%.6f,\"body\":", seconds_since(start));
    /* json_write_string would mend broken text, and so hide it. */
    json_write_string(out, str_valid_utf8(strbuf_view(&body)) == body.len ? strbuf_view(&body) : STR("(not UTF-8)"));
    strbuf_add_char(out, '}');
    strbuf_free(&body);
    api_reply_free(reply);
    VEC_FREE(&script);
    VEC_FREE(&walked);
}

static status serve(const api_model *model) {
    stand_in self = {.model = model};
    lexicon_init(&self.tokens, model->tokenizer, model->vocab_size);
    status error = STATUS_OK;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; !error && (length = getline(&line, &capacity, stdin)) > 0;) {
        arena pool = {0};
        strbuf out = {0};
        const json *order;
        error = json_parse(&order, &pool, (str){line, (size_t)length}, SIZE_MAX);
        if (!error) {
            answer(&out, &self, order);
            puts(out.ptr);
        }
        strbuf_free(&out);
        arena_free(&pool);
    }
    free(line);
    matcher_destroy(self.rules);
    strbuf_free(&self.grammar);
    lexicon_free(&self.tokens);
    return error;
}

static void describe(const chat_format *chat, double seconds) {
    strbuf out = {0}, calls = {0}, reasoning = {0};
    syntax_describe_calls(&calls, chat);
    syntax_describe_reasoning(&reasoning, chat);
    write_ids(&out, "stop_tokens", chat->stop_tokens);
    strbuf_add(&out, STR("\"calls\":"));
    json_write_string(&out, strbuf_view(&calls));
    strbuf_add(&out, STR(",\"reasoning\":"));
    json_write_string(&out, strbuf_view(&reasoning));
    printf("{%s,\"seconds\":%.6f}\n", out.ptr, seconds);
    strbuf_free(&out);
    strbuf_free(&calls);
    strbuf_free(&reasoning);
}

int main(int argc, char **argv) {
    tokenizer *vocabulary = NULL;
    chat_template *template = NULL;
    int32_vec stop_tokens = {0};
    status error = argc >= 2 ? tokenizer_load(&vocabulary, argv[1]) : status_fail(STATUS_INVALID, "name one folder");
    error = error ? error : chat_template_load(&template, argv[1], NULL);
    chat_format chat = {.tokenizer = vocabulary,
                        .template = template,
                        .tool_syntax = argc > 2 ? argv[2] : NULL,
                        .stop_tokens = &stop_tokens};
    clock_t start = clock();
    if (!error) {
        chat.vocab_size = tokenizer_vocab_size(vocabulary);
        error = chat_format_learn(&chat);
    }
    if (!error) {
        syntax_mend_stop_tokens(&chat, &stop_tokens);
        describe(&chat, seconds_since(start));
        error = serve(&(api_model){.names = (const char *const[]){"model"},
                                   .name_count = 1,
                                   .tokenizer = vocabulary,
                                   .chat = &chat,
                                   .stop_tokens = &stop_tokens,
                                   .vocab_size = tokenizer_vocab_size(vocabulary),
                                   .max_context = 1 << 20});
    }
    chat_format_free(&chat);
    chat_template_free(template);
    tokenizer_free(vocabulary);
    VEC_FREE(&stop_tokens);
    bool failed = error;
    if (failed) {
        fprintf(stderr, "%s\n", error->message);
    }
    status_free(error);
    return failed;
}
