/* The order of messages. Agents send instructions anywhere and turns out of turn, while many templates want one system
 * message and then users and assistants by turns. Each step here does nothing unless the template would lose a message
 * without it, and is one pass over the drafts. */
#include <string.h>

#include "lib/chat/rendering/draft.h"

static bool is_instruction(const draft *message) {
    return message->role == ROLE_SYSTEM || message->role == ROLE_DEVELOPER;
}

static bool is_user(const draft *message) {
    return message->role == ROLE_USER;
}

static bool is_answer(const draft *message) {
    return message->role == ROLE_ASSISTANT && message->call_count == 0;
}

static void add_paragraph(strbuf *out, str text) {
    if (text.len > 0) {
        strbuf_add(out, out->len > 0 ? STR("\n\n") : STR(""));
        strbuf_add(out, text);
    }
}

typedef bool draft_test(const draft *message);

/* Appends the drafts from `begin` to `end`, with all that pass the test merged into the last of those. */
static void add_merged(draft_vec *out, const drafting *job, const draft *begin, const draft *end, draft_test *merges) {
    size_t left = 0;
    for (const draft *message = begin; message != end; message++) {
        left += merges(message);
    }
    bool several = left > 1;
    strbuf text = {0}, reasoning = {0};
    for (const draft *message = begin; message != end; message++) {
        if (!several || !merges(message)) {
            VEC_PUSH(out, *message);
            continue;
        }
        add_paragraph(&text, message->text);
        add_paragraph(&reasoning, message->reasoning);
        if (--left == 0) {
            draft merged = *message;
            merged.text = draft_keep(job, &text);
            merged.reasoning = draft_keep(job, &reasoning);
            VEC_PUSH(out, merged);
        }
    }
}

/* Merges the drafts that pass `merges` within each run of those that pass `joins_run`. */
static void merge_runs(draft_vec *drafts, const drafting *job, draft_test *joins_run, draft_test *merges) {
    draft_vec out = {0};
    for (size_t begin = 0, end = 1; begin < drafts->count; begin = end++) {
        while (end < drafts->count && joins_run(&drafts->items[begin]) && joins_run(&drafts->items[end])) {
            end++;
        }
        add_merged(&out, job, &drafts->items[begin], &drafts->items[end], merges);
    }
    VEC_FREE(drafts);
    *drafts = out;
}

static size_t count_leading_instructions(const draft_vec *drafts) {
    size_t count = 0;
    while (count < drafts->count && is_instruction(&drafts->items[count])) {
        count++;
    }
    return count;
}

/* A later instruction that the template has no place for stays where it is, as a user's message. Moved to the top, it
 * would lose its moment, and change the start of a prompt whose KV cache could have been reused. */
static void place_instructions(draft_vec *drafts, const drafting *job) {
    size_t leading = count_leading_instructions(drafts), count = 0;
    VEC_EACH (message, drafts) {
        count += is_instruction(message);
    }
    for (size_t i = 0; i < drafts->count; i++) {
        draft *message = &drafts->items[i];
        if (!is_instruction(message)) {
            continue;
        }
        if (i >= leading && (count > 1 ? loses(job, LOSES_LATER_SYSTEM) : loses(job, LOSES_ONLY_LATER_SYSTEM))) {
            message->role = ROLE_USER;
        } else if (loses(job, LOSES_SECOND_DEVELOPER) && (count > 1 || leading == 0)) {
            message->role = ROLE_SYSTEM;
        }
    }
    if (leading > 1 && (loses(job, LOSES_SECOND_SYSTEM) || loses(job, LOSES_SYSTEM))) {
        merge_runs(drafts, job, is_instruction, is_instruction);
    }
}

/* Puts the system message, which is the first, at the start of the user's message at `index`. */
static void fold_system(draft_vec *drafts, const drafting *job, size_t index) {
    drafts->items[index].text = draft_paragraphs(job, drafts->items[0].text, drafts->items[index].text);
    memmove(drafts->items, drafts->items + 1, --drafts->count * sizeof *drafts->items);
}

