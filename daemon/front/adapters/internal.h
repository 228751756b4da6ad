/* What the loader's four files share. Only the loop's thread may touch any of it, but for what a job's thread is said
 * to use. Jobs start only from the loader's wake-up, so no callback finds a queue in the middle of a change. */
#pragma once

#include "daemon/front/adapters/loader.h"
#include "daemon/front/quota.h"

/* Of each kind of job. One key gets only half of the threads, so its slow reads cannot hold up another's. */
enum { LOADER_THREADS = 4, LOADER_THREADS_FOR_KEY = 2 };

/* A first use has two phases, so that a folder that is loaded, or a mistyped name, is not kept waiting behind reads. */
typedef enum { PHASE_LOOK, PHASE_READ, PHASE_COUNT } first_use_phase;

typedef struct {
    struct {
        key_queue queue; /* of waits: a job starts as soon as any of those who share it has its turn */
        map open_jobs;   /* by name, those that another wait may join */
    } phases[PHASE_COUNT];
    TAILQ_HEAD(, first_use_job) jobs;
    /* The folders that have served since the start and still exist, as far as is known. Such a name counts as loaded
     * even while its bytes are evicted, or an order's outcome would depend on other traffic. */
    map served;
} first_uses;

typedef struct {
    key_queue loads, unloads;
    quota waiting;                   /* one unit for each order in those two */
    TAILQ_HEAD(, order_job) jobs;    /* all, those that have started first */
    TAILQ_HEAD(, order_job) commits; /* of those, the ones that wait to be written to the state */
    loader_reload reload;            /* zeroed unless one waits, or is being written */
    /* The write under way. */
    bool is_writing;
    bool is_for_reload;
    struct order_job *committing; /* NULL if it is for a reload, or catches up with one */
    strbuf lines;
    status write_error;
    bool has_reloaded; /* since the last write began */
} orders;

typedef struct {
    TAILQ_HEAD(, rebase_wait) waits;
    void (*prepared)(void *context, status error); /* NULL unless an update waits */
    void *context;
    /* The read under way, which holds both. Its thread has the last two. */
    adapter *reading;
    deployment *base;
    adapter_content content;
    status error;
} rebases;

struct loader {
    uv_async_t wake;
    registry *adapters;
    configured_adapters *configured;
    const deployments *weights;
    adapter_reader reader; /* for any thread, like `closing`. A read takes a copy, with the model that it holds */
    const api_model *model, *public_model;
    first_uses first_uses;
    orders orders;
    rebases rebases;
    size_t jobs;
    uint64_t reads;
    atomic_bool closing;
};

/* Ends a wait that belongs to no job any more. It gets a hold on `found`, which may be NULL, or it gets `error`. */
void wait_succeed(adapter_wait *wait, adapter *found);
void wait_fail(adapter_wait *wait, api_fault fault, status error);

void first_uses_init(loader *self);
void first_uses_advance(loader *self);
void first_uses_close(loader *self, api_fault fault, const char *message);
void first_uses_free(loader *self);
bool first_use_has_served(const loader *self, const char *name);
/* An order has changed the name. Those who wait for its folder get what was loaded, if anything was. */
void first_use_give_way(loader *self, const char *name);

void orders_init(loader *self);
void orders_advance(loader *self);
void orders_close(loader *self, api_fault fault, const char *message);

/* As wait_succeed, once `found` suits all weights that its request may run on. */
void rebase_then_succeed(loader *self, adapter_wait *wait, adapter *found);
void rebases_advance(loader *self);
void rebases_close(loader *self, api_fault fault, const char *message);
