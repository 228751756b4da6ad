#include "lib/chat/rendering.h"
#include "lib/chat/syntax/probes.h"
#include "lib/chat/syntax/writing.h"
#include "lib/chat/traits.h"
#include "lib/chat/turn_parser.h"

#define TOOL "probe_tool"
#define KEY "probe_key"
#define CALL_ID "probe0000"

static const json TEXT = {.type = JSON_STRING, .key = {KEY, sizeof KEY - 1}, .text = {"probe value", 11}};
static const json NUMBER = {.type = JSON_INTEGER, .key = {KEY, sizeof KEY - 1}, .integer = 42};

static chat_tool tool_for(arena *pool, const json *argument) {
    const char *text =
        arena_format(pool,
                     "{\"type\": \"function\", \"function\": {\"name\": \"" TOOL "\", \"description\": "
                     "\"A tool.\", \"parameters\": {\"type\": \"object\", \"properties\": {\"" KEY "\": "
                     "{\"type\": \"%s\", \"description\": \"A value.\"}}, \"required\": [\"" KEY "\"]}}}",
                     argument == &NUMBER ? "integer" : "string");
    const json *definition;
    status_free(json_parse(&definition, pool, str_of(text), CHAT_MAX_JSON_VALUES));
    return (chat_tool){.name = STR(TOOL),
                       .parameters = json_get(json_get(definition, "function"), "parameters"),
                       .callable = true,
                       .definition = *definition};
}

static chat_part call_with(arena *pool, const json *argument) {
    json *arguments = arena_alloc(pool, 1, sizeof *arguments);
    *arguments = json_of_items(pool, JSON_OBJECT, argument, 1);
    return (chat_part){.kind = PART_CALL, .call_id = STR(CALL_ID), .name = STR(TOOL), .arguments = arguments};
}

str probe_render(arena *pool, const chat_format *format, probe wanted) {
    conversation talk = {.thinking = wanted.thinking};
    chat_message_add_text(conversation_add(&talk, ROLE_USER), PART_TEXT, STR(PROBE_QUESTION));
    if (wanted.has_tool) {
        VEC_PUSH(&talk.tools, tool_for(pool, wanted.argument));
    }
    if (wanted.answer || wanted.argument) {
        chat_message *turn = conversation_add(&talk, ROLE_ASSISTANT);
        if (wanted.thought) {
            chat_message_add_text(turn, PART_REASONING, str_of(wanted.thought));
        }
        if (wanted.answer) {
            chat_message_add_text(turn, PART_TEXT, str_of(wanted.answer));
        } else {
            VEC_PUSH(&turn->parts, call_with(pool, wanted.argument));
            conversation_add_result(&talk, STR(CALL_ID), STR("Done."));
        }
        talk.ending = wanted.asks_again ? ENDING_NEW_TURN : ENDING_CLOSED;
    }
    if (wanted.asks_again) {
        chat_message_add_text(conversation_add(&talk, ROLE_USER), PART_TEXT, STR("And?"));
        chat_message_add_text(conversation_add(&talk, ROLE_ASSISTANT), PART_TEXT, STR("No more."));
        chat_message_add_text(conversation_add(&talk, ROLE_USER), PART_TEXT, STR("Sure?"));
    }
    chat_prompt prompt = {0};
    status_free(chat_render(&prompt, format, &talk));
    str text = str_of(arena_format(pool, "%.*s", STR_ARG(strbuf_view(&prompt.text))));
    chat_prompt_free(&prompt);
    conversation_free(&talk);
    return text;
}

str text_after(str text, str mark) {
    for (size_t end = text.len; end >= mark.len && end > 0; end--) {
        if (str_ends_with(str_slice(text, 0, end), mark)) {
            return str_slice(text, end, text.len);
        }
    }
    return STR("");
}

static bool holds_but_for_space(str text, str part) {
    strbuf tight_text = without_space(text), tight_part = without_space(part);
    bool holds = str_contains(strbuf_view(&tight_text), strbuf_view(&tight_part));
    strbuf_free(&tight_text);
    strbuf_free(&tight_part);
    return holds;
}

static str opener_of(const call_family *family) {
    const char *first = family->messages ? family->head : family->section ? family->section : family->open;
    return family->bare ? STR("") : str_trim(str_of(first));
}

