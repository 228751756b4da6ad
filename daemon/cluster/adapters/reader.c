#include "daemon/cluster/adapters/reader.h"

#include <string.h>
#include <sys/stat.h>
#include <uv.h>

#include "daemon/cluster/adapters/pooling_check.h"
#include "lib/hub/hub.h"
#include "lib/lora/layout.h"

static status check_directory(const char *directory) {
    struct stat about;
    if (stat(directory, &about)) {
        return status_errno("lora.directory is %s", directory);
    }
    return S_ISDIR(about.st_mode) ? STATUS_OK
                                  : status_fail(STATUS_INVALID, "lora.directory is %s, which is no folder", directory);
}

static size_t host_memory_limit(const config *settings) {
    if (settings->lora.host_memory_mb > 0) {
        return (size_t)settings->lora.host_memory_mb * MIB;
    }
    uint64_t total = uv_get_total_memory(), allowed = uv_get_constrained_memory();
    return (allowed > 0 ? MIN_OF(allowed, total) : total) / 4;
}

status adapter_reader_init(adapter_reader *out, const config *settings, const served_model *model,
                           const placement *ranks) {
    *out = (adapter_reader){
        settings,      model->folder, ranks->backend, placement_grid(ranks), .host_bytes = host_memory_limit(settings),
        .model = model};
    if (!settings->engine.has_adapters) {
        return STATUS_OK;
    }
    if (settings->lora.directory) {
        TRY(check_directory(settings->lora.directory));
    }
    budget_request request = {.settings = {.has_adapters = true,
                                           .max_adapter_rank = settings->engine.max_adapter_rank,
                                           .adapter_mb = settings->engine.adapter_mb}};
    shard part;
    budget plan;
    TRY(shard_make(&part, model->architecture, out->grid, 0));
    TRY(budget_make(&plan, model->architecture, &part, ranks->backend, &request, SIZE_MAX));
    out->pool_units = plan.limits.adapter_units;
    out->library = tokenizer_library_create(settings, model, out->host_bytes);
    return STATUS_OK;
}

void adapter_reader_free(adapter_reader *self) {
    tokenizer_library_close(self->library);
    self->library = NULL;
}

void adapter_content_free(adapter_content *self) {
    free(self->packed.bytes);
    free(self->binding);
    tokenizer_settings_release(self->beside.settings);
    self->binding = NULL;
    self->packed = (packed_adapter){0};
    self->beside = (found_settings){0};
}

static double units_in_mib(int32_t units) {
    return in_mib((size_t)units * ADAPTER_UNIT_BYTES);
}

static status measure(adapter_content *content, const adapter_reader *self) {
    TRY(layout_units(&content->units, self->model->architecture, self->grid, self->backend, content->packed.bytes,
                     content->packed.size));
    if (content->units > self->pool_units) {
        return status_fail(STATUS_LIMIT, "it takes %.1f MiB on a rank, but the pool has %.1f MiB (lora.memory_mb)",
                           units_in_mib(content->units), units_in_mib(self->pool_units));
    }
    return STATUS_OK;
}

static void identify(adapter_content *content) {
    uint8_t both[2][PACKED_HASH_BYTES];
    memcpy(both[0], content->packed.hash, PACKED_HASH_BYTES);
    memcpy(both[1], content->beside.hash, PACKED_HASH_BYTES);
    memcpy(content->identity, both[0], PACKED_HASH_BYTES);
    if (content->beside.has_files) {
        packed_hash(content->identity, both, sizeof both);
    }
}

static peft_request request_for(const adapter_reader *self, const char *path, const char *confined_to) {
    int32_t ranks = self->grid.tp_size * self->grid.stages;
    return (peft_request){
        .path = path,
        .confined_to = confined_to,
        .model = self->model->architecture,
        .base = self->model->checkpoint,
        .base_digest = self->model->digest,
        .base_name = self->hides_paths ? self->settings->model.public_name : self->settings->model.names.items[0],
        .base_folder = self->base_folder,
        .hides_paths = self->hides_paths,
        .max_rank = self->settings->engine.max_adapter_rank,
        .added_tokens = shard_added_tokens(self->model->architecture, self->grid),
        .rows_in_bf16 = backend_activation_type(self->backend) == DTYPE_BF16,
        /* Packed tensors are uncut, and up to twice as wide as those in the pool. */
        .max_bytes = MIN_OF((size_t)self->pool_units * ADAPTER_UNIT_BYTES * ranks * 2, PACKED_MAX_BYTES),
        .cancelled = self->cancelled,
    };
}

