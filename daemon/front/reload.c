#include "daemon/front/reload.h"

#include <string.h>
#include <sys/stat.h>

#include "daemon/front/thread_job.h"
#include "daemon/systemd/notify.h"

/* A thread's, while it is `parsing` or `loading`. */
struct reload_attempt {
    reload *owner;
    uint64_t number;
    config next;
    bool has_config; /* also with an error, if that is only that it needs a restart */
    tls_identity *tls;
    deployment *base;  /* that its adapters are read against */
    bool took_weights; /* they stay if a later step is refused */
    status error;
};

static void free_attempt(reload_attempt *attempt) {
    if (attempt) {
        status_free(attempt->error);
        tls_identity_release(attempt->tls);
        config_free(&attempt->next);
        free(attempt);
    }
}

/* An attempt that was slow to load says nothing about the files, if a later one has already been refused. */
static void report(reload *self, const reload_attempt *attempt) {
    if (attempt->number < self->reported) {
        return;
    }
    reload_outcome *outcome = &self->service->reloads;
    self->reported = attempt->number;
    free(outcome->refusal);
    outcome->refusal = attempt->error ? str_copy(str_of(attempt->error->message)) : NULL;
    outcome->refusals += attempt->error != STATUS_OK;
    notify_reloaded(outcome->refusal, attempt->took_weights);
}

static void advance(reload *self);

static void parse(void *context) {
    reload_attempt *attempt = context;
    const config_sources *sources = attempt->owner->sources;
    attempt->error = config_reload(&attempt->next, sources, attempt->owner->running);
    attempt->has_config = !attempt->error;
    struct stat file;
    if (attempt->error && sources->file && stat(sources->file, &file) == 0 && S_ISREG(file.st_mode)) {
        /* A config that only a restart can apply may still revoke keys, by naming another key file. */
        status unreadable = config_load(&attempt->next, sources);
        attempt->has_config = !unreadable;
        status_free(unreadable);
    }
}

static void on_parsed(void *context) {
    reload_attempt *attempt = context;
    reload *self = attempt->owner;
    if (!attempt->error) {
        attempt->error = access_check_change(&self->service->access, &attempt->next, self->bound);
    }
    key_reload_follow(&self->keys, attempt->has_config ? &attempt->next : NULL);
    self->parsing = NULL;
    free_attempt(self->waiting);
    self->waiting = attempt;
    advance(self);
}

static void load(void *context) {
    reload_attempt *attempt = context;
    reload *self = attempt->owner;
    attempt->error = access_read_tls(&attempt->tls, &attempt->next);
    if (!attempt->error) {
        attempt->error = configured_read(self->adapters, &attempt->next, &attempt->base->model, &self->keys_only);
    }
}

static void apply(reload *self, reload_attempt *attempt) {
    service *target = self->service;
    log_configure(&attempt->next.log);
    /* Open connections keep the certificate that they began with. */
    tls_identity_release(target->access.tls);
    target->access.tls = attempt->tls;
    attempt->tls = NULL;
    target->access.allow_anonymous = attempt->next.server.allow_anonymous;
    cors_set(&target->access.cors, &attempt->next.server.allowed_origins);
    target->drain.allowed = drain_times_of(&attempt->next);
    configured_apply(self->adapters, &attempt->next);
}

static void finish(void *context, status error) {
    reload_attempt *attempt = context;
    reload *self = attempt->owner;
    attempt->error = error;
    if (!self->keys_only) {
        if (!attempt->error) {
            apply(self, attempt);
        }
        report(self, attempt);
    }
    configured_discard(self->adapters);
    free_attempt(attempt);
    self->loading = NULL;
    advance(self);
}

static void admit(reload_attempt *attempt, status error) {
    reload *self = attempt->owner;
    if (error || self->keys_only) {
        finish(attempt, error);
    } else {
        loader_admit_reload(self->service->loader, (loader_reload){&attempt->next, finish, attempt});
    }
}

