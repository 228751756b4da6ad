/* The codec: every type of message comes back as it was sent, and no damage to a frame makes decoding misbehave. */
#include "lib/base/mem.h"
#include "proto/message.h"
#include "tests/unit/unit.h"

#define VEC_OF(array)                                                                                                  \
    { (array), COUNT_OF(array), COUNT_OF(array) }
#define SAMPLING                                                                                                       \
    { UINT64_MAX - 1, 3, 40, 0.7f, 0.9f, 0.05f, 1.1f, 0.2f, -0.3f }
#define expect_same(a, b) ck_assert_mem_eq(&(a), &(b), sizeof(a))
#define expect_same_vec(a, b)                                                                                          \
    ck_assert((a).count == (b).count && memcmp((a).items, (b).items, (a).count * sizeof *(a).items) == 0)

static int32_t tokens[] = {5, PLAN_LAST_SAMPLE, INT32_MAX}, pages[] = {9, 8}, stop_tokens[] = {2};
static uint32_t mask_words[] = {1, UINT32_MAX, 3, 4};
static token_value biases[] = {{7, -100.0f}, {8, 0.5f}};
static plan_sequence sequences[] = {{1, 0, 2, 1, 7, 1, 0, 3, 1, {1, 2, 3, 4, 5}},
                                    {0, 31, 1, 1, PLAN_NO_ADAPTER, 0, 1, 0, 0, {0}}};
static plan_outcome outcomes[] = {{2, {1, 2, 3, 4, 5, 6, 7}}};
static plan_output outputs[] = {{0, 1, 5, PLAN_SAMPLE, -1, true, false, true, true, SAMPLING},
                                {1, 0, 3, 17, 20, false, true, false, false, SAMPLING}};
static plan_state states[] = {{PLAN_NO_STATE, 0, 0, 0, {{2, 0}, {1, 1}}}, {1, 4, 1, 3, {{4, 0}}}};
static plan_history histories[] = {{1, 1, 0, 0, 2}};
static generation_event events[] = {
    {UINT64_MAX, EVENT_TOKEN, FINISH_STOP, 2, -0.25f, 2, {{2, -0.25f}, {4, -3.0f}}, 64, {0}, {0}},
    {6, EVENT_END, FINISH_NOT_FINITE, 0, 0, 0, {{0}}, 0, {0}, {0}},
};
static plan_result results[] = {{7, true, -0.5f, 2, {{7, -0.5f}, {1, -2.0f}}}, {0, false, 0, 0, {{0}}}};
static float embeddings[] = {0.5f, -2.0f};
static device_message devices[] = {{{"H100", 4}, 1ull << 36, 1ull << 37, 2, true, false},
                                   {{"", 0}, 1, 2, 1, false, true}};

