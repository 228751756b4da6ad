/* Jinja's filters of lists and dicts. Those that are lazy in Jinja do their work at once here. */
#include <string.h>

#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/operators.h"
#include "lib/text/jinja/text.h"

enum { REJECTS = 1, BY_ATTRIBUTE = 2, MAX_INDEX_DIGITS = 9 };

static jinja_value subject_items(const jinja_call *call) {
    return jinja_iterate(call->run, call->subject);
}

static jinja_value index_or_key(jinja_value part) {
    int64_t index = 0;
    for (size_t at = 0; at < part.count; at++) {
        if (part.bytes[at] < '0' || part.bytes[at] > '9' || at == MAX_INDEX_DIGITS) {
            return part;
        }
        index = index * 10 + part.bytes[at] - '0';
    }
    return part.count ? jinja_integer(index) : part;
}

/* `path` is an index, text such as "function.name", or not given. `fallback` replaces what is undefined. */
static jinja_value follow(jinja_run *run, jinja_value item, jinja_value path, jinja_value fallback) {
    for (size_t begin = 0; jinja_is_given(path) && begin <= path.count && jinja_spend(run, 1);) {
        jinja_value key = path;
        size_t end = path.count;
        if (path.type == JINJA_STRING) {
            size_t dot = jinja_find(run, jinja_text(path), STR("."), begin);
            end = MIN_OF(dot, end);
            key = index_or_key(jinja_substring(path, begin, end));
        }
        item = jinja_member(run, item, key, false);
        item = item.type == JINJA_UNDEFINED && jinja_is_given(fallback) ? fallback : item;
        begin = end + 1;
    }
    return item;
}

/* What each item is compared or printed by. */
static jinja_value keys_of(jinja_run *run, jinja_value list, jinja_value path, bool keep_case) {
    jinja_value keys = JINJA_EMPTY(JINJA_LIST);
    for (size_t i = 0; i < list.count && !run->error; i++) {
        jinja_value key = follow(run, jinja_item(list, i), path, JINJA_EMPTY(JINJA_ABSENT));
        jinja_push(run, &keys, key.type == JINJA_STRING && !keep_case ? jinja_change_case(run, key, JINJA_LOWER) : key);
    }
    return keys;
}

static jinja_value reversed(jinja_run *run, jinja_value sequence) {
    jinja_value absent = JINJA_EMPTY(JINJA_ABSENT);
    sequence.type = sequence.type == JINJA_VIEW ? JINJA_LIST : sequence.type;
    return jinja_slice(run, sequence, absent, absent, jinja_integer(-1));
}

static jinja_value length(const jinja_call *call) {
    return jinja_integer((int64_t)jinja_length(call->run, call->subject));
}

static jinja_value to_list(const jinja_call *call) {
    jinja_value list = JINJA_EMPTY(JINJA_LIST);
    jinja_append(call->run, &list, subject_items(call));
    return list;
}

static jinja_value first(const jinja_call *call) {
    if (call->subject.type != JINJA_GENERATOR) {
        return jinja_index(call->run, call->subject.type == JINJA_STRING ? call->subject : subject_items(call), 0);
    }
    jinja_value absent = JINJA_EMPTY(JINJA_ABSENT);
    jinja_value *remaining = call->subject.remaining;
    jinja_value item = jinja_index(call->run, *remaining, 0);
    *remaining = jinja_slice(call->run, *remaining, jinja_integer(1), absent, absent);
    return item;
}

static jinja_value last(const jinja_call *call) {
    if (call->subject.type == JINJA_GENERATOR) {
        return jinja_fail_type(call->run, "cannot take the last item of", call->subject);
    }
    return jinja_index(call->run, call->subject.type == JINJA_STRING ? call->subject : subject_items(call), -1);
}

static jinja_value reverse(const jinja_call *call) {
    if (call->subject.type == JINJA_STRING) {
        return reversed(call->run, call->subject);
    }
    jinja_value list = reversed(call->run, subject_items(call));
    return call->subject.type == JINJA_GENERATOR ? list : jinja_generator(call->run, list);
}

static jinja_value join(const jinja_call *call) {
    jinja_value list = subject_items(call);
    if (jinja_is_given(call->given[1])) {
        list = keys_of(call->run, list, call->given[1], true);
    }
    return jinja_join(call->run, list, jinja_str(call->run, call->given[0]));
}

