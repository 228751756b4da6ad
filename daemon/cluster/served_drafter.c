#include "daemon/cluster/served_drafter.h"

#include <stdlib.h>

#include "lib/model/folder.h"

enum { SHOWN_TOKEN_BYTES = 40 };

typedef struct {
    served_drafter *out;
    const config *settings;
    const drafter_target *target;
} search;

static bool is_optional(const config *settings) {
    return !settings->model.drafter && settings->engine.speculation == SPECULATION_AUTO;
}

/* Takes over `cause`, which may be STATUS_OK. */
static status conclude(served_drafter *self, const config *settings, status cause) {
    if (!cause || settings->model.drafter) {
        return status_context(cause, "model.drafter");
    }
    served_drafter_close(self);
    bool is_absent = cause->code == STATUS_NOT_FOUND;
    status error = STATUS_OK;
    if (!is_optional(settings)) {
        error =
            status_fail(STATUS_INVALID, "scheduler.speculation is drafter, but %s: %s; set model.drafter, or use auto",
                        is_absent ? "there is none" : "the MTP layer cannot be used", cause->message);
    } else if (!is_absent) {
        log_warning("only n-grams will draft, since the model's MTP layer cannot be used: %s", cause->message);
    }
    status_free(cause);
    return error;
}

/* Releases of one tokenizer add tokens at its end, and give reserved special ones new names. Neither matters much. */
static status compare_tokens(const tokenizer *own, const tokenizer *target) {
    for (int32_t id = 0; id < MIN_OF(tokenizer_vocab_size(own), tokenizer_vocab_size(target)); id++) {
        str mine = tokenizer_token_name(own, id), theirs = tokenizer_token_name(target, id);
        if (!str_equal(mine, theirs) && mine.len && theirs.len && !tokenizer_is_special(own, id) &&
            !tokenizer_is_special(target, id)) {
            return status_fail(STATUS_INVALID, "its token %d is \"%.*s\", but the model's is \"%.*s\"", id,
                               STR_ARG(str_excerpt(mine, SHOWN_TOKEN_BYTES)),
                               STR_ARG(str_excerpt(theirs, SHOWN_TOKEN_BYTES)));
        }
    }
    return STATUS_OK;
}

static status check_tokenizer(const char *folder, const tokenizer *target) {
    tokenizer *own = NULL;
    status error = tokenizer_load(&own, folder);
    error = error ? error : compare_tokens(own, target);
    tokenizer_free(own);
    return status_context(error, "its config.json describes a small model, which must have the model's tokenizer");
}

static status describe(void *context, const char *folder) {
    const search *self = context;
    served_drafter *out = self->out;
    if (out->architecture) {
        return STATUS_OK;
    }
    TRY(model_folder_describe_drafter(&out->architecture, self->target->architecture, self->target->folder, folder));
    bool is_model = out->architecture->spec.drafter.kind == DRAFTER_MODEL;
    return is_model ? check_tokenizer(folder, self->target->tokenizer) : STATUS_OK;
}

static status fetch(search *self, const hub_request *like) {
    hub_request request = {.name = self->settings->model.drafter,
                           .skip_weights = like->skip_weights,
                           .check_small_files = describe,
                           .context = self,
                           .watcher = like->watcher};
    hub_model found;
    TRY(hub_resolve_drafter(&found, &request));
    self->out->folder = found.folder;
    self->out->has_weights = found.has_weights;
    return describe(self, found.folder);
}

status served_drafter_find(served_drafter *out, const config *settings, const drafter_target *target,
                           const hub_request *like) {
    *out = (served_drafter){0};
    speculation_choice choice = settings->engine.speculation;
    if (choice == SPECULATION_OFF || choice == SPECULATION_NGRAM) {
        if (settings->model.drafter) {
            log_warning("model.drafter is not loaded, since scheduler.speculation is %s",
                        choice == SPECULATION_OFF ? "off" : "ngram");
        }
        return STATUS_OK;
    }
    search self = {out, settings, target};
    TRY(conclude(out, settings, settings->model.drafter ? fetch(&self, like) : describe(&self, NULL)));
    if (out->architecture) {
        out->architecture->spec.drafter.is_optional = is_optional(settings);
    }
    return STATUS_OK;
}

void served_drafter_copy(served_drafter *out, const served_drafter *source) {
    *out = (served_drafter){source->architecture ? architecture_copy(source->architecture) : NULL,
                            source->folder ? str_copy(str_of(source->folder)) : NULL, source->has_weights};
}

status served_drafter_open(served_drafter *self, const config *settings, checkpoint *target) {
    if (!self->architecture || (self->folder && !self->has_weights)) {
        return STATUS_OK;
    }
    status error = model_folder_add_drafter(target, self->folder, is_optional(settings));
    if (!error) {
        free(self->architecture);
        self->architecture = architecture_copy(checkpoint_architecture(checkpoint_drafter(target)));
        self->has_weights = true;
    }
    return conclude(self, settings, error);
}

void served_drafter_close(served_drafter *self) {
    free(self->architecture);
    free(self->folder);
    *self = (served_drafter){0};
}
