/* The input is a line with a syntax's name and options, then an assistant's turn. After a space, the options are any
 * of: ? may reason, ! is reasoning, 1 one call only, * the markers are special tokens, + and those are shown, = a
 * grammar holds the calls, - the turn was cut short, 0 there are no tools. */
#include <string.h>

#include "lib/base/file.h"
#include "lib/chat/turn_parser.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/vocabularies.h"

static const char SCHEMA[] =
    "{\"properties\": {\"a\": {}, \"s\": {\"type\": \"string\"}, \"n\": {\"$ref\": \"#/$defs/n\"},"
    " \"o\": {\"type\": [\"string\", \"null\", \"array\"]}}, \"$defs\": {\"n\": {\"type\": \"integer\"}}}";

static chat_format with_special_tokens;
static tool_table tools;

/* Each text in angle brackets, and each word in square ones, unless the vocabulary has it. */
static void add_tags(strbuf *file, map *seen, const char *piece) {
    for (const char *tag = piece; tag && (tag = strpbrk(tag, "<[")); tag++) {
        const char *end = strchr(tag, *tag == '<' ? '>' : ']');
        str name = {tag, end ? (size_t)(end + 1 - tag) : 0};
        if (name.len > 2 && !map_get(seen, name) && tokenizer_find(with_special_tokens.tokenizer, name) == TOKEN_NONE) {
            map_put(seen, name, seen);
            strbuf_add(file, STR("{\"special\": true, \"content\": "));
            json_write_string(file, name);
            strbuf_add(file, STR("}, "));
        }
    }
}

static void load(void) {
    tokenizer *vocabulary = fuzz_vocabulary(VOCABULARY_BYTE_LEVEL);
    with_special_tokens.tokenizer = vocabulary;
    strbuf old = {0}, file = {0};
    fuzz_require(file_read_text(&old, fuzz_path("tokenizer.json"), MIB));
    size_t list = strcspn(old.ptr, "[") + 1;
    strbuf_add(&file, (str){old.ptr, list});
    map seen = {0};
    for (const call_family *const *each = call_families; *each; each++) {
        const call_family *f = *each;
        const char *pieces[] = {f->section, f->section_end, f->open,   f->close,  f->head,
                                f->middle,  f->id,          f->quote,  f->key,    f->after_value,
                                f->own[0],  f->own[1],      f->own[2], f->own[3], f->own[4]};
        for (size_t i = 0; i < COUNT_OF(pieces); i++) {
            add_tags(&file, &seen, pieces[i]);
        }
    }
    strbuf_add(&file, str_of(old.ptr + list));
    fuzz_write_file("tokenizer.json", strbuf_view(&file));
    tokenizer_free(vocabulary);
    fuzz_require(tokenizer_load(&vocabulary, fuzz_folder()));
    with_special_tokens = (chat_format){.tokenizer = vocabulary, .vocab_size = tokenizer_vocab_size(vocabulary)};
    arena pool = {0};
    tool_table_add(&tools, &(chat_tool){.name = STR("f"), .parameters = fuzz_json(&pool, str_of(SCHEMA))});
    arena_free(&pool);
    map_free(&seen);
    strbuf_free(&old);
    strbuf_free(&file);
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
    strbuf_free(&sent);
    return parser;
}

/* `shown` is the text without the bytes that stand for special tokens. */
static void check_turn(const turn_rules *rules, turn_ending ending, str text, str shown) {
    turn_parser whole = turn_parser_start(rules), cut = parse_by_character(rules, text);
    turn_parser_add(&whole, text);
    whole.ending = cut.ending = ending;
    turn_parser_end(&whole);
    turn_parser_end(&cut);
    FUZZ_CHECK(whole.parts.count == cut.parts.count);
    size_t good = 0;
    strbuf content = {0};
    for (size_t i = 0; i < whole.parts.count; i++) {
        const turn_part *part = &whole.parts.items[i], *other = &cut.parts.items[i];
        FUZZ_CHECK(part->state == other->state && part->text.len > 0 && is_same(&part->text, &other->text));
        if (part->kind == PART_CALL) {
            FUZZ_CHECK(part->name.len > 0 && is_same(&part->name, &other->name));
            FUZZ_CHECK(part->state == (is_object(strbuf_view(&part->text)) ? PART_WHOLE : PART_WITHDRAWN));
            FUZZ_CHECK(fuzz_is_utf8(str_of(turn_call_id(&whole, i, text).text)));
            good += part->state == PART_WHOLE;
        } else {
            FUZZ_CHECK(part->state == PART_WHOLE);
            strbuf_add(&content, strbuf_view(&part->text));
        }
    }
    FUZZ_CHECK(good == whole.whole_calls && (good <= 1 || !rules->single_call) && (good == 0 || rules->reads_calls));
    /* Where nothing is recognised, nothing is lost. */
    if (good == 0 && rules->start == START_IN_CONTENT && !rules->markers->family->messages) {
        FUZZ_CHECK(str_equal(strbuf_view(&content), shown));
    }
    strbuf_free(&content);
    turn_parser_free(&whole);
    turn_parser_free(&cut);
}

static bool has(str options, char letter) {
    return str_contains(options, (str){&letter, 1});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!with_special_tokens.tokenizer) {
        load();
    }
    str rest = {(const char *)data, size};
    char *line = str_copy(fuzz_take_line(&rest)), *space = line + strcspn(line, " ");
    str options = str_of(space + (*space != 0));
    *space = 0;
    const call_family *family;
    status_free(call_family_find(&family, line));
    family = family ? family : call_families[(uint8_t)line[0] % 32];
    marker_set *markers = marker_set_new(has(options, '*') ? &with_special_tokens : &(chat_format){0}, family,
                                         (thinking_tags){.open = "<think>", .close = "</think>"});
    turn_rules rules = {.markers = markers,
                        .start = has(options, '!')   ? START_IN_REASONING
                                 : has(options, '?') ? START_MAY_REASON
                                                     : START_IN_CONTENT,
                        .shows_special = has(options, '+'),
                        .reads_calls = !has(options, '0'),
                        .single_call = has(options, '1'),
                        .calls_are_held = has(options, '='),
                        .tools = tools};
    strbuf text = {0}, shown = {0};
    for (rest.len = str_valid_utf8(rest); rest.len > 0;) {
        const marker_token *token = marker_token_at(markers, rest);
        bool is_special = token && token->byte;
        str piece = str_slice(rest, 0, is_special ? token->name.len : 1);
        strbuf_add(&text, is_special ? (str){&token->byte, 1} : STR(""));
        if (!is_special || rules.shows_special) {
            strbuf_add(&text, piece);
            strbuf_add(&shown, piece);
        }
        rest = str_slice(rest, piece.len, rest.len);
    }
    check_turn(&rules, has(options, '-') ? ENDED_EARLY : ENDED_BY_MODEL, strbuf_view(&text), strbuf_view(&shown));
    strbuf_free(&text);
    strbuf_free(&shown);
    marker_set_free(markers);
    free(line);
    return 0;
}
