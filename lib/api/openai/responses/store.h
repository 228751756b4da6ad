/* The responses that `previous_response_id` and `item_reference` can name. They are kept in memory, up to a limit, and
 * each key sees only its own. When the store is full, the key that holds the most loses the response that it used
 * longest ago.
 *
 * A response holds its own input and output, and a reference to the one before it, so the turns of a conversation are
 * each held once. A response that a stored one continues cannot be freed, and so is never the one to go.
 *
 * The front owns the store, and any thread may use it. A response is its maker's to fill until it is kept; from then on
 * its public fields never change, and whoever holds a reference may read them and those of its predecessors. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "lib/api/model.h"
#include "lib/api/openai/responses/item.h"

enum {
    RESPONSE_STORE_MIB = 256,
    RESPONSE_CHAIN_SHARE = 4, /* one conversation may take this fraction of the store */
};

typedef enum {
    RESPONSE_IN_PROGRESS,
    RESPONSE_COMPLETED,
    RESPONSE_OUT_OF_TOKENS,
    RESPONSE_INCOMPLETE, /* for any other cause */
    RESPONSE_FAILED,
} response_status;

typedef struct response_record {
    response_id id;
    content_hash sender;
    int64_t created;
    struct response_record *previous; /* or NULL */
    str settings;                     /* the members of its JSON that repeat the request, without braces */
    bool as_summary;                  /* its reasoning is shown as a summary */
    item_list input, output;          /* from item_list_copy */
    size_t bytes;                     /* that it holds itself */
    size_t earlier_bytes;             /* that its predecessors hold */
    response_status status;
    size_t input_tokens, cached_tokens, output_tokens, reasoning_tokens;

    /* The rest is private, and from `account` on it is under the store's lock. */
    char *own_settings;
    atomic_size_t references;
    struct store_account *account; /* NULL unless it is counted in the store */
    bool is_listed;                /* its id finds it */
    size_t successors;             /* that are counted in the store */
    uint64_t last_used;
    TAILQ_ENTRY(response_record) link;
} response_record;

/* Takes over the reference to `previous`, which is the same sender's or NULL. The caller has the one reference. */
response_record *response_record_new(response_id id, content_hash sender, response_record *previous);
/* Copies them, unless its predecessor has the same: an agent repeats its tools and instructions in every turn. */
void response_record_set_settings(response_record *self, str settings);
/* Accepts NULL. */
void response_record_release(response_record *self);

/* Of RESPONSE_STORE_MIB. */
response_store *response_store_new(void);
response_store *response_store_with_limit(size_t bytes);
/* Accepts NULL. References that others hold stay valid. */
void response_store_free(response_store *self);

/* The most that a response may hold together with its predecessors, before it has any output. */
size_t response_store_chain_limit(const response_store *self);
/* What its responses hold, which never exceeds its limit. */
size_t response_store_bytes(response_store *self);

/* At most once for a response. The caller still has its reference. */
void response_store_keep(response_store *self, response_record *response);
/* A new reference, or NULL if the sender has no such response. This counts as a use. */
response_record *response_store_find(response_store *self, const content_hash *sender, response_id id);
/* False if the sender has no such response. Its items stay in the history of the responses that continue it. */
bool response_store_delete(response_store *self, const content_hash *sender, response_id id);
