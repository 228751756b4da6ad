/* The `system` and `messages` of a request in Anthropic's form, read into the fields' conversation. Internal to
 * lib/api; any thread may call it. */
#pragma once

#include "lib/api/fields.h"
#include "lib/base/map.h"

/* What the messages say about the rest of the request. It starts zeroed, and the caller frees the map. */
typedef struct {
    map referenced_tools;      /* a set of the names that tool_reference blocks give */
    const json *output_config; /* of the last system message that sets an effort, or NULL */
} message_effects;

MUST_USE status anthropic_read_messages(message_effects *effects, api_fields *fields, const json *body);
