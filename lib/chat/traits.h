/* How a chat template wants its messages, found at load by rendering probes. A chat_format owns its traits, which never
 * change, so any thread may read them. */
#pragma once

#include "lib/chat/format.h"

enum { MAX_CALL_OPENING_BYTES = 64 };

typedef enum {
    IDS_ANY,
    IDS_SHORT,            /* nine letters and digits: Mistral's */
    IDS_NUMBERED,         /* functions.NAME:N, counted through the conversation: Kimi's */
    IDS_NUMBERED_BY_TURN, /* the same, counted within each turn */
} id_shape;

/* What a template may refuse, or leave out of the prompt. */
typedef enum {
    LOSES_SYSTEM = 1 << 0,            /* even as the first message */
    LOSES_LONE_SYSTEM = 1 << 1,       /* with no other message */
    LOSES_ANSWERED_SYSTEM = 1 << 2,   /* unless a user's message is the last */
    LOSES_SECOND_SYSTEM = 1 << 3,     /* right after the first */
    LOSES_LATER_SYSTEM = 1 << 4,      /* after another role's message, beside a first one */
    LOSES_ONLY_LATER_SYSTEM = 1 << 5, /* the same, if there is no other */
    LOSES_SECOND_DEVELOPER = 1 << 6,  /* a developer's message that is not the first, or not the only instruction */
    LOSES_NO_USER = 1 << 7,           /* a chat without one */
    LOSES_CALLS_ALONE = 1 << 8,       /* the same, with calls or results */
    LOSES_OPENING_ASSISTANT = 1 << 9, /* before any user */
    LOSES_OPENING_CALL = 1 << 10,     /* likewise */
    LOSES_SECOND_USER = 1 << 11,      /* in a row */
    LOSES_SECOND_ASSISTANT = 1 << 12, /* likewise */
    LOSES_SECOND_ANSWER = 1 << 13,    /* a turn without calls, with only calls and results since the last one */
    LOSES_USER_AFTER_CALL = 1 << 14,
    LOSES_USER_AFTER_RESULT = 1 << 15,
    LOSES_EMPTY_USER = 1 << 16,
    LOSES_EMPTY_ASSISTANT = 1 << 17,
    LOSES_SECOND_CALL = 1 << 18,      /* in one turn */
    LOSES_LAST_CALL = 1 << 19,        /* one that ends the conversation */
    LOSES_REMARK = 1 << 20,           /* text beside calls */
    LOSES_LATER_REMARK = 1 << 21,     /* the same, after an earlier turn of calls */
    LOSES_ANSWERED_REMARK = 1 << 22,  /* the same, once a later turn has answered */
    LOSES_REASONED_REMARK = 1 << 23,  /* the same, beside reasoning too */
    LOSES_RESULT = 1 << 24,           /* any */
    LOSES_DISPLACED_RESULT = 1 << 25, /* with another message between it and its call */
    LOSES_ORPHAN_RESULT = 1 << 26,    /* without a call */
    LOSES_REPEATED_ID = 1 << 27,      /* a result with the id of an earlier one */
    LOSES_TEXT_ARGUMENTS = 1 << 28,   /* that are no JSON object */
    LOSES_GREETING = 1 << 29,         /* an assistant's message before any user's, but after a system message */
} template_loss;

typedef struct {
    unsigned switches;       /* a bit for each variable in thinking.c's table that changes the prompt */
    unsigned efforts;        /* a bit for each reasoning effort that is accepted, and one more for any other word */
    bool off_by_word;        /* /no_think in the system message is the only switch */
    const char *effort_name; /* of the variable */
    const char *effort_for_off, *effort_for_on; /* where the effort is the only switch; otherwise NULL */
} thinking_traits;

typedef struct {
    bool shows_tools, shows_calls, shows_reasoning;
    bool refuses_tools;     /* it fails whenever it is given any */
    bool needs_tool_list;   /* it fails without one, even if that is empty */
    bool tools_need_system; /* it lists them only within a system message */
    bool tools_in_system;   /* and reads them from that message's `tools`, as JSON text: Phi-4-mini's */
    bool text_parts;        /* it reads a content only as a list of parts, as those of models for images may */
    bool knows_developer;   /* few templates know that role, which took the place of the system role in OpenAI's API */
    unsigned loses;         /* a set of template_loss */
    unsigned drops;         /* those of them that it leaves out without a word, where it refuses the others */

    id_shape ids;
    bool pairs_by_id;      /* otherwise only its place tells whose a result is */
    bool string_arguments; /* it wants them as JSON text */
    bool needs_null;       /* as the content of a turn of calls */
    bool prefers_null;     /* it takes "" there too, but writes an empty turn for it */
    bool needs_result_name;
    /* Empty unless it puts the text beside calls after their results. Then what it writes before the first call's name.
     */
    char call_opening[MAX_CALL_OPENING_BYTES];

    const char *reasoning_key; /* the member that it reads instead of reasoning_content, or NULL */
    bool reasoning_parts;      /* it reads content parts of type thinking instead */
    bool foreign_think_tags;   /* <think> in a message's content means nothing to it */
    thinking_traits thinking;
} chat_traits;

struct template_traits {
    chat_traits plain, with_tools;
    strbuf written; /* prompts that show the tags of its turns, calls and results */
};

/* The format has neither traits nor a syntax yet. */
template_traits *template_traits_learn(const chat_format *format);
/* Accepts NULL. */
void template_traits_free(template_traits *self);
/* A model may have a template of its own for requests with tools, and one template may treat those differently. */
const chat_traits *chat_traits_of(const chat_format *format, bool has_tools);
