#include "lib/chat/chat_template.h"

#include <string.h>

#include "lib/base/file.h"
#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/jinja.h"
#include "lib/text/jinja/text.h"

enum { MAX_SOURCE_BYTES = 1 << 20 };

typedef struct {
    strbuf source;
    jinja_program *program; /* NULL if there is no such template */
} named_template;

struct chat_template {
    arena pool;
    named_template plain, tool_use;
    VEC(json) tokens;
    json special_tokens; /* an object of `tokens` */
};

static bool is_missing(status *error) {
    bool missing = *error && (*error)->code == STATUS_NOT_FOUND;
    if (missing) {
        status_free(*error);
        *error = STATUS_OK;
    }
    return missing;
}

/* Leaves `*out` NULL if there is no such file. */
static status read_object(const json **out, arena *pool, const text_folder *folder, const char *name) {
    const char *path = text_folder_path(folder, pool, name);
    status error = text_folder_parse(out, pool, folder, name);
    if (is_missing(&error) || error) {
        *out = NULL;
        return error;
    }
    return json_is(*out, JSON_OBJECT) ? STATUS_OK : status_fail(STATUS_INVALID, "%s must hold a JSON object", path);
}

static void put_token(chat_template *template, str name, str text) {
    VEC_EACH (token, &template->tokens) {
        if (str_equal(token->key, name)) {
            token->text = text;
            return;
        }
    }
    VEC_PUSH(&template->tokens, (json){.type = JSON_STRING, .key = name, .text = text});
}

/* A token is saved as a string, or as an object with its `content`. */
static void read_tokens(chat_template *template, const json *object, bool any_name) {
    if (!object || object->type != JSON_OBJECT) {
        return;
    }
    JSON_EACH (member, object) {
        const json *text = json_is(member, JSON_OBJECT) ? json_get(member, "content") : member;
        if (json_is(text, JSON_STRING) && (any_name || str_ends_with(member->key, STR("_token")))) {
            put_token(template, member->key, text->text);
        }
    }
}

static status load_tokens(chat_template *template, const text_folder *folder, const json *config) {
    read_tokens(template, config, false);
    read_tokens(template, json_get(config, "extra_special_tokens"), true);
    /* transformers reads the older file only beside an older config, and it then wins. */
    if (!json_get(config, "added_tokens_decoder")) {
        const json *older;
        TRY(read_object(&older, &template->pool, folder, "special_tokens_map.json"));
        read_tokens(template, older, false);
    }
    template->special_tokens =
        (json){.type = JSON_OBJECT, .items = template->tokens.items, .count = template->tokens.count};
    return STATUS_OK;
}

static status compile_source(named_template *out, const char *path) {
    str source = strbuf_view(&out->source);
    if (str_starts_with(source, STR(GIT_LFS_POINTER_START))) {
        return status_fail(STATUS_INVALID, "%s " GIT_LFS_POINTER_ADVICE, path);
    }
    if (str_trim(source).len == 0) {
        return status_fail(STATUS_INVALID, "%s is empty", path);
    }
    return status_context(jinja_compile(&out->program, source), "%s", path);
}

static status compile_file(named_template *out, arena *pool, const text_folder *folder, const char *name) {
    TRY(text_folder_read(&out->source, folder, name, MAX_SOURCE_BYTES));
    return compile_source(out, text_folder_path(folder, pool, name));
}

static status compile_entry(named_template *out, const json *source) {
    if (!json_is(source, JSON_STRING)) {
        return status_fail(STATUS_INVALID, "it must be a string, or a list of objects with a name and a template");
    }
    if (source->text.len > MAX_SOURCE_BYTES) {
        return status_fail(STATUS_LIMIT, "it is larger than the limit of %d bytes", MAX_SOURCE_BYTES);
    }
    strbuf_add(&out->source, source->text);
    return source->text.len ? jinja_compile(&out->program, source->text) : STATUS_OK;
}

static status compile_config(chat_template *template, const json *entry) {
    if (!json_is(entry, JSON_ARRAY)) {
        return entry ? compile_entry(&template->plain, entry) : STATUS_OK;
    }
    const json *plain = NULL;
    const json *tool_use = NULL;
    JSON_EACH (item, entry) {
        plain = json_is_text(json_get(item, "name"), "default") ? item : plain;
        tool_use = json_is_text(json_get(item, "name"), "tool_use") ? item : tool_use;
    }
    if (!plain) {
        return status_fail(STATUS_INVALID, "none of its templates is named \"default\"");
    }
    TRY(compile_entry(&template->plain, json_get(plain, "template")));
    return tool_use ? status_context(compile_entry(&template->tool_use, json_get(tool_use, "template")), "tool_use")
                    : STATUS_OK;
}

/* Some models for images have a template only in the file of their processor. */
static status compile_embedded(chat_template *template, const text_folder *folder, const json *config,
                               const char *path) {
    if (!json_get(config, "chat_template")) {
        path = text_folder_path(folder, &template->pool, "chat_template.json");
        TRY(read_object(&config, &template->pool, folder, "chat_template.json"));
    }
    return status_context(compile_config(template, json_get(config, "chat_template")), "%s: chat_template", path);
}

static status load(chat_template *template, const text_folder *folder, const char *override_path) {
    arena *pool = &template->pool;
    const char *config_path = text_folder_path(folder, pool, "tokenizer_config.json");
    const json *config;
    TRY(read_object(&config, pool, folder, "tokenizer_config.json"));
    TRY(load_tokens(template, folder, config));
    if (override_path && *override_path) {
        TRY(file_read_text(&template->plain.source, override_path, MAX_SOURCE_BYTES));
        return compile_source(&template->plain, override_path);
    }
    status error = compile_file(&template->plain, pool, folder, "chat_template.jinja");
    if (is_missing(&error)) {
        return compile_embedded(template, folder, config, config_path);
    }
    if (!error) {
        error = compile_file(&template->tool_use, pool, folder, "additional_chat_templates/tool_use.jinja");
        is_missing(&error);
    }
    return error;
}

