/* The methods of Python's strings, dicts and lists that change nothing. transformers' sandbox forbids the others. */
#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/operators.h"
#include "lib/text/jinja/text.h"

static str text_argument(const jinja_call *call) {
    return jinja_text(jinja_expect_string(call->run, call->given[0]));
}

/* The subject between the optional second and third arguments. */
static jinja_value searched_part(const jinja_call *call) {
    return jinja_slice(call->run, call->subject, call->given[1], call->given[2], JINJA_EMPTY(JINJA_ABSENT));
}

static jinja_value strip(const jinja_call *call) {
    return jinja_strip(call->run, call->subject, call->given[0], (jinja_side)call->variant);
}

static jinja_value split(const jinja_call *call) {
    int64_t limit = jinja_integer_or(call, 1, -1);
    return jinja_split(call->run, call->subject, call->given[0], limit, (jinja_side)call->variant);
}

static jinja_value split_lines(const jinja_call *call) {
    return jinja_split_lines(call->run, call->subject, jinja_truth(call->given[0]));
}

static jinja_value change_case(const jinja_call *call) {
    return jinja_change_case(call->run, call->subject, (jinja_case)call->variant);
}

static bool has_affix(const jinja_call *call, str text, jinja_value affix) {
    str part = jinja_text(jinja_expect_string(call->run, affix));
    return jinja_spend_bytes(call->run, part.len) &&
           (call->variant == JINJA_LEFT ? str_starts_with(text, part) : str_ends_with(text, part));
}

static jinja_value has_any_affix(const jinja_call *call) {
    str text = jinja_text(searched_part(call));
    jinja_value affixes = call->given[0];
    bool found = affixes.type != JINJA_TUPLE && has_affix(call, text, affixes);
    for (size_t i = 0; affixes.type == JINJA_TUPLE && i < affixes.count && !found; i++) {
        found = has_affix(call, text, jinja_item(affixes, i));
    }
    return jinja_bool(found);
}

static jinja_value remove_affix(const jinja_call *call) {
    jinja_value string = call->subject;
    size_t cut = has_affix(call, jinja_text(string), call->given[0]) ? call->given[0].count : 0;
    return call->variant == JINJA_LEFT ? jinja_substring(string, cut, string.count)
                                       : jinja_substring(string, 0, string.count - cut);
}

static jinja_value replace(const jinja_call *call) {
    jinja_value replacement = jinja_expect_string(call->run, call->given[1]);
    return jinja_replace(call->run, call->subject, text_argument(call), replacement, jinja_integer_or(call, 2, -1));
}

static jinja_value find(const jinja_call *call) {
    str part = jinja_text(searched_part(call));
    str needle = text_argument(call);
    size_t at = call->variant == JINJA_LEFT ? jinja_find(call->run, part, needle, 0)
                                            : jinja_find_last(call->run, part, needle, part.len);
    if (at == JINJA_NOT_FOUND) {
        return jinja_integer(-1);
    }
    size_t begin = jinja_character_offset(call->run, call->subject, jinja_integer_or(call, 1, 0));
    return jinja_integer((int64_t)jinja_count_characters(call->run, jinja_substring(call->subject, 0, begin + at)));
}

static jinja_value index_of_text(const jinja_call *call) {
    jinja_value index = find(call);
    return index.integer < 0 ? jinja_fail(call->run, "'index' did not find the text") : index;
}

static jinja_value count_text(const jinja_call *call) {
    jinja_value part = searched_part(call);
    str needle = text_argument(call);
    if (needle.len == 0) {
        return jinja_integer((int64_t)jinja_count_characters(call->run, part) + 1);
    }
    int64_t count = 0;
    for (size_t at = 0; (at = jinja_find(call->run, jinja_text(part), needle, at)) != JINJA_NOT_FOUND;) {
        at += needle.len;
        count++;
    }
    return jinja_integer(count);
}

static jinja_value join(const jinja_call *call) {
    jinja_value list = jinja_iterate(call->run, call->given[0]);
    for (size_t i = 0; i < list.count && !call->run->error; i++) {
        jinja_expect_string(call->run, jinja_item(list, i));
    }
    return jinja_join(call->run, list, call->subject);
}

static jinja_value format(const jinja_call *call) {
    jinja_value keywords = jinja_dict_new(call->run, JINJA_DICT);
    jinja_put_keywords(call, keywords.dict);
    return jinja_format_braces(call->run, call->subject, jinja_positional_tuple(call), keywords);
}

