/* The items of which a response's input and output consist, and the ids that name them. An item borrows its strings,
 * which are valid UTF-8. Internal to lib/api; any thread may call these. */
#pragma once

#include "lib/chat/conversation.h"

typedef enum {
    ITEM_MESSAGE,
    ITEM_REASONING,
    ITEM_CALL,
    ITEM_CUSTOM_CALL, /* of a tool that takes free text, and no JSON */
    ITEM_RESULT,
} item_kind;

typedef struct {
    item_kind kind;
    chat_role role;
    bool incomplete;                 /* the reply ended before it did */
    uint32_t first_token, end_token; /* of a generated message, in its choice */
    str text;                        /* a call's is its arguments as JSON, or a custom call's input */
    str call_id;                     /* of a call or its result; its ptr is NULL if the client gave none */
    str name, space;                 /* of a call's tool, and of that tool's namespace if it has one */
} response_item;

typedef struct {
    response_item *items;
    size_t count;
} item_list;

/* What a copy of the item takes, with its strings. */
size_t response_item_bytes(const response_item *item);
/* One block that also holds the strings, so that freeing its `items` frees all. Adds its size to `bytes`. */
item_list item_list_copy(item_list from, size_t *bytes);

typedef struct {
    uint64_t words[2];
} response_id;

typedef struct {
    char text[56];
} id_text;

id_text response_id_text(response_id id);
/* An output item's id holds that of its response and its place there, so the store needs no index of items. */
id_text item_id_text(response_id id, item_kind kind, size_t index);
/* False unless `text` is what response_id_text gives for some id. */
bool response_id_parse(response_id *out, str text);
/* False unless `text` has the form of an item's id. Whether its prefix fits the item is for the caller to find out. */
bool item_id_parse(response_id *out, size_t *index, str text);

/* A reasoning item's `encrypted_content` is this, and then its text in unpadded base64url. The same item shows the text
 * openly, so there is nothing to hide, and without a key it outlives a restart and suits every replica. */
#define ENCODED_REASONING_PREFIX "lockstep1."
