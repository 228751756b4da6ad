/* What the routes work with. The front owns it, and only the loop's thread may touch it, but for the two models, which
 * any thread may read once they are set. */
#pragma once

#include "daemon/cluster/router.h"
#include "daemon/front/access/access.h"
#include "daemon/front/adapters/loader.h"
#include "daemon/front/completions.h"
#include "daemon/front/drain.h"
#include "daemon/front/parse_queue.h"
#include "daemon/front/startup_queue.h"
#include "daemon/front/weights/changes.h"
#include "lib/api/openai/responses/store.h"

/* What became of SIGHUPs. The reload writes it. */
typedef struct {
    bool is_pending;
    char *refusal; /* why the last one that ended was refused, which may name paths; NULL if it was applied */
    uint64_t refusals;
} reload_outcome;

typedef struct service {
    world_state state;         /* also before there is a world */
    router *router;            /* NULL until the model's files are open */
    api_model model;           /* set when the state becomes ready */
    api_model public_model;    /* the same, without any path on the server */
    checked_grammars grammars; /* the model's */
    response_store *responses; /* likewise */
    completions completions;
    parse_queue parse_queue;
    startup_queue startup_queue;
    metric_totals totals;
    const char *model_name, *public_model_name, *metric_prefix; /* from the start */
    const engine_settings *engine;                              /* likewise */
    access_rules access;
    registry adapters;
    loader *loader; /* while the state is ready */
    bool takes_adapter_orders;
    changes changes;
    reload_outcome reloads;
    drain drain;
} service;

/* From SIGTERM until the ranks are stopped. */
static inline bool service_is_draining(const service *self) {
    return self->state == WORLD_READY && self->drain.phase != DRAIN_NOT_BEGUN;
}

/* The model as `who` may see it. */
static inline const api_model *service_model(const service *self, const caller *who) {
    return who->is_operator ? &self->model : &self->public_model;
}

/* Makes both models name the weights that serve now. */
static inline void service_show_weights(service *self, const config *settings) {
    const deployment *serving = self->changes.weights.serving;
    self->model.root = serving->root;
    self->public_model.root = *serving->model.commit ? serving->root : settings->model.public_name;
    self->model.commit = self->public_model.commit = serving->model.commit;
    self->model.content_hash = self->public_model.content_hash = serving->model.content_hash;
}

/* As replies name these weights. Empty without any, and until they are hashed. */
static inline api_fingerprint service_fingerprint(const served_model *model) {
    bool is_known = model && model->content_hash && digest_poll(model->digest).is_over && *model->content_hash;
    return is_known ? api_fingerprint_of(model->content_hash) : (api_fingerprint){0};
}

/* Those that were refused, and those that were rolled back. */
static inline uint64_t service_failed_updates(const service *self, const router_status *now) {
    return self->changes.refusals + now->failed_updates;
}

/* The answer to a request that needs the model while the state is not ready. */
MUST_USE static inline status service_unavailable(const service *self, api_fault *fault) {
    if (self->state == WORLD_STARTING) {
        *fault = (api_fault){503, NULL, "model_loading"};
        return status_fail(STATUS_LIMIT, "The model is still loading.");
    }
    if (self->state == WORLD_FAILED) {
        *fault = (api_fault){503, NULL, "rank_failed"};
        return status_fail(STATUS_DEVICE, "A rank has failed, and the server is shutting down. Its log has the cause.");
    }
    *fault = (api_fault){503, NULL, "shutting_down"};
    return status_fail(STATUS_LIMIT, "The server is shutting down.");
}
