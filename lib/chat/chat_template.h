/* A model's chat template, rendered as transformers renders it. The loader's caller owns it. It never changes once
 * loaded, so any number of threads may render at once. */
#pragma once

#include "lib/base/text_folder.h"
#include "lib/text/span.h"

typedef struct chat_template chat_template;

/* Reads the template and the special tokens' names from a model's folder. The template is the file `override_path`
 * unless that is NULL or empty, else chat_template.jinja, else the entry in tokenizer_config.json, else the one in
 * chat_template.json. A model that has none still loads, and chat_template_render then says so. A template that uses
 * something unsupported is refused by name and line. */
MUST_USE status chat_template_load(chat_template **out, const char *folder, const char *override_path);
MUST_USE status chat_template_load_from(chat_template **out, const text_folder *folder, const char *override_path);
/* Accepts NULL. */
void chat_template_free(chat_template *template);

/* The Jinja source used for requests without tools; its ptr is NULL if the model has none. */
str chat_template_source(const chat_template *template);
/* The same for requests with tools. */
str chat_template_tool_source(const chat_template *template);
/* An object of strings, such as {"bos_token": "<s>", "eos_token": "</s>"}, that lives as long as the template. Tokens
 * that the model does not name are absent. */
const json *chat_template_special_tokens(const chat_template *template);

/* Appends text to a string of `messages` so that it counts as the template's own, and its tokens are matched. */
void chat_add_own_text(strbuf *out, str text);

/* Borrowed for one call. Strings are valid UTF-8 but for chat_add_own_text's marks, and trees nest no deeper than
 * JSON_MAX_DEPTH. */
typedef struct {
    const json *messages; /* an array of objects */
    const json *tools;    /* an array, or NULL */
    bool add_generation_prompt;
    const json *default_kwargs; /* the operator's: an object, or NULL. They count as template text */
    const json *kwargs;         /* the request's, which win: an object, or NULL */
} chat_template_input;

/* A zeroed chat_prompt is empty. Its owner frees it. */
typedef struct {
    strbuf text;
    text_span_vec request_spans; /* the bytes of `text` that came from messages, tools or the request's kwargs */
} chat_prompt;

/* Fills the empty `out`, and leaves it empty on failure. Every failure is the request's to hear: STATUS_INVALID for the
 * template's own raise_exception or for input that it cannot handle, STATUS_LIMIT past a bound on time or memory, and
 * STATUS_UNSUPPORTED if the model has no template. */
MUST_USE status chat_template_render(chat_prompt *out, const chat_template *template, const chat_template_input *input);
/* Appends text of the request's, of which what chat_add_own_text has marked counts as the template's. */
void chat_prompt_add(chat_prompt *prompt, str text);
void chat_prompt_free(chat_prompt *prompt);
