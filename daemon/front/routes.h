/* The table of routes, and what each of them does. Only the loop's thread may call this. */
#pragma once

#include "daemon/front/service.h"

/* Responds only to a request that may not use its route. */
void routes_admit(const service *self, http_exchange *exchange);
/* Responds to `exchange`, now or later. */
void routes_handle(service *self, http_exchange *exchange);
