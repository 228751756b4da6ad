#include "lib/text/jinja/operators.h"

#include <math.h>
#include <string.h>

#include "lib/text/jinja/text.h"

static int order_numbers(jinja_value left, jinja_value right) {
    /* Wide enough for every integer. */
    long double a = left.type == JINJA_REAL ? left.real : (long double)left.integer;
    long double b = right.type == JINJA_REAL ? right.real : (long double)right.integer;
    return isunordered(a, b) ? JINJA_UNORDERED : (a > b) - (a < b);
}

/* How many items at the start are equal. */
static size_t common_items(jinja_run *run, jinja_value left, jinja_value right) {
    size_t same = 0;
    while (same < left.count && same < right.count && !run->error &&
           jinja_equal(run, jinja_item(left, same), jinja_item(right, same))) {
        same++;
    }
    return same;
}

static bool equal_dicts(jinja_run *run, const jinja_dict *left, const jinja_dict *right) {
    for (const jinja_entry *entry = left->first; entry; entry = entry->next) {
        const jinja_value *other = jinja_dict_find(run, right, entry->key);
        if (!other || !jinja_equal(run, entry->value, *other)) {
            return false;
        }
    }
    return left->count == right->count;
}

bool jinja_equal(jinja_run *run, jinja_value left, jinja_value right) {
    if (left.type == JINJA_STRING && right.type == JINJA_STRING) {
        return left.count == right.count && jinja_spend_bytes(run, left.count) &&
               str_equal(jinja_text(left), jinja_text(right));
    }
    if (!jinja_enter(run)) {
        return false;
    }
    bool equal = left.type == right.type;
    if (jinja_is_number(left) && jinja_is_number(right)) {
        equal = order_numbers(left, right) == 0;
    } else if (equal && (jinja_is_indexable(left) || left.type == JINJA_VIEW)) {
        equal = left.count == right.count && common_items(run, left, right) == left.count;
    } else if (equal && left.type == JINJA_DICT) {
        equal = left.dict == right.dict || equal_dicts(run, left.dict, right.dict);
    } else if (equal && left.type != JINJA_NONE && left.type != JINJA_UNDEFINED) {
        equal = left.bytes == right.bytes;
    }
    jinja_leave(run);
    return equal;
}

static jinja_value fail_operands(jinja_run *run, const char *verb, jinja_value left, jinja_value right) {
    if (left.type == JINJA_UNDEFINED || right.type == JINJA_UNDEFINED) {
        return jinja_fail_type(run, "cannot compute with", left.type == JINJA_UNDEFINED ? left : right);
    }
    return jinja_fail(run, "cannot %s %s and %s", verb, jinja_type_name(left), jinja_type_name(right));
}

int jinja_order(jinja_run *run, jinja_value left, jinja_value right) {
    if (!jinja_enter(run)) {
        return 0;
    }
    size_t shorter = MIN_OF(left.count, right.count);
    int sign = (left.count > right.count) - (left.count < right.count);
    if (jinja_is_number(left) && jinja_is_number(right)) {
        sign = order_numbers(left, right);
    } else if (left.type == right.type && left.type == JINJA_STRING) {
        /* UTF-8 sorts as its code points do. */
        int bytes = memcmp(jinja_text(left).ptr, jinja_text(right).ptr, shorter);
        jinja_spend_bytes(run, shorter);
        sign = bytes ? (bytes > 0) - (bytes < 0) : sign;
    } else if (left.type == right.type && (left.type == JINJA_LIST || left.type == JINJA_TUPLE)) {
        size_t same = common_items(run, left, right);
        sign = same < shorter ? jinja_order(run, jinja_item(left, same), jinja_item(right, same)) : sign;
    } else {
        fail_operands(run, "compare", left, right);
    }
    jinja_leave(run);
    return sign;
}

static bool contains(jinja_run *run, jinja_value container, jinja_value item) {
    if (container.type == JINJA_STRING) {
        str needle = jinja_text(jinja_expect_string(run, item));
        return jinja_find(run, jinja_text(container), needle, 0) != JINJA_NOT_FOUND;
    }
    if (container.type == JINJA_DICT) {
        return jinja_dict_find(run, container.dict, item) != NULL;
    }
    jinja_value list = jinja_iterate(run, container);
    for (size_t i = 0; i < list.count && jinja_spend(run, 1); i++) {
        if (jinja_equal(run, jinja_item(list, i), item)) {
            return true;
        }
    }
    return false;
}

/* Returns true on overflow. */
static bool raise_to_power(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent /= 2) {
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base))) {
            return true;
        }
    }
    return false;
}

static jinja_value integer_arithmetic(jinja_run *run, jinja_operator operation, int64_t left, int64_t right) {
    int64_t result = 0;
    bool overflow;
    if (operation == JINJA_ADD) {
        overflow = __builtin_add_overflow(left, right, &result);
    } else if (operation == JINJA_SUBTRACT) {
        overflow = __builtin_sub_overflow(left, right, &result);
    } else if (operation == JINJA_MULTIPLY) {
        overflow = __builtin_mul_overflow(left, right, &result);
    } else if (operation == JINJA_POWER) {
        overflow = raise_to_power(left, right, &result);
    } else if (right == -1) {
        /* C's division traps on the most negative integer. */
        overflow = operation == JINJA_FLOOR_DIVIDE && __builtin_sub_overflow(0, left, &result);
    } else {
        bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
        result = operation == JINJA_MODULO ? left % right + rounded_up * right : left / right - rounded_up;
        overflow = false;
    }
    return overflow ? jinja_fail(run, "an integer does not fit 64 bits") : jinja_integer(result);
}

