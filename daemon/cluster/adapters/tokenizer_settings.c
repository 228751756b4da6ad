#include "daemon/cluster/adapters/tokenizer_settings.h"

#include <pthread.h>
#include <sodium.h>
#include <string.h>
#include <xxhash.h>

#include "daemon/cluster/adapters/tokenizer_recipe.h"
#include "lib/arch/stop_tokens.h"
#include "lib/base/file.h"
#include "lib/base/map.h"
#include "lib/chat/syntax.h"
#include "lib/text/grammar/lexicon_changes.h"

/* What is loaded takes about so many times the bytes of its file. */
enum { TOKENIZER_GROWTH = 2, TEMPLATE_GROWTH = 16, SECRET_BYTES = 192 };

typedef struct {
    uint8_t bytes[PACKED_HASH_BYTES];
} hash;

/* BLAKE2b of a large tokenizer.json takes longer than all the rest of loading a small adapter. So a file that is known
 * is recognised by a fast hash under a secret key. */
typedef struct {
    XXH128_hash_t fingerprint;
    hash whole;
} file_identity;

typedef struct {
    hash key;
    file_identity file;
    tokenizer *loaded;
    size_t holders, bytes;
} shared_tokenizer;

struct tokenizer_settings {
    tokenizer_library *library;
    hash key;
    size_t holders, bytes;
    shared_tokenizer *shared;
    chat_template *template;
    chat_format chat;
    int32_vec stop_tokens;
    int32_t eos_token;
    const json *generation_config;
    strbuf lexicon_changes;
    arena pool;
};

struct tokenizer_library {
    const config *settings;
    const served_model *model;
    size_t max_bytes;
    uint8_t secret[SECRET_BYTES];
    companions base_files; /* kept, since the model's folder may be gone by the time that an adapter needs them */
    parsed_companions base;
    shared_tokenizer base_tokenizer; /* borrows the model's, and is never released */
    hash base_key;
    /* Held for as long as settings take to make, so that equal ones are made once. */
    pthread_mutex_t making;
    /* For the rest, and all counts of holders. The loop's thread takes it, so it is held only briefly. */
    pthread_mutex_t lock;
    map tokenizers, by_key;
    size_t bytes;
    bool closed;
};

/* Keys and hashes. */

static hash hash_of(str text) {
    hash out;
    packed_hash(out.bytes, text.ptr, text.len);
    return out;
}

static file_identity identify(tokenizer_library *self, str text) {
    file_identity out = {.fingerprint = XXH3_128bits_withSecret(text.ptr, text.len, self->secret, sizeof self->secret)};
    bool is_known = false;
    pthread_mutex_lock(&self->lock);
    const shared_tokenizer *each;
    for (size_t cursor = 0; !is_known && (each = map_next(&self->tokenizers, &cursor));) {
        is_known = XXH128_isEqual(each->file.fingerprint, out.fingerprint);
        out.whole = each->file.whole;
    }
    pthread_mutex_unlock(&self->lock);
    out.whole = is_known ? out.whole : hash_of(text);
    return out;
}

/* The lines that `b2sum -l 256` prints for the files. */
static void hash_files(found_settings *out, const companions *files, hash of_tokenizer) {
    strbuf lines = {0};
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        if (files->exists[file]) {
            hash own = file == COMPANION_TOKENIZER ? of_tokenizer : hash_of(strbuf_view(&files->texts[file]));
            char digits[2 * sizeof own + 1];
            strbuf_printf(&lines, "%s  %s\n", sodium_bin2hex(digits, sizeof digits, own.bytes, sizeof own),
                          companion_name(file));
        }
    }
    packed_hash(out->hash, strbuf_view(&lines).ptr, lines.len);
    out->has_files = lines.len > 0;
    strbuf_free(&lines);
}

static void add_part(strbuf *key, str part) {
    strbuf_printf(key, "%zd:", part.ptr ? (ssize_t)part.len : -1);
    strbuf_add(key, part.ptr ? part : STR(""));
}

/* All that settings are made from. */
typedef struct {
    tokenizer_recipe recipe;
    file_identity file;
    int32_t vocab_size;
    hash tokenizer_key, key;
} wanted_settings;

