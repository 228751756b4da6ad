/* Making and inspecting values, and dicts. */
#include "lib/text/jinja/value.h"

#include <string.h>

#include "lib/text/jinja/operators.h"
#include "lib/text/jinja/text.h"

enum { MAX_UNINDEXED_KEYS = 32 };

jinja_value jinja_bool(bool truth) {
    return (jinja_value){.type = JINJA_BOOL, .integer = truth};
}

jinja_value jinja_integer(int64_t number) {
    return (jinja_value){.type = JINJA_INTEGER, .integer = number};
}

jinja_value jinja_real(double number) {
    return (jinja_value){.type = JINJA_REAL, .real = number};
}

jinja_value jinja_string(str text) {
    return (jinja_value){.type = JINJA_STRING, .bytes = text.ptr, .count = text.len};
}

jinja_value jinja_pair(jinja_run *run, jinja_value first, jinja_value second) {
    jinja_value *items = jinja_allocate(run, 2 * sizeof *items);
    items[0] = first;
    items[1] = second;
    return (jinja_value){.type = JINJA_TUPLE, .stride = 1, .items = items, .count = 2};
}

jinja_value jinja_generator(jinja_run *run, jinja_value list) {
    jinja_value generator = {.type = JINJA_GENERATOR, .remaining = jinja_allocate(run, sizeof list)};
    *generator.remaining = list;
    return generator;
}

static jinja_value string_from_json(jinja_run *run, str text, bool from_request) {
    jinja_value string = JINJA_LITERAL("");
    for (bool is_own = false;; is_own = !is_own) {
        const char *mark = text.len ? memchr(text.ptr, JINJA_OWN_TEXT_MARK, text.len) : NULL;
        jinja_value piece = jinja_string(mark ? str_slice(text, 0, (size_t)(mark - text.ptr)) : text);
        piece.from_request = from_request && !is_own;
        jinja_append(run, &string, piece);
        if (!mark || run->error) {
            return string;
        }
        text = str_slice(text, piece.count + 1, text.len);
    }
}

static jinja_value list_from_json(jinja_run *run, const json *array, bool from_request) {
    jinja_value list = JINJA_EMPTY(JINJA_LIST);
    if (jinja_can_allocate(run, array->count * sizeof list)) {
        jinja_value *items = arena_alloc(&run->pool, array->count, sizeof *items);
        for (size_t i = 0; i < array->count; i++) {
            items[i] = jinja_from_json(run, &array->items[i], from_request);
        }
        list.items = items;
        list.count = array->count;
    }
    return list;
}

static jinja_value dict_from_json(jinja_run *run, const json *object, bool from_request) {
    jinja_value dict = jinja_dict_new(run, JINJA_DICT);
    for (size_t i = 0; i < object->count && !run->error; i++) {
        jinja_value key = jinja_string(object->items[i].key);
        key.from_request = from_request;
        jinja_dict_put(run, dict.dict, key, jinja_from_json(run, &object->items[i], from_request));
    }
    return dict;
}

jinja_value jinja_from_json(jinja_run *run, const json *tree, bool from_request) {
    jinja_value value = JINJA_EMPTY(JINJA_NONE);
    if (!jinja_enter(run)) {
        return value;
    }
    switch (tree->type) {
    case JSON_NULL:
        break;
    case JSON_BOOL:
        value = jinja_bool(tree->boolean);
        break;
    case JSON_INTEGER:
        value = jinja_integer(tree->integer);
        break;
    case JSON_REAL:
        value = jinja_real(tree->real);
        break;
    case JSON_STRING:
        jinja_leave(run);
        return string_from_json(run, tree->text, from_request);
    case JSON_ARRAY:
        value = list_from_json(run, tree, from_request);
        break;
    case JSON_OBJECT:
        value = dict_from_json(run, tree, from_request);
        break;
    }
    jinja_leave(run);
    value.from_request = from_request;
    return value;
}

const char *jinja_type_name(jinja_value value) {
    static const char *const names[] = {
        [JINJA_UNDEFINED] = "an undefined value",
        [JINJA_ABSENT] = "nothing",
        [JINJA_NONE] = "none",
        [JINJA_BOOL] = "a boolean",
        [JINJA_INTEGER] = "an integer",
        [JINJA_REAL] = "a float",
        [JINJA_STRING] = "a string",
        [JINJA_LIST] = "a list",
        [JINJA_TUPLE] = "a tuple",
        [JINJA_RANGE] = "a range",
        [JINJA_VIEW] = "a view of a dict",
        [JINJA_GENERATOR] = "a generator",
        [JINJA_DICT] = "a dict",
        [JINJA_NAMESPACE] = "a namespace",
        [JINJA_LOOP] = "a loop",
        [JINJA_MACRO] = "a macro",
        [JINJA_FUNCTION] = "a function",
        [JINJA_METHOD] = "a method",
    };
    return names[value.type];
}

