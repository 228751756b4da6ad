#include "lib/base/json.h"

#include <cjson/cJSON.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/json/scan.h"

/* The largest tokenizers are about 35 MiB and 2 million values. */
enum { FILE_MAX_VALUES = 16 << 20 };

typedef struct {
    arena *pool;
    const json *next_number;
} builder;

static str build_text(arena *pool, const char *marked) {
    char *text = arena_alloc(pool, strlen(marked) + 1, 1);
    size_t len = 0;
    for (; *marked; len++) {
        if (*marked == JSON_NUL_MARK) {
            marked += JSON_ESCAPE_BYTES;
        } else {
            text[len] = *marked++;
        }
    }
    return (str){text, len};
}

static const json *build_numbers(builder *self, size_t count) {
    json *items = arena_alloc(self->pool, count, sizeof *items);
    for (size_t index = 0; index < count; index++) {
        items[index] = *self->next_number++;
        items[index].key = STR("");
    }
    return items;
}

/* The scan has bounded this recursion. */
static json build(builder *self, const cJSON *node) {
    json value = {.type = JSON_NULL};
    if (cJSON_IsString(node)) {
        value = (json){.type = JSON_STRING, .text = build_text(self->pool, node->valuestring)};
    } else if (cJSON_IsNumber(node)) {
        value = *self->next_number++;
        if (value.type == JSON_ARRAY) {
            value.items = build_numbers(self, value.count);
        }
    } else if (cJSON_IsBool(node)) {
        value = (json){.type = JSON_BOOL, .boolean = cJSON_IsTrue(node)};
    } else if (!cJSON_IsNull(node)) {
        json *items = arena_alloc(self->pool, (size_t)cJSON_GetArraySize(node), sizeof *items);
        value = (json){.type = cJSON_IsArray(node) ? JSON_ARRAY : JSON_OBJECT, .items = items};
        for (const cJSON *child = node->child; child; child = child->next) {
            items[value.count++] = build(self, child);
        }
    }
    value.key = node->string ? build_text(self->pool, node->string) : STR("");
    return value;
}

static status parse(const json **out, arena *pool, str text, json_rules rules) {
    *out = NULL;
    if (str_starts_with(text, STR(UTF8_BYTE_ORDER_MARK))) {
        text = str_slice(text, STR(UTF8_BYTE_ORDER_MARK).len, text.len);
    }
    json_scanned scanned;
    status error = json_scan(&scanned, text, rules);
    cJSON *tree = error ? NULL : cJSON_ParseWithLength(scanned.text, text.len);
    free(scanned.text);
    if (tree) {
        json *root = arena_alloc(pool, 1, sizeof *root);
        *root = build(&(builder){pool, scanned.numbers.items}, tree);
        *out = root;
        cJSON_Delete(tree);
    } else if (!error) {
        error = status_fail(STATUS_LIMIT, "too little memory to parse %zu bytes of JSON", text.len);
    }
    VEC_FREE(&scanned.numbers);
    return error;
}

status json_parse(const json **out, arena *pool, str text, size_t max_values) {
    return parse(out, pool, text, (json_rules){.max_values = max_values});
}

status json_parse_file_text(const json **out, arena *pool, str text, const char *path) {
    *out = NULL;
    if (str_starts_with(text, STR(GIT_LFS_POINTER_START))) {
        return status_fail(STATUS_INVALID, "%s " GIT_LFS_POINTER_ADVICE, path);
    }
    json_rules rules = {.max_values = FILE_MAX_VALUES, .allow_non_finite = true};
    return status_context(parse(out, pool, text, rules), "%s", path);
}

status json_parse_file(const json **out, arena *pool, const char *path) {
    *out = NULL;
    strbuf text = {0};
    status error = file_read_text(&text, path, JSON_MAX_FILE_BYTES);
    error = error ? error : json_parse_file_text(out, pool, strbuf_view(&text), path);
    strbuf_free(&text);
    return error;
}

const json *json_member(const json *object, str key) {
    if (!json_is(object, JSON_OBJECT)) {
        return NULL;
    }
    for (size_t i = object->count; i-- > 0;) {
        if (str_equal(object->items[i].key, key)) {
            return &object->items[i];
        }
    }
    return NULL;
}

const json *json_get(const json *object, const char *key) {
    const json *member = json_member(object, str_of(key));
    return json_is(member, JSON_NULL) ? NULL : member;
}

bool json_is(const json *value, json_type type) {
    return value && value->type == type;
}

bool json_is_number(const json *value) {
    return json_is(value, JSON_INTEGER) || json_is(value, JSON_REAL);
}

bool json_is_text(const json *value, const char *text) {
    return json_is(value, JSON_STRING) && str_is(value->text, text);
}

double json_number(const json *value) {
    return value->type == JSON_INTEGER ? (double)value->integer : value->real;
}

const char *json_type_name(json_type type) {
    static const char *const names[] = {
        [JSON_NULL] = "null",       [JSON_BOOL] = "a boolean", [JSON_INTEGER] = "an integer", [JSON_REAL] = "a number",
        [JSON_STRING] = "a string", [JSON_ARRAY] = "an array", [JSON_OBJECT] = "an object",
    };
    return names[type];
}
