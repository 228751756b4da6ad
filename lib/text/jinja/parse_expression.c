/* Expressions, with Jinja's precedence. Filters, tests and methods are looked up here, so that a template that needs
 * one that is missing is refused when it loads. A name that Jinja does not know either is treated as Jinja treats it.
 */
#include <string.h>

#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/parser.h"
#include "lib/text/jinja/text.h"

typedef enum { LEVEL_COMPARE, LEVEL_SUM, LEVEL_CONCATENATE, LEVEL_PRODUCT, LEVEL_POWER, LEVEL_UNARY } precedence;

static const struct {
    const char *word;
    precedence level;
} operators[] = {
    [JINJA_ADD] = {"+", LEVEL_SUM},
    [JINJA_SUBTRACT] = {"-", LEVEL_SUM},
    [JINJA_MULTIPLY] = {"*", LEVEL_PRODUCT},
    [JINJA_DIVIDE] = {"/", LEVEL_PRODUCT},
    [JINJA_FLOOR_DIVIDE] = {"//", LEVEL_PRODUCT},
    [JINJA_MODULO] = {"%", LEVEL_PRODUCT},
    [JINJA_POWER] = {"**", LEVEL_POWER},
    [JINJA_CONCATENATE] = {"~", LEVEL_CONCATENATE},
    [JINJA_EQUAL] = {"==", LEVEL_COMPARE},
    [JINJA_NOT_EQUAL] = {"!=", LEVEL_COMPARE},
    [JINJA_LESS] = {"<", LEVEL_COMPARE},
    [JINJA_LESS_OR_EQUAL] = {"<=", LEVEL_COMPARE},
    [JINJA_GREATER] = {">", LEVEL_COMPARE},
    [JINJA_GREATER_OR_EQUAL] = {">=", LEVEL_COMPARE},
    [JINJA_IN] = {"in", LEVEL_COMPARE},
    [JINJA_NOT_IN] = {"not", LEVEL_COMPARE},
};

static jinja_node *constant(jinja_parser *parser, jinja_value value) {
    jinja_node *node = parser_node(parser, NODE_CONSTANT, NULL, NULL);
    node->constant = value;
    return node;
}

static bool is_string_constant(const jinja_node *node) {
    return node->kind == NODE_CONSTANT && node->constant.type == JINJA_STRING;
}

/* Strings side by side are one. */
static jinja_node *parse_literal(jinja_parser *parser) {
    jinja_node *node = constant(parser, parser->at->value);
    const jinja_lexeme *first = parser->at++;
    size_t bytes = first->value.count;
    while (is_string_constant(node) && parser->at->value.type == JINJA_STRING) {
        bytes += parser->at++->value.count;
    }
    if (parser->at > first + 1) {
        char *joined = arena_alloc(parser->pool, bytes, 1);
        node->constant = jinja_string((str){joined, bytes});
        for (const jinja_lexeme *part = first; part != parser->at; part++) {
            joined = mempcpy(joined, part->value.bytes, part->value.count);
        }
    }
    return node;
}

static bool is_parameter(const jinja_node *macro, const str *name) {
    const jinja_node *parameter = macro->first;
    while (parameter && parameter->name != name) {
        parameter = parameter->next;
    }
    return parameter != NULL;
}

static jinja_node *parse_name(jinja_parser *parser) {
    const str *name = parser_expect_name(parser);
    if (jinja_is_listed(*name, "true True false False")) {
        return constant(parser, jinja_bool(name->len == strlen("true")));
    }
    if (jinja_is_listed(*name, "none None")) {
        return constant(parser, JINJA_EMPTY(JINJA_NONE));
    }
    if (parser->macro && jinja_is_listed(*name, "caller kwargs varargs") && !is_parameter(parser->macro, name)) {
        parser_refuse(parser, "macro variable", *name);
    }
    if (parser_sees(parser, "(") && jinja_is_listed(*name, "cycler joiner lipsum loop super")) {
        parser_refuse(parser, "function", *name);
    }
    jinja_node *node = parser_node(parser, NODE_VARIABLE, NULL, NULL);
    node->name = name;
    return node;
}

