/* The input is a text, then perhaps tokenizer.json and tokenizer_config.json. Without those, the text goes through two
 * tokenizers that must give it back. */
#include <string.h>

#include "lib/text/detokenizer.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/vocabularies.h"

static bool same_ids(const int32_vec *a, const int32_vec *b) {
    return a->count == b->count && (!a->count || memcmp(a->items, b->items, a->count * sizeof *a->items) == 0);
}

/* The bound refuses exactly the texts that pass it. */
static void check_bound(const tokenizer *self, str text, const int32_vec *ids) {
    int32_vec bounded = {0};
    if (ids->count > 1) {
        status error = tokenizer_encode(self, &bounded, text, (encode_options){.max_tokens = ids->count - 1});
        FUZZ_CHECK(error && error->code == STATUS_LIMIT && bounded.count == 0);
        fuzz_ok(error);
    }
    fuzz_require(tokenizer_encode(self, &bounded, text, (encode_options){.max_tokens = ids->count}));
    FUZZ_CHECK(same_ids(&bounded, ids));
    VEC_FREE(&bounded);
}

/* Streams the ids after the first `prompt_count`, and returns their text. */
static strbuf stream(const tokenizer *self, const int32_vec *ids, size_t prompt_count, bool skip_special_tokens) {
    detokenizer decoder = detokenizer_start(self, skip_special_tokens, ids->items, prompt_count);
    strbuf text = {0};
    for (size_t index = prompt_count; index < ids->count; index++) {
        size_t before = text.len;
        detokenizer_push(&decoder, &text, ids->items[index]);
        FUZZ_CHECK(fuzz_is_utf8(str_slice(strbuf_view(&text), before, text.len)));
    }
    detokenizer_flush(&decoder, &text);
    FUZZ_CHECK(fuzz_is_utf8(strbuf_view(&text)));
    return text;
}

/* `expected` may be NULL. */
static void check_decoding(const tokenizer *self, const int32_vec *ids, const str *expected) {
    strbuf whole = {0}, streamed = stream(self, ids, 0, false), continued = stream(self, ids, ids->count / 2, true);
    tokenizer_decode(self, &whole, ids->items, ids->count, false);
    FUZZ_CHECK(fuzz_is_utf8(strbuf_view(&whole)));
    FUZZ_CHECK(!expected || str_equal(strbuf_view(&whole), *expected));
    /* The two differ only in how much they replace around bytes that are no character. */
    bool replaced = str_contains(strbuf_view(&whole), STR("\uFFFD"));
    FUZZ_CHECK(replaced || str_equal(strbuf_view(&whole), strbuf_view(&streamed)));
    strbuf_free(&whole);
    strbuf_free(&streamed);
    strbuf_free(&continued);
}

static void check_plain_text(const tokenizer *self, str text, const str *expected) {
    text_span_vec spans = {&(text_span){0, text.len}, 1, 1};
    int32_vec ids = {0};
    if (fuzz_ok(tokenizer_encode(self, &ids, text, (encode_options){.plain_text = &spans}))) {
        VEC_EACH (id, &ids) {
            FUZZ_CHECK(!expected || !tokenizer_is_special(self, *id));
        }
        check_decoding(self, &ids, expected);
    }
    ids.count = 0;
    spans.items->begin = str_excerpt(text, text.len / 3).len;
    spans.items->end = str_excerpt(text, text.len / 3 * 2).len;
    fuzz_ok(tokenizer_encode(self, &ids, text, (encode_options){.add_special_tokens = true, .plain_text = &spans}));
    VEC_FREE(&ids);
}

/* `expected` is what decoding must give, or NULL for a tokenizer that may lose text. */
static void check_text(const tokenizer *self, str text, const str *expected) {
    int32_vec ids = {0};
    bool encoded = fuzz_ok(tokenizer_encode(self, &ids, text, (encode_options){0}));
    FUZZ_CHECK(encoded ? fuzz_is_utf8(text) : ids.count == 0 && !(expected && fuzz_is_utf8(text)));
    if (encoded) {
        VEC_EACH (id, &ids) {
            FUZZ_CHECK(tokenizer_find(self, tokenizer_token_name(self, *id)) == *id);
        }
        check_bound(self, text, &ids);
        check_decoding(self, &ids, expected);
        check_plain_text(self, text, expected);
    }
    /* A model may sample any ids. */
    ids.count = 0;
    for (size_t at = 0; at < text.len; at++) {
        VEC_PUSH(&ids, (uint8_t)text.ptr[at] % (tokenizer_vocab_size(self) + 1));
    }
    check_decoding(self, &ids, NULL);
    VEC_FREE(&ids);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static tokenizer *lossless[VOCABULARY_KINDS];
    for (vocabulary_kind kind = 0; kind < VOCABULARY_KINDS; kind++) {
        lossless[kind] = lossless[kind] ? lossless[kind] : fuzz_vocabulary(kind);
    }
    str text = fuzz_unpack((str){(const char *)data, size}, fuzz_write_file);
    tokenizer *loaded;
    if (!fuzz_has_file("tokenizer.json")) {
        bool has_space_mark = str_contains(text, STR("▁"));
        check_text(lossless[VOCABULARY_BYTE_LEVEL], text, &text);
        check_text(lossless[VOCABULARY_BYTE_FALLBACK], text, has_space_mark ? NULL : &text);
    } else if (fuzz_ok(tokenizer_load(&loaded, fuzz_folder()))) {
        check_text(loaded, text, NULL);
        tokenizer_free(loaded);
    }
    return 0;
}
