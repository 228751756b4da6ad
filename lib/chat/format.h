/* How a model converses: its tokenizer and chat template, and what was learnt from them at load by rendering probes and
 * reading them back. Its creator owns it. It never changes once learnt, so any thread may read it. */
#pragma once

#include "lib/chat/chat_template.h"
#include "lib/chat/conversation.h"
#include "lib/text/tokenizer.h"

typedef struct template_traits template_traits;
typedef struct model_syntax model_syntax;
typedef struct chat_format chat_format;

/* What rendering needs to know of the syntax. It is zeroed while that is being learnt. */
typedef struct {
    /* The added tokens that the model writes inside a turn, such as <think> and <tool_call>; never a turn's boundary or
     * a result's tags. In the text of an earlier assistant turn they are tokens, and in any other text they are not. */
    int32_vec markers;
    /* Appends a turn's calls as the model writes them, under a template that does not; markers go through
     * chat_add_own_text. NULL for the plain form, a line {"name": ..., "arguments": ...} for each. */
    void (*write_calls)(strbuf *out, const chat_format *format, const chat_part *calls, size_t count);
} chat_spelling;

struct chat_format {
    /* The creator sets these, and they outlive the format. */
    const tokenizer *tokenizer;
    const chat_template *template;
    const json *kwargs;           /* the operator's variables for the template, or NULL */
    const char *tool_syntax;      /* the operator's choice, or NULL */
    const int32_vec *stop_tokens; /* that end a turn */
    int32_t vocab_size;           /* the model samples only ids below it */

    /* Learnt. */
    template_traits *traits; /* how the template wants its messages */
    model_syntax *syntax;    /* how the model writes calls and reasoning */
    chat_spelling spelling;
};

/* Fails only for a `tool_syntax` that cannot be used. A template that refuses every probe is served all the same. */
MUST_USE status chat_format_learn(chat_format *self);
/* Frees what was learnt, if anything. */
void chat_format_free(chat_format *self);
