/* Statements. */
#include "lib/text/jinja/evaluator.h"
#include "lib/text/jinja/text.h"

static jinja_flow execute_if(jinja_evaluator *state, const jinja_node *branch) {
    while (branch && branch->first && !jinja_truth(jinja_evaluate(state, branch->first))) {
        branch = branch->next;
    }
    return branch ? jinja_execute(state, branch->second) : FLOW_ONWARD;
}

static jinja_flow execute_with(jinja_evaluator *state, const jinja_node *statement) {
    jinja_scope *outer = jinja_open_scope(state, state->scope);
    jinja_scope *inner = state->scope;
    for (const jinja_node *set = statement->first; set; set = set->next) {
        state->scope = outer;
        jinja_value value = jinja_evaluate(state, set->second);
        state->scope = inner;
        jinja_assign(state, set->first, value);
    }
    jinja_flow flow = jinja_execute(state, statement->second);
    jinja_close_scope(state, outer);
    return flow;
}

static void define_macro(jinja_evaluator *state, const jinja_node *definition) {
    jinja_macro *macro = jinja_allocate(state->run, sizeof *macro);
    *macro = (jinja_macro){definition, state->scope};
    jinja_keep_scope(state->scope);
    jinja_bind(state, definition->name, (jinja_value){.type = JINJA_MACRO, .macro = macro});
}

static jinja_flow execute_one(jinja_evaluator *state, const jinja_node *statement) {
    switch (statement->kind) {
    case NODE_IF:
        return execute_if(state, statement->first);
    case NODE_FOR:
        return jinja_execute_for(state, statement);
    case NODE_WITH:
        return execute_with(state, statement);
    case NODE_BREAK:
        return FLOW_BREAK;
    case NODE_CONTINUE:
        return FLOW_CONTINUE;
    case NODE_SET:
        jinja_assign(state, statement->first, jinja_evaluate(state, statement->second));
        return FLOW_ONWARD;
    case NODE_MACRO:
        define_macro(state, statement);
        return FLOW_ONWARD;
    default:
        jinja_append(state->run, &state->output, jinja_str(state->run, jinja_evaluate(state, statement->first)));
        return FLOW_ONWARD;
    }
}

jinja_flow jinja_execute(jinja_evaluator *state, const jinja_node *statements) {
    jinja_flow flow = FLOW_ONWARD;
    for (; statements && flow == FLOW_ONWARD && jinja_enter(state->run); statements = statements->next) {
        state->run->line = statements->line;
        flow = execute_one(state, statements);
        jinja_leave(state->run);
    }
    return flow;
}

jinja_value jinja_capture(jinja_evaluator *state, const jinja_node *statements) {
    jinja_value outer = state->output;
    state->output = JINJA_LITERAL("");
    jinja_execute(state, statements);
    jinja_value captured = state->output;
    state->output = outer;
    return captured;
}

jinja_value jinja_render(jinja_run *run, const jinja_program *program, jinja_value variables) {
    jinja_evaluator state = {.run = run, .program = program, .variables = variables.dict};
    VEC_RESERVE(&state.arguments, JINJA_MAX_PARAMETERS);
    jinja_open_scope(&state, NULL);
    jinja_value text = jinja_capture(&state, program->statements);
    VEC_FREE(&state.arguments);
    return text;
}
