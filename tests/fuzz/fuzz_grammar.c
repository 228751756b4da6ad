/* The grammar compiler and the matcher. An input is a schema, of a reply and of a tool in one of the notations. One
 * that is no JSON object is tried as a pattern, as the markers of free text, and as a grammar's source. Replies are
 * sampled from the masks: none may run into a corner, JSON that ends must parse, free text must not hold its marker,
 * and a loose schema must compile. */
#include "lib/text/grammar.h"
#include "lib/text/grammar/matcher.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/vocabularies.h"

enum { WALKS = 3, WALK_TOKENS = 100, CACHE_BYTES = 1 << 18 };

typedef enum { ANY_SOURCE, ANY_TEXT, UTF8_TEXT, JSON_TEXT } expectation;

static const grammar_notation NOTATIONS[] = {
    {"<p=", ">\n", ">\n", "\n</p>\n", .ends = {"</p>"}, .python_constants = true},
    {"<p k=\"", "\" s>", "\">", "</p>", "\n", .ends = {"</p>", "</f>"}},
    {.quote = "<q>", .python_constants = true},
    {.before_value = "=", .separator = ", ", .python_constants = true},
};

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
static bool walk(matcher *rules, int32_t reply, strbuf *text, expectation kind, unsigned seed) {
    int64_t effort = MATCH_ANY_EFFORT;
    match_choices choices;
    for (int32_t step = 0; step < WALK_TOKENS && matcher_choices(rules, reply, &choices, &effort) == MATCH_OK; step++) {
        int32_t token = sample(choices.tokens, &seed), other = rand_r(&seed) % tokens.size;
        /* Only a source can ask for a token that the vocabulary lacks. */
        FUZZ_CHECK(token != TOKEN_NONE || choices.may_end || kind == ANY_SOURCE);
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

/* Returns whether it compiles. No reply may hold `marker`, unless that is empty. */
static bool try_source(str source, expectation kind, str marker) {
    matcher *rules = NULL;
    bool compiled = fuzz_ok(matcher_create(&rules, source, &tokens, CACHE_BYTES));
    for (unsigned seed = 0; compiled && seed < WALKS; seed++) {
        strbuf text = {0};
        arena pool = {0};
        int32_t reply = matcher_open(rules);
        bool ended = walk(rules, reply, &text, kind, seed + (unsigned)source.len);
        FUZZ_CHECK(!ended || kind < UTF8_TEXT || fuzz_is_utf8(strbuf_view(&text)));
        FUZZ_CHECK(marker.len == 0 || !str_contains(strbuf_view(&text), marker));
        if (ended && kind == JSON_TEXT) {
            fuzz_json(&pool, strbuf_view(&text));
        }
        matcher_close(rules, reply);
        arena_free(&pool);
        strbuf_free(&text);
    }
    matcher_destroy(rules);
    return compiled;
}

static void try_text(str input) {
    strbuf source = {0};
    try_source(input, ANY_SOURCE, STR(""));
    grammar_add_regex(&source, input, STR("the pattern"));
    try_source(strbuf_view(&source), UTF8_TEXT, STR(""));
    /* Random text would never run into a longer marker. */
    grammar_marker markers[] = {{str_excerpt(input, 2), TOKEN_NONE}, {input, (int32_t)input.len}};
    str openings[] = {input, str_slice(input, input.len / 2, input.len)};
    strbuf_truncate(&source, 0);
    grammar_add_free_text(&source, markers, COUNT_OF(markers), openings, COUNT_OF(openings));
    try_source(strbuf_view(&source), ANY_TEXT, fuzz_is_utf8(markers[0].text) ? markers[0].text : STR(""));
    strbuf_free(&source);
}

/* The input's size chooses the notation, or JSON, and whether the tool is strict. */
static void try_tool(const json *schema, size_t size) {
    size_t row = size / 2 % (COUNT_OF(NOTATIONS) + 1), nesting = 0;
    bool is_json = row == COUNT_OF(NOTATIONS), strict = size % 2;
    strbuf source = {0};
    grammar_add_arguments(&source, schema, STR("the tool"), is_json ? NULL : &NOTATIONS[row], strict);
    for (size_t i = 0; i < source.len; i++) {
        nesting += source.ptr[i] == '[' || source.ptr[i] == '{';
    }
    bool compiled = try_source(strbuf_view(&source), is_json ? JSON_TEXT : UTF8_TEXT, STR(""));
    FUZZ_CHECK(compiled || strict || nesting >= JSON_MAX_DEPTH || source.len > GRAMMAR_MAX_SOURCE_BYTES);
    strbuf_free(&source);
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
        try_text(input);
    } else {
        try_tool(schema, size);
    }
    strbuf source = {0};
    grammar_add_schema(&source, schema, STR("the schema"));
    try_source(strbuf_view(&source), JSON_TEXT, STR(""));
    strbuf_free(&source);
    arena_free(&pool);
    return 0;
}
