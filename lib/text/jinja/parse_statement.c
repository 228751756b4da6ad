/* Tags and whole templates. */
#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/parser.h"

static jinja_node *parse_statements(jinja_parser *parser);

static void close_tag(jinja_parser *parser) {
    if (parser->at->kind != LEXEME_CLOSE) {
        parser_fail_expecting(parser, "the end of the tag");
    }
    parser_advance(parser);
}

/* The end of this tag and the statements after it, up to the word of the tag that stops them. */
static jinja_node *parse_branch(jinja_parser *parser) {
    parser_takes(parser, ":");
    close_tag(parser);
    jinja_node *statements = parser_descend(parser) ? parse_statements(parser) : NULL;
    parser->nesting--;
    return statements;
}

/* The same for a block with a scope of its own. */
static jinja_node *parse_body(jinja_parser *parser, bool in_loop) {
    bool was_in_loop = parser->in_loop, was_conditional = parser->conditional;
    parser->in_loop = in_loop;
    parser->conditional = false;
    jinja_node *statements = parse_branch(parser);
    parser->in_loop = was_in_loop;
    parser->conditional = was_conditional;
    return statements;
}

static jinja_node *parse_target(jinja_parser *parser) {
    if (parser_takes(parser, "(")) {
        jinja_node *targets = parse_items(parser, parse_target);
        parser_expect(parser, ")");
        return targets;
    }
    jinja_node *target = parser_node(parser, NODE_VARIABLE, NULL, NULL);
    target->name = parser_expect_name(parser);
    if (parser_takes(parser, ".")) {
        target = parser_node(parser, NODE_ATTRIBUTE, target, NULL);
        target->name = parser_expect_name(parser);
    }
    return target;
}

static void parse_if(jinja_parser *parser, jinja_node *node) {
    bool was_conditional = parser->conditional;
    parser->conditional = true;
    jinja_node **end = &node->first;
    do {
        jinja_node *condition = parse_items(parser, parse_condition);
        end = parser_link(end, parser_node(parser, NODE_BRANCH, condition, parse_branch(parser)));
    } while (parser_takes(parser, "elif"));
    if (parser_takes(parser, "else")) {
        *end = parser_node(parser, NODE_BRANCH, NULL, parse_branch(parser));
    }
    parser->conditional = was_conditional;
    parser_expect(parser, "endif");
}

static void parse_for(jinja_parser *parser, jinja_node *node) {
    jinja_node *loop = node->first = parser_node(parser, NODE_LOOP, parse_items(parser, parse_target), NULL);
    parser_expect(parser, "in");
    loop->second = parse_items(parser, parse_condition);
    loop->third = parser_takes(parser, "if") ? parse_expression(parser) : NULL;
    if (parser_takes(parser, "recursive")) {
        parser_refuse(parser, "kind of loop", STR("recursive"));
    }
    node->second = parse_body(parser, true);
    node->third = parser_takes(parser, "else") ? parse_body(parser, parser->in_loop) : NULL;
    parser_expect(parser, "endfor");
}

/* A body's output, passed through the filters that its tag lists. */
static jinja_node *parse_capture(jinja_parser *parser, bool filtered, const char *end_word) {
    jinja_node *capture = parser_node(parser, NODE_CAPTURE, NULL, NULL);
    jinja_node *value = capture;
    for (; filtered; filtered = parser_takes(parser, "|")) {
        value = parse_filter(parser, value);
    }
    capture->first = parse_body(parser, false);
    parser_expect(parser, end_word);
    return value;
}

static void parse_set(jinja_parser *parser, jinja_node *node) {
    node->first = parse_items(parser, parse_target);
    node->second = parser_takes(parser, "=") ? parse_items(parser, parse_expression)
                                             : parse_capture(parser, parser_takes(parser, "|"), "endset");
}

static void parse_filter_block(jinja_parser *parser, jinja_node *node) {
    node->first = parse_capture(parser, true, "endfilter");
}

/* It marks the assistant's words for training, and changes no text. */
static void parse_generation(jinja_parser *parser, jinja_node *node) {
    node->second = parse_body(parser, false);
    parser_expect(parser, "endgeneration");
}

