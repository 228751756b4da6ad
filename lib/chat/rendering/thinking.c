/* Turning thinking on and off, and its effort. Each family names its own variable for that. */
#include "lib/chat/rendering.h"
#include "lib/chat/rendering/draft.h"

#define EFFORT "reasoning_effort"
#define STRENGTH "reasoning_strength" /* its name in Muse's templates */
#define NO_THINK "/no_think"
/* An effort that no template knows. */
#define ODD_EFFORT "Zqeffort"

#define BOOL_VALUE(truth)                                                                                              \
    { .type = JSON_BOOL, .boolean = (truth) }
#define TEXT_VALUE(literal)                                                                                            \
    {                                                                                                                  \
        .type = JSON_STRING, .text = { literal, sizeof(literal) - 1 }                                                  \
    }

/* The first is the usual one, and is set even if no probe saw it matter. */
static const struct {
    const char *name;
    json off, on;
} switches[] = {
    {"enable_thinking", BOOL_VALUE(false), BOOL_VALUE(true)},
    {"thinking", BOOL_VALUE(false), BOOL_VALUE(true)},
    {"reasoning", BOOL_VALUE(false), BOOL_VALUE(true)},
    {"thinking_budget", {.type = JSON_INTEGER, .integer = 0}, {.type = JSON_INTEGER, .integer = -1}},
    {"thinking_mode", TEXT_VALUE("disabled"), TEXT_VALUE("enabled")},
    {"thinking_mode", TEXT_VALUE("chat"), TEXT_VALUE("thinking")},
};

enum { EFFORT_NONE, EFFORT_LOW = 2, EFFORT_HIGH = 4, EFFORT_OTHER = 7 };

static const char *const efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max", ODD_EFFORT};

static bool probe_with(thinking_probe *probe, void *context, strbuf *prompt, const char *name, json value) {
    json member = json_as_member(str_of(name), value);
    return probe(context, prompt, NULL, &(json){.type = JSON_OBJECT, .items = &member, .count = 1});
}

static bool are_equal(const strbuf *first, const strbuf *second) {
    return str_equal(strbuf_view(first), strbuf_view(second));
}

/* The accepted effort that is nearest, and the higher of two. Only "none" itself may become "none". NULL for none. */
static const char *nearest_effort(const thinking_traits *self, size_t wanted) {
    for (size_t distance = 0; distance < EFFORT_OTHER; distance++) {
        if (wanted + distance < EFFORT_OTHER && (self->efforts >> (wanted + distance) & 1)) {
            return efforts[wanted + distance];
        }
        if (distance < wanted && (self->efforts >> (wanted - distance) & 1)) {
            return efforts[wanted - distance];
        }
    }
    return NULL;
}

/* Returns whether the effort changes the prompt. */
static bool learn_efforts(thinking_traits *self, thinking_probe *probe, void *context) {
    strbuf prompts[COUNT_OF(efforts)] = {0}, usual = {0};
    probe(context, &usual, NULL, NULL);
    bool matters = false;
    self->efforts = 0;
    for (size_t i = 0; i < COUNT_OF(efforts); i++) {
        bool accepted = probe_with(probe, context, &prompts[i], self->effort_name, json_of_text(str_of(efforts[i])));
        self->efforts |= (unsigned)accepted << i;
        matters = matters || (accepted && !are_equal(&prompts[i], &usual));
    }
    if (matters && self->switches == 0) {
        /* gpt-oss's template prints whatever word it gets, and Solar's takes an unknown one for "high". */
        bool knows_none = (self->efforts & 1 << EFFORT_NONE) &&
                          !are_equal(&prompts[EFFORT_NONE], &prompts[EFFORT_OTHER]) &&
                          !str_contains(strbuf_view(&prompts[EFFORT_OTHER]), STR(ODD_EFFORT));
        self->effort_for_off = nearest_effort(self, knows_none ? EFFORT_NONE : EFFORT_LOW);
        self->effort_for_on = are_equal(&prompts[EFFORT_NONE], &usual) ? nearest_effort(self, EFFORT_HIGH) : NULL;
    }
    for (size_t i = 0; i < COUNT_OF(efforts); i++) {
        strbuf_free(&prompts[i]);
    }
    strbuf_free(&usual);
    return matters;
}

thinking_traits thinking_unknown(void) {
    return (thinking_traits){.effort_name = EFFORT, .efforts = ~0U};
}

