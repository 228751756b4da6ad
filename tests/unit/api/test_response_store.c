#include <pthread.h>

#include "lib/api/openai/responses/store.h"
#include "tests/unit/unit.h"

enum { UNIT = 10000, ROOM = 10 };

static response_id id_of(uint64_t number) {
    return (response_id){{number, 0}};
}

static content_hash key_of(uint8_t key) {
    return (content_hash){{key}};
}

static response_record *find(response_store *store, uint8_t key, uint64_t number) {
    content_hash sender = key_of(key);
    return response_store_find(store, &sender, id_of(number));
}

static bool has(response_store *store, uint8_t key, uint64_t number) {
    response_record *found = find(store, key, number);
    bool exists = found != NULL;
    response_record_release(found);
    return exists;
}

static bool erase(response_store *store, uint8_t key, uint64_t number) {
    content_hash sender = key_of(key);
    return response_store_delete(store, &sender, id_of(number));
}

/* Takes over `previous`. The response counts as one unit. */
static void add_after(response_store *store, uint8_t key, uint64_t number, response_record *previous) {
    response_record *response = response_record_new(id_of(number), key_of(key), previous);
    response->bytes = UNIT;
    response_store_keep(store, response);
    response_record_release(response);
}

/* The numbers [first, end), each alone or as one conversation. */
static void add_many(response_store *store, uint8_t key, uint64_t first, uint64_t end, bool chained) {
    for (uint64_t number = first; number < end; number++) {
        add_after(store, key, number, chained && number > first ? find(store, key, number - 1) : NULL);
    }
}

static size_t count_known(response_store *store, uint8_t key, uint64_t first, uint64_t end) {
    size_t count = 0;
    for (uint64_t number = first; number < end; number++) {
        count += has(store, key, number);
    }
    return count;
}

static response_store *small_store(void) {
    return response_store_with_limit((size_t)ROOM * UNIT);
}

START_TEST(the_response_that_was_used_longest_ago_goes) {
    response_store *store = small_store();
    add_many(store, 1, 0, ROOM, false);
    ck_assert(has(store, 1, 0) && !has(store, 2, 0) && !erase(store, 2, 0));
    add_many(store, 1, ROOM, ROOM + 2, false);
    ck_assert(has(store, 1, 0) && !has(store, 1, 1) && !has(store, 1, 2) && has(store, 1, 3));
    ck_assert_uint_eq(response_store_bytes(store), (size_t)ROOM * UNIT);
    response_store_free(store);
}
END_TEST

START_TEST(only_a_larger_key_gives_way) {
    response_store *store = small_store();
    add_many(store, 1, 0, 2, false);
    add_many(store, 2, 0, 100, false);
    ck_assert(count_known(store, 1, 0, 2) == 2 && count_known(store, 2, 0, 100) == 8);
    add_many(store, 3, 0, 100, false);
    ck_assert(count_known(store, 1, 0, 2) == 2 && count_known(store, 2, 0, 100) == 4);
    ck_assert_uint_eq(count_known(store, 3, 96, 100), 4);
    /* Once all hold one, a newcomer is no smaller than any. */
    for (uint8_t key = 4; key < 30; key++) {
        add_many(store, key, 0, 1, false);
    }
    for (uint8_t key = 1; key < 30; key++) {
        ck_assert_uint_eq(count_known(store, key, 0, 100), key <= ROOM);
    }
    response_store_free(store);
}
END_TEST

START_TEST(a_conversation_in_use_stays_and_an_abandoned_one_goes_from_its_end) {
    response_store *store = small_store();
    add_many(store, 1, 0, 3, true);
    add_many(store, 1, 100, 104, true);
    add_many(store, 1, 200, 202, false);
    add_after(store, 1, 3, find(store, 1, 2));
    add_many(store, 1, 300, 303, false);
    ck_assert(count_known(store, 1, 0, 4) == 4 && count_known(store, 1, 200, 202) == 2);
    ck_assert(has(store, 1, 100) && count_known(store, 1, 101, 104) == 0);
    response_store_free(store);
}
END_TEST

