#include "daemon/cluster/update_check.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#define SAME_ARCHITECTURE "An update changes only the weights; restart the daemon to serve another architecture"
#define KEEP_OR_RESTART "Leave %s out of the folder to keep the served one, or restart the daemon to serve the new one"

enum { SHOWN_TOKEN_BYTES = 40, HASH_BLOCK_BYTES = 1 << 16 };

/* The architecture. */

static bool same_bytes(const void *one, const void *other, size_t bytes) {
    return memcmp(one, other, bytes) == 0;
}

/* Transformers drops an MTP layer when it saves a model, and only the drafter depends on that. */
static const char *differing_part(const model_spec *next, const model_spec *served) {
    size_t layers_bytes = sizeof next->layers;
    return !same_bytes(next->ropes, served->ropes, sizeof next->ropes) || next->short_context != served->short_context
               ? "rope settings"
           : !same_bytes(&next->head, &served->head, sizeof next->head) ? "head, tying of embeddings or pooling"
           : !same_bytes(&next->embedding, &served->embedding, sizeof next->embedding) ||
                   !same_bytes(&next->layer_inputs, &served->layer_inputs, sizeof next->layer_inputs)
               ? "embeddings"
           : !same_bytes(next->layers, served->layers, layers_bytes) ? "layers' heads, widths, windows or norms"
                                                                     : NULL;
}

status update_check_spec(const model_spec *next, const model_spec *served) {
    if (strcmp(next->model_type, served->model_type) != 0) {
        return status_fail(STATUS_UNSUPPORTED, "its model_type is %s, but the served model's is %s. " SAME_ARCHITECTURE,
                           next->model_type, served->model_type);
    }
    const struct {
        const char *name;
        int32_t next, served;
    } sizes[] = {
        {"number of layers", next->layer_count, served->layer_count},
        {"hidden size", next->hidden_size, served->hidden_size},
        {"vocabulary size", next->vocab_size, served->vocab_size},
        {"longest context", next->max_context, served->max_context},
    };
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        if (sizes[i].next != sizes[i].served) {
            return status_fail(STATUS_UNSUPPORTED, "its %s is %d, but the served model's is %d. " SAME_ARCHITECTURE,
                               sizes[i].name, sizes[i].next, sizes[i].served);
        }
    }
    const char *part = differing_part(next, served);
    return part ? status_fail(STATUS_UNSUPPORTED,
                              "its config.json differs from the served model's in the %s. " SAME_ARCHITECTURE, part)
                : STATUS_OK;
}

/* The tokenizer. */

/* It reads no pipe, and stops where the tokenizer's loader would refuse the file. */
static uint64_t hash_file(uint64_t hash, const char *folder, const char *name) {
    char *path = str_format("%s/%s", folder, name), *block = mem_resize(NULL, HASH_BLOCK_BYTES, 1);
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t bytes;
    for (off_t at = 0; file >= 0 && at <= JSON_MAX_FILE_BYTES && (bytes = pread(file, block, HASH_BLOCK_BYTES, at)) > 0;
         at += bytes) {
        hash = XXH3_64bits_withSeed(block, (size_t)bytes, hash);
    }
    if (file >= 0) {
        close(file);
    }
    free(block);
    free(path);
    return hash + 1; /* so that no folder has the hash 0, which stands for none */
}

uint64_t update_check_hash_tokenizer(const char *folder) {
    return hash_file(hash_file(0, folder, "tokenizer.json"), folder, "tokenizer_config.json");
}

static status compare_vocabularies(const tokenizer *next, const tokenizer *served) {
    for (int32_t id = 0; id < MAX_OF(tokenizer_vocab_size(next), tokenizer_vocab_size(served)); id++) {
        str theirs = tokenizer_token_name(next, id), ours = tokenizer_token_name(served, id);
        if (!str_equal(theirs, ours) ||
            !str_equal(tokenizer_token_bytes(next, id), tokenizer_token_bytes(served, id))) {
            return status_fail(STATUS_UNSUPPORTED, "its token %d is \"%.*s\", but the served tokenizer's is \"%.*s\"",
                               id, STR_ARG(str_excerpt(theirs, SHOWN_TOKEN_BYTES)),
                               STR_ARG(str_excerpt(ours, SHOWN_TOKEN_BYTES)));
        }
    }
    return STATUS_OK;
}

