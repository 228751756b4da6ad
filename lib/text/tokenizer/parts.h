/* What a tokenizer is made of, for the files that implement tokenizer.h and detokenizer.h. Only loading changes a
 * part. In order: added tokens are cut out of a text, the rest is normalized and cut into words, and the model encodes
 * each word. */
#pragma once

#include "lib/text/tokenizer/added_tokens.h"
#include "lib/text/tokenizer/bpe.h"
#include "lib/text/tokenizer/decoder.h"
#include "lib/text/tokenizer/post_processor.h"
#include "lib/text/tokenizer/pre_tokenizer.h"

struct tokenizer {
    vocabulary names;
    added_tokens added;
    normalizer normalizer;
    pre_tokenizer pre_tokenizer;
    bpe_model model;
    post_processor post_processor;
    decoder decoder;
};
