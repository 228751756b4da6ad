#include "daemon/front/adapters/configured.h"

#include <malloc.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "daemon/front/access/caller.h"
#include "daemon/systemd/notify.h"
#include "lib/base/file.h"
#include "lib/base/json.h"

const applied_section *configured_find(const configured_adapters *self, const char *name) {
    return map_get(&self->sections, str_of(name));
}

/* Reading, on a worker thread. */

/* What was a folder stays one. Once deleted it would read as a hub id, and a stranger's adapter could take the name. */
static bool is_folder(const config_adapter *wanted, const applied_section *known) {
    char *absolute = file_absolute_path(wanted->as_folder);
    bool was_folder = known && strcmp(known->path, absolute) == 0;
    free(absolute);
    return was_folder || access(wanted->as_folder, F_OK) == 0;
}

/* An adapter that has not changed is not read, or if it was only touched, not kept. So a reload needs memory for what
 * is new, and for one adapter more. */
static status read_section_of(read_section *out, const configured_adapters *self, config_adapter wanted) {
    const applied_section *known = configured_find(self, wanted.name);
    if (is_folder(&wanted, known)) {
        *out = (read_section){.path = file_absolute_path(wanted.as_folder)};
        wanted.path = wanted.as_folder;
    } else {
        *out = (read_section){.path = str_copy(str_of(wanted.path))};
    }
    known = known && strcmp(known->path, out->path) == 0 ? known : NULL;
    TRY(adapter_read_configured(&out->content, &self->reader, &wanted, known ? &known->stamp : NULL));
    if (known && memcmp(known->identity, out->content.identity, PACKED_HASH_BYTES) == 0) {
        adapter_content_free(&out->content);
    }
    return STATUS_OK;
}

static status read_sections(configured_adapters *self, const config *settings) {
    VEC_EACH (wanted, &settings->adapters) {
        notify_progress("Reading adapter %s", wanted->name);
        read_section section;
        status error = read_section_of(&section, self, *wanted);
        VEC_PUSH(&self->fresh, section);
        TRY(error);
    }
    return STATUS_OK;
}

status configured_read(configured_adapters *self, const config *next, const served_model *base,
                       const atomic_bool *cancelled) {
    self->reader.model = base;
    self->reader.cancelled = cancelled;
    status error = read_sections(self, next);
    if (error) {
        configured_discard(self);
    }
    malloc_trim(0);
    return error;
}

/* The state holds a path as JSON does, with U+FFFD for bytes that are not UTF-8. */
static bool is_stored_as(const char *path, const char *stored) {
    strbuf one = {0}, other = {0};
    json_write_string(&one, str_of(path));
    json_write_string(&other, str_of(stored));
    bool same = str_equal(strbuf_view(&one), strbuf_view(&other));
    strbuf_free(&one);
    strbuf_free(&other);
    return same;
}

/* The config may have been edited while the daemon was down. A section that is new, or has another path, is later than
 * any order for its name. Other files under the same path are no such word from the operator. */
static void reconcile_orders(configured_adapters *self, const config *settings) {
    adapter_state *state = &self->state;
    map overridden = {0};
    for (size_t index = 0; index < self->fresh.count; index++) {
        const char *name = settings->adapters.items[index].name;
        saved_order *order = adapter_state_find(state, name);
        if (order && order->record.overrides && is_stored_as(self->fresh.items[index].path, order->record.overrides)) {
            log_info("[adapter.%s] stays as the API has %s it", name, order->record.path ? "replaced" : "unloaded");
            map_put(&overridden, str_of(name), order);
        } else if (order) {
            log_info("[adapter.%s] is new or has a new path, and so replaces what the API made of that name", name);
            adapter_state_forget(state, name);
            state->is_dirty = true;
        }
    }
    for (size_t index = state->orders.count; index-- > 0;) {
        saved_order *order = state->orders.items[index];
        if (order->record.overrides && !map_get(&overridden, str_of(order->record.name))) {
            adapter_state_drop_override(state, order);
            state->is_dirty = true;
        }
    }
    map_free(&overridden);
    adapter_state_flush(state);
}

