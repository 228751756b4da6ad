#include "lib/hub/hub.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/json.h"
#include "lib/base/log.h"
#include "lib/checkpoint/sentence_model.h"
#include "lib/hub/download.h"
#include "lib/lora/peft.h"
#include "lib/model/folder.h"

#define DEFAULT_REVISION "main"
#define CONFIG_FILE "config.json"

enum { MAX_LISTING_BYTES = 32 << 20, MAX_LISTING_VALUES = 1 << 20 };

static const struct {
    const char *name;
    bool required;
} small_files[] = {
    {CONFIG_FILE, true},
    {"tokenizer.json", true},
    {"tokenizer_config.json", false},
    {"chat_template.jinja", false},
    {"chat_template.json", false},
    {"additional_chat_templates/tool_use.jinja", false},
    {"special_tokens_map.json", false},
    {"generation_config.json", false},
};

typedef enum { SUBJECT_MODEL, SUBJECT_DRAFTER, SUBJECT_ADAPTER } subject;

static const char *const subject_names[] = {"model", "drafter", "adapter"};

typedef struct {
    const hub_request *request;
    const char *revision;
    subject subject;
    arena pool;
    hub_settings settings;
    hub_cache cache;
    hub_source source;
    strbuf listing;
    file_names listed, small, weights;
    bool vetted; /* the caller may hold this commit's tokenizer, so another commit's weights will not do */
} resolver;

typedef enum { HOLDS_TOO_LITTLE, HOLDS_SMALL_FILES, HOLDS_WEIGHTS } holding;

static bool has_file(resolver *self, const char *folder, const char *name) {
    return access(arena_format(&self->pool, "%s/%s", folder, name), F_OK) == 0;
}

/* A drafter that is no whole model has nothing but its configuration. */
static bool is_required(const resolver *self, size_t small_file) {
    return self->subject == SUBJECT_DRAFTER ? strcmp(small_files[small_file].name, CONFIG_FILE) == 0
                                            : small_files[small_file].required;
}

/* `commit` may be NULL. */
static holding cache_holding(resolver *self, const char *commit) {
    if (!commit) {
        return HOLDS_TOO_LITTLE;
    }
    const char *snapshot = hub_cache_snapshot(&self->cache, commit);
    if (self->subject == SUBJECT_ADAPTER) {
        bool whole = has_file(self, snapshot, PEFT_CONFIG_FILE) && has_file(self, snapshot, PEFT_WEIGHTS_FILE);
        return whole ? HOLDS_WEIGHTS : HOLDS_TOO_LITTLE;
    }
    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        if (is_required(self, i) && !has_file(self, snapshot, small_files[i].name)) {
            return HOLDS_TOO_LITTLE;
        }
    }
    file_names weights = {0};
    status error = (self->subject == SUBJECT_DRAFTER ? weight_files_of_drafter
                                                     : weight_files_of_folder)(&weights, &self->pool, snapshot);
    bool whole = !error;
    VEC_EACH (name, &weights) {
        whole = whole && has_file(self, snapshot, *name);
    }
    status_free(error);
    VEC_FREE(&weights);
    return whole ? HOLDS_WEIGHTS : HOLDS_SMALL_FILES;
}

static status collect_listing(void *context, int64_t offset, str bytes) {
    strbuf *listing = context;
    strbuf_truncate(listing, (size_t)offset);
    if (listing->len + bytes.len > MAX_LISTING_BYTES) {
        return status_fail(STATUS_IO, "the hub's list of files is larger than %d bytes", MAX_LISTING_BYTES);
    }
    strbuf_add(listing, bytes);
    return STATUS_OK;
}

/* Learns the revision's commit and its files. Those names are compared and quoted, and only a plain one becomes a path.
 */
static status fetch_listing(resolver *self, int attempts) {
    const char *url =
        arena_format(&self->pool, "%s/api/models/%s/revision/%s", self->settings.endpoint, self->request->name,
                     hub_http_escape(self->source.http, &self->pool, self->revision));
    hub_call call = {.url = url, .attempts = attempts, .sink = collect_listing, .context = &self->listing};
    TRY(hub_http_fetch(self->source.http, &call, NULL));
    const json *model = NULL;
    status_free(json_parse(&model, &self->pool, strbuf_view(&self->listing), MAX_LISTING_VALUES));
    const json *commit = json_get(model, "sha"), *files = json_get(model, "siblings");
    if (!json_is(commit, JSON_STRING) || !hub_is_commit(commit->text) || !json_is(files, JSON_ARRAY)) {
        return status_fail(STATUS_IO, "%s does not answer like a Hugging Face hub", self->settings.endpoint);
    }
    self->source.commit = commit->text.ptr;
    JSON_EACH (file, files) {
        const json *name = json_get(file, "rfilename");
        if (json_is(name, JSON_STRING)) {
            VEC_PUSH(&self->listed, name->text.ptr);
        }
    }
    return STATUS_OK;
}

