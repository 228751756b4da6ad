/* The global functions of Jinja and of transformers. */
#include <string.h>
#include <time.h>

#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/text.h"

enum { MAX_RANGE = 100000 /* as in Jinja's sandbox */, MAX_MESSAGE_BYTES = 1000, MAX_DATE_BYTES = 1000 };

static jinja_value make_range(const jinja_call *call) {
    bool has_start = call->given[1].type != JINJA_ABSENT;
    int64_t start = has_start ? jinja_expect_integer(call->run, call->given[0]) : 0;
    int64_t stop = jinja_expect_integer(call->run, call->given[has_start]);
    int64_t step = jinja_integer_or(call, 2, 1);
    if (step == 0 || step > INT32_MAX || step < -INT32_MAX) {
        return jinja_fail(call->run, "a range's step must fit 32 bits, and cannot be zero");
    }
    int64_t low = step > 0 ? start : stop;
    int64_t high = step > 0 ? stop : start;
    uint64_t count = low < high ? ((uint64_t)high - (uint64_t)low - 1) / (uint64_t)llabs(step) + 1 : 0;
    if (count > MAX_RANGE) {
        return jinja_fail(call->run, "a range is longer than the limit of %d numbers", MAX_RANGE);
    }
    return (jinja_value){.type = JINJA_RANGE, .integer = start, .stride = (int32_t)step, .count = count};
}

static void put_pairs(jinja_run *run, jinja_dict *dict, jinja_value source) {
    jinja_value pairs =
        source.type == JINJA_DICT ? jinja_dict_list(run, source.dict, JINJA_PAIRS) : jinja_iterate(run, source);
    for (size_t i = 0; i < pairs.count && jinja_spend(run, 1); i++) {
        jinja_value pair = jinja_iterate(run, jinja_item(pairs, i));
        if (pair.count == 2) {
            jinja_dict_put(run, dict, jinja_item(pair, 0), jinja_item(pair, 1));
        } else {
            jinja_fail(run, "a dict is made from pairs");
        }
    }
}

static jinja_value make_dict(const jinja_call *call) {
    jinja_value dict = jinja_dict_new(call->run, (jinja_type)call->variant);
    size_t positional = jinja_count_positional(call->arguments);
    if (positional > 1) {
        return jinja_fail(call->run, "a dict is made from at most one positional argument");
    }
    if (positional) {
        put_pairs(call->run, dict.dict, call->arguments.items[0].value);
    }
    jinja_put_keywords(call, dict.dict);
    return dict;
}

static jinja_value raise_exception(const jinja_call *call) {
    str message = str_excerpt(jinja_text(jinja_str(call->run, call->given[0])), MAX_MESSAGE_BYTES);
    return jinja_fail(call->run, "%.*s", STR_ARG(message));
}

static jinja_value strftime_now(const jinja_call *call) {
    jinja_value format = jinja_expect_string(call->run, call->given[0]);
    time_t now = time(NULL);
    struct tm local;
    localtime_r(&now, &local);
    /* Python's `now` has no time zone to print. */
    local.tm_isdst = -1;
    local.tm_zone = "";
    /* The space tells an empty date from one that does not fit. */
    char *pattern = str_format(" %.*s", STR_ARG(str_excerpt(jinja_text(format), MAX_DATE_BYTES)));
    char date[MAX_DATE_BYTES];
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    size_t length = strftime(date, sizeof date, pattern, &local);
#pragma GCC diagnostic pop
    free(pattern);
    if (length == 0 || format.count > MAX_DATE_BYTES || !jinja_spend(call->run, MAX_DATE_BYTES)) {
        return jinja_fail(call->run, "a date is longer than the limit of %d bytes", MAX_DATE_BYTES);
    }
    bool from_request = false;
    for (size_t at = 0; at < format.count; at++) {
        from_request = from_request || jinja_byte_from_request(format, at);
    }
    jinja_value text = JINJA_LITERAL("");
    jinja_write(call->run, &text, (str){date + 1, length - 1}, from_request);
    return text;
}

const jinja_builtin *jinja_find_function(str name) {
    static const jinja_builtin functions[] = {
        {"dict", make_dict, JINJA_DICT, NULL, 0},
        {"namespace", make_dict, JINJA_NAMESPACE, NULL, 0},
        {"raise_exception", raise_exception, 0, "message", 1},
        {"range", make_range, 0, "start stop step", 1},
        {"strftime_now", strftime_now, 0, "format", 1},
    };
    return jinja_find_in(functions, COUNT_OF(functions), name);
}
