/* Python's changes of letter case. utf8proc maps one character to one; where Unicode maps one to several (ß to SS), the
 * capitals are those of the character's case folding. */
#include <string.h>
#include <utf8proc.h>

#include "lib/text/jinja/text.h"

enum {
    MAX_EXPANSION = 4,
    CAPITAL_DOTTED_I = 0x130,
    COMBINING_DOT = 0x307,
    CAPITAL_SIGMA = 0x3A3,
    FINAL_SIGMA = 0x3C2,
};

typedef enum { TO_LOWER, TO_UPPER, TO_TITLE } letter_form;

static bool is_cased(int32_t code_point) {
    utf8proc_category_t category = utf8proc_category(code_point);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT) ||
           utf8proc_tolower(code_point) != utf8proc_toupper(code_point);
}

static bool is_one_of(int32_t code_point, const char *ascii) {
    return code_point > 0 && code_point < 0x80 && strchr(ascii, code_point);
}

static bool is_case_ignorable(int32_t code_point) {
    utf8proc_category_t category = utf8proc_category(code_point);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME || category == UTF8PROC_CATEGORY_CF ||
           category == UTF8PROC_CATEGORY_LM || category == UTF8PROC_CATEGORY_SK || is_one_of(code_point, "'.:") ||
           code_point == 0xB7 || code_point == 0x2018 || code_point == 0x2019;
}

static bool has_letter_beside(str text, size_t offset, jinja_side side) {
    while (side == JINJA_LEFT ? offset > 0 : jinja_next_character(text, offset) < text.len) {
        offset = side == JINJA_LEFT ? jinja_previous_character(text, offset) : jinja_next_character(text, offset);
        if (!is_case_ignorable(jinja_code_point(text, offset))) {
            return is_cased(jinja_code_point(text, offset));
        }
    }
    return false;
}

static size_t lower_at(int32_t *out, str text, size_t offset) {
    int32_t code_point = jinja_code_point(text, offset);
    bool ends_word = code_point == CAPITAL_SIGMA && has_letter_beside(text, offset, JINJA_LEFT) &&
                     !has_letter_beside(text, offset, JINJA_RIGHT);
    out[0] = ends_word ? FINAL_SIGMA : utf8proc_tolower(code_point);
    out[1] = COMBINING_DOT;
    return code_point == CAPITAL_DOTTED_I ? 2 : 1;
}

static size_t capital_of(int32_t *out, int32_t code_point, letter_form form) {
    int32_t single = form == TO_TITLE ? utf8proc_totitle(code_point) : utf8proc_toupper(code_point);
    int boundary = 0;
    utf8proc_ssize_t count = utf8proc_decompose_char(code_point, out, MAX_EXPANSION, UTF8PROC_CASEFOLD, &boundary);
    bool has_title_form = form == TO_TITLE && utf8proc_category(single) == UTF8PROC_CATEGORY_LT;
    if (count <= 1 || count > MAX_EXPANSION || has_title_form ||
        utf8proc_category(code_point) == UTF8PROC_CATEGORY_LU) {
        out[0] = single;
        return 1;
    }
    for (utf8proc_ssize_t i = 0; i < (form == TO_TITLE ? 1 : count); i++) {
        out[i] = utf8proc_toupper(out[i]);
    }
    return (size_t)count;
}

/* `previous` is the character before, or -1 at the start. */
static letter_form form_after(int32_t previous, jinja_case change) {
    switch (change) {
    case JINJA_UPPER:
        return TO_UPPER;
    case JINJA_CAPITALIZE:
        return previous < 0 ? TO_TITLE : TO_LOWER;
    case JINJA_TITLE:
        return previous >= 0 && is_cased(previous) ? TO_LOWER : TO_TITLE;
    case JINJA_TITLE_WORDS:
        return previous < 0 || jinja_is_space(previous) || is_one_of(previous, "-({[<") ? TO_UPPER : TO_LOWER;
    default:
        return TO_LOWER;
    }
}

jinja_value jinja_change_case(jinja_run *run, jinja_value string, jinja_case change) {
    str text = jinja_text(string);
    jinja_value out = JINJA_LITERAL("");
    int32_t previous = -1;
    size_t rest = 0; /* the title filter lowers the rest of a word without seeing its first letter */
    for (size_t at = 0; at < text.len && jinja_spend(run, 1); at = jinja_next_character(text, at)) {
        letter_form form = form_after(previous, change);
        previous = jinja_code_point(text, at);
        int32_t changed[MAX_EXPANSION];
        size_t count = form == TO_LOWER ? lower_at(changed, str_slice(text, rest, text.len), at - rest)
                                        : capital_of(changed, previous, form);
        if (change == JINJA_TITLE_WORDS && form == TO_UPPER) {
            rest = jinja_next_character(text, at);
        }
        for (size_t i = 0; i < count; i++) {
            uint8_t bytes[4];
            str encoded = {(const char *)bytes, (size_t)utf8proc_encode_char(changed[i], bytes)};
            jinja_write(run, &out, encoded, jinja_byte_from_request(string, at));
        }
    }
    out.markup = string.markup;
    return out;
}
