/* What all nodes of a world must have in common, as lines of "name=value": the release, the world's shape, the
 * engine settings, and the checkpoint's fingerprint. A node sends its text when it joins, and node 0 turns it away
 * if a line differs. The weights are compared later, once they are hashed. Any thread may call these. */
#pragma once

#include "daemon/cluster/placement.h"
#include "daemon/cluster/served_model.h"

/* `model` is NULL for a world that opens none. The caller frees the text. */
char *shared_config_describe(const config *settings, const placement *ranks, const served_model *model);
/* The lines of such a text that new weights cannot change. */
str shared_config_without_model(str described);
/* Fails with the first thing in which `theirs` differs. */
MUST_USE status shared_config_compare(str theirs, str ours);
