#include "lib/text/tokenizer/added_tokens.h"

#include <string.h>

#include "lib/text/tokenizer/unicode.h"

/* Matching may look this far ahead from every byte of a prompt. Real ones have under a hundred. */
enum { MAX_CONTENT_BYTES = 1024 };

/* A later definition of the same content replaces the earlier one, but a special token stays special. */
static status define(added_tokens *self, vocabulary *names, str content, added_token token) {
    if (!content.len) {
        return STATUS_OK;
    }
    if (content.len > MAX_CONTENT_BYTES) {
        return status_fail(STATUS_LIMIT, "\"%.*s\" is longer than %d bytes", QUOTED(content), MAX_CONTENT_BYTES);
    }
    TRY(vocabulary_add(names, &token.id, content));
    added_token *kept = map_get(&self->by_content, content);
    if (!kept) {
        kept = arena_alloc(&self->pool, 1, sizeof *kept);
        map_put(&self->by_content, content, kept);
        VEC_PUSH(&self->tokens, kept);
    }
    token.special |= kept->special;
    names->tokens.items[token.id].special = token.special;
    *kept = token;
    return STATUS_OK;
}

static status read_token(added_tokens *self, vocabulary *names, const json *description, bool special) {
    str content;
    TRY(field_text(&content, description, "content"));
    added_token token = {0};
    TRY(field_flag(&token.special, description, "special"));
    token.special |= special;
    token.normalized = !token.special;
    TRY(field_flag(&token.normalized, description, "normalized"));
    TRY(field_flag(&token.single_word, description, "single_word"));
    TRY(field_flag(&token.lstrip, description, "lstrip"));
    TRY(field_flag(&token.rstrip, description, "rstrip"));
    return define(self, names, content, token);
}

status added_tokens_read(added_tokens *self, vocabulary *names, const json *list) {
    if (list && list->type != JSON_ARRAY) {
        return status_fail(STATUS_INVALID, "added_tokens must be an array");
    }
    for (size_t index = 0; list && index < list->count; index++) {
        TRY(status_context(read_token(self, names, &list->items[index], false), "added_tokens[%zu]", index));
    }
    return STATUS_OK;
}

/* Orders decimal keys by their value. */
static int compare_keys(const void *left, const void *right) {
    str a = ((const json *)left)->key, b = ((const json *)right)->key;
    return a.len == b.len ? memcmp(a.ptr, b.ptr, a.len) : a.len < b.len ? -1 : 1;
}

/* New tokens are numbered as they come, so the order is that of the ids, and not of the file. */
static status read_by_id(added_tokens *self, vocabulary *names, const json *config) {
    const json *table;
    TRY(field_require(&table, config, "added_tokens_decoder", JSON_OBJECT));
    json *members = mem_copy(table->items, table->count, sizeof *members);
    qsort(members, table->count, sizeof *members, compare_keys);
    status error = STATUS_OK;
    for (const json *member = members; member < members + table->count && !error; member++) {
        error = status_context(read_token(self, names, member, false), "added_tokens_decoder: \"%.*s\"",
                               QUOTED(member->key));
    }
    free(members);
    return error;
}

/* A role such as eos_token makes its token a special one, unless it has been added already. */
static status read_role(added_tokens *self, vocabulary *names, const json *value) {
    const json *content = value->type == JSON_OBJECT ? json_get(value, "content") : value;
    if (!json_is(content, JSON_STRING) || map_get(&self->by_content, content->text)) {
        return STATUS_OK;
    }
    return content == value ? define(self, names, content->text, (added_token){.special = true})
                            : read_token(self, names, value, true);
}

status added_tokens_read_config(added_tokens *self, vocabulary *names, const json *config) {
    static const char *const roles[] = {
        "bos_token",
        "eos_token",
        "unk_token",
        "sep_token",
        "pad_token",
        "cls_token",
        "mask_token",
        "additional_special_tokens",
        "extra_special_tokens",
    };
    if (json_get(config, "added_tokens_decoder")) {
        TRY(read_by_id(self, names, config));
    }
    for (size_t role = 0; role < COUNT_OF(roles); role++) {
        const json *value = json_get(config, roles[role]);
        if (!value) {
            continue;
        }
        bool several = value->type == JSON_ARRAY || (value->type == JSON_OBJECT && !json_get(value, "content"));
        for (size_t index = 0; index < (several ? value->count : 1); index++) {
            TRY(status_context(read_role(self, names, several ? &value->items[index] : value), "%s", roles[role]));
        }
    }
    return STATUS_OK;
}

