/* From a Hugging Face model folder to an architecture and a checkpoint: the family reads config.json, the blocks
 * declare their tensors, and the checkpoint finds them. The caller owns each result. Any thread may call these.
 *
 * `rope_scaling` is a JSON object that replaces the file's, or NULL. */
#pragma once

#include "lib/checkpoint/checkpoint.h"

/* The tensors of a spec, whose model_type names a family. Its matrices count as f32. */
architecture *model_declare(const model_spec *spec);

/* Reads only config.json, and a quantization scheme's own settings, so it works before any weights are downloaded. */
MUST_USE status model_folder_describe(architecture **out, const char *folder, const char *rope_scaling);
MUST_USE status model_folder_open(checkpoint **out, const char *folder, const char *rope_scaling);

/* As those two, for a drafter of `target`. With a NULL `folder` it is the MTP layer in the target's own files, which
 * are in `target_folder`; STATUS_NOT_FOUND then says that there is none. An error names what does not fit the target,
 * and leaves that as it was. `is_optional` is drafter_spec's. */
MUST_USE status model_folder_describe_drafter(architecture **out, const architecture *target, const char *target_folder,
                                              const char *folder);
MUST_USE status model_folder_add_drafter(checkpoint *target, const char *folder, bool is_optional);

/* For a child process of this executable, which inherits the descriptors of checkpoint_files as consecutive numbers.
 * Its checkpoint takes them over, and opens no path. */
void model_folder_export(const checkpoint *source, strbuf *out);
MUST_USE status model_folder_import(checkpoint **out, str exported, int first_descriptor);
