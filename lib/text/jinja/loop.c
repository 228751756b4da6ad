/* `for`, and the `loop` variable. */
#include "lib/text/jinja/evaluator.h"

/* As in Jinja, a loop's condition is tried on an item only once that item is needed, since the body may change what
 * the condition reads. */
typedef struct jinja_loop {
    const jinja_node *head;
    jinja_scope *scope;
    jinja_value candidates;
    size_t tried;
    jinja_value items; /* the candidates that passed */
    size_t index;
} jinja_loop;

static bool has_item(jinja_evaluator *state, jinja_loop *loop, size_t index) {
    while (index >= loop->items.count && loop->tried < loop->candidates.count && !state->run->error) {
        jinja_value candidate = jinja_item(loop->candidates, loop->tried++);
        jinja_scope *previous = jinja_open_scope(state, loop->scope);
        jinja_assign(state, loop->head->first, candidate);
        if (jinja_truth(jinja_evaluate(state, loop->head->third))) {
            jinja_push(state->run, &loop->items, candidate);
        }
        jinja_close_scope(state, previous);
    }
    return index < loop->items.count;
}

jinja_value jinja_loop_attribute(jinja_evaluator *state, jinja_loop *loop, str name) {
    jinja_value undefined = JINJA_EMPTY(JINJA_UNDEFINED);
    size_t index = loop->index;
    bool from_one = !str_ends_with(name, STR("0"));
    if (jinja_is_listed(name, "index0 index")) {
        return jinja_integer((int64_t)index + from_one);
    }
    if (str_is(name, "first")) {
        return jinja_bool(index == 0);
    }
    if (str_is(name, "last")) {
        return jinja_bool(!has_item(state, loop, index + 1));
    }
    if (str_is(name, "previtem")) {
        return index > 0 ? jinja_item(loop->items, index - 1) : undefined;
    }
    if (str_is(name, "nextitem")) {
        return has_item(state, loop, index + 1) ? jinja_item(loop->items, index + 1) : undefined;
    }
    if (jinja_is_listed(name, "length revindex0 revindex")) {
        has_item(state, loop, SIZE_MAX);
        size_t passed = str_is(name, "length") ? 0 : index + !from_one;
        return jinja_integer((int64_t)(loop->items.count - passed));
    }
    return jinja_is_listed(name, "depth0 depth") ? jinja_integer(from_one) : undefined;
}

jinja_flow jinja_execute_for(jinja_evaluator *state, const jinja_node *statement) {
    const jinja_node *head = statement->first;
    jinja_loop *loop = jinja_allocate(state->run, sizeof *loop);
    *loop = (jinja_loop){.head = head, .scope = state->scope, .items = JINJA_EMPTY(JINJA_LIST)};
    *(head->third ? &loop->candidates : &loop->items) = jinja_iterate(state->run, jinja_evaluate(state, head->second));
    /* Jinja runs `else` unless some pass reached the end of the body. */
    bool completed = false;
    jinja_flow flow = FLOW_ONWARD;
    for (size_t i = 0; flow != FLOW_BREAK && jinja_spend(state->run, 1) && has_item(state, loop, i); i++) {
        loop->index = i;
        jinja_scope *previous = jinja_open_scope(state, state->scope);
        jinja_bind(state, state->program->loop_name, (jinja_value){.type = JINJA_LOOP, .loop = loop});
        jinja_assign(state, head->first, jinja_item(loop->items, i));
        flow = jinja_execute(state, statement->second);
        completed = completed || flow == FLOW_ONWARD;
        jinja_close_scope(state, previous);
    }
    /* A namespace may still hold the loop once its scope is gone. */
    loop->tried = loop->candidates.count;
    if (completed) {
        return FLOW_ONWARD;
    }
    jinja_scope *previous = jinja_open_scope(state, state->scope);
    flow = jinja_execute(state, statement->third);
    jinja_close_scope(state, previous);
    return flow;
}
