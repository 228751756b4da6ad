/* The masks that a cursor gives along drafts. Its vocabulary is the letters a to f, and a stop token. */
#include "daemon/rank/grammar/cursor.h"
#include "lib/text/grammar.h"
#include "tests/unit/unit.h"

enum { A, B, C, D, E, F, STOP, VOCAB, LETTERS = (1 << STOP) - 1 };

static lexicon tokens;
static matcher *rules;
static grammar_cursor cursor;

/* With a NULL `pattern` it has only a filter, which bans "ab". */
static void open_cursor(const char *pattern) {
    strbuf packed = {0}, source = {0};
    for (int32_t token = 0; token < VOCAB; token++) {
        uint16_t length = token == STOP ? LEXICON_PACKED_SPECIAL : 1;
        strbuf_add(&packed, (str){(const char *)&length, sizeof length});
        strbuf_add(&packed, (str){&"abcdef"[token], token != STOP});
    }
    lexicon_unpack(&tokens, strbuf_view(&packed), VOCAB);
    int32_t prompt = A, stop = STOP, bad_word[] = {A, B, -1};
    generation request = {.tokens = {&prompt, 1, 1}, .prompt_tokens = 1, .stop_tokens = {&stop, 1, 1}};
    if (pattern) {
        grammar_add_regex(&source, str_of(pattern), STR("regex"));
        expect_ok(matcher_create(&rules, strbuf_view(&source), &tokens, 1 << 20));
    } else {
        request.bad_words = (int32_vec){bad_word, COUNT_OF(bad_word), COUNT_OF(bad_word)};
    }
    grammar_cursor_init(&cursor, &request, VOCAB);
    grammar_cursor_follow(&cursor, rules, &(int64_t){MATCH_ANY_EFFORT});
    strbuf_free(&packed);
    strbuf_free(&source);
}

static void close_cursor(void) {
    grammar_cursor_free(&cursor, rules);
    matcher_destroy(rules);
    rules = NULL;
    lexicon_free(&tokens);
}

/* A dot stands for the stop token. */
static int32_t token_of(char letter) {
    return letter == '.' ? STOP : letter - 'a';
}

static int32_t try_drafts(const char *letters, int64_t effort) {
    int32_t drafts[PLAN_MAX_DRAFT_TOKENS], count = 0;
    for (; letters[count]; count++) {
        drafts[count] = token_of(letters[count]);
    }
    return grammar_cursor_try_drafts(&cursor, rules, drafts, count, &effort);
}

/* With a bounded effort, as on the loop's thread. Returns the next mask. */
static uint32_t follow(const char *letters) {
    for (; *letters; letters++) {
        VEC_PUSH(&cursor.tokens, token_of(*letters));
    }
    grammar_cursor_follow(&cursor, rules, &(int64_t){1 << 20});
    ck_assert_int_eq(cursor.result, MATCH_OK);
    return *cursor.mask.words;
}

START_TEST(each_draft_gets_the_mask_after_it_and_the_cursor_stays) {
    open_cursor("[a-c]{2}d[ef]");
    static const uint32_t expected[] = {1 << A | 1 << B | 1 << C, 1 << D, 1 << E | 1 << F, 1 << STOP};
    ck_assert_int_eq(try_drafts("abde.a", 1 << 20), 4);
    for (size_t index = 0; index < COUNT_OF(expected); index++) {
        ck_assert_uint_eq(*cursor.draft_masks[index].words, expected[index]);
        ck_assert(cursor.draft_masks[index].only_stops == (index == 3));
    }
    ck_assert_uint_eq(follow("c"), expected[0]);
    ck_assert_uint_eq(follow("ad"), expected[2]);
}
END_TEST

START_TEST(masks_end_at_a_forbidden_draft_or_with_the_effort) {
    open_cursor("[a-c]{2}d[ef]");
    ck_assert_int_eq(try_drafts("abd", 1), 0);
    ck_assert_int_eq(try_drafts("da", 1 << 20), 0);
    ck_assert_int_eq(try_drafts("abce", 1 << 20), 2);
    ck_assert_int_eq(try_drafts("az", 1 << 20), 1);
}
END_TEST

START_TEST(a_bad_word_may_start_in_a_draft_and_is_forgotten_with_it) {
    open_cursor(NULL);
    uint32_t all = LETTERS | 1 << STOP, without_b = all & ~(1U << B);
    ck_assert_int_eq(try_drafts("cab", 1 << 20), 2);
    ck_assert(*cursor.draft_masks[0].words == all && *cursor.draft_masks[1].words == without_b);
    ck_assert_uint_eq(follow(""), all);
    ck_assert_uint_eq(follow("ca"), without_b);
    ck_assert_int_eq(try_drafts("cb", 1 << 20), 2);
    ck_assert_uint_eq(follow(""), without_b);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("grammar cursor");
    TCase *tests = tcase_create("drafts");
    tcase_add_checked_fixture(tests, NULL, close_cursor);
    tcase_add_test(tests, each_draft_gets_the_mask_after_it_and_the_cursor_stays);
    tcase_add_test(tests, masks_end_at_a_forbidden_draft_or_with_the_effort);
    tcase_add_test(tests, a_bad_word_may_start_in_a_draft_and_is_forgotten_with_it);
    suite_add_tcase(suite, tests);
    return suite;
}