static jinja_value subject_pairs(const jinja_call *call) {
    if (call->subject.type == JINJA_DICT) {
        return jinja_dict_list(call->run, call->subject.dict, JINJA_PAIRS);
    }
    jinja_fail_type(call->run, "expected a dict, not", call->subject);
    return JINJA_EMPTY(JINJA_LIST);
}

static jinja_value items(const jinja_call *call) {
    bool undefined = call->subject.type == JINJA_UNDEFINED;
    return jinja_generator(call->run, undefined ? JINJA_EMPTY(JINJA_LIST) : subject_pairs(call));
}

static jinja_value sort_dict(const jinja_call *call) {
    str by = call->given[1].type == JINJA_ABSENT ? STR("key") : jinja_text(jinja_str(call->run, call->given[1]));
    if (!jinja_is_listed(by, "key value")) {
        return jinja_fail(call->run, "dictsort sorts by 'key' or by 'value'");
    }
    jinja_value pairs = subject_pairs(call);
    jinja_value keys = keys_of(call->run, pairs, jinja_integer(str_is(by, "value")), jinja_truth(call->given[0]));
    return jinja_sort(call->run, pairs, keys, jinja_truth(call->given[2]));
}

/* Commas separate attributes. A stable sort by each, from the last, is a sort by all. */
static jinja_value sort(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_value paths = JINJA_EMPTY(JINJA_LIST);
    if (call->given[2].type == JINJA_STRING) {
        paths = jinja_split(run, call->given[2], JINJA_LITERAL(","), -1, JINJA_LEFT);
    } else {
        jinja_push(run, &paths, call->given[2]);
    }
    jinja_value list = subject_items(call);
    for (size_t i = paths.count; i-- > 0 && !run->error;) {
        jinja_value keys = keys_of(run, list, jinja_item(paths, i), jinja_truth(call->given[1]));
        /* Jinja compares lists of keys, in which equal keys need no order. */
        jinja_value wrapped = JINJA_EMPTY(JINJA_LIST);
        for (size_t k = 0; k < keys.count; k++) {
            jinja_push(run, &wrapped,
                       (jinja_value){.type = JINJA_LIST, .stride = 1, .items = &keys.items[k], .count = 1});
        }
        list = jinja_sort(run, list, wrapped, jinja_truth(call->given[0]));
    }
    return list;
}

static jinja_value unique(const jinja_call *call) {
    jinja_value list = subject_items(call);
    jinja_value keys = keys_of(call->run, list, call->given[1], jinja_truth(call->given[0]));
    jinja_dict *seen = jinja_dict_new(call->run, JINJA_DICT).dict;
    for (size_t i = 0; i < keys.count && !call->run->error; i++) {
        if (!jinja_dict_find(call->run, seen, jinja_item(keys, i))) {
            jinja_dict_put(call->run, seen, jinja_item(keys, i), jinja_item(list, i));
        }
    }
    return jinja_generator(call->run, jinja_dict_list(call->run, seen, JINJA_VALUES));
}

static jinja_value extreme(const jinja_call *call) {
    jinja_value list = subject_items(call);
    jinja_value keys = keys_of(call->run, list, call->given[1], jinja_truth(call->given[0]));
    size_t best = 0;
    for (size_t i = 1; i < keys.count; i++) {
        best = jinja_order(call->run, jinja_item(keys, i), jinja_item(keys, best)) == call->variant ? i : best;
    }
    return jinja_index(call->run, list, (int64_t)best);
}

static jinja_value sum(const jinja_call *call) {
    jinja_value terms = keys_of(call->run, subject_items(call), call->given[0], true);
    jinja_value total = call->given[1].type == JINJA_ABSENT ? jinja_integer(0) : call->given[1];
    for (size_t i = 0; i < terms.count; i++) {
        total = jinja_operate(call->run, JINJA_ADD, total, jinja_item(terms, i));
    }
    return total;
}

/* Takes the first positional argument off the rest; absent if there is none. */
static jinja_value shift(jinja_arguments *arguments) {
    if (arguments->count == 0 || arguments->items->keyword.type != JINJA_ABSENT) {
        return JINJA_EMPTY(JINJA_ABSENT);
    }
    arguments->count--;
    return arguments->items++->value;
}

