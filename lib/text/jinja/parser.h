/* What the parsers of expressions and of statements share. The first failure sticks, and the input then seems to end,
 * so that only jinja_compile has to look at the error. */
#pragma once

#include "lib/text/jinja/lexer.h"
#include "lib/text/jinja/syntax.h"

enum { JINJA_MAX_NESTING = 100 };

typedef struct {
    arena *pool;
    const jinja_lexeme *at, *end;
    map names;
    status error;
    int nesting;
    bool in_loop;
    bool conditional;            /* directly in an `if`, where Jinja lets a filter or a test be unknown until it runs */
    const jinja_lexeme *unknown; /* the name of the first unknown one that stands anywhere else */
    const jinja_node *macro;     /* the innermost one being read */
} jinja_parser;

/* parser.c */

void parser_fail(jinja_parser *parser, status_code code, const char *format, ...) PRINTF_LIKE(3, 4);
/* Fails with "the <what> '<name>' is not supported", at the line of the last lexeme read. */
void parser_refuse(jinja_parser *parser, const char *what, str name);
void parser_fail_expecting(jinja_parser *parser, const char *expected);
/* Fails past JINJA_MAX_NESTING. The caller lowers `nesting` again either way. */
bool parser_descend(jinja_parser *parser);

void parser_advance(jinja_parser *parser);
/* `word` is a name or a sign. */
bool parser_sees(const jinja_parser *parser, const char *word);
bool parser_takes(jinja_parser *parser, const char *word);
void parser_expect(jinja_parser *parser, const char *word);
const str *parser_expect_name(jinja_parser *parser);
const str *parser_intern(jinja_parser *parser, str name);
/* Whether another item of a list follows. It passes the comma before one, or else `close`. */
bool parser_has_item(jinja_parser *parser, bool is_first, const char *close);

__attribute__((returns_nonnull)) jinja_node *parser_node(jinja_parser *parser, jinja_node_kind kind, jinja_node *first,
                                                         jinja_node *second);
/* Stores `node` at the end of a chain, and returns the new end. */
jinja_node **parser_link(jinja_node **end, jinja_node *node);

/* parse_expression.c */

typedef jinja_node *parser_rule(jinja_parser *parser);

jinja_node *parse_expression(jinja_parser *parser);
/* An expression without an inline `if`. */
jinja_node *parse_condition(jinja_parser *parser);
/* One item, or a tuple of those that commas separate. */
jinja_node *parse_items(jinja_parser *parser, parser_rule *item);
/* What follows a `|`. */
jinja_node *parse_filter(jinja_parser *parser, jinja_node *subject);
