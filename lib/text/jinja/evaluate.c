/* Expressions and calls. */
#include "lib/text/jinja/evaluator.h"
#include "lib/text/jinja/text.h"

static jinja_value evaluate_list(jinja_evaluator *state, const jinja_node *node) {
    jinja_value list = JINJA_EMPTY(node->kind == NODE_LIST ? JINJA_LIST : JINJA_TUPLE);
    for (const jinja_node *item = node->first; item; item = item->next) {
        list.count++;
    }
    jinja_value *items = jinja_allocate(state->run, list.count * sizeof *items);
    list.items = items;
    for (const jinja_node *item = node->first; item; item = item->next) {
        *items++ = jinja_evaluate(state, item);
    }
    return list;
}

static jinja_value evaluate_dict(jinja_evaluator *state, const jinja_node *node) {
    jinja_value dict = jinja_dict_new(state->run, JINJA_DICT);
    for (const jinja_node *item = node->first; item; item = item->next->next) {
        jinja_value key = jinja_evaluate(state, item);
        jinja_dict_put(state->run, dict.dict, key, jinja_evaluate(state, item->next));
    }
    return dict;
}

/* `node` is a NODE_ATTRIBUTE or a NODE_ITEM. */
static jinja_value evaluate_member(jinja_evaluator *state, const jinja_node *node, jinja_value object) {
    bool dotted = node->kind == NODE_ATTRIBUTE;
    jinja_value key = dotted ? jinja_string(*node->name) : jinja_evaluate(state, node->second);
    jinja_value member = object.type == JINJA_LOOP && key.type == JINJA_STRING
                             ? jinja_loop_attribute(state, object.loop, jinja_text(key))
                             : jinja_member(state->run, object, key, dotted);
    if (member.type == JINJA_UNDEFINED) {
        member.name = node->name;
    }
    return member;
}

static jinja_value evaluate_slice(jinja_evaluator *state, const jinja_node *node, jinja_value object) {
    jinja_value start = jinja_evaluate(state, node->second);
    jinja_value stop = jinja_evaluate(state, node->second->next);
    return jinja_slice(state->run, object, start, stop, jinja_evaluate(state, node->second->next->next));
}

static jinja_value evaluate_comparison(jinja_evaluator *state, const jinja_node *node, jinja_value left) {
    for (const jinja_node *operand = node->second; operand; operand = operand->next) {
        jinja_value right = jinja_evaluate(state, operand->first);
        if (!jinja_truth(jinja_operate(state->run, operand->operation, left, right))) {
            return jinja_bool(false);
        }
        left = right;
    }
    return jinja_bool(true);
}

static void push_argument(jinja_evaluator *state, jinja_value keyword, jinja_value value) {
    if (jinja_spend(state->run, 1) &&
        jinja_can_allocate(state->run, 2 * state->arguments.count * sizeof(jinja_argument))) {
        VEC_PUSH(&state->arguments, (jinja_argument){keyword, value});
    }
}

static void push_arguments(jinja_evaluator *state, const jinja_node *node) {
    jinja_value value = jinja_evaluate(state, node->first);
    if (node->kind == NODE_ARGUMENT) {
        push_argument(state, node->name ? jinja_string(*node->name) : JINJA_EMPTY(JINJA_ABSENT), value);
    } else if (node->kind == NODE_SPREAD) {
        jinja_value list = jinja_iterate(state->run, value);
        for (size_t i = 0; i < list.count && !state->run->error; i++) {
            push_argument(state, JINJA_EMPTY(JINJA_ABSENT), jinja_item(list, i));
        }
    } else if (value.type == JINJA_DICT) {
        for (const jinja_entry *entry = value.dict->first; entry; entry = entry->next) {
            push_argument(state, jinja_expect_string(state->run, entry->key), entry->value);
        }
    } else {
        jinja_fail_type(state->run, "** needs a dict, not", value);
    }
}

/* The result is good until the next evaluation. */
static jinja_arguments evaluate_arguments(jinja_evaluator *state, const jinja_node *call) {
    size_t base = state->arguments.count;
    for (const jinja_node *argument = call->second; argument; argument = argument->next) {
        push_arguments(state, argument);
    }
    jinja_arguments arguments = {state->arguments.items + base, state->arguments.count - base};
    state->arguments.count = base;
    return arguments;
}

static void bind_parameters(jinja_evaluator *state, const jinja_node *definition, jinja_arguments arguments) {
    size_t position = 0;
    size_t used = 0;
    for (const jinja_node *parameter = definition->first; parameter; parameter = parameter->next) {
        jinja_value value = jinja_argument_for(state->run, arguments, position++, *parameter->name);
        used += value.type != JINJA_ABSENT;
        if (value.type == JINJA_ABSENT && !parameter->first) {
            value = (jinja_value){.type = JINJA_UNDEFINED, .name = parameter->name};
        }
        jinja_bind(state, parameter->name, value);
    }
    if (used != arguments.count) {
        jinja_fail(state->run, "the macro '%.*s' does not take these arguments", STR_ARG(*definition->name));
    }
    for (const jinja_node *parameter = definition->first; parameter; parameter = parameter->next) {
        if (parameter->first && jinja_look_up(state, parameter->name).type == JINJA_ABSENT) {
            jinja_bind(state, parameter->name, (jinja_value){.type = JINJA_UNDEFINED, .name = parameter->name});
            jinja_bind(state, parameter->name, jinja_evaluate(state, parameter->first));
        }
    }
}

static jinja_value call_macro(jinja_evaluator *state, const jinja_macro *macro, jinja_arguments arguments) {
    jinja_scope *previous = jinja_open_scope(state, macro->scope);
    bind_parameters(state, macro->definition, arguments);
    jinja_value text = jinja_capture(state, macro->definition->second);
    jinja_close_scope(state, previous);
    return text;
}

