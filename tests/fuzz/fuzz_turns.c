/* The input is a line of options, then an assistant's turn in which the bytes 1 to 6 stand for markers that came as
 * special tokens. The options are a format (H, L, M or N, for Mistral's with [ARGS]), and any of: ? may reason, ! is
 * reasoning, 1 one call only, * special markers. */
#include <string.h>

#include "lib/chat/turn_parser.h"
#include "tests/fuzz/fuzz.h"

static bool has(str options, char letter) {
    return str_contains(options, (str){&letter, 1});
}

static turn_rules rules_of(str options) {
    const char *signs = has(options, 'H')   ? "<tool_call> arguments"
                        : has(options, 'L') ? "ipython \"parameters\""
                        : has(options, 'M') ? "[TOOL_CALLS] [AVAILABLE_TOOLS]"
                        : has(options, 'N') ? "[TOOL_CALLS] [ARGS]"
                                            : "";
    turn_rules rules = {.format = call_format_of(str_of(signs)), .single_call = has(options, '1')};
    rules.reasoning = has(options, '!') ? REASONING_OPEN : has(options, '?') ? REASONING_POSSIBLE : REASONING_NONE;
    for (marker_kind kind = 0; kind < MARKER_COUNT; kind++) {
        const char *spelling = marker_spelling(rules.format, kind);
        if (spelling && has(options, '*')) {
            rules.markers[kind].text[0] = (char)(MARKER_TOKEN_BYTE + kind);
        } else if (spelling) {
            memcpy(rules.markers[kind].text, spelling, strlen(spelling) + 1);
        }
    }
    map_put(&rules.tool_names, STR("f"), "");
    return rules;
}

static bool is_object(str text) {
    arena pool = {0};
    const json *value;
    bool valid = fuzz_ok(json_parse(&value, &pool, text, SIZE_MAX)) && json_is(value, JSON_OBJECT);
    arena_free(&pool);
    return valid;
}

static bool is_same(const strbuf *a, const strbuf *b) {
    return fuzz_is_utf8(strbuf_view(a)) && str_equal(strbuf_view(a), strbuf_view(b));
}

/* What a client was sent stays, and each delta is text. */
static void check_growth(const strbuf *now, strbuf *sent) {
    FUZZ_CHECK(str_starts_with(strbuf_view(now), strbuf_view(sent)));
    str news = str_slice(strbuf_view(now), sent->len, now->len);
    FUZZ_CHECK(fuzz_is_utf8(news));
    strbuf_add(sent, news);
}

static turn_parser parse_by_character(const turn_rules *rules, str text) {
    turn_parser parser = turn_parser_start(rules);
    turn_cursor cursor = {0};
    strbuf sent = {0};
    for (size_t begin = 0, end = 1; begin < text.len; begin = end++) {
        while (end < text.len && (text.ptr[end] & 0xC0) == 0x80) {
            end++;
        }
        turn_parser_add(&parser, str_slice(text, begin, end));
        for (turn_delta delta; turn_next_delta(&delta, &cursor, &parser.parts);) {
            strbuf_truncate(&sent, delta.kind == DELTA_BEGIN ? 0 : sent.len);
            if (delta.kind == DELTA_TEXT) {
                check_growth(&delta.part->text, &sent);
            }
        }
    }
    turn_parser_end(&parser);
    strbuf_free(&sent);
    return parser;
}

static void check_turn(const turn_rules *rules, str text) {
    turn_parser whole = turn_parser_start(rules), cut = parse_by_character(rules, text);
    turn_parser_add(&whole, text);
    turn_parser_end(&whole);
    FUZZ_CHECK(whole.parts.count == cut.parts.count);
    size_t good = 0;
    strbuf content = {0};
    for (size_t i = 0; i < whole.parts.count; i++) {
        const turn_part *part = &whole.parts.items[i], *other = &cut.parts.items[i];
        FUZZ_CHECK(part->state == other->state && is_same(&part->text, &other->text));
        if (part->kind == PART_CALL) {
            FUZZ_CHECK(part->name.len > 0 && is_same(&part->name, &other->name));
            FUZZ_CHECK(part->state == (is_object(strbuf_view(&part->text)) ? PART_WHOLE : PART_WITHDRAWN));
            good += part->state == PART_WHOLE;
        } else {
            strbuf_add(&content, strbuf_view(&part->text));
        }
    }
    FUZZ_CHECK(good == whole.whole_calls && (good <= 1 || !rules->single_call));
    /* Where nothing is recognised, nothing is lost. */
    if (good == 0 && rules->reasoning == REASONING_NONE && fuzz_is_utf8(text)) {
        FUZZ_CHECK(str_equal(strbuf_view(&content), text));
    }
    strbuf_free(&content);
    turn_parser_free(&whole);
    turn_parser_free(&cut);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    str rest = {(const char *)data, size};
    turn_rules rules = rules_of(fuzz_take_line(&rest));
    rest.len = str_valid_utf8(rest);
    char *text = str_copy(rest);
    for (size_t i = 0; i < rest.len; i++) {
        if (text[i] >= 1 && text[i] <= MARKER_COUNT) {
            text[i] = (char)(MARKER_TOKEN_BYTE + text[i] - 1);
        }
    }
    check_turn(&rules, (str){text, rest.len});
    free(text);
    map_free(&rules.tool_names);
    return 0;
}