/* Releases of transformers spell the same rules in different ways, so two tokenizers are compared by what they do. A
 * text of all tokens takes the merges that make them. It is no proof for every text, but it is the served tokenizer
 * that goes on in any case. */
static status compare_encodings(const tokenizer *next, const tokenizer *served) {
    int32_vec all = {0}, theirs = {0}, ours = {0};
    for (int32_t id = 0; id < tokenizer_vocab_size(served); id++) {
        VEC_PUSH(&all, id);
    }
    strbuf text = {0};
    tokenizer_decode(served, &text, all.items, all.count, false);
    encode_options options = {.add_special_tokens = true};
    status error = tokenizer_encode(next, &theirs, strbuf_view(&text), options);
    error = error ? error : tokenizer_encode(served, &ours, strbuf_view(&text), options);
    if (!error && (theirs.count != ours.count || !same_bytes(theirs.items, ours.items, ours.count * sizeof(int32_t)))) {
        error =
            status_fail(STATUS_UNSUPPORTED, "its tokenizer has the served vocabulary, but gives other tokens for the "
                                            "same text");
    }
    strbuf_free(&text);
    VEC_FREE(&ours);
    VEC_FREE(&theirs);
    VEC_FREE(&all);
    return error;
}

/* Consumes `difference`, which may be STATUS_OK. */
static status advise(status difference, const char *files) {
    if (!difference) {
        return STATUS_OK;
    }
    status error = status_fail(difference->code, "%s. " KEEP_OR_RESTART, difference->message, files);
    status_free(difference);
    return error;
}

status update_check_tokenizer(const tokenizer *served, const char *folder) {
    tokenizer *next;
    status error = tokenizer_load(&next, folder);
    if (error && error->code == STATUS_NOT_FOUND) {
        status_free(error);
        return STATUS_OK;
    }
    error = error ? error : compare_vocabularies(next, served);
    error = error ? error : compare_encodings(next, served);
    tokenizer_free(next);
    return advise(error, "the tokenizer");
}

/* The template. */

/* Trainers often name a pad_token, which no prompt has. */
static bool matters(const chat_template *served, str name) {
    str plain = chat_template_source(served), with_tools = chat_template_tool_source(served);
    return str_is(name, "eos_token") || (plain.ptr && memmem(plain.ptr, plain.len, name.ptr, name.len)) ||
           (with_tools.ptr && memmem(with_tools.ptr, with_tools.len, name.ptr, name.len));
}

static bool is_absent_or_equal(str next, str served) {
    return !next.ptr || (served.ptr && str_equal(next, served));
}

static status compare_templates(const chat_template *next, const chat_template *served) {
    if (!is_absent_or_equal(chat_template_source(next), chat_template_source(served)) ||
        !is_absent_or_equal(chat_template_tool_source(next), chat_template_tool_source(served))) {
        return advise(status_fail(STATUS_UNSUPPORTED, "its chat template differs from the served one"), "the template");
    }
    JSON_EACH (token, chat_template_special_tokens(next)) {
        const json *own = json_member(chat_template_special_tokens(served), token->key);
        if (own && matters(served, token->key) && !str_equal(token->text, own->text)) {
            return advise(status_fail(STATUS_UNSUPPORTED, "its %.*s is \"%.*s\", but the served one is \"%.*s\"",
                                      STR_ARG(token->key), STR_ARG(str_excerpt(token->text, SHOWN_TOKEN_BYTES)),
                                      STR_ARG(str_excerpt(own->text, SHOWN_TOKEN_BYTES))),
                          "the tokenizer");
        }
    }
    return STATUS_OK;
}

