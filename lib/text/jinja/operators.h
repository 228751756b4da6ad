/* Python's operators on template values. Integers have 64 bits, and overflow fails the run. */
#pragma once

#include "lib/text/jinja/value.h"

typedef enum {
    JINJA_ADD,
    JINJA_SUBTRACT,
    JINJA_MULTIPLY,
    JINJA_DIVIDE,
    JINJA_FLOOR_DIVIDE,
    JINJA_MODULO,
    JINJA_POWER,
    JINJA_CONCATENATE,
    JINJA_EQUAL,
    JINJA_NOT_EQUAL,
    JINJA_LESS,
    JINJA_LESS_OR_EQUAL,
    JINJA_GREATER,
    JINJA_GREATER_OR_EQUAL,
    JINJA_IN,
    JINJA_NOT_IN,
} jinja_operator;

enum { JINJA_UNORDERED = 2 };

jinja_value jinja_operate(jinja_run *run, jinja_operator operation, jinja_value left, jinja_value right);
jinja_value jinja_negate(jinja_run *run, jinja_value number);
bool jinja_equal(jinja_run *run, jinja_value left, jinja_value right);
/* -1, 0 or 1, or JINJA_UNORDERED for NaN. Types that have no order fail the run. */
int jinja_order(jinja_run *run, jinja_value left, jinja_value right);
