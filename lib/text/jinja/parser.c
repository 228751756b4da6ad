#include "lib/text/jinja/parser.h"

enum { MAX_QUOTED_BYTES = 60 };

void parser_fail(jinja_parser *parser, status_code code, const char *format, ...) {
    if (!parser->error) {
        strbuf message = {0};
        va_list arguments;
        va_start(arguments, format);
        strbuf_vprintf(&message, format, arguments);
        va_end(arguments);
        parser->error = status_fail(code, "line %d: %s", parser->at->line, message.ptr);
        strbuf_free(&message);
        parser->at = parser->end;
    }
}

void parser_refuse(jinja_parser *parser, const char *what, str name) {
    if (!parser->error) {
        parser->at--;
        parser_fail(parser, STATUS_UNSUPPORTED, "the %s '%.*s' is not supported", what,
                    STR_ARG(str_excerpt(name, MAX_QUOTED_BYTES)));
    }
}

void parser_fail_expecting(jinja_parser *parser, const char *expected) {
    if (parser->at == parser->end) {
        parser_fail(parser, STATUS_INVALID, "expected %s before the end", expected);
    } else {
        parser_fail(parser, STATUS_INVALID, "expected %s, not '%.*s'", expected,
                    STR_ARG(str_excerpt(parser->at->text, MAX_QUOTED_BYTES)));
    }
}

bool parser_descend(jinja_parser *parser) {
    if (++parser->nesting > JINJA_MAX_NESTING) {
        parser_fail(parser, STATUS_LIMIT, "nesting is deeper than the limit of %d levels", JINJA_MAX_NESTING);
    }
    return !parser->error;
}

void parser_advance(jinja_parser *parser) {
    parser->at += parser->at != parser->end;
}

bool parser_sees(const jinja_parser *parser, const char *word) {
    return (parser->at->kind == LEXEME_NAME || parser->at->kind == LEXEME_SIGN) && str_is(parser->at->text, word);
}

bool parser_takes(jinja_parser *parser, const char *word) {
    bool seen = parser_sees(parser, word);
    parser->at += seen;
    return seen;
}

void parser_expect(jinja_parser *parser, const char *word) {
    if (!parser_takes(parser, word)) {
        parser_fail_expecting(parser, arena_format(parser->pool, "'%s'", word));
    }
}

const str *parser_intern(jinja_parser *parser, str name) {
    str *known = map_get(&parser->names, name);
    if (!known) {
        known = arena_alloc(parser->pool, 1, sizeof *known);
        *known = name;
        map_put(&parser->names, name, known);
    }
    return known;
}

const str *parser_expect_name(jinja_parser *parser) {
    if (parser->at->kind != LEXEME_NAME) {
        parser_fail_expecting(parser, "a name");
    }
    const str *name = parser_intern(parser, parser->at->text);
    parser_advance(parser);
    return name;
}

bool parser_has_item(jinja_parser *parser, bool is_first, const char *close) {
    if ((is_first || parser_takes(parser, ",")) && !parser_sees(parser, close)) {
        return !parser->error;
    }
    parser_expect(parser, close);
    return false;
}

jinja_node *parser_node(jinja_parser *parser, jinja_node_kind kind, jinja_node *first, jinja_node *second) {
    jinja_node *node = arena_alloc(parser->pool, 1, sizeof *node);
    *node = (jinja_node){.kind = kind, .line = parser->at->line, .first = first, .second = second};
    return node;
}

jinja_node **parser_link(jinja_node **end, jinja_node *node) {
    *end = node;
    return &node->next;
}
