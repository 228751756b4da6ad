/* The text of adapters.json, which docs/state.md specifies. Every later release must read what any earlier one wrote,
 * so a change of meaning needs a new version. Pure: any thread may call these. */
#pragma once

#include "daemon/front/access/keys.h"
#include "lib/lora/peft.h"

#define STATE_FILE_NAME "adapters.json"

/* The last order for one name. The texts are borrowed. */
typedef struct {
    const char *name;
    const char *path;      /* as the client sent it; NULL for an unload, which has no hashes either */
    const char *overrides; /* the path in the [adapter.NAME] that the order has overridden, or NULL */
    key_digest key;        /* of the sender; zeros without one */
    int64_t time;          /* Unix time */
    peft_hashes hashes;
} state_record;

typedef VEC(state_record) state_records;

/* False for one from a release that ignored the files beside an adapter. */
bool state_record_covers_companions(const state_record *record);

/* Appends a record to the `lines` of state_file_write. */
void state_file_add_line(strbuf *lines, const state_record *record);
void state_file_write(strbuf *out, str lines);

/* STATUS_UNSUPPORTED means a later version, and any other error damage. The texts live in `pool`. The caller frees
 * `out`, also after an error. */
MUST_USE status state_file_parse(state_records *out, arena *pool, str text);
