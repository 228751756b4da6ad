/* The calling side of the handshake. It tries again until its deadline whenever the listener is absent, silent or
 * drops the connection, so processes may start in any order; only a refusal is final. Only the loop's thread may touch
 * a connector. */
#pragma once

#include "daemon/net/address.h"
#include "daemon/net/credentials.h"
#include "daemon/net/link.h"

typedef struct connector connector;

/* Called once, from the loop, after which the connector is gone. The callee owns the error, or else the link, whose
 * handler it sets or which it closes. */
typedef void connector_done(void *context, net_link *link, status error);

MUST_USE status connector_start(connector **out, uv_loop_t *loop, const net_address *listener, const credentials *own,
                                uint64_t timeout_ms, connector_done *done, void *context);
/* Before `done`, which is then never called. NULL is ignored. */
void connector_cancel(connector *self);
