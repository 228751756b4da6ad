/* Jinja's tests, as in `x is string`. */
#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/operators.h"

#define TYPE(name) (1 << JINJA_##name)

/* Jinja asks what a value can do, and an undefined value lets itself be measured, looped over and called. */
enum {
    NUMBERS = TYPE(BOOL) | TYPE(INTEGER) | TYPE(REAL),
    SEQUENCES = TYPE(UNDEFINED) | TYPE(STRING) | TYPE(LIST) | TYPE(TUPLE) | TYPE(RANGE) | TYPE(DICT),
    ITERABLES = SEQUENCES | TYPE(VIEW) | TYPE(GENERATOR) | TYPE(LOOP),
    CALLABLES = TYPE(UNDEFINED) | TYPE(LOOP) | TYPE(MACRO) | TYPE(FUNCTION) | TYPE(METHOD),
};

static jinja_value has_type(const jinja_call *call) {
    return jinja_bool(call->variant & (1 << call->subject.type));
}

static jinja_value is_bool(const jinja_call *call) {
    return jinja_bool(call->subject.type == JINJA_BOOL && call->subject.integer == call->variant);
}

static jinja_value leaves_remainder(const jinja_call *call) {
    jinja_value divisor = call->given[0].type == JINJA_ABSENT ? jinja_integer(2) : call->given[0];
    jinja_value remainder = jinja_operate(call->run, JINJA_MODULO, call->subject, divisor);
    return jinja_bool(jinja_equal(call->run, remainder, jinja_integer(call->variant)));
}

static jinja_value compares(const jinja_call *call) {
    return jinja_operate(call->run, (jinja_operator)call->variant, call->subject, call->given[0]);
}

static jinja_value is_same(const jinja_call *call) {
    jinja_value left = call->subject;
    jinja_value right = call->given[0];
    return jinja_bool(left.type == right.type && left.type != JINJA_UNDEFINED && left.count == right.count &&
                      left.integer == right.integer);
}

static const jinja_builtin tests[] = {
    {"!=", compares, JINJA_NOT_EQUAL, "other", 1},
    {"<", compares, JINJA_LESS, "other", 1},
    {"<=", compares, JINJA_LESS_OR_EQUAL, "other", 1},
    {"==", compares, JINJA_EQUAL, "other", 1},
    {">", compares, JINJA_GREATER, "other", 1},
    {">=", compares, JINJA_GREATER_OR_EQUAL, "other", 1},
    {"boolean", has_type, TYPE(BOOL), "", 0},
    {"callable", has_type, CALLABLES, "", 0},
    {"defined", has_type, ~TYPE(UNDEFINED), "", 0},
    {"divisibleby", leaves_remainder, 0, "num", 1},
    {"eq", compares, JINJA_EQUAL, "other", 1},
    {"equalto", compares, JINJA_EQUAL, "other", 1},
    {"even", leaves_remainder, 0, "", 0},
    {"false", is_bool, false, "", 0},
    {"float", has_type, TYPE(REAL), "", 0},
    {"ge", compares, JINJA_GREATER_OR_EQUAL, "other", 1},
    {"greaterthan", compares, JINJA_GREATER, "other", 1},
    {"gt", compares, JINJA_GREATER, "other", 1},
    {"in", compares, JINJA_IN, "seq", 1},
    {"integer", has_type, TYPE(INTEGER), "", 0},
    {"iterable", has_type, ITERABLES, "", 0},
    {"le", compares, JINJA_LESS_OR_EQUAL, "other", 1},
    {"lessthan", compares, JINJA_LESS, "other", 1},
    {"lt", compares, JINJA_LESS, "other", 1},
    {"mapping", has_type, TYPE(DICT), "", 0},
    {"ne", compares, JINJA_NOT_EQUAL, "other", 1},
    {"none", has_type, TYPE(NONE), "", 0},
    {"number", has_type, NUMBERS, "", 0},
    {"odd", leaves_remainder, 1, "", 0},
    {"sameas", is_same, 0, "other", 1},
    {"sequence", has_type, SEQUENCES, "", 0},
    {"string", has_type, TYPE(STRING), "", 0},
    {"true", is_bool, true, "", 0},
    {"undefined", has_type, TYPE(UNDEFINED), "", 0},
};

const jinja_builtin *jinja_find_test(str name) {
    return jinja_find_in(tests, COUNT_OF(tests), name);
}
