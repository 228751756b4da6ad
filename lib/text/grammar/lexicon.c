#include "lib/text/grammar/lexicon.h"

#include <string.h>

#include "lib/base/mem.h"
#include "lib/text/tokenizer/unicode.h"

typedef struct {
    str text;
    int32_t token;
} entry;

str lexicon_text(const lexicon *self, int32_t token) {
    return str_slice(strbuf_view(&self->bytes), self->offsets[token], self->offsets[token + 1]);
}

static int compare_entries(const void *left, const void *right) {
    str a = ((const entry *)left)->text, b = ((const entry *)right)->text;
    int order = memcmp(a.ptr, b.ptr, MIN_OF(a.len, b.len));
    return order ? order : (a.len > b.len) - (a.len < b.len);
}

/* 0 for a text that is not plain. */
static size_t plain_characters(str text) {
    size_t count = 0;
    for (size_t i = 0; i < text.len; i++) {
        if (!lexicon_is_plain((uint8_t)text.ptr[i])) {
            return 0;
        }
        count += !utf8_is_continuation(text.ptr[i]);
    }
    return count <= LEXICON_PLAIN_CHARACTERS && str_valid_utf8(text) == text.len ? count : 0;
}

static void build_trie(trie *out, const entry *sorted, size_t count) {
    uint32_t path[LEXICON_MAX_TOKEN_BYTES];
    str previous = {0};
    for (size_t i = 0; i <= count; i++) {
        str text = i < count ? sorted[i].text : STR("");
        size_t shared = 0;
        while (shared < previous.len && shared + 1 < text.len && previous.ptr[shared] == text.ptr[shared]) {
            shared++;
        }
        for (size_t depth = shared; depth < previous.len; depth++) {
            out->items[path[depth]].after = (uint32_t)out->count;
        }
        for (size_t depth = shared; depth < text.len; depth++) {
            path[depth] = (uint32_t)out->count;
            int32_t token = depth + 1 == text.len ? sorted[i].token : TOKEN_NONE;
            VEC_PUSH(out, (trie_node){.token = token, .depth = (uint16_t)depth, .byte = (uint8_t)text.ptr[depth]});
        }
        previous = text;
    }
}

void lexicon_pack(strbuf *out, const tokenizer *source, int32_t size) {
    for (int32_t token = 0; token < size; token++) {
        bool is_special = tokenizer_is_special(source, token);
        str text = tokenizer_token_bytes(source, token);
        text = is_special || text.len > LEXICON_MAX_TOKEN_BYTES ? STR("") : text;
        uint16_t head = is_special ? LEXICON_PACKED_SPECIAL : (uint16_t)text.len;
        strbuf_add(out, (str){(const char *)&head, sizeof head});
        strbuf_add(out, text);
    }
}

static void read_tokens(lexicon *self, const char *packed) {
    for (int32_t token = 0; token < self->size; token++) {
        uint16_t head;
        memcpy(&head, packed, sizeof head);
        packed += sizeof head;
        if (head == LEXICON_PACKED_SPECIAL) {
            mask_add(self->special, token);
        } else {
            strbuf_add(&self->bytes, (str){packed, head});
            self->longest = MAX_OF(self->longest, head);
            packed += head;
        }
        self->offsets[token + 1] = (uint32_t)self->bytes.len;
    }
}

void lexicon_unpack(lexicon *self, str packed, int32_t size) {
    size_t words = DIVIDE_UP((size_t)size, 32);
    *self = (lexicon){.size = size,
                      .mask_words = words,
                      .offsets = mem_alloc((size_t)size + 1, sizeof *self->offsets),
                      .special = mem_alloc(words, sizeof *self->special),
                      .plain = mem_alloc((LEXICON_PLAIN_CHARACTERS + 1) * words, sizeof *self->plain)};
    read_tokens(self, packed.ptr);
    entry *entries = mem_alloc(size, sizeof *entries);
    size_t count = 0, kept = 0;
    for (int32_t token = 0; token < size; token++) {
        entries[count] = (entry){lexicon_text(self, token), token};
        count += entries[count].text.len > 0;
    }
    qsort(entries, count, sizeof *entries, compare_entries);
    build_trie(&self->all, entries, count);
    for (size_t i = 0; i < count; i++) {
        size_t characters = plain_characters(entries[i].text);
        if (characters > 0) {
            mask_add(self->plain + characters * words, entries[i].token);
        } else {
            entries[kept++] = entries[i];
        }
    }
    for (size_t word = words; word < (LEXICON_PLAIN_CHARACTERS + 1) * words; word++) {
        self->plain[word] |= self->plain[word - words];
    }
    build_trie(&self->not_plain, entries, kept);
    free(entries);
}

void lexicon_init(lexicon *self, const tokenizer *source, int32_t size) {
    strbuf packed = {0};
    lexicon_pack(&packed, source, size);
    lexicon_unpack(self, strbuf_view(&packed), size);
    strbuf_free(&packed);
}

void lexicon_free(lexicon *self) {
    VEC_FREE(&self->not_plain);
    VEC_FREE(&self->all);
    free(self->plain);
    free(self->special);
    free(self->offsets);
    strbuf_free(&self->bytes);
}
