/* Reads the `model` object of tokenizer.json. */
#include <stdio.h>
#include <string.h>

#include "lib/text/tokenizer/bpe.h"
#include "lib/text/tokenizer/fields.h"
#include "lib/text/tokenizer/unicode.h"

enum { SEAM_BITS = 1 << 20, WORD_BITS = 64 };

static uint32_t seam_bit(int32_t last, int32_t first) {
    return pair_hash(pair_key(last, first)) % SEAM_BITS;
}

bool bpe_model_may_join(const bpe_model *self, int32_t last, int32_t first) {
    uint32_t bit = seam_bit(last, first);
    return self->seams[bit / WORD_BITS] >> bit % WORD_BITS & 1;
}

static bpe_atom find_atom(const bpe_model *self, str name) {
    if (!name.len) {
        return (bpe_atom){.id = TOKEN_NONE};
    }
    size_t begin = 0, end = name.len;
    return (bpe_atom){vocabulary_find(self->tokens, name), utf8_next(name, &begin), utf8_previous(name, &end)};
}

static status refuse_variants(const json *description) {
    /* The oldest files, such as GPT-2's, name no type. */
    if (json_get(description, "type") || !json_get(description, "merges")) {
        static const char *const types[] = {"BPE"};
        size_t type;
        TRY(field_choice(&type, description, "type", types, COUNT_OF(types)));
    }
    static const char *const options[] = {"dropout", "continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t index = 0; index < COUNT_OF(options); index++) {
        const json *value = json_get(description, options[index]);
        if (value && !json_is_text(value, "") && !(json_is_number(value) && json_number(value) == 0)) {
            return status_fail(STATUS_UNSUPPORTED, "\"%s\" is not supported", options[index]);
        }
    }
    return STATUS_OK;
}

static void index_characters(bpe_model *self) {
    self->longest_name = 1;
    VEC_EACH (token, &self->tokens->tokens) {
        size_t length = 0;
        int32_t character = 0;
        for (size_t offset = 0; offset < token->name.len; length++) {
            character = utf8_next(token->name, &offset);
        }
        if (length == 1) {
            int32_t id = (int32_t)(token - self->tokens->tokens.items);
            pair_table_put(&self->characters, (pair_entry){.key = pair_key(0, character), .id = id});
        }
        self->longest_name = MAX_OF(self->longest_name, length);
    }
}

static status read_fallbacks(bpe_model *self, const json *description) {
    bool byte_fallback = false;
    TRY(field_flag(&byte_fallback, description, "byte_fallback"));
    for (size_t byte = 0; byte < COUNT_OF(self->fallback); byte++) {
        char name[sizeof "<0xFF>"];
        snprintf(name, sizeof name, "<0x%02zX>", byte);
        self->fallback[byte] = find_atom(self, byte_fallback ? str_of(name) : STR(""));
    }
    str unknown = STR("");
    if (json_get(description, "unk_token")) {
        TRY(field_text(&unknown, description, "unk_token"));
    }
    self->unknown = find_atom(self, unknown);
    return field_flag(&self->fuse_unknown, description, "fuse_unk");
}

/* A merge is spelled "a b" or ["a", "b"]. */
static status split_merge(str *left, str *right, const json *merge) {
    const char *space = merge->type == JSON_STRING ? memchr(merge->text.ptr, ' ', merge->text.len) : NULL;
    if (space) {
        *left = str_slice(merge->text, 0, (size_t)(space - merge->text.ptr));
        *right = str_slice(merge->text, left->len + 1, merge->text.len);
    } else if (merge->type == JSON_ARRAY && merge->count == 2 && merge->items[0].type == JSON_STRING &&
               merge->items[1].type == JSON_STRING) {
        *left = merge->items[0].text;
        *right = merge->items[1].text;
    } else {
        return status_fail(STATUS_INVALID, "it must be \"a b\" or [\"a\", \"b\"]");
    }
    return STATUS_OK;
}

static status add_merge(bpe_model *self, strbuf *joined, const json *merge, uint32_t rank) {
    if (merge->type == JSON_STRING && str_starts_with(merge->text, STR("#version"))) {
        return STATUS_OK; /* the first line of a merges.txt */
    }
    str names[3] = {0};
    TRY(split_merge(&names[0], &names[1], merge));
    strbuf_truncate(joined, 0);
    strbuf_add(joined, names[0]);
    strbuf_add(joined, names[1]);
    names[2] = strbuf_view(joined);
    bpe_atom parts[COUNT_OF(names)];
    for (size_t index = 0; index < COUNT_OF(names); index++) {
        parts[index] = find_atom(self, names[index]);
        if (parts[index].id == TOKEN_NONE) {
            return status_fail(STATUS_INVALID, "\"%.*s\" is not in the vocabulary", QUOTED(names[index]));
        }
    }
    pair_table_put(&self->merges, (pair_entry){pair_key(parts[0].id, parts[1].id), parts[2].id, rank});
    uint32_t bit = seam_bit(parts[0].last, parts[1].first);
    self->seams[bit / WORD_BITS] |= UINT64_C(1) << bit % WORD_BITS;
    return STATUS_OK;
}

static status read_merges(bpe_model *self, const json *description) {
    const json *merges;
    TRY(field_require(&merges, description, "merges", JSON_ARRAY));
    self->seams = mem_alloc(SEAM_BITS / WORD_BITS, sizeof *self->seams);
    strbuf joined = {0};
    status error = STATUS_OK;
    for (uint32_t rank = 0; rank < merges->count && !error; rank++) {
        error = status_context(add_merge(self, &joined, &merges->items[rank], rank), "merges[%u]", rank);
    }
    strbuf_free(&joined);
    return error;
}

status bpe_model_read(bpe_model *self, vocabulary *tokens, const json *description) {
    self->tokens = tokens;
    TRY(refuse_variants(description));
    TRY(field_flag(&self->ignore_merges, description, "ignore_merges"));
    const json *vocab;
    TRY(field_require(&vocab, description, "vocab", JSON_OBJECT));
    TRY(status_context(vocabulary_read(tokens, vocab), "vocab"));
    index_characters(self);
    TRY(read_fallbacks(self, description));
    return read_merges(self, description);
}

void bpe_model_free(bpe_model *self) {
    pair_table_free(&self->merges);
    pair_table_free(&self->characters);
    free(self->seams);
}
