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

status weight_files_choose(const char **chosen, const file_names *present) {
    *chosen = file_names_have(present, WEIGHTS_FILE) ? WEIGHTS_FILE : WEIGHTS_INDEX_FILE;
    if (file_names_have(present, *chosen)) {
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

static bool is_plain_name(str name) {
    if (name.len == 0 || name.len > NAME_MAX || name.ptr[0] == '.') {
        return false;
    }
    for (size_t i = 0; i < name.len; i++) {
        if ((unsigned char)name.ptr[i] < ' ' || name.ptr[i] == '/') {
            return false;
        }
    }
    return true;
}

/* The first plain name with that ending, and how many there are. */
static const char *find_ending(size_t *count, const file_names *present, const char *suffix) {
    const char *first = NULL;
    *count = 0;
    VEC_EACH (name, present) {
        if (is_plain_name(str_of(*name)) && str_ends_with(str_of(*name), str_of(suffix)) && (*count)++ == 0) {
            first = *name;
        }
    }
    return first;
}

/* The authors of EAGLE-3 and of Medusa publish pickles, which can run code as they are read. Their classes are not in
 * transformers, so the remedy is another than for a model. */
status weight_files_choose_for_drafter(const char **name, const file_names *present) {
    static const char *const pickles[] = {"pytorch_model.bin", ".pt", ".pth"};
    size_t count, pickle_count;
    *name = find_ending(&count, present, ".safetensors");
    for (size_t i = 0; i < COUNT_OF(pickles) && count == 0; i++) {
        const char *pickle = find_ending(&pickle_count, present, pickles[i]);
        if (pickle) {
            return status_fail(STATUS_UNSUPPORTED,
                               "%s is a PyTorch pickle, and only safetensors is read. Put it in a folder with "
                               "config.json, and there run: python -c \"import sys, torch, safetensors.torch as s; "
                               "s.save_file(torch.load(sys.argv[1], 'cpu', weights_only=True), '" WEIGHTS_FILE
                               "')\" %s",
                               pickle, pickle);
        }
    }
    return count == 1 && !file_names_have(present, WEIGHTS_INDEX_FILE) ? STATUS_OK : weight_files_choose(name, present);
}

static status collect_shards(file_names *out, map *seen, const json *weight_map) {
    if (!json_is(weight_map, JSON_OBJECT) || weight_map->count == 0) {
        return status_fail(STATUS_INVALID, "weight_map is missing or empty");
    }
    JSON_EACH (shard, weight_map) {
        if (shard->type != JSON_STRING || !is_plain_name(shard->text)) {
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

static status find_files(file_names *out, arena *pool, const char *folder,
                         status (*choose)(const char **name, const file_names *present)) {
    file_names present = {0};
    const char *name = WEIGHTS_FILE;
    status error = list_folder(&present, pool, folder);
    error = error ? error : status_context(choose(&name, &present), "%s", folder);
    VEC_FREE(&present);
    if (error || strcmp(name, WEIGHTS_INDEX_FILE) == 0) {
        return error ? error : weight_files_of_index(out, pool, folder);
    }
    VEC_PUSH(out, name);
    return STATUS_OK;
}

status weight_files_of_folder(file_names *out, arena *pool, const char *folder) {
    return find_files(out, pool, folder, weight_files_choose);
}

status weight_files_of_drafter(file_names *out, arena *pool, const char *folder) {
    return find_files(out, pool, folder, weight_files_choose_for_drafter);
}
