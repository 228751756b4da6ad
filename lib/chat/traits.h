/* How a chat template wants its messages. A chat_format owns its traits, which never change. */
#pragma once

#include "lib/chat/format.h"

struct template_traits {
    bool knows_developer; /* few templates know that role, which took the place of the system role in OpenAI's API */
};

/* The format has neither traits nor a syntax yet. */
template_traits *template_traits_learn(const chat_format *format);
/* Accepts NULL. */
void template_traits_free(template_traits *self);
