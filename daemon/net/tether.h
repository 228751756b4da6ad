/* A link between the front and another node, on which silence is a fault: both ends send pulses, so each notices a cut
 * cable or a frozen machine by itself. Only the loop's thread may touch a tether. */
#pragma once

#include "daemon/net/link.h"

typedef struct tether tether;

/* Takes over the link. The handler sees no pulses, and after its `lost` the tether is gone. */
tether *tether_adopt(uv_loop_t *loop, net_link *link, uint64_t timeout_ms, const link_handler *handler);
/* As link_close. NULL is ignored, here and when sending. */
void tether_close(tether *self);

void tether_send(tether *self, const message *outgoing);
/* Sends a message of one rank's link inside a relay. */
void tether_relay(tether *self, uint32_t generation_number, int32_t rank, const message *inner);
/* Whether half the timeout has passed without a word. */
bool tether_in_doubt(const tether *self);
/* Whether it has missed so many pulses that the other end is hardly running. */
bool tether_is_quiet(const tether *self);
