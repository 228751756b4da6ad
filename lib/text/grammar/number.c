/* A client reads a fraction as the nearest double. Rounding keeps order, so the text is held between the shortest texts
 * of the first and the last double that the bounds allow. */
#include "lib/text/grammar/number.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "lib/text/grammar/regex.h"

enum { NUMBER_MAX_CHARACTERS = 32, INTEGER_MAX_CHARACTERS = 20 };
static const double LEAST_DECIMAL = 1e-30;
enum { MAX_MULTIPLE = 1 << 20, MAX_DECIMALS = 12, PRINT_COST = 1024 };

/* Below 1e308, so that a double holds it: an exponent up to 279 may follow the 28 digits that fit, and a larger one
 * only a single digit before the point. */
static const char ANY_NUMBER[] = "^-?((0|[1-9]\\d*)(\\.\\d+)?([eE](-\\d{1,3}|\\+?([01]?\\d\\d?|2[0-7]\\d)))?"
                                 "|\\d(\\.\\d+)?[eE]\\+?(2[89]\\d|30[0-7]))$";

number_rule number_rule_of(bool whole) {
    return (number_rule){.least = -INFINITY, .most = INFINITY, .whole = whole};
}

static long double exactly(const json *value) {
    return value->type == JSON_INTEGER ? (long double)value->integer : value->real;
}

static long double first_allowed(long double bound, bool exclusive, bool whole) {
    if (whole) {
        return exclusive ? floorl(bound) + 1 : ceill(bound);
    }
    double near = (double)bound;
    return near < bound || (exclusive && near == bound) ? nextafter(near, INFINITY) : near;
}

void number_at_least(number_rule *self, const json *bound, bool exclusive) {
    self->least = fmaxl(self->least, first_allowed(exactly(bound), exclusive, self->whole));
}

void number_at_most(number_rule *self, const json *bound, bool exclusive) {
    self->most = fminl(self->most, -first_allowed(-exactly(bound), exclusive, self->whole));
}

typedef struct {
    str whole, fraction; /* the latter does not end in 0 */
} decimal;

scientific number_shortest(builder *build, double magnitude) {
    char text[32];
    int decimals = -1;
    do {
        build_spend(build, PRINT_COST);
        snprintf(text, sizeof text, "%.*e", ++decimals, magnitude);
    } while (strtod(text, NULL) != magnitude && decimals + 1 < DBL_DECIMAL_DIG);
    return (scientific){str_of(arena_format(&build->pool, "%c%.*s", text[0], decimals, text + 2)),
                        (int32_t)strtol(strchr(text, 'e') + 1, NULL, 10)};
}

static decimal decimal_of(builder *build, long double magnitude) {
    int places = 0;
    build_spend(build, PRINT_COST);
    if (magnitude != floorl(magnitude)) {
        scientific shortest = number_shortest(build, (double)fabsl(magnitude));
        places = (int)shortest.digits.len - 1 - shortest.exponent;
    }
    const char *text = arena_format(&build->pool, "%.*Lf", places, fabsl(magnitude));
    size_t whole = strcspn(text, ".");
    return (decimal){{text, whole}, {text + whole + (places > 0), (size_t)places}};
}

static int64_t greatest_divisor(int64_t a, int64_t b) {
    return b == 0 ? a : greatest_divisor(b, a % b);
}

void number_multiple_of(builder *build, number_rule *self, const json *factor) {
    decimal digits = decimal_of(build, exactly(factor));
    int32_t decimals = MAX_OF(self->decimals, (int32_t)digits.fraction.len);
    long double own = roundl(exactly(factor) * powl(10, decimals));
    long double before = (long double)self->multiple * powl(10, decimals - self->decimals);
    if (decimals > MAX_DECIMALS || own > MAX_MULTIPLE || before > MAX_MULTIPLE) {
        build_fail(build, STATUS_LIMIT, "it has too many digits");
        return;
    }
    int64_t a = (int64_t)own, b = (int64_t)before;
    self->multiple = b == 0 ? a : a / greatest_divisor(a, b) * b;
    self->decimals = decimals;
}

/* What the digits after one sign must lie between. */
typedef struct {
    bool possible, has_most;
    decimal least, most;
} magnitudes;

