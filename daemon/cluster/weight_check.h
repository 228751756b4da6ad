/* Proves, on each node, that its ranks have loaded the bytes that a version of the weights had when it was opened.
 *
 * Ranks copy the weights into their own memory and map no file, so a file matters only while they start. During each
 * start the files are hashed beside the ranks, and compared with the first reading. File times cannot replace that,
 * since a write through a mapping may leave them alone. They only show whether the files stood still meanwhile, so that
 * the hash and the ranks have read the same.
 *
 * Only the loop's thread may touch a check. No callback runs from within a call to it, and each may close it. */
#pragma once

#include <uv.h>

#include "daemon/cluster/served_model.h"

typedef struct weight_check weight_check;

typedef struct {
    void *context;
    /* Once, before any `passed`: the model's digest is over, and its hashes may be read. It may be NULL. */
    void (*hashed)(void *context);
    /* After weight_check_confirm: the ranks may serve. */
    void (*passed)(void *context);
    /* These ranks must not serve, but the next may. The callee owns `cause`, here and below. */
    void (*doubted)(void *context, status cause);
    /* The first weights are gone, so no restart can help. */
    void (*refused)(void *context, status cause);
} weight_check_callbacks;

/* `model` comes from served_model_open, and outlives the check. It may have several, at once or in turn. */
weight_check *weight_check_create(uv_loop_t *loop, const config *settings, const served_model *model,
                                  const weight_check_callbacks *callbacks);
/* No callback follows, and the loop frees it. NULL is ignored. */
void weight_check_close(weight_check *self);

/* Before the node's ranks are started, each time. It withdraws an earlier weight_check_confirm. NULL is ignored. */
MUST_USE status weight_check_begin(weight_check *self);
/* Once they have all loaded. */
void weight_check_confirm(weight_check *self);
