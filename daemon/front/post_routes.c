/* A body is first read with the base's model. If it names an adapter, that reading stops at once, since the adapter may
 * have a tokenizer of its own, and the body is read again with the adapter's.
 *
 * Finding an adapter may take a look at the disk, or a long read. Meanwhile a request for the model is read with the
 * settings that the name is expected to have, so that it can take its place in the queue. If the adapter turns out to
 * have others, the body is read once more. So a prompt, the weights and the decoding always come from one version.
 * The other routes only wait, since their replies can be far larger than the bodies that the limits count. */
#include "daemon/front/post_routes.h"

#include <sodium.h>
#include <time.h>

#include "lib/api/anthropic/count_tokens.h"
#include "lib/api/openai/responses/routes.h"
#include "lib/api/openai/tokenize.h"

typedef struct post_job post_job;
/* On any thread. */
typedef status body_reader(post_job *self, str body);
/* Answers, or arranges to, and in either case sees to the job's end. */
typedef void body_action(post_job *self);

struct post_job {
    service *service;
    const api_protocol *protocol;
    http_exchange *exchange; /* NULL once the client has gone */
    body_reader *read;
    body_action *act;
    adapter_wait wait;
    parse_job *parsing; /* while it is set, the next group of fields belongs to the parse queue's thread */

    strbuf body;
    const api_model *model; /* as the caller may see it: the base's, or the one in `adapted` */
    adapter_model *adapted;
    bool *ran_out; /* the parse queue's, while the body is read */
    status error;
    api_fault fault;
    api_request request;
    api_adapter_order order;
    strbuf reply;

    /* The search for the adapter that the body names. */
    api_adapter_name name;
    bool is_asking;   /* loader_find has not returned yet */
    bool is_answered; /* with `found`, or else with `refusal` */
    adapter *found;
    status refusal;
    api_fault refusal_fault;
    bool is_read; /* with the next settings, which `adapted` or `admitted` holds */
    tokenizer_settings *read_with;
    completion *admitted; /* has taken over the exchange and the request, and waits for the adapter */
};

static void forget_reading(post_job *self) {
    api_request_free(&self->request);
    self->request = (api_request){0};
    strbuf_truncate(&self->reply, 0);
    status_free(self->error);
    self->error = STATUS_OK;
}

/* While a thread reads the body, this only marks the job, and on_body_read calls it again. */
static void destroy(void *context) {
    post_job *self = context;
    loader_cancel(&self->wait);
    self->exchange = NULL;
    if (self->parsing && !parse_queue_withdraw(self->parsing)) {
        return;
    }
    forget_reading(self);
    adapter_model_free(self->adapted);
    adapter_release(self->found);
    status_free(self->refusal);
    free(self->order.path);
    strbuf_free(&self->reply);
    strbuf_free(&self->body);
    free(self);
}

/* Consumes `*error`, and ends the job. */
static void refuse(post_job *self, api_fault fault, status *error) {
    if (self->admitted) {
        completion_refuse(self->admitted, fault, (*error)->message);
        status_free(*error);
    } else {
        http_watch(self->exchange, NULL, NULL);
        http_respond_error(self->exchange, fault, *error);
    }
    *error = STATUS_OK;
    destroy(self);
}

/* Reading the body. */

static void read_body(void *context, bool *ran_out) {
    post_job *self = context;
    forget_reading(self);
    self->ran_out = ran_out;
    self->error = self->read(self, strbuf_view(&self->body));
    if (!self->error && !self->adapted) {
        strbuf_free(&self->body); /* here, since freeing a large one takes a while */
    }
}

static void advance(post_job *self);

static void on_body_read(void *context) {
    post_job *self = context;
    self->parsing = NULL;
    if (self->exchange) {
        advance(self);
    } else {
        destroy(self);
    }
}

static void begin_reading(post_job *self) {
    self->parsing = parse_queue_run(&self->service->parse_queue, caller_tenant(&self->wait.caller),
                                    strbuf_view(&self->body), (parse_task){self, read_body, on_body_read});
}

static void begin_reading_with(post_job *self, tokenizer_settings *settings) {
    adapter_model *adapted = adapter_model_new(service_model(self->service, &self->wait.caller), settings);
    forget_reading(self);
    adapter_model_free(self->adapted);
    self->adapted = adapted;
    self->model = &adapted->model;
    self->is_read = true;
    self->read_with = settings;
    begin_reading(self);
}

/* Finding the adapter. */

static void on_adapter_found(void *context, adapter *found, api_fault fault, status error) {
    post_job *self = context;
    self->is_answered = true;
    self->found = found;
    self->refusal = error;
    self->refusal_fault = fault;
    if (!self->is_asking) {
        advance(self);
    }
}

