#include "daemon/cluster/adapters/pooling_check.h"

#include <string.h>

#include "lib/base/file.h"
#include "lib/checkpoint/sentence_model.h"
#include "lib/lora/peft/folder.h"

enum { MAX_FILE_BYTES = 1 << 20 };

/* Leaves `out` without a text if the folder lacks the file. */
static status hold(held_file *out, arena *pool, const peft_request *request, const char *name) {
    *out = (held_file){.name = name, .path = name};
    folder_file file;
    strbuf text = {0};
    status error = folder_open(&file, request, name);
    error = error ? error : file_read_descriptor(&text, file.descriptor, file.path, MAX_FILE_BYTES);
    if (!error) {
        out->text = keep_text(pool, strbuf_view(&text));
    } else if (error->code == STATUS_NOT_FOUND) {
        status_free(error);
        error = STATUS_OK;
    }
    strbuf_free(&text);
    folder_close(&file);
    return error;
}

static status compare(const sentence_model *own, const served_model *model) {
    const api_embedder *base = &model->embedder;
    pooling_mode mode = (pooling_mode)model->architecture->spec.head.pooling;
    if (own->pooling != mode) {
        return status_fail(STATUS_UNSUPPORTED, "it pools by %s, but the model pools by %s",
                           sentence_model_mode_name(own->pooling), sentence_model_mode_name(mode));
    }
    int32_t dimensions = own->dimensions ? MIN_OF(own->dimensions, base->width) : base->width;
    const char *difference = own->normalizes != base->normalizes     ? "Normalize module"
                             : dimensions != base->dimensions        ? "truncate_dim"
                             : !str_equal(own->prompt, base->prompt) ? "default prompt"
                                                                     : NULL;
    return difference ? status_fail(STATUS_UNSUPPORTED, "it differs from the model in its %s", difference) : STATUS_OK;
}

static status check_files(arena *pool, const peft_request *request, const served_model *model) {
    held_file files[SENTENCE_MODEL_FILES], *modules = &files[SENTENCE_MODEL_FILES - 1];
    for (int32_t i = 0; i < SENTENCE_MODEL_FILES; i++) {
        TRY(hold(&files[i], pool, request, sentence_model_file_at(i)));
    }
    if (!modules->text.ptr) {
        return STATUS_OK;
    }
    sentence_model own;
    TRY(sentence_model_read_modules(&own, pool, &(text_folder){request->path, files, SENTENCE_MODEL_FILES}));
    return status_context(compare(&own, model),
                          "an adapter's files of sentence-transformers must agree with the model's");
}

status pooling_check(const peft_request *request, const served_model *model) {
    arena pool = {0};
    status error = model->embedder.width > 0 ? check_files(&pool, request, model) : STATUS_OK;
    arena_free(&pool);
    return error;
}
