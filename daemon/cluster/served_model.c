#include "daemon/cluster/served_model.h"

#include <string.h>

#include "daemon/cluster/update_check.h"
#include "daemon/systemd/notify.h"
#include "lib/arch/stop_tokens.h"
#include "lib/base/file.h"
#include "lib/chat/syntax.h"
#include "lib/checkpoint/sentence_model.h"
#include "lib/hub/hub.h"
#include "lib/model/budget.h"
#include "lib/model/folder.h"

enum { MAX_CONFIG_BYTES = 256 << 20 };

typedef struct {
    served_model *out;
    const config *settings;
    const model_update *update; /* NULL for the first version */
    hub_request request;
} opening;

/* The settings that this model could not be served with on any backend or machine. */
static status check_settings(const architecture *model, const architecture *drafter, const config *settings) {
    int32_t tp_size = MAX_OF(settings->world.tensor_parallel, 1);
    budget_request request = {
        .settings = {.max_context = settings->engine.max_context, .quantization = settings->engine.quantization},
        .drafter = drafter && !drafter->spec.drafter.is_optional ? drafter : NULL};
    shard part;
    budget plan;
    TRY(shard_make(&part, model, (shard_grid){.tp_size = tp_size, .stages = settings->engine.pipeline_parallel}, 0));
    return budget_make(&plan, model, &part, BACKEND_CPU, &request, SIZE_MAX);
}

static status open_generation_config(served_model *out, const char *folder, const json *replacement) {
    if (replacement) {
        out->generation_config = replacement;
        return status_context(api_check_generation_config(&out->sampling_defaults, replacement),
                              "model.generation_config");
    }
    const char *path = arena_format(&out->pool, "%s/generation_config.json", folder);
    status error = json_parse_file(&out->generation_config, &out->pool, path);
    if (error && error->code != STATUS_NOT_FOUND) {
        return error;
    }
    status_free(error);
    return status_context(api_check_generation_config(&out->sampling_defaults, out->generation_config),
                          "%s, which model.generation_config can replace", path);
}

/* A drafter of its own stays in the folder where the first version found it. An MTP layer changes with the weights. */
static status find_drafter(const opening *self, const char *folder) {
    served_model *out = self->out;
    const served_drafter *earlier = out->first ? &out->first->drafter : NULL;
    if (earlier && self->settings->model.drafter) {
        served_drafter_copy(&out->drafter, earlier);
        return STATUS_OK;
    }
    drafter_target target = {out->architecture, folder, out->tokenizer};
    return served_drafter_find(&out->drafter, self->settings, &target, &self->request);
}

static status open_text(served_model *out, const config *settings, const char *folder) {
    out->tokenizer_hash = update_check_hash_tokenizer(folder);
    TRY(tokenizer_load(&out->tokenizer, folder));
    return chat_template_load(&out->chat_template, folder, settings->model.chat_template);
}

static status borrow_text(const opening *self, const char *folder) {
    served_model *out = self->out;
    out->tokenizer = out->first->tokenizer;
    out->chat_template = out->first->chat_template;
    out->tokenizer_hash = update_check_hash_tokenizer(folder);
    bool is_known =
        out->tokenizer_hash == out->first->tokenizer_hash || out->tokenizer_hash == self->update->tokenizer_hash;
    TRY(is_known ? STATUS_OK : update_check_tokenizer(out->tokenizer, folder));
    return self->settings->model.chat_template ? STATUS_OK : update_check_template(out->chat_template, folder);
}

