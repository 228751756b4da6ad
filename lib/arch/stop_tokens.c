#include "lib/arch/stop_tokens.h"

#include <math.h>

#include "lib/base/json_fields.h"

enum { MAX_STOP_TOKENS = 1024 };

typedef struct {
    int32_vec *tokens;
    int32_t vocab_size;
    bool declared; /* some file has the key, if only as null */
    arena pool;
} collector;

void stop_tokens_add(int32_vec *tokens, int32_t vocab_size, double id) {
    bool wanted = id >= 0 && id < vocab_size;
    VEC_EACH (token, tokens) {
        wanted &= *token != id;
    }
    if (wanted) {
        VEC_PUSH(tokens, (int32_t)id);
    }
}

static status add_declared(collector *self, const json *object, const char *path) {
    const json *ids = json_member(object, STR("eos_token_id"));
    self->declared |= ids != NULL;
    if (!ids || ids->type == JSON_NULL) {
        return STATUS_OK;
    }
    const json list = ids->type == JSON_ARRAY ? *ids : (json){.items = ids, .count = 1};
    JSON_EACH (id, &list) {
        if (!json_is_number(id) || json_number(id) != floor(json_number(id)) || list.count > MAX_STOP_TOKENS) {
            status error = field_refuse(STATUS_INVALID, "eos_token_id", ids, "must be a token id or a list of up to %d",
                                        MAX_STOP_TOKENS);
            return status_context(error, "%s", path);
        }
        stop_tokens_add(self->tokens, self->vocab_size, json_number(id));
    }
    return STATUS_OK;
}

/* A file that does not exist leaves `*root` NULL. */
static status add_file(collector *self, const json **root, const char *path) {
    status error = json_parse_file(root, &self->pool, path);
    if (error && error->code != STATUS_NOT_FOUND) {
        return error;
    }
    status_free(error);
    return add_declared(self, *root, path);
}

static status collect(collector *self, const model_family *family, const char *folder) {
    const char *config_path = arena_format(&self->pool, "%s/config.json", folder);
    const json *config = NULL, *generation = NULL;
    TRY(add_file(self, &config, config_path));
    TRY(add_file(self, &generation, arena_format(&self->pool, "%s/generation_config.json", folder)));
    TRY(self->declared ? STATUS_OK : add_declared(self, json_get(config, "text_config"), config_path));
    for (int i = 0; !self->declared && i < FAMILY_MAX_STOP_TOKENS && family->stop_tokens[i]; i++) {
        stop_tokens_add(self->tokens, self->vocab_size, family->stop_tokens[i]);
    }
    return STATUS_OK;
}

status stop_tokens_read(int32_vec *out, const model_family *family, int32_t vocab_size, const char *folder) {
    collector self = {.tokens = out, .vocab_size = vocab_size};
    status error = collect(&self, family, folder);
    arena_free(&self.pool);
    return error;
}
