/* Decides what an adapter's tokenizer settings are made from: which of its own files count, and which of the base's
 * stand in. It loads nothing, and reads no tokenizer.json. Internal to tokenizer_settings.c. Pure: any thread may call
 * these. */
#pragma once

#include "lib/base/text_folder.h"
#include "lib/base/vec.h"
#include "lib/lora/companions.h"

/* A folder's files, parsed. It borrows the texts. */
typedef struct {
    held_file files[COMPANION_COUNT];
    const json *config, *special_tokens, *generation_config; /* each NULL without its file */
    held_file template, tool_template;                       /* wherever they were saved */
    strbuf sampling_defaults;                                /* of `generation_config`, in words */
    int32_vec eos_tokens;                                    /* the same */
    arena pool;
} parsed_companions;

/* The caller frees `out`, also after an error. It then holds whatever could be parsed. */
MUST_USE status companions_parse(parsed_companions *out, const companions *files, const char *folder);
void parsed_companions_free(parsed_companions *self);

/* It borrows from both folders. */
typedef struct {
    /* For the loaders. The chat template is always in files of its own. */
    held_file files[COMPANION_COUNT];
    bool own_template;
    const json *generation_config; /* NULL for the defaults that the base is served with */
    const int32_vec *eos_tokens;   /* in place of the base's stop tokens; NULL to keep those */
    strbuf config;                 /* the text of its tokenizer_config.json, which the owner frees */
} tokenizer_recipe;

/* `template` and `tool_template` are the sources that the base is served with, which may be the operator's. */
tokenizer_recipe tokenizer_recipe_make(const parsed_companions *own, const parsed_companions *base, str template,
                                       str tool_template);
