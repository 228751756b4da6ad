/* JSON through cJSON, without its traps: strings and keys may hold NUL and are valid UTF-8, integers keep all 64 bits,
 * 1.0 stays apart from 1, arrays index in constant time, and nesting and size are bounded before anything is built.
 * A parsed tree is immutable and lives in the caller's arena, so any thread may read it. */
#pragma once

#include <stdint.h>

#include "lib/base/mem.h"
#include "lib/base/str.h"

enum { JSON_MAX_DEPTH = 128, JSON_MAX_FILE_BYTES = 256 << 20 };

typedef enum {
    JSON_NULL,
    JSON_BOOL,
    JSON_INTEGER, /* written without a fraction or exponent, and fits int64_t */
    JSON_REAL,    /* any other number */
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT,
} json_type;

typedef struct json {
    json_type type;
    str key; /* of an object's member */
    union {
        bool boolean;
        int64_t integer;
        double real;
        str text; /* also NUL-terminated */
        struct {
            const struct json *items; /* in document order */
            size_t count;
        };
    };
} json;

/* A lone surrogate escape becomes U+FFFD. Errors give the cause, line and column; a document past JSON_MAX_DEPTH or
 * `max_values` is STATUS_LIMIT. */
MUST_USE status json_parse(const json **out, arena *pool, str text, size_t max_values);
/* Errors name the path. A missing file is STATUS_NOT_FOUND. */
MUST_USE status json_parse_file(const json **out, arena *pool, const char *path);
/* The same for a file that file_read_text has read. */
MUST_USE status json_parse_file_text(const json **out, arena *pool, str text, const char *path);

/* The last member of that name. NULL if there is none, if it is null, or if `object` is NULL or no object. */
const json *json_get(const json *object, const char *key);
/* As json_get, but a null member is returned. */
const json *json_member(const json *object, str key);
/* False for NULL, like json_is_number and json_is_text. */
bool json_is(const json *value, json_type type);
bool json_is_number(const json *value);
bool json_is_text(const json *value, const char *text);
double json_number(const json *value);
/* "a string", "an object" and so on, for messages. */
const char *json_type_name(json_type type);

/* `item` points at each element of an array or member of an object. */
#define JSON_EACH(item, parent)                                                                                        \
    /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                                                                   \
    for (const json *item = (parent)->items; (item) != (parent)->items + (parent)->count; (item)++)

/* Appends a quoted string. Bytes that are not UTF-8 become U+FFFD; U+0085, U+2028 and U+2029 are escaped, since
 * clients split lines there. */
void json_write_string(strbuf *out, str text);
/* Appends a tree without white space. */
void json_write(strbuf *out, const json *value);
