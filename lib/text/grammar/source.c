/* A source is the elements of a JSON array, without its brackets. Each is an array that starts with the part's name. */
#include "lib/text/grammar.h"

static void open_part(strbuf *source, const char *name) {
    strbuf_printf(source, "%s[\"%s\"", source->len > 0 ? "," : "", name);
}

static void add_string(strbuf *source, str text) {
    strbuf_add_char(source, ',');
    json_write_string(source, text);
}

void grammar_open(strbuf *source, grammar_group group) {
    static const char *const names[] = {
        [GRAMMAR_SEQUENCE] = "sequence",
        [GRAMMAR_CHOICE] = "choice",
        [GRAMMAR_OPTIONAL] = "optional",
        [GRAMMAR_REPEAT] = "repeat",
    };
    open_part(source, names[group]);
}

void grammar_close(strbuf *source) {
    strbuf_add_char(source, ']');
}

void grammar_add_source(strbuf *source, str other) {
    strbuf_add(source, source->len > 0 && other.len > 0 ? STR(",") : STR(""));
    strbuf_add(source, other);
}

void grammar_add_text(strbuf *source, str text) {
    open_part(source, "text");
    add_string(source, text);
    grammar_close(source);
}

void grammar_add_token(strbuf *source, int32_t id) {
    open_part(source, "token");
    strbuf_printf(source, ",%d]", id);
}

void grammar_add_space(strbuf *source) {
    open_part(source, "space");
    grammar_close(source);
}

static void add_value(strbuf *source, const char *name, const json *schema, str label) {
    open_part(source, name);
    add_string(source, label);
    strbuf_add_char(source, ',');
    json_write(source, schema ? schema : &(json){.type = JSON_BOOL, .boolean = true});
    grammar_close(source);
}

void grammar_add_schema(strbuf *source, const json *schema, str label) {
    add_value(source, "schema", schema, label);
}

void grammar_add_object(strbuf *source, const json *schema, str label) {
    add_value(source, "object", schema, label);
}

void grammar_add_until(strbuf *source, str marker, int32_t id) {
    open_part(source, "until");
    add_string(source, marker);
    strbuf_printf(source, ",%d]", id);
}

void grammar_add_anything(strbuf *source) {
    open_part(source, "anything");
    grammar_close(source);
}
