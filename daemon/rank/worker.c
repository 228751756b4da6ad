#include "daemon/rank/worker.h"

#include <pthread.h>
#include <string.h>

#include "daemon/net/child.h"
#include "daemon/net/handle.h"
#include "daemon/net/mesh.h"
#include "daemon/rank/adapter_receiver.h"
#include "daemon/rank/doctor/collectives_test.h"
#include "daemon/rank/model_files.h"
#include "lib/base/mem.h"

_Static_assert((int)CHECKPOINT_FINGERPRINT_BYTES == (int)MESSAGE_DIGEST_BYTES, "a hello carries the fingerprint");

/* What the step thread wants of the loop thread. It waits for each but the last. */
typedef enum {
    REQUEST_NONE,
    REQUEST_JOIN,
    REQUEST_GATHER,
    REQUEST_DOCTOR_LINE,
    REQUEST_READY,
    REQUEST_CLOSED
} loop_request;

struct worker {
    uv_async_t wake;
    uv_sem_t answered;
    _Atomic loop_request wanted;
    _Atomic status failure;
    pthread_t thread;
    steps *queue;
    model_progress progress;
    adapter_receiver adapters;

    /* The step thread's, and the loop thread's while it serves a request. */
    model_options options;
    mesh_options mesh;
    str gather_mine;
    void *gather_all;
    str doctor_line;
    ready_message ready;

    /* The loop thread's. */
    worker_callbacks callbacks;
    loop_request serving;
    bool is_ready;
    const char *last_phase;
    uint64_t reported_placements;
    uint64_t milestones; /* progress that the model does not count */
};

/* The step thread. */

static void post(worker *self, loop_request wanted) {
    atomic_store(&self->wanted, wanted);
    uv_async_send(&self->wake);
}

static void ask(worker *self, loop_request wanted) {
    post(self, wanted);
    uv_sem_wait(&self->answered);
}

static void notify(void *context, status error) {
    worker *self = context;
    status none = STATUS_OK;
    if (error && !atomic_compare_exchange_strong(&self->failure, &none, error)) {
        status_free(error);
    }
    uv_async_send(&self->wake);
}

/* If a rank is lost this never returns: the loop thread reports that, and the front ends the process. */
static status all_gather(void *context, void *all, const void *mine, size_t bytes) {
    worker *self = context;
    self->gather_mine = (str){mine, bytes};
    self->gather_all = all;
    ask(self, REQUEST_GATHER);
    return STATUS_OK;
}

static status connect_peers(void *context, int *sockets) {
    const worker *self = context;
    return mesh_connect(sockets, &self->mesh);
}

static status join(worker *self) {
    hello_message *hello = &self->mesh.own.hello;
    self->progress.phase = "loading the backend";
    TRY(backend_find(&self->options.interface, hello->cuda ? BACKEND_CUDA : BACKEND_CPU));
    hello->collectives_version = self->options.interface->collectives_version();
    self->progress.phase = "joining the world";
    ask(self, REQUEST_JOIN);
    return STATUS_OK;
}

static status open_model(model_runner **out, worker *self) {
    checkpoint *source;
    TRY(model_files_take_checkpoint(&source));
    checkpoint_fingerprint(source, self->mesh.own.hello.fingerprint);
    status error = join(self);
    error = error ? error : model_open(out, source, &self->options);
    checkpoint_close(source);
    return error;
}

static ready_message describe(const worker *self, const model_runner *runner) {
    const shard *part = model_shard(runner);
    const tensor_spec *down = architecture_experts(model_architecture(runner));
    range layers = part->layers, experts = down ? shard_experts(part, down->experts) : (range){0};
    const budget *plan = model_budget(runner);
    const backend_device *device = model_device(runner);
    return (ready_message){
        .limits = plan->limits,
        .weight_bytes = plan->weight_bytes,
        .kv_bytes = budget_kv_bytes(plan),
        .buffer_bytes = plan->buffer_bytes,
        .device = {str_of(device->name), device->free_bytes, device->total_bytes, 0, device->unified_memory,
                   device->multiplies_fp8},
        .adapter_bytes = plan->adapter_bytes,
        .pipeline_stage = self->options.backend.stage,
        .first_layer = layers.first,
        .layer_count = layers.count,
        .first_expert = experts.first,
        .expert_count = experts.count,
        .expert_width = down ? shard_columns(part, down).held.count : 0,
        .vocab_size = shard_vocabulary_room(part, model_architecture(runner)),
        .peer_sizes = device->peer_sizes,
        .has_room_for_twin = plan->has_room_for_twin,
    };
}

