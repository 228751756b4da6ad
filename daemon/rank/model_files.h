/* How a model gets from a node's main process to its ranks: as inherited descriptors, and never by a path. So ranks go
 * on with the files that the daemon started with, even after the folder was deleted or replaced. The configuration and
 * the vocabulary travel as the parent parsed them, in sealed files. The weights are too large to copy, so
 * daemon/cluster/weight_check.h watches that nobody has written to them.
 *
 * The parent owns a model_files, which does not change once it is open. Any thread may call these. */
#pragma once

#include "lib/checkpoint/checkpoint.h"
#include "lib/text/grammar/lexicon.h"

/* For child_spawn_with_files. A zeroed one has none. */
typedef VEC(int) model_files;

/* In the parent. The weights' descriptors stay those of `source`. The caller closes `out`, also after an error. */
MUST_USE status model_files_open(model_files *out, const checkpoint *source, const tokenizer *vocabulary);
void model_files_close(model_files *self);

/* In a rank, once: the checkpoint takes over the weights' descriptors. */
MUST_USE status model_files_take_checkpoint(checkpoint **out);
/* In a rank, at any time. `vocab_size` may exceed the model's. `changes` are a generation's. */
MUST_USE status model_files_read_lexicon(lexicon *out, int32_t vocab_size, str changes);
