/* The choice of a replica, on made-up prompts. Hits are counted by a cache of the test's own, which never forgets. */
#include "daemon/cluster/routing.h"
#include "lib/base/map.h"
#include "proto/plan.h"
#include "tests/unit/unit.h"

enum { REPLICAS = 4, SLOTS = 64, PAGES = 1 << 15, PAGE = PLAN_PAGE_TOKENS };

static const uint8_t SECRET[crypto_shorthash_KEYBYTES] = {1};
static prefix_index indexes[REPLICAS];
static routing_candidate places[REPLICAS];
static unsigned seed;

static void set_up(void) {
    for (size_t at = 0; at < REPLICAS; at++) {
        prefix_index_reset(&indexes[at], PAGES);
        places[at] = (routing_candidate){&indexes[at], .slots = SLOTS};
    }
}

static void tear_down(void) {
    for (size_t at = 0; at < REPLICAS; at++) {
        prefix_index_reset(&indexes[at], 0);
    }
}

static void extend(generation *request, size_t tokens) {
    while (tokens--) {
        VEC_PUSH(&request->tokens, rand_r(&seed));
    }
}

static void run_on(size_t replica, const generation *request) {
    routing_keys keys = routing_keys_of(request, SECRET);
    places[replica].recent_tokens += prefix_index_add(&indexes[replica], &keys);
    VEC_FREE(&keys.pages);
}

static size_t route(const generation *request) {
    routing_keys keys = routing_keys_of(request, SECRET);
    size_t replica = routing_choose(places, REPLICAS, &keys);
    VEC_FREE(&keys.pages);
    return replica;
}

/* A prompt of four pages that replica 2 has, while replica 0 has the least to do. */
static generation cached_on_2(void) {
    generation request = {0};
    extend(&request, (size_t)4 * PAGE);
    run_on(2, &request);
    places[1].load = places[2].load = places[3].load = 1;
    return request;
}

START_TEST(a_prefix_counts_only_for_its_key_salt_and_adapter) {
    generation request = cached_on_2();
    extend(&request, 50);
    ck_assert_uint_eq(route(&request), 2);
    request.tenant = _i == 0;
    request.cache_salt.bytes[31] = _i == 1;
    request.adapter.bytes[31] = _i == 2;
    request.tokens.items[0] ^= _i == 3;
    ck_assert_uint_eq(route(&request), 0);
    generation_free(&request);
}
END_TEST

START_TEST(an_adapter_draws_requests_of_any_key) {
    generation request = {.adapter = {{7}}, .adapter_units = 1};
    run_on(3, &request);
    places[3].load = 2;
    request.tenant = 5;
    ck_assert_uint_eq(route(&request), 3);
    request.adapter.bytes[0]++;
    ck_assert_uint_ne(route(&request), 3);
}
END_TEST

START_TEST(a_prefix_is_forgotten_once_the_cache_has_turned_over) {
    prefix_index_reset(&indexes[2], 8);
    generation request = cached_on_2(), other = {0};
    extend(&other, (size_t)8 * PAGE);
    run_on(2, &other);
    places[2].recent_tokens = 0;
    ck_assert_uint_eq(route(&request), 0);
    ck_assert_uint_eq(route(&other), 2);
    generation_free(&request);
    generation_free(&other);
}
END_TEST

static const struct {
    size_t others, load, tenant_load;
    bool stays;
} LOADS[] = {
    {0, 3, 0, true},   {0, 8, 0, false},  {20, 28, 0, true},   {20, 40, 0, false},
    {60, 66, 0, true}, {90, 90, 1, true}, {90, 90, 10, false}, /* every replica has a queue, and this key's is here */
};

START_TEST(an_overloaded_replica_loses_its_prefixes) {
    generation request = cached_on_2();
    for (size_t at = 0; at < REPLICAS; at++) {
        places[at].load = LOADS[_i].others;
    }
    places[2].load = LOADS[_i].load;
    places[2].tenant_load = LOADS[_i].tenant_load;
    ck_assert_int_eq(route(&request) == 2, LOADS[_i].stays);
    generation_free(&request);
}
END_TEST

START_TEST(one_long_conversation_stays_where_it_is) {
    generation request = {0};
    for (int turn = 0; turn < 200; turn++) {
        extend(&request, 300);
        ck_assert_uint_eq(route(&request), 0);
        run_on(0, &request);
    }
    generation_free(&request);
}
END_TEST