static base_binding *binding_of(const adapter_reader *self, const peft_request *request) {
    base_binding *out = mem_alloc(1, sizeof *out + strlen(request->path) + 1);
    *out = (base_binding){self->model->number, request->binding->hashes, request->confined_to != NULL};
    memcpy(out->folder, request->path, strlen(request->path) + 1);
    return out;
}

static status read_folder(adapter_content *out, const adapter_reader *self, const char *path, const char *confined_to,
                          peft_hashes *hashes) {
    companions files = {0};
    peft_binding binding;
    peft_request request = request_for(self, path, confined_to);
    request.stamp = &out->stamp;
    request.hashes = hashes;
    request.binding = &binding;
    request.companions = &files;
    status error = peft_read(&out->packed, &request);
    error = error ? error : pooling_check(&request, self->model);
    error = error ? error : measure(out, self);
    error = error ? error : tokenizer_library_find(&out->beside, self->library, &files, path, out->packed.vocab_size);
    companions_free(&files);
    if (error) {
        adapter_content_free(out);
        return error;
    }
    identify(out);
    out->binding = binding.is_bound ? binding_of(self, &request) : NULL;
    if (hashes) {
        memcpy(hashes->companions, out->beside.hash, sizeof hashes->companions);
    }
    return STATUS_OK;
}

status adapter_read_configured(adapter_content *out, const adapter_reader *self, const config_adapter *wanted,
                               const peft_stamp *known) {
    *out = (adapter_content){0};
    char *folder = NULL;
    status error =
        hub_resolve_adapter(&folder, wanted->path, (hub_watcher){served_model_watch_download, self->cancelled});
    if (!error) {
        out->stamp = peft_stamp_now(&(peft_request){.path = folder});
        error = known && peft_stamps_equal(known, &out->stamp) ? STATUS_OK : read_folder(out, self, folder, NULL, NULL);
        free(folder);
    }
    return status_context(error, "adapter \"%s\"", wanted->name);
}

status adapter_read_confined(adapter_content *out, const adapter_reader *self, const char *name, const char *path,
                             peft_hashes *hashes) {
    return status_context(read_folder(out, self, path, self->settings->lora.directory, hashes), "adapter \"%s\"", name);
}

status adapter_read_again(adapter_content *out, const adapter_reader *self, const char *name,
                          const base_binding *binding) {
    *out = (adapter_content){0};
    peft_hashes found;
    peft_request request =
        request_for(self, binding->folder, binding->is_confined ? self->settings->lora.directory : NULL);
    request.hashes = &found;
    status error = peft_read(&out->packed, &request);
    if (!error && memcmp(&found, &binding->hashes, sizeof found) != 0) {
        error = status_fail(STATUS_INVALID, "the files in %s are not those that were loaded", binding->folder);
    }
    error = error ? error : measure(out, self);
    if (error) {
        adapter_content_free(out);
    }
    return status_context(error, "adapter \"%s\"", name);
}

peft_stamp adapter_stamp_confined(const adapter_reader *self, const char *path) {
    return peft_stamp_now(
        &(peft_request){.path = path, .confined_to = self->settings->lora.directory, .base_folder = self->base_folder});
}

static bool is_beneath(const char *path, const char *folder) {
    size_t length = strcmp(folder, "/") == 0 ? 0 : strlen(folder);
    return strncmp(path, folder, length) == 0 && path[length] == '/';
}

/* Without links; NULL if it leads nowhere. */
static char *resolve(const adapter_reader *self, const char *path) {
    char *whole = *path == '/' ? str_copy(str_of(path)) : str_format("%s/%s", self->settings->lora.directory, path);
    char *real = realpath(whole, NULL);
    free(whole);
    return real;
}

adapter_place adapter_place_of(const adapter_reader *self, const char *path, const char *name) {
    char *inner = resolve(self, path), *outer = resolve(self, name);
    adapter_place place = ADAPTER_ELSEWHERE;
    if (inner && outer && strcmp(inner, outer) == 0) {
        place = ADAPTER_IS_FOLDER;
    } else if (inner && outer && is_beneath(inner, outer)) {
        place = ADAPTER_INSIDE_FOLDER;
    }
    free(outer);
    free(inner);
    return place;
}

/* This only chooses the answer. It is the read that keeps to the directory, whatever changes in between. */
bool adapter_is_in_directory(const adapter_reader *self, const char *name) {
    if (!*name || *name == '.' || strchr(name, '/')) {
        return false;
    }
    char *root = resolve(self, "."), *folder = resolve(self, name);
    char *file = root && folder && is_beneath(folder, root) ? str_format("%s/" PEFT_CONFIG_FILE, folder) : NULL;
    struct stat about;
    bool found = file && lstat(file, &about) == 0;
    free(file);
    free(folder);
    free(root);
    return found;
}
