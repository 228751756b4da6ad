#include "daemon/front/adapters/state_file.h"

#include <inttypes.h>
#include <sodium.h>
#include <string.h>

#include "lib/api/limits.h"
#include "lib/base/json.h"

enum { VERSION = 1, HASH_BYTES = 32, MAX_VALUES = 1 << 22 };

_Static_assert(sizeof(key_digest) == HASH_BYTES && (int)PACKED_HASH_BYTES == (int)HASH_BYTES, "the format's hashes");

bool state_record_covers_companions(const state_record *record) {
    return !sodium_is_zero(record->hashes.companions, HASH_BYTES);
}

/* Writing. */

static void add_text(strbuf *out, const char *key, const char *text) {
    if (text) {
        strbuf_printf(out, ", \"%s\": ", key);
        json_write_string(out, str_of(text));
    }
}

static void add_hash(strbuf *out, const char *key, const uint8_t hash[HASH_BYTES]) {
    char digits[2 * HASH_BYTES + 1];
    add_text(out, key, sodium_bin2hex(digits, sizeof digits, hash, HASH_BYTES));
}

void state_file_add_line(strbuf *lines, const state_record *record) {
    strbuf_printf(lines, ",\n{\"state\": \"%s\"", record->path ? "loaded" : "unloaded");
    add_text(lines, "name", record->name);
    add_text(lines, "path", record->path);
    add_text(lines, "overrides", record->overrides);
    strbuf_printf(lines, ", \"time\": %" PRId64, record->time);
    if (!sodium_is_zero(record->key.bytes, HASH_BYTES)) {
        add_hash(lines, "key_hash", record->key.bytes);
    }
    if (record->path) {
        add_hash(lines, "config_hash", record->hashes.config);
        add_hash(lines, "weights_hash", record->hashes.weights);
    }
    if (record->path && state_record_covers_companions(record)) {
        add_hash(lines, "tokenizer_hash", record->hashes.companions);
    }
    strbuf_add_char(lines, '}');
}

static void hash_text(uint8_t out[HASH_BYTES], str text) {
    crypto_generichash(out, HASH_BYTES, (const unsigned char *)text.ptr, text.len, NULL, 0);
}

void state_file_write(strbuf *out, str lines) {
    strbuf_printf(out, "{\"version\": %d, \"adapters\": [", VERSION);
    strbuf_add(out, str_slice(lines, MIN_OF(lines.len, strlen(",")), lines.len));
    strbuf_add_char(out, '\n');
    uint8_t checksum[HASH_BYTES];
    hash_text(checksum, strbuf_view(out));
    strbuf_add_char(out, ']');
    add_hash(out, "checksum", checksum);
    strbuf_add(out, STR("}\n"));
}

/* Reading. The next two accept a member that is absent. */

static bool read_text(const char **out, const json *object, const char *key) {
    const json *value = json_get(object, key);
    *out = json_is(value, JSON_STRING) ? value->text.ptr : NULL;
    return !value || (*out && value->text.len > 0 && strlen(*out) == value->text.len);
}

static bool read_hash(uint8_t out[HASH_BYTES], const json *object, const char *key) {
    const json *value = json_get(object, key);
    return !value || (value->type == JSON_STRING && value->text.len == (size_t)2 * HASH_BYTES &&
                      sodium_hex2bin(out, HASH_BYTES, value->text.ptr, value->text.len, NULL, NULL, NULL) == 0);
}

static bool read_record(state_record *out, const json *object) {
    const json *time = json_get(object, "time"), *state = json_get(object, "state");
    *out = (state_record){.time = json_is(time, JSON_INTEGER) ? time->integer : -1};
    bool is_well_typed = read_text(&out->name, object, "name") && read_text(&out->path, object, "path") &&
                         read_text(&out->overrides, object, "overrides") &&
                         read_hash(out->key.bytes, object, "key_hash") &&
                         read_hash(out->hashes.config, object, "config_hash") &&
                         read_hash(out->hashes.weights, object, "weights_hash") &&
                         read_hash(out->hashes.companions, object, "tokenizer_hash");
    if (!is_well_typed || out->time < 0 || !out->name || strlen(out->name) > API_MAX_ADAPTER_NAME_BYTES) {
        return false;
    }
    if (json_is_text(state, "unloaded")) {
        return !out->path && out->overrides;
    }
    return json_is_text(state, "loaded") && out->path && json_get(object, "config_hash") &&
           json_get(object, "weights_hash");
}

/* One wrong bit in a name leaves good JSON, and would hand the true name to a folder that happens to have it. */
static bool has_right_checksum(const json *root, str text) {
    str whole = str_trim(text);
    const char *last_line = memrchr(whole.ptr, '\n', whole.len);
    uint8_t stated[HASH_BYTES] = {0}, found[HASH_BYTES];
    hash_text(found, (str){text.ptr, last_line ? (size_t)(last_line + 1 - text.ptr) : 0});
    return last_line && read_hash(stated, root, "checksum") && memcmp(stated, found, HASH_BYTES) == 0;
}

status state_file_parse(state_records *out, arena *pool, str text) {
    *out = (state_records){0};
    const json *root = NULL;
    TRY(json_parse(&root, pool, text, MAX_VALUES));
    const json *version = json_get(root, "version"), *adapters = json_get(root, "adapters");
    if (json_is(version, JSON_INTEGER) && version->integer > VERSION) {
        return status_fail(STATUS_UNSUPPORTED, "it has version %" PRId64 ", and this release knows only up to %d",
                           version->integer, VERSION);
    }
    if (!json_is(version, JSON_INTEGER) || version->integer < 1 || !json_is(adapters, JSON_ARRAY)) {
        return status_fail(STATUS_INVALID, "it lacks its version or its list of adapters");
    }
    if (!has_right_checksum(root, text)) {
        return status_fail(STATUS_INVALID, "its checksum does not match");
    }
    JSON_EACH (object, adapters) {
        state_record record;
        if (!read_record(&record, object)) {
            return status_fail(STATUS_INVALID, "adapter %zu of its list lacks a field, or has a bad one",
                               out->count + 1);
        }
        VEC_PUSH(out, record);
    }
    return STATUS_OK;
}
