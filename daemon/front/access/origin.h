/* Keeps web pages away from a server that asks for no key. A browser lets any page post to any address, and lets one
 * whose name is made to resolve to this machine (DNS rebinding) read the answers too. Only the loop's thread may call
 * these. */
#pragma once

#include "daemon/front/http/exchange.h"

/* Fails if a browser sent the request for a page of another origin. Other clients pass. */
MUST_USE status origin_check_sender(const http_exchange *exchange);
/* Fails if the request names the server by a name that a stranger could own. */
MUST_USE status origin_check_host(const http_exchange *exchange);
