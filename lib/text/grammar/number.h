/* The numbers that a schema's bounds and `multipleOf` leave, as an automaton over their digits. Private to the
 * compiler. */
#pragma once

#include "lib/base/json.h"
#include "lib/text/grammar/dfa.h"

enum { NUMBER_MAX_CHARACTERS = 32, INTEGER_MAX_CHARACTERS = 20 };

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

/* Only a number without bounds or a multiple may have an exponent. */
const dfa *number_automaton(builder *build, const number_rule *rule);
bool number_obeys(builder *build, const number_rule *rule, const json *value);
/* The same text for the same rule. */
str number_rule_key(builder *build, const number_rule *rule);
