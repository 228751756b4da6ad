/* Prompts of token ids need no tokenizer, so the model here has none. */
#include "lib/api/reply.h"
#include "tests/unit/unit.h"

enum { END_OF_TURN = 2 };

static const api_model model = {
    .names = (const char *const[]){"tiny"},
    .name_count = 1,
    .stop_tokens = &(int32_vec){(int32_t[]){END_OF_TURN}, 1, 1},
    .vocab_size = 1000,
    .max_context = 1 << 20,
};

static api_request request;
static api_fault fault;

static status parse(const char *fields) {
    char *body = str_format("{\"prompt\": [5, 6, 7], %s}", fields);
    api_request_free(&request);
    status error = api_request_parse(&request, &fault, &model, &api_completions, str_of(body), (api_stamp){.seed = 99});
    free(body);
    return error;
}

static generation generation_of(const char *fields, size_t choice) {
    generation out;
    expect_ok(parse(fields));
    ck_assert(api_request_generation(&out, &request, choice));
    return out;
}

static void free_request(void) {
    api_request_free(&request);
}

START_TEST(defaults_are_neutral) {
    generation work = generation_of("\"unknown\": {}, \"top_p\": null", 0);
    sampling_params sampling = work.sampling;
    ck_assert(sampling.temperature == 1 && sampling.top_p == 1 && sampling.repetition_penalty == 1);
    ck_assert(!sampling.top_k && sampling.min_p == 0 && sampling.seed == 99);
    ck_assert(work.prompt_tokens == 3 && work.max_tokens == 16 && work.top_logprobs == -1 && !work.score_prompt);
    ck_assert(work.stop_tokens.count == 1 && work.stop_tokens.items[0] == END_OF_TURN);
}
END_TEST

START_TEST(extreme_values_are_made_safe_for_the_kernels) {
    ck_assert(generation_of("\"temperature\": 1e-30", 0).sampling.temperature == 0);
    ck_assert(generation_of("\"top_p\": 0", 0).sampling.temperature == 0);
    ck_assert_int_eq(generation_of("\"top_k\": 1e30", 0).sampling.top_k, 0);
    ck_assert_int_eq(generation_of("\"top_k\": -1", 0).sampling.top_k, 0);
    token_value_vec biases = generation_of("\"logit_bias\": {\"7\": 1, \"07\": 1e300, \"8\": -101}", 0).biases;
    ck_assert(biases.count == 2 && biases.items[0].value == 100 && biases.items[1].value == -100);
}
END_TEST

START_TEST(ignore_eos_keeps_the_requests_own_stop_tokens) {
    int32_vec stops = generation_of("\"ignore_eos\": true, \"stop_token_ids\": [9]", 0).stop_tokens;
    ck_assert(stops.count == 1 && stops.items[0] == 9);
}
END_TEST

START_TEST(priority_is_any_64_bit_integer) {
    ck_assert_int_eq(generation_of("\"priority\": null", 0).priority, 0);
    ck_assert_int_eq(generation_of("\"priority\": -3.0, \"n\": 2", 1).priority, -3);
    ck_assert_int_eq(generation_of("\"priority\": -9223372036854775808", 0).priority, INT64_MIN);
    ck_assert_int_eq(generation_of("\"priority\": 9223372036854775807", 0).priority, INT64_MAX);
    expect_error(parse("\"priority\": 9223372036854775808"), "'priority' must be an integer");
    expect_error(parse("\"priority\": 0.5"), "'priority' must be an integer");
    expect_error(parse("\"priority\": \"high\""), "'priority' must be an integer");
}
END_TEST

static const struct {
    const char *field, *neutral, *refused;
} unimplemented[] = {
    {"guided_grammar", "null", "\"a\""},
    {"use_beam_search", "false", "true"},
    {"length_penalty", "1.0", "1.5"},
    {"suffix", "\"\"", "\" \""},
    {"structured_outputs", "{ }", "{\"structural_tag\": \"a\"}"},
    {"grammar", "\"\"", "\"root ::= x\""},
    {"ebnf", "null", "\"root ::= x\""},
    {"mirostat", "0", "2"},
    {"top_n_sigma", "-1.0", "0.5"},
    {"thinking_token_budget", "-1", "0"},
    {"typical_p", "1", "-1"},
    {"lora", "[]", "[{\"id\": 0}]"},
    {"stop_regex", "[]", "\"a\""},
};