status chat_template_load(chat_template **out, const char *folder, const char *override_path) {
    return chat_template_load_from(out, &(text_folder){.path = folder}, override_path);
}

status chat_template_load_from(chat_template **out, const text_folder *folder, const char *override_path) {
    chat_template *template = mem_alloc(1, sizeof *template);
    status error = load(template, folder, override_path);
    if (error) {
        chat_template_free(template);
    }
    *out = error ? NULL : template;
    return error;
}

static void free_named(named_template *template) {
    jinja_program_free(template->program);
    strbuf_free(&template->source);
}

void chat_template_free(chat_template *template) {
    if (template) {
        free_named(&template->plain);
        free_named(&template->tool_use);
        VEC_FREE(&template->tokens);
        arena_free(&template->pool);
        free(template);
    }
}

str chat_template_source(const chat_template *template) {
    return template->plain.program ? strbuf_view(&template->plain.source) : (str){0};
}

str chat_template_tool_source(const chat_template *template) {
    return template->tool_use.program ? strbuf_view(&template->tool_use.source) : chat_template_source(template);
}

const json *chat_template_special_tokens(const chat_template *template) {
    return &template->special_tokens;
}

void chat_add_own_text(strbuf *out, str text) {
    strbuf_add_char(out, JINJA_OWN_TEXT_MARK);
    strbuf_add(out, text);
    strbuf_add_char(out, JINJA_OWN_TEXT_MARK);
}

/* Templates build special tokens from roles, as in '<|' + role + '|>'. */
static void trust_standard_roles(jinja_run *run, jinja_value messages) {
    for (size_t i = 0; i < messages.count; i++) {
        jinja_value message = jinja_item(messages, i);
        jinja_value *role =
            message.type == JINJA_DICT ? jinja_dict_find(run, message.dict, JINJA_LITERAL("role")) : NULL;
        if (role && role->type == JINJA_STRING &&
            jinja_is_listed(jinja_text(*role), "system developer user assistant tool")) {
            role->from_request = false;
        }
    }
}

static void put_members(jinja_run *run, jinja_dict *variables, const json *object, bool from_request) {
    for (size_t i = 0; object && i < object->count && !run->error; i++) {
        const json *member = &object->items[i];
        if (jinja_is_listed(member->key, "messages tools add_generation_prompt")) {
            run->error =
                status_fail(STATUS_INVALID, "the chat template's kwargs cannot set '%.*s'", STR_ARG(member->key));
        }
        jinja_dict_put(run, variables, jinja_string(member->key), jinja_from_json(run, member, from_request));
    }
}

static jinja_value variables_of(jinja_run *run, const chat_template *template, const chat_template_input *input) {
    jinja_value none = JINJA_EMPTY(JINJA_NONE);
    jinja_value variables = jinja_dict_new(run, JINJA_DICT);
    jinja_value messages = jinja_from_json(run, input->messages, true);
    trust_standard_roles(run, messages);
    jinja_dict *dict = variables.dict;
    jinja_dict_put(run, dict, JINJA_LITERAL("messages"), messages);
    jinja_dict_put(run, dict, JINJA_LITERAL("tools"), input->tools ? jinja_from_json(run, input->tools, true) : none);
    jinja_dict_put(run, dict, JINJA_LITERAL("documents"), none);
    jinja_dict_put(run, dict, JINJA_LITERAL("add_generation_prompt"), jinja_bool(input->add_generation_prompt));
    put_members(run, dict, &template->special_tokens, false);
    put_members(run, dict, input->default_kwargs, false);
    put_members(run, dict, input->kwargs, true);
    return variables;
}

static void fill_prompt(chat_prompt *out, jinja_value text) {
    strbuf_add(&out->text, jinja_text(text));
    for (size_t begin = 0, end = 0; begin < text.count; begin = end) {
        end = jinja_end_of_origin(text, begin);
        if (jinja_byte_from_request(text, begin)) {
            VEC_PUSH(&out->request_spans, (text_span){begin, end});
        }
    }
}

status chat_template_render(chat_prompt *out, const chat_template *template, const chat_template_input *input) {
    const jinja_program *program =
        input->tools && template->tool_use.program ? template->tool_use.program : template->plain.program;
    if (!program) {
        return status_fail(STATUS_UNSUPPORTED, "this model has no chat template; send a prompt to /v1/completions, or "
                                               "set chat_template under [model]");
    }
    jinja_run run = {0};
    jinja_value text = jinja_render(&run, program, variables_of(&run, template, input));
    if (!run.error) {
        fill_prompt(out, text);
    }
    return jinja_run_finish(&run);
}

void chat_prompt_add(chat_prompt *prompt, str text) {
    for (bool is_own = false; text.len > 0; is_own = !is_own) {
        const char *mark = memchr(text.ptr, JINJA_OWN_TEXT_MARK, text.len);
        size_t length = mark ? (size_t)(mark - text.ptr) : text.len;
        if (!is_own && length > 0) {
            VEC_PUSH(&prompt->request_spans, (text_span){prompt->text.len, prompt->text.len + length});
        }
        strbuf_add(&prompt->text, str_slice(text, 0, length));
        text = str_slice(text, MIN_OF(length + 1, text.len), text.len);
    }
}

void chat_prompt_free(chat_prompt *prompt) {
    strbuf_free(&prompt->text);
    VEC_FREE(&prompt->request_spans);
}
