#include "lib/chat/traits.h"

template_traits *template_traits_learn(const chat_format *format) {
    template_traits *self = mem_alloc(1, sizeof *self);
    str source = chat_template_source(format->template);
    self->knows_developer = str_contains(source, STR("'developer'")) || str_contains(source, STR("\"developer\""));
    return self;
}

void template_traits_free(template_traits *self) {
    free(self);
}
