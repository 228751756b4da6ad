#include "daemon/front/completions.h"

#include "daemon/front/metrics/request.h"
#include "lib/base/log.h"

enum {
    /* A stream that has been silent for one whole period gets a comment. */
    KEEP_ALIVE_PERIOD_MS = 2000,
    /* An unstreamed reply up to this size goes out in one piece, with a Content-Length. */
    WHOLE_REPLY_BYTES = 256 << 10,
    /* What the open requests may hold together from their admission on, and again for what they generate. */
    MAX_OPEN_MIB = 256,
    /* A request gives way to a new one of its own key only if it is so many times as large. No two prompts are equal,
     * and without this a client that sends too many would keep ending its own running requests. */
    OWN_KEY_MARGIN = 8,
};

static const api_fault NO_ROOM = {429, NULL, "queue_full"};

struct completion {
    completions *owner;
    http_exchange *exchange;
    api_reply *reply;
    adapter_model *model; /* that the reply borrows, or NULL */
    request_metrics request_metrics;
    queue_ticket ticket;
    quota_claim admitted, generated;
    completion_starter starter; /* zeroed once it has had its say */
    adapter *adapter;           /* held while a generation is open */
    bool streamed;              /* and the stream has begun */
    bool writing;               /* the response has begun, and needs the reply for its rest */
    bool started, failed;
    bool names_weights;
    bool silent, comment_due;
};

static void release_adapter(completion *self) {
    adapter_release(self->adapter);
    self->adapter = NULL;
}

static void cancel_generations(completion *self) {
    void (*ended)(void *context) = self->starter.ended;
    self->starter.ended = NULL;
    if (ended) {
        ended(self->starter.context);
    }
    choice_queue_leave(&self->ticket);
    release_adapter(self);
}

static void destroy(void *context) {
    completion *self = context;
    cancel_generations(self);
    map_remove(&self->owner->open, MAP_KEY(self));
    quota_release(&self->owner->admitted_memory, &self->admitted);
    quota_release(&self->owner->generated_memory, &self->generated);
    request_metrics_end(&self->request_metrics);
    api_reply_free(self->reply);
    adapter_model_free(self->model);
    free(self);
}

static bool write_reply(void *context, strbuf *out, size_t enough) {
    completion *self = context;
    bool ended = (self->started || self->failed) && api_reply_write(self->reply, out, enough);
    if (out->len == 0 && self->comment_due) {
        strbuf_add(out, str_of(api_reply_request(self->reply)->protocol->keep_alive));
    }
    if (out->len > 0) {
        self->silent = self->comment_due = false;
    }
    self->writing = !ended;
    return ended;
}

static void begin_stream(completion *self) {
    self->streamed = self->writing = true;
    http_respond_in_pieces(self->exchange, "text/event-stream; charset=utf-8", &(strbuf){0}, write_reply, self);
    http_add_header(self->exchange, "Cache-Control", "no-cache");
    /* nginx would otherwise hold tokens back until its buffer is full. */
    http_add_header(self->exchange, "X-Accel-Buffering", "no");
}

static void send_news(completion *self) {
    if (api_reply_complete(self->reply)) {
        release_adapter(self);
    }
    if (self->streamed) {
        http_wake(self->exchange);
    } else if (api_reply_complete(self->reply)) {
        strbuf body = {0};
        if (api_reply_write(self->reply, &body, WHOLE_REPLY_BYTES)) {
            http_respond(self->exchange, 200, &body);
        } else {
            self->writing = true;
            http_respond_in_pieces(self->exchange, "application/json", &body, write_reply, self);
        }
    }
}

static void fail(completion *self, api_fault fault, const char *message) {
    self->failed = true;
    request_metrics_fail(&self->request_metrics, fault);
    cancel_generations(self);
    if (self->streamed) {
        api_reply_fail(self->reply, fault, message);
        http_wake(self->exchange);
    } else {
        http_respond_error(self->exchange, fault, status_fail(STATUS_DEVICE, "%s", message));
    }
}

static status too_large(api_fault *fault) {
    *fault = (api_fault){400, NULL, "reply_too_large"};
    return status_fail(
        STATUS_LIMIT,
        "This request needs more than the %d MiB that all open requests may hold. Ask for fewer prompts, "
        "choices, tokens or logprobs at a time.",
        MAX_OPEN_MIB);
}

static status no_memory(api_fault *fault) {
    *fault = NO_ROOM;
    return status_fail(STATUS_LIMIT,
                       "The queue is full: open requests may hold %d MiB, and the largest users give way first. Try "
                       "again shortly, or with a smaller request.",
                       MAX_OPEN_MIB);
}