typedef struct {
    const number_rule *rule;
    magnitudes sides[2]; /* without a minus, and with one */
} numbers;

typedef enum { AT_START, AFTER_MINUS, AFTER_ZERO, IN_WHOLE, AFTER_POINT, IN_FRACTION } number_phase;

typedef struct {
    int32_t phase, negative;
    int32_t digits;            /* of the present part, while that still matters */
    int32_t to_least, to_most; /* how the digits so far compare with as many of each bound */
    int32_t multiplied;        /* how many decimals the remainder has taken in */
    /* `scale` is 10 to the power of the fewest further digits that can make a multiple, and `remainder` is that of the
     * digits so far times `scale`. Numbers that go on alike then share a state: 1000 has four, and not a thousand. */
    int64_t scale, remainder;
} progress;

static magnitudes magnitudes_between(builder *build, long double least, long double most, bool possible) {
    /* Nothing smaller fits in the characters, and an exclusive bound of 0 would take a state for each of 324 zeros. */
    least = least > 0 ? fmaxl(least, LEAST_DECIMAL) : least;
    magnitudes side = {.possible = possible && least <= most && least < INFINITY, .has_most = isfinite(most)};
    if (side.possible) {
        side.least = decimal_of(build, fmaxl(least, 0));
        side.most = decimal_of(build, side.has_most ? most : 0);
    }
    return side;
}

int32_t number_compare_digit(int32_t so_far, str digits, int32_t index, char digit) {
    char other = (size_t)index < digits.len ? digits.ptr[index] : '0';
    return so_far != 0 ? so_far : (digit > other) - (digit < other);
}

/* Now the comparisons are those of whole numbers. */
static progress end_whole(const magnitudes *side, progress at) {
    size_t digits = (size_t)at.digits, least = side->least.whole.len, most = side->most.whole.len;
    at.to_least = digits == least ? at.to_least : digits > least ? 1 : -1;
    at.to_most = side->has_most && digits == most ? at.to_most : -1;
    at.digits = 0;
    at.phase = AFTER_POINT;
    return at;
}

static bool add_whole_digit(const magnitudes *side, progress *at, char digit) {
    at->phase = at->phase != IN_WHOLE && digit == '0' ? AFTER_ZERO : IN_WHOLE;
    at->to_least = number_compare_digit(at->to_least, side->least.whole, at->digits, digit);
    at->to_most = side->has_most ? number_compare_digit(at->to_most, side->most.whole, at->digits, digit) : -1;
    int32_t past_least = (int32_t)side->least.whole.len + 1;
    at->digits = side->has_most ? at->digits + 1 : MIN_OF(at->digits + 1, past_least);
    at->to_least = at->digits >= past_least ? 1 : at->to_least;
    return !side->has_most || (size_t)at->digits <= side->most.whole.len;
}

static bool add_fraction_digit(const magnitudes *side, progress *at, char digit) {
    at->phase = IN_FRACTION;
    at->to_least = number_compare_digit(at->to_least, side->least.fraction, at->digits, digit);
    at->to_most = number_compare_digit(at->to_most, side->most.fraction, at->digits, digit);
    size_t matter = MAX_OF(at->to_least ? 0 : side->least.fraction.len, at->to_most ? 0 : side->most.fraction.len);
    at->digits = MIN_OF(at->digits + 1, (int32_t)matter);
    return at->to_least >= 0 && at->to_most <= 0;
}

static void add_to_remainder(progress *at, int64_t multiple, int digit) {
    at->remainder *= at->scale == 1 ? 10 : 1;
    at->scale = MAX_OF(at->scale / 10, 1);
    at->remainder = (at->remainder + digit * at->scale) % multiple;
    while (at->remainder != 0 && multiple - at->remainder >= at->scale) {
        at->remainder = at->remainder * 10 % multiple;
        at->scale *= 10;
    }
}

/* Whether the digits so far are a multiple, with zeros for the decimals that they lack. */
static bool is_multiple(const number_rule *rule, progress at) {
    for (int32_t i = at.multiplied; i < rule->decimals; i++) {
        add_to_remainder(&at, rule->multiple, 0);
    }
    return at.scale == 1;
}

