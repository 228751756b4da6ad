/* What the table of keys says about the engine settings in a world of several nodes. */
#include <string.h>

#include "daemon/config/keys.h"

static bool is_engine_key(const config_key *key) {
    size_t begin = offsetof(config, engine);
    return key->offset >= begin && key->offset < begin + sizeof(engine_settings);
}

/* As the operator would write it. The engine settings hold no pointer, so each is a flag, a choice or a number. */
static void write_value(strbuf *out, const config_key *key, const void *field) {
    if (key->parse == config_parse_boolean) {
        strbuf_add(out, *(const bool *)field ? STR("true") : STR("false"));
        return;
    }
    int32_t number;
    memcpy(&number, field, sizeof number);
    if (key->choices) {
        strbuf_add(out, str_of(key->choices[number]));
    } else {
        strbuf_printf(out, "%d", number);
    }
}

void config_write_shared(strbuf *out, const config *self) {
    for (const config_key *key = config_keys; key != config_keys + config_key_count; key++) {
        if (is_engine_key(key) && key->nodes == NODES_AGREE) {
            strbuf_printf(out, "%s.%s=", key->section, key->name);
            write_value(out, key, (const char *)self + key->offset);
            strbuf_add_char(out, '\n');
        }
    }
}

void config_apply_per_node(engine_settings *engine, const config *self) {
    for (const config_key *key = config_keys; key != config_keys + config_key_count; key++) {
        if (is_engine_key(key) && key->nodes == NODES_KEEP_THEIRS) {
            memcpy((char *)engine + (key->offset - offsetof(config, engine)), (const char *)self + key->offset,
                   key->size);
        }
    }
}
