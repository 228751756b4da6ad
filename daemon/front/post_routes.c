#include "daemon/front/post_routes.h"

#include <sodium.h>
#include <time.h>

#include "lib/api/anthropic/count_tokens.h"
#include "lib/api/openai/tokenize.h"

typedef struct post_job post_job;
/* On any thread. */
typedef status body_reader(post_job *self, str body);
/* Answers, or arranges to, and in either case sees to the job's end. */
typedef void body_action(post_job *self);

struct post_job {
    service *service;
    const api_model *model; /* as the caller may see it */
    const api_protocol *protocol;
    http_exchange *exchange;
    bool *ran_out; /* the parse queue's, while the body is read */
    body_reader *read;
    body_action *act;
    status error;
    api_fault fault;
    adapter_wait wait;
    /* What the body gave. */
    api_request request;
    api_adapter_order order; /* also holds the adapter that goes with `reply` */
    strbuf reply;
};

static void destroy(void *context) {
    post_job *self = context;
    loader_cancel(&self->wait);
    api_request_free(&self->request);
    free(self->order.path);
    strbuf_free(&self->reply);
    free(self);
}

static void read_body(void *context, str body, bool *ran_out) {
    post_job *self = context;
    status_free(self->error); /* of an attempt that ran out */
    self->ran_out = ran_out;
    self->error = self->read(self, body);
}

static void on_body_read(void *context, http_exchange *exchange) {
    post_job *self = context;
    self->exchange = exchange;
    if (!self->error && self->service->state != WORLD_READY) {
        self->error = service_unavailable(self->service, &self->fault);
    }
    if (exchange && !self->error) {
        self->act(self);
        return;
    }
    if (exchange) {
        http_respond_error(exchange, self->fault, self->error);
    } else {
        status_free(self->error);
    }
    destroy(self);
}

static void post(service *owner, http_exchange *exchange, body_reader *read, body_action *act) {
    post_job *job = mem_alloc(1, sizeof *job);
    *job = (post_job){.service = owner, .read = read, .act = act, .wait.context = job};
    job->wait.caller = http_record(exchange)->caller;
    job->protocol = http_record(exchange)->protocol;
    job->model = service_model(owner, &job->wait.caller);
    parse_queue_run(&owner->parse_queue, exchange, (parse_task){job, read_body, on_body_read});
}

/* Requests for the model, in the protocol that the route names. */

static status read_request(post_job *self, str body) {
    api_stamp stamp;
    randombytes_buf(&stamp, sizeof stamp);
    stamp.created = time(NULL);
    stamp.ran_out = self->ran_out;
    memcpy(stamp.sender.bytes, self->wait.caller.key.bytes, sizeof stamp.sender.bytes);
    return api_request_parse(&self->request, &self->fault, self->model, self->protocol, body, stamp);
}

static void generate(post_job *self) {
    completions_add(&self->service->completions, self->exchange, &self->request);
    destroy(self);
}

void post_request(service *self, http_exchange *exchange) {
    post(self, exchange, read_request, generate);
}

/* Tokens. An adapter has its base's, so naming one only proves that it can be served. */

static status read_tokenize(post_job *self, str body) {
    return api_tokenize(&self->reply, &self->order.name, &self->fault, self->model, body);
}

static status read_detokenize(post_job *self, str body) {
    return api_detokenize(&self->reply, &self->order.name, &self->fault, self->model, body);
}

static status read_count_tokens(post_job *self, str body) {
    return api_count_tokens(&self->reply, &self->order.name, &self->fault, self->model, body);
}

static void on_adapter_found(void *context, adapter *found, api_fault fault, status error) {
    post_job *self = context;
    adapter_release(found);
    if (error) {
        http_respond_error(self->exchange, fault, error);
    } else {
        http_respond(self->exchange, 200, &self->reply);
    }
}

static void send_tokens(post_job *self) {
    http_watch(self->exchange, destroy, self);
    self->wait.done = on_adapter_found;
    if (*self->order.name.text) {
        loader_find(self->service->loader, self->order.name.text, &self->wait);
    } else {
        http_respond(self->exchange, 200, &self->reply);
    }
}

void post_tokenize(service *self, http_exchange *exchange) {
    post(self, exchange, read_tokenize, send_tokens);
}

void post_detokenize(service *self, http_exchange *exchange) {
    post(self, exchange, read_detokenize, send_tokens);
}

void post_count_tokens(service *self, http_exchange *exchange) {
    post(self, exchange, read_count_tokens, send_tokens);
}

/* Loading and unloading. */

static status read_load(post_job *self, str body) {
    return api_load_parse(&self->order, &self->fault, self->model, body);
}

static status read_unload(post_job *self, str body) {
    return api_unload_parse(&self->order, &self->fault, self->model, body);
}

/* Scripts written for vLLM look for these words. */
static void on_order_done(void *context, adapter *found, api_fault fault, status error) {
    (void)found;
    post_job *self = context;
    if (error) {
        http_respond_error(self->exchange, fault, error);
        return;
    }
    strbuf_printf(&self->reply, "Success: LoRA adapter '%s' %s successfully.", self->order.name.text,
                  self->order.path ? "added" : "removed");
    http_respond_text(self->exchange, &self->reply);
}

static void give_order(post_job *self) {
    http_watch(self->exchange, destroy, self);
    self->wait.done = on_order_done;
    bool has_other_keys = self->service->access.files[KEYS_API].keys.by_digest.count > 1;
    loader_order(self->service->loader, &self->order, has_other_keys, &self->wait);
}

static void post_order(service *self, http_exchange *exchange, body_reader *read) {
    if (self->takes_adapter_orders) {
        post(self, exchange, read, give_order);
        return;
    }
    http_respond_error(exchange, (api_fault){403, NULL, "adapter_api_disabled"},
                       status_fail(STATUS_UNSUPPORTED,
                                   "Loading and unloading adapters is turned off. To turn it on, start the server with "
                                   "lora.directory set to the folder that holds them."));
}

void post_load_adapter(service *self, http_exchange *exchange) {
    post_order(self, exchange, read_load);
}

void post_unload_adapter(service *self, http_exchange *exchange) {
    post_order(self, exchange, read_unload);
}
