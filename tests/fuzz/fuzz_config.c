/* The input is one --set a line, then perhaps lockstep.ini and a file of keys, named keys. Each file is read again as
 * Windows saves it, and must give the same. */
#include <sodium.h>
#include <string.h>

#include "daemon/config/keys.h"
#include "daemon/front/access/keys.h"
#include "lib/base/log.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_SETTINGS = 16 };

static void write_for_windows(const char *name, str content) {
    strbuf saved = {0};
    bool marked = str_starts_with(content, STR(UTF8_BYTE_ORDER_MARK));
    strbuf_add(&saved, marked ? STR("") : STR(UTF8_BYTE_ORDER_MARK));
    for (size_t at = 0; at < content.len; at++) {
        if (content.ptr[at] == '\n' && (at == 0 || content.ptr[at - 1] != '\r')) {
            strbuf_add_char(&saved, '\r');
        }
        strbuf_add_char(&saved, content.ptr[at]);
    }
    fuzz_write_file(name, strbuf_view(&saved));
    strbuf_free(&saved);
}

static void check_values(const config *settings) {
    for (const config_key *key = config_keys; key < config_keys + config_key_count; key++) {
        const void *field = (const char *)settings + key->offset;
        if (key->parse == config_parse_integer) {
            int32_t value = *(const int32_t *)field;
            FUZZ_CHECK((value >= key->least && value <= key->most) || (value == 0 && !key->fallback));
        } else if (key->parse == config_parse_text || key->parse == config_parse_path) {
            const char *text = *(const char *const *)field;
            FUZZ_CHECK(!text || (*text && fuzz_is_utf8(str_of(text))));
        }
    }
    FUZZ_CHECK(settings->model.path && settings->model.names.count > 0);
    FUZZ_CHECK(settings->server.api_key_file || settings->server.allow_anonymous ||
               config_is_loopback(settings->server.listen.host));
    FUZZ_CHECK(settings->world.tensor_parallel * settings->engine.pipeline_parallel * settings->world.replicas <=
               CONFIG_MAX_RANKS);
    FUZZ_CHECK(settings->engine.memory_share >= 0 && settings->engine.memory_share <= 1);
    FUZZ_CHECK(settings->world.node_rank < settings->world.nodes);
}

/* A message may quote an option that is not UTF-8. The log escapes that. */
static bool loads(config *out, const config_sources *sources, bool is_text) {
    status error = config_load(out, sources);
    bool loaded = !error;
    if (is_text) {
        fuzz_ok(error);
    } else {
        status_free(error);
    }
    return loaded;
}

static void check_config(str input, str options) {
    arena pool = {0};
    const char *settings[MAX_SETTINGS];
    config_sources sources = {.settings = settings};
    sources.file = fuzz_has_file("lockstep.ini") ? arena_format(&pool, "%s", fuzz_path("lockstep.ini")) : NULL;
    bool is_text = fuzz_is_utf8(options);
    while (options.len && sources.setting_count < MAX_SETTINGS) {
        settings[sources.setting_count++] = config_keep(&pool, fuzz_take_line(&options));
    }
    config first, second;
    bool loaded = loads(&first, &sources, is_text);
    fuzz_unpack(input, write_for_windows);
    if (loaded) {
        check_values(&first);
        fuzz_require(config_reload(&second, &sources, &first));
        FUZZ_CHECK(second.adapters.count == first.adapters.count);
        config_free(&second);
        config_free(&first);
    } else {
        FUZZ_CHECK(!loads(&second, &sources, is_text));
    }
    arena_free(&pool);
}

static void check_keys(str input) {
    key_set first = {0}, second = {0};
    bool loaded = fuzz_ok(key_set_read(&first, fuzz_path("keys"), "api"));
    key_digest empty = key_digest_of(STR(""));
    FUZZ_CHECK((!loaded || first.by_digest.count > 0) && !key_set_find(&first, &empty));
    fuzz_unpack(input, write_for_windows);
    FUZZ_CHECK(fuzz_ok(key_set_read(&second, fuzz_path("keys"), "api")) == loaded);
    FUZZ_CHECK(!loaded || key_set_count_absent(&first, &second) + key_set_count_absent(&second, &first) == 0);
    key_set_free(&first);
    key_set_free(&second);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    FUZZ_CHECK(sodium_init() >= 0);
    log_setup("fuzz", LOG_LEVEL_ERROR); /* short keys draw a warning */
    str input = {(const char *)data, size}, options = fuzz_unpack(input, fuzz_write_file);
    if (fuzz_has_file("keys")) {
        check_keys(input);
    } else {
        check_config(input, options);
    }
    return 0;
}
