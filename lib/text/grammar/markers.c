/* Free text need not be UTF-8, so its automata read bytes: their characters above 255 are never used. */
#include "lib/text/grammar/markers.h"

#include <string.h>

#include "lib/text/grammar/charset.h"
#include "lib/text/tokenizer/unicode.h"

enum { LAST_BYTE = 0xFF };

typedef struct {
    builder *build;
    const str *texts;
    size_t count;
    bool by_bytes;
} text_set;

typedef struct {
    int32_t character;
    str matched; /* of a marker, with that character */
    bool completes;
} step;

static int compare_steps(const void *left, const void *right) {
    const step *a = left, *b = right;
    if (a->character != b->character) {
        return a->character - b->character;
    }
    return a->completes != b->completes ? b->completes - a->completes : (int)b->matched.len - (int)a->matched.len;
}

/* As in Aho-Corasick, a state is the longest start of a marker that the text ends with. */
static bool visit_match(void *context, dfa_explorer *explorer, str key) {
    const text_set *markers = context;
    VEC(step) steps = {0};
    for (size_t i = 0; i < markers->count && build_spend(markers->build, 32 * (key.len + 1)); i++) {
        str text = markers->texts[i];
        for (size_t kept = 0; kept <= key.len && kept < text.len; kept++) {
            if (str_ends_with(key, str_slice(text, 0, kept))) {
                size_t end = kept;
                int32_t character = markers->by_bytes ? (uint8_t)text.ptr[end++] : utf8_next(text, &end);
                VEC_PUSH(&steps, (step){character, str_slice(text, 0, end), end == text.len});
            }
        }
    }
    if (steps.count > 1) {
        qsort(steps.items, steps.count, sizeof *steps.items, compare_steps);
    }
    int32_t from = 0;
    VEC_EACH (next, &steps) {
        dfa_add_span(explorer, (interval){from, next->character - 1}, STR(""));
        if (next->character >= from && !next->completes) {
            dfa_add_edge(explorer, (interval){next->character, next->character}, next->matched);
        }
        from = next->character + 1;
    }
    dfa_add_span(explorer, (interval){from, LAST_CHARACTER}, STR(""));
    VEC_FREE(&steps);
    return true;
}

static const dfa *avoiding(text_set markers) {
    for (size_t i = 0; i < markers.count; i++) {
        if (markers.texts[i].len > MAX_MARKER_BYTES) {
            build_fail(markers.build, STATUS_LIMIT, "a marker is longer than %d bytes", MAX_MARKER_BYTES);
        }
    }
    return dfa_explore(markers.build, STR(""), visit_match, &markers);
}

const dfa *markers_avoiding(builder *build, const str *texts, size_t count) {
    const dfa *found = avoiding((text_set){build, texts, count, false});
    bool any = false;
    for (size_t i = 0; i < count; i++) {
        any |= texts[i].len > 0;
    }
    return any ? found : NULL;
}

/* The sorted openings [first, end) share their first `offset` bytes. If there are none, every one has been left. */
typedef struct {
    size_t first, end, offset;
} branch;

static bool visit_opening(void *context, dfa_explorer *explorer, str key) {
    static const branch LEFT = {0};
    const text_set *openings = context;
    const str *texts = openings->texts;
    branch at = *(const branch *)key.ptr;
    int32_t from = ' ' + 1;
    build_spend(openings->build, at.end - at.first);
    dfa_add_edge(explorer, (interval){0, ' '}, key);
    for (size_t index = at.first; index < at.end;) {
        branch target = {index, index, at.offset + 1};
        uint8_t byte = (uint8_t)texts[index].ptr[at.offset];
        while (index < at.end && (uint8_t)texts[index].ptr[at.offset] == byte) {
            target.end = ++index;
        }
        dfa_add_span(explorer, (interval){from, byte - 1}, MAP_KEY(LEFT));
        if (texts[target.first].len > target.offset) {
            dfa_add_edge(explorer, (interval){byte, byte}, MAP_KEY(target));
        }
        from = byte + 1;
    }
    dfa_add_span(explorer, (interval){from, LAST_CHARACTER}, MAP_KEY(LEFT));
    return true;
}

static int compare_terminated(const void *left, const void *right) {
    return strcmp(((const str *)left)->ptr, ((const str *)right)->ptr);
}

/* Control characters count as white space, which saves nodes and forbids nothing that anyone would write. */
static const dfa *not_opening_with(builder *build, const json *openings) {
    str *texts = build_alloc(build, openings->count, sizeof *texts);
    size_t count = 0;
    JSON_EACH (opening, openings) {
        str text = opening->type == JSON_STRING ? opening->text : STR("");
        char *kept = build_alloc(build, text.len + 1, 1);
        size_t length = 0;
        for (size_t i = 0; i < text.len; i++) {
            if ((uint8_t)text.ptr[i] > ' ') {
                kept[length++] = text.ptr[i];
            }
        }
        texts[count] = (str){kept, length};
        count += length > 0;
    }
    if (count == 0) {
        return NULL;
    }
    qsort(texts, count, sizeof *texts, compare_terminated);
    branch start = {0, count, 0};
    return dfa_explore(build, MAP_KEY(start), visit_opening, &(text_set){build, texts, count, true});
}

int32_t markers_free_text(builder *build, const json *markers, const json *openings, int32_t next) {
    grammar_program *program = &build->program;
    grammar_node tokens = {.kind = NODE_FREE, .first = (int32_t)program->ranges.count, .limit = UNBOUNDED};
    str *texts = build_alloc(build, markers->count, sizeof *texts);
    JSON_EACH (marker, markers) {
        texts[marker - markers->items] = marker->key;
        if (marker->type == JSON_INTEGER && marker->integer >= 0 && marker->integer <= INT32_MAX) {
            VEC_PUSH(&program->named_tokens, (int32_t)marker->integer);
            VEC_PUSH(&program->ranges, (interval){(int32_t)marker->integer, (int32_t)marker->integer});
        }
    }
    tokens.last = (int32_t)program->ranges.count - 1;
    const dfa *clear = avoiding((text_set){build, texts, markers->count, true});
    const dfa *all = dfa_intersect(build, clear, not_opening_with(build, openings));
    if (!all || build->error) {
        return NOWHERE;
    }
    const bool *repeats = dfa_plain_states(build, all, false);
    int32_t *labels = build_alloc(build, all->count, sizeof *labels);
    for (size_t number = 0; number < all->count; number++) {
        labels[number] = build_label(build);
    }
    for (size_t number = 0; number < all->count && !build->error; number++) {
        const dfa_state *state = &all->states[number];
        tokens.next = labels[number];
        tokens.repeats = repeats[number];
        int32_t start = build_fork(build, build_node(build, tokens), next);
        for (size_t i = 0; i < state->edge_count && state->edges[i].characters.low <= LAST_BYTE; i++) {
            dfa_edge edge = state->edges[i];
            uint8_t last = (uint8_t)MIN_OF(edge.characters.high, LAST_BYTE);
            start =
                build_fork(build, start, build_bytes(build, (uint8_t)edge.characters.low, last, labels[edge.target]));
        }
        build_link(build, labels[number], start);
    }
    return labels[0];
}
