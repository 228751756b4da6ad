#include "lib/api/openai/responses/output.h"

#include <inttypes.h>

void output_write_part(outbox *out, output_source source, const response_item *item, bool is_done) {
    const char *of_reasoning = source.response->as_summary ? "summary_text" : "reasoning_text";
    strbuf_printf(&out->text, "{\"type\":\"%s\",\"text\":", item->kind == ITEM_MESSAGE ? "output_text" : of_reasoning);
    outbox_add_string(out, is_done ? item->text : STR(""));
    if (item->kind == ITEM_MESSAGE) {
        strbuf_add(&out->text, STR(",\"annotations\":[],\"logprobs\":"));
        outbox_add_logprobs(out, source.scores, item->first_token, is_done && source.scores ? item->end_token : 0,
                            true);
    }
    strbuf_add_char(&out->text, '}');
}

static void write_parts(outbox *out, output_source source, const response_item *item, bool is_done) {
    strbuf_add_char(&out->text, '[');
    if (is_done) {
        output_write_part(out, source, item, true);
    }
    strbuf_add_char(&out->text, ']');
}

/* Some clients keep only `encrypted_content`, and not all of them ask for it. */
static void write_reasoning(outbox *out, output_source source, const response_item *item, bool is_done) {
    strbuf_add(&out->text, source.response->as_summary ? STR(",\"summary\":") : STR(",\"summary\":[],\"content\":"));
    write_parts(out, source, item, is_done);
    if (is_done) {
        strbuf_add(&out->text, STR(",\"encrypted_content\":\"" ENCODED_REASONING_PREFIX));
        outbox_add_base64(out, item->text);
        strbuf_add_char(&out->text, '"');
    }
}

static void write_call(outbox *out, const response_item *item, bool is_done) {
    strbuf_add(&out->text, STR(",\"call_id\":"));
    outbox_add_string(out, item->call_id);
    strbuf_add(&out->text, STR(",\"name\":"));
    outbox_add_string(out, item->name);
    if (item->space.len > 0) {
        strbuf_add(&out->text, STR(",\"namespace\":"));
        outbox_add_string(out, item->space);
    }
    strbuf_add(&out->text, item->kind == ITEM_CALL ? STR(",\"arguments\":") : STR(",\"input\":"));
    outbox_add_string(out, is_done ? item->text : STR(""));
}

void output_write_item(outbox *out, output_source source, const response_item *item, size_t index, bool is_done) {
    static const char *const types[] = {[ITEM_MESSAGE] = "message",
                                        [ITEM_REASONING] = "reasoning",
                                        [ITEM_CALL] = "function_call",
                                        [ITEM_CUSTOM_CALL] = "custom_tool_call",
                                        [ITEM_RESULT] = "function_call_output"};
    const char *ending = item->incomplete ? "incomplete" : "completed";
    strbuf_printf(&out->text, "{\"id\":\"%s\",\"type\":\"%s\",\"status\":\"%s\"",
                  item_id_text(source.response->id, item->kind, index).text, types[item->kind],
                  is_done ? ending : "in_progress");
    if (item->kind == ITEM_MESSAGE) {
        strbuf_add(&out->text, STR(",\"role\":\"assistant\",\"content\":"));
        write_parts(out, source, item, is_done);
    } else if (item->kind == ITEM_REASONING) {
        write_reasoning(out, source, item, is_done);
    } else {
        write_call(out, item, is_done);
    }
    strbuf_add_char(&out->text, '}');
}

/* Clients price `cache_write_tokens` apart from the other input, and here no token costs more for being cached. */
static void write_usage(strbuf *out, const response_record *response) {
    if (response->status == RESPONSE_IN_PROGRESS || response->status == RESPONSE_FAILED) {
        strbuf_add(out, STR("null"));
        return;
    }
    strbuf_printf(out,
                  "{\"input_tokens\":%zu,\"input_tokens_details\":{\"cached_tokens\":%zu,\"cache_write_tokens\":0},"
                  "\"output_tokens\":%zu,\"output_tokens_details\":{\"reasoning_tokens\":%zu},\"total_tokens\":%zu}",
                  response->input_tokens, response->cached_tokens, response->output_tokens, response->reasoning_tokens,
                  response->input_tokens + response->output_tokens);
}

void output_write_response(outbox *out, output_source source, item_list output, str error) {
    static const struct {
        const char *name, *details;
    } statuses[] = {
        [RESPONSE_IN_PROGRESS] = {"in_progress", "null"},
        [RESPONSE_COMPLETED] = {"completed", "null"},
        [RESPONSE_OUT_OF_TOKENS] = {"incomplete", "{\"reason\":\"max_output_tokens\"}"},
        [RESPONSE_INCOMPLETE] = {"incomplete", "null"},
        [RESPONSE_FAILED] = {"failed", "null"},
    };
    const response_record *response = source.response;
    strbuf_printf(&out->text,
                  "{\"id\":\"%s\",\"object\":\"response\",\"created_at\":%" PRId64
                  ",\"status\":\"%s\",\"incomplete_details\":%s,\"error\":%.*s,\"output\":[",
                  response_id_text(response->id).text, response->created, statuses[response->status].name,
                  statuses[response->status].details, STR_ARG(error));
    for (size_t i = 0; i < output.count; i++) {
        strbuf_add(&out->text, i > 0 ? STR(",") : STR(""));
        output_write_item(out, source, &output.items[i], i, true);
    }
    strbuf_add(&out->text, STR("],\"usage\":"));
    write_usage(&out->text, response);
    if (response->previous) {
        strbuf_printf(&out->text, ",\"previous_response_id\":\"%s\",", response_id_text(response->previous->id).text);
    } else {
        strbuf_add(&out->text, STR(",\"previous_response_id\":null,"));
    }
    outbox_add_json(out, response->settings);
    strbuf_add_char(&out->text, '}');
}
