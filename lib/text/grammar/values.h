/* The nodes that read a JSON value of a schema. Private to the compiler.
 *
 * A value is a call to a rule, which forks to a body for each alternative. Bodies start with a byte and end in a
 * return. A rule is built after the value that first calls it, so schemas may refer to each other in any way, and no
 * depth of them deepens the stack. */
#pragma once

#include "lib/text/grammar/keywords.h"

typedef struct {
    int32_t label;
    const json *const *schemas;
    size_t count;
} pending_rule;

/* One for all the schemas of a grammar, so that they share their strings and numbers. */
typedef struct {
    schema_reader reader;
    builder *build;
    map rules, bodies, numbers, strings; /* their entries, by what makes them differ */
    VEC(pending_rule) pending;
    int32_t leave; /* the return */
    int32_t space; /* the rule that reads one run of white space */
} value_compiler;

/* schema.c */
void values_init(value_compiler *self, builder *build);
void values_free(value_compiler *self);
/* `label` names the schema in the builder's error. */
int32_t values_compile(value_compiler *self, const json *schema, bool only_objects, str label, int32_t next);
/* One that all of these schemas accept. */
int32_t values_call(value_compiler *self, const schema_vec *schemas, int32_t next);
/* White space, or none; after a comma; after a colon. */
int32_t values_space(value_compiler *self, int32_t next);
int32_t values_comma(value_compiler *self, int32_t next);
int32_t values_colon(value_compiler *self, int32_t next);

/* scalars.c: bodies, and the parts of them that objects need for their names. */
int32_t values_listed(value_compiler *self, const clause_list *clauses, const json *listing);
int32_t values_number(value_compiler *self, const clause_list *clauses, bool whole);
/* But none of the `excluded` texts. */
int32_t values_string(value_compiler *self, const clause_list *clauses, const str *excluded, size_t count);
int32_t values_quoted(value_compiler *self, str text, int32_t next);
bool values_admit(value_compiler *self, const clause_list *clauses, const json *value);

/* containers.c: bodies. */
int32_t values_array(value_compiler *self, const clause_list *clauses);
int32_t values_object(value_compiler *self, const clause_list *clauses);
