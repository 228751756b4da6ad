#include "daemon/front/adapters/state.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"

/* Above what the most names take, each with the longest path. */
#define MAX_FILE_BYTES ((size_t)1 << 30)

static bool leaves_a_trace(const state_record *record) {
    return record->path || record->overrides;
}

static void free_order(saved_order *order) {
    status_free(order->loss);
    strbuf_free(&order->line);
    free((char *)order->record.overrides);
    free((char *)order->record.path);
    free((char *)order->record.name);
    free(order);
}

saved_order *adapter_state_find(const adapter_state *self, const char *name) {
    return map_get(&self->by_name, str_of(name));
}

void adapter_state_forget(adapter_state *self, const char *name) {
    saved_order *order = map_remove(&self->by_name, str_of(name));
    if (order) {
        size_t index = 0;
        while (self->orders.items[index] != order) {
            index++;
        }
        self->orders.count--;
        memmove(&self->orders.items[index], &self->orders.items[index + 1],
                (self->orders.count - index) * sizeof *self->orders.items);
        self->lost -= order->loss != STATUS_OK;
        free_order(order);
    }
}

static const char *copy_of(const char *text) {
    return text ? str_copy(str_of(text)) : NULL;
}

void adapter_state_put(adapter_state *self, const state_record *record) {
    adapter_state_forget(self, record->name);
    if (!leaves_a_trace(record)) {
        return;
    }
    saved_order *order = mem_alloc(1, sizeof *order);
    order->record = *record;
    order->record.name = copy_of(record->name);
    order->record.path = copy_of(record->path);
    order->record.overrides = copy_of(record->overrides);
    state_file_add_line(&order->line, record);
    VEC_PUSH(&self->orders, order);
    map_put(&self->by_name, str_of(record->name), order);
}

void adapter_state_drop_override(adapter_state *self, saved_order *order) {
    free((char *)order->record.overrides);
    order->record.overrides = NULL;
    strbuf_truncate(&order->line, 0);
    state_file_add_line(&order->line, &order->record);
    if (!leaves_a_trace(&order->record)) {
        adapter_state_forget(self, order->record.name);
    }
}

void adapter_state_complete_hashes(adapter_state *self, saved_order *order, const peft_hashes *hashes) {
    if (!state_record_covers_companions(&order->record)) {
        order->record.hashes = *hashes;
        strbuf_truncate(&order->line, 0);
        state_file_add_line(&order->line, &order->record);
        self->is_dirty |= !self->folder.unwritable;
    }
}

void adapter_state_mark_lost(adapter_state *self, saved_order *order, status cause) {
    order->loss = cause;
    self->lost++;
}

static status take_records(adapter_state *self, str text) {
    arena pool = {0};
    state_records records;
    status error = state_file_parse(&records, &pool, text);
    VEC_EACH (record, &records) {
        adapter_state_put(self, record);
        adapter_state_find(self, record->name)->is_from_last_run = true;
    }
    VEC_FREE(&records);
    arena_free(&pool);
    return error;
}

/* Serving without the file is no way out: each name in it could then mean the folder of that name, or its section of
 * the config. */
static status read_file(adapter_state *self, const char *path) {
    if (access(path, F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR)) {
        return STATUS_OK;
    }
    strbuf text = {0};
    status cause = file_read_text(&text, path, MAX_FILE_BYTES);
    cause = cause ? cause : take_records(self, strbuf_view(&text));
    strbuf_free(&text);
    if (!cause) {
        return STATUS_OK;
    }
    const char *fault = "is damaged", *remedy = "Restore it from a backup";
    if (cause->code == STATUS_UNSUPPORTED) {
        fault = "is from a later release";
        remedy = "Run that release";
    } else if (cause->code == STATUS_IO) {
        fault = "cannot be read";
        remedy = "Let the daemon's user read it, or set another server.state_directory";
    }
    status error = status_fail(cause->code,
                               "the state file %s %s: %s. %s, or delete it and load the API's adapters again before "
                               "clients use their names",
                               path, fault, cause->message, remedy);
    status_free(cause);
    return error;
}

status adapter_state_open(adapter_state *out, const config *settings, int port) {
    *out = (adapter_state){0};
    TRY(state_folder_open(&out->folder, settings, port));
    char *path = out->folder.path ? str_format("%s/" STATE_FILE_NAME, out->folder.path) : NULL;
    status error = path ? read_file(out, path) : STATUS_OK;
    free(path);
    TRY(error);
    status unwritable = state_folder_check_writable(&out->folder);
    if (unwritable) {
        log_warning("%s. Loading and unloading adapters will be refused; restart with a server.state_directory that "
                    "the daemon can write to",
                    unwritable->message);
    } else {
        log_info("the API's loads and unloads are kept in %s", out->folder.path);
    }
    status_free(unwritable);
    return STATUS_OK;
}

void adapter_state_close(adapter_state *self) {
    VEC_EACH (order, &self->orders) {
        free_order(*order);
    }
    VEC_FREE(&self->orders);
    map_free(&self->by_name);
    state_folder_close(&self->folder);
}

void adapter_state_draft(const adapter_state *self, strbuf *lines, const state_record *change) {
    const saved_order *replaced = change ? adapter_state_find(self, change->name) : NULL;
    VEC_EACH (order, &self->orders) {
        strbuf_add(lines, *order == replaced ? STR("") : strbuf_view(&(*order)->line));
    }
    if (change && leaves_a_trace(change)) {
        state_file_add_line(lines, change);
    }
}

status adapter_state_write(const adapter_state *self, str lines) {
    strbuf text = {0};
    state_file_write(&text, lines);
    status error = state_folder_replace(&self->folder, STATE_FILE_NAME, strbuf_view(&text));
    strbuf_free(&text);
    if (error) {
        log_error("%s", error->message);
    }
    return error;
}

void adapter_state_flush(adapter_state *self) {
    if (self->is_dirty) {
        strbuf lines = {0};
        adapter_state_draft(self, &lines, NULL);
        status error = adapter_state_write(self, strbuf_view(&lines));
        self->is_dirty = error;
        status_free(error);
        strbuf_free(&lines);
    }
}
