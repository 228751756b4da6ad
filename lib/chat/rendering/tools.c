/* The tools as a template gets them. Templates that turn schemas into Python or TypeScript fail on much that agents
 * send: no description, no parameters, a union, a reference, no type. Only the prompt changes here: a grammar still
 * holds calls to the schema that was sent. */
#include "lib/chat/rendering.h"
#include "lib/chat/rendering/draft.h"

typedef VEC(json) json_vec;

static const json NO_ITEMS = {0};

static json empty(json_type type) {
    return (json){.type = type, .items = &NO_ITEMS};
}

static json_vec members_of(const json *object) {
    json_vec members = {0};
    for (size_t i = 0; json_is(object, JSON_OBJECT) && i < object->count; i++) {
        VEC_PUSH(&members, object->items[i]);
    }
    return members;
}

static void put(json_vec *members, const char *key, json value) {
    bool found = false;
    VEC_EACH (member, members) {
        if (str_is(member->key, key)) {
            *member = json_as_member(member->key, value);
            found = true;
        }
    }
    if (!found) {
        VEC_PUSH(members, json_as_member(str_of(key), value));
    }
}

static json object_of(arena *pool, json_vec *members) {
    json object = json_of_items(pool, JSON_OBJECT, members->items, members->count);
    VEC_FREE(members);
    return object;
}

static json member_or(const json *object, const char *key, json fallback) {
    const json *member = json_get(object, key);
    return json_is(member, fallback.type) ? *member : fallback;
}

/* The first type that a schema allows, other than null; NULL if it names none. */
static const char *first_type(const json *schema) {
    static const char *const names[] = {"string", "integer", "number", "boolean", "array", "object"};
    static const char *const unions[] = {"type", "anyOf", "oneOf", "allOf"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (json_is_text(schema, names[i]) || json_is_text(json_get(schema, "type"), names[i])) {
            return names[i];
        }
    }
    for (size_t i = 0; i < COUNT_OF(unions); i++) {
        json choices = member_or(schema, unions[i], empty(JSON_ARRAY));
        JSON_EACH (choice, &choices) {
            const char *type = first_type(choice);
            if (type) {
                return type;
            }
        }
    }
    return json_get(schema, "properties") || json_get(schema, "$ref") ? "object" : NULL;
}

static bool is_simple(const json *schema) {
    const json *type = json_get(schema, "type");
    return json_is(type, JSON_STRING) && first_type(type) && !json_get(schema, "anyOf") && !json_get(schema, "oneOf") &&
           !json_get(schema, "$ref") && !json_is_text(type, "array") && !json_is_text(type, "object") &&
           (!json_get(schema, "enum") || json_is_text(type, "string")) &&
           (!json_member(schema, STR("default")) ||
            json_is_text(type, "string") == json_is(json_get(schema, "default"), JSON_STRING));
}

/* One type, and the whole schema as text for the model to read. */
static json simplified(arena *pool, const json *schema) {
    strbuf text = {0};
    strbuf_add(&text, member_or(schema, "description", json_of_text(STR(""))).text);
    strbuf_add(&text, text.len > 0 ? STR(" Schema: ") : STR("Schema: "));
    json_vec rest = {0};
    for (size_t i = 0; json_is(schema, JSON_OBJECT) && i < schema->count; i++) {
        if (!str_is(schema->items[i].key, "description")) {
            VEC_PUSH(&rest, schema->items[i]);
        }
    }
    json quoted = object_of(pool, &rest);
    chat_add_json(&text, &quoted);
    const char *type = first_type(schema);
    json_vec members = {0};
    put(&members, "type", json_of_text(str_of(type ? type : "string")));
    if (type && str_is(str_of(type), "object")) {
        put(&members, "additionalProperties", empty(JSON_OBJECT));
    }
    put(&members, "description", json_of_text(draft_keep(&(drafting){.pool = pool}, &text)));
    return object_of(pool, &members);
}

static json completed(arena *pool, const json *schema, tool_form form, bool is_root) {
    if (!is_root && form == TOOLS_SIMPLIFIED && !is_simple(schema)) {
        return simplified(pool, schema);
    }
    json_vec members = members_of(schema);
    const json *properties = json_get(schema, "properties"), *items = json_get(schema, "items");
    if (is_root) {
        put(&members, "type", json_of_text(STR("object")));
    } else {
        put(&members, "description", member_or(schema, "description", json_of_text(STR(""))));
    }
    if (is_root || json_is(properties, JSON_OBJECT)) {
        json_vec each = members_of(properties);
        VEC_EACH (property, &each) {
            *property = json_as_member(property->key, completed(pool, property, form, false));
        }
        put(&members, "properties", object_of(pool, &each));
        put(&members, "required", member_or(schema, "required", empty(JSON_ARRAY)));
    }
    if (json_is(items, JSON_OBJECT)) {
        put(&members, "items", completed(pool, items, form, false));
    }
    return object_of(pool, &members);
}

static json definition_of(arena *pool, const chat_tool *tool, tool_form form) {
    const json *function = json_get(&tool->definition, "function");
    json_vec inner = members_of(function), outer = members_of(&tool->definition);
    put(&inner, "description", member_or(function, "description", json_of_text(STR(""))));
    put(&inner, "parameters", completed(pool, json_get(function, "parameters"), form, true));
    put(&outer, "type", json_of_text(STR("function")));
    put(&outer, "function", object_of(pool, &inner));
    return object_of(pool, &outer);
}

json tools_spell(arena *pool, const conversation *talk, tool_form form) {
    json *tools = arena_alloc(pool, talk->tools.count, sizeof *tools);
    for (size_t i = 0; i < talk->tools.count; i++) {
        const chat_tool *tool = &talk->tools.items[i];
        tools[i] = form == TOOLS_AS_GIVEN ? tool->definition : definition_of(pool, tool, form);
    }
    return (json){.type = JSON_ARRAY, .items = tools, .count = talk->tools.count};
}

/* A line of JSON for each, which small models know from other templates and follow better than prose. */
str tools_describe(const drafting *job, const conversation *talk) {
    strbuf text = {0};
    strbuf_add(&text, STR("You have these tools:"));
    VEC_EACH (tool, &talk->tools) {
        const json *description = json_get(json_get(&tool->definition, "function"), "description");
        json members[3] = {json_as_member(STR("name"), json_of_text(tool->name))};
        size_t count = 1;
        if (description) {
            members[count++] = *description;
        }
        if (tool->parameters) {
            members[count++] = json_as_member(STR("parameters"), *tool->parameters);
        }
        strbuf_add_char(&text, '\n');
        chat_add_json(&text, &(json){.type = JSON_OBJECT, .items = members, .count = count});
    }
    const chat_spelling *spelling = &job->format->spelling;
    if (conversation_may_call(talk) && spelling->write_calls) {
        json argument = json_as_member(STR("argument_name"), json_of_text(STR("value")));
        json arguments = {.type = JSON_OBJECT, .items = &argument, .count = 1};
        strbuf_add(&text, STR("\nTo call a tool, reply in this form:\n"));
        spelling->write_calls(&text, job->format,
                              &(chat_part){.kind = PART_CALL, .name = STR("tool_name"), .arguments = &arguments}, 1);
    } else if (conversation_may_call(talk) && !chat_traits_of(job->format, true)->shows_calls) {
        strbuf_add(
            &text,
            STR("\nTo call a tool, reply with one line of JSON: {\"name\": its name, \"arguments\": an object}"));
    }
    return draft_keep(job, &text);
}