/* How many pages of it were there. */
static size_t look_up_and_keep(map *cache, const generation *request) {
    size_t hits = 0;
    for (size_t end = PAGE; end <= request->tokens.count; end += PAGE) {
        str prefix = {(const char *)request->tokens.items, end * sizeof(int32_t)};
        hits += map_get(cache, prefix) != NULL;
        map_put(cache, prefix, cache);
    }
    return hits;
}

enum { CONVERSATIONS = 200, TURNS = 4 };
static const size_t AT_ONCE[] = {1, 8, 32, 128}, SYSTEM_TOKENS[] = {0, 100, 400};
typedef enum { ORDER_IN_ROUNDS, ORDER_ONE_BY_ONE, ORDER_RANDOM, ORDERS } order;

static size_t next_conversation(order kind, size_t sent, const int *turns, const bool *is_open) {
    size_t next = kind == ORDER_IN_ROUNDS ? sent % CONVERSATIONS : kind == ORDER_RANDOM ? (size_t)rand_r(&seed) : 0;
    for (size_t tried = 0; tried < CONVERSATIONS; tried++, next++) {
        if (turns[next % CONVERSATIONS] < TURNS && !is_open[next % CONVERSATIONS]) {
            return next % CONVERSATIONS;
        }
    }
    return CONVERSATIONS;
}

START_TEST(conversations_keep_their_hits_and_spread_evenly) {
    size_t at_once = AT_ONCE[_i % COUNT_OF(AT_ONCE)], rest = _i / COUNT_OF(AT_ONCE);
    generation system = {0}, *talks = mem_alloc(CONVERSATIONS, sizeof *talks);
    extend(&system, SYSTEM_TOKENS[rest / ORDERS]);
    for (size_t at = 0; at < CONVERSATIONS; at++) {
        talks[at] = generation_copy(&system);
    }
    map one_cache = {0}, caches[REPLICAS] = {0};
    int turns[CONVERSATIONS] = {0};
    bool is_open[CONVERSATIONS] = {0};
    size_t open[CONVERSATIONS], replica_of[CONVERSATIONS], given[REPLICAS] = {0};
    size_t sent = 0, open_count = 0, best_hits = 0, hits = 0;
    while (sent < (size_t)CONVERSATIONS * TURNS) {
        size_t next = open_count < at_once ? next_conversation(rest % ORDERS, sent, turns, is_open) : CONVERSATIONS;
        if (next == CONVERSATIONS) {
            size_t position = (size_t)rand_r(&seed) % open_count, ended = open[position], replica = replica_of[ended];
            open[position] = open[--open_count];
            is_open[ended] = false;
            places[replica].load--;
            extend(&talks[ended], 16);
            run_on(replica, &talks[ended]);
            look_up_and_keep(&one_cache, &talks[ended]);
            look_up_and_keep(&caches[replica], &talks[ended]);
            continue;
        }
        extend(&talks[next], 20 + (size_t)rand_r(&seed) % 60);
        size_t replica = replica_of[next] = route(&talks[next]);
        run_on(replica, &talks[next]);
        best_hits += look_up_and_keep(&one_cache, &talks[next]);
        hits += look_up_and_keep(&caches[replica], &talks[next]);
        places[replica].load++;
        given[replica]++;
        turns[next]++;
        is_open[next] = true;
        open[open_count++] = next;
        sent++;
    }
    ck_assert_uint_ge(hits * 100, best_hits * 90);
    for (size_t at = 0; at < REPLICAS; at++) {
        ck_assert_uint_le(given[at] * REPLICAS * 10, sent * 13);
        map_free(&caches[at]);
    }
    for (size_t at = 0; at < CONVERSATIONS; at++) {
        generation_free(&talks[at]);
    }
    free(talks);
    generation_free(&system);
    map_free(&one_cache);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("routing");
    TCase *tests = tcase_create("choice");
    tcase_set_timeout(tests, 60);
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, a_prefix_counts_only_for_its_key_salt_and_adapter, 0, 4);
    tcase_add_test(tests, an_adapter_draws_requests_of_any_key);
    tcase_add_test(tests, a_prefix_is_forgotten_once_the_cache_has_turned_over);
    tcase_add_loop_test(tests, an_overloaded_replica_loses_its_prefixes, 0, COUNT_OF(LOADS));
    tcase_add_test(tests, one_long_conversation_stays_where_it_is);
    tcase_add_loop_test(tests, conversations_keep_their_hits_and_spread_evenly, 0,
                        COUNT_OF(AT_ONCE) * COUNT_OF(SYSTEM_TOKENS) * ORDERS);
    suite_add_tcase(suite, tests);
    return suite;
}
