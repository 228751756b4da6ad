/* Writes calls as a family's models do. Pure. */
#pragma once

#include "lib/chat/conversation.h"
#include "lib/chat/syntax/family.h"

/* Appends the calls among `parts`. `add_piece` appends what is the family's, as against the request's. */
void family_write_calls(strbuf *out, const call_family *family, const chat_part *parts, size_t count,
                        void (*add_piece)(strbuf *, str));
/* Appends what comes before the first call's name. */
void family_write_lead(strbuf *out, const call_family *family);

const char *family_before_name(const call_family *family);
const char *family_arguments_key(const call_family *family);
/* Whether its head alone begins a call. Under a grammar, free text could then not hold it, so it must be a tag. */
bool head_opens_call(const call_family *family, bool under_grammar);

enum { BARE_OPENINGS = 2 };
/* The ways in which a bare family's reply begins a call under a grammar, up to the end of its name. */
strbuf bare_opening(const call_family *family, str name, int variant);

strbuf without_space(str text);