/* One at a time, since their order matters. */
static status fetch_sentence_files(resolver *self) {
    bool is_listed = file_names_have(&self->listed, SENTENCE_MODULES_FILE);
    for (int32_t i = 0; is_listed && i < SENTENCE_MODEL_FILES; i++) {
        const char *name = sentence_model_file_at(i);
        file_names one = {&name, 1, 1};
        TRY(file_names_have(&self->listed, name) ? hub_download(&self->source, &one, NULL) : STATUS_OK);
    }
    return STATUS_OK;
}

/* The configuration comes first, with only a quantization scheme's own settings and an embedding model's, since those
 * give the best reason to refuse a model. */
static status check_config(resolver *self, const char *snapshot) {
    if (!file_names_have(&self->listed, CONFIG_FILE)) {
        return STATUS_OK;
    }
    file_names names = {0};
    VEC_PUSH(&names, CONFIG_FILE);
    for (int32_t i = 0; scheme_file_at(i); i++) {
        if (file_names_have(&self->listed, scheme_file_at(i))) {
            VEC_PUSH(&names, scheme_file_at(i));
        }
    }
    status error = hub_download(&self->source, &names, NULL);
    VEC_FREE(&names);
    if (self->subject == SUBJECT_DRAFTER) {
        return error;
    }
    error = error ? error : fetch_sentence_files(self);
    architecture *model = NULL;
    error = error ? error : model_folder_describe(&model, snapshot, self->request->rope_scaling);
    free(model);
    return error;
}

static status fetch_small_files(resolver *self, const char *snapshot) {
    const char *chosen = NULL;
    TRY(check_config(self, snapshot));
    TRY((self->subject == SUBJECT_DRAFTER ? weight_files_choose_for_drafter : weight_files_choose)(&chosen,
                                                                                                   &self->listed));
    bool indexed = strcmp(chosen, WEIGHTS_INDEX_FILE) == 0;
    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        if (file_names_have(&self->listed, small_files[i].name)) {
            VEC_PUSH(&self->small, small_files[i].name);
        } else if (is_required(self, i)) {
            bool has_tiktoken = file_names_have(&self->listed, "tiktoken.model");
            return status_fail(STATUS_UNSUPPORTED, "the repository has no %s%s", small_files[i].name,
                               has_tiktoken ? "; download it to a folder, and convert its tiktoken.model there" : "");
        }
    }
    VEC_PUSH(indexed ? &self->small : &self->weights, chosen);
    TRY(hub_download(&self->source, &self->small, NULL));
    return indexed ? weight_files_of_index(&self->weights, &self->pool, snapshot) : STATUS_OK;
}

static status fetch_adapter_config(resolver *self) {
    if (!file_names_have(&self->listed, PEFT_CONFIG_FILE)) {
        return status_fail(STATUS_UNSUPPORTED, "the repository has no " PEFT_CONFIG_FILE ", so it is no PEFT adapter");
    }
    if (!file_names_have(&self->listed, PEFT_WEIGHTS_FILE)) {
        return status_fail(STATUS_UNSUPPORTED, "%s",
                           file_names_have(&self->listed, PEFT_PICKLE_FILE)
                               ? PEFT_PICKLE_FILE " " PEFT_PICKLE_COMPLAINT
                               : "the repository has no " PEFT_WEIGHTS_FILE);
    }
    VEC_PUSH(&self->small, PEFT_CONFIG_FILE);
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        if (file_names_have(&self->listed, companion_name(file))) {
            VEC_PUSH(&self->small, companion_name(file));
        }
    }
    VEC_PUSH(&self->weights, PEFT_WEIGHTS_FILE);
    TRY(fetch_sentence_files(self));
    return hub_download(&self->source, &self->small, NULL);
}

static status update_cache(resolver *self, holding before) {
    static const char *const labels[] = {"weights", "drafter weights", "adapter weights"};
    const hub_request *request = self->request;
    self->source = (hub_source){
        .settings = &self->settings, .cache = &self->cache, .id = request->name, .watcher = request->watcher};
    TRY(hub_http_open(&self->source.http, &self->settings, request->watcher));
    /* With a whole copy at hand, a network that is down should not hold up the start. */
    TRY(fetch_listing(self, before == HOLDS_WEIGHTS ? 1 : HUB_METADATA_ATTEMPTS));
    const char *commit = self->source.commit, *snapshot = hub_cache_snapshot(&self->cache, commit);
    TRY(self->subject == SUBJECT_ADAPTER ? fetch_adapter_config(self) : fetch_small_files(self, snapshot));
    if (!request->skip_weights && cache_holding(self, commit) != HOLDS_WEIGHTS) {
        self->vetted = self->subject != SUBJECT_ADAPTER;
        TRY(request->check_small_files ? request->check_small_files(request->context, snapshot) : STATUS_OK);
        TRY(hub_download(&self->source, &self->weights, labels[self->subject]));
    }
    /* The ref moves last, and never to a lesser copy, so that a start without a network still finds the old one. */
    status error =
        cache_holding(self, commit) >= before ? hub_cache_write_ref(&self->cache, self->revision, commit) : STATUS_OK;
    if (error) {
        log_warning("%s", error->message);
    }
    status_free(error);
    return STATUS_OK;
}

