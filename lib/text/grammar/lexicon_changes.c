/* A change is a token's 32-bit id and then its entry in a packed lexicon. The ids rise. */
#include "lib/text/grammar/lexicon_changes.h"

#include <string.h>

#include "lib/text/grammar/lexicon.h"

/* Takes the first entry off `*rest`. If there is no whole one, it gives that of a token without text. */
static str take_entry(str *rest) {
    uint16_t length = 0;
    if (rest->len >= sizeof length) {
        memcpy(&length, rest->ptr, sizeof length);
    }
    size_t bytes = sizeof length + (length == LEXICON_PACKED_SPECIAL ? 0 : length);
    if (bytes > rest->len || bytes > sizeof length + LEXICON_MAX_TOKEN_BYTES) {
        *rest = STR("");
        return STR("\0\0");
    }
    str entry = str_slice(*rest, 0, bytes);
    *rest = str_slice(*rest, bytes, rest->len);
    return entry;
}

void lexicon_changes_find(strbuf *out, str base, str own) {
    for (int32_t token = 0; base.len || own.len; token++) {
        str before = take_entry(&base), after = take_entry(&own);
        if (!str_equal(before, after)) {
            strbuf_add(out, (str){(const char *)&token, sizeof token});
            strbuf_add(out, after);
        }
    }
}

void lexicon_changes_apply(strbuf *out, str base, str changes, int32_t size) {
    for (int32_t token = 0; token < size; token++) {
        str entry = take_entry(&base);
        if (changes.len >= sizeof token && memcmp(changes.ptr, &token, sizeof token) == 0) {
            changes = str_slice(changes, sizeof token, changes.len);
            entry = take_entry(&changes);
        }
        strbuf_add(out, entry);
    }
}
