#include "lib/api/stop.h"
#include "lib/base/mem.h"
#include "tests/unit/unit.h"

enum { STOPS = 3, LONGEST_STOP = 6, TEXT_BYTES = 40, LONGEST_PIECE = 4 };

/* Two letters make strings that overlap themselves and each other. */
static str random_text(char *out, size_t bytes, unsigned *seed) {
    for (size_t i = 0; i < bytes; i++) {
        out[i] = rand_r(seed) % 2 ? 'a' : 'b';
    }
    return (str){out, bytes};
}

/* The longest stop string that `text` ends with; or with `partial`, the longest start of one. */
static size_t longest_ending(const stop_set *set, str text, bool partial) {
    size_t longest = 0;
    VEC_EACH (stop, set) {
        for (size_t bytes = partial ? 1 : stop->text.len; bytes <= stop->text.len; bytes++) {
            if (str_ends_with(text, str_slice(stop->text, 0, bytes))) {
                longest = MAX_OF(longest, bytes);
            }
        }
    }
    return longest;
}

static bool compare_with_plain_search(const stop_set *set, str text, unsigned *seed) {
    uint16_t progress[STOPS] = {0};
    for (size_t begin = 0, end = 0; begin < text.len; begin = end) {
        end = begin + (size_t)rand_r(seed) % (LONGEST_PIECE + 1);
        end = MIN_OF(end, text.len);
        bool armed = rand_r(seed) % 4;
        stop_match match = stop_scan(set, progress, str_slice(text, begin, end), armed);
        for (size_t at = begin + 1; armed && at <= end; at++) {
            size_t found = longest_ending(set, str_slice(text, 0, at), false);
            if (found) {
                ck_assert_ptr_nonnull(match.found);
                ck_assert_uint_eq(match.found->text.len, found);
                ck_assert_uint_eq(begin + match.end, at);
                return true;
            }
        }
        ck_assert_ptr_null(match.found);
        ck_assert_uint_eq(match.held, longest_ending(set, str_slice(text, 0, end), true));
    }
    return false;
}

START_TEST(agrees_with_a_plain_search_however_the_text_is_cut) {
    enum { ROUNDS = 2000 };
    unsigned seed = 1;
    int stopped = 0;
    for (int round = 0; round < ROUNDS; round++) {
        char letters[TEXT_BYTES];
        stop_set set = {0};
        for (int i = 0; i <= round % STOPS; i++) {
            stop_set_add(&set, random_text(letters, 1 + (size_t)rand_r(&seed) % LONGEST_STOP, &seed));
        }
        stopped += compare_with_plain_search(&set, random_text(letters, TEXT_BYTES, &seed), &seed);
        stop_set_free(&set);
    }
    ck_assert(stopped > ROUNDS / 2 && stopped < ROUNDS);
}
END_TEST

START_TEST(a_nul_is_a_character_like_any_other) {
    stop_set set = {0};
    uint16_t progress = 0;
    stop_set_add(&set, STR("a\0b"));
    ck_assert_uint_eq(stop_scan(&set, &progress, STR("aca\0"), true).held, 2);
    ck_assert_ptr_nonnull(stop_scan(&set, &progress, STR("b"), true).found);
    stop_set_free(&set);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("stop strings");
    TCase *cases = tcase_create("all");
    tcase_set_timeout(cases, 60);
    tcase_add_test(cases, agrees_with_a_plain_search_however_the_text_is_cut);
    tcase_add_test(cases, a_nul_is_a_character_like_any_other);
    suite_add_tcase(suite, cases);
    return suite;
}