static jinja_node *parse_container(jinja_parser *parser, jinja_node_kind kind, const char *close) {
    jinja_node *node = parser_node(parser, kind, NULL, NULL);
    for (jinja_node **end = &node->first; parser_has_item(parser, !node->first, close);) {
        end = parser_link(end, parse_expression(parser));
        if (kind == NODE_DICT) {
            parser_expect(parser, ":");
            end = parser_link(end, parse_expression(parser));
        }
    }
    return node;
}

static jinja_node *parse_primary(jinja_parser *parser) {
    if (parser->at->kind == LEXEME_NAME) {
        return parse_name(parser);
    }
    if (parser->at->kind == LEXEME_LITERAL) {
        return parse_literal(parser);
    }
    if (parser_takes(parser, "[")) {
        return parse_container(parser, NODE_LIST, "]");
    }
    if (parser_takes(parser, "{")) {
        return parse_container(parser, NODE_DICT, "}");
    }
    if (parser_takes(parser, "(")) {
        jinja_node *node = parser_sees(parser, ")") ? parser_node(parser, NODE_TUPLE, NULL, NULL)
                                                    : parse_items(parser, parse_expression);
        parser_expect(parser, ")");
        return node;
    }
    parser_fail_expecting(parser, "an expression");
    return constant(parser, JINJA_EMPTY(JINJA_NONE));
}

/* After the opening parenthesis. Positional arguments come first in the result. */
static jinja_node *parse_arguments(jinja_parser *parser) {
    jinja_node *arguments = NULL;
    bool after_keyword = false;
    for (jinja_node **end = &arguments; parser_has_item(parser, !arguments, ")");) {
        jinja_node *argument = parser_node(parser, NODE_ARGUMENT, NULL, NULL);
        if (parser_takes(parser, "*")) {
            argument->kind = NODE_SPREAD;
        } else if (parser_takes(parser, "**")) {
            argument->kind = NODE_KEYWORDS;
        } else if (parser->at->kind == LEXEME_NAME && str_is(parser->at[1].text, "=")) {
            argument->name = parser_expect_name(parser);
            parser_advance(parser);
        }
        bool is_keyword = argument->name || argument->kind == NODE_KEYWORDS;
        if (after_keyword && !is_keyword) {
            parser_fail(parser, STATUS_INVALID, "a positional argument follows a keyword argument");
        }
        after_keyword = is_keyword;
        argument->first = parse_expression(parser);
        end = parser_link(end, argument);
    }
    return arguments;
}

static jinja_node *parse_call(jinja_parser *parser, jinja_node *function) {
    if (function->kind == NODE_ATTRIBUTE && jinja_is_missing_method(*function->name)) {
        parser_refuse(parser, "method", *function->name);
    }
    jinja_node *call = parser_node(parser, NODE_CALL, function, NULL);
    call->second = parse_arguments(parser);
    return call;
}

static jinja_node *parse_bound(jinja_parser *parser) {
    bool omitted = parser_sees(parser, ":") || parser_sees(parser, "]");
    return omitted ? constant(parser, JINJA_EMPTY(JINJA_NONE)) : parse_expression(parser);
}

static jinja_node *parse_subscript(jinja_parser *parser, jinja_node *object) {
    jinja_node *node = parser_node(parser, NODE_ITEM, object, NULL);
    node->second = parse_bound(parser);
    if (parser_takes(parser, ":")) {
        node->kind = NODE_SLICE;
        jinja_node *stop = node->second->next = parse_bound(parser);
        stop->next = parser_takes(parser, ":") ? parse_bound(parser) : constant(parser, JINJA_EMPTY(JINJA_NONE));
    } else if (is_string_constant(node->second)) {
        node->name = parser_intern(parser, jinja_text(node->second->constant));
    }
    parser_expect(parser, "]");
    return node;
}