static void add_range(strbuf *out, const char *name, range part) {
    if (part.count > 0) {
        strbuf_printf(out, "%s%s %d-%d", out->len ? ", " : "", name, part.first, part.first + part.count - 1);
    }
}

/* The backend has logged its collectives. */
static void log_share(const worker *self, const model_runner *runner) {
    const ready_message *ready = &self->ready;
    if (self->options.interface->kind == BACKEND_CUDA) {
        log_info("device: cuda:%d, %.*s", self->options.backend.device, STR_ARG(ready->device.name));
    } else {
        log_info("device: cpu, %.*s", STR_ARG(ready->device.name));
    }
    strbuf held = {0};
    shard_shares shares = shard_describe(model_shard(runner), model_architecture(runner));
    VEC_EACH (share, &shares) {
        add_range(&held, share->name, share->held);
    }
    VEC_FREE(&shares);
    log_info("shard: %s", held.ptr);
    strbuf_free(&held);
    log_info("memory in MiB: weights %.1f, KV cache %.1f (%lld tokens), buffers %.1f, adapters %.1f; %.0f of %.0f free",
             in_mib(ready->weight_bytes), in_mib(ready->kv_bytes),
             (long long)plan_cache_pages(&ready->limits) * PLAN_PAGE_TOKENS, in_mib(ready->buffer_bytes),
             in_mib(ready->adapter_bytes), in_mib(ready->device.free_bytes), in_mib(ready->device.total_bytes));
}

static void *run(void *context) {
    worker *self = context;
    pthread_setname_np(pthread_self(), "step");
    model_runner *runner = NULL;
    bool has_pool = self->options.request.settings.has_adapters;
    status error = open_model(&runner, self);
    if (!error && has_pool) {
        error = adapter_receiver_start(&self->adapters, CHILD_ADAPTERS_FD, runner, self->queue, notify, self);
    }
    if (error) {
        notify(self, error);
        return NULL;
    }
    self->ready = describe(self, runner);
    log_share(self, runner);
    ask(self, REQUEST_READY);
    steps_run(self->queue, runner);
    if (has_pool) {
        adapter_receiver_stop(&self->adapters);
    }
    model_close(runner);
    post(self, REQUEST_CLOSED);
    return NULL;
}

static void send_doctor_line(void *context, str doctor_line) {
    worker *self = context;
    self->doctor_line = doctor_line;
    ask(self, REQUEST_DOCTOR_LINE);
}

/* In place of `run`. The rank then stops as any other does, and the leader's scheduler is never given a request. */
static void *run_collectives_test(void *context) {
    worker *self = context;
    pthread_setname_np(pthread_self(), "step");
    status error = join(self);
    error = error ? error : collectives_test_run(&self->options, send_doctor_line);
    if (error) {
        notify(self, error);
        return NULL;
    }
    self->ready.limits = (plan_limits){.max_sequences = 1,
                                       .max_rows = 1,
                                       .max_outputs = 1,
                                       .kv_blocks = 1,
                                       .group_count = 1,
                                       .groups = {{.tables = 1}}};
    ask(self, REQUEST_READY);
    steps_run(self->queue, NULL);
    post(self, REQUEST_CLOSED);
    return NULL;
}

/* The loop thread. */

static void answer(worker *self) {
    self->serving = REQUEST_NONE;
    self->milestones++;
    uv_sem_post(&self->answered);
}

void worker_joined(worker *self, const net_address *local) {
    self->mesh.local = *local;
    answer(self);
}

status worker_gathered(worker *self, str all) {
    size_t ranks = backend_world_size(&self->options.backend);
    if (self->serving != REQUEST_GATHER || all.len != self->gather_mine.len * ranks) {
        return status_fail(STATUS_INVALID, "an all-gather's result that this rank did not ask for");
    }
    memcpy(self->gather_all, all.ptr, all.len);
    answer(self);
    return STATUS_OK;
}

static void destroy(worker *self) {
    steps_destroy(self->queue);
    uv_sem_destroy(&self->answered);
    handle_close_and_free(&self->wake);
}

static void serve(worker *self, loop_request wanted) {
    const worker_callbacks *callbacks = &self->callbacks;
    self->serving = wanted;
    if (wanted == REQUEST_JOIN) {
        callbacks->join(callbacks->context, &self->mesh.own);
    } else if (wanted == REQUEST_GATHER) {
        callbacks->gather(callbacks->context, self->gather_mine);
    } else if (wanted == REQUEST_DOCTOR_LINE) {
        callbacks->doctor_line(callbacks->context, self->doctor_line);
        answer(self);
    } else if (wanted == REQUEST_READY) {
        self->is_ready = true;
        callbacks->ready(callbacks->context, &self->ready);
        answer(self);
    } else {
        pthread_join(self->thread, NULL);
        destroy(self);
        callbacks->closed(callbacks->context);
    }
}

