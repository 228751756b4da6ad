/* The page at /, whose files in page/ are compiled into the program. Only the loop's thread may call these. */
#pragma once

#include "daemon/front/http/exchange.h"

typedef struct page_file page_file;

/* NULL if the path is not one of the page's. */
const page_file *page_find(str path);
void page_respond(const page_file *file, http_exchange *exchange);
