/* A link between the front and another node, on which silence is a fault: both ends send keepalives, so each notices a
 * cut cable or a frozen machine by itself. Only the loop's thread may touch a node link. */
#pragma once

#include "daemon/net/link.h"

typedef struct node_link node_link;

/* Takes over the link. The handler sees no keepalives, and after its `lost` the node link is gone. */
node_link *node_link_adopt(uv_loop_t *loop, net_link *link, uint64_t timeout_ms, const link_handler *handler);
/* As link_close. NULL is ignored, here and when sending. */
void node_link_close(node_link *self);

void node_link_send(node_link *self, const message *outgoing);
/* Sends a message of one rank's link inside a relay. `envelope` says which rank. */
void node_link_relay(node_link *self, relay_message envelope, const message *inner);
/* Whether half the timeout has passed without a word. */
bool node_link_in_doubt(const node_link *self);
/* Whether it has missed so many keepalives that the other end is hardly running. */
bool node_link_is_quiet(const node_link *self);
