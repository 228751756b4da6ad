/* The schema compiler and the matcher. An input is a schema; one that is no JSON object is tried as a pattern, and as a
 * grammar's source. Replies are sampled from the masks: none may run into a corner, and each that ends must be JSON. */
#include "lib/text/grammar.h"
#include "lib/text/grammar/matcher.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/vocabularies.h"

enum { WALKS = 3, WALK_TOKENS = 100, CACHE_BYTES = 1 << 18 };

static lexicon tokens;

static int32_t sample(const uint32_t *mask, unsigned *seed) {
    int32_t sampled = TOKEN_NONE, seen = 0;
    for (int32_t token = 0; token < tokens.size; token++) {
        if (mask_has(mask, token)) {
            int32_t weight = str_is(lexicon_text(&tokens, token), "\"") ? 1 + seen / 3 : 1;
            seen += weight;
            sampled = rand_r(seed) % seen < weight ? token : sampled;
        }
    }
    return sampled;
}

/* Returns whether the reply ended. */
static bool walk(matcher *rules, int32_t reply, strbuf *text, bool is_json, unsigned seed) {
    int64_t effort = MATCH_ANY_EFFORT;
    match_choices choices;
    for (int32_t step = 0; step < WALK_TOKENS && matcher_choices(rules, reply, &choices, &effort) == MATCH_OK; step++) {
        int32_t token = sample(choices.tokens, &seed), other = rand_r(&seed) % tokens.size;
        /* Only a source can ask for a token that the vocabulary lacks. */
        FUZZ_CHECK(token != TOKEN_NONE || choices.may_end || !is_json);
        if (token == TOKEN_NONE || (choices.may_end && rand_r(&seed) % 4 == 0)) {
            return choices.may_end;
        }
        FUZZ_CHECK(mask_has(choices.tokens, other) || matcher_advance(rules, reply, other, &effort) != MATCH_OK);
        match_result result = matcher_advance(rules, reply, token, &(int64_t){rand_r(&seed) % 500});
        result = result == MATCH_UNFINISHED ? matcher_advance(rules, reply, token, &effort) : result;
        FUZZ_CHECK(result != MATCH_REFUSED);
        if (result != MATCH_OK) {
            break;
        }
        strbuf_add(text, lexicon_text(&tokens, token));
    }
    return false;
}

static void try_source(str source, bool is_json) {
    matcher *rules = NULL;
    bool compiled = fuzz_ok(matcher_create(&rules, source, &tokens, CACHE_BYTES));
    for (unsigned seed = 0; compiled && seed < WALKS; seed++) {
        strbuf text = {0};
        arena pool = {0};
        int32_t reply = matcher_open(rules);
        if (walk(rules, reply, &text, is_json, seed + (unsigned)source.len) && is_json) {
            FUZZ_CHECK(fuzz_is_utf8(strbuf_view(&text)));
            fuzz_json(&pool, strbuf_view(&text));
        }
        matcher_close(rules, reply);
        arena_free(&pool);
        strbuf_free(&text);
    }
    matcher_destroy(rules);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (tokens.size == 0) {
        tokenizer *source = fuzz_vocabulary(VOCABULARY_BYTE_FALLBACK);
        lexicon_init(&tokens, source, tokenizer_vocab_size(source));
        tokenizer_free(source);
    }
    str input = {size > 0 ? (const char *)data : "", size};
    json members[] = {{JSON_STRING, STR("pattern"), .text = input}, {JSON_STRING, STR("type"), .text = STR("string")}};
    json around = {.type = JSON_OBJECT, .items = members, .count = COUNT_OF(members)};
    arena pool = {0};
    const json *schema;
    if (!fuzz_ok(json_parse(&schema, &pool, input, size + 1)) || schema->type != JSON_OBJECT) {
        schema = &around;
        try_source(input, false);
    }
    strbuf source = {0};
    grammar_add_schema(&source, schema, STR("the schema"));
    try_source(strbuf_view(&source), true);
    strbuf_free(&source);
    arena_free(&pool);
    return 0;
}
