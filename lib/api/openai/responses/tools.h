/* A request's `tools` and `tool_choice`. Chat templates know only a flat list of functions, so a custom tool becomes a
 * function with one string, and a tool in a namespace gets a longer name. A toolbox maps the model's calls back.
 * Internal to lib/api. A zeroed toolbox is empty; it belongs to its request, and borrows nothing. */
#pragma once

#include "lib/api/fields.h"
#include "lib/api/openai/responses/item.h"
#include "lib/base/map.h"

/* The one argument of the function that stands for a custom tool. */
#define CUSTOM_TOOL_ARGUMENT "input"

/* A tool as the client knows it. */
typedef struct {
    str name, space;
    bool is_custom;
} client_tool;

typedef struct {
    arena pool;
    VEC(const client_tool *) tools; /* in the order of the conversation's */
    map by_function;
} toolbox;

/* Reads `tools`, `tool_choice` and `parallel_tool_calls` into the fields' conversation. */
MUST_USE status toolbox_read(toolbox *self, api_fields *fields);
/* NULL if the model has made the name up. */
const client_tool *toolbox_find(const toolbox *self, str function);
/* Whether a grammar holds every call that the reply may make, and the client takes its arguments as they are. */
bool toolbox_calls_are_held(const toolbox *self, const conversation *talk);
size_t toolbox_bytes(const toolbox *self);
void toolbox_free(toolbox *self);

/* What the model calls the tool `name` of the namespace `space`, which may be empty. */
str function_name(arena *pool, str space, str name);
/* The input of a custom tool, from the whole arguments that the model wrote for its function. */
str custom_tool_input(arena *pool, str arguments);
