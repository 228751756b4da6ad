/* One parser for each type of configuration value. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "daemon/config/keys.h"

enum { MAX_LIST_ITEMS = 256, MAX_JSON_VALUES = 1 << 16 };

_Static_assert(sizeof(config_backend) == sizeof(int) && sizeof(log_level) == sizeof(int), "a choice is an int");

const char *config_keep(arena *pool, str text) {
    return keep_text(pool, text).ptr;
}

static bool is_enclosed(str text, char first, char last) {
    return text.len >= 2 && text.ptr[0] == first && text.ptr[text.len - 1] == last;
}

static str inside(str text) {
    return str_trim(str_slice(text, 1, text.len - 1));
}

str config_unquote(str text) {
    text = str_trim(text);
    if (!is_enclosed(text, '"', '"') && !is_enclosed(text, '\'', '\'')) {
        return text;
    }
    /* "a", "b" is a list of quoted items, but "{"a": 1}" is a quoted object. */
    str inner = inside(text);
    return is_enclosed(inner, '{', '}') || !memchr(inner.ptr, text.ptr[0], inner.len) ? inner : text;
}

/* Free text has no syntax that would catch a stray quote, so it would silently become part of a name. */
static status check_quotes(str text) {
    static const char *const quotes[] = {"\"", "'", "“", "”", "„", "‘", "’"};
    for (size_t index = 0; index < COUNT_OF(quotes); index++) {
        if (str_starts_with(text, str_of(quotes[index])) || str_ends_with(text, str_of(quotes[index]))) {
            return status_fail(STATUS_INVALID, "stray %s; quote a value with a pair of plain quotes, or not at all",
                               quotes[index]);
        }
    }
    return STATUS_OK;
}

status config_parse_text(void *field, const config_value *value) {
    TRY(check_quotes(value->text));
    *(const char **)field = config_keep(value->pool, value->text);
    return STATUS_OK;
}

static const char *join_path(arena *pool, const char *folder, str rest) {
    char *joined = str_format("%s/%.*s", folder, STR_ARG(rest));
    const char *kept = config_keep(pool, str_of(joined));
    free(joined);
    return kept;
}

status config_parse_path(void *field, const config_value *value) {
    const char **path = field;
    str text = value->text;
    TRY(config_parse_text(field, value));
    if (str_is(text, "~") || str_starts_with(text, STR("~/"))) {
        const char *home = getenv("HOME");
        if (!home || !*home) {
            return status_fail(STATUS_INVALID, "HOME is not set, so ~ means nothing; write the whole path");
        }
        *path = join_path(value->pool, home, str_slice(text, MIN_OF(text.len, 2), text.len));
    } else if (value->folder && text.ptr[0] != '/') {
        *path = join_path(value->pool, value->folder, text);
    }
    return STATUS_OK;
}

status config_parse_model(void *field, const config_value *value) {
    const char **path = field;
    TRY(config_parse_path(field, value));
    const char *written = config_keep(value->pool, value->text);
    size_t id_length = strcspn(written, "@"); /* an adapter's revision may follow, with slashes of its own */
    bool may_be_hub_id =
        isalnum((unsigned char)written[0]) && memchr(written, '/', id_length) == memrchr(written, '/', id_length);
    if (may_be_hub_id && access(*path, F_OK) != 0) {
        *path = written;
    }
    return STATUS_OK;
}

/* Items are separated by commas. Each may be quoted, and the list may stand in brackets. */
static status split_list(str *items, size_t *count, size_t most, str text) {
    text = is_enclosed(text, '[', ']') ? inside(text) : text;
    *count = 0;
    do {
        if (*count == most) {
            return status_fail(STATUS_LIMIT, "a list may have at most %zu items", most);
        }
        const char *comma = memchr(text.ptr, ',', text.len);
        size_t end = comma ? (size_t)(comma - text.ptr) : text.len;
        items[*count] = config_unquote(str_slice(text, 0, end));
        if (items[(*count)++].len == 0) {
            return status_fail(STATUS_INVALID, "item %zu of the list is empty", *count);
        }
        text = str_slice(text, comma ? end + 1 : end, text.len);
    } while (text.len > 0);
    return STATUS_OK;
}

