/* Keeps the API's updates within model.update_directory. A link may lead anywhere inside it, and nowhere else. Any
 * thread may call these; they block. */
#pragma once

#include "daemon/cluster/served_model.h"

/* Its owner frees `root` and `path`, also after an error. */
typedef struct {
    char *root, *path; /* the directory and the folder, both absolute and without links */
    const char *name;  /* the folder within the directory, which is how other nodes find it */
} update_folder;

/* `asked` is absolute, or starts in `directory`. Fails unless it, and each file that a model is opened from, is within
 * the directory. The error does not tell whether something outside exists. */
MUST_USE status update_folder_find(update_folder *out, const char *directory, const char *asked);
/* A link may have been replaced since then, so this asks the kernel where the files are that the ranks will get. */
MUST_USE status update_folder_confirm(const update_folder *self, const served_model *opened);
