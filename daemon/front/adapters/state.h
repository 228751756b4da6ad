/* What the API's orders have made of each name, in memory and in the state folder. An order is written to the file
 * before it takes effect here, so a client that has been answered can rely on it after any crash.
 *
 * configured_adapters owns it. The thread that opens it has it until the start is over, and the loop's from then on. */
#pragma once

#include "daemon/front/adapters/state_file.h"
#include "daemon/front/state_folder.h"

typedef struct {
    state_record record; /* owns its texts */
    bool is_from_last_run;
    status loss; /* why its files could not be served again after the restart. The name is then an error */
    strbuf line; /* in the file, so that an order need not format all the others again */
} saved_order;

/* A zeroed state has no orders and no folder. Others may read it. */
typedef struct {
    state_folder folder;
    VEC(saved_order *) orders; /* oldest first */
    map by_name;
    size_t lost;
    bool is_dirty; /* the file may say something else. Whoever writes it clears this */
} adapter_state;

/* Blocks. Fails if the file cannot be trusted, or another daemon has the folder. The caller closes it in any case. */
MUST_USE status adapter_state_open(adapter_state *out, const config *settings, int port);
void adapter_state_close(adapter_state *self);

/* NULL if there is none. */
saved_order *adapter_state_find(const adapter_state *self, const char *name);
/* Copies the record in place of any other for its name. An unload that overrides nothing leaves no trace. */
void adapter_state_put(adapter_state *self, const state_record *record);
void adapter_state_forget(adapter_state *self, const char *name);
/* The section that the order overrode is gone. This frees an unload. */
void adapter_state_drop_override(adapter_state *self, saved_order *order);
/* Gives a record from an earlier release the hash that it lacks. Any other stays as it is. */
void adapter_state_complete_hashes(adapter_state *self, saved_order *order, const peft_hashes *hashes);
/* Takes over `cause`. */
void adapter_state_mark_lost(adapter_state *self, saved_order *order, status cause);

/* Writing takes two steps, so that the second can be on another thread. The first gives the records as they would be
 * after adapter_state_put with `change`, which may be NULL. The second blocks, touches only the folder, and logs
 * a failure. */
void adapter_state_draft(const adapter_state *self, strbuf *lines, const state_record *change);
MUST_USE status adapter_state_write(const adapter_state *self, str lines);
/* Both at once, if it is dirty. */
void adapter_state_flush(adapter_state *self);
