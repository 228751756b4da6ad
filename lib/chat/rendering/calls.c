/* Earlier calls and their results: which answers which, the shape of their ids, their order, and their form as text
 * under a template that has none for them. */
#include <ctype.h>
#include <sodium.h>
#include <string.h>

#include "lib/base/map.h"
#include "lib/chat/rendering.h"
#include "lib/chat/rendering/draft.h"

enum { SHORT_ID_CHARACTERS = 9, ID_HASH_BYTES = 24 };

typedef struct {
    draft_call *call; /* NULL for an orphan */
    bool follows;     /* only results stand between it and its call's turn, or for an orphan, any turn of calls */
} pairing;

/* Some clients give no ids, or the same one to every call. Their results are then paired by place. */
static void pair_results(pairing *pairs, draft_vec *drafts) {
    map by_id = {0};
    draft_call *next = NULL, *end = NULL; /* the calls that the present run of results follows */
    size_t turn = SIZE_MAX;
    for (size_t i = 0; i < drafts->count; i++) {
        draft *message = &drafts->items[i];
        if (message->role != ROLE_TOOL) {
            turn = message->call_count > 0 ? i : SIZE_MAX;
            next = message->calls;
            end = next ? next + message->call_count : NULL;
            for (size_t n = next ? message->call_count : 0; n-- > 0;) {
                message->calls[n].turn = i;
                if (message->calls[n].part.call_id.len > 0) {
                    map_put(&by_id, message->calls[n].part.call_id, &message->calls[n]);
                }
            }
            continue;
        }
        while (next != end && next->result) {
            next++;
        }
        draft_call *call = message->call_id.len > 0 ? map_get(&by_id, message->call_id) : NULL;
        if (!call || call->result) {
            bool by_place = next != end && (message->call_id.len == 0 || next->part.call_id.len == 0 ||
                                            str_equal(next->part.call_id, message->call_id));
            call = by_place ? next : NULL;
        }
        pairs[i] = (pairing){call, call ? call->turn == turn : turn != SIZE_MAX};
        if (call) {
            call->result = message;
        }
    }
    map_free(&by_id);
}

static str short_id(const drafting *job, str id) {
    static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
    bool fits = id.len == SHORT_ID_CHARACTERS;
    for (size_t i = 0; fits && i < id.len; i++) {
        fits = isalnum((unsigned char)id.ptr[i]);
    }
    if (fits) {
        return id;
    }
    uint8_t hash[ID_HASH_BYTES];
    crypto_generichash(hash, sizeof hash, (const uint8_t *)(id.ptr ? id.ptr : ""), id.len, NULL, 0);
    char *made = arena_alloc(job->pool, SHORT_ID_CHARACTERS + 1, 1);
    for (size_t i = 0; i < SHORT_ID_CHARACTERS; i++) {
        made[i] = alphabet[hash[i] % (sizeof alphabet - 1)];
    }
    return (str){made, SHORT_ID_CHARACTERS};
}

static str numbered_id(const drafting *job, const chat_part *call, size_t number) {
    strbuf id = {0};
    strbuf_add(&id, STR("functions."));
    strbuf_add(&id, call->name);
    strbuf_add_char(&id, ':');
    if (call->call_id.len > id.len && str_starts_with(call->call_id, strbuf_view(&id))) {
        strbuf_free(&id);
        return call->call_id;
    }
    strbuf_printf(&id, "%zu", number);
    return draft_keep(job, &id);
}

static str unique_id(const drafting *job, map *used, str id) {
    id = id.ptr ? id : STR("");
    if (map_get(used, id)) {
        id = str_of(arena_format(job->pool, "repeated_id_%zu", used->count));
    }
    map_put(used, id, used);
    return id;
}

/* A conversation may have begun with another model, or come through a protocol that has ids of its own. */
static void reshape_ids(const drafting *job, const pairing *pairs, draft_vec *drafts) {
    id_shape shape = job->traits->ids;
    size_t number = 0;
    map used = {0};
    for (size_t i = 0; i < drafts->count; i++) {
        draft *message = &drafts->items[i];
        number = shape == IDS_NUMBERED_BY_TURN ? 0 : number;
        for (size_t n = 0; n < message->call_count; n++) {
            chat_part *call = &message->calls[n].part;
            call->call_id = loses(job, LOSES_REPEATED_ID) ? unique_id(job, &used, call->call_id) : call->call_id;
            if (shape != IDS_ANY) {
                call->call_id = shape == IDS_SHORT ? short_id(job, call->call_id) : numbered_id(job, call, number++);
            }
        }
        const draft_call *call = pairs[i].call;
        if (call) {
            message->call_name = call->part.name;
            message->call_id = call->part.call_id.len > 0 ? call->part.call_id : message->call_id;
        } else if (message->role == ROLE_TOOL) {
            message->call_id =
                loses(job, LOSES_REPEATED_ID) ? unique_id(job, &used, message->call_id) : message->call_id;
            message->call_id = shape == IDS_SHORT ? short_id(job, message->call_id) : message->call_id;
        }
    }
    map_free(&used);
}

/* Many templates cut an assistant's text at </think>. JSON has another way to spell that. */
static void add_defused_json(strbuf *out, const json *value) {
    strbuf text = {0};
    chat_add_json(&text, value);
    for (size_t at = 0; at < text.len; at++) {
        str rest = str_slice(strbuf_view(&text), at, text.len);
        bool is_tag =
            rest.ptr[0] == '<' && (str_starts_with(rest, STR("</think>")) || str_starts_with(rest, STR("<think>")));
        strbuf_add(out, is_tag ? STR("\\u003c") : str_slice(rest, 0, 1));
    }
    strbuf_free(&text);
}

