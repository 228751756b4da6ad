/* The options in adapter_config.json, with PEFT's defaults. They borrow from the parsed file. Pure: any thread may call
 * it. */
#pragma once

#include "lib/base/json.h"

/* A release of PEFT as one number that grows with it. */
#define PEFT_RELEASE(major, minor, patch) (((major)*1000 + (minor)) * 1000 + (patch))

typedef struct {
    int32_t release;     /* of the PEFT that saved it; 0 if the file does not say */
    bool is_development; /* it was saved by a build from some time before that release */
    str trained_on;      /* may be empty */
    int32_t rank;
    double alpha;
    bool rslora, dora, ties_head;
    /* Each is NULL unless it is set. */
    const json *targets, *excluded;           /* a regular expression, or a list of names */
    const json *parameters;                   /* a list of names */
    const json *layers;                       /* an integer, or a list of them */
    const json *layer_names;                  /* a regular expression, or a list of them */
    const json *rank_pattern, *alpha_pattern; /* objects of checked numbers */
} peft_options;

/* An option that would change the result, and is not implemented, is refused by name. */
MUST_USE status peft_options_read(peft_options *out, const json *root);
