#include "lib/text/tokenizer/vocabulary.h"

#include "lib/text/tokenizer/fields.h"

static status name_token(vocabulary *self, int32_t id, str name) {
    while (self->tokens.count <= (size_t)id) {
        VEC_PUSH(&self->tokens, (token_entry){0});
    }
    token_entry *token = &self->tokens.items[id];
    if (token->name.ptr) {
        return status_fail(STATUS_INVALID, "\"%.*s\" and \"%.*s\" both have id %d", QUOTED(token->name), QUOTED(name),
                           id);
    }
    token->name = token->spelling = keep_text(&self->pool, name);
    int32_t *kept_id = arena_alloc(&self->pool, 1, sizeof *kept_id);
    *kept_id = id;
    map_put(&self->ids, name, kept_id);
    if (self->ids.count != ++self->named_count) {
        return status_fail(STATUS_INVALID, "\"%.*s\" is listed twice", QUOTED(name));
    }
    return STATUS_OK;
}

status vocabulary_read(vocabulary *self, const json *vocab) {
    JSON_EACH (member, vocab) {
        int32_t id;
        status error = field_token_id(&id, member);
        if (error) {
            return status_context(error, "\"%.*s\"", QUOTED(member->key));
        }
        TRY(name_token(self, id, member->key));
        self->tokens.items[id].in_model = true;
    }
    return vocab->count ? STATUS_OK : status_fail(STATUS_INVALID, "it is empty");
}

status vocabulary_add(vocabulary *self, int32_t *id, str name) {
    *id = vocabulary_find(self, name);
    if (*id != TOKEN_NONE) {
        return STATUS_OK;
    }
    /* `tokenizers` numbers added tokens in this way whatever ids the file gives them, and so did training. */
    *id = (int32_t)self->named_count;
    return name_token(self, *id, name);
}

int32_t vocabulary_find(const vocabulary *self, str name) {
    const int32_t *id = map_get(&self->ids, name);
    return id ? *id : TOKEN_NONE;
}

const token_entry *vocabulary_token(const vocabulary *self, int32_t id) {
    bool known = id >= 0 && (size_t)id < self->tokens.count && self->tokens.items[id].name.ptr;
    return known ? &self->tokens.items[id] : NULL;
}

void vocabulary_free(vocabulary *self) {
    VEC_FREE(&self->tokens);
    map_free(&self->ids);
    arena_free(&self->pool);
}