/* The turn's end and the call's result follow the call, and are content to the parser. */
static bool reads_back(arena *pool, const call_family *family, str turn, const json *argument) {
    marker_set *markers = marker_set_new(&(chat_format){0}, family, (thinking_tags){0});
    turn_rules rules = {.markers = markers, .reads_calls = true, .start = START_MAY_REASON};
    chat_tool tool = tool_for(pool, argument);
    tool_table_add(&rules.tools, &tool);
    turn_parser parser = turn_parser_start(&rules);
    turn_parser_add(&parser, turn);
    turn_parser_end(&parser);
    strbuf meant = {0}, read = {0};
    json_write(&meant, call_with(pool, argument).arguments);
    VEC_EACH (part, &parser.parts) {
        const json *arguments;
        if (part->kind == PART_CALL && part->state == PART_WHOLE && str_is(strbuf_view(&part->name), TOOL)) {
            status_free(json_parse(&arguments, pool, strbuf_view(&part->text), CHAT_MAX_JSON_VALUES));
            json_write(&read, arguments);
        }
    }
    bool is_same = str_equal(strbuf_view(&meant), strbuf_view(&read));
    strbuf_free(&meant);
    strbuf_free(&read);
    turn_parser_free(&parser);
    tool_table_free(&rules.tools);
    marker_set_free(markers);
    return is_same;
}

/* The parser forgives slips, so several families may read one call. The best is the one that writes most of it alike,
 * white space aside, and then the one that also spaces it alike. 0 if the family does not read it. */
static size_t fit_of(arena *pool, const call_family *family, str turn, const json *argument) {
    if (!str_contains(turn, opener_of(family)) || !reads_back(pool, family, turn, argument)) {
        return 0;
    }
    strbuf written = {0};
    chat_part call = call_with(pool, argument);
    family_write_calls(&written, family, &call, 1, strbuf_add);
    strbuf tight = without_space(strbuf_view(&written));
    size_t fit = 1 + (holds_but_for_space(turn, strbuf_view(&written)) ? 2 * tight.len : 0) +
                 str_contains(turn, strbuf_view(&written));
    strbuf_free(&written);
    strbuf_free(&tight);
    return fit;
}

/* A bare call must begin the turn, which begins where the rendering leaves the prompt that asks for it. */
static const call_family *by_history(arena *pool, const chat_format *format, str prompt, const json *argument,
                                     bool bare) {
    str turn = probe_render(pool, format, (probe){.has_tool = true, .argument = argument});
    turn = text_after(turn, STR(PROBE_QUESTION));
    str opening = text_after(prompt, STR(PROBE_QUESTION));
    size_t common = 0;
    while (common < MIN_OF(turn.len, opening.len) && turn.ptr[common] == opening.ptr[common]) {
        common++;
    }
    const call_family *best = NULL;
    size_t best_fit = 0;
    for (const call_family *const *family = call_families; *family; family++) {
        if ((*family)->bare == bare) {
            size_t fit = fit_of(pool, *family, str_slice(turn, bare ? common : 0, turn.len), argument);
            best = fit > best_fit ? *family : best;
            best_fit = MAX_OF(fit, best_fit);
        }
    }
    return best;
}

/* An example's placeholders cannot be read back, but all before its name can be compared. That must be more than a
 * marker, which prose may mention. */
static const call_family *by_example(str prompt) {
    const call_family *found = NULL;
    strbuf tight_prompt = without_space(prompt);
    for (const call_family *const *each = call_families; *each && !found; each++) {
        const call_family *family = *each;
        strbuf lead = {0};
        family_write_lead(&lead, family);
        strbuf tight = without_space(strbuf_view(&lead));
        bool is_telling = !family->bare && !family->messages && (family->style == CALL_OBJECT || family->head);
        if (is_telling && str_contains(strbuf_view(&tight_prompt), strbuf_view(&tight)) &&
            str_contains(prompt, str_trim(piece_of(family->section_end)))) {
            found = family;
        }
        strbuf_free(&lead);
        strbuf_free(&tight);
    }
    strbuf_free(&tight_prompt);
    return found;
}

static const call_family *by_vocabulary(const chat_format *format) {
    for (const call_family *const *family = call_families; *family; family++) {
        if ((*family)->telltale && tokenizer_find(format->tokenizer, str_of((*family)->telltale)) != TOKEN_NONE) {
            return *family;
        }
    }
    return NULL;
}

/* A model does as its instructions say. So those count for more than a bare call in the history, which may be just the
 * template's shorthand. Some templates write a string without its quotes, and only a number reads back from them. */
const call_family *probe_family(const chat_format *format, const char **evidence) {
    const chat_traits *traits = chat_traits_of(format, true);
    arena pool = {0};
    str prompt = probe_render(&pool, format, (probe){.has_tool = true});
    const call_family *family = traits->shows_calls ? by_history(&pool, format, prompt, &TEXT, false) : NULL;
    const call_family *instructed = !family && traits->shows_tools ? by_example(prompt) : NULL;
    if (!family && !instructed && traits->shows_calls) {
        family = by_history(&pool, format, prompt, &TEXT, true);
        family = family ? family : by_history(&pool, format, prompt, &NUMBER, true);
    }
    *evidence = family ? "the template's own call reads back" : "the template's instructions show it";
    if (!family && !instructed && traits->shows_tools && !traits->shows_calls) {
        family = by_vocabulary(format);
        *evidence = "the vocabulary has its tokens";
    }
    arena_free(&pool);
    return instructed ? instructed : family;
}