static void parse_with(jinja_parser *parser, jinja_node *node) {
    jinja_node **end = &node->first;
    while (parser->at->kind != LEXEME_CLOSE && (!node->first || parser_takes(parser, ","))) {
        jinja_node *target = parse_target(parser);
        parser_expect(parser, "=");
        end = parser_link(end, parser_node(parser, NODE_SET, target, parse_expression(parser)));
    }
    node->second = parse_body(parser, parser->in_loop);
    parser_expect(parser, "endwith");
}

static void parse_macro(jinja_parser *parser, jinja_node *node) {
    node->name = parser_expect_name(parser);
    parser_expect(parser, "(");
    for (jinja_node **end = &node->first; parser_has_item(parser, !node->first, ")");) {
        jinja_node *parameter = parser_node(parser, NODE_ARGUMENT, NULL, NULL);
        parameter->name = parser_expect_name(parser);
        parameter->first = parser_takes(parser, "=") ? parse_expression(parser) : NULL;
        end = parser_link(end, parameter);
    }
    const jinja_node *outer = parser->macro;
    parser->macro = node;
    node->second = parse_body(parser, false);
    parser->macro = outer;
    parser_expect(parser, "endmacro");
}

static void parse_loop_control(jinja_parser *parser, jinja_node *node) {
    if (!parser->in_loop) {
        parser_fail(parser, STATUS_INVALID, "'%s' is not directly in a loop",
                    node->kind == NODE_BREAK ? "break" : "continue");
    }
}

static const struct {
    const char *word;
    jinja_node_kind kind;
    void (*parse)(jinja_parser *parser, jinja_node *node);
} tags[] = {
    {"if", NODE_IF, parse_if},
    {"for", NODE_FOR, parse_for},
    {"set", NODE_SET, parse_set},
    {"with", NODE_WITH, parse_with},
    {"macro", NODE_MACRO, parse_macro},
    {"filter", NODE_OUTPUT, parse_filter_block},
    {"generation", NODE_WITH, parse_generation},
    {"break", NODE_BREAK, parse_loop_control},
    {"continue", NODE_CONTINUE, parse_loop_control},
};

static void parse_tag(jinja_parser *parser, jinja_node *node) {
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        if (parser_takes(parser, tags[i].word)) {
            node->kind = tags[i].kind;
            tags[i].parse(parser, node);
            return;
        }
    }
    parser_refuse(parser, "tag", *parser_expect_name(parser));
}

static bool ends_body(str word) {
    return str_starts_with(word, STR("end")) || jinja_is_listed(word, "elif else");
}

static jinja_node *parse_statements(jinja_parser *parser) {
    jinja_node *statements = NULL;
    for (jinja_node **end = &statements; parser->at != parser->end;) {
        jinja_node *node = parser_node(parser, NODE_OUTPUT, NULL, NULL);
        const jinja_lexeme *start = parser->at++;
        if (start->kind == LEXEME_TEXT) {
            node->first = parser_node(parser, NODE_CONSTANT, NULL, NULL);
            node->first->constant = jinja_string(start->text);
        } else if (start->kind == LEXEME_OUTPUT_BEGIN) {
            node->first = parse_items(parser, parse_expression);
            close_tag(parser);
        } else if (ends_body(parser->at->text)) {
            break;
        } else {
            parse_tag(parser, node);
            close_tag(parser);
        }
        end = parser_link(end, node);
    }
    return statements;
}

static status parse_program(jinja_program *program, const jinja_lexeme_vec *lexemes) {
    jinja_parser parser = {.pool = &program->pool, .at = lexemes->items, .end = lexemes->items + lexemes->count - 1};
    program->loop_name = parser_intern(&parser, STR("loop"));
    program->statements = parse_statements(&parser);
    if (parser.at != parser.end) {
        parser_fail_expecting(&parser, "a tag that starts a block");
    }
    if (parser.unknown && !parser.error) {
        parser.at = parser.unknown + 1;
        parser_refuse(&parser, "filter or test", parser.unknown->text);
    }
    map_free(&parser.names);
    return parser.error;
}

status jinja_compile(jinja_program **out, str source) {
    jinja_program *program = mem_alloc(1, sizeof *program);
    jinja_lexeme_vec lexemes = {0};
    status error = jinja_lex(&lexemes, &program->pool, source);
    if (!error) {
        error = parse_program(program, &lexemes);
    }
    VEC_FREE(&lexemes);
    if (error) {
        jinja_program_free(program);
    }
    *out = error ? NULL : program;
    return error;
}

void jinja_program_free(jinja_program *program) {
    if (program) {
        arena_free(&program->pool);
        free(program);
    }
}
