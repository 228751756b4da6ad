#include "lib/text/tokenizer/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "lib/base/mem.h"

typedef enum { UPPER, LOWER, MODIFIER, LETTER, MARK, DIGIT, NUMBER, PUNCTUATION, SYMBOL, FORMAT, HAN } character_class;

typedef struct {
    int32_t first, last;
} character_range;

/* Old and obscure members of each class, of three bytes and of four, that no pattern names. */
static const int32_t STAND_INS[][2] = {
    [UPPER] = {0x2C00, 0x10400},  [LOWER] = {0x2C30, 0x10428},       [MODIFIER] = {0x2D6F, 0x16B40},
    [LETTER] = {0x2D30, 0x10000}, [MARK] = {0x2DE0, 0x101FD},        [DIGIT] = {0xA620, 0x104A0},
    [NUMBER] = {0x2CFD, 0x10107}, [PUNCTUATION] = {0x2CF9, 0x10100}, [SYMBOL] = {0x2CE5, 0x10137},
    [FORMAT] = {0x2063, 0x1BCA0}, [HAN] = {0x3400, 0x20000},
};

/* What Unicode 15 and 16 added, since PCRE2 10.42 has Unicode 14; and U+180E, which only PCRE2 takes for a space. */
static const struct classed_range {
    character_range range;
    character_class kind;
} MISCLASSED[] = {
    {{0x0897, 0x0897}, MARK},          {{0x0CF3, 0x0CF3}, MARK},          {{0x0ECE, 0x0ECE}, MARK},
    {{0x180E, 0x180E}, FORMAT},        {{0x1B4E, 0x1B4F}, PUNCTUATION},   {{0x1B7F, 0x1B7F}, PUNCTUATION},
    {{0x1C89, 0x1C89}, UPPER},         {{0x1C8A, 0x1C8A}, LOWER},         {{0x2427, 0x2429}, SYMBOL},
    {{0x2FFC, 0x2FFF}, SYMBOL},        {{0x31E4, 0x31E5}, SYMBOL},        {{0x31EF, 0x31EF}, SYMBOL},
    {{0xA7CB, 0xA7CC}, UPPER},         {{0xA7CD, 0xA7CD}, LOWER},         {{0xA7DA, 0xA7DA}, UPPER},
    {{0xA7DB, 0xA7DB}, LOWER},         {{0xA7DC, 0xA7DC}, UPPER},         {{0x105C0, 0x105F3}, LETTER},
    {{0x10D40, 0x10D49}, DIGIT},       {{0x10D4A, 0x10D4D}, LETTER},      {{0x10D4E, 0x10D4E}, MODIFIER},
    {{0x10D4F, 0x10D4F}, LETTER},      {{0x10D50, 0x10D65}, UPPER},       {{0x10D69, 0x10D6D}, MARK},
    {{0x10D6E, 0x10D6E}, PUNCTUATION}, {{0x10D6F, 0x10D6F}, MODIFIER},    {{0x10D70, 0x10D85}, LOWER},
    {{0x10D8E, 0x10D8F}, SYMBOL},      {{0x10EC2, 0x10EC4}, LETTER},      {{0x10EFC, 0x10EFF}, MARK},
    {{0x1123F, 0x11240}, LETTER},      {{0x11241, 0x11241}, MARK},        {{0x11380, 0x11389}, LETTER},
    {{0x1138B, 0x1138B}, LETTER},      {{0x1138E, 0x1138E}, LETTER},      {{0x11390, 0x113B5}, LETTER},
    {{0x113B7, 0x113B7}, LETTER},      {{0x113B8, 0x113C0}, MARK},        {{0x113C2, 0x113C2}, MARK},
    {{0x113C5, 0x113C5}, MARK},        {{0x113C7, 0x113CA}, MARK},        {{0x113CC, 0x113D0}, MARK},
    {{0x113D1, 0x113D1}, LETTER},      {{0x113D2, 0x113D2}, MARK},        {{0x113D3, 0x113D3}, LETTER},
    {{0x113D4, 0x113D5}, PUNCTUATION}, {{0x113D7, 0x113D8}, PUNCTUATION}, {{0x113E1, 0x113E2}, MARK},
    {{0x116D0, 0x116E3}, DIGIT},       {{0x11B00, 0x11B09}, PUNCTUATION}, {{0x11BC0, 0x11BE0}, LETTER},
    {{0x11BE1, 0x11BE1}, PUNCTUATION}, {{0x11BF0, 0x11BF9}, DIGIT},       {{0x11F00, 0x11F01}, MARK},
    {{0x11F02, 0x11F02}, LETTER},      {{0x11F03, 0x11F03}, MARK},        {{0x11F04, 0x11F10}, LETTER},
    {{0x11F12, 0x11F33}, LETTER},      {{0x11F34, 0x11F3A}, MARK},        {{0x11F3E, 0x11F42}, MARK},
    {{0x11F43, 0x11F4F}, PUNCTUATION}, {{0x11F50, 0x11F59}, DIGIT},       {{0x11F5A, 0x11F5A}, MARK},
    {{0x1342F, 0x1342F}, LETTER},      {{0x13440, 0x13440}, MARK},        {{0x13441, 0x13446}, LETTER},
    {{0x13447, 0x13455}, MARK},        {{0x13460, 0x143FA}, LETTER},      {{0x16100, 0x1611D}, LETTER},
    {{0x1611E, 0x1612F}, MARK},        {{0x16130, 0x16139}, DIGIT},       {{0x16D40, 0x16D42}, MODIFIER},
    {{0x16D43, 0x16D6A}, LETTER},      {{0x16D6B, 0x16D6C}, MODIFIER},    {{0x16D6D, 0x16D6F}, PUNCTUATION},
    {{0x16D70, 0x16D79}, DIGIT},       {{0x18CFF, 0x18CFF}, LETTER},      {{0x1B132, 0x1B132}, LETTER},
    {{0x1B155, 0x1B155}, LETTER},      {{0x1CC00, 0x1CCEF}, SYMBOL},      {{0x1CCF0, 0x1CCF9}, DIGIT},
    {{0x1CD00, 0x1CEB3}, SYMBOL},      {{0x1D2C0, 0x1D2D3}, NUMBER},      {{0x1DF25, 0x1DF2A}, LOWER},
    {{0x1E030, 0x1E06D}, MODIFIER},    {{0x1E08F, 0x1E08F}, MARK},        {{0x1E4D0, 0x1E4EA}, LETTER},
    {{0x1E4EB, 0x1E4EB}, MODIFIER},    {{0x1E4EC, 0x1E4EF}, MARK},        {{0x1E4F0, 0x1E4F9}, DIGIT},
    {{0x1E5D0, 0x1E5ED}, LETTER},      {{0x1E5EE, 0x1E5EF}, MARK},        {{0x1E5F0, 0x1E5F0}, LETTER},
    {{0x1E5F1, 0x1E5FA}, DIGIT},       {{0x1E5FF, 0x1E5FF}, PUNCTUATION}, {{0x1F6DC, 0x1F6DC}, SYMBOL},
    {{0x1F774, 0x1F776}, SYMBOL},      {{0x1F77B, 0x1F77F}, SYMBOL},      {{0x1F7D9, 0x1F7D9}, SYMBOL},
    {{0x1F8B2, 0x1F8BB}, SYMBOL},      {{0x1F8C0, 0x1F8C1}, SYMBOL},      {{0x1FA75, 0x1FA77}, SYMBOL},
    {{0x1FA87, 0x1FA89}, SYMBOL},      {{0x1FA8F, 0x1FA8F}, SYMBOL},      {{0x1FAAD, 0x1FAAF}, SYMBOL},
    {{0x1FABB, 0x1FABF}, SYMBOL},      {{0x1FAC6, 0x1FAC6}, SYMBOL},      {{0x1FACE, 0x1FACF}, SYMBOL},
    {{0x1FADA, 0x1FADC}, SYMBOL},      {{0x1FADF, 0x1FADF}, SYMBOL},      {{0x1FAE8, 0x1FAE9}, SYMBOL},
    {{0x1FAF7, 0x1FAF8}, SYMBOL},      {{0x1FBCB, 0x1FBEF}, SYMBOL},      {{0x2B739, 0x2B739}, HAN},
    {{0x2EBF0, 0x2EE5D}, HAN},         {{0x31350, 0x323AF}, HAN},
};

