#include "daemon/front/weights/deployment.h"

#include <malloc.h>

#include "daemon/front/thread_job.h"

deployment *deployment_new(uv_loop_t *loop, const char *root) {
    deployment *self = mem_alloc(1, sizeof *self);
    *self = (deployment){.root = str_copy(str_of(root)), .loop = loop, .holders = 1};
    return self;
}

deployment *deployment_hold(deployment *self) {
    self->holders++;
    return self;
}

static void destroy(deployment *self) {
    if (self) {
        served_model_close(&self->model);
        free(self->root);
        free(self);
    }
}

/* Closing the last descriptor of a deleted file frees its blocks and its cached pages, which can take seconds. */
static void close_weights(void *context) {
    deployment *self = context;
    served_model_close_weights(&self->model);
    malloc_trim(0);
}

/* One that could not be opened has no architecture. */
static void on_closed(void *context) {
    deployment *self = context;
    if (self->model.first || !self->model.architecture) {
        destroy(self);
    }
}

void deployment_release(deployment *self) {
    if (self && --self->holders == 0) {
        thread_job_start(self->loop, close_weights, on_closed, self);
    }
}

void deployments_free(deployments *self) {
    destroy(self->incoming);
    destroy(self->serving == self->first ? NULL : self->serving);
    destroy(self->first);
}
