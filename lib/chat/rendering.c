#include "lib/chat/rendering.h"

#include <string.h>

#include "lib/base/map.h"
#include "lib/chat/rendering/draft.h"
#include "lib/text/jinja/text.h"

/* transformers' own, whose space tells whether the template trims the message. */
#define CONTINUATION_TAG "CONTINUE_FINAL_MESSAGE_TAG "

void chat_add_json(strbuf *out, const json *value) {
    if (value->type != JSON_ARRAY && value->type != JSON_OBJECT) {
        json_write(out, value);
        return;
    }
    bool is_object = value->type == JSON_OBJECT;
    strbuf_add_char(out, is_object ? '{' : '[');
    for (size_t i = 0; i < value->count; i++) {
        strbuf_add(out, i ? STR(", ") : STR(""));
        if (is_object) {
            json_write_string(out, value->items[i].key);
            strbuf_add(out, STR(": "));
        }
        chat_add_json(out, &value->items[i]);
    }
    strbuf_add_char(out, is_object ? '}' : ']');
}

static status cut_at_tag(chat_prompt *prompt) {
    str text = strbuf_view(&prompt->text), tag = STR(CONTINUATION_TAG), word = str_trim(tag);
    size_t end = text.len;
    while (end > 0 && !str_ends_with(str_slice(text, 0, end), word)) {
        end--;
    }
    if (end == 0) {
        chat_prompt_free(prompt);
        return status_fail(STATUS_INVALID, "the last message cannot be continued: the chat template leaves it out");
    }
    end -= word.len;
    end = str_starts_with(str_slice(text, end, text.len), tag) ? end : jinja_skip_space_back(text, end);
    strbuf_truncate(&prompt->text, end);
    text_span_vec *spans = &prompt->request_spans;
    while (spans->count > 0 && spans->items[spans->count - 1].begin >= end) {
        spans->count--;
    }
    if (spans->count > 0) {
        spans->items[spans->count - 1].end = MIN_OF(spans->items[spans->count - 1].end, end);
    }
    return STATUS_OK;
}

static void give_tools_as_member(draft *system, const drafting *job, const json *tools) {
    strbuf text = {0};
    chat_add_json(&text, tools);
    json member = json_as_member(STR("tools"), json_of_text(draft_keep(job, &text)));
    system->extras = json_of_items(job->pool, JSON_OBJECT, &member, 1);
}

static json messages_of(const drafting *job, const conversation *talk, const json *tools, str_vec *remarks) {
    const chat_traits *traits = job->traits;
    draft_vec drafts = {0};
    drafts_read(&drafts, job, talk);
    bool has_system = false;
    VEC_EACH (message, &drafts) {
        has_system = has_system || (message->role <= ROLE_DEVELOPER && !traits->tools_in_system &&
                                    !loses(job, LOSES_ONLY_LATER_SYSTEM));
    }
    if (talk->tools.count > 0 && (!traits->shows_tools || (traits->tools_need_system && !has_system))) {
        drafts_instruct(&drafts, job, traits->shows_tools ? STR("") : tools_describe(job, talk));
    }
    str word = thinking_word(job, talk);
    if (word.len > 0) {
        drafts_instruct(&drafts, job, word);
    }
    drafts_arrange_calls(&drafts, job);
    drafts_arrange_turns(&drafts, job);
    if (*traits->call_opening) {
        remarks_take(remarks, &drafts, job);
    }
    if (traits->tools_in_system) {
        give_tools_as_member(&drafts.items[0], job, tools);
    }
    if (talk->ending == ENDING_CONTINUED && drafts.count > 0) {
        draft *last = &drafts.items[drafts.count - 1];
        strbuf text = {0};
        strbuf_add(&text, last->text.ptr ? last->text : STR(""));
        strbuf_add(&text, STR(CONTINUATION_TAG));
        last->text = draft_keep(job, &text);
    }
    json messages = drafts_spell(job, &drafts);
    VEC_FREE(&drafts);
    return messages;
}

static status render_as(chat_prompt *out, const chat_format *format, const conversation *talk,
                        const chat_traits *traits, tool_form form) {
    arena pool = {0};
    drafting job = {&pool, format, traits};
    json tools = tools_spell(&pool, talk, form), kwargs = thinking_kwargs(&job, talk);
    str_vec remarks = {0};
    json messages = messages_of(&job, talk, &tools, &remarks);
    tools.count = traits->refuses_tools ? 0 : tools.count;
    chat_template_input input = {
        .messages = &messages,
        .tools = tools.count > 0 || traits->needs_tool_list ? &tools : NULL,
        .add_generation_prompt = talk->ending == ENDING_NEW_TURN,
        .default_kwargs = format->kwargs,
        .kwargs = &kwargs,
    };
    status error = chat_template_render(out, format->template, &input);
    if (!error && remarks.count > 0) {
        remarks_put_back(out, &remarks, &job);
    }
    VEC_FREE(&remarks);
    arena_free(&pool);
    return error;
}

