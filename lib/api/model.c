#include "lib/api/model.h"

#include <inttypes.h>
#include <stdio.h>

static const char DEFERRED[] = "adapter_deferred";

int32_t api_model_input_limit(const api_model *model) {
    int32_t own = model->embedder.max_tokens;
    return own ? MIN_OF(own, model->max_context) : model->max_context;
}

status api_model_check_generates(api_fault *fault, const api_model *model) {
    if (!model->only_embeds) {
        return STATUS_OK;
    }
    *fault = (api_fault){400, "model", "model_not_supported"};
    return status_fail(STATUS_UNSUPPORTED,
                       "The model `%s` is an embedding model, and cannot generate text. It serves /v1/embeddings.",
                       model->names[0]);
}

const char *api_model_own_name(const api_model *model, str name) {
    for (size_t i = 0; i < model->name_count; i++) {
        if (str_is(name, model->names[i])) {
            return model->names[i];
        }
    }
    return model->unlisted_name && str_is(name, model->unlisted_name) ? model->unlisted_name : NULL;
}

status api_model_unknown(api_fault *fault, const api_model *model, str name) {
    *fault = (api_fault){404, "model", "model_not_found"};
    return status_fail(STATUS_NOT_FOUND, "The model `%.*s` does not exist. This server runs `%s`%s.",
                       STR_ARG(str_excerpt(name, 200)), model->names[0],
                       model->has_adapters ? ", and /v1/models lists its loaded adapters" : "");
}

status api_model_defer(api_fault *fault, const api_adapter_name *name) {
    *fault = (api_fault){500, "model", DEFERRED};
    return status_fail(STATUS_NOT_FOUND, "%s", name->text);
}

bool api_model_is_deferred(api_adapter_name *name, api_fault fault, status error) {
    if (!error || fault.code != DEFERRED) {
        return false;
    }
    snprintf(name->text, sizeof name->text, "%s", error->message);
    return true;
}

/* Up to the value of `parent`. */
static void begin_entry(strbuf *out, const api_model *model, const char *name, const char *root, int64_t created) {
    strbuf_add(out, STR("{\"id\":"));
    json_write_string(out, str_of(name));
    strbuf_printf(out, ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"lockstep\",\"root\":", created);
    json_write_string(out, str_of(root));
    strbuf_printf(out, ",\"max_model_len\":%d,\"parent\":",
                  model->only_embeds ? api_model_input_limit(model) : model->max_context);
}

api_fingerprint api_fingerprint_of(const char *weights_hash) {
    api_fingerprint out;
    snprintf(out.text, sizeof out.text, "fp_%.12s", weights_hash);
    return out;
}

static void write_hash(strbuf *out, const char *hexadecimal) {
    if (hexadecimal && *hexadecimal) {
        json_write_string(out, str_of(hexadecimal));
    } else {
        strbuf_add(out, STR("null"));
    }
}

void api_model_write_identity(strbuf *out, const api_model *model) {
    strbuf_add(out, STR("\"commit\":"));
    write_hash(out, model->commit);
    strbuf_add(out, STR(",\"content_hash\":"));
    write_hash(out, model->content_hash);
}

void api_model_write(strbuf *out, const api_model *model, const char *name) {
    begin_entry(out, model, name, model->root, model->created);
    strbuf_add(out, STR("null,"));
    api_model_write_identity(out, model);
    strbuf_add_char(out, '}');
}

void api_model_write_adapter(strbuf *out, const api_model *model, const char *name, const char *root, int64_t created) {
    begin_entry(out, model, name, root, created);
    json_write_string(out, str_of(model->names[0]));
    strbuf_add_char(out, '}');
}

void api_model_write_tokenizer_info(strbuf *out, const api_model *model) {
    strbuf_printf(out, "{\"tokenizer_class\":\"PreTrainedTokenizerFast\",\"model_max_length\":%d", model->max_context);
    JSON_EACH (token, chat_template_special_tokens(model->chat->template)) {
        strbuf_add_char(out, ',');
        json_write_string(out, token->key);
        strbuf_add_char(out, ':');
        json_write(out, token);
    }
    str source = chat_template_source(model->chat->template);
    if (source.ptr) {
        strbuf_add(out, STR(",\"chat_template\":"));
        json_write_string(out, source);
    }
    strbuf_add_char(out, '}');
}
