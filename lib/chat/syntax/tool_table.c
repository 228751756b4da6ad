#include "lib/chat/syntax/tool_table.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

enum { MAX_REFERENCE_DEPTH = 256, ENTRY_BYTES = 64 };

/* A map holds pointers, so a set of types is kept as a place in this. */
static char type_sets[ANY_TYPE + 1];

static void *stored(type_set types) {
    return &type_sets[types];
}

static type_set loaded(const void *place) {
    return (type_set)((const char *)place - type_sets);
}

typedef struct {
    tool_table *table;
    const chat_tool *tool;
    map targets;     /* of references, filled when the first is met */
    map types;       /* of the schemas seen so far */
    map visited;     /* the schemas whose properties have been taken */
    type_set others; /* of keys that are not declared */
    size_t depth;
} schema_walk;

static const json BY_ID;

/* A member is filed under its parent's address and its key, an anchor under NULL and its name, and a schema with an $id
 * under BY_ID and that. */
static void *target(schema_walk *self, const json *parent, str name, const json *value) {
    strbuf key = {0};
    strbuf_add(&key, MAP_KEY(parent));
    strbuf_add(&key, name);
    if (value) {
        map_put(&self->targets, strbuf_view(&key), (void *)value);
    }
    void *found = map_get(&self->targets, strbuf_view(&key));
    strbuf_free(&key);
    return found;
}

static void index_targets(schema_walk *self, const json *node) {
    if (node->type != JSON_OBJECT && node->type != JSON_ARRAY) {
        return;
    }
    strbuf index = {0};
    JSON_EACH (item, node) {
        if (item->type == JSON_STRING && node->type == JSON_OBJECT && str_is(item->key, "$anchor")) {
            target(self, NULL, item->text, node);
        } else if (item->type == JSON_STRING && node->type == JSON_OBJECT && str_is(item->key, "$id")) {
            target(self, &BY_ID, item->text, node);
        } else if (item->type == JSON_OBJECT || item->type == JSON_ARRAY) {
            strbuf_truncate(&index, 0);
            strbuf_printf(&index, "%td", item - node->items);
            target(self, node, node->type == JSON_OBJECT ? item->key : strbuf_view(&index), item);
            index_targets(self, item);
        }
    }
    strbuf_free(&index);
}

/* Moves `rest` past one step of a JSON pointer in a URI. */
static void take_step(strbuf *step, str *rest) {
    size_t at = 0;
    for (; at < rest->len && rest->ptr[at] != '/'; at++) {
        const char *here = rest->ptr + at;
        if (*here == '%' && isxdigit((unsigned char)here[1]) && isxdigit((unsigned char)here[2])) {
            strbuf_add_char(step, (char)strtol((char[]){here[1], here[2], 0}, NULL, 16));
            at += 2;
        } else if (*here == '~' && (here[1] == '0' || here[1] == '1')) {
            strbuf_add_char(step, here[1] == '0' ? '~' : '/');
            at++;
        } else {
            strbuf_add_char(step, *here);
        }
    }
    *rest = str_slice(*rest, at, rest->len);
}

/* NULL unless the schema has a $ref to a place in the tool's own. */
static const json *referent(schema_walk *self, const json *schema) {
    const json *reference = json_get(schema, "$ref"), *node = self->tool->parameters;
    if (!json_is(reference, JSON_STRING)) {
        return NULL;
    }
    if (self->targets.count == 0) {
        index_targets(self, node);
    }
    const json *named = target(self, &BY_ID, reference->text, NULL);
    const char *hash = strchr(reference->text.ptr, '#');
    if (named || !hash) {
        return named;
    }
    named = target(self, &BY_ID, (str){reference->text.ptr, (size_t)(hash - reference->text.ptr)}, NULL);
    node = named ? named : node;
    str rest = str_of(hash + 1);
    if (rest.len > 0 && rest.ptr[0] != '/') {
        return target(self, NULL, rest, NULL);
    }
    while (node && rest.len > 0) {
        strbuf step = {0};
        rest = str_slice(rest, 1, rest.len);
        take_step(&step, &rest);
        node = target(self, node, strbuf_view(&step), NULL);
        strbuf_free(&step);
    }
    return node;
}

static type_set named_type(const json *name) {
    static const char *const names[] = {"null", "boolean", "integer", "number", "string", "array", "object"};
    for (json_type type = 0; type < COUNT_OF(names); type++) {
        if (json_is_text(name, names[type])) {
            return TYPE_BIT(type) | (type == JSON_REAL ? TYPE_BIT(JSON_INTEGER) : 0);
        }
    }
    return json_is_text(name, "str") ? TYPE_BIT(JSON_STRING) : ANY_TYPE;
}

type_set type_set_of(const json *value) {
    return TYPE_BIT(value->type == JSON_REAL && value->real == floor(value->real) ? JSON_INTEGER : value->type);
}

