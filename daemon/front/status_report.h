/* The body of /status. Pure. */
#pragma once

#include "daemon/front/world.h"

/* `ranks` is NULL until they have been started. */
void status_report_write(strbuf *out, world_state state, const world_status *ranks);
