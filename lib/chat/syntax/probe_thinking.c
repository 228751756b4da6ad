#include <ctype.h>

#include "lib/chat/syntax/probes.h"
#include "lib/chat/traits.h"

enum { MAX_TAG_BYTES = 96 };

/* NULL for a blank text, and for one that is too long to be a tag. */
static const char *tag_of(arena *pool, str text) {
    text = str_trim(text);
    return text.len > 0 && text.len <= MAX_TAG_BYTES ? arena_format(pool, "%.*s", STR_ARG(text)) : NULL;
}

/* Empty if there is no `mark`. */
static str text_before(str text, str mark) {
    const char *found = memmem(text.ptr, text.len, mark.ptr, mark.len);
    return str_slice(text, 0, found ? (size_t)(found - text.ptr) : 0);
}

static str from_last_tag(str text) {
    size_t end = text.len;
    while (end > 0 && !is_among(text.ptr[end - 1], "<[")) {
        end--;
    }
    return end > 0 ? str_slice(text, end - 1, text.len) : STR("");
}

/* The length of their common start, which does not end within a tag or a word. */
static size_t common_start(str one, str other) {
    size_t common = 0;
    while (common < MIN_OF(one.len, other.len) && one.ptr[common] == other.ptr[common]) {
        common++;
    }
    if (common == one.len || common == other.len || is_among(one.ptr[common], "<[")) {
        return common;
    }
    while (common > 0 && !is_space(one.ptr[common - 1]) && !is_among(one.ptr[common - 1], ">]") &&
           !is_among(one.ptr[common], "<[")) {
        common--;
    }
    return common;
}

static str turn_of(arena *pool, const chat_format *format, probe wanted) {
    wanted.thinking = THINKING_ON;
    return text_after(probe_render(pool, format, wanted), STR(PROBE_QUESTION));
}

/* Compares a turn that has reasoning with one that has none:
 *
 *     HEADER open THOUGHT close answer ANSWER
 *     HEADER                    answer ANSWER answer_end      or      HEADER open close ANSWER
 *
 * Gemma's and Cohere's templates show reasoning only before a call. */
static thinking_tags by_history(arena *pool, const chat_format *format, const call_family *family) {
    str turn = turn_of(pool, format, (probe){.thought = PROBE_THOUGHT, .answer = PROBE_ANSWER});
    str between = text_before(text_after(turn, STR(PROBE_THOUGHT)), STR(PROBE_ANSWER));
    if (between.len == 0 && family && !family->bare) {
        json argument = json_as_member(STR("probe_key"), json_of_text(STR("x")));
        turn = turn_of(pool, format, (probe){.has_tool = true, .thought = PROBE_THOUGHT, .argument = &argument});
        str opener = str_trim(str_of(family->section ? family->section : family->open));
        between = text_before(text_after(turn, STR(PROBE_THOUGHT)), opener);
    }
    str plain = turn_of(pool, format, (probe){.answer = PROBE_ANSWER});
    str head = str_trim(text_before(turn, STR(PROBE_THOUGHT)));
    str plain_head = str_trim(text_before(plain, STR(PROBE_ANSWER)));
    size_t common = common_start(head, plain_head);
    str open = str_slice(head, common, head.len), answer = str_trim(str_slice(plain_head, common, plain_head.len));
    str close = str_trim(between);
    if (str_ends_with(answer, close)) {
        open = open.len > 0 ? open : from_last_tag(head);
        answer = STR("");
    } else if (str_ends_with(close, answer)) {
        close.len -= answer.len;
    }
    thinking_tags tags = {.open = tag_of(pool, open), .close = tag_of(pool, close), .answer = tag_of(pool, answer)};
    if (!tags.close || !strpbrk(tags.close, "<[")) {
        return (thinking_tags){0};
    }
    /* A template may leave the opening tag to the prompt, and then write it before any answer. */
    if (!tags.open && str_starts_with(close, STR("</"))) {
        tags.open = arena_format(pool, "<%s", tags.close + 2);
    }
    str after = text_after(plain, STR(PROBE_ANSWER));
    if (tags.answer && str_starts_with(after, STR("<"))) {
        str end = str_slice(after, 0, text_before(after, STR(">")).len + 1);
        tags.answer_end = tag_of(pool, end);
        tags.close_ends_answer = str_starts_with(close, end);
    }
    return tags;
}

