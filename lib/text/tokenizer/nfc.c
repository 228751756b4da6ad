/* utf8proc supplies the data. Its own normalizer is not used: it orders marks in quadratic time, swallows U+11A7 after
 * a syllable, knows marks that `tokenizers` does not, and cannot say which bytes changed. */
#include "lib/text/tokenizer/nfc.h"

#include <utf8proc.h>

#include "lib/base/mem.h"
#include "lib/text/tokenizer/unicode.h"

enum {
    FIRST_MARK_LEAD = 0xCC, /* of U+0300: nothing below it changes, or joins the character before it */
    LONGEST_DECOMPOSITION = 4,
    HANGUL_BEFORE_FIRST_FINAL = 0x11A7,
};

typedef struct {
    int32_t value;
    uint8_t combining_class;
    bool inert;
    size_t position; /* keeps the sort stable */
} code_point;

typedef VEC(code_point) code_point_vec;

static void decompose(code_point_vec *points, int32_t character) {
    if (unicode_too_new_to_normalize(character)) {
        VEC_PUSH(points, (code_point){.value = character, .inert = true});
        return;
    }
    int32_t parts[LONGEST_DECOMPOSITION];
    utf8proc_ssize_t count = utf8proc_decompose_char(character, parts, COUNT_OF(parts), UTF8PROC_DECOMPOSE, NULL);
    for (utf8proc_ssize_t index = 0; index < count; index++) {
        code_point point = {parts[index], (uint8_t)utf8proc_get_property(parts[index])->combining_class, false,
                            points->count};
        VEC_PUSH(points, point);
    }
}

static int compare_marks(const void *left, const void *right) {
    const code_point *a = left, *b = right;
    if (a->combining_class != b->combining_class) {
        return a->combining_class - b->combining_class;
    }
    return (a->position > b->position) - (a->position < b->position);
}

static void order_marks(code_point_vec *points) {
    for (size_t begin = 0, end; begin < points->count; begin = end + 1) {
        for (end = begin; end < points->count && points->items[end].combining_class;) {
            end++;
        }
        if (end - begin > 1) {
            qsort(points->items + begin, end - begin, sizeof *points->items, compare_marks);
        }
    }
}

/* Makes `starter` the composition of the two, if there is one. */
static bool absorb(code_point *starter, code_point next) {
    int32_t pair[] = {starter->value, next.value};
    if (starter->inert || next.inert || next.value == HANGUL_BEFORE_FIRST_FINAL ||
        utf8proc_normalize_utf32(pair, COUNT_OF(pair), UTF8PROC_COMPOSE | UTF8PROC_STABLE) != 1) {
        return false;
    }
    starter->value = pair[0];
    return true;
}

static void compose(code_point_vec *points) {
    code_point *starter = NULL, *kept_end = points->items;
    VEC_EACH (point, points) {
        bool reaches_starter =
            starter && (kept_end - 1 == starter || kept_end[-1].combining_class < point->combining_class);
        if (reaches_starter && absorb(starter, *point)) {
            continue;
        }
        if (!point->combining_class) {
            starter = kept_end;
        }
        *kept_end++ = *point;
    }
    points->count = (size_t)(kept_end - points->items);
}

/* Replaces only the bytes that differ, so that spans grow no more than they must. */
static void replace_difference(rewrite *edits, size_t begin, size_t end, str normal) {
    const char *source = edits->source.ptr;
    size_t from = 0, to = normal.len;
    for (; begin < end && from < to && source[begin] == normal.ptr[from]; begin++) {
        from++;
    }
    for (; begin < end && from < to && source[end - 1] == normal.ptr[to - 1]; end--) {
        to--;
    }
    if (begin < end || from < to) {
        rewrite_replace(edits, begin, end, str_slice(normal, from, to));
    }
}

void nfc_rewrite(rewrite *edits) {
    str text = edits->source;
    code_point_vec points = {0};
    strbuf normal = {0};
    for (size_t offset = 0; offset < text.len;) {
        if ((uint8_t)text.ptr[offset] < FIRST_MARK_LEAD) {
            offset++;
            continue;
        }
        size_t begin = offset;
        points.count = 0;
        if (begin) {
            decompose(&points, utf8_previous(text, &begin));
        }
        while (offset < text.len && (uint8_t)text.ptr[offset] >= FIRST_MARK_LEAD) {
            decompose(&points, utf8_next(text, &offset));
        }
        order_marks(&points);
        compose(&points);
        strbuf_truncate(&normal, 0);
        VEC_EACH (point, &points) {
            utf8_add(&normal, point->value);
        }
        replace_difference(edits, begin, offset, strbuf_view(&normal));
    }
    VEC_FREE(&points);
    strbuf_free(&normal);
}
