/* Finding a builtin, and matching arguments to its parameters. */
#include "lib/text/jinja/builtins.h"

#include <string.h>

#include "lib/text/jinja/text.h"

static str next_word(const char **words) {
    str word = {*words, strcspn(*words, " ")};
    *words += word.len + (word.ptr[word.len] == ' ');
    return word;
}

bool jinja_is_listed(str name, const char *words) {
    while (*words) {
        if (str_equal(next_word(&words), name)) {
            return true;
        }
    }
    return false;
}

const jinja_builtin *jinja_find_in(const jinja_builtin *table, size_t count, str name) {
    for (size_t i = 0; i < count && name.len; i++) {
        if (table[i].name[0] == name.ptr[0] && str_is(name, table[i].name)) {
            return &table[i];
        }
    }
    return NULL;
}

jinja_value jinja_argument_for(jinja_run *run, jinja_arguments arguments, size_t position, str name) {
    for (size_t i = 0; i < arguments.count && jinja_spend(run, 1); i++) {
        jinja_value keyword = arguments.items[i].keyword;
        if (keyword.type == JINJA_ABSENT ? i == position : str_equal(jinja_text(keyword), name)) {
            return arguments.items[i].value;
        }
    }
    return JINJA_EMPTY(JINJA_ABSENT);
}

size_t jinja_count_positional(jinja_arguments arguments) {
    size_t count = 0;
    while (count < arguments.count && arguments.items[count].keyword.type == JINJA_ABSENT) {
        count++;
    }
    return count;
}

jinja_value jinja_positional_tuple(const jinja_call *call) {
    jinja_value tuple = JINJA_EMPTY(JINJA_TUPLE);
    for (size_t i = 0, count = jinja_count_positional(call->arguments); i < count; i++) {
        jinja_push(call->run, &tuple, call->arguments.items[i].value);
    }
    return tuple;
}

void jinja_put_keywords(const jinja_call *call, jinja_dict *dict) {
    for (size_t i = jinja_count_positional(call->arguments); i < call->arguments.count && !call->run->error; i++) {
        jinja_dict_put(call->run, dict, call->arguments.items[i].keyword, call->arguments.items[i].value);
    }
}

int64_t jinja_integer_or(const jinja_call *call, size_t parameter, int64_t fallback) {
    return jinja_is_given(call->given[parameter]) ? jinja_expect_integer(call->run, call->given[parameter]) : fallback;
}

static void match_parameters(jinja_call *call, const jinja_builtin *builtin) {
    size_t used = 0;
    const char *names = builtin->parameters;
    for (size_t i = 0; *names; i++) {
        str name = next_word(&names);
        call->given[i] = jinja_argument_for(call->run, call->arguments, i, name);
        if (call->given[i].type != JINJA_ABSENT) {
            used++;
        } else if (i < builtin->required) {
            jinja_fail(call->run, "'%s' needs its argument '%.*s'", builtin->name, STR_ARG(name));
        }
    }
    if (used != call->arguments.count) {
        jinja_fail(call->run, "'%s' does not take these arguments", builtin->name);
    }
}

jinja_value jinja_call_builtin(jinja_run *run, const jinja_builtin *builtin, jinja_value subject,
                               jinja_arguments arguments) {
    jinja_call call = {.run = run, .variant = builtin->variant, .subject = subject, .arguments = arguments};
    for (size_t i = 0; i < JINJA_MAX_PARAMETERS; i++) {
        call.given[i] = JINJA_EMPTY(JINJA_ABSENT);
    }
    if (builtin->parameters) {
        match_parameters(&call, builtin);
    }
    if (!jinja_enter(run)) {
        return JINJA_EMPTY(JINJA_UNDEFINED);
    }
    jinja_value result = builtin->apply(&call);
    jinja_leave(run);
    return result;
}

jinja_value jinja_member(jinja_run *run, jinja_value object, jinja_value key, bool dotted) {
    if (object.type == JINJA_UNDEFINED) {
        return jinja_fail_type(run, "cannot look inside", object);
    }
    if (jinja_is_integer(key) && (jinja_is_indexable(object) || object.type == JINJA_STRING)) {
        return jinja_index(run, object, key.integer);
    }
    bool has_keys = object.type == JINJA_DICT || object.type == JINJA_NAMESPACE;
    bool is_key = key.type != JINJA_LIST && key.type != JINJA_DICT;
    const jinja_value *item = has_keys && is_key ? jinja_dict_find(run, object.dict, key) : NULL;
    const jinja_builtin *method =
        key.type == JINJA_STRING && (dotted || !item) ? jinja_find_method(object, jinja_text(key)) : NULL;
    if (method) {
        return method->apply ? (jinja_value){.type = JINJA_METHOD, .function = method} : JINJA_EMPTY(JINJA_UNDEFINED);
    }
    return item ? *item : JINJA_EMPTY(JINJA_UNDEFINED);
}