static thinking_tags pair_of(arena *pool, char bracket, str name) {
    char end = bracket == '<' ? '>' : ']';
    return (thinking_tags){.open = arena_format(pool, "%c%.*s%c", bracket, STR_ARG(name), end),
                           .close = arena_format(pool, "%c/%.*s%c", bracket, STR_ARG(name), end)};
}

/* A tag such as </seed:think> or [/THINK] in a prompt, or its opening one at the end of that. */
static thinking_tags by_mention(arena *pool, str prompt) {
    prompt = str_trim(prompt);
    for (size_t at = 0; at + 1 < prompt.len; at++) {
        if (!is_among(prompt.ptr[at], "<[")) {
            continue;
        }
        bool closes = prompt.ptr[at + 1] == '/';
        size_t begin = at + 1 + closes, end = begin;
        while (end < prompt.len && (isalpha((unsigned char)prompt.ptr[end]) || is_among(prompt.ptr[end], ":_"))) {
            end++;
        }
        if (end == prompt.len || !is_among(prompt.ptr[end], ">]") || !(closes || end + 1 == prompt.len)) {
            continue;
        }
        const char *name = tag_of(pool, str_slice(prompt, begin, end));
        if (name && (strcasestr(name, "think") || strcasestr(name, "thought") || strcasestr(name, "reason"))) {
            return pair_of(pool, prompt.ptr[at], str_of(name));
        }
    }
    return (thinking_tags){0};
}

static thinking_tags by_vocabulary(arena *pool, const chat_format *format) {
    static const char *const known[] = {"<think>", "[THINK]", "<seed:think>"};
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        str open = str_of(known[i]);
        if (tokenizer_find(format->tokenizer, open) != TOKEN_NONE) {
            return pair_of(pool, open.ptr[0], str_slice(open, 1, open.len - 1));
        }
    }
    return (thinking_tags){0};
}

/* A template that takes <think> out of earlier turns is for a model that writes it. */
static thinking_tags by_removal(arena *pool, const chat_format *format) {
    probe earlier = {.answer = "<think>" PROBE_THOUGHT "</think>" PROBE_ANSWER, .asks_again = true};
    str prompt = probe_render(pool, format, earlier);
    bool removes = str_contains(prompt, STR(PROBE_ANSWER)) && !str_contains(prompt, STR(PROBE_THOUGHT));
    return removes ? pair_of(pool, '<', STR("think")) : (thinking_tags){0};
}

/* What only a prompt's instructions tell: Apriel's and Granite's. */
static void add_instructed(thinking_tags *tags, str prompt) {
    if (str_contains(prompt, STR("[BEGIN FINAL RESPONSE]")) && !tags->open) {
        *tags = (thinking_tags){.close = "[BEGIN FINAL RESPONSE]", .answer_end = "[END FINAL RESPONSE]"};
    }
    if (str_contains(prompt, STR("<response></response>")) && tags->close && !tags->answer) {
        tags->answer = "<response>";
        tags->answer_end = "</response>";
        tags->answer_needs_reasoning = true;
    }
}

thinking_tags probe_thinking(arena *pool, const chat_format *format, const call_family *family,
                             bool *always_ends_closed) {
    thinking_tags tags = {0};
    if (family && family->messages) {
        return tags;
    }
    if (chat_traits_of(format, false)->shows_reasoning || chat_traits_of(format, true)->shows_reasoning) {
        tags = by_history(pool, format, family);
    }
    if (!tags.close && family) {
        tags = (thinking_tags){.open = family->think, .close = family->think_end};
    }
    str prompt = probe_render(pool, format, (probe){.thinking = THINKING_ON});
    tags = tags.close ? tags : by_mention(pool, prompt);
    tags = tags.close ? tags : by_mention(pool, probe_render(pool, format, (probe){.thinking = THINKING_OFF}));
    add_instructed(&tags, prompt);
    tags = tags.close ? tags : by_vocabulary(pool, format);
    tags = tags.close ? tags : by_removal(pool, format);
    *always_ends_closed = tags.close && str_ends_with(str_trim(prompt), str_of(tags.close));
    return tags;
}
