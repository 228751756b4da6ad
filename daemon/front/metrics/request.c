#include "daemon/front/metrics/request.h"

#include <string.h>
#include <uv.h>

typedef struct choice_metrics {
    uint64_t scheduled_ns, first_token_ns, last_token_ns; /* each is 0 until then */
    uint32_t generated;
    /* In the first choice of each prompt, for all of its choices. */
    bool prompt_counted;
    uint32_t finished, most_generated;
} choice_metrics;

static double seconds_between(uint64_t begin_ns, uint64_t end_ns) {
    return (double)(end_ns - begin_ns) / 1e9;
}

void request_metrics_begin(request_metrics *self, metric_totals *totals, request_record *record,
                           const api_reply *reply) {
    size_t choices = api_request_choices(api_reply_request(reply));
    *self = (request_metrics){.totals = totals, .record = record, .reply = reply, .open_choices = choices};
    self->admitted_ns = uv_hrtime();
    self->choices = mem_alloc(choices, sizeof *self->choices);
    totals->open_choices += choices;
    record->generates = true;
    self->key = use_table_entry(&totals->keys, record->caller.label.text);
    self->key->open_requests++;
}

static void close_choices(request_metrics *self, size_t count, request_ending ending) {
    self->open_choices -= count;
    self->totals->open_choices -= count;
    self->totals->endings[ending] += count;
}

static size_t prompt_length(const request_metrics *self, size_t choice) {
    return api_request_prompt(api_reply_request(self->reply), choice)->tokens.count;
}

static size_t choices_per_prompt(const request_metrics *self) {
    return (size_t)api_reply_request(self->reply)->options.n;
}

static choice_metrics *first_of_prompt(const request_metrics *self, size_t choice) {
    return &self->choices[choice - choice % choices_per_prompt(self)];
}

static void count_prompt(request_metrics *self, size_t choice) {
    choice_metrics *first = first_of_prompt(self, choice);
    size_t tokens = first->prompt_counted ? 0 : prompt_length(self, choice);
    first->prompt_counted = true;
    self->totals->prompt_tokens += tokens;
    self->key->prompt_tokens += tokens;
    if (self->adapter) {
        self->adapter->prompt_tokens += tokens;
    }
}

static void count_token(request_metrics *self, size_t choice) {
    choice_metrics *own = &self->choices[choice];
    request_record *record = self->record;
    uint64_t now_ns = uv_hrtime();
    if (own->generated++ > 0) {
        metric_totals_observe(self->totals, HISTOGRAM_BETWEEN_TOKENS, seconds_between(own->last_token_ns, now_ns));
    } else {
        metric_totals_observe(self->totals, HISTOGRAM_FIRST_TOKEN, seconds_between(record->arrived_ns, now_ns));
        own->first_token_ns = now_ns;
        record->first_token_ns = record->first_token_ns ? record->first_token_ns : now_ns;
        count_prompt(self, choice);
    }
    own->last_token_ns = now_ns;
    self->totals->generation_tokens++;
    self->key->generation_tokens++;
    if (self->adapter) {
        self->adapter->generation_tokens++;
    }
}

/* As in vLLM, a preemption or a recovery counts towards the phase that it interrupts. A choice without a token, such as
 * an embedding, is all prefill. */
static void count_phases(request_metrics *self, const choice_metrics *own, uint64_t now_ns) {
    uint64_t prefilled_ns = own->generated ? own->first_token_ns : now_ns;
    uint64_t decoded_ns = own->generated ? own->last_token_ns : now_ns;
    metric_totals_observe(self->totals, HISTOGRAM_QUEUE, seconds_between(self->admitted_ns, own->scheduled_ns));
    metric_totals_observe(self->totals, HISTOGRAM_PREFILL, seconds_between(own->scheduled_ns, prefilled_ns));
    metric_totals_observe(self->totals, HISTOGRAM_DECODE, seconds_between(prefilled_ns, decoded_ns));
    metric_totals_observe(self->totals, HISTOGRAM_INFERENCE, seconds_between(own->scheduled_ns, decoded_ns));
}