status update_check_template(const chat_template *served, const char *folder) {
    chat_template *next;
    TRY(chat_template_load(&next, folder, NULL));
    status error = compare_templates(next, served);
    chat_template_free(next);
    return error;
}

/* The rest. */

/* The first of `tokens` that `others` lacks, or TOKEN_NONE. */
static int32_t first_missing(const int32_vec *tokens, const int32_vec *others) {
    VEC_EACH (token, tokens) {
        bool is_there = false;
        VEC_EACH (other, others) {
            is_there |= *other == *token;
        }
        if (!is_there) {
            return *token;
        }
    }
    return TOKEN_NONE;
}

static bool has_generation_config(const served_model *self) {
    char *path = str_format("%s/generation_config.json", self->folder);
    bool exists = access(path, F_OK) == 0;
    free(path);
    return exists;
}

/* Without its own generation_config.json a folder knows only some of the stop tokens, and none of the defaults. */
static status compare_generation(const served_model *next, const served_model *served) {
    bool is_stated = has_generation_config(next);
    int32_t added = first_missing(&next->stop_tokens, &served->stop_tokens);
    int32_t dropped = is_stated ? first_missing(&served->stop_tokens, &next->stop_tokens) : TOKEN_NONE;
    if (added != TOKEN_NONE || dropped != TOKEN_NONE) {
        return status_fail(STATUS_UNSUPPORTED,
                           "token %d ends a reply of %s only. Give eos_token_id its served value in config.json and "
                           "generation_config.json, or restart the daemon to serve the new one",
                           added != TOKEN_NONE ? added : dropped,
                           added != TOKEN_NONE ? "the new model" : "the served model");
    }
    str theirs = strbuf_view(&next->sampling_defaults), ours = strbuf_view(&served->sampling_defaults);
    if (is_stated && !str_equal(theirs, ours)) {
        return advise(status_fail(STATUS_UNSUPPORTED,
                                  "its sampling defaults are (%.*s), but the served ones are (%.*s)", STR_ARG(theirs),
                                  STR_ARG(ours)),
                      "generation_config.json");
    }
    return STATUS_OK;
}

static bool same_embedders(const api_embedder *one, const api_embedder *other) {
    return one->width == other->width && one->dimensions == other->dimensions && one->max_tokens == other->max_tokens &&
           one->end_token == other->end_token && str_equal(one->prompt, other->prompt) &&
           one->normalizes == other->normalizes && one->truncates_left == other->truncates_left;
}

/* Ranks cut a quantized matrix at its blocks' borders, and an adapter's room in the pool follows those cuts. */
static bool same_blocks(const architecture *next, const architecture *served) {
    bool same = true;
    for (int32_t i = 0; i < next->tensor_count; i++) {
        const tensor_storage *theirs = &next->tensors[i].stored, *ours = &served->tensors[i].stored;
        same &= theirs->block_rows == ours->block_rows && tensor_storage_run(theirs) == tensor_storage_run(ours);
    }
    return same;
}

status update_check_opened(const served_model *next, const config *settings) {
    const served_model *served = next->first;
    /* The configuration was read once more with the weights, and may have been replaced in between. */
    TRY(update_check_spec(&next->architecture->spec, &served->architecture->spec));
    if (next->architecture->lacks_head != served->architecture->lacks_head) {
        return status_fail(STATUS_UNSUPPORTED, "only %s has a head to generate with. " SAME_ARCHITECTURE,
                           served->architecture->lacks_head ? "the new model" : "the served model");
    }
    if (!same_embedders(&next->embedder, &served->embedder)) {
        return status_fail(STATUS_UNSUPPORTED, "its files of sentence-transformers differ from the served ones. Copy "
                                               "those into the folder, or restart the daemon to serve the new ones");
    }
    if (settings->engine.has_adapters && !same_blocks(next->architecture, served->architecture)) {
        return status_fail(STATUS_UNSUPPORTED,
                           "it is quantized in other blocks than the served model, and the adapters' pool is laid out "
                           "for those. Quantize it alike, or restart the daemon to serve it");
    }
    return compare_generation(next, served);
}