/* No field is zero, except for the second of two flags. */
static const message SAMPLES[MESSAGE_TYPE_COUNT] = {
    {MESSAGE_CHALLENGE, .digest = {.nonce = {1, [31] = 2}}},
    {MESSAGE_PROOF, .digest = {{1, [31] = 2}, {3, [31] = 4}}},
    {MESSAGE_HELLO, .hello = {PROTOCOL_VERSION, 2, 3, 4, true, 22809, {5, [31] = 6}, HELLO_NODE, {"a=1", 3}, 7}},
    {.type = MESSAGE_WELCOME},
    {MESSAGE_REFUSAL, .text = {"no", 2}},
    {MESSAGE_GATHER, .text = {"a\0b", 3}},
    {MESSAGE_PLAN, .plan = {1ull << 40,
                            VEC_OF(sequences),
                            VEC_OF(tokens),
                            VEC_OF(pages),
                            VEC_OF(outputs),
                            VEC_OF(histories),
                            VEC_OF(stop_tokens),
                            VEC_OF(biases),
                            {VEC_OF(pages), VEC_OF(mask_words), VEC_OF(stop_tokens)},
                            VEC_OF(states),
                            VEC_OF(pages)}},
    {MESSAGE_RESULTS, .results = {VEC_OF(results), VEC_OF(embeddings), VEC_OF(outcomes)}},
    {.type = MESSAGE_STOP},
    {MESSAGE_SETTINGS, .settings = {{.max_context = 20, .prefix_cache = true, .adapter_mb = 21},
                                    1,
                                    2,
                                    3,
                                    4,
                                    5,
                                    6,
                                    7,
                                    1ull << 40,
                                    8,
                                    9,
                                    10,
                                    true,
                                    true,
                                    true,
                                    {"::1", 3},
                                    12,
                                    {[31] = 13},
                                    18,
                                    19}},
    {MESSAGE_SUBMIT, .request = {1ull << 50,
                                 21,
                                 22,
                                 -23,
                                 VEC_OF(tokens),
                                 2,
                                 64,
                                 4,
                                 VEC_OF(stop_tokens),
                                 VEC_OF(biases),
                                 SAMPLING,
                                 5,
                                 true,
                                 true,
                                 {{6, [31] = 7}},
                                 {{8, [31] = 9}},
                                 10}},
    {MESSAGE_CANCEL, .id = 0x0807060504030201},
    {MESSAGE_HEARTBEAT, .heartbeat = {1, 2, 3, true, {"idle", 4}, 5, true, 6}},
    {MESSAGE_READY,
     .ready =
         {{.max_sequences = 1, .max_rows = 2, .max_outputs = 3, .max_context = 4, .kv_blocks = 5, .adapter_units = 11},
          6,
          7,
          8,
          {{"cpu", 3}, 9, 10, 13, true},
          12,
          14,
          15,
          16,
          .vocab_size = 17,
          .peer_sizes = 18,
          .has_room_for_twin = true}},
    {MESSAGE_REPORT,
     .report = {{.running = 1, .preemptions = 1ull << 40, .steps = 5, .accepted_at[6] = 7}, VEC_OF(events)}},
    {MESSAGE_FAILURE, .failure = {true, {"loading", 7}, {"no disk", 7}}},
    {MESSAGE_DEVICES, .devices = VEC_OF(devices)},
    {MESSAGE_FETCH, .fetch = {{{1, [31] = 2}}, 3, 1ull << 40}},
    {MESSAGE_ADAPTER, .adapter = {1, 1ull << 40, 1ull << 32}},
    {.type = MESSAGE_PLACED},
    {MESSAGE_FETCHED, .fetched = {{{1, [31] = 2}}, true}},
    {MESSAGE_VERSIONS, .versions = {13010, 12080, 22809}},
    {MESSAGE_DOCTOR_LINE, .text = {"ok", 2}},
    {.type = MESSAGE_KEEPALIVE},
    {MESSAGE_RELAY, .relay = {RELAY_EXITED, 1, 2, 3, 4, {"how", 3}, 5, 6}},
    {MESSAGE_FAREWELL, .text = {"why", 3}},
    {MESSAGE_MASKS, .masks = {VEC_OF(pages), VEC_OF(mask_words), VEC_OF(stop_tokens)}},
    {MESSAGE_MANIFEST, .weights = {1, {"", 0}, {"no", 2}, {"a=1", 3}, {"ab  c\n", 6}}},
    {MESSAGE_OPEN_WEIGHTS, .weights = {2, {"step-1", 6}, {"", 0}, {"", 0}, {"", 0}}},
    {MESSAGE_DROP_WEIGHTS, .id = 3},
    {MESSAGE_DROP_WORLD, .id = 4},
    {.type = MESSAGE_RESET_CACHE},
};

static strbuf frame;

static void free_frame(void) {
    strbuf_free(&frame);
}

static str encode(const message *source) {
    strbuf_truncate(&frame, 0);
    message_encode(&frame, source);
    ck_assert_uint_eq(message_frame_length(frame.ptr), frame.len - FRAME_HEADER_BYTES);
    return str_slice(strbuf_view(&frame), FRAME_HEADER_BYTES, frame.len);
}

static void expect_same_text(str *got, str sent) {
    ck_assert(str_equal(*got, sent));
    *got = sent;
}

static void expect_same_masks(const plan_masks *got, const plan_masks *sent) {
    expect_same_vec(got->indexes, sent->indexes);
    expect_same_vec(got->words, sent->words);
    expect_same_vec(got->caps, sent->caps);
}

static void expect_same_plan(const step_plan *got, const step_plan *sent) {
    expect_same(got->step, sent->step);
    expect_same_vec(got->sequences, sent->sequences);
    expect_same_vec(got->tokens, sent->tokens);
    expect_same_vec(got->blocks, sent->blocks);
    expect_same_vec(got->outputs, sent->outputs);
    expect_same_vec(got->histories, sent->histories);
    expect_same_vec(got->history_tokens, sent->history_tokens);
    expect_same_vec(got->biases, sent->biases);
    expect_same_masks(&got->masks, &sent->masks);
    expect_same_vec(got->states, sent->states);
    expect_same_vec(got->catch_up_tokens, sent->catch_up_tokens);
}

