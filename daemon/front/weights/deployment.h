/* A deployment is one version of the weights, whose files stay open for as long as anyone holds it: the daemon while it
 * serves it or may go back to it, and each thread that reads an adapter against it. Only the loop's thread may call
 * these; any thread may read the model of a deployment that is held for it. */
#pragma once

#include <uv.h>

#include "daemon/cluster/served_model.h"

typedef struct {
    served_model model; /* its creator opens it */
    char *root;         /* the folder or hub id, as the operator gave it */
    uv_loop_t *loop;
    size_t holders;
} deployment;

/* The daemon's deployments. weights/changes.h holds them and sets the fields; others only read them. */
typedef struct {
    /* Requests are parsed with its tokenizer and template, so it lasts until the end, and only its weights close. */
    deployment *first;
    deployment *serving;
    deployment *incoming; /* NULL but during an update, from when its files have passed */
    bool is_rolling;      /* a request that has not begun may run on either */
} deployments;

/* With one holder. */
__attribute__((returns_nonnull)) deployment *deployment_new(uv_loop_t *loop, const char *root);
deployment *deployment_hold(deployment *self);
/* Accepts NULL. */
void deployment_release(deployment *self);

/* Once the loop has run out. */
void deployments_free(deployments *self);
