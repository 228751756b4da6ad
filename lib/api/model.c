#include "lib/api/model.h"

#include <inttypes.h>

status api_model_find(const char **out, api_fault *fault, const api_model *model, str name) {
    for (size_t i = 0; i < model->name_count; i++) {
        if (str_is(name, model->names[i])) {
            *out = model->names[i];
            return STATUS_OK;
        }
    }
    *fault = (api_fault){404, "model", "model_not_found"};
    return status_fail(STATUS_NOT_FOUND, "The model `%.*s` does not exist. This server runs `%s`.",
                       STR_ARG(str_excerpt(name, 200)), model->names[0]);
}

void api_model_write(strbuf *out, const api_model *model, const char *name) {
    strbuf_add(out, STR("{\"id\":"));
    json_write_string(out, str_of(name));
    strbuf_printf(out,
                  ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"lockstep\",\"root\":", model->created);
    json_write_string(out, str_of(model->root));
    strbuf_printf(out, ",\"parent\":null,\"max_model_len\":%d}", model->max_context);
}

void api_model_write_list(strbuf *out, const api_model *model) {
    strbuf_add(out, STR("{\"object\":\"list\",\"data\":["));
    for (size_t i = 0; i < model->name_count; i++) {
        strbuf_add(out, i ? STR(",") : STR(""));
        api_model_write(out, model, model->names[i]);
    }
    strbuf_add(out, STR("]}"));
}

void api_model_write_tokenizer_info(strbuf *out, const api_model *model) {
    strbuf_printf(out, "{\"tokenizer_class\":\"PreTrainedTokenizerFast\",\"model_max_length\":%d", model->max_context);
    JSON_EACH (token, chat_template_special_tokens(model->chat_template)) {
        strbuf_add_char(out, ',');
        json_write_string(out, token->key);
        strbuf_add_char(out, ':');
        json_write(out, token);
    }
    str source = chat_template_source(model->chat_template);
    if (source.ptr) {
        strbuf_add(out, STR(",\"chat_template\":"));
        json_write_string(out, source);
    }
    strbuf_add_char(out, '}');
}
