#include "lib/text/tokenizer/pre_tokenizer.h"

#include "lib/text/tokenizer/rewrite.h"
#include "lib/text/tokenizer/unicode.h"

#define BYTE_LEVEL_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
/* Digits asks Rust's standard library, which also knows the numbers of Unicode 17. */
#define DIGIT_PATTERN "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]"

static status add_step(pre_tokenizer *self, pre_tokenizer_step **step) {
    *step = &self->steps[self->step_count++];
    return self->byte_level ? status_fail(STATUS_UNSUPPORTED, "a step after ByteLevel is not supported") : STATUS_OK;
}

static status read_split(void *self, const json *description) {
    static const char *const behaviors[] = {
        [SPLIT_ISOLATED] = "Isolated",
        [SPLIT_REMOVED] = "Removed",
        [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
        [SPLIT_CONTIGUOUS] = "Contiguous",
    };
    pre_tokenizer_step *step;
    TRY(add_step(self, &step));
    size_t behavior;
    TRY(field_choice(&behavior, description, "behavior", behaviors, COUNT_OF(behaviors)));
    step->behavior = (split_behavior)behavior;
    TRY(field_flag(&step->invert, description, "invert"));
    const json *delimiter;
    TRY(field_require(&delimiter, description, "pattern", JSON_OBJECT));
    bool literal = json_get(delimiter, "String");
    str source;
    TRY(field_text(&source, delimiter, literal ? "String" : "Regex"));
    return pattern_compile(&step->delimiter, source, literal);
}

static status read_digits(void *self, const json *description) {
    pre_tokenizer_step *step;
    TRY(add_step(self, &step));
    bool individual = false;
    TRY(field_flag(&individual, description, "individual_digits"));
    step->behavior = individual ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS;
    return pattern_compile(&step->delimiter, STR(DIGIT_PATTERN), false);
}

static status read_byte_level(void *target, const json *description) {
    pre_tokenizer *self = target;
    pre_tokenizer_step *step;
    TRY(add_step(self, &step));
    self->byte_level = true;
    bool add_prefix = true, split = true;
    TRY(field_flag(&add_prefix, description, "add_prefix_space"));
    TRY(field_flag(&split, description, "use_regex"));
    if (add_prefix) {
        step->space = STR(" ");
        step->prefix = PREFIX_ALWAYS;
    }
    return split ? pattern_compile(&step->delimiter, STR(BYTE_LEVEL_PATTERN), false) : STATUS_OK;
}

status metaspace_read(str *replacement, prefix_scheme *scheme, const json *description) {
    static const char *const schemes[] = {
        [PREFIX_NEVER] = "never", [PREFIX_FIRST] = "first", [PREFIX_ALWAYS] = "always"};
    TRY(field_text(replacement, description, "replacement"));
    if (!replacement->len || replacement->len != utf8_length(replacement->ptr[0])) {
        return status_fail(STATUS_INVALID, "\"replacement\" must be one character");
    }
    bool add_prefix = true; /* how older files say it */
    TRY(field_flag(&add_prefix, description, "add_prefix_space"));
    size_t choice = PREFIX_ALWAYS;
    if (json_get(description, "prepend_scheme")) {
        TRY(field_choice(&choice, description, "prepend_scheme", schemes, COUNT_OF(schemes)));
    }
    *scheme = add_prefix ? (prefix_scheme)choice : PREFIX_NEVER;
    return STATUS_OK;
}

static status read_metaspace(void *target, const json *description) {
    pre_tokenizer *self = target;
    pre_tokenizer_step *step;
    TRY(add_step(self, &step));
    TRY(metaspace_read(&step->space, &step->prefix, description));
    step->space = keep_text(&self->pool, step->space);
    step->behavior = SPLIT_MERGED_WITH_NEXT;
    bool split = true;
    TRY(field_flag(&split, description, "split"));
    return split ? pattern_compile(&step->delimiter, step->space, true) : STATUS_OK;
}

status pre_tokenizer_read(pre_tokenizer *self, const json *description) {
    static const step_reader readers[] = {
        {"Split", read_split},
        {"Digits", read_digits},
        {"ByteLevel", read_byte_level},
        {"Metaspace", read_metaspace},
    };
    return field_steps(self, description, "pretokenizers", readers, COUNT_OF(readers));
}

void pre_tokenizer_free(pre_tokenizer *self) {
    for (size_t index = 0; index < self->step_count; index++) {
        pattern_free(&self->steps[index].delimiter);
    }
    arena_free(&self->pool);
}

static str mark_spaces(const pre_tokenizer_step *step, strbuf *buffer, str text, bool is_first) {
    rewrite edits = {.source = text, .out = buffer};
    strbuf_truncate(buffer, 0);
    bool wants_prefix = step->prefix == PREFIX_ALWAYS || (step->prefix == PREFIX_FIRST && is_first);
    if (wants_prefix && text.ptr[0] != ' ' && !str_starts_with(text, step->space)) {
        rewrite_replace(&edits, 0, 0, step->space);
    }
    rewrite_replace_all(&edits, STR(" "), step->space);
    return rewrite_finish(&edits);
}

/* One step's split of one text. A piece is held back until it is known whether the next stretch joins it. */
typedef struct {
    word_splitter *splitter;
    size_t level;
    str text;
    bool is_first;
    text_span held;
    bool held_ends_in_delimiter;
} split;

static status run_from(word_splitter *self, size_t level, str text, bool is_first);

static bool joins(split_behavior behavior, bool after_delimiter, bool is_delimiter) {
    switch (behavior) {
    case SPLIT_MERGED_WITH_PREVIOUS:
        return is_delimiter && !after_delimiter;
    case SPLIT_MERGED_WITH_NEXT:
        return after_delimiter && !is_delimiter;
    case SPLIT_CONTIGUOUS:
        return after_delimiter == is_delimiter;
    default:
        return false;
    }
}

static status release_piece(split *self) {
    if (self->splitter->rules->steps[self->level].behavior == SPLIT_REMOVED && self->held_ends_in_delimiter) {
        return STATUS_OK;
    }
    return run_from(self->splitter, self->level + 1, str_slice(self->text, self->held.begin, self->held.end),
                    self->is_first && self->held.begin == 0);
}

/* Takes the text up to `end`, which is one match or all that lies between two. */
static status take_stretch(split *self, size_t end, bool matched) {
    if (end == self->held.end) {
        return STATUS_OK;
    }
    const pre_tokenizer_step *step = &self->splitter->rules->steps[self->level];
    bool is_delimiter = matched != step->invert;
    if (!joins(step->behavior, self->held_ends_in_delimiter, is_delimiter)) {
        TRY(release_piece(self));
        self->held.begin = self->held.end;
    }
    self->held.end = end;
    self->held_ends_in_delimiter = is_delimiter;
    return STATUS_OK;
}

static status run_from(word_splitter *self, size_t level, str text, bool is_first) {
    if (!text.len) {
        return STATUS_OK;
    }
    if (level == self->rules->step_count) {
        return self->take_word(self->context, text);
    }
    const pre_tokenizer_step *step = &self->rules->steps[level];
    if (step->space.len) {
        text = mark_spaces(step, &self->texts[level], text, is_first);
    }
    if (!step->delimiter.code) {
        return run_from(self, level + 1, text, is_first);
    }
    split pieces = {.splitter = self, .level = level, .text = text, .is_first = is_first};
    matcher_start(&self->matchers[level], &step->delimiter, text);
    while (pieces.held.end < text.len) {
        text_span found;
        TRY(matcher_find(&self->matchers[level], &found, pieces.held.end));
        TRY(take_stretch(&pieces, found.begin, false));
        TRY(take_stretch(&pieces, found.end, true));
    }
    return release_piece(&pieces);
}

status word_splitter_run(word_splitter *self, str text, bool is_first) {
    return run_from(self, 0, text, is_first);
}

void word_splitter_free(word_splitter *self) {
    for (size_t level = 0; level < self->rules->step_count; level++) {
        matcher_free(&self->matchers[level]);
        strbuf_free(&self->texts[level]);
    }
}
