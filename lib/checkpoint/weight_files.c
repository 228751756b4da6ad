#include "lib/checkpoint/weight_files.h"

#include <dirent.h>
#include <limits.h>
#include <string.h>

#include "lib/base/json_fields.h"
#include "lib/base/map.h"

/* Each shard stays open. The largest published models have about 200. */
enum { MAX_SHARDS = 900 };

#define PICKLE_COMPLAINT                                                                                               \
    "is a PyTorch pickle, which is not supported; save the model as safetensors, with transformers' save_pretrained"

/* What a model without usable weights has instead, by the end of a file's name. The first row that matches speaks. */
static const struct {
    const char *suffix, *complaint;
} other_formats[] = {
    {"adapter_config.json", "belongs to an adapter, not to a whole model; name its base model"},
    {".gguf", "is a GGUF file, which is not supported; use the model's safetensors release"},
    {".safetensors", "is neither " WEIGHTS_FILE " nor listed by a " WEIGHTS_INDEX_FILE},
    {"pytorch_model.bin", PICKLE_COMPLAINT},
    {"pytorch_model.bin.index.json", "lists .bin files, and each " PICKLE_COMPLAINT},
    {".pth", PICKLE_COMPLAINT},
    {".pt", PICKLE_COMPLAINT},
    {".bin", PICKLE_COMPLAINT},
    {"snapshots", "belongs to the Hugging Face cache; name the hub id, or a folder inside snapshots"},
};

bool file_names_have(const file_names *names, const char *name) {
    VEC_EACH (entry, names) {
        if (strcmp(*entry, name) == 0) {
            return true;
        }
    }
    return false;
}

status weight_files_choose(bool *indexed, const file_names *present) {
    *indexed = !file_names_have(present, WEIGHTS_FILE);
    if (!*indexed || file_names_have(present, WEIGHTS_INDEX_FILE)) {
        return STATUS_OK;
    }
    for (size_t i = 0; i < COUNT_OF(other_formats); i++) {
        VEC_EACH (name, present) {
            if (str_ends_with(str_of(*name), str_of(other_formats[i].suffix))) {
                return status_fail(STATUS_UNSUPPORTED, "%s %s", *name, other_formats[i].complaint);
            }
        }
    }
    return status_fail(STATUS_INVALID, "there are no weights: neither " WEIGHTS_FILE " nor " WEIGHTS_INDEX_FILE);
}

static bool is_plain_name(const json *name) {
    if (name->type != JSON_STRING || name->text.len == 0 || name->text.len > NAME_MAX || name->text.ptr[0] == '.') {
        return false;
    }
    for (size_t i = 0; i < name->text.len; i++) {
        if ((unsigned char)name->text.ptr[i] < ' ' || name->text.ptr[i] == '/') {
            return false;
        }
    }
    return true;
}

static status collect_shards(file_names *out, map *seen, const json *weight_map) {
    if (!json_is(weight_map, JSON_OBJECT) || weight_map->count == 0) {
        return status_fail(STATUS_INVALID, "weight_map is missing or empty");
    }
    JSON_EACH (shard, weight_map) {
        if (!is_plain_name(shard)) {
            return field_refuse(STATUS_INVALID, "a shard's name", shard,
                                "must be a plain file name in the same folder");
        }
        if (!map_get(seen, shard->text)) {
            map_put(seen, shard->text, out);
            VEC_PUSH(out, shard->text.ptr);
        }
        if (out->count > MAX_SHARDS) {
            return status_fail(STATUS_LIMIT, "there are more than %d shards", MAX_SHARDS);
        }
    }
    return STATUS_OK;
}

status weight_files_of_index(file_names *out, arena *pool, const char *folder) {
    const char *path = arena_format(pool, "%s/" WEIGHTS_INDEX_FILE, folder);
    const json *index = NULL;
    TRY(json_parse_file(&index, pool, path));
    map seen = {0};
    status error = collect_shards(out, &seen, json_get(index, "weight_map"));
    map_free(&seen);
    return status_context(error, "%s", path);
}

static status list_folder(file_names *out, arena *pool, const char *folder) {
    DIR *directory = opendir(folder);
    if (!directory) {
        return status_errno("cannot open the model's folder %s", folder);
    }
    for (const struct dirent *entry = readdir(directory); entry; entry = readdir(directory)) {
        VEC_PUSH(out, arena_format(pool, "%s", entry->d_name));
    }
    closedir(directory);
    return STATUS_OK;
}

status weight_files_of_folder(file_names *out, arena *pool, const char *folder) {
    file_names present = {0};
    bool indexed = false;
    status error = list_folder(&present, pool, folder);
    if (!error) {
        error = status_context(weight_files_choose(&indexed, &present), "%s", folder);
    }
    VEC_FREE(&present);
    if (error || indexed) {
        return error ? error : weight_files_of_index(out, pool, folder);
    }
    VEC_PUSH(out, WEIGHTS_FILE);
    return STATUS_OK;
}