static status parse_field(const char *name, const char *value) {
    char *field = str_format("\"%s\": %s", name, value);
    status error = parse(field);
    free(field);
    return error;
}

START_TEST(an_unimplemented_field_is_refused_by_name_unless_neutral) {
    const char *name = unimplemented[_i].field;
    expect_ok(parse_field(name, unimplemented[_i].neutral));
    expect_error(parse_field(name, unimplemented[_i].refused), name);
    ck_assert_int_eq(fault.http_status, 400);
    ck_assert_str_eq(fault.param, name);
    ck_assert_str_eq(fault.code, "unsupported_parameter");
}
END_TEST

START_TEST(the_size_of_a_reply_is_bounded_before_it_is_made) {
    expect_ok(parse("\"n\": 8, \"max_tokens\": 1000000"));
    expect_error(parse("\"n\": 9, \"max_tokens\": 1000000"), "add up to more than");
    expect_error(parse("\"logprobs\": 20, \"max_tokens\": 1000000"), "top logprobs");
    generation rest = generation_of("\"n_predict\": -1, \"prompt_logprobs\": 20", 0);
    ck_assert_int_eq(rest.prompt_tokens + rest.max_tokens, API_MAX_ALTERNATIVES / 20);
}
END_TEST

START_TEST(a_filter_is_a_set_and_counts_against_the_memory_limit) {
    expect_ok(parse("\"n\": 10"));
    size_t without = api_reply_least_bytes(&request);
    int32_vec ids = generation_of("\"n\": 10, \"allowed_token_ids\": [9, 3, 9, 7.0, 3]", 9).allowed_tokens;
    ck_assert(ids.count == 3 && ids.items[0] == 3 && ids.items[1] == 7 && ids.items[2] == 9);
    size_t of_a_choice = 2 * ids.count * sizeof(int32_t) + 3 * (size_t)model.vocab_size / 8;
    ck_assert_uint_ge(api_reply_least_bytes(&request), without + 10 * of_a_choice);
}
END_TEST

START_TEST(only_a_key_can_bring_a_grammar) {
    static const char *const may[] = {
        "{\"tools\":[]}",
        "{\"a\":\"\\\\\", \"response_format\"\n : {}}",
        "{\"text\":{\"format\":{}}}",
        "{\"structured_outputs\":{}}",
        "{\"guided_json\":1}",
        "{\"guided_regex\":1}",
        "{\"guided_choice\":1}",
        "{\"regex\":1}",
        "{\"json_schema\":1}",
        "{\"r\\u0065gex\":1}",
        "{\"regex\":null,\"regex\":1}",
        "{\"previous_response_id\":\"a\"}",
    };
    static const char *const cannot[] = {
        "{\"prompt\":\"a tool to format caf\\u00e9\"}",
        "{\"prompt\":\"{\\\"tools\\\": []}\"}",
        "{\"stop\":[\"regex\"],\"role\":\"tools\"}",
        "{\"tools\": null}",
        "{\"regex",
        "{\"a\\",
        "",
    };
    for (size_t i = 0; i < COUNT_OF(may); i++) {
        ck_assert_msg(api_request_may_compile(str_of(may[i])), "%s", may[i]);
    }
    for (size_t i = 0; i < COUNT_OF(cannot); i++) {
        ck_assert_msg(!api_request_may_compile(str_of(cannot[i])), "%s", cannot[i]);
    }
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("requests");
    TCase *cases = tcase_create("all");
    tcase_add_checked_fixture(cases, NULL, free_request);
    tcase_add_test(cases, defaults_are_neutral);
    tcase_add_test(cases, priority_is_any_64_bit_integer);
    tcase_add_test(cases, extreme_values_are_made_safe_for_the_kernels);
    tcase_add_test(cases, ignore_eos_keeps_the_requests_own_stop_tokens);
    tcase_add_loop_test(cases, an_unimplemented_field_is_refused_by_name_unless_neutral, 0, COUNT_OF(unimplemented));
    tcase_add_test(cases, the_size_of_a_reply_is_bounded_before_it_is_made);
    tcase_add_test(cases, a_filter_is_a_set_and_counts_against_the_memory_limit);
    tcase_add_test(cases, only_a_key_can_bring_a_grammar);
    suite_add_tcase(suite, cases);
    return suite;
}
