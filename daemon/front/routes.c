#include "daemon/front/routes.h"

#include <string.h>

#include "daemon/front/metrics/exposition.h"
#include "daemon/front/page.h"
#include "daemon/front/post_routes.h"
#include "daemon/front/status_report.h"
#include "daemon/front/weights/routes.h"
#include "daemon/version.h"
#include "lib/api/admin/weights.h"
#include "lib/api/openai/responses/routes.h"

#define MODEL_PATH "/v1/models/"
#define RESPONSE_PATH "/v1/responses/"

static void refuse_unavailable(const service *self, http_exchange *exchange) {
    api_fault fault;
    status error = service_unavailable(self, &fault);
    http_respond_error(exchange, fault, error);
}

static const caller *sender_of(http_exchange *exchange) {
    return &http_record(exchange)->caller;
}

static void write_adapter(strbuf *out, const service *self, const caller *who, const adapter *listed) {
    const char *root = who->is_operator ? listed->path : listed->name;
    api_model_write_adapter(out, service_model(self, who), listed->name, root, listed->created);
}

/* The routes without a body: each writes its reply, or fails and sets `fault`. */
typedef status page_writer(strbuf *out, api_fault *fault, service *self, http_exchange *exchange);

static status write_models(strbuf *out, api_fault *fault, service *self, http_exchange *exchange) {
    (void)fault;
    const api_model *model = service_model(self, sender_of(exchange));
    strbuf_add(out, STR("{\"object\":\"list\",\"data\":["));
    for (size_t index = 0; index < model->name_count; index++) {
        strbuf_add(out, index ? STR(",") : STR(""));
        api_model_write(out, model, model->names[index]);
    }
    VEC_EACH (listed, &self->adapters.listed) {
        strbuf_add_char(out, ',');
        write_adapter(out, self, sender_of(exchange), *listed);
    }
    strbuf_add(out, STR("]}"));
    return STATUS_OK;
}

static status write_model(strbuf *out, api_fault *fault, service *self, http_exchange *exchange) {
    const api_model *model = service_model(self, sender_of(exchange));
    str name = str_of(http_path(exchange) + strlen(MODEL_PATH));
    const adapter *listed = registry_find(&self->adapters, name);
    if (listed) {
        write_adapter(out, self, sender_of(exchange), listed);
    } else if (api_model_own_name(model, name)) {
        api_model_write(out, model, name.ptr);
    } else {
        return api_model_unknown(fault, model, name);
    }
    return STATUS_OK;
}

static status get_or_delete_response(strbuf *out, api_fault *fault, service *self, http_exchange *exchange) {
    content_hash sender;
    memcpy(sender.bytes, sender_of(exchange)->key.bytes, sizeof sender.bytes);
    str id = str_of(http_path(exchange) + strlen(RESPONSE_PATH));
    bool deletes = strcmp(http_method(exchange), "DELETE") == 0;
    return (deletes ? api_response_delete : api_response_get)(out, fault, &self->model, &sender, id);
}

static status write_tokenizer_info(strbuf *out, api_fault *fault, service *self, http_exchange *exchange) {
    (void)fault;
    (void)exchange;
    api_model_write_tokenizer_info(out, &self->model);
    return STATUS_OK;
}

static status write_live(strbuf *out, api_fault *fault, service *self, http_exchange *exchange) {
    (void)fault;
    (void)self;
    (void)exchange;
    strbuf_add(out, STR("{\"status\":\"ok\"}"));
    return STATUS_OK;
}

static status write_health(strbuf *out, api_fault *fault, service *self, http_exchange *exchange) {
    if (service_is_draining(self)) {
        return service_unavailable(self, fault);
    }
    TRY(changes_check_awake(&self->changes, fault, false));
    if (!router_healthy(self->router)) {
        *fault = (api_fault){503, NULL, "rank_failed"};
        return status_fail(STATUS_DEVICE, "A rank is dead or stuck.");
    }
    self->drain.was_probed = true;
    return write_live(out, fault, self, exchange);
}

static status write_is_sleeping(strbuf *out, api_fault *fault, service *self, http_exchange *exchange) {
    (void)fault;
    (void)exchange;
    strbuf_printf(out, "{\"is_sleeping\":%s}", router_get_status(self->router)->is_asleep ? "true" : "false");
    return STATUS_OK;
}

static status write_version(strbuf *out, api_fault *fault, service *self, http_exchange *exchange) {
    (void)fault;
    (void)self;
    (void)exchange;
    strbuf_add(out, STR("{\"version\":\"" LOCKSTEP_VERSION "\"}"));
    return STATUS_OK;
}

static status write_status(strbuf *out, api_fault *fault, service *self, http_exchange *exchange) {
    (void)fault;
    status_report_write(out, self, sender_of(exchange));
    return STATUS_OK;
}

static status write_metrics(strbuf *out, api_fault *fault, service *self, http_exchange *exchange) {
    (void)fault;
    exposition_write(out, self, sender_of(exchange));
    return STATUS_OK;
}

static void get(service *self, http_exchange *exchange, page_writer *write, const char *content_type) {
    strbuf page = {0};
    api_fault fault = {0};
    status error = write(&page, &fault, self, exchange);
    if (error) {
        strbuf_free(&page);
        http_respond_error(exchange, fault, error);
    } else {
        http_respond_as(exchange, content_type ? content_type : "application/json", &page);
    }
}

