/* Usage: follow FOLDER. Loads a tokenizer, then answers each line of JSON on standard input with one line:
 *   {"schema" or "source", "replies": [[ids]], "texts", "walks", "cache_bytes", "effort", "audit"}
 *   -> {"error"} or {"accepted": [bool], "walks": [[ids]], "mask_us": [each mask's time], "bytes"}
 * A reply is accepted if each mask allows its next token and it may end after the last. So is each of the
 * texts, which skip the masks and need a vocabulary that starts with the 256 bytes. A walk is sampled from the
 * masks, and left out if it gets too long. With "effort", each call is first tried with only that much. With "audit",
 * each mask is compared with what the matcher does with every single token. Every answer also has "compile_seconds" and
 * "peak_bytes". */
#include <stdio.h>
#include <time.h>

#include "lib/text/grammar.h"
#include "lib/text/grammar/matcher.h"

enum { MAX_WALK_TOKENS = 1500, CACHE_BYTES = 16 << 20 };

typedef struct {
    const lexicon *tokens;
    matcher *rules;
    int64_t effort;
    bool audits;
    strbuf times;
    unsigned seed;
} trial;

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void require(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "follow: %s\n", what);
        abort();
    }
}

static int64_t number(const json *request, const char *key, int64_t otherwise) {
    const json *value = json_get(request, key);
    return value ? value->integer : otherwise;
}

static bool advance(trial *self, int32_t reply, int32_t token) {
    match_result result = matcher_advance(self->rules, reply, token, &(int64_t){self->effort});
    if (result == MATCH_UNFINISHED) {
        result = matcher_advance(self->rules, reply, token, &(int64_t){MATCH_ANY_EFFORT});
    }
    require(result != MATCH_TOO_COMPLEX, "a step is too complex");
    return result == MATCH_OK;
}

static match_choices choices_of(trial *self, int32_t reply) {
    match_choices choices;
    match_result result = matcher_choices(self->rules, reply, &choices, &(int64_t){self->effort});
    if (result == MATCH_UNFINISHED) {
        result = matcher_choices(self->rules, reply, &choices, &(int64_t){MATCH_ANY_EFFORT});
    }
    require(result == MATCH_OK, "a mask is too complex");
    return choices;
}

static void audit(trial *self, int32_t reply, const int32_vec *so_far) {
    for (int32_t token = 0; token < self->tokens->size; token++) {
        int32_t twin = matcher_open(self->rules);
        VEC_EACH (earlier, so_far) {
            advance(self, twin, *earlier);
        }
        bool taken = advance(self, twin, token);
        require(taken == mask_has(choices_of(self, reply).tokens, token), "a mask disagrees with the matcher");
        matcher_close(self->rules, twin);
    }
}

static bool accepts(trial *self, const json *ids) {
    int32_t reply = matcher_open(self->rules);
    int32_vec so_far = {0};
    bool allowed = true;
    for (size_t i = 0; allowed && i < ids->count; i++) {
        int32_t token = (int32_t)ids->items[i].integer;
        if (self->audits) {
            audit(self, reply, &so_far);
        }
        double start = cpu_seconds();
        allowed = mask_has(choices_of(self, reply).tokens, token);
        require(advance(self, reply, token) == allowed, "a token disagrees with its mask");
        strbuf_printf(&self->times, "%s%.1f", self->times.len ? "," : "", (cpu_seconds() - start) * 1e6);
        VEC_PUSH(&so_far, token);
    }
    allowed = allowed && choices_of(self, reply).may_end;
    matcher_close(self->rules, reply);
    VEC_FREE(&so_far);
    return allowed;
}

static bool accepts_text(trial *self, str text) {
    int32_t reply = matcher_open(self->rules);
    bool allowed = true;
    for (size_t i = 0; allowed && i < text.len; i++) {
        allowed = advance(self, reply, (uint8_t)text.ptr[i]);
    }
    allowed = allowed && choices_of(self, reply).may_end;
    matcher_close(self->rules, reply);
    return allowed;
}

