#include "lib/chat/syntax/writing.h"

#include "lib/chat/syntax/letters.h"

const char *family_before_name(const call_family *family) {
    return family->before_name ? family->before_name : "{\"name\": ";
}

const char *family_arguments_key(const call_family *family) {
    return family->arguments_key ? family->arguments_key : "arguments";
}

bool head_opens_call(const call_family *family, bool under_grammar) {
    return family->head_opens && (!under_grammar || family->head[0] == '<');
}

strbuf bare_opening(const call_family *family, str name, int variant) {
    strbuf text = {0};
    strbuf_add(&text, family->listed ? STR("[") : STR(""));
    if (family->style == CALL_OBJECT) {
        strbuf_add(&text, variant ? STR("{\"type\": \"function\", \"name\": ") : STR("{\"name\": "));
        json_write_string(&text, name);
    } else {
        strbuf_add(&text, name);
    }
    return text;
}

strbuf without_space(str text) {
    strbuf kept = {0};
    for (size_t i = 0; i < text.len; i++) {
        if (!is_space(text.ptr[i])) {
            strbuf_add_char(&kept, text.ptr[i]);
        }
    }
    return kept;
}

typedef struct {
    strbuf *out;
    const call_family *family;
    void (*add_piece)(strbuf *, str);
    size_t number;
} call_writer;

static void write_piece(const call_writer *self, const char *piece) {
    const char *number = piece ? strchr(piece, CALL_NUMBER[0]) : NULL;
    if (number) {
        self->add_piece(self->out, (str){piece, (size_t)(number - piece)});
        strbuf_printf(self->out, "%zu", self->number);
    }
    self->add_piece(self->out, piece_of(number ? number + 1 : piece));
}

static void write_value(const call_writer *self, const json *value) {
    call_style style = self->family->style;
    if (value->type == JSON_STRING && style == CALL_QUOTED) {
        write_piece(self, self->family->quote);
        strbuf_add(self->out, value->text);
        write_piece(self, self->family->quote);
    } else if (style == CALL_PYTHON && (value->type == JSON_NULL || value->type == JSON_BOOL)) {
        strbuf_add(self->out, str_of(value->type == JSON_NULL ? "None" : value->boolean ? "True" : "False"));
    } else if (value->type == JSON_ARRAY || value->type == JSON_OBJECT) {
        strbuf_add_char(self->out, value->type == JSON_ARRAY ? '[' : '{');
        JSON_EACH (item, value) {
            strbuf_add(self->out, str_of(item == value->items ? "" : style == CALL_QUOTED ? "," : ", "));
            if (value->type == JSON_OBJECT) {
                (style == CALL_QUOTED ? strbuf_add : json_write_string)(self->out, item->key);
                strbuf_add(self->out, style == CALL_QUOTED ? STR(":") : STR(": "));
            }
            write_value(self, item);
        }
        strbuf_add_char(self->out, value->type == JSON_ARRAY ? ']' : '}');
    } else {
        json_write(self->out, value);
    }
}

static void write_arguments(const call_writer *self, const json *arguments) {
    const call_family *family = self->family;
    bool is_python = family->style == CALL_PYTHON;
    if (arguments->type != JSON_OBJECT) {
        strbuf_add(self->out, arguments->text);
        return;
    }
    if (!is_python && family->style != CALL_PARAMETERS) {
        write_value(self, arguments);
        return;
    }
    write_piece(self, is_python ? "(" : NULL);
    JSON_EACH (item, arguments) {
        bool is_raw = !is_python && item->type == JSON_STRING;
        write_piece(self, is_python && item != arguments->items ? ", " : family->key);
        strbuf_add(self->out, item->key);
        write_piece(self, is_python ? "=" : is_raw ? family->before_text : family->before_value);
        if (is_raw) {
            strbuf_add(self->out, item->text);
        } else {
            write_value(self, item);
        }
        write_piece(self, family->after_value);
    }
    write_piece(self, is_python ? ")" : NULL);
}

static void write_lead(const call_writer *self) {
    const call_family *family = self->family;
    if (self->number == 0) {
        write_piece(self, family->bare ? NULL : family->section);
        write_piece(self, family->listed ? "[" : NULL);
    } else {
        write_piece(self, family->separator);
    }
    write_piece(self, family->open);
    write_piece(self, family->style == CALL_OBJECT ? family_before_name(family) : family->head);
}

void family_write_lead(strbuf *out, const call_family *family) {
    write_lead(&(call_writer){out, family, strbuf_add, 0});
}

static void write_call(const call_writer *self, const chat_part *call) {
    const call_family *family = self->family;
    write_lead(self);
    if (family->style == CALL_OBJECT) {
        json_write_string(self->out, call->name);
        strbuf_printf(self->out, ", \"%s\": ", family_arguments_key(family));
        write_value(self, call->arguments);
        strbuf_add_char(self->out, '}');
    } else {
        strbuf_add(self->out, call->name);
        write_piece(self, family->middle);
        write_arguments(self, call->arguments);
        write_piece(self, family->tail);
    }
    write_piece(self, family->close);
}

void family_write_calls(strbuf *out, const call_family *family, const chat_part *parts, size_t count,
                        void (*add_piece)(strbuf *, str)) {
    call_writer writer = {out, family, add_piece, 0};
    for (const chat_part *part = parts; part != parts + count; part++) {
        if (part->kind == PART_CALL) {
            write_call(&writer, part);
            writer.number++;
        }
    }
    if (writer.number > 0) {
        write_piece(&writer, family->listed ? "]" : NULL);
        write_piece(&writer, family->section_end);
    }
}
