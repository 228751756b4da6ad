#include <math.h>
#include <stdio.h>

#include "lib/base/file.h"
#include "lib/base/json.h"
#include "tests/unit/unit.h"

enum { ENOUGH_VALUES = 1000 };

static arena pool;
static strbuf text;

static void release(void) {
    arena_free(&pool);
    strbuf_free(&text);
}

static const json *parse(str document) {
    const json *value = NULL;
    expect_ok(json_parse(&value, &pool, document, ENOUGH_VALUES));
    return value;
}

static status try_parse(str document, size_t max_values) {
    const json *value = NULL;
    return json_parse(&value, &pool, document, max_values);
}

static str nested(int depth) {
    strbuf_truncate(&text, 0);
    for (int i = 0; i < 2 * depth; i++) {
        strbuf_add_char(&text, i < depth ? '[' : ']');
    }
    return strbuf_view(&text);
}

START_TEST(depth_and_size_are_bounded) {
    expect_ok(try_parse(nested(JSON_MAX_DEPTH), ENOUGH_VALUES));
    expect_error(try_parse(nested(JSON_MAX_DEPTH + 1), ENOUGH_VALUES), "nested more than 128");
    expect_ok(try_parse(STR("[1, {\"a\": 2}]"), 4));
    expect_error(try_parse(STR("[1, {\"a\": 2}]"), 3), "more than 3 values");

    size_t before = pool.total_bytes;
    status error = try_parse(nested(1000000), SIZE_MAX);
    ck_assert(error && error->code == STATUS_LIMIT);
    ck_assert_uint_eq(pool.total_bytes, before);
    status_free(error);
}

START_TEST(arrays_of_numbers_keep_their_places_among_other_values) {
    const json *root = parse(STR("[7, [1, -2,\n3.5], {\"a\": [999999999999999999], \"b\": [4, null, [5]]}, [], 6]"));
    json_write(&text, root);
    ck_assert_str_eq(text.ptr, "[7,[1,-2,3.5],{\"a\":[999999999999999999],\"b\":[4,null,[5]]},[],6]");
    ck_assert_int_eq(parse(STR("[8]"))->items[0].integer, 8);
    ck_assert_int_eq(parse(STR("[999999999,1234567890]"))->items[1].integer, 1234567890);
    expect_error(try_parse(STR("[1, 2"), ENOUGH_VALUES), "expected ',' or ']'");
    expect_error(try_parse(STR("[1, 2, 3]"), 3), "more than 3 values");
}

START_TEST(nul_stays_inside_strings_and_keys) {
    const json *root = parse(STR("{\"a\\u0000b\": \"x\\u0000\\u0000y\", \"a\": \"\\\\u0000\"}"));
    ck_assert(str_equal(json_member(root, STR("a\0b"))->text, STR("x\0\0y")));
    ck_assert(json_is_text(json_get(root, "a"), "\\u0000"));
    expect_error(try_parse(STR("\"a\0b\""), ENOUGH_VALUES), "control character");
    expect_error(try_parse(STR("{}\0"), ENOUGH_VALUES), "more text");
}

START_TEST(lone_surrogates_become_replacement_characters) {
    ck_assert(json_is_text(parse(STR("\"\\ud83d\\uDE00\"")), "\U0001F600"));
    ck_assert(json_is_text(parse(STR("\"\\ud83d\"")), "\uFFFD"));
    ck_assert(json_is_text(parse(STR("\"\\ude00\\ud83dx\"")), "\uFFFD\uFFFDx"));
    ck_assert(json_is_text(parse(STR("\"\\ud83d\\ud83d\\ude00\"")), "\uFFFD\U0001F600"));
    ck_assert(str_equal(parse(STR("\"\\ud83d\\u0000\""))->text, STR("\uFFFD\0")));
}

START_TEST(numbers_keep_their_bits_and_kind) {
    const json *items = parse(STR("[9223372036854775807, -9223372036854775808, 9223372036854775808, 1.0, 1e2]"))->items;
    ck_assert(items[0].type == JSON_INTEGER && items[0].integer == INT64_MAX);
    ck_assert(items[1].type == JSON_INTEGER && items[1].integer == INT64_MIN);
    ck_assert(items[2].type == JSON_REAL && items[2].real == 0x1p63);
    ck_assert(items[3].type == JSON_REAL && items[3].real == 1);
    ck_assert(items[4].type == JSON_REAL && items[4].real == 100);
}

