#include "daemon/front/routes.h"

#include <sodium.h>
#include <string.h>
#include <time.h>

#include "daemon/front/status_report.h"
#include "lib/api/tokenize.h"

#define MODEL_PATH "/v1/models/"

/* The routes with a body: each parses it through the intake, into a request for the model or straight into a reply. */
typedef struct posted posted;
typedef status body_reader(posted *self, str body);

struct posted {
    service *service;
    body_reader *read;
    status error;
    api_fault fault;
    api_request request;
    strbuf reply;
};

static status read_request(posted *self, str body, bool chat) {
    api_stamp stamp;
    randombytes_buf(&stamp, sizeof stamp);
    stamp.created = time(NULL);
    return api_request_parse(&self->request, &self->fault, &self->service->model, chat, body, stamp);
}

static status read_chat(posted *self, str body) {
    return read_request(self, body, true);
}

static status read_completion(posted *self, str body) {
    return read_request(self, body, false);
}

static status read_tokenize(posted *self, str body) {
    return api_tokenize(&self->reply, &self->fault, &self->service->model, body);
}

static status read_detokenize(posted *self, str body) {
    return api_detokenize(&self->reply, &self->fault, &self->service->model, body);
}

static void read_body(void *context, str body) {
    posted *self = context;
    self->error = self->read(self, body);
}

static void refuse_unavailable(const service *self, http_exchange *exchange) {
    api_fault fault;
    status error = service_unavailable(self, &fault);
    http_respond_error(exchange, fault, error);
}

static void answer_body(void *context, http_exchange *exchange) {
    posted *self = context;
    if (!exchange) {
        status_free(self->error);
    } else if (self->error) {
        http_respond_error(exchange, self->fault, self->error);
    } else if (self->reply.len > 0) {
        http_respond(exchange, 200, &self->reply);
    } else if (self->service->state == WORLD_READY) {
        completions_add(&self->service->completions, exchange, &self->request);
    } else {
        refuse_unavailable(self->service, exchange);
    }
    api_request_free(&self->request);
    strbuf_free(&self->reply);
    free(self);
}

static void post(service *self, http_exchange *exchange, body_reader *read) {
    posted *job = mem_alloc(1, sizeof *job);
    *job = (posted){.service = self, .read = read};
    intake_run(&self->intake, exchange, (intake_task){job, read_body, answer_body});
}

/* The routes without a body: each writes its reply, or fails and sets `fault`. */
typedef status page_writer(strbuf *out, api_fault *fault, service *self, const char *path);

static status write_models(strbuf *out, api_fault *fault, service *self, const char *path) {
    (void)fault;
    (void)path;
    api_model_write_list(out, &self->model);
    return STATUS_OK;
}

static status write_model(strbuf *out, api_fault *fault, service *self, const char *path) {
    const char *name = NULL;
    TRY(api_model_find(&name, fault, &self->model, str_of(path + strlen(MODEL_PATH))));
    api_model_write(out, &self->model, name);
    return STATUS_OK;
}

static status write_tokenizer_info(strbuf *out, api_fault *fault, service *self, const char *path) {
    (void)fault;
    (void)path;
    api_model_write_tokenizer_info(out, &self->model);
    return STATUS_OK;
}

static status write_live(strbuf *out, api_fault *fault, service *self, const char *path) {
    (void)fault;
    (void)self;
    (void)path;
    strbuf_add(out, STR("{\"status\":\"ok\"}"));
    return STATUS_OK;
}

static status write_health(strbuf *out, api_fault *fault, service *self, const char *path) {
    if (!world_healthy(self->world)) {
        *fault = (api_fault){503, NULL, "rank_failed"};
        return status_fail(STATUS_DEVICE, "A rank is dead or stuck.");
    }
    return write_live(out, fault, self, path);
}

static status write_status(strbuf *out, api_fault *fault, service *self, const char *path) {
    (void)fault;
    (void)path;
    status_report_write(out, self->state, self->world ? world_get_status(self->world) : NULL);
    return STATUS_OK;
}

static void get(service *self, http_exchange *exchange, page_writer *write) {
    strbuf page = {0};
    api_fault fault = {0};
    status error = write(&page, &fault, self, http_path(exchange));
    if (error) {
        strbuf_free(&page);
        http_respond_error(exchange, fault, error);
    } else {
        http_respond(exchange, 200, &page);
    }
}

typedef struct {
    const char *path; /* with a final slash, every path below it */
    page_writer *get;
    body_reader *post;
    bool in_any_state;
} route;

static const route routes[] = {
    {"/v1/chat/completions", .post = read_chat},
    {"/v1/completions", .post = read_completion},
    {"/v1/models", .get = write_models},
    {MODEL_PATH, .get = write_model},
    {"/tokenize", .post = read_tokenize},
    {"/detokenize", .post = read_detokenize},
    {"/tokenizer_info", .get = write_tokenizer_info},
    {"/health", .get = write_health},
    {"/live", .get = write_live, .in_any_state = true},
    {"/status", .get = write_status, .in_any_state = true},
};

static const route *find_route(str path) {
    for (const route *row = routes; row != routes + COUNT_OF(routes); row++) {
        str own = str_of(row->path);
        if (str_ends_with(own, STR("/")) ? str_starts_with(path, own) : str_equal(path, own)) {
            return row;
        }
    }
    return NULL;
}

void routes_handle(service *self, http_exchange *exchange) {
    str path = str_of(http_path(exchange));
    str method = str_of(http_method(exchange));
    const route *found = find_route(path);
    if (!found) {
        http_respond_error(exchange, (api_fault){404, NULL, "unknown_url"},
                           status_fail(STATUS_NOT_FOUND, "There is no route %.*s. OpenAI's routes are under /v1.",
                                       STR_ARG(str_excerpt(path, 200))));
    } else if (found->post ? !str_is(method, "POST") : !str_is(method, "GET") && !str_is(method, "HEAD")) {
        const char *allowed = found->post ? "POST" : "GET, HEAD";
        http_respond_error(exchange, (api_fault){405, NULL, "method_not_allowed"},
                           status_fail(STATUS_INVALID, "%s takes only %s.", found->path, allowed));
        http_add_header(exchange, "Allow", allowed);
    } else if (!found->in_any_state && self->state != WORLD_READY) {
        refuse_unavailable(self, exchange);
    } else if (found->post) {
        post(self, exchange, found->post);
    } else {
        get(self, exchange, found->get);
    }
}