status config_parse_names(void *field, const config_value *value) {
    str items[MAX_LIST_ITEMS];
    size_t count;
    TRY(split_list(items, &count, COUNT_OF(items), value->text));
    const char **names = arena_alloc(value->pool, count, sizeof *names);
    for (size_t index = 0; index < count; index++) {
        TRY(check_quotes(items[index]));
        for (size_t earlier = 0; earlier < index; earlier++) {
            if (str_equal(items[earlier], items[index])) {
                return status_fail(STATUS_INVALID, "items %zu and %zu are the same", earlier + 1, index + 1);
            }
        }
        names[index] = config_keep(value->pool, items[index]);
    }
    *(config_names *)field = (config_names){names, count};
    return STATUS_OK;
}

/* As a browser spells it in its Origin header: in lower case, and without a final slash or the scheme's own port. */
static status read_origin(const char **out, arena *pool, str text) {
    char *origin = arena_format(pool, "%.*s", (int)(text.len - str_ends_with(text, STR("/"))), text.ptr);
    for (char *letter = origin; *letter; letter++) {
        *letter = (char)tolower((unsigned char)*letter);
    }
    const char *host = origin + strspn(origin, "abcdefghijklmnopqrstuvwxyz0123456789+-.");
    bool has_scheme = host > origin && str_starts_with(str_of(host), STR("://"));
    host += has_scheme ? strlen("://") : 0;
    bool has_host = *host && *host != ':' && !host[strspn(host, "abcdefghijklmnopqrstuvwxyz0123456789-._:[]")];
    if (!str_is(text, "*") && !(has_scheme && has_host)) {
        return status_fail(STATUS_INVALID,
                           "\"%.*s\" is no origin. Give a scheme, a host in ASCII and any port, such as "
                           "https://app.example.com:8443, with no path and no wildcard",
                           STR_ARG(str_excerpt(text, CONFIG_QUOTED_BYTES)));
    }
    str whole = str_of(origin);
    if ((str_starts_with(whole, STR("http:")) && str_ends_with(whole, STR(":80"))) ||
        (str_starts_with(whole, STR("https:")) && str_ends_with(whole, STR(":443")))) {
        *strrchr(origin, ':') = '\0';
    }
    *out = origin;
    return STATUS_OK;
}

status config_parse_origins(void *field, const config_value *value) {
    str items[MAX_LIST_ITEMS];
    size_t count;
    TRY(split_list(items, &count, COUNT_OF(items), value->text));
    const char **origins = arena_alloc(value->pool, count, sizeof *origins);
    for (size_t index = 0; index < count; index++) {
        TRY(check_quotes(items[index]));
        TRY(read_origin(&origins[index], value->pool, items[index]));
    }
    *(config_names *)field = (config_names){origins, count};
    return STATUS_OK;
}

static bool read_integer(int32_t *out, str digits, int32_t least, int32_t most) {
    int64_t number = 0;
    for (size_t at = 0; at < digits.len; at++) {
        number = number * 10 + (digits.ptr[at] - '0');
        if (!isdigit((unsigned char)digits.ptr[at]) || number > most) {
            return false;
        }
    }
    *out = (int32_t)number;
    return digits.len > 0 && number >= least;
}

status config_parse_integer(void *field, const config_value *value) {
    const config_key *key = value->key;
    if (!read_integer(field, value->text, key->least, key->most)) {
        return status_fail(STATUS_INVALID, "expected a whole number from %d to %d, in digits alone", key->least,
                           key->most);
    }
    return STATUS_OK;
}