/* Frees the request now, where `fail` would keep its reply for as long as the client takes to read it. */
static void evict(completion *self, api_fault fault, status error) {
    http_exchange *exchange = self->exchange;
    bool unanswered = !http_has_response(exchange);
    strbuf last_event = {0};
    if (unanswered || self->writing) {
        request_metrics_fail(&self->request_metrics, fault);
    }
    if (self->writing && api_reply_break_off(self->reply, &last_event, fault, error->message)) {
        http_end_with(exchange, strbuf_view(&last_event));
    } else if (self->writing) {
        http_drop(exchange);
    }
    strbuf_free(&last_event);
    http_watch(exchange, NULL, NULL);
    destroy(self);
    if (unanswered) {
        http_respond_error(exchange, fault, error);
    } else {
        status_free(error);
    }
}

static void on_displaced(void *context) {
    api_fault fault;
    status error = no_memory(&fault);
    evict(context, fault, error);
}

static size_t margin_of(void *context) {
    const completion *self = context;
    return http_is_stalled(self->exchange) ? 1 : OWN_KEY_MARGIN;
}

/* Beginning it gives up the chance to refuse a bad adapter with its own status, so only a long wait does. */
static bool is_stream_without_adapter(const completion *self) {
    return !self->streamed && !self->failed && api_reply_request(self->reply)->options.stream &&
           !api_reply_complete(self->reply);
}

static void on_keep_alive(uv_timer_t *timer) {
    completions *self = timer->data;
    completion *open;
    for (size_t cursor = 0; (open = map_next(&self->open, &cursor));) {
        if (open->silent && is_stream_without_adapter(open)) {
            begin_stream(open);
        }
        if (open->silent && open->streamed) {
            open->comment_due = true;
            http_wake(open->exchange);
        }
        open->silent = true;
    }
}

void completions_init(completions *self, uv_loop_t *loop, metric_totals *totals) {
    quota memory = {.limit = MAX_OPEN_MIB * MIB, .displaced = on_displaced};
    *self = (completions){.totals = totals, .admitted_memory = memory, .generated_memory = memory};
    self->admitted_memory.margin = margin_of;
    uv_timer_init(loop, &self->keep_alive);
    self->keep_alive.data = self;
}

void completions_begin(completions *self, router *ranks, size_t capacity) {
    self->router = ranks;
    choice_queue_init(&self->queue, ranks, capacity);
    uv_timer_start(&self->keep_alive, on_keep_alive, KEEP_ALIVE_PERIOD_MS, KEEP_ALIVE_PERIOD_MS);
}

void completions_close(completions *self) {
    uv_close((uv_handle_t *)&self->keep_alive, NULL);
}

void completions_free(completions *self) {
    map_free(&self->open);
}

/* Displaces other requests if they are larger users. */
static status hold_memory(quota *memory, quota_claim *claim, api_fault *fault, size_t bytes) {
    if (bytes > memory->limit) {
        return too_large(fault);
    }
    bool fits = bytes <= claim->amount || quota_grow(memory, claim, bytes - claim->amount);
    return fits ? STATUS_OK : no_memory(fault);
}

adapter_model *adapter_model_new(const api_model *base, tokenizer_settings *settings) {
    adapter_model *self = mem_alloc(1, sizeof *self);
    *self = (adapter_model){*base, tokenizer_settings_hold(settings)};
    self->model.defers_adapters = false;
    tokenizer_settings_apply(settings, &self->model);
    return self;
}

void adapter_model_free(adapter_model *self) {
    if (self) {
        tokenizer_settings_release(self->settings);
        free(self);
    }
}

static void forget_starter(completion *self) {
    if (self->starter.bytes) {
        quota_shrink(&self->owner->admitted_memory, &self->admitted, self->starter.bytes);
    }
    self->starter = (completion_starter){0};
}

static void name_weights(completion *self, const served_model *weights) {
    self->names_weights = true;
    api_reply_name_weights(self->reply, api_fingerprint_of(weights->content_hash));
}

void completion_start(completion *self, adapter *found) {
    forget_starter(self);
    self->started = true;
    self->adapter = found;
    request_metrics_start(&self->request_metrics);
    choice_queue_start(&self->ticket, found);
    if (api_reply_complete(self->reply)) {
        name_weights(self, router_get_status(self->owner->router)->model); /* it asks nothing of the ranks */
    }
    if (api_reply_request(self->reply)->options.stream && !self->streamed) {
        begin_stream(self);
    }
    send_news(self);
}

/* Nothing of the first reply has been written, and the second has as many choices. */
void completion_start_as(completion *self, adapter *found, api_request *request, adapter_model *model) {
    completions *owner = self->owner;
    forget_starter(self);
    api_fault fault;
    status error = hold_memory(&owner->admitted_memory, &self->admitted, &fault, api_reply_least_bytes(request));
    if (error) {
        api_request_free(request);
        adapter_model_free(model);
        adapter_release(found);
        evict(self, fault, error);
        return;
    }
    api_reply *reply = api_reply_new(request);
    choice_queue_enter_again(&self->ticket, reply);
    api_reply_free(self->reply);
    adapter_model_free(self->model);
    self->model = model;
    self->request_metrics.reply = self->reply = reply;
    completion_start(self, found);
}