static status read_order_again(adapter_content *out, configured_adapters *self, saved_order *order, size_t held_bytes) {
    const state_record *record = &order->record;
    const config *settings = self->reader.settings;
    if (config_is_model_name(settings, record->name)) {
        return status_fail(STATUS_INVALID, "adapter \"%s\": that is now a name of the model itself", record->name);
    }
    peft_hashes found;
    TRY(adapter_read_confined(out, &self->reader, record->name, record->path, &found));
    /* A release that ignored the files beside an adapter has recorded nothing of them, so they count from now on. */
    peft_hashes recorded = record->hashes;
    if (!state_record_covers_companions(record)) {
        memcpy(recorded.companions, found.companions, sizeof found.companions);
    }
    if (memcmp(&found, &recorded, sizeof found) != 0) {
        return status_fail(STATUS_INVALID, "adapter \"%s\": the files in %s are not those that were loaded",
                           record->name, record->path);
    }
    if (held_bytes + out->packed.size > self->reader.host_bytes) {
        return status_fail(STATUS_LIMIT, "adapter \"%s\": it no longer fits lora.host_memory_mb", record->name);
    }
    adapter_state_complete_hashes(&self->state, order, &found);
    return STATUS_OK;
}

static void restore_orders(configured_adapters *self, const config *settings) {
    size_t held_bytes = 0;
    for (size_t index = 0; index < self->fresh.count; index++) {
        bool serves = !adapter_state_find(&self->state, settings->adapters.items[index].name);
        held_bytes += serves ? self->fresh.items[index].content.packed.size : 0;
    }
    VEC_EACH (order, &self->state.orders) {
        const state_record *record = &(*order)->record;
        adapter_content content = {0};
        notify_progress("Reading adapter %s", record->name);
        status error = record->path ? read_order_again(&content, self, *order, held_bytes) : STATUS_OK;
        if (error) {
            log_error("%s. Requests for it fail until it is loaded again, or unloaded", error->message);
            adapter_state_mark_lost(&self->state, *order, error);
            adapter_content_free(&content);
        }
        held_bytes += content.packed.size;
        VEC_PUSH(&self->restored, content);
    }
    adapter_state_flush(&self->state);
}

/* Nothing remembers across a restart that a path was a folder, so only its spelling can say so. */
static void warn_of_ambiguous_path(const configured_adapters *self, const config *settings) {
    for (size_t index = 0; index < self->fresh.count; index++) {
        const config_adapter *wanted = &settings->adapters.items[index];
        if (wanted->is_spelt_as_id && *self->fresh.items[index].path == '/') {
            log_warning("the path of [adapter.%s] is a folder, but would be read as a hub id if its parent were gone; "
                        "begin such paths with ./",
                        wanted->name);
            return;
        }
    }
}

status configured_open(configured_adapters *self, const config *settings, const served_model *model,
                       const placement *ranks, const net_address *bound) {
    TRY(adapter_reader_init(&self->reader, settings, model, ranks));
    TRY(settings->lora.directory ? adapter_state_open(&self->state, settings, bound->port) : STATUS_OK);
    TRY(read_sections(self, settings));
    warn_of_ambiguous_path(self, settings);
    reconcile_orders(self, settings);
    restore_orders(self, settings);
    return STATUS_OK;
}

/* Applying, on the loop's thread. */

static void forget_sections(configured_adapters *self) {
    applied_section *section;
    for (size_t cursor = 0; (section = map_next(&self->sections, &cursor));) {
        free(section->path);
        free(section);
    }
    map_free(&self->sections);
}

/* An adapter that the API has loaded over a section stays when the section goes. */
static void remove_sections(configured_adapters *self, const config *next) {
    map kept = {0};
    VEC_EACH (wanted, &next->adapters) {
        applied_section *known = map_remove(&self->sections, str_of(wanted->name));
        if (known) {
            map_put(&kept, str_of(known->name), known);
        }
    }
    applied_section *dropped;
    for (size_t cursor = 0; (dropped = map_next(&self->sections, &cursor));) {
        adapter *listed = registry_find(self->adapters, str_of(dropped->name));
        if (listed && listed->source == ADAPTER_FROM_CONFIG) {
            log_info("unloaded adapter \"%s\"", listed->name);
            registry_remove(self->adapters, listed);
        }
        saved_order *order = adapter_state_find(&self->state, dropped->name);
        if (order) {
            adapter_state_drop_override(&self->state, order);
            self->state.is_dirty = true;
        }
    }
    forget_sections(self);
    self->sections = kept;
}