static void place_first_instruction(draft_vec *drafts, const drafting *job) {
    size_t leading = count_leading_instructions(drafts);
    if (leading > 0 && leading == drafts->count && (loses(job, LOSES_LONE_SYSTEM) || loses(job, LOSES_SYSTEM))) {
        drafts->items[leading - 1].role = ROLE_USER;
    } else if (leading > 0 && loses(job, LOSES_SYSTEM) && is_user(&drafts->items[1])) {
        fold_system(drafts, job, 1);
    } else if (leading > 0 && loses(job, LOSES_SYSTEM)) {
        drafts->items[0].role = ROLE_USER;
    }
}

/* Mistral Nemo's template puts the system message into the last user's message, but only if that ends the chat. */
static void keep_answered_system(draft_vec *drafts, const drafting *job) {
    size_t user = drafts->count;
    while (user > 0 && !is_user(&drafts->items[user - 1])) {
        user--;
    }
    if (user > 0 && user < drafts->count && is_instruction(&drafts->items[0])) {
        fold_system(drafts, job, user - 1);
    }
}

/* Whether a user's message may not follow this one. `answered`: the assistant has spoken since the last user. */
static bool needs_answer(const drafting *job, const draft *message, bool answered) {
    if (answered && loses(job, LOSES_SECOND_ANSWER)) {
        return false;
    }
    return message->role == ROLE_TOOL ? loses(job, LOSES_USER_AFTER_RESULT)
                                      : message->call_count > 0 && loses(job, LOSES_USER_AFTER_CALL);
}

/* Adds the empty turns that a template needs to see users and assistants speak by turns. */
static void fill_gaps(draft_vec *drafts, const drafting *job) {
    size_t leading = count_leading_instructions(drafts);
    bool has_user = false, has_calls = false, answered = false;
    VEC_EACH (message, drafts) {
        has_user = has_user || is_user(message);
        has_calls = has_calls || message->call_count > 0 || message->role == ROLE_TOOL;
    }
    draft_vec out = {0};
    for (size_t i = 0; i < drafts->count; i++) {
        const draft *message = &drafts->items[i];
        template_loss opening = !is_answer(message) ? LOSES_OPENING_CALL
                                : leading           ? LOSES_GREETING
                                                    : LOSES_OPENING_ASSISTANT;
        bool needs_user = !has_user && loses(job, has_calls ? LOSES_CALLS_ALONE : LOSES_NO_USER);
        if (i == leading && !is_user(message) && (loses(job, opening) || needs_user)) {
            VEC_PUSH(&out, (draft){.role = ROLE_USER});
        }
        if (i > 0 && is_user(message) && needs_answer(job, &message[-1], answered)) {
            VEC_PUSH(&out, (draft){.role = ROLE_ASSISTANT});
        }
        answered = is_answer(message) || (answered && !is_user(message));
        VEC_PUSH(&out, *message);
    }
    VEC_FREE(drafts);
    *drafts = out;
}

static bool is_not_user(const draft *message) {
    return !is_user(message);
}

void drafts_arrange_turns(draft_vec *drafts, const drafting *job) {
    place_instructions(drafts, job);
    place_first_instruction(drafts, job);
    if (loses(job, LOSES_SECOND_USER)) {
        merge_runs(drafts, job, is_user, is_user);
    }
    if (loses(job, LOSES_SECOND_ASSISTANT) || loses(job, LOSES_SECOND_ANSWER)) {
        merge_runs(drafts, job, loses(job, LOSES_SECOND_ANSWER) ? is_not_user : is_answer, is_answer);
    }
    fill_gaps(drafts, job);
    if (loses(job, LOSES_ANSWERED_SYSTEM)) {
        keep_answered_system(drafts, job);
    }
}