/* The list in a namespace that `callee`, as in `ns.queue.append` or `ns.queue.pop`, would change; or NULL. */
static jinja_value *queue_of(jinja_evaluator *state, const jinja_node *callee) {
    const jinja_node *list = callee->first;
    if (callee->kind != NODE_ATTRIBUTE || list->kind != NODE_ATTRIBUTE || list->first->kind != NODE_VARIABLE ||
        !jinja_is_listed(*callee->name, "append pop")) {
        return NULL;
    }
    jinja_value owner = jinja_look_up(state, list->first->name);
    return owner.type == JINJA_NAMESPACE ? jinja_dict_find(state->run, owner.dict, jinja_string(*list->name)) : NULL;
}

/* transformers forbids these, but copies of Kimi's templates that were written for llama.cpp keep their ids so. */
static jinja_value change_queue(jinja_run *run, jinja_value *list, bool appends, jinja_arguments arguments) {
    jinja_value none = JINJA_EMPTY(JINJA_NONE);
    if (list->type != JINJA_LIST || arguments.count > 1 || (appends && arguments.count == 0)) {
        return jinja_fail(run, "'append' and 'pop' need a list and one argument");
    }
    if (appends) {
        jinja_push(run, list, arguments.items[0].value);
        return none;
    }
    int64_t index = arguments.count ? jinja_expect_integer(run, arguments.items[0].value) : -1;
    if (list->count == 0 || (index != 0 && index != -1)) {
        return jinja_fail(run, "'pop' takes only the first or the last item of a list that has one");
    }
    jinja_value item = jinja_index(run, *list, index);
    *list = jinja_slice(run, *list, index ? none : jinja_integer(1), index ? jinja_integer(-1) : none, none);
    return item;
}

static jinja_value evaluate_call(jinja_evaluator *state, const jinja_node *node) {
    const jinja_node *callee = node->first;
    jinja_value *queue = queue_of(state, callee);
    if (queue) {
        return change_queue(state->run, queue, str_is(*callee->name, "append"), evaluate_arguments(state, node));
    }
    bool is_member = callee->kind == NODE_ATTRIBUTE || callee->kind == NODE_ITEM;
    jinja_value object = jinja_evaluate(state, is_member ? callee->first : callee);
    jinja_value function = is_member ? evaluate_member(state, callee, object) : object;
    jinja_arguments arguments = evaluate_arguments(state, node);
    if (function.type == JINJA_MACRO) {
        return call_macro(state, function.macro, arguments);
    }
    /* A method does not remember its object, so it must be called where it is named. */
    if (function.type == JINJA_FUNCTION || (function.type == JINJA_METHOD && callee->name &&
                                            jinja_find_method(object, *callee->name) == function.function)) {
        return jinja_call_builtin(state->run, function.function, object, arguments);
    }
    return jinja_fail_type(state->run, "cannot call", function);
}

static jinja_value evaluate_capture(jinja_evaluator *state, const jinja_node *node) {
    jinja_scope *previous = jinja_open_scope(state, state->scope);
    jinja_value text = jinja_capture(state, node->first);
    jinja_close_scope(state, previous);
    return text;
}

/* The nodes that start by evaluating their `first`. */
static jinja_value evaluate_operation(jinja_evaluator *state, const jinja_node *node, jinja_value first) {
    switch (node->kind) {
    case NODE_ATTRIBUTE:
    case NODE_ITEM:
        return evaluate_member(state, node, first);
    case NODE_SLICE:
        return evaluate_slice(state, node, first);
    case NODE_BUILTIN:
        if (!node->builtin) {
            return jinja_fail(state->run, "there is no filter or test named '%.*s'", STR_ARG(*node->name));
        }
        return jinja_call_builtin(state->run, node->builtin, first, evaluate_arguments(state, node));
    case NODE_NOT:
        return jinja_bool(!jinja_truth(first));
    case NODE_NEGATE:
        return jinja_negate(state->run, first);
    case NODE_AND:
    case NODE_OR:
        return jinja_truth(first) == (node->kind == NODE_OR) ? first : jinja_evaluate(state, node->second);
    case NODE_COMPARE:
        return evaluate_comparison(state, node, first);
    case NODE_CHOICE:
        node = jinja_truth(first) ? node->second : node->third;
        return node ? jinja_evaluate(state, node) : JINJA_EMPTY(JINJA_UNDEFINED);
    default:
        return jinja_operate(state->run, node->operation, first, jinja_evaluate(state, node->second));
    }
}

static jinja_value evaluate_node(jinja_evaluator *state, const jinja_node *node) {
    switch (node->kind) {
    case NODE_CONSTANT:
        return node->constant;
    case NODE_VARIABLE:
        return jinja_look_up(state, node->name);
    case NODE_LIST:
    case NODE_TUPLE:
        return evaluate_list(state, node);
    case NODE_DICT:
        return evaluate_dict(state, node);
    case NODE_CALL:
        return evaluate_call(state, node);
    case NODE_CAPTURE:
        return evaluate_capture(state, node);
    default:
        return evaluate_operation(state, node, jinja_evaluate(state, node->first));
    }
}

jinja_value jinja_evaluate(jinja_evaluator *state, const jinja_node *expression) {
    jinja_run *run = state->run;
    if (!jinja_enter(run)) {
        return JINJA_EMPTY(JINJA_UNDEFINED);
    }
    int outer_line = run->line;
    run->line = expression->line;
    jinja_value value = evaluate_node(state, expression);
    run->line = outer_line;
    jinja_leave(run);
    return value;
}
