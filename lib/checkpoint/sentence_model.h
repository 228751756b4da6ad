/* The files with which sentence-transformers makes an embedding model of a transformer. modules.json lists a chain of
 * modules, of which this knows a Transformer, then a Pooling, and then optionally a Normalize. Each module keeps its
 * settings in a file of its own. A setting that would change a vector is either applied or refused by name.
 * Any thread may call these. */
#pragma once

#include "lib/backend/functions.h"
#include "lib/base/text_folder.h"

#define SENTENCE_MODULES_FILE "modules.json"

enum { SENTENCE_MODEL_FILES = 6 };

typedef struct {
    pooling_mode pooling;
    bool normalizes;     /* to a length of one */
    int32_t dimensions;  /* how many of a vector's first values are kept, after that; 0 for all */
    int32_t max_tokens;  /* of an input; 0 if the files set no bound */
    bool truncates_left; /* an input that is cut short keeps its end */
    bool appends_eos;    /* a text ends with the tokenizer's eos_token, whether or not tokenizer.json adds that */
    str prompt;          /* goes before every text; it lives in the reader's arena */
} sentence_model;

/* Each of the SENTENCE_MODEL_FILES that are read, under its usual name. modules.json is the last, so that a
 * download in this order never leaves a model that lacks some of its settings. */
const char *sentence_model_file_at(int32_t index);
/* What the files call a mode, such as "lasttoken". */
const char *sentence_model_mode_name(pooling_mode mode);
/* Whether the folder has a modules.json. */
bool sentence_model_is_in(const char *folder);
/* Of such a folder. After an error `out` is zeroed, and so has POOLING_NONE. */
MUST_USE status sentence_model_read(sentence_model *out, arena *pool, const char *folder);
/* The same without what only the model's own files say, for the copy that is saved beside an adapter. */
MUST_USE status sentence_model_read_modules(sentence_model *out, arena *pool, const text_folder *folder);