/* An empty list if it is none. */
static const json *list_of(const json *schema, const char *keyword, json_type type) {
    static const json none = {.type = JSON_ARRAY, .items = &none};
    const json *list = json_get(schema, keyword);
    return json_is(list, type) && list->count > 0 ? list : &none;
}

static type_set types_of(schema_walk *self, const json *schema);

static type_set any_of(schema_walk *self, const json *schema, const char *keyword, type_set (*of)(const json *)) {
    const json *list = list_of(schema, keyword, JSON_ARRAY);
    type_set types = list->count > 0 ? 0 : ANY_TYPE;
    JSON_EACH (item, list) {
        types |= of ? of(item) : types_of(self, item);
    }
    return types;
}

static type_set types_of(schema_walk *self, const json *schema) {
    if (!json_is(schema, JSON_OBJECT) || self->depth == MAX_REFERENCE_DEPTH) {
        return json_is(schema, JSON_BOOL) && !schema->boolean ? 0 : ANY_TYPE;
    }
    const void *known = map_get(&self->types, MAP_KEY(schema));
    if (known) {
        return loaded(known);
    }
    /* A schema that refers to itself adds no type by that. */
    map_put(&self->types, MAP_KEY(schema), stored(0));
    self->depth++;
    const json *constant = json_member(schema, STR("const"));
    type_set types = named_type(json_get(schema, "type")) & any_of(self, schema, "type", named_type) &
                     any_of(self, schema, "enum", type_set_of) & (constant ? type_set_of(constant) : ANY_TYPE);
    types &= any_of(self, schema, "anyOf", NULL);
    types &= any_of(self, schema, "oneOf", NULL);
    types &= types_of(self, referent(self, schema));
    const json *all = list_of(schema, "allOf", JSON_ARRAY);
    JSON_EACH (part, all) {
        types &= types_of(self, part);
    }
    self->depth--;
    map_put(&self->types, MAP_KEY(schema), stored(types));
    return types;
}

static strbuf entry_key(str tool, str key) {
    strbuf joined = {0};
    strbuf_add(&joined, tool);
    strbuf_add_char(&joined, (char)0xFF);
    strbuf_add(&joined, key);
    return joined;
}

/* Where several branches declare one key, a declaration that names no type only refines the others. */
static type_set merged(type_set one, type_set other) {
    return one == ANY_TYPE || other == ANY_TYPE ? one & other : one | other;
}

static void put(tool_table *self, str key, type_set types) {
    const void *earlier = map_get(&self->entries, key);
    self->bytes += earlier ? 0 : key.len + ENTRY_BYTES;
    map_put(&self->entries, key, stored(earlier ? merged(loaded(earlier), types) : types));
}

static void take_properties(schema_walk *self, const json *schema) {
    if (!json_is(schema, JSON_OBJECT) || self->depth == MAX_REFERENCE_DEPTH ||
        map_get(&self->visited, MAP_KEY(schema))) {
        return;
    }
    map_put(&self->visited, MAP_KEY(schema), self);
    const json *properties = list_of(schema, "properties", JSON_OBJECT);
    JSON_EACH (property, properties) {
        strbuf key = entry_key(self->tool->name, property->key);
        put(self->table, strbuf_view(&key), types_of(self, property));
        strbuf_free(&key);
    }
    const json *patterns = list_of(schema, "patternProperties", JSON_OBJECT);
    JSON_EACH (pattern, patterns) {
        self->others = merged(self->others, types_of(self, pattern));
    }
    self->others = merged(self->others, types_of(self, json_get(schema, "additionalProperties")));
    self->depth++;
    take_properties(self, referent(self, schema));
    static const char *const combinators[] = {"allOf", "anyOf", "oneOf"};
    for (size_t i = 0; i < COUNT_OF(combinators); i++) {
        const json *branches = list_of(schema, combinators[i], JSON_ARRAY);
        JSON_EACH (branch, branches) {
            take_properties(self, branch);
        }
    }
    self->depth--;
}

void tool_table_add(tool_table *self, const chat_tool *tool) {
    schema_walk walk = {.table = self, .tool = tool, .others = ANY_TYPE};
    take_properties(&walk, tool->parameters);
    put(self, tool->name, walk.others);
    map_free(&walk.targets);
    map_free(&walk.types);
    map_free(&walk.visited);
}

bool tool_table_has(const tool_table *self, str tool) {
    return map_get(&self->entries, tool);
}

static const void *find_parameter(const tool_table *self, str tool, str key) {
    strbuf joined = entry_key(tool, key);
    const void *found = map_get(&self->entries, strbuf_view(&joined));
    strbuf_free(&joined);
    return found;
}

bool tool_table_declares(const tool_table *self, str tool, str key) {
    return find_parameter(self, tool, key);
}

type_set tool_table_types(const tool_table *self, str tool, str key) {
    const void *found = find_parameter(self, tool, key);
    found = found ? found : map_get(&self->entries, tool);
    return found && loaded(found) ? loaded(found) : ANY_TYPE;
}

void tool_table_free(tool_table *self) {
    map_free(&self->entries);
    self->bytes = 0;
}
