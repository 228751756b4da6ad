#include "lib/api/truncation.h"

typedef struct {
    size_t before, after;
} added_tokens;

/* What the tokenizer puts around any text. */
static added_tokens count_added(const tokenizer *vocabulary) {
    int32_vec bare = {0}, framed = {0};
    status_free(tokenizer_encode(vocabulary, &bare, STR("a"), (encode_options){0}));
    status_free(tokenizer_encode(vocabulary, &framed, STR("a"), (encode_options){.add_special_tokens = true}));
    size_t added = framed.count - MIN_OF(bare.count, framed.count), before = 0;
    while (before < added && (bare.count == 0 || framed.items[before] != bare.items[0])) {
        before++;
    }
    VEC_FREE(&bare);
    VEC_FREE(&framed);
    return (added_tokens){before, added - before};
}

bool api_truncate(int32_vec *tokens, const api_fields *fields, bool has_special_tokens) {
    size_t limit = (size_t)fields->truncate_to;
    if (fields->truncate_to <= 0 || tokens->count <= limit) {
        return false;
    }
    added_tokens added = has_special_tokens ? count_added(fields->model->tokenizer) : (added_tokens){0};
    if (added.before + added.after > limit) {
        added = (added_tokens){0};
    }
    size_t head = fields->truncates_right ? limit - added.after : added.before, tail = limit - head;
    /* A copy, since the memory limits count only what is kept. */
    int32_vec kept = {.items = mem_alloc(limit, sizeof(int32_t)), .capacity = limit};
    VEC_APPEND(&kept, tokens->items, head);
    VEC_APPEND(&kept, tokens->items + tokens->count - tail, tail);
    VEC_FREE(tokens);
    *tokens = kept;
    return true;
}