/* Compares what the message points to, and points it at the sample's own, so that the two compare as bytes. */
static void expect_same_parts(message *got, const message *sent) {
    if (sent->type == MESSAGE_REFUSAL || sent->type == MESSAGE_FAREWELL || sent->type == MESSAGE_GATHER ||
        sent->type == MESSAGE_DOCTOR_LINE) {
        expect_same_text(&got->text, sent->text);
    } else if (sent->type == MESSAGE_MANIFEST || sent->type == MESSAGE_OPEN_WEIGHTS) {
        expect_same_text(&got->weights.update_name, sent->weights.update_name);
        expect_same_text(&got->weights.failure, sent->weights.failure);
        expect_same_text(&got->weights.shared_config, sent->weights.shared_config);
        expect_same_text(&got->weights.manifest, sent->weights.manifest);
    } else if (sent->type == MESSAGE_HELLO) {
        expect_same_text(&got->hello.shared_config, sent->hello.shared_config);
    } else if (sent->type == MESSAGE_RELAY) {
        expect_same_text(&got->relay.text, sent->relay.text);
    } else if (sent->type == MESSAGE_PLAN) {
        expect_same_plan(&got->plan, &sent->plan);
        got->plan = sent->plan;
    } else if (sent->type == MESSAGE_MASKS) {
        expect_same_masks(&got->masks, &sent->masks);
        got->masks = sent->masks;
    } else if (sent->type == MESSAGE_RESULTS) {
        expect_same_vec(got->results.outputs, sent->results.outputs);
        expect_same_vec(got->results.embeddings, sent->results.embeddings);
        expect_same_vec(got->results.outcomes, sent->results.outcomes);
        got->results = sent->results;
    } else if (sent->type == MESSAGE_SETTINGS) {
        expect_same_text(&got->settings.rendezvous_host, sent->settings.rendezvous_host);
    } else if (sent->type == MESSAGE_SUBMIT) {
        expect_same_vec(got->request.tokens, sent->request.tokens);
        expect_same_vec(got->request.stop_tokens, sent->request.stop_tokens);
        expect_same_vec(got->request.biases, sent->request.biases);
        got->request.tokens = sent->request.tokens;
        got->request.stop_tokens = sent->request.stop_tokens;
        got->request.biases = sent->request.biases;
    } else if (sent->type == MESSAGE_HEARTBEAT) {
        expect_same_text(&got->heartbeat.phase, sent->heartbeat.phase);
    } else if (sent->type == MESSAGE_READY) {
        expect_same_text(&got->ready.device.name, sent->ready.device.name);
    } else if (sent->type == MESSAGE_REPORT) {
        expect_same_vec(got->report.events, sent->report.events);
        got->report.events = sent->report.events;
    } else if (sent->type == MESSAGE_FAILURE) {
        expect_same_text(&got->failure.phase, sent->failure.phase);
        expect_same_text(&got->failure.cause, sent->failure.cause);
    } else if (sent->type == MESSAGE_DEVICES) {
        for (size_t i = 0; i < got->devices.count; i++) {
            expect_same_text(&got->devices.items[i].name, devices[i].name);
        }
        expect_same_vec(got->devices, sent->devices);
        got->devices = sent->devices;
    }
}

START_TEST(every_field_comes_back) {
    const message *sent = &SAMPLES[_i];
    ck_assert_int_eq(sent->type, _i);
    message decoded, compared;
    expect_ok(message_decode(&decoded, encode(sent)));
    memcpy(&compared, &decoded, sizeof decoded);
    expect_same_parts(&compared, sent);
    expect_same(compared, *sent);
    message_free(&decoded);
}
END_TEST

START_TEST(a_frame_is_a_length_a_type_and_little_endian_fields) {
    encode(&SAMPLES[MESSAGE_CANCEL]);
    ck_assert(str_equal(strbuf_view(&frame), STR("\x09\0\0\0\x0b\1\2\3\4\5\6\7\x08")));
}
END_TEST

START_TEST(empty_lists_and_texts_come_back_empty) {
    message decoded, sent = {.type = _i};
    expect_ok(message_decode(&decoded, encode(&sent)));
    strbuf again = {0};
    message_encode(&again, &decoded);
    ck_assert(str_equal(strbuf_view(&again), strbuf_view(&frame)));
    strbuf_free(&again);
    message_free(&decoded);
}
END_TEST

/* Each attempt gets a block of its exact size, so that a sanitizer sees any read past it. */
START_TEST(a_short_or_long_frame_is_refused) {
    str body = encode(&SAMPLES[_i]);
    for (size_t length = 0; length <= body.len + 1; length++) {
        if (length != body.len) {
            char *copy = mem_copy(body.ptr, length, 1);
            message decoded;
            expect_error(message_decode(&decoded, (str){copy, length}), length ? message_name(_i) : "no known type");
            free(copy);
        }
    }
}
END_TEST

