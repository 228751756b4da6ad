/* A schema's keywords, checked, and its logic multiplied out. Private to the compiler.
 *
 * `$ref`, `allOf`, `anyOf`, `oneOf` and `nullable` vanish here. What remains of a value's schemas is a list of
 * alternatives, and an alternative is a list of clauses: schemas whose other keywords must all hold. */
#pragma once

#include "lib/base/json.h"
#include "lib/text/grammar/builder.h"

typedef enum {
    KEYWORD_TYPE,
    KEYWORD_ENUM,
    KEYWORD_CONST,
    KEYWORD_MIN_LENGTH,
    KEYWORD_MAX_LENGTH,
    KEYWORD_PATTERN,
    KEYWORD_FORMAT,
    KEYWORD_MINIMUM,
    KEYWORD_MAXIMUM,
    KEYWORD_EXCLUSIVE_MINIMUM,
    KEYWORD_EXCLUSIVE_MAXIMUM,
    KEYWORD_MULTIPLE_OF,
    /* From here on, those of arrays and objects. */
    KEYWORD_ITEMS,
    KEYWORD_PREFIX_ITEMS,
    KEYWORD_ADDITIONAL_ITEMS,
    KEYWORD_MIN_ITEMS,
    KEYWORD_MAX_ITEMS,
    KEYWORD_PROPERTIES,
    KEYWORD_REQUIRED,
    KEYWORD_ADDITIONAL_PROPERTIES,
    KEYWORD_PROPERTY_NAMES,
    KEYWORD_MIN_PROPERTIES,
    KEYWORD_MAX_PROPERTIES,
    KEYWORD_DISCRIMINATOR, /* OpenAPI's: its property is required */
    /* From here on, the logic. */
    KEYWORD_REF,
    KEYWORD_ALL_OF,
    KEYWORD_ANY_OF,
    KEYWORD_ONE_OF,
    KEYWORD_NULLABLE, /* OpenAPI's: null will do, whatever the other keywords say */
    KEYWORD_COUNT,
} keyword;

enum {
    TYPE_NULL = 1 << 0,
    TYPE_BOOLEAN = 1 << 1,
    TYPE_INTEGER = 1 << 2,
    TYPE_FRACTION = 1 << 3, /* a number that is no integer */
    TYPE_STRING = 1 << 4,
    TYPE_ARRAY = 1 << 5,
    TYPE_OBJECT = 1 << 6,
    TYPE_ANY = (1 << 7) - 1,
};

typedef struct {
    const json *schema;
    const json *values[KEYWORD_COUNT]; /* NULL for those that it lacks */
    const json *target;                /* of its `$ref` */
    unsigned types;
    bool constrains; /* beyond its logic */
} clause;

/* NULL is the list that takes every value. */
typedef struct clause_list {
    const clause *first;
    const struct clause_list *rest;
} clause_list;

typedef VEC(const clause_list *) alternative_vec;
typedef VEC(const json *) schema_vec;

/* The later clauses come first. */
#define CLAUSE_EACH(item, list) for (const clause_list *(item) = (list); (item); (item) = (item)->rest)

/* Reads one schema document after another. Zeroed but for `build`, and freed by schema_reader_free. */
typedef struct {
    builder *build;
    const json *root;     /* of the document in hand */
    map clauses;          /* by the address of their schema */
    map automata;         /* by pattern */
    map intersections;    /* by the addresses of two automata */
    map nested_ids;       /* by the address of a `$ref` that lies under one */
    const json *at_fault; /* the part that the builder's error is about, if any is known */
    int32_t depth;
    bool comparing; /* the branches of a `oneOf`, by one of their properties */
} schema_reader;

void schema_reader_open(schema_reader *self, const json *root);
void schema_reader_free(schema_reader *self);
/* Notes that `part` is at fault, if there is an error and nothing else is yet. */
void schema_blame(schema_reader *self, const json *part);
#define SCHEMA_FAIL(self, part, ...) (build_fail((self)->build, __VA_ARGS__), schema_blame(self, part))
/* Appends the JSON pointer of the part at fault. */
void schema_write_fault(strbuf *out, const schema_reader *self);

/* The alternatives of a value that all of these schemas accept. The caller frees them. */
alternative_vec schema_alternatives(schema_reader *self, const json *const *schemas, size_t count);
unsigned clauses_types(const clause_list *clauses);
/* The tightest bounds that a pair of keywords, such as KEYWORD_MIN_ITEMS and the next, gives. */
interval clauses_bounds(const clause_list *clauses, keyword least);
/* The values of the first `const` or `enum`, as an array. False if there is neither. */
bool clauses_listing(json *out, const clause_list *clauses);
/* As JSON Schema compares values. */
bool values_equal(builder *build, const json *one, const json *other);