/* Returns whether the section is new or has changed. */
static bool note_section(configured_adapters *self, const char *name, const read_section *fresh) {
    applied_section *known = map_get(&self->sections, str_of(name));
    if (!known) {
        known = mem_alloc(1, sizeof *known + strlen(name) + 1);
        memcpy(known->name, name, strlen(name) + 1);
        map_put(&self->sections, str_of(name), known);
    }
    known->stamp = fresh->content.stamp;
    if (!fresh->content.packed.bytes) {
        return false;
    }
    free(known->path);
    known->path = str_copy(str_of(fresh->path));
    memcpy(known->identity, fresh->content.identity, PACKED_HASH_BYTES);
    return true;
}

static void serve_section(configured_adapters *self, const config_adapter *wanted, adapter_content *content) {
    registry_add(self->adapters, (adapter_origin){wanted->name, wanted->path, ADAPTER_FROM_CONFIG, 0, time(NULL)},
                 content);
    log_info("loaded adapter \"%s\" from %s", wanted->name, wanted->path);
}

void configured_start(configured_adapters *self, uv_loop_t *loop, registry *adapters) {
    self->adapters = adapters;
    adapters->loop = loop;
    adapters->pool_units = self->reader.pool_units;
    for (size_t index = 0; index < self->fresh.count; index++) {
        const config_adapter *wanted = &self->reader.settings->adapters.items[index];
        note_section(self, wanted->name, &self->fresh.items[index]);
        if (!adapter_state_find(&self->state, wanted->name)) {
            serve_section(self, wanted, &self->fresh.items[index].content);
        }
    }
    for (size_t index = 0; index < self->restored.count; index++) {
        const state_record *record = &self->state.orders.items[index]->record;
        if (self->restored.items[index].packed.bytes) {
            uint64_t tenant = caller_tenant(&(caller){.key = record->key});
            registry_add(adapters, (adapter_origin){record->name, record->path, ADAPTER_FROM_API, tenant, record->time},
                         &self->restored.items[index]);
            log_info("loaded adapter \"%s\" from %s, as before the restart", record->name, record->path);
        }
    }
    configured_discard(self);
}

bool configured_draft(const configured_adapters *self, const config *next, strbuf *lines) {
    map overruled = {0};
    for (size_t index = 0; index < self->fresh.count; index++) {
        saved_order *order = adapter_state_find(&self->state, next->adapters.items[index].name);
        if (order && self->fresh.items[index].content.packed.bytes) {
            map_put(&overruled, str_of(order->record.name), order);
        }
    }
    bool overrules = overruled.count > 0;
    for (size_t index = 0; overrules && index < self->state.orders.count; index++) {
        const saved_order *order = self->state.orders.items[index];
        strbuf_add(lines, map_get(&overruled, str_of(order->record.name)) ? STR("") : strbuf_view(&order->line));
    }
    map_free(&overruled);
    return overrules;
}

void configured_apply(configured_adapters *self, const config *next) {
    remove_sections(self, next);
    for (size_t index = 0; index < self->fresh.count; index++) {
        const config_adapter *wanted = &next->adapters.items[index];
        if (note_section(self, wanted->name, &self->fresh.items[index])) {
            self->state.is_dirty |= adapter_state_find(&self->state, wanted->name) != NULL;
            adapter_state_forget(&self->state, wanted->name);
            serve_section(self, wanted, &self->fresh.items[index].content);
        }
    }
    configured_discard(self);
    if (self->state.is_dirty && self->state_changed) {
        self->state_changed(self->context);
    }
}

void configured_discard(configured_adapters *self) {
    VEC_EACH (section, &self->fresh) {
        adapter_content_free(&section->content);
        free(section->path);
    }
    VEC_FREE(&self->fresh);
    VEC_EACH (content, &self->restored) {
        adapter_content_free(content);
    }
    VEC_FREE(&self->restored);
}

void configured_free(configured_adapters *self) {
    configured_discard(self);
    forget_sections(self);
    adapter_state_flush(&self->state);
    adapter_state_close(&self->state);
    adapter_reader_free(&self->reader);
}
