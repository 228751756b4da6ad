/* Alternatives in the making, between logic.c and negation.c.
 *
 * `$ref`, `allOf` and `anyOf` are multiplied out at once. The rest of the logic waits as duties, since it is far
 * cheaper once all else about a value is known: most cases then prove impossible. Without its duties, a draft takes
 * every value that its schemas do, and perhaps more. That makes it the safe thing to avoid where a schema has to fail.
 */
#pragma once

#include "lib/text/grammar/keywords.h"

typedef struct duty {
    keyword which;
    const clause *owner;
    size_t index; /* of the branch of a `oneOf` that was taken, or of a dependency */
    const struct duty *rest;
} duty;

typedef struct {
    const clause_list *clauses;
    const duty *duties;
} draft;

typedef VEC(draft) draft_vec;

/* logic.c */
/* Keeps of each draft what also satisfies the schema, or the clause. */
void drafts_narrow(schema_reader *self, draft_vec *drafts, const json *schema);
void drafts_add_clause(builder *build, draft_vec *drafts, const clause *added);
/* Those of a value that all of these schemas accept. The caller frees them. */
draft_vec drafts_of(schema_reader *self, const json *const *schemas, size_t count);
/* Those of the value of an object's key, by the schemas that certainly hold for it. */
draft_vec drafts_of_key(schema_reader *self, const clause_list *clauses, str name);
/* A made-up clause, in the pool, that holds for now only to these types. */
clause *clause_new(builder *build, unsigned types);
const clause *clause_with_key(builder *build, unsigned types, str name);
const clause *clause_without_key(builder *build, unsigned types, str name);
/* For an array whose first item satisfies the schema. */
const clause *clause_with_first_item(builder *build, unsigned types, const json *schema);
bool clauses_require(builder *build, const clause_list *clauses, str name);
bool clauses_may_write(schema_reader *self, const clause_list *clauses, str name);

/* negation.c */
/* True only if no value satisfies the draft. It may fail to see that. */
bool draft_is_empty(schema_reader *self, draft candidate);
/* The same for the first item of its arrays. */
bool draft_has_no_first_item(schema_reader *self, draft candidate);
/* Keeps of each draft only what certainly fails the schema, and of that as much as it can. `cause` is the keyword. */
void drafts_exclude(schema_reader *self, draft_vec *drafts, const json *schema, const json *cause);
