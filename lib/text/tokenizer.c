/* Loads a tokenizer, and answers questions about its vocabulary. */
#include <malloc.h>

#include "lib/text/tokenizer/parts.h"

/* `truncation` and `padding` are left-overs of training, which transformers too turns off unless a call asks. */
static status read_encoding_parts(tokenizer *self, const json *root) {
    const json *model;
    TRY(field_require(&model, root, "model", JSON_OBJECT));
    /* The model is first, since its type says best why another family is refused. */
    TRY(status_context(bpe_model_read(&self->model, &self->names, model), "model"));
    TRY(status_context(normalizer_read(&self->normalizer, json_get(root, "normalizer")), "normalizer"));
    TRY(status_context(pre_tokenizer_read(&self->pre_tokenizer, json_get(root, "pre_tokenizer")), "pre_tokenizer"));
    self->model.byte_level = self->pre_tokenizer.byte_level;
    TRY(status_context(post_processor_read(&self->post_processor, json_get(root, "post_processor")), "post_processor"));
    return added_tokens_read(&self->added, &self->names, json_get(root, "added_tokens"));
}

static status read_config(tokenizer *self, arena *pool, const text_folder *folder) {
    const char *path = text_folder_path(folder, pool, "tokenizer_config.json");
    const json *config;
    status error = text_folder_parse(&config, pool, folder, "tokenizer_config.json");
    if (error && error->code == STATUS_NOT_FOUND) {
        status_free(error);
        return STATUS_OK;
    }
    TRY(error);
    return status_context(added_tokens_read_config(&self->added, &self->names, config), "%s", path);
}

static status read_files(tokenizer *self, arena *pool, const text_folder *folder) {
    const char *path = text_folder_path(folder, pool, "tokenizer.json");
    const json *root;
    status error = text_folder_parse(&root, pool, folder, "tokenizer.json");
    if (error && error->code == STATUS_NOT_FOUND) {
        return status_context(error, "a tiktoken or SentencePiece vocabulary must be converted to a tokenizer.json");
    }
    TRY(error);
    TRY(status_context(read_encoding_parts(self, root), "%s", path));
    TRY(read_config(self, pool, folder));
    added_tokens_index(&self->added, &self->names, &self->normalizer);
    return status_context(decoder_read(&self->decoder, &self->names, json_get(root, "decoder")), "%s: decoder", path);
}

status tokenizer_load(tokenizer **out, const char *folder) {
    return tokenizer_load_from(out, &(text_folder){.path = folder});
}

status tokenizer_load_from(tokenizer **out, const text_folder *folder) {
    tokenizer *self = mem_alloc(1, sizeof *self);
    arena pool = {0};
    status error = read_files(self, &pool, folder);
    arena_free(&pool);
    if (error) {
        tokenizer_free(self);
        self = NULL;
    }
    /* Parsing takes several times the memory that is kept, in blocks too small for free() to give back. */
    malloc_trim(0);
    *out = self;
    return error;
}

void tokenizer_free(tokenizer *self) {
    if (!self) {
        return;
    }
    decoder_free(&self->decoder);
    added_tokens_free(&self->added);
    post_processor_free(&self->post_processor);
    pre_tokenizer_free(&self->pre_tokenizer);
    normalizer_free(&self->normalizer);
    bpe_model_free(&self->model);
    vocabulary_free(&self->names);
    free(self);
}

int32_t tokenizer_vocab_size(const tokenizer *self) {
    return (int32_t)self->names.tokens.count;
}

str tokenizer_token_bytes(const tokenizer *self, int32_t id) {
    const token_entry *token = vocabulary_token(&self->names, id);
    return token ? token->bytes : STR("");
}

str tokenizer_token_name(const tokenizer *self, int32_t id) {
    const token_entry *token = vocabulary_token(&self->names, id);
    return token ? token->name : STR("");
}

bool tokenizer_is_special(const tokenizer *self, int32_t id) {
    const token_entry *token = vocabulary_token(&self->names, id);
    return token && token->special;
}

int32_t tokenizer_find(const tokenizer *self, str name) {
    return vocabulary_find(&self->names, name);
}
