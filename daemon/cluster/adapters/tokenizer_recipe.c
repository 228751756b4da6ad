#include "daemon/cluster/adapters/tokenizer_recipe.h"

#include <string.h>

#include "lib/api/model.h"
#include "lib/base/json_fields.h"
#include "proto/generation.h"

/* Parsing. */

static status parse_object(const json **out, parsed_companions *self, companion_file which) {
    const held_file *file = &self->files[which];
    const json *root = NULL;
    TRY(file->text.ptr ? json_parse_file_text(&root, &self->pool, file->text, file->path) : STATUS_OK);
    if (root && root->type != JSON_OBJECT) {
        return status_fail(STATUS_INVALID, "%s must hold a JSON object", file->path);
    }
    *out = root;
    return STATUS_OK;
}

static held_file embedded(companion_file as, const json *source, const char *path) {
    return (held_file){companion_name(as), path,
                       source && source->type == JSON_STRING && source->text.len ? source->text : (str){0}};
}

/* In chat_template_load's order. */
static status find_templates(parsed_companions *self) {
    self->template = self->files[COMPANION_TEMPLATE];
    if (self->template.text.ptr) {
        self->tool_template = self->files[COMPANION_TOOL_TEMPLATE];
        return STATUS_OK;
    }
    const json *holder = self->config;
    companion_file from = json_get(holder, "chat_template") ? COMPANION_TOKENIZER_CONFIG : COMPANION_PROCESSOR_TEMPLATE;
    TRY(from == COMPANION_PROCESSOR_TEMPLATE ? parse_object(&holder, self, from) : STATUS_OK);
    const json *entry = json_get(holder, "chat_template"), *plain = entry, *for_tools = NULL;
    for (size_t i = 0; json_is(entry, JSON_ARRAY) && i < entry->count; i++) {
        const json *name = json_get(&entry->items[i], "name"), *source = json_get(&entry->items[i], "template");
        plain = json_is_text(name, "default") ? source : plain;
        for_tools = json_is_text(name, "tool_use") ? source : for_tools;
    }
    const char *path = arena_format(&self->pool, "%s: chat_template", self->files[from].path);
    if (entry && !json_is(plain, JSON_STRING)) {
        return status_fail(STATUS_INVALID, "%s must be a string, or a list with a template named \"default\"", path);
    }
    self->template = embedded(COMPANION_TEMPLATE, plain, path);
    self->tool_template = embedded(COMPANION_TOOL_TEMPLATE, for_tools, path);
    return STATUS_OK;
}

static status read_generation_config(parsed_companions *self) {
    const json *ids = json_get(self->generation_config, "eos_token_id");
    const json list = json_is(ids, JSON_ARRAY) ? *ids : (json){.items = ids, .count = ids != NULL};
    for (size_t i = 0; i < list.count; i++) {
        const json *id = &list.items[i];
        if (id->type != JSON_INTEGER || list.count > GENERATION_MAX_STOP_TOKENS) {
            return field_refuse(STATUS_INVALID, "eos_token_id", ids, "must be a token id or a list of up to %d",
                                GENERATION_MAX_STOP_TOKENS);
        }
        VEC_PUSH(&self->eos_tokens, id->integer >= 0 && id->integer < INT32_MAX ? (int32_t)id->integer : TOKEN_NONE);
    }
    return api_check_generation_config(&self->sampling_defaults, self->generation_config);
}

status companions_parse(parsed_companions *out, const companions *files, const char *folder) {
    *out = (parsed_companions){0};
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        out->files[file] =
            (held_file){companion_name(file), arena_format(&out->pool, "%s/%s", folder, companion_name(file)),
                        files->exists[file] ? strbuf_view(&files->texts[file]) : (str){0}};
    }
    status errors[5];
    errors[0] = parse_object(&out->config, out, COMPANION_TOKENIZER_CONFIG);
    errors[1] = parse_object(&out->special_tokens, out, COMPANION_SPECIAL_TOKENS);
    errors[2] = find_templates(out);
    errors[3] = parse_object(&out->generation_config, out, COMPANION_GENERATION_CONFIG);
    errors[4] = status_context(read_generation_config(out), "%s", out->files[COMPANION_GENERATION_CONFIG].path);
    status first = STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(errors); i++) {
        status_free(first ? errors[i] : STATUS_OK);
        first = first ? first : errors[i];
    }
    return first;
}

void parsed_companions_free(parsed_companions *self) {
    VEC_FREE(&self->eos_tokens);
    strbuf_free(&self->sampling_defaults);
    arena_free(&self->pool);
}

/* Choosing. */

/* These differ from one training to the next, and would keep equal tokenizers apart. The template is taken elsewhere.
 */