thinking_traits thinking_learn(thinking_probe *probe, void *context) {
    thinking_traits self = thinking_unknown();
    strbuf off = {0}, on = {0};
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        bool matters = probe_with(probe, context, &off, switches[i].name, switches[i].off) &&
                       probe_with(probe, context, &on, switches[i].name, switches[i].on) && !are_equal(&off, &on);
        self.switches |= (unsigned)matters << i;
    }
    if (!learn_efforts(&self, probe, context) &&
        probe_with(probe, context, &on, STRENGTH, json_of_text(STR(ODD_EFFORT))) &&
        str_contains(strbuf_view(&on), STR(ODD_EFFORT))) {
        self.effort_name = STRENGTH;
        learn_efforts(&self, probe, context);
    }
    self.off_by_word = self.switches == 0 && probe(context, &off, NO_THINK, NULL) &&
                       probe(context, &on, "/think", NULL) && !are_equal(&off, &on) &&
                       !str_contains(strbuf_view(&off), STR(NO_THINK));
    strbuf_free(&on);
    strbuf_free(&off);
    return self;
}

static thinking_wish wish_of(const conversation *talk) {
    if (talk->thinking != THINKING_UNSET || talk->reasoning_effort.len == 0) {
        return talk->thinking;
    }
    return str_is(talk->reasoning_effort, efforts[EFFORT_NONE]) ? THINKING_OFF : THINKING_ON;
}

static bool request_switches(unsigned live, const conversation *talk) {
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        if ((live >> i & 1) && json_get(talk->kwargs, switches[i].name)) {
            return true;
        }
    }
    return false;
}

bool chat_declines_thinking(const chat_format *format, const conversation *talk) {
    unsigned live = chat_traits_of(format, talk->tools.count > 0)->thinking.switches;
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        const json *given = live >> i & 1 ? json_get(talk->kwargs, switches[i].name) : NULL;
        if (given) {
            return json_is(given, JSON_BOOL) && !given->boolean;
        }
    }
    return wish_of(talk) == THINKING_OFF;
}

/* Empty if the template is to get none. */
static str effort_of(const thinking_traits *self, const conversation *talk, thinking_wish wish) {
    str asked = talk->reasoning_effort;
    size_t index = 0;
    while (index < EFFORT_OTHER && !str_is(asked, efforts[index])) {
        index++;
    }
    const char *effort = NULL;
    if (wish == THINKING_OFF && self->effort_for_off) {
        effort = self->effort_for_off;
    } else if (asked.len == 0) {
        effort = wish == THINKING_ON ? self->effort_for_on : NULL;
    } else if (self->efforts >> index & 1) {
        return asked;
    } else if (index != EFFORT_OTHER) {
        effort = nearest_effort(self, index);
    }
    return str_of(effort ? effort : "");
}

json thinking_kwargs(const drafting *job, const conversation *talk) {
    const thinking_traits *self = &job->traits->thinking;
    size_t given = talk->kwargs ? talk->kwargs->count : 0, count = 0;
    json *members = arena_alloc(job->pool, COUNT_OF(switches) + 1 + given, sizeof *members);
    thinking_wish wish = wish_of(talk);
    unsigned live = self->switches ? self->switches : 1;
    for (size_t i = 0; i < COUNT_OF(switches) && wish != THINKING_UNSET && !request_switches(live, talk); i++) {
        /* An operator's budget already means "on". */
        const json *usual = json_get(job->format->kwargs, switches[i].name);
        bool is_budget = json_is(usual, JSON_INTEGER) && usual->integer > 0;
        if ((live >> i & 1) && !(is_budget && wish == THINKING_ON)) {
            json value = wish == THINKING_ON ? switches[i].on : switches[i].off;
            members[count++] = json_as_member(str_of(switches[i].name), value);
        }
    }
    str effort = effort_of(self, talk, wish);
    if (effort.len > 0) {
        members[count++] = json_as_member(str_of(self->effort_name), json_of_text(effort));
    }
    for (size_t i = 0; i < given; i++) {
        members[count++] = talk->kwargs->items[i];
    }
    return (json){.type = JSON_OBJECT, .items = members, .count = count};
}

str thinking_word(const drafting *job, const conversation *talk) {
    return job->traits->thinking.off_by_word && wish_of(talk) == THINKING_OFF ? STR(NO_THINK) : STR("");
}