static void ask_for_adapter(post_job *self) {
    self->wait.done = on_adapter_found;
    self->is_asking = true;
    loader_find(self->service->loader, self->name.text, &self->wait);
    self->is_asking = false;
}

/* False if it was refused, which ends the job. */
static bool admit(post_job *self) {
    self->error = changes_check_awake(&self->service->changes, &self->fault, true);
    if (self->error) {
        refuse(self, self->fault, &self->error);
        return false;
    }
    completion_starter starter = {self, destroy, self->is_answered ? 0 : self->body.len};
    completion *admitted =
        completions_add(&self->service->completions, self->exchange, &self->request, self->adapted, starter);
    self->admitted = admitted;
    self->adapted = NULL;
    if (!admitted) {
        destroy(self);
    }
    return admitted;
}

static body_action generate;

/* Goes on as far as it can, whenever the body has been read or the adapter has been found. */
static void advance(post_job *self) {
    while (!self->parsing) {
        bool is_deferred = !*self->name.text && api_model_is_deferred(&self->name, self->fault, self->error);
        bool is_named = *self->name.text;
        if (self->refusal) {
            refuse(self, self->refusal_fault, &self->refusal);
            return;
        }
        if (self->service->state != WORLD_READY && (is_named || !self->error)) {
            forget_reading(self);
            self->error = service_unavailable(self->service, &self->fault);
            refuse(self, self->fault, &self->error);
            return;
        }
        if (is_deferred) {
            ask_for_adapter(self);
        } else if (is_named && !self->is_answered && self->act != generate) {
            return;
        } else if (is_named && !self->is_answered && !self->is_read) {
            const adapter *expected = registry_find(&self->service->adapters, str_of(self->name.text));
            begin_reading_with(self, expected ? expected->settings : NULL);
        } else if (is_named && !self->is_answered) {
            /* An error has to wait too, since it may be one that the adapter's own settings do not give. */
            if (!self->error && !self->admitted) {
                admit(self);
            }
            return;
        } else if (is_named && (!self->is_read || self->read_with != self->found->settings)) {
            begin_reading_with(self, self->found->settings);
        } else if (self->error) {
            refuse(self, self->fault, &self->error);
            return;
        } else {
            self->act(self);
            return;
        }
    }
}

static void post(service *owner, http_exchange *exchange, body_reader *read, body_action *act) {
    post_job *job = mem_alloc(1, sizeof *job);
    *job = (post_job){.service = owner, .exchange = exchange, .read = read, .act = act, .wait.context = job};
    job->wait.caller = http_record(exchange)->caller;
    job->protocol = http_record(exchange)->protocol;
    job->model = service_model(owner, &job->wait.caller);
    job->body = http_take_body(exchange);
    http_watch(exchange, destroy, job);
    begin_reading(job);
    advance(job);
}

/* Requests for the model, in the protocol that the route names. */

static api_stamp new_stamp(const post_job *self) {
    api_stamp stamp;
    randombytes_buf(&stamp, sizeof stamp);
    stamp.created = time(NULL);
    stamp.ran_out = self->ran_out;
    memcpy(stamp.sender.bytes, self->wait.caller.key.bytes, sizeof stamp.sender.bytes);
    return stamp;
}

static status read_request(post_job *self, str body) {
    return api_request_parse(&self->request, &self->fault, self->model, self->protocol, body, new_stamp(self));
}

static void generate(post_job *self) {
    if (!self->admitted && !admit(self)) {
        return;
    }
    if (self->adapted) {
        completion_start_as(self->admitted, self->found, &self->request, self->adapted);
    } else {
        completion_start(self->admitted, self->found);
    }
    self->adapted = NULL;
    self->found = NULL;
    destroy(self);
}

void post_request(service *self, http_exchange *exchange) {
    post(self, exchange, read_request, generate);
}

/* Tokens. */

static status read_tokenize(post_job *self, str body) {
    return api_tokenize(&self->reply, &self->fault, self->model, body);
}

static status read_detokenize(post_job *self, str body) {
    return api_detokenize(&self->reply, &self->fault, self->model, body);
}

static status read_count_tokens(post_job *self, str body) {
    return api_count_tokens(&self->reply, &self->fault, self->model, body);
}

static status read_input_tokens(post_job *self, str body) {
    return api_response_count_tokens(&self->reply, &self->fault, self->model, body, new_stamp(self));
}

static void send_tokens(post_job *self) {
    http_watch(self->exchange, NULL, NULL);
    http_respond(self->exchange, 200, &self->reply);
    destroy(self);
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

void post_input_tokens(service *self, http_exchange *exchange) {
    post(self, exchange, read_input_tokens, send_tokens);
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
