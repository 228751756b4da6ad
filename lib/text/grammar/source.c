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

void grammar_add_marker(strbuf *source, grammar_marker marker) {
    grammar_open(source, GRAMMAR_CHOICE);
    if (marker.token >= 0) {
        grammar_add_token(source, marker.token);
    }
    if (marker.text.len > 0) {
        grammar_add_text(source, marker.text);
    }
    grammar_close(source);
}

void grammar_add_regex(strbuf *source, str pattern, str label) {
    open_part(source, "regex");
    add_string(source, label);
    add_string(source, pattern);
    grammar_close(source);
}

void grammar_add_space(strbuf *source) {
    open_part(source, "space");
    grammar_close(source);
}

static void open_value(strbuf *source, const char *name, const json *schema, str label) {
    open_part(source, name);
    add_string(source, label);
    strbuf_add_char(source, ',');
    json_write(source, schema ? schema : &(json){.type = JSON_BOOL, .boolean = true});
}

void grammar_add_schema(strbuf *source, const json *schema, str label) {
    open_value(source, "schema", schema, label);
    grammar_close(source);
}

void grammar_add_object(strbuf *source, const json *schema, str label) {
    open_value(source, "object", schema, label);
    grammar_close(source);
}

/* As an object, from their texts to their tokens. */
static void add_markers(strbuf *source, const grammar_marker *markers, size_t count) {
    strbuf_add_char(source, '{');
    for (size_t i = 0; i < count; i++) {
        strbuf_add(source, i > 0 ? STR(",") : STR(""));
        json_write_string(source, markers[i].text);
        strbuf_printf(source, ":%d", markers[i].token);
    }
    strbuf_add_char(source, '}');
}

static void add_field(strbuf *source, const char *name, const char *text) {
    if (text && *text) {
        strbuf_printf(source, ",\"%s\":", name);
        json_write_string(source, str_of(text));
    }
}

static void add_notation(strbuf *source, const grammar_notation *notation) {
    strbuf_add(source, STR(",{\"tokens\":"));
    add_markers(source, notation->tokens, notation->token_count);
    add_field(source, "before_key", notation->before_key);
    add_field(source, "before_text", notation->before_text);
    add_field(source, "before_value", notation->before_value);
    add_field(source, "after_value", notation->after_value);
    add_field(source, "separator", notation->separator);
    add_field(source, "quote", notation->quote);
    for (size_t i = 0; i < GRAMMAR_MAX_ENDS; i++) {
        add_field(source, "end", notation->ends[i]);
    }
    strbuf_add(source, notation->python_constants ? STR(",\"python_constants\":true}") : STR("}"));
}

void grammar_add_arguments(strbuf *source, const json *schema, str label, const grammar_notation *notation,
                           bool strict) {
    open_value(source, strict ? "arguments" : "loose arguments", schema, label);
    if (notation) {
        add_notation(source, notation);
    } else {
        strbuf_add(source, STR(",null"));
    }
    grammar_close(source);
}

void grammar_add_free_text(strbuf *source, const grammar_marker *markers, size_t marker_count, const str *openings,
                           size_t opening_count) {
    open_part(source, "free");
    strbuf_add_char(source, ',');
    add_markers(source, markers, marker_count);
    strbuf_add(source, STR(",["));
    for (size_t i = 0; i < opening_count; i++) {
        strbuf_add(source, i > 0 ? STR(",") : STR(""));
        json_write_string(source, openings[i]);
    }
    strbuf_add_char(source, ']');
    grammar_close(source);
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
