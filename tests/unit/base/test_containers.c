#include <stdalign.h>

#include "lib/base/map.h"
#include "lib/base/mem.h"
#include "lib/base/vec.h"
#include "tests/unit/unit.h"

enum { KEYS = 500, OPERATIONS = 100000 };

START_TEST(map_agrees_with_an_array_under_churn) {
    static char values[OPERATIONS];
    char *expected[KEYS] = {0};
    map table = {0};
    unsigned seed = 1;
    int wrong = 0;
    for (int step = 0; step < OPERATIONS; step++) {
        int key = rand_r(&seed) % KEYS;
        wrong += map_get(&table, MAP_KEY(key)) != expected[key];
        if (rand_r(&seed) % 3) {
            expected[key] = &values[step];
            map_put(&table, MAP_KEY(key), expected[key]);
        } else {
            wrong += map_remove(&table, MAP_KEY(key)) != expected[key];
            expected[key] = NULL;
        }
    }
    size_t present = 0, visited = 0;
    for (int key = 0; key < KEYS; key++) {
        present += expected[key] != NULL;
    }
    for (size_t cursor = 0; map_next(&table, &cursor);) {
        visited++;
    }
    ck_assert_int_eq(wrong, 0);
    ck_assert_uint_eq(table.count, present);
    ck_assert_uint_eq(visited, present);
    ck_assert_uint_le(table.capacity, (size_t)4 * KEYS);
    map_free(&table);
}

START_TEST(map_copies_its_keys_whole) {
    map table = {0};
    char key[] = "a\0b", values[2];
    ck_assert_ptr_null(map_remove(&table, STR("")));
    map_put(&table, (str){key, 3}, &values[0]);
    map_put(&table, (str){0}, &values[1]);
    key[2] = 'c';
    ck_assert_ptr_eq(map_get(&table, STR("a\0b")), &values[0]);
    ck_assert_ptr_eq(map_get(&table, STR("")), &values[1]);
    ck_assert_ptr_null(map_get(&table, STR("a\0c")));
    ck_assert_ptr_null(map_get(&table, STR("a")));
    map_free(&table);
}

START_TEST(arena_blocks_are_aligned_zeroed_and_apart) {
    arena pool = {0};
    const size_t sizes[] = {1, 0, 2047, 3 * MIB, 17, 5000, 1, MIB / 4, 33};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        char *block = arena_alloc(&pool, sizes[i], 1);
        ck_assert_uint_eq((uintptr_t)block % alignof(max_align_t), 0);
        ck_assert_ptr_null(memchr(block, 1, sizes[i]));
        memset(block, 1, sizes[i]);
    }
    ck_assert_str_eq(arena_format(&pool, "%s/%d", "a", 7), "a/7");
    arena_free(&pool);
}

START_TEST(vec_and_strbuf_keep_their_contents_as_they_grow) {
    int32_vec numbers = {0};
    strbuf text = {0};
    for (int32_t i = 0; i < 1000; i++) {
        VEC_PUSH(&numbers, i);
        strbuf_printf(&text, "%020d", i);
    }
    VEC_APPEND(&numbers, ((int32_t[]){-1, -2}), 2);
    ck_assert(numbers.count == 1002 && numbers.items[999] == 999 && numbers.items[1001] == -2);
    strbuf_consume(&text, text.len - 23);
    ck_assert_str_eq(text.ptr, "99800000000000000000999");
    strbuf_free(&text);
    VEC_FREE(&numbers);
}

START_TEST(text_is_cut_between_characters) {
    ck_assert(str_is(str_excerpt(STR("a€b"), 3), "a"));
    ck_assert(str_is(str_excerpt(STR("a€b"), 4), "a€"));
    ck_assert_uint_eq(str_valid_utf8(STR("a\0€\xE2\x82")), 5);
    ck_assert(str_is(str_trim(STR(" \ta b\r\n")), "a b"));
}

Suite *unit_suite(void) {
    Suite *suite = suite_create("containers");
    TCase *tests = tcase_create("containers");
    tcase_add_test(tests, map_agrees_with_an_array_under_churn);
    tcase_add_test(tests, map_copies_its_keys_whole);
    tcase_add_test(tests, arena_blocks_are_aligned_zeroed_and_apart);
    tcase_add_test(tests, vec_and_strbuf_keep_their_contents_as_they_grow);
    tcase_add_test(tests, text_is_cut_between_characters);
    suite_add_tcase(suite, tests);
    return suite;
}
