/* A compiled template: a tree that lives in its program's pool. */
#pragma once

#include "lib/text/jinja/jinja.h"
#include "lib/text/jinja/operators.h"

/* Each comment names the node's `first`, `second` and `third`. A plural is a chain through `next`. */
typedef enum {
    NODE_CONSTANT,
    NODE_VARIABLE,
    NODE_LIST,      /* items */
    NODE_TUPLE,     /* items */
    NODE_DICT,      /* keys and values in turn */
    NODE_ATTRIBUTE, /* object */
    NODE_ITEM,      /* object, key */
    NODE_SLICE,     /* object, three bounds */
    NODE_CALL,      /* function, arguments */
    NODE_BUILTIN,   /* the subject of a filter or a test, arguments; its builtin is NULL if the name is unknown */
    NODE_ARGUMENT,  /* value; it has a name if passed by keyword */
    NODE_SPREAD,    /* the list after `*` */
    NODE_KEYWORDS,  /* the dict after `**` */
    NODE_NOT,       /* operand */
    NODE_NEGATE,    /* operand */
    NODE_AND,       /* left, right */
    NODE_OR,        /* left, right */
    NODE_BINARY,    /* left, right */
    NODE_COMPARE,   /* left, operands */
    NODE_OPERAND,   /* right */
    NODE_CHOICE,    /* condition, value, other value or NULL */
    NODE_CAPTURE,   /* statements, whose output is the value */

    NODE_OUTPUT, /* value */
    NODE_IF,     /* branches */
    NODE_BRANCH, /* condition or NULL, statements */
    NODE_FOR,    /* a NODE_LOOP, statements, those after `else` */
    NODE_LOOP,   /* target, sequence, condition or NULL */
    NODE_SET,    /* target, value */
    NODE_WITH,   /* NODE_SETs, statements */
    NODE_MACRO,  /* parameters as NODE_ARGUMENTs with their defaults, statements */
    NODE_BREAK,
    NODE_CONTINUE,
} jinja_node_kind;

typedef struct jinja_node {
    jinja_node_kind kind;
    int line;
    struct jinja_node *first, *second, *third, *next;
    const str *name; /* equal names are the same pointer */
    union {
        jinja_value constant;
        jinja_operator operation;
        const struct jinja_builtin *builtin;
    };
} jinja_node;

struct jinja_program {
    arena pool;
    const jinja_node *statements;
    const str *loop_name;
};
