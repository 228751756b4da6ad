/* Each probe is a tiny conversation whose every text is a word that no template holds, so that the prompt shows what
 * became of it. A letter stands for a message:
 *
 *   S D U A   a system, developer, user or assistant message      u a   an empty one
 *   T         an answer with reasoning                            I     one with inline <think> tags
 *   C         a call      P   two calls      B   a call beside text      K   one with reasoning      F   with both
 *   R         the result of the earliest call that has none, or an orphan
 *
 * Probes are spelt as requests are, with the traits found so far, but are never rearranged. */
#include "lib/chat/traits.h"

#include <string.h>

#include "lib/chat/rendering/draft.h"

#define TOOL_NAME "zqtool"
#define THOUGHT "Zqthought"
#define SHORT_ID "Zqcallid"
#define LONG_ID "call_zq_of_another_model_"

enum { MAX_PROBE_CALLS = 4, MAX_PROBE_JSON_VALUES = 64 };

static const char TOOLS[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"" TOOL_NAME "\", \"description\": \"Does " TOOL_NAME ".\","
    " \"parameters\": {\"type\": \"object\", \"required\": [\"word\"],"
    " \"properties\": {\"word\": {\"type\": \"string\", \"description\": \"A word.\"}}}}}]";

typedef struct {
    arena pool;
    drafting job;
    chat_traits *traits;
    const json *tools, *kwargs; /* or NULL */
    bool closed;                /* without the generation prompt */
    bool long_ids;
    draft_vec drafts;
    VEC(str) words; /* that the prompt should show, reasoning aside */
    strbuf prompt;  /* of the last probe; empty if that was refused */
} prober;

static str new_word(prober *self, const char *stem, size_t number) {
    str word = str_of(arena_format(&self->pool, "%s%zu", stem, number));
    VEC_PUSH(&self->words, word);
    return word;
}

static draft_call new_call(prober *self, size_t number) {
    json *arguments = arena_alloc(&self->pool, 1, sizeof *arguments);
    json member = json_as_member(STR("zqkey"), json_of_text(new_word(self, "Zqvalue", number)));
    *arguments = json_of_items(&self->pool, JSON_OBJECT, &member, 1);
    chat_part part = {.kind = PART_CALL, .name = new_word(self, "zqcall", number), .arguments = arguments};
    part.call_id = str_of(self->traits->ids >= IDS_NUMBERED
                              ? arena_format(&self->pool, "functions.zqcall%zu:%zu", number, number)
                              : arena_format(&self->pool, "%s%zu", self->long_ids ? LONG_ID : SHORT_ID, number));
    return (draft_call){.part = part};
}

static void compose(prober *self, const char *letters) {
    draft_call *calls = arena_alloc(&self->pool, MAX_PROBE_CALLS, sizeof *calls);
    size_t made = 0, answered = 0;
    self->drafts.count = self->words.count = 0;
    for (size_t i = 0; letters[i] && letters[i] != ' '; i++) {
        char letter = letters[i];
        draft message = {.role = letter == 'S'          ? ROLE_SYSTEM
                                 : letter == 'D'        ? ROLE_DEVELOPER
                                 : letter == 'R'        ? ROLE_TOOL
                                 : strchr("Uu", letter) ? ROLE_USER
                                                        : ROLE_ASSISTANT,
                         .text = strchr("uaCPK", letter) ? STR("") : new_word(self, "Zqtext", i),
                         .reasoning = strchr("TKF", letter) ? STR(THOUGHT) : STR(""),
                         .calls = calls + made,
                         .call_count = letter == 'P' ? 2 : strchr("CBKF", letter) != NULL};
        for (size_t n = 0; n < message.call_count; n++, made++) {
            calls[made] = new_call(self, made);
        }
        if (letter == 'I') {
            message.text = str_of(arena_format(&self->pool, "<think>" THOUGHT "</think>%s", message.text.ptr));
        } else if (letter == 'R' && answered < made) {
            message.call_id = calls[answered].part.call_id;
            message.call_name = calls[answered++].part.name;
        } else if (letter == 'R') {
            message.call_id = STR(SHORT_ID "9");
        }
        VEC_PUSH(&self->drafts, message);
    }
}

static bool render_messages(prober *self, const json *messages) {
    const chat_format *format = self->job.format;
    chat_template_input input = {messages, self->tools, !self->closed, format->kwargs, self->kwargs};
    chat_prompt prompt = {0};
    status error = chat_template_render(&prompt, format->template, &input);
    bool rendered = !error;
    status_free(error);
    strbuf_truncate(&self->prompt, 0);
    strbuf_add(&self->prompt, strbuf_view(&prompt.text));
    chat_prompt_free(&prompt);
    return rendered;
}

static bool render(prober *self) {
    json messages = drafts_spell(&self->job, &self->drafts);
    return render_messages(self, &messages);
}

static bool shows(const prober *self, const char *word) {
    return str_contains(strbuf_view(&self->prompt), str_of(word));
}

static size_t count_shown(const prober *self, const char *word) {
    size_t count = 0;
    for (const char *at = strbuf_view(&self->prompt).ptr; (at = strstr(at, word)); at++) {
        count++;
    }
    return count;
}

static bool shows_all(prober *self) {
    const chat_traits *traits = self->traits;
    bool all =
        render(self) && (!traits->shows_tools || traits->tools_need_system || !self->tools || shows(self, TOOL_NAME));
    VEC_EACH (word, &self->words) {
        all = all && shows(self, word->ptr);
    }
    return all;
}

static bool keeps(prober *self, const char *letters) {
    compose(self, letters);
    return shows_all(self);
}

static void note_drop(prober *self, unsigned loss) {
    self->traits->loses |= loss;
    self->traits->drops |= loss;
}

/* Notes the loss if the template does not keep the drafts as they are now. */
static void check_drafts(prober *self, template_loss loss) {
    if (!shows_all(self)) {
        self->traits->loses |= loss;
        self->traits->drops |= self->prompt.len > 0 ? loss : 0;
    }
}

/* The same for each of these conversations, between spaces. Returns whether all are kept. */
static bool check(prober *self, template_loss loss, const char *conversations) {
    for (const char *rest = conversations; *rest; rest += *rest == ' ') {
        compose(self, rest);
        check_drafts(self, loss);
        rest += strcspn(rest, " ");
    }
    return !loses(&self->job, loss);
}

static bool accepts(prober *self, const char *letters) {
    compose(self, letters);
    return render(self);
}

/* The last prompt, with each `word` replaced. */
static str prompt_with(prober *self, const char *word, const char *replacement) {
    strbuf text = {0};
    const char *rest = strbuf_view(&self->prompt).ptr;
    for (const char *at; (at = strstr(rest, word)); rest = at + strlen(word)) {
        strbuf_add(&text, (str){rest, (size_t)(at - rest)});
        strbuf_add(&text, str_of(replacement));
    }
    strbuf_add(&text, str_of(rest));
    return draft_keep(&self->job, &text);
}

static str last_prompt(prober *self) {
    return str_of(arena_format(&self->pool, "%s", strbuf_view(&self->prompt).ptr));
}

/* Whether the template knows the role of that message in the last probe: many print any role's name as it is. */
static bool knows_role(prober *self, size_t index) {
    str known = last_prompt(self);
    json list = drafts_spell(&self->job, &self->drafts);
    json *messages = (json *)json_of_items(&self->pool, JSON_ARRAY, list.items, list.count).items;
    messages[index] = json_of_items(&self->pool, JSON_OBJECT, messages[index].items, messages[index].count);
    json *role = (json *)messages[index].items;
    const char *name = role->text.ptr;
    /* Its first letter stays, which some make a capital. */
    role->text = str_of(arena_format(&self->pool, "%czqrole", name[0]));
    list.items = messages;
    return !render_messages(self, &list) || !str_equal(prompt_with(self, "zqrole", name + 1), known);
}

static void learn_tools(prober *self) {
    static const json NO_TOOLS = {.type = JSON_ARRAY, .items = &NO_TOOLS};
    chat_traits *traits = self->traits;
    const json *tools = self->tools;
    if (accepts(self, "U")) {
        traits->shows_tools = shows(self, TOOL_NAME);
        if (tools && !traits->shows_tools && accepts(self, "SU")) {
            bool beside_system = shows(self, TOOL_NAME);
            json member = json_as_member(STR("tools"), json_of_text(str_of(TOOLS)));
            self->drafts.items[0].extras = (json){.type = JSON_OBJECT, .items = &member, .count = 1};
            traits->shows_tools = traits->tools_need_system = render(self) && shows(self, TOOL_NAME);
            traits->tools_in_system = traits->shows_tools && !beside_system;
        }
        return;
    }
    self->tools = tools ? NULL : &NO_TOOLS;
    bool otherwise = accepts(self, "U");
    traits->refuses_tools = otherwise && tools;
    traits->needs_tool_list = otherwise && !tools;
    /* One that needs a variable of the request's gets everything as it is. */
    traits->shows_tools = traits->shows_calls = !otherwise;
    self->tools = otherwise ? self->tools : tools;
}

static void learn_order(prober *self) {
    if (check(self, LOSES_SYSTEM, "SU") && keeps(self, "UA") && !check(self, LOSES_ANSWERED_SYSTEM, "SUA")) {
        /* Once the first has gone into a user's message, the second would be lost in its place. */
        note_drop(self, LOSES_SECOND_SYSTEM);
    }
    check(self, LOSES_LONE_SYSTEM, "S");
    check(self, LOSES_SECOND_SYSTEM, "SSU");
    check(self, LOSES_LATER_SYSTEM, "SUASU SUS");
    check(self, LOSES_ONLY_LATER_SYSTEM, "UASU US");
    self->traits->knows_developer = keeps(self, "DU") && knows_role(self, 0);
    if (self->traits->knows_developer) {
        check(self, LOSES_SECOND_DEVELOPER, "SDU DSU DUADU");
    }
    check(self, LOSES_NO_USER, "A");
    check(self, LOSES_OPENING_ASSISTANT, "AU");
    check(self, LOSES_GREETING, "SAU");
    check(self, LOSES_SECOND_USER, "UU");
    check(self, LOSES_SECOND_ASSISTANT, "UAAU");
    check(self, LOSES_EMPTY_USER, "uAU");
    check(self, LOSES_EMPTY_ASSISTANT, "UaU");
}

/* An object that is merely printed comes out in Python's quotes, which no model writes. */
static bool shows_call(prober *self, bool may_be_printed) {
    accepts(self, "UCR");
    return shows(self, "Zqvalue0") && (may_be_printed || !shows(self, "'zqkey'")) && !shows(self, "\\\"zqkey");
}

static bool find_form_of_calls(prober *self) {
    chat_traits *traits = self->traits;
    for (int form = 0; form < 16; form++) {
        traits->needs_null = form & 1;
        traits->string_arguments = form & 2;
        traits->needs_result_name = form & 4;
        if (shows_call(self, form & 8)) {
            return true;
        }
        /* A template that renders and shows no call will not show one for a result's name or in Python's quotes. */
        if (form == 3 && self->prompt.len > 0 && !shows(self, "zqcall0")) {
            break;
        }
    }
    traits->needs_null = traits->string_arguments = traits->needs_result_name = false;
    return false;
}

static void learn_ids(prober *self) {
    chat_traits *traits = self->traits;
    bool is_mistral = shows(self, "[TOOL_CALLS]"), hides_name = !shows(self, "zqcall0");
    bool numbers = shows(self, "functions.zqcall0:0") && shows(self, SHORT_ID);
    self->long_ids = true;
    /* Mistral's models were trained on short ids, though only some of their templates insist. */
    traits->ids = is_mistral || !accepts(self, "UCR") ? IDS_SHORT : IDS_ANY;
    self->long_ids = false;
    if (hides_name || numbers) {
        bool by_turn = accepts(self, "UCRCR") && shows(self, "functions.zqcall1:0");
        traits->ids = by_turn ? IDS_NUMBERED_BY_TURN : IDS_NUMBERED;
    }
    /* Two calls of one tool, whose results then swap their ids. */
    compose(self, "UPRR");
    draft *drafts = self->drafts.items;
    drafts[3].call_name = drafts[1].calls[1].part.name = drafts[1].calls[0].part.name;
    render(self);
    str in_order = last_prompt(self);
    drafts[2].call_id = drafts[1].calls[1].part.call_id;
    drafts[3].call_id = drafts[1].calls[0].part.call_id;
    traits->pairs_by_id = render(self) && !str_equal(strbuf_view(&self->prompt), in_order);
}

/* A result gets its tool's name only if the prompt has a hole without it, since other templates show it as an extra. */
static bool leaves_hole_for_name(prober *self) {
    accepts(self, "UCR");
    str nameless = last_prompt(self);
    json name = json_as_member(STR("name"), json_of_text(STR("zqname")));
    self->drafts.items[2].extras = (json){.type = JSON_OBJECT, .items = &name, .count = 1};
    return render(self) && shows(self, "zqname") &&
           (str_equal(prompt_with(self, "zqname", ""), nameless) ||
            str_equal(prompt_with(self, "zqname", "None"), nameless) ||
            str_equal(prompt_with(self, "zqname", "unknown"), nameless));
}

/* The last prompt, from the end of one word to the start of a later one. Its ptr is NULL if it has no such words. */
static str shown_between(prober *self, const char *first, const char *second) {
    const char *begin = strstr(strbuf_view(&self->prompt).ptr, first);
    const char *end = begin ? strstr(begin + strlen(first), second) : NULL;
    return end ? keep_text(&self->pool, (str){begin + strlen(first), (size_t)(end - begin) - strlen(first)}) : (str){0};
}

/* For a template that puts the text beside calls after their results, as Gemma 4's does: see remarks.c. */
static void learn_place_of_remarks(prober *self) {
    if (!keeps(self, "UBR") || !shown_between(self, "Zqtext2", "Zqtext1").ptr) {
        return;
    }
    accepts(self, "UAU");
    str to_answer = shown_between(self, "Zqtext0", "Zqtext1"), to_user = shown_between(self, "Zqtext1", "Zqtext2");
    accepts(self, "UCR");
    str to_call = shown_between(self, "Zqtext0", "zqcall0");
    if (!to_answer.ptr || !to_user.ptr || to_call.len <= to_answer.len || !str_starts_with(to_call, to_answer) ||
        to_call.len - to_answer.len >= MAX_CALL_OPENING_BYTES) {
        note_drop(self, LOSES_REMARK);
        return;
    }
    memcpy(self->traits->call_opening, to_call.ptr + to_answer.len, to_call.len - to_answer.len);
    /* It may also take two messages of the assistant's for one turn, yet write the turn's end between them. */
    accepts(self, "UAAU");
    str between_answers = shown_between(self, "Zqtext1", "Zqtext2");
    if (between_answers.len > 0 && str_starts_with(to_user, between_answers)) {
        note_drop(self, LOSES_SECOND_ASSISTANT);
    }
}

static void learn_details_of_calls(prober *self) {
    chat_traits *traits = self->traits;
    size_t with_empty_text = self->prompt.len;
    learn_ids(self);
    if (!traits->needs_null) {
        traits->needs_null = true;
        traits->prefers_null = shows_call(self, true) && self->prompt.len < with_empty_text;
        traits->needs_null = false;
    }
    traits->needs_result_name = traits->needs_result_name || leaves_hole_for_name(self);
    if (!keeps(self, "UCR")) {
        note_drop(self, LOSES_RESULT);
        return;
    }
    self->drafts.items[1].calls[0].part.arguments = &(json){.type = JSON_STRING, .text = STR("Zqvalue0")};
    check_drafts(self, LOSES_TEXT_ARGUMENTS);
    if (keeps(self, "UPRRCR") && traits->ids == IDS_ANY) {
        self->drafts.items[5].call_id = self->drafts.items[4].calls[0].part.call_id = self->drafts.items[3].call_id;
        check_drafts(self, LOSES_REPEATED_ID);
    }
    check(self, LOSES_SECOND_CALL, "UPRR");
    check(self, LOSES_LAST_CALL, "UC");
    check(self, LOSES_OPENING_CALL, "CRAU");
    check(self, LOSES_CALLS_ALONE, "SCR");
    if (check(self, LOSES_REMARK, "UBR") && keeps(self, "UCRAU")) {
        check(self, LOSES_ANSWERED_REMARK, "UBRAU");
        check(self, LOSES_LATER_REMARK, "UCRBR");
    }
    learn_place_of_remarks(self);
    if (loses(&self->job, LOSES_SECOND_ASSISTANT)) {
        check(self, LOSES_SECOND_ANSWER, "UACRAU");
    }
    check(self, LOSES_USER_AFTER_CALL, "UCU");
    check(self, LOSES_USER_AFTER_RESULT, "UCRU");
    check(self, LOSES_ORPHAN_RESULT, "UR UAR");
    check(self, LOSES_DISPLACED_RESULT, "UCUR UCAR UCCRR");
    /* gpt-oss's template names each result after the latest call. */
    if (count_shown(self, "zqcall0") != count_shown(self, "zqcall1")) {
        note_drop(self, LOSES_DISPLACED_RESULT);
    }
}

static void learn_calls(prober *self) {
    chat_traits *traits = self->traits;
    traits->shows_calls = find_form_of_calls(self);
    if (traits->shows_calls) {
        learn_details_of_calls(self);
        return;
    }
    /* A model that never saw tools has not seen the role `tool` either, though its template may print it. */
    if (!keeps(self, "UAR") || !(traits->shows_tools || knows_role(self, 2))) {
        note_drop(self, LOSES_RESULT);
        return;
    }
    check(self, LOSES_ORPHAN_RESULT, "UR");
    check(self, LOSES_USER_AFTER_RESULT, "UARU");
}

/* Most templates show only the reasoning of the last turn, and some only that before a call. */
static bool shows_thought(prober *self) {
    self->closed = true;
    bool shown = keeps(self, "UT") && shows(self, THOUGHT);
    self->closed = false;
    return shown || (self->traits->shows_calls && keeps(self, "UKR") && shows(self, THOUGHT));
}

static void learn_reasoning(prober *self) {
    static const char *const keys[] = {NULL, "reasoning", "thinking", "thought", "tool_plan"};
    chat_traits *traits = self->traits;
    json kwargs = thinking_kwargs(&self->job, &(conversation){.thinking = THINKING_ON});
    self->kwargs = &kwargs;
    for (size_t i = 0; i < COUNT_OF(keys) && !traits->shows_reasoning; i++) {
        traits->reasoning_key = keys[i];
        traits->shows_reasoning = shows_thought(self);
    }
    if (!traits->shows_reasoning) {
        traits->reasoning_key = NULL;
        traits->reasoning_parts = true;
        /* A template that merely prints the list of parts does not read it. */
        traits->reasoning_parts = traits->shows_reasoning =
            shows_thought(self) && !shows(self, "'thinking'") && !shows(self, "\"thinking\"");
    }
    if (traits->shows_reasoning) {
        traits->foreign_think_tags =
            !shows(self, "</think>") && accepts(self, "UIU") && shows(self, THOUGHT "</think>");
        if (traits->shows_calls && !loses(&self->job, LOSES_REMARK)) {
            check(self, LOSES_REASONED_REMARK, "UFR");
        }
    }
    self->kwargs = NULL;
}

static bool probe_thinking(void *context, strbuf *prompt, const char *system, const json *kwargs) {
    prober *self = context;
    compose(self, system ? "SU" : "U");
    self->drafts.items[0].text = system ? str_of(system) : self->drafts.items[0].text;
    self->kwargs = kwargs;
    bool rendered = render(self);
    self->kwargs = NULL;
    strbuf_truncate(prompt, 0);
    strbuf_add(prompt, strbuf_view(&self->prompt));
    return rendered;
}

static void learn(chat_traits *traits, strbuf *written, const chat_format *format, bool with_tools) {
    prober self = {.traits = traits};
    self.job = (drafting){&self.pool, format, traits};
    if (with_tools) {
        status_free(json_parse(&self.tools, &self.pool, str_of(TOOLS), MAX_PROBE_JSON_VALUES));
    }
    if (!keeps(&self, "U")) {
        traits->text_parts = true;
        traits->text_parts = keeps(&self, "U");
    }
    learn_tools(&self);
    /* Nothing can be learnt about order from a template that does not show the plainest of chats. */
    if (keeps(&self, "UAU")) {
        learn_order(&self);
        learn_calls(&self);
    }
    if (accepts(&self, "U")) {
        traits->thinking = thinking_learn(probe_thinking, &self);
        learn_reasoning(&self);
    } else {
        traits->thinking = thinking_unknown();
    }
    if (accepts(&self, traits->shows_calls ? "SUKRTU" : "SUTU") || accepts(&self, "UAU")) {
        strbuf_add(written, strbuf_view(&self.prompt));
    }
    strbuf_free(&self.prompt);
    VEC_FREE(&self.words);
    VEC_FREE(&self.drafts);
    arena_free(&self.pool);
}

template_traits *template_traits_learn(const chat_format *format) {
    template_traits *self = mem_alloc(1, sizeof *self);
    learn(&self->plain, &self->written, format, false);
    learn(&self->with_tools, &self->written, format, true);
    return self;
}

void template_traits_free(template_traits *self) {
    if (self) {
        strbuf_free(&self->written);
        free(self);
    }
}

const chat_traits *chat_traits_of(const chat_format *format, bool has_tools) {
    return has_tools ? &format->traits->with_tools : &format->traits->plain;
}