static jinja_value fail_as_unknown(const jinja_call *call) {
    return jinja_fail(call->run, "a filter names a filter or a test that is not supported");
}

/* NULL if `name` is absent. As in Jinja, an unknown name fails only once there is an item. */
static const jinja_builtin *named(jinja_run *run, const jinja_builtin *(*find)(str), jinja_value name) {
    static const jinja_builtin UNKNOWN = {.name = "unknown", .apply = fail_as_unknown};
    if (name.type == JINJA_ABSENT) {
        return NULL;
    }
    const jinja_builtin *builtin = find(jinja_text(jinja_expect_string(run, name)));
    return builtin ? builtin : &UNKNOWN;
}

/* map and select take anything false, such as none, for an empty list. */
static jinja_value items_if_true(const jinja_call *call) {
    return jinja_truth(call->subject) ? subject_items(call) : JINJA_EMPTY(JINJA_LIST);
}

static jinja_value map_items(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_arguments rest = call->arguments;
    const jinja_builtin *filter = named(run, jinja_find_filter, shift(&rest));
    jinja_value path = jinja_argument_for(run, rest, SIZE_MAX, STR("attribute"));
    jinja_value fallback = jinja_argument_for(run, rest, SIZE_MAX, STR("default"));
    if (!filter && path.type == JINJA_ABSENT) {
        return jinja_fail(run, "'map' needs a filter or an attribute");
    }
    jinja_value list = items_if_true(call);
    jinja_value results = JINJA_EMPTY(JINJA_LIST);
    for (size_t i = 0; i < list.count && !run->error; i++) {
        jinja_value item = jinja_item(list, i);
        jinja_push(run, &results,
                   filter ? jinja_call_builtin(run, filter, item, rest) : follow(run, item, path, fallback));
    }
    return jinja_generator(run, results);
}

static jinja_value select_items(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_arguments rest = call->arguments;
    jinja_value absent = JINJA_EMPTY(JINJA_ABSENT);
    jinja_value path = call->variant & BY_ATTRIBUTE ? shift(&rest) : absent;
    if ((call->variant & BY_ATTRIBUTE) && path.type == JINJA_ABSENT) {
        return jinja_fail(run, "'selectattr' and 'rejectattr' need an attribute");
    }
    const jinja_builtin *test = named(run, jinja_find_test, shift(&rest));
    jinja_value list = items_if_true(call);
    jinja_value chosen = JINJA_EMPTY(JINJA_LIST);
    for (size_t i = 0; i < list.count && jinja_spend(run, 1); i++) {
        jinja_value tried = follow(run, jinja_item(list, i), path, absent);
        if (jinja_truth(test ? jinja_call_builtin(run, test, tried, rest) : tried) != (call->variant & REJECTS)) {
            jinja_push(run, &chosen, jinja_item(list, i));
        }
    }
    return jinja_generator(run, chosen);
}

static const jinja_builtin filters[] = {
    {"count", length, 0, "", 0},
    {"dictsort", sort_dict, 0, "case_sensitive by reverse", 0},
    {"first", first, 0, "", 0},
    {"items", items, 0, "", 0},
    {"join", join, 0, "d attribute", 0},
    {"last", last, 0, "", 0},
    {"length", length, 0, "", 0},
    {"list", to_list, 0, "", 0},
    {"map", map_items, 0, NULL, 0},
    {"max", extreme, 1, "case_sensitive attribute", 0},
    {"min", extreme, -1, "case_sensitive attribute", 0},
    {"reject", select_items, REJECTS, NULL, 0},
    {"rejectattr", select_items, REJECTS | BY_ATTRIBUTE, NULL, 0},
    {"reverse", reverse, 0, "", 0},
    {"select", select_items, 0, NULL, 0},
    {"selectattr", select_items, BY_ATTRIBUTE, NULL, 0},
    {"sort", sort, 0, "reverse case_sensitive attribute", 0},
    {"sum", sum, 0, "attribute start", 0},
    {"unique", unique, 0, "case_sensitive attribute", 0},
};

const jinja_builtin *jinja_find_list_filter(str name) {
    return jinja_find_in(filters, COUNT_OF(filters), name);
}
