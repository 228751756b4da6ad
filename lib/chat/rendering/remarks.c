/* Text beside calls, under a template that would put it after their results. Gemma 4's reads a turn's content as the
 * answer to them, and so ends the turn and opens no new one. No order of messages gives what the model itself wrote,
 * which is the text and then the calls in one turn. So the template gets such a turn without its text, and with a
 * numbered tag before the name of its first call. In the prompt the tag is removed, and the text goes before that call.
 *
 * The tag counts as the template's own text, so no request can forge one. */
#include <stdlib.h>
#include <string.h>

#include "lib/chat/rendering/draft.h"

#define TAG "REMARK_BEFORE_CALL_"
#define TAG_END ';'

static str tagged_name(const drafting *job, str name, size_t number) {
    strbuf tagged = {0};
    chat_add_own_text(&tagged, str_of(arena_format(job->pool, TAG "%zu%c", number, TAG_END)));
    strbuf_add(&tagged, name);
    return draft_keep(job, &tagged);
}

void remarks_take(str_vec *out, draft_vec *drafts, const drafting *job) {
    size_t kept = 0;
    for (size_t i = 0; i < drafts->count; i++) {
        draft turn = drafts->items[i];
        const draft *before = kept > 0 ? &drafts->items[kept - 1] : NULL;
        if (turn.call_count > 0 && before && before->role == ROLE_ASSISTANT && before->call_count == 0 &&
            loses(job, LOSES_SECOND_ASSISTANT)) {
            turn.text = draft_paragraphs(job, before->text, turn.text);
            turn.reasoning = draft_paragraphs(job, before->reasoning, turn.reasoning);
            kept--;
        }
        if (turn.call_count > 0 && turn.text.len > 0) {
            turn.calls[0].part.name = tagged_name(job, turn.calls[0].part.name, out->count);
            VEC_PUSH(out, str_trim(turn.text));
            turn.text.len = 0;
        }
        drafts->items[kept++] = turn;
    }
    drafts->count = kept;
}

/* A template may repeat a call's name, and with it the tag, in the result. Only the call gets the remark. */
static void add_template_text(chat_prompt *out, str text, str_vec *remarks, str call_opening) {
    for (const char *tag; (tag = memmem(text.ptr, text.len, TAG, strlen(TAG)));) {
        char *end;
        size_t number = strtoul(tag + strlen(TAG), &end, 10), after = (size_t)(end - text.ptr) + 1;
        if (after > text.len || *end != TAG_END || number >= remarks->count) {
            break;
        }
        str before = str_slice(text, 0, (size_t)(tag - text.ptr));
        size_t place = before.len - (str_ends_with(before, call_opening) ? call_opening.len : 0);
        strbuf_add(&out->text, str_slice(before, 0, place));
        if (place < before.len) {
            chat_prompt_add(out, remarks->items[number]);
            remarks->items[number].len = 0;
        }
        strbuf_add(&out->text, str_slice(before, place, before.len));
        text = str_slice(text, after, text.len);
    }
    strbuf_add(&out->text, text);
}

void remarks_put_back(chat_prompt *prompt, str_vec *remarks, const drafting *job) {
    chat_prompt out = {0};
    str text = strbuf_view(&prompt->text), call_opening = str_of(job->traits->call_opening);
    size_t done = 0;
    VEC_EACH (span, &prompt->request_spans) {
        add_template_text(&out, str_slice(text, done, span->begin), remarks, call_opening);
        chat_prompt_add(&out, str_slice(text, span->begin, span->end));
        done = span->end;
    }
    add_template_text(&out, str_slice(text, done, text.len), remarks, call_opening);
    chat_prompt_free(prompt);
    *prompt = out;
}
