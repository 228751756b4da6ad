#include "daemon/cluster/update_folder.h"

#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/checkpoint/sentence_model.h"
#include "lib/checkpoint/weight_files.h"
#include "lib/lora/companions.h"

enum { QUOTED_BYTES = 400 };

/* What follows `root` in `path`, without the slash, or NULL if the path is elsewhere. Neither has links. */
static const char *within(const char *root, const char *path) {
    size_t length = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (strncmp(path, root, length) != 0 || (path[length] && path[length] != '/')) {
        return NULL;
    }
    return path + length + (path[length] == '/');
}

static status leads_outside(const char *name) {
    return status_fail(STATUS_INVALID,
                       "%s leads outside model.update_directory, the only place that may be read. Put a copy of the "
                       "file in place of the link",
                       name);
}

/* A file that is missing is left to whoever needs it, and a link that leads nowhere counts as leading outside. Opening
 * a named pipe would block, and with it every later change. */
static status check_file(const update_folder *self, const char *name) {
    char *path = str_format("%s/%s", self->path, name), *real = realpath(path, NULL);
    struct stat about;
    status error = STATUS_OK;
    if (real ? !within(self->root, real) : lstat(path, &about) == 0) {
        error = leads_outside(name);
    } else if (real && stat(real, &about) == 0 && !S_ISREG(about.st_mode)) {
        error = status_fail(STATUS_INVALID, "%s is not a regular file", name);
    }
    free(real);
    free(path);
    return error;
}

static status check_small_files(const update_folder *self) {
    TRY(check_file(self, "config.json"));
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        TRY(check_file(self, companion_name(file)));
    }
    for (int32_t i = 0; i < SENTENCE_MODEL_FILES; i++) {
        TRY(check_file(self, sentence_model_file_at(i)));
    }
    for (int32_t i = 0; scheme_file_at(i); i++) {
        TRY(check_file(self, scheme_file_at(i)));
    }
    return check_file(self, WEIGHTS_INDEX_FILE);
}

static status check_weight_files(const update_folder *self) {
    arena pool = {0};
    file_names names = {0};
    status error = weight_files_of_folder(&names, &pool, self->path);
    for (size_t i = 0; i < names.count && !error; i++) {
        error = check_file(self, names.items[i]);
    }
    VEC_FREE(&names);
    arena_free(&pool);
    return error;
}

status update_folder_find(update_folder *out, const char *directory, const char *asked) {
    *out = (update_folder){.root = realpath(directory, NULL)};
    if (!out->root) {
        return status_errno("model.update_directory is %s", directory);
    }
    char *whole = *asked == '/' ? str_copy(str_of(asked)) : str_format("%s/%s", out->root, asked);
    out->path = realpath(whole, NULL);
    free(whole);
    const char *name = out->path ? within(out->root, out->path) : NULL;
    struct stat about;
    if (!name || stat(out->path, &about) != 0 || !S_ISDIR(about.st_mode)) {
        return status_fail(STATUS_NOT_FOUND,
                           "%.*s is not a folder within model.update_directory (%s), the only place that may be read",
                           STR_ARG(str_excerpt(str_of(asked), QUOTED_BYTES)), directory);
    }
    out->name = *name ? name : ".";
    TRY(check_small_files(out));
    return check_weight_files(out);
}

status update_folder_confirm(const update_folder *self, const served_model *opened) {
    size_t count;
    const safetensors *const *files = checkpoint_files(opened->checkpoint, &count);
    for (size_t i = 0; i < checkpoint_model_file_count(opened->checkpoint); i++) {
        char *link = str_format("/proc/self/fd/%d", files[i]->descriptor), target[PATH_MAX] = "";
        bool is_inside = readlink(link, target, sizeof target - 1) > 0 && within(self->root, target);
        free(link);
        if (!is_inside) {
            return leads_outside(files[i]->path);
        }
    }
    return STATUS_OK;
}