static status open_small_files(void *context, const char *folder) {
    const opening *self = context;
    served_model *out = self->out;
    if (out->tokenizer) {
        return STATUS_OK;
    }
    TRY(model_folder_describe(&out->architecture, folder, self->settings->model.rope_scaling.text));
    TRY(out->first ? update_check_spec(&out->architecture->spec, &out->first->architecture->spec) : STATUS_OK);
    TRY(check_settings(out->architecture, NULL, self->settings));
    TRY(open_generation_config(out, folder, self->settings->model.generation_config.object));
    TRY(out->first ? borrow_text(self, folder) : open_text(out, self->settings, folder));
    TRY(find_drafter(self, folder));
    const architecture *drafter = out->drafter.architecture;
    return drafter ? check_settings(out->architecture, drafter, self->settings) : STATUS_OK;
}

static int32_t find_eos_token(const served_model *self) {
    const json *name = json_get(chat_template_special_tokens(self->chat_template), "eos_token");
    return json_is(name, JSON_STRING) ? tokenizer_find(self->tokenizer, name->text) : TOKEN_NONE;
}

static status read_embedder(served_model *self) {
    sentence_model files;
    TRY(sentence_model_read(&files, &self->pool, self->folder));
    const model_spec *spec = &self->architecture->spec;
    if (files.pooling != spec->head.pooling) {
        return status_fail(STATUS_IO, "the files of sentence-transformers changed while they were being read");
    }
    if (files.appends_eos && find_eos_token(self) == TOKEN_NONE) {
        return status_fail(STATUS_INVALID,
                           "tokenizer_config.json has add_eos_token, but no eos_token of the vocabulary");
    }
    self->embedder = (api_embedder){
        .width = spec->hidden_size,
        .dimensions = files.dimensions ? MIN_OF(files.dimensions, spec->hidden_size) : spec->hidden_size,
        .max_tokens = files.max_tokens,
        .end_token = files.appends_eos ? find_eos_token(self) : TOKEN_NONE,
        .prompt = files.prompt,
        .normalizes = files.normalizes,
        .truncates_left = files.truncates_left,
    };
    return STATUS_OK;
}

/* A model that can generate is served even if its embeddings are not supported. Only its weights show whether it can.
 */
static status open_embedder(served_model *self) {
    status error = self->architecture->spec.head.optional ? read_embedder(self) : STATUS_OK;
    if (!error || (self->checkpoint && self->architecture->lacks_head)) {
        return status_context(error, "%s", self->folder);
    }
    self->embedder.fault = arena_format(&self->pool, "%s", error->message);
    log_warning("the model gives no embeddings: %s", error->message);
    status_free(error);
    return STATUS_OK;
}

static status gather_stop_tokens(served_model *self) {
    const architecture *model = self->architecture;
    TRY(stop_tokens_read(&self->stop_tokens, model->family, model->spec.vocab_size, self->folder));
    stop_tokens_add(&self->stop_tokens, model->spec.vocab_size, find_eos_token(self));
    for (const char *const *stop = model->family->stop_names; stop && *stop; stop++) {
        stop_tokens_add(&self->stop_tokens, model->spec.vocab_size, tokenizer_find(self->tokenizer, str_of(*stop)));
    }
    return STATUS_OK;
}

static status learn_chat_format(served_model *self, const config *settings) {
    if (self->first) {
        syntax_mend_stop_tokens(&self->first->chat, &self->stop_tokens);
        return STATUS_OK;
    }
    self->chat = (chat_format){.tokenizer = self->tokenizer,
                               .template = self->chat_template,
                               .kwargs = settings->model.template_kwargs.object,
                               .tool_syntax = settings->model.tool_syntax,
                               .stop_tokens = &self->stop_tokens,
                               .vocab_size = self->architecture->spec.vocab_size};
    TRY(chat_format_learn(&self->chat));
    syntax_mend_stop_tokens(&self->chat, &self->stop_tokens);
    return STATUS_OK;
}

status served_model_watch_download(const void *cancelled, int64_t done_bytes, int64_t total_bytes) {
    if (total_bytes > 0) {
        notify_download(done_bytes, total_bytes);
    } else {
        notify_waiting();
    }
    return cancelled && *(const atomic_bool *)cancelled ? status_fail(STATUS_IO, "cancelled") : STATUS_OK;
}

