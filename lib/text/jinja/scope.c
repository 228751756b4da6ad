/* Variables. */
#include "lib/text/jinja/evaluator.h"

jinja_scope *jinja_open_scope(jinja_evaluator *state, jinja_scope *parent) {
    jinja_scope *previous = state->scope;
    if (state->spare_scopes) {
        state->scope = state->spare_scopes;
        state->spare_scopes = state->scope->parent;
    } else {
        state->scope = jinja_allocate(state->run, sizeof *state->scope);
    }
    *state->scope = (jinja_scope){.parent = parent};
    return previous;
}

void jinja_close_scope(jinja_evaluator *state, jinja_scope *previous) {
    jinja_scope *scope = state->scope;
    state->scope = previous;
    if (scope->kept) {
        return;
    }
    while (scope->bindings) {
        jinja_binding *binding = scope->bindings;
        scope->bindings = binding->next;
        binding->next = state->spare_bindings;
        state->spare_bindings = binding;
    }
    scope->parent = state->spare_scopes;
    state->spare_scopes = scope;
}

void jinja_keep_scope(jinja_scope *scope) {
    for (; scope && !scope->kept; scope = scope->parent) {
        scope->kept = true;
    }
}

static jinja_binding *find_binding(jinja_run *run, const jinja_scope *scope, const str *name) {
    jinja_binding *binding = scope->bindings;
    size_t passed = 0;
    for (; binding && binding->name != name; binding = binding->next) {
        passed++;
    }
    jinja_spend(run, passed / JINJA_BYTES_PER_STEP);
    return binding;
}

void jinja_bind(jinja_evaluator *state, const str *name, jinja_value value) {
    jinja_binding *binding = find_binding(state->run, state->scope, name);
    if (!binding) {
        binding = state->spare_bindings ? state->spare_bindings : jinja_allocate(state->run, sizeof *binding);
        state->spare_bindings = binding->next;
        *binding = (jinja_binding){.name = name, .next = state->scope->bindings};
        state->scope->bindings = binding;
    }
    binding->value = value;
}

static void unpack(jinja_evaluator *state, const jinja_node *targets, jinja_value value) {
    jinja_value list = jinja_iterate(state->run, value);
    size_t index = 0;
    for (; targets && index < list.count && jinja_spend(state->run, 1); targets = targets->next) {
        jinja_assign(state, targets, jinja_item(list, index++));
    }
    if (targets || index < list.count) {
        jinja_fail(state->run, "too %s values to unpack", targets ? "few" : "many");
    }
}

void jinja_assign(jinja_evaluator *state, const jinja_node *target, jinja_value value) {
    if (target->kind == NODE_VARIABLE) {
        jinja_bind(state, target->name, value);
    } else if (target->kind == NODE_TUPLE) {
        unpack(state, target->first, value);
    } else {
        jinja_value object = jinja_look_up(state, target->first->name);
        if (object.type == JINJA_NAMESPACE) {
            jinja_dict_put(state->run, object.dict, jinja_string(*target->name), value);
        } else {
            jinja_fail_type(state->run, "cannot set an attribute of", object);
        }
    }
}

jinja_value jinja_look_up(jinja_evaluator *state, const str *name) {
    for (const jinja_scope *scope = state->scope; scope; scope = scope->parent) {
        const jinja_binding *binding = find_binding(state->run, scope, name);
        if (binding) {
            return binding->value;
        }
    }
    const jinja_value *given = jinja_dict_find(state->run, state->variables, jinja_string(*name));
    if (given) {
        return *given;
    }
    const jinja_builtin *function = jinja_find_function(*name);
    return function ? (jinja_value){.type = JINJA_FUNCTION, .function = function}
                    : (jinja_value){.type = JINJA_UNDEFINED, .name = name};
}