START_TEST(lookup_minds_case_and_takes_the_last_member) {
    const json *root = parse(STR("{\"a\": 1, \"a\": 2, \"A\": 3, \"none\": null}"));
    ck_assert_int_eq(json_get(root, "a")->integer, 2);
    ck_assert_ptr_null(json_get(root, "none"));
    ck_assert(json_is(json_member(root, STR("none")), JSON_NULL));
    ck_assert_ptr_null(json_get(json_get(root, "a"), "a"));
}

static const struct {
    const char *document, *cause;
} malformed[] = {
    {"", "expected a value, but the text ends"},
    {"[1,]", "expected a value at line 1, column 4"},
    {"{\n\"é\" 1}", "expected ':' at line 2, column 5"},
    {"{'a': 1}", "double quotes"},
    {"01", "more text"},
    {"[01]", "expected"},
    {"1.", "a digit"},
    {"NaN", "a value"},
    {"1e999", "too large"},
    {"\"a", "closing quote"},
    {"\"\\", "bad escape"},
    {"\"\\ud83d\\u12", "bad escape"},
    {"\"\xFF\"", "not UTF-8"},
    {"\"\xC0\x80\"", "not UTF-8"},
    {"\"\xED\xA0\x80\"", "not UTF-8"},
};

START_TEST(malformed_text_is_refused_with_its_cause) {
    expect_error(try_parse(str_of(malformed[_i].document), ENOUGH_VALUES), malformed[_i].cause);
}

START_TEST(written_text_reads_back) {
    const char *document = "{\"a\\u0000\":[1,1.0,0.1,-1e+300,true,null,{}],\"b\":\"\\\"\\\\\\n\\u001b\\u2028é\"}";
    json_write(&text, parse(str_of(document)));
    ck_assert_str_eq(text.ptr, document);
    strbuf_truncate(&text, 0);
    json_write_string(&text, STR("a\xFFz\xC3"));
    ck_assert_str_eq(text.ptr, "\"a\uFFFDz\uFFFD\"");
}

/* The path of a nameless file that holds `content`. */
static const char *file_of(str content) {
    FILE *file = tmpfile();
    ck_assert(file && fwrite(content.ptr, 1, content.len, file) == content.len && fflush(file) == 0);
    return arena_format(&pool, "/proc/self/fd/%d", fileno(file));
}

START_TEST(files_are_read_as_people_and_python_save_them) {
    const json *root = NULL;
    expect_ok(json_parse_file(&root, &pool, file_of(STR(UTF8_BYTE_ORDER_MARK "[\r\n-Infinity, NaN]\r\n"))));
    ck_assert(root->items[0].real == -INFINITY && isnan(root->items[1].real));
    expect_error(json_parse_file(&root, &pool, file_of(STR("\xFF\xFE{\0}\0"))), "save it as UTF-8");
    expect_error(json_parse_file(&root, &pool, file_of(STR(GIT_LFS_POINTER_START))), "git lfs pull");
    expect_error(file_read_text(&text, file_of(STR("12345")), 4), "limit of 4 bytes");
}

Suite *unit_suite(void) {
    Suite *suite = suite_create("json");
    TCase *tests = tcase_create("json");
    tcase_add_checked_fixture(tests, NULL, release);
    tcase_add_test(tests, depth_and_size_are_bounded);
    tcase_add_test(tests, arrays_of_numbers_keep_their_places_among_other_values);
    tcase_add_test(tests, nul_stays_inside_strings_and_keys);
    tcase_add_test(tests, lone_surrogates_become_replacement_characters);
    tcase_add_test(tests, numbers_keep_their_bits_and_kind);
    tcase_add_test(tests, lookup_minds_case_and_takes_the_last_member);
    tcase_add_loop_test(tests, malformed_text_is_refused_with_its_cause, 0, COUNT_OF(malformed));
    tcase_add_test(tests, written_text_reads_back);
    tcase_add_test(tests, files_are_read_as_people_and_python_save_them);
    suite_add_tcase(suite, tests);
    return suite;
}
