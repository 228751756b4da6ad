/* `$ref` within one document: by JSON pointer, by `$anchor`, and by the URI that an `$id` gives a part. Nothing is ever
 * fetched. */
#include <ctype.h>
#include <string.h>

#include "lib/text/grammar/keywords.h"

enum { URI_COST = 8, RESOURCE_COST = 128 };

/* The offset of the first of these bytes from `from` on, or the text's length. */
static size_t find_any(str text, size_t from, str bytes) {
    while (from < text.len && !memchr(bytes.ptr, text.ptr[from], bytes.len)) {
        from++;
    }
    return from;
}

static size_t scheme_length(str uri) {
    size_t end = find_any(uri, 0, STR(":/?"));
    return end < uri.len && uri.ptr[end] == ':' ? end + 1 : 0;
}

static size_t path_offset(str uri) {
    size_t scheme = scheme_length(uri);
    return str_starts_with(str_slice(uri, scheme, uri.len), STR("//")) ? find_any(uri, scheme + 2, STR("/")) : scheme;
}

/* Cuts the URI after the last slash of its path. */
static void drop_segment(strbuf *uri, size_t path) {
    size_t end = uri->len;
    while (end > path && uri->ptr[end - 1] != '/') {
        end--;
    }
    strbuf_truncate(uri, end);
}

static void add_path(strbuf *uri, str relative) {
    size_t path = path_offset(strbuf_view(uri));
    if (relative.ptr[0] == '/') {
        strbuf_truncate(uri, str_starts_with(relative, STR("//")) ? scheme_length(strbuf_view(uri)) : path);
    } else if (uri->len == path && path > scheme_length(strbuf_view(uri))) {
        strbuf_add_char(uri, '/');
    } else {
        drop_segment(uri, path);
    }
    for (size_t at = 0, end; at < relative.len; at = end) {
        end = MIN_OF(find_any(relative, at, STR("/")) + 1, relative.len);
        str segment = str_slice(relative, at, end);
        if (str_is(segment, "../")) {
            strbuf_truncate(uri, uri->len - (uri->len > path + 1));
            drop_segment(uri, path);
        } else if (!str_is(segment, "./")) {
            strbuf_add(uri, segment);
        }
    }
}

/* RFC 3986's resolution, without the fragment. The result is in the pool. */
static str absolute(builder *build, str base, str reference) {
    reference = str_slice(reference, 0, find_any(reference, 0, STR("#")));
    if (reference.len == 0 || scheme_length(reference) > 0) {
        return reference.len == 0 ? base : reference;
    }
    if (!build_spend(build, (base.len + reference.len) * URI_COST)) {
        return base;
    }
    strbuf uri = {0};
    strbuf_add(&uri, base);
    add_path(&uri, reference);
    str kept = {memcpy(build_alloc(build, uri.len, 1), strbuf_view(&uri).ptr, uri.len), uri.len};
    strbuf_free(&uri);
    return kept;
}

static str fragment_of(str reference) {
    return str_slice(reference, MIN_OF(find_any(reference, 0, STR("#")) + 1, reference.len), reference.len);
}

/* Returns the schema that is known by this URI and anchor. If there is none yet, that becomes `added`. */
static const json *resource(schema_reader *self, str uri, str anchor, const json *added) {
    if (!build_spend(self->build, RESOURCE_COST + uri.len + anchor.len)) {
        return NULL;
    }
    strbuf key = {0};
    strbuf_add(&key, uri);
    strbuf_add_char(&key, '#');
    strbuf_add(&key, anchor);
    const json *found = map_get(&self->resources, strbuf_view(&key));
    if (!found && added) {
        map_put(&self->resources, strbuf_view(&key), (void *)added);
    }
    strbuf_free(&key);
    return found ? found : added;
}

static bool is_one_of(str key, const char *const *names) {
    while (*names && !str_is(key, *names)) {
        names++;
    }
    return *names;
}

/* An `$id` counts only in a schema, and not in the like of `default`, nor as the name of a property. */
typedef enum { IN_SCHEMA, IN_NAMES, IN_DATA } place;

static place place_of(const json *item, const json *parent, place outer) {
    static const char *const SCHEMAS[] = {"allOf",
                                          "anyOf",
                                          "oneOf",
                                          "not",
                                          "if",
                                          "then",
                                          "else",
                                          "items",
                                          "prefixItems",
                                          "additionalItems",
                                          "contains",
                                          "additionalProperties",
                                          "propertyNames",
                                          NULL};
    static const char *const NAMES[] = {"properties",   "patternProperties", "$defs", "definitions",
                                        "dependencies", "dependentSchemas",  NULL};
    if (outer != IN_SCHEMA || parent->type == JSON_ARRAY) {
        return outer == IN_DATA ? IN_DATA : IN_SCHEMA;
    }
    return is_one_of(item->key, NAMES) ? IN_NAMES : is_one_of(item->key, SCHEMAS) ? IN_SCHEMA : IN_DATA;
}