typedef struct {
    const char *path; /* with a final slash, every path below it */
    page_writer *get;
    const char *content_type; /* of what `get` writes, if that is not JSON */
    post_handler *post;
    const api_protocol *protocol; /* of its requests and errors; without one, errors are OpenAI's */
    bool deletes;                 /* `get` also answers DELETE */
    bool in_any_state;
    access_level access;
} route;

static const route routes[] = {
    {"/v1/chat/completions", .post = post_request, .protocol = &api_chat},
    {"/v1/completions", .post = post_request, .protocol = &api_completions},
    {"/v1/responses", .post = post_request, .protocol = &api_responses},
    {"/v1/responses/input_tokens", .post = post_input_tokens},
    {RESPONSE_PATH, .get = get_or_delete_response, .deletes = true},
    {"/v1/embeddings", .post = post_request, .protocol = &api_embeddings},
    {"/v1/messages", .post = post_request, .protocol = &api_messages},
    {"/v1/messages/count_tokens", .post = post_count_tokens, .protocol = &api_messages},
    {"/v1/models", .get = write_models},
    {MODEL_PATH, .get = write_model},
    {"/v1/load_lora_adapter", .post = post_load_adapter, .access = ACCESS_ADMIN},
    {"/v1/unload_lora_adapter", .post = post_unload_adapter, .access = ACCESS_ADMIN},
    {"/update_weights_from_disk", .post = post_update_weights, .protocol = &api_weight_updates,
     .access = ACCESS_OPERATOR},
    {"/sleep", .post = post_sleep, .access = ACCESS_OPERATOR},
    {"/wake_up", .post = post_wake_up, .access = ACCESS_OPERATOR},
    {"/is_sleeping", .get = write_is_sleeping},
    {"/reset_prefix_cache", .post = post_reset_prefix_cache, .access = ACCESS_OPERATOR},
    {"/version", .get = write_version, .in_any_state = true},
    {"/tokenize", .post = post_tokenize},
    {"/detokenize", .post = post_detokenize},
    {"/tokenizer_info", .get = write_tokenizer_info},
    {"/health", .get = write_health, .access = ACCESS_PUBLIC},
    {"/live", .get = write_live, .in_any_state = true, .access = ACCESS_PUBLIC},
    {"/status", .get = write_status, .in_any_state = true},
    {"/metrics", .get = write_metrics, .content_type = EXPOSITION_CONTENT_TYPE, .in_any_state = true,
     .access = ACCESS_METRICS},
};

/* Stands for each of the page's files. */
static const route page_route = {"/", .in_any_state = true, .access = ACCESS_PUBLIC};

static const route *find_route(str path) {
    if (page_find(path)) {
        return &page_route;
    }
    for (const route *row = routes; row != routes + COUNT_OF(routes); row++) {
        str own = str_of(row->path);
        if (str_ends_with(own, STR("/")) ? str_starts_with(path, own) : str_equal(path, own)) {
            return row;
        }
    }
    return NULL;
}

/* Without a key, nobody learns which paths are routes. */
static access_level access_for(const route *found) {
    return found ? found->access : ACCESS_USER;
}

static bool takes_method(const route *found, str method) {
    if (found->post) {
        return str_is(method, "POST");
    }
    return str_is(method, "GET") || str_is(method, "HEAD") || (found->deletes && str_is(method, "DELETE"));
}

void routes_admit(const service *self, http_exchange *exchange) {
    const route *found = find_route(str_of(http_path(exchange)));
    http_record(exchange)->route = found ? found->path : NULL;
    http_record(exchange)->protocol = found ? found->protocol : NULL;
    http_record(exchange)->is_late = self->drain.phase == DRAIN_REFUSING;
    access_admit(&self->access, exchange, access_for(found));
}

void routes_handle(service *self, http_exchange *exchange) {
    str path = str_of(http_path(exchange));
    str method = str_of(http_method(exchange));
    const route *found = find_route(path);
    if (!access_confirm(&self->access, exchange, access_for(found))) {
        return;
    }
    if (!found) {
        http_respond_error(exchange, (api_fault){404, NULL, "unknown_url"},
                           status_fail(STATUS_NOT_FOUND, "There is no route %.*s. OpenAI's routes are under /v1.",
                                       STR_ARG(str_excerpt(path, 200))));
    } else if (!takes_method(found, method)) {
        const char *allowed = found->post ? "POST" : found->deletes ? "GET, HEAD, DELETE" : "GET, HEAD";
        http_respond_error(exchange, (api_fault){405, NULL, "method_not_allowed"},
                           status_fail(STATUS_INVALID, "%s takes only %s.", found->path, allowed));
        http_add_header(exchange, "Allow", allowed);
    } else if (!found->in_any_state && found->access != ACCESS_PUBLIC && self->startup_queue.is_open) {
        startup_queue_add(&self->startup_queue, exchange);
    } else if (!found->in_any_state && (self->state != WORLD_READY || http_record(exchange)->is_late)) {
        refuse_unavailable(self, exchange);
    } else if (found == &page_route) {
        page_respond(page_find(path), exchange);
    } else if (found->post) {
        found->post(self, exchange);
    } else {
        get(self, exchange, found->get, found->content_type);
    }
}
