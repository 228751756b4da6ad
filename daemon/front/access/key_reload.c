#include "daemon/front/access/key_reload.h"

#include "daemon/front/thread_job.h"

enum {
    COMMIT_WAIT_MS = 250,
    /* For each kind of file. A reading that hangs keeps its thread for good. */
    MAX_THREADS = 32,
};

struct key_reading {
    key_reload *owner;
    key_kind kind;
    char *path;
    bool is_trial;
    uint64_t number; /* for a candidate, the source's `begun` when it began */
    /* The thread's, until it has ended. */
    key_set keys;
    status error;
};

static void free_reading(key_reading *reading) {
    if (reading) {
        key_set_free(&reading->keys);
        status_free(reading->error);
        free(reading->path);
        free(reading);
    }
}

static void move_error(status *to, status *from) {
    status_free(*to);
    *to = *from;
    *from = STATUS_OK;
}

static bool is_reading(const key_reload *self) {
    bool found = self->awaits_config;
    for (const key_source *source = self->sources; source != self->sources + KEY_KINDS; source++) {
        found |= source->ended < source->begun || source->is_due || source->candidate;
    }
    return found;
}

static bool was_read(const key_reading *reading) {
    return !reading->error || reading->error->code == STATUS_INVALID;
}

static void put_in_force(key_file *file, key_reading *result) {
    if (!was_read(result)) {
        return;
    }
    if (result->error) {
        key_set_intersect(&result->keys, &file->keys);
    }
    size_t revoked = key_set_count_absent(&file->keys, &result->keys);
    size_t added = key_set_count_absent(&result->keys, &file->keys);
    key_set_free(&file->keys);
    *file = (key_file){.path = file->path, .keys = result->keys};
    result->keys = (key_set){0};
    if (revoked > 0 || added > 0) {
        size_t count = file->keys.by_digest.count;
        log_write(count > 0 ? LOG_LEVEL_INFO : LOG_LEVEL_WARNING, "keys of %s: %zu revoked, %zu added, %zu in force",
                  result->path, revoked, added, count);
    }
}

/* The file that readings are of. A result that is not yet in force may have changed it. */
static const char *current_path(const key_reload *self, key_kind kind) {
    const key_reading *result = self->sources[kind].result;
    return result ? result->path : self->rules->files[kind].path;
}

static void on_results_due(uv_timer_t *timer) {
    key_reload *self = timer->data;
    for (key_kind kind = 0; kind < KEY_KINDS; kind++) {
        key_source *source = &self->sources[kind];
        key_file *file = &self->rules->files[kind];
        if (source->result) {
            free(file->path);
            file->path = str_copy(str_of(source->result->path));
            put_in_force(file, source->result);
            move_error(&source->fault, &source->result->error);
            free_reading(source->result);
            source->result = NULL;
        }
    }
    self->changed(self->context);
}

/* A result that comes after COMMIT_WAIT_MS takes effect at once, without waiting for the other files. */
static void hurry_if_complete(key_reload *self) {
    if (!is_reading(self) || !uv_is_active((uv_handle_t *)&self->commit_timer)) {
        /* This does nothing once the timer is closed. */
        uv_timer_start(&self->commit_timer, on_results_due, 0, 0);
    }
}

static void read_file(void *context) {
    key_reading *reading = context;
    reading->error = access_read_keys(&reading->keys, reading->path, reading->kind);
}

static void on_file_read(void *context);

static key_reading *begin_reading(key_reload *self, key_kind kind, const char *path, bool is_trial) {
    key_source *source = &self->sources[kind];
    key_reading *reading = mem_alloc(1, sizeof *reading);
    source->begun += !is_trial;
    source->threads++;
    *reading = (key_reading){self, kind, str_copy(str_of(path)), is_trial, .number = source->begun};
    thread_job_start(self->commit_timer.loop, read_file, on_file_read, reading);
    return reading;
}

static void read_again_if_due(key_reload *self, key_kind kind) {
    key_source *source = &self->sources[kind];
    if (source->is_due && source->threads < MAX_THREADS) {
        source->is_due = false;
        begin_reading(self, kind, current_path(self, kind), false);
    }
}

/* A mistyped path must not lock everyone out, so the file in force stays unless the new one can be read. The first file
 * of its kind must be faultless, since it has no keys to revoke. */
static bool passes_trial(key_reload *self, key_reading *reading) {
    key_source *source = &self->sources[reading->kind];
    source->candidate = NULL;
    if (!was_read(reading) || (reading->error && !current_path(self, reading->kind))) {
        move_error(&source->candidate_fault, &reading->error);
        return false;
    }
    /* Readings of the former file no longer count. One that began after this candidate is repeated on the new file. */
    source->is_due |= source->begun > reading->number;
    source->ended = source->begun;
    return true;
}

static void on_file_read(void *context) {
    key_reading *reading = context;
    key_reload *self = reading->owner;
    key_kind kind = reading->kind;
    key_source *source = &self->sources[kind];
    source->threads--;
    if (reading->is_trial ? reading == source->candidate && passes_trial(self, reading)
                          : reading->number > source->ended) {
        source->ended = MAX_OF(source->ended, reading->number);
        free_reading(source->result);
        source->result = reading;
    } else {
        free_reading(reading);
    }
    read_again_if_due(self, kind);
    hurry_if_complete(self);
}

void key_reload_init(key_reload *self, uv_loop_t *loop) {
    uv_timer_init(loop, &self->commit_timer);
    self->commit_timer.data = self;
}

void key_reload_close(key_reload *self) {
    uv_close((uv_handle_t *)&self->commit_timer, NULL);
}

void key_reload_free(key_reload *self) {
    for (key_source *source = self->sources; source != self->sources + KEY_KINDS; source++) {
        free_reading(source->result);
        status_free(source->fault);
        status_free(source->candidate_fault);
    }
}

void key_reload_begin(key_reload *self) {
    self->awaits_config = true;
    for (key_kind kind = 0; kind < KEY_KINDS; kind++) {
        self->sources[kind].is_due = current_path(self, kind);
        read_again_if_due(self, kind);
    }
    if (!uv_is_active((uv_handle_t *)&self->commit_timer)) {
        uv_timer_start(&self->commit_timer, on_results_due, COMMIT_WAIT_MS, 0);
    }
}

void key_reload_follow(key_reload *self, const config *next) {
    self->awaits_config = false;
    for (key_kind kind = 0; next && kind < KEY_KINDS; kind++) {
        key_source *source = &self->sources[kind];
        const char *wanted = access_key_path(next, kind), *current = current_path(self, kind);
        source->candidate = NULL;
        status_free(source->candidate_fault);
        source->candidate_fault = STATUS_OK;
        if (!wanted || (current && strcmp(wanted, current) == 0)) {
            continue;
        }
        /* Beyond the limit for the file in force, which may be the one that hangs. */
        if (source->threads < 2 * (size_t)MAX_THREADS) {
            source->candidate = begin_reading(self, kind, wanted, true);
        } else {
            source->candidate_fault =
                status_fail(STATUS_LIMIT, "cannot read %s, since earlier readings still hang; restart", wanted);
        }
    }
    hurry_if_complete(self);
}

bool key_reload_is_busy(const key_reload *self) {
    return is_reading(self) || uv_is_active((const uv_handle_t *)&self->commit_timer);
}

status key_reload_fault(const key_reload *self) {
    for (const key_source *source = self->sources; source != self->sources + KEY_KINDS; source++) {
        status found = source->candidate_fault ? source->candidate_fault : source->fault;
        if (found) {
            return status_fail(found->code, "%s", found->message);
        }
    }
    return STATUS_OK;
}