static status give_folder(hub_model *out, const char *folder, bool has_weights) {
    out->folder = realpath(folder, NULL);
    out->has_weights = has_weights;
    return out->folder ? STATUS_OK : status_errno("cannot open the model's folder %s", folder);
}

static status resolve_id(resolver *self, hub_model *out) {
    TRY(hub_settings_read(&self->settings, &self->pool));
    self->cache = hub_cache_locate(&self->pool, self->settings.cache, self->request->name);
    const char *commit = hub_cache_read_ref(&self->cache, self->revision);
    holding held = cache_holding(self, commit);
    bool usable = held >= (self->request->skip_weights ? HOLDS_SMALL_FILES : HOLDS_WEIGHTS);
    if (self->settings.offline && !usable) {
        return status_fail(STATUS_NOT_FOUND, "HF_HUB_OFFLINE is set, and %s holds %s copy", self->settings.cache,
                           commit ? "only an incomplete" : "no");
    }
    if (!self->settings.offline) {
        status error = update_cache(self, held);
        if (!error) {
            commit = self->source.commit;
        } else if (usable && !self->vetted && (error->code == STATUS_IO || error->code == STATUS_NOT_FOUND)) {
            log_warning("%s: %s; using the cached commit %s", self->request->name, error->message, commit);
            status_free(error);
        } else {
            return usable ? status_context(error, "cannot update the cached commit %s, which %s can name", commit,
                                           self->subject == SUBJECT_MODEL ? "model.revision" : "ID@COMMIT")
                          : error;
        }
    }
    snprintf(out->commit, sizeof out->commit, "%s", commit);
    return give_folder(out, hub_cache_snapshot(&self->cache, commit), cache_holding(self, commit) == HOLDS_WEIGHTS);
}

static status resolve_path(resolver *self, hub_model *out, const char *path, const struct stat *info) {
    if (!S_ISDIR(info->st_mode) && self->subject == SUBJECT_ADAPTER) {
        return status_fail(STATUS_INVALID, "%s is a file; name the folder that holds " PEFT_CONFIG_FILE, path);
    }
    if (!S_ISDIR(info->st_mode)) {
        bool gguf = str_ends_with(str_of(path), STR(".gguf"));
        return status_fail(STATUS_UNSUPPORTED,
                           "%s is a %s; name a folder that holds config.json and safetensors weights", path,
                           gguf ? "GGUF file, which is not supported" : "file");
    }
    if (strcmp(self->revision, DEFAULT_REVISION) != 0) {
        log_warning("the revision %s does not apply, since %s is a folder", self->revision, path);
    }
    return give_folder(out, path, true);
}

static status resolve(resolver *self, hub_model *out) {
    const char *name = self->request->name, *path = hub_expand_home(&self->pool, name);
    struct stat info;
    if (stat(path, &info) == 0) {
        return resolve_path(self, out, path, &info);
    }
    if (!hub_is_id(name)) {
        return strstr(name, "://")
                   ? status_fail(STATUS_INVALID, "%s is a URL; name a folder, or a hub id such as owner/model", name)
                   : status_errno("cannot open the %s's folder %s", subject_names[self->subject], path);
    }
    if (!hub_is_revision(self->revision)) {
        return status_fail(STATUS_INVALID, "the revision \"%s\" is not a branch, tag or commit", self->revision);
    }
    status error = resolve_id(self, out);
    /* Before the hub has listed it, the name may as well be a mistyped path. */
    return status_context(error,
                          self->source.commit ? "%s (revision %s)" : "%s is not a folder; as a hub id (revision %s)",
                          name, self->revision);
}

static status resolve_request(hub_model *out, const hub_request *request, subject wanted) {
    *out = (hub_model){0};
    resolver self = {.request = request,
                     .revision = request->revision && *request->revision ? request->revision : DEFAULT_REVISION,
                     .subject = wanted};
    status error = resolve(&self, out);
    hub_http_close(self.source.http);
    VEC_FREE(&self.listed);
    VEC_FREE(&self.small);
    VEC_FREE(&self.weights);
    strbuf_free(&self.listing);
    arena_free(&self.pool);
    return error;
}

status hub_resolve(hub_model *out, const hub_request *request) {
    return resolve_request(out, request, SUBJECT_MODEL);
}

/* For a name that may end in its revision. */
static status resolve_pinned(hub_model *out, hub_request request, subject wanted) {
    const char *name = request.name, *at = strchr(name, '@');
    char *id = str_copy((str){name, at ? (size_t)(at - name) : 0});
    bool pinned = at && hub_is_id(id) && access(name, F_OK) != 0;
    request.name = pinned ? id : name;
    request.revision = pinned ? at + 1 : NULL;
    status error = resolve_request(out, &request, wanted);
    free(id);
    return error;
}

status hub_resolve_drafter(hub_model *out, const hub_request *request) {
    return resolve_pinned(out, *request, SUBJECT_DRAFTER);
}

status hub_resolve_adapter(char **folder, const char *name, hub_watcher watcher) {
    hub_model found;
    status error = resolve_pinned(&found, (hub_request){.name = name, .watcher = watcher}, SUBJECT_ADAPTER);
    *folder = found.folder;
    return error;
}
