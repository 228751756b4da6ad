/* How a model writes its calls and its reasoning, and what follows from that for one reply. A chat_format owns its
 * syntax, which never changes, so any thread may call these. */
#pragma once

#include "lib/chat/format.h"
#include "lib/chat/turn_parser.h"

/* The format has its traits. */
MUST_USE status model_syntax_learn(model_syntax **out, const chat_format *format);
/* Accepts NULL. */
void model_syntax_free(model_syntax *self);

/* Fails with the cause and the remedy if the conversation has tools, calls or results that this model cannot take. */
MUST_USE status syntax_check(const chat_format *format, const conversation *talk);

/* What rendering needs. These accept a format whose syntax is not learnt yet, and then know of none. */

/* Whether the token is one of the model's own markers of calls or reasoning. A turn's boundary never is, nor is the tag
 * of a result. */
bool syntax_owns_token(const chat_format *format, int32_t id);
/* False if the model's reasoning stands between no tags. `open` is empty if a reply just begins with its reasoning. */
bool syntax_thinking_tags(const chat_format *format, str *open, str *close);
/* Whether the model expects the id of a conversation's Nth call, from 0, to be functions.NAME:N. */
bool syntax_numbers_calls(const chat_format *format);
/* Appends the calls among `parts` as the model writes them. A model without a syntax of its own writes the plain form:
 * {"name": "f", "arguments": {"a": 1}}, one call a line. */
void syntax_write_calls(strbuf *out, const chat_format *format, const chat_part *parts, size_t count);

/* The rules by which the reply to `talk` is read, given its rendered prompt. They borrow only the format. */
turn_rules turn_rules_make(const chat_format *format, const conversation *talk, str prompt, bool skip_special_tokens);
/* About how much memory they hold. */
size_t turn_rules_bytes(const turn_rules *rules);
/* Accepts zeroed rules. */
void turn_rules_free(turn_rules *rules);

/* Appends the grammar of that reply, or nothing if the model is free. `answer` is the grammar of the text of a reply
 * that calls nothing, or empty for any text. With `loosely`, the schemas of tools that are not strict are not enforced:
 * the caller's second try, since such a tool never fails a request. */
void turn_grammar_add(strbuf *grammar, const chat_format *format, const conversation *talk, const turn_rules *rules,
                      str answer, bool loosely);
