/* The nodes that read a value of a schema, in JSON or in a notation. Private to the compiler.
 *
 * A value is a call to a rule, which forks to a body for each alternative. Bodies read something and end in a
 * return. A rule is built after the value that first calls it, so schemas may refer to each other in any way, and no
 * depth of them deepens the stack. */
#pragma once

#include "lib/text/grammar/keywords.h"

/* What a rule is for, beyond its schemas. A plain value has none of these. */
enum {
    ROLE_LOOKALIKES = TYPE_ANY, /* with ROLE_TEXT, the types that it must not look like */
    ROLE_LIST = 1 << 8,         /* an object as a notation's list, of at least one argument */
    ROLE_TEXT = 1 << 9,         /* an argument that is a raw string, from `before_text` to `after_value` */
    ROLE_NOT_TEXT = 1 << 10,    /* any other argument of such a list */
};

typedef struct {
    int32_t label;
    unsigned role;
    const json *const *schemas;
    size_t count;
} pending_rule;

/* A grammar_notation as it was read from a source. All zero for JSON. */
typedef struct {
    int32_t number; /* the same for the same notation */
    str before_key, before_text, before_value, after_value, separator, quote;
    bool is_list, python_constants;
    const json *tokens;
    const dfa *strings; /* those that hold none of its ends */
} notation;

/* One for all the schemas of a grammar, so that they share their strings and numbers. */
typedef struct {
    schema_reader reader;
    builder *build;
    map rules, bodies, numbers, strings; /* their entries, by what makes them differ */
    map notations;                       /* by their source */
    VEC(pending_rule) pending;
    notation style; /* of the schema in hand */
    unsigned role;  /* of the rule in hand */
    int32_t leave;  /* the return */
    int32_t space;  /* the rule that reads one run of white space */
} value_compiler;

typedef struct {
    const json *schema;
    const json *notation; /* as in a source, or NULL */
    str label;            /* names the schema in the builder's error */
    bool only_objects, is_loose;
} value_request;

/* schema.c */
void values_init(value_compiler *self, builder *build);
void values_free(value_compiler *self);
int32_t values_compile(value_compiler *self, const value_request *request, int32_t next);
/* One that all of these schemas accept. */
int32_t values_call(value_compiler *self, const schema_vec *schemas, unsigned role, int32_t next);

/* notation.c: all that depends on how a value is written. */
void values_use_notation(value_compiler *self, const json *source);
int32_t values_space_rule(value_compiler *self);
/* White space, or none; after a comma; after a colon. */
int32_t values_space(value_compiler *self, int32_t next);
int32_t values_comma(value_compiler *self, int32_t next);
int32_t values_colon(value_compiler *self, int32_t next);
/* Some of the notation's punctuation. */
int32_t values_punctuation(value_compiler *self, str text, int32_t next);
/* Null or a boolean. */
int32_t values_constant(value_compiler *self, const json *value, int32_t next);
/* This string, and this key. */
int32_t values_quoted(value_compiler *self, str text, int32_t next);
int32_t values_key(value_compiler *self, str name, int32_t next);
/* The body of a string or a key that the automaton accepts. */
int32_t values_text(value_compiler *self, const dfa *texts, interval length, bool is_key);
/* What follows a key: its value, with the punctuation around that. `name` is NULL for a key that is not declared. */
int32_t values_after_key(value_compiler *self, const str *name, const schema_vec *schemas, int32_t next);

/* scalars.c: bodies, and the parts of them that arrays and objects need. */
int32_t values_listed(value_compiler *self, const clause_list *clauses, const json *listing, unsigned types);
/* Exactly this value of the clauses. */
int32_t values_literal(value_compiler *self, const clause_list *clauses, const json *value, int32_t next);
int32_t values_number(value_compiler *self, const clause_list *clauses, bool whole);
const dfa *values_string_automaton(value_compiler *self, const clause_list *clauses);
bool values_admit(value_compiler *self, const clause_list *clauses, const json *value);
/* Whether all of these schemas accept it. */
bool values_satisfy(value_compiler *self, const schema_vec *schemas, const json *value);

/* arrays.c and objects.c: bodies, and their halves of values_admit. */
int32_t values_array(value_compiler *self, const clause_list *clauses);
bool values_admit_array(value_compiler *self, const clause_list *clauses, const json *value);
int32_t values_object(value_compiler *self, const clause_list *clauses);
bool values_admit_object(value_compiler *self, const clause_list *clauses, const json *value);