static draft with_calls_as_text(const drafting *job, draft turn) {
    strbuf text = {0};
    if (turn.text.len > 0) {
        strbuf_add(&text, turn.text);
        strbuf_add_char(&text, '\n');
    }
    chat_part *calls = arena_alloc(job->pool, turn.call_count, sizeof *calls);
    for (size_t i = 0; i < turn.call_count; i++) {
        calls[i] = turn.calls[i].part;
    }
    const chat_spelling *spelling = &job->format->spelling;
    if (spelling->write_calls) {
        spelling->write_calls(&text, job->format, calls, turn.call_count);
    }
    for (size_t i = 0; i < turn.call_count && !spelling->write_calls; i++) {
        json members[] = {json_as_member(STR("name"), json_of_text(calls[i].name)),
                          json_as_member(STR("arguments"), *calls[i].arguments)};
        strbuf_add(&text, i ? STR("\n") : STR(""));
        add_defused_json(&text, &(json){.type = JSON_OBJECT, .items = members, .count = COUNT_OF(members)});
    }
    turn.text = draft_keep(job, &text);
    turn.call_count = 0;
    return turn;
}

static void add_result(draft_vec *out, const drafting *job, const draft *result, bool as_text) {
    if (!as_text) {
        VEC_PUSH(out, *result);
        return;
    }
    strbuf text = {0};
    strbuf_add(&text, STR("Result of "));
    strbuf_add(&text, result->call_name.ptr ? result->call_name : STR("a tool"));
    strbuf_add(&text, STR(":\n"));
    strbuf_add(&text, result->text.ptr ? result->text : STR(""));
    VEC_PUSH(out, (draft){.role = ROLE_USER, .text = draft_keep(job, &text)});
}

/* Whether the result is placed with its call, rather than where the client put it. */
static bool goes_with_call(const drafting *job, pairing pair) {
    return pair.call && (pair.follows ? !job->traits->pairs_by_id || loses(job, LOSES_SECOND_CALL)
                                      : loses(job, LOSES_DISPLACED_RESULT));
}

/* Where the template would lose the text beside calls, that becomes a turn of its own before them. */
static draft without_remark(draft_vec *out, const drafting *job, draft turn, bool is_lost) {
    bool is_blank = turn.text.len == 0 || str_trim(turn.text).len == 0;
    if (is_lost) {
        if (!is_blank) {
            VEC_PUSH(out, (draft){.role = ROLE_ASSISTANT, .text = turn.text});
        }
        turn.text.len = 0;
    } else if (turn.reasoning.len > 0 && loses(job, LOSES_REASONED_REMARK)) {
        turn.reasoning = is_blank ? turn.reasoning : draft_paragraphs(job, turn.reasoning, turn.text);
        turn.text.len = 0;
    }
    return turn;
}

static void add_calls(draft_vec *out, const drafting *job, const pairing *pairs, const draft_vec *drafts, size_t index,
                      bool loses_remark) {
    const draft *whole = &drafts->items[index];
    bool shown = job->traits->shows_calls && !(index + 1 == drafts->count && loses(job, LOSES_LAST_CALL));
    draft turn = shown ? without_remark(out, job, *whole, loses_remark) : with_calls_as_text(job, *whole);
    bool one_by_one = shown && loses(job, LOSES_SECOND_CALL);
    turn.call_count = one_by_one ? 1 : turn.call_count;
    VEC_PUSH(out, turn);
    for (size_t n = 0; n < whole->call_count; n++) {
        if (one_by_one && n > 0) {
            VEC_PUSH(out, (draft){.role = ROLE_ASSISTANT, .calls = &whole->calls[n], .call_count = 1});
        }
        const draft *result = whole->calls[n].result;
        if (result && goes_with_call(job, pairs[result - drafts->items])) {
            add_result(out, job, result, loses(job, LOSES_RESULT));
        }
    }
}

void drafts_arrange_calls(draft_vec *drafts, const drafting *job) {
    pairing *pairs = arena_alloc(job->pool, drafts->count, sizeof *pairs);
    pair_results(pairs, drafts);
    reshape_ids(job, pairs, drafts);
    size_t last_answer = 0;
    for (size_t i = 0; i < drafts->count; i++) {
        last_answer = drafts->items[i].role == ROLE_ASSISTANT && drafts->items[i].call_count == 0 ? i : last_answer;
    }
    draft_vec out = {0};
    bool has_called = false;
    for (size_t i = 0; i < drafts->count; i++) {
        const draft *message = &drafts->items[i];
        if (message->call_count > 0) {
            add_calls(&out, job, pairs, drafts, i,
                      loses(job, LOSES_REMARK) || (i < last_answer && loses(job, LOSES_ANSWERED_REMARK)) ||
                          (has_called && loses(job, LOSES_LATER_REMARK)));
            has_called = true;
        } else if (message->role != ROLE_TOOL) {
            VEC_PUSH(&out, *message);
        } else if (!goes_with_call(job, pairs[i])) {
            bool is_orphan = !pairs[i].call && !pairs[i].follows;
            add_result(&out, job, message, loses(job, LOSES_RESULT) || (is_orphan && loses(job, LOSES_ORPHAN_RESULT)));
        }
    }
    VEC_FREE(drafts);
    *drafts = out;
}
