/* The socket for HTTP: the one that systemd has passed, or else a new one on server.listen. */
#pragma once

#include "daemon/config/config.h"
#include "daemon/net/address.h"

/* Whether systemd holds the socket, which then outlives this process. */
bool listener_is_passed(void);
/* The caller closes the socket. No child inherits it. */
MUST_USE status listener_open(int *socket_out, net_address *bound, const config *settings);
