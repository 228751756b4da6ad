/* CORS: lets the pages of the origins in server.allowed_origins call the API and read its answers. Only the loop's
 * thread may call these. */
#pragma once

#include "daemon/config/config.h"
#include "daemon/front/http/exchange.h"

/* A zeroed one allows none. Its owner frees it. */
typedef struct {
    arena pool;
    config_names origins; /* as browsers spell them, or "*" */
} cors_rules;

/* Replaces the rules with a copy of `origins`. */
void cors_set(cors_rules *self, const config_names *origins);
void cors_free(cors_rules *self);

/* If a page of a listed origin sent the request, lets it read the response, whatever that will be. "*" counts
 * only with `has_keys`, since without them any web site could use the model. */
void cors_admit(const cors_rules *self, http_exchange *exchange, bool has_keys);
/* Whether it is a browser's question before such a page's request. A browser sends that without the page's key. */
bool cors_is_preflight(const http_exchange *exchange);
void cors_answer_preflight(http_exchange *exchange);