bool jinja_truth(jinja_value value) {
    switch (value.type) {
    case JINJA_UNDEFINED:
    case JINJA_ABSENT:
    case JINJA_NONE:
        return false;
    case JINJA_BOOL:
    case JINJA_INTEGER:
    case JINJA_REAL:
        return jinja_number(value) != 0;
    case JINJA_STRING:
    case JINJA_LIST:
    case JINJA_TUPLE:
    case JINJA_RANGE:
    case JINJA_VIEW:
        return value.count > 0;
    case JINJA_DICT:
        return value.dict->count > 0;
    default:
        return true;
    }
}

bool jinja_is_integer(jinja_value value) {
    return value.type == JINJA_INTEGER || value.type == JINJA_BOOL;
}

bool jinja_is_number(jinja_value value) {
    return jinja_is_integer(value) || value.type == JINJA_REAL;
}

double jinja_number(jinja_value value) {
    return value.type == JINJA_REAL ? value.real : (double)value.integer;
}

bool jinja_is_indexable(jinja_value value) {
    return value.type == JINJA_LIST || value.type == JINJA_TUPLE || value.type == JINJA_RANGE;
}

bool jinja_is_given(jinja_value value) {
    return value.type != JINJA_ABSENT && value.type != JINJA_NONE;
}

int64_t jinja_expect_integer(jinja_run *run, jinja_value value) {
    if (jinja_is_integer(value)) {
        return value.integer;
    }
    jinja_fail_type(run, "expected an integer, not", value);
    return 0;
}

jinja_value jinja_expect_string(jinja_run *run, jinja_value value) {
    if (value.type == JINJA_STRING) {
        return value;
    }
    jinja_fail_type(run, "expected a string, not", value);
    return JINJA_LITERAL("");
}

jinja_value jinja_dict_new(jinja_run *run, jinja_type kind) {
    return (jinja_value){.type = (uint8_t)kind, .dict = jinja_allocate(run, sizeof(jinja_dict))};
}

jinja_value *jinja_dict_find(jinja_run *run, const jinja_dict *dict, jinja_value key) {
    if (key.type == JINJA_LIST || key.type == JINJA_DICT) {
        jinja_fail_type(run, "a dict's key cannot be", key);
        return NULL;
    }
    if (dict->index && key.type == JINJA_STRING) {
        return jinja_spend_bytes(run, key.count) ? map_get(dict->index, jinja_text(key)) : NULL;
    }
    for (jinja_entry *entry = dict->first; entry && !run->error; entry = entry->next) {
        if (jinja_equal(run, entry->key, key)) {
            return &entry->value;
        }
    }
    return NULL;
}

static void index_entries(jinja_run *run, map *index, jinja_entry *first) {
    for (jinja_entry *entry = first; entry; entry = entry->next) {
        /* The map keeps its copy of a key outside the pool, where it must count all the same. */
        if (entry->key.type == JINJA_STRING && jinja_can_allocate(run, entry->key.count)) {
            run->pool.total_bytes += entry->key.count + sizeof *entry;
            map_put(index, jinja_text(entry->key), &entry->value);
        }
    }
}

void jinja_dict_put(jinja_run *run, jinja_dict *dict, jinja_value key, jinja_value value) {
    jinja_value *existing = jinja_dict_find(run, dict, key);
    if (existing) {
        *existing = value;
        return;
    }
    jinja_entry *entry = jinja_allocate(run, sizeof *entry);
    *entry = (jinja_entry){.key = key, .value = value};
    *(dict->last ? &dict->last->next : &dict->first) = entry;
    dict->last = entry;
    dict->count++;
    if (dict->index) {
        index_entries(run, dict->index, entry);
    } else if (dict->count > MAX_UNINDEXED_KEYS) {
        dict->index = jinja_allocate(run, sizeof *dict->index);
        VEC_PUSH(&run->indexes, dict->index);
        index_entries(run, dict->index, dict->first);
    }
}

jinja_value jinja_dict_list(jinja_run *run, const jinja_dict *dict, jinja_dict_part part) {
    jinja_value list = JINJA_EMPTY(JINJA_LIST);
    for (const jinja_entry *entry = dict->first; entry && !run->error; entry = entry->next) {
        jinja_value single = part == JINJA_KEYS ? entry->key : entry->value;
        jinja_push(run, &list, part == JINJA_PAIRS ? jinja_pair(run, entry->key, entry->value) : single);
    }
    return list;
}
