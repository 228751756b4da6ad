/* Numbers with one digit before the point and an exponent, as programs print very small and large ones. The mantissa is
 * compared with those of the bounds, which decides whether the bounds' own exponents may follow it. */
#include <float.h>
#include <math.h>

#include "lib/text/grammar/number.h"

enum { EXPONENT_DIGITS = 3, LEAST_EXPONENT = -999 };

/* What the digits after one sign must lie between. */
typedef struct {
    bool possible;
    scientific least, most;
} magnitudes;

typedef enum { AT_START, AFTER_MINUS, AFTER_FIRST, AFTER_POINT, IN_FRACTION, AFTER_E, IN_EXPONENT } scientific_phase;

typedef struct {
    int32_t phase, negative;
    int32_t digits;            /* of the mantissa, while that still matters */
    int32_t to_least, to_most; /* how the digits so far compare with as many of each bound */
    interval exponents;        /* AFTER_E */
    /* IN_EXPONENT: for each number of further digits, the values that they may have. */
    interval endings[EXPONENT_DIGITS + 1];
} progress;

static const interval NONE = {1, 0};
static const int32_t POWERS[EXPONENT_DIGITS + 1] = {1, 10, 100, 1000};

static magnitudes magnitudes_between(builder *build, double least, double most) {
    magnitudes side = {.possible = most > 0 && least <= most && least < INFINITY};
    if (side.possible) {
        side.least = least > 0 ? number_shortest(build, least) : (scientific){STR("1"), LEAST_EXPONENT};
        side.most = most < INFINITY ? number_shortest(build, most) : (scientific){STR("1"), DBL_MAX_10_EXP};
    }
    return side;
}

static void add_mantissa_digits(dfa_explorer *explorer, const magnitudes *side, progress at) {
    bool is_first = at.phase <= AFTER_MINUS;
    for (int32_t digit = is_first ? '1' : '0'; side->possible && digit <= '9'; digit++) {
        progress next = {is_first ? AFTER_FIRST : IN_FRACTION, at.negative,
                         .to_least = number_compare_digit(at.to_least, side->least.digits, at.digits, (char)digit),
                         .to_most = number_compare_digit(at.to_most, side->most.digits, at.digits, (char)digit)};
        size_t matter = MAX_OF(next.to_least ? 0 : side->least.digits.len, next.to_most ? 0 : side->most.digits.len);
        next.digits = MIN_OF(at.digits + 1, (int32_t)matter);
        dfa_add_edge(explorer, (interval){digit, digit}, MAP_KEY(next));
    }
}

static void add_letter(dfa_explorer *explorer, const magnitudes *side, progress at) {
    bool below = at.to_least < 0 || (at.to_least == 0 && (size_t)at.digits < side->least.digits.len);
    progress next = {AFTER_E, .exponents = {side->least.exponent + below, side->most.exponent - (at.to_most > 0)}};
    dfa_add_edge(explorer, (interval){'E', 'E'}, MAP_KEY(next));
    dfa_add_edge(explorer, (interval){'e', 'e'}, MAP_KEY(next));
}

/* All empty ones are the same, so that exponents which go on alike share a state. */
static interval within_digits(int32_t low, int32_t high, int count) {
    interval part = {MAX_OF(low, 0), MIN_OF(high, POWERS[count] - 1)};
    return part.low <= part.high ? part : NONE;
}

static progress before_exponent(int32_t low, int32_t high) {
    progress at = {IN_EXPONENT, .endings = {NONE}};
    for (int count = 1; count <= EXPONENT_DIGITS; count++) {
        at.endings[count] = within_digits(low, high, count);
    }
    return at;
}

static void add_if_possible(dfa_explorer *explorer, int32_t character, progress next) {
    bool possible = false;
    for (int count = 0; count <= EXPONENT_DIGITS; count++) {
        possible |= next.endings[count].low <= next.endings[count].high;
    }
    if (possible) {
        dfa_add_edge(explorer, (interval){character, character}, MAP_KEY(next));
    }
}

static void add_exponent_digits(dfa_explorer *explorer, progress at) {
    for (int32_t digit = 0; digit <= 9; digit++) {
        progress next = at;
        next.endings[EXPONENT_DIGITS] = NONE;
        for (int count = 0; count < EXPONENT_DIGITS; count++) {
            interval before = at.endings[count + 1];
            int32_t worth = digit * POWERS[count];
            next.endings[count] = within_digits(before.low - worth, before.high - worth, count);
        }
        add_if_possible(explorer, '0' + digit, next);
    }
}

static bool visit_progress(void *context, dfa_explorer *explorer, str key) {
    const magnitudes *sides = context;
    progress at = *(const progress *)key.ptr;
    if (at.phase == IN_EXPONENT) {
        add_exponent_digits(explorer, at);
        return at.endings[0].low <= at.endings[0].high;
    }
    if (at.phase == AFTER_E) {
        progress positive = before_exponent(at.exponents.low, at.exponents.high);
        add_if_possible(explorer, '+', positive);
        add_if_possible(explorer, '-', before_exponent(-at.exponents.high, -at.exponents.low));
        add_exponent_digits(explorer, positive);
        return false;
    }
    progress next = at;
    if (at.phase == AT_START && sides[1].possible) {
        next = (progress){AFTER_MINUS, .negative = 1};
        dfa_add_edge(explorer, (interval){'-', '-'}, MAP_KEY(next));
    }
    if (at.phase == AFTER_FIRST) {
        next.phase = AFTER_POINT;
        dfa_add_edge(explorer, (interval){'.', '.'}, MAP_KEY(next));
    } else {
        add_mantissa_digits(explorer, &sides[at.negative], at);
    }
    if (at.phase == AFTER_FIRST || at.phase == IN_FRACTION) {
        add_letter(explorer, &sides[at.negative], at);
    }
    return false;
}

const dfa *number_scientific_automaton(builder *build, const number_rule *rule) {
    magnitudes sides[] = {magnitudes_between(build, (double)rule->least, (double)rule->most),
                          magnitudes_between(build, (double)-rule->most, (double)-rule->least)};
    progress start = {0};
    return dfa_explore(build, MAP_KEY(start), visit_progress, sides);
}