static jinja_value get(const jinja_call *call) {
    const jinja_value *found = jinja_dict_find(call->run, call->subject.dict, call->given[0]);
    if (found) {
        return *found;
    }
    return call->given[1].type == JINJA_ABSENT ? JINJA_EMPTY(JINJA_NONE) : call->given[1];
}

static jinja_value view(const jinja_call *call) {
    jinja_value list = jinja_dict_list(call->run, call->subject.dict, (jinja_dict_part)call->variant);
    list.type = JINJA_VIEW;
    return list;
}

/* Nothing can change the original, so it serves as its own copy. */
static jinja_value copy(const jinja_call *call) {
    return call->subject;
}

static jinja_value count_items(const jinja_call *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->subject.count && !call->run->error; i++) {
        count += jinja_equal(call->run, jinja_item(call->subject, i), call->given[0]);
    }
    return jinja_integer(count);
}

static jinja_value index_of_item(const jinja_call *call) {
    for (size_t i = 0; i < call->subject.count && !call->run->error; i++) {
        if (jinja_equal(call->run, jinja_item(call->subject, i), call->given[0])) {
            return jinja_integer((int64_t)i);
        }
    }
    return jinja_fail(call->run, "'index' did not find the item");
}

static const jinja_builtin string_methods[] = {
    {"capitalize", change_case, JINJA_CAPITALIZE, "", 0},
    {"count", count_text, 0, "sub start end", 1},
    {"endswith", has_any_affix, JINJA_RIGHT, "suffix start end", 1},
    {"find", find, JINJA_LEFT, "sub start end", 1},
    {"format", format, 0, NULL, 0},
    {"index", index_of_text, JINJA_LEFT, "sub start end", 1},
    {"join", join, 0, "iterable", 1},
    {"lower", change_case, JINJA_LOWER, "", 0},
    {"lstrip", strip, JINJA_LEFT, "chars", 0},
    {"removeprefix", remove_affix, JINJA_LEFT, "prefix", 1},
    {"removesuffix", remove_affix, JINJA_RIGHT, "suffix", 1},
    {"replace", replace, 0, "old new count", 2},
    {"rfind", find, JINJA_RIGHT, "sub start end", 1},
    {"rindex", index_of_text, JINJA_RIGHT, "sub start end", 1},
    {"rsplit", split, JINJA_RIGHT, "sep maxsplit", 0},
    {"rstrip", strip, JINJA_RIGHT, "chars", 0},
    {"split", split, JINJA_LEFT, "sep maxsplit", 0},
    {"splitlines", split_lines, 0, "keepends", 0},
    {"startswith", has_any_affix, JINJA_LEFT, "prefix start end", 1},
    {"strip", strip, JINJA_BOTH, "chars", 0},
    {"title", change_case, JINJA_TITLE, "", 0},
    {"upper", change_case, JINJA_UPPER, "", 0},
};

/* A row without a function is forbidden: `dict.update` is undefined, even where that is also a key. */
static const jinja_builtin dict_methods[] = {
    {"copy", copy, 0, "", 0},
    {"get", get, 0, "key default", 1},
    {"items", view, JINJA_PAIRS, "", 0},
    {"keys", view, JINJA_KEYS, "", 0},
    {"values", view, JINJA_VALUES, "", 0},
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
};

static const jinja_builtin list_methods[] = {
    {"copy", copy, 0, "", 0},
    {"count", count_items, 0, "value", 1},
    {"index", index_of_item, 0, "value", 1},
};

const jinja_builtin *jinja_find_method(jinja_value object, str name) {
    if (object.type == JINJA_STRING) {
        return jinja_find_in(string_methods, COUNT_OF(string_methods), name);
    }
    if (object.type == JINJA_DICT) {
        return jinja_find_in(dict_methods, COUNT_OF(dict_methods), name);
    }
    return jinja_is_indexable(object) ? jinja_find_in(list_methods, COUNT_OF(list_methods), name) : NULL;
}

bool jinja_is_missing_method(str name) {
    return jinja_is_listed(name, "casefold center encode expandtabs format_map isalnum isalpha isascii isdecimal "
                                 "isdigit isidentifier islower isnumeric isprintable isspace istitle isupper ljust "
                                 "maketrans partition rjust rpartition swapcase translate zfill fromkeys "
                                 "as_integer_ratio bit_count bit_length conjugate hex is_integer to_bytes "
                                 "changed cycle");
}
