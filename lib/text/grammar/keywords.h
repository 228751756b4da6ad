/* A schema's keywords, checked, and its logic multiplied out. Private to the compiler.
 *
 * `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and the like vanish here. What remains of a value's schemas is a list
 * of alternatives, and an alternative is a list of clauses: schemas whose other keywords must all hold. Every value of
 * an alternative is valid, but where a schema has to fail, some valid values may be in none (see negation.c). */
#pragma once

#include "lib/base/json.h"
#include "lib/text/grammar/dfa.h"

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
    KEYWORD_ITEMS,
    KEYWORD_PREFIX_ITEMS,
    KEYWORD_ADDITIONAL_ITEMS,
    KEYWORD_MIN_ITEMS,
    KEYWORD_MAX_ITEMS,
    KEYWORD_UNIQUE_ITEMS,
    KEYWORD_PROPERTIES,
    KEYWORD_PATTERN_PROPERTIES,
    KEYWORD_REQUIRED,
    KEYWORD_ADDITIONAL_PROPERTIES,
    KEYWORD_PROPERTY_NAMES,
    KEYWORD_MIN_PROPERTIES,
    KEYWORD_MAX_PROPERTIES,
    /* From here on, the logic. */
    KEYWORD_REF,
    KEYWORD_ALL_OF,
    KEYWORD_ANY_OF,
    KEYWORD_ONE_OF,
    KEYWORD_NULLABLE,      /* OpenAPI's: null will do, whatever the other keywords say */
    KEYWORD_DISCRIMINATOR, /* OpenAPI's: its property is required */
    /* From here on, the logic that may cost valid values, and that a loose schema therefore loses. */
    KEYWORD_NOT,
    KEYWORD_CONTAINS,
    KEYWORD_DEPENDENT_REQUIRED,
    KEYWORD_IF,
    KEYWORD_THEN,
    KEYWORD_ELSE,
    KEYWORD_DEPENDENCIES,
    KEYWORD_DEPENDENT_SCHEMAS,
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
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = (1 << 7) - 1,
};

typedef struct {
    const json *schema;
    const json *values[KEYWORD_COUNT]; /* NULL for those that it lacks */
    const json *target;                /* of its `$ref` */
    unsigned types;
    bool constrains; /* beyond its logic */
    bool is_open;    /* a keyword that was left out may have declared keys, so any may be written */
    /* No keyword says these, so only the clauses that the logic makes up have them. */
    const json *unlisted;  /* an array of the values that will not do */
    const json *unmatched; /* a pattern that a string must not match */
    struct {
        str name;           /* its ptr is NULL if there is none */
        const json *schema; /* or NULL */
        bool is_required;
    } key; /* of an object, which does not count as declaring its properties */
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
    bool is_loose;        /* in that document, what cannot be enforced is left out */
    map clauses;          /* by the address of their schema */
    map automata;         /* by pattern */
    map refused;          /* the patterns that loose documents have lost */
    map complements;      /* by the address of an automaton */
    map intersections;    /* by the addresses of two */
    map resources;        /* the document's schemas, by the URI that an `$id` or `$anchor` gives them */
    map bases;            /* URIs, by the address of a `$ref` that lies under an `$id` */
    map drafts;           /* by the address of a schema that has to fail */
    map negations;        /* by the same */
    const json *at_fault; /* the part that the builder's error is about, if any is known */
    const json *narrowed; /* the document's last keyword that may have cost valid values */
    int32_t depth;
} schema_reader;

/* keywords.c */
void schema_reader_open(schema_reader *self, const json *root, bool is_loose);
void schema_reader_free(schema_reader *self);
/* Notes that `part` is at fault, if there is an error and nothing else is yet. */
void schema_blame(schema_reader *self, const json *part);
#define SCHEMA_FAIL(self, part, ...) (build_fail((self)->build, __VA_ARGS__), schema_blame(self, part))
/* Appends the JSON pointer of the part at fault. */
void schema_write_fault(strbuf *out, const schema_reader *self);

const clause *schema_clause(schema_reader *self, const json *schema);

/* Accepts the texts that match in every dialect. NULL after an error, or if a loose schema loses the pattern. */
const dfa *schema_matching(schema_reader *self, str pattern);
/* Accepts only texts that match in none. */
const dfa *schema_not_matching(schema_reader *self, str pattern);
/* As dfa_intersect, but the same two give the same one, since a string's nodes are shared by its automaton's address.
 */
const dfa *schema_intersect(schema_reader *self, const dfa *one, const dfa *other);

/* Adds the schemas that the clause has for a key. Dialects may disagree on whether a pattern matches it, and such a
 * schema is added only if `doubtful_too`. */
void clause_key_schemas(schema_reader *self, const clause *rules, str name, bool doubtful_too, schema_vec *out);
/* The schema of an array's item, or NULL. */
const json *clause_item_schema(const clause *rules, size_t index);
/* Those that all the clauses have for it. The caller frees them. */
schema_vec clauses_item_schemas(builder *build, const clause_list *clauses, size_t index);
/* The array of the first items' schemas, or NULL. */
const json *clause_tuple(const clause *rules);
/* Whether keys that no clause names or has a pattern for may be written. A schema that declares properties and says
 * nothing of others gets none: that is valid, and what its author wants. */
bool clauses_take_other_keys(const clause_list *clauses);
unsigned clauses_types(const clause_list *clauses);
/* The tightest bounds that a pair of keywords, such as KEYWORD_MIN_ITEMS and the next, gives. */
interval clauses_bounds(const clause_list *clauses, keyword least);
/* The values of the first `const` or `enum`, as an array. False if there is neither. */
bool clauses_listing(json *out, const clause_list *clauses);
/* As JSON Schema compares values. */
bool values_equal(builder *build, const json *one, const json *other);
unsigned values_type(const json *value);
bool values_listed_in(builder *build, const json *list, const json *value);
/* As json_member, but paid for, and `object` may be NULL. */
const json *values_member(builder *build, const json *object, str name);

/* references.c */
void schema_find_resources(schema_reader *self);
const json *schema_resolve(schema_reader *self, const json *reference);

/* logic.c */
/* The alternatives of a value that all of these schemas accept. The caller frees them. */
alternative_vec schema_alternatives(schema_reader *self, const json *const *schemas, size_t count);
/* The types that a parser, which follows only `$ref`, `allOf`, `anyOf` and `oneOf`, finds for such a value; and all
 * that it may find for a key of it. `name` is NULL for any key that an alternative does not declare. */
unsigned schema_types(schema_reader *self, const json *const *schemas, size_t count);
unsigned schema_key_types(schema_reader *self, const json *schema, const str *name);
