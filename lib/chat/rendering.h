/* From a conversation to its prompt, through the model's chat template. Any thread may call these. */
#pragma once

#include "lib/chat/conversation.h"
#include "lib/chat/format.h"

/* Fills the empty `out`, and leaves it empty on failure, with chat_template_render's errors. The prompt is the one
 * that transformers renders, unless the template would refuse or lose a message, a call or a tool: those are merged,
 * moved or written as text. The format needs its traits, but no syntax yet. */
MUST_USE status chat_render(chat_prompt *out, const chat_format *format, const conversation *talk);

/* Appends the ids of what chat_render made of `talk`, with tokenizer_encode's errors. The request's text stays text.
 * Of `options`, only add_special_tokens and max_tokens count. */
MUST_USE status chat_encode(int32_vec *out, const chat_format *format, const conversation *talk,
                            const chat_prompt *prompt, encode_options options);

/* Whether the request turns thinking off, which a prompt need not show. */
bool chat_declines_thinking(const chat_format *format, const conversation *talk);

/* Appends JSON with a space after each comma and colon, as templates and their models write it. */
void chat_add_json(strbuf *out, const json *value);
