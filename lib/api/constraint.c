#include "lib/api/constraint.h"

#include "lib/chat/syntax.h"
#include "lib/text/grammar.h"

static void add_answer(strbuf *grammar, const api_constraint *wanted) {
    if (wanted->kind == CONSTRAINT_NONE) {
        return;
    }
    char *label = str_format(wanted->kind == CONSTRAINT_SCHEMA ? "the schema of '%s'" : "'%s'", wanted->param);
    grammar_add_space(grammar);
    if (wanted->kind == CONSTRAINT_SCHEMA) {
        grammar_add_schema(grammar, wanted->value, str_of(label));
    } else {
        grammar_add_object(grammar, NULL, str_of(label));
    }
    free(label);
}

/* `answer` is the grammar of a reply that calls nothing. */
static status make_grammar(api_request *request, const api_fields *fields, str answer, bool loosely) {
    const char *param = fields->talk.call_required || answer.len == 0 ? "tools" : fields->constraint.param;
    strbuf *grammar = &request->grammar;
    strbuf_truncate(grammar, 0);
    if (request->options.chat) {
        turn_grammar_add(grammar, fields->model->chat, &fields->talk, &request->turn, answer, loosely);
    } else {
        grammar_add_source(grammar, answer);
    }
    if (grammar->len * api_request_choices(request) > API_MAX_GRAMMAR_BYTES) {
        return api_refuse(fields->fault, param, "The size of the schemas times the choices may be at most %d bytes.",
                          API_MAX_GRAMMAR_BYTES);
    }
    if (grammar->len == 0) {
        return STATUS_OK;
    }
    status error = checked_grammars_check(fields->model->grammars, &request->cache_salt, strbuf_view(grammar),
                                          request->stamp.ran_out);
    return api_blame(fields->fault, param, error);
}

status api_constraint_settle(api_request *request, const api_fields *fields) {
    strbuf answer = {0};
    add_answer(&answer, &fields->constraint);
    status error = make_grammar(request, fields, strbuf_view(&answer), false);
    /* A tool that the model is free to pass over is never refused for its schema. */
    bool ran_out = request->stamp.ran_out && *request->stamp.ran_out;
    if (error && !ran_out && conversation_may_call(&fields->talk) && !fields->talk.call_required) {
        status_free(error);
        error = make_grammar(request, fields, strbuf_view(&answer), true);
    }
    strbuf_free(&answer);
    return error;
}
