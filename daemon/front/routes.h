/* The table of routes, and what each of them does. Only the loop's thread may call this. */
#pragma once

#include "daemon/front/service.h"

/* Responds to `exchange`, now or later. */
void routes_handle(service *self, http_exchange *exchange);