static bool add_digit(const numbers *self, progress *at, char digit) {
    const magnitudes *side = &self->sides[at->negative];
    const number_rule *rule = self->rule;
    bool in_fraction = at->phase >= AFTER_POINT;
    if (!side->possible || at->phase == AFTER_ZERO) {
        return false;
    }
    if (rule->multiple && (!in_fraction || at->multiplied < rule->decimals)) {
        add_to_remainder(at, rule->multiple, digit - '0');
        at->multiplied += in_fraction;
    } else if (rule->multiple && digit != '0') {
        return false;
    }
    return in_fraction ? add_fraction_digit(side, at, digit) : add_whole_digit(side, at, digit);
}

static bool may_end(const numbers *self, progress at) {
    bool reaches_least =
        at.to_least > 0 || (at.to_least == 0 && (size_t)at.digits >= self->sides[at.negative].least.fraction.len);
    return is_multiple(self->rule, at) && reaches_least && at.to_most <= 0;
}

static bool visit_progress(void *context, dfa_explorer *explorer, str key) {
    const numbers *self = context;
    progress at = *(const progress *)key.ptr;
    bool whole_may_end = at.phase == AFTER_ZERO || at.phase == IN_WHOLE;
    progress ended = whole_may_end ? end_whole(&self->sides[at.negative], at) : at;
    if (at.phase == AT_START && self->sides[1].possible) {
        progress minus = {.phase = AFTER_MINUS, .negative = 1, .scale = 1};
        dfa_add_edge(explorer, (interval){'-', '-'}, MAP_KEY(minus));
    }
    if (whole_may_end && !self->rule->whole && ended.to_least >= 0 && ended.to_most <= 0) {
        dfa_add_edge(explorer, (interval){'.', '.'}, MAP_KEY(ended));
    }
    for (int32_t digit = '0'; digit <= '9'; digit++) {
        progress next = at;
        if (add_digit(self, &next, (char)digit)) {
            dfa_add_edge(explorer, (interval){digit, digit}, MAP_KEY(next));
        }
    }
    return (whole_may_end || at.phase == IN_FRACTION) && may_end(self, ended);
}

static const dfa *decimal_automaton(builder *build, const number_rule *rule) {
    numbers self = {rule,
                    {magnitudes_between(build, rule->least, rule->most, rule->most >= 0),
                     magnitudes_between(build, -rule->most, -rule->least, rule->least < 0)}};
    progress start = {.scale = 1};
    return dfa_explore(build, MAP_KEY(start), visit_progress, &self);
}

int32_t number_emit(builder *build, const number_rule *rule, int32_t next) {
    interval length = {0, rule->whole ? INTEGER_MAX_CHARACTERS : NUMBER_MAX_CHARACTERS};
    if (rule->whole || rule->multiple) {
        return dfa_emit(build, decimal_automaton(build, rule), length, SPELT_IN_ASCII, next);
    }
    if (rule->least == -INFINITY && rule->most == INFINITY) {
        return dfa_emit(build, regex_compile(build, str_of(ANY_NUMBER)), length, SPELT_IN_ASCII, next);
    }
    int32_t plain = dfa_emit(build, decimal_automaton(build, rule), length, SPELT_IN_ASCII, next);
    return build_fork(build, plain,
                      dfa_emit(build, number_scientific_automaton(build, rule), length, SPELT_IN_ASCII, next));
}

bool number_obeys(builder *build, const number_rule *rule, const json *value) {
    long double number = exactly(value);
    if (number < rule->least || number > rule->most || (rule->whole && number != floorl(number))) {
        return false;
    }
    return !rule->multiple || (decimal_of(build, number).fraction.len <= (size_t)rule->decimals &&
                               fmodl(roundl(number * powl(10, rule->decimals)), (long double)rule->multiple) == 0);
}

str number_rule_key(builder *build, const number_rule *rule) {
    build_spend(build, PRINT_COST);
    return str_of(arena_format(&build->pool, "%La %La %lld %d %d", rule->least, rule->most, (long long)rule->multiple,
                               rule->decimals, rule->whole));
}
