/* What all nodes of a world must have in common, as lines of "name=value": the release, the world's shape, the settings
 * that the ranks work by, and the checkpoint's fingerprint. The weights are compared later, once they are hashed. Any
 * thread may call these. */
#pragma once

#include "daemon/cluster/placement.h"
#include "daemon/cluster/served_model.h"

/* `model` is NULL for a world that opens none. The caller frees the text. */
char *shared_config_describe(const config *settings, const placement *ranks, const served_model *model);
/* Fails with the first thing in which `theirs` differs. */
MUST_USE status shared_config_compare(str theirs, str ours);