static double real_modulo(double left, double right) {
    double rest = fmod(left, right);
    if (rest == 0) {
        return copysign(0, right);
    }
    return (rest < 0) != (right < 0) ? rest + right : rest;
}

static double real_arithmetic(jinja_operator operation, double left, double right) {
    switch (operation) {
    case JINJA_ADD:
        return left + right;
    case JINJA_SUBTRACT:
        return left - right;
    case JINJA_MULTIPLY:
        return left * right;
    case JINJA_DIVIDE:
        return left / right;
    case JINJA_FLOOR_DIVIDE:
        return copysign(round((left - real_modulo(left, right)) / right), left / right);
    case JINJA_MODULO:
        return real_modulo(left, right);
    default:
        return pow(left, right);
    }
}

static jinja_value arithmetic(jinja_run *run, jinja_operator operation, jinja_value left, jinja_value right) {
    bool divides = operation == JINJA_DIVIDE || operation == JINJA_FLOOR_DIVIDE || operation == JINJA_MODULO;
    bool inverts = operation == JINJA_POWER && jinja_number(right) < 0;
    if ((divides && !jinja_truth(right)) || (inverts && !jinja_truth(left))) {
        return jinja_fail(run, "division by zero");
    }
    bool exact = jinja_is_integer(left) && jinja_is_integer(right) && operation != JINJA_DIVIDE && !inverts;
    jinja_value result = exact ? integer_arithmetic(run, operation, left.integer, right.integer)
                               : jinja_real(real_arithmetic(operation, jinja_number(left), jinja_number(right)));
    result.from_request = left.from_request || right.from_request;
    return result;
}

static bool can_grow(jinja_value value) {
    return value.type == JINJA_STRING || value.type == JINJA_LIST || value.type == JINJA_TUPLE;
}

static jinja_value add_sequences(jinja_run *run, jinja_value left, jinja_value right) {
    bool markup = left.markup || right.markup;
    jinja_value sum = markup ? jinja_escape(run, left) : left;
    jinja_append(run, &sum, markup ? jinja_escape(run, right) : right);
    sum.markup = markup;
    return sum;
}

static jinja_value repeat(jinja_run *run, jinja_value unit, int64_t times) {
    jinja_value out = JINJA_EMPTY(unit.type);
    for (; times > 0 && !run->error; times /= 2) {
        if (times % 2) {
            jinja_append(run, &out, unit);
        }
        if (times > 1) {
            jinja_append(run, &unit, unit);
        }
    }
    return out;
}

static jinja_value combine(jinja_run *run, jinja_operator operation, jinja_value left, jinja_value right) {
    static const char *const verbs[] = {
        [JINJA_ADD] = "add",
        [JINJA_SUBTRACT] = "subtract",
        [JINJA_MULTIPLY] = "multiply",
        [JINJA_DIVIDE] = "divide",
        [JINJA_FLOOR_DIVIDE] = "divide",
        [JINJA_MODULO] = "divide",
        [JINJA_POWER] = "take a power of",
    };
    if (jinja_is_number(left) && jinja_is_number(right)) {
        return arithmetic(run, operation, left, right);
    }
    if (operation == JINJA_ADD && can_grow(left) && left.type == right.type) {
        return add_sequences(run, left, right);
    }
    if (operation == JINJA_MULTIPLY && can_grow(left) && jinja_is_integer(right)) {
        return repeat(run, left, right.integer);
    }
    if (operation == JINJA_MULTIPLY && can_grow(right) && jinja_is_integer(left)) {
        return repeat(run, right, left.integer);
    }
    if (operation == JINJA_MODULO && left.type == JINJA_STRING) {
        return jinja_format_percent(run, left, right);
    }
    return fail_operands(run, verbs[operation], left, right);
}

jinja_value jinja_operate(jinja_run *run, jinja_operator operation, jinja_value left, jinja_value right) {
    switch (operation) {
    case JINJA_CONCATENATE:
        left = jinja_str(run, left);
        jinja_append(run, &left, jinja_str(run, right));
        return left;
    case JINJA_EQUAL:
    case JINJA_NOT_EQUAL:
        return jinja_bool(jinja_equal(run, left, right) == (operation == JINJA_EQUAL));
    case JINJA_IN:
    case JINJA_NOT_IN:
        return jinja_bool(contains(run, right, left) == (operation == JINJA_IN));
    case JINJA_LESS:
        return jinja_bool(jinja_order(run, left, right) < 0);
    case JINJA_LESS_OR_EQUAL:
        return jinja_bool(jinja_order(run, left, right) <= 0);
    case JINJA_GREATER:
        return jinja_bool(jinja_order(run, right, left) < 0);
    case JINJA_GREATER_OR_EQUAL:
        return jinja_bool(jinja_order(run, right, left) <= 0);
    default:
        return combine(run, operation, left, right);
    }
}

jinja_value jinja_negate(jinja_run *run, jinja_value number) {
    return jinja_is_number(number) ? arithmetic(run, JINJA_MULTIPLY, number, jinja_integer(-1))
                                   : jinja_fail_type(run, "cannot negate", number);
}
