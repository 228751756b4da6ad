#include "lib/text/grammar/spelling.h"

#include <ctype.h>
#include <string.h>

#include "lib/base/mem.h"
#include "lib/text/grammar/charset.h"

/* A spelling holds a phase, how many bytes or digits that still needs, and the bits of the character so far. Once all
 * that could follow is in the set, those bits are dropped. */
typedef enum { IN_UTF8 = 3, IN_ESCAPE, IN_HEX, BEFORE_LOW, IN_LOW } spelling_phase;

enum { PHASE_MASK = 7, LEFT_SHIFT = 3, LEFT_MASK = 3, SURE = 1 << 5, BITS_SHIFT = 6, FIRST_ASTRAL = 0x10000 };

typedef struct {
    const interval *ranges;
    size_t count;
} character_set;

static spelling spell(spelling_phase phase, int32_t left, int32_t bits) {
    return phase | (uint32_t)(left - 1) << LEFT_SHIFT | (uint32_t)bits << BITS_SHIFT;
}

/* The first range that does not end before `character`, or NULL. */
static const interval *range_from(character_set set, int32_t character) {
    size_t low = 0, high = set.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (set.ranges[middle].high < character) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < set.count ? &set.ranges[low] : NULL;
}

static bool meets(character_set set, interval span) {
    const interval *range = range_from(set, span.low);
    return span.low <= span.high && range && range->low <= span.high;
}

static bool covers(character_set set, interval span) {
    const interval *range = range_from(set, span.low);
    return range && range->low <= span.low && range->high >= span.high;
}

static spelling whole(character_set set, int32_t character) {
    return meets(set, (interval){character, character}) ? SPELLING_DONE : SPELLING_WRONG;
}

static interval starting_with(int32_t bits, int32_t missing_bits) {
    return (interval){bits << missing_bits, ((bits + 1) << missing_bits) - 1};
}

/* `least` is the first character that needs this many bytes. */
static spelling in_utf8(character_set set, int32_t bits, int32_t left, int32_t least) {
    interval span = starting_with(bits, 6 * left);
    if (!meets(set, (interval){MAX_OF(span.low, least), span.high})) {
        return SPELLING_WRONG;
    }
    if (left == 0) {
        return SPELLING_DONE;
    }
    return span.low >= least && covers(set, span) ? spell(IN_UTF8, left, 0) | SURE : spell(IN_UTF8, left, bits);
}

static spelling first_byte(character_set set, uint8_t byte) {
    if (byte < 0x80) {
        return byte == '\\' ? IN_ESCAPE : byte < ' ' || byte == '"' ? SPELLING_WRONG : whole(set, byte);
    }
    if (byte < 0xC0 || byte >= 0xF8) {
        return SPELLING_WRONG;
    }
    return byte < 0xE0   ? in_utf8(set, byte & 0x1F, 1, 0x80)
           : byte < 0xF0 ? in_utf8(set, byte & 0xF, 2, 0x800)
                         : in_utf8(set, byte & 7, 3, FIRST_ASTRAL);
}

static spelling escaped(character_set set, uint8_t byte) {
    static const char LETTERS[] = "\"\\/bfnrt", MEANINGS[] = "\"\\/\b\f\n\r\t";
    const char *letter = byte ? strchr(LETTERS, byte) : NULL;
    return letter ? whole(set, MEANINGS[letter - LETTERS]) : byte == 'u' ? spell(IN_HEX, 4, 0) : SPELLING_WRONG;
}

static int32_t astral(int32_t high, int32_t low) {
    return FIRST_ASTRAL + (high - FIRST_SURROGATE) * 0x400 + low - FIRST_LOW_SURROGATE;
}

static spelling in_hex(character_set set, int32_t bits, int32_t left) {
    interval span = starting_with(bits, 4 * left);
    interval highs = {MAX_OF(span.low, FIRST_SURROGATE), MIN_OF(span.high, FIRST_LOW_SURROGATE - 1)};
    bool pairs = highs.low <= highs.high &&
                 meets(set, (interval){astral(highs.low, FIRST_LOW_SURROGATE), astral(highs.high, LAST_SURROGATE)});
    if (left == 0) {
        return pairs ? spell(BEFORE_LOW, 2, bits - FIRST_SURROGATE) : whole(set, bits);
    }
    if (covers(set, span)) {
        return spell(IN_HEX, left, 0) | SURE;
    }
    return pairs || meets(set, span) ? spell(IN_HEX, left, bits) : SPELLING_WRONG;
}

/* `high` counts from the first surrogate. */
static spelling in_low(character_set set, int32_t high, int32_t bits, int32_t left) {
    interval span = starting_with(bits, 4 * left);
    interval characters = {astral(FIRST_SURROGATE + high, MAX_OF(span.low, FIRST_LOW_SURROGATE)),
                           astral(FIRST_SURROGATE + high, MIN_OF(span.high, LAST_SURROGATE))};
    if (!meets(set, characters)) {
        return SPELLING_WRONG;
    }
    return left == 0 ? SPELLING_DONE : spell(IN_LOW, left, high << 12 | bits);
}

/* What a byte adds to the bits in this phase, or -1. */
static int32_t digit_of(spelling_phase phase, uint8_t byte) {
    if (phase == IN_UTF8) {
        return (byte & 0xC0) == 0x80 ? byte & 0x3F : -1;
    }
    return !isxdigit(byte) ? -1 : isdigit(byte) ? byte - '0' : tolower(byte) - 'a' + 10;
}

spelling spelling_next(spelling so_far, uint8_t byte, bool is_raw, const interval *set, size_t count) {
    character_set all = {set, count};
    spelling_phase phase = so_far & PHASE_MASK;
    int32_t left = (int32_t)(so_far >> LEFT_SHIFT & LEFT_MASK); /* after this byte */
    int32_t bits = (int32_t)(so_far >> BITS_SHIFT);
    if (so_far == SPELLING_START && is_raw && byte < 0x80) {
        return whole(all, byte);
    }
    if (so_far == SPELLING_START || phase == IN_ESCAPE) {
        return so_far == SPELLING_START ? first_byte(all, byte) : escaped(all, byte);
    }
    if (phase == BEFORE_LOW) {
        spelling next = left > 0 ? spell(BEFORE_LOW, 1, bits) : spell(IN_LOW, 4, bits << 12);
        return byte == (left > 0 ? '\\' : 'u') ? next : SPELLING_WRONG;
    }
    int32_t digit = digit_of(phase, byte);
    if (digit < 0) {
        return SPELLING_WRONG;
    }
    if (so_far & SURE) {
        return left == 0 ? SPELLING_DONE : spell(phase, left, 0) | SURE;
    }
    if (phase == IN_UTF8) {
        /* Only the lead bytes E0 and F0 leave no bits, and only after them can a form be too long. */
        return in_utf8(all, bits << 6 | digit, left, bits > 0 ? 0 : left == 1 ? 0x800 : FIRST_ASTRAL);
    }
    return phase == IN_HEX ? in_hex(all, bits << 4 | digit, left)
                           : in_low(all, bits >> 12, (bits & 0xFFF) << 4 | digit, left);
}
