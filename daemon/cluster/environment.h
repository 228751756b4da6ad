/* What ranks need from the machine and from their environment variables, which libraries read before a rank's own code
 * runs. A variable that the operator has set stays as it is. Any thread may call these while none changes the
 * environment. */
#pragma once

#include "daemon/cluster/placement.h"
#include "lib/base/vec.h"

/* "NAME=value" texts, then NULL. */
typedef VEC(char *) environment;

/* This process's variables and the rank's. `interface` is that of the rendezvous. */
environment environment_for_rank(const placement *ranks, int32_t rank, const char *interface);
void environment_free(environment *self);

/* Fails, with the size needed, if a node's ranks would overflow `folder`, which is normally /dev/shm. They use it when
 * they share a GPU or talk to other nodes. */
MUST_USE status environment_check_shared_memory(const placement *ranks, const char *folder);
/* Whether the ranks would be clients of NVIDIA's Multi-Process Service, and so must never be killed. */
bool environment_under_mps(const placement *ranks);
