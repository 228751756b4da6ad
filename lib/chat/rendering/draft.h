/* A conversation on its way to a template: flat messages that can be merged and moved, and their spelling as the JSON
 * that the template gets. Internal to lib/chat. Everything here lives in the arena of one rendering, and its thread. */
#pragma once

#include "lib/chat/conversation.h"
#include "lib/chat/traits.h"

typedef struct {
    chat_part part;             /* its id has the template's shape once the results are paired */
    const struct draft *result; /* while they are being paired */
    size_t turn;                /* likewise: the index of its message */
} draft_call;

typedef struct draft {
    chat_role role;
    str text; /* its ptr is NULL if the client gave none. Like `reasoning`, it may hold chat_add_own_text's marks */
    str reasoning;
    draft_call *calls;
    size_t call_count;
    str call_id, call_name; /* of a result; a ptr is NULL if that is unknown */
    json extras;
} draft;

typedef VEC(draft) draft_vec;
typedef VEC(str) str_vec;

/* What every step of one rendering needs. */
typedef struct {
    arena *pool;
    const chat_format *format;
    const chat_traits *traits;
} drafting;

static inline bool loses(const drafting *job, template_loss loss) {
    return job->traits->loses & loss;
}

/* draft.c */

void drafts_read(draft_vec *out, const drafting *job, const conversation *talk);
/* A copy in the pool. It frees `buffer`. */
str draft_keep(const drafting *job, strbuf *buffer);
/* Both, with an empty line between them unless one is empty. */
str draft_paragraphs(const drafting *job, str first, str second);
/* Adds a paragraph to the first message if that is an instruction, and otherwise puts a system message before it. */
void drafts_instruct(draft_vec *drafts, const drafting *job, str text);
/* The array that a template gets as `messages`. */
json drafts_spell(const drafting *job, const draft_vec *drafts);
/* Whether the model writes this added token inside its turns. */
bool draft_is_marker(const chat_format *format, int32_t id);

/* calls.c */

/* Pairs results with their calls, and puts both in the form and order that the template can show. */
void drafts_arrange_calls(draft_vec *drafts, const drafting *job);

/* turns.c */

/* Merges, moves and adds messages where the template would refuse or lose one. */
void drafts_arrange_turns(draft_vec *drafts, const drafting *job);

/* remarks.c, only for traits with a call_opening */

/* Moves the text beside each turn's calls into `out`. It comes after all other changes to the drafts. */
void remarks_take(str_vec *out, draft_vec *drafts, const drafting *job);
/* Puts those texts before their calls, in the prompt that the template made of the drafts. */
void remarks_put_back(chat_prompt *prompt, str_vec *remarks, const drafting *job);

/* tools.c */

typedef enum {
    TOOLS_AS_GIVEN,
    TOOLS_COMPLETED,  /* with the optional members that templates take for granted */
    TOOLS_SIMPLIFIED, /* and each schema with one plain type; what that leaves out is quoted in its description */
} tool_form;

/* The array that a template gets as `tools`. */
json tools_spell(arena *pool, const conversation *talk, tool_form form);
/* The paragraph for a template that shows no tools. */
str tools_describe(const drafting *job, const conversation *talk);

/* thinking.c */

/* Renders a short chat with that system message, unless it is NULL, and those variables. False if that fails. */
typedef bool thinking_probe(void *context, strbuf *prompt, const char *system, const json *kwargs);
thinking_traits thinking_learn(thinking_probe *probe, void *context);
/* For a template that refuses every probe: it gets the usual variables. */
thinking_traits thinking_unknown(void);
/* The request's kwargs, after the variables that say what it wishes of thinking. */
json thinking_kwargs(const drafting *job, const conversation *talk);
/* The word for the system message that does so instead, or empty text. */
str thinking_word(const drafting *job, const conversation *talk);