static void count_lengths(request_metrics *self, size_t choice) {
    choice_metrics *first = first_of_prompt(self, choice);
    metric_totals_observe(self->totals, HISTOGRAM_PROMPT_LENGTH, (double)prompt_length(self, choice));
    metric_totals_observe(self->totals, HISTOGRAM_GENERATION_LENGTH, self->choices[choice].generated);
    first->most_generated = MAX_OF(first->most_generated, self->choices[choice].generated);
    if (++first->finished == choices_per_prompt(self)) {
        metric_totals_observe(self->totals, HISTOGRAM_LONGEST_CHOICE, first->most_generated);
    }
}

static void count_if_finished(request_metrics *self, size_t choice) {
    finish_reason finish = api_reply_finish(self->reply, choice);
    if (!finish) {
        return;
    }
    count_prompt(self, choice);
    uint64_t now_ns = uv_hrtime();
    metric_totals_observe(self->totals, HISTOGRAM_WHOLE_REQUEST, seconds_between(self->record->arrived_ns, now_ns));
    if (self->choices[choice].scheduled_ns) {
        count_phases(self, &self->choices[choice], now_ns);
        self->running_choices--;
    }
    count_lengths(self, choice);
    close_choices(self, 1, finish == FINISH_STOP ? ENDING_STOP : ENDING_LENGTH);
    self->hit_length |= finish == FINISH_LENGTH;
    if (self->open_choices == 0) {
        self->record->finish = self->hit_length ? FINISH_LENGTH : FINISH_STOP;
    }
}

void request_metrics_start(request_metrics *self) {
    const api_request *request = api_reply_request(self->reply);
    self->key->requests += self->open_choices;
    if (*request->options.adapter.text) {
        self->record->adapter = request->options.adapter;
        self->adapter = use_table_entry(&self->totals->adapters, request->options.adapter.text);
        self->adapter->open_requests++;
        LIST_INSERT_HEAD(&self->totals->adapter_requests, self, adapter_link);
        self->adapter->requests += self->open_choices;
    }
    /* Some ask nothing of the model. */
    for (size_t choice = 0; choice < api_request_choices(request); choice++) {
        count_if_finished(self, choice);
    }
}

void request_metrics_scheduled(request_metrics *self, size_t choice) {
    if (!self->choices[choice].scheduled_ns) {
        self->choices[choice].scheduled_ns = uv_hrtime();
        self->running_choices++;
    }
}

void request_metrics_event(request_metrics *self, size_t choice, const generation_event *event) {
    if (event->kind == EVENT_TOKEN) {
        count_token(self, choice);
    }
    count_if_finished(self, choice);
}

void request_metrics_fail(request_metrics *self, api_fault fault) {
    self->record->fault = fault;
    self->running_choices = 0;
    /* An adapter that does not exist is the client's mistake, like any other refusal. */
    if (fault.http_status < 500) {
        self->totals->open_choices -= self->open_choices;
        self->open_choices = 0;
    }
    close_choices(self, self->open_choices, ENDING_ERROR);
}

void request_metrics_end(request_metrics *self) {
    close_choices(self, self->open_choices, ENDING_ABORT);
    self->record->usage = api_reply_usage(self->reply);
    self->key->open_requests--;
    if (self->adapter) {
        self->adapter->open_requests--;
        LIST_REMOVE(self, adapter_link);
    }
    free(self->choices);
}

static int compare_names(const void *one, const void *other) {
    return strcmp(*(const char *const *)one, *(const char *const *)other);
}

void request_metrics_list_adapters(strbuf *out, const metric_totals *totals, bool running) {
    const char *names[USE_TABLE_MAX_NAMES];
    map seen = {0};
    request_metrics *open;
    LIST_FOREACH (open, &totals->adapter_requests, adapter_link) {
        const char *name = open->record->adapter.text;
        size_t choices = running ? open->running_choices : open->open_choices - open->running_choices;
        if (choices > 0 && seen.count < COUNT_OF(names) && !strchr(name, ',') && !map_get(&seen, str_of(name))) {
            names[seen.count] = name;
            map_put(&seen, str_of(name), open);
        }
    }
    /* Each other order would be another time series. */
    qsort(names, seen.count, sizeof *names, compare_names);
    for (size_t at = 0; at < seen.count; at++) {
        strbuf_printf(out, "%s%s", at ? "," : "", names[at]);
    }
    map_free(&seen);
}
