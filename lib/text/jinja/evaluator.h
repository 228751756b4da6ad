/* What the evaluation of expressions, statements and loops shares during one rendering. */
#pragma once

#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/syntax.h"

typedef struct jinja_binding {
    const str *name;
    jinja_value value;
    struct jinja_binding *next;
} jinja_binding;

/* The variables of the template, of one pass of a loop, of a block or of a macro's call. */
typedef struct jinja_scope {
    struct jinja_scope *parent;
    jinja_binding *bindings;
    bool kept; /* a macro sees it, so it must last as long as the run */
} jinja_scope;

typedef struct jinja_macro {
    const jinja_node *definition;
    jinja_scope *scope;
} jinja_macro;

typedef struct {
    jinja_run *run;
    const jinja_program *program;
    const jinja_dict *variables;
    jinja_value output;
    jinja_scope *scope;
    /* Used again, so that a loop's memory does not grow with its passes. */
    jinja_scope *spare_scopes;
    jinja_binding *spare_bindings;
    VEC(jinja_argument) arguments; /* of the calls under way */
} jinja_evaluator;

typedef enum { FLOW_ONWARD, FLOW_BREAK, FLOW_CONTINUE } jinja_flow;

/* scope.c */

/* Starts a scope within `parent`, and returns the one to pass to jinja_close_scope. */
jinja_scope *jinja_open_scope(jinja_evaluator *state, jinja_scope *parent);
void jinja_close_scope(jinja_evaluator *state, jinja_scope *previous);
void jinja_keep_scope(jinja_scope *scope);
void jinja_bind(jinja_evaluator *state, const str *name, jinja_value value);
/* `target` is a variable, a namespace's attribute, or a tuple of targets. */
void jinja_assign(jinja_evaluator *state, const jinja_node *target, jinja_value value);
jinja_value jinja_look_up(jinja_evaluator *state, const str *name);

/* evaluate.c */

jinja_value jinja_evaluate(jinja_evaluator *state, const jinja_node *expression);

/* execute.c */

jinja_flow jinja_execute(jinja_evaluator *state, const jinja_node *statements);
/* What the statements write, in the current scope. */
jinja_value jinja_capture(jinja_evaluator *state, const jinja_node *statements);

/* loop.c */

jinja_flow jinja_execute_for(jinja_evaluator *state, const jinja_node *statement);
jinja_value jinja_loop_attribute(jinja_evaluator *state, struct jinja_loop *loop, str name);