static void trie_add(token_trie *trie, str text, const added_token *token) {
    if (!trie->ending.count) {
        VEC_PUSH(&trie->ending, NULL);
    }
    trie->starts[(uint8_t)text.ptr[0]] = true;
    int32_t node = 0;
    for (size_t index = 0; index < text.len; index++) {
        uint64_t key = pair_key(node, (uint8_t)text.ptr[index]);
        const pair_entry *edge = pair_table_get(&trie->edges, key);
        node = edge ? edge->id : (int32_t)trie->ending.count;
        if (!edge) {
            pair_table_put(&trie->edges, (pair_entry){.key = key, .id = node});
            VEC_PUSH(&trie->ending, NULL);
        }
    }
    if (!trie->ending.items[node]) {
        trie->ending.items[node] = token;
    }
}

void added_tokens_index(added_tokens *self, vocabulary *names, const normalizer *rules) {
    normalizer_scratch scratch = {0};
    VEC_EACH (token, &self->tokens) {
        token_entry *entry = &names->tokens.items[(*token)->id];
        str text = (*token)->normalized ? normalizer_apply(rules, &scratch, entry->name, NULL) : entry->name;
        if (!str_equal(text, entry->name)) {
            entry->spelling = keep_text(&self->pool, text);
        }
        if (text.len) {
            trie_add((*token)->normalized ? &self->normalized : &self->raw, text, *token);
        }
    }
    normalizer_scratch_free(&scratch);
}

void added_tokens_free(added_tokens *self) {
    token_trie *tries[] = {&self->raw, &self->normalized};
    for (size_t index = 0; index < COUNT_OF(tries); index++) {
        pair_table_free(&tries[index]->edges);
        VEC_FREE(&tries[index]->ending);
    }
    VEC_FREE(&self->tokens);
    map_free(&self->by_content);
    arena_free(&self->pool);
}

/* Where plain text next starts, for a token that starts at `offset`. Offsets only grow. */
static size_t plain_text_from(token_scan *self, size_t offset) {
    for (; self->next_span < self->plain_text->count; self->next_span++) {
        text_span span = self->plain_text->items[self->next_span];
        if (span.end > MAX_OF(offset, span.begin)) {
            return span.begin;
        }
    }
    return SIZE_MAX;
}

static bool stays_text(const token_scan *self, const added_token *token) {
    return token->special || (self->guard.stays_text && self->guard.stays_text(self->guard.context, token->id));
}

/* The longest token that may start at match->begin. Sets match->end. */
static const added_token *longest_match(token_scan *self, text_span *match) {
    size_t plain_begin = plain_text_from(self, match->begin);
    const added_token *longest = NULL;
    int32_t node = 0;
    for (size_t offset = match->begin; offset < self->text.len; offset++) {
        const pair_entry *edge = pair_table_get(&self->trie->edges, pair_key(node, (uint8_t)self->text.ptr[offset]));
        if (!edge) {
            break;
        }
        node = edge->id;
        const added_token *token = self->trie->ending.items[node];
        if (token && (offset < plain_begin || !stays_text(self, token))) {
            longest = token;
            match->end = offset + 1;
        }
    }
    return longest;
}

static bool touches_word(str text, text_span match) {
    return (match.begin && unicode_is_word(utf8_previous(text, &match.begin))) ||
           (match.end < text.len && unicode_is_word(utf8_next(text, &match.end)));
}

static text_span take_in_spaces(const token_scan *self, const added_token *token, text_span match) {
    for (size_t offset = match.begin;
         token->lstrip && offset > self->consumed && unicode_is_space(utf8_previous(self->text, &offset));) {
        match.begin = offset;
    }
    if (token->rstrip) {
        /* Whatever earlier tokens took in past this point was white space, and is not read again. */
        match.end = MAX_OF(match.end, self->stripped);
        for (size_t offset = match.end; offset < self->text.len && unicode_is_space(utf8_next(self->text, &offset));) {
            match.end = offset;
        }
    }
    return match;
}

int32_t token_scan_next(token_scan *self, text_span *before) {
    for (size_t offset = self->searched; offset < self->text.len;) {
        text_span match = {offset, offset + 1};
        const added_token *token =
            self->trie->starts[(uint8_t)self->text.ptr[offset]] ? longest_match(self, &match) : NULL;
        offset = match.end;
        if (!token || (token->single_word && touches_word(self->text, match))) {
            continue;
        }
        match = take_in_spaces(self, token, match);
        *before = (text_span){self->consumed, MAX_OF(self->consumed, match.begin)};
        self->searched = offset;
        self->consumed = match.end;
        self->stripped = MAX_OF(self->stripped, match.end);
        return token->id;
    }
    *before = (text_span){self->consumed, self->text.len};
    return TOKEN_NONE;
}
