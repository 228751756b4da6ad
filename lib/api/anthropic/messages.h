/* The `system` and `messages` of a request in Anthropic's form, read into the fields' conversation. Internal to
 * lib/api; any thread may call it. */
#pragma once

#include "lib/api/fields.h"
#include "lib/base/map.h"

/* Agents change their tools in the messages, and leave `tools` as it was. This is their last word on one. */
typedef struct {
    bool removed;
    const json *definition; /* like an element of `tools`, which it replaces; or NULL */
} tool_change;

/* What the messages say about the rest of the request. It starts zeroed, and borrows from the fields. */
typedef struct {
    map by_name;                     /* of each tool_change */
    VEC(tool_change *) tool_changes; /* the same, in the order of their first mention */
    const json *output_config;       /* of the last system message that sets an effort, or NULL */
} message_effects;

/* `effects` must be freed whatever the result. */
MUST_USE status anthropic_read_messages(message_effects *effects, api_fields *fields, const json *body);
void message_effects_free(message_effects *effects);
