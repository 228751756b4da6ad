/* How a model writes its calls and its reasoning, and what follows from that for one reply. A chat_format owns its
 * syntax, which never changes, so any thread may call these. The files in syntax/ have the families and their readers.
 */
#pragma once

#include "lib/chat/format.h"
#include "lib/chat/turn_parser.h"

/* The format has its traits. Fails for a `tool_syntax` that is unknown. */
MUST_USE status model_syntax_learn(model_syntax **out, const chat_format *format);
/* Accepts NULL. */
void model_syntax_free(model_syntax *self);
/* What rendering needs to know of it. The caller frees the markers. */
chat_spelling model_syntax_spelling(const model_syntax *self);

/* Adds the tokens with which the family ends a turn, and takes out one that only ends a part of it. */
void syntax_mend_stop_tokens(const chat_format *format, int32_vec *stop_tokens);
/* Each appends a phrase for an operator. */
void syntax_describe_calls(strbuf *out, const chat_format *format);
void syntax_describe_reasoning(strbuf *out, const chat_format *format);

/* Fails with the cause and the remedy if the reply may hold a call that could not be read. */
MUST_USE status syntax_check(const chat_format *format, const conversation *talk);

/* The rules by which the reply to `talk` is read, given its rendered prompt. They borrow only the format. */
turn_rules turn_rules_make(const chat_format *format, const conversation *talk, str prompt, bool skip_special_tokens);
/* About how much memory they hold. */
size_t turn_rules_bytes(const turn_rules *rules);
/* Accepts zeroed rules. */
void turn_rules_free(turn_rules *rules);

/* Appends the grammar of that reply, or nothing if the model is free, and notes in the rules what it holds. `answer` is
 * the grammar of the text of a reply that calls nothing, or empty for any text. With `loosely`, the schemas of tools
 * that are not strict are not enforced: the caller's second try, since such a tool never fails a request. */
void turn_grammar_add(strbuf *grammar, const chat_format *format, const conversation *talk, turn_rules *rules,
                      str answer, bool loosely);
