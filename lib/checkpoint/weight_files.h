/* Which of a model's files hold its weights, for folders and for the hub alike. Names live in the caller's arena, and
 * the caller frees each list, also after an error. Any thread may call these. */
#pragma once

#include <stdbool.h>

#include "lib/base/mem.h"
#include "lib/base/status.h"
#include "lib/base/vec.h"

#define WEIGHTS_FILE "model.safetensors"
#define WEIGHTS_INDEX_FILE "model.safetensors.index.json"

typedef VEC(const char *) file_names;

bool file_names_have(const file_names *names, const char *name);

/* Given all of a model's files: WEIGHTS_FILE, which wins as in transformers, or WEIGHTS_INDEX_FILE. With neither, the
 * error names the format that is there instead. */
MUST_USE status weight_files_choose(const char **chosen, const file_names *present);
/* The same for a drafter, whose only safetensors file may have any plain name. */
MUST_USE status weight_files_choose_for_drafter(const char **name, const file_names *present);
/* The distinct shards that `folder`'s index names. None leads out of the folder. */
MUST_USE status weight_files_of_index(file_names *out, arena *pool, const char *folder);
/* The weight files that `folder` should have. */
MUST_USE status weight_files_of_folder(file_names *out, arena *pool, const char *folder);
MUST_USE status weight_files_of_drafter(file_names *out, arena *pool, const char *folder);
