#include "lib/chat/format.h"

#include "lib/chat/syntax.h"
#include "lib/chat/traits.h"

/* The syntax is read back from conversations that are rendered as a request's are, so the traits come first. */
status chat_format_learn(chat_format *self) {
    self->traits = template_traits_learn(self);
    TRY(model_syntax_learn(&self->syntax, self));
    self->spelling = model_syntax_spelling(self->syntax);
    return STATUS_OK;
}

void chat_format_free(chat_format *self) {
    model_syntax_free(self->syntax);
    template_traits_free(self->traits);
    VEC_FREE(&self->spelling.markers);
    self->syntax = NULL;
    self->traits = NULL;
}