void completion_refuse(completion *self, api_fault fault, const char *message) {
    forget_starter(self);
    fail(self, fault, message);
}

/* The queue is asked first and entered last, so that nobody gives way to a request that is then refused. */
static status admit(completion *self, api_fault *fault, api_request *request) {
    completions *owner = self->owner;
    if (!choice_queue_has_room(&owner->queue, self->admitted.tenant, api_request_choices(request))) {
        *fault = NO_ROOM;
        return status_fail(STATUS_LIMIT, "The queue is full (server.max_queue). Try again shortly.");
    }
    TRY(hold_memory(&owner->admitted_memory, &self->admitted, fault,
                    api_reply_least_bytes(request) + self->starter.bytes));
    self->reply = api_reply_new(request);
    choice_queue_enter(&owner->queue, &self->ticket, self->admitted.tenant, self->reply, self);
    return STATUS_OK;
}

completion *completions_add(completions *self, http_exchange *exchange, api_request *request, adapter_model *model,
                            completion_starter starter) {
    completion *added = mem_alloc(1, sizeof *added);
    quota_claim claim = {.tenant = caller_tenant(&http_record(exchange)->caller), .context = added};
    *added = (completion){
        .owner = self, .exchange = exchange, .model = model, .admitted = claim, .generated = claim, .starter = starter};
    http_watch(exchange, NULL, NULL);
    http_release_body(exchange);
    api_fault fault;
    status error = admit(added, &fault, request);
    if (error) {
        free(added);
        api_request_free(request);
        adapter_model_free(model);
        http_respond_error(exchange, fault, error);
        return NULL;
    }
    request_metrics_begin(&added->request_metrics, self->totals, http_record(exchange), added->reply);
    map_put(&self->open, MAP_KEY(added), added);
    http_watch(exchange, destroy, added);
    return added;
}

static void deliver(completion *target, size_t choice, const generation_event *event) {
    if (event->finish == FINISH_FAULTS) {
        fail(target, (api_fault){500, NULL, "request_causes_faults"},
             "The ranks failed again and again while they ran this request, also when it ran alone.");
        if (!target->streamed) {
            /* OpenAI's clients would send it twice more, and everyone else would pause again. */
            http_add_header(target->exchange, "x-should-retry", "false");
        }
        return;
    }
    if (event->finish == FINISH_WEIGHTS_LOST) {
        fail(target, (api_fault){503, NULL, "weights_lost"},
             "The weights that this request needs can no longer be served, since they were being replaced. Send it "
             "again.");
        return;
    }
    if (event->finish == FINISH_GRAMMAR) {
        fail(target, (api_fault){500, NULL, "grammar_failed"},
             "The reply could not be held to its schema. The server's log says why.");
        return;
    }
    if (event->finish == FINISH_NO_TOKEN) {
        fail(target, (api_fault){400, NULL, "no_token_allowed"},
             "The reply came to a point where 'allowed_token_ids' and 'bad_words' leave no token that may come next, "
             "given its "
             "schema, pattern or 'min_tokens' if it has any. Allow more tokens.");
        return;
    }
    if (event->finish == FINISH_REFUSED) {
        char *message = str_format("The scheduler refused this request: %.*s.", STR_ARG(event->cause));
        fail(target, (api_fault){500, NULL, "scheduler_refused"}, message);
        free(message);
        return;
    }
    if (event->finish == FINISH_NOT_FINITE) {
        log_warning("a request failed, since the model's logits for it were not finite");
        fail(target, (api_fault){500, NULL, "logits_not_finite"},
             "The model's logits for this request are not finite (NaN or infinity).");
        return;
    }
    if (!target->names_weights) {
        name_weights(target, choice_queue_model(&target->ticket));
    }
    bool finished = api_reply_add(target->reply, choice, event);
    api_fault fault;
    size_t bytes = api_reply_generated_bytes(target->reply);
    status error = hold_memory(&target->owner->generated_memory, &target->generated, &fault, bytes);
    request_metrics_event(&target->request_metrics, choice, event);
    if (finished) {
        choice_queue_finish(&target->ticket, choice);
    }
    if (error) {
        evict(target, fault, error);
    } else {
        send_news(target);
    }
}

void completions_deliver(completions *self, const generation_event *events, size_t count) {
    for (size_t index = 0; index < count; index++) {
        generation_event event = events[index];
        size_t choice;
        completion *target = choice_queue_hear(&self->queue, &event, &choice);
        if (target && event.kind == EVENT_START) {
            request_metrics_scheduled(&target->request_metrics, choice);
        } else if (target) {
            deliver(target, choice, &event);
        }
    }
}

void completions_fail_all(completions *self, api_fault fault, const char *message) {
    completion *open;
    for (size_t cursor = 0; (open = map_next(&self->open, &cursor));) {
        if (!open->failed && !api_reply_complete(open->reply)) {
            fail(open, fault, message);
        }
    }
}