static status append_settings(strbuf *text, served_model *self, const char *name) {
    return file_read_text(text, arena_format(&self->pool, "%s/%s", self->folder, name), MAX_CONFIG_BYTES);
}

static status start_hashing(served_model *self) {
    const char *scheme_file = scheme_own_file(checkpoint_scheme(self->checkpoint));
    strbuf config_text = {0};
    status error = append_settings(&config_text, self, "config.json");
    error = error || !scheme_file ? error : append_settings(&config_text, self, scheme_file);
    error = error ? error : digest_start(&self->digest, self->checkpoint, strbuf_view(&config_text));
    strbuf_free(&config_text);
    self->notes = arena_alloc(&self->pool, 1, sizeof *self->notes);
    self->content_hash = error ? NULL : digest_content_hash(self->digest);
    return error;
}

static status open_all(opening *self, bool skip_weights) {
    served_model *out = self->out;
    const model_update *update = self->update;
    self->request = (hub_request){
        .name = update ? update->path : self->settings->model.path,
        .revision = update ? update->revision : self->settings->model.revision,
        .rope_scaling = self->settings->model.rope_scaling.text,
        .skip_weights = skip_weights,
        .check_small_files = open_small_files,
        .context = self,
        .watcher = {served_model_watch_download, update ? update->cancelled : NULL},
    };
    hub_model found;
    TRY(hub_resolve(&found, &self->request));
    out->folder = found.folder;
    memcpy(out->commit, found.commit, sizeof out->commit);
    if (found.has_weights) {
        TRY(model_folder_open(&out->checkpoint, out->folder, self->request.rope_scaling));
    }
    TRY(open_small_files(self, out->folder));
    if (out->checkpoint) {
        free(out->architecture);
        out->architecture = architecture_copy(checkpoint_architecture(out->checkpoint));
        TRY(gather_stop_tokens(out));
        TRY(served_drafter_open(&out->drafter, self->settings, out->checkpoint));
    }
    TRY(learn_chat_format(out, self->settings));
    TRY(open_embedder(out));
    if (skip_weights) {
        return STATUS_OK;
    }
    TRY(update ? update_check_opened(out, self->settings) : STATUS_OK);
    TRY(model_files_open(&out->rank_files, out->checkpoint, out->tokenizer));
    /* Last, since it takes every core: the ranks wait for the work above, and leave the cores idle as CUDA starts. */
    return start_hashing(out);
}

static status open_or_close(served_model *out, const config *settings, const model_update *update, bool skip_weights) {
    *out = update ? (served_model){.first = update->first, .number = update->number} : (served_model){0};
    status error = open_all(&(opening){.out = out, .settings = settings, .update = update}, skip_weights);
    if (error) {
        served_model_close(out);
    }
    return error;
}

status served_model_open(served_model *out, const config *settings) {
    return open_or_close(out, settings, NULL, false);
}

status served_model_inspect(served_model *out, const config *settings) {
    return open_or_close(out, settings, NULL, true);
}

status served_model_open_update(served_model *out, const config *settings, const model_update *update) {
    return open_or_close(out, settings, update, false);
}

void served_model_close_weights(served_model *self) {
    model_files_close(&self->rank_files);
    digest_free(self->digest);
    checkpoint_close(self->checkpoint);
    self->digest = NULL;
    self->content_hash = NULL;
    self->checkpoint = NULL;
}

void served_model_close(served_model *self) {
    served_model_close_weights(self);
    VEC_FREE(&self->stop_tokens);
    strbuf_free(&self->sampling_defaults);
    arena_free(&self->pool);
    if (!self->first) {
        chat_format_free(&self->chat);
        chat_template_free(self->chat_template);
        tokenizer_free(self->tokenizer);
    }
    served_drafter_close(&self->drafter);
    free(self->architecture);
    free(self->folder);
    *self = (served_model){0};
}