/* The form nearest to the client's in which the template takes the tools, beside the simplest of chats. */
static tool_form form_that_renders(const chat_format *format, const conversation *talk, const chat_traits *traits) {
    conversation simplest = {.tools = talk->tools, .kwargs = talk->kwargs};
    chat_message_add_text(conversation_add(&simplest, ROLE_USER), PART_TEXT, STR("Hi"));
    tool_form form = TOOLS_AS_GIVEN;
    bool failed = true;
    for (; failed && form <= TOOLS_SIMPLIFIED; form += failed) {
        chat_prompt prompt = {0};
        status error = render_as(&prompt, format, &simplest, traits, form);
        failed = error;
        status_free(error);
        chat_prompt_free(&prompt);
    }
    simplest.tools.items = NULL;
    conversation_free(&simplest);
    return failed ? TOOLS_AS_GIVEN : form;
}

/* A refused conversation gets a few more tries, each further from what the client sent: with mended tools; without
 * what the probes saw refused; in the strictest order of turns; and at last with its calls as text. */
static bool render_again(chat_prompt *out, const chat_format *format, const conversation *talk, chat_traits traits,
                         status_code cause) {
    enum {
        OUT_OF_TURN = LOSES_LONE_SYSTEM | LOSES_SECOND_SYSTEM | LOSES_LATER_SYSTEM | LOSES_ONLY_LATER_SYSTEM |
                      LOSES_SECOND_DEVELOPER | LOSES_OPENING_ASSISTANT | LOSES_GREETING | LOSES_OPENING_CALL |
                      LOSES_SECOND_USER | LOSES_SECOND_ASSISTANT | LOSES_DISPLACED_RESULT | LOSES_ORPHAN_RESULT,
    };
    tool_form form = talk->tools.count > 0 ? form_that_renders(format, talk, &traits) : TOOLS_AS_GIVEN;
    /* Some schemas send a macro into endless recursion. Any other limit would only be reached again. */
    bool may_help = cause == STATUS_INVALID || (cause == STATUS_LIMIT && form != TOOLS_AS_GIVEN);
    unsigned known = chat_traits_of(format, talk->tools.count > 0)->loses;
    unsigned losses[] = {traits.loses, known, known | OUT_OF_TURN, known | OUT_OF_TURN | LOSES_RESULT};
    size_t count = COUNT_OF(losses) - !conversation_has_calls(talk);
    for (size_t i = form == TOOLS_AS_GIVEN; i < count && may_help; i++) {
        traits.loses = losses[i];
        traits.shows_calls = traits.shows_calls && i + 1 < COUNT_OF(losses);
        status error = render_as(out, format, talk, &traits, form);
        if (!error) {
            return true;
        }
        may_help = error->code == STATUS_INVALID;
        status_free(error);
    }
    return false;
}

static status check_ending(const conversation *talk) {
    if (talk->ending == ENDING_CONTINUED && talk->messages.count > 0) {
        VEC_EACH (part, &talk->messages.items[talk->messages.count - 1].parts) {
            if (part->kind == PART_CALL) {
                return status_fail(STATUS_INVALID, "the last message cannot be continued, since it has tool calls");
            }
        }
    }
    return STATUS_OK;
}

status chat_render(chat_prompt *out, const chat_format *format, const conversation *talk) {
    TRY(check_ending(talk));
    /* What the template refuses it will say itself, and more exactly than a probe can. */
    chat_traits traits = *chat_traits_of(format, talk->tools.count > 0);
    traits.loses = traits.drops;
    status error = render_as(out, format, talk, &traits, TOOLS_AS_GIVEN);
    if (error && !render_again(out, format, talk, traits, error->code)) {
        return error;
    }
    status_free(error);
    return talk->ending == ENDING_CONTINUED ? cut_at_tag(out) : STATUS_OK;
}

typedef struct {
    const chat_format *format;
    bool has_calls;
    map in_template, not_in_template; /* the tags met so far, so that each is looked for once */
} tag_guard;

/* Probes show the tags that a template builds from pieces. But they cannot reach every branch, such as those for
 * documents, and a tag that is missed could be forged. So the source counts too: a tag that it only mentions merely
 * stays text. */
static bool template_spells(tag_guard *self, str tag) {
    if (!map_get(&self->in_template, tag) && !map_get(&self->not_in_template, tag)) {
        bool found = str_contains(strbuf_view(&self->format->traits->written), tag) ||
                     str_contains(chat_template_source(self->format->template), tag);
        map_put(found ? &self->in_template : &self->not_in_template, tag, self);
    }
    return map_get(&self->in_template, tag);
}

/* DeepSeek's turn tokens and Qwen's <tool_response> are not special, yet a message must not open a turn, nor a result
 * close its own. The markers in an assistant's text never get here, since they count as the template's. */
static bool tag_stays_text(void *context, int32_t id) {
    tag_guard *self = context;
    str name = tokenizer_token_name(self->format->tokenizer, id);
    bool is_tag = str_starts_with(name, STR("<")) || str_starts_with(name, STR("["));
    return draft_is_marker(self->format, id) || (is_tag && (self->has_calls || template_spells(self, name)));
}

status chat_encode(int32_vec *out, const chat_format *format, const conversation *talk, const chat_prompt *prompt,
                   encode_options options) {
    tag_guard tags = {.format = format, .has_calls = talk->tools.count > 0 || conversation_has_calls(talk)};
    options.plain_text = &prompt->request_spans;
    options.guard = (token_guard){tag_stays_text, &tags};
    status error = tokenizer_encode(format->tokenizer, out, strbuf_view(&prompt->text), options);
    map_free(&tags.not_in_template);
    map_free(&tags.in_template);
    return error;
}