/* The caller frees the recipe's config. */
static wanted_settings describe(const tokenizer_library *self, const parsed_companions *own, file_identity file,
                                int32_t vocab_size) {
    const chat_template *served = self->model->chat_template;
    wanted_settings out = {.recipe = tokenizer_recipe_make(own, &self->base, chat_template_source(served),
                                                           chat_template_tool_source(served)),
                           .file = file,
                           .vocab_size = vocab_size};
    const tokenizer_recipe *recipe = &out.recipe;
    strbuf key = {0};
    add_part(&key, MAP_KEY(file.whole));
    add_part(&key, strbuf_view(&recipe->config));
    out.tokenizer_key = hash_of(strbuf_view(&key));
    add_part(&key, recipe->files[COMPANION_SPECIAL_TOKENS].text);
    add_part(&key, recipe->files[COMPANION_TEMPLATE].text);
    add_part(&key, recipe->files[COMPANION_TOOL_TEMPLATE].text);
    add_part(&key, recipe->generation_config ? own->files[COMPANION_GENERATION_CONFIG].text : (str){0});
    strbuf_printf(&key, "%d %d", vocab_size, recipe->own_template);
    for (size_t i = 0; recipe->eos_tokens && i < recipe->eos_tokens->count; i++) {
        strbuf_printf(&key, " %d", recipe->eos_tokens->items[i]);
    }
    out.key = hash_of(strbuf_view(&key));
    strbuf_free(&key);
    return out;
}

/* The library. */

/* A file of the base that cannot be used has been replaced by a setting, or the model would not have opened. */
tokenizer_library *tokenizer_library_create(const config *settings, const served_model *model, size_t max_bytes) {
    tokenizer_library *self = mem_alloc(1, sizeof *self);
    *self = (tokenizer_library){.settings = settings,
                                .model = model,
                                .max_bytes = max_bytes,
                                .making = PTHREAD_MUTEX_INITIALIZER,
                                .lock = PTHREAD_MUTEX_INITIALIZER};
    randombytes_buf(self->secret, sizeof self->secret);
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        char *path = str_format("%s/%s", model->folder, companion_name(file));
        status error = file_read_text(&self->base_files.texts[file], path, SIZE_MAX);
        self->base_files.exists[file] = !error;
        status_free(error);
        free(path);
    }
    status_free(companions_parse(&self->base, &self->base_files, "the model's folder"));
    file_identity file = identify(self, strbuf_view(&self->base_files.texts[COMPANION_TOKENIZER]));
    wanted_settings base = describe(self, &(parsed_companions){0}, file, model->architecture->spec.vocab_size);
    strbuf_free(&base.recipe.config);
    self->base_key = base.key;
    self->base_tokenizer = (shared_tokenizer){base.tokenizer_key, file, model->tokenizer, .holders = 1};
    map_put(&self->tokenizers, MAP_KEY(base.tokenizer_key), &self->base_tokenizer);
    return self;
}

static void unlock_or_destroy(tokenizer_library *self) {
    bool is_over = self->closed && self->by_key.count == 0;
    pthread_mutex_unlock(&self->lock);
    if (is_over) {
        map_free(&self->by_key);
        map_free(&self->tokenizers);
        parsed_companions_free(&self->base);
        companions_free(&self->base_files);
        free(self);
    }
}

void tokenizer_library_close(tokenizer_library *self) {
    if (self) {
        pthread_mutex_lock(&self->lock);
        self->closed = true;
        unlock_or_destroy(self);
    }
}

tokenizer_settings *tokenizer_settings_hold(tokenizer_settings *self) {
    if (self) {
        pthread_mutex_lock(&self->library->lock);
        self->holders++;
        pthread_mutex_unlock(&self->library->lock);
    }
    return self;
}

void tokenizer_settings_release(tokenizer_settings *self) {
    if (!self) {
        return;
    }
    tokenizer_library *library = self->library;
    shared_tokenizer *shared = self->shared;
    pthread_mutex_lock(&library->lock);
    bool is_last = --self->holders == 0, frees_tokenizer = is_last && shared && --shared->holders == 0;
    if (is_last) {
        map_remove(&library->by_key, MAP_KEY(self->key));
        library->bytes -= self->bytes;
    }
    if (frees_tokenizer) {
        map_remove(&library->tokenizers, MAP_KEY(shared->key));
        library->bytes -= shared->bytes;
    }
    unlock_or_destroy(library);
    if (is_last) {
        chat_format_free(&self->chat);
        chat_template_free(self->template);
        VEC_FREE(&self->stop_tokens);
        strbuf_free(&self->lexicon_changes);
        arena_free(&self->pool);
        free(self);
    }
    if (frees_tokenizer) {
        tokenizer_free(shared->loaded);
        free(shared);
    }
}

