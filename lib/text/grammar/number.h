/* The numbers that a schema's bounds and `multipleOf` leave, as an automaton over their digits. Private to the
 * compiler. */
#pragma once

#include "lib/base/json.h"
#include "lib/text/grammar/dfa.h"

/* number_rule_of gives one that takes every number, or every integer. */
typedef struct {
    long double least, most; /* both allowed; wide enough for any int64_t */
    int64_t multiple;        /* of 10 to the power of -decimals; 0 for none */
    int32_t decimals;
    bool whole;
} number_rule;

number_rule number_rule_of(bool whole);
void number_at_least(number_rule *self, const json *bound, bool exclusive);
void number_at_most(number_rule *self, const json *bound, bool exclusive);
void number_multiple_of(builder *build, number_rule *self, const json *factor);

/* The nodes that read such a number. An integer or a multiple has no exponent. */
int32_t number_emit(builder *build, const number_rule *rule, int32_t next);
bool number_obeys(builder *build, const number_rule *rule, const json *value);
/* The same text for the same rule. */
str number_rule_key(builder *build, const number_rule *rule);

/* Between number.c and scientific.c. */

typedef struct {
    str digits;       /* the first and the last are not 0 */
    int32_t exponent; /* of the first */
} scientific;

/* The fewest digits that are read as this positive double. */
scientific number_shortest(builder *build, double magnitude);
/* How a text compares with `digits`, padded with zeros, given how its first `index` digits did. */
int32_t number_compare_digit(int32_t so_far, str digits, int32_t index, char digit);
const dfa *number_scientific_automaton(builder *build, const number_rule *rule);
