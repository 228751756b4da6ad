#include "daemon/front/access/keys.h"

#include <ctype.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "daemon/config/keys.h"
#include "lib/base/file.h"
#include "lib/base/log.h"

enum { MAX_FILE_BYTES = 1 << 20, MAX_KEY_BYTES = 4096, GUESSABLE_BELOW_BYTES = 16, LABEL_DIGEST_BYTES = 4 };

/* The line that is being read. */
typedef struct {
    const char *path, *kind;
    size_t line;
} place;

key_digest key_digest_of(str key) {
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

static size_t count_class(str text, int (*is_member)(int)) {
    size_t count = 0;
    for (size_t at = 0; at < text.len; at++) {
        count += is_member((unsigned char)text.ptr[at]) != 0;
    }
    return count;
}

static bool ends_with_word(str text, const char *word) {
    size_t length = strlen(word);
    return text.len >= length && strncasecmp(text.ptr + text.len - length, word, length) == 0;
}

/* A column's title, such as api_key or production-keys. */
static bool is_title(str text) {
    static const char *const WHOLE[] = {"key", "token"};
    static const char *const ENDINGS[] = {"keys", "tokens", "apikey", "api_key", "api-key"};
    bool found = false;
    for (size_t index = 0; index < COUNT_OF(WHOLE); index++) {
        found |= text.len == strlen(WHOLE[index]) && ends_with_word(text, WHOLE[index]);
    }
    for (size_t index = 0; index < COUNT_OF(ENDINGS); index++) {
        found |= ends_with_word(text, ENDINGS[index]);
    }
    return found && count_class(text, isdigit) == 0;
}

/* What stands before an =. Random base64 mixes cases, and base32 has digits and no underscore. */
static bool is_variable(str text) {
    bool one_case = count_class(text, isupper) == 0 || count_class(text, islower) == 0;
    if (count_class(text, isdigit) > 0) {
        return one_case && memchr(text.ptr, '_', text.len);
    }
    return one_case || is_title(text) || ends_with_word(text, "key") || ends_with_word(text, "token");
}

static bool is_rule(str text) {
    enum { EDGE = 3 };
    if (count_class(text, isalnum) == 0) {
        return true;
    }
    return text.len >= EDGE && count_class(str_slice(text, 0, EDGE), ispunct) == EDGE &&
           count_class(str_slice(text, text.len - EDGE, text.len), ispunct) == EDGE;
}

/* Such a line would become a key that anyone can guess. `key` is not empty. */
static const char *find_heading(str key) {
    char first = key.ptr[0], last = key.ptr[key.len - 1];
    str stem = str_slice(key, 0, key.len - 1);
    if (is_rule(key)) {
        return "a dividing line";
    }
    if ((first == '[' && last == ']') || (first == '<' && last == '>') || last == ':' || is_title(key)) {
        return "a heading";
    }
    return last == '=' && !str_ends_with(stem, STR("=")) && is_variable(stem) ? "a variable without a value" : NULL;
}

/* Cuts ` name=NAME` off the end of `line`, and gives NAME as it is written. False if the line has no such part. */
static bool take_name(str *line, str *name) {
    const str word = STR("name");
    for (size_t at = 1; at + word.len < line->len; at++) {
        if (!isspace((unsigned char)line->ptr[at - 1]) || strncasecmp(line->ptr + at, word.ptr, word.len) != 0) {
            continue;
        }
        str rest = str_trim(str_slice(*line, at + word.len, line->len));
        if (str_starts_with(rest, STR("="))) {
            *name = str_trim(str_slice(rest, 1, rest.len));
            *line = str_slice(*line, 0, at);
            return true;
        }
    }
    return false;
}

static status read_name(key_label *out, str written, str key, const place *at) {
    str name = str_trim(config_unquote(written));
    bool is_plain = name.len > 0 && name.len <= KEY_MAX_NAME_BYTES && str_valid_utf8(name) == name.len &&
                    count_class(name, iscntrl) == 0 && !memchr(name.ptr, '"', name.len) && name.ptr[0] != '\'';
    /* Without quotes, what follows a space or a comma could be a second key, which must not reach the log. */
    bool is_one_word = count_class(name, isspace) == 0 && !memchr(name.ptr, ',', name.len) &&
                       !memchr(name.ptr, ';', name.len) && !memmem(name.ptr, name.len, "\xC2\xA0", 2);
    if (!is_plain || (!is_one_word && name.len == written.len) || str_equal(name, key)) {
        return status_fail(STATUS_INVALID,
                           "%s:%zu: a key's name is 1 to %d bytes of text other than the key, in quotes if it has a "
                           "space, a comma or a semicolon; write KEY name=NAME",
                           at->path, at->line, KEY_MAX_NAME_BYTES);
    }
    snprintf(out->text, sizeof out->text, "%.*s", STR_ARG(name));
    return STATUS_OK;
}

/* The start of the digest stays the same when lines move, but would let a reader of the log guess a short key. */
static void label_unnamed(known_key *known, str key, const place *at) {
    char start[2 * LABEL_DIGEST_BYTES + 1];
    if (key.len < GUESSABLE_BELOW_BYTES) {
        snprintf(known->label.text, sizeof known->label.text, "%s-line-%zu", at->kind, at->line);
    } else {
        snprintf(known->label.text, sizeof known->label.text, "key-%s",
                 sodium_bin2hex(start, sizeof start, known->digest.bytes, LABEL_DIGEST_BYTES));
    }
}

static status check_key(str key, const place *at) {
    const char *flaw = key.len > 0 ? find_flaw(key) : "no characters";
    if (flaw) {
        return status_fail(STATUS_INVALID,
                           "%s:%zu: the key has %s; write one key a line, as KEY or KEY name=NAME, and # before a "
                           "comment",
                           at->path, at->line, flaw);
    }
    const char *heading = find_heading(key);
    if (heading) {
        return status_fail(STATUS_INVALID,
                           "%s:%zu looks like %s, and anyone could guess it as a key; put # before it. `openssl rand "
                           "-hex 32` makes a key",
                           at->path, at->line, heading);
    }
    if (key.len < GUESSABLE_BELOW_BYTES) {
        log_warning("%s:%zu is taken as a key, and is short enough to guess", at->path, at->line);
    }
    return STATUS_OK;
}

/* A key counts even if its name is bad, so that a slip in naming it does not revoke it. */
static status add_line(key_set *self, str line, const place *at) {
    str key = str_trim(config_unquote(line)), name = {0};
    if (key.len == 0) {
        return STATUS_OK;
    }
    bool has_name = find_flaw(key) && take_name(&line, &name);
    key = str_trim(config_unquote(line));
    TRY(check_key(key, at));
    key_digest digest = key_digest_of(key);
    known_key *known = map_get(&self->by_digest, MAP_KEY(digest));
    if (!known) {
        known = mem_alloc(1, sizeof *known);
        known->digest = digest;
        label_unnamed(known, key, at);
        map_put(&self->by_digest, MAP_KEY(digest), known);
    }
    if (!has_name) {
        return STATUS_OK;
    }
    key_label label;
    TRY(read_name(&label, name, key, at));
    if (known->is_named && strcmp(known->label.text, label.text) != 0) {
        return status_fail(STATUS_INVALID, "%s:%zu: an earlier line gives this key another name; keep one of them",
                           at->path, at->line);
    }
    known->label = label;
    known->is_named = true;
    return STATUS_OK;
}

/* Goes on past a bad line, and returns the first error. */
static status add_lines(key_set *self, str text, place at) {
    status first = STATUS_OK;
    for (at.line = 1; text.len > 0; at.line++) {
        str line = take_line(&text);
        status error = add_line(self, without_comment(line), &at);
        if (!first && str_valid_utf8(line) != line.len) {
            first = status_fail(STATUS_INVALID, "%s:%zu is not UTF-8 text; save the file as UTF-8", at.path, at.line);
        }
        if (first) {
            status_free(error);
        } else {
            first = error;
        }
    }
    if (!first && self->by_digest.count == 0) {
        return status_fail(STATUS_INVALID, "%s holds no key; `openssl rand -hex 32` makes one", at.path);
    }
    return first;
}

/* Not through file_read_text, which gives nothing of a file that has one comment in another encoding. At a reload that
 * would revoke every key. */
static status read_stream(key_set *out, FILE *file, place at) {
    const str mark = STR(UTF8_BYTE_ORDER_MARK);
    char *bytes = mem_alloc(MAX_FILE_BYTES + 1, 1);
    str text = {bytes, fread(bytes, 1, MAX_FILE_BYTES + 1, file)};
    struct stat about;
    status error;
    if (ferror(file)) {
        error = status_errno("cannot read %s", at.path);
    } else if (text.len > MAX_FILE_BYTES) {
        error = status_fail(STATUS_LIMIT, "%s is larger than the limit of %d bytes", at.path, MAX_FILE_BYTES);
    } else if (text.len == 0 && fstat(fileno(file), &about) == 0 && S_ISFIFO(about.st_mode)) {
        error =
            status_fail(STATUS_UNSUPPORTED, "%s is a pipe that holds no key; only a file can be read twice", at.path);
    } else {
        error = add_lines(out, str_slice(text, str_starts_with(text, mark) ? mark.len : 0, text.len), at);
    }
    free(bytes);
    return error;
}

status key_set_read(key_set *out, const char *path, const char *kind) {
    *out = (key_set){0};
    FILE *file = fopen(path, "rbe");
    if (!file) {
        return status_errno("cannot open %s", path);
    }
    status error = read_stream(out, file, (place){.path = path, .kind = kind});
    fclose(file);
    return error;
}

void key_set_free(key_set *self) {
    known_key *known;
    for (size_t cursor = 0; (known = map_next(&self->by_digest, &cursor));) {
        free(known);
    }
    map_free(&self->by_digest);
}

const known_key *key_set_find(const key_set *self, const key_digest *digest) {
    return map_get(&self->by_digest, MAP_KEY(*digest));
}

size_t key_set_count_absent(const key_set *self, const key_set *other) {
    size_t count = 0;
    const known_key *known;
    for (size_t cursor = 0; (known = map_next(&self->by_digest, &cursor));) {
        count += !key_set_find(other, &known->digest);
    }
    return count;
}

void key_set_intersect(key_set *self, const key_set *other) {
    key_set kept = {0};
    const known_key *known;
    for (size_t cursor = 0; (known = map_next(&self->by_digest, &cursor));) {
        if (key_set_find(other, &known->digest)) {
            map_put(&kept.by_digest, MAP_KEY(known->digest), mem_copy(known, 1, sizeof *known));
        }
    }
    key_set_free(self);
    *self = kept;
}
