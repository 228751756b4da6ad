/* The options in adapter_config.json, with PEFT's defaults. They borrow from the parsed file. Pure: any thread may call
 * it. */
#pragma once

#include "lib/base/json.h"
#include "lib/lora/packed.h"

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
    const json *saved_modules;                /* a list of names */
    const json *token_indices;                /* a list of checked ids, or an object with such a list for each name */
    bool only_tokens;                         /* its type is TRAINABLE_TOKENS, so it has no LoRA */
    /* What the last three mean for the embedding and the head. peft_settle_ends fills in these. */
    bool saves[END_COUNT];
    bool ties_saved;                       /* one saved matrix serves both */
    const json *trained_tokens[END_COUNT]; /* a list of ids, or NULL */
    bool ties_tokens;                      /* the head takes the embedding's trained rows */
} peft_options;

/* An option that would change the result, and is not implemented, is refused by name. */
MUST_USE status peft_options_read(peft_options *out, const json *root);