/* Making settings, with `making` held. */

static status take_bytes(tokenizer_library *self, size_t *held, size_t bytes) {
    pthread_mutex_lock(&self->lock);
    bool fits = self->bytes + bytes <= self->max_bytes;
    *held += fits ? bytes : 0;
    self->bytes += fits ? bytes : 0;
    pthread_mutex_unlock(&self->lock);
    return fits ? STATUS_OK
                : status_fail(
                      STATUS_LIMIT,
                      "the different tokenizers and templates of the loaded adapters would take more than %zu MiB "
                      "(lora.host_memory_mb)",
                      self->max_bytes / MIB);
}

static status take_tokenizer(tokenizer_settings *self, size_t *new_bytes, const wanted_settings *wanted,
                             const text_folder *folder) {
    tokenizer_library *library = self->library;
    pthread_mutex_lock(&library->lock);
    self->shared = map_get(&library->tokenizers, MAP_KEY(wanted->tokenizer_key));
    if (!self->shared) {
        self->shared = mem_alloc(1, sizeof *self->shared);
        *self->shared = (shared_tokenizer){.key = wanted->tokenizer_key, .file = wanted->file};
        map_put(&library->tokenizers, MAP_KEY(wanted->tokenizer_key), self->shared);
    }
    self->shared->holders++;
    pthread_mutex_unlock(&library->lock);
    if (self->shared->loaded) {
        return STATUS_OK;
    }
    *new_bytes = wanted->recipe.files[COMPANION_TOKENIZER].text.len * TOKENIZER_GROWTH;
    TRY(take_bytes(library, &self->shared->bytes, *new_bytes));
    return tokenizer_load_from(&self->shared->loaded, folder);
}

/* A stop token of the base stays one unless the adapter's tokenizer has given its id to another token. */
static void gather_stop_tokens(tokenizer_settings *self, const wanted_settings *wanted) {
    const served_model *model = self->library->model;
    const tokenizer *own = self->shared->loaded;
    const int32_vec *declared = wanted->recipe.eos_tokens;
    VEC_EACH (token, declared ? declared : &model->stop_tokens) {
        if (declared || str_equal(tokenizer_token_name(own, *token), tokenizer_token_name(model->tokenizer, *token))) {
            stop_tokens_add(&self->stop_tokens, wanted->vocab_size, *token);
        }
    }
    const json *name = json_get(chat_template_special_tokens(self->template), "eos_token");
    self->eos_token = json_is(name, JSON_STRING) ? tokenizer_find(own, name->text) : TOKEN_NONE;
    stop_tokens_add(&self->stop_tokens, wanted->vocab_size, self->eos_token);
    for (const char *const *stop = model->architecture->family->stop_names; stop && *stop; stop++) {
        stop_tokens_add(&self->stop_tokens, wanted->vocab_size, tokenizer_find(own, str_of(*stop)));
    }
}

static void find_lexicon_changes(tokenizer_settings *self, int32_t vocab_size) {
    const served_model *model = self->library->model;
    strbuf base = {0}, own = {0};
    lexicon_pack(&base, model->tokenizer, model->architecture->spec.vocab_size);
    lexicon_pack(&own, self->shared->loaded, vocab_size);
    lexicon_changes_find(&self->lexicon_changes, strbuf_view(&base), strbuf_view(&own));
    strbuf_free(&own);
    strbuf_free(&base);
}

static status make(tokenizer_settings *self, size_t *new_bytes, const wanted_settings *wanted,
                   const parsed_companions *own, const char *path) {
    const config *settings = self->library->settings;
    const tokenizer_recipe *recipe = &wanted->recipe;
    text_folder folder = {path, recipe->files, COMPANION_COUNT};
    TRY(take_tokenizer(self, new_bytes, wanted, &folder));
    TRY(chat_template_load_from(&self->template, &folder, NULL));
    const held_file *defaults = &own->files[COMPANION_GENERATION_CONFIG];
    self->generation_config = self->library->model->generation_config;
    TRY(recipe->generation_config
            ? json_parse_file_text(&self->generation_config, &self->pool, defaults->text, defaults->path)
            : STATUS_OK);
    gather_stop_tokens(self, wanted);
    find_lexicon_changes(self, wanted->vocab_size);
    size_t text_bytes = recipe->config.len + defaults->text.len + recipe->files[COMPANION_SPECIAL_TOKENS].text.len +
                        recipe->files[COMPANION_TEMPLATE].text.len + recipe->files[COMPANION_TOOL_TEMPLATE].text.len;
    TRY(take_bytes(self->library, &self->bytes, text_bytes * TEMPLATE_GROWTH + self->lexicon_changes.len));
    *new_bytes += self->bytes;
    /* The operator chose the syntax for the base's template. */
    self->chat = (chat_format){.tokenizer = self->shared->loaded,
                               .template = self->template,
                               .kwargs = settings->model.template_kwargs.object,
                               .tool_syntax = recipe->own_template ? NULL : settings->model.tool_syntax,
                               .stop_tokens = &self->stop_tokens,
                               .vocab_size = wanted->vocab_size};
    TRY(chat_format_learn(&self->chat));
    syntax_mend_stop_tokens(&self->chat, &self->stop_tokens);
    return STATUS_OK;
}

