/* The adapters that the daemon has from its start and from each reload: the config's [adapter.NAME] sections, and what
 * the API had loaded before a restart. Where a section and an order have the same name, the later of the two holds.
 *
 * A worker thread reads the adapters, and the loop's thread then puts them into the registry. The two take turns, and
 * during a reload the worker only reads `sections`, so nothing here is locked. */
#pragma once

#include "daemon/cluster/adapters/registry.h"
#include "daemon/front/adapters/state.h"
#include "daemon/net/address.h"

/* What the config last said of a name. Orders may have changed the name since. */
typedef struct {
    char *path; /* a hub id, or absolute, so that it is the same however the daemon was started */
    uint8_t identity[PACKED_HASH_BYTES];
    peft_stamp stamp;
    char name[];
} applied_section;

typedef struct {
    char *path;              /* as in applied_section */
    adapter_content content; /* without bytes if it is what was last applied */
} read_section;

/* The owner zeroes it. Others may use the first four fields. */
typedef struct {
    adapter_reader reader;
    adapter_state state; /* empty without lora.directory, which turns the API off */
    /* Called when a reload has made the state dirty. */
    void (*state_changed)(void *context);
    void *context;

    registry *adapters;
    map sections; /* of applied_section */
    /* Read, and not yet applied: one for each of the config's sections, and at the start for each of the orders. */
    VEC(read_section) fresh;
    VEC(adapter_content) restored;
} configured_adapters;

/* The start: first on a worker thread, and then, if that succeeded, on the loop's. `bound` is where the server listens.
 * The arguments outlive `self`. */
MUST_USE status configured_open(configured_adapters *self, const config *settings, const served_model *model,
                                const placement *ranks, const net_address *bound);
void configured_start(configured_adapters *self, uv_loop_t *loop, registry *adapters);

/* A reload: this on a worker thread, and then one of the next two on the loop's. */
MUST_USE status configured_read(configured_adapters *self, const config *next, const served_model *base,
                                const atomic_bool *cancelled);
void configured_apply(configured_adapters *self, const config *next);
void configured_discard(configured_adapters *self);

/* In between: the records as they would be without the orders that applying `next` overrules. False, and no lines, if
 * there are no such orders. */
bool configured_draft(const configured_adapters *self, const config *next, strbuf *lines);

/* NULL if the config in force has no such section. */
const applied_section *configured_find(const configured_adapters *self, const char *name);

/* Once the loop has run out. */
void configured_free(configured_adapters *self);
