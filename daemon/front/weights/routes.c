#include "daemon/front/weights/routes.h"

#include <string.h>

#include "lib/api/admin/weights.h"

enum { MAX_QUERY_VALUES = 8, QUOTED_BYTES = 40 };

/* A client that waits for its order. */
typedef struct {
    const service *service;
    http_exchange *exchange;
    change_order *order;
    order_kind kind;
} waiter;

static void respond_empty(http_exchange *exchange) {
    http_respond_static(exchange, "text/plain; charset=utf-8", STR(""));
}

static void on_client_gone(void *context) {
    waiter *self = context;
    changes_forget(self->order);
    free(self);
}

static void on_done(void *context, api_fault fault, status error) {
    waiter *self = context;
    http_watch(self->exchange, NULL, NULL);
    if (error) {
        http_respond_error(self->exchange, fault, error);
    } else if (self->kind == ORDER_UPDATE) {
        strbuf reply = {0};
        api_update_write_success(&reply, &self->service->model);
        http_respond(self->exchange, 200, &reply);
    } else {
        respond_empty(self->exchange);
    }
    free(self);
}

static void give_order(service *owner, http_exchange *exchange, change_request request) {
    if (owner->changes.order_count >= CHANGES_MAX_ORDERS) {
        http_respond_error(exchange, (api_fault){429, NULL, "queue_full"},
                           status_fail(STATUS_LIMIT, "%d updates, sleeps and wake-ups are waiting. Try again later.",
                                       CHANGES_MAX_ORDERS));
        return;
    }
    waiter *self = mem_alloc(1, sizeof *self);
    request.done = on_done;
    request.context = self;
    *self = (waiter){owner, exchange, changes_add(&owner->changes, &request), request.kind};
    http_watch(exchange, on_client_gone, self);
}

void post_update_weights(service *self, http_exchange *exchange) {
    if (!self->changes.settings->model.update_directory) {
        http_respond_error(exchange, (api_fault){403, NULL, "update_api_disabled"},
                           status_fail(STATUS_UNSUPPORTED,
                                       "Updating the weights is turned off. To turn it on, start the server with "
                                       "model.update_directory set to the folder in which they are saved."));
        return;
    }
    strbuf body = http_take_body(exchange);
    api_weights_order asked;
    api_fault fault;
    status error = api_update_parse(&asked, &fault, &self->model, strbuf_view(&body));
    strbuf_free(&body);
    if (error) {
        http_respond_error(exchange, fault, error);
        return;
    }
    give_order(self, exchange,
               (change_request){ORDER_UPDATE, .aborts = asked.aborts, .path = asked.path, .is_confined = true});
    free(asked.path);
}

/* Sets a bit for each of `choices`, which end with NULL, that the query gives for `name`. Responds and returns false if
 * it gives anything else. */
static bool read_choices(unsigned *chosen, http_exchange *exchange, const char *name, const char *const *choices) {
    const char *values[MAX_QUERY_VALUES];
    size_t count = http_query(exchange, name, values, COUNT_OF(values));
    *chosen = 0;
    for (size_t i = 0; i < count; i++) {
        unsigned index = 0;
        while (choices[index] && strcmp(choices[index], values[i]) != 0) {
            index++;
        }
        if (!choices[index]) {
            strbuf listed = {0};
            for (const char *const *choice = choices; *choice; choice++) {
                strbuf_printf(&listed, "%s%s", choice == choices ? "" : choice[1] ? ", " : " or ", *choice);
            }
            api_fault fault;
            status error = api_refuse(&fault, name, "'%s' may be %s, but not '%.*s'.", name, listed.ptr,
                                      STR_ARG(str_excerpt(str_of(values[i]), QUOTED_BYTES)));
            strbuf_free(&listed);
            http_respond_error(exchange, fault, error);
            return false;
        }
        *chosen |= 1U << index;
    }
    return true;
}

/* One request would otherwise let any stranger turn an open server off. An operator who lets them change its weights
 * has shown that they are trusted. */
static bool is_open_to_strangers(const service *self) {
    return self->access.allow_anonymous && !self->access.files[KEYS_ADMIN].path &&
           !self->changes.settings->model.update_directory;
}

/* vLLM's levels say where it keeps the weights meanwhile. Here they stay in their files, so all levels are one. */
void post_sleep(service *self, http_exchange *exchange) {
    static const char *const LEVELS[] = {"0", "1", "2", NULL}, *const MODES[] = {"wait", "abort", NULL};
    enum { MODE_ABORT = 1 << 1 };
    unsigned levels, modes;
    if (is_open_to_strangers(self)) {
        http_respond_error(
            exchange, (api_fault){403, NULL, "admin_key_required"},
            status_fail(STATUS_INVALID,
                        "With server.allow_anonymous, this route needs a key from server.admin_key_file, "
                        "unless model.update_directory is set."));
    } else if (read_choices(&levels, exchange, "level", LEVELS) && read_choices(&modes, exchange, "mode", MODES)) {
        self->changes.woken_parts = 0;
        give_order(self, exchange, (change_request){ORDER_SLEEP, .aborts = modes & MODE_ABORT});
    }
}

/* A trainer wakes vLLM's weights while it still holds most of the GPU, sends new ones, and only then wakes the KV
 * cache. Ranks take both at once, so they start when both have been asked for. */
void post_wake_up(service *self, http_exchange *exchange) {
    static const char *const TAGS[] = {"weights", "kv_cache", "scheduling", NULL};
    enum { WEIGHTS_AND_KV_CACHE = 1 << 0 | 1 << 1 };
    unsigned tags;
    if (!read_choices(&tags, exchange, "tags", TAGS)) {
        return;
    }
    self->changes.woken_parts |= tags ? tags : WEIGHTS_AND_KV_CACHE;
    if ((self->changes.woken_parts & WEIGHTS_AND_KV_CACHE) == WEIGHTS_AND_KV_CACHE) {
        give_order(self, exchange, (change_request){.kind = ORDER_WAKE});
    } else {
        respond_empty(exchange);
    }
}

void post_reset_prefix_cache(service *self, http_exchange *exchange) {
    router_reset_prefix_cache(self->router);
    respond_empty(exchange);
}
