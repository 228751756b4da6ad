/* Jinja's filters of text, numbers and single values. */
#include <errno.h>
#include <math.h>
#include <string.h>

#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/operators.h"
#include "lib/text/jinja/text.h"

static jinja_value subject_text(const jinja_call *call) {
    return jinja_str(call->run, call->subject);
}

static jinja_value fall_back(const jinja_call *call) {
    if (call->subject.type != JINJA_UNDEFINED && (!jinja_truth(call->given[1]) || jinja_truth(call->subject))) {
        return call->subject;
    }
    return call->given[0].type == JINJA_ABSENT ? JINJA_LITERAL("") : call->given[0];
}

static jinja_value trim(const jinja_call *call) {
    return jinja_strip(call->run, subject_text(call), call->given[0], JINJA_BOTH);
}

static jinja_value change_case(const jinja_call *call) {
    return jinja_change_case(call->run, subject_text(call), (jinja_case)call->variant);
}

static jinja_value replace(const jinja_call *call) {
    str old = jinja_text(jinja_str(call->run, call->given[0]));
    jinja_value replacement = jinja_str(call->run, call->given[1]);
    return jinja_replace(call->run, subject_text(call), old, replacement, jinja_integer_or(call, 2, -1));
}

static jinja_value mark_safe(const jinja_call *call) {
    jinja_value text = subject_text(call);
    text.markup = true;
    return text;
}

static jinja_value escape(const jinja_call *call) {
    return jinja_escape(call->run, subject_text(call));
}

static jinja_value format(const jinja_call *call) {
    return jinja_format_percent(call->run, subject_text(call), jinja_positional_tuple(call));
}

static jinja_value indent(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_value margin = jinja_indentation(run, jinja_is_given(call->given[0]) ? call->given[0] : jinja_integer(4));
    jinja_value text = jinja_expect_string(run, call->subject);
    jinja_append(run, &text, JINJA_LITERAL("\n"));
    jinja_value lines = jinja_split_lines(run, text, false);
    jinja_value out = JINJA_LITERAL("");
    for (size_t i = 0; i < lines.count && !run->error; i++) {
        jinja_value line = jinja_item(lines, i);
        jinja_append(run, &out, i ? JINJA_LITERAL("\n") : JINJA_LITERAL(""));
        if (i ? line.count || jinja_truth(call->given[2]) : jinja_truth(call->given[1])) {
            jinja_append(run, &out, margin);
        }
        jinja_append(run, &out, line);
    }
    return out;
}

static jinja_value to_json(const jinja_call *call) {
    return jinja_dump_json(call->run, call->subject, jinja_truth(call->given[0]), call->given[1], call->given[2],
                           jinja_truth(call->given[3]));
}

/* An integer or a float, or none if the text is neither. */
static jinja_value read_number(jinja_run *run, jinja_value string) {
    str text = jinja_text(jinja_strip(run, string, JINJA_EMPTY(JINJA_ABSENT), JINJA_BOTH));
    jinja_value number = JINJA_EMPTY(JINJA_NONE);
    if (text.len == 0 || !jinja_spend(run, text.len)) {
        return number;
    }
    char *digits = str_copy(text);
    char *end;
    errno = 0;
    int64_t integer = strtoll(digits, &end, 10);
    if (end == digits + text.len && !errno) {
        number = jinja_integer(integer);
    } else if (!strpbrk(digits, "xX(")) {
        double real = strtod(digits, &end);
        number = end == digits + text.len ? jinja_real(real) : number;
    }
    free(digits);
    return number;
}

static jinja_value to_number(const jinja_call *call) {
    jinja_value number = call->subject.type == JINJA_STRING ? read_number(call->run, call->subject) : call->subject;
    bool to_integer = call->variant == JINJA_INTEGER;
    if (number.type == JINJA_UNDEFINED) {
        return jinja_fail_type(call->run, "cannot make a number of", number);
    }
    if (!jinja_is_number(number) || (to_integer && isnan(jinja_number(number)))) {
        if (call->given[0].type != JINJA_ABSENT) {
            return call->given[0];
        }
        number = jinja_integer(0);
    }
    if (!to_integer) {
        number = jinja_real(jinja_number(number));
    } else if (jinja_is_integer(number)) {
        number = jinja_integer(number.integer);
    } else if (fabs(number.real) < 0x1p63) {
        number = jinja_integer((int64_t)number.real);
    } else {
        return jinja_fail(call->run, "an integer does not fit 64 bits");
    }
    number.from_request = call->subject.slab ? call->subject.count && jinja_byte_from_request(call->subject, 0)
                                             : call->subject.from_request;
    return number;
}

static jinja_value absolute(const jinja_call *call) {
    jinja_value negated = jinja_negate(call->run, call->subject);
    return call->run->error || !signbit(jinja_number(negated)) ? negated : jinja_negate(call->run, negated);
}

static const jinja_builtin filters[] = {
    {"abs", absolute, 0, "", 0},
    {"capitalize", change_case, JINJA_CAPITALIZE, "", 0},
    {"d", fall_back, 0, "default_value boolean", 0},
    {"default", fall_back, 0, "default_value boolean", 0},
    {"e", escape, 0, "", 0},
    {"escape", escape, 0, "", 0},
    {"float", to_number, JINJA_REAL, "default", 0},
    {"format", format, 0, NULL, 0},
    {"indent", indent, 0, "width first blank", 0},
    {"int", to_number, JINJA_INTEGER, "default", 0},
    {"lower", change_case, JINJA_LOWER, "", 0},
    {"replace", replace, 0, "old new count", 2},
    {"safe", mark_safe, 0, "", 0},
    {"string", subject_text, 0, "", 0},
    {"title", change_case, JINJA_TITLE_WORDS, "", 0},
    {"tojson", to_json, 0, "ensure_ascii indent separators sort_keys", 0},
    {"trim", trim, 0, "chars", 0},
    {"upper", change_case, JINJA_UPPER, "", 0},
};

const jinja_builtin *jinja_find_filter(str name) {
    const jinja_builtin *filter = jinja_find_in(filters, COUNT_OF(filters), name);
    return filter ? filter : jinja_find_list_filter(name);
}
