#include "daemon/front/access/keys.h"

#include <ctype.h>
#include <sodium.h>
#include <string.h>

#include "daemon/config_keys.h"
#include "lib/base/file.h"
#include "lib/base/log.h"

enum { MAX_FILE_BYTES = 1 << 20, MAX_KEY_BYTES = 4096, GUESSABLE_BELOW_BYTES = 16 };

static key_digest digest_of(str key) {
    key_digest digest;
    crypto_generichash(digest.bytes, sizeof digest.bytes, (const unsigned char *)key.ptr, key.len, NULL, 0);
    return digest;
}

/* Moves `rest` past its first line. */
static str take_line(str *rest) {
    size_t end = 0;
    while (end < rest->len && rest->ptr[end] != '\n' && rest->ptr[end] != '\r') {
        end++;
    }
    str line = str_slice(*rest, 0, end);
    end += str_starts_with(str_slice(*rest, end, rest->len), STR("\r\n")) ? 2 : 1;
    *rest = str_slice(*rest, MIN_OF(end, rest->len), rest->len);
    return line;
}

static str without_comment(str line) {
    for (size_t at = 0; at < line.len; at++) {
        if (line.ptr[at] == '#' && (at == 0 || isspace((unsigned char)line.ptr[at - 1]))) {
            return str_slice(line, 0, at);
        }
    }
    return line;
}

/* A list, a table's row or an assignment would otherwise become one key that no client sends. */
static const char *find_flaw(str key) {
    for (size_t at = 0; at < key.len; at++) {
        unsigned char byte = (unsigned char)key.ptr[at];
        if (isspace(byte)) {
            return "a space or a tab";
        }
        if (!isgraph(byte)) {
            return "an invisible character, or one that is not ASCII";
        }
        if (strchr("\"',;", byte)) {
            return "a quote, a comma or a semicolon";
        }
        if (byte == '=' && at + 1 < key.len && key.ptr[at + 1] != '=') {
            return "an = before its end";
        }
    }
    return key.len > MAX_KEY_BYTES ? "more than 4096 characters" : NULL;
}

static status add_keys(key_set *self, str text, const char *path) {
    size_t guessable_line = 0;
    for (size_t line = 1; text.len > 0; line++) {
        str key = str_trim(config_unquote(without_comment(take_line(&text))));
        const char *flaw = find_flaw(key);
        if (flaw) {
            return status_fail(STATUS_INVALID, "%s:%zu: the key has %s; write one key a line, and # before a comment",
                               path, line, flaw);
        }
        if (key.len > 0) {
            VEC_PUSH(self, digest_of(key));
            guessable_line = key.len < GUESSABLE_BELOW_BYTES ? line : guessable_line;
        }
    }
    if (guessable_line) {
        log_warning("%s:%zu is taken as a key, and is short enough to guess", path, guessable_line);
    }
    return self->count > 0 ? STATUS_OK
                           : status_fail(STATUS_INVALID, "%s holds no key; `openssl rand -hex 32` makes one", path);
}

status key_set_read(key_set *out, const char *path) {
    *out = (key_set){0};
    strbuf text = {0};
    status error = file_read_text(&text, path, MAX_FILE_BYTES);
    if (!error) {
        error = add_keys(out, strbuf_view(&text), path);
    }
    if (error) {
        VEC_FREE(out);
    }
    strbuf_free(&text);
    return error;
}

bool key_set_has(const key_set *self, str key) {
    key_digest offered = digest_of(key);
    bool found = false;
    VEC_EACH (known, self) {
        found |= sodium_memcmp(known->bytes, offered.bytes, sizeof offered.bytes) == 0;
    }
    return found;
}
