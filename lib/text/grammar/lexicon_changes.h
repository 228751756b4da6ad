/* How an adapter's vocabulary differs from its base's, as far as grammars can tell. The leader has only the base's, so
 * a generation carries these changes, which are a few bytes for each added token. Both functions work on what
 * lexicon_pack gives, and take a token past its end for one without text. Pure: any thread may call these. */
#pragma once

#include "lib/text/grammar/lexicon.h"

/* Appends nothing if there are none. */
void lexicon_changes_find(strbuf *out, str base, str own);
/* Packs `size` tokens: those of `base`, after the changes. Any bytes are safe as `changes`. */
void lexicon_changes_apply(strbuf *out, str base, str changes, int32_t size);
