#include "lib/hub/settings.h"

#include <ctype.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/log.h"

enum { DEFAULT_TIMEOUT_SECONDS = 10, MAX_TIMEOUT_SECONDS = 3600, MAX_TOKEN_BYTES = 8192 };

/* An empty variable counts as unset. */
static const char *variable(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static bool is_on(const char *name) {
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        if (strcasecmp(variable(name, ""), spellings[i]) == 0) {
            return true;
        }
    }
    return false;
}

const char *hub_expand_home(arena *pool, const char *path) {
    if (path[0] != '~' || (path[1] != '/' && path[1] != '\0')) {
        return path;
    }
    const char *home = variable("HOME", NULL);
    if (!home) {
        const struct passwd *user = getpwuid(getuid());
        home = user ? user->pw_dir : "";
    }
    return arena_format(pool, "%s%s", home, path + 1);
}

static status read_timeout(long *seconds, const char *name) {
    const char *text = variable(name, "0");
    char *end = NULL;
    long value = strtol(text, &end, 10);
    if (*end || value < 0) {
        return status_fail(STATUS_INVALID, "%s is \"%s\", but must be a whole number of seconds", name, text);
    }
    *seconds = value ? MIN_OF(value, MAX_TIMEOUT_SECONDS) : DEFAULT_TIMEOUT_SECONDS;
    return STATUS_OK;
}

/* The token goes into a header, and never into a message. */
static status set_token(hub_settings *settings, arena *pool, str token, const char *source) {
    token = str_trim(token);
    for (size_t i = 0; i < token.len; i++) {
        if (!isgraph((unsigned char)token.ptr[i])) {
            return status_fail(STATUS_INVALID, "the token in %s must be one word of ASCII", source);
        }
    }
    if (token.len) {
        settings->token = arena_format(pool, "%.*s", STR_ARG(token));
        settings->token_source = source;
    }
    return STATUS_OK;
}

static status read_token(hub_settings *settings, arena *pool, const char *path) {
    static const char *const names[] = {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"};
    for (size_t i = 0; i < COUNT_OF(names) && !settings->token; i++) {
        TRY(set_token(settings, pool, str_of(variable(names[i], "")), names[i]));
    }
    if (settings->token) {
        return STATUS_OK;
    }
    strbuf text = {0};
    status error = file_read_text(&text, path, MAX_TOKEN_BYTES);
    /* In a shared cache the login may be another user's, and public models need none. */
    if (error && error->code != STATUS_NOT_FOUND) {
        log_warning("going on without the saved login: %s", error->message);
    }
    status_free(error);
    error = set_token(settings, pool, strbuf_view(&text), path);
    strbuf_free(&text);
    return error;
}

static const char *read_endpoint(arena *pool) {
    str endpoint = str_of(variable("HF_ENDPOINT", "https://huggingface.co"));
    while (str_ends_with(endpoint, STR("/"))) {
        endpoint.len--;
    }
    return arena_format(pool, "%.*s", STR_ARG(endpoint));
}

status hub_settings_read(hub_settings *out, arena *pool) {
    const char *home =
        variable("HF_HOME", arena_format(pool, "%s/huggingface", variable("XDG_CACHE_HOME", "~/.cache")));
    const char *cache = variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", arena_format(pool, "%s/hub", home)));
    const char *token_path = variable("HF_TOKEN_PATH", arena_format(pool, "%s/token", home));
    *out = (hub_settings){
        .cache = hub_expand_home(pool, cache),
        .endpoint = read_endpoint(pool),
        .ca_file = variable("SSL_CERT_FILE", variable("REQUESTS_CA_BUNDLE", variable("CURL_CA_BUNDLE", NULL))),
        .ca_folder = variable("SSL_CERT_DIR", NULL),
        .offline = is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
        .show_progress = !is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
    };
    TRY(read_timeout(&out->metadata_timeout_seconds, "HF_HUB_ETAG_TIMEOUT"));
    TRY(read_timeout(&out->stall_timeout_seconds, "HF_HUB_DOWNLOAD_TIMEOUT"));
    if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
        return STATUS_OK;
    }
    return read_token(out, pool, hub_expand_home(pool, token_path));
}