/* Each allowed token is as likely as the end, but one that closes something is far likelier. */
static int32_t sample(trial *self, match_choices choices) {
    int32_t sampled = TOKEN_NONE, total = choices.may_end;
    for (int32_t token = 0; token < self->tokens->size; token++) {
        if (mask_has(choices.tokens, token)) {
            str text = lexicon_text(self->tokens, token);
            int32_t weight = str_is(text, "\"") || str_is(text, "]") || str_is(text, "}") ? 1 + total / 4 : 1;
            total += weight;
            sampled = rand_r(&self->seed) % total < weight ? token : sampled;
        }
    }
    require(total > 0, "a walk ran into a corner");
    return sampled;
}

static void walk(trial *self, strbuf *answer) {
    int32_t reply = matcher_open(self->rules), token = TOKEN_NONE;
    size_t before = answer->len, count = 0;
    strbuf_add(answer, answer->ptr[before - 1] == '[' ? STR("[") : STR(",["));
    for (; count < MAX_WALK_TOKENS && (token = sample(self, choices_of(self, reply))) != TOKEN_NONE; count++) {
        require(advance(self, reply, token), "an allowed token is refused");
        strbuf_printf(answer, "%s%d", count ? "," : "", token);
    }
    strbuf_add_char(answer, ']');
    strbuf_truncate(answer, token == TOKEN_NONE ? answer->len : before);
    matcher_close(self->rules, reply);
}

static void play(trial *self, strbuf *answer, const json *request) {
    const json *replies = json_get(request, "replies"), *texts = json_get(request, "texts");
    strbuf_add(answer, STR("\"accepted\":["));
    for (size_t i = 0; replies && i < replies->count; i++) {
        strbuf_printf(answer, "%s%s", i ? "," : "", accepts(self, &replies->items[i]) ? "true" : "false");
    }
    for (size_t i = 0; texts && i < texts->count; i++) {
        strbuf_printf(answer, "%s%s", i ? "," : "", accepts_text(self, texts->items[i].text) ? "true" : "false");
    }
    strbuf_add(answer, STR("],\"walks\":["));
    for (int64_t i = 0; i < number(request, "walks", 0); i++) {
        walk(self, answer);
    }
    strbuf_printf(answer, "],\"mask_us\":[%s],\"bytes\":%zu", strbuf_view(&self->times).ptr,
                  matcher_bytes(self->rules));
}

static void answer_request(const lexicon *tokens, strbuf *answer, const json *request) {
    trial self = {tokens, .effort = number(request, "effort", MATCH_ANY_EFFORT), .audits = json_get(request, "audit")};
    strbuf source = {0};
    if (json_get(request, "source")) {
        strbuf_add(&source, json_get(request, "source")->text);
    } else {
        grammar_add_space(&source);
        grammar_add_schema(&source, json_get(request, "schema"), STR("the schema"));
    }
    double start = cpu_seconds();
    status error =
        matcher_create(&self.rules, strbuf_view(&source), tokens, number(request, "cache_bytes", CACHE_BYTES));
    strbuf_printf(answer, "{\"compile_seconds\":%.6f,", cpu_seconds() - start);
    if (error) {
        strbuf_add(answer, STR("\"error\":"));
        json_write_string(answer, str_of(error->message));
    } else {
        play(&self, answer, request);
    }
    status_free(error);
    matcher_destroy(self.rules);
    strbuf_free(&self.times);
    strbuf_free(&source);
}

/* getrusage would count the process that started this one. */
static long peak_bytes(void) {
    FILE *file = fopen("/proc/self/status", "r");
    require(file, "cannot read its own status");
    char line[256];
    while (fgets(line, sizeof line, file) && !str_starts_with(str_of(line), STR("VmHWM:"))) {
    }
    fclose(file);
    return strtol(line + sizeof "VmHWM:", NULL, 10) << 10;
}

int main(int count, char **arguments) {
    tokenizer *loaded;
    require(count == 2 && !tokenizer_load(&loaded, arguments[1]), "needs the folder of a tokenizer");
    lexicon tokens;
    lexicon_init(&tokens, loaded, tokenizer_vocab_size(loaded));
    tokenizer_free(loaded);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        arena pool = {0};
        const json *request;
        strbuf answer = {0};
        require(!json_parse(&request, &pool, (str){line, (size_t)length}, SIZE_MAX), "a request is not JSON");
        answer_request(&tokens, &answer, request);
        printf("%s,\"peak_bytes\":%ld}\n", answer.ptr, peak_bytes());
        fflush(stdout);
        strbuf_free(&answer);
        arena_free(&pool);
    }
    free(line);
    lexicon_free(&tokens);
    return 0;
}