static void visit(schema_reader *self, const json *part, const char *id_keyword, const str *base, place where) {
    const json *id = where == IN_SCHEMA ? json_get(part, id_keyword) : NULL;
    const json *anchor = where == IN_SCHEMA ? json_get(part, "$anchor") : NULL;
    if (id && id->type == JSON_STRING) {
        str *own = build_alloc(self->build, 1, sizeof *own);
        *own = absolute(self->build, *base, id->text);
        base = own;
        resource(self, *base, STR(""), part);
        resource(self, *base, fragment_of(id->text), part);
    }
    if (anchor && anchor->type == JSON_STRING) {
        resource(self, *base, anchor->text, part);
    }
    JSON_EACH (item, part) {
        if (item->type == JSON_STRING && base->len > 0 && str_is(item->key, "$ref")) {
            map_put(&self->bases, MAP_KEY(item), (void *)base);
        } else if (item->type == JSON_OBJECT || item->type == JSON_ARRAY) {
            visit(self, item, id_keyword, base, place_of(item, part, where));
        }
    }
}

void schema_find_resources(schema_reader *self) {
    static const str NO_BASE = {"", 0};
    const json *draft = json_get(self->root, "$schema");
    bool is_draft_4 = json_is(draft, JSON_STRING) && str_contains(draft->text, STR("draft-04"));
    map_free(&self->resources);
    resource(self, NO_BASE, STR(""), self->root);
    if (self->root->type == JSON_OBJECT) {
        visit(self, self->root, is_draft_4 ? "id" : "$id", &NO_BASE, IN_SCHEMA);
    }
}

/* Takes "/name" from the front of a JSON pointer in a URI's fragment. */
static void take_name(strbuf *name, str *pointer) {
    size_t at = 1;
    strbuf_truncate(name, 0);
    for (; at < pointer->len && pointer->ptr[at] != '/'; at++) {
        const char *here = pointer->ptr + at; /* terminated */
        char byte = *here;
        if (byte == '~' && (here[1] == '0' || here[1] == '1')) {
            byte = pointer->ptr[++at] == '0' ? '~' : '/';
        } else if (byte == '%' && isxdigit((uint8_t)here[1]) && isxdigit((uint8_t)here[2])) {
            byte = (char)strtol((char[]){here[1], here[2], 0}, NULL, 16);
            at += 2;
        }
        strbuf_add_char(name, byte);
    }
    *pointer = str_slice(*pointer, at, pointer->len);
}

static const json *child_of(builder *build, const json *parent, str name) {
    if (parent->type == JSON_OBJECT) {
        return values_member(build, parent, name);
    }
    char *end;
    size_t index = strtoul(name.ptr, &end, 10);
    bool is_index = name.len > 0 && end == name.ptr + name.len;
    return parent->type == JSON_ARRAY && is_index && index < parent->count ? &parent->items[index] : NULL;
}

static const json *follow_pointer(builder *build, const json *target, str pointer) {
    strbuf name = {0};
    while (pointer.len > 0 && target) {
        take_name(&name, &pointer);
        target = child_of(build, target, strbuf_view(&name));
    }
    strbuf_free(&name);
    return target;
}

const json *schema_resolve(schema_reader *self, const json *reference) {
    const str *base = map_get(&self->bases, MAP_KEY(reference));
    str uri = absolute(self->build, base ? *base : STR(""), reference->text), fragment = fragment_of(reference->text);
    const json *document = resource(self, uri, STR(""), NULL);
    if (!document) {
        SCHEMA_FAIL(self, reference, STATUS_UNSUPPORTED, "a '$ref' must point into the same schema, as #/$defs/name");
        return NULL;
    }
    const json *target = str_starts_with(fragment, STR("/")) ? follow_pointer(self->build, document, fragment)
                                                             : resource(self, uri, fragment, NULL);
    /* Many authors give a part an id as a mere label, and go on pointing from the root. That has no other meaning. */
    if (!target && str_starts_with(reference->text, STR("#/"))) {
        target = follow_pointer(self->build, self->root, fragment);
    }
    if (!target) {
        SCHEMA_FAIL(self, reference, STATUS_INVALID, "the '$ref' %.*s points to nothing",
                    STR_ARG(str_excerpt(reference->text, 80)));
    }
    return target;
}
