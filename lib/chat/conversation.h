/* A conversation as no protocol in particular spells it: each protocol reads its request into one, and rendering.h
 * makes the prompt of it. Its maker owns it, and one thread at a time may touch it. It borrows its strings and trees,
 * which are valid UTF-8 and may live in its `pool`. A zeroed one is empty, and asks for the assistant's next turn. */
#pragma once

#include "lib/base/json.h"
#include "lib/base/vec.h"

typedef enum { ROLE_SYSTEM, ROLE_DEVELOPER, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL } chat_role;

typedef enum {
    PART_TEXT,
    PART_REASONING, /* only an assistant's */
    PART_CALL,      /* likewise */
    PART_RESULT,    /* the one part of a tool's message */
} part_kind;

typedef struct {
    part_kind kind;
    str text;              /* for a call, its arguments as the client wrote them, or empty */
    str call_id;           /* of a call or its result; its ptr is NULL if the client gave none */
    str name;              /* of a call's tool */
    const json *arguments; /* of a call: an object, or a string if what the model wrote was none */
} chat_part;

typedef struct {
    chat_role role;
    VEC(chat_part) parts; /* in order. A template gets the texts joined, one a line, as in vLLM */
    json extras;          /* members that the template gets as they are, such as `name`; zeroed for none */
} chat_message;

typedef struct {
    str name;
    const json *parameters; /* a JSON schema, or NULL if it takes no arguments */
    bool strict;            /* its calls are held to that even when the model is free to make none */
    bool prefers_strict;    /* likewise, but only as far as the schema can be enforced: it never fails a request */
    bool callable;          /* in this reply. The prompt shows the others too */
    json definition;        /* what the template gets: {"type": "function", "function": {...}} */
} chat_tool;

typedef enum { THINKING_UNSET, THINKING_OFF, THINKING_ON } thinking_wish;

typedef enum {
    ENDING_NEW_TURN,  /* the prompt opens the assistant's next turn */
    ENDING_CLOSED,    /* it stops after the last message */
    ENDING_CONTINUED, /* it stops inside the last message, and the reply goes on from there */
} conversation_ending;

typedef struct {
    arena pool;
    VEC(chat_message) messages;
    VEC(chat_tool) tools;
    bool call_required; /* the reply must call one of the callable tools */
    bool single_call;   /* and makes no more than one call */
    conversation_ending ending;
    thinking_wish thinking;
    str reasoning_effort;   /* such as "low", or empty */
    const json *kwargs;     /* variables for the template, which win over those two; or NULL */
    size_t argument_values; /* private: the JSON values in the calls' arguments so far */
} conversation;

/* The pointer is valid until the next message is added. */
chat_message *conversation_add(conversation *self, chat_role role);
/* Adds a text or reasoning part. */
void chat_message_add_text(chat_message *message, part_kind kind, str text);
/* Adds a call to the last message, which is an assistant's. `arguments` is an object, a string of JSON, or NULL for
 * none. A string that holds no object stays text: a stream may have brought it, and the model can be told of its
 * mistake. Fails for any other type, and past CHAT_MAX_JSON_VALUES. */
MUST_USE status conversation_add_call(conversation *self, str id, str name, const json *arguments);
/* Adds a tool's message. */
chat_message *conversation_add_result(conversation *self, str id, str text);
/* Whether the reply may hold a call. */
bool conversation_may_call(const conversation *self);
/* Whether its messages hold a call or a result. */
bool conversation_has_calls(const conversation *self);
void conversation_free(conversation *self);

/* For the trees that a conversation borrows. */
json json_of_text(str text);
json json_as_member(str key, json value);
/* An array or object with a copy of `items` in `pool`. */
json json_of_items(arena *pool, json_type type, const json *items, size_t count);
/* `texts` in `pool`, one a line. */
str text_of_lines(arena *pool, const str *texts, size_t count);
