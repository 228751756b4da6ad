/* The pass over JSON text that comes before cJSON, private to the JSON wrapper. It refuses all that is not strict JSON
 * within the bounds, and takes out what cJSON would lose. Pure: any thread may call it. */
#pragma once

#include "lib/base/json.h"
#include "lib/base/vec.h"

/* Valid UTF-8 never holds this byte, so a run of it stands for the escape \u0000 and for nothing else. */
#define JSON_NUL_MARK '\xFF'
enum { JSON_ESCAPE_BYTES = 6 };

typedef struct {
    size_t max_values;
    bool allow_non_finite; /* NaN, Infinity and -Infinity, which Python writes */
} json_rules;

/* The caller frees both members, also after an error. */
typedef struct {
    char *text; /* of the input's length, with NULs marked, lone surrogates replaced and every number 0 */
    /* In document order. An array of nothing but numbers is a 0 in the text too. Here it is a JSON_ARRAY with only its
     * count, which its items follow. */
    VEC(json) numbers;
} json_scanned;

MUST_USE status json_scan(json_scanned *out, str text, json_rules rules);
