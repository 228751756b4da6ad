#include "daemon/rank/model_files.h"

#include <unistd.h>

#include "daemon/net/child.h"
#include "lib/base/sealed_file.h"
#include "lib/model/folder.h"
#include "lib/text/grammar/lexicon_changes.h"

/* The order of the descriptors. */
enum { FILE_DESCRIPTION, FILE_VOCABULARY, FILE_FIRST_WEIGHTS };

/* Frees `bytes`. */
static status add_sealed(model_files *self, const char *name, strbuf *bytes) {
    int descriptor;
    status error = sealed_file_create(&descriptor, name, strbuf_view(bytes));
    strbuf_free(bytes);
    TRY(error);
    VEC_PUSH(self, descriptor);
    return STATUS_OK;
}

status model_files_open(model_files *out, const checkpoint *source, const tokenizer *vocabulary) {
    strbuf description = {0}, tokens = {0};
    model_folder_export(source, &description);
    TRY(add_sealed(out, "the model's configuration", &description));
    lexicon_pack(&tokens, vocabulary, checkpoint_architecture(source)->spec.vocab_size);
    TRY(add_sealed(out, "the vocabulary", &tokens));
    size_t count;
    const safetensors *const *files = checkpoint_files(source, &count);
    for (size_t i = 0; i < count; i++) {
        VEC_PUSH(out, files[i]->descriptor);
    }
    return STATUS_OK;
}

void model_files_close(model_files *self) {
    for (size_t i = 0; i < MIN_OF(self->count, (size_t)FILE_FIRST_WEIGHTS); i++) {
        close(self->items[i]);
    }
    VEC_FREE(self);
}

status model_files_take_checkpoint(checkpoint **out) {
    str description;
    TRY(sealed_file_map(&description, CHILD_FIRST_FILE_FD + FILE_DESCRIPTION));
    status error = model_folder_import(out, description, CHILD_FIRST_FILE_FD + FILE_FIRST_WEIGHTS);
    sealed_file_unmap(description);
    return error;
}

status model_files_read_lexicon(lexicon *out, int32_t vocab_size, str changes) {
    str tokens;
    TRY(sealed_file_map(&tokens, CHILD_FIRST_FILE_FD + FILE_VOCABULARY));
    strbuf packed = {0};
    lexicon_changes_apply(&packed, tokens, changes, vocab_size);
    sealed_file_unmap(tokens);
    lexicon_unpack(out, strbuf_view(&packed), vocab_size);
    strbuf_free(&packed);
    return STATUS_OK;
}