START_TEST(a_corrupt_frame_is_refused_or_means_exactly_its_bytes) {
    str body = encode(&SAMPLES[_i]);
    char *copy = mem_copy(body.ptr, body.len, 1);
    strbuf again = {0};
    size_t misread = 0;
    for (size_t at = 0; at < body.len; copy[at] = body.ptr[at], at++) {
        for (int value = 0; value <= UINT8_MAX; value++) {
            copy[at] = (char)value;
            message decoded;
            status error = message_decode(&decoded, (str){copy, body.len});
            if (error) {
                status_free(error);
                continue;
            }
            strbuf_truncate(&again, 0);
            message_encode(&again, &decoded);
            bool is_foreign = decoded.type == MESSAGE_HELLO && decoded.hello.version != PROTOCOL_VERSION;
            str bytes = str_slice(strbuf_view(&again), FRAME_HEADER_BYTES, again.len);
            misread += !is_foreign && !str_equal(bytes, (str){copy, body.len});
            message_free(&decoded);
        }
    }
    ck_assert_uint_eq(misread, 0);
    strbuf_free(&again);
    free(copy);
}
END_TEST

START_TEST(an_embedding_comes_back_with_its_event) {
    generation_event sent = {7, EVENT_EMBEDDING, FINISH_STOP, .embedding = {(char *)embeddings, sizeof embeddings}};
    message decoded;
    expect_ok(message_decode(&decoded, encode(&(message){MESSAGE_REPORT, .report.events = {&sent, 1, 1}})));
    ck_assert(str_equal(decoded.report.events.items->embedding, sent.embedding));
    message_free(&decoded);
}
END_TEST

START_TEST(counts_beyond_the_frame_or_an_array_are_refused) {
    message decoded;
    expect_error(message_decode(&decoded, STR("\x10\xff\xff\xff\xff")), "malformed devices");

    generation_event full = {.top_count = GENERATION_MAX_TOP_LOGPROBS};
    encode(&(message){MESSAGE_REPORT, .report.events = {&full, 1, 1}});
    frame.ptr[frame.len - sizeof full.top - 1]++;
    strbuf_add(&frame, STR("one more"));
    expect_error(message_decode(&decoded, str_slice(strbuf_view(&frame), FRAME_HEADER_BYTES, frame.len)), "malformed");
}
END_TEST

/* The front reads as many groups as a rank says that it has. */
START_TEST(limits_with_more_groups_than_their_array_are_refused) {
    message decoded, sent = {MESSAGE_READY, .ready.limits.group_count = PLAN_MAX_GROUPS};
    expect_ok(message_decode(&decoded, encode(&sent)));
    sent.ready.limits.group_count = _i ? -1 : PLAN_MAX_GROUPS + 1;
    expect_error(message_decode(&decoded, encode(&sent)), "malformed ready");
}
END_TEST

START_TEST(an_engine_flag_that_is_neither_true_nor_false_is_refused) {
    message decoded, sent = {.type = MESSAGE_SETTINGS};
    memset(_i ? &sent.settings.engine.prefix_cache : &sent.settings.engine.has_adapters, 2, sizeof(bool));
    expect_error(message_decode(&decoded, encode(&sent)), "malformed settings");
}
END_TEST

START_TEST(the_hello_of_another_version_gives_its_version_whatever_follows) {
    message decoded;
    expect_ok(message_decode(&decoded, STR("\2\x63\0\0\0 fields of the future")));
    ck_assert_uint_eq(decoded.hello.version, 99);
    ck_assert_int_eq(decoded.hello.world_size, 0);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("message");
    TCase *tests = tcase_create("codec");
    tcase_set_timeout(tests, 60);
    tcase_add_checked_fixture(tests, NULL, free_frame);
    tcase_add_loop_test(tests, every_field_comes_back, 0, MESSAGE_TYPE_COUNT);
    tcase_add_test(tests, a_frame_is_a_length_a_type_and_little_endian_fields);
    tcase_add_loop_test(tests, empty_lists_and_texts_come_back_empty, 0, MESSAGE_TYPE_COUNT);
    tcase_add_loop_test(tests, a_short_or_long_frame_is_refused, 0, MESSAGE_TYPE_COUNT);
    tcase_add_loop_test(tests, a_corrupt_frame_is_refused_or_means_exactly_its_bytes, 0, MESSAGE_TYPE_COUNT);
    tcase_add_test(tests, an_embedding_comes_back_with_its_event);
    tcase_add_test(tests, counts_beyond_the_frame_or_an_array_are_refused);
    tcase_add_loop_test(tests, limits_with_more_groups_than_their_array_are_refused, 0, 2);
    tcase_add_loop_test(tests, an_engine_flag_that_is_neither_true_nor_false_is_refused, 0, 2);
    tcase_add_test(tests, the_hello_of_another_version_gives_its_version_whatever_follows);
    suite_add_tcase(suite, tests);
    return suite;
}