static const char *revision_of(const config *settings) {
    return settings->model.revision ? settings->model.revision : "";
}

static void note_model(reload *self, const config *settings) {
    free(self->model_folder);
    free(self->model_revision);
    self->model_folder = str_copy(str_of(settings->model.as_folder));
    self->model_revision = str_copy(str_of(revision_of(settings)));
}

static void on_updated(void *context, api_fault fault, status error) {
    (void)fault;
    reload_attempt *attempt = context;
    if (!error) {
        note_model(attempt->owner, &attempt->next);
        attempt->took_weights = true;
    }
    admit(attempt, status_context(error, "model.path is now %s", attempt->next.model.path));
}

/* The weights come after everything else that can be refused, since they cannot be taken back as cheaply. */
static void on_loaded(void *context) {
    reload_attempt *attempt = context;
    reload *self = attempt->owner;
    const config *next = &attempt->next;
    deployment_release(attempt->base);
    bool keeps_model =
        strcmp(next->model.as_folder, self->model_folder) == 0 && strcmp(revision_of(next), self->model_revision) == 0;
    if (attempt->error || self->keys_only || keeps_model) {
        admit(attempt, attempt->error);
    } else {
        changes_add(&self->service->changes,
                    &(change_request){ORDER_UPDATE, on_updated, attempt, .path = next->model.path,
                                      .revision = next->model.revision});
    }
}

static void begin_parsing(reload *self) {
    self->wanted = false;
    self->parsing = mem_alloc(1, sizeof *self->parsing);
    *self->parsing = (reload_attempt){.owner = self, .number = ++self->begun};
    notify_reloading();
    thread_job_start(self->loop, parse, on_parsed, self->parsing);
}

/* Its keys are in force by now, so whoever reads the outcome in the log can rely on that. */
static void advance_waiting(reload *self) {
    reload_attempt *attempt = self->waiting;
    if (!attempt->error) {
        attempt->error = key_reload_fault(&self->keys);
    }
    if (attempt->error) {
        report(self, attempt);
    } else if (self->keys_only) {
        log_info("reloaded only the keys, since the daemon is stopping");
    } else {
        if (self->allowed && !self->loading) {
            self->waiting = NULL;
            self->loading = attempt;
            attempt->base = deployment_hold(self->service->changes.weights.serving);
            thread_job_start(self->loop, load, on_loaded, attempt);
        }
        return;
    }
    self->waiting = NULL;
    free_attempt(attempt);
}

static void advance(reload *self) {
    if (self->wanted && !self->parsing) {
        begin_parsing(self);
    }
    if (self->waiting && !key_reload_is_busy(&self->keys)) {
        advance_waiting(self);
    }
    self->service->reloads.is_pending = self->parsing || self->waiting || self->loading;
}

static void on_keys_changed(void *context) {
    advance(context);
}

void reload_init(reload *self) {
    self->keys = (key_reload){&self->service->access, self, .changed = on_keys_changed};
    key_reload_init(&self->keys, self->loop);
    note_model(self, self->running);
}

void reload_request(reload *self) {
    log_reopen();
    if (self->closed) {
        return;
    }
    if (!self->allowed && !self->keys_only) {
        log_info("reading the keys now; the rest of the config will be reloaded once the model is ready");
    }
    key_reload_begin(&self->keys);
    self->wanted = true;
    advance(self);
}

void reload_allow(reload *self) {
    self->allowed = true;
    advance(self);
}

void reload_keys_only(reload *self) {
    self->keys_only = true;
}

void reload_close(reload *self) {
    self->keys_only = self->closed = true;
    self->wanted = false;
    key_reload_close(&self->keys);
}

void reload_free(reload *self) {
    free_attempt(self->waiting);
    free(self->service->reloads.refusal);
    free(self->model_folder);
    free(self->model_revision);
    key_reload_free(&self->keys);
}
