/* Filters, tests, methods and global functions. Each is a row of a constant table. */
#pragma once

#include "lib/text/jinja/value.h"

enum { JINJA_MAX_PARAMETERS = 4 };

typedef struct {
    jinja_value keyword; /* a string, or absent */
    jinja_value value;
} jinja_argument;

/* The positional ones come first. */
typedef struct {
    const jinja_argument *items;
    size_t count;
} jinja_arguments;

typedef struct {
    jinja_run *run;
    int variant;
    jinja_value subject;
    jinja_value given[JINJA_MAX_PARAMETERS]; /* by parameter; absent where not passed */
    jinja_arguments arguments;
} jinja_call;

typedef struct jinja_builtin {
    const char *name;
    jinja_value (*apply)(const jinja_call *call);
    int variant;            /* for rows that share a function */
    const char *parameters; /* names between spaces, or NULL if `apply` reads any arguments itself */
    size_t required;
} jinja_builtin;

/* builtins.c */

/* `words` are names between spaces. */
bool jinja_is_listed(str name, const char *words);
/* Like every jinja_find_*, NULL if there is none. */
const jinja_builtin *jinja_find_in(const jinja_builtin *table, size_t count, str name);
/* Absent if it was passed neither at that position nor by that name. */
jinja_value jinja_argument_for(jinja_run *run, jinja_arguments arguments, size_t position, str name);
size_t jinja_count_positional(jinja_arguments arguments);
jinja_value jinja_positional_tuple(const jinja_call *call);
void jinja_put_keywords(const jinja_call *call, jinja_dict *dict);
/* The argument as an integer, or `fallback` if it is absent or none. */
int64_t jinja_integer_or(const jinja_call *call, size_t parameter, int64_t fallback);
jinja_value jinja_call_builtin(jinja_run *run, const jinja_builtin *builtin, jinja_value subject,
                               jinja_arguments arguments);
/* `object.key`, which prefers a method to an item, or `object[key]`, which prefers the item. */
jinja_value jinja_member(jinja_run *run, jinja_value object, jinja_value key, bool dotted);

/* filters.c, list_filters.c, predicates.c and functions.c */

const jinja_builtin *jinja_find_filter(str name);
const jinja_builtin *jinja_find_list_filter(str name);
const jinja_builtin *jinja_find_test(str name);
const jinja_builtin *jinja_find_function(str name);

/* methods.c */

const jinja_builtin *jinja_find_method(jinja_value object, str name);
/* Whether transformers would run a method of this name that is not implemented here. */
bool jinja_is_missing_method(str name);
