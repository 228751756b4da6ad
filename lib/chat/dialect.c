#include "lib/chat/dialect.h"

#include <ctype.h>
#include <sodium.h>

#include "lib/base/mem.h"

#define THINK "<think>"
#define THINK_END "</think>"
#define LONG_ID_PREFIX "call_"

enum { SHORT_ID_CHARACTERS = 9, LONG_ID_CHARACTERS = 24 };

/* The first that fits is taken. */
static const call_format formats[] = {
    {
        .signs = {"<tool_call>", "arguments"},
        .markers = {[MARKER_CALL] = "<tool_call>", [MARKER_CALL_END] = "</tool_call>"},
        .arguments_key = "arguments",
        .separator = "\n",
    },
    {
        .signs = {"[TOOL_CALLS]", "[ARGS]"},
        .markers = {[MARKER_CALL] = "[TOOL_CALLS]", [MARKER_ARGUMENTS] = "[ARGS]", [MARKER_CALL_ID] = "[CALL_ID]"},
        .short_ids = true,
    },
    {
        .signs = {"[TOOL_CALLS]", "[AVAILABLE_TOOLS]"},
        .markers = {[MARKER_CALL] = "[TOOL_CALLS]"},
        .arguments_key = "arguments",
        .separator = ", ",
        .listed = true,
        .short_ids = true,
    },
    {
        .signs = {"ipython", "\"parameters\""},
        .markers = {[MARKER_CALL] = "<|python_tag|>"},
        .arguments_key = "parameters",
        .unmarked = true,
        .one_call_turn = true,
    },
};

const call_format *call_format_of(str template_source) {
    /* These put XML between Hermes's markers. */
    if (str_contains(template_source, STR("<function=")) || str_contains(template_source, STR("<arg_key>"))) {
        return NULL;
    }
    for (const call_format *format = formats; format != formats + COUNT_OF(formats); format++) {
        if (str_contains(template_source, str_of(format->signs[0])) &&
            str_contains(template_source, str_of(format->signs[1]))) {
            return format;
        }
    }
    return NULL;
}

const char *marker_spelling(const call_format *format, marker_kind kind) {
    if (kind == MARKER_THINK || kind == MARKER_THINK_END) {
        return kind == MARKER_THINK ? THINK : THINK_END;
    }
    return format ? format->markers[kind] : NULL;
}

call_id call_id_from(const call_format *format, str seed) {
    static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
    uint8_t hash[LONG_ID_CHARACTERS];
    crypto_generichash(hash, sizeof hash, (const uint8_t *)seed.ptr, seed.len, NULL, 0);
    call_id id = format->short_ids ? (call_id){""} : (call_id){LONG_ID_PREFIX};
    char *end = id.text + str_of(id.text).len;
    for (size_t i = 0; i < (format->short_ids ? SHORT_ID_CHARACTERS : LONG_ID_CHARACTERS); i++) {
        end[i] = alphabet[hash[i] % (sizeof alphabet - 1)];
    }
    return id;
}

bool call_id_fits(const call_format *format, str id) {
    bool is_short = id.len == SHORT_ID_CHARACTERS;
    for (size_t i = 0; is_short && i < id.len; i++) {
        is_short = isalnum((unsigned char)id.ptr[i]);
    }
    return is_short || !format->short_ids;
}

reasoning_start reasoning_after(str prompt, bool model_reasons) {
    str trimmed = str_trim(prompt);
    if (str_ends_with(trimmed, STR(THINK))) {
        return REASONING_OPEN;
    }
    return model_reasons && !str_ends_with(trimmed, STR(THINK_END)) ? REASONING_POSSIBLE : REASONING_NONE;
}