static bool is_left_over(str key) {
    static const char *const keys[] = {"chat_template",
                                       "model_max_length",
                                       "max_length",
                                       "stride",
                                       "padding_side",
                                       "truncation_side",
                                       "truncation_strategy",
                                       "pad_to_multiple_of",
                                       "pad_token_type_id",
                                       "name_or_path",
                                       "is_local",
                                       "local_files_only"};
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        found |= str_is(key, keys[i]);
    }
    return found;
}

static void add_member(strbuf *out, const json *member) {
    if (!is_left_over(member->key)) {
        strbuf_add(out, out->len > 1 ? STR(",") : STR(""));
        json_write_string(out, member->key);
        strbuf_add_char(out, ':');
        json_write(out, member);
    }
}

/* A whole saved tokenizer stands alone. Anything less changes the base's configuration, though the base's list of added
 * tokens only goes with the base's tokenizer.json. */
static void write_config(strbuf *out, const parsed_companions *own, const parsed_companions *base) {
    const json *changes = own->config ? own->config : own->special_tokens;
    str saved = own->files[COMPANION_TOKENIZER].text;
    bool stands_alone = saved.ptr && own->config;
    bool is_another = !stands_alone && saved.ptr && !str_equal(saved, base->files[COMPANION_TOKENIZER].text);
    strbuf_add_char(out, '{');
    for (size_t i = 0; !stands_alone && base->config && i < base->config->count; i++) {
        const json *member = &base->config->items[i];
        if (!json_member(changes, member->key) && !(is_another && str_is(member->key, "added_tokens_decoder"))) {
            add_member(out, member);
        }
    }
    for (size_t i = 0; changes && i < changes->count; i++) {
        add_member(out, &changes->items[i]);
    }
    strbuf_add_char(out, '}');
}

/* Jinja reads every kind of line end alike, and drops the last. */
static bool are_same_template(str one, str other) {
    strbuf texts[2] = {0};
    for (size_t which = 0; which < COUNT_OF(texts); which++) {
        str source = which ? other : one;
        for (size_t i = 0; i < source.len; i++) {
            if (source.ptr[i] != '\r' || i + 1 == source.len || source.ptr[i + 1] != '\n') {
                strbuf_add_char(&texts[which], source.ptr[i]);
            }
        }
        strbuf_truncate(&texts[which], texts[which].len - str_ends_with(strbuf_view(&texts[which]), STR("\n")));
    }
    bool same = !one.ptr == !other.ptr && str_equal(strbuf_view(&texts[0]), strbuf_view(&texts[1]));
    strbuf_free(&texts[0]);
    strbuf_free(&texts[1]);
    return same;
}

static bool are_same_ids(const int32_vec *one, const int32_vec *other) {
    return one->count == other->count &&
           (!one->count || !memcmp(one->items, other->items, one->count * sizeof(int32_t)));
}

/* A mere copy of the base's template or defaults says nothing about the adapter, so it yields to the operator's. */
tokenizer_recipe tokenizer_recipe_make(const parsed_companions *own, const parsed_companions *base, str template,
                                       str tool_template) {
    tokenizer_recipe out = {0};
    held_file *files = out.files;
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        files[file].name = companion_name(file);
    }
    files[COMPANION_TOKENIZER] = (own->files[COMPANION_TOKENIZER].text.ptr ? own : base)->files[COMPANION_TOKENIZER];
    const parsed_companions *names = own->config || own->special_tokens ? own : base;
    files[COMPANION_SPECIAL_TOKENS] = names->files[COMPANION_SPECIAL_TOKENS];
    write_config(&out.config, own, base);
    files[COMPANION_TOKENIZER_CONFIG] = names->files[COMPANION_TOKENIZER_CONFIG];
    files[COMPANION_TOKENIZER_CONFIG].text = strbuf_view(&out.config);

    out.own_template =
        own->template.text.ptr && !(are_same_template(own->template.text, base->template.text) &&
                                    are_same_template(own->tool_template.text, base->tool_template.text));
    const char *path = "the model's chat template";
    files[COMPANION_TEMPLATE] = (held_file){files[COMPANION_TEMPLATE].name, path, template};
    files[COMPANION_TOOL_TEMPLATE] = (held_file){files[COMPANION_TOOL_TEMPLATE].name, path,
                                                 tool_template.ptr == template.ptr ? (str){0} : tool_template};
    if (out.own_template) {
        files[COMPANION_TEMPLATE] = own->template;
        files[COMPANION_TOOL_TEMPLATE] = own->tool_template;
    }

    bool samples_alike = str_equal(strbuf_view(&own->sampling_defaults), strbuf_view(&base->sampling_defaults));
    out.generation_config = samples_alike ? NULL : own->generation_config;
    out.eos_tokens =
        own->eos_tokens.count && !are_same_ids(&own->eos_tokens, &base->eos_tokens) ? &own->eos_tokens : NULL;
    return out;
}