status config_parse_share(void *field, const config_value *value) {
    const char *text = config_keep(value->pool, value->text);
    char *end;
    float share = strtof(text, &end);
    if (*end || text[strspn(text, "0123456789.")] || share <= 0 || share > 1) {
        return status_fail(STATUS_INVALID, "expected a fraction above 0 and up to 1, such as 0.5 for half");
    }
    *(float *)field = share;
    return STATUS_OK;
}

status config_parse_devices(void *field, const config_value *value) {
    config_devices *devices = field;
    str items[CONFIG_MAX_RANKS];
    size_t count;
    TRY(split_list(items, &count, COUNT_OF(items), value->text));
    for (size_t index = 0; index < count; index++) {
        if (!read_integer(&devices->items[index], items[index], 0, value->key->most)) {
            return status_fail(STATUS_INVALID, "expected GPU numbers from 0 to %d with commas between, such as 0,1",
                               value->key->most);
        }
    }
    devices->count = (int32_t)count;
    return STATUS_OK;
}

/* -1 if it is none of them. */
static int find_choice(str text, const char *const *choices) {
    for (int index = 0; choices[index]; index++) {
        if (text.len == strlen(choices[index]) && strncasecmp(text.ptr, choices[index], text.len) == 0) {
            return index;
        }
    }
    return -1;
}

status config_parse_boolean(void *field, const config_value *value) {
    static const char *const pairs[] = {"false", "true", "no", "yes", "off", "on", "0", "1", NULL};
    int index = find_choice(value->text, pairs);
    if (index < 0) {
        return status_fail(STATUS_INVALID, "expected true or false");
    }
    *(bool *)field = index % 2;
    return STATUS_OK;
}

status config_parse_choice(void *field, const config_value *value) {
    const char *const *choices = value->key->choices;
    int index = find_choice(value->text, choices);
    if (index >= 0) {
        memcpy(field, &index, sizeof index);
        return STATUS_OK;
    }
    strbuf list = {0};
    for (const char *const *choice = choices; *choice; choice++) {
        strbuf_printf(&list, "%s%s", choice == choices ? "" : choice[1] ? ", " : " or ", *choice);
    }
    status error =
        status_fail(STATUS_INVALID, "expected %s; the nearest is %s", list.ptr, config_nearest(value->text, choices));
    strbuf_free(&list);
    return error;
}

static bool is_host(str host, const char *punctuation) {
    for (size_t at = 0; at < host.len; at++) {
        if (!isalnum((unsigned char)host.ptr[at]) && !strchr(punctuation, host.ptr[at])) {
            return false;
        }
    }
    return host.len > 0;
}

status config_parse_address(void *field, const config_value *value) {
    config_address *address = field;
    str text = value->text;
    const char *colon = memrchr(text.ptr, ':', text.len);
    str host = str_slice(text, 0, colon ? (size_t)(colon - text.ptr) : 0);
    str port = str_slice(text, host.len + 1, text.len);
    bool bracketed = is_enclosed(host, '[', ']');
    host = bracketed ? inside(host) : host;
    if (!is_host(host, bracketed ? ".-_:%" : ".-_")) {
        return status_fail(STATUS_INVALID, "expected HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000");
    }
    if (!read_integer(&address->port, port, 0, UINT16_MAX)) {
        return status_fail(STATUS_INVALID, "expected a port from 0 to %d after the colon", UINT16_MAX);
    }
    address->host = config_keep(value->pool, host);
    return STATUS_OK;
}

status config_parse_json(void *field, const config_value *value) {
    config_json *parsed = field;
    parsed->text = config_keep(value->pool, value->text);
    TRY(status_context(json_parse(&parsed->object, value->pool, str_of(parsed->text), MAX_JSON_VALUES),
                       "expected a JSON object on one line"));
    if (!json_is(parsed->object, JSON_OBJECT)) {
        return status_fail(STATUS_INVALID, "expected a JSON object, not %s", json_type_name(parsed->object->type));
    }
    return STATUS_OK;
}
