/* How one family of models spells its tool calls. A family is a constant in a file of its own, and a row of table.c.
 * The readers, the writer and the grammar all work from that one description. Internal to lib/chat; any thread. */
#pragma once

#include "lib/base/str.h"

/* In a piece, this stands for a number or id that the model makes up, and that means nothing to us. */
#define CALL_NUMBER "\x01"

typedef enum {
    CALL_OBJECT,     /* {"name": "f", "arguments": {"a": 1}} */
    CALL_JSON,       /* a name, and then {"a": 1} */
    CALL_QUOTED,     /* a name, and then {a:1}, whose strings stand raw between two `quote`s */
    CALL_PYTHON,     /* f(a=1) */
    CALL_PARAMETERS, /* a name, and then each argument in tags of its own */
} call_style;

enum { FAMILY_OWN_MARKERS = 6, FAMILY_STOPS = 2 };

typedef struct message_layout message_layout;

/* A turn's calls are these pieces, each spelt as the model writes it, or NULL:
 *
 *     section [  open  head NAME middle ARGUMENTS tail  close  separator  open ... close  ] section_end
 *
 * A CALL_OBJECT has no head, middle or tail. Readers take any white space between pieces, and for a line break in one.
 * The ARGUMENTS of CALL_PARAMETERS are a list of:  key KEY (before_text | before_value) VALUE after_value. */
typedef struct {
    const char *name; /* for model.tool_syntax */
    call_style style;
    const char *section, *section_end, *separator;
    const char *other_section; /* which some of the models write in place of `section` */
    const char *open, *close;
    const char *head, *middle, *tail;
    const char *key, *before_text, *before_value, *after_value;
    const char *quote;
    const char *before_name;   /* of a CALL_OBJECT, if that is not {"name": */
    const char *arguments_key; /* likewise, if that is not "arguments" */

    bool listed;     /* the section has those square brackets */
    bool bare;       /* a reply may just begin with its calls, and usually leaves `section` out */
    bool head_opens; /* `head` and the name of a tool begin a call, even if the model forgot what comes before */
    bool one_call;   /* the model makes no more in a turn */
    bool numbered;   /* a call's id is its head, name and number, and the model expects to see that again */
    bool short_ids;  /* it expects ids of nine letters and digits, even under a template that takes any */
    const char *id;  /* may follow the name, and is followed by an id */

    const char *telltale;            /* a token that only this family's vocabularies have */
    const char *think, *think_end;   /* for those of its templates that never show reasoning */
    const char *stops[FAMILY_STOPS]; /* tokens that end a turn, whatever generation_config.json says */
    const char *no_stop;             /* and one that does not */

    /* For a family whose turn is a series of messages. Its file then reads the turn, with markers of its own. */
    const message_layout *messages;
    const char *own[FAMILY_OWN_MARKERS];
} call_family;

extern const call_family family_hermes, family_qwen, family_seed, family_glm45, family_glm47, family_harmony,
    family_gemma4, family_functiongemma, family_llama, family_functionary, family_mistral, family_mistral_args,
    family_deepseek_v3, family_deepseek_v31, family_deepseek_v32, family_deepseek_v4, family_deepseek_v41, family_kimi,
    family_solar, family_minimax_m1, family_minimax_m2, family_granite, family_granite_20b, family_phi4,
    family_functools, family_pythonic, family_lfm2, family_olmo3, family_apriel, family_nemotron, family_cohere,
    family_apertus, family_internlm, family_gigachat, family_xlam, family_plain;

/* Ends with NULL. */
extern const call_family *const call_families[];
/* The error lists the known names. */
MUST_USE status call_family_find(const call_family **out, const char *name);
