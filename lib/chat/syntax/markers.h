/* What one model's replies are searched for: a family's pieces and the thinking tags, as they appear in a turn's text
 * under that model's vocabulary. A model_syntax owns its sets, which never change, so any thread may read them. */
#pragma once

#include "lib/chat/format.h"
#include "lib/chat/syntax/family.h"

/* UTF-8 never holds the bytes from MARKER_FIRST_BYTE on. In a turn's text, one of them stands for a special token of a
 * marker, which the same letters cannot imitate. Nor does it hold MARKER_END_BYTE, which follows a finished turn, or
 * MARKER_SKIPPED_BYTE, which stands for any other special token that the text leaves out. */
enum {
    MARKER_END_BYTE = 0xC0,
    MARKER_SKIPPED_BYTE = 0xC1,
    MARKER_FIRST_BYTE = 0xF5,
    MARKER_MAX_SPECIAL = 0x100 - MARKER_FIRST_BYTE,
};

static inline bool is_marker_byte(char byte) {
    return (uint8_t)byte >= MARKER_FIRST_BYTE || (uint8_t)byte == MARKER_END_BYTE ||
           (uint8_t)byte == MARKER_SKIPPED_BYTE;
}

/* The tags around reasoning, and those that some models put around the answer after it. Any may be NULL. With only
 * `close`, a reply just begins with its reasoning. */
typedef struct {
    const char *open, *close;
    const char *answer, *answer_end;
    bool answer_needs_reasoning; /* without reasoning before them, the answer's tags are text */
    bool close_ends_answer;      /* `close` ends one message and opens the next, so it may follow an answer too */
} thinking_tags;

/* Of two that match the same text, the earlier counts. */
typedef enum {
    MARKER_THINK,
    MARKER_THINK_END,
    MARKER_ANSWER,
    MARKER_ANSWER_END,
    MARKER_SECTION,
    MARKER_OTHER_SECTION, /* is looked for and found as MARKER_SECTION */
    MARKER_SECTION_END,
    MARKER_OPEN,
    MARKER_CLOSE,
    MARKER_HEAD,
    MARKER_ID,
    MARKER_MIDDLE,
    MARKER_TAIL,
    MARKER_KEY,
    MARKER_BEFORE_TEXT,
    MARKER_BEFORE_VALUE,
    MARKER_AFTER_VALUE,
    MARKER_QUOTE,
    MARKER_FENCE_JSON, /* of a Markdown code block */
    MARKER_FENCE,
    /* What shows that a value has lost its closing tag: the end of its call, and then the turn's or another call. */
    MARKER_LAST_CALL_END,
    MARKER_NEXT_CALL,
    MARKER_RUNAWAY, /* the same without the call's tail, where we cannot tell what was meant */
    MARKER_END,     /* of a turn that was not cut short */
    MARKER_OWN,     /* the first of the family's own */
    MARKER_NONE = MARKER_OWN + FAMILY_OWN_MARKERS,
} marker_kind;

#define MARKER_BIT(kind) ((uint32_t)1 << (kind))

typedef struct {
    str name;
    int32_t id;
    char byte; /* that stands for it if it is special, else 0 */
} marker_token;

typedef struct {
    const call_family *family;
    const tokenizer *vocabulary; /* or NULL */
    thinking_tags thinking;
    VEC(marker_token) tokens;        /* the special tokens and the tags of the vocabulary that the pieces hold */
    const marker_token *think_token; /* the one with which reasoning opens, or NULL */
    /* Empty if there is no such marker. A line break stands for any short run of white space, or for none. */
    strbuf patterns[MARKER_NONE];
    uint32_t starting_with[256]; /* the kinds whose pattern starts with a byte */
} marker_set;

/* It borrows the tags and the format's tokenizer. Without one, all markers are plain text. */
marker_set *marker_set_new(const chat_format *format, const call_family *family, thinking_tags thinking);
/* Accepts NULL. */
void marker_set_free(marker_set *self);

/* The token whose name `text` starts with, or NULL. */
const marker_token *marker_token_at(const marker_set *self, str text);
/* The name of the special token that `byte` stands for, or an empty text. */
str marker_spelling(const marker_set *self, char byte);

typedef struct {
    marker_kind kind; /* the longest marker that the text starts with, or MARKER_NONE */
    size_t len;
    bool may_grow; /* all of the text is the start of a longer one */
} marker_match;

/* `text` is not empty, and `kinds` is a set of MARKER_BITs. */
marker_match marker_find(const marker_set *self, uint32_t kinds, str text);