static tokenizer_settings *hold_known(tokenizer_library *self, hash key) {
    pthread_mutex_lock(&self->lock);
    tokenizer_settings *known = map_get(&self->by_key, MAP_KEY(key));
    if (known) {
        known->holders++;
    }
    pthread_mutex_unlock(&self->lock);
    return known;
}

static status find_or_make(found_settings *out, tokenizer_library *self, const wanted_settings *wanted,
                           const parsed_companions *own, const char *folder) {
    out->settings = hold_known(self, wanted->key);
    if (out->settings) {
        return STATUS_OK;
    }
    pthread_mutex_lock(&self->making);
    out->settings = hold_known(self, wanted->key);
    status error = STATUS_OK;
    if (!out->settings) {
        tokenizer_settings *fresh = mem_alloc(1, sizeof *fresh);
        *fresh = (tokenizer_settings){.library = self, .key = wanted->key, .holders = 1};
        error = make(fresh, &out->new_bytes, wanted, own, folder);
        if (error) {
            tokenizer_settings_release(fresh);
        } else {
            pthread_mutex_lock(&self->lock);
            map_put(&self->by_key, MAP_KEY(wanted->key), fresh);
            pthread_mutex_unlock(&self->lock);
            out->settings = fresh;
        }
    }
    pthread_mutex_unlock(&self->making);
    return error;
}

/* The base's generation_config.json may be one that cannot be used, and that the operator has replaced for that reason.
 * So a copy of it counts as absent. The result borrows the texts. */
static companions without_copied_defaults(const tokenizer_library *self, const companions *files) {
    companion_file file = COMPANION_GENERATION_CONFIG;
    companions out = *files;
    out.exists[file] &= !str_equal(strbuf_view(&files->texts[file]), strbuf_view(&self->base_files.texts[file]));
    return out;
}

status tokenizer_library_find(found_settings *out, tokenizer_library *self, const companions *files, const char *folder,
                              int32_t vocab_size) {
    *out = (found_settings){0};
    file_identity file = files->exists[COMPANION_TOKENIZER]
                             ? identify(self, strbuf_view(&files->texts[COMPANION_TOKENIZER]))
                             : self->base_tokenizer.file;
    hash_files(out, files, file.whole);
    if (!out->has_files && vocab_size == self->model->architecture->spec.vocab_size) {
        return STATUS_OK;
    }
    parsed_companions own;
    companions differing = without_copied_defaults(self, files);
    status error = companions_parse(&own, &differing, folder);
    if (!error) {
        wanted_settings wanted = describe(self, &own, file, vocab_size);
        bool is_base = memcmp(&wanted.key, &self->base_key, sizeof wanted.key) == 0;
        error = is_base ? STATUS_OK : find_or_make(out, self, &wanted, &own, folder);
        strbuf_free(&wanted.recipe.config);
    }
    parsed_companions_free(&own);
    return error;
}

void tokenizer_settings_apply(const tokenizer_settings *self, api_model *model) {
    if (!self) {
        return;
    }
    model->tokenizer = self->chat.tokenizer;
    model->chat = &self->chat;
    model->generation_config = self->generation_config;
    model->stop_tokens = &self->stop_tokens;
    model->vocab_size = self->chat.vocab_size;
    if (model->embedder.end_token != TOKEN_NONE && self->eos_token != TOKEN_NONE &&
        self->eos_token < model->vocab_size) {
        model->embedder.end_token = self->eos_token;
    }
}

str tokenizer_settings_lexicon_changes(const tokenizer_settings *self) {
    return self ? strbuf_view(&self->lexicon_changes) : STR("");
}