static jinja_node *parse_postfixes(jinja_parser *parser, jinja_node *node) {
    for (;;) {
        if (parser_takes(parser, "(")) {
            node = parse_call(parser, node);
        } else if (parser_takes(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (!parser_takes(parser, ".")) {
            return node;
        } else if (parser->at->value.type == JINJA_INTEGER) {
            node = parser_node(parser, NODE_ITEM, node, parse_literal(parser));
        } else {
            node = parser_node(parser, NODE_ATTRIBUTE, node, NULL);
            node->name = parser_expect_name(parser);
        }
    }
}

/* Refuses what transformers would run and is not implemented here. NULL also if Jinja has no such name. */
static const jinja_builtin *find_builtin(jinja_parser *parser, bool is_filter, str name) {
    const jinja_builtin *builtin = is_filter ? jinja_find_filter(name) : jinja_find_test(name);
    const char *missing = is_filter ? "attr batch center filesizeformat forceescape groupby pprint random round slice "
                                      "striptags truncate urlencode urlize wordcount wordwrap xmlattr"
                                    : "escaped filter lower test upper";
    if (!builtin && jinja_is_listed(name, missing)) {
        parser_refuse(parser, is_filter ? "filter" : "test", name);
    }
    return builtin;
}

static void parse_builtin_name(jinja_parser *parser, jinja_node *node, bool is_filter) {
    const jinja_lexeme *name = parser->at;
    node->name = parser_expect_name(parser);
    node->builtin = find_builtin(parser, is_filter, *node->name);
    if (!node->builtin && !parser->conditional && !parser->unknown) {
        parser->unknown = name;
    }
}

/* map, select and their kin name another filter or test in a string. */
static void check_named_builtin(jinja_parser *parser, str filter, const jinja_node *argument) {
    if (argument && jinja_is_listed(filter, "selectattr rejectattr")) {
        argument = argument->next;
    }
    if (argument && !argument->name && is_string_constant(argument->first) &&
        jinja_is_listed(filter, "map select reject selectattr rejectattr")) {
        find_builtin(parser, str_is(filter, "map"), jinja_text(argument->first->constant));
    }
}

jinja_node *parse_filter(jinja_parser *parser, jinja_node *subject) {
    jinja_node *node = parser_node(parser, NODE_BUILTIN, subject, NULL);
    parse_builtin_name(parser, node, true);
    if (parser_takes(parser, "(")) {
        node->second = parse_arguments(parser);
        check_named_builtin(parser, *node->name, node->second);
    }
    return node;
}

static bool sees_bare_argument(const jinja_parser *parser) {
    if (parser->at->kind == LEXEME_NAME) {
        return !jinja_is_listed(parser->at->text, "else or and");
    }
    return parser->at->kind == LEXEME_LITERAL || parser_sees(parser, "[") || parser_sees(parser, "{");
}

static jinja_node *parse_test(jinja_parser *parser, jinja_node *subject) {
    jinja_node *node = parser_node(parser, NODE_BUILTIN, subject, NULL);
    bool negated = parser_takes(parser, "not");
    parse_builtin_name(parser, node, false);
    if (parser_takes(parser, "(")) {
        node->second = parse_arguments(parser);
    } else if (sees_bare_argument(parser)) {
        node->second = parser_node(parser, NODE_ARGUMENT, parse_postfixes(parser, parse_primary(parser)), NULL);
    }
    return negated ? parser_node(parser, NODE_NOT, node, NULL) : node;
}

static jinja_node *nested(jinja_parser *parser, parser_rule *rule) {
    jinja_node *node = parser_descend(parser) ? rule(parser) : constant(parser, JINJA_EMPTY(JINJA_NONE));
    parser->nesting--;
    return node;
}

static jinja_node *parse_signed(jinja_parser *parser) {
    if (parser_takes(parser, "-")) {
        return parser_node(parser, NODE_NEGATE, nested(parser, parse_signed), NULL);
    }
    if (parser_takes(parser, "+")) {
        jinja_node *negated = parser_node(parser, NODE_NEGATE, nested(parser, parse_signed), NULL);
        return parser_node(parser, NODE_NEGATE, negated, NULL);
    }
    return parse_postfixes(parser, parse_primary(parser));
}

static jinja_node *parse_filtered(jinja_parser *parser) {
    for (jinja_node *node = parse_signed(parser);;) {
        if (parser_takes(parser, "|")) {
            node = parse_filter(parser, node);
        } else if (parser_takes(parser, "is")) {
            node = parse_test(parser, node);
        } else {
            return node;
        }
    }
}

static bool takes_operator(jinja_parser *parser, precedence level, jinja_operator *out) {
    for (size_t i = 0; i < COUNT_OF(operators); i++) {
        if (operators[i].level == level && parser_takes(parser, operators[i].word)) {
            *out = (jinja_operator)i;
            if (*out == JINJA_NOT_IN) {
                parser_expect(parser, "in");
            }
            return true;
        }
    }
    return false;
}

static jinja_node *parse_arithmetic(jinja_parser *parser, precedence level) {
    if (level == LEVEL_UNARY) {
        return parse_filtered(parser);
    }
    jinja_node *node = parse_arithmetic(parser, level + 1);
    for (jinja_operator operation; takes_operator(parser, level, &operation);) {
        node = parser_node(parser, NODE_BINARY, node, NULL);
        node->operation = operation;
        node->second = parse_arithmetic(parser, level + 1);
    }
    return node;
}

static jinja_node *parse_comparison(jinja_parser *parser) {
    if (parser_takes(parser, "not")) {
        return parser_node(parser, NODE_NOT, nested(parser, parse_comparison), NULL);
    }
    jinja_node *left = parse_arithmetic(parser, LEVEL_SUM);
    jinja_node *operands = NULL;
    jinja_node **end = &operands;
    for (jinja_operator operation; takes_operator(parser, LEVEL_COMPARE, &operation);) {
        jinja_node *operand = parser_node(parser, NODE_OPERAND, parse_arithmetic(parser, LEVEL_SUM), NULL);
        operand->operation = operation;
        end = parser_link(end, operand);
    }
    return operands ? parser_node(parser, NODE_COMPARE, left, operands) : left;
}

static jinja_node *parse_conjunction(jinja_parser *parser) {
    jinja_node *node = parse_comparison(parser);
    while (parser_takes(parser, "and")) {
        node = parser_node(parser, NODE_AND, node, parse_comparison(parser));
    }
    return node;
}

jinja_node *parse_condition(jinja_parser *parser) {
    jinja_node *node = parse_conjunction(parser);
    while (parser_takes(parser, "or")) {
        node = parser_node(parser, NODE_OR, node, parse_conjunction(parser));
    }
    return node;
}

static jinja_node *parse_choice(jinja_parser *parser) {
    const jinja_lexeme *unknown = parser->unknown;
    jinja_node *node = parse_condition(parser);
    while (parser_takes(parser, "if")) {
        node = parser_node(parser, NODE_CHOICE, parse_condition(parser), node);
        node->third = parser_takes(parser, "else") ? parse_expression(parser) : NULL;
        parser->unknown = unknown;
    }
    return node;
}

jinja_node *parse_expression(jinja_parser *parser) {
    return nested(parser, parse_choice);
}

jinja_node *parse_items(jinja_parser *parser, parser_rule *item) {
    jinja_node *first = nested(parser, item);
    if (!parser_sees(parser, ",")) {
        return first;
    }
    jinja_node **end = &first->next;
    while (parser_takes(parser, ",") && parser->at->kind != LEXEME_CLOSE && !parser_sees(parser, ")")) {
        end = parser_link(end, nested(parser, item));
    }
    return parser_node(parser, NODE_TUPLE, first, NULL);
}