START_TEST(a_deleted_response_lasts_as_long_as_its_successors) {
    response_store *store = small_store();
    add_many(store, 1, 0, 4, true);
    ck_assert(erase(store, 1, 1) && erase(store, 1, 2) && !erase(store, 1, 2) && !has(store, 1, 1));
    ck_assert_uint_eq(response_store_bytes(store), (size_t)4 * UNIT);
    ck_assert(erase(store, 1, 3) && has(store, 1, 0));
    ck_assert_uint_eq(response_store_bytes(store), UNIT);
    response_store_free(store);
}
END_TEST

START_TEST(history_that_went_during_a_request_is_counted_again) {
    response_store *store = small_store();
    add_many(store, 1, 0, 3, true);
    response_record *held = find(store, 1, 2);
    add_many(store, 1, 100, 100 + ROOM, false);
    ck_assert_uint_eq(count_known(store, 1, 0, 3), 0);
    add_after(store, 1, 3, held);
    ck_assert(count_known(store, 1, 100, 100 + ROOM) == ROOM - 4 && count_known(store, 1, 0, 3) == 0);
    ck_assert(erase(store, 1, 3));
    ck_assert_uint_eq(response_store_bytes(store), (size_t)(ROOM - 4) * UNIT);
    response_store_free(store);
}
END_TEST

/* Recursion would overflow the stack, and a walk along the chain for each turn would run out of time. */
START_TEST(a_long_chain_holds_each_turn_and_its_settings_once) {
    enum { TURNS = 100000 };
    static const char SETTINGS[1000] = "tools";
    response_store *store = response_store_new();
    response_record *last = NULL;
    size_t first_bytes = 0;
    for (uint64_t number = 0; number < TURNS; number++) {
        last = response_record_new(id_of(number), key_of(1), last);
        response_record_set_settings(last, (str){SETTINGS, sizeof SETTINGS});
        response_store_keep(store, last);
        first_bytes = number == 0 ? last->bytes : first_bytes;
    }
    ck_assert_uint_eq(response_store_bytes(store), (first_bytes - sizeof SETTINGS) * TURNS + sizeof SETTINGS);
    ck_assert_uint_eq(last->earlier_bytes + last->bytes, response_store_bytes(store));
    response_store_free(store);
    ck_assert_str_eq(last->settings.ptr, "tools");
    response_record_release(last);
}
END_TEST

enum { THREADS = 4, STEPS = 5000 };

typedef struct {
    response_store *store;
    uint64_t index;
    size_t most_bytes;
} churn_job;

/* Two threads share each key, and continue and delete each other's responses. */
static void *churn(void *context) {
    churn_job *job = context;
    uint8_t key = job->index % 2;
    for (uint64_t step = THREADS; step < STEPS; step++) {
        uint64_t number = step * THREADS + job->index;
        add_after(job->store, key, number, find(job->store, key, number - 2 * (1 + step % 3)));
        erase(job->store, key, number - 2 * (step % 7));
        size_t bytes = response_store_bytes(job->store);
        job->most_bytes = MAX_OF(job->most_bytes, bytes);
    }
    return NULL;
}

START_TEST(threads_keep_the_books_right) {
    response_store *store = small_store();
    pthread_t threads[THREADS];
    churn_job jobs[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
        jobs[i] = (churn_job){.store = store, .index = i};
        ck_assert_int_eq(pthread_create(&threads[i], NULL, churn, &jobs[i]), 0);
    }
    for (size_t i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        ck_assert_uint_le(jobs[i].most_bytes, (size_t)ROOM * UNIT);
    }
    for (uint64_t number = 0; number < (uint64_t)STEPS * THREADS; number++) {
        erase(store, number % 2, number);
    }
    ck_assert_uint_eq(response_store_bytes(store), 0);
    response_store_free(store);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("response store");
    TCase *cases = tcase_create("all");
    tcase_set_timeout(cases, 60);
    tcase_add_test(cases, the_response_that_was_used_longest_ago_goes);
    tcase_add_test(cases, only_a_larger_key_gives_way);
    tcase_add_test(cases, a_conversation_in_use_stays_and_an_abandoned_one_goes_from_its_end);
    tcase_add_test(cases, a_deleted_response_lasts_as_long_as_its_successors);
    tcase_add_test(cases, history_that_went_during_a_request_is_counted_again);
    tcase_add_test(cases, a_long_chain_holds_each_turn_and_its_settings_once);
    tcase_add_test(cases, threads_keep_the_books_right);
    suite_add_tcase(suite, cases);
    return suite;
}
