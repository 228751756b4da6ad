/* Answers what a name means, and carries out the API's orders to change that. first_use.c does the one and orders.c the
 * other, and rebase.c carries adapters over to new weights of the base. Files are touched only on threads of their own,
 * a few at a time and for all keys in turn, so a slow disk holds up neither the loop nor the threads that tokenize.
 * Only the loop's thread may touch a loader. */
#pragma once

#include "daemon/front/access/caller.h"
#include "daemon/front/adapters/configured.h"
#include "daemon/front/key_queue.h"
#include "daemon/front/weights/deployment.h"
#include "lib/api/admin/adapters.h"

typedef struct loader loader;

/* The caller owns it, sets the first three fields and zeroes the rest. It must not move until it is done or cancelled.
 */
typedef struct adapter_wait {
    void *context;
    /* Called once, maybe from within the call that begins the wait. The callee owns a hold on `found`, or `error`. An
     * order finds nothing. */
    void (*done)(void *context, adapter *found, api_fault fault, status error);
    caller caller; /* whose share of the loader it takes, and whether an error may show the server's paths */
    void *job;     /* NULL unless it waits */
    void (*leave)(struct adapter_wait *self);
    TAILQ_ENTRY(adapter_wait) link;
    key_ticket ticket;
} adapter_wait;

typedef struct {
    size_t pending; /* waiting for a thread, or on one */
    uint64_t reads; /* begun since the start */
    size_t lost;    /* names whose files could not be served again after the restart */
} loader_counts;

/* All of them outlive the loader. The second model is the one for callers who may see no paths. */
__attribute__((returns_nonnull)) loader *loader_create(registry *adapters, configured_adapters *configured,
                                                       const deployments *weights, const api_model *model,
                                                       const api_model *public_model);
/* Ends every wait with this error, and takes no more. The loop runs until the reads under way have given up, and then
 * frees the loader. NULL is ignored. */
void loader_close(loader *self, api_fault fault, const char *message);

/* The adapter that a request names: one from the config or the API, or else what the folder of that name holds now. */
void loader_find(loader *self, const char *name, adapter_wait *wait);
/* A load, or without a path an unload. One key's loads of one name take effect in turn. An order that has been accepted
 * is carried out even if its wait is cancelled. With `has_other_keys` the caller must leave room for other keys. */
void loader_order(loader *self, const api_adapter_order *order, bool has_other_keys, adapter_wait *wait);
/* Gives a reload that configured_read has prepared its turn among the orders. The orders that it overrules leave the
 * state file first, or a restart could bring them back. `ready` is called once, never from within this call, and owns
 * the error. Without one it may call configured_apply. One reload at a time. */
typedef struct {
    const config *next;
    void (*ready)(void *context, status error);
    void *context;
} loader_reload;
void loader_admit_reload(loader *self, loader_reload request);
/* `done` is not called afterwards. A wait that is over, or has not begun, is ignored. */
void loader_cancel(adapter_wait *wait);

/* An update has an incoming deployment. `prepared` is called once, unless the loader closes first, and never from
 * within this call. Without an error, which it owns, every adapter that is loaded or held suits the new weights. */
void loader_prepare_update(loader *self, void (*prepared)(void *context, status error), void *context);
/* There is no incoming deployment any more. Frees the adapters' bytes for all but the serving one. */
void loader_end_update(loader *self);

loader_counts loader_count(const loader *self);
