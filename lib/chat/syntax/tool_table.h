/* What a reply's parser knows of the request's tools: their names, their parameters, and the types that each schema
 * allows. It keeps no pointer into the schemas. Its maker owns it, and any thread may read it. A zeroed one is empty.
 */
#pragma once

#include "lib/base/map.h"
#include "lib/chat/conversation.h"

/* A set of json_types. A number with no fraction counts as JSON_INTEGER. */
typedef unsigned type_set;
#define TYPE_BIT(type) (1U << (type))
enum { ANY_TYPE = (1 << (JSON_OBJECT + 1)) - 1 };

/* The set of just this value's type. */
type_set type_set_of(const json *value);

typedef struct {
    map entries; /* a tool's name, or that and a byte that UTF-8 lacks and a parameter's, to its types */
    size_t bytes;
} tool_table;

/* Its time is linear in the size of the schema. */
void tool_table_add(tool_table *self, const chat_tool *tool);
bool tool_table_has(const tool_table *self, str tool);
bool tool_table_declares(const tool_table *self, str tool, str key);
/* ANY_TYPE where the schema does not say. */
type_set tool_table_types(const tool_table *self, str tool, str key);
void tool_table_free(tool_table *self);