static void on_wake(uv_async_t *wake) {
    worker *self = wake->data;
    const worker_callbacks *callbacks = &self->callbacks;
    /* The request is read first, so that all results that came before it are handed over before it is served. */
    loop_request wanted = atomic_exchange(&self->wanted, REQUEST_NONE);
    for (const step_results *results; (results = steps_take(self->queue));) {
        callbacks->finished(callbacks->context, results);
    }
    for (; self->reported_placements < self->adapters.placed; self->reported_placements++) {
        callbacks->placed(callbacks->context);
    }
    status failure = atomic_exchange(&self->failure, STATUS_OK);
    if (failure) {
        callbacks->failed(callbacks->context, failure);
    }
    if (wanted != REQUEST_NONE) {
        serve(self, wanted);
    }
}

/* Nothing may kill a rank under MPS, so its kernels must have stopped waiting by the time that it gives up. */
static int32_t peer_timeout_ms(const settings_message *settings) {
    int64_t most_ms = settings->under_mps ? RANK_STOP_MS * 4 / 5 : INT32_MAX;
    return (int32_t)MIN_OF((int64_t)settings->engine.step_timeout_seconds * 1000, most_ms);
}

static void configure(worker *self, const settings_message *settings) {
    int32_t tp_size = settings->world_size / settings->engine.pipeline_parallel, stage = settings->rank / tp_size;
    self->options.progress = &self->progress;
    self->options.backend = (backend_options){
        .tp_rank = settings->rank % tp_size,
        .tp_size = tp_size,
        .stage = stage,
        .later_stages = settings->engine.pipeline_parallel - 1 - stage,
        .node = settings->node,
        .collectives = (collectives_choice)settings->engine.collectives,
        .peer_sizes = settings->peer_sizes,
        .peer_timeout_ms = peer_timeout_ms(settings),
        .device = settings->device,
        .ranks_on_device = settings->ranks_on_device,
        .host = {.context = self, .log = log_write, .all_gather = all_gather, .connect_peers = connect_peers},
    };
    self->options.request = (budget_request){
        .settings = settings->engine,
        .promised_context = settings->promised_context,
        .ranks_on_device = settings->ranks_on_device,
        .world_ranks_on_device = settings->world_ranks_on_device,
        .allowed_bytes = settings->allowed_bytes,
    };
    self->mesh = (mesh_options){
        .own.hello = {PROTOCOL_VERSION, settings->incarnation, settings->rank, settings->world_size, settings->cuda,
                      .world = settings->replica},
        .timeout_ms = (uint64_t)settings->engine.join_timeout_seconds * 1000,
        .context = self,
        .all_gather = all_gather,
    };
    memcpy(self->mesh.own.secret, settings->secret, MESSAGE_DIGEST_BYTES);
}

status worker_start(worker **out, uv_loop_t *loop, const settings_message *settings,
                    const worker_callbacks *callbacks) {
    worker *self = mem_alloc(1, sizeof *self);
    configure(self, settings);
    self->callbacks = *callbacks;
    self->progress.phase = "opening the checkpoint";
    self->queue = steps_create(plan_max_in_flight(settings->engine.pipeline_parallel), notify, self);
    uv_sem_init(&self->answered, 0);
    uv_async_init(loop, &self->wake, on_wake);
    self->wake.data = self;
    int code = pthread_create(&self->thread, NULL, settings->tests_collectives ? run_collectives_test : run, self);
    if (code) {
        destroy(self);
        return status_fail(STATUS_LIMIT, "cannot start a thread: %s", strerror(code));
    }
    *out = self;
    return STATUS_OK;
}

steps *worker_steps(worker *self) {
    return self->queue;
}

heartbeat_message worker_heartbeat(worker *self) {
    bool pending = steps_pending(self->queue);
    const char *phase = pending ? "running a step" : "idle";
    if (!self->is_ready) {
        phase = self->progress.phase;
        self->milestones += phase != self->last_phase;
        self->last_phase = phase;
    }
    return (heartbeat_message){
        .ticks = self->progress.ticks + self->milestones,
        .finished_step = steps_taken(self->queue),
        /* Joining has a deadline of its own, whose error says more. */
        .busy = self->is_ready ? pending : self->serving != REQUEST_JOIN,
        .phase = str_of(phase),
        .placing_ticks = self->adapters.ticks,
        .placing = self->adapters.busy,
        .step_ns = steps_taken_ns(self->queue),
    };
}
