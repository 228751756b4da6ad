/* Cuts normalized text into words, which no token crosses. Part of a tokenizer, which owns it. */
#pragma once

#include "lib/text/tokenizer/fields.h"
#include "lib/text/tokenizer/pattern.h"

/* What becomes of the text that a pattern matches. */
typedef enum {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
} split_behavior;

typedef enum { PREFIX_NEVER, PREFIX_FIRST, PREFIX_ALWAYS } prefix_scheme;

/* Every type of step is some of these three things, in this order. */
typedef struct {
    str space;            /* what a space is written as; empty to leave the text alone */
    prefix_scheme prefix; /* which pieces are made to start with `space` */
    pattern delimiter;    /* no code: no split */
    split_behavior behavior;
    bool invert;
} pre_tokenizer_step;

typedef struct {
    pre_tokenizer_step steps[MAX_STEPS];
    size_t step_count;
    bool byte_level; /* the model sees a word's bytes, and not its characters */
    arena pool;
} pre_tokenizer;

/* One thread's pass over texts. Set the first three fields and zero the rest. */
typedef struct {
    const pre_tokenizer *rules;
    status (*take_word)(void *context, str word); /* never empty; an error ends the pass */
    void *context;
    matcher matchers[MAX_STEPS];
    strbuf texts[MAX_STEPS];
} word_splitter;

MUST_USE status pre_tokenizer_read(pre_tokenizer *self, const json *description);
/* The `replacement` and `prepend_scheme` of a Metaspace, which is also a decoder. Borrows from the tree. */
MUST_USE status metaspace_read(str *replacement, prefix_scheme *scheme, const json *description);
void pre_tokenizer_free(pre_tokenizer *self);

/* `is_first` says that nothing, not even an added token, comes before `text`. */
MUST_USE status word_splitter_run(word_splitter *self, str text, bool is_first);
void word_splitter_free(word_splitter *self);
