/* How a model spells its tool calls and its reasoning, as its chat template tells. Internal to lib/api. Pure. */
#pragma once

#include "lib/base/str.h"

typedef enum {
    MARKER_THINK,
    MARKER_THINK_END,
    MARKER_CALL,
    MARKER_CALL_END,
    MARKER_ARGUMENTS, /* follows a name that stands outside the JSON */
    MARKER_CALL_ID,   /* between those two, in some models */
    MARKER_COUNT,
} marker_kind;

typedef struct {
    const char *signs[2]; /* its templates hold all of these */
    const char *markers[MARKER_COUNT];
    const char *arguments_key; /* NULL if the name stands outside the JSON */
    const char *separator;     /* between two calls, or NULL */
    bool unmarked;             /* a reply may also just begin with a call's JSON */
    bool listed;               /* the calls of a turn are one JSON array */
    bool one_call_turn;        /* the template takes no more */
    bool short_ids;            /* the template takes only nine letters and digits */
} call_format;

/* NULL unless the template, whose ptr may be NULL, writes calls in a format that we can read. */
const call_format *call_format_of(str template_source);
/* NULL if there is no such marker. `format` may be NULL. */
const char *marker_spelling(const call_format *format, marker_kind kind);

typedef struct {
    char text[32];
} call_id;

/* An id in the format's shape that follows from `seed`. */
call_id call_id_from(const call_format *format, str seed);
bool call_id_fits(const call_format *format, str id);

/* Where a reply begins. */
typedef enum {
    REASONING_NONE,
    REASONING_POSSIBLE, /* it may open <think> */
    REASONING_OPEN,     /* the prompt has */
} reasoning_start;

reasoning_start reasoning_after(str prompt, bool model_reasons);