/* Characters of Unicode 10 to 14 that have a combining class or take part in a composition. */
static const character_range COMBINING_AFTER_UNICODE_9[] = {
    {0x07FD, 0x07FD},   {0x0898, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},   {0x0C3C, 0x0C3C},
    {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x1715, 0x1715},   {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFA},
    {0xA82C, 0xA82C},   {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85},
    {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E}, {0x11839, 0x1183A}, {0x11930, 0x11943},
    {0x119E0, 0x119E0}, {0x11A34, 0x11A34}, {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D45},
    {0x11D97, 0x11D97}, {0x16FF0, 0x16FF1}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF},
};

static const character_range SPACES[] = {
    {0x0009, 0x000D}, {0x0020, 0x0020}, {0x0085, 0x0085}, {0x00A0, 0x00A0}, {0x1680, 0x1680},
    {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000},
};

/* The joiners and the enclosed letters: parts of words, whatever their category says. */
static const character_range OTHER_WORD_PARTS[] = {
    {0x200C, 0x200D}, {0x24B6, 0x24E9}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189},
};

static int compare_with_range(const void *key, const void *row) {
    int32_t character = *(const int32_t *)key;
    const character_range *range = row;
    return character < range->first ? -1 : character > range->last;
}

/* The row that holds `character`, in an ascending table whose rows start with a character_range. */
#define FIND_RANGE(table, character) bsearch(&(character), table, COUNT_OF(table), sizeof *(table), compare_with_range)

