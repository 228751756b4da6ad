#include "lib/api/unsupported.h"

#include <string.h>

/* Stands for every number below zero, which turns several of llama.cpp's samplers off. */
#define NEGATIVE "- "

/* A field that only tunes one of these, such as `mirostat_tau` or `dry_base`, does nothing alone and is not here. */
static const struct {
    const char *name;
    unsigned bodies;     /* of body_kind */
    const char *neutral; /* the values that change nothing, as JSON, each before a space */
} rows[] = {
    /* OpenAI */
    {"functions", BODY_CHAT, "[] "},
    {"function_call", BODY_CHAT, "\"none\" \"auto\" "},
    {"modalities", BODY_CHAT, "[] [\"text\"] "},
    {"audio", BODY_CHAT, ""},
    {"web_search_options", BODY_CHAT, ""},
    {"moderation", BODY_ANY_REPLY, ""},
    {"suffix", BODY_COMPLETION, "\"\" "},

    /* vLLM */
    {"structural_tag", BODY_ANY_REPLY, ""},
    {"guided_grammar", BODY_ANY_REPLY, ""},
    {"guided_whitespace_pattern", BODY_ANY_REPLY, ""},
    {"documents", BODY_MESSAGES, "[] "},
    {"chat_template", BODY_MESSAGES | BODY_AGENT, ""},
    {"echo", BODY_CHAT, "false "},
    {"prompt_embeds", BODY_COMPLETION, ""},
    {"truncate_prompt_tokens", BODY_TOKENIZE | BODY_AGENT, ""},
    {"prompt_logprobs", BODY_AGENT, ""},
    {"include_reasoning", BODY_AGENT, "true "},
    {"logits_processors", BODY_ANY_REPLY, "[] "},
    {"use_beam_search", BODY_ANY_REPLY, "false "},
    {"length_penalty", BODY_ANY_REPLY, "1 "},
    {"thinking_token_budget", BODY_ANY_REPLY, NEGATIVE},
    {"repetition_detection", BODY_ANY_REPLY, "{} "},
    {"watermarking", BODY_ANY_REPLY, "false "},
    {"logprob_token_ids", BODY_ANY_REPLY, "[] "},
    {"return_prompt_text", BODY_CHAT, "false "},
    {"return_weight_versions", BODY_GENERATE, "false "},
    {"kv_transfer_params", BODY_ANY_REPLY, "{} "},
    {"ec_transfer_params", BODY_ANY_REPLY, "{} "},
    {"vllm_xargs", BODY_ANY_REPLY, "{} "},
    {"is_3d_lora_weight", BODY_LOAD, "false "},

    /* SGLang */
    {"ebnf", BODY_ANY_REPLY, "\"\" "},
    {"stop_regex", BODY_ANY_REPLY, "\"\" [] "},
    {"custom_logit_processor", BODY_ANY_REPLY, "\"\" [] "},
    {"custom_params", BODY_ANY_REPLY, "{} "},
    {"session_params", BODY_ANY_REPLY, "{} "},
    {"watermark", BODY_ANY_REPLY, "false {} {\"enabled\":false} "},
    {"extra_key", BODY_ANY_REPLY | BODY_EMBEDDINGS, "\"\" "},
    {"input_ids", BODY_CHAT, ""},
    {"task", BODY_CHAT, ""},
    {"separate_reasoning", BODY_CHAT, "true "},
    {"return_hidden_states", BODY_GENERATE, "false "},
    {"return_routed_experts", BODY_GENERATE, "false "},
    {"return_prompt_token_ids", BODY_CHAT, "false "},
    {"return_input_ids_in_sglext", BODY_CHAT, "false "},
    {"return_output_ids_in_sglext", BODY_CHAT, "false "},
    {"return_meta_info", BODY_CHAT, "false "},
    {"return_sampling_mask", BODY_CHAT, "false "},
    {"return_flat_raw_sampling_mask", BODY_CHAT, "false "},
    {"return_flat_raw_output_top_logprobs", BODY_CHAT, "false "},

    /* llama.cpp */
    {"grammar", BODY_ANY_REPLY, "\"\" "},
    {"lora", BODY_ANY_REPLY, "[] "},
    {"samplers", BODY_ANY_REPLY, ""},
    {"typical_p", BODY_ANY_REPLY, "1 "},
    {"tfs_z", BODY_ANY_REPLY, "1 "},
    {"top_n_sigma", BODY_ANY_REPLY, "0 " NEGATIVE},
    {"min_keep", BODY_ANY_REPLY, "0 1 "},
    {"xtc_probability", BODY_ANY_REPLY, "0 "},
    {"dynatemp_range", BODY_ANY_REPLY, "0 "},
    {"dry_multiplier", BODY_ANY_REPLY, "0 "},
    {"mirostat", BODY_ANY_REPLY, "0 "},
    {"adaptive_target", BODY_ANY_REPLY, NEGATIVE},
    {"n_indent", BODY_ANY_REPLY, "0 "},
    {"t_max_predict_ms", BODY_ANY_REPLY, "0 " NEGATIVE},
    {"n_probs", BODY_GENERATE, "0 "},
    {"post_sampling_probs", BODY_GENERATE, "false "},
    {"return_tokens", BODY_GENERATE, "false "},
    {"response_fields", BODY_GENERATE, "[] "},
    {"reasoning_format", BODY_CHAT, "\"auto\" \"deepseek\" "},
    {"reasoning_budget_tokens", BODY_ANY_REPLY, NEGATIVE},
    {"thinking_budget_tokens", BODY_ANY_REPLY, NEGATIVE},
    {"generation_prompt", BODY_CHAT, "\"\" "},
    {"parse_tool_calls", BODY_CHAT, "true "},
};

static bool is_neutral(const json *value, const char *neutral) {
    strbuf written = {0};
    if (json_is_number(value) && json_number(value) < 0) {
        strbuf_add_char(&written, '-');
    } else if (json_is_number(value)) {
        strbuf_printf(&written, "%.17g", json_number(value));
    } else {
        json_write(&written, value);
    }
    bool found = false;
    for (const char *at = neutral, *end; !found && (end = strchr(at, ' ')); at = end + 1) {
        found = str_equal(strbuf_view(&written), (str){at, (size_t)(end - at)});
    }
    strbuf_free(&written);
    return found;
}

/* llama.cpp's penalties look back over this many tokens, and ours over all. */
static status check_penalty_window(const api_fields *fields) {
    static const char NAME[] = "repeat_last_n";
    const sampling_params *sampling = &fields->sampling;
    const json *window = fields->kind & BODY_ANY_REPLY ? json_get(fields->body, NAME) : NULL;
    bool penalizes =
        sampling->repetition_penalty != 1 || sampling->presence_penalty != 0 || sampling->frequency_penalty != 0;
    bool covers_all =
        json_is_number(window) && (json_number(window) < 0 || json_number(window) >= fields->model->max_context);
    return window && penalizes && !covers_all ? api_unsupported(fields->fault, NAME, str_of(NAME)) : STATUS_OK;
}

status api_refuse_unsupported(const api_fields *fields) {
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        const json *value = rows[i].bodies & fields->kind ? json_get(fields->body, rows[i].name) : NULL;
        if (value && !is_neutral(value, rows[i].neutral)) {
            return api_unsupported(fields->fault, rows[i].name, str_of(rows[i].name));
        }
    }
    return check_penalty_window(fields);
}
