/* The body of /status. On the loop's thread. */
#pragma once

#include "daemon/front/service.h"

void status_report_write(strbuf *out, const service *source);