int32_t utf8_next(str text, size_t *offset) {
    int32_t character = (uint8_t)text.ptr[*offset];
    size_t length = utf8_length(text.ptr[*offset]);
    if (length > 1) {
        utf8proc_iterate((const uint8_t *)text.ptr + *offset, (utf8proc_ssize_t)length, &character);
    }
    *offset += length;
    return character;
}

int32_t utf8_previous(str text, size_t *offset) {
    do {
        --*offset;
    } while (utf8_is_continuation(text.ptr[*offset]));
    size_t start = *offset;
    return utf8_next(text, &start);
}

void utf8_add(strbuf *out, int32_t character) {
    char bytes[4];
    strbuf_add(out, (str){bytes, (size_t)utf8proc_encode_char(character, (uint8_t *)bytes)});
}

int32_t unicode_stand_in(int32_t character) {
    if (character < MISCLASSED[0].range.first) {
        return character;
    }
    const struct classed_range *row = FIND_RANGE(MISCLASSED, character);
    return row ? STAND_INS[row->kind][character > 0xFFFF] : character;
}

bool unicode_too_new_to_normalize(int32_t character) {
    return FIND_RANGE(COMBINING_AFTER_UNICODE_9, character) || unicode_stand_in(character) != character;
}

bool unicode_is_space(int32_t character) {
    return FIND_RANGE(SPACES, character);
}

bool unicode_is_word(int32_t character) {
    utf8proc_category_t category = utf8proc_category(unicode_stand_in(character));
    /* Letters, marks, decimal digits and letter numbers are neighbours in the enum. */
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
           FIND_RANGE(OTHER_WORD_PARTS, character);
}

/* Printable Latin-1 stands for itself. The three runs of other bytes are numbered from U+0100. */
enum { LOW_BYTES_AT = 0x100, MIDDLE_BYTES_AT = 0x121, SOFT_HYPHEN_AT = 0x143, SOFT_HYPHEN = 0xAD };

int32_t alphabet_character(uint8_t byte) {
    if (byte <= ' ') {
        return LOW_BYTES_AT + byte;
    }
    if (byte >= 0x7F && byte <= 0xA0) {
        return MIDDLE_BYTES_AT + byte - 0x7F;
    }
    return byte == SOFT_HYPHEN ? SOFT_HYPHEN_AT : byte;
}

int alphabet_byte(int32_t character) {
    if (character < LOW_BYTES_AT) {
        return alphabet_character((uint8_t)character) == character ? character : -1;
    }
    if (character < MIDDLE_BYTES_AT) {
        return character - LOW_BYTES_AT;
    }
    if (character < SOFT_HYPHEN_AT) {
        return character - MIDDLE_BYTES_AT + 0x7F;
    }
    return character == SOFT_HYPHEN_AT ? SOFT_HYPHEN : -1;
}
